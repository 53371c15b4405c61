//! Peers on shared memory: meeting them, and noticing when they go.
//!
//! On first contact a core makes its ring to the peer, writes to it at once, and sends it with a
//! handshake over a Unix socket. The peer answers in kind. If both call at the same time, each
//! takes the other's call as its answer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::Once;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::control::{ControlSocket, Event, Line};
use super::neighbour::Neighbour;
use super::receive_rings::{ReceiveRing, ReceiveRings};
use super::ring::Record;
use super::segment::Doorbell;
use super::send_rings::SendRings;
use super::single_copy::Slots;
use crate::counters::{Counter, Counters};
use crate::memory::{OwnHeap, addresses};
use crate::names::{FabricKind, Peer, PerPeer};
use crate::sys::unix::Packet;
use crate::transport::table::{Departed, PeerTable};
use crate::wire::CloseReason;
use crate::wire::handshake::{Handshake, Refusal};
use crate::wire::transfer::RemoteAddress;
use crate::wire::version_mismatch;

#[derive(Default)]
struct Local {
    /// Our ring to the peer exists.
    offered: bool,
    /// Its ring to us is attached.
    attached: bool,
    /// The end of its process will be reported.
    watched: bool,
    /// The line on which it has been greeted, until it has been sent this process's heap.
    heap_line: Option<Line>,
    neighbour: Option<Arc<Neighbour>>,
}

/// The packet that comes with a heap. No handshake is so short.
const HEAP: &[u8] = b"heap";

/// A ring that its reader has not been sent yet.
struct Offer {
    peer: Peer,
    ring: OwnedFd,
    line: Option<Line>,
}

/// A peer to part from, and the reason if it is not simply that the peer hung up.
type Hangup = (Peer, Option<String>);

/// A peer that is being parted from, with what is left in its ring.
pub(crate) struct Parting {
    peer: Peer,
    ring: Option<ReceiveRing>,
    problem: Option<String>,
    close_reason: Option<CloseReason>,
}

impl Parting {
    pub fn drain(&mut self, deliver: impl FnMut(Peer, &[u8])) {
        self.close_reason = self.ring.as_mut().and_then(|ring| ring.drain(deliver));
    }
}

pub(crate) struct Shm {
    pub(in crate::transport) send_rings: SendRings,
    pub(in crate::transport) receive_rings: ReceiveRings,
    pub(super) slots: Slots,
    control: ControlSocket,
    locals: PerPeer<Local>,
    offers: Vec<Offer>,
    partings: Vec<Hangup>,
    /// Sent with each handshake. Kernels before 5.3 have none, and leave it to the socket.
    own_process: Option<OwnedFd>,
    pub(super) own_id: u32,
    /// The `single_copy` setting.
    pub copies_once: bool,
    pub(super) counters: Counters,
}

impl Shm {
    /// `neighbours` is how many cores may call at `socket`.
    pub fn listen(
        socket: &str,
        neighbours: usize,
        node: Option<u32>,
        may_sleep: bool,
        counters: &Counters,
    ) -> io::Result<Shm> {
        let receive_rings = ReceiveRings::new(neighbours, may_sleep, counters.clone())?;
        Ok(Shm {
            slots: Slots::new(receive_rings.doorbell.clone()),
            send_rings: SendRings::new(neighbours, node, counters.clone()),
            receive_rings,
            control: ControlSocket::listen(socket)?,
            locals: PerPeer::default(),
            offers: Vec::new(),
            partings: Vec::new(),
            own_process: pidfd_open(getpid(), PidfdFlags::empty()).ok(),
            own_id: std::process::id(),
            copies_once: false,
            counters: counters.clone(),
        })
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        self.control.events()
    }

    /// Makes the ring to `peer` and sends it, on `line` if the peer called first.
    pub fn offer(&mut self, peer: Peer, line: Option<Line>, table: &PeerTable) {
        self.locals.entry(peer).offered = true;
        match self.send_rings.open(peer, table.member(peer).is_none()) {
            Ok(ring) => self.send_offer(Offer { peer, ring, line }, table),
            Err(error) => self.partings.push((peer, Some(cannot("make a ring", &error)))),
        }
    }

    fn send_offer(&mut self, mut offer: Offer, table: &PeerTable) {
        match self.try_offer(&mut offer, table) {
            Ok(()) => {}
            // The peer's backlog, or the number of descriptors in flight, is at its limit.
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => self.offers.push(offer),
            Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => {
                self.partings.push((offer.peer, None));
            }
            Err(error) => self.partings.push((offer.peer, Some(cannot("call it", &error.into())))),
        }
    }

