//! Receiving records of frames: a batch from every transport, or one from a peer that is awaited.
//!
//! A record is read where it lies, in a ring or a receive buffer, while its reader may send. That
//! is sound since the reader gets only [`Peers`], which cannot poll, or close a ring or a link.

use super::net::driver::BATCH;
use super::net::{Net, Record};
use super::shm::STAGING_LEN;
use super::{Peers, Route, Transport};
use crate::names::Peer;
use crate::time::Time;

/// What the reader of a record wants next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flow {
    More,
    /// A blocking operation is done. Later records stay where they are, and are not copied aside.
    Enough,
}

/// What a look at a ring, a completion queue and a socket costs, in the unit of a caller's spin
/// budget.
const RING: u32 = 1;
const QUEUE: u32 = 4;
const SOCKET: u32 = 32;

#[inline(always)]
fn cost_of(net: &Net) -> u32 {
    if net.properties.polls_the_kernel { SOCKET } else { QUEUE }
}

impl Transport {
    /// Passes on a batch of records from each ring and each network, runs the timers, and returns
    /// how much there was to do. `has_events` says that one of [`Transport::events`] is readable.
    #[inline]
    pub fn poll(
        &mut self,
        now: Time,
        has_events: bool,
        mut deliver: impl FnMut(&mut Peers, Peer, &[u8]) -> Flow,
    ) -> usize {
        let (peers, deliver, mut work) = (&mut self.peers, &mut deliver, 0);
        let is_blocked = peers.take_needs_poll();
        if peers.shm.as_ref().is_some_and(|shm| has_events || shm.has_pending_events()) {
            peers.handle_shm_events(deliver);
        }
        for ring in 0..peers.shm.as_mut().map_or(0, |shm| shm.receive_rings.begin_poll()) {
            for _ in 0..BATCH {
                let Some(flow) =
                    peers.read_ring(ring, |peers, peer, record| Some(deliver(peers, peer, record)))
                else {
                    break;
                };
                work += 1;
                if flow == Some(Flow::Enough) {
                    break;
                }
            }
        }
        for net in 0..peers.nets.len() {
            work += peers.poll_net(net, now, [has_events, is_blocked], deliver);
        }
        work
    }

    /// Passes on what local peers have staged for rings that are empty, and returns how much that was.
    /// Looking slows down a peer that is still staging, so this is for a core that has found nothing.
    #[inline]
    pub fn poll_staged(
        &mut self,
        mut deliver: impl FnMut(&mut Peers, Peer, &[u8]) -> Flow,
    ) -> usize {
        let Some(shm) = &self.peers.shm else { return 0 };
        let rings = &shm.receive_rings;
        match (0..rings.polled()).find(|&ring| rings.has_staged(ring)) {
            Some(first) => self.peers.take_staged(first, &mut deliver),
            None => 0,
        }
    }

    /// Waits for the next record from `from`, or from anyone, and offers it to `take`. The record
    /// stays for the next poll unless `take` returns something.
    ///
    /// After each look that found nothing, `keep_polling` is told its cost and says whether to go on.
    #[inline(always)]
    pub fn poll_one<T>(
        &mut self,
        from: Option<Peer>,
        mut keep_polling: impl FnMut(u32) -> bool,
        take: impl FnOnce(&mut Peers, Peer, &[u8]) -> Option<T>,
    ) -> Option<T> {
        let peers = &mut self.peers;
        if peers.is_packing() {
            peers.flush();
        }
        match from.map(|peer| (peer, peers.table.route(peer))) {
            Some((peer, Route::Shm)) => {
                let (ring, record, bytes) =
                    peers.shm.as_mut()?.receive_rings.await_record(peer, || keep_polling(RING))?;
                // SAFETY: as in `read_ring`.
                let taken = take(peers, peer, unsafe { bytes.as_ref() })?;
                peers.shm.as_mut()?.release((peer, ring), record);
                Some(taken)
            }
            Some((peer, Route::Net(kind))) => {
                let Peers { table, nets, clock, .. } = &mut *peers;
                let (at, net) =
                    nets.iter_mut().enumerate().find(|net| net.1.properties.kind == kind)?;
                let mut looks = 0;
                let record = loop {
                    if let Some(record) = net.look((Some(peer), looks), table, clock) {
                        break record;
                    }
                    (table.departures.is_empty() && keep_polling(cost_of(net))).then_some(())?;
                    looks += 1;
                };
                peers.read_record(at, record, take)
            }
            Some(_) => None,
            None => match peers.await_any(&mut keep_polling)? {
                Source::Ring(ring) => peers.read_ring(ring, take)?,
                Source::Net(net, record) => peers.read_record(net, record, take),
            },
        }
    }
}

