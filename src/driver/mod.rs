//! The way to the CSI driver: one gRPC connection on its Unix socket.
//!
//! ```text
//! link: dial ─▶ Probe, name, capabilities ─▶ Driver ─▶ the connection closes ─▶ dial …
//!                                              └─ call, list
//! ```

mod calls;
mod identity;
pub(crate) mod link;
mod listing;
mod rpc;
pub(crate) mod socket;

#[allow(
    dead_code,
    clippy::all,
    reason = "generated, and shared with the drivers"
)]
mod csi {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

pub(crate) use identity::identify;
use rpc::Rpc;

use crate::model::{Capabilities, Name};

/// A driver that is ready, over one connection.
#[derive(Clone)]
pub(crate) struct Driver {
    pub name: Name,
    pub capabilities: Capabilities,
    rpc: Rpc,
}
