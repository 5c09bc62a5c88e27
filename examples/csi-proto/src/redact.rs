//! `Debug` for the messages that hold secrets or mount flags.

use std::fmt::{self, Debug, Formatter};

use crate::volume_capability::MountVolume;
use crate::*;

/// The pattern names every field, so a new one fails to compile until it is shown or hidden.
macro_rules! debug_hiding {
    ($($message:ident { $($shown:ident),* ; $hidden:ident })*) => {$(
        impl Debug for $message {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                let Self { $($shown,)* $hidden } = self;
                f.debug_struct(stringify!($message))
                    $(.field(stringify!($shown), $shown))*
                    .field(stringify!($hidden), &format_args!("<{} hidden>", $hidden.len()))
                    .finish()
            }
        }
    )*};
}

debug_hiding! {
    MountVolume { fs_type, volume_mount_group; mount_flags }
    CreateVolumeRequest {
        name, capacity_range, volume_capabilities, parameters, volume_content_source,
        accessibility_requirements, mutable_parameters; secrets
    }
    DeleteVolumeRequest { volume_id; secrets }
    ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, readonly, volume_context; secrets }
    ControllerUnpublishVolumeRequest { volume_id, node_id; secrets }
    ValidateVolumeCapabilitiesRequest {
        volume_id, volume_context, volume_capabilities, parameters, mutable_parameters; secrets
    }
    NodeStageVolumeRequest {
        volume_id, publish_context, staging_target_path, volume_capability, volume_context; secrets
    }
    NodePublishVolumeRequest {
        volume_id, publish_context, staging_target_path, target_path, volume_capability, readonly,
        volume_context; secrets
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume_capability::AccessType;

    #[test]
    fn debug_shows_neither_secrets_nor_mount_flags() {
        let request = ControllerPublishVolumeRequest {
            volume_id: "vol-1".into(),
            secrets: [("key".into(), "hunter2".into())].into(),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(MountVolume {
                    mount_flags: vec!["password=hunter2".into()],
                    ..Default::default()
                })),
                access_mode: None,
            }),
            ..Default::default()
        };
        let text = format!("{request:?}");
        assert!(text.contains("vol-1"), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
}
