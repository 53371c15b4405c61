//! A raw endpoint on a UD queue pair, whose work requests point at the program's buffers.
//!
//! Both queues complete in order. A receive ends in a piece of scratch memory, since a datagram
//! that did not fit would otherwise fail the queue pair.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use ffi::ibv_send_flags as Flags;
use ibverbs_sys as ffi;

use super::address::{Address, Gid};
use super::memory::{GRH, explain};
use super::paths::Paths;
use super::ports;
use crate::counters::{Counter, Counters};
use crate::memory::registration::{Cache, Lease, Registrar};
use crate::memory::{Buffer, OwnHeap, addresses};
use crate::names::FabricKind;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{Domain, QueuePair, Registration};
use crate::transport::net::driver::raw::{
    self, DEPTH, Facts, Fault, MAX_INJECT, MAX_PARTS, Origin, Place, Queues, Raw,
};
use crate::transport::net::driver::{BATCH, OpenParameters, Path};

/// The scratch memory has a slot for each send's copy, one for each receive's GRH, and the
/// overflow.
const HEADERS: usize = DEPTH * MAX_INJECT;
const OVERFLOW: usize = HEADERS + DEPTH * GRH;
const PIECES: usize = MAX_PARTS + 2;
/// The most work requests in a chain.
const CHAIN: usize = 16;
/// How long a neighbour may take to be found.
const RESOLVING: Duration = Duration::from_secs(5);

type Pieces = ArrayVec<ffi::ibv_sge, PIECES>;

/// For one queue: the registrations of each buffer of each work request that has not completed, and
/// how many have.
struct Held {
    leases: VecDeque<ArrayVec<Option<Lease>, MAX_PARTS>>,
    completed: usize,
}

impl Held {
    fn key(&self, at: usize, part: usize) -> u32 {
        self.leases[at][part].as_ref().map_or(0, |lease| lease.key)
    }

    /// The number of a work request's slot in the scratch memory.
    fn slot(&self, at: usize) -> usize {
        (self.completed + at) % DEPTH
    }

    fn complete(&mut self, cache: &mut Cache) {
        self.leases
            .pop_front()
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|lease| cache.release(lease));
        self.completed = self.completed.wrapping_add(1);
    }
}

struct RawVerbs {
    // The queue pair comes first, so that it is destroyed before the handles and the memory.
    queue_pair: QueuePair,
    paths: Paths,
    cache: Cache,
    registration: Registration,
    scratch: Mapping,
    sends: Held,
    receives: Held,
    destinations: Vec<Path>,
    completions: Box<[ffi::ibv_wc; BATCH]>,
    partition_index: u16,
    q_key: u32,
    is_broken: bool,
    /// The last reset failed.
    is_dead: bool,
    max_payload: usize,
    node: Option<u32>,
    counters: Counters,
}

pub(crate) fn open(
    (name, number): (&str, u8),
    wishes: &OpenParameters<'_>,
    make_cache: impl FnOnce(Box<dyn Registrar>) -> crate::Result<Cache>,
) -> Result<Box<dyn Raw>, String> {
    let (device, port) = ports::open(name, number, wishes.steering)
        .map_err(|error| format!("cannot open {name}:{number}: {error}"))?;
    let (mtu, q_key, depth) = (port.address.mtu as usize, wishes.job_id >> 1, DEPTH as u32);
    let failed =
        |error| format!("{name}:{number}: {}", explain("open an endpoint", &error, mtu, 1));
    let domain = Domain::new(device).map_err(failed)?;
    let scratch = Mapping::private(OVERFLOW + mtu, wishes.node).map_err(failed)?;
    let mut queue_pair = QueuePair::new(&domain, [depth, MAX_PARTS as u32], [depth, PIECES as u32])
        .map_err(failed)?;
    queue_pair.start(number, port.partition_index, q_key).map_err(failed)?;
    let held = || Held { leases: VecDeque::with_capacity(DEPTH), completed: 0 };
    Ok(Box::new(RawVerbs {
        queue_pair,
        paths: Paths::new(
            port.address,
            wishes.steering.clone(),
            domain.clone(),
            wishes.cpus.clone(),
        )
        .map_err(failed)?,
        cache: make_cache(Box::new(domain.clone())).map_err(|error| error.to_string())?,
        registration: Registration::new(&domain, &scratch).map_err(failed)?,
        scratch,
        sends: held(),
        receives: held(),
        destinations: Vec::new(),
        completions: Box::new([ffi::ibv_wc::default(); BATCH]),
        partition_index: port.partition_index,
        q_key,
        is_broken: false,
        is_dead: false,
        max_payload: mtu.min(wishes.max_datagram),
        node: wishes.node,
        counters: wishes.counters.clone(),
    }))
}

fn piece(bytes: *const [u8], lkey: u32) -> ffi::ibv_sge {
    ffi::ibv_sge { addr: bytes.expose_provenance() as u64, length: bytes.len() as u32, lkey }
}

