//! Work on this machine: programs, file systems and mounts. It blocks, so run it in [`blocking`].

pub mod filesystem;
pub mod mounts;
pub mod program;

use std::path::PathBuf;
use std::sync::Arc;

use crate::backend::{Host, Wanted};
use crate::error::{Context, Kind, Result};

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .or_fail(Kind::Internal, "finish a blocking task")?
}

pub async fn find(host: &Arc<dyn Host>, wanted: &Wanted) -> Result<Option<PathBuf>> {
    let (host, wanted) = (host.clone(), wanted.clone());
    blocking(move || host.find(&wanted)).await
}
