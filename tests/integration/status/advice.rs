//! Each test meets one fault, does what `status` says, and sees the wait end.

use anyhow::Result;
use mock_driver::Capability;
use serde_json::json;
use testbed::objects::{self, ATTACHMENTS, CSI_NODES, NODES, PODS, PVCS, PVS};
use testbed::{User, until};

use super::stage::world;
use crate::world::{LONG_LEASE, World};

impl World<'_> {
    async fn waits_no_more(&self, target: &str, name: &str) -> Result<()> {
        let args = [
            "status",
            &format!("{target}/{}", self.name(name)),
            "-o",
            "json",
        ];
        let is_clear = async || Ok(self.inspect(&args).await?.json()["waits"] == json!([]));
        until("nothing waits", is_clear).await
    }

    /// As the kubelet reports a mount.
    async fn mount(&self, node: &str, handle: &str) -> Result<()> {
        let name = format!("kubernetes.io/csi/{}^{handle}", self.driver.name());
        let status = json!({"status": {"volumesInUse": [name]}});
        self.patch(NODES, &format!("{node}/status"), status).await
    }
}

#[tokio::test]
async fn a_pod_that_cannot_stop_on_a_dead_node_gives_up_its_disk_after_the_taint() -> Result<()> {
    let w = world().await?;
    w.start(&[])?;
    w.machine("n1").await?;
    w.claim("a", json!({})).await?;
    w.running_pod("db", "a", "n1").await?;
    w.mount("n1", "vol-a").await?;
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    w.patch(NODES, "n1/status", silent).await?;
    w.api
        .delete(PODS, &format!("{}?gracePeriodSeconds=1", w.name("db")))
        .await?;
    let ran = w.diagnosed("db", "held-by-down-node").await?;
    ran.shows(1, &["the pod cannot stop"]);
    w.paste(ran.commands("taint")[0]).await?;
    w.diagnosed("db", "held-by-down-node")
        .await?
        .shows(1, &["marked out of service"]);
    // The pod's garbage collector does this for the taint, and does not run here.
    w.api
        .delete(PODS, &format!("{}?gracePeriodSeconds=0", w.name("db")))
        .await?;
    w.waits_no_more("node", "n1").await?;
    until("the disk is free", async || Ok(w.disks().is_empty())).await
}

#[tokio::test]
async fn a_pv_with_another_ones_handle_gets_the_disk_when_that_pod_stops() -> Result<()> {
    let w = world().await?;
    w.start(&[])?;
    w.machine("n1").await?;
    w.machine("n2").await?;
    w.claim("a", json!({})).await?;
    w.claim("twin", json!({"spec": {"csi": {"volumeHandle": "vol-a"}}}))
        .await?;
    w.running_pod("first", "a", "n1").await?;
    w.pod("second", "twin", "n2").await?;
    let ran = w.diagnosed("second", "held-by-pod").await?;
    ran.shows(
        0,
        &[&format!("through PV {}", w.name("a")), "Stop that pod"],
    );
    w.delete(PODS, "first").await?;
    w.waits_no_more("pod", "second").await?;

    let volumes = ["a", "twin"]
        .map(|it| json!({"name": it, "persistentVolumeClaim": {"claimName": w.name(it)}}));
    let spec = json!({"nodeName": w.name("n2"), "terminationGracePeriodSeconds": 0, "containers": [{"name": "app", "image": "app"}], "volumes": volumes});
    w.api
        .create(
            PODS,
            &json!({"metadata": {"name": w.name("both")}, "spec": spec}),
        )
        .await?;
    w.diagnosed("both", "same-disk")
        .await?
        .shows(1, &["only one of the PVCs"]);
    w.delete(PODS, "both").await?;
    w.pod("both", "a", "n2").await?;
    w.waits_no_more("pod", "both").await
}

