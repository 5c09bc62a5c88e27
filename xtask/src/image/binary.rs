//! Building a static binary, and checking that it is one.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use elf::abi::{EM_AARCH64, EM_X86_64, PT_INTERP};
use elf::{ElfBytes, endian::AnyEndian};
use testbed::build::{cargo, executable_of};

pub fn build(package: &str, profile: &str, target: Option<&str>) -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args([
        "rustc",
        "--locked",
        "--package",
        package,
        "--bin",
        package,
        "--profile",
        profile,
    ]);
    cargo.args(target.map(|triple| format!("--target={triple}")));
    // Unlike RUSTFLAGS, this reaches only the last crate, so the dependencies need no second build.
    cargo.args([
        "--message-format=json-render-diagnostics",
        "--",
        "-Ctarget-feature=+crt-static",
    ]);
    executable_of(&mut cargo, package)
}

/// The OCI name of the architecture of a binary that needs no other file.
pub fn architecture(binary: &[u8]) -> Result<&'static str> {
    let elf = ElfBytes::<AnyEndian>::minimal_parse(binary).context("it is not a Linux program")?;
    let segments = elf.segments().context("it is not a Linux program")?;
    ensure!(
        segments.iter().all(|segment| segment.p_type != PT_INTERP),
        "it is linked dynamically, and the image has no libraries"
    );
    match elf.ehdr.e_machine {
        EM_X86_64 => Ok("amd64"),
        EM_AARCH64 => Ok("arm64"),
        other => bail!("it is for ELF machine {other}, not for amd64 or arm64"),
    }
}
