//! AF_XDP: a way past the kernel's network stack for the UDP driver, on one Ethernet interface.
//!
//! The kernel's socket keeps the port, and carries whatever this does not: datagrams that land on
//! another queue, IPv6, other interfaces, and those to a neighbour that is not known yet. So on the
//! wire, and to the layers above, this is plain UDP.

#[allow(unsafe_code)]
mod frames;
mod packet;
mod program;
mod steering;
mod templates;

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::{BATCH, OpenParameters, Path};
use crate::counters::{Counter, Counters};
use crate::sys::clock::Clock;
use crate::sys::interfaces::Interface;
use crate::sys::netlink::{self, Link};
use crate::sys::xsk::{HEADROOM, Socket};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
pub(super) use frames::Frames;
use packet::IP;
pub(super) use packet::{HEADERS, headers_of};
use program::Program;
use steering::{Steering, queue_for};
use templates::Templates;

/// The kernel's socket is asked so often, or at every poll for `EAGER` after it had something.
const QUIET_POLL_INTERVAL: Nanos = 5 * MICROSECOND;
const EAGER: Nanos = 200 * MICROSECOND;
/// If the kernel takes no packet for so long, datagrams go through its socket until it does.
const STUCK: Nanos = 100 * MILLISECOND;
/// Many cards reset their link when a program is attached or a socket is bound.
const LINK_RESET: Duration = Duration::from_secs(15);

/// The program leaves a longer packet to the kernel.
pub(super) const LONGEST_FRAME: usize = 4096;
/// So many long datagrams behind one doorbell are bulk.
const BULK: u32 = 8;

pub(super) struct Xdp {
    socket: Socket,
    _program: Arc<Program>,
    templates: Templates,
    steering: Steering,
    /// The long datagrams of this batch, and of the last that had any.
    long: [u32; 2],
    is_virtual: bool,
    pub max_datagram: usize,
    clock: Clock,
    /// The time of the last poll.
    now: Time,
    kernel_due: Time,
    eager_until: Time,
    has_batch: bool,
    unsent_since: Option<Time>,
    is_stuck: bool,
    counters: Counters,
}

