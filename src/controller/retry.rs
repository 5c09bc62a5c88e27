//! When a task that failed tries again.

use std::time::{Duration, Instant};

use crate::{
    config::Config,
    handler::Failure,
    model::{ApiError, WaitReason},
    workqueue::{Backoff, Class},
};

/// Far more steps in a row than an attachment needs.
const MAX_STEPS: u32 = 40;
/// A fresh read settles most rejected writes, so this many in a row cost no backoff.
const FREE_REJECTIONS: u32 = 2;
/// After more failed requests than this, a task's requests share the budget for retries.
const FREE_API_FAILURES: u32 = 1;

pub(super) struct Retry {
    /// When the backoff ends, and what it is for.
    due: Option<(Instant, WaitReason)>,
    backoff: Backoff,
    pub api: ApiRetry,
    has_failed: bool,
    meanwhile: Meanwhile,
    /// Writes in a row that found the object changed.
    rejections: u32,
    /// Steps since the last pause, to catch a write that something keeps undoing.
    steps: u32,
}

/// What happened while a step was in flight, and would have cut its failure's backoff short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Meanwhile {
    Nothing,
    RoomMade,
    Woken,
}

/// For requests that fail.
pub(super) struct ApiRetry {
    backoff: Backoff,
    failures: u32,
}

impl Retry {
    pub fn new(config: &Config) -> Self {
        Self {
            due: None,
            backoff: Backoff::new(config.retry_start, config.retry_max),
            api: ApiRetry::default(),
            has_failed: false,
            meanwhile: Meanwhile::Nothing,
            rejections: 0,
            steps: 0,
        }
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.due.map(|(at, _)| at)
    }

    pub fn reason(&self) -> Option<WaitReason> {
        self.due.map(|(_, reason)| reason)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn is_backing_off(&mut self, now: Instant) -> bool {
        self.due.take_if(|(at, _)| *at <= now);
        self.due.is_some()
    }

    /// Cuts the backoff short, since what caused the failure may have changed.
    pub fn wake(&mut self) {
        (self.due, self.meanwhile) = (None, Meanwhile::Woken);
    }

    /// A disk has left the task's node. Says whether the task was waiting for that.
    pub fn room_made(&mut self) -> bool {
        self.meanwhile = self.meanwhile.max(Meanwhile::RoomMade);
        self.reason() == Some(WaitReason::NodeFull)
    }

    /// A call or the read of its Secret starts, and so takes every change so far into account.
    pub fn try_started(&mut self) {
        self.meanwhile = Meanwhile::Nothing;
    }

    /// Gives the length of the backoff.
    pub fn failed(&mut self, failure: &Failure, now: Instant) -> Duration {
        let is_outdated = match std::mem::replace(&mut self.meanwhile, Meanwhile::Nothing) {
            // A failure that needs no call has already taken every change into account.
            Meanwhile::Woken => failure.code.is_some(),
            Meanwhile::RoomMade => failure.reason == WaitReason::NodeFull,
            Meanwhile::Nothing => false,
        };
        let delay = if is_outdated {
            Duration::ZERO
        } else {
            self.backoff.next_delay()
        };
        (self.due, self.has_failed) = (Some((now + delay, failure.reason)), true);
        delay
    }

    pub fn driver_unreached(&mut self, now: Instant) {
        self.due = Some((now + self.backoff.next_delay(), WaitReason::DriverAway));
    }

    pub fn api_unreached(&mut self, error: &ApiError, now: Instant) {
        self.due = Some((now + self.api.next_delay(error), WaitReason::Api));
    }

    /// A write found the object changed. Says whether it may be tried again at once.
    pub fn rejected(&mut self) -> bool {
        self.rejections += 1;
        self.rejections <= FREE_REJECTIONS
    }

    pub fn write_succeeded(&mut self) {
        self.rejections = 0;
        self.api.backoff.reset();
    }

    pub fn count_step(&mut self) {
        self.steps += 1;
    }

    pub fn paused(&mut self) {
        self.steps = 0;
    }

    pub fn is_looping(&self) -> bool {
        self.steps >= MAX_STEPS
    }
}

impl Default for ApiRetry {
    fn default() -> Self {
        Self {
            backoff: Backoff::api(),
            failures: 0,
        }
    }
}

impl ApiRetry {
    pub fn count_failure(&mut self) {
        self.failures += 1;
    }

    pub fn next_delay(&mut self, error: &ApiError) -> Duration {
        error.at_least(self.backoff.next_delay())
    }

    pub fn keeps_failing(&self) -> bool {
        self.failures > FREE_API_FAILURES
    }

    pub fn class(&self, usual: Class) -> Class {
        if self.keeps_failing() {
            Class::Retry
        } else {
            usual
        }
    }

    /// The work has moved on. Says whether its requests had kept failing.
    pub fn recovered(&mut self) -> bool {
        std::mem::take(&mut self.failures) > FREE_API_FAILURES
    }
}
