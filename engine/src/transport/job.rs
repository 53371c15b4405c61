//! A job: a map from ranks to peers, which is filled in as they are contacted.

use std::sync::Arc;

use super::address::AddressVector;
use super::table::{Contact, Role};
use crate::error::Error;
use crate::names::{Peer, Rank};

pub(crate) struct Job {
    pub own: Rank,
    pub addresses: Arc<AddressVector>,
    /// One more than each rank's peer number, so that ranks never contacted stay untouched zeroes.
    peers: Vec<u32>,
    contacted: u32,
}

impl Job {
    pub fn new(own: Rank, addresses: Arc<AddressVector>) -> Job {
        Job { own, peers: vec![0; addresses.size() as usize], addresses, contacted: 0 }
    }

    pub fn size(&self) -> u32 {
        self.addresses.size()
    }

    /// `None` unless there has been contact.
    #[inline(always)]
    pub fn find(&self, rank: Rank) -> Option<Peer> {
        self.peers.get(rank.0 as usize)?.checked_sub(1).map(Peer)
    }

    /// How to reach a rank. `None` if the job has no such one.
    pub(super) fn contact(&self, rank: Rank) -> Option<Contact> {
        Some(Contact {
            name: rank.into(),
            alias: self.own.into(),
            address: self.addresses.workers.get(rank.0 as usize)?.clone(),
            key: self.addresses.key.clone(),
            fabric: self.addresses.choose(self.own, rank),
            role: Role::Member,
        })
    }

    pub(super) fn bind(&mut self, rank: Rank, peer: Peer) {
        self.peers[rank.0 as usize] = peer.0 + 1;
        self.contacted += 1;
    }

    pub fn knows_everyone(&self) -> bool {
        self.contacted == self.size()
    }

    pub fn no_such_rank(&self, rank: Rank) -> Error {
        Error::InvalidRank { rank, size: self.size() }
    }
}
