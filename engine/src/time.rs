//! Time as the step functions see it: a number that their caller passes in.

use std::ops::Add;
use std::time::Duration;

/// A span of time in nanoseconds.
pub(crate) type Nanos = u64;

pub(crate) const MICROSECOND: Nanos = 1_000;
pub(crate) const MILLISECOND: Nanos = 1_000_000;

/// Nanoseconds since the core was made, or since the simulation began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub Nanos);

impl Time {
    /// The deadline of a timer that is not running.
    pub const NEVER: Time = Time(Nanos::MAX);

    pub fn since(self, earlier: Time) -> Nanos {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Nanos> for Time {
    type Output = Time;

    fn add(self, span: Nanos) -> Time {
        Time(self.0.saturating_add(span))
    }
}

pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
