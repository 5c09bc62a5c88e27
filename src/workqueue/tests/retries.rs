//! Who hears of a failure, when it is tried again, and what wakes it.

use std::time::{Duration, Instant};

use super::sidecars::{settings, spec};
use crate::{
    model::Direction::{self, Attach, Detach},
    workqueue::{CallId, Calls, LimitReason, NextTry, Verdict},
};

struct Queue {
    calls: Calls<usize>,
    now: Instant,
}

impl Queue {
    fn new() -> Self {
        let now = Instant::now();
        let calls = Calls::new(settings(None), now);
        Self { calls, now }
    }

    /// Waits for as long as the queue holds the call back.
    fn start(&mut self, key: usize, node: usize, direction: Direction) -> CallId {
        self.calls.push(&key, spec(key, node, direction), self.now);
        loop {
            match self.calls.next(self.now) {
                Some((_, id, _)) => return id,
                None => self.now = self.calls.wake_at().unwrap(),
            }
            self.woken();
        }
    }

    fn end(&mut self, id: CallId, verdict: Verdict, millis: u64) -> Option<NextTry> {
        self.now += Duration::from_millis(millis);
        self.calls.finish(id, verdict, self.now)
    }

    fn call(
        &mut self,
        key: usize,
        node: usize,
        direction: Direction,
        verdict: Verdict,
    ) -> Option<NextTry> {
        let id = self.start(key, node, direction);
        self.end(id, verdict, 10)
    }

    fn woken(&mut self) -> Vec<usize> {
        std::iter::from_fn(|| self.calls.next_woken(self.now)).collect()
    }
}

#[test]
fn a_call_that_fails_alone_is_told_of_at_once_and_backs_off_within_the_flags() {
    let mut queue = Queue::new();
    for longest in [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300].map(Duration::from_secs) {
        let next = queue.call(0, 0, Attach, Verdict::Refused).unwrap();
        assert!(
            !next.is_quiet && (longest.mul_f64(0.9)..=longest).contains(&next.after),
            "{next:?}"
        );
        queue.now += next.after;
    }
    assert_eq!(queue.calls.limits(queue.now).windows, [10, 10]);
}

#[test]
fn a_failure_beside_others_gets_one_quiet_retry_unless_its_code_blames_the_request() {
    for (verdict, quiet) in [
        (Verdict::Refused, [true, false]),
        (Verdict::Rejected, [false, false]),
    ] {
        let mut queue = Queue::new();
        queue.start(1, 1, Attach);
        let tries = [(); 2].map(|()| queue.call(0, 0, Attach, verdict).unwrap().is_quiet);
        assert_eq!(tries, quiet);
    }
}

#[test]
fn a_detach_wakes_one_of_the_attaches_that_its_node_refused_as_full() {
    let mut queue = Queue::new();
    queue.call(0, 0, Attach, Verdict::Exhausted);
    queue.call(1, 0, Attach, Verdict::Exhausted);
    for (key, node, woken) in [(7, 1, &[][..]), (8, 0, &[0]), (9, 0, &[1]), (10, 0, &[])] {
        queue.call(key, node, Detach, Verdict::Succeeded);
        assert_eq!(queue.woken(), woken);
    }
}

#[test]
fn room_that_is_made_during_a_refused_call_is_not_missed() {
    let mut queue = Queue::new();
    let attach = queue.start(0, 0, Attach);
    queue.call(1, 0, Detach, Verdict::Succeeded);
    assert_eq!(
        queue.end(attach, Verdict::Exhausted, 10).unwrap().after,
        Duration::ZERO
    );
}

#[test]
fn a_call_that_timed_out_keeps_its_slot_until_its_work_is_forgotten() {
    let mut queue = Queue::new();
    let ids = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(|key| queue.start(key, 0, Attach));
    queue.now += Duration::from_secs(15);
    for id in ids {
        assert!(queue.end(id, Verdict::TimedOut, 0).unwrap().is_quiet);
    }
    let resumed = queue.start(0, 0, Attach);
    queue.calls.push(&10, spec(10, 0, Attach), queue.now);
    assert!(resumed == ids[0] && queue.calls.next(queue.now).is_none());
    queue.calls.forget(&1, queue.now);
    assert_eq!(queue.calls.next(queue.now).unwrap().0, 10);
}

#[test]
fn the_end_of_an_outage_wakes_all_that_failed_in_it_and_only_once() {
    let mut queue = Queue::new();
    for key in 0..20 {
        queue.call(key, key, Attach, Verdict::Refused);
    }
    assert_eq!(queue.calls.limits(queue.now).reason, LimitReason::Outage);
    queue.call(20, 20, Attach, Verdict::Succeeded);
    assert_eq!(queue.woken(), Vec::from_iter(0..20));
    for key in 0..20 {
        queue.call(key, key, Attach, Verdict::Refused);
    }
    queue.call(21, 21, Attach, Verdict::Succeeded);
    assert_eq!(queue.woken(), [0; 0]);
}

