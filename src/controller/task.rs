//! One attachment that has something left to do.
//!
//! ```text
//!         ┌──────────── a wait or a backoff ◀────────────┐
//!         ▼                                              │
//! new ─▶ Idle ─▶ Queued ─▶ Running ─▶ the reply or answer ┴─▶ nothing left: the task ends
//!         │ ▲
//!         ▼ │
//!     WaitsForPv
//! ```

use std::time::{Duration, Instant};

use tracing::{debug, info, warn};

use super::{
    Context, Job, Measurement, Queue, report::ErrorReport, retry::Retry, stopwatch::Stopwatch,
};
use crate::{
    handler::{Action, Failure, Progress, Step},
    model::{
        ApiError, Attachment, Call, CallError, Direction, ErrorKind, EventReason, Name,
        PublishContext, Reply, Subject, Wait, WaitReason, Write,
    },
    workqueue::{CallSpec, Class, Lane, NextTry},
};

/// It belongs to one object in one direction, and so does its backoff.
pub(super) struct Task {
    name: Name,
    pub uid: Name,
    /// For the log, since the attachment is gone by the end of a detach.
    pv: Option<Name>,
    pub lane: Lane,
    pub progress: Progress,
    pub phase: Phase,
    /// The number of its latest step. An earlier task of the same object may still have one in flight.
    pub step: u64,
    pub retry: Retry,
    pub report: ErrorReport,
    /// The cache may be behind, so the attachment is read again before the next step.
    pub is_stale: bool,
    stopwatch: Stopwatch,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Idle,
    /// A request about its PV is queued or in flight.
    WaitsForPv,
    Queued(Pool, Instant),
    Running(Pool, Instant),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pool {
    Requests,
    Calls,
}

impl Phase {
    pub fn is_running(self) -> bool {
        matches!(self, Self::Running(..))
    }

    /// One that is queued already keeps its time.
    pub fn queue(&mut self, pool: Pool, now: Instant) {
        *self = match *self {
            Self::Queued(_, since) => Self::Queued(pool, since),
            _ => Self::Queued(pool, now),
        };
    }

    pub fn start(&mut self, cx: &mut Context, queue: Queue, pool: Pool) {
        if let Self::Queued(_, since) = std::mem::replace(self, Self::Running(pool, cx.now)) {
            cx.measure(Measurement::Queued(queue, cx.now - since));
        }
    }

    pub fn end(&mut self, cx: &mut Context, queue: Queue) {
        if let Self::Running(_, since) = std::mem::replace(self, Self::Idle) {
            cx.measure(Measurement::Worked(queue, cx.now - since));
        }
    }
}

impl Task {
    pub fn new(cx: &Context, name: &Name, attachment: &Attachment) -> Self {
        // The timestamp is rounded down to a second, so only what exceeds one is certain.
        let waited = cx.time_of_day.as_second() - attachment.asked_at - 1;
        let is_request = attachment.terminating || !attachment.attached;
        let waited = u64::try_from(waited).ok().filter(|_| is_request);
        Self {
            name: name.clone(),
            uid: attachment.uid.clone(),
            pv: attachment.pv_name().cloned(),
            lane: Lane {
                node: attachment.node.clone(),
                direction: attachment.direction(),
            },
            progress: Progress::default(),
            phase: Phase::Idle,
            step: 0,
            retry: Retry::new(&cx.config),
            report: ErrorReport::default(),
            is_stale: false,
            stopwatch: Stopwatch::new(cx.now, Duration::from_secs(waited.unwrap_or(0))),
        }
    }

    /// Since Kubernetes asked.
    pub fn age(&self, now: Instant) -> Duration {
        self.stopwatch.split(now).iter().sum()
    }

    /// Call it once the task has settled into a new state.
    pub fn note_wait(&mut self, now: Instant) {
        self.stopwatch.switch(self.wait_reason(), now);
    }

