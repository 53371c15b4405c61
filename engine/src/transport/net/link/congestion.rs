//! How many datagrams may be in flight: NewReno, as in RFC 9002, counted in datagrams.

use crate::wire::datagram::{FIRST_WINDOW, WINDOW};

/// Enough that a loss is still shown by three later datagrams rather than by a timer.
const MINIMUM: usize = 4;

pub(super) struct Congestion {
    window: usize,
    slow_start_until: usize,
    acked_since_growth: usize,
    /// Datagrams up to this packet number left before the last reduction, and say nothing new.
    recovery_end: u64,
}

impl Congestion {
    pub fn new() -> Congestion {
        Congestion {
            window: FIRST_WINDOW,
            slow_start_until: WINDOW,
            acked_since_growth: 0,
            recovery_end: 0,
        }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// `flying` is what was in flight when an acknowledgement came: a window that is not being used
    /// has not been shown to be safe, and does not grow.
    pub fn may_grow(&self, flying: usize) -> bool {
        2 * flying >= self.window && self.window < WINDOW
    }

    pub fn on_acked(&mut self, number: u64, flying: usize) {
        if number <= self.recovery_end || !self.may_grow(flying) {
            return;
        }
        self.acked_since_growth += 1;
        if self.window < self.slow_start_until || self.acked_since_growth >= self.window {
            self.acked_since_growth = 0;
            self.window = (self.window + 1).min(WINDOW);
        }
    }

    pub fn on_lost(&mut self, number: u64, newest_number: u64) {
        if number > self.recovery_end {
            self.recovery_end = newest_number;
            self.window = (self.window / 2).max(MINIMUM);
            self.slow_start_until = self.window;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_of_one_round_trip_halve_the_window_once() {
        let mut congestion = Congestion::new();
        (1..=16).for_each(|number| congestion.on_acked(number, 16));
        assert_eq!(congestion.window(), 32);
        (17..=20).for_each(|number| congestion.on_lost(number, 48));
        assert_eq!(congestion.window(), 16);
        (49..=64).for_each(|number| congestion.on_acked(number, 16));
        assert_eq!(congestion.window(), 17);
    }

    #[test]
    fn an_unused_window_does_not_grow() {
        let mut congestion = Congestion::new();
        (1..1000).for_each(|number| congestion.on_acked(number, 1));
        assert_eq!(congestion.window(), FIRST_WINDOW);
    }
}
