//! How many datagrams may be in flight: the least of what NewReno allows (RFC 9002, counted in
//! datagrams) and what the receiver has granted.

use crate::wire::datagram::{FIRST_WINDOW, Grant, SHORT_WINDOW};

/// Enough that a loss is still shown by three later datagrams rather than by a timer.
const MINIMUM: usize = 4;

/// A window grows by one for at most so many acknowledged datagrams, as in Scalable TCP. A long one would
/// otherwise take thousands of round trips to recover from a loss.
const MOST_PER_STEP: usize = 64;

pub(super) struct Congestion {
    /// The lesser of the next two.
    allowed: usize,
    window: usize,
    granted: usize,
    granted_after_pause: usize,
    /// The window that keeps the path busy.
    pub ceiling: usize,
    slow_start_until: usize,
    acked_since_growth: usize,
    /// Datagrams up to this packet number left before the last reduction, and say nothing new.
    recovery_end: u64,
}

impl Congestion {
    /// Losses up to `recovery_end` are none of its business.
    pub fn new(recovery_end: u64) -> Congestion {
        Congestion {
            allowed: FIRST_WINDOW,
            window: FIRST_WINDOW,
            granted: Grant::FIRST.now(),
            granted_after_pause: Grant::FIRST.after_pause(),
            ceiling: SHORT_WINDOW,
            slow_start_until: usize::MAX,
            acked_since_growth: 0,
            recovery_end,
        }
    }

    #[allow(clippy::misnamed_getters, reason = "what a sender may use is capped by its grant")]
    pub fn window(&self) -> usize {
        self.allowed
    }

    fn set(&mut self, window: usize, granted: usize) {
        (self.window, self.granted, self.allowed) = (window, granted, window.min(granted));
    }

    pub fn on_grant(&mut self, grant: Grant, ceiling: usize) {
        (self.granted_after_pause, self.ceiling) = (grant.after_pause(), ceiling);
        self.set(self.window.min(ceiling), grant.now());
    }

    /// The receiver may have given this sender's share to others.
    pub fn on_pause(&mut self) {
        self.set(self.window, self.granted_after_pause);
    }

    /// An outage says nothing of congestion, so the window returns to where it was by slow start.
    pub fn on_outage_end(&mut self, newest_number: u64) {
        (self.slow_start_until, self.recovery_end) =
            (self.slow_start_until.max(self.window), newest_number);
        self.set(self.window.min(FIRST_WINDOW), self.granted);
    }

    /// `flying` is what was in flight when an acknowledgement came: a window that is not being used
    /// has not been shown to be safe, and does not grow.
    pub fn may_grow(&self, flying: usize) -> bool {
        2 * flying >= self.window && self.window < self.ceiling
    }

    pub fn on_acked(&mut self, number: u64, flying: usize) {
        if number <= self.recovery_end || !self.may_grow(flying) {
            return;
        }
        self.acked_since_growth += 1;
        if self.window < self.slow_start_until
            || self.acked_since_growth >= self.window.min(MOST_PER_STEP)
        {
            self.acked_since_growth = 0;
            self.set(self.window + 1, self.granted);
        }
    }

    pub fn on_lost(&mut self, number: u64, newest_number: u64) {
        if number > self.recovery_end {
            self.recovery_end = newest_number;
            self.set((self.allowed / 2).max(MINIMUM), self.granted);
            self.slow_start_until = self.window;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granted(window: usize) -> Congestion {
        let mut congestion = Congestion::new(0);
        congestion.on_grant(Grant::new(window, 40), SHORT_WINDOW);
        congestion
    }

    #[test]
    fn the_grant_bounds_the_window_and_decays_in_a_pause() {
        let mut congestion = granted(100);
        (1..1000).for_each(|number| congestion.on_acked(number, congestion.window()));
        assert_eq!(congestion.window(), 100);
        congestion.on_pause();
        assert_eq!(congestion.window(), 32);
    }

    #[test]
    fn losses_of_one_round_trip_halve_the_window_once() {
        let mut congestion = granted(1000);
        (1..=16).for_each(|number| congestion.on_acked(number, 16));
        assert_eq!(congestion.window(), 32);
        (17..=20).for_each(|number| congestion.on_lost(number, 48));
        assert_eq!(congestion.window(), 16);
        (49..=64).for_each(|number| congestion.on_acked(number, 16));
        assert_eq!(congestion.window(), 17);
    }

    #[test]
    fn an_unused_window_does_not_grow() {
        let mut congestion = granted(1000);
        (1..1000).for_each(|number| congestion.on_acked(number, 1));
        assert_eq!(congestion.window(), FIRST_WINDOW);
    }
}
