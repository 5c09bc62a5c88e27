//! Runs programs, never through a shell. Errors leave the arguments out: they hold mount options.

use std::process::{Command, Output};

use crate::error::{Context, Error, Kind, Result};

/// Returns the standard output of a command that must succeed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = output(command)?;
    if !output.status.success() {
        return Err(failure(command, &output));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn output(command: &mut Command) -> Result<Output> {
    let output = command.env("LC_ALL", "C").output();
    output.or_fail(
        Kind::Internal,
        format_args!("run {}", command.get_program().display()),
    )
}

pub fn failure(command: &Command, output: &Output) -> Error {
    let (program, stderr) = (
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr),
    );
    Kind::Internal.error(format!(
        "{program} failed ({}): {}",
        output.status,
        stderr.trim()
    ))
}
