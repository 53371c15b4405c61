//! The frames of collectives. The head's `context` is the collective's number in its group.
//!
//! A transfer is one or more [`Portion`]s. The `word` of each is the digest, above the arguments in short
//! form. Its body has the group's id unless that is the job's, the arguments unless they have a short form,
//! and then the payload, an RTS, or a length and a piece of the payload. So a barrier of the whole job is a bare head.
//!
//! A [`Notice`] has the group's id as its `word`, and its body is in postcard form.

use serde::{Deserialize, Serialize};

use super::frame::{COLLECTIVE, EAGER_MAX, Frame, Outgoing, words};
use super::transfer::{OPTIMISTIC_MAX, Rts};

/// No notice is longer.
pub(crate) const MAX_NOTICE: usize = 128;

/// A portion's kind is the first of collectives, plus these.
const HAS_GROUP: u8 = 1;
const HAS_ARGS: u8 = 2;
const IS_RTS: u8 = 4;
const IS_PIECE: u8 = 8;
const NOTICE: u8 = COLLECTIVE + IS_RTS + IS_PIECE;

/// Which collective of which group a frame belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub group: u64,
    /// The low bits of the number of collectives before it.
    pub seq: u32,
}

/// The arguments that every rank must give alike. `collective::args` says what the numbers mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CollectiveArgs {
    pub count: u64,
    pub shape: u64,
    pub width: u16,
    /// The checksum of a custom operation's name.
    pub name: u16,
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
    Args {
        seq: u64,
        ranks: [u32; 2],
        args: [CollectiveArgs; 2],
    },
    /// One collective, in which the first rank sends other than the second expects.
    Lengths {
        seq: u64,
        ranks: [u32; 2],
        args: CollectiveArgs,
        bytes: [u64; 2],
    },
    /// They differ in some collective before this one.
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
    Scope,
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
    /// The sender has stalled in this collective, waiting for the receiver.
    Query(CollectiveArgs),
    /// The answer of one that has dropped the group, and will send nothing more for that
    /// collective.
    Unknown,
    /// Collectives from this one on fail.
    Revoke {
        from: u64,
        cause: Cause,
    },
    Shrink {
        attempt: u32,
        vote: Vote,
    },
}

/// A collective's arguments as frames carry them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PackedArgs {
    pub full: CollectiveArgs,
    /// 0 if it has no short form.
    short: u32,
}

/// The bits of the short form, from the lowest: count, kind, scalar, operation and width.
const SHORT: [u32; 5] = [12, 4, 5, 4, 7];

impl From<CollectiveArgs> for PackedArgs {
    fn from(args: CollectiveArgs) -> PackedArgs {
        let [.., kind, scalar, op, _] = args.shape.to_le_bytes().map(u32::from);
        let fields = [args.count as u32, kind, scalar, op, args.width.into()];
        let pack = |short, (field, bits): (u32, u32)| short << bits | field & ((1 << bits) - 1);
        let short = fields.into_iter().zip(SHORT).rev().fold(0, pack);
        PackedArgs {
            full: args,
            short: if CollectiveArgs::from_short(short) == args { short } else { 0 },
        }
    }
}

impl CollectiveArgs {
    fn from_short(mut short: u32) -> CollectiveArgs {
        let [count, kind, scalar, op, width] = SHORT.map(|bits| {
            let field = short & ((1 << bits) - 1);
            short >>= bits;
            field
        });
        // All ones stands for no operation, in both forms.
        let shape =
            [0, 0, 0, 0, kind as u8, scalar as u8, if op == 15 { 0xff } else { op as u8 }, 0];
        CollectiveArgs {
            count: count.into(),
            shape: u64::from_le_bytes(shape),
            width: width as u16,
            name: 0,
        }
    }
}

/// What a sender says of itself, for the receiver to compare with its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    pub args: CollectiveArgs,
    /// A hash of the group's earlier collectives.
    pub digest: u32,
}

