//! The frames of the rendezvous that all protocols share, and of credit.
//!
//! ```text
//!   RTS ──────────▶      in a frame of the protocol's own
//!       ◀────────── CTS  once the protocol has memory for it
//!   Data ... ─────▶
//!       ◀────────── FIN  if the RTS asked for one
//! ```
//!
//! An RTS may offer RDMA. The receiver then answers `Reading` or `Exposed` in place of the CTS.
//! Whatever RDMA does not move still goes in `Data` frames.

use std::num::NonZeroU32;

use super::frame::{Frame, Head, Outgoing, words};

const DATA: u8 = 1;
const OPTIMISTIC: u8 = 2;
const CTS: u8 = 3;
const GET: u8 = 4;
const FIN: u8 = 5;
const REJECT: u8 = 6;
const ABORT: u8 = 7;
const CREDIT: u8 = 8;
const READING: u8 = 9;
const EXPOSED: u8 = 10;
const WRITTEN: u8 = 11;
const CONNECT: u8 = 12;
const READY: u8 = 13;
const DISCONNECT: u8 = 14;
const PACE: u8 = 15;

/// The longest message whose bytes follow its RTS.
pub(crate) const OPTIMISTIC_MAX: usize = 64 << 10;

/// Names one end of a transfer by its index and generation. Only that end reads into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransferId(pub u64);

/// Names one use of a single-copy slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotHandle(pub NonZeroU32);

/// Where bytes lie in a local peer. Only the kernel is given the address, and the offset is checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RemoteAddress {
    /// 0 if they are not to be reached through the kernel.
    pub address: u64,
    /// One more than their offset in its heap of engine buffers, or 0.
    pub in_heap: u64,
}

/// Where bytes lie for a peer's RDMA device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RdmaAddress {
    pub address: u64,
    pub key: u32,
}

impl RdmaAddress {
    /// The address so many bytes further on. The peer's device checks it.
    pub fn plus(self, bytes: usize) -> RdmaAddress {
        RdmaAddress { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// Counts the RC connections that two cores have had. Both agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Epoch(pub u32);

/// What a driver needs to connect to an RC queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueuePairAddress(pub [u64; 2]);

/// A step in the life of an RC connection. Each end sends `Connect` and `Ready` once, and either may
/// send `Disconnect`, which also refuses a `Connect`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    Connect(QueuePairAddress),
    Ready,
    Disconnect,
    /// The sender needs the room, and asks for a `Disconnect` if the connection is idle.
    Evict,
}

/// Who moves the bytes by RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RdmaProtocol {
    /// The receiver, which then needs no other word from the sender.
    Read,
    /// The receiver, which asks for the last byte with a CTS. So the sender can still give up.
    ReadAllButLast,
    /// The sender, into memory that the receiver exposes.
    Write,
}

/// An RTS's offer of RDMA. It holds only for as long as its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RdmaOffer {
    pub protocol: RdmaProtocol,
    pub epoch: Epoch,
    /// The two parts of the source's [`RdmaAddress`], if it is to be read.
    pub address: u64,
    pub key: u32,
}

/// A request to send: bytes wait at their sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rts {
    pub send: TransferId,
    pub len: usize,
    /// The receiver may copy them itself, by this slot.
    pub slot: Option<SlotHandle>,
    pub wants_fin: bool,
    /// Optimistic data may follow it.
    pub is_optimistic: bool,
    pub rdma: Option<RdmaOffer>,
}

impl Rts {
    pub(super) fn to_words(self) -> [u64; 5] {
        let slot = self.slot.map_or(0, |slot| slot.0.get());
        let (protocol, address, key) = self.rdma.map_or((0, 0, 0), |offer| {
            (offer.protocol as u64 + 1, offer.address, join(offer.key, offer.epoch.0))
        });
        let flags = u64::from(self.wants_fin) | u64::from(self.is_optimistic) << 1 | protocol << 2;
        [self.send.0, self.len as u64, u64::from(slot) | flags << 32, address, key]
    }

    /// Its words, after one of the protocol's.
    pub(super) fn behind(self, first: u64) -> [u64; 6] {
        let words = self.to_words();
        std::array::from_fn(|at| at.checked_sub(1).map_or(first, |at| words[at]))
    }

