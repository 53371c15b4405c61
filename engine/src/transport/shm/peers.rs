//! Peers on shared memory: meeting them, and noticing when they go.
//!
//! On first contact a core makes its ring to the peer, writes to it at once, and sends it with a
//! handshake over a Unix socket. The peer answers in kind. If both connect at the same time, each
//! takes the other's handshake as its answer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::Once;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::control::{ControlFd, ControlSocket, Event};
use super::peer_memory::PeerMemory;
use super::receive_rings::{ReceiveRing, ReceiveRings};
use super::ring::Record;
use super::segment::{Doorbell, Segment};
use super::send_rings::SendRings;
use super::single_copy::Slots;
use crate::counters::{Counter, Counters};
use crate::memory::OwnHeap;
use crate::names::{FabricKind, Peer, PerPeer};
use crate::sys::alarm::EventFd;
use crate::sys::unix::Packet;
use crate::transport::table::{Departed, PeerTable};
use crate::wire::CloseReason;
use crate::wire::handshake::{Handshake, Refusal};
use crate::wire::transfer::RemoteAddress;
use crate::wire::version_mismatch;

#[derive(Default)]
struct Local {
    /// Our ring to the peer exists.
    has_send_ring: bool,
    /// Its ring to us is attached.
    attached: bool,
    /// The end of its process will be reported.
    watched: bool,
    /// The socket on which its handshake was sent, until it has been sent this process's heap.
    heap_control_fd: Option<ControlFd>,
    peer_memory: Option<Arc<PeerMemory>>,
}

/// The packet that comes with a heap. No handshake is so short.
const HEAP: &[u8] = b"heap";

/// A ring that its reader has not been sent yet.
struct UnsentRing {
    peer: Peer,
    ring: OwnedFd,
    control_fd: Option<ControlFd>,
}

/// A peer to disconnect, and the reason if it is not simply that the peer hung up.
type Hangup = (Peer, Option<String>);

/// A peer that is being disconnected, with what is left in its ring.
pub(crate) struct Disconnecting {
    peer: Peer,
    ring: Option<ReceiveRing>,
    problem: Option<String>,
    close_reason: Option<CloseReason>,
}

impl Disconnecting {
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
    unsent_rings: Vec<UnsentRing>,
    hangups: Vec<Hangup>,
    /// Sent with each handshake. Kernels before 5.3 have none, and leave it to the socket.
    own_process: Option<OwnedFd>,
    pub(super) own_id: u32,
    /// The `single_copy` setting.
    pub copies_once: bool,
    pub(super) counters: Counters,
}

impl Shm {
    /// `local_peers` is how many cores may connect to `socket`.
    pub fn listen(
        socket: &str,
        local_peers: usize,
        node: Option<u32>,
        may_sleep: bool,
        counters: &Counters,
    ) -> io::Result<Shm> {
        let receive_rings = ReceiveRings::new(local_peers, may_sleep, counters.clone())?;
        Ok(Shm {
            slots: Slots::new(receive_rings.doorbell.clone()),
            send_rings: SendRings::new(local_peers, node, counters.clone()),
            receive_rings,
            control: ControlSocket::listen(socket)?,
            locals: PerPeer::default(),
            unsent_rings: Vec::new(),
            hangups: Vec::new(),
            own_process: pidfd_open(getpid(), PidfdFlags::empty()).ok(),
            own_id: std::process::id(),
            copies_once: false,
            counters: counters.clone(),
        })
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        self.control.events()
    }

    /// Makes the ring to `peer` and sends it, on `control_fd` if the peer connected first.
    pub fn open_ring(&mut self, peer: Peer, control_fd: Option<ControlFd>, table: &PeerTable) {
        self.locals.entry(peer).has_send_ring = true;
        match self.send_rings.open(peer, table.member(peer).is_none()) {
            Ok(ring) => self.send_ring(UnsentRing { peer, ring, control_fd }, table),
            Err(error) => self.hangups.push((peer, Some(cannot("make a ring", &error)))),
        }
    }

    fn send_ring(&mut self, mut unsent: UnsentRing, table: &PeerTable) {
        match self.try_send_ring(&mut unsent, table) {
            Ok(()) => {}
            // The peer's backlog, or the number of descriptors in flight, is at its limit.
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => self.unsent_rings.push(unsent),
            Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => {
                self.hangups.push((unsent.peer, None));
            }
            Err(error) => self.hangups.push((unsent.peer, Some(cannot("call it", &error.into())))),
        }
    }

