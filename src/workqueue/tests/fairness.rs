//! Turns, shares and exclusion.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use proptest::{prelude::*, test_runner::RngSeed};

use super::sidecars::{settings, spec};
use crate::{
    model::Direction::{self, Attach, Detach},
    workqueue::{CallId, CallSpec, Calls, NextTry, Verdict},
};

fn capped(cap: usize) -> Calls<usize> {
    Calls::new(settings(Some(cap)), Instant::now())
}

fn start_all(calls: &mut Calls<usize>, now: Instant) -> Vec<(usize, CallId, CallSpec)> {
    std::iter::from_fn(|| calls.next(now)).collect()
}

fn push(calls: &mut Calls<usize>, key: usize, node: usize, direction: Direction, now: Instant) {
    calls.push(&key, spec(key, node, direction), now);
}

fn serve_all(calls: &mut Calls<usize>, mut now: Instant) -> Vec<usize> {
    let serve = || {
        let (key, id, _) = calls.next(now)?;
        now += Duration::from_millis(10);
        calls.finish(id, Verdict::Succeeded, now);
        Some(key)
    };
    std::iter::from_fn(serve).collect()
}

/// The order of service when one call runs at a time.
fn order(specs: impl IntoIterator<Item = CallSpec>) -> Vec<usize> {
    let (mut calls, now) = (capped(1), Instant::now());
    for (key, spec) in specs.into_iter().enumerate() {
        calls.push(&key, spec, now);
    }
    serve_all(&mut calls, now)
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
fn first_tries_go_first_and_retries_still_get_their_turn_and_repairs_go_last() {
    let (mut calls, now) = (capped(1), Instant::now());
    for key in 0..2 {
        push(&mut calls, key, key, Attach, now);
        let (_, id, _) = calls.next(now).unwrap();
        calls.finish(id, Verdict::Refused, now);
    }
    let repair = CallSpec {
        is_repair: true,
        ..spec(9, 9, Attach)
    };
    calls.push(&9, repair, now);
    (0..8).for_each(|key| push(&mut calls, key, key, Attach, now));
    assert_eq!(serve_all(&mut calls, now), [2, 0, 3, 4, 5, 1, 6, 7, 9]);
}

#[test]
fn one_direction_leaves_a_tenth_and_one_node_two() {
    for (nodes, share) in [(40, 9), (1, 8)] {
        let (mut calls, now) = (capped(10), Instant::now());
        (0..40).for_each(|key| push(&mut calls, key, key % nodes, Detach, now));
        assert_eq!(start_all(&mut calls, now).len(), share);
        assert!(calls.is_capped());
        push(&mut calls, 99, 99, Attach, now);
        assert_eq!(calls.next(now).unwrap().0, 99);
    }
}

#[test]
fn a_refusal_that_our_overlap_drew_narrows_only_that_volume() {
    let (mut calls, now) = (capped(10), Instant::now());
    let shared = |volume, node| CallSpec {
        multi_node: true,
        ..spec(volume, node, Attach)
    };
    (0..2).for_each(|node| calls.push(&node, shared(0, node), now));
    let started = start_all(&mut calls, now);
    let at_once = NextTry {
        after: Duration::ZERO,
        is_quiet: true,
    };
    assert_eq!(
        calls.finish(started[1].1, Verdict::Aborted, now),
        Some(at_once)
    );
    calls.push(&1, shared(0, 1), now);
    assert!(calls.next(now).is_none());
    calls.finish(started[0].1, Verdict::Succeeded, now);
    let (_, alone, _) = calls.next(now).unwrap();
    let own = calls.finish(alone, Verdict::Aborted, now).unwrap();
    assert!(!own.is_quiet, "this one is the driver's own refusal");
    (2..6).for_each(|node| calls.push(&node, shared(1, node), now));
    assert_eq!(start_all(&mut calls, now + Duration::from_secs(1)).len(), 4);
}

#[test]
fn a_volume_stays_narrow_in_whatever_order_its_answers_come() {
    for place_of_success in 0..4 {
        let (mut calls, now) = (capped(10), Instant::now());
        let shared = |node| CallSpec {
            multi_node: true,
            ..spec(0, node, Attach)
        };
        (0..4).for_each(|node| calls.push(&node, shared(node), now));
        let mut started = start_all(&mut calls, now);
        started.swap(0, place_of_success);
        for &(node, id, ..) in &started {
            let verdict = [Verdict::Succeeded, Verdict::Aborted][usize::from(node > 0)];
            calls.finish(id, verdict, now);
        }
        (1..4).for_each(|node| calls.push(&node, shared(node), now));
        let retries = start_all(&mut calls, now + Duration::from_secs(1));
        assert!(retries.len() < 3, "answer {place_of_success} succeeded");
    }
}

#[test]
fn a_node_at_its_share_does_not_block_the_nodes_behind_it() {
    let (mut calls, now) = (capped(10), Instant::now());
    (0..20).for_each(|key| push(&mut calls, key, 0, Detach, now));
    start_all(&mut calls, now);
    push(&mut calls, 98, 0, Attach, now);
    push(&mut calls, 99, 1, Attach, now);
    assert_eq!(calls.next(now).unwrap().0, 99);
}

#[test]
fn a_healthy_volume_on_a_sick_node_goes_ahead_of_the_hung_ones() {
    let (mut calls, start) = (Calls::new(settings(None), Instant::now()), Instant::now());
    (0..100).for_each(|key| push(&mut calls, key, 0, Detach, start));
    start_all(&mut calls, start);
    let later = start + Duration::from_secs(2);
    push(&mut calls, 100, 1, Detach, later);
    let (_, elsewhere, _) = calls.next(later).unwrap();
    calls.finish(elsewhere, Verdict::Succeeded, later);
    let trials = start_all(&mut calls, later);
    push(&mut calls, 101, 0, Detach, later);
    let timed_out = later + Duration::from_secs(15);
    calls.finish(trials[0].1, Verdict::TimedOut, timed_out);
    assert_eq!(calls.next(timed_out).unwrap().0, 101);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn the_cap_and_each_volume_are_respected_and_every_call_is_made(seed: u64, cap in 1usize..40) {
        use Verdict::*;
        let (mut calls, mut now, mut dice) = (capped(cap), Instant::now(), fastrand::Rng::with_seed(seed));
        let mut waiting = BTreeSet::new();
        let mut running: Vec<(usize, CallId, CallSpec)> = Vec::new();
        for key in 0..20_000 {
            if key < 200 {
                let (volume, direction) = (dice.usize(..40), Direction::BOTH[dice.usize(..2)]);
                calls.push(&key, CallSpec { is_repair: dice.bool(), multi_node: volume < 5, ..spec(volume, dice.usize(..12), direction) }, now);
                waiting.insert(key);
                let withdrawn = dice.usize(..400);
                calls.forget(&withdrawn, now);
                waiting.remove(&withdrawn);
            }
            for (key, id, call) in start_all(&mut calls, now) {
                prop_assert!(waiting.remove(&key));
                let clashes = |other: &CallSpec| other.handle == call.handle && (!call.multi_node || other.node_id == call.node_id);
                prop_assert!(!running.iter().any(|(_, _, other)| clashes(other)));
                running.push((key, id, call));
            }
            while calls.next_woken(now).is_some() {}
            prop_assert!(running.len() <= cap && running.len() == calls.in_flight());
            prop_assert!(calls.wake_at().is_none_or(|at| at > now), "it would spin");
            if key >= 200 && running.is_empty() {
                if waiting.is_empty() {
                    break;
                }
                prop_assert!(calls.wake_at().is_some(), "nothing will start {:?}", waiting);
            }
            let longest = if dice.usize(..20) == 0 { 20_000 } else { 700 };
            now += Duration::from_millis(dice.u64(..longest));
            if !running.is_empty() && (key >= 200 || dice.bool()) {
                let verdicts = [Succeeded, Succeeded, Refused, Rejected, Aborted, Exhausted, TimedOut, TimedOut, Void];
                let (key, id, call) = running.swap_remove(dice.usize(..running.len()));
                if calls.finish(id, verdicts[dice.usize(..verdicts.len())], now).is_some() && dice.usize(..4) > 0 {
                    calls.push(&key, call, now);
                    waiting.insert(key);
                }
            }
            if dice.usize(..50) == 0 {
                calls.prune(now);
            }
        }
        prop_assert!(waiting.is_empty() && calls.in_flight() == 0, "never started: {:?}", waiting);
    }
}
