//! What waits and why, for the gauges and the log.

use std::time::Duration;

use strum::VariantNames;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Controller,
    work::{Cause, State},
};
use crate::{Direction, queue::LimitReason, telemetry::metrics::WorkQueue};

const MEASURE_EVERY: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(30);
const FLAGS: [&str; 2] = ["worker-threads", "kube-api-qps"];

pub(super) struct Reporter {
    pub due: Instant,
    backlog_logged: Instant,
    flags_logged: [Option<Instant>; 2],
    /// Of calls and of requests, as last logged.
    limits: Option<(usize, usize)>,
}

impl Reporter {
    pub fn new(now: Instant) -> Self {
        Self {
            due: now,
            backlog_logged: now,
            flags_logged: [None; 2],
            limits: None,
        }
    }
}

impl Controller {
    pub(super) fn report(&mut self) {
        if self.now < self.reporter.due {
            return;
        }
        self.reporter.due = self.now + MEASURE_EVERY;
        let metrics = &self.telemetry.metrics;
        measure_queue(
            &metrics.attachment_queue,
            self.work.values().map(|work| work.state),
            self.now,
        );
        measure_queue(
            &metrics.volume_queue,
            self.volume_work.values().map(|work| work.state),
            self.now,
        );
        self.report_backlog();
        self.report_limits();
        self.report_flags();
    }

    fn report_backlog(&mut self) {
        let mut counts = [[0; Cause::VARIANTS.len()]; 2];
        let mut oldest = [Duration::ZERO; 2];
        for work in self.work.values() {
            let direction = work.lane.direction as usize;
            counts[direction][work.cause() as usize] += 1;
            oldest[direction] = oldest[direction].max(work.age(self.now));
        }
        let log = !self.work.is_empty() && self.now >= self.reporter.backlog_logged + LOG_EVERY;
        if log || self.work.is_empty() {
            self.reporter.backlog_logged = self.now;
        }
        for (direction, (counts, oldest)) in Direction::BOTH
            .map(Direction::label)
            .into_iter()
            .zip(counts.into_iter().zip(oldest))
        {
            self.telemetry
                .metrics
                .oldest_wait
                .with_label_values(&[direction])
                .set(oldest.as_secs_f64());
            let by_cause = Cause::VARIANTS.iter().copied().zip(counts);
            for (cause, count) in by_cause.clone() {
                self.telemetry
                    .metrics
                    .backlog
                    .with_label_values(&[direction, cause])
                    .set(count);
            }
            let waiting: i64 = counts.iter().sum();
            if log && waiting > 0 {
                let causes: Vec<String> = by_cause
                    .filter(|(_, count)| *count > 0)
                    .map(|(cause, count)| format!("{cause}:{count}"))
                    .collect();
                info!(direction, waiting, causes = causes.join(" "), oldest = %format_args!("{}s", oldest.as_secs()), "Backlog");
            }
        }
    }

    fn report_limits(&mut self) {
        let (metrics, limit) = (&self.telemetry.metrics, self.calls.limit());
        let (calls, requests) = (limit.get(), self.requests.bound());
        metrics.call_limit.set(calls as i64);
        metrics.request_limit.set(requests as i64);
        metrics.calls_in_flight.set(self.calls.in_flight() as i64);
        for reason in LimitReason::ALL {
            metrics
                .call_limit_reason
                .with_label_values(&[reason.label()])
                .set((reason == limit.reason()).into());
        }
        let (logged_calls, logged_requests) = self.reporter.limits.get_or_insert((calls, requests));
        // The limit wavers under load, and only a real move is news.
        if calls.abs_diff(*logged_calls) * 4 >= *logged_calls {
            info!(
                limit = calls,
                was = std::mem::replace(logged_calls, calls),
                reason = limit.reason().label(),
                "The limit on calls changed"
            );
        }
        if requests < std::mem::replace(logged_requests, requests) {
            warn!(
                limit = requests,
                "The API server answers 429; sending fewer requests at once"
            );
        }
    }

    fn report_flags(&mut self) {
        let capped = [self.calls.is_capped(), self.requests.is_capped(self.now)];
        for ((flag, capped), logged) in FLAGS
            .into_iter()
            .zip(capped)
            .zip(&mut self.reporter.flags_logged)
        {
            self.telemetry
                .metrics
                .flag_bottleneck
                .with_label_values(&[flag])
                .set(capped.into());
            if capped && logged.is_none_or(|at| self.now >= at + LOG_EVERY) {
                *logged = Some(self.now);
                warn!(
                    flag,
                    waiting = self.work.len(),
                    "A flag is the bottleneck; without it the attacher finds the pace itself"
                );
            }
        }
    }
}

fn measure_queue(queue: &WorkQueue, states: impl Iterator<Item = State>, now: Instant) {
    let (mut depth, mut unfinished, mut longest) = (0, Duration::ZERO, Duration::ZERO);
    for state in states {
        match state {
            State::Queued { .. } => depth += 1,
            State::Running { since, .. } => {
                (unfinished, longest) = (unfinished + (now - since), longest.max(now - since))
            }
            State::Idle | State::AwaitsVolume => {}
        }
    }
    queue.depth.set(depth);
    queue.unfinished.set(unfinished.as_secs_f64());
    queue.longest.set(longest.as_secs_f64());
}
