//! Joins the cache, the handler and the queues, and remembers each task. It has no I/O and no clock.
//!
//! Drive it in a loop, as `run/event_loop.rs` does:
//!
//! ```text
//! controller.handle(now, input);                     a change, a reply, or just Input::Tick
//! while let Some(effect) = controller.poll_effect()  send a request, call the driver, …
//! sleep until controller.poll_timeout(), or until the next input
//! ```
//!
//! This file only routes. Each part owns its state: [`Tasks`] the attachments with something left
//! to do and their PVs, [`Drift`] the driver's listings, [`Lists`] the API server's, [`Role`]
//! whether this replica may work. They meet in the [`Context`].

mod backlog;
mod context;
mod drift;
mod dry_run;
mod events;
mod findings;
mod lists;
mod messages;
mod pv_tasks;
mod report;
mod retry;
mod role;
mod stopwatch;
mod task;
mod tasks;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::info;

use self::{
    backlog::Backlog,
    context::{Context, Job},
    drift::Drift,
    dry_run::DryRun,
    lists::Lists,
    messages::Sender,
    role::{Role, State},
    tasks::Tasks,
};
pub(crate) use self::{
    messages::{
        Called, Effect, Health, Input, Kinds, Lease, Measurement, Now, Queue, Sent, Stats, Term,
    },
    stopwatch::{Spent, Split},
};
use crate::{
    config::Config,
    handler,
    informer::Note,
    model::{ApiError, Capabilities, Name, Reply},
    workqueue::Class,
};

const TIDY_EVERY: Duration = Duration::from_secs(120);
/// There is an input each second. After a longer gap than this, the API server may have been away unseen.
const FROZEN: Duration = Duration::from_secs(4);

pub(crate) struct Controller {
    cx: Context,
    tasks: Tasks,
    drift: Drift,
    lists: Lists,
    backlog: Backlog,
    dry_run: Option<DryRun>,
    was_frozen: bool,
    /// Whether all that follows from the inputs so far has been done.
    settled: bool,
}