    pub fn wait_reason(&self) -> WaitReason {
        match (self.phase, self.retry.reason(), self.report.wait()) {
            (Phase::Running(Pool::Calls, _), ..) => WaitReason::Call,
            (Phase::Queued(Pool::Calls, _), ..) => WaitReason::Queued,
            (_, Some(reason), _) => reason,
            (Phase::Idle, _, Some((wait, _))) => wait.reason(),
            _ => WaitReason::Api,
        }
    }

    /// Finishing what was begun goes before beginning more.
    pub fn class(&self, action: &Action) -> Class {
        self.retry.api.class(match action {
            Action::GetSecret(_) => Class::Read,
            Action::Write(Write::AddFinalizer { .. } | Write::AddRecord { .. }) => Class::Finalizer,
            _ => Class::Status,
        })
    }

    pub fn call_spec(&self, call: &Call) -> CallSpec {
        CallSpec {
            lane: self.lane.clone(),
            handle: call.handle.clone(),
            node_id: call.node_id.clone(),
            multi_node: call.is_multi_node(),
            is_repair: self.progress.repair.is_some(),
        }
    }

    /// Gives the handler's step, unless an error must be written or the object read again first.
    /// `None` means that the task sleeps, because of a backoff or a stop.
    pub fn step_to_take(&mut self, cx: &Context, step: Step) -> Option<Step> {
        if !matches!(step, Step::Wait(_)) {
            // Trouble with the driver or the API server is over only when they answer.
            self.report
                .end_wait_if(|wait| !matches!(wait, Wait::Driver(_) | Wait::Api(_)));
        }
        if let Some(error) = self.report.due(cx.now) {
            Some(Step::write(Write::ReportError(error)))
        } else if self.retry.is_backing_off(cx.now) || (cx.role.is_stopping() && !step.is_final()) {
            None
        } else if self.retry.is_looping() {
            Some(Step::fail(
                "something keeps undoing our writes, perhaps an admission webhook",
            ))
        } else if self.is_stale {
            Some(Step::Do(Action::GetAttachment))
        } else if self.progress.needs_driver(&step) && cx.role.driver().is_none() {
            let socket = cx.config.csi_address.display();
            Some(Step::Wait(Wait::Driver(format!(
                "nothing answers on {socket}"
            ))))
        } else {
            Some(step)
        }
    }

    /// When the wait for an old node ends, and the driver decides.
    pub fn outwaits_at(&self, cx: &Context) -> Option<Instant> {
        match self.report.wait()? {
            (Wait::OldNode(_), since) => Some(since + cx.config.old_node_wait?),
            _ => None,
        }
    }

    /// Sets the alarm. Gives false instead if its wait has just grown long, and is to be reported.
    pub fn fall_asleep(&mut self, cx: &mut Context) -> bool {
        self.pause();
        let mut alarms = vec![self.retry.due_at(), self.report.due_at()];
        if !cx.role.is_stopping() {
            if let Some(wait) = self.report.take_long_wait(cx.now) {
                let (node, direction) = (&*self.lane.node, self.lane.direction.label());
                info!(
                    attachment = &*self.name,
                    node, direction, wait, "Still waiting"
                );
                self.report_error(cx, EventReason::LongWait, wait, None);
                return false;
            }
            alarms.extend([self.report.grows_long_at(), self.outwaits_at(cx)]);
        }
        self.phase = Phase::Idle;
        let alarm = alarms.into_iter().flatten().filter(|at| *at > cx.now).min();
        cx.timers.set(&Job::Attachment(self.name.clone()), alarm);
        true
    }

    fn pause(&mut self) {
        self.retry.paused();
        self.progress.secret = None;
    }

