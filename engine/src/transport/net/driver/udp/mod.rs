//! UDP over IPv4 and IPv6, for hosts without RDMA: one socket for each core.

mod paths;
pub(crate) mod raw;

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
use slab::Slab;

use super::xdp::{self, Xdp};
use super::{
    AddressSource, Batch, Driver, MAX_HEADER, OpenParameters, Opened, Path, Properties, Role,
};
use crate::config::{DEVICE, Selection};
use crate::counters::{Counter, Counters};
use crate::memory::{Block, BlockRef, Pool, copy};
use crate::names::FabricKind;
use crate::sys::interfaces::{Interface, loopback, try_interfaces};
use crate::sys::udp::{EVERYWHERE, Inbox, MAX_MESSAGES, Outgoing, Socket};
use crate::wire::datagram::{DATA, HEADER, RESET, SAFE_DATAGRAM};
use crate::wire::frame::HEAD;
use paths::{Address, Route};
pub(crate) use paths::{expand, port_of, shorten};

/// What a 9000-byte jumbo frame holds.
const MAX_DATAGRAM: usize = 8972;
/// A GSO batch must fit in one IP packet before it is cut.
const MAX_GSO_BYTES: usize = 65_000;
/// For a window of 3 MB in plain Ethernet frames. Only those that come to be used take up memory.
const BLOCKS: usize = 3072;
/// What the kernel charges a socket for each datagram, besides up to twice its length.
const OVERHEAD: usize = 512;
const _: () = assert!(HEADER + HEAD <= MAX_HEADER);

struct Staged {
    /// The path, and one of its candidates.
    to: (usize, SocketAddr),
    /// Before zero-copy bytes, the block holds only a frame's head, which is in here too.
    header: [u8; MAX_HEADER],
    header_len: usize,
    body: Option<BlockRef>,
    len: usize,
}

impl Staged {
    #[inline]
    fn parts<'a>(&'a self, pool: &'a Pool) -> [&'a [u8]; 2] {
        let rest = |block_ref| match pool.zero_copy_bytes_of(block_ref) {
            [] => pool.lent_bytes(block_ref),
            zero_copy => zero_copy,
        };
        [&self.header[..self.header_len], self.body.as_ref().map_or(&[], rest)]
    }
}

struct Udp {
    socket: Socket,
    receive_buffer: usize,
    xdp: Option<Xdp>,
    inbox: Inbox,
    /// What the last poll has made of reports that a port is closed.
    resets: Vec<[u8; HEADER]>,
    pool: Pool,
    own: Address,
    /// It is on loopback alone, and gives out no addresses.
    is_local: bool,
    is_spare: bool,
    devices: Selection,
    interfaces: Vec<Interface>,
    routes: Slab<Route>,
    /// After a doorbell, those for which the send buffer has had no room.
    staged: Vec<Staged>,
    max_datagram: usize,
    /// Polls in a row that found something. A lone datagram is quicker to fetch alone.
    busy_polls: u32,
    counters: Counters,
}

/// Why a job cannot use UDP now. A service can wait for an interface, so opening does not ask.
pub(crate) fn obstacle(devices: &Selection) -> Option<String> {
    let up = Vec::from_iter(try_interfaces().ok()?.into_iter().filter(|i| i.is_up));
    let cause = if up.is_empty() { "there is".into() } else { format!("{DEVICE} allows") };
    let is_usable = up.iter().any(|i| devices.allows(&[&i.name]));
    (!is_usable).then(|| format!("{cause} no network interface that is up"))
}

