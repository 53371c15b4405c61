//! The peer table: who has been contacted, by which route, and who has gone.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::address::{AddressVector, WorkerAddress};
use super::external::{AcceptQueue, External, FIRST_EXTERNAL};
use crate::counters::{Counter, Counters};
use crate::error::Error;
use crate::names::{FabricKind, Peer, PerPeer, Rank};
use crate::wire::CloseReason;
use crate::wire::handshake::{Handshake, Refusal};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Own,
    Shm,
    Network(FabricKind),
    Gone,
}

impl Route {
    pub fn over(fabric: FabricKind) -> Route {
        if fabric == FabricKind::Shm { Route::Shm } else { Route::Network(fabric) }
    }

    pub fn fabric(self) -> Option<FabricKind> {
        match self {
            Route::Shm => Some(FabricKind::Shm),
            Route::Network(fabric) => Some(fabric),
            Route::Own | Route::Gone => None,
        }
    }
}

/// Why a peer has gone.
#[derive(Clone)]
pub(crate) enum Departed {
    Left,
    Lost(Arc<str>),
    Unreachable(Arc<str>),
}

impl Departed {
    pub fn after(farewell: CloseReason) -> Departed {
        match farewell {
            CloseReason::Closed => Departed::Left,
            CloseReason::Failed => {
                Departed::Lost("it failed, or left before its messages were delivered".into())
            }
        }
    }
}

/// News of a rank, for messages and collectives.
pub(crate) struct Departure {
    pub peer: Peer,
    pub is_loss: bool,
}

struct Entry {
    /// For a guest, its name.
    rank: Rank,
    route: Route,
    fate: Option<Departed>,
    guest: Option<Box<External>>,
}

pub(crate) struct PeerTable {
    pub directory: Arc<AddressVector>,
    pub departures: Vec<Departure>,
    /// Ranks and guests that have gone, for calls.
    pub farewells: Vec<Peer>,
    /// Guests that nothing refers to any more, until their fabrics have let go of them too.
    pub(super) retiring: Vec<Peer>,
    pub lobby: AcceptQueue,
    /// By name.
    guests: BTreeMap<Rank, Peer>,
    /// The numbers that the next guests take.
    vacant: Vec<Peer>,
    ranks_known: u32,
    /// The lowest peer that went without all of its messages, until that is reported.
    pub undelivered: Option<Peer>,
    entries: PerPeer<Entry>,
    /// One more than each rank's peer number, so that ranks never contacted stay untouched zeroes.
    by_rank: Vec<u32>,
    counters: Counters,
}

impl PeerTable {
    pub fn new(own: Rank, directory: Arc<AddressVector>, counters: Counters) -> PeerTable {
        let mut table = PeerTable {
            by_rank: vec![0; directory.cards.len()],
            directory,
            departures: Vec::new(),
            farewells: Vec::new(),
            retiring: Vec::new(),
            lobby: AcceptQueue::new(),
            guests: BTreeMap::new(),
            vacant: Vec::new(),
            ranks_known: 0,
            undelivered: None,
            entries: PerPeer::default(),
            counters,
        };
        table.admit(own, Route::Own);
        table
    }

    #[inline]
    pub fn find(&self, rank: Rank) -> Option<Peer> {
        self.by_rank.get(rank.0 as usize)?.checked_sub(1).map(Peer)
    }

    /// `rank` is in the job and not yet in the table.
    pub fn admit(&mut self, rank: Rank, route: Route) -> Peer {
        let peer = self.entries.push(Entry { rank, route, fate: None, guest: None });
        self.by_rank[rank.0 as usize] = peer.0 + 1;
        self.ranks_known += 1;
        peer
    }

    pub(super) fn admit_guest(&mut self, guest: External) -> Peer {
        let (rank, route) = (guest.name, Route::over(guest.fabric));
        let entry = Entry { rank, route, fate: None, guest: Some(Box::new(guest)) };
        let peer = match self.vacant.pop() {
            Some(peer) => {
                self.entries[peer] = entry;
                peer
            }
            None => self.entries.push(entry),
        };
        self.guests.insert(rank, peer);
        peer
    }

    /// Gives the number of a guest that has gone to the next.
    pub(super) fn vacate(&mut self, peer: Peer) {
        let entry = &mut self.entries[peer];
        (entry.guest, entry.fate) = (None, None);
        self.guests.remove(&entry.rank);
        self.vacant.push(peer);
    }

    pub fn is_guest(&self, peer: Peer) -> bool {
        self.rank(peer) >= FIRST_EXTERNAL
    }

    pub fn guests(&self) -> impl Iterator<Item = Peer> {
        self.guests.values().copied()
    }

    /// The peer with this rank or name.
    pub(super) fn find_any(&self, name: Rank) -> Option<Peer> {
        self.find(name).or_else(|| self.guests.get(&name).copied())
    }

    pub fn card(&self, peer: Peer) -> &WorkerAddress {
        let entry = &self.entries[peer];
        entry.guest.as_ref().map_or_else(|| self.directory.card(entry.rank), |guest| &guest.card)
    }

