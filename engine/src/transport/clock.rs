//! The transport's clock, which it reads after a doorbell and not before.

use crate::sys;
use crate::time::Time;

pub(crate) enum Clock {
    System(sys::clock::Clock),
    #[cfg(test)]
    Simulated(super::net::driver::simulated::Switch),
}

impl Clock {
    #[inline(always)]
    pub fn now(&self) -> Time {
        match self {
            Clock::System(clock) => clock.now(),
            #[cfg(test)]
            Clock::Simulated(switch) => switch.wire().now,
        }
    }
}
