//! What is remembered of an attachment while it has something left to do.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    Config, Name,
    backoff::Backoff,
    cluster::objects::Attachment,
    handler::{Errand, Progress, Wait},
    queue::{Class, Lane},
};

/// A job's requests go back to their own class at once after this many failures, but not more.
pub(super) const FREE_RETRIES: u32 = 1;

/// It belongs to one object in one direction, and so does its backoff.
pub(super) struct Work {
    pub uid: Name,
    pub lane: Lane,
    pub progress: Progress,
    pub state: State,
    /// Steps since the last pause, to catch a write that something keeps undoing.
    pub streak: u32,
    /// Writes in a row that found the object changed.
    pub rejections: u32,
    /// The cached object is known to be out of date.
    pub stale: bool,
    pub backoff: Backoff,
    pub api_backoff: Backoff,
    /// Requests that have failed since the work last moved on.
    pub api_failures: u32,
    pub retry: Option<Retry>,
    pub has_failed: bool,
    /// What happened while a step was in flight, and would have cut its failure's backoff short.
    pub woken: bool,
    pub room_made: bool,
    pub stall: Option<Stall>,
    /// An error for the status, and the earliest time to write it.
    pub report: Option<(Errand, Instant)>,
    pub reported: Option<(Errand, Instant)>,
    /// The log has said that the error cannot be written.
    pub report_refused: bool,
    /// The handle to log when the detach is done, by when the cache no longer has it.
    pub farewell: Option<Name>,
    seen: Instant,
    /// How long it had waited before this process saw it.
    waited_before: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Idle,
    /// A request about its PV is queued or in flight.
    AwaitsVolume,
    Queued {
        since: Instant,
        for_call: bool,
    },
    Running {
        since: Instant,
        is_call: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Retry {
    pub at: Instant,
    pub cause: Cause,
}

/// A wait that is told of only once it has grown long.
pub(super) struct Stall {
    pub wait: Wait,
    pub since: Instant,
    pub told: bool,
}

/// What an attachment waits for, as metrics and logs name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Cause {
    Queued,
    Api,
    Call,
    Retry,
    NodeMissing,
    VolumeMissing,
    OldNode,
    NodeFull,
    DriverAway,
    SameMachine,
}

impl Cause {
    pub fn of(wait: &Wait) -> Self {
        match wait {
            Wait::Node { .. } => Self::NodeMissing,
            Wait::Volume(_) => Self::VolumeMissing,
            Wait::OldNode(_) => Self::OldNode,
            Wait::SameMachine(_) => Self::SameMachine,
            Wait::Driver(_) => Self::DriverAway,
            Wait::Api(_) => Self::Api,
        }
    }
}

impl Work {
    pub fn new(attachment: &Attachment, config: &Config, now: Instant) -> Self {
        // The timestamp is rounded down to a second, so only what exceeds one is certain.
        let stamp_age = jiff::Timestamp::now().as_second() - attachment.asked_at - 1;
        let is_request = attachment.terminating || !attachment.attached;
        Self {
            uid: attachment.uid.clone(),
            lane: Lane {
                node: attachment.node.clone(),
                direction: attachment.direction(),
            },
            progress: Progress::default(),
            state: State::Idle,
            streak: 0,
            rejections: 0,
            stale: false,
            backoff: Backoff::new(config.retry_start, config.retry_max),
            api_backoff: Backoff::api(),
            api_failures: 0,
            retry: None,
            has_failed: false,
            woken: false,
            room_made: false,
            stall: None,
            report: None,
            reported: None,
            report_refused: false,
            farewell: None,
            seen: now,
            waited_before: Duration::from_secs(
                u64::try_from(stamp_age)
                    .ok()
                    .filter(|_| is_request)
                    .unwrap_or_default(),
            ),
        }
    }

    /// Since Kubernetes asked.
    pub fn age(&self, now: Instant) -> Duration {
        self.waited_before + (now - self.seen)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn cause(&self) -> Cause {
        match (self.state, self.retry, &self.stall) {
            (State::Running { is_call: true, .. }, ..) => Cause::Call,
            (State::Queued { for_call: true, .. }, ..) => Cause::Queued,
            (_, Some(retry), _) => retry.cause,
            (State::Idle, _, Some(stall)) => Cause::of(&stall.wait),
            _ => Cause::Api,
        }
    }

    /// Gives the start of the wait, which goes on for as long as its cause and its peer are the same.
    pub fn stall_on(&mut self, wait: Wait, now: Instant) -> Instant {
        let same = self.stall.take().filter(|stall| {
            Cause::of(&stall.wait) == Cause::of(&wait) && stall.wait.peer() == wait.peer()
        });
        let (since, told) = same.map_or((now, false), |stall| (stall.since, stall.told));
        self.stall = Some(Stall { wait, since, told });
        since
    }

    /// A long wait's error that is not written yet would now be untrue.
    pub fn end_stall(&mut self, is_over: impl FnOnce(&Wait) -> bool) {
        if self
            .stall
            .take_if(|stall| is_over(&stall.wait))
            .is_some_and(|stall| stall.told)
        {
            self.report = None;
        }
    }

    pub fn is_retrying(&self) -> bool {
        self.api_failures > FREE_RETRIES
    }

    pub fn class(&self, errand: &Errand) -> Class {
        if self.is_retrying() {
            Class::Retry
        } else {
            super::plan::class(errand)
        }
    }

    /// A Secret is read afresh after any pause.
    pub fn pause(&mut self) {
        (self.streak, self.progress.secret) = (0, None);
    }

    /// Whether it has a result from the driver that the API server does not have yet.
    pub fn owes_a_write(&self) -> bool {
        self.progress.published.is_some() || self.progress.released
    }
}