    fn try_offer(&mut self, offer: &mut Offer, table: &PeerTable) -> Result<(), Errno> {
        let address = table
            .address(offer.peer)
            .on(FabricKind::Shm)
            .as_ref()
            .map_err(|_| Errno::CONNREFUSED)?;
        let line = match offer.line {
            Some(line) => line,
            None => *offer
                .line
                .insert(self.control.dial(&String::from_utf8_lossy(&address.bytes), offer.peer)?),
        };
        let local = &mut self.locals[offer.peer];
        if !local.attached {
            local.watched = local.watched || self.control.watch_process(line, None)?;
        }
        let (is_hello, fabric) = (!self.locals[offer.peer].attached, FabricKind::Shm);
        let handshake =
            |from, to| Handshake { is_hello, fabric, from, to, link_id: 0, max_datagram: 0 };
        let mut files = vec![offer.ring.as_fd(), self.receive_rings.doorbell_file()];
        files.extend(self.receive_rings.eventfd());
        files.extend(self.own_process.as_ref().map(AsFd::as_fd));
        self.control.send(line, &table.seal_handshake(offer.peer, handshake), &files)?;
        self.locals[offer.peer].heap_line = Some(line);
        Ok(())
    }

    pub(super) fn neighbour(&self, peer: Peer) -> Option<&Arc<Neighbour>> {
        self.locals.get(peer)?.neighbour.as_ref().filter(|_| self.copies_once)
    }

    /// Where `peer` finds these bytes. If that is in the heap, it is sent the heap, once.
    pub fn address_for(&mut self, peer: Peer, bytes: &[u8]) -> RemoteAddress {
        let found = OwnHeap::locate(bytes, self.own_id);
        if let Some((heap, _)) = found {
            let line = &mut self.locals.entry(peer).heap_line;
            line.take_if(|line| self.control.send(*line, HEAP, &[heap]).is_ok());
        }
        RemoteAddress {
            address: addresses(bytes).start as u64,
            in_heap: found.map_or(0, |(_, offset)| offset as u64 + 1),
        }
    }

    /// The next record of a polled ring, whose bytes stay until it is released.
    #[inline(always)]
    pub fn peek(&mut self, ring: usize) -> Option<(Peer, Record, NonNull<[u8]>)> {
        match self.receive_rings.peek(ring) {
            Ok(found) => found.map(|(peer, record, bytes)| (peer, record, bytes.into())),
            Err(peer) => {
                self.expel(peer, "its ring is corrupt");
                None
            }
        }
    }

