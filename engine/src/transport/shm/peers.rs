//! Peers on shared memory: meeting them, and noticing when they go.
//!
//! On first contact a core makes its ring to the peer, writes to it at once, and sends it with a
//! greeting over a Unix socket. The peer answers in kind. If both call at the same time, each
//! takes the other's call as its answer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::Once;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::counters::{Counter, Counters};
use crate::memory::{OwnHeap, addresses};
use crate::names::{FabricKind, Peer, PerPeer};
use crate::sys::unix::Packet;
use crate::transport::shm::{
    ControlSocket, Doorbell, Event, Flow, Line, Neighbour, ReceiveRings, SendRings,
};
use crate::transport::table::{Departed, PeerTable, Route};
use crate::wire::frame::Place;
use crate::wire::handshake::{Handshake, Refusal};
use crate::wire::version_mismatch;

#[derive(Default)]
struct Contact {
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

/// The packet that comes with a heap. No greeting is so short.
const HEAP: &[u8] = b"heap";

/// A ring that its reader has not been sent yet.
struct Offer {
    peer: Peer,
    ring: OwnedFd,
    line: Option<Line>,
}

/// A peer to part from, and the reason if it is not simply that the peer hung up.
type Parting = (Peer, Option<String>);

pub(crate) struct Shm {
    pub outlets: SendRings,
    pub inlets: ReceiveRings,
    switchboard: ControlSocket,
    contacts: PerPeer<Contact>,
    offers: Vec<Offer>,
    partings: Vec<Parting>,
    /// Sent with each greeting. Kernels before 5.3 have none, and leave it to the socket.
    own_process: Option<OwnedFd>,
    own_id: u32,
    /// The `single_copy` setting.
    pub copies_once: bool,
    counters: Counters,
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
        Ok(Shm {
            outlets: SendRings::new(neighbours, node, counters.clone()),
            inlets: ReceiveRings::new(neighbours, may_sleep, counters.clone())?,
            switchboard: ControlSocket::listen(socket)?,
            contacts: PerPeer::default(),
            offers: Vec::new(),
            partings: Vec::new(),
            own_process: pidfd_open(getpid(), PidfdFlags::empty()).ok(),
            own_id: std::process::id(),
            copies_once: false,
            counters: counters.clone(),
        })
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        self.switchboard.events()
    }

    /// Makes the ring to `peer` and sends it, on `line` if the peer called first.
    pub fn offer(&mut self, peer: Peer, line: Option<Line>, table: &PeerTable) {
        self.contacts.entry(peer).offered = true;
        match self.outlets.open(peer, table.is_guest(peer)) {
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
            .card(offer.peer)
            .offer(FabricKind::Shm)
            .as_ref()
            .map_err(|_| Errno::CONNREFUSED)?;
        let line = match offer.line {
            Some(line) => line,
            None => *offer.line.insert(
                self.switchboard.dial(&String::from_utf8_lossy(&address.bytes), offer.peer)?,
            ),
        };
        let contact = &mut self.contacts[offer.peer];
        if !contact.attached {
            contact.watched = contact.watched || self.switchboard.watch_process(line, None)?;
        }
        let (is_hello, fabric) = (!self.contacts[offer.peer].attached, FabricKind::Shm);
        let greeting =
            |from, to| Handshake { is_hello, fabric, from, to, link_id: 0, max_datagram: 0 };
        let mut files = vec![offer.ring.as_fd(), self.inlets.bell_file()];
        files.extend(self.inlets.buzzer_file());
        files.extend(self.own_process.as_ref().map(AsFd::as_fd));
        self.switchboard.send(line, &table.greet(offer.peer, greeting), &files)?;
        self.contacts[offer.peer].heap_line = Some(line);
        Ok(())
    }

    pub fn neighbour(&self, peer: Peer) -> Option<&Arc<Neighbour>> {
        self.contacts.get(peer)?.neighbour.as_ref().filter(|_| self.copies_once)
    }

    /// Where `peer` finds these bytes. If that is in the heap, it is sent the heap, once.
    pub fn place_for(&mut self, peer: Peer, bytes: &[u8]) -> Place {
        let found = OwnHeap::locate(bytes, self.own_id);
        if let Some((heap, _)) = found {
            let line = &mut self.contacts.entry(peer).heap_line;
            line.take_if(|line| self.switchboard.send(*line, HEAP, &[heap]).is_ok());
        }
        Place {
            address: addresses(bytes).start as u64,
            in_heap: found.map_or(0, |(_, offset)| offset as u64 + 1),
        }
    }

    /// Passes on what is in the rings, and returns the number of records.
    #[inline]
    pub fn poll(&mut self, deliver: &mut impl FnMut(Peer, &[u8]) -> Flow) -> usize {
        let corrupt = |peer| self.partings.push((peer, Some("its ring is corrupt".into())));
        self.inlets.poll(deliver, corrupt)
    }

    /// Whether [`Shm::attend`] has work that no descriptor will announce.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        !self.offers.is_empty() || !self.partings.is_empty()
    }

