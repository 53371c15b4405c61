//! The frames of calls. The head's `word` is the transaction id, which the caller chooses.
//!
//! Every call ends with one `Reply`, `ReplyRts` or `Failure`: even a call that was cancelled or
//! wants no answer. That is what frees its place in the caller's window.

use super::frame::{EAGER_MAX, Frame, Outgoing, RPC, words};
use super::transfer::Rts;

const REQUEST: u8 = RPC;
const REQUEST_RTS: u8 = 65;
const CANCEL: u8 = 66;
const REPLY: u8 = 67;
const REPLY_RTS: u8 = 68;
const FAILURE: u8 = 69;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    Request {
        procedure: u64,
        is_one_way: bool,
        bytes: &'a [u8],
    },
    /// A long request, with a copy of its first bytes for the handler to see.
    RequestRts {
        procedure: u64,
        is_one_way: bool,
        rts: Rts,
        first: &'a [u8],
    },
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
            Body::Request { procedure, is_one_way, bytes } => {
                Outgoing::new(REQUEST, is_one_way.into(), id, &[procedure], bytes)
            }
            Body::RequestRts { procedure, is_one_way, rts, first } => {
                Outgoing::new(REQUEST_RTS, is_one_way.into(), id, &rts.behind(procedure), first)
            }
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
        let is_one_way = head.context() & 1 != 0;
        let body = match head.kind() {
            REQUEST => {
                let ([procedure], bytes) = words(body)?;
                Body::Request { procedure, is_one_way, bytes: short(bytes)? }
            }
            REQUEST_RTS => {
                let ([procedure], rest) = words(body)?;
                let (rts, first) =
                    Rts::parse(rest).filter(|(rts, first)| first.len() <= rts.len)?;
                Body::RequestRts { procedure, is_one_way, rts, first: short(first)? }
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
        for body in [
            Body::Request { procedure, is_one_way: true, bytes },
            Body::RequestRts { procedure, is_one_way: false, rts, first: bytes },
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
