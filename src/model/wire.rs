//! The fields in use, as the API server sends them. Any may be absent or null, so that no object
//! can fail the page that it is on.

use std::{collections::BTreeMap, time::Duration};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::model::volume::{VolumeSpec, or_default};

/// What a list and the watch after it tell of one kind of object.
pub(crate) enum Change<T> {
    /// The server cannot be reached. It may come back from a backup, which no watch would show, so
    /// a new list follows after this pause.
    Away(Duration),
    /// A consistent list is about to be asked for.
    ListStarts,
    Listed(Vec<T>),
    /// What the list left out is gone, as of this `resourceVersion`.
    ListEnds(String),
    Applied(T),
    Deleted(T),
}

pub(crate) trait Object: DeserializeOwned + Send + 'static {
    fn meta(&self) -> &Meta;
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Meta {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub finalizers: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub annotations: BTreeMap<String, String>,
}

impl Meta {
    /// The patch that removes the last finalizer is answered with the object, though it is gone.
    pub fn is_gone(&self) -> bool {
        self.deletion_timestamp.is_some() && self.finalizers.is_empty()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct VolumeAttachment {
    pub metadata: Meta,
    #[serde(deserialize_with = "or_default")]
    pub spec: AttachmentSpec,
    #[serde(deserialize_with = "or_default")]
    pub status: AttachmentStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AttachmentSpec {
    pub attacher: String,
    pub node_name: String,
    #[serde(deserialize_with = "or_default")]
    pub source: AttachmentSource,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AttachmentSource {
    pub persistent_volume_name: Option<String>,
    pub inline_volume_spec: Option<Box<VolumeSpec>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AttachmentStatus {
    pub attached: bool,
    pub attach_error: Option<IgnoredAny>,
    pub detach_error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PersistentVolume {
    pub metadata: Meta,
    #[serde(deserialize_with = "or_default")]
    pub spec: VolumeSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct CsiNode {
    pub metadata: Meta,
    #[serde(deserialize_with = "or_default")]
    pub spec: CsiNodeSpec,
}

impl CsiNode {
    pub fn node_id(&self, driver: &str) -> Option<&str> {
        let entry = self
            .spec
            .drivers
            .iter()
            .find(|entry| entry.name == driver)?;
        Some(entry.node_id.as_str()).filter(|id| !id.is_empty())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct CsiNodeSpec {
    #[serde(deserialize_with = "or_default")]
    pub drivers: Vec<NodeDriver>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct NodeDriver {
    pub name: String,
    #[serde(rename = "nodeID")]
    pub node_id: String,
}

/// As much of a Lease as tells its holder to look at it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Lease {
    pub metadata: Meta,
    #[serde(deserialize_with = "or_default")]
    pub spec: LeaseHolder,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LeaseHolder {
    pub holder_identity: Option<String>,
}

macro_rules! objects {
    ($($kind:ty),*) => {$(
        impl Object for $kind {
            fn meta(&self) -> &Meta {
                &self.metadata
            }
        }
    )*};
}

objects!(VolumeAttachment, PersistentVolume, CsiNode, Lease);