pub(super) fn open(parameters: &OpenParameters<'_>) -> Opened {
    let interfaces = match try_interfaces() {
        Ok(interfaces) => interfaces,
        Err(reason) => return Ok(Err(reason)),
    };
    let allowed = interfaces.iter().filter(|i| i.is_up && parameters.devices.allows(&[&i.name]));
    let is_local = parameters.is_one_stack
        && !parameters.wants_xdp
        && interfaces.iter().any(|i| i.address.is_loopback());
    let build = || -> io::Result<Udp> {
        let ip = if is_local { loopback(&interfaces) } else { EVERYWHERE };
        let bind =
            |port| Socket::open((ip, port).into(), parameters.steering.traffic_class.unwrap_or(0));
        let socket = parameters.steering.ports.bind_for(parameters.wants_xdp, 0, bind)?;
        let mut own = Address {
            stack: crate::sys::network_stack(),
            ips: Vec::new(),
            port: socket.port()?,
            takes_gso: !parameters.wants_xdp,
        };
        if !is_local {
            own.set_ips(&interfaces, parameters.devices, socket.is_dual);
        }
        let max_datagram = MAX_DATAGRAM.min(parameters.max_datagram);
        let blocks = if parameters.role == Role::Spare { 2 * MAX_MESSAGES } else { BLOCKS };
        Ok(Udp {
            own,
            receive_buffer: socket.receive_buffer()?,
            xdp: None,
            is_local,
            is_spare: parameters.role == Role::Spare,
            devices: parameters.devices.clone(),
            socket,
            inbox: Inbox::new(parameters.node)?,
            resets: Vec::with_capacity(MAX_MESSAGES),
            pool: Pool::new(blocks, max_datagram, parameters.node)?,
            interfaces: interfaces.clone(),
            routes: Slab::new(),
            staged: Vec::with_capacity(MAX_MESSAGES),
            max_datagram,
            busy_polls: 0,
            counters: parameters.counters.clone(),
        })
    };
    match build() {
        Ok(mut udp) => {
            if parameters.wants_xdp {
                let chosen =
                    xdp::choose(allowed).map_err(|why| format!("cannot use xdp: {why}"))?;
                udp.xdp = Xdp::open(
                    chosen,
                    SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, udp.own.port),
                    0,
                    parameters,
                )?;
                udp.max_datagram =
                    udp.xdp.iter().fold(udp.max_datagram, |most, xdp| most.min(xdp.max_datagram));
            }
            Ok(Ok(Box::new(udp)))
        }
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            Ok(Err("there is no IP".into()))
        }
        Err(error) => Err(format!("cannot open a UDP socket: {error}")),
    }
}

impl Udp {
    /// The staged datagrams from `start` on that can go as one GSO batch: to one address, and
    /// all of one length but for a shorter last one.
    fn gso_batch(&self, start: usize) -> Range<usize> {
        let first = &self.staged[start];
        let most = if self.socket.can_segment { MAX_GSO_BYTES / first.len } else { 1 };
        let pairs = self.staged[start..].windows(2).take(most - 1);
        let joins = |pair: &&[Staged]| {
            pair[0].len == first.len && pair[1].len <= first.len && pair[1].to == first.to
        };
        let joined = pairs.take_while(joins).count();
        let is_safe = self.routes[first.to.0].takes_gso || joined * first.len >= xdp::LONGEST_FRAME;
        start..start + 1 + if is_safe { joined } else { 0 }
    }

    /// Sends from `start` on with one system call, and returns where that has got to. `None` if the send
    /// buffer is full.
    fn send_from(&mut self, start: usize) -> Option<usize> {
        let first = self.gso_batch(start);
        let mut ends = ArrayVec::<_, MAX_MESSAGES>::new();
        let after =
            |last: &Range<_>| (last.end < self.staged.len()).then(|| self.gso_batch(last.end));
        let messages = std::iter::successors(Some(first.clone()), after).map(|batch| {
            ends.push(batch.end);
            let Staged { to: (_, to), len, .. } = self.staged[batch.start];
            let segment = (batch.len() > 1).then_some(len as u16);
            let parts = self.staged[batch].iter().flat_map(|staged| staged.parts(&self.pool));
            Outgoing { to, parts, segment }
        });
        let sent = self.socket.send(messages);
        self.counters.bump(Counter::Doorbells);
        match sent {
            Ok(count) => Some(ends[count - 1]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.counters.bump(Counter::SendQueueFull);
                None
            }
            Err(error) => {
                self.on_send_error(self.staged[start].to.0, first.len(), error);
                Some(first.end)
            }
        }
    }

    fn unstage(&mut self, count: usize) {
        let bodies = self.staged.drain(..count).filter_map(|staged| staged.body);
        bodies.for_each(|block_ref| self.pool.release_ref(block_ref));
    }

