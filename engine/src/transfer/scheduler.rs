//! What waits to be sent to each peer, and in which order it leaves.
//!
//! Control frames go first, then short messages, then bulk. The protocols take turns, by message
//! for short ones and by bytes for bulk, and so do the transfers of one protocol. Short messages
//! that have overtaken bulk by a quantum wait for it, so nothing starves anything else.
//!
//! A lane is visited only while it has something that could leave, and only at its queues' fronts.

use std::collections::VecDeque;

use super::credit::Account;
use super::pacing::Paced;
use super::{Channel, Expulsion, PROTOCOLS, Protocol, Transfers};
use crate::memory::{Cursor, Node, Nodes, Queue, Reserve, Reserved, Stored};
use crate::names::{Peer, PerPeer};
use crate::transport::{BulkSize, Peers, Urgency};
use crate::wire::frame::{HEAD, Head, Outgoing};
use crate::wire::transfer::TransferId;

/// The bytes that a transfer sends in its turn, and by which short messages may overtake bulk.
const QUANTUM: u32 = 128 << 10;
/// The bulk frames that a lane sends in one visit, so that a fast reader cannot keep the core here.
const BURST: usize = 40;
/// In a lane's flags, beside a bit for each protocol that is blocked.
const ACTIVE: u8 = 1 << 7;

/// What became of a short message when its turn came.
pub(crate) enum Start {
    /// It has left with so many bytes, or needs to no more.
    Sent(usize),
    /// The transport has no room for it now.
    NoRoom,
    /// Its protocol can send nothing to this peer until [`Channel::unblock`].
    Blocked,
}

/// What a transfer did with its turn.
pub(super) enum Piece {
    Sent(BulkSize),
    /// It has copied a chunk to a local peer, which is work enough for one visit.
    Copied,
    NoRoom,
}

#[derive(Default)]
pub(super) struct Lane {
    flags: u8,
    /// Whose turn it is among the protocols' short messages, and among their bulk.
    next_short: u8,
    next_bulk: u8,
    /// The bytes that the transfer whose turn it is has sent.
    served: u32,
    /// The bytes of short messages that bulk has waited for, less those of its own since.
    overtaken: u32,
    /// Those of the frames in `control` and `replies`.
    queued_bytes: u32,
    pub credit: [Account; 2],
    control: Queue,
    /// Short messages that have been copied aside whole.
    replies: Queue,
    /// By protocol: the tokens of short messages, and the transfers that have had their CTS.
    short: [Queue; PROTOCOLS],
    bulk: [Queue; PROTOCOLS],
    /// Tagged sends that have had no CTS yet.
    pub unmatched: u32,
    /// Bulk frames so far, in either direction.
    pub moved: u32,
    /// The peer's send whose optimistic data comes next, and the receive that takes it if there is one.
    pub optimistic: Option<(TransferId, Option<TransferId>)>,
    /// Sends with optimistic data that have had no CTS yet.
    pub optimistic_sends: u8,
    /// What the peer has asked to be paced, and what this core has asked of it.
    pub asked: Paced,
    pub told: Paced,
}

impl Lane {
    fn is_blocked(&self, protocol: Protocol) -> bool {
        self.flags & 1 << protocol as u8 != 0
    }

    fn has_short(&self) -> bool {
        let is_ready =
            |protocol| !self.short[protocol as usize].is_empty() && !self.is_blocked(protocol);
        !self.replies.is_empty() || Protocol::ALL.into_iter().any(is_ready)
    }

    fn has_bulk(&self) -> bool {
        self.bulk.iter().any(|queue| !queue.is_empty())
    }

    fn owes_bulk(&self) -> bool {
        self.overtaken >= QUANTUM && self.has_bulk()
    }

    fn note_short(&mut self, len: usize) {
        self.overtaken =
            if self.has_bulk() { self.overtaken.saturating_add((HEAD + len) as u32) } else { 0 };
    }

    /// Whether a short message may leave now, without queueing.
    #[inline(always)]
    pub fn lets_pass(&mut self, protocol: Protocol, len: usize) -> bool {
        self.flags & (ACTIVE | 1 << protocol as u8) == 0 || self.lets_overtake(protocol, len)
    }

    #[cold]
    fn lets_overtake(&mut self, protocol: Protocol, len: usize) -> bool {
        let is_behind = !self.control.is_empty() || self.has_short() || self.is_blocked(protocol);
        let may_pass = !is_behind && !self.owes_bulk();
        if may_pass {
            self.note_short(len);
        }
        may_pass
    }
}

