//! The address vector of a core outside any job, which grows as peers are added or make contact.
//!
//! Each such core has a random secret, which is in its address. A hello is sealed with the secret of
//! the core that it goes to, and so is that core's answer. So only one end needs the other's address.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::address::{TransportAddress, WorkerAddress};
use super::table::{Contact, Role};
use crate::config::MAX_RANKS;
use crate::error::{Error, Result};
use crate::names::{FabricKind, Name, Rank};
use crate::wire::handshake::{Handshake, Introduction, Refusal, ReplyAddress};
use crate::wire::key::Key;
use crate::wire::{VERSION, encode, version_mismatch};

/// What a program carries from one core to another, after the version of the wire protocol.
#[derive(Serialize, Deserialize)]
struct Address {
    secret: [u8; 16],
    worker: WorkerAddress,
}

impl Address {
    /// The core's key, and the number that names it in handshakes.
    fn credentials(&self) -> (Arc<Key>, u64) {
        let key = Key::new(&self.secret);
        let id = u64::from_le_bytes(key.digest(b"id").as_chunks().0[0]);
        (key.into(), id)
    }
}

pub(crate) struct Added {
    own: Address,
    pub(super) key: Arc<Key>,
    id: u64,
    /// Each with its id, from rank 1 on.
    contacts: Vec<(Contact, u64)>,
    ranks: HashMap<u64, Rank>,
}

impl Added {
    pub fn new(secret: [u8; 16], worker: WorkerAddress) -> Added {
        let own = Address { secret, worker };
        let (key, id) = own.credentials();
        Added { own, key, id, contacts: Vec::new(), ranks: [(id, Rank(0))].into() }
    }

    pub fn own_address(&self) -> Vec<u8> {
        [&VERSION.to_le_bytes()[..], &encode(&self.own)].concat()
    }

    /// The number of ranks, with this core's.
    pub fn ranks(&self) -> u32 {
        self.ranks.len() as u32
    }

    fn entry(&self, rank: Rank) -> Option<&(Contact, u64)> {
        self.contacts.get((rank.0 as usize).checked_sub(1)?)
    }

    pub fn contact(&self, rank: Rank) -> Option<Contact> {
        self.entry(rank).map(|entry| entry.0.clone())
    }

    /// Whether this core's id is below that of a rank's.
    pub fn is_below(&self, rank: Rank) -> bool {
        self.entry(rank).is_some_and(|&(_, id)| self.id < id)
    }

    pub fn why_none(&self, theirs: &WorkerAddress) -> String {
        self.own.worker.why_none(theirs)
    }

    /// The rank of the core with this address.
    pub fn add(&mut self, address: &[u8]) -> Result<Rank> {
        let invalid = |reason| Error::invalid(reason);
        let malformed = invalid("that is not the address of a core, or not the whole of it");
        let (version, rest) = address.split_first_chunk().ok_or(malformed.clone())?;
        let theirs: Address = match (u16::from_le_bytes(*version), postcard::from_bytes(rest)) {
            (VERSION, Ok(theirs)) => theirs,
            (version @ 1..=255, _) if version != VERSION => {
                return Err(Error::setup(format_args!(
                    "cannot add a peer: {}",
                    version_mismatch(version)
                )));
            }
            _ => return Err(malformed),
        };
        let ((key, id), fabric) = (theirs.credentials(), self.own.worker.choose(&theirs.worker));
        self.insert(id, theirs.worker, key, fabric)
            .ok_or(invalid("the core has as many peers as it may"))
    }

    fn insert(
        &mut self,
        id: u64,
        address: WorkerAddress,
        key: Arc<Key>,
        fabric: Option<FabricKind>,
    ) -> Option<Rank> {
        let rank = Rank(self.ranks());
        if let Some(&known) = self.ranks.get(&id) {
            return Some(known);
        } else if rank.0 >= MAX_RANKS {
            return None;
        }
        let (name, alias, address) = (rank.into(), Name::BY_ADDRESS, address.into());
        self.contacts.push((Contact { name, alias, address, key, fabric, role: Role::Member }, id));
        self.ranks.insert(id, rank);
        Some(rank)
    }

    /// Seals a handshake to `rank`. A hello says how to answer it, if that fits in `room` bytes.
    pub fn seal(&self, rank: Rank, handshake: Handshake, room: usize) -> Option<Vec<u8>> {
        let (contact, to) = self.entry(rank)?;
        let mut handshake = Handshake { from: Name::BY_ADDRESS, to: Name::BY_ADDRESS, ..handshake };
        handshake.sealing.has_peers_secret = !Arc::ptr_eq(&contact.key, &self.key);
        let key = if handshake.is_hello { &contact.key } else { &self.key };
        let seal = |reply_address| {
            handshake.seal_with(&Introduction { from: self.id, to: *to, reply_address }, key)
        };
        let WorkerAddress { host, first_window, .. } = &self.own.worker;
        let address =
            self.own.worker.on(handshake.fabric).as_ref().ok().filter(|_| handshake.is_hello);
        let reply_address = address.map(|address| ReplyAddress {
            host,
            first_window: *first_window,
            address: &address.bytes,
        });
        Some(
            Some(seal(reply_address))
                .filter(|sealed| sealed.len() <= room)
                .unwrap_or_else(|| seal(None)),
        )
    }

    /// Reads a handshake, and gives its sender a rank if that is new. `None` if it is not for this
    /// core, or from one that cannot be answered.
    pub fn open(
        &mut self,
        sealed: &[u8],
        fabric: FabricKind,
    ) -> Option<(Rank, Result<Handshake, Refusal>)> {
        let Introduction { from, to, reply_address } = Handshake::introduction(sealed)?;
        let known = self.ranks.get(&from).copied();
        let key = if Handshake::is_hello(sealed) { &self.key } else { &self.entry(known?)?.0.key };
        let opened = Handshake::open(sealed, key, fabric, Name::BY_ADDRESS);
        if opened == Err(Refusal::Foreign) || to != self.id || from == self.id {
            return None;
        }
        let introduce = || {
            let ReplyAddress { host, first_window, address } = reply_address?;
            let on = |kind| match kind == fabric {
                true => Ok(TransportAddress::new(Vec::new(), address)),
                false => Err("it made contact on another fabric".into()),
            };
            let (host, transport_addresses) =
                (host.escape_debug().to_string().into(), FabricKind::ALL.map(on));
            let address =
                WorkerAddress { host, is_oversubscribed: false, first_window, transport_addresses };
            // This end only ever answers, so it needs no key of theirs.
            self.insert(from, address, self.key.clone(), Some(fabric))
        };
        Some((known.or_else(introduce)?, opened))
    }
}
