//! Keeping calls' bulk out of the way of short calls.
//!
//! A ring and a socket are first in, first out, so a short call waits for all the bulk that is in them,
//! and for as much as its core sends before it polls again. Deep queues and long bursts are faster for
//! the bulk. So it is *paced* only for a while after each short call: by the core that has had one, and
//! by those that it asks to.

use super::{Channel, Protocol, Transfers};
use crate::names::Peer;
use crate::transport::{Flow, Route};
use crate::wire::transfer::{Body, TransferId};

/// The bulk that is paced after a short call, or after a peer has asked for it. That takes some milliseconds.
const PACED: u32 = 32 << 20;
/// Paced bulk gives way to what arrives for at most so many passes in a row.
const MOST_YIELDS: u8 = 3;
/// A burst has so many parts. The shares below were chosen on loopback UDP, with `scripts/compare services`.
const WHOLE: usize = 16;
/// The parts in each of a core's next bursts after a short request. The first lasts about until the reply is
/// there, and the others are for a reply that is late.
const UNTIL_REPLY: [usize; 3] = [11, 3, 3];
/// The same for a core that serves short calls, of which the next may come at any time.
const WHILE_SERVING: usize = 8;

/// What is left of so much.
#[derive(Default)]
pub(super) struct Paced(u32);

impl Paced {
    /// Counts so many bytes, and tells whether they are paced.
    fn take(&mut self, len: usize) -> bool {
        let before = self.0;
        self.0 = before.saturating_sub(len as u32);
        before > 0
    }
}

#[derive(Default)]
pub(super) struct Pacing {
    own: Paced,
    /// The passes in a row whose polls have found something, so that more may be there.
    yields: u8,
    /// What is left of [`UNTIL_REPLY`].
    until_reply: &'static [usize],
    /// The last short call was a peer's.
    serves: bool,
}

impl Pacing {
    /// How much to send now, if the transport has room for a `whole` burst.
    fn burst(&mut self, whole: usize) -> usize {
        if whole == 0 || self.yields > 0 {
            return 0;
        }
        let otherwise = if self.serves { WHILE_SERVING } else { WHOLE };
        whole * self.until_reply.split_off_first().unwrap_or(&otherwise) / WHOLE
    }
}

impl Transfers {
    /// Follows a call of this core's whose request and reply were both short.
    #[inline(always)]
    pub fn note_call_made(&mut self) {
        (self.pacing.own.0, self.pacing.serves, self.pacing.until_reply) = (PACED, false, &[]);
    }

    /// The same for one that it has served.
    #[inline(always)]
    pub fn note_call_served(&mut self) {
        (self.pacing.own.0, self.pacing.serves) = (PACED, true);
    }

    /// Follows a short request whose caller waits.
    pub fn expect_reply(&mut self) {
        self.pacing.until_reply = &UNTIL_REPLY;
    }

    /// Follows each poll of a core that has something to send.
    pub fn note_poll(&mut self, has_found: bool) {
        let yields = &mut self.pacing.yields;
        *yields = if has_found && *yields < MOST_YIELDS { *yields + 1 } else { 0 };
    }

    /// Whether a receive is a call's bulk that this core paces.
    #[inline(always)]
    pub(super) fn is_paced(&self, receive: TransferId) -> bool {
        self.pacing.own.0 > 0
            && self
                .receives
                .table
                .get(receive)
                .is_some_and(|it| it.1.sink.owner.protocol == Protocol::Rpc)
    }

    /// Whether all that waits to be sent may be paced bulk, which the next pass sees to soon enough.
    pub fn has_only_paced(&self) -> bool {
        self.pacing.own.0 > 0
            && !self.scheduler.is_idle()
            && self.scheduler.has_only_bulk_of(Protocol::Rpc)
    }
}

impl Channel<'_> {
    /// The bytes of calls' bulk that may go to `peer` in this visit. `None` unless it is paced.
    pub(super) fn paced_burst(&mut self, peer: Peer) -> Option<usize> {
        let Transfers { pacing, scheduler, .. } = self.transfers;
        (pacing.own.0 > 0 || scheduler.lanes[peer].asked.0 > 0).then_some(())?;
        self.peers.paced_burst(peer).map(|whole| pacing.burst(whole))
    }

    pub(super) fn on_paced(&mut self, peer: Peer, len: usize) {
        self.transfers.pacing.own.take(len);
        self.transfers.scheduler.lanes[peer].asked.take(len);
    }

    pub(super) fn on_pace(&mut self, peer: Peer) {
        self.transfers.scheduler.lanes.entry(peer).asked.0 = PACED;
    }

    /// Follows a piece of [paced](Transfers::is_paced) bulk that has arrived.
    pub(super) fn after_piece(&mut self, peer: Peer, len: usize) -> Flow {
        self.transfers.pacing.own.take(len);
        if self.peers.table.route(peer) == Route::Shm {
            // Each peer has its own ring, and the others get their turn.
            return Flow::Enough;
        }
        let told = &mut self.transfers.scheduler.lanes[peer].told;
        if !told.take(len) {
            told.0 = PACED / 2;
            self.control(peer, &Body::Pace.encode());
        }
        Flow::More
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bursts_are_whole_again_if_a_reply_takes_long_and_only_those_that_leave_count() {
        let mut pacing = Pacing { until_reply: &UNTIL_REPLY, ..Pacing::default() };
        assert_eq!([16, 0, 16, 16, 16].map(|whole| pacing.burst(whole)), [11, 0, 3, 3, 16]);
        pacing.serves = true;
        assert_eq!(pacing.burst(16), 8);
        pacing.yields = 1;
        assert_eq!(pacing.burst(16), 0);
    }
}
