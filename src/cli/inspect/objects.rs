//! The objects that `status` and `check` read. Attachments and PVs are the sidecar's own, with what
//! its cache does not keep beside them. The other kinds are read only here.

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{AttachedVolume, PersistentVolumeClaimVolumeSource, Taint};
use k8s_openapi::api::storage::v1::CSIDriverSpec;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::lease::Lease;
use crate::apiserver::paths::{COORDINATION, CORE};
use crate::model::volume::{CsiVolume, ObjectRef, Sharing};
use crate::model::wire::{self, CsiNode, Meta};
use crate::model::{self, Source, names};

const STORAGE: &str = "/apis/storage.k8s.io/v1";

pub(super) trait Object: DeserializeOwned {
    const API: &str;
    const RESOURCE: &str;

    fn name(&self) -> &str;
}

macro_rules! objects {
    ($($kind:ty: $api:ident, $resource:literal, $($name:ident).+;)*) => {$(
        impl Object for $kind {
            const API: &str = $api;
            const RESOURCE: &str = $resource;

            fn name(&self) -> &str {
                &self.$($name).+
            }
        }
    )*};
}

objects! {
    Attachment: STORAGE, "volumeattachments", metadata.name;
    CsiDriver: STORAGE, "csidrivers", metadata.name;
    CsiNode: STORAGE, "csinodes", metadata.name;
    Lease: COORDINATION, "leases", metadata.name;
    Node: CORE, "nodes", metadata.name;
    Pod: CORE, "pods", metadata.name;
    Pv: CORE, "persistentvolumes", name;
    Pvc: CORE, "persistentvolumeclaims", metadata.name;
    Secret: CORE, "secrets", metadata.name;
    ServiceAccount: CORE, "serviceaccounts", metadata.name;
}

#[derive(Deserialize)]
#[serde(from = "wire::VolumeAttachment")]
pub(super) struct Attachment {
    model: model::Attachment,
    pub metadata: Meta,
    pub driver: String,
    pub status: wire::AttachmentStatus,
}

impl From<wire::VolumeAttachment> for Attachment {
    fn from(object: wire::VolumeAttachment) -> Self {
        let (meta, spec, status) = (object.metadata, object.spec, object.status);
        let (driver, finalizer) = (spec.attacher.clone(), names::finalizer(&spec.attacher));
        let (name, id) = (|text: &str| text.into(), |text: &str| text.into());
        Self {
            model: model::Attachment::new(&meta, spec, &status, &finalizer, name, id),
            metadata: meta,
            driver,
            status,
        }
    }
}

impl Deref for Attachment {
    type Target = model::Attachment;

    fn deref(&self) -> &Self::Target {
        &self.model
    }
}

impl Attachment {
    /// Attached, and meant to stay so.
    pub fn is_settled(&self) -> bool {
        self.attached && !self.terminating && !self.has_attach_error
    }

    /// Attached for Kubernetes, though the driver lost the disk and does not attach it again.
    pub fn is_lost(&self) -> bool {
        self.attached && !self.terminating && self.has_attach_error
    }

    /// The record's first, since the PV may have been made anew for another disk.
    pub fn handle<'a>(&'a self, pv: Option<&'a Pv>) -> Option<&'a str> {
        match (self.valid_record(), &self.source) {
            (Some(record), _) => Some(&record.handle),
            (None, Source::Inline(volume)) => Some(&volume.handle),
            (None, _) => Some(&pv?.volume()?.handle),
        }
    }
}

#[derive(Deserialize)]
#[serde(from = "wire::PersistentVolume")]
pub(super) struct Pv {
    pub model: model::Pv,
    pub name: String,
    /// `None` for a source that no CSI driver serves, such as NFS.
    pub driver: Option<String>,
    /// The model keeps it only once it is bound.
    pub claim: Option<ObjectRef>,
}

impl From<wire::PersistentVolume> for Pv {
    fn from(wire::PersistentVolume { metadata, spec }: wire::PersistentVolume) -> Self {
        let (driver, claim) = (spec.driver().map(str::to_owned), spec.claim_ref.clone());
        let own = driver.as_deref().unwrap_or_default();
        let (finalizer, mut sharing) = (names::finalizer(own), Sharing::default());
        Self {
            model: model::Pv::new(&metadata, spec, own, &finalizer, &mut sharing),
            name: metadata.name,
            driver,
            claim,
        }
    }
}

impl Pv {
    pub fn volume(&self) -> Option<&CsiVolume> {
        self.model.volume.as_deref().ok()
    }
}

#[derive(Deserialize)]
pub(super) struct Pvc {
    pub metadata: Meta,
    pub spec: PvcSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PvcSpec {
    pub volume_name: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Pod {
    pub metadata: Meta,
    pub spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    pub node_name: Option<String>,
    volumes: Vec<PodVolume>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodVolume {
    name: String,
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
    ephemeral: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
}

fn holding<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions
        .iter()
        .find(|condition| condition.r#type == kind && condition.status == "True")
}

impl Pod {
    /// The names of its PVCs. That of an ephemeral volume is made from the pod's.
    pub fn claims(&self) -> BTreeSet<String> {
        let claim = |volume: &PodVolume| match &volume.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => volume
                .ephemeral
                .map(|_| format!("{}-{}", self.metadata.name, volume.name)),
        };
        self.spec.volumes.iter().filter_map(claim).collect()
    }

    pub fn is_starting(&self) -> bool {
        self.status.phase == "Pending" && self.metadata.deletion_timestamp.is_none()
    }

    /// Time spent in the scheduler's queue is no wait for a disk.
    pub fn scheduled_at(&self) -> Timestamp {
        let scheduled = holding(&self.status.conditions, "PodScheduled");
        scheduled
            .and_then(|condition| condition.last_transition_time)
            .unwrap_or(self.metadata.created())
    }
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub metadata: Meta,
    #[serde(default)]
    spec: NodeSpec,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    volumes_in_use: Vec<String>,
    volumes_attached: Vec<AttachedVolume>,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        holding(&self.status.conditions, "Ready").is_some()
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }

    pub fn is_controller_managed(&self) -> bool {
        const KEY: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
        self.metadata.annotations.contains_key(KEY)
    }

    pub fn reports_attached(&self, driver: &str, handle: &str) -> bool {
        let name = unique_name(driver, handle);
        (self.status.volumes_attached.iter()).any(|volume| volume.name == name)
    }

    pub fn reports_in_use(&self, driver: &str, handle: &str) -> bool {
        (self.status.volumes_in_use).contains(&unique_name(driver, handle))
    }
}

fn unique_name(driver: &str, handle: &str) -> String {
    format!("kubernetes.io/csi/{driver}^{handle}")
}

#[derive(Deserialize)]
pub(super) struct CsiDriver {
    metadata: Meta,
    spec: CSIDriverSpec,
}

/// The drivers that need an attacher, some of them more than once.
pub(super) fn attaching_drivers<'a>(
    declared: Option<&'a HashMap<String, CsiDriver>>,
    attachments: &'a [Attachment],
) -> impl Iterator<Item = &'a str> {
    let declared = declared.into_iter().flatten();
    declared
        .filter_map(|(name, driver)| driver.needs_attach().then_some(name))
        .chain(attachments.iter().map(|va| &va.driver))
        .map(String::as_str)
}

impl CsiDriver {
    pub fn needs_attach(&self) -> bool {
        self.spec.attach_required != Some(false)
    }
}

#[derive(Deserialize)]
pub(super) struct Secret {
    metadata: Meta,
}

#[derive(Deserialize)]
pub(super) struct ServiceAccount {
    metadata: Meta,
}
