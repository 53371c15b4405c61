//! The frames of calls. The head's `word` is the transaction id, which the caller chooses.
//!
//! Every call ends with one `Reply`, `ReplyRts` or `Failure`: even a call that was cancelled or
//! wants no answer. That is what frees its place in the caller's window.

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::frame::{EAGER_MAX, Frame, Outgoing, RPC, words};
use super::transfer::Rts;

const REQUEST: u8 = RPC;
const REQUEST_RTS: u8 = 65;
const CANCEL: u8 = 66;
const REPLY: u8 = 67;
const REPLY_RTS: u8 = 68;
const FAILURE: u8 = 69;

/// A request's flags. Each but the first adds words after the procedure, in this order.
const ONE_WAY: u32 = 1;
const TIMED: u32 = 2;
const HAS_BULK: u32 = 4;
const IS_PART: u32 = 8;
/// With either of the last two: the bulk may be written; the part is written.
const WRITES: u32 = 16;

/// The bytes of a long request that its handler sees first.
pub(crate) const FIRST: usize = 256;

/// What a request says besides its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    /// For a part, the id of the call whose bulk it is of.
    pub procedure: u64,
    pub is_one_way: bool,
    pub timing: Option<Timing>,
    pub bulk: BulkUse,
}

/// When a request left, by its caller's clock, and how long that then meant to wait. In nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timing {
    pub sent_at: u64,
    pub timeout: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BulkUse {
    None,
    /// The caller offers so many bytes of its memory, to be read or else to be written.
    Offer {
        len: u64,
        is_writable: bool,
    },
    /// The callee asks for such bytes, and gets them as the reply. Or it sends them as the request.
    Part {
        offset: u64,
        len: u64,
        is_write: bool,
    },
}

