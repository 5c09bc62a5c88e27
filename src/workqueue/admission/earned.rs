//! The window that calls have earned by how long they take. Times are in seconds.
//!
//! Calls under light load give the *base* length. While calls stay near it, the window grows to a
//! multiple of their load. Once they take `s` times as long, it is their load divided by `√s`. That
//! is the capacity of a back end that thrashes, and it keeps one that queues busy.
//!
//! If more calls finish less work, even the floor may be too much, and the base may be inflated. It
//! is then measured again, under the lightest load.

use super::MAX_CALLS;

/// Calls that take this many times the base, and more than chance explains, are slow.
const SLOW: f64 = 1.3;
/// The share by which a round widens the window. It doubles with each round that is not slow.
const STEP_AFTER_SLOW: f64 = 0.1;
const FIRST_STEP: f64 = 1.0;
const LARGEST_STEP: f64 = 3.0;
/// With calls this long the Go sidecar keeps its workers busy, and is hard to beat. Steps are halved.
const LONG_CALL: f64 = 8.0;
/// Differences between shorter calls are mostly noise.
const SHORTEST_CALL: f64 = 0.05;
/// A round has as many calls as were in flight, and at least these.
const SHORTEST_ROUND: f64 = 5.0;
/// The base follows about this many calls.
const BASE_MEMORY: f64 = 24.0;
/// To measure the base again, so many calls go at once, until so many have succeeded.
const LIGHTEST: f64 = 3.0;
const MEASURED_AFTER: f64 = 4.0;

/// A call that has succeeded or timed out.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub took: f64,
    /// The calls in flight meanwhile, on average: of its direction, and of both.
    pub load: f64,
    pub together: f64,
    /// The calls of its direction at its start, and those that succeeded while it ran.
    pub at_start: f64,
    pub finished: f64,
    /// Nothing had succeeded when it started.
    pub is_first: bool,
}

impl Sample {
    /// Calls that were about to be refused were no load, and one quick call proves little.
    pub fn proven_load(&self) -> f64 {
        self.at_start.min(1.25 * self.load.min(self.finished))
    }
}

/// The means of some samples.
#[derive(Clone, Copy, Default)]
struct Means {
    count: f64,
    took: f64,
    squared: f64,
    load: f64,
    together: f64,
}

impl Means {
    fn add(&mut self, call: Sample, memory: f64) {
        self.count = (self.count + 1.0).min(memory);
        self.took += (call.took - self.took) / self.count;
        self.squared += (call.took.powi(2) - self.squared) / self.count;
        self.load += (call.load - self.load) / self.count;
        self.together += (call.together - self.together) / self.count;
    }

    /// The share by which one call differs from the mean.
    fn spread(&self) -> f64 {
        (self.squared - self.took.powi(2)).max(0.0).sqrt() / self.took
    }
}

pub(super) struct Earned {
    floor: f64,
    timeout: f64,
    pub calls: f64,
    /// The floor, unless a lighter load has been seen to finish about as much work.
    least: f64,
    pub has_slowed: bool,
    step: f64,
    /// The highest load that counts as light.
    light: f64,
    base: Means,
    /// Of calls that had at most two before them, so that no queue can have held them for long.
    unqueued: Means,
    round: Means,
    last_slow: Means,
    pub is_measuring: bool,
}

impl Earned {
    pub fn new(floor: usize, timeout: f64) -> Self {
        let floor = floor as f64;
        Self {
            floor,
            timeout,
            calls: 0.0,
            least: floor,
            has_slowed: false,
            step: FIRST_STEP,
            light: floor,
            base: Means::default(),
            unqueued: Means::default(),
            round: Means::default(),
            last_slow: Means::default(),
            is_measuring: false,
        }
    }

    pub fn size(&self) -> usize {
        self.calls.max(self.least).round() as usize
    }

    /// The calls that the floor allows. A timeout frees a worker of the Go sidecar, so it has more
    /// long calls at work than workers.
    pub fn floor(&self) -> usize {
        match self.least < self.floor {
            true => self.size().min(self.floor as usize),
            false => (self.floor * (self.base.took / self.timeout).clamp(1.0, 4.0)) as usize,
        }
    }

    pub fn base(&self) -> Option<f64> {
        (self.base.count > 0.0).then_some(self.base.took)
    }

    /// Whether a call of this length shows that the back end has room.
    pub fn is_quick(&self, took: f64) -> bool {
        self.base().is_none() || self.slowdown(took) < SLOW + self.base.spread()
    }

