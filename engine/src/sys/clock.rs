//! The monotonic clock as a plain number, which takes a fifth of the work of an `Instant`.

use std::time::Instant;

use crate::time::{Nanos, Time, nanos};

/// Counts from when it was made.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    origin: Instant,
    first: Nanos,
}

#[inline]
fn read() -> Nanos {
    // SAFETY: it is a C struct of integers, for which zero is valid.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live `timespec`. This clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as Nanos * 1_000_000_000 + time.tv_nsec as Nanos
}

impl Clock {
    pub fn new() -> Clock {
        // In this order, no deadline seems to come before its time.
        let origin = Instant::now();
        Clock { origin, first: read() }
    }

    #[inline]
    pub fn now(self) -> Time {
        Time(read().saturating_sub(self.first))
    }

    #[inline]
    pub fn time_of(self, instant: Instant) -> Time {
        Time(nanos(instant.saturating_duration_since(self.origin)))
    }
}
