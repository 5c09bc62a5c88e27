//! When a failed call is tried again, whether anyone is told, and what cuts the wait short.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{Backoff, Lane, admission::LONGEST_GAP};
use crate::model::{Direction, Name};

/// So many objects that fail in a row, over [`LONGEST_GAP`] or more, get probes and are woken by the
/// next success.
const PROBED: usize = 3;
/// So many make an outage, in which the probes take the place of their own retries.
const OUTAGE: usize = 10;
/// Quiet retries of one object: in doubt, and once the back end has shown a limit.
const QUIET: [u32; 2] = [1, 3];
/// After so many failures beside other calls, a backoff doubles like any other.
const CROWDED_TRIES: u32 = 12;
/// The first pause before a quiet retry, unless `--retry-interval-start` is shorter.
const QUIET_PAUSE: Duration = Duration::from_secs(1);

/// What to do about a failed call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NextTry {
    pub after: Duration,
    /// Our own load may have caused the failure, so it stays out of the status and Events.
    pub is_quiet: bool,
}

/// What a failure is put down to, until a retry tells.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Blame {
    /// The request itself, or nothing that we did.
    Request,
    /// The other calls of its direction.
    Load,
    /// The other calls for its node.
    Node,
    /// The other calls for its multi-node volume.
    Volume,
    /// The driver is still at work on it, and usually takes this much longer.
    Pending(Duration),
}

pub(super) struct Failure<'a> {
    pub lane: &'a Lane,
    pub blame: Blame,
    /// Its code blames the request, so only a limit that is proven excuses it.
    pub is_rejection: bool,
    pub limit_is_proven: bool,
    /// It timed out, and keeps its slot.
    pub lingers: bool,
    /// The back end is not seen to work on an earlier call.
    pub all_fails: bool,
    /// Other calls succeed, and compete with it.
    pub is_crowded: bool,
    /// For RESOURCE_EXHAUSTED to an attach: whether a detach on its node ended meanwhile.
    pub node_full: Option<bool>,
}

struct History {
    lane: Lane,
    backoff: Backoff,
    blame: Blame,
    failed_at: Instant,
    /// All its failures, and those that say something of it: not in an outage, and not pending.
    tries: u32,
    failures: u32,
    polls: u32,
    probes: u32,
    /// The successes of its direction before its first failure.
    successes: u64,
    /// The length of the last run whose end woke it. Only one twice as long does so again.
    woken_after: Duration,
}

/// The objects of one direction that have failed since its last success.
struct Run<K> {
    since: Instant,
    keys: BTreeSet<K>,
    /// How many of them had not failed before that success.
    fresh: usize,
    /// When the next one is woken as a probe.
    probe_at: Option<Instant>,
}

impl<K> Run<K> {
    fn is_outage(&self) -> bool {
        self.probe_at.is_some() && self.fresh >= OUTAGE
    }

    /// A few objects may well all be broken, so their probes die down.
    fn next_probe(&self, retry_start: Duration, now: Instant) -> Instant {
        match self.fresh {
            OUTAGE.. => now + LONGEST_GAP,
            _ => now + LONGEST_GAP.max(retry_start).max((now - self.since) / 8),
        }
    }
}

pub(super) struct Retries<K> {
    start: Duration,
    max: Duration,
    histories: BTreeMap<K, History>,
    /// By direction.
    runs: [Option<Run<K>>; 2],
    successes: [u64; 2],
    /// By node, the attaches that it refused as full, oldest first.
    full: BTreeMap<Name, VecDeque<K>>,
    woken: VecDeque<K>,
    jitter: f64,
}

impl<K: Ord + Clone> Retries<K> {
    pub fn new(start: Duration, max: Duration) -> Self {
        Self {
            start: start.min(max),
            max,
            histories: BTreeMap::new(),
            runs: [None, None],
            successes: [0; 2],
            full: BTreeMap::new(),
            woken: VecDeque::new(),
            jitter: 0.0,
        }
    }

    /// What its last failure was put down to.
    pub fn blame(&self, key: &K) -> Option<Blame> {
        self.histories.get(key).map(|history| history.blame)
    }

    pub fn tries(&self, key: &K) -> u32 {
        self.histories.get(key).map_or(0, |history| history.tries)
    }

    pub fn failures(&self, key: &K) -> u32 {
        self.histories.get(key).map_or(0, |it| it.failures)
    }

    /// Whether it has failed so often that nothing else is to blame.
    pub fn is_broken(&self, key: &K, limit_is_proven: bool) -> bool {
        self.failures(key) > QUIET[usize::from(limit_is_proven)]
    }

    pub fn is_outage(&self, direction: Direction) -> bool {
        let run = self.runs[direction as usize].as_ref();
        run.is_some_and(Run::is_outage)
    }

