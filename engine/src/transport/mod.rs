//! Reliable, ordered frames to and from any peer, on whichever fabric reaches it.

mod address;
mod external;
#[allow(unsafe_code)]
pub(crate) mod net;
pub(crate) mod shm;
mod table;

use std::os::fd::BorrowedFd;

pub(crate) use address::{Address, AddressVector, Offer, WorkerAddress};
pub(crate) use external::{External, FIRST_EXTERNAL, fresh_name};
pub(crate) use net::Net;
pub(crate) use shm::Shm;
pub(crate) use table::{Departure, PeerTable, Route};

use crate::error::Result;
use crate::memory::copy;
use crate::memory::registration::Cache;
use crate::names::{FabricKind, Peer, Rank};
use crate::time::Time;
pub(crate) use crate::transport::shm::Flow;
use crate::transport::shm::SendRings;
use crate::wire::CloseReason;
use crate::wire::frame::Head;
use table::Departed;

pub(crate) struct Transport {
    pub table: PeerTable,
    pub local: Option<Shm>,
    /// One for each network fabric that reaches some rank.
    pub networks: Vec<Net>,
}

impl Transport {
    /// The peer with this rank. The first call makes contact, without waiting for it.
    #[inline]
    pub fn reach(&mut self, rank: Rank) -> Result<Peer> {
        self.try_reach(rank).ok_or_else(|| self.table.no_such_rank(rank))
    }

    /// `None` if the job has no such rank.
    #[inline(always)]
    pub fn try_reach(&mut self, rank: Rank) -> Option<Peer> {
        self.table.find(rank).or_else(|| self.contact(rank))
    }

    #[cold]
    fn contact(&mut self, rank: Rank) -> Option<Peer> {
        let table = &mut self.table;
        if rank.0 >= table.directory.size() {
            return None;
        }
        let own = table.rank(Peer::OWN);
        let fabric = table.directory.choose(own, rank);
        let peer = table.admit(rank, Route::over(fabric.unwrap_or(FabricKind::Shm)));
        match (fabric, &mut self.local, network_of(&mut self.networks, table, peer)) {
            (Some(FabricKind::Shm), Some(local), _) => local.offer(peer, None, table),
            (.., Some(network)) => network.dial(peer, table),
            _ => table.depart(
                peer,
                Departed::Unreachable(table.directory.why_none(own, rank).into()),
                true,
            ),
        }
        Some(peer)
    }

    /// Makes contact with a service, without waiting for it.
    pub fn visit(&mut self, service: External) -> Peer {
        let (peer, table) = (self.table.admit_guest(service), &mut self.table);
        match (network_of(&mut self.networks, table, peer), &mut self.local) {
            (Some(network), _) => network.dial(peer, table),
            (None, Some(local)) => local.offer(peer, None, table),
            (None, None) => table.depart(peer, Departed::Left, true),
        }
        peer
    }

    /// Ends the connection to a guest.
    pub fn dismiss(&mut self, peer: Peer) {
        match (network_of(&mut self.networks, &self.table, peer), &mut self.local) {
            _ if !self.table.is_guest(peer) => {}
            (Some(network), _) => {
                network.dismiss(peer);
                self.table.depart(peer, Departed::Left, true);
            }
            (None, Some(local)) => local.dismiss(peer, &mut self.table),
            (None, None) => {}
        }
    }

    /// Frees all that was kept for guests that have gone.
    #[inline]
    pub fn retire_guests(&mut self) {
        for at in (0..self.table.retiring.len()).rev() {
            let peer = self.table.retiring[at];
            if self.networks.iter_mut().all(|network| network.try_forget(peer)) {
                self.local.iter_mut().for_each(|local| local.forget(peer));
                self.table.retiring.swap_remove(at);
                self.table.vacate(peer);
            }
        }
    }

    /// What the program is told of the fabric that two cores have agreed on.
    pub fn carrier(
        &self,
        fabric: FabricKind,
        own: &WorkerAddress,
        theirs: &WorkerAddress,
    ) -> FabricKind {
        // The last place that UDP reaches is its own loopback, which AF_XDP does not serve.
        let [own, theirs] = [own, theirs]
            .map(|card| card.offer(fabric).as_ref().ok().map(|address| address.reach.last()));
        let is_xdp = self
            .networks
            .iter()
            .any(|network| network.kind == fabric && network.fabric.properties().is_xdp);
        if is_xdp && own != theirs { FabricKind::Xdp } else { fabric }
    }

