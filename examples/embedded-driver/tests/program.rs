//! The example, on a real API server and with the stock role.

use anyhow::{Context, Result};
use testbed::objects::{self, ATTACHMENTS, CSI_NODES, LEASES, PVS};
use testbed::{Cluster, Scratch, Sidecar, Signal, User, until};

const DRIVER: &str = "embedded.csi.example.com";

#[tokio::test]
async fn it_attaches_detaches_and_releases_the_lease() -> Result<()> {
    let (cluster, dir) = (Cluster::shared().await?, Scratch::new()?);
    let api = cluster.api()?;
    let program = Sidecar::new(env!("CARGO_BIN_EXE_embedded-driver"))
        .args([dir.join("csi.sock")])
        .env("KUBECONFIG", cluster.kubeconfig(User::Stock))
        .env("POD_NAMESPACE", "default")
        .spawn(&dir.join("log"))?;
    for (collection, object) in [
        (CSI_NODES, objects::csi_node("node", DRIVER, "machine")),
        (PVS, objects::pv("pv", DRIVER, "disk")),
        (ATTACHMENTS, objects::attachment("va", DRIVER, "pv", "node")),
    ] {
        api.create(collection, &object).await?;
    }
    program.logged("attach disk to machine").await?;
    let attachment = async || api.get(ATTACHMENTS, "va").await;
    until("it is attached", async || {
        Ok(attachment().await?.unwrap_or_default()["status"]["attached"] == true)
    })
    .await?;

    api.delete(ATTACHMENTS, "va").await?;
    program.logged("detach disk from machine").await?;
    until("it is gone", async || Ok(attachment().await?.is_none())).await?;

    program.signal(Signal::TERM)?;
    assert!(program.exited().await?.success(), "{}", program.log());
    let name = "external-attacher-leader-embedded-csi-example-com";
    let lease = api.get(LEASES, name).await?.context("no Lease")?;
    assert_eq!(lease["spec"]["holderIdentity"], "");
    Ok(())
}

#[test]
fn it_has_under_100_lines() {
    assert!(include_str!("../src/main.rs").lines().count() < 100);
}
