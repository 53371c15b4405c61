//! Which receive gets which message, in constant time however many of either are waiting.
//!
//! A receive's pattern has a shape: whether it names a source, and which bits of the tag it
//! compares. A posted receive is indexed under its shape, and a message looks under each shape that
//! has a receive and takes the one that was posted first. A waiting message is indexed under every
//! shape that has been asked for, so that a receive finds the oldest that fits in one look.
//!
//! Most messages come in the order of their receives. So the latest receives only stand in a queue,
//! and one is indexed when a message passes it by.

use super::pattern::{Envelope, Pattern, Shape};
use super::requests::{Requests, State};
use crate::memory::{Chains, Node, Nodes, Queue, Reserve, Reserved};
use crate::names::Peer;
use crate::wire::tagged::Label;

/// A hash index for each shape of pattern.
struct Indexes {
    all: Vec<(Shape, Chains)>,
    /// A bit for each of them that is in use.
    used: u16,
    most: usize,
    /// The entries that each has room for.
    reserved: usize,
}

impl Default for Indexes {
    fn default() -> Indexes {
        let all = Shape::PLAIN.map(|shape| (shape, Chains::default())).into();
        Indexes { all, used: 0, most: u16::BITS as usize, reserved: 0 }
    }
}

impl Indexes {
    fn reserve(&mut self, total: usize) -> Reserved {
        self.all.iter_mut().try_for_each(|(_, chains)| chains.reserve_total(total))?;
        self.reserved = self.reserved.max(total);
        Ok(())
    }

    /// The index for a shape. The first shapes that have a mask each get their own. Any other shares
    /// that of patterns without a tag, where it has to be searched for.
    #[inline]
    fn of(&mut self, shape: Shape) -> usize {
        self.all.iter().position(|index| index.0 == shape).unwrap_or_else(|| self.add(shape))
    }

    #[cold]
    fn add(&mut self, shape: Shape) -> usize {
        if self.all.len() < self.most {
            let mut chains = Chains::default();
            if chains.reserve_total(self.reserved).is_ok() {
                self.all.push((shape, chains));
                return self.all.len() - 1;
            }
            // A shape must not get an index of its own later, while it has entries in another.
            self.most = self.all.len();
        }
        self.of(shape.without_tag())
    }

    /// The numbers of those that are in use.
    #[inline]
    fn in_use(&self) -> impl Iterator<Item = usize> + use<> {
        let nonzero = |bits: u16| (bits != 0).then_some(bits);
        std::iter::successors(nonzero(self.used), move |bits| nonzero(bits & (bits - 1)))
            .map(|bits| bits.trailing_zeros() as usize)
    }

    #[inline]
    fn push(&mut self, index: usize, entry: usize, peer: Peer, label: Label) {
        let (shape, chains) = &mut self.all[index];
        chains.push(entry, shape.hash(peer, label));
    }

    /// The entries that may agree with this sender and label, oldest first.
    #[inline]
    fn candidates(&self, index: usize, peer: Peer, label: Label) -> impl Iterator<Item = usize> {
        let (shape, chains) = &self.all[index];
        chains.candidates(shape.hash(peer, label))
    }
}

/// Receives that wait for a message, by their place in [`Requests`].
pub(super) struct Posted {
    /// A ring of those that are not indexed yet, all posted after those that are. It is short, so
    /// that no message has to index many.
    latest: [u32; 1 << u8::BITS],
    front: u8,
    back: u8,
    /// One is in use while it has a receive.
    indexes: Indexes,
}

#[inline(always)]
fn pattern_of(requests: &Requests, slot: usize) -> Option<&Pattern> {
    if let State::Posted(pattern) = &requests[slot].state { Some(pattern) } else { None }
}

