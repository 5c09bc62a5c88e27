//! One direction's window: what its calls have [`Earned`], under the [`Ceiling`] that refusals set.

use std::time::{Duration, Instant};

use super::{
    Floor, LONGEST_GAP, Reason,
    ceiling::Ceiling,
    earned::Earned,
    starts::{IfAlone, Sign, Starts, Ticket},
    trust::Trust,
};

/// With two call lengths, the quiet spell after which nothing learned is trusted.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// Any rate limit that is worth following has room again after this pause.
const LONG_PAUSE: Duration = Duration::from_secs(4);
/// Starts that are due closer together than a timer can tell go together.
const TIMER_SLACK: Duration = Duration::from_millis(2);

pub(crate) struct Window {
    floor: Floor,
    timeout: Duration,
    pub trust: Trust,
    pub(super) reason: (Reason, Instant),
    starts: Starts,
    /// A call's usual length in seconds, which outlives a cold start.
    usual: Option<f64>,
    earned: Earned,
    /// Calls that started before this ran under a load that has since been cut.
    slowed_at: Instant,
    /// The highest load that a success has vouched for.
    borne: f64,
    ceiling: Option<Ceiling>,
    /// Since the ceiling was last set, a refused call has succeeded.
    limit_is_real: bool,
    next_start: Instant,
    next_start_at_floor: Instant,
    /// When a call last succeeded: under load, and at all.
    used_at: Instant,
    succeeded_at: Option<Instant>,
}

impl Window {
    pub(super) fn new(floor: Floor, timeout: Duration, now: Instant) -> Self {
        Self {
            floor,
            timeout,
            trust: Trust::default(),
            reason: (Reason::Start, now),
            starts: Starts::new(now),
            usual: None,
            earned: Earned::new(floor.calls, timeout.as_secs_f64()),
            slowed_at: now,
            borne: 0.0,
            ceiling: None,
            limit_is_real: false,
            next_start: now,
            next_start_at_floor: now,
            used_at: now,
            succeeded_at: None,
        }
    }

    pub fn load(&self) -> usize {
        self.starts.load
    }

    pub fn size(&self) -> usize {
        let open = self.earned.size();
        let under = |ceiling: Ceiling| (ceiling.calls.round() as usize).min(open).max(1);
        self.ceiling.map_or(open, under)
    }

    pub(super) fn earned(&self) -> usize {
        self.earned.calls as usize
    }

    /// Lanes with no call in flight get a tenth more of what was earned, until a limit is met.
    pub(super) fn reserve(&self) -> usize {
        match self.has_met_a_limit() {
            true => 0,
            false => self.earned().saturating_sub(self.floor.calls) / 10,
        }
    }

    pub fn is_refusing(&self) -> bool {
        self.ceiling.is_some()
    }

    pub fn has_slowed(&self) -> bool {
        self.earned.has_slowed
    }

    fn has_met_a_limit(&self) -> bool {
        self.is_refusing() || self.has_slowed()
    }

    /// The most retries at once of calls that timed out. If work ends with its call, each is new load.
    pub fn resumes(&self) -> usize {
        match self.has_slowed() {
            true => self.size(),
            false => self.size().max(self.floor.calls),
        }
    }

    /// Starts a second. Under a ceiling they are spread over a call's length, which fits a rate limit.
    pub fn pace(&self) -> Option<f64> {
        Some((self.ceiling?.calls / self.usual?).max(LONGEST_GAP.as_secs_f64().recip()))
    }

    pub fn next_start(&self) -> Instant {
        self.next_start
    }

    pub(super) fn floor_calls(&self) -> usize {
        self.earned.floor()
    }

    /// `load` is that of both directions.
    pub(super) fn next_start_at_floor(&self, load: usize) -> Option<Instant> {
        let at = self.trust.held_until().max(Some(self.next_start_at_floor));
        at.filter(|_| load < self.floor_calls())
    }

    pub fn usual_length(&self) -> Option<Duration> {
        self.usual.map(Duration::from_secs_f64)
    }

    pub fn is_quick(&self, took: Duration) -> bool {
        self.earned.is_quick(took.as_secs_f64())
    }

    pub(super) fn is_busy(&self, now: Instant) -> bool {
        self.succeeded_at.is_some_and(|at| self.is_recent(at, now))
    }

