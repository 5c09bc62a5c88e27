//! Calls to the driver: joins the lines, the rule of admission and the retries.
//!
//! Push a key when it needs a call, start what [`Calls::next`] gives, and report each end to
//! [`Calls::finish`], which says when to push it again. [`Calls::next_woken`] cuts such a wait short.
//!
//! A call that is overdue while a later one succeeds hangs on its node, not in the driver, and stops
//! counting against the window. If overdue calls fill the window, a *scout* goes past it to find that
//! out. An explicit cap counts every open call.

mod ends;

use std::{
    hash::Hash,
    time::{Duration, Instant},
};

pub(crate) use self::ends::Verdict;
use super::{
    CallSpec, Lane, Settings,
    admission::{Admission, Limits, MAX_CALLS},
    flights::{CallId, Flight, Flights},
    lines::{IDLE, Line, Lines, SICK},
    retries::Retries,
    turns::Rank,
    volumes::Volumes,
};
use crate::model::Direction;

/// A driver that hangs altogether gets at most this many scouts within one timeout.
const SCOUTS_PER_TIMEOUT: u32 = 15;

/// How a call got its slot.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Window,
    /// Past the learned limits, as the Go sidecar's would have gone.
    Floor,
    Scout,
}

struct Turn {
    lane: Lane,
    line: Line,
    way: Way,
}

pub(crate) struct Calls<K> {
    cap: Option<usize>,
    timeout: Duration,
    lines: Lines<K>,
    admission: Admission,
    volumes: Volumes<K>,
    flights: Flights<K>,
    retries: Retries<K>,
    last_start: Option<(Instant, K)>,
    last_direction: Direction,
    /// Calls were just found to hang, so a scout need not wait.
    found_hung: bool,
    /// When a call that only time holds back may go.
    blocked_until: Option<Instant>,
}

impl<K: Ord + Hash + Clone> Calls<K> {
    pub fn new(settings: Settings, now: Instant) -> Self {
        Self {
            cap: settings.cap.map(usize::from),
            timeout: settings.timeout,
            lines: Lines::default(),
            admission: Admission::new(&settings, now),
            volumes: Volumes::default(),
            flights: Flights::default(),
            retries: Retries::new(settings.retry_start, settings.retry_max),
            last_start: None,
            last_direction: Direction::Detach,
            found_hung: false,
            blocked_until: None,
        }
    }

    pub fn limits(&self, now: Instant) -> Limits {
        self.admission.limits(self.cap.unwrap_or(MAX_CALLS), now)
    }

    pub fn in_flight(&self) -> usize {
        Direction::BOTH.map(|it| self.flights.open(it)).iter().sum()
    }

    /// Whether calls wait for `--worker-threads`.
    pub fn is_capped(&self) -> bool {
        let is_full = |cap| self.in_flight() + 2 * (cap / 10) >= cap;
        self.has_waiting() && self.cap.is_some_and(is_full)
    }

    /// A key that already waits for the same call keeps its place.
    pub fn push(&mut self, key: &K, spec: CallSpec, now: Instant) {
        if self.lines.get(key) == Some(&spec) {
            return;
        }
        let lingering = self
            .flights
            .lingering_for(key)
            .and_then(|id| self.flights.get(id));
        let line = match self.retries.blame(key) {
            _ if lingering.is_some_and(|flight| flight.spec == spec) => Line::Resume,
            _ if spec.is_repair => Line::Repair,
            Some(_) => Line::Retry,
            None => {
                self.refresh(spec.lane.direction, now);
                Line::First
            }
        };
        self.lines.push(key, spec, line, now);
    }

    /// It needs no call for now.
    pub fn remove(&mut self, key: &K) {
        self.lines.remove(key);
    }

    /// Its work is over. A call that is open still has to be finished.
    pub fn forget(&mut self, key: &K, now: Instant) {
        self.lines.remove(key);
        self.retries.forget(key);
        if let Some(id) = self.flights.lingering_for(key) {
            self.land(id, now);
        }
        self.flights.forget(key);
    }

    /// The next call to make. It holds its slot and its volume until [`Self::finish`].
    pub fn next(&mut self, now: Instant) -> Option<(K, CallId, CallSpec)> {
        while let Some(id) = self.flights.next_expired(now) {
            self.land(id, now);
        }
        loop {
            let turn = self.next_turn(now)?;
            let Lane { node, direction } = &turn.lane;
            let is_exempt = turn.way == Way::Floor || turn.line == Line::Resume;
            if !is_exempt && !self.admission.node_has_room(*direction, node) {
                self.lines.park(&turn.lane, turn.line);
                continue;
            }
            let key = self.lines.pop(&turn.lane, turn.line)?;
            if let Some(on_volume) = self.volumes.take(&key, self.lines.get(&key)?) {
                let spec = self.lines.remove(&key)?;
                let id = self.start(&key, &spec, &turn, on_volume, now);
                return Some((key, id, spec));
            }
        }
    }

