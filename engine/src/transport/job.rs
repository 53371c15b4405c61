//! Ranks: a map from them to peers, which is filled in as they are contacted.
//!
//! A job's address vector is fixed. A core outside any job is rank 0 of a job of one, and gives
//! further ranks to the peers that are added later.

use std::sync::Arc;

use super::added::Added;
use super::address::AddressVector;
use super::table::{Contact, Role};
use crate::error::Error;
use crate::names::{Peer, Rank};

pub(crate) struct Job {
    pub own: Rank,
    pub addresses: Arc<AddressVector>,
    pub added: Option<Box<Added>>,
    /// One more than each rank's peer number, so that ranks never contacted stay untouched zeroes.
    peers: Vec<u32>,
    contacted: u32,
    pub departed: u32,
}

impl Job {
    pub fn new(own: Rank, addresses: Arc<AddressVector>) -> Job {
        Job {
            own,
            peers: vec![0; addresses.size() as usize],
            addresses,
            added: None,
            contacted: 0,
            departed: 0,
        }
    }

    /// The number of ranks so far.
    pub fn size(&self) -> u32 {
        self.added.as_ref().map_or(self.addresses.size(), |added| added.ranks())
    }

    /// The ranks that have been contacted and have not gone.
    pub fn present(&self) -> u32 {
        self.contacted - self.departed
    }

    /// `None` unless there has been contact.
    #[inline(always)]
    pub fn find(&self, rank: Rank) -> Option<Peer> {
        self.peers.get(rank.0 as usize)?.checked_sub(1).map(Peer)
    }

    /// How to reach a rank. `None` if there is no such one.
    pub fn contact(&self, rank: Rank) -> Option<Contact> {
        let Some(address) = self.addresses.workers.get(rank.0 as usize) else {
            return self.added.as_ref()?.contact(rank);
        };
        Some(Contact {
            name: rank.into(),
            alias: self.own.into(),
            address: address.clone(),
            key: self.addresses.key.clone(),
            fabric: self.addresses.choose(self.own, rank),
            role: Role::Member,
        })
    }

    /// Why this core shares no fabric with a rank.
    pub(super) fn why_none(&self, rank: Rank) -> String {
        match self.added.as_ref().and_then(|added| Some((added, added.contact(rank)?))) {
            Some((added, contact)) => added.why_none(&contact.address),
            None => self.addresses.why_none(self.own, rank),
        }
    }

    pub(super) fn bind(&mut self, rank: Rank, peer: Peer) {
        self.peers.resize(self.size() as usize, 0);
        self.peers[rank.0 as usize] = peer.0 + 1;
        self.contacted += 1;
    }

    /// Whether no new member can ever make contact.
    pub fn knows_everyone(&self) -> bool {
        self.contacted == self.size() && self.added.is_none()
    }

    pub fn no_such_rank(&self, rank: Rank) -> Error {
        Error::InvalidRank { rank, size: self.size() }
    }
}
