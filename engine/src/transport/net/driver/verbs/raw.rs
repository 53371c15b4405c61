//! A raw endpoint on a UD queue pair, whose work requests point at the program's buffers.
//!
//! Both queues complete in order. Each work request has a slot in the endpoint's own memory: for a
//! send's copy or a receive's GRH, and for all of a list that is longer than the device takes.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibverbs_sys as ffi;

use super::address::{Address, Gid};
use super::leases::Leases;
use super::memory::GRH;
use super::paths::Target;
use super::queues::{Completed, MAX_PIECES, Queues, piece};
use crate::config::Config;
use crate::counters::Counter;
use crate::memory::{Buffer, OwnHeap};
use crate::names::FabricKind;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{Capacity, Domain, Registration};
use crate::transport::net::driver::raw::{
    self, Buffers, DEPTH, Facts, Fault, MAX_INJECT, MAX_PARTS, Origin, Raw, RawAddress, Request,
    Requests, Slot,
};
use crate::transport::net::driver::{BATCH, OpenParameters, Polling};

/// How long a neighbour may take to be found.
const RESOLVING: Duration = Duration::from_secs(5);

/// The slots of the sends, or of the receives.
#[derive(Clone, Copy)]
struct Side {
    /// The longest list that the device is given as it is.
    max_list: usize,
    start: usize,
    slot_len: usize,
}

impl Side {
    #[inline(always)]
    fn offset(self, slot: Slot) -> usize {
        self.start + usize::from(slot) * self.slot_len
    }

    #[inline(always)]
    fn end(self) -> usize {
        self.start + DEPTH * self.slot_len
    }
}

/// All that the work requests point to, besides the program's buffers.
struct Memory {
    // The registration comes first, so that it ends before its mapping does.
    registration: Registration,
    /// The slots, and then an MTU for what a receive has no room for. Without that, a datagram that
    /// is too long would fail the queue pair.
    slots: Mapping,
    mtu: usize,
    sends: Side,
    receives: Side,
}

impl Memory {
    fn new(
        domain: &Arc<Domain>,
        mtu: usize,
        node: Option<u32>,
    ) -> io::Result<(Memory, [Capacity; 2])> {
        let most = domain.device.limits()?.max_sge.max(2) as usize;
        let (send, receive) = (most.min(MAX_PARTS), most.min(MAX_PIECES));
        let slot_len = if send < MAX_PARTS { mtu } else { MAX_INJECT };
        let sends = Side { max_list: send, start: 0, slot_len };
        let slot_len = GRH + if receive < MAX_PIECES { mtu } else { 0 };
        let receives = Side { max_list: receive - 2, start: sends.end(), slot_len };
        let slots = Mapping::for_device(receives.end() + mtu, node)?;
        let registration = Registration::new(domain, &slots)?;
        let capacities = [send, receive].map(|pieces| Capacity { requests: DEPTH, pieces });
        Ok((Memory { registration, slots, mtu, sends, receives }, capacities))
    }

    #[inline(always)]
    fn piece(&self, offset: usize, len: usize) -> ffi::ibv_sge {
        let bytes = std::ptr::slice_from_raw_parts(self.slots.address(offset, len), len);
        piece(bytes, self.registration.key)
    }
}

/// RoCE v2 over IPv4 has its IP header in the last half of the GRH, and anything in the first.
fn source_gid(grh: &[u8], own: &[Gid]) -> u128 {
    let mapped = |at: usize| {
        Ipv4Addr::new(grh[at], grh[at + 1], grh[at + 2], grh[at + 3]).to_ipv6_mapped().octets()
    };
    let is_ipv4 = grh[20] == 0x45 && own.iter().any(|gid| gid.bytes == mapped(36));
    u128::from_be_bytes(if is_ipv4 { mapped(32) } else { std::array::from_fn(|at| grh[8 + at]) })
}

struct RawVerbs {
    // The queues come first, so that the device lets go of the memory before it is unmapped.
    queues: Queues,
    memory: Memory,
    leases: Leases,
    destinations: Vec<Target>,
    polling: Polling,
    node: Option<u32>,
}

pub(crate) fn open(
    port: (&str, u8),
    parameters: &OpenParameters<'_>,
    config: &Config,
) -> Result<Box<dyn Raw>, String> {
    let node = parameters.node;
    let (queues, memory) =
        Queues::open(port, parameters, |domain, mtu| Memory::new(domain, mtu, node))?;
    let leases = Leases::new(config, &queues).map_err(|error| error.to_string())?;
    let (destinations, polling) = Default::default();
    Ok(Box::new(RawVerbs { queues, memory, leases, destinations, polling, node }))
}