    /// Answers calls and sees off peers that have gone, after passing on what they left.
    #[cold]
    pub fn attend(&mut self, table: &mut PeerTable, deliver: &mut impl FnMut(Peer, &[u8])) {
        for offer in std::mem::take(&mut self.offers) {
            self.send_offer(offer, table);
        }
        // Only for these is it certain that all they sent is among the events collected next.
        let mut partings = std::mem::take(&mut self.partings);
        // A line's number must not pass to another while events may still name it.
        let mut strangers = Vec::new();
        for mut event in self.switchboard.collect() {
            // A heap can be done without.
            if let Event::Packet(line, packet) = &event
                && packet.lacks_files
                && packet.bytes != HEAP
            {
                event = Event::Ended(*line, Some(Errno::MFILE));
            }
            match event {
                Event::Packet(line, packet) => self.on_packet(line, packet, table, &mut strangers),
                Event::Ended(line, error) => match self.switchboard.peer(line) {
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
        strangers.into_iter().for_each(|line| self.switchboard.hang_up(line));
        for parting in partings {
            self.part(parting, table, deliver);
        }
    }

    fn on_packet(
        &mut self,
        line: Line,
        packet: Packet,
        table: &mut PeerTable,
        strangers: &mut Vec<Line>,
    ) {
        let known = self
            .switchboard
            .peer(line)
            .and_then(|peer| self.contacts.get(peer)?.neighbour.as_ref());
        if let Some(neighbour) = known.filter(|_| packet.bytes == HEAP) {
            let attached =
                packet.files.into_iter().try_for_each(|file| neighbour.attach_heap(file));
            return attached.unwrap_or_else(|error| {
                tracing::warn!("cannot map a neighbour's buffers: {error}")
            });
        }
        let fabric = FabricKind::Shm;
        let (from, version) = match table.open_greeting(&packet.bytes, fabric) {
            Ok(greeting) => (Some(greeting.from), None),
            Err(Refusal::Version { from, version }) => (Some(from), Some(version)),
            Err(Refusal::Foreign) => (None, None),
        };
        let caller = from.and_then(|rank| table.caller(rank, fabric));
        let expected = self.switchboard.peer(line).or(caller);
        let Some(peer) = caller.filter(|_| caller == expected) else {
            self.counters.bump(Counter::Rejected);
            match self.switchboard.peer(line) {
                Some(peer) => self.partings.push((peer, Some("a stranger has its socket".into()))),
                None => strangers.push(line),
            }
            return;
        };
        self.switchboard.assign(line, peer);
        if let Some(version) = version {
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
        let (Some(ring), Some(bell), false) =
            (files.next(), files.next(), self.contacts.entry(peer).attached)
        else {
            return Err(io::Error::other("its greeting is malformed"));
        };
        self.inlets.attach(peer, table.is_guest(peer), &ring)?;
        self.contacts[peer].attached = true;
        if !self.contacts[peer].offered {
            self.offer(peer, Some(line), table);
        }
        let bell = Doorbell::attach(&bell)?;
        self.contacts[peer].neighbour =
            Some(Neighbour::new(bell.clone(), self.switchboard.process_id(line)));
        self.outlets.attach_bell(peer, bell, &mut files);
        if let Some(process) = files.next().filter(|_| !self.contacts[peer].watched) {
            self.contacts[peer].watched = self.switchboard.watch_process(line, Some(process))?;
        }
        Ok(())
    }

    fn part(
        &mut self,
        (peer, reason): Parting,
        table: &mut PeerTable,
        deliver: &mut impl FnMut(Peer, &[u8]),
    ) {
        if table.route(peer) == Route::Gone {
            return;
        }
        let contact = self.contacts.entry(peer);
        // Once a peer has gone, its receives hand back their buffers. One that has not hung up may
        // still be writing to them.
        if reason.is_some()
            && contact.neighbour.as_ref().is_some_and(|known| known.may_be_writing())
        {
            self.partings.retain(|parting| parting.0 != peer || parting.1.is_none());
            return self.partings.push((peer, reason));
        }
        let met = contact.attached;
        (contact.neighbour, contact.heap_line) = (None, None);
        let fate = match (self.inlets.close(peer, deliver), reason) {
            (Some(farewell), None) => Departed::after(farewell),
            (_, Some(reason)) if met => Departed::Lost(reason.into()),
            (_, Some(reason)) => Departed::Unreachable(reason.into()),
            (None, None) if met => Departed::Lost("its process ended without closing".into()),
            (None, None) if table.is_guest(peer) => Departed::Unreachable(
                "it hung up at once; it may be closing, or at its `ulimit -n`".into(),
            ),
            (None, None) => Departed::Unreachable("it closed or ended before first contact".into()),
        };
        self.offers.retain(|offer| offer.peer != peer);
        self.switchboard.hang_up_on(peer);
        table.depart(peer, fate, self.outlets.close(peer));
    }

    /// Says goodbye to one peer, and reads nothing more from it.
    pub fn dismiss(&mut self, peer: Peer, table: &mut PeerTable) {
        self.outlets.say_goodbye(peer);
        table.depart(peer, Departed::Left, self.outlets.close(peer));
        self.forget(peer);
    }

    /// Leaves nothing of a peer that has gone for the next with its number.
    pub fn forget(&mut self, peer: Peer) {
        self.inlets.close(peer, &mut |_, _| {});
        self.switchboard.hang_up_on(peer);
        self.offers.retain(|offer| offer.peer != peer);
        self.partings.retain(|parting| parting.0 != peer);
        *self.contacts.entry(peer) = Contact::default();
    }

    /// Whether every peer holds its ring, and so keeps what is in it when this core has gone.
    pub fn is_idle(&self) -> bool {
        self.offers.is_empty()
    }

    pub fn expel(&mut self, peer: Peer, reason: &str) {
        self.partings.push((peer, Some(reason.into())));
    }
}

fn cannot(action: &str, error: &io::Error) -> String {
    let hint =
        if Errno::from_io_error(error) == Some(Errno::MFILE) { "; raise `ulimit -n`" } else { "" };
    format!("cannot {action}: {error}{hint}")
}
