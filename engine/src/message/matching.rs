//! Which receive gets which message, in constant time however many of either are waiting.
//!
//! A receive's pattern has one of four shapes: with or without a source, with or without a tag.
//! A posted receive is indexed under its pattern, and a message looks under the four that fit it
//! and takes the receive that was posted first. A waiting message is indexed under all four, so
//! that any receive finds the oldest that fits in one look.

use slab::Slab;

use super::requests::{Requests, State};
use crate::memory::Chains;
use crate::names::Peer;
use crate::wire::frame::Label;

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

    #[inline]
    pub fn accepts(&self, envelope: &Envelope) -> bool {
        Pattern::accepting(envelope, self.shape()) == *self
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
    indexes: [Chains; SHAPES],
    /// A bit for each shape of which there is a receive.
    shapes: u8,
}

impl Posted {
    pub fn new(reserve: usize) -> Posted {
        Posted { indexes: std::array::from_fn(|_| Chains::new(reserve)), shapes: 0 }
    }

    #[inline]
    pub fn push(&mut self, slot: usize, pattern: &Pattern) {
        self.indexes[pattern.shape()].push(slot, pattern.hash());
        self.shapes |= 1 << pattern.shape();
    }

    #[inline]
    pub fn remove(&mut self, slot: usize, shape: usize) {
        self.indexes[shape].remove(slot);
        self.shapes &= !(u8::from(self.indexes[shape].is_empty()) << shape);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shapes == 0
    }

    /// The place and shape of the first-posted receive that accepts the message.
    #[inline]
    pub fn find(&self, envelope: &Envelope, requests: &Requests) -> Option<(usize, usize)> {
        let (mut best, mut shapes) = (None::<(usize, usize)>, self.shapes);
        while shapes != 0 {
            let shape = shapes.trailing_zeros() as usize % SHAPES;
            shapes &= shapes - 1;
            let wanted = Pattern::accepting(envelope, shape);
            let accepts =
                |&slot: &usize| matches!(&requests[slot].state, State::Posted(p) if *p == wanted);
            if let Some(slot) = self.indexes[shape].candidates(wanted.hash()).find(accepts)
                && best.is_none_or(|(other, _)| requests[slot].number < requests[other].number)
            {
                best = Some((slot, shape));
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

    pub fn push(&mut self, envelope: Envelope, body: T) {
        let slot = self.messages.insert((envelope, body));
        for (shape, chains) in self.indexes.iter_mut().enumerate() {
            chains.push(slot, Pattern::accepting(&envelope, shape).hash());
        }
    }

    /// The place of the oldest message that fits `pattern` and passes `test`.
    #[inline]
    pub fn find(&self, pattern: &Pattern, test: impl Fn(&T) -> bool) -> Option<usize> {
        if self.messages.is_empty() {
            return None;
        }
        self.indexes[pattern.shape()].candidates(pattern.hash()).find(|&slot| {
            let (envelope, body) = &self.messages[slot];
            pattern.accepts(envelope) && test(body)
        })
    }

    pub fn get(&self, slot: usize) -> &(Envelope, T) {
        &self.messages[slot]
    }

    pub fn remove(&mut self, slot: usize) -> (Envelope, T) {
        self.indexes.iter_mut().for_each(|chains| chains.remove(slot));
        self.messages.remove(slot)
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn slots(&self) -> Vec<usize> {
        self.messages.iter().map(|(slot, _)| slot).collect()
    }
}
