//! The `status` and `check` commands. They read a cluster and change nothing.

mod check;
mod credentials;
mod lease;
mod objects;
mod reader;
mod status;
mod text;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Of the JSON output. New fields and new causes do not raise it.
const FORMAT_VERSION: u32 = 1;

const EXIT_CODES: &str = "Exit codes: 0 all is well, 1 something is stuck or failed, 2 could not run, \
                          3 no fault seen but something could not be read.";

/// Shows why a volume waits, and checks an attacher's set-up
#[derive(Parser)]
#[command(name = "csi-attacher", version)]
enum Command {
    /// Show what waits for an attach or a detach, why, and what to do
    #[command(after_help = EXIT_CODES)]
    Status(status::Args),
    /// Check what an attacher needs, and print the fix for each failure
    #[command(after_help = EXIT_CODES)]
    Check(check::Args),
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

/// The value is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Fine = 0,
    Fault = 1,
    CouldNotRun = 2,
    Incomplete = 3,
}

impl Verdict {
    fn new(fault: bool, incomplete: bool) -> Self {
        match (fault, incomplete) {
            (true, _) => Self::Fault,
            (false, true) => Self::Incomplete,
            (false, false) => Self::Fine,
        }
    }
}

/// Whether the command line is ours. A kubectl plugin never runs as the sidecar.
pub(crate) fn is_wanted(program: &OsStr, args: &[OsString]) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b"kubectl-")
        || args
            .first()
            .is_some_and(|first| first == "status" || first == "check")
}

/// `args` follow the program's name.
pub(crate) fn main(args: Vec<OsString>) -> ExitCode {
    let verdict = run(Command::parse_from(
        ["csi-attacher".into()].into_iter().chain(args),
    ))
    .unwrap_or_else(|error| {
        complain(&error);
        Verdict::CouldNotRun
    });
    ExitCode::from(verdict as u8)
}

fn run(command: Command) -> Result<Verdict> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let verdict = match command {
        Command::Status(args) => runtime.block_on(status::run(args)),
        Command::Check(args) => runtime.block_on(check::run(args)),
    };
    // A name lookup that outlived its deadline must not hold up the exit.
    runtime.shutdown_background();
    verdict
}

fn complain(error: &anyhow::Error) {
    let _ = writeln!(
        io::stderr(),
        "error: {}",
        text::printable(&format!("{error:#}"))
    );
}

/// Returns false once the reader has gone, as after `| head`.
fn print(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Names go into request paths, so each must be one plain segment.
fn object_name(name: &str) -> Result<String, &'static str> {
    let plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_'));
    let valid = plain && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.len() <= 253;
    valid
        .then(|| name.to_owned())
        .ok_or("not a Kubernetes name")
}
