//! Receiving optimistic data: bytes that follow their RTS at once, so that the receiver can finish without
//! another word from the sender.
//!
//! If there is no receive for them yet, they are kept in one of a few blocks. When those run out, the
//! oldest bytes are dropped, and their CTS will ask for them again.

use std::collections::VecDeque;

use super::{Channel, Expulsion, Transfers};
use crate::memory::{Reserve, Reserved};
use crate::names::Peer;
use crate::wire::transfer::{OPTIMISTIC_MAX, Rts, TransferId};

const BLOCKS: usize = 64;

/// The bytes of sends that have no receive yet.
#[derive(Default)]
pub(super) struct UnexpectedData {
    /// Oldest first.
    kept: VecDeque<(Peer, TransferId, Vec<u8>)>,
    spare: Vec<Vec<u8>>,
}

impl UnexpectedData {
    pub fn reserve(&mut self) -> Reserved {
        crate::memory::room_for(BLOCKS * OPTIMISTIC_MAX)?;
        self.spare.resize_with(BLOCKS, || Vec::with_capacity(OPTIMISTIC_MAX));
        self.kept.reserve_total(BLOCKS)
    }

    fn find(&self, peer: Peer, send: TransferId) -> Option<usize> {
        self.kept.iter().rposition(|kept| (kept.0, kept.1) == (peer, send))
    }

    fn take(&mut self, peer: Peer, send: TransferId) -> Option<Vec<u8>> {
        self.find(peer, send).and_then(|at| self.kept.remove(at)).map(|kept| kept.2)
    }
}

impl Channel<'_> {
    /// Comes first for each RTS that may have optimistic data.
    pub fn on_rts(&mut self, peer: Peer, rts: &Rts) {
        let is_followed = rts.is_optimistic && rts.len <= OPTIMISTIC_MAX;
        self.transfers.scheduler.lanes.entry(peer).optimistic =
            is_followed.then_some((rts.send, None));
    }

    pub(super) fn on_optimistic(
        &mut self,
        peer: Peer,
        send: TransferId,
        offset: u32,
        bytes: &[u8],
    ) -> Option<()> {
        let Transfers { scheduler, unexpected_data, .. } = self.transfers;
        match scheduler.lanes.entry(peer).optimistic.filter(|next| next.0 == send) {
            None => return Some(()),
            Some((_, Some(receive))) => return self.on_data(peer, receive, offset, bytes),
            Some((_, None)) if offset > 0 => {}
            Some((_, None)) => {
                let mut block = unexpected_data.spare.pop().or_else(|| {
                    let (peer, send, block) = unexpected_data.kept.pop_front()?;
                    scheduler.lanes[peer].optimistic.take_if(|next| next.0 == send);
                    Some(block)
                })?;
                block.clear();
                unexpected_data.kept.push_back((peer, send, block));
            }
        }
        let at = unexpected_data.find(peer, send)?;
        let block = &mut unexpected_data.kept[at].2;
        (block.len() == offset as usize && block.len() + bytes.len() <= OPTIMISTIC_MAX)
            .then(|| block.extend_from_slice(bytes))
    }

    /// Whether all the optimistic data of a send is here or still to come.
    pub(super) fn has_optimistic(&self, peer: Peer, rts: &Rts) -> bool {
        let is_next = |lane: &super::scheduler::Lane| lane.optimistic == Some((rts.send, None));
        rts.is_optimistic
            && (self.transfers.scheduler.lanes.get(peer).is_some_and(is_next)
                || self.transfers.unexpected_data.find(peer, rts.send).is_some())
    }

    /// Gives a send's optimistic data to `receive`, or drops it.
    pub(super) fn hand_over_optimistic(
        &mut self,
        peer: Peer,
        send: TransferId,
        receive: Option<TransferId>,
    ) {
        let next = &mut self.transfers.scheduler.lanes.entry(peer).optimistic;
        if *next == Some((send, None)) {
            *next = receive.map(|receive| (send, Some(receive)));
        }
        let Some(block) = self.transfers.unexpected_data.take(peer, send) else { return };
        if receive.is_some_and(|receive| self.on_data(peer, receive, 0, &block).is_none()) {
            self.expel(peer, Expulsion::Malformed);
        }
        self.transfers.unexpected_data.spare.push(block);
    }
}
