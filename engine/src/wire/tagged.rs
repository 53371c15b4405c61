//! The frames of tagged messages.

use super::frame::{EAGER_MAX, Frame, Head, Outgoing, TAGGED};
use super::transfer::{Rts, TransferId};

const EAGER: u8 = TAGGED;
const RTS: u8 = 17;
const WITHDRAW: u8 = 18;
const STALLED: u8 = 19;
const DEMAND: u8 = 20;
const PING: u8 = 21;
const PONG: u8 = 22;

/// What a message is matched by, besides its sender. Contexts keep separate users of one core
/// from seeing each other's tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub context: u32,
    pub tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// A whole message.
    Eager(Label, &'a [u8]),
    Rts(Label, Rts),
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
    /// The head of an `Eager` frame whose bytes are written later.
    #[inline(always)]
    pub fn eager_head(label: Label, len: usize) -> Head {
        Head::new(EAGER, len, label.context, label.tag)
    }

    #[inline(always)]
    pub fn encode(self) -> Outgoing<'a> {
        let plain = |kind, word| Outgoing::new(kind, 0, word, &[], &[]);
        match self {
            Body::Eager(label, bytes) => Outgoing::new(EAGER, label.context, label.tag, &[], bytes),
            Body::Rts(label, rts) => {
                Outgoing::new(RTS, label.context, label.tag, &rts.to_words(), &[])
            }
            Body::Withdraw(send) => plain(WITHDRAW, send.0),
            Body::Stalled { limit } => plain(STALLED, limit),
            Body::Demand => plain(DEMAND, 0),
            Body::Ping(number) => plain(PING, number),
            Body::Pong(number) => plain(PONG, number),
        }
    }

    /// The message in a frame, if that is an eager one.
    #[inline(always)]
    pub fn eager(Frame { head, body }: Frame<'a>) -> Option<(Label, &'a [u8])> {
        let label = Label { context: head.context(), tag: head.word() };
        (head.is_eager() && body.len() <= EAGER_MAX).then_some((label, body))
    }

    /// `None` if it is malformed.
    #[inline]
    pub fn parse(frame: Frame<'a>) -> Option<Body<'a>> {
        let (context, word) = (frame.head.context(), frame.head.word());
        Some(match frame.head.kind() {
            RTS => Body::Rts(Label { context, tag: word }, Rts::parse(frame.body)?.0),
            WITHDRAW => Body::Withdraw(TransferId(word)),
            STALLED => Body::Stalled { limit: word },
            DEMAND => Body::Demand,
            PING => Body::Ping(word),
            PONG => Body::Pong(word),
            _ => return Body::eager(frame).map(|(label, bytes)| Body::Eager(label, bytes)),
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
            Body::Eager(label, &[9, 8]),
            Body::Rts(label, Rts { send, len: 5 << 30, slot, wants_fin: true }),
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
