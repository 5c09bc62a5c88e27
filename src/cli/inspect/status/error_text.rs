//! Makes the error that an attacher left on an attachment fit to show.

use crate::cli::inspect::objects::VolumeError;
use crate::model::text::scrub;
use crate::model::volume::CsiVolume;

const GRPC: &str = "rpc error: code = ";

/// The text without gRPC's boilerplate, and without the mount options that the Go sidecar leaves in.
pub(super) fn shown(error: &VolumeError, volume: Option<&CsiVolume>) -> String {
    let text = scrub(
        &error.message,
        [],
        volume.map_or(&[], |volume| &volume.mount_options),
    );
    match text
        .strip_prefix(GRPC)
        .and_then(|rest| rest.split_once(" desc = "))
    {
        Some((code, description)) => format!("{description} ({code})"),
        None => text,
    }
}
