//! What a finished request or call means for its attachment.

use std::{sync::Arc, time::Duration};

use tonic::Code;
use tracing::{debug, info};

use super::{
    Controller,
    failures::Failure,
    volumes::VolumeDone,
    work::{Cause, State, Work},
};
use crate::{
    Direction, Name,
    cluster::{
        api::{ApiError, ErrorKind},
        cache::Found,
        events::Reason,
        requests::MAX_PUBLISH_CONTEXT,
        secret::Secrets,
        store::Ticket,
        wire,
    },
    driver::{Call, CallError, PublishContext, Verb},
    handler::{Errand, Published, Wait},
    queue::{CallId, Lane, Slot, Verdict},
    volume::SecretRef,
};

const REPORT_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// A refusal lasts until someone mends a role or a policy.
const REFUSED_REPORT_AGAIN_AFTER: Duration = Duration::from_secs(15);

/// The work that started a step. The object may be gone, or another one, when the step ends.
pub(super) struct Sender {
    pub name: Name,
    pub uid: Name,
    pub lane: Lane,
}

pub(super) enum Done {
    Errand {
        sender: Sender,
        errand: Errand,
        slot: Slot,
        ticket: Ticket,
        /// No attacher had touched the attachment before.
        untouched: bool,
        outcome: Result<Reply, ApiError>,
    },
    Call {
        sender: Sender,
        id: CallId,
        call: Call,
        outcome: Result<PublishContext, CallError>,
    },
    Volume(VolumeDone),
    Event(Slot, Result<(), ApiError>),
}

pub(super) enum Reply {
    Attachment(Box<wire::VolumeAttachment>),
    Secret(Arc<SecretRef>, Secrets),
}

impl Controller {
    pub(super) fn finished(&mut self, done: Done) {
        let sender = match done {
            Done::Errand {
                sender,
                errand,
                slot,
                ticket,
                untouched,
                outcome,
            } => {
                self.request_ended(slot, outcome.as_ref().err());
                let is_secret = matches!(errand, Errand::ReadSecret(_));
                let (found, outcome) = match outcome {
                    Ok(Reply::Attachment(object)) => (Found::Object(object), Ok(None)),
                    Ok(Reply::Secret(wanted, secrets)) => {
                        (Found::NoAnswer, Ok(Some((wanted, secrets))))
                    }
                    Err(error) if error.kind == ErrorKind::NotFound && !is_secret => {
                        (Found::Gone, Err(error))
                    }
                    Err(error) => (Found::NoAnswer, Err(error)),
                };
                let Sender { name, uid, .. } = &sender;
                let is_current = self.cache.attachment_replied(name, uid, ticket, found);
                if untouched && outcome.is_ok() && matches!(errand, Errand::Claim { .. }) {
                    self.cache
                        .remember(name, uid, |memory| memory.publishes.first_finalizer_added());
                }
                match outcome {
                    Ok(secret) => self.errand_succeeded(&sender, errand, secret),
                    Err(error) => self.errand_failed(&sender, &errand, &error),
                };
                if let Some(work) = self.work.get_mut(name).filter(|work| work.uid == *uid) {
                    work.stale |= !is_current && !is_secret;
                }
                sender
            }
            Done::Call {
                sender,
                id,
                call,
                outcome,
            } => {
                self.call_ended(&sender, id, call, outcome);
                sender
            }
            Done::Volume(done) => return self.volume_request_ended(done),
            Done::Event(slot, outcome) => {
                // Events may have a rate limit of their own, which must not slow the work.
                self.request_ended(slot, None);
                self.events.written(outcome, self.now);
                return self.schedule_events();
            }
        };
        self.react();
        self.advance(&sender.name);
    }

    pub(super) fn request_ended(&mut self, slot: Slot, error: Option<&ApiError>) {
        let throttled = error.is_some_and(|error| error.kind == ErrorKind::Throttled);
        self.requests.finish(slot, throttled);
    }

