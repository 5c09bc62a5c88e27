//! How long calls take, in seconds, and what that says of the back end's load.

/// Differences between shorter calls are mostly noise.
const SHORTEST_CALL: f64 = 0.05;
/// So many calls make a mean.
const MEMORY: f64 = 12.0;

/// The mean of the first samples, and then a moving one.
#[derive(Clone, Copy, Default)]
struct Mean {
    value: f64,
    samples: f64,
}

impl Mean {
    fn add(&mut self, sample: f64, memory: f64) {
        self.samples = (self.samples + 1.0).min(memory);
        self.value += (sample - self.value) / self.samples;
    }

    fn get(self) -> Option<f64> {
        (self.samples > 0.0).then_some(self.value)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Lengths {
    /// Under light load.
    base: Mean,
    /// The share by which a call differs from the one that ended before it.
    spread: Mean,
    last: Option<f64>,
    /// Of calls that had at most two before them, so that no queue can have held them for long.
    unqueued: Mean,
    /// Of recent calls, and their load.
    recent: Mean,
    load: Mean,
    /// The most that [`Self::carried`] has been.
    peak: f64,
}

impl Lengths {
    pub fn add(&mut self, took: f64, load: f64, is_light: bool) {
        if is_light || self.base().is_none() {
            self.base.add(took, MEMORY);
            if load <= 3.0 {
                self.unqueued.add(took, MEMORY);
            }
        }
        let memory = MEMORY.max(load / 2.0);
        self.recent.add(took, memory);
        self.load.add(load, memory);
        if let Some(last) = self.last.replace(took) {
            let difference = (took - last).abs() / self.recent.value.max(took);
            self.spread.add(difference, 2.0 * MEMORY);
        }
        self.peak = self.peak.max(self.carried());
    }

    pub fn base(&self) -> Option<f64> {
        self.base.get()
    }

    pub fn unqueued(&self) -> f64 {
        self.unqueued.get().unwrap_or(self.base.value)
    }

    pub fn recent(&self) -> Option<f64> {
        self.recent.get()
    }

    /// How many times as long as under light load recent calls took.
    pub fn slowdown(&self) -> f64 {
        (self.recent.value / self.base.value.max(SHORTEST_CALL)).max(1.0)
    }

    /// The load of recent calls.
    pub fn load(&self) -> f64 {
        self.load.value
    }

    /// The calls that would finish as much work at full speed, by Little's law.
    pub fn carried(&self) -> f64 {
        self.load.value / self.slowdown()
    }

    /// The time within which all calls in flight should finish: so many usual lengths, but inside
    /// the timeout, so that a driver that serves one call at a time still answers all.
    pub fn horizon(&self, lengths: f64, timeout: f64) -> f64 {
        let longest = (0.75 * timeout).max(2.0 * self.unqueued());
        longest.min(lengths * self.base.value.max(SHORTEST_CALL))
    }

    /// Whether the back end finishes less than it did.
    pub fn has_fallen(&self) -> bool {
        self.carried() * (1.0 + self.spread.value) < 0.85 * self.peak
    }

    /// The same, by more than calls differ by chance.
    pub fn has_surely_fallen(&self) -> bool {
        self.carried() * (1.0 + 3.0 * self.spread.value) < 0.85 * self.peak
    }

    pub fn forget_recent(&mut self) {
        (self.recent, self.load, self.peak) = Default::default();
    }

    pub fn forget_base(&mut self) {
        self.base = Mean::default();
    }
}
