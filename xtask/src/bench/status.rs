//! What `csi-attacher status` costs in a big cluster.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::objects::{self, NODES, PODS, PVCS};
use testbed::{Sidecar, User};

use super::contestant::peak_mib;
use super::results::{Figures, Metric};
use super::world::{Stage, World, each, pv_name};

/// Gives each of the crowd's volumes its PVC and its pod, and returns how many of those wait.
pub async fn add_pods(world: &World<'_>, volumes: usize, nodes: usize) -> Result<usize> {
    let (api, waits) = (&world.stage.api, |i: &usize| i % 100 < 3);
    let holds = |kind| json!({"type": kind, "status": "True", "lastTransitionTime": "2100-01-01T00:00:00Z"});
    each(0..nodes, async |i| {
        let node = json!({"metadata": {"name": world.node("crowd", i)}, "status": {"conditions": [holds("Ready")]}});
        api.create(NODES, &node).await
    })
    .await?;
    each(0..volumes, async |i| {
        let (name, claim) = (format!("shard-{i}"), format!("data-{i}"));
        api.create(PVCS, &objects::pvc(&claim, &pv_name(i))).await?;
        let env = Vec::from_iter((0..10).map(|n| json!({"name": format!("SETTING_{n}"), "value": name})));
        let pod = json!({
            "metadata": {"name": name, "labels": {"app": "shard", "statefulset.kubernetes.io/pod-name": name}},
            "spec": {
                "nodeName": world.node("crowd", i % nodes),
                "containers": [{"name": "app", "image": "app:1", "env": env, "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
            },
        });
        api.create(PODS, &pod).await?;
        if !waits(&i) {
            let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"].map(holds);
            let running = json!({"status": {"phase": "Running", "conditions": conditions}});
            api.patch(PODS, &format!("{name}/status"), &running).await?;
        }
        Ok(())
    })
    .await?;
    Ok((0..volumes).filter(waits).count())
}

/// With `--watch` the process outlives its first answer, so its peak memory can be read.
pub fn measure(stage: &Stage, binary: &Path, waiting: usize) -> Result<Figures> {
    let status = Sidecar::new(binary).args(["status", "--watch", "-o", "json"]);
    let status = status.env("KUBECONFIG", stage.cluster.kubeconfig(User::Admin));
    let (start, mut answer) = (Instant::now(), String::new());
    let mut child = status.command().stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(child.stdout.take().context("no output")?);
    let read = output.read_line(&mut answer);
    let (seconds, peak) = (start.elapsed().as_secs_f64(), peak_mib(child.id()));
    child.kill()?;
    child.wait()?;
    read?;
    let answer: Value = serde_json::from_str(&answer).context("status gave no report")?;
    let found = answer["waits"].as_array().map_or(0, Vec::len);
    ensure!(found == waiting, "status found {found} of {waiting} waits");
    Ok(vec![
        (Metric::AnswerSeconds, seconds.into()),
        (Metric::PeakMib, peak?.into()),
    ])
}
