//! Requests to the API server: a bound on those in flight, `Retry-After`, and `--kube-api-qps`.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{Lane, turns::Turns};
use crate::config::ApiRate;

/// Each request in flight takes a TLS connection.
const MAX_IN_FLIGHT: f64 = 32.0;
/// One turn in this many goes to a class that would otherwise wait.
const FAIR_TURN: usize = 8;

/// Most urgent first: finishing what was begun comes before beginning more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Status,
    Claim,
    Read,
    Chore,
}

impl Class {
    const ALL: [Self; 4] = [Self::Status, Self::Claim, Self::Read, Self::Chore];

    /// In eighths of the bound, so that one slow kind of request cannot take every slot.
    fn share(self) -> usize {
        match self {
            Self::Status => 7,
            Self::Claim => 6,
            Self::Read => 4,
            Self::Chore => 4,
        }
    }
}

pub(crate) struct Requests<K> {
    /// A request for no node in particular has no lane.
    classes: [Turns<Option<Lane>, K>; 4],
    places: BTreeMap<K, (Class, Option<Lane>, u64)>,
    tickets: u64,
    turns: usize,
    /// By class.
    in_flight: [usize; 4],
    bound: f64,
    paused_until: Instant,
    rate: Option<Bucket>,
}

/// A token bucket, kept as the time at which it is full again.
struct Bucket {
    interval: Duration,
    /// How far ahead `full_at` may be while a token is left.
    depth: Duration,
    full_at: Instant,
}

impl Bucket {
    fn new(rate: ApiRate, now: Instant) -> Self {
        const DAY: f64 = 86_400.0;
        let interval = Duration::from_secs_f64(rate.qps.recip().clamp(0.0, DAY));
        Self {
            interval,
            depth: interval.saturating_mul(rate.burst.saturating_sub(1)),
            full_at: now,
        }
    }

    /// `None` if a token has always been there.
    fn token_at(&self) -> Option<Instant> {
        self.full_at.checked_sub(self.depth)
    }
}

impl<K: Ord + Clone> Requests<K> {
    pub fn new(rate: Option<ApiRate>, now: Instant) -> Self {
        Self {
            classes: Default::default(),
            places: BTreeMap::new(),
            tickets: 0,
            turns: 0,
            in_flight: [0; 4],
            bound: MAX_IN_FLIGHT,
            paused_until: now,
            rate: rate.map(|rate| Bucket::new(rate, now)),
        }
    }

    /// A key that already waits in this class and lane keeps its place.
    pub fn push(&mut self, key: &K, class: Class, lane: Option<Lane>) {
        if self
            .places
            .get(key)
            .is_some_and(|place| place.0 == class && place.1 == lane)
        {
            return;
        }
        self.remove(key);
        self.tickets += 1;
        self.classes[class as usize].push(&lane, 0, self.tickets, key.clone());
        self.places.insert(key.clone(), (class, lane, self.tickets));
    }

    pub fn remove(&mut self, key: &K) {
        if let Some((class, lane, ticket)) = self.places.remove(key) {
            self.classes[class as usize].remove(&lane, ticket, key);
        }
    }

    /// The key whose turn has come. If it sends a request, call [`Self::start`].
    pub fn next(&mut self, now: Instant) -> Option<K> {
        self.wake_at().filter(|at| *at <= now)?;
        self.turns += 1;
        let first = if self.turns.is_multiple_of(FAIR_TURN) {
            1 + self.turns / FAIR_TURN % 3
        } else {
            0
        };
        let mut classes = Class::ALL.into_iter().cycle().skip(first).take(4);
        let class = classes.find(|class| self.is_ready(*class))?;
        let turns = &mut self.classes[class as usize];
        let lane = turns.ranked(0..1).next()?.1.clone();
        let key = turns.pop(&lane, false)?;
        self.places.remove(&key);
        Some(key)
    }

    pub fn start(&mut self, class: Class, now: Instant) {
        self.in_flight[class as usize] += 1;
        if let Some(bucket) = &mut self.rate {
            bucket.full_at = bucket.full_at.max(now) + bucket.interval;
        }
    }

