//! The peer table: who has been contacted, by which route, and who has gone.

use std::sync::Arc;

use super::directory::Directory;
use crate::counters::{Counter, Counters};
use crate::error::Error;
use crate::names::{FabricKind, Peer, PerPeer, Rank};
use crate::wire::Farewell;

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
}

/// Why a peer has gone.
#[derive(Clone)]
pub(crate) enum Fate {
    Left,
    Lost(Arc<str>),
    Unreachable(Arc<str>),
}

impl Fate {
    pub fn after(farewell: Farewell) -> Fate {
        match farewell {
            Farewell::Closed => Fate::Left,
            Farewell::Failed => {
                Fate::Lost("it failed, or left before its messages were delivered".into())
            }
        }
    }
}

/// News for the message layer.
pub(crate) struct Departure {
    pub peer: Peer,
    pub is_loss: bool,
}

struct Entry {
    rank: Rank,
    route: Route,
    fate: Option<Fate>,
}

pub(crate) struct Table {
    pub directory: Arc<Directory>,
    pub departures: Vec<Departure>,
    /// The lowest peer that went without all of its messages, until that is reported.
    pub undelivered: Option<Peer>,
    entries: PerPeer<Entry>,
    /// One more than each rank's peer number, so that ranks never contacted stay untouched zeroes.
    by_rank: Vec<u32>,
    counters: Counters,
}

impl Table {
    pub fn new(own: Rank, directory: Arc<Directory>, counters: Counters) -> Table {
        let mut table = Table {
            by_rank: vec![0; directory.cards.len()],
            directory,
            departures: Vec::new(),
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
        let peer = self.entries.push(Entry { rank, route, fate: None });
        self.by_rank[rank.0 as usize] = peer.0 + 1;
        peer
    }

    /// The peer that a greeting came from, unless it has gone or has no business on this fabric.
    pub fn caller(&mut self, rank: Rank, fabric: FabricKind) -> Option<Peer> {
        let route = Route::over(fabric);
        match self.find(rank) {
            Some(peer) => (self.route(peer) == route).then_some(peer),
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

    /// The other cores that have been contacted and have not gone.
    pub fn present(&self) -> impl Iterator<Item = Peer> {
        let is_there = |entry: &Entry| matches!(entry.route, Route::Shm | Route::Network(_));
        self.entries.iter().filter(move |(_, entry)| is_there(entry)).map(|(peer, _)| peer)
    }

    pub fn knows_everyone(&self) -> bool {
        self.entries.get(Peer(self.directory.size() - 1)).is_some()
    }

    /// Records that a peer has gone for good. `delivered` says whether it had every message.
    pub fn depart(&mut self, peer: Peer, fate: Fate, delivered: bool) {
        let entry = &mut self.entries[peer];
        if entry.route == Route::Gone {
            return;
        }
        let is_loss = matches!(fate, Fate::Lost(_));
        (entry.route, entry.fate) = (Route::Gone, Some(fate));
        self.departures.push(Departure { peer, is_loss });
        if !delivered {
            self.note_undelivered(peer);
        }
        if is_loss {
            self.counters.bump(Counter::PeersLost);
        }
        tracing::info!("rank {}: {}", self.rank(Peer::OWN), self.error(peer));
    }

    pub fn note_undelivered(&mut self, peer: Peer) {
        if self.undelivered.is_none_or(|other| self.rank(peer) < self.rank(other)) {
            self.undelivered = Some(peer);
        }
    }

    /// What a call that depends on a departed peer fails with. One that is still closing has left.
    pub fn error(&self, peer: Peer) -> Error {
        let Entry { rank, fate, .. } = &self.entries[peer];
        let (rank, host) = (*rank, self.directory.card(*rank).host.clone());
        match fate.clone() {
            Some(Fate::Lost(reason)) => Error::PeerLost { rank, host, reason },
            Some(Fate::Unreachable(reason)) => Error::Unreachable { rank, host, reason },
            Some(Fate::Left) | None => Error::PeerLeft { rank },
        }
    }
}
