//! What calls keep for each peer: who it is, and what waits to be sent to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::names::{PeerEvent, PeerId};
use crate::memory::copy;
use crate::names::{Peer, PerPeer};
use crate::protocol::tagged::Cursor;
use crate::transport::Transport;
use crate::transport::shm::SendRings;
use crate::wire::frame::{HEAD, Head};
use crate::wire::rpc::Body;

/// A long request or reply whose receiver has accepted it.
#[derive(Clone, Copy)]
pub(super) enum Bulk {
    Request(u64),
    Reply(u64),
}

#[derive(Default)]
pub(super) struct Lane {
    serial: u64,
    is_open: bool,
    /// Why it has closed, until the next peer takes its place.
    pub cause: Option<Arc<str>>,
    /// This core's calls that the peer has had, and has not ended.
    pub in_flight: usize,
    /// Those that have not been sent.
    pub waiting: VecDeque<u64>,
    pub bulk: VecDeque<Bulk>,
    /// Whole frames, from `packed` on.
    frames: Vec<u8>,
    packed: usize,
    is_busy: bool,
}

impl Lane {
    pub fn queued(&self) -> usize {
        self.frames.len() - self.packed
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    pub lanes: PerPeer<Lane>,
    pub busy: Vec<Peer>,
    /// The bytes of all frames that wait.
    pub queued: usize,
    /// `None` unless the program listens for them.
    pub events: Option<VecDeque<PeerEvent>>,
}

impl Lanes {
    /// The id of the peer that is there now, for which this opens the lane if need be.
    #[inline(always)]
    pub fn open(&mut self, peer: Peer) -> PeerId {
        if !self.lanes.entry(peer).is_open {
            self.renew(peer);
        }
        PeerId { slot: peer.0, serial: self.lanes[peer].serial }
    }

    #[cold]
    fn renew(&mut self, peer: Peer) {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let (serial, is_busy) = (SERIALS.fetch_add(1, Relaxed), self.lanes[peer].is_busy);
        self.lanes[peer] = Lane { serial, is_open: true, is_busy, ..Lane::default() };
        let joined = PeerEvent::Joined { peer: PeerId { slot: peer.0, serial } };
        self.events.iter_mut().for_each(|events| events.push_back(joined.clone()));
    }

    /// The lane, or else why its peer has gone if that is still known.
    #[inline(always)]
    pub fn find(&mut self, id: PeerId) -> Result<&mut Lane, Option<Arc<str>>> {
        match self.lanes.get_mut(id.peer()).filter(|lane| lane.serial == id.serial) {
            Some(lane) if lane.is_open => Ok(lane),
            closed => Err(closed.and_then(|lane| lane.cause.clone())),
        }
    }

    pub fn close(&mut self, peer: Peer, is_lost: bool, reason: Arc<str>) {
        let Some(lane) = self.lanes.get_mut(peer).filter(|lane| lane.is_open) else { return };
        self.queued -= lane.queued();
        *lane = Lane {
            serial: lane.serial,
            cause: Some(reason.clone()),
            is_busy: lane.is_busy,
            ..Lane::default()
        };
        let left =
            PeerEvent::Left { peer: PeerId { slot: peer.0, serial: lane.serial }, is_lost, reason };
        self.events.iter_mut().for_each(|events| events.push_back(left.clone()));
    }

    pub fn wake(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.lanes[peer].is_busy, true) {
            self.busy.push(peer);
        }
    }

    /// Sends a frame on an open lane: straight into the peer's ring if there is one to hand and
    /// nothing is ahead of it, and otherwise with the next turn.
    #[inline(always)]
    pub fn send(&mut self, outlets: Option<&mut SendRings>, peer: Peer, id: u64, body: Body<'_>) {
        let is_next = self.lanes[peer].frames.is_empty();
        if !outlets.is_some_and(|outlets| is_next && publish(outlets, peer, id, body)) {
            self.queue(peer, id, body);
        }
    }

    /// Queues a frame, unless the peer has gone. A one-way call can outlive its caller.
    pub fn answer(&mut self, peer: PeerId, id: u64, body: Body<'_>) {
        if self.find(peer).is_ok() {
            self.queue(peer.peer(), id, body);
        }
    }

    #[inline(never)]
    pub fn queue(&mut self, peer: Peer, id: u64, body: Body<'_>) {
        let frame = body.encode(id);
        for part in [&frame.head.to_bytes()[..], frame.words(), frame.bytes] {
            self.lanes[peer].frames.extend_from_slice(part);
        }
        self.queued += HEAD + frame.head.body_len();
        self.wake(peer);
    }

    /// Packs the frames that there is room for, and returns their number.
    pub fn pack(&mut self, peer: Peer, peers: &mut Transport) -> usize {
        let (lane, mut count) = (&mut self.lanes[peer], 0);
        while let Some((head, rest)) = Head::parse(&lane.frames[lane.packed..]) {
            let mut cursor = Cursor::default();
            if !peers.push(peer, head, |out| cursor.gather(&[rest], out)) {
                break;
            }
            lane.packed += HEAD + head.body_len();
            self.queued -= HEAD + head.body_len();
            count += 1;
        }
        if 2 * lane.packed >= lane.frames.len() {
            lane.frames.drain(..std::mem::take(&mut lane.packed));
        }
        count
    }

    /// Keeps those lanes busy that could send more, given room.
    pub fn sweep(&mut self, window: usize) {
        self.busy.retain(|&peer| {
            let lane = &mut self.lanes[peer];
            let can_start = !lane.waiting.is_empty() && lane.in_flight < window;
            lane.is_busy = can_start || !lane.frames.is_empty() || !lane.bulk.is_empty();
            lane.is_busy
        });
        // When the fabric is short of room, another peer goes first next time.
        if self.busy.len() > 1 {
            self.busy.rotate_left(1);
        }
    }
}

/// Writes a frame into a neighbour's ring, and lets it see that. False if there is no room.
#[inline(always)]
pub(super) fn publish(outlets: &mut SendRings, peer: Peer, id: u64, body: Body<'_>) -> bool {
    let frame = body.encode(id);
    outlets.push(peer, frame.head, true, |out| {
        let (words, bytes) = out.split_at_mut(frame.words().len());
        words.copy_from_slice(frame.words());
        copy(bytes, frame.bytes);
    })
}

/// Packs a frame. False if there is no room for it now.
pub(super) fn push(peers: &mut Transport, peer: Peer, id: u64, body: Body<'_>) -> bool {
    let (frame, mut cursor) = (body.encode(id), Cursor::default());
    peers.push(peer, frame.head, |out| cursor.gather(&[frame.words(), frame.bytes], out))
}
