//! `cargo ci`: every lint and test.
//!
//! ```text
//! lint ─▶ list the tests ─▶ set aside those whose needs are not met ─▶ cargo test ─▶ NOT RUN: …
//! ```
//!
//! Whether the tests passed is cargo's exit code. What they print is never read.

pub mod files;
mod lint;
mod needs;

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use testbed::build::{cargo, override_variable};
use testbed::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD};

/// Packages whose binaries `cargo test` builds, and that other packages' tests run.
const SHARED_BINARIES: [&str; 4] = ["csi-attacher", "disk-driver", "mock-driver", "xtask"];

#[derive(clap::Args)]
pub struct Args {
    /// Run the tests only
    #[arg(long)]
    no_lint: bool,
    /// Run only the tests whose names have this text
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    // Say what is missing before the long build, not after it.
    for program in [ETCD, API_SERVER, CONTROLLER_MANAGER] {
        program.find()?;
    }
    if !args.no_lint {
        lint::run()?;
    }

    println!("\n==> Tests");
    let mut to_run = list(args)?;
    let (mut tests, mut not_run) = (cargo_test(args)?, Vec::new());
    for (name, reason) in needs::declared()? {
        // `--skip` takes every test that has the text in its name, so all of those are named.
        let is_meant = |test: &String| test.contains(&name);
        if to_run.iter().any(is_meant) && !needs::meet(&reason, &mut tests)? {
            tests.args(["--skip", &name]);
            let skipped = to_run.extract_if(.., |test| is_meant(test));
            not_run.extend(skipped.map(|test| format!("{test}: {reason}")));
        }
    }
    let passed = tests.status()?.success();

    println!("\n==> Summary");
    for test in &not_run {
        println!("NOT RUN  {test}");
    }
    let outcome = if passed {
        "passed"
    } else {
        "ran, not all passed"
    };
    println!("{} {outcome}, {} NOT RUN", to_run.len(), not_run.len());
    ensure!(passed, "the tests failed: cargo names them above");
    ensure!(!to_run.is_empty(), "no test ran");
    Ok(())
}

/// The names of the tests that the filter selects.
fn list(args: &Args) -> Result<Vec<String>> {
    let mut command = cargo_test(args)?;
    command.args(["--list", "--format=terse"]);
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build the tests");
    let listing = String::from_utf8(output.stdout)?;
    let names = listing.lines().filter_map(|it| it.strip_suffix(": test"));
    Ok(names.map(str::to_owned).collect())
}

/// Further arguments go to the harness.
fn cargo_test(args: &Args) -> Result<Command> {
    let mut command = cargo();
    command.args(["test", "--workspace", "--all-features", "--locked"]);
    command.args(["--no-fail-fast", "--", "--include-ignored"]);
    command.args(&args.filter);
    // Spares those tests a second build with other features. Our own path is in the same folder.
    let ours = std::path::absolute(env::args_os().next().context("no program name")?)?;
    for package in SHARED_BINARIES {
        if env::var_os(override_variable(package)).is_none() {
            command.env(override_variable(package), ours.with_file_name(package));
        }
    }
    Ok(command)
}