    /// A key whose wait for its retry is over early.
    pub fn next_woken(&mut self, now: Instant) -> Option<K> {
        self.retries.next_woken(now)
    }

    /// When to ask [`Self::next`] and [`Self::next_woken`] again, once both have given nothing.
    pub fn wake_at(&self) -> Option<Instant> {
        let times = [
            self.blocked_until,
            self.flights.wake_at(),
            self.retries.wake_at(),
        ];
        times.into_iter().flatten().min()
    }

    /// The calls in flight, and those that timed out and keep their slots.
    #[cfg(test)]
    pub fn slots_taken(&self) -> usize {
        self.flights.count()
    }

    pub fn driver_left(&mut self, now: Instant) {
        let last_start = self.last_start.as_ref().map(|(at, _)| *at);
        self.admission.crashes.note_load(self.flights.count(), now);
        self.admission.crashes.driver_left(last_start, now);
        // To the next process their retries are new load, which must stay under the ceiling.
        while let Some(id) = self.flights.any_lingering() {
            self.land(id, now);
        }
    }

    pub fn driver_returned(&mut self, now: Instant) {
        self.admission.driver_returned(now);
    }

    /// Forgets what has not been needed since the last time.
    pub fn prune(&mut self, now: Instant) {
        self.lines.prune();
        self.admission.nodes.prune();
        self.volumes.overlap.prune();
        for direction in Direction::BOTH {
            self.refresh(direction, now);
        }
    }

    fn has_waiting(&self) -> bool {
        Direction::BOTH.iter().any(|it| self.lines.has_waiting(*it))
    }

    fn refresh(&mut self, direction: Direction, now: Instant) {
        if !self.lines.has_waiting(direction) && !self.retries.is_outage(direction) {
            self.admission.refresh(direction, !self.has_waiting(), now);
        }
    }

    /// The direction with fewer calls in flight comes first; equals alternate.
    fn next_turn(&mut self, now: Instant) -> Option<Turn> {
        let mut directions = Direction::BOTH;
        directions.sort_by_key(|&it| (self.flights.open(it), it == self.last_direction));
        self.found_hung &= self.has_waiting();
        let ceiling = self.admission.crashes.ceiling(now);
        let may_add_load = ceiling.is_none_or(|most| self.flights.count() < most);
        self.blocked_until = None;
        for direction in directions {
            for way in [Way::Window, Way::Scout, Way::Floor] {
                match self.turn_by(way, direction, may_add_load, now) {
                    Some((at, lane, line)) if at <= now => {
                        return Some(Turn {
                            lane: lane.clone(),
                            line,
                            way,
                        });
                    }
                    Some((at, ..)) => {
                        self.blocked_until = Some(at.min(self.blocked_until.unwrap_or(at)))
                    }
                    None => {}
                }
            }
        }
        None
    }

    /// Whose turn it is by this way, and from when.
    fn turn_by(
        &self,
        way: Way,
        direction: Direction,
        may_add_load: bool,
        now: Instant,
    ) -> Option<(Instant, &Lane, Line)> {
        let paced = self.admission.window(direction).next_start();
        match way {
            _ if !self.lines.has_waiting(direction) => None,
            Way::Window => {
                let has_room = |lane: &Lane, line, rank| {
                    (may_add_load || line == Line::Resume) && self.has_room(lane, line, rank)
                };
                let (lane, line) = self.lines.pick(direction, has_room)?;
                Some((if line == Line::Resume { now } else { paced }, lane, line))
            }
            _ if !may_add_load => None,
            Way::Scout if self.admission.has_slot(direction, true) => None,
            Way::Scout => {
                let (at, lane, line) = self.scout(direction, now)?;
                Some((at.max(paced), lane, line))
            }
            Way::Floor => {
                let at = self.admission.next_start_at_floor(direction)?;
                let has_room = |lane: &Lane| self.fits_cap(lane, 1);
                let (lane, line) = self.lines.pick_even_if_parked(direction, has_room)?;
                Some((at, lane, line))
            }
        }
    }

    fn has_room(&self, lane: &Lane, line: Line, rank: Rank) -> bool {
        let window = self.admission.window(lane.direction);
        if rank >= SICK {
            let of_the_sick = self.flights.count() - self.admission.load();
            let most = 2 * window.size().max(self.admission.floor.calls);
            return self.lines.trials < most && self.fits_cap(lane, of_the_sick);
        }
        let has_slot = match line {
            Line::Resume => {
                window.load() - self.flights.lingering(lane.direction) < window.resumes()
            }
            _ => self.admission.has_slot(lane.direction, rank == IDLE),
        };
        has_slot && self.fits_cap(lane, rank)
    }

