//! Many first-in, first-out queues that share their nodes, so an idle one takes eight bytes and a
//! busy one allocates nothing. An item can leave from any place in constant time.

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

/// An item's place in its queue, until it is removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Node(u32);

struct Entry<T> {
    item: T,
    previous: u32,
    next: u32,
}

pub(crate) struct Nodes<T>(Slab<Entry<T>>);

impl<T> Nodes<T> {
    pub fn new(reserve: usize) -> Self {
        Nodes(Slab::with_capacity(reserve))
    }

    /// Makes room for so many items in all.
    pub fn reserve(&mut self, total: usize) {
        self.0.reserve(total.saturating_sub(self.0.len()));
    }

    pub fn push(&mut self, queue: &mut Queue, item: T) -> Node {
        let node = self.0.insert(Entry { item, previous: queue.last, next: NONE }) as u32;
        *self.0.get_mut(queue.last as usize).map_or(&mut queue.first, |last| &mut last.next) = node;
        queue.last = node;
        Node(node)
    }

    pub fn front(&self, queue: &Queue) -> Option<(Node, &T)> {
        self.0.get(queue.first as usize).map(|entry| (Node(queue.first), &entry.item))
    }

    pub fn back(&self, queue: &Queue) -> Option<&T> {
        self.0.get(queue.last as usize).map(|entry| &entry.item)
    }

    /// The node is in this queue.
    pub fn remove(&mut self, queue: &mut Queue, node: Node) -> T {
        let Entry { item, previous, next } = self.0.remove(node.0 as usize);
        *self.0.get_mut(previous as usize).map_or(&mut queue.first, |entry| &mut entry.next) = next;
        *self.0.get_mut(next as usize).map_or(&mut queue.last, |entry| &mut entry.previous) =
            previous;
        item
    }

    pub fn pop(&mut self, queue: &mut Queue) -> Option<T> {
        (!queue.is_empty()).then(|| self.remove(queue, Node(queue.first)))
    }

    pub fn iter(&self, queue: &Queue) -> impl Iterator<Item = &T> {
        let first = self.0.get(queue.first as usize);
        std::iter::successors(first, |entry| self.0.get(entry.next as usize))
            .map(|entry| &entry.item)
    }
}