    /// The one network that registers memory, if there is such a one.
    pub fn registering(&mut self) -> Option<&mut Net> {
        self.networks.iter_mut().find(|network| network.cache.is_some())
    }

    #[inline]
    pub fn network(&mut self, peer: Peer) -> Option<&mut Net> {
        network_of(&mut self.networks, &self.table, peer)
    }

    /// Packs a frame, whose body `fill` writes piece by piece. False if there is no room for it
    /// now, and then `fill` was not called.
    #[inline]
    pub fn push(&mut self, peer: Peer, head: Head, fill: impl FnMut(&mut [u8])) -> bool {
        match (self.table.route(peer), &mut self.local) {
            (Route::Shm, Some(local)) => local.outlets.push(peer, head, false, fill),
            _ => self.network(peer).is_some_and(|network| network.push(peer, head, fill)),
        }
    }

    /// [`Transport::push`] for a body in one piece, with nothing in the way of the compiler. With
    /// `at_once`, a neighbour sees it without a [`Transport::transmit`].
    #[inline(always)]
    pub fn push_slice(&mut self, peer: Peer, head: Head, body: &[u8], at_once: bool) -> bool {
        match self.local.as_mut().filter(|local| local.outlets.reaches(peer)) {
            Some(local) => local.outlets.push(
                peer,
                head,
                at_once,
                #[inline(always)]
                |out| copy(out, body),
            ),
            None => self.push_far(peer, head, body),
        }
    }

    #[inline(never)]
    fn push_far(&mut self, peer: Peer, head: Head, mut body: &[u8]) -> bool {
        let fill = |out: &mut [u8]| {
            let (piece, rest) = body.split_at(out.len());
            copy(out, piece);
            body = rest;
        };
        self.network(peer).is_some_and(|network| network.push(peer, head, fill))
    }

    #[inline(always)]
    pub fn is_far(&self, peer: Peer) -> bool {
        !self.networks.is_empty() && matches!(self.table.route(peer), Route::Network(_))
    }

    /// The payload that a frame of a large message should carry now, which may be none.
    pub fn piece(&mut self, peer: Peer) -> usize {
        match self.table.route(peer) {
            Route::Shm => SendRings::PIECE,
            _ => self.network(peer).map_or(0, |network| network.piece(peer)),
        }
    }

    /// Whether so much is packed for `peer` that it should leave without waiting for more.
    #[inline]
    pub fn batch_is_full(&mut self, peer: Peer) -> bool {
        self.network(peer).is_some_and(|network| network.batch_is_full(peer))
    }

    /// Sends everything that is packed. Only a network needs the time.
    #[inline]
    pub fn transmit(&mut self, now: impl Fn() -> Time) {
        if let Some(local) = &mut self.local {
            local.outlets.flush();
        }
        for network in self.networks.iter_mut().filter(|network| network.has_due()) {
            network.transmit(now(), &self.table);
        }
    }

    /// Passes on a batch of records from each fabric, and returns how much there was to do.
    /// `attend` says that one of [`Transport::events`] has become readable.
    #[inline]
    pub fn poll(
        &mut self,
        now: Time,
        attend: bool,
        deliver: &mut impl FnMut(Peer, &[u8]) -> Flow,
    ) -> usize {
        let mut work = 0;
        if let Some(local) = &mut self.local {
            if attend || local.needs_attention() {
                local.attend(&mut self.table, &mut |peer, record| _ = deliver(peer, record));
            }
            work += local.poll(deliver);
        }
        for network in &mut self.networks {
            if attend {
                network.fabric.attend();
            }
            work +=
                network.poll(now, &mut self.table, &mut |peer, record| _ = deliver(peer, record));
            network.run_timers(now, &mut self.table);
            network.cache.iter_mut().for_each(Cache::heed_pool);
        }
        work
    }

    /// Descriptors that become readable when a poll should `attend`.
    pub fn events(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let network = self.networks.iter().filter_map(|network| network.fabric.events());
        self.local.as_ref().map(Shm::events).into_iter().chain(network)
    }