    pub fn failed(&mut self, key: &K, failure: &Failure, now: Instant) -> NextTry {
        let Failure { lane, blame, .. } = *failure;
        let successes = self.successes[lane.direction as usize];
        let history = self.histories.entry(key.clone());
        let history = history.or_insert_with(|| History {
            lane: lane.clone(),
            backoff: Backoff::new(self.start, self.max),
            blame,
            failed_at: now,
            tries: 0,
            failures: 0,
            polls: 0,
            probes: 0,
            successes,
            woken_after: Duration::ZERO,
        });
        (history.blame, history.failed_at) = (blame, now);
        history.tries += 1;
        let pause = self.start.min(QUIET_PAUSE);
        if let Blame::Pending(due_in) = blame {
            let after = (pause * (1 << history.polls.min(8))).min(LONGEST_GAP);
            history.polls += 1;
            return NextTry {
                after: after.max(due_in).min(self.max),
                is_quiet: true,
            };
        }

        let run = self.runs[lane.direction as usize].get_or_insert_with(|| Run {
            since: now,
            keys: BTreeSet::new(),
            fresh: 0,
            probe_at: None,
        });
        let is_fresh = history.successes == successes;
        run.fresh += usize::from(run.keys.insert(key.clone()) && is_fresh);
        if failure.all_fails && run.keys.len() >= PROBED && now >= run.since + LONGEST_GAP {
            let at = run.next_probe(self.start, now);
            run.probe_at = Some(run.probe_at.map_or(at, |earlier| earlier.min(at)));
        }
        let in_outage = is_fresh && run.is_outage();
        let is_quiet = !in_outage
            && blame != Blame::Request
            && (failure.limit_is_proven || !failure.is_rejection)
            && history.failures < QUIET[usize::from(failure.limit_is_proven)];
        history.failures += u32::from(!in_outage);
        let after = match blame {
            _ if failure.node_full == Some(true) => Duration::ZERO,
            _ if in_outage && !failure.lingers => self.max,
            Blame::Node | Blame::Volume if is_quiet => Duration::ZERO,
            _ if is_quiet => pause,
            // Losing to our own calls must not double the backoff, which would outlast them.
            _ if failure.is_crowded && history.failures <= CROWDED_TRIES => self
                .start
                .saturating_mul(history.failures.max(1))
                .min(self.max),
            _ => history.backoff.next_delay(),
        };
        if failure.node_full == Some(false) {
            let refused = self.full.entry(lane.node.clone()).or_default();
            refused.push_back(key.clone());
        }
        // Steps of the golden ratio spread evenly, and no delay is longer than the flags say.
        self.jitter = (self.jitter + 0.618_034).fract();
        let after = after.mul_f64(1.0 - 0.1 * self.jitter);
        NextTry { after, is_quiet }
    }

    /// Gives whether this ends an outage.
    pub fn succeeded(&mut self, key: &K, lane: &Lane, now: Instant) -> bool {
        let run = self.runs[lane.direction as usize].take();
        let before = self.successes[lane.direction as usize];
        self.successes[lane.direction as usize] += 1;
        self.forget(key);
        // One detach makes room for one attach.
        let refused = self.full.get(&lane.node).and_then(VecDeque::front);
        if let Some(key) = refused
            .filter(|_| lane.direction == Direction::Detach)
            .cloned()
        {
            self.stop_waiting_for_room(&key, &lane.node);
            self.woken.push_back(key);
        }
        let Some(run) = run.filter(|run| run.probe_at.is_some()) else {
            return false;
        };
        let (was_outage, lasted) = (run.is_outage(), now - run.since);
        for key in run.keys {
            if let Some(history) = self.histories.get_mut(&key)
                && (history.successes == before || lasted >= 2 * history.woken_after)
            {
                history.woken_after = lasted;
                history.failures = if was_outage { 0 } else { history.failures };
                self.woken.push_back(key);
            }
        }
        was_outage
    }

    pub fn stop_waiting_for_room(&mut self, key: &K, node: &Name) {
        if let Some(refused) = self.full.get_mut(node) {
            refused.retain(|other| other != key);
            if refused.is_empty() {
                self.full.remove(node);
            }
        }
    }

    pub fn forget(&mut self, key: &K) {
        if let Some(History { lane, .. }) = self.histories.remove(key) {
            self.stop_waiting_for_room(key, &lane.node);
            let run = &mut self.runs[lane.direction as usize];
            run.take_if(|run| run.keys.remove(key) && run.keys.is_empty());
            if let Some(run) = run {
                run.fresh = run.fresh.min(run.keys.len());
            }
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let runs = self.runs.iter().flatten();
        runs.filter_map(|run| run.probe_at).min()
    }

    pub fn next_woken(&mut self, now: Instant) -> Option<K> {
        for run in self.runs.iter_mut().flatten() {
            if run.probe_at.is_some_and(|at| at <= now) {
                run.probe_at = Some(run.next_probe(self.start, now));
                // The one that was tried least is the least likely to be broken itself.
                let tried = |it: &History| (it.tries + 2 * it.probes, Reverse(it.failed_at));
                let least = run
                    .keys
                    .iter()
                    .min_by_key(|key| self.histories.get(key).map(tried));
                if let Some(key) = least {
                    self.histories
                        .entry(key.clone())
                        .and_modify(|it| it.probes += 1);
                    self.woken.push_back(key.clone());
                }
            }
        }
        std::iter::from_fn(|| self.woken.pop_front()).find(|key| self.histories.contains_key(key))
    }
}
