//! The sending end of a rendezvous.

use super::method::{Choice, Method, Mode, choose};
use super::rdma::RdmaSend;
use super::scheduler::Piece;
use super::table::{Table, index};
use super::{Channel, Interruption, LONG, Owner, Protocol, Transfers};
use crate::counters::Counter;
use crate::memory::{Cursor, Memory, Node, Reserve, Reserved, Store};
use crate::names::Peer;
use crate::transport::{BulkSize, Peers, Route, ZeroCopy, piece_len};
use crate::wire::frame::{EAGER_MAX, Head};
use crate::wire::transfer::{Body, Rejection, RemoteAddress, Rts, SlotHandle, TransferId};

/// What is to be sent.
pub(crate) struct Source<'a> {
    pub owner: Owner,
    /// It is taken if the RTS leaves.
    pub memory: &'a mut Memory,
    pub len: usize,
    pub mode: Mode,
    /// No frame cuts a value of so many bytes in two, so that each can be reduced where it arrives.
    pub grain: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SendStage {
    /// It waits for its CTS.
    RtsSent,
    Sending,
    /// Every byte has left, and it waits for its FIN.
    Sent,
    /// It waits only for a device to let go of its memory.
    Ending(Result<(), Interruption>),
}

/// Who else may be reading a send's memory.
pub(super) enum Exposure {
    None,
    Slot(SlotHandle, RemoteAddress),
    Net(ZeroCopy),
    Revoking(ZeroCopy),
    Rdma(RdmaSend),
}

pub(super) struct Send {
    pub owner: Owner,
    pub memory: Memory,
    /// For memory that is not in one piece.
    cursor: Cursor,
    /// Once there has been a CTS, `len` is what the receiver takes.
    pub sent: usize,
    pub len: usize,
    /// Those that have gone in frames, which the transport has counted.
    framed: usize,
    grain: usize,
    pub receive: TransferId,
    pub stage: SendStage,
    pub wants_fin: bool,
    is_optimistic: bool,
    /// It is counted in [`Transfers::long`].
    is_long: bool,
    method: Method,
    pub exposure: Exposure,
    /// Its place in its lane's queue of bulk.
    node: Option<Node>,
}

impl Send {
    /// Lets the network read the bytes, if that is the method.
    fn expose(&mut self, peers: &mut Peers, peer: Peer, id: TransferId) {
        if self.method == Method::ZeroCopy && self.len - self.sent > EAGER_MAX {
            let exposed = peers.expose_to_net((peer, index(id) as u32), &mut self.memory, self.len);
            self.exposure = exposed.map_or(Exposure::None, Exposure::Net);
        }
    }

    /// Packs the next piece before `end`, if there is room for it. Of a zero-copy send it packs further ones up
    /// to `most`. `head` makes a frame's head from an offset and a length.
    #[inline(always)]
    fn pack(
        &mut self,
        (peers, peer): (&mut Peers, Peer),
        store: &Store,
        (end, most): (usize, BulkSize),
        head: impl Fn(usize, usize) -> Head,
    ) -> Option<BulkSize> {
        let packed = match (&self.exposure, self.memory.contiguous()) {
            (Exposure::Net(exposure), Some(bytes)) => {
                let (rest, head) = (&bytes[self.sent..end], |at, len| head(self.sent + at, len));
                // SAFETY: the send keeps its memory until `release` has revoked the exposure, and
                // the engine drops its transport first.
                unsafe { peers.pack_exposed(peer, (exposure, rest), (self.grain, most), head) }
            }
            (_, contiguous) => {
                let len = piece_len(peers.piece(peer, 0), self.grain, end - self.sent)?;
                let (head, mut cursor) = (head(self.sent, len), Cursor::at(self.sent));
                let is_packed = match contiguous {
                    Some(bytes) => peers.pack_with(peer, head, |out| cursor.gather(&[bytes], out)),
                    None => peers.pack_with(peer, head, |out| {
                        self.memory.read(&mut self.cursor, store, out)
                    }),
                };
                BulkSize { frames: is_packed.into(), bytes: len }
            }
        };
        (packed.frames > 0).then_some(())?;
        (self.sent, self.framed) = (self.sent + packed.bytes, self.framed + packed.bytes);
        Some(packed)
    }
}

