//! The cluster's Nodes: which instances are alive, and the taint for a stuck volume.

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

/// Keeps new pods off the node, since later attaches tend to stick too. Returns its name.
pub async fn taint(
    kubeconfig: Option<&Path>,
    instance: &InstanceId,
    volume: &VolumeId,
) -> Result<String> {
    let nodes = cloud::nodes(kubeconfig).await?;
    let mut found = None;
    each_node(&nodes, |id, node| {
        found = found.take().or((id == *instance).then_some(node));
    })
    .await?;
    let node = found.ok_or_else(|| {
        Kind::NotFound.error(format!("no Node has {instance} in its spec.providerID"))
    })?;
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

/// A Node that is an EC2 instance.
pub struct Member {
    pub instance: InstanceId,
    pub provider_id: String,
    pub is_ready: bool,
}

/// Empty if this process has no cluster, or may not list its Nodes.
pub async fn members(kubeconfig: Option<&Path>) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    let note = |instance, node: Node| {
        let conditions = node.status.iter().flat_map(|it| &it.conditions);
        let is_ready = (conditions.flatten()).any(|it| it.type_ == "Ready" && it.status == "True");
        members.push(Member {
            instance,
            provider_id: cloud::provider_id(&node).unwrap_or_default().to_owned(),
            is_ready,
        });
    };
    match async { each_node(&cloud::nodes(kubeconfig).await?, note).await }.await {
        Err(error) if error.kind == Kind::Transient => return Err(error),
        Err(error) => tracing::warn!(%error, "cannot check the region and the account"),
        Ok(()) => {}
    }
    Ok(members)
}

async fn each_node(nodes: &Api<Node>, mut note: impl FnMut(InstanceId, Node)) -> Result<()> {
    let mut page = ListParams::default().limit(200);
    loop {
        let list = nodes.list(&page).await;
        let kind = match &list {
            Err(kube::Error::Api(status)) if status.code == 403 => Kind::Denied,
            _ => Kind::Transient,
        };
        let list = list.or_fail(kind, "list the Nodes")?;
        for node in list.items {
            if let Some(Ok(instance)) = cloud::provider_id(&node).map(str::parse) {
                note(instance, node);
            }
        }
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(());
        }
    }
}
