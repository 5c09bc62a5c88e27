//! Stands in for the kubelet: runs a pod's sidecar on this machine, and probes it.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::{Cluster, Sidecar, http_get, until};

use crate::world::BINARY;

pub fn container<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let lists = ["initContainers", "containers"].map(|list| pod["spec"][list].as_array());
    let mut containers = lists.into_iter().flatten().flatten();
    containers
        .find(|container| container["name"] == name)
        .unwrap_or_else(|| panic!("no container {name} in {pod}"))
}

/// A container's arguments, with `$(NAME)` expanded and its first volume moved to `socket_dir`.
pub fn arguments(container: &Value, socket_dir: &Path) -> Vec<String> {
    let mount = format!(
        "{}/",
        container["volumeMounts"][0]["mountPath"].as_str().unwrap()
    );
    let expand = |argument: &Value| {
        let mut argument = argument.as_str().unwrap().to_owned();
        for variable in container["env"].as_array().into_iter().flatten() {
            let reference = format!("$({})", variable["name"].as_str().unwrap());
            argument = argument.replace(
                &reference,
                variable["value"].as_str().unwrap_or("from-the-pod"),
            );
        }
        argument.replace(&mount, &format!("{}/", socket_dir.display()))
    };
    container["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(expand)
        .collect()
}

/// The pod's sidecar, with its arguments and its ServiceAccount's token, listening on loopback only.
pub async fn sidecar(cluster: &Cluster, pod: &Value, socket_dir: &Path) -> Result<Sidecar> {
    let namespace = pod["metadata"]["namespace"]
        .as_str()
        .context("no namespace")?;
    let account = pod["spec"]["serviceAccountName"]
        .as_str()
        .context("no account")?;
    let token = cluster.service_account_token(namespace, account).await?;
    let arguments = arguments(container(pod, "csi-attacher"), socket_dir);
    Ok(Sidecar::new(BINARY)
        .args(
            arguments.iter().map(|argument| {
                argument.replace("--http-endpoint=:", "--http-endpoint=127.0.0.1:")
            }),
        )
        .kubeconfig(cluster.write_kubeconfig(&format!("{namespace}-{account}"), &token)?)
        .env("POD_NAMESPACE", namespace))
}

/// Waits until the sidecar's `livenessProbe` or `readinessProbe` gets this status.
pub async fn probed(pod: &Value, probe: &str, status: u16) -> Result<()> {
    let container = container(pod, "csi-attacher");
    let request = &container[probe]["httpGet"];
    let mut ports = container["ports"].as_array().into_iter().flatten();
    let port = ports
        .find(|port| port["name"] == request["port"])
        .context("the probe names no port")?;
    let port = serde_json::from_value(port["containerPort"].clone())?;
    let path = request["path"].as_str().context("the probe has no path")?;
    until(&format!("{probe} gets {status}"), async || {
        Ok(http_get(port, path)
            .await
            .is_ok_and(|reply| reply.0 == status))
    })
    .await
}
