//! What calls keep for each peer: who it is, and how many calls are with it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::names::{PeerEvent, PeerId};
use crate::names::{Peer, PerPeer};
use crate::transfer::{Owner, Protocol};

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
}

#[derive(Default)]
pub(super) struct Lanes {
    pub lanes: PerPeer<Lane>,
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

/// What the transfer layer's tokens stand for: a call of this core's by its slot, or a transfer of
/// the server's by its transfer key.
#[derive(Clone, Copy)]
pub(super) enum Token {
    Caller(usize),
    Server(usize),
    /// The send of a call that has ended, while a device still reads it.
    Nobody,
}

impl Token {
    pub fn of(token: u64) -> Token {
        match (token >> 1) as usize {
            _ if token == u64::MAX => Token::Nobody,
            slot if token & 1 == 0 => Token::Caller(slot),
            transfer_key => Token::Server(transfer_key),
        }
    }

    pub fn owner(self) -> Owner {
        let token = match self {
            Token::Caller(slot) => (slot as u64) << 1,
            Token::Server(transfer_key) => (transfer_key as u64) << 1 | 1,
            Token::Nobody => u64::MAX,
        };
        Owner { protocol: Protocol::Rpc, token }
    }
}
