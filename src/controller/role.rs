//! Whether this replica may work: leading, standing by, stepping down and stopping.

use std::{future::pending, time::Duration};

use tokio::time::Instant;
use tracing::{info, warn};

use super::{Controller, Job, work::Cause};
use crate::{
    Name,
    cluster::lease::Seat,
    driver::{CallError, link::LinkError},
    fence::Fence,
    queue::Class,
};

/// Inside Kubernetes' default grace period of 30 s.
const DRAIN: Duration = Duration::from_secs(20);
/// The driver and the sidecar get their signals at about the same time, in either order.
const SAME_SHUTDOWN: Duration = Duration::from_secs(5);

pub(crate) struct Parting {
    pub outcome: Result<(), LinkError>,
    /// False if a call may still be at work, which the next leader must not race.
    pub release_lease: bool,
}

pub(super) struct Role {
    seat: Option<Seat>,
    fence: Fence,
    leading: bool,
    /// Leading within the renew deadline, with whole caches.
    working: bool,
    /// The caches have been whole. A later list pauses the work, but that is not news to a probe.
    was_listed: bool,
    driver_away_since: Option<Instant>,
    cut_off_at: Option<Instant>,
    stop: Option<Stop>,
}

struct Stop {
    since: Instant,
    outcome: Result<(), LinkError>,
}

impl Role {
    pub fn new(seat: Option<Seat>, fence: Fence) -> Self {
        Self {
            leading: seat.is_none(),
            seat,
            fence,
            working: false,
            was_listed: false,
            driver_away_since: None,
            cut_off_at: None,
            stop: None,
        }
    }

    pub fn is_working(&self) -> bool {
        self.working
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    pub async fn lease_changed(&mut self) {
        let Some(seat) = &mut self.seat else {
            return pending().await;
        };
        if seat.term.changed().await.is_err() {
            pending().await
        }
    }

    pub fn driver_changed(&mut self, ready: bool, now: Instant) {
        self.driver_away_since = (!ready).then_some(now);
    }

    pub fn call_failed(&mut self, error: &CallError, now: Instant) {
        if error.unreached || (self.is_stopping() && error.was_cut_off()) {
            self.cut_off_at = Some(now);
        }
    }
}

impl Controller {
    pub(super) fn review_role(&mut self) {
        let may_step_down = self.step_down_at().is_some_and(|at| at <= self.now) && self.is_quiet();
        let (mut leading, mut handover) = (true, None);
        if let Some(seat) = &self.role.seat {
            // Only a replica that can work asks for the Lease, and a leader keeps it while it drains.
            let wanted = if self.role.leading {
                !may_step_down
            } else {
                self.driver.is_some() && !self.role.is_stopping()
            };
            if seat
                .wanted
                .send_if_modified(|known| std::mem::replace(known, wanted) != wanted)
            {
                // What was known at the end of one term says nothing of the next.
                seat.handover.send_replace(None);
            }
            let term = seat.term.borrow().filter(|_| wanted);
            (leading, handover) = (term.is_some(), term.and_then(|term| term.handover));
        }
        match (std::mem::replace(&mut self.role.leading, leading), leading) {
            (false, true) if !self.cache.start_term(handover) => {
                self.watches.relist_attachments(Duration::ZERO)
            }
            (true, false) => self.step_down(),
            _ => {}
        }
        let volumes_listed = self.cache.volumes().is_listed() && self.cache.nodes().is_listed();
        let listed = self.cache.attachments().is_listed()
            && (volumes_listed || !self.handler.uses_volumes());
        self.role.was_listed |= listed;
        let working = leading && listed && self.role.fence.permits();
        match (std::mem::replace(&mut self.role.working, working), working) {
            (false, true) => {
                info!("Working");
                for job in [Job::Resync, Job::Listing, Job::Tidy] {
                    self.timers.set(&job, Some(self.now));
                }
            }
            (true, false) => self.drift.cancel(),
            _ => {}
        }
        let listed = self.role.was_listed;
        self.telemetry
            .metrics
            .leader
            .set((leading && listed).into());
        self.telemetry
            .metrics
            .driver_ready
            .set(self.driver.is_some().into());
        self.telemetry.set_ready(match (&self.driver, listed) {
            (None, _) => Err("the driver is not ready"),
            (_, false) => Err("the objects are not listed yet"),
            _ => Ok(()),
        });
    }

    fn step_down(&mut self) {
        warn!("The driver stays away; giving up the Lease");
        self.hand_over();
        for name in self.work.keys().cloned().collect::<Vec<Name>>() {
            self.retire(&name);
        }
        for name in self.volume_work.keys().cloned().collect::<Vec<Name>>() {
            self.retire_volume(&name);
        }
        self.drift.cancel();
    }

    fn hand_over(&self) {
        if let Some(seat) = &self.role.seat {
            seat.handover
                .send_replace(self.cache.attachments().known_until());
        }
    }

    fn step_down_at(&self) -> Option<Instant> {
        let election = self
            .config
            .election
            .as_ref()
            .filter(|_| self.role.leading && !self.role.is_stopping())?;
        Some(self.role.driver_away_since? + election.retry_period)
    }

    /// Starts nothing new from now on, but records what the calls in flight bring.
    pub(super) fn stop(&mut self, outcome: Result<(), LinkError>) {
        if self.calls.in_flight() > 0 {
            info!(
                calls = self.calls.in_flight(),
                "Waiting for the calls in flight"
            );
        }
        self.role.stop = Some(Stop {
            since: self.now,
            outcome,
        });
        self.drift.cancel();
        self.revisit_unfinished(false);
    }

    pub(super) fn role_deadline(&self) -> Option<Instant> {
        let drained_at = self.role.stop.as_ref().map(|stop| stop.since + DRAIN);
        drained_at
            .or(self.step_down_at())
            .filter(|at| *at > self.now)
    }

    pub(super) fn parting(&mut self) -> Option<Parting> {
        let since = self.role.stop.as_ref()?.since;
        let owes = || {
            self.work
                .values()
                .any(|work| work.owes_a_write() && work.cause() == Cause::Api)
        };
        if self.now < since + DRAIN && (!self.is_quiet() || owes()) {
            return None;
        }
        let cut_off = !self.tasks.is_empty()
            || self
                .role
                .cut_off_at
                .is_some_and(|at| at + SAME_SHUTDOWN >= since);
        let release_lease = !(cut_off && self.role.leading);
        if !release_lease && self.role.seat.is_some() {
            warn!("A call was cut off and may still be at work; leaving the Lease to expire");
        }
        if self.role.leading {
            self.hand_over();
        }
        Some(Parting {
            outcome: self.role.stop.take()?.outcome,
            release_lease,
        })
    }

    fn is_quiet(&self) -> bool {
        self.tasks.is_empty() && !(self.role.working && self.requests.has_waiting(Class::Status))
    }
}
