//! Whether refusals come from a limit of the back end, or from volumes that are broken.
//!
//! A limit takes at a retry what it refused, and is cured by keeping within it. A broken volume fails
//! between calls that succeed, and fails again.

use std::time::{Duration, Instant};

/// Failures in a row that show a full back end.
const STREAK: usize = 3;
const RELENTED: [i32; 2] = [-4, 8];
/// A balance lies between these, and each unit of it buys this long a hold.
const BALANCE: [f64; 2] = [-4.0, 16.0];
const HOLD_PER_UNIT: Duration = Duration::from_millis(1250);
const LONGEST_HOLD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Trust {
    /// Two for each refused call that then succeeded, less one for each that failed again between
    /// successes. A back end with a limit may have broken volumes too.
    relented: i32,
    /// Successes less refusals within the learned limits. Only a positive one allows a hold.
    balance: f64,
    held_until: Option<Instant>,
}

impl Default for Trust {
    fn default() -> Self {
        Self {
            relented: 0,
            // Enough for a short hold after the first streak.
            balance: 2.0 * STREAK as f64,
            held_until: None,
        }
    }
}

impl Trust {
    pub fn has_proven_a_limit(&self) -> bool {
        self.relented > 0
    }

    pub fn blames_volumes(&self) -> bool {
        self.relented < 0
    }

    /// Failures in a row that show a full back end. Among many broken volumes, it takes more.
    pub fn streak(&self) -> usize {
        STREAK + self.extra_streak()
    }

    pub fn extra_streak(&self) -> usize {
        2 * self.relented.min(0).unsigned_abs() as usize
    }

    /// Until when the floor gives way to the learned limits.
    pub(super) fn held_until(&self) -> Option<Instant> {
        self.held_until.filter(|_| self.allows_a_hold())
    }

    pub(super) fn allows_a_hold(&self) -> bool {
        self.balance > 0.0
    }

    /// Something under the floor has shown a limit, so the floor gives way for a while.
    pub fn hold(&mut self, now: Instant) {
        let time = HOLD_PER_UNIT.mul_f64(self.balance.max(0.0));
        self.held_until = self.held_until.max(Some(now + time.min(LONGEST_HOLD)));
    }

    /// A success past the learned limits says little for them.
    pub(super) fn succeeded(&mut self, at_floor: bool) {
        self.add(if at_floor { 0.25 } else { 1.0 });
    }

    /// No broken volume succeeds after a failure, and chance seldom explains a whole streak of them.
    pub(super) fn succeeded_after(&mut self, failures: u32) {
        self.relented = match failures as usize {
            STREAK.. => RELENTED[1],
            _ => (self.relented + 2).min(RELENTED[1]),
        };
    }

    /// A refusal within the learned limits speaks against them. One past them is to be expected.
    pub(super) fn refused(&mut self, at_floor: bool) {
        self.add(if at_floor { -0.5 } else { -2.0 });
    }

    /// A call failed though the back end had room, or after a long pause.
    pub(super) fn failed_anyway(&mut self, at_its_retry: bool) {
        self.add(-8.0);
        self.relented = (self.relented - i32::from(at_its_retry)).max(RELENTED[0]);
    }

    fn add(&mut self, units: f64) {
        self.balance = (self.balance + units).clamp(BALANCE[0], BALANCE[1]);
    }
}
