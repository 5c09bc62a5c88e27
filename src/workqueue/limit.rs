//! How many calls to have in flight: as many as the driver finishes within a horizon.
//!
//! By Little's law, `n` calls that each take `t` finish at `n / t` a second. While calls take no
//! longer than under light load, the horizon is six of their lengths, so the limit grows sixfold
//! in a round. Once they take longer they are queueing in the driver, and it is two lengths, as it
//! is at least when no work waits.
//! Refusals and timeouts set a ceiling on top of that.
//!
//! The same rule also bounds each direction by its own calls, since quick detaches say nothing of
//! how many slow attaches the driver can take.

use std::{collections::VecDeque, time::Duration};

use std::time::Instant;

use crate::model::{Direction, Name};

/// The Go sidecar's default, which every driver has lived with.
pub(super) const MIN: usize = 10;
pub(super) const MAX: usize = 2000;
/// Shorter calls are mostly noise.
const SHORTEST: f64 = 0.05;
/// The length assumed for a direction that has had no call yet.
const UNKNOWN: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Start,
    Headroom,
    Queueing,
    Overload,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Start, Self::Headroom, Self::Queueing, Self::Overload];

    pub fn label(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Headroom => "headroom",
            Self::Queueing => "queueing",
            Self::Overload => "overload",
        }
    }
}

/// The lengths of the last few calls, in seconds.
#[derive(Default)]
struct Window(VecDeque<f64>);

impl Window {
    fn add(&mut self, seconds: f64) {
        self.0.truncate(9);
        self.0.push_front(seconds);
    }

    fn mean(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.iter().sum::<f64>() / self.0.len() as f64)
    }
}

#[derive(Default)]
struct Lengths {
    /// Of calls that started under light load.
    base: Window,
    recent: Window,
}

/// A call that succeeded, and what went on around it.
pub(super) struct Success {
    pub direction: Direction,
    pub took: Duration,
    /// By direction: the calls in flight when it started, itself included.
    pub load: [usize; 2],
    /// By direction: whether calls wait now.
    pub waiting: [bool; 2],
    /// The other direction has no call waiting or in flight.
    pub alone: bool,
}

struct Ceiling {
    calls: f64,
    /// The load that was too much.
    failed_at: f64,
    set_at: Instant,
}

pub(crate) struct Limit {
    max: usize,
    timeout: Duration,
    lengths: [Lengths; 2],
    want: f64,
    want_by_direction: [f64; 2],
    ceiling: Option<Ceiling>,
    last_overload: Option<(Instant, Name)>,
    reason: Reason,
}

impl Limit {
    pub(super) fn new(max: usize, timeout: Duration) -> Self {
        Self {
            max,
            timeout,
            lengths: Default::default(),
            want: MIN as f64,
            want_by_direction: [MIN as f64; 2],
            ceiling: None,
            last_overload: None,
            reason: Reason::Start,
        }
    }

    pub fn get(&self) -> usize {
        let calls = self
            .ceiling
            .as_ref()
            .map_or(self.want, |ceiling| self.want.min(ceiling.calls));
        (calls as usize).max(MIN).min(self.max)
    }

    /// The limit that this direction's share is taken from.
    pub(super) fn of(&self, direction: Direction) -> usize {
        let want = self.want_by_direction[direction as usize];
        (want as usize).max(MIN).min(self.get())
    }

    /// Why it last changed.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The age past which a call in flight is out of the ordinary.
    pub(super) fn overdue_after(&self, direction: Direction) -> Duration {
        let usual = self.lengths[direction as usize]
            .recent
            .mean()
            .unwrap_or_default();
        Duration::from_secs_f64((4.0 * usual).max(1.0))
    }

    /// The age past which a call that a success overtook is taken to hang. A success in the other
    /// direction does not tell how long this one's calls usually take.
    pub(super) fn hung_after(&self, direction: Direction, success: Direction) -> Duration {
        match self.lengths[direction as usize].recent.mean() {
            None if direction != success => self.timeout / 2,
            _ => self.overdue_after(direction),
        }
    }

    pub(super) fn succeeded(&mut self, success: &Success, now: Instant) {
        let before = self.get();
        let (own, other) = (success.direction as usize, 1 - success.direction as usize);
        let took = success.took.as_secs_f64().max(SHORTEST);
        let load: usize = success.load.iter().sum();
        let lengths = &mut self.lengths[own];
        lengths.recent.add(took);
        if load <= MIN {
            lengths.base.add(took);
        }
        let recent = lengths.recent.mean().unwrap_or(took);
        let base = lengths.base.mean().unwrap_or(recent);
        // Inside the timeout, so that a driver that serves one call at a time still answers all.
        let longest = (0.75 * self.timeout.as_secs_f64()).max(1.25 * base);
        let queueing = recent > 1.5 * base && load > MIN;
        let revised = |want: f64, load: usize, work_waits: bool| {
            let finished_within =
                |lengths: f64, each: f64| load as f64 / each * (lengths * base).min(longest);
            match (queueing, work_waits) {
                (true, _) => finished_within(2.0, recent),
                (false, true) => want.max(finished_within(6.0, took.max(recent))),
                (false, false) => want.max(finished_within(2.0, took.max(recent))),
            }
        };
        self.want = revised(self.want, load, success.waiting.contains(&true));
        let wants = &mut self.want_by_direction;
        wants[own] = revised(wants[own], success.load[own], success.waiting[own]);
        // An idle direction learns from the busy one, unless its calls are much longer.
        if success.alone && queueing {
            wants[other] = wants[other].min(wants[own]);
        } else if success.alone && self.lengths[other].base.mean().unwrap_or(UNKNOWN) <= 2.0 * base
        {
            wants[other] = wants[other].max(wants[own]);
        }
        if let Some(ceiling) = &mut self.ceiling {
            // Slowly up to the load that failed, and fast once that has plainly stopped failing.
            ceiling.calls += if ceiling.calls < 1.25 * ceiling.failed_at {
                0.05
            } else {
                1.0
            };
        }
        self.ceiling.take_if(|ceiling| {
            ceiling.calls >= self.max as f64 || now > ceiling.set_at + 8 * self.timeout
        });
        self.explain(
            before,
            if queueing {
                Reason::Queueing
            } else {
                Reason::Headroom
            },
        );
    }

    /// A refusal or a timeout. One alone is chance, and none under light load is our doing. Two on
    /// one node are that node's trouble, unless the load is all its own.
    pub(super) fn overloaded(&mut self, load: usize, node: &Name, only_node: bool, now: Instant) {
        if load <= MIN {
            return;
        }
        let last = self.last_overload.replace((now, node.clone()));
        if !last.is_some_and(|(at, earlier)| {
            now <= at + self.timeout && (only_node || earlier != *node)
        }) {
            return;
        }
        let before = self.get();
        let calls = 0.75 * load as f64;
        if self
            .ceiling
            .as_ref()
            .is_none_or(|ceiling| calls < ceiling.calls)
        {
            self.ceiling = Some(Ceiling {
                calls,
                failed_at: load as f64,
                set_at: now,
            });
        }
        self.explain(before, Reason::Overload);
    }

    fn explain(&mut self, before: usize, reason: Reason) {
        if self.get() != before {
            self.reason = reason;
        }
    }
}
