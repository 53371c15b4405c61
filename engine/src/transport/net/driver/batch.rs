//! The datagrams of one poll, which stay where the driver received them.

use std::net::SocketAddr;
use std::ptr::NonNull;

/// A datagram in a driver's memory.
#[derive(Clone, Copy)]
pub(crate) struct Received {
    bytes: NonNull<[u8]>,
    /// Where it came from, on IP.
    pub origin: Option<SocketAddr>,
}

impl Received {
    /// # Safety
    ///
    /// The slice is used only until the driver is next polled, told to discard its sends, or
    /// dropped.
    #[inline(always)]
    pub unsafe fn bytes<'a>(&self) -> &'a [u8] {
        // SAFETY: `Batch::push` was promised that they stay for so long.
        unsafe { self.bytes.as_ref() }
    }
}

/// A queue that a driver fills and its owner empties.
pub(crate) struct Batch {
    datagrams: Vec<Received>,
    taken: usize,
}

// SAFETY: it points only into its driver, with which it moves.
unsafe impl Send for Batch {}

impl Batch {
    /// The most datagrams in one poll: UDP's receive slots, each with a full GRO batch.
    const CAPACITY: usize = 2048;

    pub fn new() -> Batch {
        Batch { datagrams: Vec::with_capacity(Batch::CAPACITY), taken: 0 }
    }

    /// # Safety
    ///
    /// The bytes stay as they are until the driver is next polled, told to discard its sends, or
    /// dropped.
    #[inline(always)]
    pub unsafe fn push(&mut self, bytes: &[u8], origin: Option<SocketAddr>) {
        self.datagrams.push(Received { bytes: bytes.into(), origin });
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<&Received> {
        self.datagrams.get(self.taken).inspect(|_| self.taken += 1)
    }

    /// Where the datagram that was popped last came from, on IP.
    pub fn last_origin(&self) -> Option<SocketAddr> {
        self.datagrams.get(self.taken.checked_sub(1)?)?.origin
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.taken == self.datagrams.len()
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.datagrams.clear();
        self.taken = 0;
    }
}
