//! Reliable, ordered frames to and from any peer, on whichever transport reaches it.
//!
//! This is the boundary: nothing above it sees a ring, a link or a driver. [`Peers`] has all that a
//! protocol may do, also while it reads a frame: making contact, sending (`send.rs`) and bulk
//! (`bulk.rs`). [`Transport`] adds what only the worker does: polling (`poll.rs`), and closing.

mod accept_queue;
mod added;
mod address;
#[allow(unsafe_code)]
mod bulk;
mod bursts;
mod clock;
mod job;
pub(crate) mod net;
#[allow(unsafe_code)]
mod poll;
mod send;
mod shm;
mod short_address;
mod table;

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;

pub(crate) use accept_queue::fresh_name;
pub(crate) use added::Added;
pub(crate) use address::{AddressOrReason, AddressVector, TransportAddress, WorkerAddress};
pub(crate) use bulk::{BulkSize, Capabilities, Reach, piece_len};
pub(crate) use clock::Clock;
pub(crate) use job::Job;
pub(crate) use net::driver::{Direction, Work};
pub(crate) use net::{LinkLevels, Net, Rdma, RdmaEvent, Staged, ZeroCopy};
pub(crate) use poll::Flow;
pub(crate) use send::Urgency;
pub(crate) use shm::{Get, GetStep, PeerMemory, Shm};
pub(crate) use short_address::{Derived, SHORT_ADDRESS};
pub(crate) use table::{Contact, Departure, PeerTable, Role, Route};

use self::send::Packing;
use self::table::Departed;
use crate::error::Result;
use crate::memory::registration::Cache;
use crate::names::{FabricKind, Peer, Rank};
use crate::time::Time;
use crate::wire::CloseReason;

/// The peers, and the means to send to them. None of its methods touches a frame that is being read.
pub(crate) struct Peers {
    pub table: PeerTable,
    shm: Option<Shm>,
    /// One for each network fabric that reaches some peer.
    nets: Vec<Net>,
    clock: Clock,
    packing: Packing,
}

impl Peers {
    #[inline(always)]
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// The peer with this rank. The first use makes contact, without waiting for it.
    #[inline]
    pub fn reach(&mut self, rank: Rank) -> Result<Peer> {
        self.try_reach(rank).ok_or_else(|| self.table.job.no_such_rank(rank))
    }

    /// `None` if the job has no such rank.
    #[inline(always)]
    pub fn try_reach(&mut self, rank: Rank) -> Option<Peer> {
        self.table.job.find(rank).or_else(|| self.contact_member(rank))
    }

    #[cold]
    fn contact_member(&mut self, rank: Rank) -> Option<Peer> {
        self.table.job.contact(rank).map(|contact| self.connect(contact))
    }

    /// Adds a peer and makes contact with it, without waiting for that.
    pub fn connect(&mut self, contact: Contact) -> Peer {
        let (name, fabric) = (contact.name, contact.fabric);
        let (peer, table) = (self.table.add(contact), &mut self.table);
        match (fabric, &mut self.shm, net_of(&mut self.nets, table, peer)) {
            (Some(FabricKind::Shm), Some(shm), _) => shm.open_ring(peer, None, table),
            (.., Some(net)) => net.start_connect(peer, table),
            _ => {
                let why = |rank| Departed::Unreachable(table.job.why_none(rank).into());
                table.depart(peer, name.rank().map_or(Departed::Left, why), true);
            }
        }
        peer
    }

