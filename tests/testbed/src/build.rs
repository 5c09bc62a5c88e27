//! Building the workspace's binaries, for callers outside their packages.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::programs;

/// The root of the workspace.
pub fn workspace() -> &'static Path {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    here.ancestors().nth(2).unwrap_or(here)
}

/// `cargo`, in the root of the workspace.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    // The cargo that started us set these. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let ours = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        if ours
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The variable that gives a ready-made binary in place of a build, such as `CSI_ATTACHER_BIN`.
pub fn override_variable(package: &str) -> String {
    format!("{}_BIN", package.to_uppercase().replace('-', "_"))
}

/// The binary of this package, in a debug build, unless its [`override_variable`] is set.
pub fn binary(package: &str) -> Result<PathBuf> {
    build(package, "dev")
}

/// Like [`binary`], in a release build.
pub fn release_binary(package: &str) -> Result<PathBuf> {
    build(package, "release")
}

fn build(package: &str, profile: &str) -> Result<PathBuf> {
    let variable = override_variable(package);
    if env::var_os(&variable).is_some() {
        return programs::given(&variable);
    }
    let mut cargo = cargo();
    cargo.args([
        "build",
        "--bins",
        "--package",
        package,
        "--profile",
        profile,
    ]);
    executable_of(
        cargo.arg("--message-format=json-render-diagnostics"),
        package,
    )
}

/// Runs a build of `package` whose messages are JSON, and returns the binary that it made.
pub fn executable_of(build: &mut Command, package: &str) -> Result<PathBuf> {
    let output = build
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start cargo")?;
    ensure!(output.status.success(), "cannot build {package}");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("{package} has no binary"))
}
