//! Delays that double up to a limit and never give up.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub(crate) struct Backoff {
    plan: ExponentialBuilder,
    delays: ExponentialBackoff,
    max: Duration,
}

impl Backoff {
    pub fn new(start: Duration, max: Duration) -> Self {
        let plan = ExponentialBuilder::new()
            .with_min_delay(start.min(max))
            .with_max_delay(max)
            .without_max_times();
        Self {
            plan,
            delays: plan.build(),
            max,
        }
    }

    /// For an API server in passing trouble, whose return nothing announces.
    pub fn api() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(3))
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.max)
    }

    pub fn reset(&mut self) {
        self.delays = self.plan.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_to_the_limit_and_never_end() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        let delays: Vec<u64> = (0..200).map(|_| backoff.next_delay().as_secs()).collect();
        assert_eq!((&delays[..5], delays[199]), (&[1, 2, 4, 5, 5][..], 5));
        backoff.reset();
        assert_eq!(backoff.next_delay(), Duration::from_secs(1));
    }
}
