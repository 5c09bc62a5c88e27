//! Back ends drawn at random, each served by the real work queue and by a model of the Go sidecar.
//!
//! `BACK_ENDS` sets how many, and `BACK_END` replays one.

use fastrand::Rng;

use super::{
    back_end::{BackEnd, Conditions, Excess, Health, Job, QUEUED, burst},
    sidecars::{Go, Ours, Outcome, run, settings},
};
use crate::{model::Direction, workqueue::Verdict};

/// Evenly spread over the orders of magnitude.
fn between(dice: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(dice.f64())
}

fn one_of<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

fn conditions(dice: &mut Rng, length: f64) -> Conditions {
    use Excess::{Batched, Kills, Refused, Thrashes};
    let excess = one_of(dice, &[Refused, Refused, QUEUED, Thrashes, Kills]);
    let capacity = (between(dice, 2.0, 200.0) as usize, excess);
    let excess = one_of(dice, &[Refused, Refused, QUEUED, Batched]);
    let per_node = (one_of(dice, &[1, 1, 1, 2, 4]), excess);
    let excess = one_of(dice, &[Refused, Refused, QUEUED]);
    let rate = (between(dice, 0.5, 50.0), between(dice, 2.0, 100.0), excess);
    Conditions {
        length,
        capacity: (dice.f64() < 0.55).then_some(capacity),
        per_node: (dice.f64() < 0.3).then_some(per_node),
        rate: (dice.f64() < 0.35).then_some(rate),
        is_down: false,
    }
}

pub(super) fn draw(seed: u64) -> (BackEnd, Vec<Job>) {
    use Verdict::{Aborted, Exhausted, Refused, Rejected};
    let dice = &mut Rng::with_seed(seed);
    let length = between(dice, 0.1, 25.0);
    let first = conditions(dice, length);
    let mut back_end = BackEnd {
        refusal: one_of(dice, &[Refused, Refused, Aborted, Exhausted, Rejected]),
        refusal_takes: between(dice, 0.002, 0.3).min(length / 2.0),
        flaky: one_of(dice, &[0.0, 0.0, 0.0, 0.0, 0.02, 0.15]),
        outlives: dice.bool(),
        joins: dice.f64() < 0.3,
        timeout: one_of(dice, &[15.0, 15.0, 60.0, 360.0]),
        ..BackEnd::new(first)
    };
    // Otherwise no sidecar could finish.
    back_end.outlives |= 4.0 * length > back_end.timeout;
    let at = dice.f64() * 40.0;
    match dice.usize(..10) {
        0 | 1 => {
            let length = length * between(dice, 0.5, 2.0);
            let mut second = conditions(dice, length);
            // A driver's memory limit does not change under it.
            let kills = |it: Conditions| matches!(it.capacity, Some((_, Excess::Kills)));
            if kills(first) || kills(second) {
                second.capacity = first.capacity;
            }
            back_end.phases.push((at, second));
        }
        2 => {
            let (from, is_down) = (one_of(dice, &[0.0, at]), true);
            let down = (from, Conditions { is_down, ..first });
            let up = (from + between(dice, 1.0, 600.0), first);
            back_end.phases.extend([down, up]);
        }
        _ => {}
    }

    let volumes = between(dice, 8.0, 500.0) as usize;
    let nodes = between(dice, 1.0, 100.0) as usize;
    let broken = one_of(dice, &[0.0, 0.0, 0.0, 0.0, 0.05, 0.5]);
    let detaches = one_of(dice, &[0.0, 0.0, 0.0, 0.5]);
    let spread = one_of(dice, &[0.0, 0.2, 0.8]);
    let over = one_of(dice, &[0.0, 1.0, 1.0, 30.0]);
    let is_even = dice.bool();
    let mut jobs = burst(volumes, nodes);
    for (turn, job) in jobs.iter_mut().enumerate() {
        job.at = over * turn as f64 / volumes as f64;
        job.weight += spread * (2.0 * dice.f64() - 1.0);
        if !is_even {
            job.node = dice.usize(..nodes);
        }
        if dice.f64() < detaches {
            job.direction = Direction::Detach;
        }
        if turn > 0 && dice.f64() < broken {
            job.health = Health::Broken;
        }
    }
    (back_end, jobs)
}