impl Terms {
    #[inline(always)]
    fn frame<'a>(self, kind: u8, id: u64, payload: &'a [u8]) -> Outgoing<'a> {
        match self {
            Terms { procedure, is_one_way, timing: None, bulk: BulkUse::None } => {
                Outgoing::new(kind, is_one_way.into(), id, &[procedure], payload)
            }
            _ => self.longer_frame(kind, id, payload),
        }
    }

    fn longer_frame<'a>(self, kind: u8, id: u64, payload: &'a [u8]) -> Outgoing<'a> {
        let (mut flags, mut words) = (u32::from(self.is_one_way), ArrayVec::<u64, 5>::new());
        words.push(self.procedure);
        if let Some(Timing { sent_at, timeout }) = self.timing {
            flags |= TIMED;
            words.extend([sent_at, timeout]);
        }
        match self.bulk {
            BulkUse::None => {}
            BulkUse::Offer { len, is_writable } => {
                flags |= HAS_BULK | (WRITES * u32::from(is_writable));
                words.push(len);
            }
            BulkUse::Part { offset, len, is_write } => {
                flags |= IS_PART | (WRITES * u32::from(is_write));
                words.extend([offset, len]);
            }
        }
        Outgoing::new(kind, flags, id, &words, payload)
    }

    #[inline(always)]
    fn parse(flags: u32, body: &[u8]) -> Option<(Terms, &[u8])> {
        let ([procedure], mut rest) = words(body)?;
        let (is_one_way, writes) = (flags & ONE_WAY != 0, flags & WRITES != 0);
        let mut terms = Terms { procedure, is_one_way, timing: None, bulk: BulkUse::None };
        if flags & TIMED != 0 {
            let ([sent_at, timeout], after) = words(rest)?;
            (terms.timing, rest) = (Some(Timing { sent_at, timeout }), after);
        }
        if flags & HAS_BULK != 0 {
            let ([len], after) = words(rest)?;
            (terms.bulk, rest) = (BulkUse::Offer { len, is_writable: writes }, after);
        } else if flags & IS_PART != 0 {
            let ([offset, len], after) = words(rest)?;
            (terms.bulk, rest) = (BulkUse::Part { offset, len, is_write: writes }, after);
        }
        Some((terms, rest))
    }

    /// Has `send` send the frame of a long request that starts with `first`.
    pub fn with_rts<T>(
        self,
        id: u64,
        (rts, first): (Rts, &[u8; FIRST]),
        send: impl FnOnce(&Outgoing<'_>) -> T,
    ) -> T {
        let (words, mut payload) =
            (rts.to_words().map(u64::to_le), ArrayVec::<u8, { 40 + FIRST }>::new());
        payload.extend(words.as_bytes().iter().chain(first).copied());
        send(&self.frame(REQUEST_RTS, id, &payload))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// With an RTS, the bytes are only the first, for the handler to see. That one is sent by
    /// [`Terms::with_rts`].
    Request(Terms, Option<Rts>, &'a [u8]),
    /// The caller has given up.
    Cancel,
    Reply(&'a [u8]),
    ReplyRts(Rts),
    /// `protocol::rpc::names` says what the numbers mean.
    Failure {
        kind: u32,
        code: u64,
    },
}

impl<'a> Body<'a> {
    #[inline(always)]
    pub fn encode(self, id: u64) -> Outgoing<'a> {
        match self {
            Body::Request(terms, _, bytes) => terms.frame(REQUEST, id, bytes),
            Body::Cancel => Outgoing::new(CANCEL, 0, id, &[], &[]),
            Body::Reply(bytes) => Outgoing::new(REPLY, 0, id, &[], bytes),
            Body::ReplyRts(rts) => Outgoing::new(REPLY_RTS, 0, id, &rts.to_words(), &[]),
            Body::Failure { kind, code } => Outgoing::new(FAILURE, kind, id, &[code], &[]),
        }
    }

    /// The transaction id and the body. `None` if it is malformed, or another layer's.
    #[inline(always)]
    pub fn parse(Frame { head, body }: Frame<'a>) -> Option<(u64, Body<'a>)> {
        let short = |bytes: &'a [u8]| (bytes.len() <= EAGER_MAX).then_some(bytes);
        let body = match head.kind() {
            REQUEST => {
                let (terms, bytes) = Terms::parse(head.context(), body)?;
                Body::Request(terms, None, short(bytes)?)
            }
            REQUEST_RTS => {
                let (terms, rest) = Terms::parse(head.context(), body)?;
                let (rts, first) =
                    Rts::parse(rest).filter(|(rts, first)| first.len() <= rts.len)?;
                Body::Request(terms, Some(rts), short(first)?)
            }
            CANCEL => Body::Cancel,
            REPLY => Body::Reply(short(body)?),
            REPLY_RTS => Body::ReplyRts(Rts::parse(body)?.0),
            FAILURE => Body::Failure { kind: head.context(), code: words::<1>(body)?.0[0] },
            _ => return None,
        };
        Some((head.word(), body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::transfer::{Epoch, RdmaOffer, RdmaProtocol, TransferId};

    #[test]
    fn every_frame_reads_back() {
        let (procedure, bytes) = (0x0807_0605_0403_0201, &[9, 8][..]);
        let rts = Rts {
            send: TransferId(2),
            len: 5 << 30,
            slot: None,
            wants_fin: false,
            is_optimistic: false,
            rdma: Some(RdmaOffer {
                protocol: RdmaProtocol::ReadAllButLast,
                epoch: Epoch(7),
                address: 8 << 40,
                key: u32::MAX,
            }),
        };
        let plain = Terms { procedure, is_one_way: true, timing: None, bulk: BulkUse::None };
        let timed = Terms { timing: Some(Timing { sent_at: 3, timeout: 4 }), ..plain };
        let offer = Terms { bulk: BulkUse::Offer { len: 5 << 40, is_writable: true }, ..timed };
        let part = Terms { bulk: BulkUse::Part { offset: 6, len: 7, is_write: false }, ..timed };
        let record = offer.with_rts(1, (rts, &[7; FIRST]), |frame| frame.to_vec());
        let long = Body::Request(offer, Some(rts), &[7; FIRST]);
        assert_eq!(Frame::lone(&record).and_then(Body::parse), Some((1, long)));
        for body in [
            Body::Request(plain, None, bytes),
            Body::Request(timed, None, bytes),
            Body::Request(offer, None, bytes),
            Body::Request(part, None, bytes),
            Body::Cancel,
            Body::Reply(bytes),
            Body::ReplyRts(rts),
            Body::Failure { kind: 3, code: 4 },
        ] {
            let record = body.encode(u64::MAX - 1).to_vec();
            assert_eq!(Frame::lone(&record).and_then(Body::parse), Some((u64::MAX - 1, body)));
        }
    }
}
