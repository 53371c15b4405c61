//! The two ends of a single copy: the sender's slots, and the receiver's get.

use std::collections::VecDeque;
use std::sync::Arc;

use super::peer_memory::PeerMemory;
use super::peers::Shm;
use super::segment::Doorbell;
use super::slot::{Cut, SLOTS, Step};
use crate::counters::Counter;
use crate::memory::{OwnHeap, addresses};
use crate::names::Peer;
use crate::wire::transfer::{RemoteAddress, SlotHandle};

/// A core's slots.
pub(super) struct Slots {
    doorbell: Doorbell,
    /// Used in turn, so that their generations last. It is filled at the first use.
    free: VecDeque<SlotHandle>,
}

impl Slots {
    pub fn new(doorbell: Doorbell) -> Slots {
        Slots { doorbell, free: VecDeque::new() }
    }
}

impl Drop for Slots {
    /// No receiver may keep what it reads once the sends' memory has been freed.
    fn drop(&mut self) {
        if self.free.capacity() > 0 {
            (0..SLOTS).for_each(|slot| _ = self.doorbell.slot(SlotHandle::first(slot)).close());
        }
    }
}

impl Shm {
    /// Whether these bytes lie in the heap that local peers map.
    pub(in crate::transport) fn is_mapped(&self, bytes: &[u8]) -> bool {
        OwnHeap::locate(bytes.as_ptr().addr(), self.own_id).is_some()
    }

    pub(in crate::transport) fn expose(&mut self, peer: Peer, bytes: &[u8]) -> Option<SlotHandle> {
        if self.slots.free.capacity() == 0 {
            self.slots.free.extend((0..SLOTS).map(SlotHandle::first));
        }
        let (slot, source) =
            (self.slots.free.pop_front()?, self.address_for(peer, addresses(bytes).start));
        self.slots.doorbell.slot(slot).open(source);
        Some(slot)
    }

    pub(in crate::transport) fn put(
        &self,
        peer: Peer,
        slot: SlotHandle,
        target: RemoteAddress,
        bytes: &[u8],
    ) -> bool {
        let peer_memory = self.peer_memory(peer).filter(|known| known.reaches(target, bytes.len()));
        let Some(peer_memory) = peer_memory else { return false };
        self.slots.doorbell.slot(slot).push(Cut::of(bytes.len()), |chunk| {
            let is_written = peer_memory.write(target, chunk.start, &bytes[chunk.clone()]);
            self.counters
                .add(Counter::BytesPushed, if is_written { chunk.len() as u64 } else { 0 });
            is_written
        })
    }

    pub(in crate::transport) fn slot_progress(&self, slot: SlotHandle) -> u64 {
        self.slots.doorbell.slot(slot).progress()
    }

    pub(in crate::transport) fn revoke(&mut self, slot: SlotHandle) -> bool {
        self.slots.free.push_back(slot.next());
        self.slots.doorbell.slot(slot).close()
    }

    pub(in crate::transport) fn get(
        &mut self,
        peer: Peer,
        slot: SlotHandle,
        len: usize,
    ) -> Option<Get> {
        let peer_memory = self.peer_memory(peer)?.clone();
        let source = peer_memory.slot(slot).source();
        peer_memory.reaches(source, len).then_some(Get {
            peer_memory,
            slot,
            source,
            is_exposed: false,
        })
    }

    pub(in crate::transport) fn expose_target(
        &mut self,
        peer: Peer,
        get: &mut Get,
        room: &[u8],
    ) -> RemoteAddress {
        let mut target = self.address_for(peer, addresses(room).start);
        if !crate::sys::pins_survive_forks() {
            target.address = 0;
        }
        get.is_exposed = target != RemoteAddress::default();
        get.peer_memory.count_target(get.is_exposed.into());
        target
    }
}

/// The receiver's part in a single copy.
pub(crate) struct Get {
    peer_memory: Arc<PeerMemory>,
    slot: SlotHandle,
    source: RemoteAddress,
    is_exposed: bool,
}

impl Get {
    /// Claims the next chunk of so many bytes in all. Those that this end reads come in order.
    pub fn step(&self, len: usize) -> Step {
        self.peer_memory.slot(self.slot).step(Cut::of(len))
    }

    /// False if the sender's memory cannot be read after all.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> bool {
        self.peer_memory.read(self.source, offset, into)
    }

    /// The sender's own bytes, if they are mapped here.
    pub fn mapped(&self, offset: usize, len: usize) -> Option<&[u8]> {
        self.peer_memory.bytes(self.source, offset, len)
    }

    /// Whether the sender has been given the memory to write to.
    pub fn is_exposed(&self) -> bool {
        self.is_exposed
    }

    /// Takes that back. False for as long as the sender may still be writing.
    pub fn leave(&self) -> bool {
        !self.is_exposed || self.peer_memory.slot(self.slot).leave()
    }
}

impl Drop for Get {
    fn drop(&mut self) {
        self.peer_memory.count_target(-isize::from(self.is_exposed));
    }
}