/// A part of a transfer: some or all of its bytes, or an RTS for all that are left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Portion<'a> {
    /// An eager frame, and how many of the transfer's bytes come after it.
    Eager {
        bytes: &'a [u8],
        more: usize,
    },
    Rts(Rts),
}

impl Portion<'_> {
    /// Whether no other follows for its transfer.
    pub fn is_last(self) -> bool {
        !matches!(self, Portion::Eager { more: 1.., .. })
    }

    /// The bytes from here to the transfer's end.
    pub fn len(self) -> usize {
        match self {
            Portion::Eager { bytes, more } => bytes.len() + more,
            Portion::Rts(rts) => rts.len,
        }
    }
}

/// All that a portion says besides its payload.
#[derive(Clone, Copy, Default)]
pub(crate) struct Envelope {
    pub stamp: Stamp,
    pub args: PackedArgs,
    pub digest: u32,
}

impl Envelope {
    #[inline(always)]
    fn encode<'a>(&self, kind: u8, payload: &'a [u8]) -> Outgoing<'a> {
        let Envelope {
            stamp: Stamp { group, seq },
            args: PackedArgs { full: args, short },
            digest,
        } = *self;
        let word = u64::from(short) | u64::from(digest) << 32;
        let all =
            [group, args.count, args.shape, u64::from(args.width) | u64::from(args.name) << 16];
        match (group, short) {
            (0, 1..) => Outgoing::new(kind, seq, word, &[], payload),
            (_, 1..) => Outgoing::new(kind | HAS_GROUP, seq, word, &all[..1], payload),
            (_, 0) => Outgoing::new(kind | HAS_GROUP | HAS_ARGS, seq, word, &all, payload),
        }
    }

    #[inline(always)]
    pub fn eager<'a>(&self, bytes: &'a [u8]) -> Outgoing<'a> {
        self.encode(COLLECTIVE, bytes)
    }

    /// An eager frame with the front of a transfer's last `rest` bytes.
    pub fn piece<'a>(&self, bytes: &'a [u8], rest: usize) -> Outgoing<'a> {
        self.encode(COLLECTIVE | IS_PIECE, bytes).with_word((rest - bytes.len()) as u64)
    }

    pub fn rts<'a>(&self, rts: Rts, room: &'a mut [[u8; 8]; 5]) -> Outgoing<'a> {
        *room = rts.to_words().map(u64::to_le_bytes);
        self.encode(COLLECTIVE | IS_RTS, room.as_flattened())
    }

    /// The payload of a frame, if it is an eager one with this very envelope and `len` bytes.
    #[inline(always)]
    pub fn payload_of<'a>(&self, frame: Frame<'a>, len: usize) -> Option<&'a [u8]> {
        let payload = frame.body.get(frame.body.len().checked_sub(len)?..)?;
        let own = self.eager(payload);
        let has_prefix = own.prefix().is_empty() || frame.body.starts_with(own.prefix());
        (own.head == frame.head && has_prefix).then_some(payload)
    }
}

impl Stamp {
    pub fn notice<'a>(self, notice: &Notice, room: &'a mut [u8; MAX_NOTICE]) -> Outgoing<'a> {
        let body = postcard::to_slice(notice, room).expect("the longest notice fits");
        Outgoing::new(NOTICE, self.seq, self.group, &[], body)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    Portion(Signature, Portion<'a>),
    Notice(Notice),
}

