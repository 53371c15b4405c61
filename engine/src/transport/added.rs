//! The address vector of a core outside any job, which grows as peers are added or make contact.
//!
//! Each such core has a random secret, which is in its address. A hello is sealed with the secret of
//! the core that it goes to, and so is that core's answer. So only one end needs the other's address.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::address::{SpareAddress, TransportAddress, WorkerAddress};
use super::short_address::{self, SHORT_ADDRESS};
use super::table::{Contact, Role};
use crate::config::MAX_RANKS;
use crate::error::{Error, Result};
use crate::names::{FabricKind, Name, Rank};
use crate::wire::handshake::{Handshake, Introduction, Rail, Refusal, ReplyAddress};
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
    /// Those that are known only by their short addresses.
    partly_known: HashSet<Rank>,
    /// This core's short address, and what others make of it.
    short: ([u8; SHORT_ADDRESS], WorkerAddress),
}

impl Added {
    pub fn new(secret: [u8; 16], worker: WorkerAddress) -> Added {
        let short = short_address::shorten(&secret, &worker);
        let short = (
            short,
            short_address::expand(&short, &worker).map_or_else(|| worker.clone(), |it| it.1),
        );
        let own = Address { secret, worker };
        let (key, id) = own.credentials();
        Added {
            own,
            key,
            id,
            contacts: Vec::new(),
            ranks: [(id, Rank(0))].into(),
            partly_known: HashSet::new(),
            short,
        }
    }

    pub fn own_address(&self) -> Vec<u8> {
        [&VERSION.to_le_bytes()[..], &encode(&self.own)].concat()
    }

    pub fn short_address(&self) -> [u8; SHORT_ADDRESS] {
        self.short.0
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
        let short_version = short_address::version(address);
        let (version, rest) = address.split_first_chunk().ok_or(malformed.clone())?;
        let theirs = match short_version {
            Some(_) => short_address::expand(address, &self.own.worker)
                .map(|(secret, worker)| Address { secret, worker }),
            None => postcard::from_bytes(rest).ok(),
        };
        let theirs: Address = match (short_version.unwrap_or(u16::from_le_bytes(*version)), theirs)
        {
            (VERSION, Some(theirs)) => theirs,
            (version @ 1..=255, _) if version != VERSION => {
                return Err(Error::setup(format_args!(
                    "cannot add a peer: {}",
                    version_mismatch(version)
                )));
            }
            _ => return Err(malformed),
        };
        // Both ends must choose from the same.
        let own = if short_version.is_some() { &self.short.1 } else { &self.own.worker };
        let ((key, id), fabric, next) =
            (theirs.credentials(), own.choose(&theirs.worker), Rank(self.ranks()));
        let rank = self
            .insert(id, theirs.worker, key, fabric)
            .ok_or(invalid("the core has as many peers as it may"))?;
        self.partly_known.extend(short_version.filter(|_| rank == next).map(|_| rank));
        Ok(rank)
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

    /// Seals a handshake to `rank`. It says how to reach this core, as far as that fits in `room` bytes.
    pub fn seal(&self, rank: Rank, handshake: Handshake, room: usize) -> Option<Vec<u8>> {
        let (contact, to) = self.entry(rank)?;
        let mut handshake = Handshake { from: Name::BY_ADDRESS, to: Name::BY_ADDRESS, ..handshake };
        handshake.sealing.has_peers_secret = !Arc::ptr_eq(&contact.key, &self.key);
        let is_answer = !handshake.is_hello && handshake.on_path.is_none();
        let key = if is_answer { &self.key } else { &contact.key };
        let seal = |reply_address| {
            handshake.seal_with(&Introduction { from: self.id, to: *to, reply_address }, key)
        };
        let WorkerAddress { host, first_window, .. } = &self.own.worker;
        let address = self.own.worker.on(handshake.fabric).as_ref().ok();
        let with_spares = |count| {
            let address = address.filter(|_| handshake.is_hello || is_answer)?;
            let spares = address
                .spares
                .get(..count)?
                .iter()
                .map(|it| (it.is_udp, it.max_datagram, &*it.bytes));
            let reply_address = ReplyAddress {
                host,
                first_window: *first_window,
                address: &address.bytes,
                spares: spares.collect(),
            };
            Some(seal(Some(reply_address))).filter(|sealed| sealed.len() <= room)
        };
        Some((0..Rail::ALL.len()).rev().find_map(with_spares).unwrap_or_else(|| seal(None)))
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
        // A sender that lacks this core's secret seals with its own.
        let keys =
            [Some(&self.key), known.and_then(|rank| self.entry(rank)).map(|entry| &entry.0.key)];
        let open = |key: &Arc<Key>| Handshake::open(sealed, key, fabric, Name::BY_ADDRESS);
        let opened =
            keys.into_iter().flatten().map(open).find(|opened| *opened != Err(Refusal::Foreign))?;
        (to == self.id && from != self.id).then_some(())?;
        let address = || {
            let ReplyAddress { host, first_window, address, spares } = reply_address?;
            let spare = |&(is_udp, max_datagram, bytes): &(_, _, &[u8])| SpareAddress {
                is_udp,
                max_datagram,
                reach: [].into(),
                bytes: bytes.into(),
            };
            let on = |kind| match kind == fabric {
                true => Ok(TransportAddress {
                    spares: spares.iter().map(spare).collect(),
                    ..TransportAddress::new(Vec::new(), address)
                }),
                false => Err("it made contact on another fabric".into()),
            };
            let (host, transport_addresses) =
                (host.escape_debug().to_string().into(), FabricKind::ALL.map(on));
            Some(WorkerAddress {
                host,
                is_oversubscribed: false,
                first_window,
                transport_addresses,
            })
        };
        let Some(rank) = known else {
            // This end only ever answers, so it needs no key of theirs.
            let rank = self.insert(
                from,
                address().filter(|_| Handshake::is_hello(sealed))?,
                self.key.clone(),
                Some(fabric),
            )?;
            return Some((rank, opened));
        };
        if self.partly_known.contains(&rank)
            && let Some((contact, _)) = self.contacts.get_mut(rank.0 as usize - 1)
            && contact.fabric == Some(fabric)
            && let Some(whole) = address()
        {
            let mut address = WorkerAddress::clone(&contact.address);
            address.host = whole.host;
            address.transport_addresses[fabric as usize]
                .clone_from(&whole.transport_addresses[fabric as usize]);
            contact.address = address.into();
            self.partly_known.remove(&rank);
        }
        Some((rank, opened))
    }
}
