//! The frames of calls. The head's `word` is the transaction id, which the caller chooses.
//!
//! ```text
//!   short                       long
//!   Request ─────▶              Offer ──────▶            with its first bytes
//!           ◀───── Reply                ◀────── Accept   once the handler has seen them
//!                               Piece ... ──▶
//!                                       ◀────── ReplyOffer, and likewise the other way
//! ```
//!
//! Every call ends with one `Failure` or one `Reply`, which is empty after pieces: even a call that
//! was cancelled or wants no answer. That is what frees its place in the caller's window.

use super::frame::{EAGER_MAX, Head};

pub(super) const FIRST_KIND: u8 = REQUEST;
const REQUEST: u8 = 64;
const OFFER: u8 = 65;
const ACCEPT: u8 = 66;
const PIECE: u8 = 67;
const CANCEL: u8 = 68;
const REPLY: u8 = 69;
const REPLY_OFFER: u8 = 70;
const REPLY_ACCEPT: u8 = 71;
const REPLY_PIECE: u8 = 72;
const FAILURE: u8 = 73;

/// A frame whose body has not been looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw<'a> {
    pub(super) kind: u8,
    pub(super) context: u32,
    pub id: u64,
    pub(super) body: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    Request {
        procedure: u64,
        is_one_way: bool,
        bytes: &'a [u8],
    },
    Offer {
        procedure: u64,
        is_one_way: bool,
        len: u64,
        head: &'a [u8],
    },
    Accept,
    Piece(&'a [u8]),
    /// The caller has given up, or refuses the reply.
    Cancel,
    Reply(&'a [u8]),
    ReplyOffer(u64),
    ReplyAccept,
    ReplyPiece(&'a [u8]),
    /// `calls::names` says what the numbers mean.
    Failure {
        kind: u32,
        code: u64,
    },
}

/// A frame as it is sent: its head, up to two words, and bytes.
pub(crate) struct Encoded<'a> {
    pub head: Head,
    words: [[u8; 8]; 2],
    count: usize,
    pub bytes: &'a [u8],
}

impl Encoded<'_> {
    #[inline(always)]
    pub fn words(&self) -> &[u8] {
        self.words[..self.count].as_flattened()
    }
}

impl<'a> Body<'a> {
    #[inline(always)]
    pub fn encode(self, id: u64) -> Encoded<'a> {
        let (kind, context, (words, count), bytes): (_, _, _, &[u8]) = match self {
            Body::Request { procedure, is_one_way, bytes } => {
                (REQUEST, is_one_way.into(), ([procedure, 0], 1), bytes)
            }
            Body::Offer { procedure, is_one_way, len, head } => {
                (OFFER, is_one_way.into(), ([procedure, len], 2), head)
            }
            Body::Accept => (ACCEPT, 0, ([0; 2], 0), &[]),
            Body::Piece(bytes) => (PIECE, 0, ([0; 2], 0), bytes),
            Body::Cancel => (CANCEL, 0, ([0; 2], 0), &[]),
            Body::Reply(bytes) => (REPLY, 0, ([0; 2], 0), bytes),
            Body::ReplyOffer(len) => (REPLY_OFFER, 0, ([len, 0], 1), &[]),
            Body::ReplyAccept => (REPLY_ACCEPT, 0, ([0; 2], 0), &[]),
            Body::ReplyPiece(bytes) => (REPLY_PIECE, 0, ([0; 2], 0), bytes),
            Body::Failure { kind, code } => (FAILURE, kind, ([code, 0], 1), &[]),
        };
        let head = Head::new(kind, 8 * count + bytes.len(), context, id);
        Encoded { head, words: words.map(u64::to_le_bytes), count, bytes }
    }
}

/// Whether a record holds frames of calls and nothing else, as a guest's must.
#[inline(never)]
pub(crate) fn are_calls(mut record: &[u8]) -> bool {
    while let Some((head, rest)) = Head::parse(record).filter(|(head, _)| head.kind() >= FIRST_KIND)
        && let Some(next) = rest.get(head.body_len()..)
    {
        record = next;
    }
    record.is_empty()
}

impl<'a> Raw<'a> {
    /// The frame of a record that holds one of these and nothing else.
    #[inline(always)]
    pub fn lone(record: &'a [u8]) -> Option<Raw<'a>> {
        let (head, body) = Head::parse(record)?;
        let (kind, label) = (head.kind(), head.label());
        let raw = Raw { kind, context: label.context, id: label.tag, body };
        (kind >= FIRST_KIND && head.body_len() == body.len()).then_some(raw)
    }

    /// `None` if it is malformed.
    #[inline(always)]
    pub fn parse(self) -> Option<Body<'a>> {
        let word = |bytes: &'a [u8]| {
            bytes.split_first_chunk().map(|(word, rest)| (u64::from_le_bytes(*word), rest))
        };
        let short = |bytes: &'a [u8]| (bytes.len() <= EAGER_MAX).then_some(bytes);
        let (Raw { body, .. }, is_one_way) = (self, self.context & 1 != 0);
        Some(match self.kind {
            REQUEST => {
                let (procedure, bytes) = word(body)?;
                Body::Request { procedure, is_one_way, bytes: short(bytes)? }
            }
            OFFER => {
                let (procedure, rest) = word(body)?;
                let (len, head) = word(rest).filter(|(len, head)| head.len() as u64 <= *len)?;
                Body::Offer { procedure, is_one_way, len, head: short(head)? }
            }
            ACCEPT => Body::Accept,
            PIECE => Body::Piece(body),
            CANCEL => Body::Cancel,
            REPLY => Body::Reply(short(body)?),
            REPLY_OFFER => Body::ReplyOffer(word(body)?.0),
            REPLY_ACCEPT => Body::ReplyAccept,
            REPLY_PIECE => Body::ReplyPiece(body),
            FAILURE => Body::Failure { kind: self.context, code: word(body)?.0 },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_reads_back() {
        let (procedure, bytes) = (0x0807_0605_0403_0201, &[9, 8][..]);
        for body in [
            Body::Request { procedure, is_one_way: true, bytes },
            Body::Offer { procedure, is_one_way: false, len: 5 << 30, head: bytes },
            Body::Accept,
            Body::Piece(bytes),
            Body::Cancel,
            Body::Reply(bytes),
            Body::ReplyOffer(7),
            Body::ReplyAccept,
            Body::ReplyPiece(bytes),
            Body::Failure { kind: 3, code: 4 },
        ] {
            let frame = body.encode(u64::MAX - 1);
            let record = [&frame.head.to_bytes()[..], frame.words(), frame.bytes].concat();
            let eager = Head::eager(Default::default(), 0).to_bytes();
            assert!(are_calls(&record.repeat(2)) && !are_calls(&[&record[..], &eager].concat()));
            let raw = Raw::lone(&record).unwrap();
            assert_eq!((raw.id, raw.parse()), (u64::MAX - 1, Some(body)));
        }
    }
}
