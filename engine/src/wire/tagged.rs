//! The frames of tagged messages.

use super::frame::{EAGER_MAX, Frame, Head, Outgoing, TAGGED, WITH_DATA, words};
use super::transfer::{Rts, TransferId};

const EAGER: u8 = TAGGED;
const RTS: u8 = 17;
const WITHDRAW: u8 = 18;
const STALLED: u8 = 19;
const DEMAND: u8 = 20;
const PING: u8 = 21;
const PONG: u8 = 22;
const EAGER_WITH_DATA: u8 = EAGER | WITH_DATA;
const RTS_WITH_DATA: u8 = RTS | WITH_DATA;

/// What a message is matched by, besides its sender. Contexts keep separate users of one core
/// from seeing each other's tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub context: u32,
    pub tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// A whole message. It and an RTS may have immediate data.
    Eager(Label, Option<u64>, &'a [u8]),
    Rts(Label, Option<u64>, Rts),
    /// The sender asks for an RTS back.
    Withdraw(TransferId),
    /// Sends wait at the sender, which has used its credit up to `limit`, or every RTS.
    Stalled {
        limit: u64,
    },
    /// A receive may be waiting for one of those: send an RTS for each, until there is more credit.
    Demand,
    /// Each with a number that means something to the core that pings.
    Ping(u64),
    Pong(u64),
}

impl<'a> Body<'a> {
    /// The head of an `Eager` frame whose body is written later: any immediate data, and `len` bytes.
    #[inline(always)]
    pub fn eager_head(label: Label, has_data: bool, len: usize) -> Head {
        let (kind, len) =
            if has_data { (EAGER_WITH_DATA, size_of::<u64>() + len) } else { (EAGER, len) };
        Head::new(kind, len, label.context, label.tag)
    }

    #[inline(always)]
    pub fn encode(self) -> Outgoing<'a> {
        let plain = |kind, word| Outgoing::new(kind, 0, word, &[], &[]);
        match self {
            Body::Eager(Label { context, tag }, None, bytes) => {
                Outgoing::new(EAGER, context, tag, &[], bytes)
            }
            Body::Eager(Label { context, tag }, Some(data), bytes) => {
                Outgoing::new(EAGER_WITH_DATA, context, tag, &[data], bytes)
            }
            Body::Rts(Label { context, tag }, None, rts) => {
                Outgoing::new(RTS, context, tag, &rts.to_words(), &[])
            }
            Body::Rts(Label { context, tag }, Some(data), rts) => {
                let [send, len, slot] = rts.to_words();
                Outgoing::new(RTS_WITH_DATA, context, tag, &[data, send, len, slot], &[])
            }
            Body::Withdraw(send) => plain(WITHDRAW, send.0),
            Body::Stalled { limit } => plain(STALLED, limit),
            Body::Demand => plain(DEMAND, 0),
            Body::Ping(number) => plain(PING, number),
            Body::Pong(number) => plain(PONG, number),
        }
    }

    /// The message in a frame, if that is an eager one with no immediate data.
    #[inline(always)]
    pub fn eager(Frame { head, body }: Frame<'a>) -> Option<(Label, &'a [u8])> {
        let label = Label { context: head.context(), tag: head.word() };
        (head.is_plain_eager() && body.len() <= EAGER_MAX).then_some((label, body))
    }

    /// `None` if it is malformed.
    #[inline]
    pub fn parse(frame: Frame<'a>) -> Option<Body<'a>> {
        let (context, word) = (frame.head.context(), frame.head.word());
        let label = Label { context, tag: word };
        Some(match frame.head.kind() {
            RTS => Body::Rts(label, None, Rts::parse(frame.body)?.0),
            EAGER_WITH_DATA => {
                let ([data], bytes) = words(frame.body).filter(|body| body.1.len() <= EAGER_MAX)?;
                Body::Eager(label, Some(data), bytes)
            }
            RTS_WITH_DATA => {
                let ([data], rts) = words(frame.body)?;
                Body::Rts(label, Some(data), Rts::parse(rts)?.0)
            }
            WITHDRAW => Body::Withdraw(TransferId(word)),
            STALLED => Body::Stalled { limit: word },
            DEMAND => Body::Demand,
            PING => Body::Ping(word),
            PONG => Body::Pong(word),
            _ => return Body::eager(frame).map(|(label, bytes)| Body::Eager(label, None, bytes)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::transfer::SlotHandle;

    #[test]
    fn every_frame_reads_back() {
        let (label, send) = (Label { context: 7, tag: u64::MAX }, TransferId(1 << 40));
        let slot = Some(SlotHandle(std::num::NonZeroU32::MAX));
        for body in [
            Body::Eager(label, None, &[9, 8]),
            Body::Eager(label, Some(0), &[]),
            Body::Rts(
                label,
                None,
                Rts { send, len: 5 << 30, slot, wants_fin: true, is_optimistic: true },
            ),
            Body::Rts(
                label,
                Some(u64::MAX),
                Rts { send, len: 9, slot: None, wants_fin: false, is_optimistic: false },
            ),
            Body::Withdraw(send),
            Body::Stalled { limit: 9 },
            Body::Demand,
            Body::Ping(3),
            Body::Pong(3),
        ] {
            let record = body.encode().to_vec();
            assert_eq!(Frame::lone(&record).and_then(Body::parse), Some(body));
        }
    }
}
