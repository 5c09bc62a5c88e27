//! The chart's examples, installed as docs/install.md says. On a cloud, the driver's arguments
//! and environment are replaced by those that lead to the fake.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use testbed::build::workspace;
use testbed::objects::ATTACHMENTS;

use super::moves;
use crate::app::{App, Volume};
use crate::cloud::Backend;
use crate::guest::Node;
use crate::lab::{Lab, items};
use crate::release;

const DRIVER: &str = "disk.csi.example.com";
const CLASS: Volume = Volume::OfClass("disk-driver");
const NAMESPACE: &str = "kube-system";

pub async fn run(lab: &Lab) -> Result<()> {
    on_the_cloud(lab).await.context("the cloud's example")?;
    on_loop(lab).await.context("the loop example")?;
    with_the_mock(lab)
        .await
        .context("the mock driver's example")?;

    // Helm leaves each release's Lease behind.
    lab.until("`status` lists no uninstalled driver", async || {
        let report = release::status(Node::ALL[0]).await?;
        let names = items(&report["drivers"]).map(|it| &it["name"]);
        Ok(Vec::from_iter(names) == [lab.cloud.backend().driver()])
    })
    .await
}

async fn on_the_cloud(lab: &Lab) -> Result<()> {
    let backend = lab.cloud.backend();
    let mut values = vec![example("disk-driver.yaml", &backend.to_string()).await?];
    if backend == Backend::Ebs {
        values.push(example("disk-driver-ebs.yaml", "").await?);
    }
    values.push(lab.cloud.values(DRIVER));
    install_disk_driver(lab, &values).await?;
    moves::new_app(lab, "provisioned", CLASS).await?;
    uninstall(lab).await
}

/// The guests share no kernel, so the controller and the pod stay on one of them.
async fn on_loop(lab: &Lab) -> Result<()> {
    let [_, unused] = Node::ALL;
    lab.cordon(unused, true).await?;
    let values = [
        example("disk-driver.yaml", "loop").await?,
        example("disk-driver-loop.yaml", "").await?,
    ];
    install_disk_driver(lab, &values).await?;
    let app = App::create(lab, "loop", CLASS).await?;
    app.restart(lab, app.writing(lab).await?).await?;
    app.remove(lab).await?;
    lab.cordon(unused, false).await?;
    uninstall(lab).await
}

async fn with_the_mock(lab: &Lab) -> Result<()> {
    let values = [example("mock-driver.yaml", "").await?];
    lab.control_plane
        .install_chart("example", NAMESPACE, &values)?;
    let volume = format!("--filename={}", path("mock-volume.yaml").display());
    lab.control_plane.kubectl(&["apply", &volume])?;
    let attachment = async || lab.get(ATTACHMENTS, "mock-volume").await;
    let is_attached = async || Ok(attachment().await?["status"]["attached"] == true);
    lab.until("mock-volume is attached", is_attached).await?;
    lab.control_plane
        .kubectl(&["delete", "--wait=false", &volume])?;
    let pv = async || lab.get(testbed::objects::PVS, "mock-volume").await;
    let is_gone = async || Ok(attachment().await?.is_null() && pv().await?.is_null());
    lab.until("mock-volume is gone", is_gone).await?;
    uninstall(lab).await
}

async fn install_disk_driver(lab: &Lab, values: &[String]) -> Result<()> {
    lab.control_plane
        .install_chart("example", NAMESPACE, values)?;
    for node in Node::ALL {
        lab.await_ready(node, DRIVER).await?;
    }
    Ok(())
}

async fn uninstall(lab: &Lab) -> Result<()> {
    lab.control_plane
        .helm(&["uninstall", "example", "--namespace", NAMESPACE])?;
    let pods = format!("/api/v1/namespaces/{NAMESPACE}/pods");
    let are_gone = async || Ok(lab.api.list(&pods).await?.is_empty());
    lab.until("the example's pods are gone", are_gone).await
}

fn path(name: &str) -> PathBuf {
    workspace().join("charts/csi-attacher/examples").join(name)
}

/// The text of an example. The guests get each image that it names, since they can pull none.
async fn example(name: &str, backend: &str) -> Result<String> {
    let text = fs::read_to_string(path(name))?
        .replace("REGISTRY", "registry.example.com")
        .replace("BACKEND", backend);
    let lines = text
        .lines()
        .filter(|line| line.trim().starts_with("image:"));
    for image in lines.filter_map(|line| line.split(' ').next_back()) {
        let Some((program, _)) = image.rsplit('/').next().and_then(|it| it.split_once(':')) else {
            continue;
        };
        let tag =
            format!("ctr --namespace k8s.io images tag --force localhost/{program}:lab {image}");
        for node in Node::ALL {
            node.run(&tag).await?;
        }
    }
    Ok(text)
}
