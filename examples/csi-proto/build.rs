//! Compiles the CSI messages, servers and clients, without `protoc`.

/// Messages with a field of secrets or mount flags. `src/redact.rs` gives them their `Debug`.
const SENSITIVE: [&str; 8] = [
    "VolumeCapability.MountVolume",
    "CreateVolumeRequest",
    "DeleteVolumeRequest",
    "ControllerPublishVolumeRequest",
    "ControllerUnpublishVolumeRequest",
    "ValidateVolumeCapabilitiesRequest",
    "NodeStageVolumeRequest",
    "NodePublishVolumeRequest",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/csi.proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .generate_default_stubs(true)
        .btree_map(".")
        .skip_debug(SENSITIVE)
        .compile_fds(protox::compile(["csi.proto"], ["../../proto"])?)?;
    Ok(())
}