    pub fn start(&mut self, cx: &mut Context, action: &Action) {
        let is_call = matches!(action, Action::Call(_));
        let pool = if is_call { Pool::Calls } else { Pool::Requests };
        self.phase.start(cx, Queue::Attachments, pool);
        self.note_wait(cx.now);
        cx.steps += 1;
        self.step = cx.steps;
        self.retry.count_step();
        match action {
            Action::GetAttachment => {}
            Action::GetSecret(_) => self.retry.try_started(),
            Action::Write(write) => self.progress.write_sent(write),
            Action::Call(_) => {
                self.progress.secret = None;
                self.retry.try_started();
                self.api_recovered(cx);
            }
        }
    }

    pub fn request_succeeded(&mut self, cx: &mut Context, action: Action, reply: Option<Reply>) {
        match (action, reply) {
            (Action::GetSecret(name), Some(Reply::Secret(secrets))) => {
                self.progress.secret = Some((name, secrets));
            }
            (Action::GetAttachment, _) => self.is_stale = false,
            (Action::Write(Write::ReportError(error)), _) => self.report.written(error, cx.now),
            (Action::Write(write), _) => {
                self.retry.write_succeeded();
                self.report.end_wait_if(|wait| matches!(wait, Wait::Api(_)));
                self.api_recovered(cx);
                if matches!(write, Write::MarkAttached(_)) {
                    self.log_attached(cx);
                    self.progress.marked_attached();
                }
            }
            _ => {}
        }
    }

    pub fn request_failed(&mut self, cx: &mut Context, action: &Action, error: &ApiError) {
        debug!(attachment = &*self.name, err = %error, "A request failed");
        let is_secret = matches!(action, Action::GetSecret(_));
        let has_changed =
            !is_secret && matches!(error.kind, ErrorKind::Conflict | ErrorKind::Invalid);
        self.is_stale |= has_changed;
        let attachment = cx.cache.attachments().get(&self.name);
        match action {
            // The cache has taken note.
            _ if error.kind == ErrorKind::NotFound && !is_secret => {}
            Action::Write(Write::ReportError(_)) => {
                self.retry.api.count_failure();
                if self.report.not_written(error, cx.now) {
                    warn!(attachment = &*self.name, err = %error, "Cannot write the error to the status");
                }
            }
            _ if has_changed && self.retry.rejected() => {}
            Action::Write(write)
                if attachment.is_some_and(|it| self.progress.gives_up(write, it)) => {}
            _ => self.api_failed(cx, error),
        }
    }

    /// Trouble that usually passes by itself is told of only if it lasts.
    pub fn api_failed(&mut self, cx: &mut Context, error: &ApiError) {
        self.retry.api.count_failure();
        if !error.is_passing() {
            return self.fail(cx, Failure::ours(error));
        }
        self.retry.api_unreached(error, cx.now);
        self.report.wait_for(Wait::Api(error.to_string()), cx.now);
        cx.measure(Measurement::Retried(Queue::Attachments));
    }

    fn api_recovered(&mut self, cx: &mut Context) {
        if self.retry.api.recovered() {
            cx.requests.recovered();
        }
    }

    pub fn call_ended(
        &mut self,
        cx: &mut Context,
        call: Call,
        answer: Result<PublishContext, CallError>,
        next_try: Option<NextTry>,
    ) {
        match &answer {
            Err(error) if error.unreached => {
                self.retry.driver_unreached(cx.now);
                self.report
                    .wait_for(Wait::Driver(error.message.clone()), cx.now);
                return cx.measure(Measurement::Retried(Queue::Attachments));
            }
            Err(_) => {}
            Ok(_) => self.report.withdraw(),
        }
        self.report.end_wait_if(|_| true);
        if let Err(failure) = self.progress.call_ended(call, answer) {
            self.back_off(cx, failure, next_try);
        }
    }

    /// Backs off, and tells of it at once.
    pub fn fail(&mut self, cx: &mut Context, failure: Failure) {
        self.back_off(cx, failure, None);
    }