    /// The sender's work, if it still stands, with its step ended.
    fn resume(&mut self, sender: &Sender) -> Option<&mut Work> {
        let work = self
            .work
            .get_mut(&sender.name)
            .filter(|work| work.uid == sender.uid)?;
        let State::Running { since, .. } = work.state else {
            return None;
        };
        self.telemetry
            .metrics
            .attachment_queue
            .worked
            .observe((self.now - since).as_secs_f64());
        work.state = State::Idle;
        Some(work)
    }

    fn errand_succeeded(
        &mut self,
        sender: &Sender,
        errand: Errand,
        secret: Option<(Arc<SecretRef>, Secrets)>,
    ) -> Option<()> {
        let now = self.now;
        let work = self.resume(sender)?;
        match errand {
            Errand::Refresh => work.stale = false,
            Errand::Report { .. } => (work.report, work.reported) = (None, Some((errand, now))),
            Errand::ReadSecret(_) => work.progress.secret = secret,
            _ => {
                let recovered = work.is_retrying();
                (work.rejections, work.api_failures) = (0, 0);
                work.api_backoff.reset();
                work.end_stall(|wait| Cause::of(wait) == Cause::Api);
                if matches!(errand, Errand::MarkAttached(_)) {
                    work.progress.published = None;
                    self.attached(&sender.name);
                }
                if recovered {
                    self.requests.recovered();
                }
            }
        }
        Some(())
    }

    fn errand_failed(&mut self, sender: &Sender, errand: &Errand, error: &ApiError) -> Option<()> {
        let (name, now) = (&sender.name, self.now);
        debug!(attachment = &**name, err = %error, "A request failed");
        let about_attachment = !matches!(errand, Errand::ReadSecret(_));
        if about_attachment && error.kind == ErrorKind::NotFound {
            return self.resume(sender).map(drop);
        }
        let work = self.resume(sender)?;
        let changed_under_us =
            about_attachment && matches!(error.kind, ErrorKind::Conflict | ErrorKind::Invalid);
        work.stale |= changed_under_us;
        if matches!(errand, Errand::Report { .. }) {
            // The error is tried again, but never holds up the work that may end it.
            let pause = if error.is_passing() {
                REPORT_AGAIN_AFTER
            } else {
                REFUSED_REPORT_AGAIN_AFTER
            };
            let pause = pause.max(error.retry_after.unwrap_or_default());
            work.report = work.report.take().map(|(report, _)| (report, now + pause));
            work.api_failures += 1;
            if error.kind == ErrorKind::Forbidden
                && !std::mem::replace(&mut work.report_refused, true)
            {
                tracing::warn!(attachment = &**name, err = %error, "Cannot write the error to the status");
            }
            return Some(());
        }
        work.rejections += u32::from(changed_under_us);
        // A fresh read settles most rejections, at no cost to the backoff.
        if !changed_under_us || work.rejections > 2 {
            if matches!(errand, Errand::Record(_)) && work.lane.direction == Direction::Detach {
                work.progress.record_refused = true;
                return Some(());
            }
            self.api_failed(name, error);
        }
        Some(())
    }

    fn attached(&mut self, name: &Name) -> Option<()> {
        let handle = self
            .cache
            .attachments()
            .get(name)
            .and_then(|attachment| attachment.handle.clone())
            .unwrap_or_default();
        let work = self.work.get_mut(name)?;
        if work.progress.repair.take().is_none() {
            return self.log_success(name, &handle);
        }
        info!(
            attachment = &**name,
            volume = &*handle,
            node = &*work.lane.node,
            "Published again, since the driver did not list it"
        );
        let message = format!(
            "the driver did not list volume {handle} on node {}, so it was published again",
            work.lane.node
        );
        self.telemetry.metrics.drift_repairs.inc();
        self.emit(name, Reason::DriftRepaired, &message)
    }

