//! Pods on a cluster with the real kube-controller-manager, and our commands run against it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use testbed::objects::{self, NODES, PODS, PVCS};
use testbed::programs::KUBECTL;
use testbed::{Cluster, Options, Sidecar, User, until};
use tokio::sync::OnceCell;

use crate::world::{BINARY, World};

/// A world on the one cluster that has the storage controllers. No kubelet runs.
pub async fn world() -> Result<World<'static>> {
    static SHARED: OnceCell<Result<Cluster>> = OnceCell::const_new();
    let options = Options {
        audit: true,
        controller_manager: true,
        ..Options::default()
    };
    let cluster = SHARED.get_or_init(|| Cluster::start(options)).await;
    World::on(cluster.as_ref().map_err(|error| anyhow!("{error:#}"))?)
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_default()
    }

    #[track_caller]
    pub fn shows(&self, code: i32, texts: &[&str]) {
        let all = format!("{}{}", self.out, self.err);
        assert_eq!(self.code, code, "{all}");
        // Long lines are wrapped.
        let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
        for text in texts {
            assert!(words(&all).contains(&words(text)), "no {text:?} in:\n{all}");
        }
    }

    /// The suggested commands that have `word` in them.
    pub fn commands(&self, word: &str) -> Vec<&str> {
        self.out
            .lines()
            .map(str::trim)
            .filter(|line| line.starts_with("KUBECONFIG=") && line.contains(word))
            .collect()
    }
}

/// Runs it off the runtime's thread, on which the mock driver may have to answer.
pub async fn run(mut command: Command) -> Result<Ran> {
    let output = tokio::task::spawn_blocking(move || command.output()).await??;
    let (out, err) = (
        String::from_utf8(output.stdout)?,
        String::from_utf8(output.stderr)?,
    );
    Ok(Ran {
        code: output.status.code().context("it was killed")?,
        out,
        err,
    })
}

/// Our binary, with `KUBECONFIG` set.
pub fn ours(kubeconfig: impl AsRef<Path>, args: &[&str]) -> Command {
    Sidecar::new(BINARY)
        .args(args)
        .env("KUBECONFIG", kubeconfig.as_ref())
        .command()
}

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

/// The least that gives a whole report.
pub fn reader_rules() -> Vec<Value> {
    let read = &["get", "list"];
    vec![
        rule(
            "",
            &[
                "pods",
                "nodes",
                "persistentvolumeclaims",
                "persistentvolumes",
            ],
            read,
        ),
        rule(
            "storage.k8s.io",
            &["volumeattachments", "csinodes", "csidrivers"],
            read,
        ),
        rule("coordination.k8s.io", &["leases"], read),
    ]
}

impl World<'_> {
    /// A ready Node with its CSINode.
    pub async fn machine(&self, name: &str) -> Result<()> {
        self.bare_machine(name).await?;
        self.node(name).await
    }

    pub async fn bare_machine(&self, name: &str) -> Result<()> {
        let managed = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        let node = json!({
            "metadata": {"name": self.name(name), "annotations": managed},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.api.create(NODES, &node).await.map(drop)
    }

    /// A PV and a PVC of one name, bound.
    pub async fn claim(&self, name: &str, pv_patch: Value) -> Result<()> {
        self.pv(name, pv_patch).await?;
        self.api
            .create(PVCS, &objects::pvc(&self.name(name), &self.name(name)))
            .await?;
        until("the claim is bound", async || {
            Ok(self.get(PVCS, name).await?["status"]["phase"] == "Bound")
        })
        .await
    }

    pub async fn pod(&self, name: &str, claim: &str, node: &str) -> Result<()> {
        let spec = json!({
            "nodeName": self.name(node),
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "app", "image": "app"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": self.name(claim)}}],
        });
        self.api
            .create(
                PODS,
                &json!({"metadata": {"name": self.name(name)}, "spec": spec}),
            )
            .await
            .map(drop)
    }

    /// A pod that has its disk and runs.
    pub async fn running_pod(&self, name: &str, claim: &str, node: &str) -> Result<()> {
        self.pod(name, claim, node).await?;
        self.has_disk(node).await?;
        self.patch(
            PODS,
            &format!("{name}/status"),
            json!({"status": {"phase": "Running"}}),
        )
        .await
    }

    pub async fn has_disk(&self, node: &str) -> Result<()> {
        until("the node has a disk", async || {
            Ok(self.get(NODES, node).await?["status"]["volumesAttached"][0].is_object())
        })
        .await
    }

    /// Our binary, as the admin.
    pub async fn inspect(&self, args: &[&str]) -> Result<Ran> {
        run(ours(self.cluster.kubeconfig(User::Admin), args)).await
    }

    /// Waits until `status pod/NAME` gives this cause, and returns its text.
    pub async fn diagnosed(&self, pod: &str, cause: &str) -> Result<Ran> {
        let (target, heading, mut last) = (
            format!("pod/{}", self.name(pod)),
            format!("] {cause}\n"),
            None,
        );
        let found = until(cause, async || {
            let ran = self
                .inspect(&["status", &target, "--stuck-after=1h"])
                .await?;
            Ok(last.insert(ran).out.contains(&heading))
        });
        let found = found.await;
        found.with_context(|| format!("{last:?}"))?;
        last.context("it never ran")
    }

    /// Runs a suggested command as the admin would: in a shell, which has no cluster of its own.
    pub async fn paste(&self, line: &str) -> Result<()> {
        let kubectl = KUBECTL.find()?;
        let shell = Sidecar::new("sh")
            .args(["-c", line])
            .env(
                "PATH",
                format!(
                    "{}:/usr/bin:/bin",
                    kubectl.parent().context("no folder")?.display()
                ),
            )
            .env("HOME", self.dir.path());
        let ran = run(shell.command()).await?;
        ensure!(ran.code == 0, "{line}: {}", ran.err);
        Ok(())
    }
}
