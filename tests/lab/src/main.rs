//! `cargo lab`: real pods on real kubelets, in virtual machines with hot-plugged disks.
//!
//! ```text
//!  this process, in its own network namespace      each guest
//!  control_plane ◀──────────────────────────────── kubelet ─▶ our chart, and an `app`'s pod
//!  cloud ◀── the disk driver's controller                                      │
//!    └─▶ guest::Guests ──── plugs a disk ────────▶ /dev/nvme1n1, /dev/sda ◀────┤ records::workload
//!  records::Ledger ◀────── each synced record ─────────────────────────────────┘
//! ```
//!
//! There is no signal handler: `testbed` ends every process and removes every folder when we end.

mod app;
mod cloud;
mod control_plane;
mod guest;
mod lab;
mod network;
mod parts;
mod records;
mod release;
mod scenarios;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::cloud::Backend;
use crate::lab::Lab;
use crate::parts::Parts;
use crate::scenarios::Scenario;

/// Carries the [`Parts`] into the network namespace, where nothing can be fetched.
const PARTS: &str = "LAB_PARTS";

/// Runs pods on real kubelets in virtual machines, and checks that they lose no write. Needs root
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
struct Args {
    /// What to run, in this order [default: all that have their programs]
    scenarios: Vec<Scenario>,
    /// The clouds to play. Each gets a new cluster
    #[arg(long, value_delimiter = ',', default_value = "ebs,gce")]
    backend: Vec<Backend>,
    /// How often to run the scenarios on each cluster
    #[arg(long, default_value = "1")]
    rounds: u32,
    /// Leave the last cluster up until Ctrl-C, also after a failure, and print its kubeconfig
    #[arg(long)]
    keep: bool,
    /// The sidecar's image, as an OCI archive [default: what `cargo xtask image` makes]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// The cargo profile of what is built
    #[arg(long, default_value = "release")]
    profile: String,
    /// Use software emulation even where there is KVM
    #[arg(long)]
    emulate: bool,
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    if let Ok(task) = env::var(records::workload::TASK) {
        return records::workload::run(&serde_json::from_str(&task)?);
    }
    let mut args = Args::parse();
    ensure!(args.rounds > 0 || args.keep, "--rounds=0 needs --keep");
    let mut not_run = Vec::new();
    if args.scenarios.is_empty() {
        (args.scenarios, not_run) =
            (Scenario::value_variants().iter()).partition(|it| it.has_its_programs());
    }
    let Ok(parts) = env::var(PARTS) else {
        return enter_namespace(&Parts::gather(&args)?);
    };
    network::create()?;
    // Plugging a disk blocks a thread.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(4)
        .enable_all()
        .build()?;
    runtime.block_on(play(&args, &serde_json::from_str(&parts)?))?;
    for scenario in not_run {
        println!("NOT RUN  {scenario}: needs {}", scenario.needs().join(", "));
    }
    Ok(())
}

fn enter_namespace(parts: &Parts) -> Result<()> {
    let error = Command::new("unshare")
        .arg("--net")
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(PARTS, serde_json::to_string(parts)?)
        .exec();
    Err(error).context("cannot start unshare")
}

async fn play(args: &Args, parts: &Parts) -> Result<()> {
    for (index, &backend) in args.backend.iter().enumerate() {
        let start = Instant::now();
        let lab = Lab::start(parts, backend).await?;
        let outcome = async {
            lab.install().await?;
            println!("{backend}: up after {:.0?}", start.elapsed());
            run_rounds(args, &lab).await
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            eprintln!("{}", lab.describe().await);
        }
        if args.keep && (outcome.is_err() || index + 1 == args.backend.len()) {
            if let Err(error) = &outcome {
                eprintln!("error: {error:#}");
            }
            println!("\nThe cluster stays up until Ctrl-C. As root, in another terminal:\n");
            println!("{}", lab.control_plane.how_to_reach()?);
            std::future::pending::<()>().await;
        }
        outcome?;
    }
    Ok(())
}

async fn run_rounds(args: &Args, lab: &Lab) -> Result<()> {
    let backend = lab.cloud.backend();
    for _ in 0..args.rounds {
        for scenario in &args.scenarios {
            let start = Instant::now();
            let outcome = scenario.run(lab).await;
            outcome.with_context(|| format!("{scenario} failed on {backend}"))?;
            println!("{backend}: ok  {scenario}, {:.0?}", start.elapsed());
        }
    }
    println!("{backend}: {}", lab.ledger.book().summary());
    Ok(())
}
