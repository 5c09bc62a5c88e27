//! The files of the workspace.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

/// Those below `dir`, but for git's and cargo's own.
pub fn below(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        if kind.is_dir() && !path.ends_with(".git") && !path.ends_with("target") {
            found.extend(below(&path)?);
        } else if kind.is_file() {
            found.push(path);
        }
    }
    Ok(found)
}
