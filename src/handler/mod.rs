//! What an attachment needs next. No I/O: a handler reads the cache and names one step.
//!
//! It is asked again after each step and each change, and once more when a step's turn comes. So
//! a call is decided on the newest state, while its volume is held.

mod csi;
mod step;
mod trivial;

pub(crate) use step::{Errand, Need, Peer, Progress, Published, Step, Wait};

use crate::{
    cluster::{cache::Cache, objects::Attachment},
    driver::Capabilities,
};

pub(crate) trait Handler: Sync {
    fn name(&self) -> &'static str;

    /// Whether it reads PVs and CSINodes, and keeps a finalizer on PVs.
    fn uses_volumes(&self) -> bool;

    fn next_step(&self, cache: &Cache, attachment: &Attachment, progress: &Progress) -> Step;
}

pub(crate) fn for_driver(capabilities: Capabilities) -> &'static dyn Handler {
    if capabilities.publish {
        &csi::Csi
    } else {
        &trivial::Trivial
    }
}

#[cfg(test)]
mod tests;