    pub(super) fn log_success(&self, name: &Name, handle: &str) -> Option<()> {
        let work = self.work.get(name)?;
        let (node, duration) = (&*work.lane.node, work.age(self.now));
        self.telemetry.metrics.durations[work.lane.direction as usize]
            .observe(duration.as_secs_f64());
        let outcome = match work.lane.direction {
            Direction::Attach => "Attached",
            Direction::Detach => "Detached",
        };
        info!(attachment = &**name, volume = handle, node, duration = %format_args!("{:.3}s", duration.as_secs_f64()), "{outcome}");
        Some(())
    }

    fn call_ended(
        &mut self,
        sender: &Sender,
        id: CallId,
        call: Call,
        outcome: Result<PublishContext, CallError>,
    ) -> Option<()> {
        let verdict = match &outcome {
            Ok(_) => Verdict::Succeeded,
            Err(error) if error.unreached => Verdict::Other,
            Err(error) if matches!(error.code, Code::Unavailable | Code::DeadlineExceeded) => {
                Verdict::Overloaded
            }
            Err(error) if error.code == Code::Aborted => Verdict::Aborted,
            Err(_) => Verdict::Other,
        };
        let our_overlap = self.calls.finish(id, verdict, self.now);
        match &outcome {
            Ok(_) if sender.lane.direction == Direction::Detach => {
                self.room_made(&sender.lane.node)
            }
            Ok(_) => {}
            Err(error) => self.role.call_failed(error, self.now),
        }
        if matches!(call.verb, Verb::Publish(..)) {
            let refused = outcome.as_ref().is_err_and(CallError::is_unknown_target);
            self.cache.remember(&sender.name, &sender.uid, |memory| {
                memory.publishes.ended(refused)
            });
        }
        let work = self.resume(sender)?;
        if !outcome.as_ref().is_err_and(|error| error.unreached) {
            work.end_stall(|_| true);
        }
        match outcome {
            Ok(context) => self.call_succeeded(&sender.name, call, context),
            Err(_) if our_overlap => Some(()),
            Err(error) => self.call_failed(&sender.name, &call, error),
        }
    }

    fn call_succeeded(&mut self, name: &Name, call: Call, context: PublishContext) -> Option<()> {
        let work = self.work.get_mut(name)?;
        work.report = None;
        let size: usize = context
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum();
        match call.verb {
            Verb::Unpublish(_) => drop(
                work.progress
                    .unpublished
                    .insert(call.node_id.clone(), Ok(())),
            ),
            Verb::Publish(..) if size <= MAX_PUBLISH_CONTEXT => {
                work.progress.published = Some(Published { call, context })
            }
            Verb::Publish(..) => {
                let message = format!(
                    "the driver's publish context has {size} bytes, and the API server stores at most {MAX_PUBLISH_CONTEXT}"
                );
                self.fail(name, Failure::ours(message));
            }
        }
        Some(())
    }

    fn call_failed(&mut self, name: &Name, call: &Call, error: CallError) -> Option<()> {
        let work = self.work.get_mut(name)?;
        let node_full =
            matches!(call.verb, Verb::Publish(..)) && error.code == Code::ResourceExhausted;
        if error.unreached {
            self.hold_off(name, Wait::Driver(error.message), Duration::ZERO);
        } else if matches!(call.verb, Verb::Unpublish(_)) && error.is_unknown_target() {
            // The handler weighs it, once every ID has answered.
            work.progress
                .unpublished
                .insert(call.node_id.clone(), Err(error));
        } else {
            work.woken |= node_full && work.room_made;
            let cause = if node_full {
                Cause::NodeFull
            } else {
                Cause::Retry
            };
            self.fail(name, Failure::refusal(&error, cause));
        }
        Some(())
    }

    /// Wakes the attaches that this node refused as full.
    fn room_made(&mut self, node: &Name) {
        let mut refused = Vec::new();
        for name in self.work_by_node.get(node) {
            let Some(work) = self.work.get_mut(name) else {
                continue;
            };
            work.room_made = true;
            if work
                .retry
                .is_some_and(|retry| retry.cause == Cause::NodeFull)
            {
                refused.push(name.clone());
            }
        }
        refused.iter().for_each(|name| self.wake(name));
    }
}
