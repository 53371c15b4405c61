//! What a message is matched by, and what a receive accepts.

use crate::names::Peer;
use crate::wire::tagged::Label;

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
    source: Peer,
    context: u64,
    tag: u64,
    /// The bits of the tag that need not agree.
    ignore: u64,
}

/// Whom a receive waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Senders {
    Only(Peer),
    /// Any member of the group with this id.
    AnyOf(u64),
}

impl Senders {
    pub fn peer(self) -> Option<Peer> {
        if let Senders::Only(peer) = self { Some(peer) } else { None }
    }
}

/// As the source of a pattern. Peers are numbered from 0.
const ANY_SOURCE: Peer = Peer(u32::MAX);

impl Pattern {
    #[inline]
    pub fn new(source: Option<Peer>, Label { context, tag }: Label, ignore: u64) -> Pattern {
        Pattern { source: source.unwrap_or(ANY_SOURCE), context, tag, ignore }
    }

    #[inline(always)]
    pub fn accepts(&self, Envelope { peer, label, .. }: &Envelope) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0
            && (self.source == *peer || self.source == ANY_SOURCE)
            && self.context == label.context
    }

    /// The sender and label of every message that it accepts, if it has no wildcard.
    #[inline]
    pub fn exact(&self) -> Option<Envelope> {
        let (peer, label) = self.key();
        (self.ignore == 0 && peer != ANY_SOURCE).then_some(Envelope { peer, label, len: 0 })
    }

    #[inline]
    pub fn source(&self) -> Option<Peer> {
        (self.source != ANY_SOURCE).then_some(self.source)
    }

    #[inline]
    pub fn senders(&self) -> Senders {
        self.source().map_or(Senders::AnyOf(self.key().1.group()), Senders::Only)
    }

    pub fn reports_losses(&self) -> bool {
        self.context != crate::wire::tagged::BACKGROUND.into()
    }

    /// `None` unless it accepts only one.
    pub fn tag(&self) -> Option<u64> {
        (self.ignore == 0).then_some(self.tag)
    }

    #[inline]
    pub(super) fn shape(&self) -> Shape {
        Shape { is_any_source: self.source == ANY_SOURCE, ignore: self.ignore }
    }

    /// A sender and a label that have the hash of every message that it accepts, under its shape.
    #[inline]
    pub(super) fn key(&self) -> (Peer, Label) {
        (self.source, Label { context: self.context, tag: self.tag })
    }
}

/// What a pattern leaves open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    is_any_source: bool,
    ignore: u64,
}

impl Shape {
    /// Those that compare the whole tag or none of it.
    pub const PLAIN: [Shape; 4] = [
        Shape { is_any_source: false, ignore: 0 },
        Shape { is_any_source: true, ignore: 0 },
        Shape { is_any_source: false, ignore: u64::MAX },
        Shape { is_any_source: true, ignore: u64::MAX },
    ];

    pub fn without_tag(self) -> Shape {
        Shape { ignore: u64::MAX, ..self }
    }

    /// A folded multiplication, so that tags which differ only in their high bits spread too.
    #[inline]
    pub fn hash(self, peer: Peer, Label { context, tag }: Label) -> u32 {
        let source = if self.is_any_source { ANY_SOURCE } else { peer };
        let sender = u64::from(source.0) << 32 ^ context;
        let product = u128::from(tag & !self.ignore ^ 0x243f_6a88_85a3_08d3)
            * u128::from(sender ^ 0x9e37_79b9_7f4a_7c15);
        let folded = product as u64 ^ (product >> 64) as u64;
        (folded ^ folded >> 32) as u32
    }
}
