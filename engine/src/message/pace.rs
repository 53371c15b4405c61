//! Whether a small send without credit waits for some, instead of being announced.
//!
//! An announced message costs its receiver a round trip. A sender that outruns its receiver would
//! replace each announcement as it is taken, and the two would never be quick again. So a sender
//! that has had to wait for its receiver anyway sends only against credit, for as long as that
//! receiver keeps taking messages briskly. Once it does not, announcing goes on, since it may be
//! waiting for a later message.

use crate::time::{MILLISECOND, Nanos, Time};

/// It outlasts a scheduler's time slice.
const PERIOD: Nanos = 10 * MILLISECOND;
/// Messages taken in a period. To a slower receiver, a round trip makes little difference.
const BRISK: u8 = 100;

#[derive(Default)]
pub(super) struct Pace {
    period_ends: Time,
    /// These two are about the current period.
    taken: u8,
    was_blocked: bool,
    waits: bool,
}

impl Pace {
    /// A send cannot even be announced, or its call cannot return.
    pub fn on_blocked(&mut self) {
        self.was_blocked = true;
    }

    pub fn on_reply(&mut self) {
        self.taken = self.taken.saturating_add(1);
    }

    pub fn on_credit(&mut self) {
        self.taken = BRISK;
    }

    pub fn waits_for_credit(&mut self, now: Time) -> bool {
        if now >= self.period_ends {
            let waits = (self.waits || self.was_blocked) && self.taken >= BRISK;
            *self = Pace { period_ends: now + PERIOD, waits, ..Pace::default() };
        }
        self.waits
    }
}