    /// Splits one from the front of a body.
    pub(super) fn parse(body: &[u8]) -> Option<(Rts, &[u8])> {
        use RdmaProtocol::*;
        let ([send, len, flags, address, key], rest) = words(body)?;
        let (send, slot) = (TransferId(send), NonZeroU32::new(flags as u32).map(SlotHandle));
        let [wants_fin, is_optimistic] = [32, 33].map(|bit| flags >> bit & 1 != 0);
        let (epoch, key) = (Epoch((key >> 32) as u32), key as u32);
        let rdma = [None, Some(Read), Some(ReadAllButLast), Some(Write)]
            [(flags >> 34) as usize & 3]
            .map(|protocol| RdmaOffer { protocol, epoch, address, key });
        Some((Rts { send, len: len.try_into().ok()?, slot, wants_fin, is_optimistic, rdma }, rest))
    }
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// Why a receiver does not take a transfer, or the rest of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    /// It agrees to the sender's withdrawal.
    Withdrawn,
    GaveUp,
    Closing,
}

/// Offsets are the low 32 bits. Far less than that is ever in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    Data {
        receive: TransferId,
        offset: u32,
        bytes: &'a [u8],
    },
    /// Data that follows its RTS without waiting for a CTS.
    Optimistic {
        send: TransferId,
        offset: u32,
        bytes: &'a [u8],
    },
    /// Send the first `len` bytes from `start` on, or without that from the end of the optimistic data.
    Cts {
        send: TransferId,
        receive: TransferId,
        len: u64,
        start: Option<u64>,
    },
    /// The receiver copies the first `len` bytes itself. The sender may help, by writing to
    /// `target`. A CTS may still follow.
    Get {
        send: TransferId,
        receive: TransferId,
        len: u64,
        target: RemoteAddress,
    },
    /// The receiver reads the bytes by RDMA. It says so again as it gets further. A CTS may still follow.
    Reading {
        send: TransferId,
        receive: TransferId,
    },
    /// Write the first `len` bytes to `target` by RDMA, or else send them all.
    Exposed {
        send: TransferId,
        receive: TransferId,
        len: u64,
        target: RdmaAddress,
    },
    /// So many of them have been written.
    Written {
        receive: TransferId,
        len: u64,
    },
    Connection(Epoch, Notice),
    /// The sender has short calls, and asks that the next bulk of calls keeps its queue short.
    Pace,
    Fin {
        send: TransferId,
    },
    Reject {
        send: TransferId,
        why: Rejection,
    },
    /// The sender gives up after a CTS.
    Abort {
        receive: TransferId,
    },
    /// The total cost of a protocol's eager frames, since the start, may go up to `limit`.
    Credit {
        account: u32,
        limit: u64,
    },
}

impl<'a> Body<'a> {
    /// The head of a `Data` frame whose bytes are written later.
    #[inline]
    pub fn data_head(receive: TransferId, offset: usize, len: usize) -> Head {
        Head::new(DATA, len, offset as u32, receive.0)
    }

    /// The same for an `Optimistic` frame.
    #[inline]
    pub fn optimistic_head(send: TransferId, offset: usize, len: usize) -> Head {
        Head::new(OPTIMISTIC, len, offset as u32, send.0)
    }

