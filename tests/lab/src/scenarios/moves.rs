//! Pods that move while nothing is wrong.

use anyhow::Result;

use crate::app::{App, Volume};
use crate::lab::{LIMIT, Lab};
use crate::release;

pub async fn resident(lab: &Lab) -> Result<()> {
    timed(lab, "csi-attacher").await?;
    let disk = lab.resident().await?.plugged(lab)?;
    lab.until("udev links the disk by its label", async || {
        Ok(disk
            .node
            .run("ls /dev/disk/by-id")
            .await?
            .contains(&disk.label))
    })
    .await
}

/// Moves the resident, and prints how long that took under this sidecar.
pub async fn timed(lab: &Lab, sidecar: &str) -> Result<()> {
    let time = lab.resident().await?.move_over(lab).await?;
    let backend = lab.cloud.backend();
    println!("{backend}:     a move takes {time:.1?} with {sidecar}");
    Ok(())
}

pub async fn drain(lab: &Lab) -> Result<()> {
    let app = lab.resident().await?;
    let old = app.writing(lab).await?;
    let (node, timeout) = (old.node.to_string(), format!("--timeout={LIMIT:?}"));
    (lab.control_plane).kubectl(&[
        "drain",
        &node,
        "--ignore-daemonsets",
        "--delete-emptydir-data",
        &timeout,
    ])?;
    app.await_successor(lab, old, old.node.other()).await?;
    lab.cordon(old.node, false).await?;
    release::await_rollout(lab).await
}

pub async fn new_app(lab: &Lab, name: &str, volume: Volume) -> Result<()> {
    let app = App::create(lab, name, volume).await?;
    app.move_over(lab).await?;
    app.remove(lab).await
}
