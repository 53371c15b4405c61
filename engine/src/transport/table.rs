//! The peer table: who has been contacted, by which route, and who has gone.
//!
//! Any [`Contact`] can be added at any time. A job is only one source of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::accept_queue::AcceptQueue;
use super::address::WorkerAddress;
use super::job::Job;
use crate::counters::{Counter, Counters};
use crate::error::Error;
use crate::names::{FabricKind, Name, Peer, PerPeer, Rank};
use crate::wire::CloseReason;
use crate::wire::datagram::MIN_DATAGRAM;
use crate::wire::handshake::{Handshake, Refusal, Sealing};
use crate::wire::key::Key;

/// What any path carries on UDP.
const LONGEST_HANDSHAKE: usize = 548;

/// All that it takes to reach a peer.
#[derive(Clone)]
pub(crate) struct Contact {
    /// What this core calls it, and what it calls this core.
    pub name: Name,
    pub alias: Name,
    pub address: Arc<WorkerAddress>,
    /// Seals the handshake.
    pub key: Arc<Key>,
    /// `None` if the two have none in common.
    pub fabric: Option<FabricKind>,
    pub role: Role,
}

#[derive(Clone)]
pub(crate) enum Role {
    /// A rank: of the job, or one that was added.
    Member,
    /// A service or a client, which may only make and answer calls.
    External {
        /// For messages to people: "the service at node1:7000".
        title: Arc<str>,
        /// Counts it among a core's clients for as long as it is there.
        token: Option<Arc<()>>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Own,
    Shm,
    Net(FabricKind),
    Gone,
}

impl Route {
    fn over(fabric: FabricKind) -> Route {
        if fabric == FabricKind::Shm { Route::Shm } else { Route::Net(fabric) }
    }

    pub fn fabric(self) -> Option<FabricKind> {
        match self {
            Route::Shm => Some(FabricKind::Shm),
            Route::Net(fabric) => Some(fabric),
            Route::Own | Route::Gone => None,
        }
    }
}

/// How a peer has gone.
#[derive(Clone)]
pub(super) enum Departed {
    Left,
    Lost(Arc<str>),
    Unreachable(Arc<str>),
}

impl Departed {
    pub fn after(reason: CloseReason) -> Departed {
        match reason {
            CloseReason::Closed => Departed::Left,
            CloseReason::Failed => {
                Departed::Lost("it failed, or left before its messages were delivered".into())
            }
        }
    }
}

/// News of a peer, for the layers above.
#[derive(Clone, Copy)]
pub(crate) struct Departure {
    pub peer: Peer,
    /// It was a member of the job, and crashed, failed or fell silent.
    pub is_loss: bool,
    /// It is a local peer that this core has hung up on, which may not have noticed that yet.
    pub may_be_running: bool,
}

struct Entry {
    route: Route,
    contact: Contact,
    departed: Option<Departed>,
}

pub(crate) struct PeerTable {
    pub job: Job,
    /// Those that the layers above have not heard of yet.
    pub departures: Vec<Departure>,
    /// The lowest member that went without all of its messages, until that is reported.
    pub undelivered: Option<Peer>,
    entries: PerPeer<Entry>,
    externals: BTreeMap<Name, Peer>,
    pub(super) accept_queue: AcceptQueue,
    /// The numbers that the next external peers take.
    vacant: Vec<Peer>,
    counters: Counters,
}

impl PeerTable {
    pub fn new(job: Job, counters: Counters) -> PeerTable {
        let own = job.contact(job.own);
        let mut table = PeerTable {
            job,
            departures: Vec::new(),
            undelivered: None,
            entries: PerPeer::default(),
            externals: BTreeMap::new(),
            accept_queue: AcceptQueue::new(),
            vacant: Vec::new(),
            counters,
        };
        own.into_iter().for_each(|own| _ = table.add(own));
        table.entries[Peer::OWN].route = Route::Own;
        table
    }

    /// The contact's name is not in the table yet.
    pub(super) fn add(&mut self, contact: Contact) -> Peer {
        let (name, route) = (contact.name, Route::over(contact.fabric.unwrap_or(FabricKind::Shm)));
        let entry = Entry { route, contact, departed: None };
        let peer = match name.rank().is_none().then(|| self.vacant.pop()).flatten() {
            Some(peer) => {
                self.entries[peer] = entry;
                peer
            }
            None => self.entries.push(entry),
        };
        match name.rank() {
            Some(rank) => self.job.bind(rank, peer),
            None => _ = self.externals.insert(name, peer),
        }
        peer
    }

