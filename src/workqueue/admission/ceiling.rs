//! The ceiling that refusals set on a window, and how it rises again.

/// The step of a ceiling that keeps being hit.
const SMALLEST_STEP: f64 = 0.01;
/// A round has at least this many calls, so that a low ceiling is not probed at every call.
const SHORTEST_ROUND: f64 = 8.0;

#[derive(Clone, Copy)]
pub(super) struct Ceiling {
    /// Under a rate limit with short calls, this is less than one.
    pub calls: f64,
    /// The share by which it rises in a round. At 1, no limit is proven.
    step: f64,
    /// No call that started under it has succeeded yet.
    pub is_untried: bool,
}

impl Ceiling {
    /// The more often a real limit is hit, the more slowly it is neared again.
    pub fn new(calls: f64, before: Option<Self>, limit_is_real: bool) -> Self {
        let step = before.map_or(1.0, |it| it.step);
        Self {
            calls,
            step: (step / if limit_is_real { 8.0 } else { 1.0 }).max(SMALLEST_STEP),
            is_untried: true,
        }
    }

    pub fn is_proven(&self) -> bool {
        self.step < 1.0
    }

    /// For each success while work waits. The step doubles with each round.
    pub fn raise(&mut self) {
        if self.is_proven() {
            let round = self.calls.max(SHORTEST_ROUND);
            self.calls *= 1.0 + self.step / round;
            self.step = (self.step * round.recip().exp2()).min(1.0);
        } else if self.calls < 1.0 {
            self.calls *= 1.25;
        } else {
            self.calls += 1.0;
        }
    }
}
