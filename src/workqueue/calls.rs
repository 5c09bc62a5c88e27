//! Calls to the driver: who goes next, and whether there is room.
//!
//! The lane with the fewest calls in flight goes first. Shares of the limit keep room for the
//! other direction and for lanes that have nothing in flight.
//!
//! A call that is overdue while a later one succeeds hangs on its node, not in the driver. It then
//! stops counting against the adaptive limit, and its lane is *sick*: it gets a few trials at a time
//! until a call of its own succeeds. If overdue calls fill the limit, a *scout* goes past it to
//! find that out. An explicit cap counts every call.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    time::Duration,
};

use std::time::Instant;

use super::{
    Lane,
    limit::{self, Limit, Success},
    turns::{Rank, Turns},
    volumes::Volumes,
};
use crate::model::{Direction, NodeId, VolumeHandle};

/// A lane's rank is one of these plus its calls in flight; for a sick lane, plus its trials.
const IDLE: Rank = 0;
const SICK: Rank = Rank::MAX / 2;
/// A sick lane's trials at once, of first tries and of retries. Only some of its volumes may hang.
const TRIALS: [usize; 2] = [8, 1];
/// A lane can lack room that the next has only because its node is at its share. One node at most
/// can be so under the limit, and one under the cap.
const CANDIDATES: usize = 3;
/// While retries wait, this many first tries go between two of them.
const FIRST_TRIES_PER_RETRY: usize = 3;
/// A driver that hangs altogether gets at most this many scouts within one timeout.
const SCOUTS_PER_TIMEOUT: u32 = 15;
/// A lane's failures in a row say something of the driver only up to this many.
const TELLING_FAILURES: u8 = 2;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallSpec {
    pub lane: Lane,
    pub retry: bool,
    pub handle: VolumeHandle,
    pub node_id: NodeId,
    pub multi_node: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Succeeded,
    /// UNAVAILABLE from the driver, or a timeout.
    Overloaded,
    Aborted,
    /// Says nothing of the driver's load: another refusal, or a call that was not made after all.
    Other,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Counted,
    Hung,
    Trial,
}

struct Flight {
    spec: CallSpec,
    started: Instant,
    load: [usize; 2],
    standing: Standing,
}

#[derive(Default)]
struct LaneState {
    in_flight: usize,
    counted: usize,
    /// In flight, for first tries and for retries.
    trials: [usize; 2],
    sick: bool,
    failures: u8,
    /// No call has started since the last pruning.
    unused: bool,
}

/// Calls in flight as one limit sees them.
struct Load {
    by_direction: [usize; 2],
    node: usize,
    lane: usize,
}

impl Load {
    fn fits(&self, limit: usize, direction: Direction, of_direction: usize) -> bool {
        let kept_for_idle_lanes = |limit| if self.lane > 0 { limit / 10 } else { 0 };
        let (total, own) = (
            self.by_direction.iter().sum::<usize>(),
            self.by_direction[direction as usize],
        );
        total + kept_for_idle_lanes(limit) < limit
            && own + kept_for_idle_lanes(of_direction) + of_direction / 10 < of_direction
            && self.node + 2 * (limit / 10) < limit
    }
}

pub(crate) struct Calls<K> {
    cap: Option<usize>,
    timeout: Duration,
    limit: Limit,
    /// By direction, then first tries and retries.
    waiting: [[Turns<Lane, K>; 2]; 2],
    /// Also those that are set aside for their volume.
    specs: BTreeMap<K, (CallSpec, u64)>,
    volumes: Volumes<K>,
    lanes: BTreeMap<Lane, LaneState>,
    flights: BTreeMap<CallId, Flight>,
    /// By direction, oldest first.
    counted: [BTreeSet<CallId>; 2],
    in_flight: [usize; 2],
    trials: usize,
    first_tries_since_retry: [usize; 2],
    last_direction: Direction,
    serial: u64,
}

