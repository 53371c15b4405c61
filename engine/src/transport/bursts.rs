//! Counting the non-blocking sends to one peer between two flushes.

/// So many leave at once. A halo exchange has no more, and a stream soon has.
const AT_ONCE: u32 = 8;

#[derive(Default)]
pub(super) struct Burst {
    /// The number of flushes before it.
    flushes: u64,
    sends: u32,
}

impl Burst {
    /// Counts a send, and tells whether it is among the first few.
    #[inline(always)]
    pub fn is_early(&mut self, flushes: u64) -> bool {
        if self.flushes != flushes {
            *self = Burst { flushes, sends: 0 };
        }
        self.sends = self.sends.saturating_add(1);
        self.sends <= AT_ONCE
    }
}
