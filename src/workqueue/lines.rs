//! The calls that wait, and whose turn it is.
//!
//! The lane with the fewest calls in flight goes first. First tries go before retries, which still
//! get every fourth turn, and repairs go last. A lane whose calls hang is *sick*: it gets a few trials
//! at a time, until a call of its own is answered.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::Hash,
    ops::Range,
    time::Instant,
};

use super::{
    CallSpec, Lane,
    turns::{Rank, Turns},
};
use crate::model::Direction;

/// A lane's rank is its calls in flight, or one of these.
pub(super) const IDLE: Rank = 0;
/// After a refusal the other lanes go first, which shows whether the back end or the node is full.
const REFUSED: Rank = SICK - 1;
/// To this, a sick lane adds its trials.
pub(super) const SICK: Rank = Rank::MAX / 2;
/// Its node is at its cap, so it has no turn until a call there ends.
const PARKED: Rank = Rank::MAX - 1;
/// A sick lane's trials at once, of first tries and of others. Only some of its volumes may hang.
const TRIALS: [usize; 2] = [8, 1];
/// A lane can lack room that the next has only because its node is at its share of the cap.
const CANDIDATES: usize = 3;
/// While retries wait, this many first tries go between two of them.
const FIRST_TRIES_PER_RETRY: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Line {
    First,
    Retry,
    Repair,
    /// The retry of a call that timed out, which has kept its slot.
    Resume,
}

impl Line {
    const ALL: [Self; 4] = [Self::First, Self::Retry, Self::Repair, Self::Resume];

    /// Its place among a sick lane's trials.
    fn trial(self) -> usize {
        usize::from(self != Self::First)
    }
}

struct Waiting {
    spec: CallSpec,
    line: Line,
    since: Instant,
    ticket: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct LaneState {
    pub in_flight: usize,
    pub is_sick: bool,
    /// Refusals in a row.
    pub refusals: usize,
    pub succeeded_at: Option<Instant>,
    trials: [usize; 2],
    /// No call has started since the last pruning.
    is_unused: bool,
}

pub(super) struct Lines<K> {
    /// By direction and line.
    turns: [[Turns<Lane, K>; 4]; 2],
    /// Also those that are set aside for their volume.
    waiting: HashMap<K, Waiting>,
    lanes: BTreeMap<Lane, LaneState>,
    /// The lanes that were refused since the last success.
    refused: BTreeSet<Lane>,
    pub trials: usize,
    first_tries_since_retry: [usize; 2],
    tickets: u64,
}

impl<K> Default for Lines<K> {
    fn default() -> Self {
        Self {
            turns: Default::default(),
            waiting: HashMap::new(),
            lanes: BTreeMap::new(),
            refused: BTreeSet::new(),
            trials: 0,
            first_tries_since_retry: [0; 2],
            tickets: 0,
        }
    }
}

impl<K: Ord + Hash + Clone> Lines<K> {
    pub fn get(&self, key: &K) -> Option<&CallSpec> {
        Some(&self.waiting.get(key)?.spec)
    }

    pub fn lane(&self, lane: &Lane) -> LaneState {
        self.lanes.get(lane).copied().unwrap_or_default()
    }

    pub fn has_waiting(&self, direction: Direction) -> bool {
        self.turns[direction as usize]
            .iter()
            .any(|it| !it.is_empty())
    }

    pub fn has_first_tries(&self, direction: Direction) -> bool {
        !self.turns[direction as usize][Line::First as usize].is_empty()
    }

    pub fn push(&mut self, key: &K, spec: CallSpec, line: Line, since: Instant) {
        self.remove(key);
        self.tickets += 1;
        let ticket = self.tickets;
        let waiting = Waiting {
            spec,
            line,
            since,
            ticket,
        };
        self.waiting.insert(key.clone(), waiting);
        self.put_back(key);
    }

