//! All that goes into the controller, and all that comes out.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use strum::VariantArray;

use super::{Split, dry_run::Read};
use crate::{
    handler::{Action, Fault, PvAction, Search},
    informer::Ticket,
    model::{
        ApiError, Call, CallError, Capabilities, Change, Direction, ListError, Name,
        PublishContext, Reply, Request, wire,
    },
    workqueue::{CallId, Lane, Limits, Slot},
};

#[derive(Clone, Copy)]
pub(crate) struct Now {
    pub instant: Instant,
    /// Only for ages and Events. No decision goes by it.
    pub time_of_day: Timestamp,
}

#[allow(clippy::large_enum_variant, reason = "one is alive at a time")]
pub(crate) enum Input {
    /// Only time has passed.
    Tick,
    Attachments(Change<wire::VolumeAttachment>),
    Pvs(Change<wire::PersistentVolume>),
    Nodes(Change<wire::CsiNode>),
    /// What came of an [`Effect::Request`], an [`Effect::Call`] and an [`Effect::ListVolumes`].
    Reply(Sent, Result<Reply, ApiError>),
    Answer(Called, Result<PublishContext, CallError>),
    Listing(Result<Search, ListError>),
    /// The driver is ready, or with `None` has gone.
    Driver(Option<Capabilities>),
    /// Only with leader election.
    Lease(Lease),
    /// Start nothing new, store what the calls in flight bring, and then exit.
    Stop,
}

pub(crate) enum Effect {
    Request(Sent, Request),
    Call(Called, Call),
    /// Show each entry of the driver's listing to the search.
    ListVolumes(Search),
    CancelListing,
    /// After this pause, list these kinds and watch them, in place of any earlier watch.
    Follow(Kinds, Duration),
    WantLease(bool),
    /// What to leave on the Lease at its next release. See [`Term::handover`].
    HandOver(Option<u64>),
    Measure(Measurement),
    /// The Lease is left to expire if a call may still be at work, which the next leader must not race.
    Exit {
        release_lease: bool,
    },
}

impl Effect {
    /// Whether it touches the cluster or a disk. A dry run performs no such effect.
    pub fn changes_something(&self) -> bool {
        use Request::{GetAttachment, GetPv, GetSecret};
        match self {
            Self::Request(_, GetSecret(_) | GetAttachment(_) | GetPv(_)) => false,
            Self::Request(..) | Self::Call(..) | Self::WantLease(_) | Self::HandOver(_) => true,
            Self::ListVolumes(_) | Self::CancelListing | Self::Follow(..) => false,
            Self::Measure(_) | Self::Exit { .. } => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kinds {
    Attachments,
    PvsAndNodes,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Lease {
    /// `None` unless this replica holds it.
    pub term: Option<Term>,
    /// Whether it was renewed within the deadline.
    pub is_fresh: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Term {
    /// The newest `resourceVersion` of an attachment that the last leader knew of, if it said.
    pub handover: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Health {
    pub has_driver: bool,
    /// The caches have been whole. A later list pauses the work, but is no news to a probe.
    pub has_listed: bool,
    pub leads: bool,
}

pub(crate) enum Measurement {
    Added(Queue),
    Retried(Queue),
    /// How long a step waited for its turn, and how long it took.
    Queued(Queue, Duration),
    Worked(Queue, Duration),
    /// Where the time since Kubernetes asked went.
    Finished(Direction, Split),
    Repaired,
    /// By [`Fault`]: what the last two listings agree on.
    Audited([i64; Fault::VARIANTS.len()]),
    Stats(Box<Stats>),
}

/// The gauges, measured each second.
pub(crate) struct Stats {
    /// By [`Queue`].
    pub queues: [QueueStats; 2],
    /// By direction: how many wait, by the label of their reason.
    pub waiting: [BTreeMap<&'static str, i64>; 2],
    pub oldest: [Duration; 2],
    pub calls_in_flight: usize,
    pub call_limits: Limits,
    pub request_limit: usize,
    /// Each flag that caps the work, and whether work waits for it.
    pub flags: [(&'static str, bool); 2],
}

#[derive(Default)]
pub(crate) struct QueueStats {
    pub depth: i64,
    /// The summed and the greatest age of the steps in flight.
    pub unfinished: Duration,
    pub longest: Duration,
}

/// The Go sidecar's two work queues, whose metrics we keep.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Attachments,
    Pvs,
}

/// Stands for a request in flight. Give it back with the reply.
pub(crate) struct Sent {
    pub(super) slot: Slot,
    pub(super) sender: Sender,
}

pub(super) enum Sender {
    Task(TaskSent),
    PvTask(PvSent),
    Events,
    /// A PV's read has a ticket.
    DryRun(Read, Option<Ticket>),
}

/// The object may be gone, or be another one, by the time of the reply.
pub(super) struct TaskSent {
    pub name: Name,
    pub uid: Name,
    pub step: u64,
    pub action: Action,
    pub ticket: Ticket,
    /// No attacher had touched the attachment before.
    pub was_untouched: bool,
}

pub(super) struct PvSent {
    pub name: Name,
    /// `None` if the cache had no such PV.
    pub uid: Option<Name>,
    pub action: PvAction,
    pub ticket: Ticket,
}

/// Stands for a call in flight. Give it back with the answer.
pub(crate) struct Called {
    pub(super) name: Name,
    pub(super) uid: Name,
    pub(super) step: u64,
    pub(super) lane: Lane,
    pub(super) id: CallId,
    pub(super) call: Call,
}
