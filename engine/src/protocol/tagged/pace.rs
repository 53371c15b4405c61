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
/// A brisk receiver takes a whole backlog within this, while a blocked sender sends nothing.
const DRAINING: Nanos = 200 * PERIOD;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Announcing,
    Waiting,
    /// No credit has come since a wait was given up. Messages that nobody receives may hold it all.
    InVain,
}

#[derive(Default)]
pub(super) struct Pace {
    mode: Mode,
    period_ends: Time,
    /// These two are about the current period.
    taken: u8,
    was_blocked: bool,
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
        if self.mode == Mode::InVain {
            self.mode = Mode::Announcing;
        }
    }

    pub fn waits_for_credit(&mut self, now: Time) -> bool {
        if now >= self.period_ends {
            let (late, is_brisk) = (now.since(self.period_ends), self.taken >= BRISK);
            let mode = match self.mode {
                Mode::Announcing if self.was_blocked && is_brisk && late < DRAINING => {
                    Mode::Waiting
                }
                Mode::Waiting if late >= PERIOD => Mode::Announcing,
                Mode::Waiting if !is_brisk => Mode::InVain,
                same => same,
            };
            *self = Pace { mode, period_ends: now + PERIOD, ..Pace::default() };
        }
        self.mode == Mode::Waiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it waits at this time, after a block and a brisk receiver.
    fn after_a_block(pace: &mut Pace, at: Nanos) -> bool {
        pace.on_blocked();
        (0..BRISK).for_each(|_| pace.on_reply());
        pace.waits_for_credit(Time(at))
    }

    #[test]
    fn an_old_block_or_an_old_wait_holds_nothing_back() {
        assert!(!after_a_block(&mut Pace::default(), DRAINING));
        let mut pace = Pace::default();
        assert!(after_a_block(&mut pace, 0));
        pace.on_credit();
        assert!(!pace.waits_for_credit(Time(2 * PERIOD)));
    }

    #[test]
    fn a_wait_in_vain_is_not_repeated_until_credit_has_come() {
        let mut pace = Pace::default();
        assert!(after_a_block(&mut pace, 0));
        assert!(!pace.waits_for_credit(Time(PERIOD)));
        assert!((2..5).all(|periods| !after_a_block(&mut pace, periods * PERIOD)));
        pace.on_credit();
        assert!(after_a_block(&mut pace, 5 * PERIOD));
    }
}
