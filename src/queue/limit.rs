//! How many calls to have in flight: as many as the driver finishes within a horizon.
//!
//! By Little's law, `n` calls that each take `t` finish at `n / t` a second. While calls take no
//! longer than under light load, the horizon is six of their lengths, so the limit grows sixfold
//! in a round. Once they take longer they are queueing in the driver, and it is two lengths.
//! Refusals and timeouts set a ceiling on top of that.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::Direction;

/// The Go sidecar's default, which every driver has lived with.
pub(super) const MIN: usize = 10;
pub(super) const MAX: usize = 2000;
/// Shorter calls are mostly noise.
const SHORTEST: f64 = 0.05;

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
    ceiling: Option<Ceiling>,
    last_overload: Option<Instant>,
    reason: Reason,
}

impl Limit {
    pub(super) fn new(max: usize, timeout: Duration) -> Self {
        Self {
            max,
            timeout,
            lengths: Default::default(),
            want: MIN as f64,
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

    /// `load` is the number of calls in flight when this one started, itself included.
    pub(super) fn succeeded(
        &mut self,
        direction: Direction,
        took: Duration,
        load: usize,
        work_waits: bool,
        now: Instant,
    ) {
        let before = self.get();
        let took = took.as_secs_f64().max(SHORTEST);
        let lengths = &mut self.lengths[direction as usize];
        lengths.recent.add(took);
        if load <= MIN {
            lengths.base.add(took);
        }
        let recent = lengths.recent.mean().unwrap_or(took);
        let base = lengths.base.mean().unwrap_or(recent);
        // Inside the timeout, so that a driver that serves one call at a time still answers all.
        let longest = (0.75 * self.timeout.as_secs_f64()).max(1.25 * base);
        let finished_within =
            |lengths: f64, each: f64| load as f64 / each * (lengths * base).min(longest);

        let queueing = recent > 1.5 * base && load > MIN;
        if queueing {
            self.want = finished_within(2.0, recent);
        } else if work_waits {
            self.want = self.want.max(finished_within(6.0, took.max(recent)));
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

    /// A refusal or a timeout. One alone is chance, and none under light load is our doing.
    pub(super) fn overloaded(&mut self, load: usize, now: Instant) {
        if load <= MIN
            || self
                .last_overload
                .replace(now)
                .is_none_or(|last| now > last + self.timeout)
        {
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