/// A time that no sidecar can beat, even one that knows the back end.
pub(super) fn best_possible(back_end: &BackEnd, jobs: &[Job]) -> f64 {
    let sound = || jobs.iter().filter(|job| job.health == Health::Sound);
    // When so much work is done, at a rate that depends on the conditions.
    let done_at = |mut now: f64, mut work: f64, rate: &dyn Fn(Conditions) -> f64| loop {
        let conditions = back_end.at(now);
        let rate = if conditions.is_down {
            0.0
        } else {
            rate(conditions)
        };
        match back_end.next_change(now) {
            Some(change) if work > rate * (change - now) => {
                (work, now) = (work - rate * (change - now), change);
            }
            _ => break now + work.max(0.0) / rate.max(1e-9),
        }
    };
    let slots = |limit: Option<(usize, Excess)>| match limit {
        None | Some((_, Excess::Batched)) => 1e9,
        Some((slots, _)) => slots as f64,
    };
    let mut on_node = [0.0; 100];
    sound().for_each(|job| on_node[job.node] += job.weight);
    let phases = || back_end.phases.iter().map(|(_, it)| it);
    let shortest = phases().map(|it| it.length).fold(f64::MAX, f64::min);
    let saved: f64 = phases().filter_map(|it| Some(it.rate?.1)).sum();
    let bounds = [
        done_at(0.0, on_node.iter().sum(), &|it| {
            slots(it.capacity) / it.length
        }),
        done_at(0.0, on_node.into_iter().fold(0.0, f64::max), &|it| {
            slots(it.per_node) / it.length
        }),
        done_at(0.0, sound().count() as f64 - saved, &|it| {
            it.rate.map_or(1e9, |rate| rate.0)
        }),
    ];
    let alone = sound().map(|job| done_at(job.at, 1.0, &|_| 1e9) + shortest * job.weight);
    alone.chain(bounds).fold(0.0, f64::max)
}

#[derive(Debug)]
pub(super) struct Contest {
    pub seed: u64,
    pub ours: Outcome,
    pub go: Outcome,
    pub best: f64,
    /// Our time, less the price of finding a limit: three call lengths and 5 s.
    pub allowed: f64,
}

pub(super) fn contest(seed: u64) -> Contest {
    let (mut back_end, jobs) = draw(seed);
    let go = run(Go::new(&jobs), &back_end, &jobs);
    // No sidecar can know that an outage is coming. If Go just escapes one, a second's lag would
    // cost its whole length, so it does not come.
    let outage = back_end.phases.iter().position(|(_, it)| it.is_down);
    if let Some(phase) = outage.filter(|phase| go.seconds < back_end.phases[phase + 1].0) {
        back_end.phases.truncate(phase);
    }
    let ours = run(
        Ours::new(settings(None), &back_end, &jobs),
        &back_end,
        &jobs,
    );
    let lengths = back_end.phases.iter().map(|(_, it)| it.length);
    Contest {
        seed,
        allowed: (ours.seconds - 3.0 * lengths.fold(0.0, f64::max) - 5.0).max(0.0),
        ours,
        go,
        best: best_possible(&back_end, &jobs),
    }
}

/// Prints the distribution, and gives its median, its 99th percentile and its worst.
fn spread(what: &str, contests: &[Contest], figure: fn(&Contest) -> f64) -> [f64; 3] {
    let mut figures: Vec<_> = contests.iter().map(|it| (figure(it), it.seed)).collect();
    figures.sort_by(|a, b| a.0.total_cmp(&b.0));
    let at = |share: f64| figures[(share * figures.len() as f64).ceil() as usize - 1];
    let [p10, p50, p90, p99, worst] = [0.1, 0.5, 0.9, 0.99, 1.0].map(|share| at(share).0);
    let seed = at(1.0).1;
    println!(
        "{what}: p10 {p10:.2}, median {p50:.2}, p90 {p90:.2}, p99 {p99:.2}, worst {worst:.2} (BACK_END={seed})"
    );
    [p50, p99, worst]
}

#[test]
fn no_back_end_is_served_much_worse_than_by_the_go_sidecar() {
    let number = |name| Some(std::env::var(name).ok()?.parse::<u64>().expect(name));
    if let Some(seed) = number("BACK_END") {
        let contest = contest(seed);
        println!("{:#?}\n{contest:#?}", draw(seed).0);
        return assert!(contest.allowed <= 1.5 * contest.go.seconds);
    }
    let all: Vec<_> = (0..number("BACK_ENDS").unwrap_or(300))
        .map(contest)
        .collect();
    let [_, p99, worst] = spread("Time to Go's", &all, |it| it.allowed / it.go.seconds);
    let [median, ..] = spread("Time to the best", &all, |it| it.allowed / it.best);
    spread("With no allowance, to Go's", &all, |it| {
        it.ours.seconds / it.go.seconds
    });
    spread("With no allowance, to the best", &all, |it| {
        it.ours.seconds / it.best
    });
    let totals = |count: fn(&Outcome) -> usize| {
        let each = all.iter().map(|it| (count(&it.ours), count(&it.go)));
        each.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
    };
    let harms = [
        totals(|it| it.wasted),
        totals(|it| it.told),
        totals(|it| it.crashes),
    ];
    println!("Wasted calls, errors written and crashes, ours and Go's: {harms:?}");
    assert!(p99 <= 1.1 && worst <= 1.5 && median <= 1.5);
    assert!(harms.iter().all(|(ours, go)| ours <= go));
}
