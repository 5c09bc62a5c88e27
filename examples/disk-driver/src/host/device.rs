//! What the kernel knows of a block device.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Context, Kind, Result};

pub fn number(device: &Path) -> Result<u64> {
    let file = fs::metadata(device)
        .or_fail(Kind::Internal, format_args!("inspect {}", device.display()))?;
    if !file.file_type().is_block_device() {
        return Err(Kind::Refused.error(format!("{} is not a block device", device.display())));
    }
    Ok(file.rdev())
}

/// The device's folder, relative to the machine's root.
pub fn in_sysfs(number: u64) -> String {
    let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
    format!("sys/dev/block/{major}:{minor}")
}

/// `None` if the device has gone.
pub fn path(number: u64) -> Option<PathBuf> {
    let folder = fs::read_link(Path::new("/").join(in_sysfs(number))).ok()?;
    Some(Path::new("/dev").join(folder.file_name()?))
}

/// The number, and then what tells this device from a later one that gets the number.
pub fn identity(number: u64) -> Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .or_fail(Kind::Internal, "read the boot's ID")?;
    // Linux counts its disks since 5.15. A partition has the count in its disk's folder.
    let read = |file| fs::read_to_string(format!("/{}/{file}", in_sysfs(number)));
    let count = read("diskseq").or_else(|_| read("../diskseq"));
    let count = count.unwrap_or_default();
    Ok(format!("{number} {} {}", boot.trim(), count.trim()))
}

pub fn is_read_only(device: &Path) -> Result<bool> {
    let path = format!("/{}/ro", in_sysfs(number(device)?));
    let flag = fs::read_to_string(&path).or_fail(Kind::Internal, format_args!("read {path}"))?;
    Ok(flag.trim() == "1")
}

/// An exclusive open fails if any mount namespace has the device or a partition of it mounted.
pub fn is_in_use(device: &Path) -> Result<bool> {
    let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC;
    match rustix::fs::open(device, flags, Mode::empty()) {
        Err(Errno::BUSY) => Ok(true),
        opened => (opened.map(|_| false))
            .or_fail(Kind::Internal, format_args!("open {}", device.display())),
    }
}
