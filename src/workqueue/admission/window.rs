//! One direction's window: what its successes have earned, under the ceiling that harm has set.

use std::time::{Duration, Instant};

use super::{
    Floor, LONGEST_GAP, MAX_CALLS, Reason,
    lengths::Lengths,
    starts::{IfAlone, Sign, Starts, Ticket},
    trust::Trust,
};

/// The most that a round multiplies the window by, and the horizon in call lengths.
const GROWTH: f64 = 4.0;
/// Calls that take this many times as long as under light load are queueing.
const SLOW: f64 = 1.4;
/// The step of a ceiling that keeps being hit.
const SMALLEST_STEP: f64 = 0.01;
/// A round has at least this many calls, so that a small window is not probed at every call.
const SHORTEST_ROUND: f64 = 8.0;
/// With two call lengths, the quiet spell after which nothing learned is trusted.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// Starts that are due closer together than a timer can tell go together.
const TIMER_SLACK: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
struct Ceiling {
    /// Under a rate limit with short calls, this is less than one.
    calls: f64,
    /// Refusals set it, so starts are spread over a call's length, which also fits a rate limit.
    is_paced: bool,
    /// The share by which it rises in a round. At 1, no limit is proven.
    step: f64,
    /// No call that started under it has succeeded yet.
    is_untried: bool,
    set_at: Instant,
}

pub(crate) struct Window {
    floor: Floor,
    timeout: Duration,
    pub trust: Trust,
    pub(super) reason: (Reason, Instant),
    starts: Starts,
    lengths: Lengths,
    /// A call's usual length in seconds, which outlives a cold start.
    usual: Option<f64>,
    earned: f64,
    /// The highest load that a success has vouched for.
    borne: f64,
    /// The highest load that counts as light.
    light: f64,
    ceiling: Option<Ceiling>,
    /// Since the last cut, something has shown that the limit is real.
    limit_is_real: bool,
    next_start: Instant,
    next_start_at_floor: Instant,
    /// When a call last succeeded under load.
    used_at: Instant,
}

impl Window {
    pub(super) fn new(floor: Floor, timeout: Duration, now: Instant) -> Self {
        Self {
            floor,
            timeout,
            trust: Trust::default(),
            reason: (Reason::Start, now),
            starts: Starts::new(now),
            lengths: Lengths::default(),
            usual: None,
            earned: 0.0,
            borne: 0.0,
            light: floor.calls as f64,
            ceiling: None,
            limit_is_real: false,
            next_start: now,
            next_start_at_floor: now,
            used_at: now,
        }
    }

    pub fn load(&self) -> usize {
        self.starts.load
    }

    pub fn size(&self) -> usize {
        let open = self.earned().max(self.floor.calls);
        let under = |ceiling: Ceiling| (ceiling.calls.round() as usize).clamp(1, open);
        self.ceiling.map_or(open, under)
    }

    pub(super) fn earned(&self) -> usize {
        self.earned as usize
    }

    /// Lanes with no call in flight get a tenth more of what was earned, until a limit is met.
    pub(super) fn reserve(&self) -> usize {
        match self.ceiling {
            None => self.earned().saturating_sub(self.floor.calls) / 10,
            Some(_) => 0,
        }
    }

    /// Whether refusals have set a ceiling.
    pub fn is_refusing(&self) -> bool {
        self.ceiling.is_some_and(|ceiling| ceiling.is_paced)
    }

    /// Whether slowness has.
    pub fn is_buried(&self) -> bool {
        self.ceiling.is_some_and(|ceiling| !ceiling.is_paced)
    }

    /// The most retries at once of calls that timed out. If work ends with its call, each is new load.
    pub fn resumes(&self) -> usize {
        self.size().max(if self.is_buried() {
            1
        } else {
            self.floor.calls
        })
    }

    /// Starts a second, if they are limited.
    pub fn pace(&self) -> Option<f64> {
        let ceiling = self.ceiling.filter(|ceiling| ceiling.is_paced)?;
        Some((ceiling.calls / self.usual?).max(LONGEST_GAP.as_secs_f64().recip()))
    }

    pub fn next_start(&self) -> Instant {
        self.next_start
    }