    /// Makes contact with up to `most` ranks that there has been none with.
    pub fn connect_remaining(&mut self, mut most: usize) {
        let (own, size) = (self.table.job.own.0, self.table.job.size());
        for rank in (own..size).chain(0..own).map(Rank) {
            if most > 0
                && self.table.job.find(rank).is_none()
                && self.contact_member(rank).is_some()
            {
                most -= 1;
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
            .map(|worker| worker.on(fabric).as_ref().ok().map(|address| address.reach.last()));
        let is_xdp =
            self.nets.iter().any(|net| net.properties.kind == fabric && net.properties.is_xdp);
        if is_xdp && own != theirs { FabricKind::Xdp } else { fabric }
    }

    /// The registrations of the one network that has any.
    pub fn registrations(&mut self) -> Option<&mut Cache> {
        self.nets.iter_mut().find_map(Net::cache)
    }

    /// `None` unless there is an open link to `peer` on a network.
    pub fn link_levels(&self, peer: Peer) -> Option<LinkLevels> {
        self.nets.iter().find_map(|net| net.levels(peer))
    }

    /// Has a service or a client on a network asked whether it is there, unless it owes an answer already.
    pub fn probe(&mut self, peer: Peer) {
        if self.table.member(peer).is_none() {
            self.net(peer).into_iter().for_each(|net| net.probe(peer));
        }
    }

    /// Whether a peer on a network has yet to answer the handshake.
    pub fn is_connecting(&self, peer: Peer) -> bool {
        matches!(self.table.route(peer), Route::Net(_)) && self.link_levels(peer).is_none()
    }

    /// The blocks that datagrams are sent from: how many are in use, and how many there are.
    pub fn blocks(&mut self) -> [usize; 2] {
        self.nets
            .iter_mut()
            .map(Net::blocks)
            .fold([0; 2], |sum, more| [sum[0] + more[0], sum[1] + more[1]])
    }

    /// A peer, still there, that is not yet known to have every eager message.
    pub fn undelivered(&self) -> Option<Peer> {
        let local = self.shm.as_ref().and_then(|shm| shm.send_rings.undelivered());
        local.or_else(|| self.nets.iter().find_map(Net::undelivered))
    }

    #[inline(always)]
    fn net(&mut self, peer: Peer) -> Option<&mut Net> {
        net_of(&mut self.nets, &self.table, peer)
    }
}

#[inline(always)]
fn net_of<'a>(nets: &'a mut [Net], table: &PeerTable, peer: Peer) -> Option<&'a mut Net> {
    let Route::Net(kind) = table.route(peer) else { return None };
    nets.iter_mut().find(|net| net.properties.kind == kind)
}

/// The peers as their worker has them.
pub(crate) struct Transport {
    peers: Peers,
    /// Peers outside the job that have gone, until their transports have let go of them too.
    retiring: Vec<Peer>,
}

impl Deref for Transport {
    type Target = Peers;

    #[inline(always)]
    fn deref(&self) -> &Peers {
        &self.peers
    }
}

impl DerefMut for Transport {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Peers {
        &mut self.peers
    }
}

impl Transport {
    pub fn new(table: PeerTable, shm: Option<Shm>, nets: Vec<Net>, clock: Clock) -> Transport {
        Transport {
            peers: Peers { table, shm, nets, clock, packing: Packing::default() },
            retiring: Vec::new(),
        }
    }

    /// The networks, for opening more of them.
    pub fn nets(&mut self) -> &mut Vec<Net> {
        &mut self.peers.nets
    }

    /// Whether it has timers, so that each poll needs the time.
    #[inline(always)]
    pub fn needs_time(&self) -> bool {
        !self.nets.is_empty()
    }

    /// Whether a peer may read frames without any event to show for it.
    pub fn has_silent_readers(&self) -> bool {
        self.shm.is_some()
    }

    /// Ends the connection to an external peer.
    pub fn disconnect_peer(&mut self, peer: Peer) {
        let Peers { table, shm, nets, .. } = &mut self.peers;
        match (net_of(nets, table, peer), shm) {
            _ if table.member(peer).is_some() => {}
            (Some(net), _) => {
                net.disconnect_peer(peer);
                table.depart(peer, Departed::Left, true);
            }
            (None, Some(shm)) => shm.disconnect_peer(peer, table),
            (None, None) => {}
        }
    }

    /// Parts from a peer, which counts as lost.
    #[cold]
    pub fn expel(&mut self, peer: Peer, reason: &str) {
        let Peers { table, shm, nets, .. } = &mut self.peers;
        match (table.route(peer), shm, net_of(nets, table, peer)) {
            (Route::Shm, Some(shm), _) => shm.expel(peer, reason),
            (.., Some(net)) => net.abort_connection(peer, Departed::Lost(reason.into()), table),
            _ => {}
        }
    }

