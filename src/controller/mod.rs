//! The loop that joins the cache, the queues and the handler.
//!
//! It alone owns them, so nothing is locked. Each request and call is a future that it polls, and
//! whose outcome comes back as a [`Done`].
//!
//! ```text
//! change ─▶ plan ─▶ queue ─▶ plan again ─▶ start ─▶ outcome ─▶ plan …
//! ```

mod backlog;
mod changes;
mod dispatch;
mod drift;
mod failures;
mod outcomes;
mod plan;
mod role;
mod volumes;
mod work;

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{Stream, StreamExt, future::BoxFuture, stream::FuturesUnordered};
pub(crate) use role::Parting;
use tokio::{
    select,
    time::{Instant, sleep_until},
};

use self::{
    backlog::Reporter, changes::Watches, drift::Drift, outcomes::Done, role::Role,
    volumes::VolumeWork, work::Work,
};
use crate::{
    Config, Name,
    cluster::{api::Api, cache::Cache, events::Recorder, lease::Seat},
    driver::{Driver, link::Link},
    fence::Fence,
    handler::{self, Handler},
    index::Index,
    queue::{Calls, Requests, Timers},
    telemetry::Telemetry,
};

/// What can wait for a turn or a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Attachment(Name),
    Volume(Name),
    Event,
    Listing,
    Resync,
    Tidy,
}

const TIDY_EVERY: Duration = Duration::from_secs(120);
/// The loop wakes each second. After a longer gap than this, the API server may have been away unseen.
const FROZEN: Duration = Duration::from_secs(4);

pub(crate) struct Controller {
    config: Arc<Config>,
    telemetry: Arc<Telemetry>,
    /// Fenced: only the leader's requests pass.
    api: Api,
    /// `None` while it is away.
    driver: Option<Driver>,
    handler: &'static dyn Handler,
    role: Role,
    watches: Watches,
    cache: Cache,
    /// Only attachments with something left to do.
    work: BTreeMap<Name, Box<Work>>,
    work_by_node: Index,
    /// By a peer's node: those to look at again when that node or an attachment on it changes.
    waiters: BTreeMap<Name, BTreeSet<Name>>,
    volume_work: BTreeMap<Name, VolumeWork>,
    requests: Requests<Job>,
    calls: Calls<Name>,
    timers: Timers<Job>,
    tasks: FuturesUnordered<BoxFuture<'static, Done>>,
    drift: Drift,
    events: Recorder,
    reporter: Reporter,
    /// The time of the event being handled.
    now: Instant,
    was_frozen: bool,
}

impl Controller {
    pub fn new(
        config: Arc<Config>,
        api: Api,
        fence: Fence,
        driver: Driver,
        seat: Option<Seat>,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        let now = Instant::now();
        let mut controller = Self {
            api: api.fenced(fence.clone()),
            driver: None,
            handler: handler::for_driver(driver.capabilities),
            role: Role::new(seat, fence),
            watches: Watches::new(api),
            cache: Cache::new(driver.name.clone()),
            work: BTreeMap::new(),
            work_by_node: Index::default(),
            waiters: BTreeMap::new(),
            volume_work: BTreeMap::new(),
            requests: Requests::new(config.api_rate, now),
            calls: Calls::new(config.call_cap, config.timeout),
            timers: Timers::default(),
            tasks: FuturesUnordered::new(),
            drift: Drift::default(),
            events: Recorder::new(driver.name.clone(), now),
            reporter: Reporter::new(now),
            config,
            telemetry,
            now,
            was_frozen: false,
        };
        controller.driver_changed(Some(driver));
        controller
    }

    pub async fn run(mut self, mut link: Link, shutdown: impl Future<Output = ()>) -> Parting {
        let (mut shutdown, mut alarm) = (pin!(shutdown), pin!(sleep_until(self.now)));
        loop {
            self.react();
            self.review_role();
            self.dispatch();
            self.report();
            if let Some(parting) = self.parting() {
                return parting;
            }
            let wake_at = self.wake_at();
            if wake_at != alarm.deadline() {
                alarm.as_mut().reset(wake_at);
            }
            // Changes come before outcomes, so that each next step is planned on the newest state.
            select! {
                biased;
                () = &mut shutdown, if !self.role.is_stopping() => self.woke().stop(Ok(())),
                () = self.role.lease_changed() => self.woke().review_role(),
                news = next(&mut link), if !self.role.is_stopping() => match news {
                    Ok(driver) => self.woke().driver_changed(driver),
                    Err(error) => self.woke().stop(Err(error)),
                },
                change = next(&mut self.watches.nodes) => self.woke().cache.nodes_changed(change),
                change = next(&mut self.watches.volumes) => self.woke().cache.volumes_changed(change),
                change = next(&mut self.watches.attachments) => self.woke().cache.attachments_changed(change),
                done = next(&mut self.tasks) => self.woke().finished(done),
                listing = next(&mut self.drift.listing) => self.woke().listed(listing),
                () = &mut alarm => { self.woke(); }
            }
        }
    }

    fn woke(&mut self) -> &mut Self {
        let last = std::mem::replace(&mut self.now, Instant::now());
        self.was_frozen |= self.now > last + FROZEN;
        self
    }

    fn wake_at(&self) -> Instant {
        let work = [
            self.timers.wake_at(),
            self.requests.wake_at(self.now),
            self.calls.wake_at(),
        ];
        let work = work
            .into_iter()
            .flatten()
            .filter(|_| self.role.is_working());
        work.chain(self.role_deadline())
            .fold(self.reporter.due, Instant::min)
    }
}

/// A stream that is empty for now stays silent.
async fn next<S: Stream + Unpin>(stream: &mut S) -> S::Item {
    match stream.next().await {
        Some(item) => item,
        None => pending().await,
    }
}
