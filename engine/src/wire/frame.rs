//! Frames: what the protocols send. A datagram or a ring record holds one or many.
//!
//! ```text
//! 0      1          4         8      16
//! | kind | body len | context | word | body
//! ```
//!
//! The kind says which layer reads the rest: [`transfer`](super::transfer),
//! [`tagged`](super::tagged), [`collective`](super::collective), [`rma`](super::rma) or
//! [`rpc`](super::rpc).

pub(crate) const HEAD: usize = 16;
/// The longest message that travels in one frame, the same on every transport so that a program
/// which does not deadlock on one does not on another.
pub(crate) const EAGER_MAX: usize = 8192;
/// The most that a protocol puts in a body ahead of such a message.
pub(crate) const MAX_PREFIX: usize = 48;
/// The longest frame that is spread over datagrams.
pub(crate) const MAX_FRAME: usize = HEAD + MAX_PREFIX + EAGER_MAX;

/// The first kind of each layer after that of transfers.
pub(super) const TAGGED: u8 = 16;
pub(super) const COLLECTIVE: u8 = 32;
pub(super) const RMA: u8 = 48;
pub(super) const RPC: u8 = 64;

/// In the kind of a tagged message: its body starts with a group's id; with immediate data.
pub(super) const IN_GROUP: u8 = 4;
pub(super) const WITH_DATA: u8 = 8;

/// Who reads a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layer {
    Transfer,
    Tagged,
    Collective,
    Rma,
    Rpc,
}

/// A frame's first 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head([u64; 2]);

impl Head {
    #[inline(always)]
    pub(super) fn new(kind: u8, body_len: usize, context: u32, word: u64) -> Head {
        debug_assert!(body_len < 1 << 24);
        Head([u64::from(kind) | (body_len as u64) << 8 | u64::from(context) << 32, word])
    }

    #[inline(always)]
    pub(super) fn kind(self) -> u8 {
        self.0[0] as u8
    }

    #[inline(always)]
    pub(super) fn context(self) -> u32 {
        (self.0[0] >> 32) as u32
    }

    #[inline(always)]
    pub(super) fn word(self) -> u64 {
        self.0[1]
    }

    #[inline(always)]
    pub fn body_len(self) -> usize {
        (self.0[0] as u32 >> 8) as usize
    }

    #[inline(always)]
    pub fn layer(self) -> Layer {
        match self.kind() {
            ..TAGGED => Layer::Transfer,
            TAGGED..COLLECTIVE => Layer::Tagged,
            COLLECTIVE..RMA => Layer::Collective,
            RMA..RPC => Layer::Rma,
            RPC.. => Layer::Rpc,
        }
    }

    /// Whether it is a whole tagged message, whose arrival only the transport can vouch for.
    #[inline(always)]
    pub fn is_eager(self) -> bool {
        self.kind() & !(IN_GROUP | WITH_DATA) == TAGGED
    }

    #[inline(always)]
    pub fn to_bytes(self) -> [u8; HEAD] {
        (u128::from(self.0[0]) | u128::from(self.0[1]) << 64).to_le_bytes()
    }
}

/// A frame whose body has not been looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub head: Head,
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Splits a record's first frame from the rest. `None` if it is cut short.
    #[inline(always)]
    pub fn split(record: &'a [u8]) -> Option<(Frame<'a>, &'a [u8])> {
        let (head, rest) = record.split_first_chunk::<HEAD>()?;
        let both = u128::from_le_bytes(*head);
        let head = Head([both as u64, (both >> 64) as u64]);
        rest.split_at_checked(head.body_len()).map(|(body, rest)| (Frame { head, body }, rest))
    }

    /// The frame of a record that holds no other.
    #[inline(always)]
    pub fn lone(record: &'a [u8]) -> Option<Frame<'a>> {
        Frame::split(record).filter(|(_, rest)| rest.is_empty()).map(|(frame, _)| frame)
    }
}

/// A frame that is ready to be sent. Its body is a few bytes of the protocol's, and then payload.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub head: Head,
    prefix: [u8; MAX_PREFIX],
    prefix_len: usize,
    pub payload: &'a [u8],
}

impl<'a> Outgoing<'a> {
    /// A frame whose body is all payload.
    #[inline(always)]
    pub fn whole(head: Head, payload: &'a [u8]) -> Self {
        Outgoing { head, prefix: [0; MAX_PREFIX], prefix_len: 0, payload }
    }

    #[inline(always)]
    pub(super) fn new(kind: u8, context: u32, word: u64, words: &[u64], payload: &'a [u8]) -> Self {
        let (mut prefix, prefix_len) = ([0; MAX_PREFIX], size_of_val(words));
        for (place, word) in prefix.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_le_bytes();
        }
        let head = Head::new(kind, prefix_len + payload.len(), context, word);
        Outgoing { head, prefix, prefix_len, payload }
    }

    /// Adds a word to the prefix.
    #[inline(always)]
    pub(super) fn with_word(mut self, word: u64) -> Self {
        self.prefix[self.prefix_len..][..8].copy_from_slice(&word.to_le_bytes());
        self.prefix_len += 8;
        let (head, len) = (self.head, self.len() - HEAD);
        Outgoing { head: Head::new(head.kind(), len, head.context(), head.word()), ..self }
    }

    /// The frame's length, with its head.
    #[inline(always)]
    pub fn len(&self) -> usize {
        HEAD + self.prefix_len + self.payload.len()
    }

    #[inline(always)]
    pub fn prefix(&self) -> &[u8] {
        &self.prefix[..self.prefix_len]
    }

    #[cfg(test)]
    pub fn to_vec(self) -> Vec<u8> {
        [&self.head.to_bytes(), self.prefix(), self.payload].concat()
    }
}

/// Splits `N` words from the front of a body.
#[inline(always)]
pub(super) fn words<const N: usize>(body: &[u8]) -> Option<([u64; N], &[u8])> {
    let (front, rest) = body.split_at_checked(8 * N)?;
    Some((std::array::from_fn(|at| u64::from_le_bytes(front.as_chunks().0[at])), rest))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{collective, rma, rpc, tagged, transfer};

    #[test]
    fn the_layout_is_the_documented_one() {
        let head = Head::new(16, 0x0102, 0x0403_0201, 0x0c0b_0a09_0807_0605);
        assert_eq!(head.to_bytes(), [16, 2, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    }

    #[test]
    fn fuzz_records_of_every_layer() {
        let is_sound = |mut record: &[u8]| {
            while let Some((frame, rest)) = Frame::split(record) {
                let parses = match frame.head.layer() {
                    Layer::Transfer => transfer::Body::parse(frame).is_some(),
                    Layer::Tagged => tagged::Body::parse(frame).is_some(),
                    Layer::Collective => collective::Body::parse(frame).is_some(),
                    Layer::Rma => rma::Body::parse(frame).is_some(),
                    Layer::Rpc => rpc::Body::parse(frame).is_some(),
                };
                if !parses {
                    return false;
                }
                record = rest;
            }
            record.is_empty()
        };
        let kinds = (1..=14).chain(16..=26).chain(32..=40).chain(48..=59).chain(64..=69);
        let frame = |kind| Outgoing::new(kind, 1, 2, &[0; 6], &[0; 24]).to_vec().repeat(2);
        let rpc_rts = |kind| Outgoing::new(kind, 1, 2, &[0, 0, 9, 0, 0, 0], &[0; 9]).to_vec();
        let samples = kinds.map(|kind| if kind == 65 { rpc_rts(kind) } else { frame(kind) });
        crate::tests::fuzz::fuzz(&Vec::from_iter(samples), 5.0, is_sound);
    }
}
