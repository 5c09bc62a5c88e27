//! The kernel's loop devices, through `losetup`. They are the only record of what is attached.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use crate::error::{Context, Kind, Result};
use crate::host::{self, program};

#[derive(Clone, Debug)]
pub struct LoopDevice {
    pub path: String,
    pub read_only: bool,
    /// Detached while a process had it open. It goes when that closes it.
    pub leaving: bool,
    /// The device and inode of the image, unless the loop device could not be opened.
    image: Option<(u64, u64)>,
    /// As seen by the process that attached it, maybe in another container.
    image_path: String,
}

pub struct Table(Vec<LoopDevice>);

impl Table {
    pub fn read() -> Result<Self> {
        let columns = "NAME,RO,AUTOCLEAR,BACK-MAJ:MIN,BACK-INO,BACK-FILE";
        let text = program::run(Command::new("losetup").args([
            "--list",
            "--raw",
            "--noheadings",
            "--output",
            columns,
        ]))?;
        let unreadable =
            |line| Kind::Internal.error(format!("cannot read this line of losetup: {line:?}"));
        text.lines()
            .map(|line| parse(line).ok_or_else(|| unreadable(line)))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// The device of the image at `path`, whose metadata is `image` if it exists.
    ///
    /// Paths differ between containers, so the inode decides. A device with the right file name that
    /// cannot be told by its inode is an error, because "none" would mean "detached".
    pub fn find(&self, path: &Path, image: Option<&Metadata>) -> Result<Option<&LoopDevice>> {
        let inode = image.map(|image| (image.dev(), image.ino()));
        if let Some(device) = self
            .0
            .iter()
            .find(|device| inode.is_some() && device.image == inode)
        {
            return Ok(Some(device));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match self.0.iter().find(|device| {
            device.image_path.contains(&*name) && (inode.is_none() || device.image.is_none())
        }) {
            Some(device) => Err(Kind::Transient.error(format!(
                "{} may hold {name}; are /dev and the state folder those of the host?",
                device.path
            ))),
            None => Ok(None),
        }
    }
}

fn parse(line: &str) -> Option<LoopDevice> {
    let [path, read_only, autoclear, device, inode, image_path] =
        *line.split(' ').collect::<Vec<_>>()
    else {
        return None;
    };
    let image = || {
        // Some versions pad the numbers, with escaped spaces.
        let device = device.replace(r"\x20", "");
        let (major, minor) = device.split_once(':')?;
        Some((
            rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            inode.parse().ok()?,
        ))
    };
    Some(LoopDevice {
        path: path.to_owned(),
        read_only: read_only == "1",
        leaving: autoclear == "1",
        image: image(),
        image_path: image_path.to_owned(),
    })
}

pub fn attach(image: &Path, read_only: bool) -> Result<String> {
    let mut losetup = Command::new("losetup");
    losetup
        .args(["--find", "--show", "--nooverlap", "--partscan"])
        .args(read_only.then_some("--read-only"));
    Ok(program::run(losetup.arg(image))?.trim().to_owned())
}

/// Refuses a mounted device. `losetup` alone would report success and leave it in place.
pub fn detach(device: &LoopDevice) -> Result<()> {
    if host::device::is_in_use(Path::new(&device.path))? || is_bind_mounted(&device.path)? {
        return Err(Kind::Refused.error(format!("{} is still mounted", device.path)));
    }
    program::run(Command::new("losetup").arg("--detach").arg(&device.path)).map(drop)
}

/// A raw block volume is a bind mount of the device file. That does not hold the device, and would
/// show the next volume to get its number.
fn is_bind_mounted(device: &str) -> Result<bool> {
    let table = fs::read("/proc/self/mountinfo").or_fail(Kind::Internal, "read the mount table")?;
    let name = device.trim_start_matches("/dev");
    let is_device = |root: &str| {
        root.strip_prefix(name)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('p'))
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| line.split(' ').nth(3))
        .any(is_device))
}
