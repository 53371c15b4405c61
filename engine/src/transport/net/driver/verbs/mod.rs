//! InfiniBand and RoCE: one UD queue pair, one completion queue and a pre-posted receive ring.
//!
//! This is the engine's driver. It shares [`Queues`] with the raw endpoint's, and adds RC queue pairs
//! for RDMA on the same completion queue.

mod address;
mod cabling;
mod connected;
mod leases;
mod memory;
mod paths;
mod ports;
mod queues;
pub(crate) mod raw;
mod slots;

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use ibverbs_sys as ffi;

use super::{BATCH, Batch, Driver, MAX_HEADER, OpenParameters, Path, Properties, RcQueuePairs};
use crate::counters::Counter;
use crate::memory::registration::Registrar;
use crate::memory::{Block, BlockRef, Pool};
use crate::names::FabricKind;
use crate::sys::verbs::{Capacity, DeviceEvent};
use crate::wire::datagram::FIRST_WINDOW;
pub(crate) use address::{expand, shorten};
pub(crate) use cabling::tell_apart;
use connected::Connected;
pub(crate) use memory::locked_bytes_for;
use memory::{GRH, Memory, SEND_SLOTS};
pub(crate) use ports::survey;
use queues::{Completed, Queues, piece};
use slots::{ReceiveSlots, SendSlots};

/// A send that is not signalled holds its slot until a later one completes.
const SIGNAL_EVERY: u32 = 32;
const _: () = assert!(SIGNAL_EVERY as usize <= SEND_SLOTS / 2 && BATCH <= SEND_SLOTS);
/// An empty poll posts the free receive slots once they are more than this.
const IDLE_REFILL: usize = 8;
/// Any poll does from this many on, although its datagrams have to wait for that.
const BUSY_REFILL: usize = 32;

/// A card that works has read any datagram by then.
const STUCK: Duration = Duration::from_millis(20);

struct Verbs {
    // The queues come first, so that the device lets go of the memory before it is unmapped.
    connected: Connected,
    queues: Queues,
    memory: Memory,
    sends: SendSlots,
    receives: ReceiveSlots,
    /// The blocks of staged inline sends, which the doorbell copies.
    inline_refs: ArrayVec<BlockRef, BATCH>,
    /// A staged send is not inline. Only a completion frees its block, and no later send may come
    /// to bring one.
    needs_signal: bool,
    /// An event that no reset will mend.
    fatal_event: Option<String>,
    /// The port has gone down, or its peers no longer have its address.
    is_down: bool,
    /// The oldest send that holds a block, and since when it has been in doubt.
    doubted: Option<(u32, Instant)>,
}

pub(super) fn open(
    port: (&str, u8),
    parameters: &OpenParameters<'_>,
) -> Result<Box<dyn Driver>, String> {
    let (queues, memory) = Queues::open(port, parameters, |domain, mtu| {
        let memory = Memory::new(domain, mtu, parameters)?;
        let receives = Capacity { requests: memory.depth, pieces: 1 };
        Ok((memory, [Capacity { requests: SEND_SLOTS, pieces: 2 }, receives]))
    })?;
    let mut verbs = Verbs {
        connected: Connected::new(&queues, parameters),
        sends: SendSlots::new(SEND_SLOTS),
        receives: ReceiveSlots::new(memory.depth),
        queues,
        memory,
        inline_refs: ArrayVec::new(),
        needs_signal: false,
        fatal_event: None,
        is_down: false,
        doubted: None,
    };
    refill(&mut verbs.queues, &mut verbs.receives, &verbs.memory);
    match &verbs.queues.failure {
        Some(error) => Err(format!("{}:{}: {error}", port.0, port.1)),
        None => Ok(Box::new(verbs)),
    }
}

