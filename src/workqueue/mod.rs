//! What runs next, and when. No I/O, and time is an argument.
//!
//! There are two pools: [`Calls`] to the driver and [`Requests`] to the API server. A job waits in
//! one of them by its key alone, and what it does is decided when its turn comes.

mod backoff;
mod calls;
mod limit;
mod requests;
mod timers;
mod turns;
mod volumes;

pub(crate) use backoff::Backoff;
pub(crate) use calls::{CallId, CallSpec, Calls, Verdict};
pub(crate) use limit::Reason as LimitReason;
pub(crate) use requests::{Class, Requests, Slot};
pub(crate) use timers::Timers;

use crate::model::{Direction, Name};

/// The unit of fairness: one node's attaches, or its detaches.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub node: Name,
    pub direction: Direction,
}

#[cfg(test)]
mod tests;
