//! CSI v1 for the example drivers and the tests: messages, servers, clients and the Unix socket.
//!
//! `Debug` never shows a secret's value or a mount flag, so any message is safe to log.

mod redact;
pub mod socket;

#[allow(clippy::all, clippy::unwrap_used, reason = "generated")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

pub use generated::*;
