//! Turns the spec of a PersistentVolume, or an inline spec, into what the driver is sent.
//!
//! ```text
//! VolumeSpec ── a CSI source ──────────────────────────┬─▶ CsiVolume
//!           └── an in-tree source ─▶ in_tree::translate ┘
//! ```

mod gce;
mod in_tree;
mod sharing;
mod spec;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Serialize};
pub(crate) use sharing::Sharing;

use self::spec::{CsiSource, Mode};
pub(crate) use self::{
    in_tree::has_in_tree_plugin,
    spec::{ObjectRef, VolumeSpec},
};
use super::{VolumeHandle, meta::Meta};

/// What the driver needs to know of one disk.
#[derive(Clone, PartialEq)]
pub(crate) struct CsiVolume {
    pub handle: VolumeHandle,
    pub secret: Option<Arc<SecretRef>>,
    /// An error stops an attach, but never a detach.
    pub access: Result<Access, AccessError>,
    pub read_only: bool,
    pub block: bool,
    /// Empty when the volume names none.
    pub fs_type: Arc<str>,
    pub mount_options: Box<[Box<str>]>,
    pub context: Arc<[(Box<str>, Box<str>)]>,
    /// Translated from an in-tree source.
    pub migrated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SecretRef {
    pub namespace: String,
    pub name: String,
}

/// The one Kubernetes access mode that stands for a volume's set of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "these are Kubernetes' names")]
pub(crate) enum Access {
    ReadWriteOncePod,
    ReadWriteOnce,
    ReadOnlyMany,
    ReadWriteMany,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum AccessError {
    #[error("the volume has no access mode")]
    None,
    #[error("ReadWriteOncePod cannot be combined with another access mode")]
    OncePodWithOthers,
    #[error("CSI has no mode for ReadOnlyMany together with ReadWriteOnce")]
    ReadOnlyManyWithOnce,
}

/// Why a spec names no disk that a driver could be asked about.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum VolumeError {
    #[error("the PersistentVolume has no CSI source, and no in-tree source that migrates to CSI")]
    NoSource,
    #[error("the inline volume spec has no CSI source")]
    InlineWithoutCsi,
    #[error("the volume's handle is empty")]
    EmptyHandle,
    #[error("the EBS volume ID {0:?} is not of the form aws://<zone>/vol-<id>")]
    EbsVolumeId(String),
    #[error("the Azure disk is of kind {0:?}, and only Managed migrates to CSI")]
    AzureDiskKind(String),
    #[error("the Azure File volume has neither a secretNamespace nor a claim's namespace")]
    AzureFileNamespace,
    #[error("the GCE zone {0:?} is not of the form <locale>-<region>-<zone>")]
    GceZone(String),
    #[error("the GCE zones {0:?} are not in one region")]
    GceRegions(String),
    #[error("the GCE handle {0:?} is not of the form projects/<p>/<zones|regions>/<z>/disks/<d>")]
    GceHandle(String),
    #[error("the GCE node ID {0:?} is not of the form projects/<p>/zones/<z>/instances/<n>")]
    GceNodeId(String),
}

impl CsiVolume {
    /// Reads a PersistentVolume, translating an in-tree source.
    pub(crate) fn from_pv(meta: &Meta, mut spec: VolumeSpec) -> Result<Self, VolumeError> {
        if let Some(source) = spec.csi.take() {
            return Self::new(source, spec, false);
        }
        let source = in_tree::translate(meta, &mut spec)?;
        Self::new(source, spec, true)
    }

    /// Reads an `inlineVolumeSpec`, which Kubernetes has translated already.
    pub(crate) fn from_inline(mut spec: VolumeSpec) -> Result<Self, VolumeError> {
        let source = spec.csi.take().ok_or(VolumeError::InlineWithoutCsi)?;
        Self::new(source, spec, false)
    }

    pub(crate) fn is_multi_node(&self) -> bool {
        self.access.is_ok_and(Access::is_multi_node)
    }

    fn new(source: CsiSource, spec: VolumeSpec, migrated: bool) -> Result<Self, VolumeError> {
        if source.volume_handle.is_empty() {
            return Err(VolumeError::EmptyHandle);
        }
        let secret = source.controller_publish_secret_ref.map(|secret| {
            Arc::new(SecretRef {
                namespace: secret.namespace,
                name: secret.name,
            })
        });
        let options = spec.mount_options.into_iter().flatten();
        let attributes = source.volume_attributes.into_iter();
        Ok(Self {
            handle: source.volume_handle.into(),
            secret,
            access: Access::of(&spec.access_modes),
            read_only: source.read_only,
            block: spec.volume_mode == "Block",
            fs_type: source.fs_type.into(),
            mount_options: options.map(Into::into).collect(),
            context: attributes
                .map(|(key, value)| (key.into(), value.unwrap_or_default().into()))
                .collect(),
            migrated,
        })
    }
}

impl Access {
    /// Whether the volume may be attached to several nodes at once.
    pub(crate) fn is_multi_node(self) -> bool {
        matches!(self, Self::ReadOnlyMany | Self::ReadWriteMany)
    }

    fn of(modes: &[Option<Mode>]) -> Result<Self, AccessError> {
        let has = |mode| modes.contains(&Some(mode));
        if has(Mode::ReadWriteOncePod) {
            let alone = modes.iter().flatten().all(|m| *m == Mode::ReadWriteOncePod);
            return alone
                .then_some(Self::ReadWriteOncePod)
                .ok_or(AccessError::OncePodWithOthers);
        }
        if has(Mode::ReadWriteMany) {
            return Ok(Self::ReadWriteMany);
        }
        match (has(Mode::ReadOnlyMany), has(Mode::ReadWriteOnce)) {
            (true, true) => Err(AccessError::ReadOnlyManyWithOnce),
            (true, false) => Ok(Self::ReadOnlyMany),
            (false, true) => Ok(Self::ReadWriteOnce),
            (false, false) => Err(AccessError::None),
        }
    }
}

/// The handle under which `driver` lists a translated volume that is attached to `node_id`.
///
/// Calls send the handle as it is. Only a comparison with ListVolumes needs this form.
pub(crate) fn listed_handle<'a>(
    driver: &str,
    handle: &'a str,
    node_id: &str,
) -> Result<Cow<'a, str>, VolumeError> {
    if driver == in_tree::GCE_PD {
        gce::repair_handle(handle, node_id)
    } else {
        Ok(Cow::Borrowed(handle))
    }
}
