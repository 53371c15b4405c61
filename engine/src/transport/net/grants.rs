//! Sharing a core's receive ring among those that send to it.
//!
//! A datagram that finds the ring full is dropped without a word, even on a lossless network. So each
//! acknowledgement grants its sender a window: the ring, divided by the senders that have streamed lately.

use super::connection::Connection;
use super::driver::Driver;
use crate::names::FabricKind;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::wire::datagram::{Grant, SHORT_WINDOW};

/// A sender counts for the period in which it streams, and for the next. A period lasts at least so long,
/// and until its senders have had so many acknowledgements each: they may be short of CPUs.
const SHORTEST_PERIOD: Nanos = 2 * MILLISECOND;
const ACKS_EACH: usize = 4;
const LONGEST_PERIOD: Nanos = 100 * MILLISECOND;

#[derive(Default)]
pub(super) struct Grants {
    period: u32,
    started: Time,
    /// The senders of the last period that have not been seen in this one, and those of this one.
    senders: [usize; 2],
    acks: usize,
}

impl Grants {
    /// Settles what a link's next acknowledgement grants. `driver` has its datagrams, and `links` is how
    /// many the network has.
    #[inline(never)]
    pub fn renew(
        &mut self,
        connection: &mut Connection,
        driver: &mut dyn Driver,
        links: usize,
        now: Time,
    ) {
        let mut streamed_in = connection.streamed_in;
        let Some(link) = connection.link() else { return };
        let is_new = link.receiver.is_streaming() && self.count(&mut streamed_in, now);
        let senders = (self.senders[0] + self.senders[1]).max(1);
        let others = links.saturating_sub(senders);
        let wanted = if others > 0 { 4 } else { 2 } * senders * link.longest_window();
        let capacity = driver.receive_capacity(
            link.sizes().0[0],
            if link.receiver.is_at_full_rate() { wanted } else { 0 },
        );
        // A quarter of the ring may be waiting to be posted again. The others may start at any moment.
        let after_pause = Grant::new(0, capacity / 2 / links).after_pause();
        let shared = capacity * 3 / 4 - (others * after_pause).min(capacity / 2);
        // A socket's buffer does not grow with a long path, on which most of a window is on the wire.
        let window = match driver.properties().kind {
            FabricKind::Udp if senders == 1 => usize::MAX,
            FabricKind::Udp => (shared + link.longest_window() - SHORT_WINDOW) / senders,
            _ => shared / senders,
        };
        let grant = Grant::new(window, after_pause);
        link.receiver.set_grant(grant, is_new);
        connection.streamed_in = streamed_in;
    }

    /// Counts a sender, which last streamed in the given period. True if that was not this one.
    fn count(&mut self, streamed_in: &mut Option<u32>, now: Time) -> bool {
        let age = now.since(self.started);
        let has_had_acks = self.acks >= ACKS_EACH * (self.senders[0] + self.senders[1]);
        if age >= LONGEST_PERIOD || (age >= SHORTEST_PERIOD && has_had_acks) {
            let period = self.period.wrapping_add(1);
            *self = Grants { period, started: now, senders: [self.senders[1], 0], acks: 0 };
        }
        self.acks += 1;
        let since = streamed_in.replace(self.period).map(|it| self.period.wrapping_sub(it));
        self.senders[0] = self.senders[0].saturating_sub(usize::from(since == Some(1)));
        self.senders[1] += usize::from(since != Some(0));
        since != Some(0)
    }
}