impl RawVerbs {
    #[inline(always)]
    fn stage_send(&mut self, (slot, send): (Slot, &mut Request), prefix: usize) {
        match &*send.buffers {
            [buffer] if self.queues.queue_pair.inlines(send.len, 1) => {
                let (to, bytes) = (self.destinations[send.to()], &buffer[prefix..][..send.len]);
                self.queues.stage_send(slot.into(), to, [piece(bytes, 0)], true);
            }
            _ => self.stage_registered_send(slot, send, prefix),
        }
    }

    #[inline(never)]
    fn stage_registered_send(&mut self, slot: Slot, send: &Request, prefix: usize) {
        let RawVerbs { queues, memory, leases, destinations, .. } = self;
        let (number, to) = (slot.into(), destinations[send.to()]);
        if send.is_short() || send.buffers.len() > memory.sends.max_list {
            let copy = memory.slots.bytes_mut(memory.sends.offset(slot), send.len);
            send.buffers.gather(prefix, copy);
            queues.stage_send(number, to, [piece(copy, memory.registration.key)], true);
        } else {
            let place = |(part, bytes): (_, &[u8])| piece(bytes, leases.key((slot, false), part));
            queues.stage_send(number, to, send.buffers.pieces(prefix, send.len).map(place), true);
        }
    }

    #[inline(always)]
    fn stage_receive(&mut self, (slot, receive): (Slot, &mut Request), prefix: usize) {
        let RawVerbs { queues, memory, leases, .. } = self;
        match &mut *receive.buffers {
            [buffer] if buffer.len() >= prefix + memory.mtu && memory.receives.max_list > 0 => {
                let grh = memory.piece(memory.receives.offset(slot), GRH - prefix);
                let room =
                    piece(&raw mut buffer[..prefix + memory.mtu], leases.key((slot, true), 0));
                queues.stage_receive(slot.into(), [grh, room]);
            }
            list => self.stage_scattered_receive(slot, list, prefix),
        }
    }

    #[inline(never)]
    fn stage_scattered_receive(&mut self, slot: Slot, buffers: &mut [Buffer], prefix: usize) {
        let RawVerbs { queues, memory, leases, .. } = self;
        let (own, mtu) = (memory.receives.offset(slot), memory.mtu);
        if buffers.len() > memory.receives.max_list {
            return queues.stage_receive(slot.into(), [memory.piece(own, GRH + mtu)]);
        }
        let given = buffers.iter_mut().enumerate().map(|(part, buffer)| {
            let len = buffer.len().min(GRH + mtu);
            piece(&raw mut buffer[..len], leases.key((slot, true), part))
        });
        let (grh, overflow) =
            (memory.piece(own, GRH - prefix), memory.piece(memory.receives.end(), mtu));
        queues.stage_receive(slot.into(), [grh].into_iter().chain(given).chain([overflow]));
    }

    /// Stages the next receive, and posts the chain if that ends it.
    #[inline(never)]
    fn post_receive(&mut self, Requests { receives, prefix, .. }: &mut Requests) {
        self.stage_receive(receives.get_mut(receives.posted), *prefix);
        receives.posted += 1;
        if !receives.has_unposted() || self.queues.staged_receives() == BATCH {
            // SAFETY: a receive keeps its buffers, their leases and its slot until it ends, and
            // nothing uses them meanwhile. Nothing ever reads the overflow.
            unsafe { self.queues.post_receives() };
        }
    }

    /// The same for a send.
    #[inline(never)]
    fn post_send(&mut self, Requests { sends, prefix, .. }: &mut Requests) {
        self.stage_send(sends.get_mut(sends.posted), *prefix);
        sends.posted += 1;
        if !sends.has_unposted() || self.queues.staged_sends() == BATCH {
            // SAFETY: a send keeps its buffers, their leases and its slot until it ends.
            unsafe { self.queues.post_sends() };
        }
    }

    #[inline(always)]
    fn end_send(leases: &mut Leases, result: Result<(), Fault>, requests: &mut Requests) {
        if let Some((slot, send)) = requests.sends.oldest() {
            if !send.is_short() {
                leases.end((slot, false), &mut send.buffers);
            }
            requests.end_send(result);
        }
    }

