//! Starts and joins the parts.

use crate::Config;

/// Why the attacher stopped.
#[derive(Debug, thiserror::Error)]
#[error("this build has no controller")]
pub struct Error(());

/// Runs the attacher until `shutdown` resolves.
pub async fn run(_config: Config, _shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    Err(Error(()))
}
