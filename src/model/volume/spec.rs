//! The fields of a `PersistentVolumeSpec` that an attach reads.
//!
//! Each may be absent or null, so that one odd object cannot fail the page that holds it. No type
//! here has `Debug`, because mount options can hold passwords.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use super::in_tree;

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
    pub claim_ref: Option<ClaimRef>,
    pub(super) aws_elastic_block_store: Option<Box<AwsEbs>>,
    pub(super) gce_persistent_disk: Option<Box<GcePd>>,
    pub(super) azure_disk: Option<Box<AzureDisk>>,
    pub(super) azure_file: Option<Box<AzureFile>>,
    pub(super) cinder: Option<Box<Cinder>>,
    pub(super) vsphere_volume: Option<Box<Vsphere>>,
    pub(super) portworx_volume: Option<Box<Portworx>>,
}

impl VolumeSpec {
    /// `csi.driver`, or the CSI driver that the in-tree source migrates to.
    pub(crate) fn driver(&self) -> Option<&str> {
        match &self.csi {
            Some(csi) => Some(&csi.driver),
            None => in_tree::driver(self),
        }
    }

    /// Whether the source is an in-tree one that migrates to CSI.
    pub(crate) fn is_in_tree(&self) -> bool {
        self.csi.is_none() && in_tree::driver(self).is_some()
    }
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

/// The claim that a PersistentVolume is bound to.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClaimRef {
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
    pub controller_publish_secret_ref: Option<SecretName>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct SecretName {
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    #[serde(deserialize_with = "or_default")]
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct AwsEbs {
    #[serde(rename = "volumeID", deserialize_with = "or_default")]
    pub volume_id: String,
    #[serde(deserialize_with = "or_default")]
    pub fs_type: String,
    #[serde(deserialize_with = "or_default")]
    pub partition: i64,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct GcePd {
    #[serde(deserialize_with = "or_default")]
    pub pd_name: String,
    #[serde(deserialize_with = "or_default")]
    pub fs_type: String,
    #[serde(deserialize_with = "or_default")]
    pub partition: i64,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct AzureDisk {
    #[serde(rename = "diskURI", deserialize_with = "or_default")]
    pub disk_uri: String,
    pub kind: Option<String>,
    pub caching_mode: Option<String>,
    pub fs_type: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct AzureFile {
    #[serde(deserialize_with = "or_default")]
    pub secret_name: String,
    pub secret_namespace: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub share_name: String,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Cinder {
    #[serde(rename = "volumeID", deserialize_with = "or_default")]
    pub volume_id: String,
    #[serde(deserialize_with = "or_default")]
    pub fs_type: String,
    #[serde(deserialize_with = "or_default")]
    pub read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Vsphere {
    #[serde(deserialize_with = "or_default")]
    pub volume_path: String,
    #[serde(deserialize_with = "or_default")]
    pub fs_type: String,
    #[serde(deserialize_with = "or_default")]
    pub storage_policy_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Portworx {
    #[serde(rename = "volumeID", deserialize_with = "or_default")]
    pub volume_id: String,
    #[serde(deserialize_with = "or_default")]
    pub fs_type: String,
}

pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
