//! The frames of one-sided operations. The head of one about a region has that region's name.
//!
//! ```text
//!   Attach ─────────▶   ◀─── Grant or Deny
//!   Put, Accumulate ▶        no answer; a refusal waits for the next Flush
//!   Get, Fetch, Flush ▶ ◀─── Reply or Refusal, exactly one
//!                       ◀─── Revoke, if the Grant had a place
//!   Detach ─────────▶        the same
//! ```

use super::frame::{EAGER_MAX, Frame, Outgoing, RMA, words};
use super::transfer::{RdmaAddress, RemoteAddress};
use crate::error::AccessFault;
use crate::names::Rights;

const ATTACH: u8 = RMA;
const GRANT: u8 = 49;
const DENY: u8 = 50;
const REVOKE: u8 = 51;
const DETACH: u8 = 52;
const PUT: u8 = 53;
const ACCUMULATE: u8 = 54;
const GET: u8 = 55;
const FETCH: u8 = 56;
const FLUSH: u8 = 57;
const REPLY: u8 = 58;
const REFUSAL: u8 = 59;

const FAULTS: [AccessFault; 4] = {
    use AccessFault::*;
    [OutOfBounds, Misaligned, NotAllowed, UnknownKey]
};

/// A region's place in its core's table, and a random number that no guess will find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegionName {
    pub index: u32,
    pub secret: u64,
}

/// What a caller must know of a region to check an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub len: usize,
    pub rights: Rights,
    /// The low bits of its address.
    pub skew: u8,
}

impl Shape {
    pub fn to_words(self) -> [u64; 2] {
        [self.len as u64, u64::from(self.rights.bits()) | u64::from(self.skew) << 8]
    }

    pub fn from_words([len, rest]: [u64; 2]) -> Shape {
        let len = len.try_into().unwrap_or(usize::MAX);
        Shape { len, rights: Rights::from_bits(rest as u8), skew: (rest >> 8) as u8 }
    }
}

/// Where a peer reaches a region without its core's help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DirectAddress {
    Local(RemoteAddress),
    Rdma(RdmaAddress),
}

/// What is said about one of a peer's attachments to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    Attach,
    Grant(Shape, Option<DirectAddress>),
    Deny,
    Revoke,
    Detach,
}

