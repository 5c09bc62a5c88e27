//! The fields of a `PersistentVolumeSpec` that an attach reads.
//!
//! Each may be absent or null, so that one odd object cannot fail the page that holds it. No type
//! here has `Debug`, because mount options can hold passwords.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::model::meta::or_default;

/// A PersistentVolume's `spec`, or a VolumeAttachment's `inlineVolumeSpec`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeSpec {
    pub(super) csi: Option<CsiSource>,
    #[serde(deserialize_with = "or_default")]
    pub(super) access_modes: Vec<Option<Mode>>,
    #[serde(deserialize_with = "or_default")]
    pub(crate) mount_options: Vec<Option<String>>,
    #[serde(deserialize_with = "or_default")]
    pub(super) volume_mode: String,
    pub claim_ref: Option<ObjectRef>,
    pub(super) aws_elastic_block_store: Option<Box<InTreeSource>>,
    pub(super) gce_persistent_disk: Option<Box<InTreeSource>>,
    pub(super) azure_disk: Option<Box<InTreeSource>>,
    pub(super) azure_file: Option<Box<InTreeSource>>,
    pub(super) cinder: Option<Box<InTreeSource>>,
    pub(super) vsphere_volume: Option<Box<InTreeSource>>,
    pub(super) portworx_volume: Option<Box<InTreeSource>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub(super) enum Mode {
    ReadWriteOncePod,
    ReadWriteOnce,
    ReadOnlyMany,
    ReadWriteMany,
    #[serde(other)]
    Unknown,
}

/// The claim that a PersistentVolume is bound to, or a Secret that it names.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObjectRef {
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct CsiSource {
    #[serde(deserialize_with = "or_default")]
    pub driver: String,
    #[serde(deserialize_with = "or_default")]
    pub volume_handle: String,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
    #[serde(deserialize_with = "or_default")]
    pub fs_type: String,
    #[serde(deserialize_with = "or_default")]
    pub volume_attributes: BTreeMap<String, Option<String>>,
    pub controller_publish_secret_ref: Option<ObjectRef>,
}

/// The source of any in-tree plugin. Each has only some of these fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct InTreeSource {
    /// The plugin's name for the disk, or for the share of Azure File.
    #[serde(rename = "volumeID", deserialize_with = "or_default")]
    #[serde(alias = "pdName", alias = "volumePath")]
    #[serde(alias = "diskURI", alias = "shareName")]
    pub id: String,
    pub fs_type: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
    /// EBS and GCE.
    #[serde(deserialize_with = "or_default")]
    pub partition: i64,
    /// Azure Disk.
    pub kind: Option<String>,
    pub caching_mode: Option<String>,
    /// Azure File.
    #[serde(deserialize_with = "or_default")]
    pub secret_name: String,
    pub secret_namespace: Option<String>,
    /// vSphere.
    pub storage_policy_name: Option<String>,
}