/// Where a record has turned up.
enum Source {
    Ring(usize),
    Net(usize, Record),
}

impl Peers {
    /// Offers `take` the next record of a polled ring, if it has one.
    #[inline(always)]
    fn read_ring<T>(
        &mut self,
        ring: usize,
        take: impl FnOnce(&mut Peers, Peer, &[u8]) -> Option<T>,
    ) -> Option<Option<T>> {
        let (peer, record, bytes) = self.shm.as_mut()?.peek(ring)?;
        // SAFETY: the ring stays mapped, and its writer leaves the record alone, until it has been
        // released below. `take` can neither release it nor close the ring.
        let taken = take(self, peer, unsafe { bytes.as_ref() });
        if taken.is_some() {
            self.shm.as_mut()?.release((peer, ring), record);
        }
        Some(taken)
    }

    #[inline(never)]
    fn take_staged(
        &mut self,
        first: usize,
        deliver: &mut impl FnMut(&mut Peers, Peer, &[u8]) -> Flow,
    ) -> usize {
        let (mut copy, mut work) = ([0; STAGING_LEN], 0);
        for ring in first..self.shm.as_ref().map_or(0, |shm| shm.receive_rings.polled()) {
            if let Some((peer, len)) =
                self.shm.as_mut().and_then(|shm| shm.receive_rings.take_staged(ring, &mut copy))
            {
                deliver(self, peer, &copy[..len]);
                work += 1;
            }
        }
        work
    }

    /// Sees to rare events, and passes on what peers that have gone left in their rings.
    #[cold]
    fn handle_shm_events(&mut self, deliver: &mut impl FnMut(&mut Peers, Peer, &[u8]) -> Flow) {
        let Some(shm) = &mut self.shm else { return };
        for disconnecting in shm.handle_events(&mut self.table) {
            let Some(mut disconnecting) =
                self.shm.as_mut().and_then(|shm| shm.begin_disconnect(disconnecting, &self.table))
            else {
                continue;
            };
            disconnecting.drain(|peer, record| _ = deliver(self, peer, record));
            self.shm.iter_mut().for_each(|shm| shm.end_disconnect(&disconnecting, &mut self.table));
        }
    }

    #[inline(never)]
    fn poll_net(
        &mut self,
        at: usize,
        now: Time,
        [has_events, is_blocked]: [bool; 2],
        deliver: &mut impl FnMut(&mut Peers, Peer, &[u8]) -> Flow,
    ) -> usize {
        if has_events {
            self.nets[at].handle_events(now, &self.table);
        }
        let work = self.nets[at].poll(now, is_blocked);
        if work > 0 {
            while let Some(record) = self.nets[at].next_record(&mut self.table, &self.clock) {
                // SAFETY: `deliver` cannot poll the network or ask it for another record.
                if deliver(self, record.peer, unsafe { record.bytes.as_ref() }) == Flow::Enough {
                    break;
                }
            }
        }
        let net = &mut self.nets[at];
        net.settle_as_of_now();
        // An acknowledgement among the rest would make a timer's probe needless.
        if net.is_overdue() && net.is_drained() {
            net.run_timers(&mut self.table);
        }
        work
    }

    /// Offers `take` a network's record.
    #[inline(always)]
    fn read_record<T>(
        &mut self,
        net: usize,
        record: Record,
        take: impl FnOnce(&mut Peers, Peer, &[u8]) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: `take` cannot poll the network or ask it for another record.
        let taken = take(self, record.peer, unsafe { record.bytes.as_ref() });
        match taken {
            Some(_) => self.nets[net].end_wait(&self.table, &self.clock),
            None => self.nets[net].put_back(record),
        }
        taken
    }

    /// The wait of [`Transport::poll_one`] for a record from anyone.
    #[inline(always)]
    fn await_any(&mut self, keep_polling: &mut impl FnMut(u32) -> bool) -> Option<Source> {
        let Peers { table, shm, nets, clock, .. } = self;
        let mut rings = shm.as_mut().map(|shm| &mut shm.receive_rings);
        rings.iter_mut().for_each(|rings| rings.count_wait());
        let mut looks = 0_u32;
        loop {
            let mut cost = RING;
            if let Some(rings) = &mut rings {
                if let Some(ring) = rings.find_record().ok()? {
                    return Some(Source::Ring(ring));
                }
                cost += RING * rings.polled() as u32;
            }
            for (at, net) in nets.iter_mut().enumerate().filter(|net| !net.1.is_quiet()) {
                if let Some(record) = net.look((None, looks), table, clock) {
                    return Some(Source::Net(at, record));
                }
                cost += cost_of(net);
            }
            (table.departures.is_empty() && keep_polling(cost)).then_some(())?;
            looks += 1;
        }
    }
}
