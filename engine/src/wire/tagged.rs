//! The frames of tagged messages.

use super::frame::{EAGER_MAX, Frame, Head, IN_GROUP, Outgoing, TAGGED, WITH_DATA, words};
use super::transfer::{Rts, TransferId};

const EAGER: u8 = TAGGED;
const RTS: u8 = 17;
const WITHDRAW: u8 = 18;
const STALLED: u8 = 19;
const DEMAND: u8 = 22;
const PING: u8 = 23;
const PONG: u8 = 26;
const EAGER_IN_GROUP: u8 = EAGER | IN_GROUP;
const RTS_IN_GROUP: u8 = RTS | IN_GROUP;
const EAGER_WITH_DATA: u8 = EAGER | WITH_DATA;
const RTS_WITH_DATA: u8 = RTS | WITH_DATA;

/// The context of the whole job's messages, which is also the id of its group.
pub(crate) const JOB: u64 = 0;

/// Receives for any source in this context are a binding's own, and leave a peer's loss for the program's to report.
pub(crate) const BACKGROUND: u32 = u32::MAX;

/// What a message is matched by, besides its sender. Contexts keep separate users of one core
/// from seeing each other's tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    /// One of 32 bits is open to the whole job, and fits a frame's head. Any other is a group's id.
    pub context: u64,
    pub tag: u64,
}

impl Label {
    /// The id of the group whose members use this context.
    #[inline(always)]
    pub fn group(self) -> u64 {
        if self.context >> 32 == 0 { JOB } else { self.context }
    }

    /// The flag in a message's kind, and the word that its body then starts with. A message
    /// within a group has no immediate data.
    #[inline(always)]
    fn extension(self, data: Option<u64>) -> Option<(u8, u64)> {
        match self.group() {
            JOB => data.map(|data| (WITH_DATA, data)),
            group => Some((IN_GROUP, group)),
        }
    }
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
    /// The head of an `Eager` frame whose body is written later: any word that is returned, and
    /// `len` bytes.
    #[inline(always)]
    pub fn eager_head(label: Label, data: Option<u64>, len: usize) -> (Head, Option<u64>) {
        let head = |kind, len| Head::new(kind, len, label.context as u32, label.tag);
        match label.extension(data) {
            None => (head(EAGER, len), None),
            Some((flag, word)) => (head(EAGER | flag, size_of::<u64>() + len), Some(word)),
        }
    }

    #[inline(always)]
    pub fn encode(self) -> Outgoing<'a> {
        let plain = |kind, word| Outgoing::new(kind, 0, word, &[], &[]);
        match self {
            Body::Eager(label @ Label { context, tag }, data, bytes) => match label.extension(data)
            {
                None => Outgoing::new(EAGER, context as u32, tag, &[], bytes),
                Some((flag, word)) => {
                    Outgoing::new(EAGER | flag, context as u32, tag, &[word], bytes)
                }
            },
            Body::Rts(label @ Label { context, tag }, data, rts) => {
                let (flag, words) = match label.extension(data) {
                    None => (0, &rts.behind(0)[1..]),
                    Some((flag, word)) => (flag, &rts.behind(word)[..]),
                };
                Outgoing::new(RTS | flag, context as u32, tag, words, &[])
            }
            Body::Withdraw(send) => plain(WITHDRAW, send.0),
            Body::Stalled { limit } => plain(STALLED, limit),
            Body::Demand => plain(DEMAND, 0),
            Body::Ping(number) => plain(PING, number),
            Body::Pong(number) => plain(PONG, number),
        }
    }

    /// The message in a frame and its immediate data, if it is an eager one.
    #[inline(always)]
    pub fn eager(Frame { head, body }: Frame<'a>) -> Option<(Label, Option<u64>, &'a [u8])> {
        let (context, data, bytes) = match head.kind() {
            EAGER => (head.context().into(), None, body),
            EAGER_IN_GROUP => words(body).map(|([context], bytes)| (context, None, bytes))?,
            EAGER_WITH_DATA => {
                words(body).map(|([data], bytes)| (head.context().into(), Some(data), bytes))?
            }
            _ => return None,
        };
        (bytes.len() <= EAGER_MAX).then_some((Label { context, tag: head.word() }, data, bytes))
    }

    /// `None` if it is malformed.
    #[inline]
    pub fn parse(frame: Frame<'a>) -> Option<Body<'a>> {
        let (context, word) = (frame.head.context().into(), frame.head.word());
        let label = Label { context, tag: word };
        Some(match frame.head.kind() {
            RTS => Body::Rts(label, None, Rts::parse(frame.body)?.0),
            RTS_IN_GROUP => {
                let ([context], rts) = words(frame.body)?;
                Body::Rts(Label { context, ..label }, None, Rts::parse(rts)?.0)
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
            _ => {
                return Body::eager(frame)
                    .map(|(label, data, bytes)| Body::Eager(label, data, bytes));
            }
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
        let in_group = Label { context: u64::MAX - 1, tag: 3 };
        for body in [
            Body::Eager(in_group, None, &[9, 8]),
            Body::Rts(
                in_group,
                None,
                Rts { send, len: 0, slot, wants_fin: true, is_optimistic: false, rdma: None },
            ),
            Body::Eager(label, None, &[9, 8]),
            Body::Eager(label, Some(0), &[]),
            Body::Rts(
                label,
                None,
                Rts { send, len: 5 << 30, slot, wants_fin: true, is_optimistic: true, rdma: None },
            ),
            Body::Rts(
                label,
                Some(u64::MAX),
                Rts {
                    send,
                    len: 9,
                    slot: None,
                    wants_fin: false,
                    is_optimistic: false,
                    rdma: None,
                },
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
