//! Running a program to its end.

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
