//! What the controller's parts share: the time, the cache, the queues, and the effects to come.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use jiff::Timestamp;

use super::{Effect, Measurement, Now, Role, Sent, events::Events, messages::Sender};
use crate::{
    config::Config,
    handler::{self, Handler, Lesson},
    informer::Cache,
    model::{ApiError, Capabilities, ErrorKind, EventReason, Name, Request, Subject},
    workqueue::{Calls, Class, Requests, Settings, Slot, Timers},
};

/// What can wait for a turn or a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Job {
    Attachment(Name),
    Pv(Name),
    Event,
    Listing,
    Resync,
    Tidy,
}

pub(super) struct Context {
    pub config: Arc<Config>,
    /// The time of the input that is being handled.
    pub now: Instant,
    pub time_of_day: Timestamp,
    pub role: Role,
    pub cache: Cache,
    pub handler: &'static dyn Handler,
    pub requests: Requests<Job>,
    pub calls: Calls<Name>,
    pub timers: Timers<Job>,
    pub events: Events,
    pub effects: VecDeque<Effect>,
    /// Requests and calls whose outcome has yet to come.
    pub in_flight: usize,
    /// Counts the steps that tasks have started.
    pub steps: u64,
}

impl Context {
    pub fn new(now: Now, config: Arc<Config>, driver: Name, capabilities: Capabilities) -> Self {
        Self {
            now: now.instant,
            time_of_day: now.time_of_day,
            role: Role::new(&config, capabilities),
            cache: Cache::new(driver),
            handler: handler::for_driver(capabilities),
            requests: Requests::new(config.api_rate, now.instant),
            calls: Calls::new(Settings::from(&*config), now.instant),
            timers: Timers::default(),
            events: Events::new(now.instant),
            effects: VecDeque::new(),
            in_flight: 0,
            steps: 0,
            config,
        }
    }

    /// Whether the cache has a whole list of each kind that the handler reads.
    pub fn is_listed(&self) -> bool {
        let [attachments, pvs, nodes] = self.cache.listed();
        attachments && ((pvs && nodes) || !self.handler.uses_pvs())
    }

    /// Whether the driver is there, and its listing tells where each disk is attached.
    pub fn can_list(&self) -> bool {
        let driver = self.role.driver();
        driver.is_some_and(|can| can.list_published && can.publish)
    }

    /// Whether nothing is in flight, and no result waits to be stored.
    pub fn is_quiet(&self) -> bool {
        self.in_flight == 0 && !(self.role.is_working() && self.requests.has_waiting(Class::Status))
    }

    pub fn send(&mut self, class: Class, sender: Sender, request: Request) {
        let slot = self.requests.start(class, self.now);
        self.in_flight += 1;
        self.effects
            .push_back(Effect::Request(Sent { slot, sender }, request));
    }

    pub fn request_ended(&mut self, slot: Slot, error: Option<&ApiError>) {
        self.in_flight -= 1;
        let throttled = error.is_some_and(|error| error.kind == ErrorKind::Throttled);
        self.requests.finish(slot, throttled);
    }

    pub fn measure(&mut self, measurement: Measurement) {
        self.effects.push_back(Effect::Measure(measurement));
    }

    pub fn learn(&mut self, name: &Name, uid: &str, lesson: Lesson) {
        self.cache
            .remember(name, uid, |memory| lesson.teach(memory));
    }

    pub fn hand_over(&mut self) {
        let version = self.cache.attachments().known_until();
        self.effects.push_back(Effect::HandOver(version));
    }

    pub fn record_event(&mut self, subject: Subject, reason: EventReason, message: String) {
        let now = Now {
            instant: self.now,
            time_of_day: self.time_of_day,
        };
        self.events.record(subject, reason, message, now);
        self.schedule_events();
    }

    pub fn send_event(&mut self) {
        if self.role.is_stopping() {
            return;
        }
        if let Some(event) = self.events.next(self.now) {
            self.send(Class::Chore, Sender::Events, Request::WriteEvent(event));
        }
        self.schedule_events();
    }

    pub fn schedule_events(&mut self) {
        self.timers.set(&Job::Event, self.events.wake_at());
    }
}
