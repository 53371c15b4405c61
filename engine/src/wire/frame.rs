//! Frames: what the message layer sends. A datagram or a ring record holds one or many.
//!
//! ```text
//! 0      1          4         8      16
//! | kind | body len | context | word | body
//! ```
//!
//! The body is payload in `Eager`, `Data` and `Ahead` frames, and four more words in a control
//! frame. The frames of [collectives](super::collective) and [calls](super::rpc) have the same head.

use std::num::NonZeroU32;

use super::collective::{self, SIGNATURE, Stamp};
use super::rpc;

pub(crate) const HEAD: usize = 16;
pub(crate) const CONTROL_BODY: usize = 32;
/// The longest message that travels in one frame, the same on every fabric so that a program
/// which does not deadlock on one does not on another.
pub(crate) const EAGER_MAX: usize = 8192;
/// The longest frame that is spread over datagrams.
pub(crate) const MAX_FRAME: usize = HEAD + SIGNATURE + EAGER_MAX;

const EAGER: u8 = 1;
const DATA: u8 = 2;
const ANNOUNCE: u8 = 3;
const REPLY: u8 = 4;
const CONFIRM: u8 = 5;
const DECLINE: u8 = 6;
const WITHDRAW: u8 = 7;
const ABORT: u8 = 8;
const CREDIT: u8 = 9;
const STALLED: u8 = 10;
const PING: u8 = 11;
const PONG: u8 = 12;
const SHARE: u8 = 13;
const AHEAD: u8 = 14;

/// What a message is matched by, besides its sender. Contexts keep separate users of one core
/// from seeing each other's tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub context: u32,
    pub tag: u64,
}

/// Names a request by its index and generation. Only the core that made it reads into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId(pub u64);