/// RoCE v2 over IPv4 has its IP header in the last half, and anything in the first.
fn source_gid(grh: &[u8; GRH], own: &[Gid]) -> [u8; 16] {
    let mapped = |at: usize| {
        Ipv4Addr::new(grh[at], grh[at + 1], grh[at + 2], grh[at + 3]).to_ipv6_mapped().octets()
    };
    let is_ipv4 = grh[20] == 0x45 && own.iter().any(|gid| gid.bytes == mapped(36));
    if is_ipv4 { mapped(32) } else { std::array::from_fn(|at| grh[8 + at]) }
}

impl RawVerbs {
    fn scratch_piece(&self, offset: usize, len: usize) -> ffi::ibv_sge {
        piece(
            std::ptr::slice_from_raw_parts(self.scratch.address(offset, len), len),
            self.registration.key,
        )
    }

    fn post_sends(&mut self, queues: &mut Queues) -> io::Result<()> {
        let mut chain = ArrayVec::<(ffi::ibv_send_wr, Pieces), CHAIN>::new();
        for (at, send) in queues.sends.iter().enumerate().skip(queues.sends_posted).take(CHAIN) {
            let place = |(part, bytes): (usize, &[u8])| match send.copy {
                None => piece(bytes, self.sends.key(at, part)),
                Some(_) => {
                    let copy =
                        self.scratch.bytes_mut(self.sends.slot(at) * MAX_INJECT, bytes.len());
                    copy.copy_from_slice(bytes);
                    piece(copy, self.registration.key)
                }
            };
            let pieces: ArrayVec<_, _> = send.pieces(queues.prefix).map(place).collect();
            let inline = if self.queue_pair.inlines(send.len, pieces.len()) {
                Flags::IBV_SEND_INLINE.0
            } else {
                0
            };
            let (opcode, send_flags) =
                (ffi::ibv_wr_opcode::IBV_WR_SEND, Flags::IBV_SEND_SIGNALED.0 | inline);
            let mut request = ffi::ibv_send_wr { opcode, send_flags, ..Default::default() };
            let target = self.paths.target(self.destinations[send.to.index as usize]);
            let (handle, [queue_pair, q_key]) = target.ok_or(io::ErrorKind::HostUnreachable)?;
            (request.wr.ud.ah, request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) =
                (handle.as_ptr(), queue_pair, q_key);
            chain.push((request, pieces));
        }
        queues.sends_posted += chain.len();
        self.counters.add(Counter::DatagramsSent, chain.len() as u64);
        self.counters.bump(Counter::Doorbells);
        let mut first = std::ptr::null_mut();
        for (request, pieces) in chain.iter_mut().rev() {
            (request.next, request.num_sge, request.sg_list) =
                (first, pieces.len() as i32, pieces.as_mut_ptr());
            first = request;
        }
        // SAFETY: the chain is live and linked. A send keeps its buffers, its registrations and its
        // slot until it completes or the queue pair is reset, and handles outlive the queue pair.
        unsafe { self.queue_pair.post_sends(first) }
    }

    fn post_receives(&mut self, queues: &mut Queues) -> io::Result<()> {
        let mut chain = ArrayVec::<(ffi::ibv_recv_wr, Pieces), CHAIN>::new();
        for (at, (buffers, _)) in
            queues.receives.iter_mut().enumerate().skip(queues.receives_posted).take(CHAIN)
        {
            let header = self.scratch_piece(HEADERS + self.receives.slot(at) * GRH, GRH);
            let mut pieces = Pieces::from_iter((queues.prefix == 0).then_some(header));
            for (part, buffer) in
                buffers.iter_mut().enumerate().filter(|(_, buffer)| !buffer.is_empty())
            {
                let len = buffer.len().min(GRH + self.scratch.len() - OVERFLOW);
                pieces.push(piece(&raw mut buffer[..len], self.receives.key(at, part)));
            }
            pieces.push(self.scratch_piece(OVERFLOW, self.scratch.len() - OVERFLOW));
            chain.push((Default::default(), pieces));
        }
        queues.receives_posted += chain.len();
        let mut first = std::ptr::null_mut();
        for (request, pieces) in chain.iter_mut().rev() {
            (request.next, request.num_sge, request.sg_list) =
                (first, pieces.len() as i32, pieces.as_mut_ptr());
            first = request;
        }
        // SAFETY: the chain is live and linked. Nothing uses a receive's buffers or its slot until
        // it completes, and nothing ever reads the overflow.
        unsafe { self.queue_pair.post_receives(first) }
    }

    fn on_receive(&mut self, completion: ffi::ibv_wc, queues: &mut Queues) {
        let Some((buffers, _)) = queues.receives.front() else { return };
        let slot = self.scratch.bytes(HEADERS + self.receives.slot(0) * GRH, GRH);
        let grh = if queues.prefix > 0 { buffers[0].first_chunk() } else { slot.first_chunk() };
        let origin =
            match grh.filter(|_| completion.wc_flags.0 & ffi::ibv_wc_flags::IBV_WC_GRH.0 != 0) {
                Some(grh) => Origin::Gid(source_gid(grh, &self.paths.own.gids), completion.src_qp),
                None => Origin::Lid(completion.slid, completion.src_qp),
            };
        self.counters.bump(Counter::DatagramsReceived);
        self.receives.complete(&mut self.cache);
        queues.end_receive(completion.len().saturating_sub(GRH), Some(origin));
    }

