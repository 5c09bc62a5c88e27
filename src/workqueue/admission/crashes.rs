//! The most calls, of both directions together, that a driver is known to survive.

use std::time::{Duration, Instant};

/// A driver may have died of something else, so no ceiling is for ever.
const REMEMBERED_FOR: Duration = Duration::from_secs(24 * 3600);
const UNDER_THE_FLOOR_FOR: Duration = Duration::from_secs(600);
/// From the load that kills a driver to the news of it.
const MOMENT: Duration = Duration::from_secs(2);

pub(crate) struct Crashes {
    floor: usize,
    /// The highest load at which a call started and succeeded, since the last crash.
    borne: usize,
    /// The last crash under load, and the ceiling that it set.
    last: Option<(Instant, usize)>,
    /// When the driver last went away, under any load.
    left_at: Option<Instant>,
    peak: Option<(Instant, usize)>,
}

impl Crashes {
    pub fn new(floor: usize) -> Self {
        Self {
            floor,
            borne: 0,
            last: None,
            left_at: None,
            peak: None,
        }
    }

    pub fn ceiling(&self, now: Instant) -> Option<usize> {
        let (at, calls) = self.last.filter(|(at, _)| now < *at + REMEMBERED_FOR)?;
        let is_fresh = now < at + UNDER_THE_FLOOR_FOR;
        Some(if is_fresh {
            calls
        } else {
            calls.max(self.floor)
        })
    }

    pub fn survived(&mut self, load: usize) {
        self.borne = self.borne.max(load);
    }

    /// A driver's calls may fail a moment before it is seen to be gone, so the recent peak is kept.
    pub fn note_load(&mut self, load: usize, now: Instant) {
        if self
            .peak
            .is_none_or(|(at, peak)| load >= peak || now > at + MOMENT)
        {
            self.peak = Some((now, load));
        }
    }

    pub fn driver_left(&mut self, last_start: Option<Instant>, now: Instant) {
        let left_before = self.left_at.replace(now);
        let (borne, load) = (
            std::mem::take(&mut self.borne),
            self.peak.take().map_or(0, |(_, load)| load),
        );
        // Under the load that the Go sidecar brings, or far under what it has borne, it is most likely a restart like any other.
        let is_again = left_before.is_some_and(|at| now < at + UNDER_THE_FLOOR_FOR);
        let is_sudden = borne < load && last_start.is_some_and(|at| now < at + MOMENT);
        let calls = match load {
            _ if borne >= 2 * load && !is_again => return,
            _ if load > self.floor => (load * 7 / 10).max(self.floor),
            2.. if is_sudden && (is_again || 2 * load > self.floor) => load / 2,
            _ => return,
        };
        self.last = Some((
            now,
            if borne < load {
                calls.max(borne)
            } else {
                calls
            },
        ));
    }
}
