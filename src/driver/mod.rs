//! Everything gRPC: the connection, the driver's identity, and the calls.

mod calls;
mod error;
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

pub(crate) use calls::{Call, PublishContext, Verb};
pub(crate) use error::CallError;
pub(crate) use identity::{Capabilities, identify};
pub(crate) use listing::ListError;
use rpc::Rpc;

use crate::Name;

/// A driver that is ready, over one connection.
#[derive(Clone)]
pub(crate) struct Driver {
    pub name: Name,
    pub capabilities: Capabilities,
    rpc: Rpc,
}
