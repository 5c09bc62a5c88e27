//! The things that the attacher reasons about, as plain values. The sidecar and `status` share them.
//!
//! ```text
//! wire::VolumeAttachment ─▶ Attachment ── node ───▶ NodeId, from the node's CSINode
//!                              │  └────── record ─▶ Record: what a detach needs
//!                            source
//!                              ▼
//! wire::PersistentVolume ─▶ Pv ─▶ CsiVolume ─▶ Call, for the driver
//! ```
//!
//! A [`Request`] is for the API server what a [`Call`] is for the driver, and a [`Wait`] says why
//! neither can be made yet.

mod api_error;
mod attachment;
mod call;
mod call_error;
mod ids;
mod meta;
pub(crate) mod names;
mod pv;
pub(crate) mod record;
mod request;
pub(crate) mod text;
pub(crate) mod volume;
mod wait;
pub(crate) mod wire;

pub(crate) use self::{
    api_error::{ApiError, ErrorKind},
    attachment::{Attachment, Direction, Memory, Publishes, Seen, Source},
    call::{Call, Capabilities, PublishContext, Secrets, Verb},
    call_error::{CallError, ListError, code_name},
    ids::{Name, NodeId, VolumeHandle},
    pv::{Pv, Unusable},
    request::{
        Event, EventReason, MAX_MESSAGE, MAX_PUBLISH_CONTEXT, Reply, Request, StatusError, Subject,
        SubjectKind, Target, Write,
    },
    wait::{Peer, Wait, WaitReason},
    wire::Change,
};