#[derive(Default)]
pub(super) struct Scheduler {
    pub lanes: PerPeer<Lane>,
    /// The lanes that have something that could leave.
    active: VecDeque<Peer>,
    tokens: Nodes<u64>,
    frames: Nodes<(Head, Stored)>,
    queued_bytes: usize,
}

impl Scheduler {
    /// Makes room for so many sends, or frames, or lanes with something to send.
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.active.reserve_total(total)?;
        self.tokens.reserve_total(total)?;
        self.frames.reserve_total(total)
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    /// Whether the lanes that have something to send have nothing but that protocol's bulk.
    pub fn has_only_bulk_of(&self, protocol: Protocol) -> bool {
        self.active.iter().map(|&peer| &self.lanes[peer]).all(|lane| {
            let is_empty =
                |other: Protocol| other == protocol || lane.bulk[other as usize].is_empty();
            lane.control.is_empty() && !lane.has_short() && Protocol::ALL.into_iter().all(is_empty)
        })
    }

    fn wake(&mut self, peer: Peer) {
        let lane = self.lanes.entry(peer);
        if lane.flags & ACTIVE == 0 {
            lane.flags |= ACTIVE;
            self.active.push_back(peer);
        }
    }

    pub fn add_bulk(&mut self, peer: Peer, protocol: Protocol, send: TransferId) -> Node {
        self.wake(peer);
        self.tokens.push(&mut self.lanes[peer].bulk[protocol as usize], send.0)
    }

    pub fn remove_bulk(&mut self, peer: Peer, protocol: Protocol, node: Node) {
        self.tokens.remove(&mut self.lanes[peer].bulk[protocol as usize], node);
    }
}

impl Transfers {
    /// The bytes of all frames that wait for room.
    #[inline(always)]
    pub fn queued_bytes(&self) -> usize {
        self.scheduler.queued_bytes
    }

    pub fn queued_bytes_for(&self, peer: Peer) -> usize {
        self.scheduler.lanes.get(peer).map_or(0, |lane| lane.queued_bytes as usize)
    }

    /// Whether a protocol's short messages to `peer` wait for something other than room.
    pub fn is_blocked(&self, peer: Peer, protocol: Protocol) -> bool {
        self.scheduler.lanes.get(peer).is_some_and(|lane| lane.is_blocked(protocol))
    }

    /// Whether nothing is left but frames for peers that have yet to answer a handshake.
    pub fn is_drained(&self, peers: &Peers) -> bool {
        self.is_still() && self.scheduler.active.iter().all(|&peer| peers.is_connecting(peer))
    }

    /// Whether there is nothing to send.
    #[inline(always)]
    pub fn is_sent(&self) -> bool {
        self.scheduler.is_idle()
    }
}

