//! `cargo xtask image`: an image of one static binary and a CA bundle, made without a container engine.
//!
//! ```text
//! binary: a static build ─▶ archive: its layer, config and manifest in an OCI tar file
//! ```

pub mod archive;
pub mod binary;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use testbed::build::workspace;

#[derive(clap::Args)]
pub struct Args {
    /// The program in the image. The disk driver needs more than one file, so only the Dockerfile builds it
    #[arg(default_value = "csi-attacher", value_parser = ["csi-attacher", "mock-driver"])]
    program: String,
    /// Pack this static binary, and build nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "target"])]
    binary: Option<PathBuf>,
    /// The cargo profile
    #[arg(long, default_value = "release")]
    profile: String,
    /// The Rust target, such as aarch64-unknown-linux-gnu [default: this machine's]
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,
    /// The name that the image gets when it is loaded [default: localhost/<PROGRAM>:dev]
    #[arg(long, value_name = "NAME:TAG")]
    tag: Option<String>,
    /// The archive [default: target/image/<PROGRAM>-<amd64|arm64>.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let program = &args.program;
    let path = match &args.binary {
        Some(path) => path.clone(),
        None => binary::build(program, &args.profile, args.target.as_deref())?,
    };
    let binary = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let architecture =
        binary::architecture(&binary).with_context(|| format!("cannot pack {}", path.display()))?;
    let tag = args
        .tag
        .clone()
        .unwrap_or_else(|| format!("localhost/{program}:dev"));
    let archive = archive::pack(program, &binary, architecture, &tag)?;

    let default = workspace().join(format!("target/image/{program}-{architecture}.tar"));
    let output = args.output.as_ref().unwrap_or(&default);
    (output.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(output, archive))
        .with_context(|| format!("cannot write {}", output.display()))?;
    println!("{}", output.display());
    Ok(())
}
