//! Waiting for a condition.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Long enough for a loaded machine. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `holds` is true, for at most [`PATIENCE`]. An error from it ends the wait.
pub async fn until(what: &str, holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    until_within(PATIENCE, what, holds).await
}

/// Like [`until`], with another limit.
pub async fn until_within(
    limit: Duration,
    what: &str,
    mut holds: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    while !holds().await? {
        let waited = start.elapsed();
        ensure!(waited < limit, "not within {limit:?}: {what}");
        let pause = (waited / 10).clamp(Duration::from_millis(10), Duration::from_millis(200));
        tokio::time::sleep(pause).await;
    }
    Ok(())
}
