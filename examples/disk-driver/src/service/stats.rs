//! How full a mounted volume is.

use std::io::{Seek, SeekFrom};
use std::path::Path;

use csi_proto::VolumeUsage;
use csi_proto::volume_usage::Unit;

use crate::error::{Context, Kind, Result};
use crate::host::mounts;

pub fn usage(path: &Path) -> Result<Vec<VolumeUsage>> {
    let Some(mounted) = mounts::inspect(path)? else {
        return Err(Kind::NotFound.error(format!("no volume is mounted on {}", path.display())));
    };
    let signed = |count: u64| count.try_into().unwrap_or(i64::MAX);
    let usage = |unit: Unit, total, used, available| VolumeUsage {
        unit: unit.into(),
        total: signed(total),
        used: signed(used),
        available: signed(available),
    };
    if mounted.raw {
        let size = std::fs::File::open(path).and_then(|mut device| device.seek(SeekFrom::End(0)));
        return Ok(vec![usage(
            Unit::Bytes,
            size.or_fail(Kind::Internal, "measure the device")?,
            0,
            0,
        )]);
    }
    let fs = rustix::fs::statvfs(path).or_fail(Kind::Internal, "measure the file system")?;
    let bytes = |blocks: u64| blocks.saturating_mul(fs.f_frsize);
    Ok(vec![
        usage(
            Unit::Bytes,
            bytes(fs.f_blocks),
            bytes(fs.f_blocks.saturating_sub(fs.f_bfree)),
            bytes(fs.f_bavail),
        ),
        usage(
            Unit::Inodes,
            fs.f_files,
            fs.f_files.saturating_sub(fs.f_ffree),
            fs.f_ffree,
        ),
    ])
}
