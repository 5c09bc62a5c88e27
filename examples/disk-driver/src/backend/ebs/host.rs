//! Finds an EBS volume on an instance.

use std::fs;
use std::path::{Path, PathBuf};

use tonic::async_trait;

use super::api::Ec2;
use super::ids::{InstanceId, VolumeId};
use super::model::Volumes;
use crate::backend::{Disk, Host, Step, Wanted, cloud, with_partition};
use crate::error::{Context, Kind, Result};

/// The network interfaces that the default limit allows for.
const USUAL_INTERFACES: usize = 2;

pub struct EbsHost {
    /// Called only for a disk that has no serial number.
    pub ec2: Ec2,
    pub instance: InstanceId,
    pub zone: String,
    pub root: PathBuf,
}

impl EbsHost {
    fn serial(&self, disk: &str) -> Option<String> {
        let serial =
            fs::read_to_string(self.root.join("sys/block").join(disk).join("device/serial"));
        Some(serial.ok()?.trim().to_owned())
    }

    /// Nitro instances ignore the name that was asked for. The NVMe serial is the volume's ID.
    fn by_serial(&self, volume: &VolumeId) -> Result<Option<String>> {
        let serial = volume.to_string().replace('-', "");
        let disks = fs::read_dir(self.root.join("sys/block"))
            .or_fail(Kind::Internal, "list the block devices")?;
        let mut names = disks.filter_map(|disk| disk.ok()?.file_name().into_string().ok());
        Ok(names.find(|disk| self.serial(disk).as_ref() == Some(&serial)))
    }

    /// Xen instances use the name, with `sd` turned into `xvd` by most kernels.
    fn by_name(&self, device_path: &str) -> Result<Option<String>> {
        let name = device_path.strip_prefix("/dev/").unwrap_or(device_path);
        let letters = name.strip_prefix("xvd").or(name.strip_prefix("sd"));
        let Some(letters) =
            letters.filter(|letters| letters.bytes().all(|c| c.is_ascii_alphanumeric()))
        else {
            return Err(Kind::Invalid.error(format!("{device_path:?} is not an EBS device name")));
        };
        // Only the kernel's own names count: udev may link this one to any disk.
        let is_usable = |name: &String| self.root.join("sys/block").join(name).exists();
        Ok([format!("xvd{letters}"), format!("sd{letters}")]
            .into_iter()
            .find(is_usable))
    }

    fn path_of(&self, disk: &str, wanted: &Wanted) -> PathBuf {
        (self.root.join("dev")).join(with_partition(disk, wanted.partition))
    }

    /// How many entries of this folder of sysfs have a `file` that starts so.
    fn count(&self, folder: &str, file: &str, start: &str) -> usize {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten();
        let texts = entries.filter_map(|it| fs::read_to_string(it.ok()?.path().join(file)).ok());
        texts.filter(|text| text.starts_with(start)).count()
    }
}

#[async_trait]
impl Host for EbsHost {
    fn node_id(&self) -> String {
        self.instance.to_string()
    }

    fn topology(&self) -> Vec<(&'static str, String)> {
        cloud::topology(super::ZONE_KEY, &self.zone)
    }

    fn has_device(&self, number: u64) -> bool {
        cloud::has_device(&self.root, number)
    }

    fn find(&self, wanted: &Wanted) -> Result<Option<PathBuf>> {
        let disk = match (
            self.by_serial(&wanted.volume_id.parse()?)?,
            &wanted.device_path,
        ) {
            (None, Some(device_path)) => self.by_name(device_path)?,
            (disk, _) => disk,
        };
        let path = disk.map(|disk| self.path_of(&disk, wanted));
        Ok(path.filter(|path| path.exists()))
    }

    /// A Xen disk does not say which volume it is, and its name may have passed on since Publish.
    async fn confirm(&self, wanted: &Wanted, device: &Path) -> Result<()> {
        let volume: VolumeId = wanted.volume_id.parse()?;
        let is_device =
            |disk: Option<String>| disk.is_some_and(|it| self.path_of(&it, wanted) == device);
        if is_device(self.by_serial(&volume)?) {
            return Ok(());
        }
        let shown = device.display();
        let reply = (self.ec2)
            .call::<Volumes>("DescribeVolumes", &[("VolumeId.1", &volume.to_string())])
            .await;
        let volumes = reply.map_err(|failure| {
            let error = failure.error;
            error.kind.error(format!(
                "{shown} has no serial number, so the node must ask EC2 which volume it is: {error}"
            ))
        })?;
        let volumes = volumes.volume_set.item.into_iter();
        for attachment in volumes.flat_map(|it| Disk::from(it).attachments) {
            if let Some(name) = attachment.device_path
                && (attachment.node, attachment.step) == (self.instance.clone(), Step::Attached)
                && is_device(self.by_name(&name)?)
            {
                return Ok(());
            }
        }
        Err(Kind::Transient.error(format!(
            "EC2 does not show volume {volume} at {shown} on this instance"
        )))
    }

    fn slots_taken(&self) -> u16 {
        let stores = self.count(
            "sys/class/nvme",
            "model",
            "Amazon EC2 NVMe Instance Storage",
        );
        // A pod does not see the machine's interfaces, but it sees their PCI devices.
        let interfaces = self.count("sys/bus/pci/devices", "class", "0x02");
        let taken = stores + interfaces.saturating_sub(USUAL_INTERFACES);
        taken.try_into().unwrap_or(u16::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_found_by_serial_or_name_and_never_through_a_stale_link() {
        let root = tempfile::tempdir().unwrap();
        let dev = root.path().join("dev");
        fs::create_dir(&dev).unwrap();
        fs::create_dir_all(root.path().join("sys/block/xvdf")).unwrap();
        fs::create_dir_all(root.path().join("sys/block/nvme1n1/device")).unwrap();
        fs::write(
            root.path().join("sys/block/nvme1n1/device/serial"),
            "vol0a1   \n",
        )
        .unwrap();
        for name in ["nvme1n1", "nvme1n1p2", "xvdf", "xvdf1"] {
            fs::write(dev.join(name), "").unwrap();
        }
        std::os::unix::fs::symlink("nvme1n1", dev.join("xvdaa")).unwrap();

        let host = EbsHost {
            ec2: Ec2::new(None),
            instance: "i-1".parse().unwrap(),
            zone: "z".into(),
            root: root.path().into(),
        };
        let find = |volume: &str, device: &str, partition| {
            let partition = std::num::NonZeroU32::new(partition);
            host.find(&Wanted {
                volume_id: volume.into(),
                device_path: Some(device.into()),
                partition,
            })
        };
        assert_eq!(
            find("vol-0a1", "/dev/xvdf", 0),
            Ok(Some(dev.join("nvme1n1")))
        );
        assert_eq!(
            find("vol-0a1", "/dev/xvdaa", 2),
            Ok(Some(dev.join("nvme1n1p2")))
        );
        assert_eq!(find("vol-0a1", "/dev/xvdaa", 3), Ok(None));
        assert_eq!(find("vol-0b2", "/dev/sdf", 1), Ok(Some(dev.join("xvdf1"))));
        assert_eq!(find("vol-0b2", "/dev/xvdaa", 0), Ok(None));
        assert_eq!(
            find("vol-0b2", "/dev/xvdf/../vda", 0).unwrap_err().kind,
            Kind::Invalid
        );
    }
}
