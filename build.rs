//! Compiles the CSI messages, without `protoc`, and names the build.

use std::env;

/// Messages that hold secrets or mount flags, at any depth. Without `Debug` they cannot be logged.
/// The names have no leading dot, which would also match the harmless types nested in them.
const SENSITIVE: [&str; 11] = [
    "VolumeCapability",
    "VolumeCapability.MountVolume",
    "CreateVolumeRequest",
    "DeleteVolumeRequest",
    "ControllerPublishVolumeRequest",
    "ControllerUnpublishVolumeRequest",
    "ValidateVolumeCapabilitiesRequest",
    "ValidateVolumeCapabilitiesResponse",
    "ValidateVolumeCapabilitiesResponse.Confirmed",
    "NodeStageVolumeRequest",
    "NodePublishVolumeRequest",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .btree_map(".")
        .skip_debug(SENSITIVE)
        .compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    name_the_build()
}

/// `cargo xtask release` gives the commit. Asking git here would make each commit a full rebuild.
fn name_the_build() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-env-changed=CSI_ATTACHER_COMMIT");
    let version = env::var("CARGO_PKG_VERSION")?;
    let commit = env::var("CSI_ATTACHER_COMMIT").unwrap_or_default();
    if !commit.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(format!("CSI_ATTACHER_COMMIT is not a commit's hash: {commit:?}").into());
    }
    let (version, commit) = match &*commit {
        "" => (version, "unknown"),
        commit => (format!("{version} (commit {commit})"), commit),
    };
    println!("cargo::rustc-env=CSI_ATTACHER_BUILD_VERSION={version}");
    println!("cargo::rustc-env=CSI_ATTACHER_BUILD_COMMIT={commit}");
    Ok(())
}