    fn try_send_ring(&mut self, unsent: &mut UnsentRing, table: &PeerTable) -> Result<(), Errno> {
        let address = table
            .address(unsent.peer)
            .on(FabricKind::Shm)
            .as_ref()
            .map_err(|_| Errno::CONNREFUSED)?;
        let control_fd = match unsent.control_fd {
            Some(control_fd) => control_fd,
            None => *unsent.control_fd.insert(
                self.control
                    .start_connect(&String::from_utf8_lossy(&address.bytes), unsent.peer)?,
            ),
        };
        let local = &mut self.locals[unsent.peer];
        if !local.attached {
            local.watched = local.watched || self.control.watch_process(control_fd, None)?;
        }
        let (is_hello, fabric) = (!self.locals[unsent.peer].attached, FabricKind::Shm);
        let (link_id, max_datagram, sealing) = Default::default();
        let handshake = |from, to| Handshake {
            is_hello,
            fabric,
            from,
            to,
            link_id,
            max_datagram,
            sealing,
            on_path: None,
        };
        let rings = &self.receive_rings;
        let mut files = vec![unsent.ring.as_fd(), rings.doorbell_file(), rings.eventfd()];
        files.extend(self.own_process.as_ref().map(AsFd::as_fd));
        self.control.send(control_fd, &table.seal_handshake(unsent.peer, handshake), &files)?;
        self.locals[unsent.peer].heap_control_fd = Some(control_fd);
        Ok(())
    }

    pub fn peer_memory(&self, peer: Peer) -> Option<&Arc<PeerMemory>> {
        self.locals.get(peer)?.peer_memory.as_ref().filter(|_| self.copies_once)
    }

