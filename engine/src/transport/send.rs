//! Sending frames: at once, or packed together behind one doorbell.

use super::net::driver::BATCH;
use super::shm::SendRings;
use super::{Peers, Route, net_of};
use crate::memory::{Cursor, write_frame};
use crate::names::Peer;
use crate::time::Time;
use crate::wire::frame::{Head, Outgoing};

/// So many packed datagrams are worth a doorbell that is no system call.
const PIPELINE: usize = 4;

/// When a frame should leave. Inside a batch scope, every frame is packed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Before the operation returns, with all that is packed ahead of it.
    Now,
    /// As a non-blocking send does. On verbs that is at once, and elsewhere for the first few to a peer.
    /// A local peer can take later ones before the next flush, and on UDP the progress thread sees to
    /// them.
    Soon,
    /// At the next flush.
    Later,
}

#[derive(Default)]
pub(super) struct Packing {
    /// A frame may be waiting for a flush, or a link for a poll, outside of the loop.
    is_pending: bool,
    /// The number of batch scopes that are open.
    scopes: u32,
    /// A link cannot go on without its acknowledgements.
    needs_poll: bool,
    /// A frame waits for a flush where its receiver cannot take it, outside a batch scope.
    is_held_back: bool,
    /// Nobody would flush such a frame for a core that computes.
    never_holds_back: bool,
    flushes: u64,
}

impl Peers {
    /// Sends a frame, or packs it. False if there is no room for it now.
    #[inline(always)]
    pub fn send_frame(&mut self, peer: Peer, frame: &Outgoing<'_>, urgency: Urgency) -> bool {
        let Packing { is_pending, scopes, .. } = &mut self.packing;
        let Some(ring) = self.shm.as_mut().filter(|shm| shm.send_rings.reaches(peer)) else {
            return self.send_on_net(peer, frame, urgency);
        };
        *is_pending |= urgency == Urgency::Soon || (urgency == Urgency::Now && *scopes > 0);
        ring.send_rings.push(
            peer,
            frame.head,
            if *scopes > 0 { Urgency::Later } else { urgency },
            #[inline(always)]
            |out| write_frame(out, frame),
        )
    }

    /// [`Peers::send_frame`] for a non-blocking send of a few bytes that joins others on their way
    /// to a local peer, or in a batch scope. It is short enough to be inlined into the program.
    #[inline(always)]
    pub fn pack_tiny(&mut self, peer: Peer, frame: &Outgoing<'_>) -> bool {
        self.shm
            .as_mut()
            .is_some_and(|shm| shm.send_rings.push_tiny(peer, frame.head, frame.payload))
            || (self.is_in_batch() && self.append_on_net(peer, frame.head, frame.payload))
    }

    #[inline(never)]
    fn append_on_net(&mut self, peer: Peer, head: Head, payload: &[u8]) -> bool {
        net_of(&mut self.nets, &self.table, peer).is_some_and(
            #[inline(always)]
            |net| net.append(peer, &Outgoing::whole(head, payload)),
        )
    }

    #[inline(never)]
    fn send_on_net(&mut self, peer: Peer, frame: &Outgoing<'_>, urgency: Urgency) -> bool {
        let Peers { table, nets, clock, packing, .. } = self;
        let Some(net) = net_of(nets, table, peer) else { return false };
        let may_pack_burst = urgency == Urgency::Soon && net.properties.sends_by_the_kernel;
        let at_once = match urgency {
            _ if packing.scopes > 0 => false,
            _ if may_pack_burst => {
                packing.never_holds_back || net.is_early_in_burst(peer, packing.flushes)
            }
            _ => urgency != Urgency::Later,
        };
        packing.is_pending |= may_pack_burst;
        if at_once && net.send_at_once(peer, frame, clock) {
            packing.needs_poll |= net.is_overdue();
            return true;
        }
        self.pack_on_net(peer, frame, urgency, at_once)
    }

    #[inline(never)]
    fn pack_on_net(
        &mut self,
        peer: Peer,
        frame: &Outgoing<'_>,
        urgency: Urgency,
        at_once: bool,
    ) -> bool {
        let Peers { table, nets, clock, packing, .. } = self;
        let Some(net) = net_of(nets, table, peer) else { return false };
        let is_packed = net.append(peer, frame) || {
            let mut cursor = Cursor::default();
            net.push(peer, frame.head, |out| cursor.gather(&[frame.prefix(), frame.payload], out))
        };
        if urgency == Urgency::Later {
            return is_packed;
        }
        if at_once || net.unsent(peer) >= BATCH {
            packing.needs_poll |= net.transmit(clock.now(), table) || net.is_overdue();
        }
        packing.is_pending |= !at_once;
        packing.is_held_back |= !at_once && packing.scopes == 0;
        is_packed
    }

