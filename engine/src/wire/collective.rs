//! The frames of collectives. The head's `context` is the call's number in its group, and its
//! `word` is the group's id.
//!
//! ```text
//!   0       8       16      18     20       24
//!   | count | shape | width | name | digest | payload (Whole), or its length (Offer)
//! ```
//!
//! `Accept` has no body, `Piece` only payload, and `Notice` a [`Notice`] in postcard form.

use serde::{Deserialize, Serialize};

use super::frame::{EAGER_MAX, Head};

pub(crate) const SIGNATURE: usize = 24;
/// No notice is longer.
pub(crate) const MAX_NOTICE: usize = 128;

pub(super) const FIRST_KIND: u8 = WHOLE;
const WHOLE: u8 = 32;
const OFFER: u8 = 33;
const ACCEPT: u8 = 34;
const PIECE: u8 = 35;
const NOTICE: u8 = 36;

/// Which call of which group a frame belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub group: u64,
    /// The low bits of the number of calls before it.
    pub seq: u32,
}

/// The arguments that every rank must give alike. `collective::call` says what the numbers mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Call {
    pub count: u64,
    pub shape: u64,
    pub width: u16,
    /// The checksum of a custom operation's name.
    pub name: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    pub call: Call,
    /// A hash of the group's earlier calls.
    pub digest: u32,
}

/// Why a group is revoked. Ranks are the job's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cause {
    Lost {
        rank: u32,
        witness: u32,
    },
    /// It closed its core, or dropped the group.
    Left {
        rank: u32,
    },
    GaveUp {
        rank: u32,
        why: Why,
    },
    Calls {
        seq: u64,
        ranks: [u32; 2],
        calls: [Call; 2],
    },
    /// One call, in which the first rank sends other than the second expects.
    Lengths {
        seq: u64,
        ranks: [u32; 2],
        call: Call,
        bytes: [u64; 2],
    },
    /// They differ in some call before this one.
    Past {
        seq: u64,
        ranks: [u32; 2],
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Why {
    Asked,
    Deadline,
    Argument,
    Memory,
    Panic,
    Shrink,
}

/// A step towards agreeing on a group's survivors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Vote {
    /// The sender leads, and waits for the receiver to take part.
    Invite,
    /// The sender takes part, and takes the receiver for the leader.
    Present,
    /// The sender has dropped the group.
    Absent,
    /// The next proposal leaves out this rank.
    Exclude(u32),
    Propose,
    Accept,
    /// The last proposal stands.
    Decided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// `Whole` frames of this total cost, since the start, no longer take up room.
    Credit(u64),
    /// The sender has stalled in this call, waiting for the receiver.
    Query(Call),
    /// The answer of one that has dropped the group, and will send nothing more for that call.
    Unknown,
    /// Calls from this one on fail.
    Revoke {
        from: u64,
        cause: Cause,
    },
    Shrink {
        attempt: u32,
        vote: Vote,
    },
}

/// A frame whose body has not been looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw<'a> {
    pub(super) kind: u8,
    pub stamp: Stamp,
    pub(super) body: &'a [u8],
}

