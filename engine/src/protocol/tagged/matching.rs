//! Which receive gets which message, in constant time however many of either are waiting.
//!
//! A receive's pattern has one of four shapes: with or without a source, with or without a tag.
//! A posted receive is indexed under its pattern, and a message looks under the four that fit it
//! and takes the receive that was posted first. A waiting message is indexed under all four, so
//! that any receive finds the oldest that fits in one look.
//!
//! Most messages come in the order of their receives. So the latest receives only stand in a queue,
//! and one is indexed when a message passes it by.

use slab::Slab;

use super::requests::{Requests, State};
use crate::memory::Chains;
use crate::names::Peer;
use crate::wire::tagged::Label;

const SHAPES: usize = 4;
const ANY_SOURCE: usize = 1;
const ANY_TAG: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The other end.
    pub peer: Peer,
    pub label: Label,
    pub len: usize,
}

/// The messages that a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    /// Zero where the shape says that any will do, and so is `tag`.
    source: u32,
    context: u32,
    tag: u64,
    shape: u8,
}

impl Pattern {
    #[inline]
    pub fn new(context: u32, source: Option<Peer>, tag: Option<u64>) -> Pattern {
        let shape = source.map_or(ANY_SOURCE, |_| 0) | tag.map_or(ANY_TAG, |_| 0);
        let source = source.map_or(0, |peer| peer.0);
        Pattern { source, context, tag: tag.unwrap_or(0), shape: shape as u8 }
    }

    /// The one pattern of this shape that accepts the message.
    #[inline]
    fn accepting(envelope: &Envelope, shape: usize) -> Pattern {
        let source = (shape & ANY_SOURCE == 0).then_some(envelope.peer);
        let tag = (shape & ANY_TAG == 0).then_some(envelope.label.tag);
        Pattern::new(envelope.label.context, source, tag)
    }

    #[inline(always)]
    pub fn accepts(&self, Envelope { peer, label, .. }: &Envelope) -> bool {
        (self.tag == label.tag || self.shape() & ANY_TAG != 0)
            && (self.source == peer.0 || self.shape() & ANY_SOURCE != 0)
            && self.context == label.context
    }

    /// The sender and label of every message that it accepts, if it has no wildcard.
    #[inline]
    pub fn exact(&self) -> Option<Envelope> {
        let label = Label { context: self.context, tag: self.tag };
        (self.shape == 0).then_some(Envelope { peer: Peer(self.source), label, len: 0 })
    }

    #[inline]
    pub fn source(&self) -> Option<Peer> {
        (self.shape() & ANY_SOURCE == 0).then_some(Peer(self.source))
    }

    pub fn tag(&self) -> Option<u64> {
        (self.shape() & ANY_TAG == 0).then_some(self.tag)
    }

    #[inline]
    pub fn shape(&self) -> usize {
        usize::from(self.shape) % SHAPES
    }

    /// A folded multiplication, so that tags which differ only in their high bits spread too.
    #[inline]
    fn hash(&self) -> u32 {
        let sender = u64::from(self.source) << 32 | u64::from(self.context);
        let product = u128::from(self.tag ^ 0x243f_6a88_85a3_08d3)
            * u128::from(sender ^ 0x9e37_79b9_7f4a_7c15);
        let folded = product as u64 ^ (product >> 64) as u64;
        (folded ^ folded >> 32) as u32
    }
}

/// Receives that wait for a message, by their place in [`Requests`].
pub(super) struct Posted {
    /// A ring of those that are not indexed yet, all posted after those that are. It is short, so
    /// that no message has to index many.
    latest: [u32; 1 << u8::BITS],
    front: u8,
    back: u8,
    indexes: [Chains; SHAPES],
    /// A bit for each shape of which an indexed receive is.
    shapes: u8,
}

#[inline(always)]
fn pattern_of(requests: &Requests, slot: usize) -> Option<&Pattern> {
    if let State::Posted(pattern) = &requests[slot].state { Some(pattern) } else { None }
}

impl Posted {
    pub fn new(reserve: usize) -> Posted {
        let indexes = std::array::from_fn(|_| Chains::new(reserve));
        Posted { latest: [0; _], front: 0, back: 0, indexes, shapes: 0 }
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
        self.front == self.back && self.shapes == 0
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
            self.indexes[pattern.shape()].push(slot, pattern.hash());
            self.shapes |= 1 << pattern.shape();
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
            self.indexes[shape].remove(slot);
            self.shapes &= !(u8::from(self.indexes[shape].is_empty()) << shape);
        }
    }

    /// The place of the first-posted receive that accepts the message.
    #[inline(always)]
    pub fn find(&mut self, envelope: &Envelope, requests: &Requests) -> Option<usize> {
        if self.shapes != 0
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
        let (mut best, mut shapes) = (None::<usize>, self.shapes);
        while shapes != 0 {
            let shape = shapes.trailing_zeros() as usize % SHAPES;
            shapes &= shapes - 1;
            let wanted = Pattern::accepting(&envelope, shape);
            let accepts = |&slot: &usize| pattern_of(requests, slot) == Some(&wanted);
            if let Some(slot) = self.indexes[shape].candidates(wanted.hash()).find(accepts)
                && best.is_none_or(|other| requests[slot].number < requests[other].number)
            {
                best = Some(slot);
            }
        }
        best
    }
}

/// Messages that wait for a receive, each with a `T`.
pub(super) struct Waiting<T> {
    messages: Slab<(Envelope, T)>,
    indexes: [Chains; SHAPES],
}

impl<T> Waiting<T> {
    pub fn new(reserve: usize) -> Self {
        let indexes = std::array::from_fn(|_| Chains::new(reserve));
        Waiting { messages: Slab::with_capacity(reserve), indexes }
    }

    pub fn push(&mut self, envelope: Envelope, body: T) -> usize {
        let slot = self.messages.insert((envelope, body));
        for (shape, chains) in self.indexes.iter_mut().enumerate() {
            chains.push(slot, Pattern::accepting(&envelope, shape).hash());
        }
        slot
    }

    /// The place of the oldest message that fits `pattern` .
    #[inline(always)]
    pub fn find(&self, pattern: &Pattern) -> Option<usize> {
        if self.messages.is_empty() { None } else { self.search(*pattern) }
    }

    #[inline(never)]
    fn search(&self, pattern: Pattern) -> Option<usize> {
        self.indexes[pattern.shape()]
            .candidates(pattern.hash())
            .find(|&slot| pattern.accepts(&self.messages[slot].0))
    }

    pub fn get(&self, slot: usize) -> &(Envelope, T) {
        &self.messages[slot]
    }

    pub fn remove(&mut self, slot: usize) -> (Envelope, T) {
        self.indexes.iter_mut().for_each(|chains| chains.remove(slot));
        self.messages.remove(slot)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn slots(&self) -> Vec<usize> {
        self.messages.iter().map(|(slot, _)| slot).collect()
    }
}
