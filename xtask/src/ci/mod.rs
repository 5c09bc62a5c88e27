//! `cargo ci`: every lint and test.

mod lint;
mod needs;
mod suite;

use anyhow::{Result, ensure};
use testbed::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD};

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

    heading("Tests");
    let plain = suite::run(args.filter.as_slice())?;
    let (mut runnable, mut not_run) = (Vec::new(), Vec::new());
    for (name, reason) in plain.ignored {
        match needs::are_met(&reason)? {
            true => runnable.push(name),
            false => not_run.push((name, reason)),
        }
    }
    let (mut passed, mut failed, mut succeeded) = (plain.passed, plain.failed, plain.succeeded);
    if !runnable.is_empty() {
        heading("Tests whose needs are met");
        let needy = suite::run(&[vec!["--ignored".into(), "--exact".into()], runnable].concat())?;
        passed += needy.passed;
        failed.extend(needy.failed);
        succeeded &= needy.succeeded;
    }

    heading("Summary");
    for (name, reason) in &not_run {
        println!("NOT RUN  {name}: {reason}");
    }
    for name in &failed {
        println!("FAILED   {name}");
    }
    println!(
        "{passed} passed, {} failed, {} NOT RUN",
        failed.len(),
        not_run.len()
    );
    ensure!(succeeded, "the tests failed");
    ensure!(passed > 0, "no test ran");
    Ok(())
}

fn heading(text: &str) {
    println!("\n==> {text}");
}