    fn back_off(&mut self, cx: &mut Context, failure: Failure, next_try: Option<NextTry>) {
        let delay = self
            .retry
            .failed(&failure, next_try.map(|it| it.after), cx.now);
        self.progress.failed();
        self.pause();
        cx.measure(Measurement::Retried(Queue::Attachments));
        if next_try.is_some_and(|it| it.is_quiet) {
            return debug!(
                attachment = &*self.name,
                err = failure.message,
                "A call failed, perhaps of our own load"
            );
        }

        self.report.failed();
        let (outcome, reason, code) = match self.lane.direction {
            Direction::Attach => ("Attach failed", EventReason::AttachFailed, failure.code),
            Direction::Detach => ("Detach failed", EventReason::DetachFailed, None),
        };
        let (volume, duration) = (self.handle(cx), seconds(self.age(cx.now)));
        warn!(
            attachment = &*self.name, volume, node = &*self.lane.node, duration,
            retry_in = %format_args!("{:.1}s", delay.as_secs_f64()), err = failure.message, "{outcome}"
        );
        let code = code.filter(|_| cx.config.write_error_code);
        self.report_error(cx, reason, failure.message, code);
    }

    /// Puts an error in an Event, and in the status.
    fn report_error(
        &mut self,
        cx: &mut Context,
        reason: EventReason,
        message: String,
        code: Option<i32>,
    ) {
        self.record_event(cx, reason, &message);
        let attachment = cx.cache.attachments().get(&self.name);
        if attachment.is_none_or(|it| self.progress.may_report_error(it)) {
            self.report.add(message, code, cx.now);
        }
    }

    fn record_event(&self, cx: &mut Context, reason: EventReason, message: &str) {
        let Some(attachment) = cx.cache.attachments().get(&self.name) else {
            return;
        };
        let claim = cx.cache.pv(attachment).and_then(|pv| pv.claim());
        cx.record_event(
            Subject::attachment(&self.name, &self.uid),
            reason,
            message.into(),
        );
        // Kubernetes itself tells the pod of a failed attach.
        if let Some(claim) = claim.filter(|_| reason != EventReason::AttachFailed) {
            let Lane { node, direction } = &self.lane;
            cx.record_event(
                claim,
                reason,
                format!("{} on node {node}: {message}", direction.label()),
            );
        }
    }

    fn log_attached(&self, cx: &mut Context) {
        let (volume, node) = (
            self.handle(cx).unwrap_or_default().to_owned(),
            &*self.lane.node,
        );
        if self.progress.repair.is_none() {
            return self.log_success(cx, &volume);
        }
        info!(
            attachment = &*self.name,
            volume, node, "Published again, since the driver did not list it"
        );
        let message = format!(
            "the driver did not list volume {volume} on node {node}, so it was published again; restart a pod that was using it"
        );
        cx.measure(Measurement::Repaired);
        self.record_event(cx, EventReason::DriftRepaired, &message);
    }

    pub fn log_success(&self, cx: &mut Context, volume: &str) {
        let (Lane { node, direction }, split) = (&self.lane, self.stopwatch.split(cx.now));
        cx.measure(Measurement::Finished(*direction, split));
        let outcome = match direction {
            Direction::Attach => "Attached",
            Direction::Detach => "Detached",
        };
        let pvc = (self.pv.as_ref()).and_then(|pv| cx.cache.pvs().get(pv)?.claim_name());
        let [queue, api, driver, backoff, old_node, other] =
            split.map(|part| (part.as_millis() > 0).then(|| seconds(part)));
        info!(
            attachment = &*self.name,
            volume,
            node = &**node,
            pvc,
            duration = seconds(split.iter().sum()),
            queue,
            api,
            driver,
            backoff,
            old_node,
            other,
            "{outcome}"
        );
    }

    fn handle<'a>(&self, cx: &'a Context) -> Option<&'a str> {
        cx.cache.attachments().get(&self.name)?.handle.as_deref()
    }
}

fn seconds(duration: Duration) -> String {
    format!("{}.{:03}s", duration.as_secs(), duration.subsec_millis())
}
