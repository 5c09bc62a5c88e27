//! Lanes that take turns: the lowest rank first, and in a ring within a rank.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

pub(super) type Rank = usize;

pub(super) struct Turns<L, K> {
    lanes: BTreeMap<L, Line<K>>,
    order: BTreeMap<(Rank, u64), L>,
    clock: u64,
}

struct Line<K> {
    place: (Rank, u64),
    /// By ticket, so that a key that was set aside returns to its old place.
    waiting: BTreeSet<(u64, K)>,
}

impl<L, K> Default for Turns<L, K> {
    fn default() -> Self {
        Self {
            lanes: BTreeMap::new(),
            order: BTreeMap::new(),
            clock: 0,
        }
    }
}

impl<L: Ord + Clone, K: Ord + Clone> Turns<L, K> {
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// `rank` counts only if the lane was empty.
    pub fn push(&mut self, lane: &L, rank: Rank, ticket: u64, key: K) {
        let line = self.lanes.entry(lane.clone()).or_insert_with(|| {
            self.clock += 1;
            self.order.insert((rank, self.clock), lane.clone());
            Line {
                place: (rank, self.clock),
                waiting: BTreeSet::new(),
            }
        });
        line.waiting.insert((ticket, key));
    }

    pub fn remove(&mut self, lane: &L, ticket: u64, key: &K) {
        let Some(line) = self.lanes.get_mut(lane) else {
            return;
        };
        line.waiting.remove(&(ticket, key.clone()));
        if line.waiting.is_empty() {
            self.order.remove(&line.place);
            self.lanes.remove(lane);
        }
    }

    /// The lanes of these ranks, in the order of their turns.
    pub fn ranked(&self, ranks: Range<Rank>) -> impl DoubleEndedIterator<Item = (Rank, &L)> {
        self.order
            .range((ranks.start, 0)..(ranks.end, 0))
            .map(|(place, lane)| (place.0, lane))
    }

    pub fn first(&self, lane: &L) -> Option<&K> {
        Some(&self.lanes.get(lane)?.waiting.first()?.1)
    }

    /// Takes the lane's oldest or newest key, and sends the lane to the back of its ring.
    pub fn pop(&mut self, lane: &L, newest: bool) -> Option<K> {
        let line = self.lanes.get_mut(lane)?;
        let (_, key) = if newest {
            line.waiting.pop_last()
        } else {
            line.waiting.pop_first()
        }?;
        self.order.remove(&line.place);
        if line.waiting.is_empty() {
            self.lanes.remove(lane);
        } else {
            self.clock += 1;
            line.place.1 = self.clock;
            self.order.insert(line.place, lane.clone());
        }
        Some(key)
    }

    pub fn set_rank(&mut self, lane: &L, rank: Rank) {
        if let Some(line) = self.lanes.get_mut(lane) {
            self.order.remove(&line.place);
            line.place.0 = rank;
            self.order.insert(line.place, lane.clone());
        }
    }
}
