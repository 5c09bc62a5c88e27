//! A model back end, driven by the real [`Calls`] in steps of 10 ms.

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    time::Duration,
};

use std::time::Instant;

use crate::{
    model::Direction,
    workqueue::{CallId, CallSpec, Calls, Lane, Verdict},
};

const STEPS_PER_SECOND: u64 = 100;

pub(super) struct BackEnd {
    /// Calls served at once, by the second.
    pub capacity: fn(f64) -> usize,
    /// Calls that may wait inside it. It refuses the rest.
    pub queue: usize,
    /// A call's length in seconds, by the second and a random number below 1.
    pub length: fn(f64, f64) -> f64,
    /// Calls hang on the nodes below this number.
    pub sick_nodes: usize,
    /// They refuse at once instead.
    pub sick_refuse: bool,
    /// If set, detaches take this long and need none of the capacity.
    pub detach_length: Option<f64>,
    pub timeout: f64,
    pub cap: Option<usize>,
}

impl Default for BackEnd {
    fn default() -> Self {
        Self {
            capacity: |_| usize::MAX,
            queue: 100_000,
            length: |_, _| 2.0,
            sick_nodes: 0,
            sick_refuse: false,
            detach_length: None,
            timeout: 15.0,
            cap: None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub at: f64,
    pub node: usize,
    pub direction: Direction,
}

pub(super) fn burst(volumes: usize, nodes: usize) -> Vec<Job> {
    (0..volumes)
        .map(|volume| Job {
            at: 0.0,
            node: volume % nodes,
            direction: Direction::Attach,
        })
        .collect()
}

#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// Until the last job on a healthy node.
    pub seconds: f64,
    pub refused: usize,
    pub timed_out: usize,
    pub peak: usize,
    /// The longest that a job on a healthy node took.
    pub longest: f64,
}

struct Call {
    volume: usize,
    deadline: u64,
    ends: Option<u64>,
}

pub(super) fn spec(volume: usize, node: usize, direction: Direction) -> CallSpec {
    let lane = Lane {
        node: node.to_string().into(),
        direction,
    };
    CallSpec {
        node_id: lane.node.clone().into(),
        lane,
        retry: false,
        handle: volume.to_string().into(),
        multi_node: false,
    }
}

impl BackEnd {
    pub fn serve(&self, jobs: &[Job]) -> Outcome {
        let steps = |seconds: f64| (seconds * STEPS_PER_SECOND as f64).round() as u64;
        let mut calls = Calls::new(
            self.cap.and_then(NonZeroUsize::new),
            Duration::from_secs_f64(self.timeout),
        );
        let (start, mut dice, mut outcome) = (
            Instant::now(),
            fastrand::Rng::with_seed(1),
            Outcome::default(),
        );
        let mut due: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
        (0..jobs.len())
            .for_each(|volume| due.entry(steps(jobs[volume].at)).or_default().push(volume));
        let mut failures = vec![0; jobs.len()];
        let mut in_flight: BTreeMap<CallId, Call> = BTreeMap::new();
        let mut inside: VecDeque<CallId> = VecDeque::new();
        let mut left = jobs
            .iter()
            .filter(|job| job.node >= self.sick_nodes)
            .count();

        for step in 0..steps(3600.0) {
            let second = step as f64 / STEPS_PER_SECOND as f64;
            let now = start + Duration::from_secs_f64(second);
            let mut failed = Vec::new();
            for (id, call) in in_flight.extract_if(.., |_, call| {
                call.ends.unwrap_or(u64::MAX).min(call.deadline) <= step
            }) {
                inside.retain(|other| *other != id);
                if call.ends.is_some_and(|ends| ends <= step) {
                    calls.finish(id, Verdict::Succeeded, now);
                    outcome.longest = outcome.longest.max(second - jobs[call.volume].at);
                    left -= 1;
                } else {
                    calls.finish(id, Verdict::Overloaded, now);
                    outcome.timed_out += 1;
                    failed.push(call.volume);
                }
            }
            if left == 0 {
                return Outcome {
                    seconds: second,
                    ..outcome
                };
            }
            for volume in due.remove(&step).into_iter().flatten() {
                calls.push(
                    &volume,
                    CallSpec {
                        retry: failures[volume] > 0,
                        ..spec(volume, jobs[volume].node, jobs[volume].direction)
                    },
                );
            }
            let capacity = (self.capacity)(second);
            while let Some((volume, id, _)) = calls.next(now) {
                let is_sick = jobs[volume].node < self.sick_nodes;
                let apart = self
                    .detach_length
                    .filter(|_| !is_sick && jobs[volume].direction == Direction::Detach);
                let enters = !is_sick && apart.is_none();
                let is_full = inside.len() >= capacity.saturating_add(self.queue);
                if (enters && is_full) || (is_sick && self.sick_refuse) {
                    calls.finish(id, Verdict::Overloaded, now);
                    outcome.refused += 1;
                    failed.push(volume);
                } else {
                    inside.extend(enters.then_some(id));
                    in_flight.insert(
                        id,
                        Call {
                            volume,
                            deadline: step + steps(self.timeout),
                            ends: apart.map(|length| step + steps(length)),
                        },
                    );
                }
            }
            for id in inside.iter().take(capacity) {
                in_flight
                    .get_mut(id)
                    .unwrap()
                    .ends
                    .get_or_insert_with(|| step + steps((self.length)(second, dice.f64())).max(1));
            }
            for volume in failed {
                due.entry(step + (STEPS_PER_SECOND << failures[volume].min(8)))
                    .or_default()
                    .push(volume);
                failures[volume] += 1;
            }
            outcome.peak = outcome.peak.max(in_flight.len());
        }
        panic!("not finished within an hour: {outcome:?}");
    }
}