    /// Where `peer` finds the bytes at this address. If that is in the heap, it is sent the heap, once.
    pub fn address_for(&mut self, peer: Peer, address: usize) -> RemoteAddress {
        let found = OwnHeap::locate(address, self.own_id);
        if let Some((heap, _)) = found {
            let control_fd = &mut self.locals.entry(peer).heap_control_fd;
            control_fd.take_if(|control_fd| self.control.send(*control_fd, HEAP, &[heap]).is_ok());
        }
        RemoteAddress {
            address: address as u64,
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

    /// Ends the reading of a record of `peer`'s.
    #[inline(always)]
    pub fn release(&mut self, (peer, ring): (Peer, usize), record: Record) {
        self.receive_rings.release(ring, record);
        if let Some(number) = record.cell {
            self.send_rings.keep_cell(peer, number);
        }
    }

    /// Whether [`Shm::handle_events`] has work that no descriptor will signal.
    #[inline]
    pub fn has_pending_events(&self) -> bool {
        !self.unsent_rings.is_empty() || !self.hangups.is_empty()
    }

    /// Answers handshakes, and returns the peers to disconnect.
    #[cold]
    pub fn handle_events(&mut self, table: &mut PeerTable) -> Vec<Hangup> {
        for unsent in std::mem::take(&mut self.unsent_rings) {
            self.send_ring(unsent, table);
        }
        // Only for these is it certain that all they sent is among the events collected next.
        let mut hangups = std::mem::take(&mut self.hangups);
        // A line's number must not pass to another while events may still name it.
        let mut strangers = Vec::new();
        for mut event in self.control.collect() {
            // A heap can be done without.
            if let Event::Packet(control_fd, packet) = &event
                && packet.lacks_files
                && packet.bytes != HEAP
            {
                event = Event::Ended(*control_fd, Some(Errno::MFILE));
            }
            match event {
                Event::Packet(control_fd, packet) => {
                    self.on_packet(control_fd, packet, table, &mut strangers)
                }
                Event::Ended(control_fd, error) => match self.control.peer(control_fd) {
                    Some(peer) => hangups.push((peer, error.map(|e| cannot("hear it", &e.into())))),
                    None => {
                        if let Some(error) = error {
                            let reason = cannot("hear it", &error.into());
                            static WARNED: Once = Once::new();
                            WARNED.call_once(|| tracing::warn!("refusing a caller: {reason}"));
                        }
                        strangers.push(control_fd);
                    }
                },
            }
        }
        strangers.into_iter().for_each(|control_fd| self.control.hang_up(control_fd));
        hangups
    }

    fn on_packet(
        &mut self,
        control_fd: ControlFd,
        packet: Packet,
        table: &mut PeerTable,
        strangers: &mut Vec<ControlFd>,
    ) {
        let known = self
            .control
            .peer(control_fd)
            .and_then(|peer| self.locals.get(peer)?.peer_memory.as_ref());
        if let Some(peer_memory) = known.filter(|_| packet.bytes == HEAP) {
            let attached =
                packet.files.into_iter().try_for_each(|file| peer_memory.attach_heap(file));
            return attached.unwrap_or_else(|error| {
                tracing::warn!("cannot map a local peer's buffers: {error}")
            });
        }
        let opened = table.open_handshake(&packet.bytes, FabricKind::Shm);
        let expected = self.control.peer(control_fd);
        let Some((peer, opened)) =
            opened.filter(|(peer, _)| expected.is_none_or(|known| known == *peer))
        else {
            self.counters.bump(Counter::Rejected);
            match self.control.peer(control_fd) {
                Some(peer) => self.hangups.push((peer, Some("a stranger has its socket".into()))),
                None => strangers.push(control_fd),
            }
            return;
        };
        self.control.assign(control_fd, peer);
        if let Err(Refusal::Version { version, .. }) = opened {
            self.hangups.push((peer, Some(version_mismatch(version))));
        } else if let Err(error) = self.attach(peer, control_fd, packet.files, table) {
            self.hangups.push((peer, Some(cannot("map its memory", &error))));
        }
    }

    fn attach(
        &mut self,
        peer: Peer,
        control_fd: ControlFd,
        files: Vec<OwnedFd>,
        table: &PeerTable,
    ) -> io::Result<()> {
        let mut files = files.into_iter();
        let (Some(ring), Some(doorbell), Some(eventfd), false) =
            (files.next(), files.next(), files.next(), self.locals.entry(peer).attached)
        else {
            return Err(io::Error::other("its handshake is malformed"));
        };
        let (segment, cells) = Segment::attach(&ring)?;
        self.locals[peer].attached = true;
        if !self.locals[peer].has_send_ring {
            self.open_ring(peer, Some(control_fd), table);
        }
        self.receive_rings.attach(peer, segment, self.send_rings.pair_cells(peer, cells));
        let doorbell = Doorbell::attach(&doorbell)?;
        self.locals[peer].peer_memory =
            Some(PeerMemory::new(doorbell.clone(), self.control.process_id(control_fd)));
        self.send_rings.attach_doorbell(peer, doorbell, EventFd(eventfd));
        if let Some(process) = files.next().filter(|_| !self.locals[peer].watched) {
            self.locals[peer].watched = self.control.watch_process(control_fd, Some(process))?;
        }
        Ok(())
    }

    /// `None` if the peer has gone already, or cannot be disconnected yet.
    pub fn begin_disconnect(
        &mut self,
        (peer, problem): Hangup,
        table: &PeerTable,
    ) -> Option<Disconnecting> {
        if table.is_gone(peer) {
            return None;
        }
        let local = self.locals.entry(peer);
        // Once a peer has gone, its receives hand back their buffers. One that has not hung up may
        // still be writing to them.
        if problem.is_some()
            && local.peer_memory.as_ref().is_some_and(|known| known.may_be_writing())
        {
            self.hangups
                .retain(|disconnecting| disconnecting.0 != peer || disconnecting.1.is_none());
            self.hangups.push((peer, problem));
            return None;
        }
        (local.peer_memory, local.heap_control_fd) = (None, None);
        Some(Disconnecting {
            peer,
            ring: self.receive_rings.remove(peer),
            problem,
            close_reason: None,
        })
    }

    /// Follows [`Disconnecting::drain`].
    pub fn end_disconnect(&mut self, disconnecting: &Disconnecting, table: &mut PeerTable) {
        let (peer, met) = (disconnecting.peer, disconnecting.ring.is_some());
        let how = match (disconnecting.close_reason, disconnecting.problem.as_deref()) {
            (Some(reason), None) => Departed::after(reason),
            (_, Some(problem)) if met => Departed::Lost(problem.into()),
            (_, Some(problem)) => Departed::Unreachable(problem.into()),
            (None, None) if met => Departed::Lost("its process ended without closing".into()),
            (None, None) if table.member(peer).is_none() => Departed::Unreachable(
                "it hung up at once; it may be closing, or at its `ulimit -n`".into(),
            ),
            (None, None) => Departed::Unreachable("it closed or ended before first contact".into()),
        };
        self.unsent_rings.retain(|unsent| unsent.peer != peer);
        self.control.hang_up_on(peer);
        table.depart(peer, how, self.send_rings.remove(peer));
        if let Some(departure) = table.departures.last_mut().filter(|last| last.peer == peer) {
            departure.may_be_running = disconnecting.problem.is_some();
        }
    }

    /// Sends a close message to one peer, and reads nothing more from it.
    pub fn disconnect_peer(&mut self, peer: Peer, table: &mut PeerTable) {
        self.send_rings.close_one(peer);
        table.depart(peer, Departed::Left, self.send_rings.remove(peer));
        self.forget(peer);
    }

    /// Leaves nothing of a peer that has gone for the next with its number.
    pub fn forget(&mut self, peer: Peer) {
        self.receive_rings.remove(peer);
        self.control.hang_up_on(peer);
        self.unsent_rings.retain(|unsent| unsent.peer != peer);
        self.hangups.retain(|disconnecting| disconnecting.0 != peer);
        *self.locals.entry(peer) = Local::default();
    }

    /// Whether every peer holds its ring, and so keeps what is in it when this core has gone.
    pub fn is_idle(&self) -> bool {
        self.unsent_rings.is_empty()
    }

    #[cold]
    pub fn expel(&mut self, peer: Peer, reason: &str) {
        self.hangups.push((peer, Some(reason.into())));
    }
}

fn cannot(action: &str, error: &io::Error) -> String {
    let hint =
        if Errno::from_io_error(error) == Some(Errno::MFILE) { "; raise `ulimit -n`" } else { "" };
    crate::sys::sandbox::explain(format!("cannot {action}: {error}{hint}"))
}
