//! From the handler's next step to a place in a queue, or to sleep.

use std::time::Duration;

use tracing::{info, trace, warn};

use super::{
    Controller, Job,
    failures::Failure,
    work::{Cause, State, Work},
};
use crate::{
    Name,
    cluster::events::Reason,
    driver::Call,
    handler::{Errand, Need, Peer, Progress, Step, Wait},
    queue::{CallSpec, Class},
};

/// Kubernetes starts a backoff of its own when it sees an error, so a short wait is not written.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// Far more steps than an attachment needs.
const MAX_STREAK: u32 = 40;

pub(super) enum Action {
    Send(Errand),
    Call(Call, CallSpec),
}

pub(super) fn class(errand: &Errand) -> Class {
    match errand {
        Errand::MarkAttached(_)
        | Errand::Release
        | Errand::MarkDetached
        | Errand::Report { .. }
        | Errand::Refresh => Class::Status,
        Errand::Claim { .. } | Errand::Record(_) => Class::Claim,
        Errand::ReadSecret(_) => Class::Read,
    }
}

impl Controller {
    /// Looks at an attachment again. Safe at any time: it neither resets nor skips a backoff.
    pub(super) fn advance(&mut self, name: &Name) {
        if self.role.is_working() && !self.work.get(name).is_some_and(|work| work.is_running()) {
            let action = self.plan(name);
            self.line_up(name, action);
        }
    }

    /// Cuts a backoff short, since what caused the failure may have changed.
    pub(super) fn wake(&mut self, name: &Name) {
        if let Some(work) = self.work.get_mut(name) {
            (work.retry, work.woken) = (None, true);
        }
        self.advance(name);
    }

    pub(super) fn line_up(&mut self, name: &Name, action: Option<Action>) {
        let Some(work) = self.work.get_mut(name) else {
            return;
        };
        let job = Job::Attachment(name.clone());
        let Some(action) = action else {
            self.requests.remove(&job);
            return self.calls.remove(name);
        };
        let since = if let State::Queued { since, .. } = work.state {
            since
        } else {
            self.now
        };
        work.state = State::Queued {
            since,
            for_call: matches!(action, Action::Call(..)),
        };
        match action {
            Action::Call(_, spec) => {
                self.requests.remove(&job);
                self.calls.push(name, spec);
            }
            Action::Send(errand) => {
                let (lane, class) = (work.lane.clone(), work.class(&errand));
                self.calls.remove(name);
                self.requests.push(&job, class, Some(lane.clone()));
                if let Errand::Claim {
                    hold: Some(volume), ..
                } = &errand
                    && class != Class::Retry
                {
                    self.need_volume(volume, Need::Hold, lane, false);
                }
            }
        }
    }

    /// What to do now. With `None`, the attachment is finished or asleep with its alarm set.
    pub(super) fn plan(&mut self, name: &Name) -> Option<Action> {
        let step = self.ask_handler(name)?;
        let (now, stopping) = (self.now, self.role.is_stopping());
        let work = self.work.get_mut(name)?;
        if !matches!(step, Step::Wait(_)) {
            // Trouble with the driver or the API server is over only when they answer.
            work.end_stall(|wait| !matches!(wait, Wait::Driver(_) | Wait::Api(_)));
        }
        if let Some((report, _)) = work.report.as_ref().filter(|(_, at)| *at <= now) {
            return Some(Action::Send(report.clone()));
        }
        work.retry.take_if(|retry| retry.at <= now);
        let finishes = matches!(&step, Step::Send(errand) if class(errand) == Class::Status);
        if work.retry.is_some() || (stopping && !finishes) {
            return self.sleep(name);
        }
        let needs_driver = match step {
            Step::Call(_) | Step::Send(Errand::Claim { .. } | Errand::ReadSecret(_)) => true,
            // With no Publish behind it, this rests on capabilities that an upgrade may change.
            Step::Send(Errand::MarkAttached(_)) => work.progress.published.is_none(),
            _ => false,
        };
        let step = match step {
            _ if work.streak >= MAX_STREAK => Step::Fail(
                "something keeps undoing our writes, perhaps an admission webhook".into(),
            ),
            _ if work.stale => Step::Send(Errand::Refresh),
            _ if needs_driver && self.driver.is_none() => Step::Wait(Wait::Driver(format!(
                "nothing answers on {}",
                self.config.csi_address.display()
            ))),
            step => step,
        };
        match step {
            Step::Rest => None,
            Step::Send(errand) => Some(Action::Send(errand)),
            Step::Call(call) => {
                let (handle, node_id) = (call.handle.clone(), call.node_id.clone());
                let spec = CallSpec {
                    lane: work.lane.clone(),
                    retry: work.has_failed,
                    handle,
                    node_id,
                    multi_node: call.is_multi_node(),
                };
                Some(Action::Call(call, spec))
            }
            Step::Volume(volume, need) => {
                work.state = State::AwaitsVolume;
                let (lane, is_retry) = (work.lane.clone(), work.is_retrying());
                self.need_volume(&volume, need, lane, is_retry);
                None
            }
            Step::Fail(message) => {
                self.fail(name, Failure::ours(message));
                self.plan(name)
            }
            Step::Refused(error) => {
                self.fail(name, Failure::refusal(&error, Cause::Retry));
                self.plan(name)
            }
            Step::Wait(wait) => self.wait(name, wait),
        }
    }

