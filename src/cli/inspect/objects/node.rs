//! Nodes: whether they are up, and which disks Kubernetes believes them to have.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{AttachedVolume, Taint};
use serde::Deserialize;

use super::{Condition, holding};
use crate::model::wire::Meta;

#[derive(Deserialize)]
pub(in crate::cli::inspect) struct Node {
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

    /// When it last became ready, or stopped being so.
    pub fn changed(&self) -> Option<Timestamp> {
        let ready = (self.status.conditions.iter()).find(|it| it.r#type == "Ready");
        ready?.last_transition_time
    }

    /// When its kubelet last wrote its status, which it does at each change and every 5 minutes.
    pub fn reported(&self) -> Option<Timestamp> {
        holding(&self.status.conditions, "Ready")?.last_heartbeat_time
    }

    pub fn zone(&self) -> Option<&String> {
        self.metadata.labels.get("topology.kubernetes.io/zone")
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
