//! One run of `cargo test`, and what it reported.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result};
use testbed::build::{cargo, override_variable};

/// Packages whose binaries are built by now, and that other packages' tests run.
const SHARED_BINARIES: [&str; 4] = ["csi-attacher", "disk-driver", "mock-driver", "xtask"];

#[derive(Default)]
pub struct Report {
    pub succeeded: bool,
    pub passed: usize,
    pub failed: Vec<String>,
    /// Each test's name and reason.
    pub ignored: Vec<(String, String)>,
}

/// Tests the workspace, with these arguments for the harness.
pub fn run(harness_args: &[String]) -> Result<Report> {
    let mut command = cargo();
    command.args([
        "test",
        "--workspace",
        "--all-features",
        "--locked",
        "--no-fail-fast",
        "--",
    ]);
    command
        .args(["--format=pretty", "--color=never"])
        .args(harness_args);
    // Spares those tests a second build with other features. Our own path is in the same folder.
    let ours = env::args_os().next().context("no program name")?;
    for package in SHARED_BINARIES {
        if env::var_os(override_variable(package)).is_none() {
            let built = std::path::absolute(&ours)?.with_file_name(package);
            command.env(override_variable(package), built);
        }
    }
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut report = Report::default();
    for line in BufReader::new(child.stdout.take().context("no stdout")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        report.read(&line);
    }
    report.succeeded = child.wait()?.success();
    Ok(report)
}

impl Report {
    fn read(&mut self, line: &str) {
        let Some((name, outcome)) = line
            .strip_prefix("test ")
            .and_then(|l| l.split_once(" ... "))
        else {
            return;
        };
        match outcome.split_once(", ").unwrap_or((outcome, "ignored")) {
            ("ok", _) => self.passed += 1,
            ("FAILED", _) => self.failed.push(name.into()),
            ("ignored", reason) => self.ignored.push((name.into(), reason.into())),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ignored_test_never_counts_as_passed() {
        let mut report = Report::default();
        for line in [
            "test a::b ... ok",
            "test c ... FAILED",
            "test d ... ignored, needs root, PEER",
            "test result: ok. 1 passed; 0 failed",
        ] {
            report.read(line);
        }
        assert_eq!((report.passed, report.failed), (1, vec!["c".into()]));
        assert_eq!(report.ignored, [("d".into(), "needs root, PEER".into())]);
    }
}
