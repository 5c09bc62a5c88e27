//! Turns, shares and exclusion.

use std::{collections::BTreeSet, num::NonZeroUsize, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use std::time::Instant;

use super::back_end::spec;
use crate::{
    model::Direction::{self, Attach, Detach},
    workqueue::{CallId, CallSpec, Calls, Verdict},
};

fn capped(cap: usize) -> Calls<usize> {
    Calls::new(NonZeroUsize::new(cap), Duration::from_secs(15))
}

fn start_all(calls: &mut Calls<usize>, now: Instant) -> Vec<(usize, CallId, CallSpec)> {
    std::iter::from_fn(|| calls.next(now)).collect()
}

/// The order of service when one call runs at a time.
fn order(specs: impl IntoIterator<Item = CallSpec>) -> Vec<usize> {
    let (mut calls, now) = (capped(1), Instant::now());
    specs
        .into_iter()
        .enumerate()
        .for_each(|(key, spec)| calls.push(&key, spec));
    let serve = || {
        calls
            .next(now)
            .map(|(key, id, _)| (key, calls.finish(id, Verdict::Succeeded, now)).0)
    };
    std::iter::from_fn(serve).collect()
}

#[test]
fn nodes_take_turns() {
    assert_eq!(
        order(
            [0, 0, 0, 1, 1, 2]
                .into_iter()
                .enumerate()
                .map(|(key, node)| spec(key, node, Attach))
        ),
        [0, 3, 5, 1, 4, 2]
    );
}

#[test]
fn attach_and_detach_take_turns() {
    let directions = [Attach, Attach, Attach, Detach, Detach];
    assert_eq!(
        order(
            directions
                .into_iter()
                .enumerate()
                .map(|(key, direction)| spec(key, key, direction))
        ),
        [0, 3, 1, 4, 2]
    );
}

#[test]
fn first_tries_go_first_and_retries_still_get_their_turn() {
    assert_eq!(
        order((0..8).map(|key| CallSpec {
            retry: key < 2,
            ..spec(key, key, Attach)
        })),
        [2, 3, 4, 0, 5, 6, 7, 1]
    );
}

#[test]
fn one_direction_leaves_a_tenth_and_one_node_two() {
    for (nodes, share) in [(40, 9), (1, 8)] {
        let (mut calls, now) = (capped(10), Instant::now());
        (0..40).for_each(|key| calls.push(&key, spec(key, key % nodes, Detach)));
        assert_eq!(start_all(&mut calls, now).len(), share);
        assert!(calls.is_capped());
        calls.push(&99, spec(99, 99, Attach));
        assert_eq!(calls.next(now).unwrap().0, 99);
    }
}

#[test]
fn an_aborted_that_our_overlap_drew_ends_overlapping() {
    let (mut calls, now) = (capped(10), Instant::now());
    let shared = |node| CallSpec {
        multi_node: true,
        ..spec(0, node, Attach)
    };
    (0..2).for_each(|node| calls.push(&node, shared(node)));
    let started = start_all(&mut calls, now);
    assert!(calls.finish(started[1].1, Verdict::Aborted, now));
    calls.push(&1, shared(1));
    assert!(calls.next(now).is_none());
    calls.finish(started[0].1, Verdict::Succeeded, now);
    let (_, alone, _) = calls.next(now).unwrap();
    assert!(
        !calls.finish(alone, Verdict::Aborted, now),
        "this one is the driver's own refusal"
    );
}

#[test]
fn a_node_at_its_share_does_not_block_the_nodes_behind_it() {
    let (mut calls, now) = (capped(10), Instant::now());
    (0..20).for_each(|key| calls.push(&key, spec(key, 0, Detach)));
    start_all(&mut calls, now);
    calls.push(&98, spec(98, 0, Attach));
    calls.push(&99, spec(99, 1, Attach));
    assert_eq!(calls.next(now).unwrap().0, 99);
}

#[test]
fn a_healthy_volume_on_a_sick_node_goes_ahead_of_the_hung_ones() {
    let (mut calls, start) = (Calls::new(None, Duration::from_secs(15)), Instant::now());
    (0..100).for_each(|key| calls.push(&key, spec(key, 0, Detach)));
    start_all(&mut calls, start);
    let later = start + Duration::from_secs(2);
    calls.push(&100, spec(100, 1, Detach));
    let (_, elsewhere, _) = calls.next(later).unwrap();
    calls.finish(elsewhere, Verdict::Succeeded, later);
    let trials = start_all(&mut calls, later);
    calls.push(&101, spec(101, 0, Detach));
    calls.finish(trials[0].1, Verdict::Overloaded, later);
    assert_eq!(calls.next(later).unwrap().0, 101);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn the_cap_and_each_volume_are_respected_and_every_call_is_made(seed: u64, cap in 1usize..40) {
        let (mut calls, mut now, mut dice) = (capped(cap), Instant::now(), fastrand::Rng::with_seed(seed));
        let mut waiting = BTreeSet::new();
        let mut running: Vec<(usize, CallId, CallSpec)> = Vec::new();
        for key in 0..1200 {
            if key < 200 {
                let (volume, direction) = (dice.usize(..40), Direction::BOTH[dice.usize(..2)]);
                calls.push(&key, CallSpec { retry: dice.bool(), multi_node: volume < 5, ..spec(volume, dice.usize(..12), direction) });
                waiting.insert(key);
                let withdrawn = dice.usize(..400);
                calls.remove(&withdrawn);
                waiting.remove(&withdrawn);
            }
            for (key, id, call) in start_all(&mut calls, now) {
                prop_assert!(waiting.remove(&key));
                let clashes = |other: &CallSpec| other.handle == call.handle && (!call.multi_node || other.node_id == call.node_id);
                prop_assert!(!running.iter().any(|(_, _, other)| clashes(other)));
                running.push((key, id, call));
            }
            prop_assert!(running.len() <= cap);
            now += Duration::from_millis(dice.u64(..700));
            if !running.is_empty() && (key >= 200 || dice.bool()) {
                let verdict = [Verdict::Succeeded, Verdict::Overloaded, Verdict::Aborted, Verdict::Other][dice.usize(..4)];
                calls.finish(running.swap_remove(dice.usize(..running.len())).1, verdict, now);
            }
            if dice.usize(..50) == 0 {
                calls.prune();
            }
        }
        prop_assert!(waiting.is_empty() && calls.in_flight() == 0, "never started: {:?}", waiting);
    }
}
