//! Pods, and the Events about them and their disks.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaimVolumeSource;
use serde::Deserialize;

use super::{Condition, Head, holding};
use crate::model::{volume::ObjectRef, wire};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::cli::inspect) struct Pod {
    pub metadata: Head,
    pub spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::cli::inspect) struct PodSpec {
    pub node_name: Option<String>,
    pub service_account_name: Option<String>,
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
        self.status.phase == "Pending" && self.metadata.deleted.is_none()
    }

    /// Time spent in the scheduler's queue is no wait for a disk.
    pub fn scheduled_at(&self) -> Timestamp {
        let scheduled = holding(&self.status.conditions, "PodScheduled");
        scheduled
            .and_then(|condition| condition.last_transition_time)
            .unwrap_or(self.metadata.created)
    }

    /// The kubelet sets this condition once the volumes are mounted, from Kubernetes 1.29 on.
    pub fn mounted_at(&self) -> Option<Timestamp> {
        holding(&self.status.conditions, "PodReadyToStartContainers")?.last_transition_time
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::cli::inspect) struct Event {
    pub metadata: Head,
    pub involved_object: ObjectRef,
    pub message: String,
    last_timestamp: Option<String>,
}

impl Event {
    pub fn last_seen(&self) -> Timestamp {
        wire::time(self.last_timestamp.as_deref()).unwrap_or(self.metadata.created)
    }
}
