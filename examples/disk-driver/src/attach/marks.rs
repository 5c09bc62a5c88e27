//! What one call saw and the next must know, since a call may be shorter than a wait.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::locks::lock;

/// Longer than the sidecar's longest pause between two calls. Forgetting only starts a wait anew.
const LIFETIME: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mark {
    /// Only reads say that the disk is detached.
    SeemsDetached,
    /// It has been attaching for too long.
    SeemsStuck,
    /// This process attached it, and no Publish has returned OK since.
    Unconfirmed,
    /// The cloud calls it attached, but this machine has no device for it.
    LacksDevice,
}

/// A volume and a node.
pub type Pair = (String, String);

#[derive(Default)]
pub struct Marks(Mutex<HashMap<(Pair, Mark), Instant>>);

impl Marks {
    /// Sets the mark unless it is there, and returns its age.
    pub fn set(&self, pair: Pair, mark: Mark) -> Duration {
        let mut marks = lock(&self.0);
        marks.retain(|_, since| since.elapsed() < LIFETIME);
        let since = marks.entry((pair, mark)).or_insert_with(Instant::now);
        since.elapsed()
    }

    pub fn has(&self, pair: Pair, mark: Mark) -> bool {
        lock(&self.0).contains_key(&(pair, mark))
    }

    pub fn clear(&self, pair: &Pair) {
        lock(&self.0).retain(|(other, _), _| other != pair);
    }
}
