//! The sending end of a rendezvous.

use super::method::{Method, Mode, choose};
use super::scheduler::Piece;
use super::table::{Table, index};
use super::{Channel, Interruption, Owner, Protocol, Transfers};
use crate::counters::Counter;
use crate::memory::{Cursor, Memory, Node, Reserve, Reserved};
use crate::names::Peer;
use crate::transport::{Peers, Urgency, ZeroCopy};
use crate::wire::transfer::{Body, Rejection, RemoteAddress, Rts, SlotHandle, TransferId};

/// The reader copies one piece of optimistic data while the writer copies the next.
const OPTIMISTIC_PIECE: usize = 8 << 10;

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
enum Exposure {
    None,
    Slot(SlotHandle, RemoteAddress),
    Net(ZeroCopy),
    Revoking(ZeroCopy),
}

struct Send {
    owner: Owner,
    memory: Memory,
    cursor: Cursor,
    /// Once there has been a CTS, `len` is what the receiver takes.
    sent: usize,
    len: usize,
    grain: usize,
    receive: TransferId,
    stage: SendStage,
    mode: Mode,
    method: Method,
    exposure: Exposure,
    /// Its place in its lane's queue of bulk.
    node: Option<Node>,
}

#[derive(Default)]
pub(super) struct Sends {
    table: Table<Send>,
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
        let (id, method) =
            (self.transfers.sends.table.next_id(), choose(self.peers, peer, memory, mode));
        let bytes = memory.buffer().map_or(&[][..], |buffer| buffer);
        let slot = (method == Method::SingleCopy).then(|| self.peers.expose(peer, bytes)).flatten();
        if !send_rts(self.peers, Rts { send: id, len, slot, wants_fin: mode != Mode::Streamed }) {
            slot.map(|slot| self.peers.revoke(slot));
            return None;
        }
        let lane = self.transfers.scheduler.lanes.entry(peer);
        // Behind other sends, the receiver is likely to lag, and the data would cross twice.
        let is_optimistic = method == Method::Optimistic && lane.unmatched == 0;
        let sent = if is_optimistic { send_optimistic(self.peers, peer, id, bytes) } else { 0 };
        lane.unmatched += u32::from(owner.protocol == Protocol::Tagged);
        self.transfers
            .counters
            .add(Counter::MessagesAnnounced, (owner.protocol != Protocol::Rpc).into());
        let send = Send {
            owner,
            memory: std::mem::take(memory),
            cursor: Cursor::default(),
            sent,
            len,
            grain,
            receive: TransferId(0),
            stage: SendStage::RtsSent,
            mode,
            method,
            exposure: slot
                .map_or(Exposure::None, |slot| Exposure::Slot(slot, RemoteAddress::default())),
            node: None,
        };
        Some(self.transfers.sends.table.insert(peer, send))
    }

    /// With a target, the receiver copies the bytes itself. It may still ask for them after that.
    /// `None` if the peer asks for more than there is.
    pub(super) fn on_cts(
        &mut self,
        peer: Peer,
        (id, receive): (TransferId, TransferId),
        len: u64,
        target: Option<RemoteAddress>,
        takes_optimistic: bool,
    ) -> Option<()> {
        let Transfers { sends, scheduler, .. } = self.transfers;
        let waits = |send: &&mut Send| {
            send.stage == SendStage::RtsSent || matches!(send.exposure, Exposure::Slot(..))
        };
        let Some(send) = sends.table.named_by(peer, id).filter(waits) else {
            // It has crossed a withdrawal.
            self.control(peer, &Body::Abort { receive }.encode());
            return Some(());
        };
        let sent = if takes_optimistic { send.sent } else { 0 };
        let len = usize::try_from(len).ok().filter(|len| (sent..=send.len).contains(len))?;
        match (&mut send.exposure, target) {
            (Exposure::Slot(_, place), Some(target)) => *place = target,
            (&mut Exposure::Slot(slot, _), None) => {
                self.peers.revoke(slot);
                send.exposure = Exposure::None;
            }
            (_, Some(_)) => return None,
            (_, None) => {}
        }
        if let (Method::ZeroCopy { is_kept }, Some(buffer), 1..) =
            (send.method, send.memory.buffer(), len)
        {
            let exposed = self.peers.expose_to_net((peer, index(id) as u32), buffer, len, is_kept);
            send.exposure = exposed.map_or(Exposure::None, Exposure::Net);
        }
        (send.receive, send.len, send.sent, send.cursor) = (receive, len, sent, Cursor::at(sent));
        let protocol = send.owner.protocol;
        send.node.get_or_insert_with(|| scheduler.add_bulk(peer, protocol, id));
        if std::mem::replace(&mut send.stage, SendStage::Sending) == SendStage::RtsSent {
            self.on_matched(peer, protocol);
        }
        Some(())
    }

    fn on_matched(&mut self, peer: Peer, protocol: Protocol) {
        if protocol == Protocol::Tagged {
            self.transfers.scheduler.lanes[peer].unmatched -= 1;
            self.unblock(peer, protocol);
        }
    }

    /// Gives a send in a queue of bulk its turn. It leaves the queue once it has no more to do.
    pub(super) fn send_piece(&mut self, id: TransferId) -> Piece {
        let Transfers { sends, scheduler, store, .. } = self.transfers;
        let Some((peer, send)) = sends.table.get_mut(id) else { return Piece::NoRoom };
        let mut leave_queue = |send: &mut Send| {
            send.node
                .take()
                .into_iter()
                .for_each(|node| scheduler.remove_bulk(peer, send.owner.protocol, node));
        };
        if let Exposure::Slot(slot, target) = send.exposure {
            if send
                .memory
                .buffer()
                .is_some_and(|bytes| self.peers.put(peer, slot, target, &bytes[..send.len]))
            {
                return Piece::Copied;
            }
            leave_queue(send);
            return Piece::Sent(0);
        }
        // Even no bytes take a frame, which tells the receiver that the send still stands.
        let room = self.peers.piece(peer);
        let len = (room - room % send.grain).min(send.len - send.sent);
        let head = Body::data_head(send.receive, send.sent, len);
        let is_packed = match (&send.exposure, &send.memory) {
            _ if room < send.grain => false,
            // SAFETY: the send keeps its memory until `release` has revoked the exposure, and
            // the engine drops its transport first.
            (Exposure::Net(exposure), Memory::One(bytes)) => unsafe {
                self.peers.pack_exposed(peer, head, exposure, &bytes[send.sent..][..len])
            },
            (_, memory) => {
                self.peers.pack_with(peer, head, |out| memory.read(&mut send.cursor, store, out))
            }
        };
        if !is_packed {
            return Piece::NoRoom;
        }
        send.sent += len;
        if send.sent == send.len {
            leave_queue(send);
            send.stage = SendStage::Sent;
            if send.mode == Mode::Streamed {
                self.end_send(id, Ok(()));
            }
        }
        Piece::Sent(len)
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
                || (send.stage == SendStage::Sending && matches!(send.exposure, Exposure::Slot(..)))
        };
        if self.transfers.sends.table.named_by(peer, id).filter(may_be_whole).is_some() {
            self.end_send(id, Ok(()));
        }
    }

    pub(super) fn on_reject(&mut self, peer: Peer, id: TransferId, why: Rejection) {
        let interruption =
            match (self.transfers.sends.table.named_by(peer, id).map(|send| send.stage), why) {
                (None, _) => return,
                (_, Rejection::Closing) => Interruption::Gone,
                (Some(SendStage::RtsSent), Rejection::Withdrawn) => Interruption::Cancelled,
                _ => Interruption::Aborted,
            };
        self.end_send(id, Err(interruption));
    }

    /// Ends a send, and tells the receiver if that has sent its CTS. For one that is
    /// [sent](SendStage::Sent) it is too late, and this only starts to take its memory back.
    pub fn cancel_send(&mut self, id: TransferId) {
        let Some((peer, &Send { stage, receive, .. })) = self.transfers.sends.table.get(id) else {
            return;
        };
        match stage {
            SendStage::Sent => {
                self.release(id);
                return;
            }
            SendStage::Sending => self.control(peer, &Body::Abort { receive }.encode()),
            SendStage::RtsSent | SendStage::Ending(_) => {}
        }
        self.end_send(id, Err(Interruption::Cancelled));
    }

    /// Ends a send at whatever stage, without a word.
    pub fn abandon_send(&mut self, id: TransferId) {
        self.end_send(id, Err(Interruption::Cancelled));
    }

    fn end_send(&mut self, id: TransferId, result: Result<(), Interruption>) {
        let Transfers { sends, scheduler, .. } = self.transfers;
        let is_running =
            |(_, send): &(Peer, &mut Send)| !matches!(send.stage, SendStage::Ending(_));
        let Some((peer, send)) = sends.table.get_mut(id).filter(is_running) else { return };
        let protocol = send.owner.protocol;
        send.node.take().into_iter().for_each(|node| scheduler.remove_bulk(peer, protocol, node));
        let is_whole = matches!(send.exposure, Exposure::Slot(slot, _) if self.peers.revoke(slot));
        let ending = SendStage::Ending(if is_whole { Ok(()) } else { result });
        if std::mem::replace(&mut send.stage, ending) == SendStage::RtsSent {
            self.on_matched(peer, protocol);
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
            waiting @ Exposure::Revoking(_) => send.exposure = waiting,
            Exposure::None | Exposure::Slot(..) => {}
        }
        matches!(send.exposure, Exposure::None)
    }

    fn hand_back(&mut self, id: TransferId) {
        if let Some(SendStage::Ending(result)) = self.transfers.send_stage(id) {
            let Send { owner, memory, .. } = self.transfers.sends.table.remove(id);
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

/// Sends as many of `bytes` as the transport takes, and returns how many.
fn send_optimistic(peers: &mut Peers, peer: Peer, send: TransferId, bytes: &[u8]) -> usize {
    // The RTS leaves by itself, so that the CTS crosses meanwhile.
    peers.flush();
    let mut sent = 0;
    for bytes in bytes.chunks(OPTIMISTIC_PIECE) {
        if !peers.send_frame(
            peer,
            &Body::Optimistic { send, offset: sent as u32, bytes }.encode(),
            Urgency::Now,
        ) {
            break;
        }
        sent += bytes.len();
    }
    sent
}
