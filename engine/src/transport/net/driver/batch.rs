//! The datagrams of one poll, which stay where the driver received them.

use std::net::SocketAddr;
use std::ptr::NonNull;

use super::BATCH;

/// How many polls in a row have found something.
///
/// After an empty poll, completions are taken singly: looking for a second one reads a cache line
/// that the device owns, and delays the first. A core that is kept busy takes whole batches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Polling(u8);

impl Polling {
    /// A send's completion and the answer to it are not yet a stream.
    const BUSY: u8 = 2;

    #[inline(always)]
    pub fn note(&mut self, completions: usize) {
        self.0 = if completions == 0 { 0 } else { self.0.saturating_add(1) };
    }

    /// The most completions that the next poll should take.
    #[inline(always)]
    pub fn most(self) -> usize {
        if self.0 < Polling::BUSY { 1 } else { BATCH }
    }
}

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
    /// The most completions that a poll should take, where that makes it quicker.
    pub most: usize,
}

// SAFETY: it points only into its driver, with which it moves.
unsafe impl Send for Batch {}

impl Batch {
    /// The most datagrams in one poll: UDP's receive slots, each with a full GRO batch, and a
    /// batch from each of two RDMA ports.
    const CAPACITY: usize = 2048 + 2 * BATCH;

    pub fn new() -> Batch {
        Batch { datagrams: Vec::with_capacity(Batch::CAPACITY), taken: 0, most: BATCH }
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