    /// Whether [`Shm::attend`] has work that no descriptor will announce.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        !self.offers.is_empty() || !self.partings.is_empty()
    }

    /// Answers handshakes, and returns the peers to part from.
    #[cold]
    pub fn attend(&mut self, table: &mut PeerTable) -> Vec<Hangup> {
        for offer in std::mem::take(&mut self.offers) {
            self.send_offer(offer, table);
        }
        // Only for these is it certain that all they sent is among the events collected next.
        let mut partings = std::mem::take(&mut self.partings);
        // A line's number must not pass to another while events may still name it.
        let mut strangers = Vec::new();
        for mut event in self.control.collect() {
            // A heap can be done without.
            if let Event::Packet(line, packet) = &event
                && packet.lacks_files
                && packet.bytes != HEAP
            {
                event = Event::Ended(*line, Some(Errno::MFILE));
            }
            match event {
                Event::Packet(line, packet) => self.on_packet(line, packet, table, &mut strangers),
                Event::Ended(line, error) => match self.control.peer(line) {
                    Some(peer) => {
                        partings.push((peer, error.map(|e| cannot("hear it", &e.into()))))
                    }
                    None => {
                        if let Some(error) = error {
                            let reason = cannot("hear it", &error.into());
                            static WARNED: Once = Once::new();
                            WARNED.call_once(|| tracing::warn!("refusing a caller: {reason}"));
                        }
                        strangers.push(line);
                    }
                },
            }
        }
        strangers.into_iter().for_each(|line| self.control.hang_up(line));
        partings
    }

    fn on_packet(
        &mut self,
        line: Line,
        packet: Packet,
        table: &mut PeerTable,
        strangers: &mut Vec<Line>,
    ) {
        let known =
            self.control.peer(line).and_then(|peer| self.locals.get(peer)?.neighbour.as_ref());
        if let Some(neighbour) = known.filter(|_| packet.bytes == HEAP) {
            let attached =
                packet.files.into_iter().try_for_each(|file| neighbour.attach_heap(file));
            return attached.unwrap_or_else(|error| {
                tracing::warn!("cannot map a neighbour's buffers: {error}")
            });
        }
        let opened = table.open_handshake(&packet.bytes, FabricKind::Shm);
        let expected = self.control.peer(line);
        let Some((peer, opened)) =
            opened.filter(|(peer, _)| expected.is_none_or(|known| known == *peer))
        else {
            self.counters.bump(Counter::Rejected);
            match self.control.peer(line) {
                Some(peer) => self.partings.push((peer, Some("a stranger has its socket".into()))),
                None => strangers.push(line),
            }
            return;
        };
        self.control.assign(line, peer);
        if let Err(Refusal::Version { version, .. }) = opened {
            self.partings.push((peer, Some(version_mismatch(version))));
        } else if let Err(error) = self.attach(peer, line, packet.files, table) {
            self.partings.push((peer, Some(cannot("map its memory", &error))));
        }
    }

    fn attach(
        &mut self,
        peer: Peer,
        line: Line,
        files: Vec<OwnedFd>,
        table: &PeerTable,
    ) -> io::Result<()> {
        let mut files = files.into_iter();
        let (Some(ring), Some(doorbell), false) =
            (files.next(), files.next(), self.locals.entry(peer).attached)
        else {
            return Err(io::Error::other("its handshake is malformed"));
        };
        self.receive_rings.attach(peer, &ring)?;
        self.locals[peer].attached = true;
        if !self.locals[peer].offered {
            self.offer(peer, Some(line), table);
        }
        let doorbell = Doorbell::attach(&doorbell)?;
        self.locals[peer].neighbour =
            Some(Neighbour::new(doorbell.clone(), self.control.process_id(line)));
        self.send_rings.attach_doorbell(peer, doorbell, &mut files);
        if let Some(process) = files.next().filter(|_| !self.locals[peer].watched) {
            self.locals[peer].watched = self.control.watch_process(line, Some(process))?;
        }
        Ok(())
    }

    /// `None` if the peer has gone already, or cannot be parted from yet.
    pub fn begin_parting(&mut self, (peer, problem): Hangup, table: &PeerTable) -> Option<Parting> {
        if table.is_gone(peer) {
            return None;
        }
        let local = self.locals.entry(peer);
        // Once a peer has gone, its receives hand back their buffers. One that has not hung up may
        // still be writing to them.
        if problem.is_some() && local.neighbour.as_ref().is_some_and(|known| known.may_be_writing())
        {
            self.partings.retain(|parting| parting.0 != peer || parting.1.is_none());
            self.partings.push((peer, problem));
            return None;
        }
        (local.neighbour, local.heap_line) = (None, None);
        Some(Parting { peer, ring: self.receive_rings.remove(peer), problem, close_reason: None })
    }

    /// Follows [`Parting::drain`].
    pub fn end_parting(&mut self, parting: &Parting, table: &mut PeerTable) {
        let (peer, met) = (parting.peer, parting.ring.is_some());
        let how = match (parting.close_reason, parting.problem.as_deref()) {
            (Some(reason), None) => Departed::after(reason),
            (_, Some(problem)) if met => Departed::Lost(problem.into()),
            (_, Some(problem)) => Departed::Unreachable(problem.into()),
            (None, None) if met => Departed::Lost("its process ended without closing".into()),
            (None, None) if table.member(peer).is_none() => Departed::Unreachable(
                "it hung up at once; it may be closing, or at its `ulimit -n`".into(),
            ),
            (None, None) => Departed::Unreachable("it closed or ended before first contact".into()),
        };
        self.offers.retain(|offer| offer.peer != peer);
        self.control.hang_up_on(peer);
        table.depart(peer, how, self.send_rings.remove(peer));
    }

    /// Says goodbye to one peer, and reads nothing more from it.
    pub fn dismiss(&mut self, peer: Peer, table: &mut PeerTable) {
        self.send_rings.close_one(peer);
        table.depart(peer, Departed::Left, self.send_rings.remove(peer));
        self.forget(peer);
    }

    /// Leaves nothing of a peer that has gone for the next with its number.
    pub fn forget(&mut self, peer: Peer) {
        self.receive_rings.remove(peer);
        self.control.hang_up_on(peer);
        self.offers.retain(|offer| offer.peer != peer);
        self.partings.retain(|parting| parting.0 != peer);
        *self.locals.entry(peer) = Local::default();
    }

    /// Whether every peer holds its ring, and so keeps what is in it when this core has gone.
    pub fn is_idle(&self) -> bool {
        self.offers.is_empty()
    }

    #[cold]
    pub fn expel(&mut self, peer: Peer, reason: &str) {
        self.partings.push((peer, Some(reason.into())));
    }
}

fn cannot(action: &str, error: &io::Error) -> String {
    let hint =
        if Errno::from_io_error(error) == Some(Errno::MFILE) { "; raise `ulimit -n`" } else { "" };
    format!("cannot {action}: {error}{hint}")
}
