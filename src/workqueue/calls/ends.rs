//! What the end of a call teaches, and what a failure is put down to.

use std::{hash::Hash, time::Instant};

use super::Calls;
use crate::{
    model::Direction,
    workqueue::{
        admission::{IfAlone, Sign},
        flights::{CallId, Flight},
        retries::{Blame, Failure, NextTry},
    },
};

/// A call lingers for this many timeouts from its start, or from the driver's last word of it.
const LINGERS_FOR: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Succeeded,
    /// Any error of the driver's that has no verdict of its own.
    Refused,
    /// Its code blames the request, as NOT_FOUND does.
    Rejected,
    /// ABORTED, which after a timeout means that the driver is still at work.
    Aborted,
    /// RESOURCE_EXHAUSTED, which for an attach may mean that the node is full.
    Exhausted,
    TimedOut,
    /// The call was not made after all, its connection failed, or its error is no failure.
    Void,
}

impl<K: Ord + Hash + Clone> Calls<K> {
    /// Gives the next try after a failure of the driver's, unless the key has been forgotten.
    pub fn finish(&mut self, id: CallId, verdict: Verdict, now: Instant) -> Option<NextTry> {
        let mut flight = self.flights.get(id)?.clone();
        flight.had_company |= self.flights.is_followed(id);
        self.admission.crashes.note_load(self.flights.count(), now);
        self.lines.ended(&flight.spec.lane, flight.trial);
        for key in self.volumes.free(&flight.spec) {
            self.lines.put_back(&key);
        }
        match verdict {
            Verdict::Succeeded => self.succeeded(id, &flight, now),
            Verdict::Void => self.land(id, now),
            // The driver may give that code for a deadline of its own, or for anything else.
            Verdict::TimedOut if now < flight.tried_at + self.timeout / 2 => {
                return self.failed(id, &flight, Verdict::Refused, now);
            }
            _ => return self.failed(id, &flight, verdict, now),
        }
        None
    }

    fn succeeded(&mut self, id: CallId, flight: &Flight<K>, now: Instant) {
        let Flight { key, spec, .. } = flight;
        let (blame, failures) = (self.retries.blame(key), self.retries.failures(key));
        let (lane, to_node) = (&spec.lane, blame == Some(Blame::Node));
        self.land(id, now);
        let on_node = self.depth_borne(flight, now);
        self.lines.succeeded(lane, now);
        self.admission.crashes.survived(flight.in_all);
        self.admission.nodes.succeeded(&lane.node, on_node, to_node);
        if spec.multi_node {
            let to_volume = blame == Some(Blame::Volume);
            self.volumes
                .overlap
                .succeeded(&spec.handle, flight.on_volume, to_volume);
        }
        let window = self.admission.window_mut(lane.direction);
        if self.retries.succeeded(key, lane, now) {
            window.outage_ended(now);
        } else if failures > 0 && flight.timeouts == 0 {
            window.relented(failures, to_node);
        }
        if let Some(ticket) = flight.ticket {
            let work_waits = self.lines.has_waiting(lane.direction);
            (self.admission).succeeded(lane.direction, ticket, work_waits, now);
            if (self.admission.window(lane.direction)).is_quick(now - ticket.at) {
                for direction in Direction::BOTH {
                    self.find_hung_before(id, direction, direction == lane.direction, now);
                }
            }
        }
    }

    /// A call may start beside one that is about to end or to be refused, and then had its node to itself.
    fn depth_borne(&self, flight: &Flight<K>, now: Instant) -> usize {
        let lane = &flight.spec.lane;
        let under_way = flight.tried_at + (now - flight.tried_at) / 10;
        let ended_meanwhile =
            |direction| self.lines.lane(&lane.towards(direction)).succeeded_at > Some(under_way);
        let had_company = || {
            self.admission.nodes.calls(&lane.node) > 0
                || Direction::BOTH.into_iter().any(ended_meanwhile)
        };
        if flight.on_node > 1 && had_company() {
            flight.on_node
        } else {
            1
        }
    }

