//! Reads the errors that an attacher, ours or the Go one, leaves on an attachment.

use crate::inspect::objects::VolumeError;
use crate::text::scrub;
use crate::volume::Volume;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ErrorKind {
    NodeMissing,
    VolumeMissing,
    Secret,
    OldNode,
    DriverAway,
    NodeFull,
    Timeout,
    Driver,
    Api,
    Other,
}

const GRPC: &str = "rpc error: code = ";

impl ErrorKind {
    /// Goes by how the text starts, since a driver may put anything after that.
    pub fn of(error: &VolumeError) -> Self {
        let text = error.message.as_str();
        let starts = |with: &[&str]| with.iter().any(|start| text.starts_with(start));
        if let Some(status) = text.strip_prefix(GRPC) {
            return match status.split(' ').next() {
                Some("ResourceExhausted") => Self::NodeFull,
                Some("DeadlineExceeded") => Self::Timeout,
                Some("Unavailable") if status.contains("Error while dialing: dial unix") => {
                    Self::DriverAway
                }
                _ => Self::Driver,
            };
        }
        // In each list, ours come before the Go sidecar's.
        if holder(error).is_some() {
            Self::OldNode
        } else if starts(&["waiting for node ", "csinode.storage.k8s.io ", "CSINode "]) {
            Self::NodeMissing
        } else if starts(&["waiting for PersistentVolume ", "persistentvolume "]) {
            Self::VolumeMissing
        } else if starts(&[
            "cannot get secrets",
            "no permission to get secrets",
            "failed to load secret ",
        ]) {
            Self::Secret
        } else if starts(&["waiting for the driver"]) {
            Self::DriverAway
        } else if starts(&[
            "waiting for the API server",
            "cannot ",
            "no permission to ",
            "could not ",
        ]) {
            Self::Api
        } else {
            Self::Other
        }
    }
}

/// The attachment that our attacher waits for.
pub(super) fn holder(error: &VolumeError) -> Option<&str> {
    let wait = error.message.strip_prefix("waiting for node ")?;
    let (_, holder) = wait.split_once(" to let go of the volume: VolumeAttachment ")?;
    holder.split(' ').next()
}

/// The text without gRPC's boilerplate, and without the mount options that the Go sidecar leaves in.
pub(super) fn shown(error: &VolumeError, volume: Option<&Volume>) -> String {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::api::{self, Request};
    use crate::handler::{Peer, Wait};

    #[test]
    fn our_own_errors_are_understood() {
        let (node, name) = (|| "n1".into(), || "x".into());
        let refused = |path: &str, kind| Request::get(path.into()).error(kind, "no").to_string();
        for (message, kind) in [
            (
                Wait::Node {
                    node: node(),
                    driver: name(),
                }
                .to_string(),
                ErrorKind::NodeMissing,
            ),
            (
                Wait::OldNode(Peer {
                    node: node(),
                    name: name(),
                    uid: name(),
                })
                .to_string(),
                ErrorKind::OldNode,
            ),
            (Wait::Volume(name()).to_string(), ErrorKind::VolumeMissing),
            (Wait::Driver("no".into()).to_string(), ErrorKind::DriverAway),
            (Wait::Api("no".into()).to_string(), ErrorKind::Api),
            (
                refused("/api/v1/namespaces/a/secrets/b", api::ErrorKind::NotFound),
                ErrorKind::Secret,
            ),
            (
                refused("/api/v1/namespaces/a/secrets/b", api::ErrorKind::Forbidden),
                ErrorKind::Secret,
            ),
            (
                refused("/api/v1/persistentvolumes/a", api::ErrorKind::Forbidden),
                ErrorKind::Api,
            ),
        ] {
            assert_eq!(
                ErrorKind::of(&VolumeError {
                    time: None,
                    message: message.clone()
                }),
                kind,
                "{message}"
            );
        }
    }
}