/// Posts every free receive slot. No [`Batch`] may have one.
#[inline(never)]
fn refill(queues: &mut Queues, slots: &mut ReceiveSlots, memory: &Memory) {
    let (len, key) = (GRH + memory.mtu, memory.slots_registration.key);
    while slots.free() > 0 {
        for slot in std::iter::from_fn(|| slots.post()).take(BATCH) {
            let start = memory.slots.address(memory.datagram_offset(slot) - GRH, len);
            queues.stage_receive(slot, [piece(std::ptr::slice_from_raw_parts(start, len), key)]);
        }
        // SAFETY: the slots are registered, outlive the queues, and are marked as posted, so
        // nothing reads them until they complete.
        unsafe { queues.post_receives() };
    }
}

impl Verbs {
    /// Whatever was in the queues is lost, and the links send it again.
    #[cold]
    fn recover(&mut self) {
        let Verbs { connected, queues, memory, sends, receives, inline_refs, fatal_event, .. } =
            self;
        connected.fail_where(|_| true, "its completion queue was emptied");
        inline_refs.drain(..).for_each(|block_ref| memory.pool.release_ref(block_ref));
        queues.recover(|queues| {
            sends.reset(&mut memory.pool);
            receives.reset();
            refill(queues, receives, memory);
        });
        // Even if it cannot be reset, a queue pair in the error state sends nothing more.
        if queues.failure.is_some() && (fatal_event.is_some() || queues.queue_pair.fail().is_ok()) {
            sends.reset(&mut memory.pool);
        }
    }

    /// Follows a poll that has found nothing.
    #[cold]
    fn check_doubted(&mut self) {
        self.doubted.take_if(|(send, _)| Some(*send) != self.sends.oldest_with_block());
        if self.doubted.take_if(|(_, since)| since.elapsed() >= STUCK).is_some() {
            self.queues.fail("sends are stuck", "none completes, and a peer does not answer");
        }
    }

    #[cold]
    fn poll_failed(&mut self) -> usize {
        if self.queues.may_recover() {
            self.recover();
        }
        usize::from(self.queues.failure.is_none())
    }

    /// What is wrong at this end, if anything.
    fn trouble(&self) -> Option<String> {
        let Queues { domain, paths, failure, reset_failed_at, .. } = &self.queues;
        let state = domain.device.port(paths.own.port).map(|port| port.state);
        match (&self.fatal_event, state, reset_failed_at.and(failure.as_ref())) {
            (Some(event), ..) => Some(format!("this host's device has failed or gone: {event}")),
            (_, Err(error), _) => Some(format!("this host's device has failed or gone: {error}")),
            (.., Some(error)) => Some(format!("the queue pair cannot be reset: {error}")),
            (_, Ok(ffi::ibv_port_state::IBV_PORT_ACTIVE), _) => None,
            _ => Some("this host's port is down".into()),
        }
    }

    /// Hands out a poll's datagrams, and frees its sends.
    #[inline(never)]
    fn complete(&mut self, count: usize, batch: &mut Batch) {
        let Verbs { connected, queues, memory, sends, receives, .. } = self;
        for at in 0..count {
            let is_expected = match queues.completed(at) {
                Some(Completed::Receive(slot)) => {
                    let len = queues.completions[at].len().wrapping_sub(GRH);
                    let is_whole = receives.complete(slot) && len <= queues.max_datagram;
                    if is_whole {
                        let datagram = memory.slots.bytes(memory.datagram_offset(slot), len);
                        // SAFETY: the slot is posted again only by a later poll, or by a reset.
                        unsafe { batch.push(datagram, None) };
                        queues.counters.bump(Counter::DatagramsReceived);
                    }
                    is_whole
                }
                Some(Completed::Send(number)) => sends.complete(number, &mut memory.pool),
                None => {
                    connected.on_completion(&queues.completions[at]);
                    continue;
                }
            };
            if !is_expected {
                queues.counters.bump(Counter::BadCompletions);
            }
        }
    }
}

