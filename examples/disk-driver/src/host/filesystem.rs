//! Probes a device, and formats it only if it is surely blank.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::Command;

use super::program;
use crate::error::{Context, Kind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    Ext4,
    Xfs,
}

impl FileSystem {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Ext4, Self::Xfs]
            .into_iter()
            .find(|each| each.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }
}

/// Returns the file system on `device`, after making one if it is blank and may be written.
/// With none `wanted`, either is accepted and ext4 is made.
pub fn ensure(device: &Path, wanted: Option<FileSystem>, read_only: bool) -> Result<FileSystem> {
    let refuse = |why: String| Err(Kind::Refused.error(format!("{} {why}", device.display())));
    match signature(device)? {
        Some(signature) => match FileSystem::named(&signature) {
            Some(found) if wanted.is_none_or(|wanted| wanted == found) => Ok(found),
            _ => {
                let wanted = wanted.map_or("ext4 or xfs", FileSystem::name);
                refuse(format!(
                    "holds {signature}, not {wanted}, and will not be formatted"
                ))
            }
        },
        None if read_only => refuse("is blank, and a read-only volume is never formatted".into()),
        None => {
            let new = wanted.unwrap_or(FileSystem::Ext4);
            tracing::info!(?device, "formatting as {}", new.name());
            program::run(
                Command::new(format!("mkfs.{}", new.name()))
                    .arg("-q")
                    .arg(device),
            )?;
            Ok(new)
        }
    }
}

/// What `blkid` finds on the device itself: a file system, a partition table, LUKS, RAID and so on.
fn signature(device: &Path) -> Result<Option<String>> {
    const NOTHING_FOUND: i32 = 2;

    let mut blkid = Command::new("blkid");
    let output = program::output(blkid.args(["--probe", "--output", "export"]).arg(device))?;
    if !matches!(output.status.code(), Some(0 | NOTHING_FOUND)) || !output.stderr.is_empty() {
        return Err(program::failure(&blkid, &output));
    }
    let report = String::from_utf8_lossy(&output.stdout);
    let value = |key| report.lines().find_map(|line| line.strip_prefix(key));
    if let Some(kind) = value("TYPE=") {
        return Ok(Some(kind.to_owned()));
    }
    if let Some(table) = value("PTTYPE=") {
        return Ok(Some(format!("a {table} partition table")));
    }
    if let Some(kind) = damaged_signature(device)? {
        return Ok(Some(format!("a damaged {kind} signature")));
    }
    // Both also report nothing for a device that they could not read.
    read_both_ends(device).or_fail(Kind::Internal, format_args!("read {}", device.display()))?;
    Ok(None)
}

/// `blkid` passes over a superblock with a bad checksum, and a GPT without its protective MBR.
/// Both can be repaired, and `wipefs` lists them.
fn damaged_signature(device: &Path) -> Result<Option<String>> {
    let mut wipefs = Command::new("wipefs");
    let output = program::output(
        wipefs
            .args(["--no-act", "--noheadings", "--output", "TYPE"])
            .arg(device),
    )?;
    if !output.status.success() || !output.stderr.is_empty() {
        return Err(program::failure(&wipefs, &output));
    }
    let report = String::from_utf8_lossy(&output.stdout);
    Ok(report.split_whitespace().next().map(str::to_owned))
}

fn read_both_ends(device: &Path) -> io::Result<()> {
    let mut file = File::open(device)?;
    let size = file.seek(SeekFrom::End(0))?;
    if size == 0 {
        return Err(io::Error::other("its size is 0"));
    }
    let length = size.min(1 << 20);
    let mut buffer = vec![0; length as usize];
    for start in [0, size - length] {
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(&mut buffer)?;
    }
    Ok(())
}
