//! Starts what has its turn. Each step is planned once more first, since it may have waited long.

use futures::FutureExt;
use serde::de::IgnoredAny;
use tracing::{debug, trace};

use super::{
    Controller, Job, TIDY_EVERY,
    outcomes::{Done, Reply, Sender},
    plan::Action,
    work::State,
};
use crate::{
    Name,
    cluster::{
        requests::Target,
        secret::{self, Secrets},
    },
    driver::{Call, Verb},
    handler::Errand,
    queue::{CallId, Class, Verdict},
};

impl Controller {
    pub(super) fn dispatch(&mut self) {
        if !self.role.is_working() {
            return;
        }
        while let Some(job) = self.timers.pop_due(self.now) {
            self.ring(job);
        }
        // Either pool can hand a job to the other.
        while self.dispatch_call() || self.dispatch_request() {}
    }

    fn ring(&mut self, job: Job) {
        match &job {
            Job::Attachment(name) => self.advance(name),
            Job::Volume(name) => self.advance_volume(name),
            Job::Event => self.requests.push(&job, Class::Chore, None),
            Job::Listing => self.start_listing(),
            Job::Resync => self.review_all(),
            Job::Tidy => {
                self.calls.prune();
                self.events.prune(self.now);
                self.timers.set(&job, Some(self.now + TIDY_EVERY));
            }
        }
    }

    fn dispatch_call(&mut self) -> bool {
        let Some((name, id, granted)) = self.calls.next(self.now) else {
            return false;
        };
        match self.plan(&name) {
            Some(Action::Call(call, spec)) if spec == granted => self.start_call(&name, id, call),
            other => {
                self.calls.finish(id, Verdict::Other, self.now);
                self.line_up(&name, other);
            }
        }
        true
    }

    fn dispatch_request(&mut self) -> bool {
        match self.requests.next(self.now) {
            None => return false,
            Some(Job::Attachment(name)) => match self.plan(&name) {
                Some(Action::Send(errand)) => self.start_errand(&name, errand).unwrap_or_default(),
                other => self.line_up(&name, other),
            },
            Some(Job::Volume(name)) => self.start_volume_request(&name).unwrap_or_default(),
            Some(Job::Event) => self.start_event(),
            Some(Job::Listing | Job::Resync | Job::Tidy) => {}
        }
        true
    }

    fn mark_running(&mut self, name: &Name, is_call: bool) -> Option<Sender> {
        let work = self.work.get_mut(name)?;
        if let State::Queued { since, .. } = work.state {
            self.telemetry
                .metrics
                .attachment_queue
                .queued
                .observe((self.now - since).as_secs_f64());
        }
        work.state = State::Running {
            since: self.now,
            is_call,
        };
        work.streak += 1;
        Some(Sender {
            name: name.clone(),
            uid: work.uid.clone(),
            lane: work.lane.clone(),
        })
    }

    fn start_call(&mut self, name: &Name, id: CallId, call: Call) {
        // The handler names a call only with its Secret in hand. If that ever slips, nothing is sent.
        let read = self
            .work
            .get_mut(name)
            .and_then(|work| work.progress.secret.take());
        let secrets = match (&call.secret, read) {
            (None, _) => Some(Secrets::default()),
            (Some(wanted), Some((read, secrets))) if *wanted == read => Some(secrets),
            (Some(_), _) => None,
        };
        let sender = secrets
            .as_ref()
            .and(self.driver.as_ref())
            .is_some()
            .then(|| self.mark_running(name, true));
        let (Some(driver), Some(secrets), Some(Some(sender)), Some(work)) = (
            self.driver.clone(),
            secrets,
            sender,
            self.work.get_mut(name),
        ) else {
            self.calls.finish(id, Verdict::Other, self.now);
            return self.advance(name);
        };
        (work.woken, work.room_made) = (false, false);
        if work.is_retrying() {
            self.requests.recovered();
        }
        work.api_failures = 0;
        if matches!(call.verb, Verb::Publish(..)) {
            self.cache
                .remember(name, &sender.uid, |memory| memory.publishes.started());
        }
        let (direction, config) = (work.lane.direction.label(), self.config.clone());
        debug!(
            attachment = &**name,
            direction,
            volume = &*call.handle,
            node_id = &*call.node_id,
            "Calling the driver"
        );
        let task = async move {
            let outcome = driver.call(&call, &secrets.0, &config.default_fstype).await;
            Done::Call {
                sender,
                id,
                call,
                outcome,
            }
        };
        self.tasks.push(task.boxed());
    }

    fn start_errand(&mut self, name: &Name, errand: Errand) -> Option<()> {
        let ticket = self.cache.ask_about_attachment(name);
        let attachment = self.cache.attachments().get(name)?;
        let (target, untouched) = (
            Target::attachment(name, attachment),
            attachment.is_untouched(),
        );
        let work = self.work.get_mut(name)?;
        let (api, finalizer) = (self.api.clone(), self.cache.finalizer());
        let send = |request| {
            let api = api.clone();
            async move { api.send(&request).await.map(Reply::Attachment) }.boxed()
        };
        let exchange = match &errand {
            Errand::ReadSecret(wanted) => {
                work.woken = false;
                let wanted = wanted.clone();
                async move {
                    secret::read(&api, &wanted)
                        .await
                        .map(|secrets| Reply::Secret(wanted, secrets))
                }
                .boxed()
            }
            Errand::Claim {
                node_id, record, ..
            } => send(target.claim(attachment, finalizer, node_id, record)),
            Errand::Record(record) => send(target.record(attachment, record)),
            Errand::MarkAttached(context) => send(target.mark_attached(context)),
            Errand::Release => {
                (work.progress.released, work.farewell) = (true, attachment.handle.clone());
                send(target.remove_finalizer(finalizer))
            }
            Errand::MarkDetached => send(target.mark_detached()),
            Errand::Refresh => send(target.get()),
            Errand::Report { message, code } => {
                send(target.report(work.lane.direction, attachment.attached, message, *code))
            }
        };
        let slot = self.requests.start(work.class(&errand), self.now);
        if let Errand::Claim { node_id, .. } = &errand {
            self.cache.remember(name, &work.uid, |memory| {
                memory.claiming = Some(node_id.clone())
            });
        }
        trace!(attachment = &**name, errand = errand.name(), "Sending");
        let sender = self.mark_running(name, false)?;
        self.tasks.push(
            exchange
                .map(move |outcome| Done::Errand {
                    sender,
                    errand,
                    slot,
                    ticket,
                    untouched,
                    outcome,
                })
                .boxed(),
        );
        Some(())
    }

    fn start_event(&mut self) {
        if self.role.is_stopping() {
            return;
        }
        if let Some(request) = self.events.next_request(self.now) {
            let api = self.api.clone();
            let slot = self.requests.start(Class::Chore, self.now);
            self.tasks.push(
                async move { Done::Event(slot, api.send::<IgnoredAny>(&request).await.map(drop)) }
                    .boxed(),
            );
        }
        self.schedule_events();
    }

    pub(super) fn schedule_events(&mut self) {
        self.timers.set(&Job::Event, self.events.wake_at());
    }
}
