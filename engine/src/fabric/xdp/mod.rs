//! AF_XDP: a way past the kernel's network stack for the UDP fabric, on one Ethernet interface.
//!
//! The kernel's socket keeps the port, and carries whatever this does not: datagrams that land on
//! another queue, IPv6, other interfaces, and those to a neighbour that is not known yet. So on the
//! wire, and to the layers above, this is plain UDP.

mod packet;
mod program;
mod ways;

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::{BATCH, Path, Wishes};
use crate::counters::{Counter, Counters};
use crate::sys::interfaces::Interface;
use crate::sys::netlink::{self, Link};
use crate::sys::xsk::{self, HEADROOM, Socket};
use packet::{HEADERS, IP};
use program::Program;
use ways::Ways;

/// The kernel's socket is asked so often, or at every poll for `EAGER` after it had something.
const SPARING: Duration = Duration::from_micros(20);
const EAGER: Duration = Duration::from_micros(200);

pub(super) struct Xdp {
    socket: Socket,
    _program: Arc<Program>,
    ways: Ways,
    is_virtual: bool,
    pub max_datagram: usize,
    /// The time of the last poll.
    now: Instant,
    kernel_due: Instant,
    eager_until: Instant,
    has_batch: bool,
    counters: Counters,
}

/// Why this process cannot use AF_XDP at all, if it cannot. It touches no interface.
pub(crate) fn obstacle() -> Option<String> {
    let error = xsk::bare_socket().and_then(|_| Program::load(1)).err()?;
    Some(explain(&error))
}

fn explain(error: &io::Error) -> String {
    const NEEDED: [(CapabilitySet, &str); 3] = [
        (CapabilitySet::NET_RAW, "CAP_NET_RAW"),
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        (CapabilitySet::BPF.union(CapabilitySet::SYS_ADMIN), "CAP_BPF"),
    ];
    let own = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let lacking: Vec<_> =
        NEEDED.iter().filter(|(any, _)| !own.intersects(*any)).map(|(_, name)| *name).collect();
    match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) if lacking.is_empty() => format!(
            "{error}; it needs CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF outside any user namespace, and on older kernels CAP_PERFMON"
        ),
        Some(Errno::PERM | Errno::ACCESS) => format!("this process lacks {}", lacking.join(", ")),
        Some(Errno::AFNOSUPPORT | Errno::NOSYS) => "the kernel is built without AF_XDP".into(),
        Some(Errno::NOBUFS) => {
            "its frames do not fit `ulimit -l`; raise that, or add CAP_IPC_LOCK".into()
        }
        _ => error.to_string(),
    }
}

/// The first of these that is Ethernet and has an IPv4 address.
pub(crate) fn choose<'a>(
    mut allowed: impl Iterator<Item = &'a Interface>,
) -> Result<(&'a Interface, Link), String> {
    let fits = |interface: &'a Interface| {
        let is_candidate = interface.is_outward() && interface.address.is_ipv4();
        Some((interface, is_candidate.then(|| netlink::link(&interface.name).ok())??))
    };
    allowed
        .find_map(fits)
        .ok_or_else(|| "no Ethernet interface with an IPv4 address is up and allowed".into())
}