/// What is asked of a region, at an offset. `reduction::atomic` says what an update means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request<'a> {
    Put(&'a [u8]),
    Accumulate { update: u16, bytes: &'a [u8] },
    Get { id: u64, len: usize },
    Fetch { id: u64, update: u16, operand: u64, expected: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// With the attaching core's number for its attachment.
    Control(RegionName, u32, Control),
    Request(RegionName, u64, Request<'a>),
    Flush(u64),
    Reply(u64, &'a [u8]),
    Refusal(u64, AccessFault),
}

impl<'a> Body<'a> {
    #[inline]
    pub fn encode(self) -> Outgoing<'a> {
        let about = |kind, name: RegionName, words: &[u64], bytes| {
            Outgoing::new(kind, name.index, name.secret, words, bytes)
        };
        match self {
            Body::Control(name, number, Control::Grant(shape, place)) => {
                let [len, rest] = shape.to_words();
                let [kind, a, b] = match place {
                    None => [0; 3],
                    Some(DirectAddress::Local(at)) => [1, at.address, at.in_heap],
                    Some(DirectAddress::Rdma(at)) => [2, at.address, at.key.into()],
                };
                about(GRANT, name, &[number.into(), len, rest, kind, a, b], &[])
            }
            Body::Control(name, number, control) => {
                let kind = match control {
                    Control::Attach => ATTACH,
                    Control::Revoke => REVOKE,
                    Control::Detach => DETACH,
                    Control::Deny | Control::Grant(..) => DENY,
                };
                about(kind, name, &[number.into()], &[])
            }
            Body::Request(name, offset, request) => match request {
                Request::Put(bytes) => about(PUT, name, &[offset], bytes),
                Request::Accumulate { update, bytes } => {
                    about(ACCUMULATE, name, &[offset, update.into()], bytes)
                }
                Request::Get { id, len } => about(GET, name, &[offset, id, len as u64], &[]),
                Request::Fetch { id, update, operand, expected } => {
                    about(FETCH, name, &[offset, id, update.into(), operand, expected], &[])
                }
            },
            Body::Flush(id) => Outgoing::new(FLUSH, 0, id, &[], &[]),
            Body::Reply(id, bytes) => Outgoing::new(REPLY, 0, id, &[], bytes),
            Body::Refusal(id, fault) => Outgoing::new(REFUSAL, fault as u32, id, &[], &[]),
        }
    }

    /// `None` if it is malformed.
    #[inline]
    pub fn parse(Frame { head, body }: Frame<'a>) -> Option<Body<'a>> {
        let (name, id) = (RegionName { index: head.context(), secret: head.word() }, head.word());
        let control = |control| Some(Body::Control(name, words::<1>(body)?.0[0] as u32, control));
        let request = |request| Some(Body::Request(name, words::<1>(body)?.0[0], request));
        match head.kind() {
            ATTACH => control(Control::Attach),
            GRANT => {
                let [_, len, rest, kind, address, more] = words(body)?.0;
                let place = match kind {
                    1 => Some(DirectAddress::Local(RemoteAddress { address, in_heap: more })),
                    2 => Some(DirectAddress::Rdma(RdmaAddress { address, key: more as u32 })),
                    _ => None,
                };
                control(Control::Grant(Shape::from_words([len, rest]), place))
            }
            DENY => control(Control::Deny),
            REVOKE => control(Control::Revoke),
            DETACH => control(Control::Detach),
            PUT => request(Request::Put(words::<1>(body)?.1)),
            ACCUMULATE => {
                let ([_, update], bytes) = words(body)?;
                request(Request::Accumulate { update: update as u16, bytes })
            }
            GET => {
                let [_, id, len] = words(body)?.0;
                request(Request::Get {
                    id,
                    len: (len <= EAGER_MAX as u64).then_some(len as usize)?,
                })
            }
            FETCH => {
                let [_, id, update, operand, expected] = words(body)?.0;
                request(Request::Fetch { id, update: update as u16, operand, expected })
            }
            FLUSH => Some(Body::Flush(id)),
            REPLY => Some(Body::Reply(id, body)),
            REFUSAL => Some(Body::Refusal(id, *FAULTS.get(head.context() as usize)?)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_reads_back() {
        let (name, bytes) = (RegionName { index: 7, secret: u64::MAX - 1 }, &[9, 8][..]);
        let shape = Shape { len: 5 << 30, rights: Rights::READ | Rights::ATOMIC, skew: 4 };
        let places = [
            None,
            Some(DirectAddress::Local(RemoteAddress { address: 1, in_heap: 2 })),
            Some(DirectAddress::Rdma(RdmaAddress { address: 3 << 40, key: u32::MAX })),
        ];
        let controls = [Control::Attach, Control::Deny, Control::Revoke, Control::Detach];
        let controls = controls.into_iter().chain(places.map(|at| Control::Grant(shape, at)));
        let requests = [
            Request::Put(bytes),
            Request::Accumulate { update: 0x102, bytes },
            Request::Get { id: 1 << 40, len: EAGER_MAX },
            Request::Fetch { id: 1, update: 2, operand: 3, expected: 4 },
        ];
        for body in (controls.map(|control| Body::Control(name, 3, control)))
            .chain(requests.map(|request| Body::Request(name, 6 << 30, request)))
            .chain(FAULTS.map(|fault| Body::Refusal(5, fault)))
            .chain([Body::Flush(4), Body::Reply(5, bytes)])
        {
            let record = body.encode().to_vec();
            assert_eq!(Frame::lone(&record).and_then(Body::parse), Some(body));
        }
    }
}
