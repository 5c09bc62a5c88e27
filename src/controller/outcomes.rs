//! What a finished request or call means for its attachment.

use std::{sync::Arc, time::Duration};

use tonic::Code;
use tracing::{debug, info};

use super::{
    Controller,
    failures::Failure,
    plan::class,
    volumes::VolumeDone,
    work::{Cause, State, Work},
};
use crate::{
    Direction, Name,
    cluster::{
        api::{ApiError, ErrorKind},
        events::Reason,
        requests::MAX_PUBLISH_CONTEXT,
        secret::Secrets,
        wire,
    },
    driver::{Call, CallError, PublishContext, Verb},
    handler::{Errand, Wait},
    queue::{CallId, Class, Lane, Verdict},
    volume::SecretRef,
};

const REPORT_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// The work that started a step. The object may be gone, or another one, when the step ends.
pub(super) struct Sender {
    pub name: Name,
    pub uid: Box<str>,
    pub lane: Lane,
}

pub(super) enum Done {
    Errand {
        sender: Sender,
        errand: Errand,
        outcome: Result<Reply, ApiError>,
    },
    Call {
        sender: Sender,
        id: CallId,
        call: Call,
        outcome: Result<PublishContext, CallError>,
    },
    Volume(VolumeDone),
    Event(Result<(), ApiError>),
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
                outcome,
            } => {
                self.request_ended(class(&errand), outcome.as_ref().err());
                match outcome {
                    Ok(reply) => self.errand_succeeded(&sender, errand, reply),
                    Err(error) => self.errand_failed(&sender, &errand, &error),
                };
                sender
            }
            Done::Call {
                sender,
                id,
                call,
                outcome,
            } => {
                self.call_ended(&sender, id, &call, outcome);
                sender
            }
            Done::Volume(done) => return self.volume_request_ended(done),
            Done::Event(outcome) => {
                // Events may have a rate limit of their own, which must not slow the work.
                self.request_ended(Class::Chore, None);
                self.events.written(outcome, self.now);
                return self.schedule_events();
            }
        };
        self.react();
        self.advance(&sender.name);
    }

    pub(super) fn request_ended(&mut self, class: Class, error: Option<&ApiError>) {
        self.requests
            .finish(class, error.and_then(ApiError::retry_after), self.now);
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

    fn errand_succeeded(&mut self, sender: &Sender, errand: Errand, reply: Reply) -> Option<()> {
        let secret = match reply {
            Reply::Attachment(object) => {
                self.cache.attachment_replied(*object);
                None
            }
            Reply::Secret(wanted, secrets) => Some((wanted, secrets)),
        };
        let now = self.now;
        let work = self.resume(sender)?;
        match errand {
            Errand::Refresh => work.stale = false,
            Errand::Report { .. } => (work.report, work.reported) = (None, Some((errand, now))),
            _ => {
                work.rejections = 0;
                work.api_backoff.reset();
                work.stall
                    .take_if(|stall| Cause::of(&stall.wait) == Cause::Api);
                work.progress.secret = secret.or(work.progress.secret.take());
                if errand == Errand::MarkAttached {
                    work.progress.published = None;
                    self.attached(&sender.name);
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
            self.cache.bury_attachment(name, &sender.uid);
            return self.resume(sender).map(drop);
        }
        let work = self.resume(sender)?;
        let changed_under_us =
            about_attachment && matches!(error.kind, ErrorKind::Conflict | ErrorKind::Invalid);
        work.stale |= changed_under_us;
        if matches!(errand, Errand::Report { .. }) {
            // The error is tried again, but never holds up the work that may end it.
            work.report = work
                .report
                .take()
                .filter(|_| error.is_passing())
                .map(|(report, _)| (report, now + REPORT_AGAIN_AFTER));
            if error.kind == ErrorKind::Forbidden {
                tracing::warn!(attachment = &**name, err = %error, "Cannot write the error to the status");
            }
            return Some(());
        }
        work.rejections += u32::from(changed_under_us);
        // A fresh read settles most rejections, at no cost to the backoff.
        if !changed_under_us || work.rejections > 2 {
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
        if !std::mem::take(&mut work.progress.repair) {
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
        call: &Call,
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
        let work = self.resume(sender)?;
        if !outcome.as_ref().is_err_and(|error| error.unreached) {
            work.stall = None;
        }
        match outcome {
            Ok(context) => self.call_succeeded(&sender.name, call, context),
            Err(_) if our_overlap => Some(()),
            Err(error) => self.call_failed(&sender.name, call, error),
        }
    }

    fn call_succeeded(&mut self, name: &Name, call: &Call, context: PublishContext) -> Option<()> {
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
                work.progress.published = Some(context)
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
        let attachment = self.cache.attachments().get(name)?;
        let current = self
            .cache
            .nodes()
            .get(&attachment.node)
            .or(attachment.node_id.as_ref());
        let is_old_id = matches!(call.verb, Verb::Unpublish(_))
            && current.is_some_and(|current| *current != call.node_id);
        let node_full =
            matches!(call.verb, Verb::Publish(..)) && error.code == Code::ResourceExhausted;
        if error.unreached {
            self.hold_off(name, Wait::Driver(error.message));
        } else if is_old_id && matches!(error.code, Code::NotFound | Code::InvalidArgument) {
            // The handler weighs it once the current ID has answered.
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
            self.fail(
                name,
                Failure {
                    message: error.to_string(),
                    code: Some(error.code.into()),
                    cause,
                },
            );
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
