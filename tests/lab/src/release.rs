//! The lab's release of our chart.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use testbed::objects::{LEASES, PODS};

use crate::guest::Node;
use crate::lab::{Lab, items};
use crate::parts;

pub const OUR_IMAGE: &str = "localhost/csi-attacher:lab";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const NAME: &str = "lab-attacher";

pub fn install(lab: &Lab) -> Result<()> {
    let backend = lab.cloud.backend();
    let values = std::fs::read_to_string(parts::file("values.yaml"))?
        .replace("BACKEND", &backend.to_string())
        .replace("DRIVER", backend.driver());
    let values = [values, lab.cloud.values(backend.driver())];
    lab.control_plane.install_chart("lab", "default", &values)
}

/// The pod that holds the Lease.
pub struct Leader(pub Value);

impl Leader {
    pub fn name(&self) -> &str {
        testbed::objects::name(&self.0)
    }

    pub fn node(&self) -> Result<Node> {
        Node::named(self.0["spec"]["nodeName"].as_str().unwrap_or_default())
    }

    /// The status of the driver's container.
    pub fn driver(&self) -> &Value {
        &self.0["status"]["initContainerStatuses"][0]
    }
}

/// Waits for a leader that is not being deleted.
pub async fn leader(lab: &Lab) -> Result<Leader> {
    let driver = lab.cloud.backend().driver().replace('.', "-");
    let lease = format!("external-attacher-leader-{driver}");
    lab.wait_for("a replica leads", async || {
        let lease = lab.get(LEASES, &lease).await?;
        let pod = match lease["spec"]["holderIdentity"].as_str() {
            None | Some("") => None,
            Some(holder) => lab.api.get(PODS, holder).await?,
        };
        let stays = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_null();
        Ok(pod.filter(stays).map(Leader))
    })
    .await
}

/// Waits until only the newest pods are left, all ready, and one of them leads.
pub async fn await_rollout(lab: &Lab) -> Result<()> {
    let pods = format!("{PODS}?labelSelector=app.kubernetes.io/name=csi-attacher");
    lab.until("the attacher has rolled out", async || {
        let deployment = lab.get(DEPLOYMENTS, NAME).await?;
        let (status, wanted) = (&deployment["status"], &deployment["spec"]["replicas"]);
        Ok(
            status["observedGeneration"] == deployment["metadata"]["generation"]
                && ["updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|it| status[it] == *wanted)
                && *wanted == lab.api.list(&pods).await?.len(),
        )
    })
    .await?;
    leader(lab).await.map(drop)
}

pub fn restart(lab: &Lab) -> Result<()> {
    let words = ["rollout", "restart", "deployment", NAME];
    lab.control_plane.kubectl(&words).map(drop)
}

/// The sidecar's container in the Deployment.
pub async fn container(lab: &Lab) -> Result<Value> {
    let deployment = lab.get(DEPLOYMENTS, NAME).await?;
    let mut containers = items(&deployment["spec"]["template"]["spec"]["containers"]);
    containers
        .next()
        .cloned()
        .context("the chart has no container")
}

/// Replaces the sidecar's container, and waits for the rollout.
pub async fn set_container(lab: &Lab, container: &Value) -> Result<()> {
    let patch = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
    lab.api.patch(DEPLOYMENTS, NAME, &patch).await?;
    await_rollout(lab).await
}

/// The report of `csi-attacher status`. It runs from the image, on this node.
pub async fn status(node: Node) -> Result<Value> {
    let script = format!(
        "ctr --namespace=k8s.io run --rm --runc-binary=crun --net-host \
         --mount=type=bind,src=/etc,dst=/etc,options=rbind:ro {OUR_IMAGE} status \
         /csi-attacher status --kubeconfig=/etc/kubeconfig -o json </dev/null || [ $? = 1 ]"
    );
    let output = node.run(&script).await?;
    let report = output.lines().find(|line| line.starts_with('{'));
    let report = report.with_context(|| format!("`status` made no report: {output}"))?;
    Ok(serde_json::from_str(report)?)
}
