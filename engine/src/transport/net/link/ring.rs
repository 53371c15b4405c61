//! A queue whose entries are filled in where they lie.
//!
//! `VecDeque::push_back` copies an entry from the stack, with wider loads than the stores that made
//! it. Those loads wait for every earlier store, and after a doorbell that takes some 100 ns.

#[derive(Default)]
pub(super) struct Ring<T> {
    /// Their number is a power of two, or zero.
    slots: Vec<T>,
    front: usize,
    len: usize,
}

impl<T: Default> Ring<T> {
    pub fn with_capacity(capacity: usize) -> Ring<T> {
        let slots = Vec::with_capacity(capacity.next_power_of_two());
        Ring { slots, front: 0, len: 0 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        self.front.wrapping_add(index) & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.slots.get(self.place(index)).filter(|_| index < self.len)
    }

    /// Adds an entry, which holds whatever an earlier one left in its slot.
    #[inline(always)]
    pub fn push(&mut self) -> &mut T {
        if self.len == self.slots.len() {
            self.grow();
        }
        self.len += 1;
        let last = self.len - 1;
        &mut self[last]
    }

    /// Slots come into use only as they are needed, so a short queue stays in the cache.
    #[cold]
    fn grow(&mut self) {
        self.slots.rotate_left(std::mem::take(&mut self.front));
        self.slots.resize_with((2 * self.len).max(1), T::default);
    }

    /// Takes out the first entry. It stays in its slot.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<&mut T> {
        self.len = self.len.checked_sub(1)?;
        let next = self.place(1);
        self.slots.get_mut(std::mem::replace(&mut self.front, next))
    }

    /// Lets an empty ring start again at its first slot, which is in the cache.
    pub fn rewind(&mut self) {
        (self.front, self.len) = (0, 0);
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map(|index| &self[index])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let (wrapped, first) = self.slots.split_at_mut(self.front);
        first.iter_mut().chain(wrapped).take(self.len)
    }
}

impl<T: Default> std::ops::Index<usize> for Ring<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        debug_assert!(index < self.len);
        &self.slots[self.place(index)]
    }
}

impl<T: Default> std::ops::IndexMut<usize> for Ring<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        debug_assert!(index < self.len);
        let place = self.place(index);
        &mut self.slots[place]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    #[test]
    fn it_keeps_the_order_of_a_deque_as_it_wraps_and_grows() {
        let (mut ring, mut deque) = (super::Ring::default(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(1);
        for value in 0..3000_u32 {
            if random.u8(..9) < 5 {
                *ring.push() = value;
                deque.push_back(value);
            } else {
                assert_eq!(ring.pop().copied(), deque.pop_front());
            }
            assert!(ring.iter().eq(&deque) && ring.iter_mut().eq(&mut deque));
            assert_eq!(ring.get(deque.len()), None);
        }
    }
}