    /// Makes and drops the attachment's [`Work`] as needed. `None` means that nothing is left to do.
    fn ask_handler(&mut self, name: &Name) -> Option<Step> {
        let direction = self.cache.attachments().get(name)?.direction();
        if self
            .work
            .get(name)
            .is_some_and(|work| work.lane.direction != direction)
        {
            self.retire(name);
        }
        let attachment = self.cache.attachments().get(name)?;
        let untouched = Progress::default();
        let progress = self
            .work
            .get(name)
            .map_or(&untouched, |work| &work.progress);
        match self.handler.next_step(&self.cache, attachment, progress) {
            Step::Rest => {
                self.finish(name);
                None
            }
            step => self.open_work(name).map(|_| step),
        }
    }

    pub(super) fn open_work(&mut self, name: &Name) -> Option<&mut Work> {
        if !self.work.contains_key(name) {
            let attachment = self.cache.attachments().get(name)?;
            let work = Work::new(attachment, &self.config, self.now);
            self.work.insert(name.clone(), Box::new(work));
            self.work_by_node.insert(&attachment.node, name);
            self.telemetry.metrics.attachment_queue.adds.inc();
        }
        self.work.get_mut(name).map(Box::as_mut)
    }

    /// For an attachment that needs nothing more, or is gone.
    pub(super) fn finish(&mut self, name: &Name) {
        if let Some(handle) = self.work.get(name).and_then(|work| work.farewell.clone()) {
            self.log_success(name, &handle);
        }
        self.retire(name);
    }

    /// A step in flight goes on, and its outcome then finds no work.
    pub(super) fn retire(&mut self, name: &Name) {
        self.line_up(name, None);
        let Some(work) = self.work.remove(name) else {
            return;
        };
        self.timers.set(&Job::Attachment(name.clone()), None);
        self.work_by_node.remove(&work.lane.node, name);
    }

    fn wait(&mut self, name: &Name, wait: Wait) -> Option<Action> {
        let work = self.work.get_mut(name)?;
        trace!(attachment = &**name, %wait, "Blocked");
        let patience = self
            .config
            .old_node_wait
            .filter(|_| Cause::of(&wait) == Cause::OldNode);
        let since = work.stall_on(wait.clone(), self.now);
        if let Some(peer) = wait.peer() {
            let waiters = self.waiters.entry(peer.node.clone()).or_default();
            waiters.insert(name.clone());
        }
        match wait {
            Wait::OldNode(peer) if patience.is_some_and(|time| self.now >= since + time) => {
                self.outwait(name, &peer)
            }
            Wait::SameMachine(peer) => {
                self.advance(&peer.name);
                self.sleep(name)
            }
            _ => self.sleep(name),
        }
    }

    fn outwait(&mut self, name: &Name, holder: &Peer) -> Option<Action> {
        warn!(
            attachment = &**name,
            node = &*self.work.get(name)?.lane.node,
            "The old node has not let go within --old-node-wait; the driver now decides"
        );
        self.cache
            .remember(&holder.name, &holder.uid, |memory| memory.outwaited = true);
        self.plan(name)
    }

    /// Sets the alarm. Gives the report of a wait that has just grown long.
    fn sleep(&mut self, name: &Name) -> Option<Action> {
        let work = self.work.get_mut(name)?;
        work.pause();
        let stall = work.stall.as_mut().filter(|_| !self.role.is_stopping());
        let mut alarms = [
            work.retry.map(|retry| retry.at),
            work.report.as_ref().map(|(_, at)| *at),
            None,
            None,
        ];
        if let Some(stall) = stall {
            if !stall.told && self.now >= stall.since + LONG_WAIT {
                stall.told = true;
                let (wait, direction) = (stall.wait.to_string(), work.lane.direction);
                info!(
                    attachment = &**name,
                    node = &*work.lane.node,
                    direction = direction.label(),
                    wait,
                    "Still waiting"
                );
                self.tell(name, Reason::LongWait, wait, None);
                return self.plan(name);
            }
            alarms[2] = (!stall.told).then_some(stall.since + LONG_WAIT);
            let patience = self
                .config
                .old_node_wait
                .filter(|_| Cause::of(&stall.wait) == Cause::OldNode);
            alarms[3] = patience.map(|patience| stall.since + patience);
        }
        work.state = State::Idle;
        self.timers.set(
            &Job::Attachment(name.clone()),
            alarms
                .into_iter()
                .flatten()
                .filter(|at| *at > self.now)
                .min(),
        );
        None
    }
}