    pub(super) fn is_stale(&self, now: Instant) -> bool {
        self.load() < self.floor.calls && !self.is_recent(self.used_at, now)
    }

    fn is_recent(&self, at: Instant, now: Instant) -> bool {
        now <= at + STALE_AFTER + 2 * self.usual_length().unwrap_or_default()
    }

    pub(super) fn start_cold(&mut self, now: Instant) {
        let old = std::mem::replace(self, Self::new(self.floor, self.timeout, now));
        (self.starts, self.usual) = (old.starts, old.usual);
        self.starts.forget();
    }

    /// Takes over what the other direction has earned, unless this one's calls are much longer.
    pub(super) fn inherit(&mut self, other: &Self, now: Instant) {
        let is_alike = self.usual.unwrap_or(1.0) <= 2.0 * other.usual.unwrap_or_default();
        let is_open = !self.has_met_a_limit() && !other.has_met_a_limit();
        let proven = other.earned.calls.min(2.0 * other.borne);
        if is_alike && is_open && self.load() == 0 && proven > self.size() as f64 {
            (self.earned.calls, self.reason) = (proven, (Reason::Headroom, now));
        }
    }

    /// `floor_gap` is what this start would have cost the Go sidecar.
    pub fn start(&mut self, at_floor: bool, floor_gap: Duration, now: Instant) -> Ticket {
        let ticket = self.starts.start(at_floor, self.borne == 0.0, now);
        let earliest = now.checked_sub(TIMER_SLACK).unwrap_or(now);
        self.next_start = self.next_start.clamp(earliest, now) + self.gap();
        self.next_start_at_floor = now + floor_gap;
        ticket
    }

    /// The call no longer counts as load.
    pub fn leave(&mut self, now: Instant) {
        self.starts.leave(now);
    }

    /// `beside` is the other direction's load.
    pub(super) fn succeeded(
        &mut self,
        call: Ticket,
        beside: usize,
        work_waits: bool,
        now: Instant,
    ) {
        let size = self.size();
        self.succeeded_at = Some(now);
        if work_waits || self.is_refusing() || 4 * call.load > size {
            self.used_at = now;
        }
        self.weigh_refusal_before(call);
        self.trust.succeeded(call.at_floor);
        self.starts.succeeded();
        if self.starts.is_news(call) {
            self.raise_ceiling(work_waits);
        }

        let sample = self.starts.sample(call, beside, now);
        self.borne = self.borne.max(sample.proven_load());
        self.usual = Some((self.usual).map_or(sample.took, |it| it + (sample.took - it) / 8.0));
        if call.at >= self.slowed_at && self.earned.succeeded(sample) {
            (self.slowed_at, self.reason) = (now, (Reason::Queueing, now));
        } else if self.size() > size && !self.is_refusing() {
            self.reason = (Reason::Headroom, now);
        }
    }

    pub(super) fn timed_out(&mut self, call: Ticket, beside: usize, now: Instant) {
        let sample = self.starts.sample(call, beside, now);
        if call.at >= self.slowed_at && self.earned.timed_out(sample) {
            (self.slowed_at, self.reason) = (now, (Reason::Overload, now));
        }
    }

    /// If the other direction has just begun to measure its base again, this one does too.
    pub(super) fn measure_with(&mut self, other: &Self, now: Instant) {
        let has_begun = other.earned.is_measuring && other.slowed_at == now;
        if has_begun && self.earned.measure_too(self.load()) {
            self.slowed_at = now;
        }
    }

    /// A call has succeeded after so many refusals. `to_node`: they were put down to its node.
    pub fn relented(&mut self, refusals: u32, to_node: bool) {
        self.trust.succeeded_after(refusals);
        self.limit_is_real |= !to_node;
    }

