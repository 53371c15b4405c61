//! The handshake, on every fabric.
//!
//! ```text
//! 0      1        2         4      8    12         20             22      24     56
//! | kind | fabric | version | from | to | link id  | max datagram | flags | HMAC |
//! ```
//!
//! The first 12 bytes and the trailing HMAC keep their places in every version, so that a
//! mismatch can be told from noise. Between cores outside any job, an [`Introduction`] comes before
//! the HMAC.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::key::{Key, SEAL};
use super::{VERSION, encode};
use crate::names::{FabricKind, Name};

const HELLO: u8 = 1;
const HELLO_ACK: u8 = 2;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Prefix {
    kind: u8,
    fabric: u8,
    version: U16,
    from: U32,
    to: U32,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Parameters {
    link_id: U64,
    max_datagram: U16,
    flags: U16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handshake {
    /// A hello asks for an answer; a hello-ack is one.
    pub is_hello: bool,
    pub fabric: FabricKind,
    pub from: Name,
    pub to: Name,
    /// What datagrams to the sender must carry. Zero on shared memory.
    pub link_id: u64,
    /// The longest datagram that the sender's port carries. Zero on shared memory.
    pub max_datagram: u32,
    pub sealing: Sealing,
    /// There is one if it is about the path that it takes. The rails are as seen from this end.
    pub on_path: Option<(Rails, PathMessage)>,
}

/// One of the drivers that a core has for a network: its own, or a spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rail(u8);

impl Rail {
    pub const FIRST: Rail = Rail(0);
    pub const ALL: [Rail; 3] = [Rail(0), Rail(1), Rail(2)];

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Its place among the spares, if it is one.
    pub fn spare(self) -> Option<usize> {
        self.index().checked_sub(1)
    }
}

/// The two ends of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rails {
    pub own: Rail,
    pub theirs: Rail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathMessage {
    /// A hello, whose answer is to come back the same way with this token.
    Probe(u8),
    Answer(u8),
    /// The sender has found that this path works, and uses it.
    Choice,
}

/// Bits 2 and 3 of the flags say which message it is, if any. The sender's rail and the addressee's
/// follow, with two bits each, and then the token.
fn path_flags(on_path: Option<(Rails, PathMessage)>) -> u16 {
    on_path.map_or(0, |(Rails { own, theirs }, message)| {
        let (kind, token) = match message {
            PathMessage::Probe(token) => (1, token),
            PathMessage::Answer(token) => (2, token),
            PathMessage::Choice => (3, 0),
        };
        u16::from_le_bytes([kind << 2 | own.0 << 4 | theirs.0 << 6, token])
    })
}

fn on_path(flags: u16) -> Option<(Rails, PathMessage)> {
    let [bits, token] = flags.to_le_bytes();
    let messages = [PathMessage::Probe(token), PathMessage::Answer(token), PathMessage::Choice];
    let message = messages[usize::from(bits >> 2 & 3).checked_sub(1)?];
    Some((Rails { own: Rail(bits >> 6), theirs: Rail(bits >> 4 & 3) }, message))
}

/// What one end says about sealing the link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sealing {
    /// The link is sealed if either end says so.
    pub is_wanted: bool,
    /// Between cores outside any job: it seals with the addressee's secret, and not with its own.
    pub has_peers_secret: bool,
}

/// The ids of a handshake's two ends, where those have no names for each other.
#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction<'a> {
    pub from: u64,
    pub to: u64,
    #[serde(borrow)]
    pub reply_address: Option<ReplyAddress<'a>>,
}

/// What the receiver of a handshake needs of its sender's worker address.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReplyAddress<'a> {
    pub host: &'a str,
    pub first_window: u32,
    /// On the hello's fabric.
    pub address: &'a [u8],
    /// Whether each is on UDP, its longest datagram, and its address.
    #[serde(borrow)]
    pub spares: Vec<(bool, u16, &'a [u8])>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Not from this job, not for this rank, or not a handshake.
    Foreign,
    Version {
        from: Name,
        version: u16,
    },
}

/// Ids are never reused for another fabric.
fn fabric_id(fabric: FabricKind) -> u8 {
    match fabric {
        FabricKind::Shm => 1,
        FabricKind::Verbs => 2,
        FabricKind::Udp | FabricKind::Xdp => 3,
    }
}

impl Handshake {
    pub fn is_one(datagram: &[u8]) -> bool {
        matches!(datagram.first(), Some(&(HELLO | HELLO_ACK)))
    }

    /// Who a handshake claims to be from, which decides the key to open it with.
    pub fn sender(sealed: &[u8]) -> Option<Name> {
        Prefix::ref_from_prefix(sealed).ok().map(|(prefix, _)| Name(prefix.from.get()))
    }

    pub fn is_hello(sealed: &[u8]) -> bool {
        sealed.first() == Some(&HELLO)
    }

