//! What calls keep for each peer: who it is, and how many calls are with it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::deadlines::PeerClock;
use super::names::{PeerEvent, PeerId};
use crate::names::{Peer, PerPeer};
use crate::transfer::{Owner, Protocol};
use crate::wire::frame::EAGER_MAX;

#[derive(Default)]
pub(super) struct Lane {
    /// The generation of the peer that has this number.
    serial: u64,
    is_open: bool,
    /// Why it has closed, until the next peer takes its place.
    cause: Option<Arc<str>>,
    /// This core's calls that the peer has had and has not ended, and those that have not been sent.
    pub in_flight: u32,
    pub waiting: u32,
    /// The parts that it has had and has not ended.
    parts: u32,
    pub clock: PeerClock,
}

impl Lane {
    #[inline(always)]
    pub fn sent(&mut self, is_part: bool) -> &mut u32 {
        if is_part { &mut self.parts } else { &mut self.in_flight }
    }
}

pub(super) struct Lanes {
    pub lanes: PerPeer<Lane>,
    /// Where the pieces of a short request are joined.
    pub joined: Box<[u8]>,
    /// `None` unless the program listens for them.
    pub events: Option<VecDeque<PeerEvent>>,
}

impl Lanes {
    pub fn new() -> Lanes {
        Lanes { lanes: PerPeer::default(), joined: vec![0; EAGER_MAX].into(), events: None }
    }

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
        let serial = SERIALS.fetch_add(1, Relaxed);
        self.lanes[peer] = Lane { serial, is_open: true, ..Lane::default() };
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
        *lane = Lane { serial: lane.serial, cause: Some(reason.clone()), ..Lane::default() };
        let left =
            PeerEvent::Left { peer: PeerId { slot: peer.0, serial: lane.serial }, is_lost, reason };
        self.events.iter_mut().for_each(|events| events.push_back(left.clone()));
    }
}

/// What the transfer layer's tokens stand for.
#[derive(Clone, Copy)]
pub(super) enum Token {
    /// These have the slot of a call of this core's.
    Request(usize),
    Reply(usize),
    BulkRead(usize),
    BulkWritten(usize),
    /// With the server's transfer key.
    Server(usize),
}

impl Token {
    pub fn of(token: u64) -> Token {
        let index = (token >> 3) as usize;
        match token & 7 {
            0 => Token::Request(index),
            1 => Token::Reply(index),
            2 => Token::BulkRead(index),
            3 => Token::BulkWritten(index),
            _ => Token::Server(index),
        }
    }

    pub fn owner(self) -> Owner {
        let (kind, index) = match self {
            Token::Request(slot) => (0, slot),
            Token::Reply(slot) => (1, slot),
            Token::BulkRead(slot) => (2, slot),
            Token::BulkWritten(slot) => (3, slot),
            Token::Server(transfer_key) => (4, transfer_key),
        };
        Owner { protocol: Protocol::Rpc, token: (index as u64) << 3 | kind }
    }
}