    /// Gives whether it was one of a streak.
    pub fn refused(&mut self, call: Ticket, sign: Sign, if_alone: IfAlone, now: Instant) -> bool {
        let tests_a_hold = call.at_floor && self.trust.allows_a_hold();
        let was_within_limits = self.starts.is_news(call) && !call.at_floor;
        let opens_a_run = was_within_limits && !self.starts.follows_a_refusal(call);
        if sign == Sign::Refusal && (tests_a_hold || opens_a_run) {
            self.trust.refused(call.at_floor);
        }
        let in_streak = (self.starts).refused(call, sign, if_alone, self.trust.streak(), now);
        let had_room = call.load <= self.size() && self.starts.since_taken(call.at) >= LONG_PAUSE;
        if had_room && if_alone != IfAlone::Nothing && (in_streak || call.load == 1) {
            self.trust.failed_anyway(false);
        }
        if in_streak {
            self.set_ceiling(call, now);
        } else if !tests_a_hold {
            // The next call goes at once, and shows whether the back end is full.
            self.next_start = self.next_start.min(now);
        }
        in_streak
    }

    /// The other direction was refused under this load. They may share a quota, so the larger yields.
    pub(super) fn make_room(&mut self, other_load: usize) {
        let load = self.load() as f64;
        if let Some(it) = &mut self.ceiling
            && it.calls.min(load) > other_load as f64 + 2.0
        {
            it.calls = it.calls.min(load) - 1.0;
        }
    }

    /// A driver that dies may first refuse all its calls, which says nothing of the back end.
    pub(super) fn driver_returned(&mut self, now: Instant) {
        (self.ceiling, self.trust, self.next_start) = (None, Trust::default(), now);
    }

    pub fn outage_goes_on(&mut self, now: Instant) {
        self.reason = (Reason::Outage, now);
    }

    /// Refusals during an outage said nothing of a limit.
    pub fn outage_ended(&mut self, now: Instant) {
        if self.reason.0 == Reason::Outage {
            self.start_cold(now);
        }
    }

    /// The time from one start to the next. A load that is new to the back end comes over a quarter
    /// of a call's length, so that it stops soon after a refusal, and a driver's death tells what it bears.
    fn gap(&self) -> Duration {
        let is_new = self.load() >= (self.borne as usize).max(self.floor.calls);
        let base = self.earned.base().filter(|_| is_new);
        let ramp = base.map(|length| 4.0 * self.size() as f64 / length);
        let pace = self.pace().or(ramp);
        pace.map_or(Duration::ZERO, |pace| Duration::from_secs_f64(pace.recip()))
    }

    /// A call that is taken right after a refusal shows that the back end had room for that one too.
    fn weigh_refusal_before(&mut self, call: Ticket) {
        let before = self.starts.refusal_just_before(call);
        if before != IfAlone::Nothing {
            self.trust.failed_anyway(before == IfAlone::Broken);
            if self.trust.blames_volumes() && self.ceiling.take().is_some() {
                self.limit_is_real = false;
            }
        }
    }

    /// It goes to what the back end holds, or to what its rate would keep in flight. The pause before
    /// the next start doubles for as long as no call is taken.
    fn set_ceiling(&mut self, call: Ticket, now: Instant) {
        let held = self.load().max(1) as f64;
        let by_rate = self.starts.rate(now).zip(self.usual);
        let carried = by_rate.map_or(held, |(rate, length)| (rate * length).min(held + 0.25));
        let share = if self.starts.is_news(call) { 0.95 } else { 1.0 };
        // A call that went past the ceiling says nothing against it, and the floor's pace measures the rate.
        let ceiling = self.ceiling.filter(|_| !call.at_floor);
        let calls = ceiling.map_or(carried, |it| carried.min(share * it.calls));
        let is_hit_anew = self.ceiling.is_none_or(|it| !it.is_untried);
        let is_real = is_hit_anew && std::mem::take(&mut self.limit_is_real);
        self.ceiling = Some(Ceiling::new(calls, self.ceiling, is_real));
        self.starts.cut();
        self.reason = (Reason::Overload, now);

        let pause = match (self.load(), self.usual) {
            // With no call to go by, only the floor starts any.
            (0, None) => LONGEST_GAP,
            (load, _) if load >= self.size() => Duration::ZERO,
            _ => self.gap().max(self.starts.since_taken(now)),
        };
        self.next_start = now + pause.min(LONGEST_GAP);
    }

    fn raise_ceiling(&mut self, work_waits: bool) {
        if let Some(it) = &mut self.ceiling {
            it.is_untried = false;
            if work_waits {
                it.raise();
            }
        }
        let open = self.earned.calls.max(self.floor.calls as f64);
        self.ceiling
            .take_if(|it| !it.is_proven() && it.calls >= open);
    }
}