#[derive(Default)]
pub(super) struct Sends {
    pub table: Table<Send>,
    /// Those whose memory a device has yet to let go of.
    revoking: Vec<TransferId>,
}

impl Sends {
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.table.reserve(total)?;
        self.revoking.reserve_total(total)
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.revoking.is_empty()
    }
}

impl Transfers {
    /// `None` once it has ended.
    pub fn send_stage(&self, id: TransferId) -> Option<SendStage> {
        self.sends.table.get(id).map(|(_, send)| send.stage)
    }

    /// Whether a device may be reading a send's memory, even after a cancel.
    pub fn is_send_exposed(&self, id: TransferId) -> bool {
        let exposure = self.sends.table.get(id).map(|(_, send)| &send.exposure);
        matches!(exposure, Some(Exposure::Net(_) | Exposure::Revoking(_)))
    }

    /// Whether every byte has followed the RTS or can be read, so that only the receiver can say if
    /// it was received.
    pub fn is_undecided(&self, id: TransferId) -> bool {
        self.sends.table.get(id).is_some_and(|(_, send)| match &send.exposure {
            Exposure::Rdma(rdma) => rdma.is_wholly_readable(),
            _ => send.stage == SendStage::RtsSent && send.sent == send.len && send.sent > 0,
        })
    }

    /// Whether the receiver may get all of a send that is abandoned now. One in a slot is told by that.
    pub fn may_be_received(&self, id: TransferId) -> bool {
        self.is_undecided(id)
            || self.sends.table.get(id).is_some_and(|(_, send)| {
                let is_rdma = matches!(send.exposure, Exposure::Rdma(_));
                send.stage == SendStage::Sent || (is_rdma && send.stage == SendStage::Sending)
            })
    }

    /// The memory of a send that nothing outside the engine reads, to be replaced. Before its CTS,
    /// the replacement must hold the same bytes.
    pub fn send_memory(&mut self, id: TransferId) -> Option<&mut Memory> {
        let (_, send) = self.sends.table.get_mut(id)?;
        let is_unread = matches!(send.exposure, Exposure::None) && send.stage != SendStage::Sending;
        is_unread.then_some(&mut send.memory)
    }

    /// How many tagged sends to `peer` wait for their CTS.
    pub fn unmatched(&self, peer: Peer) -> u32 {
        self.scheduler.lanes.get(peer).map_or(0, |lane| lane.unmatched)
    }

    /// A number that changes whenever any transfer with `peer` gets further, or this send does.
    pub fn progress_mark(&self, peers: &Peers, peer: Peer, send: Option<TransferId>) -> u64 {
        let own = match send.and_then(|id| self.sends.table.get(id)).map(|(_, send)| &send.exposure)
        {
            Some(&Exposure::Slot(slot, _)) => peers.slot_progress(slot),
            _ => 0,
        };
        own.wrapping_add(self.scheduler.lanes.get(peer).map_or(0, |lane| lane.moved.into()))
    }
}