impl Driver for Verbs {
    fn properties(&self) -> Properties {
        Properties {
            kind: FabricKind::Verbs,
            is_xdp: false,
            max_datagram: self.queues.max_datagram,
            safe_datagram: self.queues.max_datagram,
            polls_the_kernel: false,
            sends_by_the_kernel: false,
            sends_from_any_memory: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.queues.address()
    }

    fn reach(&self) -> Vec<String> {
        let own = &self.queues.paths.own;
        Vec::from_iter(own.gids.iter().map(|gid| own.reach(gid)).collect::<BTreeSet<_>>())
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        self.receives.grow(FIRST_WINDOW);
        self.queues.paths.open(address)
    }

    fn close_path(&mut self, path: Path) {
        self.queues.paths.close(path);
    }

    fn describe(&self, path: Path) -> String {
        let trouble = self.trouble().map(|trouble| format!("; {trouble}"));
        self.queues.paths.describe(path) + &trouble.unwrap_or_default()
    }

    fn receive_capacity(&mut self, _: usize, wanted: usize) -> usize {
        self.receives.grow(wanted.saturating_sub(self.receives.len()));
        self.receives.len()
    }

    fn is_down(&self) -> bool {
        self.is_down || self.fatal_event.is_some() || self.queues.reset_failed_at.is_some()
    }

    #[inline(always)]
    fn pool(&mut self) -> &mut Pool {
        &mut self.memory.pool
    }

    fn registrar(&self) -> Option<Box<dyn Registrar>> {
        Some(Box::new(self.queues.domain.clone()))
    }

    fn rc_queue_pairs(&mut self) -> Option<&mut dyn RcQueuePairs> {
        self.connected.is_possible().then_some(self)
    }

    fn doubt_sends(&mut self) {
        self.doubted =
            self.doubted.or(self.sends.oldest_with_block().map(|send| (send, Instant::now())));
    }

    fn discard_sends(&mut self) {
        self.queues.fail("sends are stuck", "none has completed for a second");
        self.recover();
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        if self.queues.staged_sends() == BATCH {
            self.ring_doorbell();
        }
        let Verbs { queues, memory, sends, .. } = self;
        let Some(to) = queues.paths.target(path).filter(|_| queues.failure.is_none()) else {
            return false;
        };
        let Some(number) = sends.next() else {
            queues.counters.bump(Counter::SendQueueFull);
            return false;
        };
        // A block goes with the header if it fits, as it does before zero-copy bytes.
        let Memory { slots, pool, slots_registration, pool_registration, .. } = memory;
        let block = body.map_or(&[][..], |block| pool.bytes(block));
        let (head, rest) = match body.and_then(|block| pool.zero_copy(block)) {
            Some(zero_copy) => (block, piece(zero_copy.bytes(), zero_copy.key)),
            None if header.len() + block.len() <= MAX_HEADER => (block, piece(&[], 0)),
            None => (&[][..], piece(block, pool_registration.key)),
        };
        assert!(header.len() + head.len() <= MAX_HEADER);
        let copy = slots.bytes_mut(Memory::header_offset(number), header.len() + head.len());
        copy[..header.len()].copy_from_slice(header);
        copy[header.len()..].copy_from_slice(head);
        let pieces = [piece(copy, slots_registration.key), rest];
        let is_inline = queues.stage_send(number, to, pieces, number.is_multiple_of(SIGNAL_EVERY));
        let mut block_ref = body.filter(|_| rest.length > 0).map(|block| pool.add_ref(block));
        self.inline_refs.extend(block_ref.take_if(|_| is_inline));
        self.needs_signal |= block_ref.is_some();
        sends.start(block_ref);
        true
    }

    fn ring_doorbell(&mut self) {
        if self.queues.staged_sends() == 0 {
            return;
        }
        if std::mem::take(&mut self.needs_signal) {
            self.queues.signal_last_send();
        }
        // SAFETY: the mappings outlive the queues. `sends` keeps each header slot and lent block
        // from reuse until its send completes, and `inline_refs` the other blocks until below.
        // Zero-copy bytes stay registered until they are copied in, which waits for the references.
        unsafe { self.queues.post_sends() };
        while let Some(block_ref) = self.inline_refs.pop() {
            self.memory.pool.release_ref(block_ref);
        }
    }

    #[inline(always)]
    fn send(&mut self, path: Path, block: &Block) -> bool {
        let Verbs { queues, memory: Memory { pool, pool_registration, .. }, sends, .. } = self;
        let (Some(number), Some(to), None) =
            (sends.next(), queues.paths.known_target(path), &queues.failure)
        else {
            return self.stage_and_ring(path, block);
        };
        let datagram = piece(pool.with_header(block), pool_registration.key);
        let is_inline = queues.queue_pair.inlines(datagram.length as usize, 1);
        // Only a completion frees a block that the device must read.
        let is_signalled = !is_inline || number.is_multiple_of(SIGNAL_EVERY);
        // SAFETY: the pool is registered and outlives the queues. Unless the send is inline,
        // `sends` keeps its block from reuse until it completes.
        unsafe { queues.post_one(number, to, datagram, [is_inline, is_signalled]) };
        sends.start((!is_inline).then(|| pool.add_ref(block)));
        true
    }

    fn poll(&mut self, batch: &mut Batch) -> usize {
        if self.queues.failure.is_some() {
            return self.poll_failed();
        }
        let count = self.queues.poll(batch.most);
        let refill_from = if count == 0 { IDLE_REFILL } else { BUSY_REFILL };
        let refill_from = refill_from.min(self.memory.depth / 16);
        if self.receives.free() > refill_from {
            refill(&mut self.queues, &mut self.receives, &self.memory);
        }
        if count > 0 {
            self.complete(count, batch);
        } else if self.doubted.is_some() {
            self.check_doubted();
        }
        count
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.domain.device.events())
    }