    /// Shares of the cap keep room for the other direction, for other nodes and for idle lanes. The
    /// sick share one `in_lane` figure, so that together they cannot take the idle lanes' room.
    fn fits_cap(&self, lane: &Lane, in_lane: usize) -> bool {
        let cap = self.cap.unwrap_or(MAX_CALLS);
        let (tenth, total) = (cap / 10, self.in_flight());
        let for_idle_lanes = if in_lane > 0 { tenth } else { 0 };
        let in_lane = |direction| self.lines.lane(&lane.towards(direction)).in_flight;
        let on_node = || Direction::BOTH.map(in_lane).iter().sum::<usize>();
        total + for_idle_lanes < cap
            && self.flights.open(lane.direction) + for_idle_lanes + tenth < cap
            && (total + 2 * tenth < cap || on_node() + 2 * tenth < cap)
    }

    /// The newest idle lane, as older ones may be more of the sick, and when it may go.
    fn scout(&self, direction: Direction, now: Instant) -> Option<(Instant, &Lane, Line)> {
        let has_room = |lane: &Lane| self.fits_cap(lane, 0);
        let (lane, line, since) = self.lines.newest_idle(direction, has_room)?;
        let (_, newest) = self.flights.counted(direction).next_back()?;
        let (started, overdue) = (newest.ticket?.at, self.overdue_after(direction));
        let window = self.admission.window(direction);
        let shortest = self.timeout / SCOUTS_PER_TIMEOUT;
        let scouts = window.load().saturating_sub(self.admission.floor.calls);
        // While no call has ended, those in flight may just be long. Only new work then gets a few.
        let gap = match (line, window.usual_length()) {
            (Line::First, Some(_)) => shortest,
            (Line::First, None) if since >= started + overdue && scouts < 2 => {
                shortest * (1 + 3 * scouts as u32)
            }
            _ => self.timeout / 2,
        };
        // The longer nothing comes back, the likelier it is that the back end is buried.
        let (_, oldest) = self.flights.counted(direction).next()?;
        let silence = if since > started {
            Duration::ZERO
        } else {
            started - oldest.ticket?.at
        };
        let at = if self.found_hung {
            now
        } else {
            started + overdue.max(gap).max(silence)
        };
        Some((at, lane, line))
    }

    /// The age past which a call is out of the ordinary.
    fn overdue_after(&self, direction: Direction) -> Duration {
        let usual = self.admission.window(direction).usual_length();
        (4 * usual.unwrap_or_default()).max(Duration::from_secs(1))
    }

    fn start(
        &mut self,
        key: &K,
        spec: &CallSpec,
        turn: &Turn,
        on_volume: usize,
        now: Instant,
    ) -> CallId {
        let Turn { lane, line, way } = turn;
        let last_start = self.last_start.replace((now, key.clone()));
        self.last_direction = lane.direction;
        self.found_hung &= *way != Way::Scout;
        self.retries.stop_waiting_for_room(key, &lane.node);
        if let Some(id) = self.flights.lingering_for(key) {
            if *line == Line::Resume {
                self.flights.resume(id, now);
                self.lines.started(lane, None);
                return id;
            }
            self.land(id, now);
        }
        let trial = Some(*line).filter(|_| self.lines.lane(lane).is_sick);
        self.lines.started(lane, trial);
        let is_close =
            |(at, last): (Instant, K)| last != *key && now < at + self.admission.floor.gap;
        let had_company = self.flights.count() > 0
            || last_start.is_some_and(is_close)
            || self.admission.window(lane.direction).is_refusing();
        let floor_gap = self.floor_gap(key, turn);
        let window = self.admission.window_mut(lane.direction);
        let ticket = trial
            .is_none()
            .then(|| window.start(*way == Way::Floor, floor_gap, now));
        self.flights.insert(Flight {
            key: key.clone(),
            spec: spec.clone(),
            ticket,
            trial,
            tried_at: now,
            timeouts: 0,
            on_node: self.admission.nodes.enter(&lane.node),
            on_volume,
            in_all: self.flights.count() + 1,
            had_company,
        })
    }

    /// The directions share the floor's pace. A retry costs the Go sidecar fewer requests, and never
    /// goes before a first try.
    fn floor_gap(&self, key: &K, Turn { lane, line, .. }: &Turn) -> Duration {
        let overtakes = *line == Line::Retry && self.lines.has_first_tries(lane.direction);
        let is_cheap = overtakes || self.retries.tries(key) > 1;
        let directions = 1 + u32::from(self.lines.has_waiting(lane.direction.other()));
        self.admission.floor.gap * directions / if is_cheap { 5 } else { 1 }
    }

    /// Frees a flight's slot.
    fn land(&mut self, id: CallId, now: Instant) {
        let lingered = self.flights.lingers(id);
        let Some(Flight {
            key, spec, ticket, ..
        }) = self.flights.remove(id)
        else {
            return;
        };
        if ticket.is_some() {
            self.admission.window_mut(spec.lane.direction).leave(now);
        }
        self.admission.nodes.leave(&spec.lane.node);
        self.lines.unpark(&spec.lane);
        // Its retry now needs a slot like any other.
        if lingered && let Some(waiting) = self.lines.remove(&key) {
            self.push(&key, waiting, now);
        }
    }
}