impl Controller {
    pub fn new(now: Now, config: Arc<Config>, driver: Name, capabilities: Capabilities) -> Self {
        let mut cx = Context::new(now, config, driver, capabilities);
        let mut controller = Self {
            tasks: Tasks::default(),
            drift: Drift::default(),
            lists: Lists::new(&mut cx),
            backlog: Backlog::new(now.instant),
            dry_run: cx.config.dry_run.then(|| DryRun::new(now.instant)),
            was_frozen: false,
            settled: false,
            cx,
        };
        controller.driver_changed(Some(capabilities));
        controller
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        let cx = &mut self.cx;
        self.was_frozen |= now.instant > cx.now + FROZEN;
        (cx.now, cx.time_of_day, self.settled) = (now.instant, now.time_of_day, false);
        match input {
            Input::Tick => {}
            Input::Attachments(change) => cx.cache.attachments_changed(change),
            Input::Pvs(change) => cx.cache.pvs_changed(change),
            Input::Nodes(change) => cx.cache.nodes_changed(change),
            Input::Reply(sent, reply) => self.replied(sent, reply),
            Input::Answer(called, answer) => {
                let name = called.name.clone();
                self.tasks.answered(cx, called, answer);
                self.react();
                self.tasks.advance(&mut self.cx, &name);
            }
            Input::Listing(search) => match &mut self.dry_run {
                Some(dry_run) => dry_run.listed(cx, search),
                None => self.drift.listed(cx, &mut self.tasks, search),
            },
            Input::Driver(capabilities) => self.driver_changed(capabilities),
            Input::Lease(lease) => {
                if cx.role.lease_changed(lease) {
                    self.review_role();
                }
            }
            Input::Stop => {
                cx.role.stop(cx.now, cx.calls.in_flight());
                self.drift.cancel(cx);
                self.tasks.advance_all(cx);
            }
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        if !std::mem::replace(&mut self.settled, true) {
            self.react();
            self.review_role();
            self.dispatch();
            self.backlog.measure(&mut self.cx, &self.tasks);
            self.exit_if_done();
        }
        self.cx.effects.pop_front()
    }

    /// When to give [`Input::Tick`], if no other input has come by then.
    pub fn poll_timeout(&self) -> Instant {
        let cx = &self.cx;
        let work = [
            cx.timers.wake_at(),
            cx.requests.wake_at(cx.now),
            cx.calls.wake_at(),
        ];
        let work = work.into_iter().flatten().filter(|_| cx.role.is_working());
        work.chain(cx.role.wake_at(cx.now))
            .fold(self.backlog.due(), Instant::min)
    }

    pub fn health(&self) -> Health {
        self.cx.role.health()
    }

    fn replied(&mut self, Sent { slot, sender }: Sent, reply: Result<Reply, ApiError>) {
        let cx = &mut self.cx;
        // Events may have a rate limit of their own, which must not slow the work.
        let error = reply
            .as_ref()
            .err()
            .filter(|_| !matches!(sender, Sender::Events));
        cx.request_ended(slot, error);
        match sender {
            Sender::Task(sent) => {
                let name = sent.name.clone();
                self.tasks.replied(cx, sent, reply);
                self.react();
                self.tasks.advance(&mut self.cx, &name);
            }
            Sender::PvTask(sent) => {
                let pv = sent.name.clone();
                let waiting = self.tasks.pv_replied(cx, sent, reply);
                self.react();
                self.tasks.revisit(&mut self.cx, waiting, false);
                self.tasks.pvs.advance(&mut self.cx, &pv);
            }
            Sender::Events => {
                cx.events.written(reply.map(drop), cx.now);
                cx.schedule_events();
            }
            Sender::DryRun(read, ticket) => {
                if let Some(dry_run) = &mut self.dry_run {
                    dry_run.replied(cx, (read, ticket), reply);
                }
            }
        }
    }

    /// Looks again at whatever the changes to the cache concern, which can leave further notes.
    fn react(&mut self) {
        if std::mem::take(&mut self.was_frozen) {
            self.list_again(Duration::ZERO);
        }
        while let notes = self.cx.cache.take_notes()
            && !notes.is_empty()
        {
            for note in notes {
                match note {
                    Note::Away(pause) => self.list_again(pause),
                    note => self.tasks.react(&mut self.cx, note),
                }
            }
        }
    }

    fn list_again(&mut self, pause: Duration) {
        self.lists.start_again(&mut self.cx, pause);
        self.review_role();
    }

    /// A driver that restarted may be another version, so every failure gets a new try.
    fn driver_changed(&mut self, capabilities: Option<Capabilities>) {
        if let Some(capabilities) = capabilities {
            let cx = &mut self.cx;
            cx.handler = handler::for_driver(capabilities);
            info!(handler = cx.handler.name(), "Chose the handler");
            self.lists.handler_changed(cx);
            cx.timers.set(&Job::Resync, Some(cx.now));
            cx.calls.driver_returned(cx.now);
        } else if self.cx.role.driver().is_some() {
            self.cx.calls.driver_left(self.cx.now);
        }
        self.cx.role.driver_changed(capabilities, self.cx.now);
        self.review_role();
        let unfinished = self.tasks.names();
        self.tasks
            .revisit(&mut self.cx, unfinished, capabilities.is_some());
    }

    fn review_role(&mut self) {
        let cx = &mut self.cx;
        let before = cx.role.state();
        let term = cx.role.elect(cx.now, cx.is_quiet(), &mut cx.effects);
        match (before, term) {
            (State::Standby, Some(term)) => self.lists.start_term(cx, term),
            (State::Paused | State::Working, None) => {
                tracing::warn!("The driver stays away; giving up the Lease");
                cx.hand_over();
                self.tasks.drop_all(cx);
                self.drift.forget_findings(cx);
            }
            _ => {}
        }
        match (before, cx.role.enter(term.is_some(), cx.is_listed())) {
            (State::Working, State::Working) => {}
            // A listing can be judged after a late renewal of the Lease, but not by a cache in doubt.
            (_, state) if state == State::Standby || !cx.is_listed() => self.drift.cancel(cx),
            (_, State::Working) => {
                info!("Working");
                for job in [Job::Resync, Job::Listing, Job::Tidy] {
                    // The driver is not listed more often because the work pauses often.
                    if job != Job::Listing || !cx.timers.is_set(&job) {
                        cx.timers.set(&job, Some(cx.now));
                    }
                }
            }
            _ => {}
        }
    }

    /// Starts all that has its time and its turn.
    fn dispatch(&mut self) {
        let (cx, tasks) = (&mut self.cx, &mut self.tasks);
        if let Some(dry_run) = &mut self.dry_run {
            dry_run.dispatch(cx);
        }
        if !cx.role.is_working() {
            return;
        }
        while let Some(job) = cx.timers.pop_due(cx.now) {
            match &job {
                Job::Attachment(name) => tasks.advance(cx, name),
                Job::Pv(name) => tasks.pvs.advance(cx, name),
                Job::Event => cx.requests.push(&job, Class::Chore, None),
                Job::Listing => self.drift.start_listing(cx, tasks),
                Job::Resync => tasks.resync(cx),
                Job::Tidy => {
                    cx.calls.prune(cx.now);
                    cx.events.prune(cx.now);
                    cx.timers.set(&job, Some(cx.now + TIDY_EVERY));
                }
            }
        }
        while let Some(name) = cx.calls.next_woken(cx.now) {
            tasks.revisit(cx, [name], true);
        }
        // Either queue can hand a job to the other.
        loop {
            if let Some((name, id, granted)) = cx.calls.next(cx.now) {
                tasks.take_call_turn(cx, &name, id, &granted);
                continue;
            }
            match cx.requests.next(cx.now) {
                Some(Job::Attachment(name)) => tasks.take_request_turn(cx, &name),
                Some(Job::Pv(name)) => tasks.pvs.take_turn(cx, &name),
                Some(Job::Event) => cx.send_event(),
                Some(Job::Listing | Job::Resync | Job::Tidy) => {}
                None => return,
            }
        }
    }

    fn exit_if_done(&mut self) {
        let cx = &mut self.cx;
        let is_done = || cx.is_quiet() && !self.tasks.owe_a_write();
        if let Some(release_lease) = cx.role.exit(cx.now, cx.in_flight, is_done) {
            if cx.role.state() != State::Standby {
                cx.hand_over();
            }
            cx.effects.push_back(Effect::Exit { release_lease });
        }
    }
}
