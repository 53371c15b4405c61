//! The bounds on what a core holds for messages that have not been received yet.

use crate::memory::CHUNK;
use crate::wire::frame::EAGER_MAX;

/// The credit that an eager frame uses: about the memory that its receiver needs to keep it.
#[inline(always)]
pub(crate) fn cost(len: usize) -> u64 {
    ((len + 2 * CHUNK - 1) / CHUNK * CHUNK) as u64
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The credit that each sender starts with. Peers learn it from the worker address.
    pub first_window: u64,
    /// The further credit that is shared among the senders which use theirs.
    pub shared: u64,
    /// The most that one sender gets.
    pub max_window: u64,
    /// How many of one sender's messages may wait as an RTS. It is part of the wire protocol.
    pub unmatched_rts: u32,
    /// The cost of small blocking sends that a core may copy aside when it has no credit.
    pub allowance: u64,
    /// How many requests, and messages without one, there is room for before anything grows.
    pub reserve: usize,
}

impl Limits {
    /// Holds three of the longest eager messages.
    const MIN_WINDOW: u64 = 4 * EAGER_MAX as u64;

    /// For a core that expects so many senders. More may come.
    pub fn for_peers(count: u32) -> Limits {
        let (shared, max_window) = (4 << 20, 1 << 20);
        Limits {
            first_window: (shared / u64::from(count)).clamp(Self::MIN_WINDOW, max_window),
            shared,
            max_window,
            unmatched_rts: 16_384,
            allowance: 4 << 20,
            reserve: 32_768,
        }
    }

    /// All the credit that one protocol can have given to so many peers.
    pub fn promised(&self, peers: u32) -> u64 {
        self.shared + u64::from(peers) * self.first_window
    }
}