#[test]
fn two_machines_that_refuse_an_overlap_set_the_cap_for_all() {
    let mut queue = Queue::new();
    for (node, cap) in [(0, None), (1, Some(1))] {
        let first = queue.start(2 * node, node, Attach);
        assert!(
            queue
                .call(2 * node + 1, node, Attach, Verdict::Aborted)
                .unwrap()
                .is_quiet
        );
        assert_eq!(queue.calls.limits(queue.now).narrower_nodes, node + 1);
        queue.end(first, Verdict::Succeeded, 1000);
        queue.call(2 * node + 1, node, Attach, Verdict::Succeeded);
        assert_eq!(queue.calls.limits(queue.now).node_cap, cap);
    }
}

#[test]
fn a_driver_that_refuses_its_calls_as_it_dies_gets_a_ceiling_and_no_pace() {
    let mut queue = Queue::new();
    for id in [0, 1, 2, 3, 4, 5, 6, 7].map(|key| queue.start(key, key, Attach)) {
        queue.end(id, Verdict::Refused, 1);
    }
    queue.calls.driver_left(queue.now);
    queue.calls.driver_returned(queue.now);
    let limits = queue.calls.limits(queue.now);
    assert_eq!(
        (limits.windows, limits.reason),
        ([4, 4], LimitReason::Crash)
    );
}

#[test]
fn a_call_that_starts_as_another_ends_does_not_lift_the_cap() {
    let mut queue = Queue::new();
    for node in 0..2 {
        let first = queue.start(2 * node, node, Attach);
        queue.call(2 * node + 1, node, Attach, Verdict::Aborted);
        queue.end(first, Verdict::Succeeded, 1000);
        queue.call(2 * node + 1, node, Attach, Verdict::Succeeded);
    }
    // The second goes as the floor allows, and reaches the driver after the first has ended there.
    let [first, second] = [8, 9].map(|key| queue.start(key, 9, Attach));
    queue.end(first, Verdict::Succeeded, 1);
    queue.end(second, Verdict::Succeeded, 1000);
    assert_eq!(queue.calls.limits(queue.now).node_cap, Some(1));
}

#[test]
fn a_machine_may_refuse_the_call_that_started_first() {
    let mut queue = Queue::new();
    let [first, _] = [0, 1].map(|key| queue.start(key, 0, Attach));
    queue.end(first, Verdict::Refused, 1);
    queue.calls.push(&0, spec(0, 0, Attach), queue.now);
    assert!(queue.calls.next(queue.now).is_none());
}

#[test]
fn a_restart_of_a_driver_that_had_little_to_do_sets_no_limit() {
    let mut queue = Queue::new();
    for id in [0, 1, 2].map(|key| queue.start(key, key, Attach)) {
        queue.end(id, Verdict::Void, 10);
    }
    queue.calls.driver_left(queue.now);
    let limits = queue.calls.limits(queue.now);
    assert_eq!((limits.calls, limits.reason), (10, LimitReason::Start));
}

#[test]
fn a_restart_of_a_driver_that_has_borne_far_more_sets_no_limit() {
    let mut queue = Queue::new();
    let grown = [10, 20, 40].map(|calls| (calls, Verdict::Succeeded));
    for (calls, verdict) in grown.into_iter().chain([(12, Verdict::Void)]) {
        queue.now += Duration::from_secs(5);
        let ids = Vec::from_iter((0..calls).map(|key| queue.start(key, key, Attach)));
        queue.now += Duration::from_secs(1);
        for id in ids {
            queue.end(id, verdict, 0);
        }
    }
    queue.calls.driver_left(queue.now);
    assert_ne!(queue.calls.limits(queue.now).reason, LimitReason::Crash);
}

#[test]
fn a_broken_volume_in_a_busy_cluster_backs_off_to_the_longest_wait() {
    let mut queue = Queue::new();
    let fail = |key| {
        queue.call(key, key, Attach, Verdict::Succeeded);
        queue.call(0, 0, Attach, Verdict::Refused).unwrap().after
    };
    assert!((1..25).map(fail).last() > Some(Duration::from_secs(250)));
}

#[test]
fn an_outage_ends_when_its_attachments_are_deleted() {
    let mut queue = Queue::new();
    for key in 0..20 {
        queue.call(key, key, Attach, Verdict::Refused);
    }
    (1..20).for_each(|key| queue.calls.forget(&key, queue.now));
    queue.now += Duration::from_secs(60);
    queue.calls.prune(queue.now);
    assert_eq!(queue.calls.limits(queue.now).reason, LimitReason::Start);
}

#[test]
fn a_call_that_timed_out_gives_up_its_slot_in_the_end_and_when_the_driver_goes() {
    let timeout = settings(None).timeout;
    let timed_out = || {
        let mut queue = Queue::new();
        let id = queue.start(0, 0, Attach);
        queue.end(id, Verdict::TimedOut, timeout.as_millis() as u64);
        assert_eq!(queue.calls.slots_taken(), 1);
        queue
    };
    let mut queue = timed_out();
    for _ in 0..12 {
        queue.now += timeout;
        queue.call(0, 0, Attach, Verdict::Aborted);
    }
    assert_eq!(queue.calls.slots_taken(), 0);

    let mut queue = timed_out();
    queue.calls.driver_left(queue.now);
    assert_eq!(queue.calls.slots_taken(), 0);
}
