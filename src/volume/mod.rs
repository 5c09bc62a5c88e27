//! A PersistentVolume or an inline spec into a [`Volume`]. No I/O.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What the driver needs to know of one disk.
#[derive(Clone, PartialEq)]
pub(crate) struct Volume {
    pub handle: Arc<str>,
    pub secret: Option<Arc<SecretRef>>,
    /// An error stops an attach, but never a detach.
    pub access: Result<Access, AccessError>,
    pub read_only: bool,
    pub block: bool,
    /// Empty when the volume names none.
    pub fs_type: Box<str>,
    pub mount_options: Box<[Box<str>]>,
    pub context: Box<[(Box<str>, Box<str>)]>,
    /// Translated from an in-tree source.
    pub migrated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SecretRef {
    pub namespace: String,
    pub name: String,
}

/// The one Kubernetes access mode that stands for a volume's set of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
