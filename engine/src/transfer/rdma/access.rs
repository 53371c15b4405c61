//! A put or a get by RDMA, and the key that lets peers make one.

use std::ops::Range;

use slab::Slab;

use super::Token;
use crate::counters::Counter;
use crate::memory::registration::Lease;
use crate::memory::{Buffer, Memory, Node, Reserve, addresses};
use crate::names::{Peer, Rights};
use crate::transfer::method::RDMA_UNCACHED;
use crate::transfer::{Channel, Interruption, Owner};
use crate::transport::{Direction, Rdma, RdmaEvent, Staged, Work};
use crate::wire::frame::EAGER_MAX;
use crate::wire::transfer::RdmaAddress;

/// A put or a get of at least one byte.
pub(crate) struct Access<'a> {
    pub owner: Owner,
    pub direction: Direction,
    /// It is taken, and comes back with the end, unless it is a put's that [is staged](Channel::is_staged).
    pub memory: &'a mut Buffer,
    pub remote: RdmaAddress,
}

/// One that has not ended.
#[derive(Clone, Copy)]
pub(crate) struct AccessId(usize);

enum Local {
    Registered(Lease),
    Staged(Staged),
}

struct Running {
    owner: Owner,
    work: Work,
    /// It is empty for a put that has been copied.
    memory: Buffer,
    local: Local,
    operation: Node,
}

#[derive(Default)]
pub(in crate::transfer) struct Accesses(Slab<Running>);

/// The registration through which peers reach an exposed region.
pub(crate) struct RegionKey(Lease);

fn is_staged(rdma: &Rdma<'_>, bytes: &[u8]) -> bool {
    bytes.len() < RDMA_UNCACHED
        && (bytes.len() <= EAGER_MAX || !rdma.cache.knows(&addresses(bytes)))
}

fn prepare(
    rdma: &mut Rdma<'_>,
    bytes: &[u8],
    direction: Direction,
) -> Option<(Local, RdmaAddress)> {
    if is_staged(rdma, bytes) {
        let staged = rdma.stage(bytes.len())?;
        let local = staged.address;
        return Some((Local::Staged(staged), local));
    }
    let lease = match direction {
        Direction::Read => rdma.cache.acquire_writable(addresses(bytes), None),
        Direction::Write => rdma.cache.acquire_any(addresses(bytes), None, false),
    }?;
    let local = RdmaAddress { address: addresses(bytes).start as u64, key: lease.key };
    Some((Local::Registered(lease), local))
}

fn release(rdma: &mut Rdma<'_>, local: Local) {
    match local {
        Local::Registered(lease) => rdma.cache.release(lease),
        Local::Staged(staged) => rdma.unstage(staged),
    }
}

impl Channel<'_> {
    /// Whether a put of these bytes would be from a copy.
    pub fn is_staged(&mut self, bytes: &[u8]) -> bool {
        self.peers.rdma().is_some_and(|rdma| is_staged(&rdma, bytes))
    }

    /// Starts it, unless there is no connection yet or no registered memory. It ends as
    /// [aborted](Interruption::Aborted) if RDMA fails, and then comes back with all a put's bytes.
    pub fn start_access(&mut self, peer: Peer, access: Access<'_>) -> Option<AccessId> {
        let Access { owner, direction, memory, remote } = access;
        self.with_rdma(|rdma, transfers| {
            let running = &mut transfers.accesses.0;
            rdma.connect(peer).and(running.reserve_total(running.len() + 1).ok())?;
            let (local, address) = prepare(rdma, memory, direction)?;
            let work = Work { direction, local: address, remote, len: memory.len() };
            let copy = match (&local, direction) {
                (Local::Staged(staged), Direction::Write) => Some(rdma.staged(staged, 0, work.len)),
                _ => None,
            };
            let is_copied = copy.map(|copy| copy.copy_from_slice(memory)).is_some();
            // SAFETY: the bytes and their registration stay in the table, untouched, until this has
            // ended or is cancelled.
            let started =
                unsafe { rdma.start(peer, Token::Access(running.vacant_key()).encode(), work) };
            let Some(operation) = started else {
                release(rdma, local);
                return None;
            };
            let memory = if is_copied { Buffer::default() } else { memory.take() };
            Some(AccessId(running.insert(Running { owner, work, memory, local, operation })))
        })
    }

    /// Ends it now with no report, and returns its memory. Any of its bytes may have been moved.
    pub fn cancel_access(&mut self, AccessId(index): AccessId) -> Buffer {
        let memory = self.with_rdma(|rdma, transfers| {
            let Running { operation, local, memory, .. } =
                transfers.accesses.0.try_remove(index)?;
            rdma.cancel(operation);
            release(rdma, local);
            Some(memory)
        });
        memory.unwrap_or_default()
    }

    pub(super) fn on_access_event(&mut self, index: usize, event: RdmaEvent) -> Option<()> {
        let result = match event {
            RdmaEvent::Moved { is_last, .. } => is_last.then_some(Ok(()))?,
            RdmaEvent::Failed { .. } => Err(Interruption::Aborted),
        };
        self.with_rdma(|rdma, transfers| {
            let Running { owner, work, mut memory, local, .. } =
                transfers.accesses.0.try_remove(index)?;
            if let Local::Staged(staged) = &local {
                match (work.direction, result) {
                    (Direction::Read, Ok(())) => {
                        memory.copy_from_slice(rdma.staged(staged, 0, work.len))
                    }
                    (Direction::Write, Err(_)) => {
                        memory = rdma.staged(staged, 0, work.len).to_vec().into()
                    }
                    _ => {}
                }
            }
            release(rdma, local);
            match result {
                Ok(()) => transfers.counters.add(Counter::RdmaBytes, work.len as u64),
                Err(_) => transfers.counters.bump(Counter::RdmaFallbacks),
            }
            transfers.end(owner, result, Memory::One(memory));
            Some(())
        })
    }

    /// The address at which `peer` reaches a region by RDMA, if it can and may. The region is
    /// registered for the first peer, with exactly its bytes and its rights.
    pub fn region_address(
        &mut self,
        peer: Peer,
        (bytes, rights): (Range<usize>, Rights),
        key: &mut Option<RegionKey>,
    ) -> Option<RdmaAddress> {
        let is_of_use = !bytes.is_empty() && rights != Rights::ATOMIC;
        (is_of_use && self.peers.has_rdma_to(peer) && !self.peers.table.is_client(peer))
            .then_some(())?;
        let address = bytes.start as u64;
        if key.is_none() {
            *key = self.peers.rdma()?.cache.acquire_exact(bytes, rights, true).map(RegionKey);
        }
        self.peers.rdma()?.note_key(peer);
        key.as_ref().map(|key| RdmaAddress { address, key: key.0.remote_key })
    }

    /// From the return on, no peer's device can reach that region.
    pub fn invalidate(&mut self, RegionKey(lease): RegionKey) {
        if let Some(rdma) = self.peers.rdma() {
            rdma.cache.release(lease);
        }
    }
}
