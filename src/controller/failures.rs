//! Backing off after a failure, and telling of it in the log, the status and Events.

use std::time::Duration;

use tracing::warn;

use super::{
    Controller,
    work::{Cause, Retry},
};
use crate::{
    Direction, Name,
    cluster::{
        api::ApiError,
        events::{Reason, Subject},
        objects::Claim,
        requests::MAX_MESSAGE,
    },
    driver::CallError,
    handler::{Errand, Wait},
    text,
};

/// The same error is written again only to keep its time fresh.
const REWRITE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Failure {
    pub message: String,
    /// The gRPC code of a refusal by the driver.
    pub code: Option<i32>,
    pub cause: Cause,
}

impl Failure {
    pub fn refusal(error: &CallError, cause: Cause) -> Self {
        Self {
            message: error.to_string(),
            code: Some(error.code.into()),
            cause,
        }
    }

    pub fn ours(message: String) -> Self {
        Self {
            message,
            code: None,
            cause: Cause::Retry,
        }
    }
}

impl Controller {
    /// For a failure that someone should hear of at once.
    pub(super) fn fail(
        &mut self,
        name: &Name,
        Failure {
            message,
            code,
            cause,
        }: Failure,
    ) {
        let Some(work) = self.work.get_mut(name) else {
            return;
        };
        // A failure that needs no request has already taken every change into account.
        let woken = std::mem::take(&mut work.woken) && code.is_some();
        let delay = if woken {
            Duration::ZERO
        } else {
            work.backoff.next_delay()
        };
        work.retry = Some(Retry {
            at: self.now + delay,
            cause,
        });
        (work.has_failed, work.stall) = (true, None);
        work.progress.unpublished.retain(|_, answer| answer.is_ok());
        work.pause();
        self.telemetry.metrics.attachment_queue.retries.inc();

        let (outcome, reason, code) = match work.lane.direction {
            Direction::Attach => (
                "Attach failed",
                Reason::AttachFailed,
                code.filter(|_| self.config.write_error_code),
            ),
            Direction::Detach => ("Detach failed", Reason::DetachFailed, None),
        };
        let volume = self
            .cache
            .attachments()
            .get(name)
            .and_then(|attachment| attachment.handle.as_deref());
        let (node, duration) = (&*work.lane.node, work.age(self.now).as_secs_f64());
        warn!(
            attachment = &**name, volume, node, duration = %format_args!("{duration:.3}s"),
            retry_in = %format_args!("{:.1}s", delay.as_secs_f64()), err = message, "{outcome}"
        );
        self.tell(name, reason, message, code);
    }

    /// For trouble that usually passes by itself, and is told of only if it lasts.
    pub(super) fn hold_off(&mut self, name: &Name, wait: Wait, at_least: Duration) {
        let Some(work) = self.work.get_mut(name) else {
            return;
        };
        let cause = Cause::of(&wait);
        let delay = if cause == Cause::Api {
            work.api_backoff.next_delay()
        } else {
            work.backoff.next_delay()
        };
        work.retry = Some(Retry {
            at: self.now + delay.max(at_least),
            cause,
        });
        work.stall_on(wait, self.now);
        self.telemetry.metrics.attachment_queue.retries.inc();
    }

    pub(super) fn api_failed(&mut self, name: &Name, error: &ApiError) {
        if let Some(work) = self.work.get_mut(name) {
            work.api_failures += 1;
        }
        if error.is_passing() {
            let asked = error.retry_after.unwrap_or_default();
            self.hold_off(name, Wait::Api(error.to_string()), asked);
        } else {
            self.fail(name, Failure::ours(error.to_string()));
        }
    }

    /// Puts an error in the status and in an Event.
    pub(super) fn tell(&mut self, name: &Name, reason: Reason, message: String, code: Option<i32>) {
        self.emit(name, reason, &message);
        let Some(work) = self.work.get_mut(name) else {
            return;
        };
        // On an attached disk an `attachError` says that it was lost, which only a listing can show.
        let attachment = self.cache.attachments().get(name);
        if attachment.is_some_and(|it| it.attached && !it.terminating)
            && work.progress.repair.is_none()
        {
            return;
        }
        let report = Errand::Report {
            message: text::cut(message, MAX_MESSAGE),
            code,
        };
        let stands = work
            .reported
            .as_ref()
            .is_some_and(|(written, at)| *written == report && self.now < *at + REWRITE_AFTER);
        work.report = (!stands).then_some((report, self.now));
    }

    pub(super) fn emit(&mut self, name: &Name, reason: Reason, message: &str) -> Option<()> {
        let (work, attachment) = (self.work.get(name)?, self.cache.attachments().get(name)?);
        let subject = Subject {
            uid: work.uid.to_string(),
            name: name.to_string(),
            namespace: None,
        };
        self.events
            .record(subject, reason, message.to_owned(), self.now);
        // Kubernetes itself tells the pod of a failed attach.
        let claim = self
            .cache
            .persistent_volume(attachment)
            .and_then(|pv| pv.claim.as_ref())
            .filter(|_| reason != Reason::AttachFailed);
        if let Some((namespace, claim, uid)) = claim.and_then(Claim::parts) {
            let subject = Subject {
                uid: uid.into(),
                name: claim.into(),
                namespace: Some(namespace.into()),
            };
            let message = format!(
                "{} on node {}: {message}",
                work.lane.direction.label(),
                work.lane.node
            );
            self.events.record(subject, reason, message, self.now);
        }
        self.schedule_events();
        Some(())
    }
}