    /// Gives whether the window was cut.
    pub fn succeeded(&mut self, call: Sample) -> bool {
        if call.is_first || self.base().is_none() || self.is_measuring || self.is_light(call) {
            self.base.add(call, BASE_MEMORY);
        }
        if call.at_start <= 3.0 || self.unqueued.count == 0.0 {
            self.unqueued.add(call, BASE_MEMORY);
        }
        if self.is_measuring {
            if self.base.count >= MEASURED_AFTER {
                self.stop_measuring();
            }
            return false;
        }
        self.round.add(call, f64::MAX);
        self.calls = self.calls.max(self.earned_by(call));

        let round = self.round;
        let is_whole = round.count >= round.load.max(SHORTEST_ROUND);
        if self.is_slow(round, if is_whole { 1.0 } else { 1.5 }) {
            self.slow_down();
            return true;
        }
        if is_whole {
            (self.round, self.step) = (Means::default(), LARGEST_STEP.min(2.0 * self.step));
        }
        false
    }

    /// Gives whether the window was cut. A timeout tells only the least that its call would take.
    pub fn timed_out(&mut self, call: Sample) -> bool {
        // Under light load, calls may just be long.
        let is_long = self.is_light(call) && call.took <= 2.5 * self.timeout.max(self.base.took);
        if self.is_measuring || is_long || call.took < 2.0 * self.base.took {
            return false;
        }
        self.round.add(call, f64::MAX);
        if !self.is_light(call) && !self.is_slow(self.round, 1.0) {
            return false;
        }
        self.last_slow = std::mem::take(&mut self.round);
        match self.last_slow.together < 3.0 * self.floor || self.finishes_less() {
            true => self.start_measuring(),
            false => self.cut(),
        }
        true
    }

    /// The window that one success vouches for.
    fn earned_by(&self, call: Sample) -> f64 {
        let step = self.step * if self.base.took > LONG_CALL { 0.5 } else { 1.0 };
        let grown =
            call.proven_load() * (1.0 + step) / self.slowdown(self.round.took / 1.15).powi(2);
        // Even a driver that serves one call at a time must answer all within the horizon.
        let horizon = (0.75 * self.timeout).max(2.0 * self.unqueued.took);
        let horizon = horizon.min(4.0 * self.base.took.max(SHORTEST_CALL));
        (grown.min(call.finished * horizon / call.took)).min(MAX_CALLS as f64)
    }

    fn slow_down(&mut self) {
        let round = std::mem::take(&mut self.round);
        let before = std::mem::replace(&mut self.last_slow, round);
        let is_heavy = round.together > 2.0 * self.floor && round.count >= 2.0 * SHORTEST_ROUND;
        let is_as_long = (0.9..1.3).contains(&(round.took / before.took));
        if is_heavy && is_as_long && round.together < 0.9 * before.together {
            // Less load brought no relief, so calls have just become longer.
            (self.base, self.light) = (round, round.together);
            (self.calls, self.step) = (before.load, FIRST_STEP);
        } else if self.finishes_less() {
            self.start_measuring();
        } else {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.calls = 1.1 * self.last_slow.load / self.slowdown(self.last_slow.took).sqrt();
        (self.step, self.has_slowed) = (STEP_AFTER_SLOW, true);
    }

    /// The other direction measures its base again, which it cannot do beside a load. Gives whether
    /// the window was cut.
    pub fn measure_too(&mut self, load: usize) -> bool {
        let is_in_the_way = !self.is_measuring && load as f64 > LIGHTEST && self.base().is_some();
        if is_in_the_way {
            let round = std::mem::take(&mut self.round);
            self.last_slow = if round.count > 0.0 { round } else { self.base };
            self.start_measuring();
        }
        is_in_the_way
    }

    fn start_measuring(&mut self) {
        (self.calls, self.least, self.light) = (LIGHTEST, LIGHTEST.min(self.floor), LIGHTEST);
        (self.base, self.is_measuring, self.has_slowed) = (Means::default(), true, true);
    }

    fn stop_measuring(&mut self) {
        self.cut();
        if !self.is_slow(self.last_slow, 1.0) {
            self.step = LARGEST_STEP;
        }
        if self.carried() > 1.5 * self.base.together {
            self.least = self.floor;
        }
        self.light = self.base.together.max(LIGHTEST);
        (self.last_slow, self.is_measuring) = (Means::default(), false);
    }

    fn finishes_less(&self) -> bool {
        self.carried() < 0.8 * self.base.together.min(2.0 * self.floor)
    }

    /// The calls that would finish as much work as the last slow round, if they took the base length.
    fn carried(&self) -> f64 {
        self.last_slow.together / self.slowdown(self.last_slow.took)
    }

    fn is_light(&self, call: Sample) -> bool {
        call.together <= self.light + 0.5
    }

    /// `margin` asks for more of a round that is not whole.
    fn is_slow(&self, round: Means, margin: f64) -> bool {
        let chance = self.base.spread() * (round.count.recip() + self.base.count.recip()).sqrt();
        round.count >= 3.0 && self.slowdown(round.took / margin) > SLOW + 2.0 * chance
    }

    fn slowdown(&self, took: f64) -> f64 {
        (took / self.base.took.max(SHORTEST_CALL)).max(1.0)
    }
}