    /// What a handshake claims to be introduced by, which decides the key to open it with.
    pub fn introduction(sealed: &[u8]) -> Option<Introduction<'_>> {
        let rest = sealed.get(size_of::<Prefix>() + size_of::<Parameters>()..)?;
        postcard::from_bytes(&rest[..rest.len().checked_sub(SEAL)?]).ok()
    }

    pub fn seal(&self, key: &Key) -> Vec<u8> {
        self.seal_with(&(), key)
    }

    pub fn seal_with(&self, introduction: &impl Serialize, key: &Key) -> Vec<u8> {
        let prefix = Prefix {
            kind: if self.is_hello { HELLO } else { HELLO_ACK },
            fabric: fabric_id(self.fabric),
            version: VERSION.into(),
            from: self.from.0.into(),
            to: self.to.0.into(),
        };
        let Sealing { is_wanted, has_peers_secret } = self.sealing;
        let parameters = Parameters {
            link_id: self.link_id.into(),
            max_datagram: u16::try_from(self.max_datagram).unwrap_or(u16::MAX).into(),
            flags: (u16::from(is_wanted)
                | u16::from(has_peers_secret) << 1
                | path_flags(self.on_path))
            .into(),
        };
        key.seal(&[prefix.as_bytes(), parameters.as_bytes(), &encode(introduction)].concat())
    }

    /// Reads a handshake that arrived for rank `to` on `fabric`.
    pub fn open(sealed: &[u8], key: &Key, fabric: FabricKind, to: Name) -> Result<Self, Refusal> {
        let bytes = key.open(sealed).filter(|bytes| Self::is_one(bytes)).ok_or(Refusal::Foreign)?;
        let (prefix, rest) = Prefix::ref_from_prefix(bytes).map_err(|_| Refusal::Foreign)?;
        if prefix.to != to.0 || prefix.fabric != fabric_id(fabric) {
            return Err(Refusal::Foreign);
        }
        let from = Name(prefix.from.get());
        if prefix.version != VERSION {
            return Err(Refusal::Version { from, version: prefix.version.get() });
        }
        let (parameters, _) = Parameters::ref_from_prefix(rest).map_err(|_| Refusal::Foreign)?;
        let (link_id, max_datagram) =
            (parameters.link_id.get(), parameters.max_datagram.get().into());
        let [is_wanted, has_peers_secret] = [1, 2].map(|flag| parameters.flags.get() & flag != 0);
        let (is_hello, sealing) = (prefix.kind == HELLO, Sealing { is_wanted, has_peers_secret });
        let on_path = on_path(parameters.flags.get());
        Ok(Handshake { is_hello, fabric, from, to, link_id, max_datagram, sealing, on_path })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: Handshake = Handshake {
        is_hello: true,
        on_path: None,
        fabric: FabricKind::Verbs,
        from: Name(3),
        to: Name(4),
        link_id: 0x0807_0605_0403_0201,
        max_datagram: 1024,
        sealing: Sealing { is_wanted: true, has_peers_secret: false },
    };

    fn open(sealed: &[u8]) -> Result<Handshake, Refusal> {
        Handshake::open(sealed, &Key::new(b"job"), FabricKind::Verbs, Name(4))
    }

    #[test]
    fn the_layout_is_the_documented_one() {
        let sealed = SAMPLE.seal(&Key::new(b"job"));
        let expected = [1, 2, 6, 0, 3, 0, 0, 0, 4, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 4, 1, 0];
        assert_eq!((&sealed[..24], sealed.len()), (&expected[..], 56));
        assert_eq!(open(&sealed), Ok(SAMPLE));
    }

    #[test]
    fn another_key_another_rank_or_any_changed_byte_is_foreign() {
        let key = Key::new(b"job");
        assert_eq!(open(&SAMPLE.seal(&Key::new(b"other"))), Err(Refusal::Foreign));
        assert_eq!(open(&Handshake { to: Name(5), ..SAMPLE }.seal(&key)), Err(Refusal::Foreign));
        for at in 0..56 {
            let mut sealed = SAMPLE.seal(&key);
            assert_eq!(open(&sealed[..at]), Err(Refusal::Foreign));
            sealed[at] ^= 1;
            assert_eq!(open(&sealed), Err(Refusal::Foreign));
        }
    }

    #[test]
    fn a_longer_handshake_of_a_later_version_is_recognised() {
        let key = Key::new(b"job");
        let mut later = SAMPLE.seal(&key);
        later[2] = 9;
        assert_eq!(open(&key.seal(&later)), Err(Refusal::Version { from: Name(3), version: 9 }));
    }

    #[test]
    fn fuzz_handshakes_with_and_without_the_key() {
        let (key, fabric, to) = (Key::new(b"fuzz"), FabricKind::Udp, Name(0));
        let hello = Handshake { fabric, from: Name(1), to, ..SAMPLE };
        let sealed = hello.seal(&key);
        crate::tests::fuzz::fuzz(&[key.open(&sealed).unwrap()], 0.2, |bytes| {
            assert!(Handshake::open(bytes, &key, fabric, to).is_err());
            Handshake::open(&key.seal(bytes), &key, fabric, to).is_ok()
        });
    }
}
