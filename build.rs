//! Compiles the CSI messages, without `protoc`.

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
    Ok(())
}
