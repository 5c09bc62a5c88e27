//! Running `helm`, cut off from the user's own configuration and clusters.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::objects::merged;
use testbed::programs::HELM;
use testbed::{Api, Cluster, Scratch, User, build};

use crate::command::output_of;

pub fn chart() -> PathBuf {
    build::workspace().join("charts/csi-attacher")
}

/// The values that the chart requires, changed by a merge patch.
pub fn values(driver: &str, patch: Value) -> Value {
    let required = json!({"attacher": {"image": "attacher:1"}, "driver": {"name": driver, "image": "driver:1"}});
    merged(required, patch)
}

/// `helm`, for one release.
pub struct Helm {
    pub release: String,
    pub namespace: String,
    kubeconfig: Option<PathBuf>,
    home: Scratch,
}

impl Helm {
    /// For the commands that need no cluster. The release is `ours`, in the namespace `csi`.
    pub fn offline() -> Result<Self> {
        Ok(Self {
            release: "ours".into(),
            namespace: "csi".into(),
            kubeconfig: None,
            home: Scratch::new()?,
        })
    }

    pub fn on(cluster: &Cluster, namespace: &str, release: &str) -> Result<Self> {
        let kubeconfig = Some(cluster.kubeconfig(User::Admin));
        Ok(Self {
            release: release.into(),
            namespace: namespace.into(),
            kubeconfig,
            home: Scratch::new()?,
        })
    }

    /// In a new namespace that enforces the restricted Pod Security level.
    pub async fn restricted(cluster: &Cluster, namespace: &str, release: &str) -> Result<Self> {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let object = json!({"metadata": {"name": namespace, "labels": labels}});
        cluster.api()?.create("/api/v1/namespaces", &object).await?;
        Self::on(cluster, namespace, release)
    }

    pub fn command(&self, verb: &str) -> Result<Command> {
        let mut helm = Command::new(HELM.find()?);
        helm.env_clear().env("HOME", self.home.path());
        helm.envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
        helm.args([verb, "--namespace", &self.namespace]);
        Ok(helm)
    }

    /// `install`, `upgrade` or `template`.
    pub fn run(&self, verb: &str, chart: &Path, values: &Value) -> Result<String> {
        let file = self.values_file("values.json", &values.to_string())?;
        output_of(
            self.command(verb)?
                .arg(&self.release)
                .arg(chart)
                .arg("--values")
                .arg(file),
        )
    }

    pub fn values_file(&self, name: &str, text: &str) -> Result<PathBuf> {
        let file = self.home.join(name);
        std::fs::write(&file, text)?;
        Ok(file)
    }

    pub fn uninstall(&self) -> Result<()> {
        output_of(self.command("uninstall")?.arg(&self.release)).map(drop)
    }

    /// The objects that the chart makes of these values.
    pub fn render(&self, chart: &Path, values: &Value) -> Result<Vec<Value>> {
        Ok(serde_saphyr::from_multiple(
            &self.run("template", chart, values)?,
        )?)
    }

    /// The path of a collection in the release's namespace. `group` is like `apis/apps/v1`.
    pub fn path(&self, group: &str, resource: &str) -> String {
        format!("/{group}/namespaces/{}/{resource}", self.namespace)
    }

    /// The pod template of an installed Deployment or DaemonSet, once admission has accepted a pod made of it.
    pub async fn admitted_pod(&self, api: &Api, resource: &str, name: &str) -> Result<Value> {
        let owner = api.get(&self.path("apis/apps/v1", resource), name).await?;
        let template =
            owner.with_context(|| format!("no {name} in {resource}"))?["spec"]["template"].take();
        let pod = merged(template, json!({"metadata": {"name": name}}));
        let admitted = api
            .create(&self.path("api/v1", "pods?dryRun=All"), &pod)
            .await?;
        ensure!(admitted["kind"] == "Pod", "not a pod: {admitted}");
        Ok(admitted)
    }

    /// [`Self::admitted_pod`] for our chart's controller.
    pub async fn controller(&self, api: &Api) -> Result<Value> {
        self.admitted_pod(api, "deployments", &format!("{}-attacher", self.release))
            .await
    }
}

pub fn of_kind<'a>(objects: &'a [Value], kind: &str) -> Option<&'a Value> {
    objects.iter().find(|object| object["kind"] == kind)
}
