//! Which of the engine's slots and blocks the device may use. Completions are checked against it.

use std::collections::VecDeque;

use crate::memory::{BlockRef, Pool};

/// The receives that are posted at first. Each buffer in the ring passes through the processor's
/// caches, so a short ring is faster while it is enough.
const FIRST_POSTED: usize = 128;

pub(super) struct ReceiveSlots {
    /// The device may write those that are.
    is_posted: Box<[bool]>,
    /// A stack, so that the spare ones at its bottom stay unused. The first slots are on top, since
    /// the mapping's end may not fill a huge page.
    free: Vec<u32>,
    spare: usize,
}

impl ReceiveSlots {
    pub fn new(depth: usize) -> ReceiveSlots {
        let (is_posted, free) = (vec![false; depth].into(), (0..depth as u32).rev().collect());
        ReceiveSlots { is_posted, free, spare: depth.saturating_sub(FIRST_POSTED) }
    }

    /// Takes up to so many spare slots into the ring, for good.
    pub fn grow(&mut self, more: usize) {
        self.spare = self.spare.saturating_sub(more);
    }

    /// The slots that are in the ring.
    pub fn len(&self) -> usize {
        self.is_posted.len() - self.spare
    }

    /// The slots of the ring that wait to be posted.
    #[inline(always)]
    pub fn free(&self) -> usize {
        self.free.len() - self.spare
    }

    /// Marks a free slot as posted.
    #[inline(always)]
    pub fn post(&mut self) -> Option<u32> {
        (self.free() > 0)
            .then(|| self.free.pop())?
            .inspect(|&slot| self.is_posted[slot as usize] = true)
    }

    /// Frees a slot. False if it was not posted.
    #[inline(always)]
    pub fn complete(&mut self, slot: u32) -> bool {
        let was_posted = self.is_posted.get_mut(slot as usize).is_some_and(std::mem::take);
        if was_posted {
            self.free.push(slot);
        }
        was_posted
    }

    /// Frees all, once the device has let go.
    pub fn reset(&mut self) {
        (0..self.is_posted.len() as u32).for_each(|slot| _ = self.complete(slot));
    }
}

/// Sends complete in order, so two numbers that wrap say which are in the queue.
pub(super) struct SendSlots {
    depth: u32,
    oldest: u32,
    next: u32,
    /// The blocks that the device may read, in order, each with the number of its send.
    block_refs: VecDeque<(u32, BlockRef)>,
}

impl SendSlots {
    pub fn new(depth: usize) -> SendSlots {
        SendSlots {
            depth: depth as u32,
            oldest: 0,
            next: 0,
            block_refs: VecDeque::with_capacity(depth),
        }
    }

    /// The number of the next send. `None` if the queue is full.
    #[inline(always)]
    pub fn next(&self) -> Option<u32> {
        (self.next.wrapping_sub(self.oldest) < self.depth).then_some(self.next)
    }

    /// Enters the send that [`SendSlots::next`] named.
    #[inline(always)]
    pub fn start(&mut self, block_ref: Option<BlockRef>) {
        if let Some(block_ref) = block_ref {
            self.block_refs.push_back((self.next, block_ref));
        }
        self.next = self.next.wrapping_add(1);
    }

    /// The first send whose block the device may still read.
    pub fn oldest_with_block(&self) -> Option<u32> {
        self.block_refs.front().map(|&(send, _)| send)
    }

    /// Frees a send and all before it. False if it is not in the queue.
    #[inline(never)]
    pub fn complete(&mut self, number: u32, pool: &mut Pool) -> bool {
        let oldest = self.oldest;
        let age = |number: u32| number.wrapping_sub(oldest);
        if age(number) >= age(self.next) {
            return false;
        }
        while self.block_refs.front().is_some_and(|&(send, _)| age(send) <= age(number))
            && let Some((_, block_ref)) = self.block_refs.pop_front()
        {
            pool.release_ref(block_ref);
        }
        self.oldest = number.wrapping_add(1);
        true
    }

    /// Frees all, once the device has let go.
    pub fn reset(&mut self, pool: &mut Pool) {
        self.complete(self.next.wrapping_sub(1), pool);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts a send of a block that its link has already let go of.
    fn send(slots: &mut SendSlots, pool: &mut Pool) -> Option<u32> {
        let (number, block) = (slots.next()?, pool.take().unwrap());
        slots.start(Some(pool.add_ref(&block)));
        pool.release(block);
        Some(number)
    }

    #[test]
    fn a_signalled_send_frees_the_unsignalled_ones_before_it_as_numbers_wrap() {
        let (mut slots, mut pool) = (SendSlots::new(4), Pool::new(8, 64, None).unwrap());
        (slots.oldest, slots.next) = (u32::MAX - 4, u32::MAX - 4);
        for _lap in 0..3 {
            let numbers = Vec::from_iter(std::iter::from_fn(|| send(&mut slots, &mut pool)));
            assert_eq!(pool.available(), 4);
            assert!(slots.complete(numbers[numbers.len() - 2], &mut pool));
            assert_eq!(pool.available(), 7);
        }
    }

    #[test]
    fn completions_that_contradict_a_slots_state_change_nothing() {
        let mut receives = ReceiveSlots::new(2);
        let slot = receives.post().unwrap();
        let accepted = [slot ^ 1, slot + 1000, slot, slot].map(|slot| receives.complete(slot));
        assert_eq!((accepted, receives.free()), ([false, false, true, false], 2));

        let (mut sends, mut pool) = (SendSlots::new(4), Pool::new(8, 64, None).unwrap());
        let sent = send(&mut sends, &mut pool).unwrap();
        let outcomes = [sent + 1, sent.wrapping_sub(1), sent + 1024, sent, sent]
            .map(|number| (sends.complete(number, &mut pool), pool.available()));
        assert_eq!(outcomes, [(false, 7), (false, 7), (false, 7), (true, 8), (false, 8)]);
    }

    #[test]
    fn the_ring_keeps_to_its_first_slots_until_it_grows() {
        let mut slots = ReceiveSlots::new(512);
        let post_all =
            |slots: &mut ReceiveSlots| Vec::from_iter(std::iter::from_fn(|| slots.post()));
        let mut first = post_all(&mut slots);
        assert!(first.len() == FIRST_POSTED && first.iter().all(|&slot| slots.complete(slot)));
        first.reverse();
        assert_eq!(post_all(&mut slots), first);
        for (more, posted) in [(16, 16), (usize::MAX, 512 - FIRST_POSTED - 16)] {
            slots.grow(more);
            assert_eq!(post_all(&mut slots).len(), posted);
        }
    }

    #[test]
    fn a_reset_frees_everything() {
        let (mut sends, mut receives) = (SendSlots::new(1), ReceiveSlots::new(2));
        let mut pool = Pool::new(8, 64, None).unwrap();
        receives.post().unwrap();
        send(&mut sends, &mut pool).unwrap();
        for _ in 0..2 {
            sends.reset(&mut pool);
            receives.reset();
            assert_eq!((pool.available(), receives.free(), sends.next()), (8, 2, Some(1)));
        }
    }
}