    /// Turns each report that a data datagram has met a closed port into a reset.
    #[cold]
    fn poll_errors(&mut self, batch: &mut Batch) -> usize {
        self.resets.clear();
        let mut header = [0; HEADER];
        for _ in 0..self.resets.capacity() {
            match self.socket.next_error(&mut header) {
                Some(libc::ECONNREFUSED) if header[0] >= DATA => {
                    header[0] = RESET;
                    self.resets.push(header);
                }
                Some(_) => {}
                None => break,
            }
        }
        // SAFETY: they stay as they are until the next poll.
        self.resets.iter().for_each(|reset| unsafe { batch.push(reset, None) });
        self.resets.len()
    }

    /// What cannot be sent is lost, and its link sends it again.
    #[cold]
    fn on_send_error(&mut self, route: usize, datagrams: usize, error: io::Error) {
        match error.raw_os_error() {
            Some(libc::ENOBUFS) => self.counters.bump(Counter::SendQueueFull),
            // The device cannot do the checksums that segmentation needs.
            Some(libc::EIO | libc::EINVAL) if datagrams > 1 => {
                tracing::info!("sending UDP without segmentation offload: {error}");
                self.socket.can_segment = false;
            }
            _ => self.routes[route].last_error = Some(error),
        }
    }
}

impl Driver for Udp {
    fn listen_externally(&mut self) -> io::Result<bool> {
        if let Ok(interfaces) = try_interfaces() {
            self.interfaces = interfaces;
        }
        let was_local = self.is_local;
        if was_local {
            self.socket.widen()?;
            self.is_local = false;
            self.own.set_ips(&self.interfaces, &self.devices, self.socket.is_dual);
        }
        self.socket.report_errors();
        Ok(was_local)
    }

    fn answer_stranger(&mut self, origin: SocketAddr, datagram: &[u8]) {
        // It will ask again.
        let _ = self.socket.send_one(&[IoSlice::new(datagram)], origin);
    }

    fn address_source(&self) -> Option<AddressSource> {
        let (own, devices, is_dual) = (self.own.clone(), self.devices.clone(), self.socket.is_dual);
        let source = move || {
            let mut own = own.clone();
            own.set_ips(&try_interfaces().ok()?, &devices, is_dual);
            Some((own.reach(), crate::wire::encode(&own)))
        };
        if self.is_local { None } else { Some(Box::new(source)) }
    }

    fn properties(&self) -> Properties {
        Properties {
            kind: FabricKind::Udp,
            is_xdp: self.xdp.is_some(),
            max_datagram: self.max_datagram,
            safe_datagram: SAFE_DATAGRAM.min(self.max_datagram),
            polls_the_kernel: self.xdp.is_none(),
            sends_by_the_kernel: true,
            sends_from_any_memory: true,
        }
    }

    fn address(&self) -> Vec<u8> {
        crate::wire::encode(&self.own)
    }

    fn reach(&self) -> Vec<String> {
        self.own.reach()
    }

    fn path_limit(&self, path: Path) -> Option<usize> {
        self.routes[path.0 as usize].limit()
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        let theirs = postcard::from_bytes(address)
            .map_err(|error| format!("its UDP address is malformed: {error}"))?;
        let mut route =
            Route::new(&self.socket, (&self.own, &self.interfaces), &theirs).or_else(|why| {
                // The host's interfaces may have changed since they were listed.
                self.interfaces = try_interfaces().map_err(|_| why)?;
                Route::new(&self.socket, (&self.own, &self.interfaces), &theirs)
            })?;
        if self.is_spare {
            route.first_candidates = route.candidates.as_slice().into();
        }
        Ok(Path(self.routes.insert(route) as u32))
    }

    fn close_path(&mut self, path: Path) {
        let held = self.staged.extract_if(.., |staged| staged.to.0 == path.0 as usize);
        held.filter_map(|staged| staged.body)
            .for_each(|block_ref| self.pool.release_ref(block_ref));
        self.routes.remove(path.0 as usize);
    }

    fn on_received(&mut self, path: Path, origin: SocketAddr, proves: bool) {
        self.routes[path.0 as usize].on_received(origin, proves);
    }

    fn doubt(&mut self, path: Path) {
        self.routes[path.0 as usize].unsettle();
    }

    fn describe(&self, path: Path) -> String {
        self.routes[path.0 as usize].describe()
    }

