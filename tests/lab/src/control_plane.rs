//! The API server with every controller and the scheduler, and the programs that operators use on it.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::programs::{CONTROLLER_MANAGER, HELM, KUBECTL, Program, SCHEDULER};
use testbed::{Cluster, Options, Process, User};

use crate::network::{Forward, HOST};

pub struct ControlPlane {
    controllers: [Process; 2],
    _forward: Forward,
    pub cluster: Cluster,
}

impl ControlPlane {
    pub async fn start() -> Result<Self> {
        let cluster = Cluster::start(Options {
            own_controllers: true,
            api_server_flags: vec!["--kubelet-preferred-address-types=InternalIP".into()],
            ..Options::default()
        })
        .await?;
        let start = |program: Program, flags: &[&str]| {
            let mut command = Command::new(program.find()?);
            command.current_dir(cluster.dir()).args(flags);
            command.args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"]);
            let log = cluster.dir().join(format!("{}.log", program.name));
            Process::spawn(command.arg(cluster.kubeconfig(User::Admin)), &log)
        };
        let flags = [
            &format!("--root-ca-file={}", cluster.ca_file().display()),
            "--flex-volume-plugin-dir=flex",
            "--node-monitor-grace-period=25s",
            "--pvclaimbinder-sync-period=1s",
        ];
        Ok(Self {
            controllers: [start(CONTROLLER_MANAGER, &flags)?, start(SCHEDULER, &[])?],
            _forward: Forward::new(443, cluster.port()).await?,
            cluster,
        })
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.controllers
            .iter()
            .try_for_each(Process::ensure_running)
    }

    /// For a guest, which has the CA in `/etc/ca.crt`.
    pub fn kubelets_kubeconfig(&self) -> Value {
        let server =
            json!({"server": format!("https://{HOST}"), "certificate-authority": "/etc/ca.crt"});
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": self.cluster.token(User::Admin)}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        })
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.output_of(KUBECTL, args)
    }

    pub fn helm(&self, args: &[&str]) -> Result<String> {
        self.output_of(HELM, args)
    }

    /// Installs our chart. Each of `values` is the text of one file.
    pub fn install_chart(&self, release: &str, namespace: &str, values: &[String]) -> Result<()> {
        let chart = testbed::build::workspace().join("charts/csi-attacher");
        let (chart, mut files) = (chart.to_string_lossy(), Vec::new());
        for (index, text) in values.iter().enumerate() {
            let name = format!("{release}-{index}.yaml");
            fs::write(self.cluster.dir().join(&name), text)?;
            files.push(name);
        }
        let values = format!("--values={}", files.join(","));
        self.helm(&[
            "install",
            release,
            &chart,
            "--namespace",
            namespace,
            &values,
        ])
        .map(drop)
    }

    pub fn how_to_reach(&self) -> Result<String> {
        Ok(format!(
            "  nsenter --net=/proc/{}/ns/net\n  export KUBECONFIG={}\n  {} get pods,volumeattachments",
            std::process::id(),
            self.cluster.kubeconfig(User::Admin).display(),
            KUBECTL.find()?.display(),
        ))
    }

    fn output_of(&self, program: Program, args: &[&str]) -> Result<String> {
        let mut command = Command::new(program.find()?);
        command.args(args).current_dir(self.cluster.dir());
        command.env_clear().env("HOME", self.cluster.dir());
        command.env("KUBECONFIG", self.cluster.kubeconfig(User::Admin));
        let output =
            (command.output()).with_context(|| format!("cannot start {}", program.name))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{} {args:?}: {complaint}",
            program.name
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
