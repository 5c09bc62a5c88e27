//! The calls that the driver may be at work on.
//!
//! A call that timed out is one of them. It *lingers*: it keeps its slot, and its retry resumes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{CallSpec, Timers, admission::Ticket, lines::Line};
use crate::model::Direction;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(u64);

#[derive(Clone)]
pub(super) struct Flight<K> {
    pub key: K,
    pub spec: CallSpec,
    /// Only a call that counts against its window has one. A sick lane's trial has its line instead.
    pub ticket: Option<Ticket>,
    pub trial: Option<Line>,
    /// The start of its latest try.
    pub tried_at: Instant,
    pub timeouts: u32,
    /// At its start, itself included: the calls for its node, for its volume, and in all.
    pub on_node: usize,
    pub on_volume: usize,
    pub in_all: usize,
    /// Other calls were in flight or had only just started.
    pub had_company: bool,
}

pub(super) struct Flights<K> {
    all: BTreeMap<CallId, Flight<K>>,
    /// The flight of each key that has not been forgotten.
    by_key: BTreeMap<K, CallId>,
    /// By direction: those that have a ticket, oldest first, and those of them that linger.
    counted: [BTreeSet<CallId>; 2],
    lingering: [BTreeSet<CallId>; 2],
    linger_until: Timers<CallId>,
    /// By direction, with those that linger.
    sizes: [usize; 2],
    serial: u64,
}

impl<K> Default for Flights<K> {
    fn default() -> Self {
        Self {
            all: BTreeMap::new(),
            by_key: BTreeMap::new(),
            counted: Default::default(),
            lingering: Default::default(),
            linger_until: Timers::default(),
            sizes: [0; 2],
            serial: 0,
        }
    }
}

impl<K: Ord + Clone> Flights<K> {
    /// With those that linger.
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The calls that are open on the socket.
    pub fn open(&self, direction: Direction) -> usize {
        self.sizes[direction as usize] - self.lingering(direction)
    }

    pub fn lingering(&self, direction: Direction) -> usize {
        self.lingering[direction as usize].len()
    }

    pub fn get(&self, id: CallId) -> Option<&Flight<K>> {
        self.all.get(&id)
    }

    /// Those that count against the window, oldest first.
    pub fn counted(
        &self,
        direction: Direction,
    ) -> impl DoubleEndedIterator<Item = (CallId, &Flight<K>)> {
        let ids = self.counted[direction as usize].iter();
        ids.filter_map(|id| Some((*id, self.all.get(id)?)))
    }

    /// Whether a call has started since this one.
    pub fn is_followed(&self, id: CallId) -> bool {
        id.0 < self.serial
    }

    /// Whether its key has not been forgotten.
    pub fn is_wanted(&self, id: CallId, key: &K) -> bool {
        self.by_key.get(key) == Some(&id)
    }

    pub fn lingers(&self, id: CallId) -> bool {
        self.lingering.iter().any(|ids| ids.contains(&id))
    }

    pub fn any_lingering(&self) -> Option<CallId> {
        self.lingering.iter().find_map(|ids| ids.first().copied())
    }

    pub fn lingering_for(&self, key: &K) -> Option<CallId> {
        self.by_key.get(key).copied().filter(|id| self.lingers(*id))
    }

    pub fn insert(&mut self, flight: Flight<K>) -> CallId {
        self.serial += 1;
        let (id, direction) = (CallId(self.serial), flight.spec.lane.direction as usize);
        self.sizes[direction] += 1;
        self.counted[direction].extend(flight.ticket.map(|_| id));
        self.by_key.insert(flight.key.clone(), id);
        self.all.insert(id, flight);
        id
    }

    pub fn remove(&mut self, id: CallId) -> Option<Flight<K>> {
        self.stop_lingering(id);
        let flight = self.all.remove(&id)?;
        let direction = flight.spec.lane.direction as usize;
        self.sizes[direction] -= 1;
        self.counted[direction].remove(&id);
        if self.is_wanted(id, &flight.key) {
            self.by_key.remove(&flight.key);
        }
        Some(flight)
    }

    pub fn forget(&mut self, key: &K) {
        self.by_key.remove(key);
    }

    /// It hangs, and no longer counts against its window.
    pub fn discount(&mut self, id: CallId) {
        if let Some(flight) = self.all.get_mut(&id) {
            flight.ticket = None;
            self.counted[flight.spec.lane.direction as usize].remove(&id);
        }
    }

    pub fn linger(&mut self, id: CallId, timeouts: u32, until: Instant) {
        if let Some(flight) = self.all.get_mut(&id) {
            flight.timeouts = timeouts;
            self.lingering[flight.spec.lane.direction as usize].insert(id);
            self.linger_until.set(&id, Some(until));
        }
    }

    pub fn resume(&mut self, id: CallId, now: Instant) {
        self.stop_lingering(id);
        self.all.entry(id).and_modify(|it| it.tried_at = now);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.linger_until.wake_at()
    }

    /// One that has lingered long enough.
    pub fn next_expired(&mut self, now: Instant) -> Option<CallId> {
        self.linger_until.pop_due(now)
    }

    fn stop_lingering(&mut self, id: CallId) {
        if self.lingering.iter_mut().any(|ids| ids.remove(&id)) {
            self.linger_until.set(&id, None);
        }
    }
}