impl Posted {
    pub fn new() -> Posted {
        Posted { latest: [0; _], front: 0, back: 0, indexes: Indexes::default() }
    }

    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.indexes.reserve(total)
    }

    #[inline(always)]
    pub fn push(&mut self, slot: usize, requests: &Requests) {
        if self.back.wrapping_add(1) == self.front {
            self.index_first(requests);
        }
        self.latest[usize::from(self.back)] = slot as u32;
        self.back = self.back.wrapping_add(1);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.front == self.back && self.indexes.used == 0
    }

    #[inline(always)]
    fn first(&self) -> Option<usize> {
        (self.front != self.back).then(|| self.latest[usize::from(self.front)] as usize)
    }

    #[inline(never)]
    fn index_first(&mut self, requests: &Requests) {
        let Some(slot) = self.first() else { return };
        self.front = self.front.wrapping_add(1);
        if let Some(pattern) = pattern_of(requests, slot) {
            let (index, (peer, label)) = (self.indexes.of(pattern.shape()), pattern.key());
            self.indexes.push(index, slot, peer, label);
            self.indexes.used |= 1 << index;
        }
    }

    /// Takes out a receive, which is still in the state of a posted one.
    #[inline(always)]
    pub fn remove(&mut self, slot: usize, requests: &Requests) {
        if self.first() == Some(slot) {
            self.front = self.front.wrapping_add(1);
        } else {
            self.remove_indexed(slot, requests);
        }
    }

    #[inline(never)]
    fn remove_indexed(&mut self, slot: usize, requests: &Requests) {
        while self.first().is_some_and(|first| requests[first].number <= requests[slot].number) {
            self.index_first(requests);
        }
        if let Some(shape) = pattern_of(requests, slot).map(Pattern::shape) {
            let index = self.indexes.of(shape);
            self.indexes.all[index].1.remove(slot);
            self.indexes.used &= !(u16::from(self.indexes.all[index].1.is_empty()) << index);
        }
    }

    /// The place of the first-posted receive that accepts the message.
    #[inline(always)]
    pub fn find(&mut self, envelope: &Envelope, requests: &Requests) -> Option<usize> {
        if self.indexes.used != 0
            && let Some(slot) = self.find_indexed(envelope.peer, envelope.label, requests)
        {
            return Some(slot);
        }
        loop {
            let slot = self.first()?;
            if pattern_of(requests, slot).is_some_and(|pattern| pattern.accepts(envelope)) {
                return Some(slot);
            }
            self.index_first(requests);
        }
    }

    #[inline(never)]
    fn find_indexed(&self, peer: Peer, label: Label, requests: &Requests) -> Option<usize> {
        let envelope = Envelope { peer, label, len: 0 };
        let accepts =
            |&slot: &usize| pattern_of(requests, slot).is_some_and(|it| it.accepts(&envelope));
        let first_in = |index| self.indexes.candidates(index, peer, label).find(accepts);
        self.indexes.in_use().filter_map(first_in).min_by_key(|&slot| requests[slot].number)
    }
}

/// Messages that wait for a receive, each with a `T`.
pub(super) struct Unmatched<T> {
    messages: Nodes<(Envelope, T)>,
    /// Those that a receive can match, oldest first, and those that have been claimed.
    arrived: Queue,
    claimed: Queue,
    /// One is in use from the first search for its shape on, and has all that have arrived.
    indexes: Indexes,
}

impl<T> Unmatched<T> {
    pub fn new() -> Self {
        let (messages, arrived, claimed, indexes) = Default::default();
        Unmatched { messages, arrived, claimed, indexes }
    }

    #[inline]
    pub fn reserve(&mut self, total: usize) -> Reserved {
        if total > self.indexes.reserved {
            self.messages.reserve_total(total.next_power_of_two())?;
            self.indexes.reserve(total.next_power_of_two())?;
        }
        Ok(())
    }

    pub fn push(&mut self, envelope @ Envelope { peer, label, .. }: Envelope, body: T) -> Node {
        let node = self.messages.push(&mut self.arrived, (envelope, body));
        self.indexes.in_use().for_each(|index| self.indexes.push(index, node.index(), peer, label));
        node
    }

    /// The oldest message that fits `pattern`.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Node> {
        if self.is_empty() { None } else { self.search(*pattern) }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<Node> {
        let (index, (peer, label)) = (self.indexes.of(pattern.shape()), pattern.key());
        if self.indexes.used & 1 << index == 0 {
            self.indexes.used |= 1 << index;
            for node in self.messages.nodes(&self.arrived) {
                let Envelope { peer, label, .. } = self.messages[node].0;
                self.indexes.push(index, node.index(), peer, label);
            }
        }
        let mut candidates = self.indexes.candidates(index, peer, label).map(Node::at);
        candidates.find(|&node| pattern.accepts(&self.messages[node].0))
    }

    pub fn get(&self, node: Node) -> &(Envelope, T) {
        &self.messages[node]
    }

    pub fn body_mut(&mut self, node: Node) -> &mut T {
        &mut self.messages[node].1
    }

    fn unindex(&mut self, node: Node) {
        self.indexes.in_use().for_each(|index| self.indexes.all[index].1.remove(node.index()));
    }

    /// Takes out a message that has not been claimed.
    pub fn remove(&mut self, node: Node) -> (Envelope, T) {
        self.unindex(node);
        self.messages.remove(&mut self.arrived, node)
    }

    /// Keeps a message where no receive finds it.
    pub fn claim(&mut self, node: Node) {
        self.unindex(node);
        self.messages.requeue(node, &mut self.arrived, &mut self.claimed);
    }

    pub fn remove_claimed(&mut self, node: Node) -> (Envelope, T) {
        self.messages.remove(&mut self.claimed, node)
    }

    /// Whether there is none that a receive could match.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrived.is_empty()
    }

    pub fn oldest(&self) -> Option<Node> {
        self.messages.nodes(&self.arrived).next()
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }
}