/// How a transfer begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening<'a> {
    /// With all of its bytes.
    Whole(&'a [u8]),
    /// With its length. The bytes follow in pieces, once the receiver accepts.
    Offer(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    Opening(Signature, Opening<'a>),
    Accept,
    Piece(&'a [u8]),
    Notice(Notice),
}

impl Stamp {
    #[inline]
    fn head(self, kind: u8, len: usize) -> Head {
        Head::new(kind, len, self.seq, self.group)
    }

    #[inline]
    pub fn whole(self, len: usize) -> Head {
        self.head(WHOLE, SIGNATURE + len)
    }

    pub fn offer(self) -> Head {
        self.head(OFFER, SIGNATURE + size_of::<u64>())
    }

    pub fn accept(self) -> Head {
        self.head(ACCEPT, 0)
    }

    pub fn piece(self, len: usize) -> Head {
        self.head(PIECE, len)
    }

    pub fn notice<'a>(self, notice: &Notice, room: &'a mut [u8; MAX_NOTICE]) -> (Head, &'a [u8]) {
        let body = postcard::to_slice(notice, room).expect("the longest notice fits");
        (self.head(NOTICE, body.len()), body)
    }

    /// The payload of a record that holds nothing but this very `Whole` frame.
    #[inline(always)]
    pub fn find_whole(self, signature: Signature, len: usize, record: &[u8]) -> Option<&[u8]> {
        let (head, body) = Head::parse(record)?;
        let (theirs, bytes) = Signature::parse(body)?;
        (head == self.whole(len) && theirs == signature && bytes.len() == len).then_some(bytes)
    }
}

impl Signature {
    #[inline(always)]
    pub fn write(self, out: &mut [u8; SIGNATURE]) {
        let Signature { call: Call { count, shape, width, name }, digest } = self;
        out[..8].copy_from_slice(&count.to_le_bytes());
        out[8..16].copy_from_slice(&shape.to_le_bytes());
        let last = u64::from(width) | u64::from(name) << 16 | u64::from(digest) << 32;
        out[16..].copy_from_slice(&last.to_le_bytes());
    }

    #[inline(always)]
    fn parse(body: &[u8]) -> Option<(Signature, &[u8])> {
        let (front, rest) = body.split_first_chunk::<SIGNATURE>()?;
        let word = |at: usize| u64::from_le_bytes(front.as_chunks().0[at]);
        let call = Call {
            count: word(0),
            shape: word(1),
            width: word(2) as u16,
            name: (word(2) >> 16) as u16,
        };
        Some((Signature { call, digest: (word(2) >> 32) as u32 }, rest))
    }
}

impl Opening<'_> {
    pub fn len(self) -> u64 {
        match self {
            Opening::Whole(bytes) => bytes.len() as u64,
            Opening::Offer(len) => len,
        }
    }
}

impl<'a> Raw<'a> {
    /// `None` if it is malformed.
    #[inline]
    pub fn parse(self) -> Option<Body<'a>> {
        Some(match (self.kind, Signature::parse(self.body)) {
            (WHOLE, Some((signature, bytes))) if bytes.len() <= EAGER_MAX => {
                Body::Opening(signature, Opening::Whole(bytes))
            }
            (OFFER, Some((signature, len))) => {
                Body::Opening(signature, Opening::Offer(u64::from_le_bytes(len.try_into().ok()?)))
            }
            (ACCEPT, _) => Body::Accept,
            (PIECE, _) => Body::Piece(self.body),
            (NOTICE, _) => Body::Notice(postcard::from_bytes(self.body).ok()?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::frame::{Frame, Other};

    const STAMP: Stamp = Stamp { group: 0x0c0b_0a09_0807_0605, seq: 0x0403_0201 };

    fn body_of(record: &[u8]) -> Option<Body<'_>> {
        let (Frame::Other(Other::Collective(raw)), []) = Frame::parse(record)? else { return None };
        assert_eq!(raw.stamp, STAMP);
        raw.parse()
    }

    #[test]
    fn the_layout_is_the_documented_one() {
        let signature =
            Signature { call: Call { count: 1, shape: 2, width: 3, name: 5 }, digest: 4 };
        let mut front = [0; SIGNATURE];
        signature.write(&mut front);
        let record = [&STAMP.whole(1).to_bytes()[..], &front, &[9]].concat();
        assert_eq!(record[..16], [32, 25, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
        assert_eq!([16, 24, 32, 34, 36, 40].map(|at| record[at]), [1, 2, 3, 5, 4, 9]);
        assert_eq!(body_of(&record), Some(Body::Opening(signature, Opening::Whole(&[9]))));
        assert_eq!(STAMP.find_whole(signature, 1, &record), Some(&[9][..]));
        for at in 0..record.len() - 1 {
            let mut other = record.clone();
            other[at] ^= 1;
            assert_eq!(STAMP.find_whole(signature, 1, &other), None, "byte {at}");
        }
    }

    #[test]
    fn the_longest_notices_read_back() {
        let call = Call { count: u64::MAX, shape: u64::MAX, width: u16::MAX, name: u16::MAX };
        let (seq, ranks) = (u64::MAX, [u32::MAX; 2]);
        for cause in [
            Cause::Calls { seq, ranks, calls: [call; 2] },
            Cause::Lengths { seq, ranks, call, bytes: [u64::MAX; 2] },
        ] {
            let (notice, mut room) = (Notice::Revoke { from: u64::MAX, cause }, [0; MAX_NOTICE]);
            let (head, body) = STAMP.notice(&notice, &mut room);
            assert_eq!(body_of(&[&head.to_bytes()[..], body].concat()), Some(Body::Notice(notice)));
        }
    }
}
