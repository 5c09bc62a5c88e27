//! Retries and polls that end before the caller stops waiting.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep, timeout_at};

use crate::error::{Kind, Result};

/// The time for a call that names no deadline, and the most for one that does.
const LONGEST_CALL: Duration = Duration::from_secs(300);
/// Kept back so that the caller gets our reason, and not its own bare timeout.
const REPLY_MARGIN: Duration = Duration::from_millis(500);
const RETRIES: usize = 6;

/// Doubles from 0.1 s to 2 s. The jitter keeps calls that were throttled together apart.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter();

/// One look at something that is awaited.
pub enum Check<T> {
    Done(T),
    /// What was seen instead. It becomes the error if time runs out.
    Pending(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Deadline(Instant);

impl Deadline {
    pub fn after(time: Duration) -> Self {
        Self(Instant::now() + time.min(LONGEST_CALL))
    }

    /// A little short of the request's `grpc-timeout`.
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        let header = request.metadata().get("grpc-timeout");
        let time = header.and_then(|value| parse_timeout(value.to_str().ok()?));
        Self::after(time.map_or(LONGEST_CALL, |time| time - REPLY_MARGIN.min(time / 10)))
    }

    pub fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub fn at_most(self, time: Duration) -> Self {
        Self::after(self.left().min(time))
    }

    /// Repeats `attempt` after a transient error, a bounded number of times.
    pub async fn retry<T, F>(self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut delays = BACKOFF.with_max_times(RETRIES).build();
        loop {
            let error = match timeout_at(self.0, attempt()).await {
                Ok(Err(error)) if error.kind == Kind::Transient => error,
                Ok(result) => return result,
                Err(_) => return Err(Kind::TimedOut.error("the back end did not finish in time")),
            };
            match delays.next() {
                Some(delay) if delay < self.left() => sleep(delay).await,
                _ => return Err(error),
            }
        }
    }

    /// Repeats `check` until it is done. A transient error counts as pending.
    pub async fn poll<T, F>(self, mut check: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<Check<T>>>,
    {
        let mut seen = "the back end has not answered".to_owned();
        for delay in BACKOFF.without_max_times().build() {
            seen = match timeout_at(self.0, check()).await {
                Ok(Ok(Check::Done(value))) => return Ok(value),
                Ok(Ok(Check::Pending(seen))) => seen,
                Ok(Err(error)) if error.kind == Kind::Transient => error.message,
                Ok(Err(error)) => return Err(error),
                Err(_) => break,
            };
            if timeout_at(self.0, sleep(delay)).await.is_err() {
                break;
            }
        }
        Err(Kind::TimedOut.error(format!("out of time: {seen}")))
    }
}

/// gRPC writes a timeout as up to eight digits and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_poll_ends_inside_the_callers_deadline_and_says_what_it_saw() {
        let mut request = tonic::Request::new(());
        request.set_timeout(Duration::from_secs(15));
        let start = Instant::now();
        let check = || async { Ok(Check::<()>::Pending("still attaching".into())) };
        let error = Deadline::of(&request).poll(check).await.unwrap_err();
        assert_eq!(error, Kind::TimedOut.error("out of time: still attaching"));
        assert_eq!(start.elapsed(), Duration::from_millis(14_500));
    }

    #[tokio::test(start_paused = true)]
    async fn throttling_is_retried_with_growing_pauses_and_not_for_ever() {
        let mut tries = Vec::new();
        let attempt = || {
            tries.push(Instant::now());
            async { Err::<(), _>(Kind::Transient.error("throttled")) }
        };
        let error = Deadline::after(LONGEST_CALL)
            .retry(attempt)
            .await
            .unwrap_err();
        assert_eq!(error.kind, Kind::Transient);
        assert_eq!(tries.len(), RETRIES + 1);
        assert!(tries[6] - tries[5] >= 9 * (tries[1] - tries[0]));
    }

    #[test]
    fn a_malformed_timeout_is_ignored() {
        assert_eq!(parse_timeout("2M"), Some(Duration::from_secs(120)));
        for text in ["", "S", "-1S", "5", "5µ", "99999999999H"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }
}
