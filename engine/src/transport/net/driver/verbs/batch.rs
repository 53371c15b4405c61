//! Work requests: building chains of them, and posting each chain with one call.

use std::io;

use arrayvec::ArrayVec;
use ffi::ibv_send_flags as Flags;
use ibverbs_sys as ffi;

use super::ledger::Ledger;
use super::memory::{GRH, Memory, SEND_SLOTS};
use super::paths::Paths;
use crate::counters::{Counter, Counters};
use crate::memory::Block;
use crate::sys::verbs::QueuePair;
use crate::transport::net::driver::{BATCH, MAX_HEADER, Path};

/// A send that is not signalled holds its slot until a later one completes.
const SIGNAL_EVERY: usize = 32;
const _: () = assert!(SIGNAL_EVERY <= SEND_SLOTS / 2 && BATCH <= SEND_SLOTS);

/// The queue pair, and everything that its work requests point to.
pub(super) struct Queues {
    // The queue pair comes first, so that it is destroyed before the handles and the memory.
    pub queue_pair: QueuePair,
    pub paths: Paths,
    pub memory: Memory,
    pub ledger: Ledger,
    staged: Box<ArrayVec<(ffi::ibv_send_wr, [ffi::ibv_sge; 2]), BATCH>>,
    unsignalled: usize,
    partition_index: u16,
    pub q_key: u32,
}

// SAFETY: the staged work requests point only to handles and memory that this value owns.
unsafe impl Send for Queues {}

impl Queues {
    pub fn new(
        queue_pair: QueuePair,
        paths: Paths,
        memory: Memory,
        partition_index: u16,
        job_id: u32,
    ) -> Queues {
        let ledger = Ledger::new(SEND_SLOTS, memory.depth);
        // The device itself drops other jobs' datagrams. The top bit is for privileged use.
        let q_key = job_id >> 1;
        Queues {
            queue_pair,
            paths,
            memory,
            ledger,
            staged: Box::default(),
            unsignalled: 0,
            partition_index,
            q_key,
        }
    }

    pub fn start(&mut self) -> io::Result<()> {
        self.queue_pair.start(self.paths.own.port, self.partition_index, self.q_key)?;
        self.refill()
    }

    /// Recovers from any state: drains the queue pair, resets it and starts it again.
    pub fn restart(&mut self, scratch: &mut [ffi::ibv_wc]) -> io::Result<()> {
        self.staged.clear();
        self.queue_pair.drain(scratch)?;
        self.ledger.reset(&mut self.memory.pool);
        self.unsignalled = 0;
        self.start()
    }

    /// Posts every free receive slot.
    #[inline]
    pub fn refill(&mut self) -> io::Result<()> {
        let (len, lkey) = (GRH + self.memory.mtu, self.memory.slots_registration.key);
        loop {
            let mut chain = ArrayVec::<(ffi::ibv_recv_wr, ffi::ibv_sge), BATCH>::new();
            while !chain.is_full()
                && let Some((slot, wr_id)) = self.ledger.post_receive()
            {
                let start = self.memory.slots.address(self.memory.datagram_offset(slot) - GRH, len);
                let request = ffi::ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
                chain
                    .push((request, ffi::ibv_sge { addr: start as u64, length: len as u32, lkey }));
            }
            let mut first = std::ptr::null_mut();
            for (request, piece) in chain.iter_mut().rev() {
                (request.next, request.sg_list) = (first, piece);
                first = request;
            }
            if first.is_null() {
                return Ok(());
            }
            // SAFETY: `chain` is live and linked. Its slots are registered, outlive the queue
            // pair, and are marked as posted, so nothing reads them until they complete.
            unsafe { self.queue_pair.post_receives(first) }?;
        }
    }

    #[inline]
    pub fn batch_is_full(&self) -> bool {
        self.staged.is_full()
    }

    /// Adds a send to a batch that is not full. False if the path or a slot is not ready.
    #[inline]
    pub fn stage(
        &mut self,
        path: Path,
        header: &[u8],
        body: Option<&Block>,
        counters: &Counters,
    ) -> bool {
        let Memory { slots, pool, slots_registration, pool_registration, .. } = &mut self.memory;
        let Some((handle, [remote_qpn, q_key])) = self.paths.target(path) else { return false };
        let Some((slot, wr_id)) = self.ledger.start_send(|| body.map(|block| pool.lend(block)))
        else {
            counters.bump(Counter::SendQueueFull);
            return false;
        };
        // With a tail, the block holds only a frame's head, which goes with the header.
        let block = body.map_or(&[][..], |block| pool.bytes(block));
        let (head, body, key) = match body.and_then(|block| pool.tail(block)) {
            Some(tail) => (block, tail.bytes(), tail.key),
            None => (&[][..], block, pool_registration.key),
        };
        assert!(header.len() + head.len() <= MAX_HEADER);
        let copy = slots.bytes_mut(Memory::header_offset(slot), header.len() + head.len());
        copy[..header.len()].copy_from_slice(header);
        copy[header.len()..].copy_from_slice(head);
        let piece = |bytes: &[u8], lkey| ffi::ibv_sge {
            addr: bytes.as_ptr() as u64,
            length: bytes.len() as u32,
            lkey,
        };
        let pieces = [piece(copy, slots_registration.key), piece(body, key)];
        let count = if body.is_empty() { 1 } else { 2 };
        let is_inline = self.queue_pair.inlines(copy.len() + body.len(), count);
        let mut request = ffi::ibv_send_wr {
            wr_id,
            num_sge: count as i32,
            opcode: ffi::ibv_wr_opcode::IBV_WR_SEND,
            send_flags: if is_inline { Flags::IBV_SEND_INLINE.0 } else { 0 },
            ..Default::default()
        };
        request.wr.ud.ah = handle.as_ptr();
        request.wr.ud.remote_qpn = remote_qpn;
        request.wr.ud.remote_qkey = q_key;
        self.unsignalled += 1;
        if self.unsignalled == SIGNAL_EVERY {
            request.send_flags |= Flags::IBV_SEND_SIGNALED.0;
            self.unsignalled = 0;
        }
        self.staged.push((request, pieces));
        counters.bump(Counter::DatagramsSent);
        true
    }

    /// Posts the staged sends with one doorbell.
    #[inline]
    pub fn post_batch(&mut self, counters: &Counters) -> io::Result<()> {
        let is_inline =
            |request: &ffi::ibv_send_wr| request.send_flags & Flags::IBV_SEND_INLINE.0 != 0;
        let lends = self.staged.iter().any(|(request, _)| !is_inline(request));
        let Some((last, _)) = self.staged.last_mut() else { return Ok(()) };
        // Only a completion gives the blocks back, and no later send may come to bring one.
        if lends {
            last.send_flags |= Flags::IBV_SEND_SIGNALED.0;
            self.unsignalled = 0;
        }
        let mut first = std::ptr::null_mut();
        for (request, pieces) in self.staged.iter_mut().rev() {
            (request.next, request.sg_list) = (first, pieces.as_mut_ptr());
            first = request;
        }
        counters.bump(Counter::Doorbells);
        // SAFETY: `staged` is live and linked. Handles and mappings outlive the queue pair, and
        // the ledger keeps each header slot and lent block from reuse until its send completes.
        // A tail stays registered until it is recalled, which waits for that too.
        let posted = unsafe { self.queue_pair.post_sends(first) };
        for (request, _) in self.staged.iter().filter(|(request, _)| is_inline(request)) {
            self.ledger.on_copied(request.wr_id, &mut self.memory.pool);
        }
        self.staged.clear();
        posted
    }
}