impl RequestId {
    #[inline(always)]
    pub fn slot(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Names one use of a berth, in which two neighbours share out the copying of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotHandle(pub NonZeroU32);

/// Where bytes lie in a neighbour. Only the kernel is given the address, and the offset is checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// 0 if they are not to be reached through the kernel.
    pub address: u64,
    /// One more than their offset in its heap of engine buffers, or 0.
    pub in_heap: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// A whole message.
    Eager {
        label: Label,
        bytes: &'a [u8],
    },
    /// The next bytes of a rendezvous.
    Data {
        receive: RequestId,
        bytes: &'a [u8],
    },
    /// The next bytes of the message that was announced last, before any reply.
    Ahead(&'a [u8]),
    Control(Control),
    Other(Other<'a>),
}

/// A frame for a layer beside that of messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Other<'a> {
    Collective(collective::Raw<'a>),
    Call(rpc::Raw<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// A message waits at its sender.
    Announce {
        label: Label,
        send: RequestId,
        len: u64,
        ticket: Option<SlotHandle>,
    },
    /// It was matched: send its first `len` bytes, or with `takes_ahead` the rest of them.
    Reply {
        send: RequestId,
        receive: RequestId,
        len: u64,
        takes_ahead: bool,
    },
    /// It was matched, and the receiver copies its first `len` bytes. The sender may help.
    Share {
        send: RequestId,
        receive: RequestId,
        len: u64,
        target: Place,
    },
    /// They have all arrived.
    Confirm {
        send: RequestId,
    },
    /// The receiver will not take the message, or the rest of it.
    Decline {
        send: RequestId,
        closing: bool,
        was_matched: bool,
    },
    /// The sender takes back an announcement.
    Withdraw {
        label: Label,
        send: RequestId,
    },
    /// The sender gives up on a message that was matched.
    Abort {
        receive: RequestId,
    },
    /// The total cost of eager messages, since the start, may go up to `limit`.
    Credit {
        limit: u64,
    },
    /// Sends wait, with credit up to `limit` and every announcement used.
    Stalled {
        limit: u64,
    },
    Ping {
        request: RequestId,
    },
    Pong {
        request: RequestId,
    },
}

/// A frame's first 16 bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Head([u64; 2]);

impl Head {
    #[inline]
    pub(super) fn new(kind: u8, body_len: usize, context: u32, word: u64) -> Head {
        debug_assert!(body_len < 1 << 24);
        Head([u64::from(kind) | (body_len as u64) << 8 | u64::from(context) << 32, word])
    }

    #[inline]
    pub fn eager(label: Label, len: usize) -> Head {
        Head::new(EAGER, len, label.context, label.tag)
    }

    pub fn data(receive: RequestId, len: usize) -> Head {
        Head::new(DATA, len, 0, receive.0)
    }

    pub fn ahead(len: usize) -> Head {
        Head::new(AHEAD, len, 0, 0)
    }

    /// Splits a head from what follows it.
    #[inline]
    pub fn parse(record: &[u8]) -> Option<(Head, &[u8])> {
        record.split_first_chunk::<HEAD>().map(|(head, rest)| (Head(split(*head)), rest))
    }

    #[inline]
    pub(super) fn kind(self) -> u8 {
        self.0[0] as u8
    }

    #[inline]
    pub(super) fn label(self) -> Label {
        Label { context: (self.0[0] >> 32) as u32, tag: self.0[1] }
    }

    #[inline]
    pub fn body_len(self) -> usize {
        (self.0[0] as u32 >> 8) as usize
    }

    /// Whether nothing but the fabric's acknowledgement shows that the frame's message arrived.
    #[inline]
    pub fn is_eager(self) -> bool {
        self.kind() == EAGER
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEAD] {
        join(self.0)
    }
}

#[inline]
fn join([low, high]: [u64; 2]) -> [u8; 16] {
    (u128::from(low) | u128::from(high) << 64).to_le_bytes()
}

#[inline]
fn split(bytes: [u8; 16]) -> [u64; 2] {
    let both = u128::from_le_bytes(bytes);
    [both as u64, (both >> 64) as u64]
}

impl Control {
    pub fn encode(self) -> (Head, [u8; CONTROL_BODY]) {
        let (kind, context, word, body) = match self {
            Control::Announce { label, send, len, ticket } => (
                ANNOUNCE,
                label.context,
                label.tag,
                [send.0, len, ticket.map_or(0, |ticket| ticket.0.get().into()), 0],
            ),
            Control::Reply { send, receive, len, takes_ahead } => {
                (REPLY, 0, send.0, [receive.0, len, takes_ahead.into(), 0])
            }
            Control::Share { send, receive, len, target } => {
                (SHARE, 0, send.0, [receive.0, len, target.address, target.in_heap])
            }
            Control::Confirm { send } => (CONFIRM, 0, send.0, [0, 0, 0, 0]),
            Control::Decline { send, closing, was_matched } => {
                (DECLINE, 0, send.0, [closing.into(), was_matched.into(), 0, 0])
            }
            Control::Withdraw { label, send } => {
                (WITHDRAW, label.context, label.tag, [send.0, 0, 0, 0])
            }
            Control::Abort { receive } => (ABORT, 0, receive.0, [0, 0, 0, 0]),
            Control::Credit { limit } => (CREDIT, 0, limit, [0, 0, 0, 0]),
            Control::Stalled { limit } => (STALLED, 0, limit, [0, 0, 0, 0]),
            Control::Ping { request } => (PING, 0, request.0, [0, 0, 0, 0]),
            Control::Pong { request } => (PONG, 0, request.0, [0, 0, 0, 0]),
        };
        (
            Head::new(kind, CONTROL_BODY, context, word),
            zerocopy::transmute!(body.map(u64::to_le_bytes)),
        )
    }

    fn decode(kind: u8, label: Label, body: &[u8]) -> Option<Control> {
        let body: [[u8; 8]; 4] = zerocopy::transmute!(<[u8; CONTROL_BODY]>::try_from(body).ok()?);
        let [first, second, third, fourth] = body.map(u64::from_le_bytes);
        let (word, request) = (label.tag, RequestId(label.tag));
        Some(match kind {
            ANNOUNCE => Control::Announce {
                label,
                send: RequestId(first),
                len: second,
                ticket: NonZeroU32::new(third as u32).map(SlotHandle),
            },
            SHARE => Control::Share {
                send: request,
                receive: RequestId(first),
                len: second,
                target: Place { address: third, in_heap: fourth },
            },
            REPLY => Control::Reply {
                send: request,
                receive: RequestId(first),
                len: second,
                takes_ahead: third != 0,
            },
            CONFIRM => Control::Confirm { send: request },
            DECLINE => {
                Control::Decline { send: request, closing: first != 0, was_matched: second != 0 }
            }
            WITHDRAW => Control::Withdraw { label, send: RequestId(first) },
            ABORT => Control::Abort { receive: request },
            CREDIT => Control::Credit { limit: word },
            STALLED => Control::Stalled { limit: word },
            PING => Control::Ping { request },
            PONG => Control::Pong { request },
            _ => return None,
        })
    }
}

impl<'a> Frame<'a> {
    /// The first frame's message and the rest of the record, if that frame is an eager one.
    #[inline(always)]
    pub fn eager(record: &'a [u8]) -> Option<(Label, &'a [u8], &'a [u8])> {
        let (head, rest) = Head::parse(record)?;
        let (bytes, rest) = rest.split_at_checked(head.body_len())?;
        (head.is_eager() && bytes.len() <= EAGER_MAX).then_some((head.label(), bytes, rest))
    }

    /// Splits the first frame from the rest. `None` if it is malformed.
    #[inline]
    pub fn parse(record: &'a [u8]) -> Option<(Frame<'a>, &'a [u8])> {
        let (head, rest) = Head::parse(record)?;
        let (bytes, rest) = rest.split_at_checked(head.body_len())?;
        let label = head.label();
        let frame = match head.kind() {
            EAGER if bytes.len() <= EAGER_MAX => Frame::Eager { label, bytes },
            DATA => Frame::Data { receive: RequestId(label.tag), bytes },
            AHEAD => Frame::Ahead(bytes),
            kind @ rpc::FIRST_KIND.. => Frame::Other(Other::Call(rpc::Raw {
                kind,
                context: label.context,
                id: label.tag,
                body: bytes,
            })),
            kind @ collective::FIRST_KIND.. => {
                let stamp = Stamp { group: label.tag, seq: label.context };
                Frame::Other(Other::Collective(collective::Raw { kind, stamp, body: bytes }))
            }
            kind => Frame::Control(Control::decode(kind, label, bytes)?),
        };
        Some((frame, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_the_documented_one() {
        let head = Head::eager(Label { context: 0x0403_0201, tag: 0x0c0b_0a09_0807_0605 }, 0x0102);
        assert_eq!(head.to_bytes(), [1, 2, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    }

    #[test]
    fn every_control_frame_reads_back_and_no_part_of_one_does() {
        let label = Label { context: 7, tag: u64::MAX };
        let (send, receive) = (RequestId(1 << 40), RequestId(3));
        for control in [
            Control::Announce {
                label,
                send,
                len: 5 << 30,
                ticket: Some(SlotHandle(NonZeroU32::MAX)),
            },
            Control::Share { send, receive, len: 1, target: Place { address: 2, in_heap: 3 } },
            Control::Reply { send, receive, len: 5 << 30, takes_ahead: true },
            Control::Confirm { send },
            Control::Decline { send, closing: true, was_matched: true },
            Control::Withdraw { label, send },
            Control::Abort { receive },
            Control::Credit { limit: 9 },
            Control::Stalled { limit: 9 },
            Control::Ping { request: send },
            Control::Pong { request: send },
        ] {
            let (head, body) = control.encode();
            let bytes = [&head.to_bytes()[..], &body].concat();
            assert_eq!(Frame::parse(&bytes), Some((Frame::Control(control), &[][..])));
            assert!((0..bytes.len()).all(|len| Frame::parse(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn fuzz_records_of_every_layer() {
        let frame =
            |kind, len: usize| [&Head::new(kind, len, 1, 2).to_bytes()[..], &vec![0; len]].concat();
        let is_sound = |mut record: &[u8]| {
            let _ = (Frame::eager(record), rpc::are_calls(record), rpc::Raw::lone(record));
            while let Some((frame, rest)) = Frame::parse(record) {
                record = match frame {
                    Frame::Other(Other::Call(raw)) if raw.parse().is_none() => return false,
                    Frame::Other(Other::Collective(raw)) if raw.parse().is_none() => return false,
                    _ => rest,
                };
            }
            record.is_empty()
        };
        let kinds = (1..=14).chain(32..=36).chain(64..=73);
        let len = |kind| if kind == 65 { 16 } else { 32 };
        let samples = Vec::from_iter(kinds.map(|kind| frame(kind, len(kind)).repeat(2)));
        crate::tests::fuzz::fuzz(&samples, 5.0, is_sound);
    }
}