    /// A key that was set aside after [`Self::pop`] returns to its old place.
    pub fn put_back(&mut self, key: &K) {
        if let Some(Waiting {
            spec, line, ticket, ..
        }) = self.waiting.get(key)
        {
            let rank = self.rank_of(&spec.lane, *line);
            let turns = &mut self.turns[spec.lane.direction as usize][*line as usize];
            turns.push(&spec.lane, rank, *ticket, key.clone());
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<CallSpec> {
        let Waiting {
            spec, line, ticket, ..
        } = self.waiting.remove(key)?;
        self.of(&spec.lane, line).remove(&spec.lane, ticket, key);
        Some(spec)
    }

    /// The first lane in turn that has room.
    pub fn pick(
        &self,
        direction: Direction,
        has_room: impl Fn(&Lane, Line, Rank) -> bool,
    ) -> Option<(&Lane, Line)> {
        use Line::{First, Repair, Resume, Retry};
        let order = if self.first_tries_since_retry[direction as usize] < FIRST_TRIES_PER_RETRY {
            [(First, IDLE), (Retry, IDLE), (First, SICK), (Retry, SICK)]
        } else {
            [(First, SICK), (Retry, IDLE), (Retry, SICK), (First, IDLE)]
        };
        let order = [(Resume, IDLE)].into_iter().chain(order);
        let mut order = order.chain([(Repair, IDLE), (Repair, SICK)]);
        order.find_map(|(line, from)| {
            let ranks = match from {
                SICK => SICK..SICK + TRIALS[line.trial()],
                _ => IDLE..SICK,
            };
            let mut lanes = self.ranked(direction, line, ranks).take(CANDIDATES);
            let (_, lane) = lanes.find(|(rank, lane)| has_room(lane, line, *rank))?;
            Some((lane, line))
        })
    }

    /// The first healthy lane in turn, or else a healthy one that is parked, for a call that needs a slot.
    pub fn pick_even_if_parked(
        &self,
        direction: Direction,
        has_room: impl Fn(&Lane) -> bool,
    ) -> Option<(&Lane, Line)> {
        let is_fit =
            |lane: &Lane, line, rank| line != Line::Resume && rank < SICK && has_room(lane);
        self.pick(direction, is_fit).or_else(|| {
            Line::ALL.into_iter().find_map(|line| {
                let parked = self.ranked(direction, line, PARKED..PARKED + 1);
                let mut lanes = parked.take(CANDIDATES).map(|(_, lane)| lane);
                let lane = lanes.find(|lane| !self.lane(lane).is_sick && has_room(lane))?;
                Some((lane, line))
            })
        })
    }

    /// The newest lane with no call in flight, and since when its next call has waited.
    pub fn newest_idle(
        &self,
        direction: Direction,
        has_room: impl Fn(&Lane) -> bool,
    ) -> Option<(&Lane, Line, Instant)> {
        [Line::First, Line::Retry].into_iter().find_map(|line| {
            let idle = self.ranked(direction, line, IDLE..IDLE + 1).rev();
            let (_, lane) = idle.take(CANDIDATES).find(|(_, lane)| has_room(lane))?;
            let key = self.turns[direction as usize][line as usize].first(lane)?;
            Some((lane, line, self.waiting.get(key)?.since))
        })
    }

    pub fn park(&mut self, lane: &Lane, line: Line) {
        self.of(lane, line).set_rank(lane, PARKED);
    }

    /// Where calls hang, the oldest in line are the likeliest to hang too, so the newest goes.
    pub fn pop(&mut self, lane: &Lane, line: Line) -> Option<K> {
        let (is_first, is_sick) = (line == Line::First, self.lane(lane).is_sick);
        let streak = &mut self.first_tries_since_retry[lane.direction as usize];
        *streak = if is_first && !is_sick { *streak + 1 } else { 0 };
        self.of(lane, line).pop(lane, is_first && is_sick)
    }

    /// `trial` is the line of a sick lane's call.
    pub fn started(&mut self, lane: &Lane, trial: Option<Line>) {
        self.trials += usize::from(trial.is_some());
        self.change(lane, |state| {
            (state.in_flight, state.is_unused) = (state.in_flight + 1, false);
            trial.inspect(|line| state.trials[line.trial()] += 1);
        });
    }

    pub fn ended(&mut self, lane: &Lane, trial: Option<Line>) {
        self.trials -= usize::from(trial.is_some());
        self.change(lane, |state| {
            state.in_flight -= 1;
            trial.inspect(|line| state.trials[line.trial()] -= 1);
        });
    }

    pub fn succeeded(&mut self, lane: &Lane, now: Instant) {
        std::mem::take(&mut self.refused)
            .iter()
            .for_each(|lane| self.rank(lane));
        self.change(lane, |it| {
            (it.is_sick, it.refusals, it.succeeded_at) = (false, 0, Some(now))
        });
    }

    pub fn refused(&mut self, lane: &Lane) {
        self.refused.insert(lane.clone());
        self.change(lane, |it| {
            (it.is_sick, it.refusals) = (false, it.refusals + 1)
        });
    }

    pub fn fell_sick(&mut self, lane: &Lane) {
        self.change(lane, |state| state.is_sick = true);
    }

    /// A call has left the node, so its lanes are no longer parked.
    pub fn unpark(&mut self, lane: &Lane) {
        self.rank(lane);
        if self.has_waiting(lane.direction.other()) {
            self.rank(&lane.towards(lane.direction.other()));
        }
    }

    /// Forgets lanes that have had no call since the last time.
    pub fn prune(&mut self) {
        let is_idle =
            |it: &mut LaneState| it.in_flight == 0 && std::mem::replace(&mut it.is_unused, true);
        let forgotten: Vec<_> = self.lanes.extract_if(.., |_, it| is_idle(it)).collect();
        for (lane, _) in forgotten {
            self.refused.remove(&lane);
            self.rank(&lane);
        }
    }

    fn change(&mut self, lane: &Lane, change: impl FnOnce(&mut LaneState)) {
        change(self.lanes.entry(lane.clone()).or_default());
        self.rank(lane);
    }

    fn rank(&mut self, lane: &Lane) {
        for line in Line::ALL {
            if !self.of(lane, line).is_empty() {
                let rank = self.rank_of(lane, line);
                self.of(lane, line).set_rank(lane, rank);
            }
        }
    }

    fn rank_of(&self, lane: &Lane, line: Line) -> Rank {
        match self.lane(lane) {
            _ if line == Line::Resume => IDLE,
            state if state.is_sick => SICK + state.trials[line.trial()],
            _ if self.refused.contains(lane) => REFUSED,
            state => state.in_flight,
        }
    }

    fn of(&mut self, lane: &Lane, line: Line) -> &mut Turns<Lane, K> {
        &mut self.turns[lane.direction as usize][line as usize]
    }

    fn ranked(
        &self,
        direction: Direction,
        line: Line,
        ranks: Range<Rank>,
    ) -> impl DoubleEndedIterator<Item = (Rank, &Lane)> {
        self.turns[direction as usize][line as usize].ranked(ranks)
    }
}
