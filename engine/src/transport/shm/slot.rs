//! Single-copy slots: where two local peers share out the one copy of a long message.
//!
//! A slot is a line in the sender's doorbell, with a word of state and the place of the bytes.
//!
//! ```text
//! bit 0     1      2          4       23     42
//! | writing | left | finished | front | back | generation
//! ```
//!
//! The receiver claims chunks from the front and reads them. The sender claims them from the back
//! and writes them, so whoever polls does the work. Each step is one compare-and-swap:
//!
//! - The sender ends its part by ending the generation, and only then touches its bytes. The
//!   receiver finishes only within it, so it never keeps what it read of a cancelled send.
//! - The receiver ends its part by leaving. No chunk is claimed after that, so its buffer is its
//!   own once `writing` is clear.

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::wire::transfer::{RemoteAddress, SlotHandle};

/// A core's slots. Further long messages go through the ring.
pub(crate) const SLOTS: u32 = 1 << 10;

const WRITING: u64 = 1;
const LEFT: u64 = 2;
const FINISHED: u64 = 4;
const FRONT: u32 = 4;
const BACK: u32 = 23;
const GENERATION: u32 = 42;
const MAX_CHUNKS: usize = (1 << (BACK - FRONT)) - 1;

/// A longer chunk holds up its core's other work, and a shorter one is mostly overhead.
const LONGEST_CHUNK: usize = 256 << 10;
const SHORTEST_CHUNK: usize = 128 << 10;

/// How both ends cut a message.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    len: usize,
    chunk: usize,
    count: usize,
}

impl Cut {
    pub fn of(len: usize) -> Cut {
        let chunk = len
            .div_ceil(2)
            .clamp(SHORTEST_CHUNK, LONGEST_CHUNK)
            .max(len.div_ceil(MAX_CHUNKS))
            .next_multiple_of(4096);
        Cut { len, chunk, count: len.div_ceil(chunk) }
    }

    fn range(self, number: usize) -> Range<usize> {
        number * self.chunk..self.len.min((number + 1) * self.chunk)
    }
}

/// What the receiver is to do next.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Read(Range<usize>),
    /// The sender is writing the last chunk.
    Wait,
    Finished,
    Cancelled,
}

pub(crate) struct Slot<'a> {
    words: [&'a AtomicU64; 3],
    generation: u64,
}

fn claimed(state: u64) -> [usize; 2] {
    [FRONT, BACK].map(|shift| (state >> shift) as usize & MAX_CHUNKS)
}

impl SlotHandle {
    pub fn first(slot: u32) -> SlotHandle {
        SlotHandle(NonZeroU32::MIN.saturating_add(SLOTS - 1 + slot))
    }

    /// Generation 0 is skipped. A handle's holder would have to miss millions of others to be
    /// fooled.
    pub fn next(self) -> SlotHandle {
        self.0.checked_add(SLOTS).map_or(SlotHandle::first(self.slot()), SlotHandle)
    }

    pub fn slot(self) -> u32 {
        self.0.get() % SLOTS
    }
}

