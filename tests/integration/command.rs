//! Running a program to its end.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Its stdout. If it fails, the error has all that it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot start {program}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} ended with {}:\n{stdout}{stderr}",
        output.status
    );
    Ok(stdout)
}

/// Runs a build that must not replace the binary under test. Its target directory stays, so the next starts warm.
pub fn build_apart(command: &mut Command) -> Result<()> {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("standalone");
    // Cargo's own lock ends before the binary is read, and all these builds write one path.
    let lock = File::create(target.with_extension("lock"))?;
    lock.lock()?;
    output_of(command.env("CARGO_TARGET_DIR", target)).map(drop)
}
