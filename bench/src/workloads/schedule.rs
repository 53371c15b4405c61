//! When the calls of an open loop fall due, and when the loop ends. Times are in nanoseconds from
//! its start.

use std::time::Duration;

use crate::Error;
use crate::plan::Length;

/// Overdue calls are worked off for so many times the run's length, and at least for so long.
const OVERRUN: u32 = 10;
const MIN_OVERRUN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    /// Calls a second.
    pub rate: f64,
    pub length: Length,
    /// A warm-up is not reported, so it may drop the calls that are overdue when its time ends.
    pub is_warmup: bool,
}

impl Schedule {
    pub fn due(&self, call: u64) -> u64 {
        (call as f64 * 1e9 / self.rate) as u64
    }

    /// Whether no call is left to start, after `started` of them. Every call that falls due within
    /// the run's length is made, however late: the latest are the tail that is being measured.
    pub fn is_over(&self, started: u64, now: u64) -> Result<bool, Error> {
        let total = match self.length {
            Length::Iterations(total) => return Ok(started == total),
            Length::Time(_) if started == 0 => return Ok(false),
            Length::Time(total) => total,
        };
        let [due, now] = [self.due(started), now].map(Duration::from_nanos);
        if due >= total || (self.is_warmup && now >= total) {
            return Ok(true);
        }
        let overrun = total.saturating_mul(OVERRUN).max(MIN_OVERRUN);
        if now.saturating_sub(total) <= overrun {
            return Ok(false);
        }
        Err(Error::Unsuitable(format!(
            "calls were still overdue {overrun:?} after the run's end: {:.0} a second were made; \
             lower --rate, or give --iters",
            started as f64 / now.as_secs_f64()
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const RUN: Schedule =
        Schedule { rate: 1000.0, length: Length::Time(Duration::from_secs(2)), is_warmup: false };

    #[test]
    fn calls_that_are_overdue_at_the_end_are_made_except_in_a_warmup() {
        assert!(!RUN.is_over(1999, 3 * SECOND).unwrap());
        assert!(RUN.is_over(2000, 3 * SECOND).unwrap());
        assert!(Schedule { is_warmup: true, ..RUN }.is_over(1500, 3 * SECOND).unwrap());
    }

    #[test]
    fn a_rate_far_beyond_reach_is_an_error() {
        assert!(!RUN.is_over(230, 22 * SECOND).unwrap());
        let message = RUN.is_over(230, 23 * SECOND).unwrap_err().to_string();
        assert!(message.contains("overdue 20s after the run's end: 10 a second"), "{message}");
    }
}