/// On the cluster with no controller manager, so that nothing else deletes the attachment.
#[tokio::test]
async fn an_attachment_that_no_pod_needs_is_deleted_and_its_pv_can_go() -> Result<()> {
    let w = World::new().await?;
    w.start(&[])?;
    w.machine("n1").await?;
    let claim = json!({"namespace": "default", "name": w.name("gone")});
    w.attach_with("a", "n1", json!({"spec": {"claimRef": claim}}))
        .await?;
    w.attached("a").await?;
    w.patch(PVS, "a/status", json!({"status": {"phase": "Released"}}))
        .await?;
    let status = async || {
        w.inspect(&["status", &format!("pv/{}", w.name("a")), "--stuck-after=0s"])
            .await
    };
    let young = status().await?;
    young.shows(1, &["not-needed", "has lost its PVC"]);
    assert_eq!(young.commands("delete"), [""; 0]);

    // The advice waits until the attachment is a minute old.
    tokio::time::sleep(std::time::Duration::from_secs(61)).await;
    let ran = status().await?;
    let delete = ran.commands("delete")[0];
    assert!(
        w.paste(&delete.replace("?uid=", "?uid=another"))
            .await
            .is_err()
    );
    w.paste(delete).await?;
    w.gone_from(ATTACHMENTS, "a").await?;
    status()
        .await?
        .shows(0, &["Nothing that you asked about waits"]);
    assert_eq!(w.disks(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_pv_that_misspells_its_driver_is_made_anew() -> Result<()> {
    let w = world().await?;
    w.start(&[])?;
    w.machine("n1").await?;
    w.claim("a", json!({"spec": {"csi": {"driver": w.name("typo")}}}))
        .await?;
    w.pod("web", "a", "n1").await?;
    let ran = w.diagnosed("web", "unknown-driver").await?;
    ran.shows(
        1,
        &[&format!("this node has {}", w.driver.name()), "Retain"],
    );
    for (collection, name) in [(PODS, "web"), (PVCS, "a"), (PVS, "a")] {
        w.delete(collection, name).await?;
        w.gone_from(collection, name).await?;
    }
    w.claim("a", json!({})).await?;
    w.pod("web", "a", "n1").await?;
    w.waits_no_more("pod", "web").await?;
    assert_eq!(w.disks(), ["vol-a id-n1"]);
    Ok(())
}

#[tokio::test]
async fn a_leader_that_may_not_write_the_status_is_granted_that() -> Result<()> {
    let w = world().await?;
    let mut rules = User::Stock.rules();
    rules.retain(|rule| rule["resources"] != json!(["volumeattachments/status"]));
    let account = w.cluster.account_with(&w.name("old"), &rules).await?;
    w.spawn(w.sidecar().kubeconfig(account).args(LONG_LEASE))?;
    w.machine("n1").await?;
    w.claim("a", json!({})).await?;
    w.pod("web", "a", "n1").await?;
    w.called(mock_driver::Verb::Publish, 1).await?;
    w.diagnosed("web", "in-flight")
        .await?
        .shows(0, &["no permission on volumeattachments/status"]);

    // The holder of the Lease is the name of the leader's pod.
    let spec = json!({"serviceAccountName": w.name("old"), "containers": [{"name": "app", "image": "app"}]});
    let leader = json!({"metadata": {"name": w.lease().await?["holderIdentity"]}, "spec": spec});
    w.api.create(PODS, &leader).await?;
    let ran = w.diagnosed("web", "no-permission").await?;
    w.api.delete(PODS, objects::name(&leader)).await?;
    let (_, words) = ran.commands("check")[0]
        .split_once("csi-attacher ")
        .unwrap();
    let checked = w.inspect(&Vec::from_iter(words.split(' '))).await?;
    for command in checked.commands("kubectl") {
        w.paste(command).await?;
    }
    w.waits_no_more("pod", "web").await
}

#[tokio::test]
async fn a_node_with_another_ones_id_gets_its_own_and_the_disk_follows() -> Result<()> {
    let w = world().await?;
    w.start(&[])?;
    w.machine("n1").await?;
    w.bare_machine("clone").await?;
    w.node_with_id("clone", "id-n1").await?;
    w.claim("a", json!({})).await?;
    w.pod("web", "a", "clone").await?;
    w.has_disk("clone").await?;
    w.diagnosed("web", "shared-node-id")
        .await?
        .shows(0, &["the same node ID id-n1"]);
    w.delete(CSI_NODES, "clone").await?;
    w.node("clone").await?;
    w.delete(PODS, "web").await?;
    until("the disk is free", async || Ok(w.disks().is_empty())).await?;
    w.pod("web", "a", "clone").await?;
    w.waits_no_more("pod", "web").await?;
    assert_eq!(w.disks(), ["vol-a id-clone"]);
    Ok(())
}

#[tokio::test]
async fn a_pod_whose_disk_was_attached_again_is_restarted() -> Result<()> {
    let w = world().await?;
    w.driver.add_capabilities(&[
        Capability::ListVolumes,
        Capability::ListVolumesPublishedNodes,
    ]);
    w.spawn(
        w.sidecar()
            .kubeconfig(w.cluster.kubeconfig(User::WithEvents))
            .args(["--reconcile-sync=200ms"]),
    )?;
    w.machine("n1").await?;
    w.claim("a", json!({})).await?;
    w.running_pod("web", "a", "n1").await?;
    w.mount("n1", "vol-a").await?;
    // Times are kept in whole seconds.
    crate::world::settle().await;
    w.driver.set_attached("vol-a", "id-n1", false);
    let ran = w.diagnosed("web", "disk-was-lost").await?;
    w.paste(ran.commands("delete pod")[0]).await?;
    w.running_pod("web", "a", "n1").await?;
    w.waits_no_more("pod", "web").await
}
