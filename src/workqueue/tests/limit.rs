//! The limit finds each back end's pace. Every bound is a ratio to the best that the back end allows.

use super::back_end::{BackEnd, Job, Outcome, burst};
use crate::model::Direction::{Attach, Detach};

#[track_caller]
fn assert_within(outcome: &Outcome, best_seconds: f64, ratio: f64, failures: usize) {
    println!(
        "{:.2} x the best: {outcome:?}",
        outcome.seconds / best_seconds
    );
    assert!(
        outcome.seconds <= best_seconds * ratio && outcome.refused + outcome.timed_out <= failures,
        "{outcome:?}"
    );
}

fn small(length: fn(f64, f64) -> f64) -> BackEnd {
    BackEnd {
        capacity: |_| 8,
        queue: 24,
        length,
        ..BackEnd::default()
    }
}

fn serial(length: fn(f64, f64) -> f64) -> BackEnd {
    BackEnd {
        capacity: |_| 1,
        length,
        ..BackEnd::default()
    }
}

#[test]
fn a_cloud_is_saturated_within_three_call_lengths() {
    assert_within(&BackEnd::default().serve(&burst(1000, 100)), 2.0, 4.0, 0);
}

#[test]
fn a_small_back_end_is_kept_busy_and_seldom_overrun() {
    for nodes in [1, 2, 3, 10, 30, 100] {
        let small = small(|_, _| 0.5);
        assert_within(&small.serve(&burst(300, nodes)), 18.75, 1.1, 29);
    }
}

#[test]
fn a_back_end_that_only_refuses_is_followed() {
    let strict = BackEnd {
        capacity: |_| 50,
        queue: 0,
        length: |_, _| 1.0,
        ..BackEnd::default()
    };
    assert_within(&strict.serve(&burst(3000, 100)), 60.0, 1.25, 30);
}

#[test]
fn a_serial_driver_is_never_buried() {
    let serial = |length, timeout| BackEnd {
        timeout,
        ..serial(length)
    };
    assert_within(
        &serial(|_, _| 0.1, 4.0).serve(&burst(150, 150)),
        15.0,
        1.01,
        0,
    );
    assert_within(
        &serial(|_, _| 1.0, 15.0).serve(&burst(150, 150)),
        150.0,
        1.01,
        0,
    );
    assert_within(
        &serial(|_, _| 5.0, 60.0).serve(&burst(50, 50)),
        250.0,
        1.01,
        0,
    );
}

#[test]
fn the_limit_follows_a_capacity_that_grows() {
    let capacity = |second| if second < 30.0 { 10 } else { 200 };
    for queue in [20, 100_000] {
        let growing = BackEnd {
            capacity,
            queue,
            length: |_, _| 1.0,
            ..BackEnd::default()
        };
        assert_within(&growing.serve(&burst(300 + 12_000, 100)), 90.0, 1.2, 30);
    }
}

#[test]
fn the_limit_follows_a_capacity_that_shrinks() {
    let capacity = |second| if second < 20.0 { 200 } else { 20 };
    for queue in [40, 100_000] {
        let shrinking = BackEnd {
            capacity,
            queue,
            length: |_, _| 1.0,
            ..BackEnd::default()
        };
        assert_within(
            &shrinking.serve(&burst(17 * 200 + 2000, 100)),
            120.0,
            1.1,
            500,
        );
    }
}

#[test]
fn the_limit_follows_calls_that_become_ten_times_slower() {
    let slowing = BackEnd {
        capacity: |_| 200,
        length: |second, _| if second < 5.0 { 0.2 } else { 2.0 },
        ..BackEnd::default()
    };
    assert_within(&slowing.serve(&burst(4500 + 6000, 100)), 65.0, 1.1, 0);
}

#[test]
fn calls_that_vary_tenfold_do_not_confuse_the_limit() {
    let spread: fn(f64, f64) -> f64 = |_, chance| 0.3 + 2.7 * chance;
    let two_kinds: fn(f64, f64) -> f64 = |_, chance| if chance < 0.8 { 0.3 } else { 3.0 };
    for (length, mean) in [(spread, 1.65), (two_kinds, 0.84)] {
        let large = BackEnd {
            capacity: |_| 100,
            length,
            ..BackEnd::default()
        };
        assert_within(&large.serve(&burst(6000, 100)), 60.0 * mean, 1.15, 0);
        let small = small(length);
        assert_within(&small.serve(&burst(600, 100)), 75.0 * mean, 1.15, 29);
    }
}