    #[inline(always)]
    fn end_receive(&mut self, at: usize, requests: &mut Requests) {
        let (RawVerbs { queues, memory, leases, .. }, prefix) = (self, requests.prefix);
        let Some((slot, Request { buffers, .. })) = requests.receives.oldest() else { return };
        let completion = &queues.completions[at];
        let own = |len: usize| memory.slots.bytes(memory.receives.offset(slot), GRH + len);
        let len = completion.len().saturating_sub(GRH);
        if buffers.len() > memory.receives.max_list {
            buffers.scatter(&own(len.min(memory.mtu))[GRH - prefix..]);
        }
        leases.end((slot, true), buffers);
        let address = match completion.wc_flags.0 & ffi::ibv_wc_flags::IBV_WC_GRH.0 {
            0 => completion.slid.into(),
            _ => source_gid(if prefix > 0 { &buffers[0] } else { own(0) }, &queues.paths.own.gids),
        };
        requests.end_receive(len, Origin { address, port: completion.src_qp.into() });
        queues.counters.bump(Counter::DatagramsReceived);
    }

    #[inline(never)]
    fn complete(&mut self, at: usize, requests: &mut Requests) {
        match self.queues.completed(at) {
            Some(Completed::Receive(_)) => self.end_receive(at, requests),
            Some(Completed::Send(_)) => RawVerbs::end_send(&mut self.leases, Ok(()), requests),
            None => {}
        }
    }

    /// Sends that were posted fail, and the next doorbell posts the receives again.
    #[cold]
    fn recover(&mut self, requests: &mut Requests) {
        if self.queues.may_recover() {
            self.queues.recover(|_| {
                for _ in requests.sends.ended..requests.sends.posted {
                    RawVerbs::end_send(&mut self.leases, Err(Fault::Unsent), requests);
                }
                requests.receives.posted = requests.receives.ended;
            });
            requests.is_broken = self.queues.failure.is_some();
        }
    }
}

impl Raw for RawVerbs {
    fn facts(&self) -> Facts {
        let address = raw::Address(RawAddress::Verbs(self.queues.address()));
        let max_payload = self.queues.max_datagram;
        Facts { kind: FabricKind::Verbs, address, header: GRH, max_payload }
    }

    fn insert(&mut self, place: &RawAddress) -> Result<(usize, Vec<Origin>), String> {
        let RawAddress::Verbs(bytes) = place else {
            return Err("it is on IP, and this endpoint on verbs".into());
        };
        let Address { port, queue_pair, .. } = Address::decode(bytes)?;
        let paths = &mut self.queues.paths;
        let (path, start) = (paths.open(bytes)?, Instant::now());
        while paths.target(path).is_none() && start.elapsed() < RESOLVING {
            std::thread::sleep(Duration::from_micros(200));
        }
        let target = paths.target(path).ok_or_else(|| paths.describe(path));
        paths.close(path);
        self.destinations.push(target.map_err(|ends| format!("there is no way {ends}"))?);
        let gids = port.gids.iter().map(|gid| u128::from_be_bytes(gid.bytes));
        let origin = |address| Origin { address, port: queue_pair.into() };
        let origins = gids.chain(port.lid.map(u128::from)).map(origin).collect();
        Ok((self.queues.max_datagram.min(port.mtu as usize), origins))
    }

    fn alloc(&mut self, len: usize, _: usize) -> Option<Buffer> {
        let mut buffer = (len > 0).then(|| OwnHeap::alloc(len, self.node).ok())??;
        self.leases.cache.prepare(buffer.region());
        Some(buffer)
    }

    fn admit(&mut self, slot: Slot, buffers: &mut Buffers, is_receive: bool) -> Result<(), Fault> {
        let side = if is_receive { &self.memory.receives } else { &self.memory.sends };
        if buffers.len() > side.max_list {
            Ok(())
        } else {
            self.leases.acquire((slot, is_receive), buffers)
        }
    }

    fn ring_doorbell(&mut self, requests: &mut Requests) {
        // Receives go first, since they may be for the answers to the sends.
        while requests.receives.has_unposted() && self.queues.failure.is_none() {
            self.post_receive(requests);
        }
        while requests.sends.has_unposted() && self.queues.failure.is_none() {
            self.post_send(requests);
        }
    }

    fn poll(&mut self, requests: &mut Requests) {
        let count = self.queues.poll(self.polling.most());
        self.polling.note(count);
        match count {
            0 => self.leases.release_recent(),
            count => (0..count).for_each(|at| self.complete(at, requests)),
        }
        self.leases.cache.evict_on_request();
        if self.queues.failure.is_some() {
            self.recover(requests);
        }
    }

    #[cfg(test)]
    fn inject_failure(&mut self) {
        self.queues.queue_pair.fail().unwrap();
    }
}
