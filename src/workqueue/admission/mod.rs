//! The rule of admission: how many calls may be in flight, and how fast they start.
//!
//! The [`Floor`] is what the Go sidecar would do with the same flags: ten calls at once, and 1.7
//! starts a second. A call may always go as the floor allows, so a wrong guess costs little. The floor
//! gives way only to a limit under it that keeps proving true.
//!
//! All above the floor is earned, by each direction's [`Window`]:
//!
//! | What is seen | What follows | Where |
//! | --- | --- | --- |
//! | Calls are as quick as under light load | The window grows to two to four times their load | `earned.rs` |
//! | They take `s` times as long, or time out | It is their load divided by `√s` | `earned.rs` |
//! | Three calls in a row are refused | A ceiling at what the back end holds, and starts are paced | `window.rs` |
//! | Calls succeed under the ceiling | It rises, by a step that doubles with each round | `ceiling.rs` |
//! | A call is refused beside others for its node | That node gets a cap | `overlap.rs` |
//! | The driver dies under load | Both directions together stay under that load | `crashes.rs` |
//! | No call has needed the window for a while | It starts cold again | `window.rs` |
//!
//! The code of a refusal does not matter. A full back end refuses the next call too and takes the
//! retry, while a broken volume fails alone and fails again. `trust.rs` weighs which it is, from the
//! order of starts that `starts.rs` keeps.

mod ceiling;
mod crashes;
mod earned;
mod overlap;
mod starts;
mod trust;
mod window;

use std::time::{Duration, Instant};

use self::crashes::Crashes;
pub(super) use self::{
    overlap::Overlap,
    starts::{IfAlone, Sign, Ticket},
    window::Window,
};
use super::Settings;
use crate::model::{Direction, Name};

/// The most calls in flight, unless `--worker-threads` is set.
pub(super) const MAX_CALLS: usize = 2000;
/// The slowest pace is one start in this time.
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(5);

/// What the Go sidecar would do with the same flags, and so what the driver is known to live with.
#[derive(Clone, Copy)]
pub(super) struct Floor {
    pub calls: usize,
    /// From one start to the next.
    pub gap: Duration,
}

impl Floor {
    const GO_WORKERS: usize = 10;
    const GO_QPS: f64 = 5.0;
    const GO_REQUESTS_PER_ATTACH: f64 = 3.0;

    fn new(settings: &Settings) -> Self {
        let workers = settings.cap.map_or(Self::GO_WORKERS, usize::from);
        let qps = settings.qps.unwrap_or(Self::GO_QPS);
        Self {
            // At its default rate of requests, the Go sidecar seldom fills more workers.
            calls: match settings.qps {
                Some(_) => workers,
                None => workers.min(Self::GO_WORKERS),
            },
            gap: Duration::from_secs_f64(Self::GO_REQUESTS_PER_ATTACH / qps),
        }
    }
}

/// Why the limit last changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Start,
    Headroom,
    Queueing,
    Overload,
    Outage,
    Crash,
}

impl Reason {
    pub const ALL: [Self; 6] = [
        Self::Start,
        Self::Headroom,
        Self::Queueing,
        Self::Overload,
        Self::Outage,
        Self::Crash,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Headroom => "headroom",
            Self::Queueing => "queueing",
            Self::Overload => "overload",
            Self::Outage => "outage",
            Self::Crash => "crash",
        }
    }
}

/// What has been learned of the back end, for the metrics and the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Limits {
    /// The most calls that may be in flight, beside those that hang.
    pub calls: usize,
    /// By direction.
    pub windows: [usize; 2],
    /// By direction: starts a second, if they are limited.
    pub paces: [Option<f64>; 2],
    pub node_cap: Option<usize>,
    pub narrower_nodes: usize,
    pub reason: Reason,
}

pub(super) struct Admission {
    pub floor: Floor,
    pub nodes: Overlap<Name>,
    pub crashes: Crashes,
    windows: [Window; 2],
}

impl Admission {
    pub fn new(settings: &Settings, now: Instant) -> Self {
        let floor = Floor::new(settings);
        Self {
            floor,
            nodes: Overlap::default(),
            crashes: Crashes::new(floor.calls),
            windows: Direction::BOTH.map(|_| Window::new(floor, settings.timeout, now)),
        }
    }

    pub fn window(&self, direction: Direction) -> &Window {
        &self.windows[direction as usize]
    }

