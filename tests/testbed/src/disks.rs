//! A temporary directory for disk images and mounts.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// Waits for our end of the pipe to close. It touches only mounts and images below `$0`.
const CLEAN_UP: &str = r#"
trap '' HUP INT TERM
read -r _
findmnt --list --noheadings --output TARGET | sort -r | while IFS= read -r target; do
  case $target in "$0"/*) umount --lazy "$target" ;; esac
done
find "$0" -type f -name '*.img' -exec losetup --noheadings --output NAME --associated {} \; |
  xargs -r losetup --detach
rm -rf --one-file-system "$0"
"#;

/// Like [`crate::Scratch`], and first undoes the mounts in it and the loop devices of its `*.img`.
pub struct DiskScratch {
    path: PathBuf,
    guard: Child,
}

impl DiskScratch {
    pub fn new() -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("testbed-disks-")
            .permissions(std::fs::Permissions::from_mode(0o700))
            .tempdir()?;
        let path = dir.keep().canonicalize()?;
        let guard = Command::new("sh")
            .args(["-c", CLEAN_UP])
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start sh")?;
        Ok(Self { path, guard })
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

impl Drop for DiskScratch {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.guard.wait();
    }
}