    fn failed(
        &mut self,
        id: CallId,
        flight: &Flight<K>,
        verdict: Verdict,
        now: Instant,
    ) -> Option<NextTry> {
        let (key, lane) = (&flight.key, &flight.spec.lane);
        let is_wanted = self.flights.is_wanted(id, key);
        let is_pending = verdict == Verdict::Aborted && flight.timeouts > 0;
        let may_be_at_work = is_pending || verdict == Verdict::TimedOut;
        let timeouts = flight.timeouts + u32::from(verdict == Verdict::TimedOut);
        // Each ABORTED shows that it is still at work, but a wedged volume must not keep a slot for ever.
        let longest = LINGERS_FOR * self.timeout;
        let until = flight.ticket.map(|ticket| match is_pending {
            true => (now + longest).min(ticket.at + 3 * longest),
            false => ticket.at + longest,
        });
        match until.filter(|until| now < *until && may_be_at_work && is_wanted) {
            Some(until) => self.flights.linger(id, timeouts, until),
            None => self.land(id, now),
        }
        let lingers = self.flights.lingers(id);

        let window = self.admission.window(lane.direction);
        let limit_is_proven =
            window.trust.has_proven_a_limit() || self.admission.nodes.has_proven_a_cap(&lane.node);
        let (blame, sign, if_alone) = if may_be_at_work {
            let age = flight.ticket.map(|it| now - it.at).unwrap_or_default();
            let due_in = window.usual_length().unwrap_or_default().mul_f64(0.8);
            let may_be_ours = match is_pending {
                true => age < LINGERS_FOR * self.timeout,
                false => timeouts == 1 && flight.had_company,
            };
            let blame = match lingers && may_be_ours {
                true => Blame::Pending(due_in.saturating_sub(age).min(self.timeout / 2)),
                false => Blame::Request,
            };
            (blame, Sign::None, IfAlone::Nothing)
        } else {
            self.lines.refused(lane);
            self.blame_refusal(flight, limit_is_proven)
        };

        let oldest = self.flights.counted(lane.direction).next();
        let all_fails = oldest.is_none_or(|(oldest, _)| oldest >= id);
        let is_crowded = flight.had_company && self.admission.is_busy(now);
        if let Some(ticket) = flight.ticket.filter(|_| verdict == Verdict::TimedOut) {
            self.admission.timed_out(lane.direction, ticket, now);
        }
        let window = self.admission.window_mut(lane.direction);
        if let Some(ticket) = flight.ticket.filter(|_| !may_be_at_work) {
            let in_streak = window.refused(ticket, sign, if_alone, now);
            // One refusal on a node may be a broken volume.
            let node_refuses = limit_is_proven || self.lines.lane(lane).refusals > 1;
            let shows_a_limit = in_streak
                || (blame == Blame::Node && node_refuses)
                || (ticket.at_floor && sign != Sign::None);
            // If nothing is taken, this may be a run of broken volumes, which the floor gets through.
            let is_believed = !all_fails || limit_is_proven;
            if shows_a_limit && is_believed && !self.retries.is_outage(lane.direction) {
                window.trust.hold(now);
            }
        }
        let detaches = self.lines.lane(&lane.towards(Direction::Detach));
        let may_be_full = verdict == Verdict::Exhausted && lane.direction == Direction::Attach;
        let failure = Failure {
            lane,
            blame,
            is_rejection: verdict == Verdict::Rejected,
            limit_is_proven,
            lingers,
            all_fails,
            is_crowded,
            node_full: may_be_full.then_some(detaches.succeeded_at > Some(flight.tried_at)),
        };
        let next_try = is_wanted.then(|| self.retries.failed(key, &failure, now));
        if self.retries.is_outage(lane.direction) && verdict != Verdict::TimedOut {
            window.outage_goes_on(now);
        }
        if sign == Sign::Refusal && blame != Blame::Node {
            self.admission.ask_for_room(lane.direction);
        }
        next_try
    }

    /// The narrowest overlap that may be the cause gets the blame, and is narrowed.
    fn blame_refusal(
        &mut self,
        flight: &Flight<K>,
        limit_is_proven: bool,
    ) -> (Blame, Sign, IfAlone) {
        let Flight { key, spec, .. } = flight;
        let (window, failures) = (
            self.admission.window(spec.lane.direction),
            self.retries.failures(key),
        );
        // Until a limit has shown, a volume's further failures are its own.
        let is_sign = failures == 0 || limit_is_proven || window.is_refusing();
        let sign = if is_sign { Sign::Refusal } else { Sign::None };
        let if_alone = if failures == 1 {
            IfAlone::Broken
        } else {
            IfAlone::Chance
        };

        // A depth that other nodes take is suspect only where refusals keep coming.
        let (trust, nodes, node) = (window.trust, &mut self.admission.nodes, &spec.lane.node);
        let is_untried = nodes.is_untried(flight.on_node.max(nodes.calls(node) + 1));
        let refusals = self.lines.lane(&spec.lane).refusals;
        let suspects_node =
            refusals >= trust.streak() || (is_untried && refusals > trust.extra_streak());
        if !flight.had_company {
            (Blame::Request, Sign::None, IfAlone::Nothing)
        } else if self.retries.is_broken(key, limit_is_proven) {
            (Blame::Request, sign, if_alone)
        } else if spec.multi_node && self.volumes.overlap.narrow(&spec.handle, flight.on_volume) {
            (Blame::Volume, Sign::None, IfAlone::Nothing)
        } else if self.retries.blame(key) == Some(Blame::Node) && !limit_is_proven {
            nodes.acquit(node);
            (Blame::Request, sign, if_alone)
        } else if suspects_node && nodes.narrow(node, flight.on_node) {
            (
                Blame::Node,
                sign,
                if is_untried {
                    IfAlone::Nothing
                } else {
                    if_alone
                },
            )
        } else {
            (Blame::Load, sign, if_alone)
        }
    }

    /// A quick success that overtook overdue calls shows that the driver itself has room. One in the other
    /// direction does not tell how long this one's calls usually take.
    fn find_hung_before(
        &mut self,
        success: CallId,
        direction: Direction,
        is_own: bool,
        now: Instant,
    ) {
        let window = self.admission.window(direction);
        let overdue = match window.usual_length() {
            None if !is_own => self.timeout / 2,
            _ if window.has_slowed() => self.overdue_after(direction).max(self.timeout),
            _ => self.overdue_after(direction),
        };
        loop {
            let oldest = self.flights.counted(direction).next();
            let is_overdue =
                |flight: &Flight<K>| flight.ticket.is_some_and(|it| now >= it.at + overdue);
            let Some((id, flight)) = oldest.filter(|(id, it)| *id < success && is_overdue(it))
            else {
                return;
            };
            if self.flights.lingers(id) {
                self.land(id, now);
                continue;
            }
            let (lane, is_silent) = (flight.spec.lane.clone(), now >= flight.tried_at + overdue);
            self.flights.discount(id);
            self.admission.window_mut(direction).leave(now);
            self.found_hung |= is_silent;
            let succeeded_at = self.lines.lane(&lane).succeeded_at;
            if is_silent && succeeded_at.is_none_or(|at| at + overdue <= now) {
                self.lines.fell_sick(&lane);
            }
        }
    }
}