impl<K: Ord + Clone> Calls<K> {
    pub fn new(cap: Option<NonZeroUsize>, timeout: Duration) -> Self {
        let cap = cap.map(NonZeroUsize::get);
        Self {
            cap,
            timeout,
            limit: Limit::new(cap.unwrap_or(limit::MAX), timeout),
            waiting: Default::default(),
            specs: BTreeMap::new(),
            volumes: Volumes::default(),
            lanes: BTreeMap::new(),
            flights: BTreeMap::new(),
            counted: Default::default(),
            in_flight: [0; 2],
            trials: 0,
            first_tries_since_retry: [0; 2],
            last_direction: Direction::Detach,
            serial: 0,
        }
    }

    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    /// Whether calls wait for `--worker-threads`.
    pub fn is_capped(&self) -> bool {
        self.cap
            .is_some_and(|cap| self.has_waiting() && self.in_flight() + 2 * (cap / 10) >= cap)
    }

    /// A key that already waits for the same call keeps its place.
    pub fn push(&mut self, key: &K, spec: CallSpec) {
        if self
            .specs
            .get(key)
            .is_none_or(|(waiting, _)| *waiting != spec)
        {
            self.remove(key);
            self.serial += 1;
            self.specs.insert(key.clone(), (spec, self.serial));
            self.line_up(key);
        }
    }

    pub fn remove(&mut self, key: &K) {
        if let Some((spec, ticket)) = self.specs.remove(key) {
            self.waiting[spec.lane.direction as usize][usize::from(spec.retry)]
                .remove(&spec.lane, ticket, key);
        }
    }

    /// The next call to make. It holds its slot and its volume until [`Self::finish`].
    pub fn next(&mut self, now: Instant) -> Option<(K, CallId, CallSpec)> {
        loop {
            let scout = || {
                self.scout()
                    .filter(|(at, ..)| *at <= now)
                    .map(|(_, lane, retry)| (lane, retry))
            };
            let (lane, retry) = self
                .pick()
                .or_else(scout)
                .map(|(lane, retry)| (lane.clone(), retry))?;
            // Where calls hang, the oldest in line are the likeliest to hang too.
            let newest = !retry && self.lanes.get(&lane).is_some_and(|state| state.sick);
            let key =
                self.waiting[lane.direction as usize][usize::from(retry)].pop(&lane, newest)?;
            if self.volumes.take(&key, &self.specs.get(&key)?.0) {
                let (spec, _) = self.specs.remove(&key)?;
                return Some((key, self.start(spec.clone(), now), spec));
            }
        }
    }

    /// When [`Self::next`] gives a call though none has finished.
    pub fn wake_at(&self) -> Option<Instant> {
        self.scout().map(|(at, ..)| at)
    }

    /// Gives true for an ABORTED that our own overlap drew: try again at once, it is no failure.
    pub fn finish(&mut self, id: CallId, verdict: Verdict, now: Instant) -> bool {
        let Some(Flight {
            spec,
            started,
            load,
            standing,
        }) = self.flights.remove(&id)
        else {
            return false;
        };
        let direction = spec.lane.direction;
        self.in_flight[direction as usize] -= 1;
        self.counted[direction as usize].remove(&id);
        let state = self.lanes.entry(spec.lane.clone()).or_default();
        state.in_flight -= 1;
        match standing {
            Standing::Counted => state.counted -= 1,
            Standing::Trial => {
                state.trials[usize::from(spec.retry)] -= 1;
                self.trials -= 1;
            }
            Standing::Hung => {}
        }
        match verdict {
            Verdict::Succeeded => {
                (state.sick, state.failures) = (false, 0);
                if standing == Standing::Counted {
                    let waiting = Direction::BOTH.map(|direction| self.has_waiting_for(direction));
                    let other = 1 - direction as usize;
                    let alone = !waiting[other] && self.counted[other].is_empty();
                    self.limit.succeeded(
                        &Success {
                            direction,
                            took: now - started,
                            load,
                            waiting,
                            alone,
                        },
                        now,
                    );
                    for suspect in Direction::BOTH {
                        let overdue = self.limit.hung_after(suspect, direction);
                        self.find_hung_before(id, suspect, overdue, now);
                    }
                }
            }
            Verdict::Overloaded
                if standing == Standing::Counted && state.failures < TELLING_FAILURES =>
            {
                state.failures += 1;
                let on_node: usize = self.on_node(&spec.lane, |state| state.counted).iter().sum();
                let only_node = on_node > 0 && on_node == self.counted();
                self.limit
                    .overloaded(load.iter().sum(), &spec.lane.node, only_node, now);
            }
            _ => {}
        }
        self.rank(&spec.lane);
        let ours = verdict == Verdict::Aborted && self.volumes.blame_overlap(&spec);
        self.volumes
            .free(&spec)
            .iter()
            .for_each(|key| self.line_up(key));
        ours
    }