    fn arrivals(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        ArrayVec::from_iter([self.queues.queue_pair.completions.arrivals()])
    }

    fn arm(&mut self) -> bool {
        match self.queues.failure {
            // A reset that has failed is not worth spinning for.
            Some(_) => self.queues.reset_failed_at.is_some(),
            None => self.queues.queue_pair.completions.arm().is_ok(),
        }
    }

    fn is_held_up(&self) -> bool {
        // A failure may come after `arm`, and the reset is a poll's work.
        (self.queues.failure.is_some() && self.queues.reset_failed_at.is_none())
            || self.connected.is_held_up()
    }

    fn handle_events(&mut self) {
        while let Some(DeviceEvent { kind, text, failed_queue_pair }) =
            self.queues.domain.device.next_event()
        {
            let port = &self.queues.paths.own;
            match kind {
                _ if failed_queue_pair == Some(self.queues.queue_pair.number) => {
                    self.queues.fail("the device reports", text)
                }
                _ if failed_queue_pair.is_some() => {
                    self.connected.fail_where(|number| Some(number) == failed_queue_pair, &text)
                }
                ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_DEVICE_FATAL => {
                    tracing::warn!("{port}: {text}");
                    self.fatal_event = Some(text);
                }
                // The event may be about another port of the device.
                ffi::IBV_EVENT_PORT_ERR
                | ffi::IBV_EVENT_PORT_ACTIVE
                | ffi::IBV_EVENT_LID_CHANGE => {
                    let is_down = !self.queues.domain.device.port(port.port).is_ok_and(|now| {
                        now.state == ffi::ibv_port_state::IBV_PORT_ACTIVE
                            && port.lid.is_none_or(|lid| lid == now.lid)
                    });
                    match std::mem::replace(&mut self.is_down, is_down) {
                        false if is_down => tracing::warn!("{port}: {text}"),
                        _ => tracing::info!("{port}: {text}"),
                    }
                }
                _ => tracing::debug!("{port}: {text}"),
            }
        }
    }

    #[cfg(test)]
    fn inject_failure(&mut self) {
        self.queues.queue_pair.fail().unwrap();
    }
}
