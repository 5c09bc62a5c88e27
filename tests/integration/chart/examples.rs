//! The example values, used as docs/install.md says.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use testbed::objects::ATTACHMENTS;
use testbed::programs::KUBECTL;
use testbed::{Cluster, Process, Scratch, User, build, free_port, until};

use super::helm::{Helm, chart};
use super::kubelet::{self, arguments, container};
use crate::command::output_of;

fn install(helm: &Helm, files: &[&str], backend: &str) -> Result<()> {
    let mut install = helm.command("install")?;
    install
        .arg(&helm.release)
        .arg(chart())
        .arg(format!("--set=attacher.port={}", free_port()?));
    for name in files {
        let text = fs::read_to_string(chart().join("examples").join(name))?;
        let text = text
            .replace("REGISTRY", "registry.example.com")
            .replace("BACKEND", backend);
        install.arg("--values").arg(helm.values_file(name, &text)?);
    }
    output_of(&mut install).map(drop)
}

#[tokio::test]
async fn the_mock_drivers_example_attaches_its_volume() -> Result<()> {
    let mock_driver = build::binary("mock-driver")?;
    let cluster = Cluster::shared().await?;
    let api = cluster.api()?;
    let helm = Helm::restricted(cluster, "mock-example", "mock").await?;
    install(&helm, &["mock-driver.yaml"], "")?;

    let pod = helm.controller(&api).await?;
    let dir = Scratch::new()?;
    let driver_args = arguments(container(&pod, "driver"), dir.path());
    let _driver = Process::spawn(
        Command::new(mock_driver).args(driver_args),
        &dir.join("driver.log"),
    )?;
    let sidecar = kubelet::sidecar(cluster, &pod, dir.path())
        .await?
        .spawn(&dir.join("sidecar.log"))?;
    let mut kubectl = Command::new(KUBECTL.find()?);
    kubectl
        .env_clear()
        .env("HOME", dir.path())
        .env("KUBECONFIG", cluster.kubeconfig(User::Admin));
    output_of(
        kubectl
            .args(["apply", "--filename"])
            .arg(chart().join("examples/mock-volume.yaml")),
    )?;
    until("mock-volume is attached", async || {
        sidecar.ensure_running()?;
        Ok(api.get(ATTACHMENTS, "mock-volume").await?.unwrap()["status"]["attached"] == true)
    })
    .await
}

#[tokio::test]
async fn the_disk_drivers_examples_install_and_only_loop_has_a_privileged_controller() -> Result<()>
{
    let cluster = Cluster::shared().await?;
    let api = cluster.api()?;
    let helm = Helm::on(cluster, "kube-system", "disk")?;
    let restricted = Helm::restricted(cluster, "disk-example", "disk").await?;
    for (backend, files) in [
        ("gce", &["disk-driver.yaml"][..]),
        ("ebs", &["disk-driver.yaml", "disk-driver-ebs.yaml"]),
        ("loop", &["disk-driver.yaml", "disk-driver-loop.yaml"]),
    ] {
        install(&helm, files, backend)?;
        let node = helm
            .admitted_pod(&api, "daemonsets", "disk-driver-node")
            .await?;
        let controller = helm.controller(&api).await?;
        assert_eq!(
            container(&node, "driver")["image"],
            container(&controller, "driver")["image"]
        );
        let pod = json!({"metadata": {"name": "controller"}, "spec": controller["spec"]});
        let admitted = api
            .create(&restricted.path("api/v1", "pods?dryRun=All"), &pod)
            .await;
        assert_eq!(
            admitted.is_ok(),
            backend != "loop",
            "{backend}: {admitted:?}"
        );
        helm.uninstall()?;
    }
    Ok(())
}
