//! `cargo demo`: the real binary at work on a real API server.
//!
//! ```text
//! a control plane, the sidecar and a driver (mock or disk) ─▶ attach, detach ─▶ changes prints each
//! ```

mod changes;
mod disk;
mod incident;
mod mock;

use std::path::{Path, PathBuf};

use anyhow::Result;
use testbed::objects::ATTACHMENTS;
use testbed::{Api, Cluster, Options, Process, Sidecar, User, build, free_port, programs};
use tokio::signal::unix::{SignalKind, signal};

use self::changes::Changes;

#[derive(clap::Args)]
pub struct Args {
    /// Stay up at the end, and print a kubeconfig to play with
    #[arg(long)]
    keep: bool,
    /// Use the disk driver and real loop devices in place of the mock driver. Needs root
    #[arg(long = "loop")]
    loop_devices: bool,
}

pub fn run(args: &Args) -> Result<()> {
    programs::ETCD.find()?;
    programs::API_SERVER.find()?;
    let disk_driver = args.loop_devices.then(disk::prepare).transpose()?;
    let binary = build::binary("csi-attacher")?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // Dropping the demo stops all that it started.
        tokio::select! {
            outcome = play(args, binary, disk_driver) => outcome,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })?;
    println!("\nEverything is stopped.");
    Ok(())
}

async fn play(args: &Args, binary: PathBuf, disk_driver: Option<PathBuf>) -> Result<()> {
    let mut stage = Stage::new(binary).await?;
    match disk_driver {
        Some(driver) => disk::play(&mut stage, &driver, args.keep).await,
        None => mock::play(&mut stage, args.keep).await,
    }
}

/// The cluster and the sidecar, on which a story is played with some driver.
struct Stage {
    binary: PathBuf,
    metrics_port: u16,
    sidecar: Option<Process>,
    changes: Changes,
    api: Api,
    cluster: Cluster,
}

impl Stage {
    async fn new(binary: PathBuf) -> Result<Self> {
        println!("Starting etcd and kube-apiserver on loopback.");
        let cluster = Cluster::start(Options::default()).await?;
        let api = cluster.api()?;
        let changes = Changes::new(api.watch(ATTACHMENTS).await?);
        Ok(Self {
            binary,
            metrics_port: free_port()?,
            sidecar: None,
            changes,
            api,
            cluster,
        })
    }

    fn start_sidecar(&mut self, socket: &Path) -> Result<()> {
        let sidecar = Sidecar::new(&self.binary)
            .kubeconfig(self.cluster.kubeconfig(User::WithEvents))
            .socket(socket)
            .args([
                "-v=2",
                &format!("--http-endpoint=127.0.0.1:{}", self.metrics_port),
            ]);
        self.sidecar = Some(sidecar.spawn(&self.log())?);
        Ok(())
    }

    fn log(&self) -> PathBuf {
        self.cluster.dir().join("csi-attacher.log")
    }

    /// Shows each change until the attachments are as `holds` wants them.
    async fn show_until(&mut self, holds: impl Fn(&Changes) -> bool) -> Result<()> {
        let shown = tokio::time::timeout(testbed::PATIENCE, async {
            while !holds(&self.changes) {
                self.changes.show_next().await?;
            }
            Ok(())
        });
        shown.await.unwrap_or_else(|_| {
            let log = self.sidecar.as_ref().map(|sidecar| sidecar.log_tail(20));
            anyhow::bail!(
                "nothing happens. The sidecar's log ends:\n{}",
                log.unwrap_or_default()
            )
        })
    }

    /// Says how to reach the cluster, and shows each change for ever.
    async fn keep(&mut self, try_this: &str) -> Result<()> {
        println!("\nThe cluster stays up until Ctrl-C. In another terminal:\n");
        println!(
            "  export KUBECONFIG={}",
            self.cluster.kubeconfig(User::Admin).display()
        );
        println!("  kubectl get volumeattachments");
        println!("  {try_this}");
        println!("  curl http://127.0.0.1:{}/metrics", self.metrics_port);
        println!("  tail -f {}\n", self.log().display());
        loop {
            if self.changes.show_next().await.is_err() {
                // The API server ends each watch within the hour.
                self.changes.resume(self.api.watch(ATTACHMENTS).await?);
            }
        }
    }
}