    /// Gives the number of an external peer that has gone to the next.
    pub(super) fn vacate(&mut self, peer: Peer) {
        let contact = &mut self.entries[peer].contact;
        if let Role::External { token, .. } = &mut contact.role {
            *token = None;
        }
        self.externals.remove(&contact.name);
        self.vacant.push(peer);
    }

    /// Where a listener puts the clients that this core is to expect.
    pub fn accept_queue(&self) -> Sender<Contact> {
        self.accept_queue.sender.clone()
    }

    /// One more than the highest peer number so far.
    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.entries.len()
    }

    #[inline(always)]
    pub fn name(&self, peer: Peer) -> Name {
        self.entries[peer].contact.name
    }

    /// The peer's rank, unless it is a service or a client.
    #[inline(always)]
    pub fn member(&self, peer: Peer) -> Option<Rank> {
        self.name(peer).rank()
    }

    /// Whether the peer is a member that joined with this core, and so may be in its groups.
    pub fn is_in_job(&self, peer: Peer) -> bool {
        self.name(peer).0 < self.job.addresses.size()
    }

    /// Whether the peer is a client of this core's, and so is trusted with none of its memory.
    pub fn is_client(&self, peer: Peer) -> bool {
        matches!(self.entries[peer].contact.role, Role::External { token: Some(_), .. })
    }

    /// True at exactly one end of each pair.
    pub(super) fn is_lower_end(&self, peer: Peer) -> bool {
        let Contact { name, alias, .. } = &self.entries[peer].contact;
        match self.job.added.as_ref().zip(name.rank()) {
            Some((added, rank)) => added.is_below(rank),
            None => alias < name,
        }
    }

    /// The rank of a member.
    #[inline(always)]
    pub fn rank(&self, member: Peer) -> Rank {
        Rank(self.name(member).0)
    }

    #[inline(always)]
    pub fn route(&self, peer: Peer) -> Route {
        self.entries[peer].route
    }

    #[inline(always)]
    pub fn is_gone(&self, peer: Peer) -> bool {
        self.route(peer) == Route::Gone
    }

    pub fn address(&self, peer: Peer) -> &WorkerAddress {
        &self.entries[peer].contact.address
    }

    pub fn externals(&self) -> impl Iterator<Item = Peer> {
        self.externals.values().copied()
    }

    /// The other members that have been contacted and have not gone.
    pub fn present(&self) -> impl Iterator<Item = Peer> {
        let is_there =
            |entry: &Entry| entry.route.fabric().is_some() && entry.contact.name.rank().is_some();
        self.entries.iter().filter(move |(_, entry)| is_there(entry)).map(|(peer, _)| peer)
    }

    /// A handshake to `peer`, sealed. `terms` has all but its two ends.
    pub(super) fn seal_handshake(
        &self,
        peer: Peer,
        terms: impl FnOnce(Name, Name) -> Handshake,
    ) -> Vec<u8> {
        let Contact { name, alias, key, .. } = &self.entries[peer].contact;
        let handshake = terms(*alias, *name);
        // A longer one might not get there. Shared memory has no datagrams, and takes the least.
        let room = (handshake.max_datagram as usize).clamp(MIN_DATAGRAM, LONGEST_HANDSHAKE);
        let added = self.job.added.as_ref().zip(name.rank());
        added
            .and_then(|(added, rank)| added.seal(rank, handshake, room))
            .unwrap_or_else(|| handshake.seal(key))
    }

    /// The secrets from which come the keys for sealing datagrams to `peer`, and for opening its own.
    pub(super) fn secrets(&self, peer: Peer, theirs: Sealing) -> [&Key; 2] {
        let shared = &*self.entries[peer].contact.key;
        let added = self.job.added.as_ref().filter(|_| theirs.has_peers_secret);
        [shared, added.map_or(shared, |added| &added.key)]
    }

