//! One direction's latest calls, in the order of their starts, and the load that they make.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::earned::Sample;

/// How far a streak is followed each way.
const REACH: usize = 64;

/// A call that starts within this time of a refusal meets the same back end.
const AT_ONCE: Duration = Duration::from_millis(20);

/// What was noted when a call started.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub at: Instant,
    /// It went past the learned limits, as the floor allows.
    pub at_floor: bool,
    /// Calls in flight, itself included.
    pub(super) load: usize,
    /// Nothing had succeeded since the cold start.
    in_first_round: bool,
    number: u64,
    call_seconds: f64,
    successes: u64,
}

/// What a failure says of the back end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sign {
    None,
    Refusal,
}

/// What a refusal says if the next call is taken.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfAlone {
    Nothing,
    /// Calls fail for other reasons than load.
    Chance,
    /// It was the first retry, so its volume is broken.
    Broken,
}

struct Start {
    at: Instant,
    load: usize,
    failed: Option<Sign>,
    failed_at: Instant,
    if_alone: IfAlone,
}

pub(super) struct Starts {
    /// The last one has the number `started - 1`.
    latest: VecDeque<Start>,
    started: u64,
    successes: u64,
    /// The number of the first start after the last cut.
    cut_at: u64,
    pub load: usize,
    /// The integral of the load up to this time, which gives each call its mean load.
    call_seconds: (f64, Instant),
}

impl Starts {
    pub fn new(now: Instant) -> Self {
        Self {
            latest: VecDeque::new(),
            started: 0,
            successes: 0,
            cut_at: 0,
            load: 0,
            call_seconds: (0.0, now),
        }
    }

    pub fn start(&mut self, at_floor: bool, in_first_round: bool, now: Instant) -> Ticket {
        self.set_load(self.load + 1, now);
        let too_old = self.latest.len().saturating_sub(2 * self.load + REACH / 2);
        self.latest.drain(..too_old.min(2));
        self.latest.push_back(Start {
            at: now,
            load: self.load,
            failed: None,
            failed_at: now,
            if_alone: IfAlone::Nothing,
        });
        self.started += 1;
        Ticket {
            at: now,
            at_floor,
            load: self.load,
            in_first_round,
            number: self.started - 1,
            call_seconds: self.call_seconds.0,
            successes: self.successes,
        }
    }

    pub fn leave(&mut self, now: Instant) {
        self.set_load(self.load - 1, now);
    }

    /// Calls that have started so far ran under another limit.
    pub fn cut(&mut self) {
        self.cut_at = self.started;
    }

    pub fn forget(&mut self) {
        self.latest.clear();
        self.cut();
    }

    /// Whether it started after the last cut.
    pub fn is_news(&self, call: Ticket) -> bool {
        call.number >= self.cut_at
    }

    pub fn succeeded(&mut self) {
        self.successes += 1;
    }

    /// `beside` is the other direction's load.
    pub fn sample(&self, call: Ticket, beside: usize, now: Instant) -> Sample {
        let took = (now - call.at).as_secs_f64().max(0.001);
        let load = ((self.call_seconds_at(now) - call.call_seconds) / took).max(1.0);
        Sample {
            took,
            load,
            together: load + beside as f64,
            at_start: call.load as f64,
            finished: (self.successes - call.successes) as f64,
            is_first: call.in_first_round,
        }
    }

    /// What the call that started just before this one says, now that this one was taken.
    pub fn refusal_just_before(&self, call: Ticket) -> IfAlone {
        let was_alike = |it: &&Start| call.at <= it.failed_at + AT_ONCE && call.load >= it.load;
        let before = self.before(call).filter(was_alike);
        before.map_or(IfAlone::Nothing, |it| it.if_alone)
    }

    pub fn follows_a_refusal(&self, call: Ticket) -> bool {
        self.before(call).is_some_and(|it| it.failed.is_some())
    }

    /// Gives whether the refused starts around this one make a `streak` of signs.
    pub fn refused(
        &mut self,
        call: Ticket,
        sign: Sign,
        if_alone: IfAlone,
        streak: usize,
        now: Instant,
    ) -> bool {
        let Some(place) = self.place(call) else {
            return false;
        };
        let start = &mut self.latest[place];
        (start.failed, start.failed_at, start.if_alone) = (Some(sign), now, if_alone);
        // Under a quota, the calls that fill freed slots succeed between those that are one too many.
        let since_cut = call.number.saturating_sub(self.cut_at) as usize;
        let at_this_load = self.run(place, since_cut.min(REACH), call.load);
        sign != Sign::None && self.run(place, REACH, 0).max(at_this_load) >= streak
    }

    /// The time from the last start that was not refused.
    pub fn since_taken(&self, now: Instant) -> Duration {
        let taken = self.latest.iter().rev().find(|it| it.failed.is_none());
        let at = taken.or(self.latest.front()).map_or(now, |it| it.at);
        now.saturating_duration_since(at)
    }

    /// Calls a second that the back end took, of the latest.
    pub fn rate(&self, now: Instant) -> Option<f64> {
        let mut latest = self.latest.iter().rev().take(16 + self.load);
        let taken = latest.clone().filter(|it| it.failed.is_none()).count();
        let since = latest.next_back().filter(|oldest| oldest.at < now)?.at;
        Some((taken as f64 + 0.5) / (now - since).as_secs_f64())
    }

    /// The signs in the unbroken run of failures around a place, among starts under this load or more.
    fn run(&self, place: usize, back: usize, load: usize) -> usize {
        let counts = |start: &&Start| start.load >= load;
        let earlier = self.latest.range(..place).rev().take(back).filter(counts);
        let later = self.latest.range(place..).take(REACH).filter(counts);
        let failed = |start: &Start| start.failed;
        let run = earlier.map_while(failed).chain(later.map_while(failed));
        run.filter(|sign| *sign != Sign::None).count()
    }

    fn before(&self, call: Ticket) -> Option<&Start> {
        self.latest.get(self.place(call)?.checked_sub(1)?)
    }

    fn place(&self, call: Ticket) -> Option<usize> {
        let age = (self.started - call.number) as usize;
        self.latest.len().checked_sub(age)
    }

    fn set_load(&mut self, load: usize, now: Instant) {
        (self.call_seconds, self.load) = ((self.call_seconds_at(now), now), load);
    }

    fn call_seconds_at(&self, now: Instant) -> f64 {
        let (sum, until) = self.call_seconds;
        sum + self.load as f64 * (now - until).as_secs_f64()
    }
}
