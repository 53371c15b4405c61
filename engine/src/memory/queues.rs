//! Many first-in, first-out queues that share their nodes, so an idle one takes eight bytes and a
//! busy one allocates nothing.

use slab::Slab;

const NONE: u32 = u32::MAX;

pub(crate) struct Queue {
    first: u32,
    last: u32,
}

impl Default for Queue {
    fn default() -> Self {
        Queue { first: NONE, last: NONE }
    }
}

impl Queue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }
}

pub(crate) struct Nodes<T>(Slab<(T, u32)>);

impl<T: Copy> Nodes<T> {
    pub fn new(reserve: usize) -> Self {
        Nodes(Slab::with_capacity(reserve))
    }

    pub fn push(&mut self, queue: &mut Queue, item: T) {
        let node = self.0.insert((item, NONE)) as u32;
        if queue.is_empty() {
            queue.first = node;
        } else {
            self.0[queue.last as usize].1 = node;
        }
        queue.last = node;
    }

    pub fn front(&self, queue: &Queue) -> Option<T> {
        self.0.get(queue.first as usize).map(|node| node.0)
    }

    pub fn pop(&mut self, queue: &mut Queue) {
        if let Some((_, next)) = self.0.try_remove(queue.first as usize) {
            queue.first = next;
        }
    }

    pub fn clear(&mut self, queue: &mut Queue) {
        while !queue.is_empty() {
            self.pop(queue);
        }
    }
}
