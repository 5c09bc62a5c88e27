//! The mock driver as a program, with its latency and failures set by flags.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use clap::Parser;
use mock_driver::{Call, Capability, Code, Driver, Status, Verb};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

/// An in-memory CSI driver. It attaches nothing real.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// The socket to listen on, bare or after unix://
    #[arg(long)]
    endpoint: String,
    /// The driver's name
    #[arg(long, default_value = "mock.csi.example.com")]
    name: String,
    /// The ID that the Node service reports
    #[arg(long, default_value = "mock-node")]
    node_id: String,
    /// Refuse volumes that were not created here, and nodes other than --node-id
    #[arg(long)]
    strict: bool,
    /// Offer no ControllerPublishVolume
    #[arg(long)]
    no_attach: bool,
    /// Answer RESOURCE_EXHAUSTED for a node that has this many volumes
    #[arg(long, value_name = "N")]
    max_volumes_per_node: Option<usize>,
    /// How long a Publish takes
    #[arg(long, value_name = "MS", default_value_t = 0)]
    publish_ms: u64,
    /// How long an Unpublish takes
    #[arg(long, value_name = "MS", default_value_t = 0)]
    unpublish_ms: u64,
    /// Work on this many calls at once, and let the rest wait [default: no limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: Option<u16>,
    /// Fail each volume's first N Publish calls, and its first N Unpublish calls
    #[arg(long, value_name = "N", default_value_t = 0)]
    fail_first: u64,
    /// Fail this share of the calls, at random
    #[arg(long, value_name = "PERCENT", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=100))]
    fail_percent: u8,
    /// The gRPC code of a failure
    #[arg(long, value_name = "CODE", default_value_t = Code::Internal as i32, value_parser = clap::value_parser!(i32).range(1..=16))]
    fail_code: i32,
    /// The seed of --fail-percent
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// Plays the latency and the failures that the flags ask for.
struct Faults {
    flags: Flags,
    workers: Semaphore,
    tries: Mutex<HashMap<(Verb, String), u64>>,
    random: Mutex<fastrand::Rng>,
}

impl Faults {
    fn new(flags: Flags) -> Self {
        Self {
            workers: Semaphore::new(
                flags
                    .concurrency
                    .map_or(Semaphore::MAX_PERMITS, usize::from),
            ),
            tries: Mutex::default(),
            random: Mutex::new(fastrand::Rng::with_seed(flags.seed)),
            flags,
        }
    }

    async fn play(self: Arc<Self>, call: Call) -> Result<(), Status> {
        let _worker = self.workers.acquire().await;
        let latency = match call.verb {
            Verb::Publish => self.flags.publish_ms,
            Verb::Unpublish => self.flags.unpublish_ms,
        };
        if latency > 0 {
            tokio::time::sleep(Duration::from_millis(latency)).await;
        }
        match self.fails(call) {
            true => Err(Status::new(self.flags.fail_code.into(), "injected failure")),
            false => Ok(()),
        }
    }

    fn fails(&self, call: Call) -> bool {
        let mut tries = self.tries.lock().unwrap_or_else(PoisonError::into_inner);
        let mut random = self.random.lock().unwrap_or_else(PoisonError::into_inner);
        let count = tries.entry((call.verb, call.volume)).or_default();
        *count += 1;
        *count <= self.flags.fail_first || random.u8(..100) < self.flags.fail_percent
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let driver = Driver::new(&flags.name, csi_proto::socket::path(&flags.endpoint));
    driver.configure(|settings| {
        settings.node_id = flags.node_id.clone();
        settings.strict = flags.strict;
        settings.max_volumes_per_node = flags.max_volumes_per_node;
        settings.log_calls = false;
        settings.capabilities = vec![Capability::CreateDeleteVolume, Capability::ListVolumes];
    });
    if !flags.no_attach {
        driver.add_capabilities(&[
            Capability::PublishUnpublishVolume,
            Capability::PublishReadonly,
            Capability::ListVolumesPublishedNodes,
        ]);
    }
    let faults = Arc::new(Faults::new(flags));
    driver.script(move |call, _| faults.clone().play(call));

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    driver.start()?;
    eprintln!("{} listens on {}", driver.name(), driver.socket().display());
    tokio::select! {
        _ = terminate.recv() => driver.stop_gracefully().await,
        _ = interrupt.recv() => driver.stop().await,
    }
    Ok(())
}
