//! Many first-in, first-out queues that share their nodes, so an idle one takes eight bytes and a
//! busy one allocates nothing. An item can leave from any place in constant time.

use std::mem::replace;
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::{Reserve, Reserved};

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

impl Node {
    /// No two items have the same at one time, and it is below the most that there have been.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    pub fn at(index: usize) -> Node {
        Node(index as u32)
    }
}

struct Entry<T> {
    item: T,
    previous: u32,
    next: u32,
}

pub(crate) struct Nodes<T>(Slab<Entry<T>>);

impl<T> Default for Nodes<T> {
    fn default() -> Self {
        Nodes(Slab::new())
    }
}

impl<T> Reserve for Nodes<T> {
    fn reserve_total(&mut self, total: usize) -> Reserved {
        self.0.reserve_total(total)
    }
}

impl<T> Index<Node> for Nodes<T> {
    type Output = T;

    fn index(&self, node: Node) -> &T {
        &self.0[node.index()].item
    }
}

impl<T> IndexMut<Node> for Nodes<T> {
    fn index_mut(&mut self, node: Node) -> &mut T {
        &mut self.0[node.index()].item
    }
}

impl<T> Nodes<T> {
    /// The items in all queues.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, queue: &mut Queue, item: T) -> Node {
        let node = self.0.insert(Entry { item, previous: queue.last, next: NONE }) as u32;
        self.link_last(queue, node)
    }

    fn link_last(&mut self, queue: &mut Queue, node: u32) -> Node {
        *self.0.get_mut(queue.last as usize).map_or(&mut queue.first, |last| &mut last.next) = node;
        queue.last = node;
        Node(node)
    }

    fn unlink(&mut self, queue: &mut Queue, previous: u32, next: u32) {
        *self.0.get_mut(previous as usize).map_or(&mut queue.first, |entry| &mut entry.next) = next;
        *self.0.get_mut(next as usize).map_or(&mut queue.last, |entry| &mut entry.previous) =
            previous;
    }

    /// Moves a node from the queue that it is in to the back of another.
    pub fn requeue(&mut self, node: Node, from: &mut Queue, to: &mut Queue) {
        let entry = &mut self.0[node.index()];
        let (previous, next) =
            (replace(&mut entry.previous, to.last), replace(&mut entry.next, NONE));
        self.unlink(from, previous, next);
        self.link_last(to, node.0);
    }

    pub fn front(&self, queue: &Queue) -> Option<(Node, &T)> {
        self.0.get(queue.first as usize).map(|entry| (Node(queue.first), &entry.item))
    }

    pub fn back(&self, queue: &Queue) -> Option<&T> {
        self.0.get(queue.last as usize).map(|entry| &entry.item)
    }

    /// The node is in this queue.
    pub fn remove(&mut self, queue: &mut Queue, node: Node) -> T {
        let Entry { item, previous, next } = self.0.remove(node.index());
        self.unlink(queue, previous, next);
        item
    }

    pub fn pop(&mut self, queue: &mut Queue) -> Option<T> {
        (!queue.is_empty()).then(|| self.remove(queue, Node(queue.first)))
    }

    /// Front to back.
    pub fn nodes(&self, queue: &Queue) -> impl Iterator<Item = Node> {
        let known = |node| (node != NONE).then_some(Node(node));
        std::iter::successors(known(queue.first), move |node| known(self.0[node.index()].next))
    }

    pub fn iter(&self, queue: &Queue) -> impl Iterator<Item = &T> {
        self.nodes(queue).map(|node| &self[node])
    }
}
