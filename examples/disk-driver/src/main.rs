//! A CSI driver for loop devices, AWS EBS and GCE persistent disks.
//!
//! ```text
//! service::Controller ──▶ attach::Attacher ──▶ trait Backend ─┐
//! service::Node ────────▶ host (mkfs, mount) ─▶ trait Host ───┴─▶ loopback | ebs | gce
//! ```
//!
//! `service` checks requests and holds the volume. `attach` decides, waits and verifies.
//! A back end only makes requests and reports what it sees: start at `backend/mod.rs` to add one.

mod attach;
mod backend;
mod deadline;
mod error;
mod host;
mod locks;
mod options;
mod registration;
mod service;

use anyhow::Result;
use clap::Parser;

use crate::backend::loopback::Loop;
use crate::options::{BackendName, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    // An error here only means that a provider is installed already.
    #[cfg(feature = "cloud")]
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far smaller"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();

    match options.backend {
        BackendName::Loop => service::serve::<Loop>(options).await,
        #[cfg(feature = "ebs")]
        BackendName::Ebs => service::serve::<backend::ebs::Ebs>(options).await,
        #[cfg(feature = "gce")]
        BackendName::Gce => service::serve::<backend::gce::Gce>(options).await,
        #[cfg(not(all(feature = "ebs", feature = "gce")))]
        _ => anyhow::bail!("this build lacks that back end: add --features ebs,gce to cargo build"),
    }
}
