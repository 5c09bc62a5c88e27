//! The flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

#[derive(Debug, Parser)]
#[command(version, about)]
pub struct Options {
    /// Where the disks come from
    #[arg(long)]
    pub backend: BackendName,
    /// The socket to serve
    #[arg(long, env = "CSI_ENDPOINT", default_value = "unix:///csi/csi.sock")]
    pub endpoint: String,
    /// The driver's name
    #[arg(long, default_value = "disk.csi.example.com", value_parser = driver_name)]
    pub name: String,
    /// The services to run besides Identity
    #[arg(long, default_value = "all")]
    pub mode: Mode,
    /// This machine. The node service needs it or --node-name
    #[arg(long, conflicts_with = "node_name")]
    pub node_id: Option<String>,
    /// This machine's Kubernetes Node. On a cloud, the ID is read from its spec.providerID
    #[arg(long)]
    pub node_name: Option<String>,
    /// Register with the kubelet, in place of node-driver-registrar. The path of --endpoint on the host
    #[arg(long, value_name = "PATH")]
    pub kubelet_registration_path: Option<String>,
    /// Where the kubelet's plugins_registry folder is mounted
    #[arg(
        long,
        default_value = "/registration",
        requires = "kubelet_registration_path"
    )]
    pub registration_dir: PathBuf,
    /// How many volumes a node can hold [default: loop 64, ebs up to 25, gce 15]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    max_volumes_per_node: Option<u16>,
    /// How long Stage waits for the device
    #[arg(long, default_value = "30s", value_parser = duration)]
    pub device_timeout: Duration,
    /// loop: the folder of the disk images
    #[arg(long, default_value = "/var/lib/disk-driver")]
    pub state_dir: PathBuf,

    #[cfg(feature = "cloud")]
    #[command(flatten)]
    pub cloud: CloudOptions,
}

#[cfg(feature = "cloud")]
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Clouds")]
pub struct CloudOptions {
    /// The zone of a new volume whose request names none
    #[arg(long)]
    pub zone: Option<String>,
    /// The URL of the cloud's API, in place of the usual one
    #[arg(long)]
    pub cloud_endpoint: Option<reqwest::Url>,
    /// For reading and tainting Nodes [default: the pod's account]
    #[arg(long)]
    pub kubeconfig: Option<PathBuf>,
    /// The folder that holds the machine's dev and sys
    #[arg(long, default_value = "/")]
    pub host_root: PathBuf,
    /// ebs: how long a volume may stay "attaching" before its node is tainted and the attach called off
    #[cfg(feature = "ebs")]
    #[arg(long, default_value = "10m", value_parser = duration)]
    pub stuck_after: Duration,
    /// gce: the project of new and listed disks [default: that of the credentials]
    #[cfg(feature = "gce")]
    #[arg(long)]
    pub project: Option<String>,
    /// gce: a file with an OAuth token, used in place of the credential chain
    #[cfg(feature = "gce")]
    #[arg(long, requires = "project")]
    pub access_token_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum BackendName {
    Loop,
    Ebs,
    Gce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    All,
    Controller,
    Node,
}

impl Options {
    pub fn max_volumes_per_node(&self) -> u16 {
        self.max_volumes_less(0)
    }

    /// The flag, or else the default less the slots that are `taken`. CSI reads 0 as no limit.
    pub fn max_volumes_less(&self, taken: u16) -> u16 {
        let default: u16 = match self.backend {
            BackendName::Loop => 64,
            // Most Nitro instances have 28 slots. These go to the root volume and two network interfaces.
            BackendName::Ebs => 28 - 3,
            // A shared-core machine takes 16 disks, and boots from one.
            BackendName::Gce => 16 - 1,
        };
        (self.max_volumes_per_node).unwrap_or(default.saturating_sub(taken).max(1))
    }
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    Ok(text.parse::<jiff::SignedDuration>()?.try_into()?)
}

fn driver_name(name: &str) -> anyhow::Result<String> {
    let edge = |c: char| c.is_ascii_alphanumeric();
    anyhow::ensure!(
        name.len() <= 63
            && name.starts_with(edge)
            && name.ends_with(edge)
            && name.chars().all(|c| edge(c) || c == '-' || c == '.'),
        "use up to 63 letters, digits, '-' and '.', with a letter or digit at each end"
    );
    Ok(name.to_owned())
}