    fn receive_capacity(&mut self, len: usize, _: usize) -> usize {
        self.receive_buffer / (2 * len + OVERHEAD)
    }

    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        let route = path.0 as usize;
        let parts = |block| [self.pool.bytes(block), self.pool.zero_copy_bytes(block)];
        let [block, zero_copy] = body.map_or([&[][..]; 2], parts);
        if let Some((xdp, SocketAddr::V4(to))) = self.xdp.as_mut().zip(self.routes[route].settled())
            && let Some(is_staged) = xdp.stage(path, to, [header, block, zero_copy])
        {
            return is_staged;
        }
        let len = header.len() + block.len() + zero_copy.len();
        let (mut front, head) = ([0; MAX_HEADER], if zero_copy.is_empty() { &[] } else { block });
        let header_len = header.len() + head.len();
        copy(&mut front[..header.len()], header);
        copy(&mut front[header.len()..header_len], head);
        for candidate in 0..self.routes[route].widen() {
            if self.staged.len() == MAX_MESSAGES {
                self.ring_doorbell();
                if self.staged.len() == MAX_MESSAGES {
                    // One that has gone to any address has used up its packet number.
                    return candidate > 0;
                }
            }
            let to = (route, self.routes[route].candidates[candidate]);
            let body = body.map(|block| self.pool.add_ref(block));
            self.staged.push(Staged { to, header: front, header_len, body, len });
            self.counters.bump(Counter::DatagramsSent);
        }
        true
    }

    fn discard_sends(&mut self) {
        self.unstage(self.staged.len());
    }

    fn ring_doorbell(&mut self) {
        // What it has was staged first.
        self.xdp.iter_mut().for_each(Xdp::ring_doorbell);
        let mut next = 0;
        while next < self.staged.len()
            && let Some(end) = self.send_from(next)
        {
            next = end;
        }
        self.unstage(next);
    }

    fn send(&mut self, path: Path, block: &Block) -> bool {
        let route = path.0 as usize;
        let Some(to) =
            self.routes[route].settled().filter(|_| self.xdp.is_none() && self.staged.is_empty())
        else {
            return self.stage_and_ring(path, block);
        };
        if let Err(error) = self.socket.send_one(&[IoSlice::new(self.pool.with_header(block))], to)
        {
            if error.kind() == io::ErrorKind::WouldBlock {
                return self.stage_and_ring(path, block);
            }
            self.on_send_error(route, 1, error);
        }
        self.counters.bump(Counter::Doorbells);
        self.counters.bump(Counter::DatagramsSent);
        true
    }

    fn arrivals(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        self.xdp.iter().map(Xdp::arrivals).chain([self.socket.arrivals()]).collect()
    }

    fn arm(&mut self) -> bool {
        self.xdp.iter_mut().for_each(Xdp::arm);
        true
    }

    fn is_held_up(&self) -> bool {
        !self.staged.is_empty() || self.xdp.as_ref().is_some_and(Xdp::is_held_up)
    }

    fn poll(&mut self, batch: &mut Batch) -> usize {
        if !self.staged.is_empty() {
            self.ring_doorbell();
        }
        let mut take = |datagram: &[u8], origin| {
            if datagram.len() > self.max_datagram {
                return self.counters.bump(Counter::Rejected);
            }
            self.counters.bump(Counter::DatagramsReceived);
            // SAFETY: the inbox, or an AF_XDP frame, goes back to the kernel only in the next poll.
            unsafe { batch.push(datagram, origin) };
        };
        let past = self.xdp.as_mut().map_or(0, |xdp| xdp.poll(&mut take));
        let mut has_missed = false;
        let mut through = || {
            let count =
                self.socket.receive(&mut self.inbox, self.busy_polls > 1, |datagram, origin| {
                    // Bulk is meant to come this way.
                    has_missed |= 2 * datagram.len() < self.max_datagram
                        && origin
                            .map(|it| it.ip().to_canonical())
                            .is_some_and(|ip| ip.is_ipv4() && !ip.is_loopback());
                    take(datagram, origin);
                });
            self.busy_polls = if count > 0 { self.busy_polls.saturating_add(1) } else { 0 };
            count
        };
        let through = match &mut self.xdp {
            Some(xdp) => xdp.sparingly(through),
            None => through(),
        };
        self.xdp.iter_mut().filter(|_| has_missed).for_each(Xdp::note_miss);
        past + through + if self.socket.has_errors() { self.poll_errors(batch) } else { 0 }
    }
}