impl Channel<'_> {
    /// Whether a short message of `len` bytes may leave now, without queueing.
    #[inline(always)]
    pub fn lets_pass(&mut self, peer: Peer, protocol: Protocol, len: usize) -> bool {
        self.transfers.scheduler.lanes.entry(peer).lets_pass(protocol, len)
    }

    /// Has a control frame sent ahead of all messages that wait, and behind other control frames.
    pub fn control(&mut self, peer: Peer, frame: &Outgoing<'_>) {
        self.keep(peer, frame, |lane| &mut lane.control);
    }

    /// Sends a short message that needs no credit: now if it can be, and otherwise from a copy.
    #[inline(always)]
    pub fn reply(&mut self, peer: Peer, frame: &Outgoing<'_>, urgency: Urgency) {
        if !(self.lets_pass(peer, Protocol::Rpc, frame.len())
            && self.peers.send_frame(peer, frame, urgency))
        {
            self.keep(peer, frame, |lane| &mut lane.replies);
        }
    }

    #[inline(never)]
    fn keep(&mut self, peer: Peer, frame: &Outgoing<'_>, queue: fn(&mut Lane) -> &mut Queue) {
        if self.peers.table.is_gone(peer) {
            return;
        }
        let (Transfers { scheduler, store, .. }, mut cursor) =
            (&mut *self.transfers, Cursor::default());
        let room = scheduler.frames.reserve_total(scheduler.frames.len() + 1);
        if room.and(store.make_room(frame.head.body_len())).is_err() {
            return self.expel(peer, Expulsion::NoMemory);
        }
        let body = store
            .put(frame.head.body_len(), |out| cursor.gather(&[frame.prefix(), frame.payload], out));
        scheduler.wake(peer);
        let lane = &mut scheduler.lanes[peer];
        scheduler.frames.push(queue(lane), (frame.head, body));
        lane.queued_bytes += frame.len() as u32;
        scheduler.queued_bytes += frame.len();
    }

    /// Queues a short message, for whose `token` the protocol is asked to start it in its turn.
    pub fn enqueue(&mut self, peer: Peer, protocol: Protocol, token: u64) -> Node {
        let scheduler = &mut self.transfers.scheduler;
        if !scheduler.lanes.entry(peer).is_blocked(protocol) {
            scheduler.wake(peer);
        }
        scheduler.tokens.push(&mut scheduler.lanes[peer].short[protocol as usize], token)
    }

    /// Takes out a short message before its turn.
    pub fn dequeue(&mut self, peer: Peer, protocol: Protocol, node: Node) {
        let Scheduler { lanes, tokens, .. } = &mut self.transfers.scheduler;
        let queue = &mut lanes[peer].short[protocol as usize];
        let was_first = tokens.front(queue).is_some_and(|first| first.0 == node);
        tokens.remove(queue, node);
        if was_first {
            self.unblock(peer, protocol);
        }
    }

    /// Has the protocol asked again, since what it was blocked on may have changed.
    pub fn unblock(&mut self, peer: Peer, protocol: Protocol) {
        let lane = self.transfers.scheduler.lanes.entry(peer);
        if lane.is_blocked(protocol) {
            lane.flags &= !(1 << protocol as u8);
            self.transfers.scheduler.wake(peer);
        }
    }

    /// Drops the frames for a peer that has gone. Its short messages still get their turns.
    pub(super) fn clear_lane(&mut self, peer: Peer) {
        while self.pop_frame(peer, |lane| &mut lane.control)
            || self.pop_frame(peer, |lane| &mut lane.replies)
        {}
        Protocol::ALL.into_iter().for_each(|protocol| self.unblock(peer, protocol));
        self.transfers.scheduler.lanes[peer].optimistic = None;
    }

    fn pop_frame(&mut self, peer: Peer, queue: fn(&mut Lane) -> &mut Queue) -> bool {
        let Transfers { scheduler, store, .. } = self.transfers;
        let lane = &mut scheduler.lanes[peer];
        let Some((_, body)) = scheduler.frames.pop(queue(lane)) else { return false };
        lane.queued_bytes -= (HEAD + body.len()) as u32;
        scheduler.queued_bytes -= HEAD + body.len();
        store.drain(body, |_| {});
        true
    }

    /// Packs the first frame of a queue, and returns its length if there was one with room.
    fn pack_frame(&mut self, peer: Peer, queue: fn(&mut Lane) -> &mut Queue) -> Option<usize> {
        let (Transfers { scheduler, store, .. }, mut offset) = (&mut *self.transfers, 0);
        let (_, &(head, ref body)) = scheduler.frames.front(queue(&mut scheduler.lanes[peer]))?;
        let fill = |out: &mut [u8]| {
            store.read(body, offset, out);
            offset += out.len();
        };
        (self.peers.pack_with(peer, head, fill) && self.pop_frame(peer, queue))
            .then_some(head.body_len())
    }

    /// Sends the control frames, and all that is packed, without waiting for the end of the pass.
    pub fn flush_control(&mut self) {
        for at in 0..self.transfers.scheduler.active.len() {
            let peer = self.transfers.scheduler.active[at];
            while self.pack_frame(peer, |lane| &mut lane.control).is_some() {}
        }
        if !self.peers.is_in_batch() {
            self.peers.flush();
        }
    }

    /// Packs what the transports have room for, and returns the number of frames. `start` starts a
    /// protocol's short message, and must not dequeue it.
    #[inline(never)]
    pub fn schedule(
        &mut self,
        start: &mut impl FnMut(&mut Channel<'_>, Protocol, u64) -> Start,
    ) -> usize {
        let mut frames = 0;
        for _ in 0..self.transfers.scheduler.active.len() {
            let Some(peer) = self.transfers.scheduler.active.pop_front() else { break };
            while self.pack_frame(peer, |lane| &mut lane.control).is_some() {
                frames += 1;
            }
            // An RTS must not overtake the withdrawal that made room for it.
            if self.transfers.scheduler.lanes[peer].control.is_empty() {
                frames += self.serve_short(peer, start) + self.serve_bulk(peer);
            }
            let Scheduler { lanes, active, .. } = &mut self.transfers.scheduler;
            let lane = &mut lanes[peer];
            match !lane.control.is_empty() || lane.has_short() || lane.has_bulk() {
                true => active.push_back(peer),
                false => lane.flags &= !ACTIVE,
            }
        }
        // When a transport is short of room, another peer goes first next time.
        let active = &mut self.transfers.scheduler.active;
        match active.len() {
            0 => active.clear(),
            _ => active.rotate_left(1),
        }
        frames
    }

    fn serve_short(
        &mut self,
        peer: Peer,
        start: &mut impl FnMut(&mut Channel<'_>, Protocol, u64) -> Start,
    ) -> usize {
        let mut frames = 0;
        loop {
            let Scheduler { lanes, tokens, .. } = &self.transfers.scheduler;
            let lane = &lanes[peer];
            if !lane.has_short() || lane.owes_bulk() {
                return frames;
            }
            // The replies have the turn after the last protocol.
            let turn = usize::from(lane.next_short);
            let len = match Protocol::ALL
                .get(turn)
                .map(|&protocol| (protocol, tokens.front(&lane.short[turn])))
            {
                None if !lane.replies.is_empty() => {
                    match self.pack_frame(peer, |lane| &mut lane.replies) {
                        None => return frames,
                        sent => sent,
                    }
                }
                Some((protocol, Some((node, &token)))) if !lane.is_blocked(protocol) => {
                    let started = start(self, protocol, token);
                    let Scheduler { lanes, tokens, .. } = &mut self.transfers.scheduler;
                    match started {
                        Start::NoRoom => return frames,
                        Start::Blocked => lanes[peer].flags |= 1 << turn,
                        Start::Sent(_) => _ = tokens.remove(&mut lanes[peer].short[turn], node),
                    }
                    if let Start::Sent(len) = started { Some(len) } else { None }
                }
                _ => None,
            };
            let lane = &mut self.transfers.scheduler.lanes[peer];
            lane.next_short = (lane.next_short + 1) % (Protocol::ALL.len() as u8 + 1);
            len.into_iter().for_each(|len| lane.note_short(len));
            frames += usize::from(len.is_some());
        }
    }

    fn serve_bulk(&mut self, peer: Peer) -> usize {
        let has_calls =
            !self.transfers.scheduler.lanes[peer].bulk[Protocol::Rpc as usize].is_empty();
        let (mut frames, mut paced) = (0, has_calls.then(|| self.paced_burst(peer)).flatten());
        while frames < BURST && self.transfers.scheduler.lanes[peer].has_bulk() {
            let Scheduler { lanes, tokens, .. } = &self.transfers.scheduler;
            let first = tokens.front(&lanes[peer].bulk[usize::from(lanes[peer].next_bulk)]);
            let send = first.map(|(_, &send)| TransferId(send));
            let is_call = send.is_some() && lanes[peer].next_bulk == Protocol::Rpc as u8;
            if is_call && paced == Some(0) {
                break;
            }
            let quantum = QUANTUM.saturating_sub(lanes[peer].served) as usize;
            let len = paced.filter(|_| is_call).map_or(quantum, |left| left.min(quantum));
            let most = BulkSize { frames: BURST - frames, bytes: len };
            let (len, cost) = match send.map(|send| self.send_piece(send, most)) {
                Some(Piece::NoRoom) => break,
                Some(Piece::Sent(BulkSize { frames: count, bytes: len })) => (len as u32, count),
                Some(Piece::Copied) => (QUANTUM, BURST),
                None => (0, 0),
            };
            frames += cost;
            if let Some(left) = paced.as_mut().filter(|_| is_call) {
                // The burst ends before a piece that would not fit.
                *left = left
                    .checked_sub(len as usize)
                    .filter(|&left| left >= len as usize / cost)
                    .unwrap_or(0);
                self.on_paced(peer, len as usize);
            }
            let lane = &mut self.transfers.scheduler.lanes[peer];
            (lane.served, lane.overtaken) = (lane.served + len, lane.overtaken.saturating_sub(len));
            lane.moved = lane.moved.wrapping_add(cost as u32);
            if send.is_none() || lane.served >= QUANTUM {
                (lane.served, lane.next_bulk) =
                    (0, (lane.next_bulk + 1) % Protocol::ALL.len() as u8);
                send.into_iter().for_each(|send| self.requeue(send));
            }
        }
        frames
    }
}
