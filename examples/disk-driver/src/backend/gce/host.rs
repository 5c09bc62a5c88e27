//! Finds a persistent disk on an instance, by the link that the guest's udev rules make.

use std::path::PathBuf;

use super::ids::{DiskId, InstanceId};
use crate::backend::{Host, Wanted};
use crate::error::{Kind, Result};

/// The device name follows.
pub const LINK_PREFIX: &str = "/dev/disk/by-id/google-";

pub struct GceHost {
    pub instance: InstanceId,
    pub root: PathBuf,
}

impl Host for GceHost {
    fn node_id(&self) -> String {
        self.instance.to_string()
    }

    fn zone(&self) -> Option<String> {
        Some(self.instance.zone.clone())
    }

    fn find(&self, wanted: &Wanted) -> Result<Option<PathBuf>> {
        let usual = wanted.volume_id.parse::<DiskId>()?.device_name();
        // A disk that someone else attached may have another device name.
        let name = match &wanted.device_path {
            None => &usual,
            Some(path) => path
                .strip_prefix(LINK_PREFIX)
                .filter(|name| !name.contains('/'))
                .ok_or_else(|| Kind::Invalid.error(format!("{path:?} is not {LINK_PREFIX}NAME")))?,
        };
        let partition = wanted
            .partition
            .map(|number| format!("-part{number}"))
            .unwrap_or_default();
        let link = self.root.join(format!(".{LINK_PREFIX}{name}{partition}"));
        Ok(link.canonicalize().ok())
    }
}
