//! Where a task's time went.

use std::time::{Duration, Instant};

use strum::{IntoStaticStr, VariantArray};

use crate::model::WaitReason;

/// The `cause` in the log and the metrics.
#[derive(Clone, Copy, VariantArray, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Spent {
    Queue,
    Api,
    Driver,
    Backoff,
    OldNode,
    /// The wait for a node or a PV, and the time before this process saw the attachment.
    Other,
}

/// By [`Spent`]. The parts add up to the time since Kubernetes asked.
pub(crate) type Split = [Duration; Spent::VARIANTS.len()];

pub(super) struct Stopwatch {
    split: Split,
    running: (Spent, Instant),
}

impl Stopwatch {
    pub fn new(now: Instant, waited_before: Duration) -> Self {
        let mut split = Split::default();
        split[Spent::Other as usize] = waited_before;
        let running = (Spent::Api, now);
        Self { split, running }
    }

    pub fn split(&self, now: Instant) -> Split {
        let (mut split, (spent, since)) = (self.split, self.running);
        split[spent as usize] += now - since;
        split
    }

    /// From now on the time goes to this reason.
    pub fn switch(&mut self, reason: WaitReason, now: Instant) {
        use WaitReason::*;
        let spent = match reason {
            Queued => Spent::Queue,
            Api => Spent::Api,
            Call | DriverAway => Spent::Driver,
            Retry | NodeFull | Secret | Timeout | Refused => Spent::Backoff,
            OldNode | SameMachine => Spent::OldNode,
            NodeMissing | PvMissing => Spent::Other,
        };
        (self.split, self.running) = (self.split(now), (spent, now));
    }
}
