//! ControllerPublishVolume and ControllerUnpublishVolume.

use std::collections::BTreeMap;

use tracing::trace;

use super::{
    Driver,
    csi::{
        self,
        volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
    },
    rpc::MESSAGES,
};
use crate::model::{
    Call, CallError, Capabilities, PublishContext, Secrets, Verb, text,
    volume::{Access, CsiVolume},
};

const PUBLISH: &str = "/csi.v1.Controller/ControllerPublishVolume";
const UNPUBLISH: &str = "/csi.v1.Controller/ControllerUnpublishVolume";

impl Driver {
    /// An Unpublish gives an empty context. An error's text is safe to show.
    pub async fn call(
        &self,
        call: &Call,
        default_fstype: &str,
    ) -> Result<PublishContext, CallError> {
        let secrets = match &call.secrets {
            Some(Secrets(values)) => &**values,
            None => &BTreeMap::new(),
        };
        let (volume_id, node_id) = (call.handle.to_string(), call.node_id.to_string());
        let migrated = call.volume().is_some_and(|volume| volume.migrated);
        let outcome = match &call.verb {
            Verb::Publish(volume, access) => {
                let request = csi::ControllerPublishVolumeRequest {
                    volume_id,
                    node_id,
                    volume_capability: Some(capability(
                        volume,
                        *access,
                        self.capabilities,
                        default_fstype,
                    )),
                    readonly: volume.read_only && self.capabilities.read_only,
                    secrets: secrets.clone(),
                    volume_context: volume
                        .context
                        .iter()
                        .map(|(key, value)| (key.to_string(), value.to_string()))
                        .collect(),
                };
                trace!(
                    target: MESSAGES, method = PUBLISH, volume = &*call.handle, node_id = &*call.node_id, ?access, block = volume.block,
                    readonly = request.readonly, context_keys = ?request.volume_context.keys(), "gRPC request"
                );
                let reply = self.rpc.call(PUBLISH, request, migrated).await;
                reply.map(|reply: csi::ControllerPublishVolumeResponse| reply.publish_context)
            }
            Verb::Unpublish(_) => {
                trace!(target: MESSAGES, method = UNPUBLISH, volume = &*call.handle, node_id = &*call.node_id, "gRPC request");
                let request = csi::ControllerUnpublishVolumeRequest {
                    volume_id,
                    node_id,
                    secrets: secrets.clone(),
                };
                self.rpc
                    .call(UNPUBLISH, request, migrated)
                    .await
                    .map(|()| PublishContext::new())
            }
        };
        let options = call
            .volume()
            .map_or(&[][..], |volume| &volume.mount_options);
        let scrub = |text: &str| text::scrub(text, secrets.values().map(String::as_str), options);
        match outcome {
            Ok(context) => {
                trace!(target: MESSAGES, volume = &*call.handle, reply = self.rpc.for_log(format!("{:?}", context.keys())), "gRPC reply");
                Ok(context)
            }
            Err(error) => Err(CallError {
                message: scrub(&error.message),
                ..error
            }
            .cut()),
        }
    }
}

fn capability(
    volume: &CsiVolume,
    access: Access,
    driver: Capabilities,
    default_fstype: &str,
) -> csi::VolumeCapability {
    let access_type = if volume.block {
        AccessType::Block(BlockVolume {})
    } else {
        AccessType::Mount(MountVolume {
            fs_type: if volume.fs_type.is_empty() {
                default_fstype
            } else {
                &volume.fs_type
            }
            .to_owned(),
            mount_flags: volume
                .mount_options
                .iter()
                .map(ToString::to_string)
                .collect(),
            ..MountVolume::default()
        })
    };
    let mode = match (access, driver.single_node_multi_writer) {
        (Access::ReadWriteMany, _) => Mode::MultiNodeMultiWriter,
        (Access::ReadOnlyMany, _) => Mode::MultiNodeReaderOnly,
        (Access::ReadWriteOncePod, true) => Mode::SingleNodeSingleWriter,
        (Access::ReadWriteOnce, true) => Mode::SingleNodeMultiWriter,
        (Access::ReadWriteOncePod | Access::ReadWriteOnce, false) => Mode::SingleNodeWriter,
    };
    csi::VolumeCapability {
        access_type: Some(access_type),
        access_mode: Some(AccessMode { mode: mode.into() }),
    }
}