impl<'a> Body<'a> {
    /// `None` if it is malformed.
    #[inline]
    pub fn parse(Frame { head, mut body }: Frame<'a>) -> Option<(Stamp, Body<'a>)> {
        let (kind, mut stamp) = (head.kind(), Stamp { group: 0, seq: head.context() });
        if kind >= NOTICE {
            let notice = postcard::from_bytes(body).ok().filter(|_| kind == NOTICE)?;
            return Some((Stamp { group: head.word(), ..stamp }, Body::Notice(notice)));
        }
        if kind & HAS_GROUP != 0 {
            ([stamp.group], body) = words(body)?;
        }
        let mut args = CollectiveArgs::from_short(head.word() as u32);
        if kind & HAS_ARGS != 0 {
            let last;
            ([args.count, args.shape, last], body) = words(body)?;
            (args.width, args.name) = (last as u16, (last >> 16) as u16);
        }
        let portion = match kind & (IS_RTS | IS_PIECE) {
            0 => Portion::Eager { bytes: Some(body).filter(|it| it.len() <= EAGER_MAX)?, more: 0 },
            IS_PIECE => {
                let ([more], bytes) = words(body)?;
                (more <= OPTIMISTIC_MAX.checked_sub(bytes.len())? as u64).then_some(())?;
                Portion::Eager { bytes, more: more as usize }
            }
            _ => Portion::Rts(Rts::parse(body)?.0),
        };
        Some((
            stamp,
            Body::Portion(Signature { args, digest: (head.word() >> 32) as u32 }, portion),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::frame::HEAD;
    use crate::wire::transfer::TransferId;

    const STAMP: Stamp = Stamp { group: 0x0c0b_0a09_0807_0605, seq: 0x0403_0201 };

    fn parse(record: &[u8]) -> Option<(Stamp, Body<'_>)> {
        Frame::lone(record).and_then(Body::parse)
    }

    #[test]
    fn each_form_reads_back_and_passes_for_no_other() {
        let usual = CollectiveArgs { count: 1, shape: 0x00ff_0903 << 32, width: 8, name: 0 };
        let rooted = CollectiveArgs { shape: usual.shape | 5, ..usual };
        for (group, args, prefix) in [(0, usual, 0), (STAMP.group, usual, 8), (0, rooted, 32)] {
            let stamp = Stamp { group, ..STAMP };
            let envelope = Envelope { stamp, args: args.into(), digest: 4 };
            let portion =
                |portion| Some((stamp, Body::Portion(Signature { args, digest: 4 }, portion)));
            let record = envelope.eager(&[9]).to_vec();
            assert_eq!(record.len(), HEAD + prefix + 1);
            assert_eq!(parse(&record), portion(Portion::Eager { bytes: &[9], more: 0 }));
            let payload =
                |record: &[u8]| Some(envelope.payload_of(Frame::lone(record)?, 1)?.to_vec());
            assert_eq!(payload(&record), Some(vec![9]));
            for at in 0..record.len() - 1 {
                let mut other = record.clone();
                other[at] ^= 1;
                assert_eq!(payload(&other), None, "byte {at}");
            }
            let record = envelope.piece(&[9], 300).to_vec();
            assert_eq!(parse(&record), portion(Portion::Eager { bytes: &[9], more: 299 }));
            assert_eq!(payload(&record), None);
            let rts = Rts {
                send: TransferId(3),
                len: 5 << 30,
                slot: None,
                wants_fin: false,
                is_optimistic: false,
                rdma: None,
            };
            let record = envelope.rts(rts, &mut Default::default()).to_vec();
            assert_eq!(parse(&record), portion(Portion::Rts(rts)));
        }
    }

    #[test]
    fn the_longest_notices_read_back() {
        let args =
            CollectiveArgs { count: u64::MAX, shape: u64::MAX, width: u16::MAX, name: u16::MAX };
        let (seq, ranks) = (u64::MAX, [u32::MAX; 2]);
        for cause in [
            Cause::Args { seq, ranks, args: [args; 2] },
            Cause::Lengths { seq, ranks, args, bytes: [u64::MAX; 2] },
        ] {
            let notice = Notice::Revoke { from: u64::MAX, cause };
            let record = STAMP.notice(&notice, &mut [0; MAX_NOTICE]).to_vec();
            assert_eq!(parse(&record), Some((STAMP, Body::Notice(notice))));
        }
    }
}
