//! Moving many bytes without copying them into frames: between local peers by one copy that both
//! ends share, and on a network by RDMA, or by letting the device read them where they lie.

use std::sync::Arc;

use super::net::Rdma;
use super::shm::{Get, PeerMemory};
use super::{Peers, Route, ZeroCopy};
use crate::memory::Memory;
use crate::names::Peer;
use crate::wire::frame::Head;
use crate::wire::transfer::{RemoteAddress, SlotHandle};

/// What it takes for a peer or a device to get at some bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It cannot.
    Never,
    /// Nothing: they are mapped, or registered, or any memory will do.
    Free,
    /// System calls: a copy by the kernel, or a registration.
    ByKernel,
}

/// What the transport to a peer can do with the bytes of one send.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    pub single_copy: Reach,
    pub zero_copy: Reach,
    /// Whether there is a connection for it is another matter.
    pub rdma: Reach,
}

/// So many frames, with so many bytes together.
#[derive(Clone, Copy, Default)]
pub(crate) struct BulkSize {
    pub frames: usize,
    pub bytes: usize,
}

/// How many of the `rest` bytes go in a frame with this much room, if no value of `grain` bytes is to be cut in
/// two. `None` if there is no room for one.
#[inline(always)]
pub(crate) fn piece_len(room: usize, grain: usize, rest: usize) -> Option<usize> {
    (room >= grain).then(|| (room - room % grain).min(rest))
}

impl Peers {
    pub fn capabilities(&mut self, peer: Peer, bytes: &[u8]) -> Capabilities {
        let none =
            Capabilities { single_copy: Reach::Never, zero_copy: Reach::Never, rdma: Reach::Never };
        let free_if = |is_free| if is_free { Reach::Free } else { Reach::ByKernel };
        match (self.table.route(peer), &self.shm) {
            // A single copy shows the peer the whole heap, which is not for a service's clients.
            (Route::Shm, Some(shm)) if shm.copies_once && self.table.member(peer).is_some() => {
                Capabilities { single_copy: free_if(shm.is_mapped(bytes)), ..none }
            }
            (Route::Shm, _) => none,
            _ => self.net(peer).map_or(none, |net| {
                let zero_copy = free_if(net.properties.sends_from_any_memory || net.knows(bytes));
                let rdma = if net.has_rdma() { zero_copy } else { Reach::Never };
                Capabilities { zero_copy, rdma, ..none }
            }),
        }
    }

    // A single copy. The sender exposes its bytes, the receiver gets them, and the sender helps by
    // putting some, until it revokes the slot.

    /// `None` if every slot is in use.
    pub fn expose(&mut self, peer: Peer, bytes: &[u8]) -> Option<SlotHandle> {
        self.shm.as_mut()?.expose(peer, bytes)
    }

    /// Writes a chunk of `bytes`, which are all that the receiver takes. False if there is no more
    /// for this end to do.
    pub fn put(&self, peer: Peer, slot: SlotHandle, target: RemoteAddress, bytes: &[u8]) -> bool {
        self.shm.as_ref().is_some_and(|shm| shm.put(peer, slot, target, bytes))
    }

    /// A number that changes whenever either end gets further.
    pub fn slot_progress(&self, slot: SlotHandle) -> u64 {
        self.shm.as_ref().map_or(0, |shm| shm.slot_progress(slot))
    }

    /// Takes the bytes back at once. Returns whether the receiver has them all.
    pub fn revoke(&mut self, slot: SlotHandle) -> bool {
        self.shm.as_mut().is_some_and(|shm| shm.revoke(slot))
    }

    /// Begins to copy the first `len` bytes of a peer's slot. `None` if they cannot be reached.
    pub fn get(&mut self, peer: Peer, slot: SlotHandle, len: usize) -> Option<Get> {
        self.table.member(peer)?;
        self.shm.as_mut()?.get(peer, slot, len)
    }

    /// Lets the sender of a get write to `room`, until [`Get::leave`] has returned true.
    pub fn expose_target(&mut self, peer: Peer, get: &mut Get, room: &[u8]) -> RemoteAddress {
        self.shm
            .as_mut()
            .map_or_else(RemoteAddress::default, |shm| shm.expose_target(peer, get, room))
    }

    // One-sided access between local peers.

    /// Where a local peer finds the memory at this address, if it may reach that by itself.
    pub fn address_for(&mut self, peer: Peer, address: usize) -> Option<RemoteAddress> {
        self.table.member(peer).filter(|_| self.table.route(peer) == Route::Shm)?;
        let shm = self.shm.as_mut().filter(|shm| shm.copies_once)?;
        let mut place = shm.address_for(peer, address);
        if !crate::sys::pins_survive_forks() {
            place.address = 0;
        }
        (place != RemoteAddress::default()).then_some(place)
    }

    /// The means to reach such an address of a local peer's.
    pub fn memory_of(&self, peer: Peer) -> Option<Arc<PeerMemory>> {
        self.table.member(peer)?;
        self.shm.as_ref()?.peer_memory(peer).cloned()
    }

    // RDMA.

    /// The RC queue pairs of the one network that has any.
    pub fn rdma(&mut self) -> Option<Rdma<'_>> {
        let Peers { table, nets, clock, .. } = self;
        nets.iter_mut().find_map(|net| net.rdma(table, clock))
    }

    /// Whether `peer` is on that network.
    pub fn has_rdma_to(&mut self, peer: Peer) -> bool {
        self.net(peer).is_some_and(|net| net.has_rdma())
    }

    // A zero-copy send.

    /// Lets the network to `peer` read the first `len` bytes of memory in one piece, if it can. No other
    /// send in flight has the same `owner`.
    pub fn expose_to_net(
        &mut self,
        (peer, owner): (Peer, u32),
        memory: &mut Memory,
        len: usize,
    ) -> Option<ZeroCopy> {
        let fabric = self.table.route(peer).fabric()?;
        let at = self.nets.iter().position(|net| net.properties.kind == fabric)?;
        self.nets[at].expose((at, owner), memory, len)
    }

    /// Packs [pieces](Peers::piece) from the front of `bytes`: one if there is room, and more up to `most`. Each is a
    /// multiple of `grain`, and `head` makes its frame's head from an offset and a length.
    ///
    /// # Safety
    ///
    /// The bytes are among those that were exposed. They stay as they are until
    /// [`Peers::revoke_from_net`] has returned true, or the transport has been dropped.
    pub unsafe fn pack_exposed(
        &mut self,
        peer: Peer,
        (exposure, bytes): (&ZeroCopy, &[u8]),
        (grain, most): (usize, BulkSize),
        head: impl Fn(usize, usize) -> Head,
    ) -> BulkSize {
        // SAFETY: the caller has promised the same.
        unsafe {
            self.nets[exposure.net].push_exposed(peer, (exposure, bytes), (grain, most), head)
        }
    }

    /// False for as long as a device may still read the bytes. Polling ends that within a second.
    pub fn revoke_from_net(&mut self, exposure: &mut ZeroCopy) -> bool {
        self.nets[exposure.net].revoke(exposure)
    }
}