/// Thirty hung calls on each sick node; five seconds later, healthy attaches trickle in.
fn beside_sick_nodes(sick_nodes: usize, cap: Option<usize>) -> Outcome {
    let mut attaches = burst(30 * sick_nodes, sick_nodes);
    attaches.extend((0..120).map(|turn| Job {
        direction: Attach,
        at: 5.0 + turn as f64 / 2.0,
        node: sick_nodes + turn % 20,
    }));
    BackEnd {
        length: |_, _| 0.05,
        sick_nodes,
        cap,
        ..BackEnd::default()
    }
    .serve(&attaches)
}

#[test]
fn a_few_sick_nodes_never_delay_a_healthy_one() {
    for (sick_nodes, cap) in [(1, None), (5, None), (5, Some(10))] {
        let outcome = beside_sick_nodes(sick_nodes, cap);
        assert!(
            outcome.longest < 0.06 && outcome.peak <= cap.unwrap_or(64),
            "{sick_nodes} sick: {outcome:?}"
        );
    }
}

#[test]
fn many_sick_nodes_delay_a_healthy_one_only_briefly() {
    for sick_nodes in [12, 50] {
        let outcome = beside_sick_nodes(sick_nodes, None);
        assert!(outcome.longest < 2.5, "{sick_nodes} sick: {outcome:?}");
    }
}

#[test]
fn sick_nodes_do_not_slow_a_burst() {
    let beside_five = BackEnd {
        sick_nodes: 5,
        ..BackEnd::default()
    };
    assert_within(&beside_five.serve(&burst(1050, 105)), 2.0, 6.0, 0);
}

#[test]
fn a_node_that_refuses_does_not_slow_a_burst() {
    let refusing = BackEnd {
        sick_nodes: 1,
        sick_refuse: true,
        ..BackEnd::default()
    };
    let mut jobs = burst(1000, 100);
    assert_within(&refusing.serve(&jobs), 2.0, 4.0, 50);
    // Only one of its volumes.
    jobs.iter_mut().for_each(|job| job.node += 1);
    jobs[20].node = 0;
    assert_within(&refusing.serve(&jobs), 2.0, 4.0, 5);
}

/// Detaches on a hundred nodes, one after each pause.
fn detaches(count: usize, from: f64, pause: f64) -> Vec<Job> {
    let job = |turn| Job {
        at: from + turn as f64 * pause,
        node: turn % 100,
        direction: Detach,
    };
    (0..count).map(job).collect()
}

#[test]
fn quick_detaches_do_not_bury_a_driver_that_attaches_slowly() {
    let serial = BackEnd {
        detach_length: Some(0.05),
        ..serial(|_, _| 1.0)
    };
    for detaches in [
        detaches(3, 0.0, 0.2),
        detaches(140, 0.0, 1.0),
        detaches(1000, 0.0, 0.0),
        detaches(1000, 30.0, 0.0),
    ] {
        assert_within(
            &serial.serve(&[burst(150, 150), detaches].concat()),
            150.0,
            1.01,
            0,
        );
    }
    let mut later = burst(150, 150);
    later.iter_mut().for_each(|job| job.at = 10.0);
    assert_within(
        &serial.serve(&[later, detaches(1000, 0.0, 0.0)].concat()),
        160.0,
        1.01,
        0,
    );
}

#[test]
fn both_directions_share_one_back_end() {
    let both = |count| [burst(count, 100), detaches(count, 0.0, 0.0)].concat();
    assert_within(&BackEnd::default().serve(&both(500)), 2.0, 4.0, 0);
    let small = small(|_, _| 0.5);
    assert_within(&small.serve(&both(150)), 18.75, 1.1, 29);
    let serial = serial(|_, _| 1.0);
    assert_within(&serial.serve(&both(75)), 150.0, 1.01, 0);
}

#[test]
fn detaches_start_at_the_pace_that_like_attaches_found() {
    let jobs = [burst(1000, 100), detaches(1000, 10.0, 0.0)].concat();
    assert_within(&BackEnd::default().serve(&jobs), 12.0, 1.0, 0);
}

#[test]
fn attaches_that_hang_hold_up_neither_detaches_nor_other_attaches() {
    let mut jobs = burst(30 * 12, 12);
    jobs.extend(detaches(100, 0.0, 0.5).into_iter().map(|job| Job {
        node: job.node + 12,
        ..job
    }));
    let beside_twelve = BackEnd {
        sick_nodes: 12,
        ..BackEnd::default()
    };
    let attach = Job {
        at: 5.0,
        node: 12,
        direction: Attach,
    };
    for jobs in [jobs.clone(), [jobs, vec![attach]].concat()] {
        let outcome = beside_twelve.serve(&jobs);
        assert!(outcome.longest < 7.0, "{outcome:?}");
    }
}
