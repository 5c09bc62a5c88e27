//! The requests whose effect a read may not show yet.
//!
//! Just after a detach, a stale read still says "attached". A Publish that believed it would
//! succeed with no disk on the node. The mirror image would report a wrong "detached".
//! Another replica's requests are not known here, so no call rests on one read alone.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::backend::Direction;
use crate::locks::lock;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub volume: String,
    pub node: String,
    pub direction: Direction,
}

/// What became of one try.
pub enum Effect {
    None,
    /// It may have been carried out, which settles nothing about the opposite request.
    Unknown,
    Accepted,
}

pub struct Recent {
    stale_for: Duration,
    requests: Mutex<HashMap<Request, Instant>>,
}

/// A try under way. It is noted when dropped, so also when a deadline cuts it off.
pub struct Try<'a> {
    recent: &'a Recent,
    request: Request,
    effect: Effect,
}

impl Recent {
    pub fn new(stale_for: Duration) -> Self {
        Self {
            stale_for,
            requests: Mutex::default(),
        }
    }

    pub fn has(&self, request: &Request) -> bool {
        lock(&self.requests)
            .get(request)
            .is_some_and(|at| at.elapsed() < self.stale_for)
    }

    /// The nodes that recent requests for `volume` named.
    pub fn nodes(&self, volume: &str) -> Vec<String> {
        lock(&self.requests)
            .iter()
            .filter(|(request, at)| request.volume == volume && at.elapsed() < self.stale_for)
            .map(|(request, _)| request.node.clone())
            .collect()
    }

    pub fn begin(&self, request: Request) -> Try<'_> {
        Try {
            recent: self,
            request,
            effect: Effect::Unknown,
        }
    }
}

impl Try<'_> {
    pub fn end(mut self, effect: Effect) {
        self.effect = effect;
    }
}

impl Drop for Try<'_> {
    fn drop(&mut self) {
        let mut requests = lock(&self.recent.requests);
        requests.retain(|_, at| at.elapsed() < self.recent.stale_for);
        match self.effect {
            Effect::None => return,
            Effect::Unknown => {}
            Effect::Accepted => requests.retain(|other, _| {
                other.volume != self.request.volume || other.node != self.request.node
            }),
        }
        requests.insert(self.request.clone(), Instant::now());
    }
}