    /// Forgets lanes that have had no call since the last time.
    pub fn prune(&mut self) {
        let idle = |state: &mut LaneState| {
            state.in_flight == 0 && std::mem::replace(&mut state.unused, true)
        };
        let forgotten: Vec<_> = self.lanes.extract_if(.., |_, state| idle(state)).collect();
        forgotten.iter().for_each(|(lane, _)| self.rank(lane));
    }

    fn counted(&self) -> usize {
        self.counted.iter().map(BTreeSet::len).sum()
    }

    fn has_waiting(&self) -> bool {
        Direction::BOTH
            .into_iter()
            .any(|direction| self.has_waiting_for(direction))
    }

    fn has_waiting_for(&self, direction: Direction) -> bool {
        self.waiting[direction as usize]
            .iter()
            .any(|turns| !turns.is_empty())
    }

    fn line_up(&mut self, key: &K) {
        if let Some((spec, ticket)) = self.specs.get(key) {
            let rank = self.rank_of(&spec.lane, spec.retry);
            self.waiting[spec.lane.direction as usize][usize::from(spec.retry)].push(
                &spec.lane,
                rank,
                *ticket,
                key.clone(),
            );
        }
    }

    fn rank_of(&self, lane: &Lane, retry: bool) -> Rank {
        match self.lanes.get(lane) {
            Some(state) if state.sick => SICK + state.trials[usize::from(retry)],
            // After a refusal another lane goes first, which shows whether the driver or the node is full.
            Some(state) if state.in_flight > 0 => state.in_flight + usize::from(state.failures),
            _ => IDLE,
        }
    }

    fn rank(&mut self, lane: &Lane) {
        for retry in [false, true] {
            let rank = self.rank_of(lane, retry);
            self.waiting[lane.direction as usize][usize::from(retry)].set_rank(lane, rank);
        }
    }

    /// The direction with fewer calls in flight comes first; equals alternate.
    fn directions(&self) -> [Direction; 2] {
        let mut both = Direction::BOTH;
        both.sort_by_key(|&direction| {
            (
                self.in_flight[direction as usize],
                direction == self.last_direction,
            )
        });
        both
    }

    fn pick(&self) -> Option<(&Lane, bool)> {
        self.directions().into_iter().find_map(|direction| {
            let order = if self.first_tries_since_retry[direction as usize] < FIRST_TRIES_PER_RETRY
            {
                [(false, IDLE), (true, IDLE), (false, SICK), (true, SICK)]
            } else {
                [(false, SICK), (true, IDLE), (true, SICK), (false, IDLE)]
            };
            order.into_iter().find_map(|(retry, from)| {
                let ranks = if from == SICK {
                    SICK..SICK + TRIALS[usize::from(retry)]
                } else {
                    IDLE..SICK
                };
                let mut lanes = self.waiting[direction as usize][usize::from(retry)]
                    .ranked(ranks)
                    .take(CANDIDATES);
                lanes
                    .find(|(rank, lane)| self.has_room(*rank, lane))
                    .map(|(_, lane)| (lane, retry))
            })
        })
    }

    fn has_room(&self, rank: Rank, lane: &Lane) -> bool {
        if rank < SICK {
            return self.fits_limit(lane) && self.fits_cap(lane, rank);
        }
        self.trials < 2 * self.limit.get() && self.fits_cap(lane, self.in_flight() - self.counted())
    }

