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
    /// For all but the driver's refusals, whose retries the work queue times.
    backoff: Backoff,
    pub api: ApiRetry,
    /// It was woken while a step was in flight, which cuts that step's backoff short.
    was_woken: bool,
    /// Writes in a row that found the object changed.
    rejections: u32,
    /// Steps since the last pause, to catch a write that something keeps undoing.
    steps: u32,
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
            was_woken: false,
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

    pub fn is_backing_off(&mut self, now: Instant) -> bool {
        self.due.take_if(|(at, _)| *at <= now);
        self.due.is_some()
    }

    /// Cuts the backoff short, since what caused the failure may have changed.
    pub fn wake(&mut self, is_running: bool) {
        self.due = None;
        self.was_woken |= is_running;
    }

    /// A call or the read of its Secret starts, and so takes every change so far into account.
    pub fn try_started(&mut self) {
        self.was_woken = false;
    }

    /// Gives the length of the backoff, which is `delay` if the work queue has set one.
    pub fn failed(&mut self, failure: &Failure, delay: Option<Duration>, now: Instant) -> Duration {
        let delay = match std::mem::take(&mut self.was_woken) {
            true => Duration::ZERO,
            false => delay.unwrap_or_else(|| self.backoff.next_delay()),
        };
        self.due = Some((now + delay, failure.reason));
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