impl<'a> Slot<'a> {
    pub(super) fn new(words: [&'a AtomicU64; 3], handle: SlotHandle) -> Slot<'a> {
        Slot { words, generation: (handle.0.get() / SLOTS).into() }
    }

    /// Returns the state before, if the generation is still this one and `change` gives another.
    fn update(&self, change: impl Fn(u64) -> Option<u64>) -> Result<u64, u64> {
        self.words[0]
            .fetch_update(AcqRel, Acquire, |state| self.is_current(state).then(|| change(state))?)
    }

    fn is_current(&self, state: u64) -> bool {
        state >> GENERATION == self.generation
    }

    /// Changes whenever either end gets further.
    pub fn progress(&self) -> u64 {
        self.words[0].load(Acquire)
    }

    // The sender.

    pub fn open(&self, source: RemoteAddress) {
        self.words[1].store(source.address, Release);
        self.words[2].store(source.in_heap, Release);
        self.words[0].store(self.generation << GENERATION, Release);
    }

    /// Gives the last free chunk to `write`. False if there is none, or that fails.
    pub fn push(&self, cut: Cut, write: impl FnOnce(Range<usize>) -> bool) -> bool {
        let is_free = |state| state & LEFT == 0 && claimed(state).iter().sum::<usize>() < cut.count;
        let Ok(state) =
            self.update(|state| is_free(state).then(|| (state + (1 << BACK)) | WRITING))
        else {
            return false;
        };
        let is_written = write(cut.range(cut.count - 1 - claimed(state)[1]));
        self.words[0].fetch_sub(WRITING + (u64::from(!is_written) << BACK), AcqRel);
        is_written
    }

    /// Returns whether the receiver has the whole message.
    pub fn close(&self) -> bool {
        self.words[0].swap(0, AcqRel) & FINISHED != 0
    }

    // The receiver.

    /// It is another message's if the next step says that this one is cancelled.
    pub fn source(&self) -> RemoteAddress {
        RemoteAddress { address: self.words[1].load(Acquire), in_heap: self.words[2].load(Acquire) }
    }

    pub fn step(&self, cut: Cut) -> Step {
        let is_free = |state| claimed(state).iter().sum::<usize>() < cut.count;
        let next = |state| match is_free(state) {
            true => Some(state + (1 << FRONT)),
            false => (state & WRITING == 0).then_some(state | FINISHED),
        };
        match self.update(next) {
            Ok(state) if is_free(state) => Step::Read(cut.range(claimed(state)[0])),
            Ok(_) => Step::Finished,
            Err(state) if self.is_current(state) => Step::Wait,
            Err(_) => Step::Cancelled,
        }
    }

    /// False for as long as the sender may still be writing.
    pub fn leave(&self) -> bool {
        self.update(|state| Some(state | LEFT)).map_or(true, |state| state & WRITING == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(words: &[AtomicU64; 3], handle: SlotHandle) -> Slot<'_> {
        Slot::new(words.each_ref(), handle)
    }

    #[test]
    fn every_byte_is_copied_once_in_any_order_of_steps() {
        let (words, mut handle, mut random) =
            (Default::default(), SlotHandle::first(5), fastrand::Rng::with_seed(1));
        for len in
            [0, 1, 4096, 8193, 1 << 20, (5 << 20) + 1].repeat(30).into_iter().chain([1 << 40])
        {
            let (slot, cut, mut copied) = (slot(&words, handle), Cut::of(len), Vec::new());
            slot.open(RemoteAddress::default());
            loop {
                let (works, is_overlapped) = (random.u8(..4) > 0, random.bool());
                if random.bool() {
                    slot.push(cut, |range| {
                        match is_overlapped.then(|| slot.step(cut)) {
                            Some(Step::Read(other)) => copied.push(other),
                            step => assert!(step.is_none_or(|step| step == Step::Wait)),
                        }
                        copied.extend(works.then_some(range));
                        works
                    });
                } else if let Step::Read(range) = slot.step(cut) {
                    copied.push(range);
                } else {
                    break;
                }
            }
            copied.sort_by_key(|range| range.start);
            let end =
                copied.iter().try_fold(0, |end, range| (range.start == end).then_some(range.end));
            assert!(end == Some(len) && slot.close());
            handle = handle.next();
        }
    }

    #[test]
    fn a_reader_learns_of_a_cancellation_after_its_last_copy() {
        let (words, handle, cut) = (Default::default(), SlotHandle::first(0), Cut::of(100));
        let old = slot(&words, handle);
        old.open(RemoteAddress::default());
        assert!(old.step(cut) == Step::Read(0..100) && !old.close());
        slot(&words, handle.next()).open(RemoteAddress::default());
        assert!(old.step(cut) == Step::Cancelled && old.leave());
        assert_eq!(slot(&words, handle.next()).step(cut), Step::Read(0..100));
    }

    #[test]
    fn a_receiver_cannot_leave_while_the_sender_writes_and_gets_no_write_after() {
        let (words, cut) = (Default::default(), Cut::of(1 << 20));
        let slot = slot(&words, SlotHandle::first(0));
        slot.open(RemoteAddress::default());
        assert!(slot.push(cut, |_| !slot.leave()));
        assert!(slot.leave() && !slot.push(cut, |_| true));
    }

    #[test]
    fn handles_wrap_within_their_slot() {
        let last = SlotHandle(NonZeroU32::MAX);
        assert_eq!((last.next(), last.next().slot()), (SlotHandle::first(SLOTS - 1), last.slot()));
    }
}
