//! The sender's part in the single copy to a neighbour: opening a berth, and helping.

use std::collections::VecDeque;

use super::data::{Data, Lent};
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::transport::Shm;
use crate::transport::shm::{Cut, Doorbell, SLOTS};
use crate::wire::frame::{Place, SlotHandle};

/// Shorter messages in engine buffers are quicker through the ring.
const SHORTEST_MAPPED: usize = 16 << 10;

/// The same for any other memory. The ring needs the sender at hand, as a blocking one is, whereas
/// a receiver can copy from a berth while the sender computes.
pub(super) fn shortest(data: &Data) -> usize {
    if data.is_lent() { 192 << 10 } else { 64 << 10 }
}

/// This core's berths. They are made at the first use.
#[derive(Default)]
pub(super) struct Pushes {
    bell: Option<Doorbell>,
    /// Used in turn, so that their generations last.
    free: VecDeque<SlotHandle>,
    /// By berth.
    targets: Vec<Place>,
}

impl Pushes {
    /// Opens a berth for a send, if that is the better way for it.
    pub fn open(
        &mut self,
        local: &mut Shm,
        peer: Peer,
        data: &Data,
        lent: &Lent<'_, '_>,
    ) -> Option<SlotHandle> {
        let bytes = data
            .source(lent)
            .filter(|bytes| local.copies_once && bytes.len() >= SHORTEST_MAPPED)?;
        let source = local.place_for(peer, bytes);
        if source.in_heap == 0 && bytes.len() < shortest(data) {
            return None;
        }
        let bell = self.bell.get_or_insert_with(|| {
            self.free.extend((0..SLOTS).map(SlotHandle::first));
            self.targets.resize(SLOTS as usize, Place::default());
            local.inlets.bell.clone()
        });
        self.free.pop_front().inspect(|&ticket| bell.berth(ticket).open(source))
    }

    pub fn aim(&mut self, ticket: SlotHandle, target: Place) {
        self.targets[ticket.berth() as usize] = target;
    }

    /// Writes a chunk of `bytes`, which are all that the receiver takes. False if there is no more
    /// for this end to do.
    pub fn push(
        &self,
        ticket: SlotHandle,
        (local, peer): (&Shm, Peer),
        bytes: &[u8],
        counters: &Counters,
    ) -> bool {
        let target = self.targets[ticket.berth() as usize];
        let neighbour = local.neighbour(peer).filter(|known| known.reaches(target, bytes.len()));
        let Some((bell, neighbour)) = self.bell.as_ref().zip(neighbour) else { return false };
        bell.berth(ticket).push(Cut::of(bytes.len()), |chunk| {
            let is_written = neighbour.write(target, chunk.start, &bytes[chunk.clone()]);
            counters.add(Counter::BytesPushed, if is_written { chunk.len() as u64 } else { 0 });
            is_written
        })
    }

    pub fn progress(&self, ticket: SlotHandle) -> u64 {
        self.bell.as_ref().map_or(0, |bell| bell.berth(ticket).progress())
    }

    /// Returns whether the receiver has the whole message.
    pub fn close(&mut self, ticket: SlotHandle) -> bool {
        self.free.push_back(ticket.next());
        self.bell.as_ref().is_some_and(|bell| bell.berth(ticket).close())
    }
}
