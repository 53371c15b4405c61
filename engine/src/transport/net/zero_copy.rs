//! Sends that an RDMA device or the kernel reads where they lie in the program's memory.

use super::Net;
use super::connection::Connection;
use crate::counters::Counter;
use crate::memory::registration::Lease;
use crate::memory::{Memory, ZeroCopyPart, addresses};
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::{BulkSize, piece_len};
use crate::wire::frame::{HEAD, Head};

/// A device that has not read a datagram by then has its queue emptied.
const DEVICE_READ_TIMEOUT: Nanos = 1000 * MILLISECOND;

/// A network's use of one send's memory, until [`Net::revoke`] has returned true.
#[must_use]
pub(crate) struct ZeroCopy {
    /// Which of the core's networks.
    pub(in crate::transport) net: usize,
    /// Tells this send's datagrams from those of others in flight.
    owner: u32,
    lease: Option<Lease>,
    revoked_at: Option<Time>,
    has_discarded: bool,
}

impl Net {
    /// Whether these bytes lie in memory whose registration outlasts one send.
    pub(in crate::transport) fn knows(&self, bytes: &[u8]) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.knows(&addresses(bytes)))
    }

    /// Lets the driver read the first `len` bytes of a send's memory, if it can.
    pub(in crate::transport) fn expose(
        &mut self,
        (net, owner): (usize, u32),
        memory: &mut Memory,
        len: usize,
    ) -> Option<ZeroCopy> {
        let lease = match self.properties.sends_from_any_memory {
            true => None,
            false => {
                let (cache, (bytes, region)) = self.cache.as_mut().zip(memory.addresses(len))?;
                Some(cache.acquire_any(bytes, region, false)?)
            }
        };
        Some(ZeroCopy { net, owner, lease, revoked_at: None, has_discarded: false })
    }

    /// Packs [pieces](Net::piece) from the front of `bytes`: one if there is room, and more up to `most`.
    ///
    /// # Safety
    ///
    /// The bytes are among those that were exposed. They stay as they are until [`Net::revoke`] has
    /// returned true, or the network has been dropped.
    pub(in crate::transport) unsafe fn push_exposed(
        &mut self,
        peer: Peer,
        (exposure, bytes): (&ZeroCopy, &[u8]),
        (grain, most): (usize, BulkSize),
        head: impl Fn(usize, usize) -> Head,
    ) -> BulkSize {
        let (key, mut packed) =
            (exposure.lease.as_ref().map_or(0, |lease| lease.key), BulkSize::default());
        let Some(link) = self.connections.touch(peer).and_then(Connection::open_link) else {
            return packed;
        };
        let pool = self.driver.pool();
        while let Some(len) = piece_len(link.piece(pool), grain, bytes.len() - packed.bytes) {
            let piece = &bytes[packed.bytes..][..len];
            let is_enough = piece.is_empty()
                || packed.frames == most.frames
                || packed.bytes + piece.len() > most.bytes;
            // SAFETY: `revoke` returns true only after the pool has copied them in.
            let part = unsafe { ZeroCopyPart::new(piece, key, exposure.owner) };
            if (packed.frames > 0 && is_enough)
                || !link.push_zero_copy(pool, head(packed.bytes, piece.len()), part)
            {
                break;
            }
            packed = BulkSize { frames: packed.frames + 1, bytes: packed.bytes + piece.len() };
        }
        self.counters.add(Counter::BytesGathered, packed.bytes as u64);
        self.counters.add(Counter::BytesSent, (packed.frames * HEAD + packed.bytes) as u64);
        packed
    }

    /// Copies what has not been acknowledged into the link's own blocks. False for as long as the
    /// device may still read the program's memory.
    pub(in crate::transport) fn revoke(&mut self, exposure: &mut ZeroCopy) -> bool {
        self.settle_as_of_now();
        let force = exposure.has_discarded && !self.inbox.must_discard;
        if !self.driver.pool().copy_in(exposure.owner, force) {
            if self.now.since(*exposure.revoked_at.get_or_insert(self.now)) >= DEVICE_READ_TIMEOUT {
                (self.inbox.must_discard, exposure.has_discarded) = (true, true);
            }
            return false;
        }
        if let Some((lease, cache)) = exposure.lease.take().zip(self.cache.as_mut()) {
            cache.release(lease);
        }
        true
    }
}