    fn on_send(&mut self, result: Result<(), Fault>, queues: &mut Queues) {
        if let Some(send) = queues.sends.front_mut().filter(|_| queues.sends_posted > 0) {
            send.result = Some(result);
            self.sends.complete(&mut self.cache);
            queues.retire_sends();
        }
    }

    /// Sends that were posted fail, and receives are posted again.
    #[cold]
    fn recover(&mut self, queues: &mut Queues) -> io::Result<()> {
        self.counters.bump(Counter::QueuePairResets);
        self.queue_pair.drain(&mut self.completions[..])?;
        (0..queues.sends_posted).for_each(|_| self.on_send(Err(Fault::Unsent), queues));
        queues.receives_posted = 0;
        self.queue_pair.start(self.paths.own.port, self.partition_index, self.q_key)
    }
}

impl Raw for RawVerbs {
    fn facts(&self) -> Facts {
        let own = Address {
            port: self.paths.own.clone(),
            queue_pair: self.queue_pair.number,
            q_key: self.q_key,
        };
        let address = raw::Address(Place::Verbs(crate::wire::encode(&own)));
        Facts { kind: FabricKind::Verbs, address, header: GRH, max_payload: self.max_payload }
    }

    fn insert(&mut self, place: &Place) -> Result<(usize, Vec<Origin>), String> {
        let Place::Verbs(bytes) = place else {
            return Err("it is on IP, and this endpoint on verbs".into());
        };
        let (path, start) = (self.paths.open(bytes)?, Instant::now());
        while self.paths.target(path).is_none() {
            if start.elapsed() > RESOLVING {
                let ends = self.paths.describe(path);
                self.paths.close(path);
                return Err(format!("there is no way {ends}"));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        let Address { port, queue_pair, .. } =
            postcard::from_bytes(bytes).map_err(|error| error.to_string())?;
        self.destinations.push(path);
        let gids = port.gids.iter().map(|gid| Origin::Gid(gid.bytes, queue_pair));
        let lid = port.lid.map(|lid| Origin::Lid(lid, queue_pair));
        Ok((self.max_payload.min(port.mtu as usize), gids.chain(lid).collect()))
    }

    fn alloc(&mut self, len: usize, _: usize) -> Option<Buffer> {
        let mut buffer = (len > 0).then(|| OwnHeap::alloc(len, self.node).ok())??;
        self.cache.prepare(buffer.region());
        Some(buffer)
    }

    fn admit(&mut self, buffers: &mut [Buffer], is_receive: bool) -> Result<(), Fault> {
        if self.is_dead {
            return Err(Fault::Broken);
        }
        let mut leases = ArrayVec::new();
        for buffer in buffers {
            let is_safe = self.cache.may_pin(buffer);
            let bytes = addresses(buffer);
            let lease = (is_safe && !bytes.is_empty())
                .then(|| self.cache.acquire(&bytes, Some(buffer.region())));
            match lease.flatten() {
                None if !bytes.is_empty() => {
                    leases.into_iter().flatten().for_each(|lease| self.cache.release(lease));
                    return Err(Fault::Unregistered);
                }
                lease => leases.push(lease),
            }
        }
        if is_receive { &mut self.receives } else { &mut self.sends }.leases.push_back(leases);
        Ok(())
    }

    fn ring_doorbell(&mut self, queues: &mut Queues) {
        while !self.is_broken && queues.receives_posted < queues.receives.len() {
            self.is_broken = self.post_receives(queues).is_err();
        }
        while !self.is_broken && queues.sends_posted < queues.sends.len() {
            self.is_broken = self.post_sends(queues).is_err();
        }
    }

    fn poll(&mut self, queues: &mut Queues) {
        self.cache.heed_pool();
        let count =
            self.queue_pair.poll(&mut self.completions[..]).inspect_err(|_| self.is_broken = true);
        for at in 0..count.unwrap_or(0) {
            let completion = self.completions[at];
            if completion.error().is_some() {
                // The failed one holds its place, so what follows cannot be told apart.
                self.is_broken = true;
                break;
            } else if completion.opcode() & ffi::ibv_wc_opcode::IBV_WC_RECV != 0 {
                self.on_receive(completion, queues);
            } else {
                self.on_send(Ok(()), queues);
            }
        }
        if self.is_broken {
            let failure = self.recover(queues).err();
            if let Some(error) = failure.as_ref().filter(|_| !self.is_dead) {
                tracing::warn!("cannot reset the queue pair on {}: {error}", self.paths.own);
            }
            (self.is_broken, self.is_dead) = (failure.is_some(), failure.is_some());
        }
    }
}
