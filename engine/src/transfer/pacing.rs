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
    /// A short call has just left, and its reply is about to come. So the next burst is shorter.
    expects_reply: bool,
}

impl Transfers {
    /// Follows a call whose request and reply were both short.
    #[inline(always)]
    pub fn note_short_call(&mut self) {
        self.pacing.own.0 = PACED;
    }

    /// Follows a short request whose caller waits.
    pub fn expect_reply(&mut self) {
        self.pacing.expects_reply = true;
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
        let burst = self.peers.paced_burst(peer)?;
        Some(match (pacing.yields, std::mem::take(&mut pacing.expects_reply)) {
            (1.., _) => 0,
            (_, true) => burst / 4 * 3,
            (_, false) => burst,
        })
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