    /// `retry_after` comes from a 429.
    pub fn finish(&mut self, class: Class, retry_after: Option<Duration>, now: Instant) {
        self.in_flight[class as usize] -= 1;
        let Some(pause) = retry_after else {
            self.bound = (self.bound + self.bound.recip()).min(MAX_IN_FLIGHT);
            return;
        };
        // Requests that were sent together are refused together, and count once.
        if now >= self.paused_until {
            self.bound = (self.bound / 2.0).max(1.0);
        }
        self.paused_until = self.paused_until.max(now + pause);
    }

    /// When [`Self::next`] gives a key, unless it takes a [`Self::finish`].
    pub fn wake_at(&self) -> Option<Instant> {
        let token_at = self.rate.as_ref().and_then(Bucket::token_at);
        let has_room = Class::ALL.into_iter().any(|class| self.is_ready(class));
        has_room.then(|| self.paused_until.max(token_at.unwrap_or(self.paused_until)))
    }

    fn is_ready(&self, class: Class) -> bool {
        let (bound, total) = (self.bound(), self.in_flight.iter().sum::<usize>());
        self.has_waiting(class)
            && total < bound
            && self.in_flight[class as usize] < (bound * class.share()).div_ceil(8)
    }

    pub fn bound(&self) -> usize {
        self.bound as usize
    }

    pub fn has_waiting(&self, class: Class) -> bool {
        !self.classes[class as usize].is_empty()
    }

    /// Whether requests wait for `--kube-api-qps`.
    pub fn is_capped(&self, now: Instant) -> bool {
        !self.places.is_empty()
            && self
                .rate
                .as_ref()
                .and_then(Bucket::token_at)
                .is_some_and(|at| at > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Direction;

    fn lane(node: &str) -> Option<Lane> {
        Some(Lane {
            node: node.into(),
            direction: Direction::Attach,
        })
    }

    fn filled(rate: Option<ApiRate>, now: Instant) -> Requests<u32> {
        let mut requests = Requests::new(rate, now);
        (0..1000).for_each(|key| requests.push(&key, Class::Claim, lane("busy")));
        requests
    }

    fn start_all(requests: &mut Requests<u32>, now: Instant) -> Vec<u32> {
        std::iter::from_fn(|| {
            requests
                .next(now)
                .inspect(|_| requests.start(Class::Claim, now))
        })
        .collect()
    }

    #[test]
    fn status_writes_go_first_and_nothing_starves() {
        let now = Instant::now();
        let mut requests = filled(None, now);
        requests.push(&2000, Class::Chore, None);
        requests.push(&2001, Class::Claim, lane("other"));
        requests.push(&2002, Class::Status, lane("busy"));
        let started = start_all(&mut requests, now);
        assert_eq!(
            (&started[..4], started.len()),
            (&[2002, 0, 2001, 1][..], 24)
        );
        assert!(started.contains(&2000));
    }

    #[test]
    fn one_slow_class_leaves_room_for_the_others() {
        let now = Instant::now();
        let mut requests = filled(None, now);
        start_all(&mut requests, now);
        assert_eq!(requests.wake_at(), None);
        requests.push(&2000, Class::Read, lane("other"));
        assert_eq!(requests.next(now), Some(2000));
    }

    #[test]
    fn a_429_is_obeyed_and_halves_the_bound_once() {
        let (now, pause) = (Instant::now(), Duration::from_secs(2));
        let mut requests = filled(None, now);
        for _ in start_all(&mut requests, now) {
            requests.finish(Class::Claim, Some(pause), now);
        }
        assert_eq!(
            (requests.next(now), requests.wake_at()),
            (None, Some(now + pause))
        );
        assert_eq!(start_all(&mut requests, now + pause).len(), 12);
        assert_eq!(requests.bound(), 16);
    }

    #[test]
    fn an_explicit_rate_is_a_hard_cap() {
        let start = Instant::now();
        let mut requests = filled(
            Some(ApiRate {
                qps: 2.5,
                burst: 10,
            }),
            start,
        );
        let mut sent = 0;
        for tenth in 0..=100 {
            let now = start + Duration::from_millis(100 * tenth);
            for _ in start_all(&mut requests, now) {
                requests.finish(Class::Claim, None, now);
                sent += 1;
            }
            assert!(requests.is_capped(now));
        }
        assert_eq!(sent, 10 + 25);
    }
}