impl Channel<'_> {
    /// Begins a rendezvous, if `send_rts` has room for the protocol's frame with the RTS.
    pub fn start_rendezvous(
        &mut self,
        peer: Peer,
        source: Source<'_>,
        send_rts: impl FnOnce(&mut Peers, Rts) -> bool,
    ) -> Option<TransferId> {
        let Source { owner, memory, len, mode, grain } = source;
        let (id, lane) =
            (self.transfers.sends.table.next_id(), self.transfers.scheduler.lanes.entry(peer));
        let Choice { method, is_optimistic, prefers_rdma } =
            choose(self.peers, (peer, lane), (memory, len), mode, grain);
        let rdma = prefers_rdma.then(|| self.offer_rdma(peer, (memory, len), mode)).flatten();
        let bytes = memory.contiguous().filter(|_| method == Method::SingleCopy);
        let slot = bytes.and_then(|bytes| self.peers.expose(peer, bytes));
        let needs_no_help =
            slot.is_some() || rdma.as_ref().is_some_and(RdmaSend::is_wholly_readable);
        let wants_fin = needs_no_help || matches!(mode, Mode::Received | Mode::Timed);
        let offer = rdma.as_ref().map(|rdma| rdma.offer);
        if !send_rts(self.peers, Rts { send: id, len, slot, wants_fin, is_optimistic, rdma: offer })
        {
            slot.map(|slot| self.peers.revoke(slot));
            rdma.into_iter().for_each(|rdma| self.end_rdma_send(peer, rdma, true));
            return None;
        }
        let lane = &mut self.transfers.scheduler.lanes[peer];
        lane.unmatched += u32::from(owner.protocol == Protocol::Tagged);
        lane.optimistic_sends += u8::from(is_optimistic);
        self.transfers
            .counters
            .add(Counter::MessagesAnnounced, (owner.protocol != Protocol::Rpc).into());
        let mut send = Send {
            owner,
            memory: std::mem::take(memory),
            cursor: Cursor::default(),
            sent: 0,
            framed: 0,
            len,
            grain,
            receive: TransferId(0),
            stage: SendStage::RtsSent,
            wants_fin,
            is_optimistic,
            is_long: false,
            method,
            exposure: match slot {
                Some(slot) => Exposure::Slot(slot, RemoteAddress::default()),
                None => rdma.map_or(Exposure::None, Exposure::Rdma),
            },
            node: None,
        };
        if is_optimistic {
            if self.peers.table.route(peer) == Route::Shm {
                // The RTS leaves by itself, so that it is matched meanwhile.
                self.peers.flush();
            }
            send.expose(self.peers, peer, id);
            // Without its last byte, no receive can end.
            let end = len - usize::from(mode == Mode::Timed);
            let head = |offset, len| Body::optimistic_head(id, offset, len);
            let all = (end, BulkSize { frames: usize::MAX, bytes: len });
            while send.sent < end
                && send.pack((self.peers, peer), &self.transfers.store, all, head).is_some()
            {
            }
        }
        // Other ranks wait for a collective's bytes, however few are left.
        let is_awaited = len > EAGER_MAX || owner.protocol == Protocol::Collective;
        send.is_long = !needs_no_help && (len > LONG || (is_awaited && send.sent < len));
        self.transfers.long += usize::from(send.is_long);
        Some(self.transfers.sends.table.insert(peer, send))
    }

    /// With a target, the receiver copies the bytes itself. It may still ask for them after that.
    /// `None` if the peer asks for more than there is.
    pub(super) fn on_cts(
        &mut self,
        peer: Peer,
        (id, receive): (TransferId, TransferId),
        (start, len): (Option<u64>, u64),
        target: Option<RemoteAddress>,
    ) -> Option<()> {
        let was_rdma = self.stop_rdma_for_cts(peer, id, start.unwrap_or(0));
        let Transfers { sends, scheduler, .. } = self.transfers;
        let waits = |send: &&mut Send| match send.stage {
            SendStage::Sending => was_rdma || matches!(send.exposure, Exposure::Slot(..)),
            stage => stage == SendStage::RtsSent,
        };
        let Some(send) = sends.table.named_by(peer, id).filter(waits) else {
            // It has crossed a withdrawal.
            self.control(peer, &Body::Abort { receive }.encode());
            return Some(());
        };
        let sent = start.map_or(Some(send.sent), |start| start.try_into().ok())?;
        let len = usize::try_from(len).ok().filter(|len| (sent..=send.len).contains(len))?;
        match (&mut send.exposure, target) {
            (Exposure::Slot(_, place), Some(target)) => *place = target,
            (&mut Exposure::Slot(slot, _), None) => {
                self.peers.revoke(slot);
                send.exposure = Exposure::None;
            }
            (_, None) if was_rdma || start.is_none_or(|start| start == 0) => {}
            _ => return None,
        }
        if start.is_some() {
            send.cursor = Cursor::default();
        }
        (send.receive, send.len, send.sent) = (receive, len, sent);
        if !send.is_optimistic {
            send.expose(self.peers, peer, id);
        }
        let (protocol, is_whole) =
            (send.owner.protocol, start.is_none() && sent == len && sent > 0);
        let stage = if is_whole { SendStage::Sent } else { SendStage::Sending };
        if !is_whole {
            send.node.get_or_insert_with(|| scheduler.add_bulk(peer, protocol, id));
        }
        let (is_optimistic, wants_fin) = (send.is_optimistic, send.wants_fin);
        if std::mem::replace(&mut send.stage, stage) == SendStage::RtsSent {
            self.on_matched(peer, protocol, is_optimistic);
        }
        if is_whole && !wants_fin {
            self.end_send(id, Ok(()));
        }
        Some(())
    }

    pub(super) fn on_matched(&mut self, peer: Peer, protocol: Protocol, is_optimistic: bool) {
        let lane = &mut self.transfers.scheduler.lanes[peer];
        lane.optimistic_sends -= u8::from(is_optimistic);
        if protocol == Protocol::Tagged {
            lane.unmatched -= 1;
            self.unblock(peer, protocol);
        }
    }

    /// Gives a send in a queue of bulk its turn. It leaves the queue once it has no more to do.
    pub(super) fn send_piece(&mut self, id: TransferId, most: BulkSize) -> Piece {
        let Transfers { sends, receives, scheduler, store, .. } = self.transfers;
        let Some((peer, send)) = sends.table.get_mut(id) else { return Piece::NoRoom };
        let mut leave_queue = |send: &mut Send| {
            send.node
                .take()
                .into_iter()
                .for_each(|node| scheduler.remove_bulk(peer, send.owner.protocol, node));
        };
        if let Exposure::Slot(slot, target) = send.exposure {
            // Bytes that this end writes land in the wrong cache, so its own reading comes first.
            if target != RemoteAddress::default() && !receives.is_idle() {
                return Piece::NoRoom;
            }
            if send
                .memory
                .contiguous()
                .is_some_and(|bytes| self.peers.put(peer, slot, target, &bytes[..send.len]))
            {
                return Piece::Copied;
            }
            leave_queue(send);
            return Piece::Sent(BulkSize { frames: 1, bytes: 0 });
        }
        // Even no bytes take a frame, which tells the receiver that the send still stands.
        let (receive, end) = (send.receive, send.len);
        let head = |offset, len| Body::data_head(receive, offset, len);
        let Some(packed) = send.pack((self.peers, peer), store, (end, most), head) else {
            return Piece::NoRoom;
        };
        if send.sent == send.len {
            leave_queue(send);
            send.stage = SendStage::Sent;
            if !send.wants_fin {
                self.end_send(id, Ok(()));
            }
        }
        Piece::Sent(packed)
    }

    /// Moves a send that is still in its queue of bulk to the back.
    pub(super) fn requeue(&mut self, id: TransferId) {
        let Transfers { sends, scheduler, .. } = self.transfers;
        if let Some((peer, Send { node: Some(node), owner, .. })) = sends.table.get_mut(id) {
            scheduler.remove_bulk(peer, owner.protocol, *node);
            *node = scheduler.add_bulk(peer, owner.protocol, id);
        }
    }

    pub(super) fn on_fin(&mut self, peer: Peer, id: TransferId) {
        let may_be_whole = |send: &&mut Send| {
            send.stage == SendStage::Sent
                || (send.stage == SendStage::Sending
                    && matches!(send.exposure, Exposure::Slot(..) | Exposure::Rdma(_)))
        };
        if let Some(&mut Send { len, .. }) =
            self.transfers.sends.table.named_by(peer, id).filter(may_be_whole)
        {
            let was_rdma = self.stop_rdma_send(id, true);
            self.transfers.counters.add(Counter::RdmaBytes, if was_rdma { len as u64 } else { 0 });
            self.end_send(id, Ok(()));
        }
    }

    pub(super) fn on_reject(&mut self, peer: Peer, id: TransferId, why: Rejection) {
        let Some(send) = self.transfers.sends.table.named_by(peer, id) else { return };
        let interruption = match why {
            Rejection::Closing => Interruption::Gone,
            Rejection::Withdrawn if send.stage == SendStage::RtsSent => Interruption::Cancelled,
            _ if matches!(&send.exposure, Exposure::Rdma(rdma) if rdma.is_cancelled) => {
                Interruption::Cancelled
            }
            _ => Interruption::Aborted,
        };
        self.stop_rdma_send(id, true);
        self.end_send(id, Err(interruption));
    }

    /// Ends a send, and tells the receiver if that has sent its CTS. For one that is
    /// [sent](SendStage::Sent) or [undecided](Transfers::is_undecided) it may be too late, and this only
    /// starts to take its memory back.
    pub fn cancel_send(&mut self, id: TransferId) {
        let Some((peer, &Send { stage, receive, .. })) = self.transfers.sends.table.get(id) else {
            return;
        };
        match stage {
            _ if self.cancel_readable(id) => return,
            _ if stage == SendStage::Sent || self.transfers.is_undecided(id) => {
                self.release(id);
                return;
            }
            SendStage::Sending => self.control(peer, &Body::Abort { receive }.encode()),
            SendStage::RtsSent | SendStage::Sent | SendStage::Ending(_) => {}
        }
        self.end_send(id, Err(Interruption::Cancelled));
    }

    /// Ends a send at whatever stage, without a word.
    pub fn abandon_send(&mut self, id: TransferId) {
        self.end_send(id, Err(Interruption::Cancelled));
    }

    /// The same for one whose receiver has said that it will not take it.
    pub fn abandon_refused_send(&mut self, id: TransferId) {
        self.stop_rdma_send(id, true);
        self.abandon_send(id);
    }

    pub(super) fn end_send(&mut self, id: TransferId, result: Result<(), Interruption>) {
        self.stop_rdma_send(id, false);
        let Transfers { sends, scheduler, .. } = self.transfers;
        let is_running =
            |(_, send): &(Peer, &mut Send)| !matches!(send.stage, SendStage::Ending(_));
        let Some((peer, send)) = sends.table.get_mut(id).filter(is_running) else { return };
        let (protocol, is_optimistic) = (send.owner.protocol, send.is_optimistic);
        send.node.take().into_iter().for_each(|node| scheduler.remove_bulk(peer, protocol, node));
        let is_whole = matches!(send.exposure, Exposure::Slot(slot, _) if self.peers.revoke(slot));
        let ending = SendStage::Ending(if is_whole { Ok(()) } else { result });
        if std::mem::replace(&mut send.stage, ending) == SendStage::RtsSent {
            self.on_matched(peer, protocol, is_optimistic);
        }
        if self.release(id) {
            self.hand_back(id);
        }
    }

    /// Starts to take a send's memory back from a network. True if no device reads it any more.
    fn release(&mut self, id: TransferId) -> bool {
        let Sends { table, revoking } = &mut self.transfers.sends;
        let Some((_, send)) = table.get_mut(id) else { return false };
        match std::mem::replace(&mut send.exposure, Exposure::None) {
            Exposure::Net(mut exposure) => {
                if !self.peers.revoke_from_net(&mut exposure) {
                    send.exposure = Exposure::Revoking(exposure);
                    revoking.push(id);
                }
            }
            waiting @ (Exposure::Revoking(_) | Exposure::Rdma(_)) => send.exposure = waiting,
            Exposure::None | Exposure::Slot(..) => {}
        }
        matches!(send.exposure, Exposure::None)
    }

    fn hand_back(&mut self, id: TransferId) {
        if let Some(SendStage::Ending(result)) = self.transfers.send_stage(id) {
            let Send { owner, memory, is_long, len, framed, .. } =
                self.transfers.sends.table.remove(id);
            let unframed = result.map_or(0, |()| len.saturating_sub(framed));
            self.transfers.counters.add(Counter::BytesSent, unframed as u64);
            self.transfers.long -= usize::from(is_long);
            self.transfers.end(owner, result, memory);
        }
    }

    /// Returns how many sends have got their memory back.
    pub(super) fn advance_revocations(&mut self) -> usize {
        let before = self.transfers.sends.revoking.len();
        for at in (0..before).rev() {
            let Sends { table, revoking } = &mut self.transfers.sends;
            if let Some((_, send)) = table.get_mut(revoking[at])
                && let Exposure::Revoking(exposure) = &mut send.exposure
                && self.peers.revoke_from_net(exposure)
            {
                send.exposure = Exposure::None;
                let id = revoking.swap_remove(at);
                self.hand_back(id);
            }
        }
        before - self.transfers.sends.revoking.len()
    }

    pub(super) fn end_sends_to_departed(&mut self) {
        for id in self.transfers.sends.table.ids_where(|peer| self.peers.table.is_gone(peer)) {
            self.end_send(id, Err(Interruption::Gone));
        }
    }
}
