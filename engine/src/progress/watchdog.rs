//! The watchdog: a timer that a core with traffic keeps restarting, so that its progress thread wakes only
//! once it has gone away.
//!
//! A thread that woke to look would take the core's CPU for tens of microseconds, and every rank of a
//! collective would wait for that. A restart is one system call.

use std::time::Duration;

use super::thread::TICK;
use crate::time::{MILLISECOND, Nanos, Time, nanos};

/// It is restarted after a [`TICK`], which leaves the core as long again to get round to that.
pub(super) const TIMEOUT: Duration = TICK.saturating_mul(2);
/// It is stopped after so long without traffic.
const QUIET: Nanos = 30 * MILLISECOND;
/// A core that makes so many operations between two restarts reads the clock only once in [`CLOCK_EVERY`].
const FREQUENT: u64 = 1024;
const CLOCK_EVERY: u64 = 128;

pub(super) struct Watchdog {
    /// When it is next restarted or stopped. Never, while it is stopped.
    due: Time,
    /// Since it was last due.
    has_traffic: bool,
    operations: u64,
    /// Whether the last period had few operations.
    were_rare: bool,
    quiet_at: Time,
}

impl Watchdog {
    /// The first pass starts it.
    pub fn new() -> Watchdog {
        let start = Time::default();
        Watchdog { due: start, has_traffic: true, operations: 0, were_rare: false, quiet_at: start }
    }

    /// For a core that has no progress thread.
    pub fn disable(&mut self) {
        self.due = Time::NEVER;
    }

    #[inline(always)]
    pub fn note_traffic(&mut self, has_any: bool) {
        self.has_traffic |= has_any;
    }

    #[inline(always)]
    pub fn is_due(&self, now: Time) -> bool {
        now >= self.due
    }

    /// Whether it is stopped, and has no reason to start.
    pub fn is_idle(&self) -> bool {
        self.due == Time::NEVER && !self.has_traffic
    }

    /// Whether the program computes between its operations, so that their number says little of the time.
    #[inline(always)]
    pub fn has_rare_operations(&self) -> bool {
        self.were_rare && self.operations < FREQUENT
    }

    /// Counts operations, and tells whether the clock should be read.
    #[inline(always)]
    pub fn count(&mut self, operations: u32) -> bool {
        let before = self.operations;
        self.operations += u64::from(operations);
        self.has_rare_operations() || self.operations / CLOCK_EVERY != before / CLOCK_EVERY
    }

    /// Begins the next period, and tells whether the timer is to run in it.
    pub fn renew(&mut self, now: Time) -> bool {
        if std::mem::take(&mut self.has_traffic) {
            self.quiet_at = now + QUIET;
        }
        let (runs, operations) = (now < self.quiet_at, std::mem::take(&mut self.operations));
        self.were_rare = runs && operations < FREQUENT;
        self.due = if runs { now + nanos(TICK) } else { Time::NEVER };
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_runs_until_there_has_been_no_traffic_for_30_ms() {
        let mut watchdog = Watchdog::new();
        let runs = [0, 7, 14, 29, 30].map(|at| watchdog.renew(Time(at * MILLISECOND)));
        assert_eq!((runs, watchdog.due), ([true, true, true, true, false], Time::NEVER));
        watchdog.note_traffic(true);
        assert!(watchdog.renew(Time(500 * MILLISECOND)));
        assert_eq!(watchdog.due, Time(507 * MILLISECOND));
    }

    #[test]
    fn only_rare_operations_each_read_the_clock() {
        let mut watchdog = Watchdog::new();
        let readings = [10, 128_000, 128_000, 10, 10].map(|operations| {
            watchdog.renew(Time::default());
            (0..operations).filter(|_| watchdog.count(1)).count()
        });
        assert_eq!(readings, [10, 1023 + 993, 1000, 0, 10]);
    }
}