    /// A timeout frees a worker of the Go sidecar, so it has more long calls at work than workers.
    pub(super) fn next_start_at_floor(&self, load: usize) -> Option<Instant> {
        let timeouts = self.lengths.base().unwrap_or_default() / self.timeout.as_secs_f64();
        let calls = self.floor.calls as f64 * timeouts.clamp(1.0, GROWTH);
        let at = self.trust.held_until().max(Some(self.next_start_at_floor));
        at.filter(|_| load < calls as usize)
    }

    pub fn usual_length(&self) -> Option<Duration> {
        self.usual.map(Duration::from_secs_f64)
    }

    /// Whether so many timeouts of one call are far more than it takes under light load.
    pub fn is_overdue_after(&self, timeouts: u32) -> bool {
        let timeout = self.timeout.as_secs_f64();
        f64::from(timeouts) * timeout > 3.0 * self.lengths.base().unwrap_or(timeout / 2.0)
    }

    pub(super) fn is_busy(&self, now: Instant) -> bool {
        now <= self.used_at + STALE_AFTER + 2 * self.usual_length().unwrap_or_default()
    }

    pub(super) fn is_stale(&self, now: Instant) -> bool {
        self.load() < self.floor.calls && !self.is_busy(now)
    }

    pub(super) fn start_cold(&mut self, now: Instant) {
        let old = std::mem::replace(self, Self::new(self.floor, self.timeout, now));
        (self.starts, self.usual) = (old.starts, old.usual);
        self.starts.forget();
    }

    /// Takes over what the other direction has earned, unless this one's calls are much longer.
    pub(super) fn inherit(&mut self, other: &Self, now: Instant) {
        let is_alike = self.usual.unwrap_or(1.0) <= 2.0 * other.usual.unwrap_or_default();
        let proven = other.earned.min(2.0 * other.borne);
        let is_gain = proven > self.earned.max(self.floor.calls as f64);
        if is_alike && is_gain && self.load() == 0 && self.ceiling.or(other.ceiling).is_none() {
            (self.earned, self.reason) = (proven, (Reason::Headroom, now));
        }
    }

