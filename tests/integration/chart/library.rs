//! The library chart, from a chart of a driver's own.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use testbed::{Scratch, build, free_port};

use super::helm::Helm;
use super::kubelet::{self, probed};
use crate::command::output_of;
use crate::world::World;

const PARENT: &str = "tests/integration/chart/parent";

/// A copy of the parent chart with its dependency fetched, which writes into the chart.
fn parent_in(dir: &Scratch) -> Result<PathBuf> {
    output_of(
        Command::new("cp")
            .current_dir(build::workspace())
            .args(["-r", "--parents", "charts", PARENT])
            .arg(dir.path()),
    )?;
    let parent = dir.join(PARENT);
    output_of(
        Helm::offline()?
            .command("dependency")?
            .arg("update")
            .arg(&parent),
    )?;
    Ok(parent)
}

#[tokio::test]
async fn a_parent_charts_pod_attaches_a_volume() -> Result<()> {
    let w = World::new().await?;
    let helm = Helm::restricted(w.cluster, &w.name("csi"), &w.name("parent")).await?;
    let attacher = json!({"port": free_port()?, "socket": "/run/driver/csi.sock"});
    helm.run(
        "install",
        &parent_in(&w.dir)?,
        &json!({"driverName": w.driver.name(), "attacher": attacher}),
    )?;
    let pod = helm
        .admitted_pod(&w.api, "deployments", "controller")
        .await?;
    w.spawn(kubelet::sidecar(w.cluster, &pod, w.dir.path()).await?)?;
    probed(&pod, "readinessProbe", 200).await?;
    w.warm().await
}

#[test]
fn a_bad_argument_is_an_error_that_names_it() -> Result<()> {
    let dir = Scratch::new()?;
    let parent = parent_in(&dir)?;
    for (values, expected) in [
        (json!({"attacher": {"arg": []}}), "unknown key \"arg\""),
        (json!({"attacher": {"image": ""}}), "image is required"),
        (
            json!({"attacher": {"socket": "unix:///csi/csi.sock"}}),
            "socket must be a path",
        ),
        (
            json!({"attacher": {"port": "http"}}),
            "port must be from 1 to 65535",
        ),
        (json!({"rules": {"secret": true}}), "unknown key \"secret\""),
        (
            json!({"rules": {"secrets": "false"}}),
            "secrets must be a boolean",
        ),
        (json!({"driverName": ""}), "driverName is required"),
    ] {
        let error = Helm::offline()?
            .render(&parent, &values)
            .expect_err(expected)
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}
