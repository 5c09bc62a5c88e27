//! What is: this driver's VolumeAttachments, PVs and node IDs, as far as the API server has told.
//!
//! ```text
//! CSINode ◀─ node ── VolumeAttachment ── by_pv ─▶ PersistentVolume
//!                          └─ by_handle ─▶ the other attachments of the same disk
//! ```
//!
//! The [`Cache`] is fed with the changes of lists and watches, and with the replies to our own
//! requests. It leaves a [`Note`] of each change that matters, for the controller to take.

mod cache;
mod index;
mod store;

pub(crate) use self::{
    cache::{Cache, Found, Note},
    index::Index,
    store::Ticket,
};
