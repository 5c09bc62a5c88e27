//! What to do: every decision about a disk, a PV's finalizer or a repair. Start here to audit.
//!
//! A handler reads the cache and an attachment's [`Progress`], and names one [`Step`]. It is asked
//! again after each step and each change, and once more when a step's turn comes. So a call is
//! decided on the newest state, while its volume is locked. For a new attachment it says:
//!
//! ```text
//! GetSecret ─▶ AddFinalizer ─▶ Call(Publish) ─▶ MarkAttached ─▶ Rest
//! and once that is deleted:
//! GetSecret ─▶ Call(Unpublish), for each node ID ─▶ RemoveFinalizer ─▶ Rest
//! ```
//!
//! | File | Decides |
//! | --- | --- |
//! | `csi/attach.rs`, `csi/detach.rs` | The next step towards a Publish, and towards the finalizer's removal |
//! | `csi/pv.rs` | When a PV gets our finalizer, and when it loses it |
//! | `progress.rs` | What the driver's answer means |
//! | `old_node.rs` | Whether another attachment is worth waiting for |
//! | `listing.rs` | Which attachments the driver's listing does not bear out |
//! | `audit.rs` | What else it shows to be wrong, which is only reported |

mod audit;
mod csi;
mod listing;
mod old_node;
mod progress;
mod step;
mod trivial;

pub(crate) use self::{
    audit::{Fault, Finding},
    listing::{Discrepancy, Remedy, Search},
    old_node::Lesson,
    progress::Progress,
    step::{Action, Failure, PvAction, PvNeed, Step},
};
use crate::{
    informer::Cache,
    model::{Attachment, Capabilities, Name},
};

pub(crate) trait Handler: Sync {
    fn name(&self) -> &'static str;

    /// Whether it reads PVs and CSINodes.
    fn uses_pvs(&self) -> bool;

    fn next_step(&self, cache: &Cache, attachment: &Attachment, progress: &Progress) -> Step;

    /// `need` is what the PV's attachments wait for.
    fn next_pv_action(&self, cache: &Cache, pv: &Name, need: Option<PvNeed>) -> Option<PvAction>;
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
