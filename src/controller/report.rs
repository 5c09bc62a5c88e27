//! Which error a task writes to its attachment's status, and when.

use std::time::{Duration, Instant};

use crate::model::{ApiError, ErrorKind, MAX_MESSAGE, StatusError, Wait, text};

/// Kubernetes starts a backoff of its own when it sees an error, so a shorter wait is not written.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// The same error is written again only to keep its time fresh.
const REWRITE_AFTER: Duration = Duration::from_secs(60);
const AGAIN_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A refusal lasts until someone mends a role or a policy.
const AGAIN_AFTER_REFUSAL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct ErrorReport {
    waiting: Option<Waiting>,
    /// An error for the status, and the earliest time to write it.
    pending: Option<(StatusError, Instant)>,
    written: Option<(StatusError, Instant)>,
    was_forbidden: bool,
}

struct Waiting {
    wait: Wait,
    since: Instant,
    /// It has grown long, and was told of.
    is_long: bool,
}

impl ErrorReport {
    /// The current wait, and when it began.
    pub fn wait(&self) -> Option<(&Wait, Instant)> {
        self.waiting.as_ref().map(|it| (&it.wait, it.since))
    }

    /// A wait goes on for as long as its reason and its peer are the same.
    pub fn wait_for(&mut self, wait: Wait, now: Instant) {
        let is_same = |old: &Wait| old.reason() == wait.reason() && old.peer() == wait.peer();
        let same = self.waiting.take().filter(|old| is_same(&old.wait));
        let (since, is_long) = same.map_or((now, false), |old| (old.since, old.is_long));
        self.waiting = Some(Waiting {
            wait,
            since,
            is_long,
        });
    }

    /// The error of a long wait would now be untrue, so it is dropped if it is not written yet.
    pub fn end_wait_if(&mut self, is_over: impl FnOnce(&Wait) -> bool) {
        let ended = self.waiting.take_if(|it| is_over(&it.wait));
        if ended.is_some_and(|it| it.is_long) {
            self.pending = None;
        }
    }

    pub fn grows_long_at(&self) -> Option<Instant> {
        let waiting = self.waiting.as_ref().filter(|it| !it.is_long)?;
        Some(waiting.since + LONG_WAIT)
    }

    /// Gives the text of a wait that has grown long, once.
    pub fn take_long_wait(&mut self, now: Instant) -> Option<String> {
        self.grows_long_at().filter(|at| *at <= now)?;
        let waiting = self.waiting.as_mut()?;
        waiting.is_long = true;
        Some(waiting.wait.to_string())
    }

    /// A failure ends any wait.
    pub fn failed(&mut self) {
        self.waiting = None;
    }

    pub fn add(&mut self, message: String, code: Option<i32>, now: Instant) {
        let message = text::cut(message, MAX_MESSAGE);
        let error = StatusError { message, code };
        let written = self.written.as_ref();
        let stands = written.is_some_and(|(old, at)| *old == error && now < *at + REWRITE_AFTER);
        self.pending = (!stands).then_some((error, now));
    }

    pub fn withdraw(&mut self) {
        self.pending = None;
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.pending.as_ref().map(|(_, at)| *at)
    }

    pub fn due(&self, now: Instant) -> Option<StatusError> {
        let (error, at) = self.pending.as_ref()?;
        (*at <= now).then(|| error.clone())
    }

    pub fn written(&mut self, error: StatusError, now: Instant) {
        (self.pending, self.written) = (None, Some((error, now)));
    }

    /// The error is tried again, but never holds up the work that may end it. Says whether this is
    /// the first time that a permission was missing.
    pub fn not_written(&mut self, error: &ApiError, now: Instant) -> bool {
        let pause = if error.is_passing() {
            AGAIN_AFTER_FAILURE
        } else {
            AGAIN_AFTER_REFUSAL
        };
        if let Some((_, at)) = &mut self.pending {
            *at = now + error.at_least(pause);
        }
        error.kind == ErrorKind::Forbidden && !std::mem::replace(&mut self.was_forbidden, true)
    }
}