/// Why this process cannot use AF_XDP on any of these, if it cannot. It attaches nothing.
pub(crate) fn obstacle<'a>(allowed: impl Iterator<Item = &'a Interface>) -> Option<String> {
    if let Err(error) = Socket::new(2048, 0, None).and_then(|_| Program::load(0, 1)) {
        return Some(explain(&error));
    }
    let (interface, link) = match choose(allowed) {
        Ok(chosen) => chosen,
        Err(reason) => return Some(reason),
    };
    let error = Program::share(link.program?, link.is_native).err()?;
    Some(format!("on {}, {error}", interface.name))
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
            "{error}; it needs CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF outside any user namespace, and on older kernels CAP_PERFMON; a sandbox must allow bpf and socket(AF_XDP)"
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
        bound: SocketAddrV4,
        spare_frames: usize,
        parameters: &OpenParameters<'_>,
    ) -> Result<Option<Xdp>, String> {
        let (name, IpAddr::V4(address)) = (&interface.name, interface.address) else {
            return Ok(None);
        };
        let (port, ports) = (bound.port(), parameters.steering.ports.range());
        let open = || {
            let frame_len = if HEADROOM + IP + link.mtu <= 2048 { 2048 } else { LONGEST_FRAME };
            let longest = link.mtu.min(frame_len - HEADROOM - IP);
            let (mut socket, program) =
                (Socket::new(frame_len, spare_frames, parameters.node)?, Program::on(name)?);
            let Some(queue) =
                take_queue(&mut socket, &link, queue_for(port, &ports), program.is_native)?
            else {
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
            if socket.is_short_of_frames() {
                tracing::warn!(
                    "`ulimit -l` leaves AF_XDP few frames; add CAP_IPC_LOCK, or run `ethtool -G {name} rx 512`"
                );
            }
            let start = Instant::now();
            while !netlink::link(name)?.is_running && start.elapsed() < LINK_RESET {
                std::thread::sleep(Duration::from_millis(20));
            }
            let clock = Clock::calibrating_on(parameters.cpus);
            let now = clock.now();
            Ok(Some(Xdp {
                socket,
                _program: program,
                templates: Templates::new(
                    link.clone(),
                    bound,
                    parameters.steering.traffic_class.unwrap_or(0),
                    parameters.cpus.clone(),
                )?,
                steering: Steering::new(name, link.queues, (port, queue), ports.clone()),
                long: [0; 2],
                is_virtual: link.kind == "veth",
                max_datagram: longest + IP - HEADERS,
                clock,
                now,
                kernel_due: now,
                eager_until: now,
                has_batch: false,
                unsent_since: None,
                is_stuck: false,
                counters: parameters.counters.clone(),
            }))
        };
        open().map_err(|error| format!("cannot use xdp on {name}: {}", explain(&error)))
    }

    /// Adds a datagram to the batch, unless no frame is free. `None` if it must go through the
    /// kernel.
    #[inline]
    pub fn stage(&mut self, path: Path, to: SocketAddrV4, parts: [&[u8]; 3]) -> Option<bool> {
        let template = self.templates.template(path, to, self.now).filter(|_| !self.is_stuck)?;
        let len = HEADERS + parts.iter().map(|part| part.len()).sum::<usize>();
        // In copy mode each packet is a pass through the driver, where the kernel's UDP needs one for a
        // whole GSO batch.
        self.long[0] += u32::from(2 * len > self.max_datagram && !self.socket.is_zero_copy);
        if self.long[0] >= BULK || (self.long[0] > 0 && self.long[1] >= BULK) {
            return None;
        }
        let is_staged = self.socket.stage(len, |packet| {
            let mut at = HEADERS;
            for part in parts {
                packet[at..at + part.len()].copy_from_slice(part);
                at += part.len();
            }
            template.finish(packet);
        });
        Some(self.note_staged(is_staged))
    }

    #[inline]
    fn note_staged(&mut self, is_staged: bool) -> bool {
        self.has_batch |= is_staged;
        self.counters.add(Counter::DatagramsSent, is_staged.into());
        self.counters.bump(if is_staged { Counter::XdpSent } else { Counter::SendQueueFull });
        is_staged
    }

    #[inline]
    fn send_leftovers(&mut self) {
        if self.has_batch {
            return;
        }
        if !self.socket.has_unsent() || self.socket.send() {
            (self.unsent_since, self.is_stuck) = (None, false);
        } else if !self.is_stuck
            && self.now.since(*self.unsent_since.get_or_insert(self.now)) > STUCK
        {
            tracing::warn!(
                "AF_XDP sends nothing, so the kernel's UDP stands in; is the interface down?"
            );
            self.is_stuck = true;
        }
    }

    #[inline]
    pub fn ring_doorbell(&mut self) {
        if self.long[0] > 0 {
            self.long = [0, self.long[0]];
        }
        if std::mem::take(&mut self.has_batch) {
            self.counters.bump(Counter::Doorbells);
            if self.socket.send() {
                self.unsent_since = None;
            }
        }
    }

    /// Lends a batch of datagrams, and returns how many packets there were.
    #[inline]
    pub fn poll(&mut self, mut deliver: impl FnMut(&[u8], Option<SocketAddr>)) -> usize {
        self.send_leftovers();
        let count =
            self.socket.receive(BATCH, |packet| match packet::parse(packet, self.is_virtual) {
                Some((datagram, from)) => {
                    self.counters.bump(Counter::XdpReceived);
                    self.steering.count(false);
                    deliver(datagram, Some(from.into()));
                }
                None => self.counters.bump(Counter::Rejected),
            });
        self.now = self.clock.now();
        count
    }

    /// Runs `poll` on the kernel's socket, if it is time for that.
    #[inline]
    pub fn sparingly(&mut self, poll: impl FnOnce() -> usize) -> usize {
        if self.now < self.kernel_due && self.now >= self.eager_until {
            return 0;
        }
        self.templates.take_answers(self.now);
        self.kernel_due = self.now + QUIET_POLL_INTERVAL;
        let count = poll();
        if count > 0 {
            self.eager_until = self.now + EAGER;
        }
        count
    }

    /// Notes that a poll of the kernel's socket has found what should have come past it.
    pub fn note_miss(&mut self) {
        self.steering.count(true);
    }

    pub fn arrivals(&self) -> BorrowedFd<'_> {
        self.socket.descriptor()
    }

    pub fn arm(&mut self) {
        self.kernel_due = self.now;
    }

    /// Whether it has to be polled to get its sends out.
    pub fn is_held_up(&self) -> bool {
        self.socket.has_unsent() && !self.is_stuck
    }
}

/// The kernel frees a queue some time after its last socket has closed, so this waits for a while.
fn take_queue(
    socket: &mut Socket,
    link: &Link,
    wanted: Option<u32>,
    is_native: bool,
) -> io::Result<Option<u32>> {
    const ATTEMPTS: u32 = 100;
    const PAUSE: Duration = Duration::from_millis(5);
    /// Then there are more cores than queues, and the others need not wait too.
    static WAS_IN_VAIN: AtomicBool = AtomicBool::new(false);
    if let Some(queue) = wanted.filter(|&queue| queue < link.queues) {
        for _ in 0..ATTEMPTS {
            match socket.bind(link.index, queue, is_native) {
                Ok(()) => return Ok(Some(queue)),
                Err(Errno::BUSY) => std::thread::sleep(PAUSE),
                Err(_) => break,
            }
        }
    }
    for _ in 0..if WAS_IN_VAIN.load(Relaxed) { 1 } else { ATTEMPTS } {
        for queue in 0..link.queues {
            match socket.bind(link.index, queue, is_native) {
                Ok(()) => return Ok(Some(queue)),
                Err(Errno::BUSY) => {}
                // Not all the queues that it could have are in use.
                Err(Errno::INVAL) if queue > 0 => break,
                Err(error) => return Err(error.into()),
            }
        }
        std::thread::sleep(PAUSE);
    }
    WAS_IN_VAIN.store(true, Relaxed);
    Ok(None)
}