    /// The newest idle lane, as older ones may be more of the sick, and when it may go.
    fn scout(&self) -> Option<(Instant, &Lane, bool)> {
        let scouts = self
            .directions()
            .into_iter()
            .filter_map(|direction| self.scout_for(direction));
        scouts.min_by_key(|(at, ..)| *at)
    }

    fn scout_for(&self, direction: Direction) -> Option<(Instant, &Lane, bool)> {
        let (lane, retry) = [false, true].into_iter().find_map(|retry| {
            let idle = self.waiting[direction as usize][usize::from(retry)].ranked(IDLE..IDLE + 1);
            idle.rev()
                .take(CANDIDATES)
                .find(|(_, lane)| self.fits_cap(lane, 0))
                .map(|(_, lane)| (lane, retry))
        })?;
        let newest = self.counted[direction as usize].last();
        let newest = newest.or_else(|| self.counted.iter().find_map(BTreeSet::last));
        let newest = self.flights.get(newest?)?;
        let patience = self
            .limit
            .overdue_after(newest.spec.lane.direction)
            .max(self.timeout / SCOUTS_PER_TIMEOUT);
        Some((newest.started + patience, lane, retry))
    }

    fn fits_limit(&self, lane: &Lane) -> bool {
        let by_direction = self.counted.each_ref().map(BTreeSet::len);
        let on_node = self.on_node(lane, |state| state.counted);
        let load = Load {
            by_direction,
            node: on_node.iter().sum(),
            lane: on_node[lane.direction as usize],
        };
        load.fits(
            self.limit.get(),
            lane.direction,
            self.limit.of(lane.direction),
        )
    }

    /// The sick share one `lane` figure, so that together they cannot take the idle lanes' room.
    fn fits_cap(&self, lane: &Lane, in_lane: usize) -> bool {
        let node = self.on_node(lane, |state| state.in_flight).iter().sum();
        let cap = self.cap.unwrap_or(limit::MAX);
        Load {
            by_direction: self.in_flight,
            node,
            lane: in_lane,
        }
        .fits(cap, lane.direction, cap)
    }

    fn on_node(&self, lane: &Lane, count: fn(&LaneState) -> usize) -> [usize; 2] {
        Direction::BOTH.map(|direction| {
            self.lanes
                .get(&Lane {
                    node: lane.node.clone(),
                    direction,
                })
                .map_or(0, count)
        })
    }

    fn start(&mut self, spec: CallSpec, now: Instant) -> CallId {
        self.serial += 1;
        let (id, lane) = (CallId(self.serial), spec.lane.clone());
        let direction = lane.direction as usize;
        let state = self.lanes.entry(lane.clone()).or_default();
        state.in_flight += 1;
        state.unused = false;
        let standing = if state.sick {
            state.trials[usize::from(spec.retry)] += 1;
            self.trials += 1;
            Standing::Trial
        } else {
            state.counted += 1;
            self.counted[direction].insert(id);
            Standing::Counted
        };
        let streak = &mut self.first_tries_since_retry[direction];
        *streak = if spec.retry || state.sick {
            0
        } else {
            *streak + 1
        };
        self.in_flight[direction] += 1;
        self.last_direction = lane.direction;
        let load = self.counted.each_ref().map(BTreeSet::len);
        self.flights.insert(
            id,
            Flight {
                spec,
                started: now,
                load,
                standing,
            },
        );
        self.rank(&lane);
        id
    }

    /// A success that overtook overdue calls shows that the driver itself has room.
    fn find_hung_before(
        &mut self,
        success: CallId,
        direction: Direction,
        overdue: Duration,
        now: Instant,
    ) {
        while let Some(&id) = self.counted[direction as usize]
            .first()
            .filter(|id| **id < success)
            && let Some(flight) = self
                .flights
                .get_mut(&id)
                .filter(|flight| now >= flight.started + overdue)
        {
            flight.standing = Standing::Hung;
            let lane = flight.spec.lane.clone();
            self.counted[direction as usize].remove(&id);
            let state = self.lanes.entry(lane.clone()).or_default();
            state.counted -= 1;
            state.sick = true;
            self.rank(&lane);
        }
    }
}
