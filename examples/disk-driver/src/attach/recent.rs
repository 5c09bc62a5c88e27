//! The requests whose effect a read may not show yet.
//!
//! Just after a detach, a stale read still says "attached". A Publish that believed it would
//! succeed with no disk on the node. The mirror image would report a wrong "detached".

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::locks::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Attach,
    Detach,
}

#[derive(Clone, Copy)]
struct Request {
    direction: Direction,
    at: Instant,
}

/// The last request for each pair of volume and node.
pub struct Recent {
    stale_for: Duration,
    started: Instant,
    requests: Mutex<HashMap<String, Request>>,
}

impl Recent {
    pub fn new(stale_for: Duration) -> Self {
        Self {
            stale_for,
            started: Instant::now(),
            requests: Mutex::default(),
        }
    }

    /// False just after the start, when an earlier process may have made a recent request.
    pub fn is_complete(&self) -> bool {
        self.started.elapsed() >= self.stale_for
    }

    pub fn last(&self, pair: &str) -> Option<Direction> {
        let request = *lock(&self.requests).get(pair)?;
        (request.at.elapsed() < self.stale_for).then_some(request.direction)
    }

    /// Notes a request that has taken effect, or still may.
    pub fn note(&self, pair: String, direction: Direction) {
        let mut requests = lock(&self.requests);
        requests.retain(|_, request| request.at.elapsed() < self.stale_for);
        requests.insert(
            pair,
            Request {
                direction,
                at: Instant::now(),
            },
        );
    }
}