    #[inline]
    pub fn encode(self) -> Outgoing<'a> {
        match self {
            Body::Data { receive, offset, bytes } => {
                Outgoing::new(DATA, offset, receive.0, &[], bytes)
            }
            Body::Optimistic { send, offset, bytes } => {
                Outgoing::new(OPTIMISTIC, offset, send.0, &[], bytes)
            }
            Body::Cts { send, receive, len, start } => {
                let words = [receive.0, len, start.unwrap_or(0)];
                Outgoing::new(CTS, start.is_none().into(), send.0, &words, &[])
            }
            Body::Get { send, receive, len, target: RemoteAddress { address, in_heap } } => {
                Outgoing::new(GET, 0, send.0, &[receive.0, len, address, in_heap], &[])
            }
            Body::Reading { send, receive } => Outgoing::new(READING, 0, send.0, &[receive.0], &[]),
            Body::Exposed { send, receive, len, target: RdmaAddress { address, key } } => {
                Outgoing::new(EXPOSED, key, send.0, &[receive.0, len, address], &[])
            }
            Body::Written { receive, len } => Outgoing::new(WRITTEN, 0, receive.0, &[len], &[]),
            Body::Connection(Epoch(epoch), notice) => match notice {
                Notice::Connect(address) => Outgoing::new(CONNECT, epoch, 0, &address.0, &[]),
                Notice::Ready => Outgoing::new(READY, epoch, 0, &[], &[]),
                Notice::Disconnect => Outgoing::new(DISCONNECT, epoch, 0, &[], &[]),
                Notice::Evict => Outgoing::new(DISCONNECT, epoch, 1, &[], &[]),
            },
            Body::Pace => Outgoing::new(PACE, 0, 0, &[], &[]),
            Body::Fin { send } => Outgoing::new(FIN, 0, send.0, &[], &[]),
            Body::Reject { send, why } => Outgoing::new(REJECT, why as u32, send.0, &[], &[]),
            Body::Abort { receive } => Outgoing::new(ABORT, 0, receive.0, &[], &[]),
            Body::Credit { account, limit } => Outgoing::new(CREDIT, account, limit, &[], &[]),
        }
    }

    /// `None` if it is malformed.
    #[inline]
    pub fn parse(Frame { head, body }: Frame<'a>) -> Option<Body<'a>> {
        let (id, context) = (TransferId(head.word()), head.context());
        Some(match head.kind() {
            DATA => Body::Data { receive: id, offset: context, bytes: body },
            OPTIMISTIC => Body::Optimistic { send: id, offset: context, bytes: body },
            CTS => {
                let [receive, len, start] = words(body)?.0;
                Body::Cts {
                    send: id,
                    receive: TransferId(receive),
                    len,
                    start: (context == 0).then_some(start),
                }
            }
            GET => {
                let [receive, len, address, in_heap] = words(body)?.0;
                Body::Get {
                    send: id,
                    receive: TransferId(receive),
                    len,
                    target: RemoteAddress { address, in_heap },
                }
            }
            READING => Body::Reading { send: id, receive: TransferId(words::<1>(body)?.0[0]) },
            EXPOSED => {
                let [receive, len, address] = words(body)?.0;
                let target = RdmaAddress { address, key: context };
                Body::Exposed { send: id, receive: TransferId(receive), len, target }
            }
            WRITTEN => Body::Written { receive: id, len: words::<1>(body)?.0[0] },
            CONNECT => {
                Body::Connection(Epoch(context), Notice::Connect(QueuePairAddress(words(body)?.0)))
            }
            READY => Body::Connection(Epoch(context), Notice::Ready),
            DISCONNECT if head.word() == 1 => Body::Connection(Epoch(context), Notice::Evict),
            DISCONNECT => Body::Connection(Epoch(context), Notice::Disconnect),
            PACE => Body::Pace,
            FIN => Body::Fin { send: id },
            REJECT => {
                let all = [Rejection::Withdrawn, Rejection::GaveUp, Rejection::Closing];
                Body::Reject { send: id, why: *all.get(context as usize)? }
            }
            ABORT => Body::Abort { receive: id },
            CREDIT => Body::Credit { account: context, limit: head.word() },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_reads_back_and_no_part_of_one_does() {
        let (send, receive, bytes) = (TransferId(1 << 40), TransferId(3), &[9, 8][..]);
        for body in [
            Body::Data { receive, offset: 7, bytes },
            Body::Optimistic { send, offset: 7, bytes },
            Body::Cts { send, receive, len: 5 << 30, start: None },
            Body::Cts { send, receive, len: 5 << 30, start: Some(1 << 32) },
            Body::Get { send, receive, len: 1, target: RemoteAddress { address: 2, in_heap: 3 } },
            Body::Reading { send, receive },
            Body::Exposed { send, receive, len: 1, target: RdmaAddress { address: 2, key: 3 } },
            Body::Written { receive, len: 5 << 30 },
            Body::Connection(Epoch(4), Notice::Connect(QueuePairAddress([5, 6]))),
            Body::Connection(Epoch(4), Notice::Ready),
            Body::Connection(Epoch(4), Notice::Evict),
            Body::Pace,
            Body::Connection(Epoch(u32::MAX), Notice::Disconnect),
            Body::Fin { send },
            Body::Reject { send, why: Rejection::Closing },
            Body::Abort { receive },
            Body::Credit { account: 1, limit: 9 },
        ] {
            let record = body.encode().to_vec();
            assert_eq!(Frame::lone(&record).and_then(Body::parse), Some(body));
            assert!((0..record.len()).all(|len| Frame::split(&record[..len]).is_none()));
        }
    }
}