    /// Descriptors that become readable when a poll has work, between [`Transport::arm`] and
    /// [`Transport::disarm`].
    pub fn arrivals(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let network = self.networks.iter().flat_map(|network| network.fabric.arrivals());
        self.local.iter().filter_map(|local| local.inlets.buzzer_file()).chain(network)
    }

    /// Comes before the last poll ahead of a sleep. False if there must be no sleep now.
    pub fn arm(&mut self) -> bool {
        self.local.iter_mut().for_each(|local| local.inlets.arm());
        self.networks.iter_mut().all(Net::arm)
    }

    pub fn disarm(&mut self) {
        self.local.iter().for_each(|local| local.inlets.disarm());
    }

    /// Whether something has to be tried again that no descriptor will announce.
    pub fn is_held_up(&self) -> bool {
        self.local.as_ref().is_some_and(Shm::needs_attention)
            || self.networks.iter().any(|network| network.has_due() || network.fabric.is_held_up())
    }

    /// Notes, for [`Transport::check_on_awaited`], that something waits for `peer`.
    pub fn await_news(&mut self, peer: Peer) {
        if let Some(network) = self.network(peer) {
            network.await_news(peer);
        }
    }

    /// Makes sure that the death of an awaited peer, or of any, comes to light. On shared memory
    /// the kernel reports it anyway.
    pub fn check_on_awaited(&mut self, everyone: bool) {
        self.table.lobby.check();
        for network in &mut self.networks {
            // A guest that has died holds memory here, whether anything waits for it or not.
            self.table.guests().for_each(|guest| network.await_news(guest));
            network.check_on_awaited(everyone);
            network.cache.iter_mut().for_each(Cache::sweep);
        }
    }

    /// Makes contact with up to `most` ranks that there has been none with.
    pub fn contact_strangers(&mut self, mut most: usize) {
        let (own, size) = (self.table.rank(Peer::OWN).0, self.table.directory.size());
        for rank in (own..size).chain(0..own).map(Rank) {
            if most > 0 && self.table.find(rank).is_none() && self.contact(rank).is_some() {
                most -= 1;
            }
        }
    }

    /// Parts from a peer that broke the protocol.
    #[cold]
    pub fn expel(&mut self, peer: Peer) {
        const REASON: &str = "it sent a malformed frame";
        match (
            self.table.route(peer),
            &mut self.local,
            network_of(&mut self.networks, &self.table, peer),
        ) {
            (Route::Shm, Some(local), _) => local.expel(peer, REASON),
            (.., Some(network)) => {
                network.sever(peer, Departed::Lost(REASON.into()), &mut self.table);
            }
            _ => {}
        }
    }

    /// A peer, still there, that is not yet known to have every eager message.
    pub fn undelivered(&self) -> Option<Peer> {
        let local = self.local.as_ref().and_then(|local| local.outlets.undelivered());
        local.or_else(|| self.networks.iter().find_map(Net::undelivered))
    }

    /// Whether no frame of any kind would be lost if this core went now.
    pub fn is_idle(&self) -> bool {
        self.local.as_ref().is_none_or(Shm::is_idle) && self.networks.iter().all(Net::is_idle)
    }

    /// Says goodbye. Neighbours are told at once; the network needs turns until
    /// [`Transport::has_left`].
    pub fn leave(&mut self, farewell: CloseReason) {
        if let Some(mut local) = self.local.take() {
            local.outlets.set_farewell(farewell);
        }
        for network in &mut self.networks {
            network.leave(farewell);
        }
    }

    pub fn has_left(&self) -> bool {
        self.networks.iter().all(Net::has_left)
    }

    /// Whether a peer that has not acknowledged the goodbye was heard since the last call.
    pub fn take_missed_goodbye(&mut self) -> bool {
        self.networks.iter_mut().fold(false, |any, network| any | network.take_missed_goodbye())
    }
}

#[inline]
fn network_of<'a>(networks: &'a mut [Net], table: &PeerTable, peer: Peer) -> Option<&'a mut Net> {
    let Route::Network(kind) = table.route(peer) else { return None };
    networks.iter_mut().find(|network| network.kind == kind)
}
