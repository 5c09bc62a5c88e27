//! The fields of each object that `status` and `check` read.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::lease::Lease;
use crate::model::record::{self, Record, RecordError};
use crate::model::volume::{CsiVolume, PvMeta, VolumeSpec};
use crate::model::{names, wire};

pub(super) trait Object: DeserializeOwned {
    const API: &str;
    const RESOURCE: &str;

    fn name(&self) -> &str;
}

macro_rules! objects {
    ($($kind:ty: $api:literal, $resource:literal, $($name:ident).+;)*) => {$(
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
    Attachment: "/apis/storage.k8s.io/v1", "volumeattachments", metadata.name;
    CsiDriver: "/apis/storage.k8s.io/v1", "csidrivers", metadata.name;
    CsiNode: "/apis/storage.k8s.io/v1", "csinodes", metadata.name;
    Lease: "/apis/coordination.k8s.io/v1", "leases", metadata.name;
    Node: "/api/v1", "nodes", metadata.name;
    Pod: "/api/v1", "pods", metadata.name;
    Pv: "/api/v1", "persistentvolumes", name;
    Pvc: "/api/v1", "persistentvolumeclaims", metadata.name;
    Secret: "/api/v1", "secrets", metadata.name;
    ServiceAccount: "/api/v1", "serviceaccounts", metadata.name;
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub creation_timestamp: Timestamp,
    pub deletion_timestamp: Option<Timestamp>,
    pub finalizers: Vec<String>,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "csi-attacher/record")]
    record: Option<String>,
    #[serde(rename = "csi.alpha.kubernetes.io/node-id")]
    node_id: Option<String>,
    #[serde(rename = "volumes.kubernetes.io/controller-managed-attach-detach")]
    controller_managed: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Attachment {
    pub metadata: Meta,
    pub spec: AttachmentSpec,
    #[serde(default)]
    pub status: AttachmentStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AttachmentSpec {
    pub attacher: String,
    pub node_name: String,
    source: Source,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Source {
    persistent_volume_name: Option<String>,
    inline_volume_spec: Option<Box<Inline>>,
}

#[derive(Deserialize)]
#[serde(from = "VolumeSpec")]
struct Inline(Option<CsiVolume>);

impl From<VolumeSpec> for Inline {
    fn from(spec: VolumeSpec) -> Self {
        Self(CsiVolume::from_inline(spec).ok())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct AttachmentStatus {
    pub attached: bool,
    pub attach_error: Option<VolumeError>,
    pub detach_error: Option<VolumeError>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct VolumeError {
    pub time: Option<Timestamp>,
    pub message: String,
}

impl Attachment {
    pub fn pv_name(&self) -> Option<&str> {
        self.spec.source.persistent_volume_name.as_deref()
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Attached, and meant to stay so.
    pub fn is_settled(&self) -> bool {
        self.status.attached && !self.is_deleting() && self.status.attach_error.is_none()
    }

    /// Attached for Kubernetes, though the driver lost the disk and does not attach it again.
    pub fn is_lost(&self) -> bool {
        self.status.attached && !self.is_deleting() && self.status.attach_error.is_some()
    }

    pub fn has_our_finalizer(&self) -> bool {
        self.metadata
            .finalizers
            .contains(&names::finalizer(&self.spec.attacher))
    }

    pub fn volume<'a>(&'a self, pv: Option<&'a Pv>) -> Option<&'a CsiVolume> {
        match &self.spec.source.inline_volume_spec {
            Some(inline) => inline.0.as_ref(),
            None => pv?.volume.as_ref(),
        }
    }

    /// The record's first, since the PV may have been made anew for another disk.
    pub fn handle(&self, pv: Option<&Pv>) -> Option<String> {
        match self.record() {
            Some(record) => Some(record.handle.to_string()),
            None => Some(self.volume(pv)?.handle.to_string()),
        }
    }

    /// Every ID under which the disk may be attached.
    pub fn node_ids(&self, current: Option<&str>) -> Vec<String> {
        let recorded = self
            .record()
            .into_iter()
            .flat_map(|record| record.node_ids)
            .map(|id| id.to_string());
        let annotations = self.annotations();
        let (latest, _) = annotations.own(&self.metadata.uid, self.has_our_finalizer());
        let others = latest.into_iter().chain(current).map(str::to_owned);
        recorded
            .chain(others)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    fn annotations(&self) -> record::Annotations {
        let Annotations {
            node_id, record, ..
        } = &self.metadata.annotations;
        record::Annotations {
            node_id: node_id.clone(),
            record: record.clone(),
        }
    }

    fn own_record(&self) -> Result<Option<Record>, RecordError> {
        self.annotations()
            .own(&self.metadata.uid, self.has_our_finalizer())
            .1
    }

    fn record(&self) -> Option<Record> {
        self.own_record().ok()?
    }

    pub fn record_error(&self) -> Option<RecordError> {
        self.own_record().err()
    }
}

#[derive(Deserialize)]
#[serde(from = "wire::PersistentVolume")]
pub(super) struct Pv {
    pub name: String,
    pub deleting: bool,
    /// `None` for a source that no CSI driver serves, such as NFS.
    pub driver: Option<String>,
    pub claim: Option<Claim>,
    pub volume: Option<CsiVolume>,
}

pub(super) struct Claim {
    pub namespace: String,
    pub name: String,
}

impl From<wire::PersistentVolume> for Pv {
    fn from(wire::PersistentVolume { metadata, spec }: wire::PersistentVolume) -> Self {
        let meta = PvMeta {
            name: &metadata.name,
            labels: &metadata.labels,
            annotations: &metadata.annotations,
        };
        Self {
            deleting: metadata.deletion_timestamp.is_some(),
            driver: spec.driver().map(str::to_owned),
            claim: spec.claim_ref.as_ref().map(|claim| Claim {
                namespace: claim.namespace.clone(),
                name: claim.name.clone(),
            }),
            volume: CsiVolume::from_pv(meta, spec).ok(),
            name: metadata.name,
        }
    }
}

impl Pv {
    pub fn is_single_node(&self) -> bool {
        self.volume
            .as_ref()
            .is_some_and(|volume| volume.access.is_ok_and(|access| !access.is_multi_node()))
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
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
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
            .unwrap_or(self.metadata.creation_timestamp)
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

#[derive(Deserialize)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    volumes_in_use: Vec<String>,
    volumes_attached: Vec<AttachedVolume>,
}

#[derive(Deserialize)]
struct AttachedVolume {
    name: String,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        holding(&self.status.conditions, "Ready").is_some()
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }

    pub fn is_controller_managed(&self) -> bool {
        self.metadata.annotations.controller_managed.is_some()
    }

    pub fn reports_attached(&self, driver: &str, handle: &str) -> bool {
        let name = unique_name(driver, handle);
        self.status
            .volumes_attached
            .iter()
            .any(|volume| volume.name == name)
    }

    pub fn reports_in_use(&self, driver: &str, handle: &str) -> bool {
        self.status
            .volumes_in_use
            .contains(&unique_name(driver, handle))
    }
}

fn unique_name(driver: &str, handle: &str) -> String {
    format!("kubernetes.io/csi/{driver}^{handle}")
}

pub(super) use wire::CsiNode;

#[derive(Deserialize)]
pub(super) struct CsiDriver {
    metadata: Meta,
    spec: CsiDriverSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CsiDriverSpec {
    attach_required: Option<bool>,
}

/// The drivers that need an attacher, some of them more than once.
pub(super) fn attaching_drivers<'a>(
    declared: Option<&'a HashMap<String, CsiDriver>>,
    attachments: &'a [Attachment],
) -> impl Iterator<Item = &'a str> {
    let declared = declared.into_iter().flatten();
    declared
        .filter_map(|(name, driver)| driver.needs_attach().then_some(name))
        .chain(attachments.iter().map(|va| &va.spec.attacher))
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
