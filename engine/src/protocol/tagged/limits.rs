//! The bounds on what a core holds for messages that have not been received yet.

use crate::memory::CHUNK;
use crate::wire::frame::EAGER_MAX;

/// The credit that an eager message uses: about the memory that its receiver needs to keep it.
#[inline]
pub(crate) fn cost(len: usize) -> u64 {
    ((len + 2 * CHUNK - 1) / CHUNK * CHUNK) as u64
}

/// Both ends of a pair work these out alike, so they are part of the wire protocol.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The credit that a core shares among its senders.
    pub budget: u64,
    /// The credit that each sender starts with.
    pub first_window: u64,
    /// The most that one sender gets.
    pub max_window: u64,
    /// How many of one sender's announcements may be unmatched.
    pub announcements: u32,
    /// The cost of small blocking sends that a core may copy aside when it has no credit.
    pub allowance: u64,
    /// How many requests, and messages without one, there is room for before anything grows.
    pub reserve: usize,
}

impl Limits {
    /// Holds three of the longest eager messages.
    const MIN_WINDOW: u64 = 4 * EAGER_MAX as u64;

    pub fn for_job(size: u32) -> Limits {
        let (budget, max_window) = (8 << 20, 1 << 20);
        Limits {
            budget,
            // Half of the budget is kept back, for the senders that turn out to be active.
            first_window: (budget / 2 / u64::from(size)).clamp(Self::MIN_WINDOW, max_window),
            max_window,
            announcements: 16_384,
            allowance: 4 << 20,
            reserve: 32_768,
        }
    }
}
