//! The round-trip estimate and the time-outs that follow from it, after RFC 9002.

use super::ACK_DELAY;
use crate::time::{MICROSECOND, MILLISECOND, Nanos};

/// Assumed until the first sample. Long for a cluster, but a wrong guess costs only a probe.
const INITIAL: Nanos = MILLISECOND;
/// Below this, differences are the noise of polling and interrupts.
const GRANULARITY: Nanos = 20 * MICROSECOND;
/// Longer pauses than this are a peer's work, and the probes' back-off makes them cheap.
const MAX_PROBE_MARGIN: Nanos = 2 * MILLISECOND;
/// The number of round trips over which the probe margin fades to about a third.
const PROBE_MARGIN_DECAY: Nanos = 256;

pub(super) struct Rtt {
    smoothed: Nanos,
    variation: Nanos,
    latest: Nanos,
    /// The shortest round trip seen, with nothing taken off.
    shortest: Option<Nanos>,
    /// The shortest of those whose ends were both seen as they happened.
    path: Option<Nanos>,
    /// Added to the probe time-out where probes turn out to be needless. A peer's pauses are far
    /// longer and rarer than the variation allows for.
    probe_margin: Nanos,
}

impl Rtt {
    pub fn new() -> Rtt {
        Rtt {
            smoothed: INITIAL,
            variation: INITIAL / 2,
            latest: INITIAL,
            shortest: None,
            path: None,
            probe_margin: 0,
        }
    }

    /// `waited` is the part of `elapsed` that the peer says it caused. Unless it `is_exact`, the trip
    /// may have taken longer.
    pub fn sample(&mut self, elapsed: Nanos, waited: Nanos, is_exact: bool) {
        if is_exact && waited <= 4 * ACK_DELAY {
            self.path = Some(self.path.map_or(elapsed, |path| path.min(elapsed)));
        }
        self.probe_margin -= self.probe_margin.div_ceil(PROBE_MARGIN_DECAY);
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

    pub fn estimate(&self) -> Option<Nanos> {
        self.shortest.map(|_| self.smoothed)
    }

    /// What the path takes with no queue on it. Zero before the first sample.
    pub fn shortest(&self) -> Nanos {
        self.path.unwrap_or(0)
    }

    /// How long an acknowledgement may take before a probe goes out.
    pub fn probe_timeout(&self) -> Nanos {
        self.smoothed + (4 * self.variation).max(GRANULARITY) + ACK_DELAY + self.probe_margin
    }

    /// Learns from the answer to a probe. One that was `needless` had already arrived.
    pub fn on_probe_answered(&mut self, needless: bool) {
        self.probe_margin = match needless {
            true => (self.probe_margin + self.probe_timeout() / 2).min(MAX_PROBE_MARGIN),
            false => self.probe_margin / 4,
        };
    }

    /// The age at which a datagram that a later one has overtaken counts as lost.
    pub fn loss_delay(&self) -> Nanos {
        (self.smoothed.max(self.latest) * 9 / 8).max(GRANULARITY)
    }
}