    /// `floor_gap` is what this start would have cost the Go sidecar.
    pub fn start(&mut self, at_floor: bool, floor_gap: Duration, now: Instant) -> Ticket {
        let is_first = self.lengths.base().is_none();
        let ticket = self.starts.start(at_floor, is_first, now);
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
    pub fn succeeded(&mut self, call: Ticket, beside: usize, work_waits: bool, now: Instant) {
        let (size, is_news) = (self.size(), self.starts.is_news(call));
        if work_waits || self.ceiling.is_some() || 4 * call.load > size {
            self.used_at = now;
        }
        self.weigh_success(call);
        let took = (now - call.at).as_secs_f64().max(0.001);
        let mean_load = self.starts.succeeded(call, took);
        let successes = self.starts.successes_since(call);
        // Calls that were about to be refused were no load, and one quick call proves little.
        let proven = (call.load as f64).min(1.25 * mean_load.min(successes));
        self.borne = self.borne.max(proven);
        if self.is_buried() && !is_news && self.lengths.recent().is_none() && self.usual.is_some() {
            // It ran under the load that was cut, and says nothing of the new one.
            return;
        }
        let together = mean_load + beside as f64;
        let is_light = together <= self.light + 0.5;
        let load = mean_load.min(call.load as f64);
        let timed_out = took > self.timeout.as_secs_f64()
            && self.lengths.base().is_some_and(|base| took > 3.0 * base);
        self.lengths
            .add(took, load, (is_light && !timed_out) || call.in_first_round);
        self.usual = self.lengths.recent();
        let length = self.usual.unwrap_or(took);

        let is_slow = !is_light && self.lengths.slowdown() > SLOW;
        self.earned = match is_slow {
            false => (self.earned).max(self.earned_by(proven, length.max(took), together)),
            true if self.lengths.has_fallen() => SLOW * self.lengths.carried(),
            true => self.earned_by(self.lengths.load(), length, together),
        };
        if is_slow {
            self.trust.hold(now + Duration::from_secs_f64(2.0 * length));
        }
        if is_slow && self.lengths.has_surely_fallen() {
            return self.thrashes(mean_load, together, now);
        }
        if is_news {
            self.raise_ceiling(work_waits);
        }
        if self.size() != size && self.ceiling.is_none() {
            let reason = if is_slow {
                Reason::Queueing
            } else {
                Reason::Headroom
            };
            self.reason = (reason, now);
        }
    }

    /// A call has succeeded after so many failures. `to_node`: they were put down to its node.
    pub fn relented(&mut self, failures: u32, to_node: bool) {
        self.trust.succeeded_after(failures);
        self.limit_is_real |= !to_node;
    }

    /// Gives whether it was one of a streak.
    pub fn failed(&mut self, call: Ticket, sign: Sign, if_alone: IfAlone, now: Instant) -> bool {
        let is_refusal = sign == Sign::Refusal;
        let was_within_limits = self.starts.is_news(call) && !call.at_floor;
        let tests_a_hold = call.at_floor && self.trust.allows_a_hold();
        if is_refusal && (was_within_limits || tests_a_hold) {
            self.trust.refused();
        }
        match self.starts.failed(call, sign, self.trust.streak()) {
            Some(excess) if is_refusal => {
                if excess > 0 && was_within_limits && self.gap() > self.floor.gap {
                    self.trust.failed_anyway(false);
                }
                self.refuses(call, excess, now);
            }
            Some(_) => self.times_out(call, now),
            None if tests_a_hold || sign == Sign::Timeout => return false,
            None => {
                // The next call goes at once, and shows whether the back end is full.
                self.next_start = self.next_start.min(now);
                self.starts.mark_lone(call, if_alone);
                return false;
            }
        }
        true
    }

    /// Something under the floor has shown a limit, so the floor gives way for a while.
    pub fn hold(&mut self, sign: Sign, now: Instant) {
        match sign {
            Sign::Timeout => self.trust.hold(now + 2 * self.timeout),
            _ => self.trust.hold_after_a_refusal(now),
        }
    }

    /// A driver that dies may first refuse all its calls, which says nothing of the back end.
    pub(super) fn driver_returned(&mut self, now: Instant) {
        self.ceiling.take_if(|ceiling| ceiling.is_paced);
        (self.trust, self.next_start) = (Trust::default(), now);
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

    /// The time from one start to the next. A load that is new to the back end comes gradually, so
    /// that it stops soon after the first refusal, and a driver's death tells what it bears.
    fn gap(&self) -> Duration {
        let is_new = self.load() >= (self.borne as usize).max(self.floor.calls);
        let base = self.lengths.base().filter(|_| is_new);
        let ramp = base.map(|length| GROWTH * self.size() as f64 / length);
        let pace = self.pace().or(ramp);
        pace.map_or(Duration::ZERO, |pace| Duration::from_secs_f64(pace.recip()))
    }

    /// The window that calls of this length under this load vouch for. The first steps are the
    /// smallest, above all where the Go sidecar would keep its workers busy and is hard to beat.
    fn earned_by(&self, load: f64, length: f64, together: f64) -> f64 {
        let floor = self.floor.calls as f64;
        let fills_the_floor = self.lengths.unqueued() > floor * self.floor.gap.as_secs_f64();
        let step = match fills_the_floor && together < 1.25 * floor {
            true => 0.5,
            false => (0.6 + load / floor / 1.5).clamp(1.0, GROWTH - 1.0),
        };
        let horizon = self.lengths.horizon(GROWTH, self.timeout.as_secs_f64());
        let calls = (load * horizon / length).min(load + (load * step).max(2.0));
        calls.min(MAX_CALLS as f64)
    }

    /// A success right after a lone failure shows that the back end had room for that call too.
    fn weigh_success(&mut self, call: Ticket) {
        let before = self.starts.lone_failure_before(call);
        if before != IfAlone::Nothing {
            self.trust.failed_anyway(before == IfAlone::Broken);
            if self.trust.blames_volumes() && self.ceiling.take_if(|it| it.is_paced).is_some() {
                self.limit_is_real = false;
            }
        }
        self.trust.succeeded(call.at_floor);
    }

    /// The ceiling goes to what the back end holds, or to what its rate would keep in flight. Each
    /// further refusal doubles the pause before the next start.
    fn refuses(&mut self, call: Ticket, excess: usize, now: Instant) {
        let held = self.load().max(1) as f64;
        let by_rate = self.starts.rate(now).zip(self.usual);
        let carried = by_rate.map_or(held, |(rate, length)| (rate * length).min(held + 0.25));
        let share = if self.starts.is_news(call) { 0.95 } else { 1.0 };
        // A call that went past the ceiling says nothing against it, and the floor's pace measures the rate.
        let ceiling = self.ceiling.filter(|it| !(call.at_floor && it.is_paced));
        let calls = ceiling.map_or(carried, |it| carried.min(share * it.calls));
        self.cut(calls, true, Reason::Overload, now);
        let pause = match (self.load(), self.usual) {
            // With no call to go by, only the floor starts any.
            (0, None) => LONGEST_GAP,
            (load, _) if load >= self.size() => Duration::ZERO,
            _ => self.gap() * (1 << excess.min(10)),
        };
        self.next_start = now + pause.min(LONGEST_GAP);
    }

    /// The ceiling goes to half the load, or of what finished meanwhile, and under the floor only once
    /// retries time out too.
    fn times_out(&mut self, call: Ticket, now: Instant) {
        let is_recent = |ceiling: Ceiling| now < ceiling.set_at + self.timeout;
        if !self.starts.is_news(call) && self.ceiling.is_some_and(is_recent) {
            return;
        }
        let (load, floor) = (
            call.load.max(self.load() + 1) as f64,
            self.floor.calls as f64,
        );
        let ceiling = self.ceiling.map_or(load, |it| it.calls);
        let is_above = ceiling.min(load) > floor + 1.0;
        let least = if is_above || now < call.at + 2 * self.timeout {
            floor
        } else {
            1.0
        };
        self.limit_is_real |= is_above;
        let finished = Some(self.starts.successes_since(call)).filter(|it| *it > 0.0);
        let calls = (0.5 * load.min(finished.unwrap_or(load)))
            .min(0.7 * ceiling)
            .max(least);
        self.cut(calls, false, Reason::Overload, now);
    }

    /// The ceiling goes between the load and what the back end carried under it.
    fn thrashes(&mut self, own_load: f64, together: f64, now: Instant) {
        let mut calls = together / self.lengths.slowdown().sqrt();
        self.lengths.forget_recent();
        // It may have been thrashing under what passed for a light load, so measure a lighter one.
        let measures = calls < 1.2 * self.light;
        if measures {
            self.light = (calls.max(self.light) / 3.0).max(1.0);
            self.lengths.forget_base();
            calls = self.light;
        }
        self.limit_is_real = true;
        self.cut(
            (calls * own_load / together).max(1.0),
            false,
            Reason::Queueing,
            now,
        );
        if let Some(ceiling) = self.ceiling.as_mut().filter(|_| measures) {
            ceiling.step = 0.5;
        }
    }

    /// Only a limit that is real makes the step smaller, and only once for each spell of cuts.
    fn cut(&mut self, calls: f64, is_paced: bool, reason: Reason, now: Instant) {
        let mut step = self.ceiling.map_or(1.0, |ceiling| ceiling.step);
        if self.ceiling.is_none_or(|it| !it.is_untried) && std::mem::take(&mut self.limit_is_real) {
            step = (step / 8.0).max(SMALLEST_STEP);
        }
        self.ceiling = Some(Ceiling {
            calls,
            is_paced,
            step,
            is_untried: true,
            set_at: now,
        });
        self.starts.cut();
        self.reason = (reason, now);
    }

    fn raise_ceiling(&mut self, work_waits: bool) {
        let Some(it) = &mut self.ceiling else {
            return;
        };
        it.is_untried = false;
        if work_waits && it.step >= 1.0 {
            it.calls += it.calls.min(1.0);
        } else if work_waits {
            let round = it.calls.max(SHORTEST_ROUND);
            it.calls *= 1.0 + it.step / round;
            it.step = (it.step * round.recip().exp2()).min(1.0);
        }
        if it.step >= 1.0 && it.calls >= self.earned.max(self.floor.calls as f64) {
            self.ceiling = None;
        }
    }
}
