//! Keeps new pods off a node where a volume is stuck attaching. Later attaches tend to stick too.

use std::path::Path;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::ids::{InstanceId, VolumeId};
use crate::backend::cloud;
use crate::error::{Context, Kind, Result};

/// The key gives the reason, and the value names the volume.
const KEY: &str = "disk-driver/volume-stuck-attaching";

/// Returns the name of the node, which has the taint now.
pub async fn taint(
    kubeconfig: Option<&Path>,
    instance: &InstanceId,
    volume: &VolumeId,
) -> Result<String> {
    let nodes = cloud::nodes(kubeconfig).await?;
    let node = find(&nodes, instance).await?;
    let (name, version) = (node.name_any(), node.resource_version());
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    if taints.iter().all(|taint| taint.key != KEY) {
        let value = Some(volume.to_string());
        taints.push(Taint {
            key: KEY.into(),
            value,
            effect: "NoSchedule".into(),
            time_added: None,
        });
        // The patch replaces the list, so the version guards the taints of others.
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}}),
        );
        nodes
            .patch(&name, &PatchParams::default(), &patch)
            .await
            .or_fail(Kind::Transient, "taint the node")?;
    }
    Ok(name)
}

async fn find(nodes: &Api<Node>, instance: &InstanceId) -> Result<Node> {
    let is_it = |node: &Node| {
        cloud::provider_id(node).is_some_and(|id| id.parse().as_ref() == Ok(instance))
    };
    let mut page = ListParams::default().limit(200);
    loop {
        let list = nodes
            .list(&page)
            .await
            .or_fail(Kind::Transient, "list the Nodes")?;
        if let Some(node) = list.items.into_iter().find(is_it) {
            return Ok(node);
        }
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Err(
                Kind::NotFound.error(format!("no Node has {instance} in its spec.providerID"))
            );
        }
    }
}