impl Xdp {
    /// `None`, with a warning, if other cores have all of the interface's queues.
    pub fn open(
        (interface, link): (&Interface, Link),
        port: u16,
        wishes: &Wishes<'_>,
    ) -> Result<Option<Xdp>, String> {
        let (name, IpAddr::V4(address)) = (&interface.name, interface.address) else {
            return Ok(None);
        };
        let open = || {
            let frame_len = if HEADROOM + IP + link.mtu <= 2048 { 2048 } else { 4096 };
            let longest = link.mtu.min(frame_len - HEADROOM - IP);
            let (mut socket, program) = (Socket::new(frame_len, wishes.node)?, Program::on(name)?);
            let Some(queue) = take_queue(&mut socket, &link, program.is_native)? else {
                tracing::warn!(
                    "every queue of {name} is taken, so this core uses the kernel's UDP; see `ethtool -L`"
                );
                return Ok(None);
            };
            program.steer(
                queue,
                socket.descriptor(),
                SocketAddrV4::new(address, port),
                longest as u16,
            )?;
            let mode = if program.is_native { "native" } else { "generic" };
            let copy = if socket.is_zero_copy { "zero-copy" } else { "copy" };
            tracing::info!(
                "AF_XDP for {address}:{port} on queue {queue} of {name}: {mode}, {copy} mode"
            );
            let now = Instant::now();
            Ok(Some(Xdp {
                socket,
                _program: program,
                ways: Ways::new(
                    link.clone(),
                    port,
                    wishes.steering.traffic_class,
                    wishes.cpus.clone(),
                )?,
                is_virtual: link.is_veth,
                max_datagram: longest + IP - HEADERS,
                now,
                kernel_due: now,
                eager_until: now,
                has_batch: false,
                counters: wishes.counters.clone(),
            }))
        };
        open().map_err(|error| format!("cannot use xdp on {name}: {}", explain(&error)))
    }

    /// Adds a datagram to the batch, unless no frame is free. `None` if it must go through the kernel.
    #[inline]
    pub fn stage(
        &mut self,
        path: Path,
        to: SocketAddrV4,
        [header, body]: [&[u8]; 2],
    ) -> Option<bool> {
        let template = self.ways.template(path, to, self.now)?;
        let is_staged = self.socket.stage(HEADERS + header.len() + body.len(), |packet| {
            packet[HEADERS..][..header.len()].copy_from_slice(header);
            packet[HEADERS + header.len()..].copy_from_slice(body);
            template.finish(packet);
        });
        self.has_batch |= is_staged;
        self.counters.add(Counter::DatagramsSent, is_staged.into());
        self.counters.bump(if is_staged { Counter::XdpSent } else { Counter::SendQueueFull });
        Some(is_staged)
    }

    #[inline]
    pub fn ring_doorbell(&mut self) {
        if std::mem::take(&mut self.has_batch) {
            self.counters.bump(Counter::Doorbells);
            self.socket.send();
        }
    }

    /// Lends a batch of datagrams, and returns how many packets there were.
    #[inline]
    pub fn poll(&mut self, mut deliver: impl FnMut(&[u8], Option<SocketAddr>)) -> usize {
        if !self.has_batch && self.socket.has_unsent() {
            self.socket.send();
        }
        let count =
            self.socket.receive(BATCH, |packet| match packet::parse(packet, self.is_virtual) {
                Some((datagram, from)) => {
                    self.counters.bump(Counter::XdpReceived);
                    deliver(datagram, Some(from.into()));
                }
                None => self.counters.bump(Counter::Rejected),
            });
        self.now = Instant::now();
        count
    }

    /// Runs `poll` on the kernel's socket, if it is time for that.
    #[inline]
    pub fn sparingly(&mut self, poll: impl FnOnce() -> usize) -> usize {
        if self.now < self.kernel_due && self.now >= self.eager_until {
            return 0;
        }
        self.ways.take_answers(self.now);
        self.kernel_due = self.now + SPARING;
        let count = poll();
        if count > 0 {
            self.eager_until = self.now + EAGER;
        }
        count
    }

    pub fn arrivals(&self) -> BorrowedFd<'_> {
        self.socket.descriptor()
    }

    /// False if it has to be polled to get its sends out.
    pub fn arm(&mut self) -> bool {
        self.kernel_due = self.now;
        !self.socket.has_unsent()
    }
}

/// The kernel frees a queue some time after its last socket has closed, so this waits for a while.
fn take_queue(socket: &mut Socket, link: &Link, is_native: bool) -> io::Result<Option<u32>> {
    for _ in 0..100 {
        for queue in 0..link.queues {
            match socket.bind(link.index, queue, is_native) {
                Ok(()) => return Ok(Some(queue)),
                Err(Errno::BUSY) => {}
                // Not all the queues that it could have are in use.
                Err(Errno::INVAL) if queue > 0 => break,
                Err(error) => return Err(error.into()),
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(None)
}
