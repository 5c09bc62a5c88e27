//! Finds a persistent disk on an instance, by the name that the disk itself reports.
//!
//! The links under `/dev/disk/by-id` are not used. udev may leave one behind, which then leads to
//! the next disk that gets the device's name.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::MountFlags;
use tonic::async_trait;

use super::api::Compute;
use super::ids::{DiskId, InstanceId};
use super::model::Instance;
use crate::backend::{Host, Wanted, cloud, with_partition};
use crate::error::{Context, Kind, Result};
use crate::host::program;

/// How Publish spells a device name, which follows.
pub const LINK_PREFIX: &str = "/dev/disk/by-id/google-";
/// Where the vendor's part of an NVMe namespace's identity begins.
const NVME_VENDOR_DATA: usize = 384;

pub struct GceHost {
    /// Called only for a device name that someone else chose.
    pub compute: Compute,
    pub instance: InstanceId,
    pub root: PathBuf,
}

impl GceHost {
    /// The kernel's names of this machine's disks.
    fn disks(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(self.root.join("sys/block"))?;
        Ok(entries
            .filter_map(|it| it.ok()?.file_name().into_string().ok())
            .collect())
    }

    /// The name under which this disk of the kernel's was attached, if it is a persistent disk.
    fn device_name(&self, disk: &str) -> Result<Option<String>> {
        let device = self.root.join("sys/block").join(disk).join("device");
        let model = fs::read_to_string(device.join("model")).unwrap_or_default();
        if model.trim() == "PersistentDisk" {
            let page = fs::read(device.join("vpd_pg83")).unwrap_or_default();
            return Ok(scsi_name(&page));
        } else if !model.starts_with("nvme_card-pd") {
            return Ok(None);
        }
        let mut nvme = Command::new("nvme");
        let path = self.root.join("dev").join(disk);
        // A disk that is just leaving fails this, and so prints no name.
        let output = program::output(nvme.args(["id-ns", "--raw-binary"]).arg(path))?;
        Ok(nvme_name(&output.stdout))
    }

    /// The kernel keeps a SCSI disk's answer, which is wrong if it missed a change of disks.
    fn ask_again(&self, disk: &str) -> Result<()> {
        if !disk.starts_with("sd") {
            return Ok(());
        }
        let rescan = self.root.join("sys/block").join(disk).join("device/rescan");
        let written = match fs::write(&rescan, "1") {
            // containerd gives even a privileged container the read-only sysfs of its pod.
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
                let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
                rustix::mount::mount_remount(self.root.join("sys"), flags, "")
                    .or_fail(Kind::Internal, "make /sys writable, to rescan a disk")?;
                fs::write(&rescan, "1")
            }
            written => written,
        };
        written.or_fail(Kind::Transient, format_args!("rescan {disk}"))
    }
}

/// A disk that someone else attached may have another device name than we would give it.
fn wanted_name(wanted: &Wanted) -> Result<String> {
    let usual = wanted.volume_id.parse::<DiskId>()?.device_name();
    let Some(path) = &wanted.device_path else {
        return Ok(usual);
    };
    path.strip_prefix(LINK_PREFIX)
        .filter(|name| !name.contains('/'))
        .map(str::to_owned)
        .ok_or_else(|| Kind::Invalid.error(format!("{path:?} is not {LINK_PREFIX}NAME")))
}

/// The designator of type 0, "vendor specific", in a page of device identification.
fn scsi_name(page: &[u8]) -> Option<String> {
    let mut rest = page.get(4..)?;
    while let [_, kind, _, length, tail @ ..] = rest {
        let (designator, later) = tail.split_at_checked(usize::from(*length))?;
        if kind & 0x0f == 0 {
            let name = String::from_utf8_lossy(designator);
            return Some(name.trim_matches([' ', '\0']).to_owned());
        }
        rest = later;
    }
    None
}

/// The vendor's part is JSON, padded with zeros.
fn nvme_name(identity: &[u8]) -> Option<String> {
    let json = identity.get(NVME_VENDOR_DATA..)?.split(|byte| *byte == 0);
    let json: serde_json::Value = serde_json::from_slice(json.into_iter().next()?).ok()?;
    Some(json.get("device_name")?.as_str()?.to_owned())
}

#[async_trait]
impl Host for GceHost {
    fn node_id(&self) -> String {
        self.instance.to_string()
    }

    fn topology(&self) -> Vec<(&'static str, String)> {
        cloud::topology(super::ZONE_KEY, &self.instance.zone)
    }

    fn find(&self, wanted: &Wanted) -> Result<Option<PathBuf>> {
        let name = wanted_name(wanted)?;
        for disk in self
            .disks()
            .or_fail(Kind::Internal, "list the block devices")?
        {
            let is_it = || -> Result<bool> { Ok(self.device_name(&disk)?.as_ref() == Some(&name)) };
            if is_it()? && self.ask_again(&disk).and_then(|()| is_it())? {
                let device = with_partition(&disk, wanted.partition);
                return Ok(Some(self.root.join("dev").join(device)).filter(|it| it.exists()));
            }
        }
        Ok(None)
    }

    fn refresh(&self) {
        for disk in self.disks().unwrap_or_default() {
            if let Ok(Some(_)) = self.device_name(&disk)
                && let Err(error) = self.ask_again(&disk)
            {
                tracing::warn!(%error, "a disk may still show an old name");
            }
        }
    }

    /// A name such as `persistent-disk-1` may have passed to another disk since Publish.
    async fn confirm(&self, wanted: &Wanted, _device: &Path) -> Result<()> {
        let (volume, name): (DiskId, _) = (wanted.volume_id.parse()?, wanted_name(wanted)?);
        if volume.owns(&name) {
            return Ok(());
        }
        let reply = self
            .compute
            .get::<Instance>(&self.instance.to_string())
            .await;
        let instance = reply.map_err(|error| {
            error.kind.error(format!(
                "the device name {name} is not the disk's own, so the node must ask Compute which disk has it: {error}"
            ))
        })?;
        let mut entries = instance.iter().flat_map(|it| &it.disks);
        let entry = entries.find(|entry| entry.device_name == name);
        match entry.and_then(|entry| entry.source.parse().ok()) {
            Some(disk) if volume.fits(&disk) => Ok(()),
            _ => Err(Kind::Transient.error(format!(
                "Compute does not show volume {volume} as {name} on this instance"
            ))),
        }
    }

    fn has_device(&self, number: u64) -> bool {
        cloud::has_device(&self.root, number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_only_from_a_whole_identity() {
        let page = b"\0\x83\0\x0e\x01\x03\0\x02\x12\x34\x02\0\0\x04data";
        assert_eq!(scsi_name(page).as_deref(), Some("data"));
        for end in 0..page.len() {
            assert_eq!(scsi_name(&page[..end]), None);
        }
        let json = br#"{"device_name":"data","disk_type":"PERSISTENT"}"#;
        let identity = [&[7; NVME_VENDOR_DATA][..], json, &[0; 9]].concat();
        assert_eq!(nvme_name(&identity).as_deref(), Some("data"));
        assert_eq!(nvme_name(&identity[..400]), None);
    }
}
