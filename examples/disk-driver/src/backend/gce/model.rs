//! The parts of the Compute API's replies that we read. The API leaves out empty lists.

use serde::Deserialize;

use super::ids::{DiskId, InstanceId, Place};
use crate::backend::{self, Attachment, Step};
use crate::error::{Context, Kind, Result};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<T: Default> {
    #[serde(default)]
    pub items: T,
    pub next_page_token: Option<String>,
    #[serde(default)]
    pub unreachables: Vec<String>,
}

/// One zone or region in an aggregated list.
#[derive(Deserialize)]
pub struct Scope {
    #[serde(default)]
    pub disks: Vec<Disk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    self_link: String,
    size_gb: String,
    status: String,
    #[serde(default)]
    users: Vec<String>,
    #[serde(default)]
    replica_zones: Vec<String>,
}

#[derive(Deserialize)]
pub struct Instance {
    /// Required, so that some other JSON does not read as an instance with no disks.
    #[serde(rename = "name")]
    _name: String,
    #[serde(default)]
    pub disks: Vec<AttachedDisk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachedDisk {
    /// Absent for a local SSD.
    #[serde(default)]
    pub source: String,
    pub device_name: String,
    #[serde(default)]
    pub mode: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    pub self_link: String,
    pub status: String,
    #[serde(default)]
    pub target_link: String,
    pub error: Option<Errors>,
    pub http_error_status_code: Option<u16>,
}

#[derive(Deserialize)]
pub struct ErrorReply {
    pub error: Errors,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Errors {
    pub message: String,
    pub errors: Vec<ErrorDetail>,
}

/// A request's error has `reason`, and an operation's has `code`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ErrorDetail {
    pub code: String,
    pub reason: String,
    pub message: String,
}

impl Operation {
    pub fn is_done(&self) -> bool {
        self.status == "DONE"
    }
}

impl Disk {
    pub fn id(&self) -> Result<DiskId> {
        self.self_link
            .parse()
            .or_fail(Kind::Internal, "read a disk's link")
    }

    pub fn describe(self) -> Result<backend::Disk<InstanceId>> {
        let id = self.id()?;
        let attachment = |link: &String| {
            let node = link.parse().or_fail(Kind::Internal, "read a disk's user")?;
            Ok(Attachment {
                node,
                step: Step::Attached,
                device_path: None,
            })
        };
        let gibibytes: u64 = self
            .size_gb
            .parse()
            .or_fail(Kind::Internal, "read a disk's size")?;
        Ok(backend::Disk {
            id: id.to_string(),
            bytes: gibibytes << 30,
            zones: match id.place {
                Place::Zone(zone) => vec![zone],
                Place::Region(_) => self
                    .replica_zones
                    .iter()
                    .filter_map(|link| link.rsplit('/').next())
                    .map(String::from)
                    .collect(),
            },
            attachments: self.users.iter().map(attachment).collect::<Result<_>>()?,
            unavailable: Some(self.status).filter(|status| status != "READY"),
        })
    }
}