    /// Notes that the layers above are done with a peer that has gone.
    pub fn retire(&mut self, peer: Peer) {
        self.retiring.extend((!self.peers.table.is_in_job(peer)).then_some(peer));
    }

    /// Frees all that was kept for peers outside the job that have gone.
    #[inline(always)]
    pub fn free_retired(&mut self) {
        if !self.retiring.is_empty() {
            self.try_forget();
        }
    }

    #[cold]
    fn try_forget(&mut self) {
        let Peers { table, shm, nets, .. } = &mut self.peers;
        self.retiring.retain(|&peer| {
            let is_free = nets.iter_mut().all(|net| net.try_forget(peer));
            if is_free {
                shm.iter_mut().for_each(|shm| shm.forget(peer));
                // A rank is never given out again.
                if table.member(peer).is_none() {
                    table.vacate(peer);
                }
            }
            !is_free
        });
    }

    /// Descriptors that become readable when a poll should handle rare events.
    pub fn events(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let nets = self.nets.iter().flat_map(Net::events);
        self.shm.as_ref().map(Shm::events).into_iter().chain(nets)
    }

    /// Descriptors that become readable when a poll has work, between [`Transport::arm`] and
    /// [`Transport::disarm`].
    pub fn arrivals(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let nets = self.nets.iter().flat_map(|net| net.driver().arrivals());
        self.local_arrivals().into_iter().chain(nets)
    }

    /// The one of those that [`Transport::close`] closes.
    pub fn local_arrivals(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shm.as_ref()?.receive_rings.eventfd())
    }

    /// Comes before the last poll ahead of a sleep. False if there must be no sleep now.
    pub fn arm(&mut self) -> bool {
        self.shm.iter_mut().for_each(|shm| shm.receive_rings.arm());
        self.nets.iter_mut().all(Net::arm)
    }

    pub fn disarm(&mut self) {
        self.shm.iter().for_each(|shm| shm.receive_rings.disarm());
    }

    /// Whether something has to be tried again that no descriptor will signal.
    pub fn is_held_up(&self) -> bool {
        self.shm.as_ref().is_some_and(Shm::has_pending_events)
            || self.nets.iter().any(|net| net.is_held_up())
    }

    /// No timer runs out before this.
    pub fn next_timer(&self) -> Time {
        self.nets.iter().map(Net::next_timer).min().unwrap_or(Time::NEVER)
    }

    /// Notes, for [`Transport::check_on_awaited`], that something waits for `peer`.
    pub fn mark_awaited(&mut self, peer: Peer) {
        self.net(peer).into_iter().for_each(|net| net.mark_awaited(peer));
    }

    /// Makes sure that the death of an awaited peer, or of any, comes to light. On shared memory
    /// the kernel reports it anyway.
    pub fn check_on_awaited(&mut self, everyone: bool) {
        let Peers { table, nets, .. } = &mut self.peers;
        table.accept_queue.check();
        for net in nets {
            // An external peer that has died holds memory here, whether it is awaited or not.
            table.externals().for_each(|peer| net.mark_awaited(peer));
            net.check_on_awaited(everyone);
        }
    }

    /// Whether no frame of any kind would be lost if this core went now.
    pub fn is_idle(&self) -> bool {
        self.shm.as_ref().is_none_or(Shm::is_idle) && self.nets.iter().all(Net::is_idle)
    }

    /// Closes every connection. Local peers are told at once, and a network needs progress until
    /// [`Transport::is_closed`].
    pub fn close(&mut self, reason: CloseReason) {
        if let Some(mut shm) = self.shm.take() {
            shm.send_rings.close_all(reason);
        }
        self.nets.iter_mut().for_each(|net| net.close(reason));
    }

    pub fn is_closed(&self) -> bool {
        self.nets.iter().all(Net::is_closed)
    }

    /// Whether a peer that has not acknowledged the close was heard since this last ran.
    pub fn take_missed_close(&mut self) -> bool {
        self.nets.iter_mut().fold(false, |any, net| any | net.take_missed_close())
    }
}