    /// Packs a frame until the next flush. `fill` writes its body, piece by piece. False if there
    /// is no room for it now, and then `fill` was not called.
    #[inline]
    pub fn pack_with(&mut self, peer: Peer, head: Head, mut fill: impl FnMut(&mut [u8])) -> bool {
        match (self.table.route(peer), &mut self.shm) {
            (Route::Shm, Some(shm)) => shm.send_rings.push(peer, head, Urgency::Later, |out| {
                let (front, body) = out.split_at_mut(size_of::<Head>());
                fill(body);
                front.copy_from_slice(&head.to_bytes());
            }),
            _ => {
                let Peers { table, nets, clock, packing, .. } = self;
                let Some(net) = net_of(nets, table, peer) else { return false };
                // The card sends these while the processor copies the next ones.
                if net.unsent(peer) == PIPELINE
                    && packing.scopes == 0
                    && !net.properties.sends_by_the_kernel
                {
                    net.transmit(clock.now(), table);
                }
                net.push(peer, head, fill)
            }
        }
    }

    /// The payload that a bulk frame should carry now behind `prefix` bytes, which may be none.
    pub fn piece(&mut self, peer: Peer, prefix: usize) -> usize {
        match self.table.route(peer) {
            Route::Shm => SendRings::PIECE,
            _ => self.net(peer).map_or(0, |net| net.piece(peer).saturating_sub(prefix)),
        }
    }

    /// The bulk that may go to `peer` now, if a short frame is to get there soon after. `None` for a card, which
    /// needs no help with that.
    pub fn paced_burst(&mut self, peer: Peer) -> Option<usize> {
        match (self.table.route(peer), &mut self.shm) {
            (Route::Shm, Some(shm)) => shm.send_rings.paced_burst(peer),
            _ => self.net(peer)?.paced_burst(peer),
        }
    }

    /// Sends everything that is packed.
    #[inline]
    pub fn flush(&mut self) {
        self.flush_at(None);
    }

    /// The loop gives `now`, which spares a network the reading of the clock.
    #[inline(always)]
    pub fn flush_at(&mut self, now: Option<Time>) {
        (self.packing.is_pending, self.packing.is_held_back) = (false, false);
        self.packing.flushes += 1;
        if let Some(shm) = &mut self.shm {
            shm.send_rings.flush();
        }
        for net in self.nets.iter_mut().filter(|net| net.has_due()) {
            let is_held = net.transmit(now.unwrap_or_else(|| self.clock.now()), &self.table);
            self.packing.needs_poll |= now.is_none() && (is_held || net.is_overdue());
        }
    }

    /// Whether a frame may have been left for a later flush.
    #[inline(always)]
    pub fn is_packing(&self) -> bool {
        self.packing.is_pending
    }

    /// Whether a frame will not arrive until there is a flush.
    #[inline(always)]
    pub fn is_holding_back(&self) -> bool {
        self.packing.is_held_back
    }

    /// For a core that has no progress thread to flush for it.
    pub fn never_hold_back(&mut self) {
        self.packing.never_holds_back = true;
    }

    /// Whether a send has found its window full or a timer run out, since the last poll.
    #[inline(always)]
    pub fn needs_poll(&self) -> bool {
        self.packing.needs_poll
    }

    #[inline(always)]
    pub(super) fn take_needs_poll(&mut self) -> bool {
        std::mem::take(&mut self.packing.needs_poll)
    }

    /// Notes that frames were packed outside of the loop, for the next flush.
    pub fn defer_flush(&mut self) {
        self.packing.is_pending = true;
    }

    #[inline(always)]
    pub fn is_in_batch(&self) -> bool {
        self.packing.scopes > 0
    }

    pub fn begin_batch(&mut self) {
        self.packing.scopes += 1;
    }

    /// False if no scope is open.
    pub fn end_batch(&mut self) -> bool {
        self.packing.scopes.checked_sub(1).map(|scopes| self.packing.scopes = scopes).is_some()
    }
}