    /// How people know a peer: "rank 3", or "the service at node1:7000".
    pub fn title(&self, peer: Peer) -> String {
        match &self.entries[peer].contact.role {
            Role::Member => format!("rank {}", self.rank(peer)),
            Role::External { title, .. } => title.to_string(),
        }
    }

    /// Reads a handshake, and adds its sender if that is new. `None` if it is from nobody who is
    /// expected on this fabric, or from a peer that has gone.
    pub(super) fn open_handshake(
        &mut self,
        sealed: &[u8],
        fabric: FabricKind,
    ) -> Option<(Peer, Result<Handshake, Refusal>)> {
        let (mut name, mut opened) = (Handshake::sender(sealed)?, None);
        if name == Name::BY_ADDRESS {
            let (rank, handshake) = self.job.added.as_mut()?.open(sealed, fabric)?;
            (name, opened) = (rank.into(), Some(handshake));
            // It may have brought the rest of a short address.
            if let Some((peer, contact)) = self.job.find(rank).zip(self.job.contact(rank)) {
                self.entries[peer].contact.address = contact.address;
            }
        } else if name.rank().is_some() && self.job.added.is_some() {
            return None;
        }
        let known = name
            .rank()
            .map_or_else(|| self.externals.get(&name).copied(), |rank| self.job.find(rank));
        let contact = match (known, name.rank()) {
            (Some(peer), _) if self.route(peer) != Route::over(fabric) => return None,
            (Some(peer), _) => self.entries[peer].contact.clone(),
            (None, Some(rank)) => self.job.contact(rank)?,
            (None, None) => self.accept_queue.find(name)?.clone(),
        };
        let opened =
            opened.unwrap_or_else(|| Handshake::open(sealed, &contact.key, fabric, contact.alias));
        if opened == Err(Refusal::Foreign) || contact.fabric != Some(fabric) {
            return None;
        }
        self.accept_queue.remove(name);
        Some((known.unwrap_or_else(|| self.add(contact)), opened))
    }

    /// Records that a peer has gone for good. `delivered` says whether it had every message.
    pub(super) fn depart(&mut self, peer: Peer, how: Departed, delivered: bool) {
        if self.is_gone(peer) {
            return;
        }
        let (is_loss, is_member) = (matches!(how, Departed::Lost(_)), self.member(peer).is_some());
        (self.entries[peer].route, self.entries[peer].departed) = (Route::Gone, Some(how));
        self.departures.push(Departure {
            peer,
            is_loss: is_loss && is_member,
            may_be_running: false,
        });
        self.job.departed += u32::from(is_member);
        if is_member && !delivered {
            self.note_undelivered(peer);
        }
        if is_loss {
            self.counters.bump(Counter::PeersLost);
        }
        tracing::info!("rank {}: {}", self.job.own, self.close_reason(peer).1);
    }

    /// Whether a peer that has gone was lost, and what became of it.
    pub fn close_reason(&self, peer: Peer) -> (bool, Arc<str>) {
        let Entry { contact, departed, .. } = &self.entries[peer];
        let text = match (&contact.role, departed) {
            (Role::Member, _) => self.error(peer).to_string(),
            (Role::External { title, .. }, Some(Departed::Lost(reason))) => {
                format!("{title} is lost: {reason}")
            }
            (Role::External { title, .. }, Some(Departed::Unreachable(reason))) => {
                format!("{title} was never reached: {reason}")
            }
            (Role::External { title, .. }, _) => format!("the connection to {title} was closed"),
        };
        (matches!(departed, Some(Departed::Lost(_) | Departed::Unreachable(_))), text.into())
    }

    pub fn note_undelivered(&mut self, member: Peer) {
        if self.undelivered.is_none_or(|other| self.rank(member) < self.rank(other)) {
            self.undelivered = Some(member);
        }
    }

    /// What depends on a departed member fails with this. One that is still closing has left.
    pub fn error(&self, member: Peer) -> Error {
        let (rank, host) = (self.rank(member), self.address(member).host.clone());
        match self.entries[member].departed.clone() {
            Some(Departed::Lost(reason)) => Error::PeerLost { rank, host, reason },
            Some(Departed::Unreachable(reason)) => Error::Unreachable { rank, host, reason },
            Some(Departed::Left) | None => Error::PeerLeft { rank },
        }
    }
}