    pub fn window_mut(&mut self, direction: Direction) -> &mut Window {
        &mut self.windows[direction as usize]
    }

    /// The calls that count against the windows.
    pub fn load(&self) -> usize {
        self.windows.iter().map(Window::load).sum()
    }

    /// Whether calls have lately succeeded.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.windows.iter().any(|window| window.is_busy(now))
    }

    /// Whether the window has a slot. `is_idle`: the call's lane has none in flight.
    pub fn has_slot(&self, direction: Direction, is_idle: bool) -> bool {
        let window = self.window(direction);
        let reserve = if is_idle { window.reserve() } else { 0 };
        let has_share = !self.shares_the_floor()
            || self.load() < self.floor.calls
            || window.load() < window.earned().max(1);
        has_share && window.load() < window.size() + reserve
    }

    /// Caps that broken volumes may have set do not count.
    pub fn node_has_room(&self, direction: Direction, node: &Name) -> bool {
        self.window(direction).trust.blames_volumes() || self.nodes.has_room(node)
    }

    /// When a call may go past the window and its node's cap, as the Go sidecar's would.
    pub fn next_start_at_floor(&self, direction: Direction) -> Option<Instant> {
        self.window(direction).next_start_at_floor(self.load())
    }

    /// Before new work: forgets what is stale, and takes over what an idle direction has just earned.
    pub fn refresh(&mut self, direction: Direction, other_is_idle: bool, now: Instant) {
        let (own, other) = split(&mut self.windows, direction);
        if own.is_stale(now) {
            own.start_cold(now);
            if other.is_stale(now) {
                self.nodes.start_cold();
            }
        }
        if other_is_idle && !other.is_stale(now) {
            own.inherit(other, now);
        }
    }

    pub fn succeeded(
        &mut self,
        direction: Direction,
        call: Ticket,
        work_waits: bool,
        now: Instant,
    ) {
        let (own, other) = split(&mut self.windows, direction);
        own.succeeded(call, other.load(), work_waits, now);
        other.measure_with(own, now);
    }

    pub fn timed_out(&mut self, direction: Direction, call: Ticket, now: Instant) {
        let (own, other) = split(&mut self.windows, direction);
        own.timed_out(call, other.load(), now);
        other.measure_with(own, now);
    }

    /// A refusal may come from a quota that the other direction has filled.
    pub fn ask_for_room(&mut self, direction: Direction) {
        let (own, other) = split(&mut self.windows, direction);
        other.make_room(own.load());
    }

    pub fn driver_returned(&mut self, now: Instant) {
        self.windows
            .iter_mut()
            .for_each(|it| it.driver_returned(now));
    }

    pub fn limits(&self, cap: usize, now: Instant) -> Limits {
        let sum = |of: fn(&Window) -> usize| self.windows.iter().map(of).sum::<usize>();
        let together = match self.shares_the_floor() {
            true => sum(|window| window.size().min(window.earned())).max(self.floor.calls),
            false => sum(|window| window.size() + window.reserve()),
        };
        // The floor, and each direction's first call, go past the windows.
        let at_floor = self.windows.iter().map(Window::floor_calls);
        let together = at_floor.fold(together.max(self.load()), usize::max);
        let survivable = self.crashes.ceiling(now).filter(|calls| *calls <= together);
        let most = cap.min(survivable.unwrap_or(cap));
        let changes = self.windows.iter().map(|window| window.reason);
        let latest = changes.max_by_key(|(reason, at)| (*reason != Reason::Start, *at));
        Limits {
            calls: together.min(most),
            windows: self
                .windows
                .each_ref()
                .map(|window| window.size().min(most)),
            paces: self.windows.each_ref().map(Window::pace),
            node_cap: self.nodes.common(),
            narrower_nodes: self.nodes.narrower(),
            reason: match survivable {
                Some(_) => Reason::Crash,
                None => latest.map_or(Reason::Start, |(reason, _)| reason),
            },
        }
    }

    /// Until a direction has earned more, the two together do what the Go sidecar would.
    fn shares_the_floor(&self) -> bool {
        let is_small = |window: &Window| window.size() <= self.floor.calls;
        self.windows.iter().all(is_small)
    }
}

/// This direction's window, and the other's.
fn split(windows: &mut [Window; 2], direction: Direction) -> (&mut Window, &mut Window) {
    match (direction, windows) {
        (Direction::Attach, [own, other]) | (Direction::Detach, [other, own]) => (own, other),
    }
}
