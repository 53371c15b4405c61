//! The round-trip estimate and the time-outs that follow from it, after RFC 9002.

use super::ACK_DELAY;
use crate::time::{MICROSECOND, MILLISECOND, Nanos};

/// Assumed until the first sample. Long for a cluster, but a wrong guess costs only a probe.
const INITIAL: Nanos = MILLISECOND;
/// Below this, differences are the noise of polling and interrupts.
const GRANULARITY: Nanos = 20 * MICROSECOND;

pub(super) struct Rtt {
    smoothed: Nanos,
    variation: Nanos,
    latest: Nanos,
    /// The shortest round trip seen, with nothing taken off.
    shortest: Option<Nanos>,
}

impl Rtt {
    pub fn new() -> Rtt {
        Rtt { smoothed: INITIAL, variation: INITIAL / 2, latest: INITIAL, shortest: None }
    }

    /// `waited` is the part of `elapsed` that the peer says it caused.
    pub fn sample(&mut self, elapsed: Nanos, waited: Nanos) {
        let shortest = self.shortest.map_or(elapsed, |shortest| shortest.min(elapsed));
        // After an absence the peer overstates its share, so do not believe an impossible trip.
        self.latest = elapsed.saturating_sub(waited).max(shortest.min(self.smoothed));
        if self.shortest.replace(shortest).is_none() {
            (self.smoothed, self.variation) = (self.latest, self.latest / 2);
        } else {
            self.variation = (3 * self.variation + self.smoothed.abs_diff(self.latest)) / 4;
            self.smoothed = (7 * self.smoothed + self.latest) / 8;
        }
    }

    /// How long an acknowledgement may take before a probe goes out.
    pub fn probe_timeout(&self) -> Nanos {
        self.smoothed + (4 * self.variation).max(GRANULARITY) + ACK_DELAY
    }

    /// The age at which a datagram that a later one has overtaken counts as lost.
    pub fn loss_delay(&self) -> Nanos {
        (self.smoothed.max(self.latest) * 9 / 8).max(GRANULARITY)
    }
}
