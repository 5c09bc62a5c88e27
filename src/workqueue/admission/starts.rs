//! One direction's latest calls, in the order of their starts, and the load that they make.

use std::{collections::VecDeque, time::Instant};

/// How far a streak is followed each way.
const REACH: usize = 64;

/// What was noted when a call started.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub at: Instant,
    /// It went past the learned limits, as the floor allows.
    pub at_floor: bool,
    /// Calls in flight, itself included.
    pub(super) load: usize,
    /// Nothing had succeeded since the cold start.
    pub(super) in_first_round: bool,
    number: u64,
    call_seconds: f64,
    successes: u64,
}

/// What a failure says of the back end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sign {
    None,
    Refusal,
    Timeout,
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
    /// Set if it failed in no streak.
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

    /// Gives its mean load.
    pub fn succeeded(&mut self, call: Ticket, took: f64) -> f64 {
        self.successes += 1;
        ((self.call_seconds.0 - call.call_seconds) / took).max(1.0)
    }

    pub fn successes_since(&self, call: Ticket) -> f64 {
        (self.successes - call.successes) as f64
    }

    /// What the call that started just before this one says, now that this one was taken.
    pub fn lone_failure_before(&self, call: Ticket) -> IfAlone {
        let previous = self.place(call).and_then(|place| place.checked_sub(1));
        previous.map_or(IfAlone::Nothing, |place| self.latest[place].if_alone)
    }

    /// Gives by how many signs the failed starts around this one exceed a `streak`, if they make one.
    pub fn failed(&mut self, call: Ticket, sign: Sign, streak: usize) -> Option<usize> {
        let place = self.place(call)?;
        self.latest[place].failed = Some(sign);
        // Under a quota, the calls that fill freed slots succeed between those that are one too many.
        let since_cut = call.number.saturating_sub(self.cut_at) as usize;
        let at_this_load = self.run(place, since_cut.min(REACH), call.load);
        let signs = self.run(place, REACH, 0).max(at_this_load.min(streak));
        signs.checked_sub(streak).filter(|_| sign != Sign::None)
    }

    pub fn mark_lone(&mut self, call: Ticket, if_alone: IfAlone) {
        if let Some(place) = self.place(call) {
            self.latest[place].if_alone = if_alone;
        }
    }

    /// Calls a second that the back end took, of the latest.
    pub fn rate(&self, now: Instant) -> Option<f64> {
        let mut latest = self.latest.iter().rev().take(16 + self.load);
        let taken = latest.clone().filter(|it| it.failed.is_none()).count();
        let since = latest.next_back().filter(|oldest| oldest.at < now)?.at;
        Some((taken + 1) as f64 / (now - since).as_secs_f64())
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

    fn place(&self, call: Ticket) -> Option<usize> {
        let age = (self.started - call.number) as usize;
        self.latest.len().checked_sub(age)
    }

    fn set_load(&mut self, load: usize, now: Instant) {
        let (sum, until) = self.call_seconds;
        self.call_seconds = (sum + self.load as f64 * (now - until).as_secs_f64(), now);
        self.load = load;
    }
}