    /// A greeting to `peer`, sealed. `terms` has all but its two ends.
    pub(super) fn greet(&self, peer: Peer, terms: impl FnOnce(Rank, Rank) -> Handshake) -> Vec<u8> {
        match &self.entries[peer].guest {
            Some(guest) => terms(guest.alias, FIRST_EXTERNAL).seal(&guest.key),
            None => terms(self.rank(Peer::OWN), self.rank(peer)).seal(&self.directory.key),
        }
    }

    pub(super) fn open_greeting(
        &mut self,
        sealed: &[u8],
        fabric: FabricKind,
    ) -> Result<Handshake, Refusal> {
        let Some(name) = Handshake::sender(sealed).filter(|&name| name >= FIRST_EXTERNAL) else {
            return Handshake::open(sealed, &self.directory.key, fabric, self.rank(Peer::OWN));
        };
        let known = self.guests.get(&name).and_then(|&peer| self.entries[peer].guest.as_deref());
        let guest = known.or_else(|| self.lobby.find(name)).ok_or(Refusal::Foreign)?;
        Handshake::open(sealed, &guest.key, fabric, FIRST_EXTERNAL)
    }

    /// The peer that a greeting came from, unless it has gone or has no business on this fabric.
    pub fn caller(&mut self, rank: Rank, fabric: FabricKind) -> Option<Peer> {
        let route = Route::over(fabric);
        match self.find_any(rank) {
            Some(peer) => (self.route(peer) == route).then_some(peer),
            None if rank >= FIRST_EXTERNAL => self
                .lobby
                .take(rank)
                .filter(|guest| guest.fabric == fabric)
                .map(|guest| self.admit_guest(guest)),
            None if rank.0 >= self.directory.size() => None,
            None => (self.directory.choose(self.rank(Peer::OWN), rank) == Some(fabric))
                .then(|| self.admit(rank, route)),
        }
    }

    #[inline]
    pub fn rank(&self, peer: Peer) -> Rank {
        self.entries[peer].rank
    }

    #[inline]
    pub fn route(&self, peer: Peer) -> Route {
        self.entries[peer].route
    }

    /// The other ranks that have been contacted and have not gone.
    pub fn present(&self) -> impl Iterator<Item = Peer> {
        let is_there = |entry: &Entry| entry.route.fabric().is_some() && entry.guest.is_none();
        self.entries.iter().filter(move |(_, entry)| is_there(entry)).map(|(peer, _)| peer)
    }

    pub fn knows_everyone(&self) -> bool {
        self.ranks_known == self.directory.size()
    }

    /// Records that a peer has gone for good. `delivered` says whether it had every message.
    pub fn depart(&mut self, peer: Peer, fate: Departed, delivered: bool) {
        let entry = &mut self.entries[peer];
        if entry.route == Route::Gone {
            return;
        }
        let is_loss = matches!(fate, Departed::Lost(_));
        (entry.route, entry.fate) = (Route::Gone, Some(fate));
        self.farewells.push(peer);
        if !self.is_guest(peer) {
            self.departures.push(Departure { peer, is_loss });
            if !delivered {
                self.note_undelivered(peer);
            }
        }
        if is_loss {
            self.counters.bump(Counter::PeersLost);
        }
        tracing::info!("rank {}: {}", self.rank(Peer::OWN), self.obituary(peer).1);
    }

    /// Their entries last until the end of the turn.
    pub fn take_farewells(&mut self) -> Vec<Peer> {
        let farewells = std::mem::take(&mut self.farewells);
        self.retiring.extend(farewells.iter().filter(|&&peer| self.entries[peer].guest.is_some()));
        farewells
    }

    /// Whether a peer that has gone was lost, and what became of it.
    pub fn obituary(&self, peer: Peer) -> (bool, Arc<str>) {
        let Entry { guest, fate, .. } = &self.entries[peer];
        let text = match (guest, fate) {
            (None, _) => self.error(peer).to_string(),
            (Some(guest), Some(Departed::Lost(reason))) => {
                format!("{} is lost: {reason}", guest.title)
            }
            (Some(guest), Some(Departed::Unreachable(reason))) => {
                format!("{} was never reached: {reason}", guest.title)
            }
            (Some(guest), _) => format!("the connection to {} was closed", guest.title),
        };
        (matches!(fate, Some(Departed::Lost(_) | Departed::Unreachable(_))), text.into())
    }

    pub fn note_undelivered(&mut self, peer: Peer) {
        if self.undelivered.is_none_or(|other| self.rank(peer) < self.rank(other)) {
            self.undelivered = Some(peer);
        }
    }

    pub fn no_such_rank(&self, rank: Rank) -> Error {
        Error::InvalidRank { rank, size: self.directory.size() }
    }

    /// What a call that depends on a departed peer fails with. One that is still closing has left.
    pub fn error(&self, peer: Peer) -> Error {
        let Entry { rank, fate, .. } = &self.entries[peer];
        let (rank, host) = (*rank, self.directory.card(*rank).host.clone());
        match fate.clone() {
            Some(Departed::Lost(reason)) => Error::PeerLost { rank, host, reason },
            Some(Departed::Unreachable(reason)) => Error::Unreachable { rank, host, reason },
            Some(Departed::Left) | None => Error::PeerLeft { rank },
        }
    }
}
