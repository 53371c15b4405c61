//! A caller's deadline on the callee's clock.
//!
//! A request says when it left, by its caller's clock. The quickest request so far gives the offset
//! between the two clocks, and from that follows how long any other has been waiting unread. Every
//! error in this makes a deadline later, so no call is dropped while its caller still waits.

use crate::time::Time;
use crate::wire::rpc::Timing;

/// Two clocks part by less than one in so many.
const DRIFT: u64 = 2048;

/// When a request arrived, by the peer's clock and by this one.
#[derive(Default)]
pub(super) struct PeerClock(Option<(u64, Time)>);

impl PeerClock {
    /// No request was waiting at `idle_at`, which corrects for a clock that has jumped.
    pub fn deadline(&mut self, timing: Timing, idle_at: Time, now: Time) -> Time {
        let arrival = self.0.map_or(now, |(sent_at, arrival)| {
            let later = timing.sent_at.saturating_sub(sent_at);
            (arrival + later.saturating_add(later / DRIFT)).max(idle_at).min(now)
        });
        self.0 = Some((timing.sent_at, arrival));
        arrival + timing.timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_spent_unread_counts_and_a_clock_that_has_stood_still_does_not() {
        let (mut clock, timing) =
            (PeerClock::default(), |sent_at| Timing { sent_at, timeout: 100 });
        assert_eq!(clock.deadline(timing(7000), Time(0), Time(10)), Time(110));
        assert_eq!(clock.deadline(timing(7020), Time(15), Time(500)), Time(130));
        assert_eq!(clock.deadline(timing(7030), Time(90_000), Time(90_005)), Time(90_100));
        assert_eq!(clock.deadline(timing(u64::MAX), Time(90_000), Time(90_010)), Time(90_110));
    }
}
