//! What messages and their ends are called.

use std::fmt;
use std::ops::{Index, IndexMut};

/// The number of a core within its job, from 0 to [`Core::size`](crate::Core::size) − 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A label that a receive selects messages by. All 64 bits are the program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The senders that a receive accepts. A [`Rank`] converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Any rank, this core included.
    Any,
    /// This rank alone.
    Rank(Rank),
}

impl From<Rank> for Source {
    fn from(rank: Rank) -> Self {
        Source::Rank(rank)
    }
}

/// The other end of a message within a [`Group`](crate::Group). An index, an `Option` of one, a
/// [`Rank`] and a [`Source`] all convert into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Member {
    /// The member at this index in the group.
    Index(usize),
    /// The member that has this rank in the job.
    Rank(Rank),
    /// For a receive: any member, this core included.
    Any,
    /// No member, as beyond the edge of a grid. The operation succeeds at once and does nothing.
    /// Its status names this core, and has a count of 0.
    #[doc(alias = "MPI_PROC_NULL")]
    Nobody,
}

impl From<usize> for Member {
    #[inline]
    fn from(index: usize) -> Self {
        Member::Index(index)
    }
}

impl From<Option<usize>> for Member {
    #[inline]
    fn from(index: Option<usize>) -> Self {
        index.map_or(Member::Nobody, Member::Index)
    }
}

impl From<Rank> for Member {
    #[inline]
    fn from(rank: Rank) -> Self {
        Member::Rank(rank)
    }
}

impl From<Source> for Member {
    #[inline]
    fn from(source: Source) -> Self {
        match source {
            Source::Any => Member::Any,
            Source::Rank(rank) => Member::Rank(rank),
        }
    }
}

/// The tags that a receive accepts. A [`Tag`] converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tags {
    /// Any tag.
    Any,
    /// This tag alone.
    Only(Tag),
    /// Every tag that agrees with `tag` in the bits that are not set in `ignore`.
    ///
    /// Matching takes constant time for the first 12 masks that a core uses, where any source counts
    /// apart from a named one. With a further mask it searches. The first use of a mask allocates.
    Masked {
        /// The bits to agree with.
        tag: Tag,
        /// The bits that need not agree.
        ignore: u64,
    },
}

impl From<Tag> for Tags {
    fn from(tag: Tag) -> Self {
        Tags::Only(tag)
    }
}

/// Describes a message that was received, probed or sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The other end: who sent the message or, for a send, who it went to.
    pub rank: Rank,
    /// The message's tag.
    pub tag: Tag,
    /// The message's length in bytes.
    pub len: usize,
    /// Its length in elements. For the methods of [`Core`](crate::Core), those are bytes.
    pub count: usize,
    /// The other end's index in the message's group. For the methods of `Core`, that is its rank.
    pub index: usize,
}

impl Status {
    /// Of a message of bytes, in the whole job.
    #[inline(always)]
    pub(crate) fn of_bytes(rank: Rank, tag: Tag, len: usize) -> Status {
        Status { rank, tag, len, count: len, index: rank.0 as usize }
    }
}

/// A way for bytes to travel between two cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FabricKind {
    /// Rings in shared memory, within one host.
    Shm,
    /// UD queue pairs on InfiniBand or RoCE.
    Verbs,
    /// UDP over IPv4 or IPv6, through the kernel.
    Udp,
    /// The same UDP, which this end passes by AF_XDP. The other end may use either.
    Xdp,
}

impl FabricKind {
    /// Those that two cores agree on, in the order of their declaration.
    pub(crate) const ALL: [FabricKind; 3] = [FabricKind::Shm, FabricKind::Verbs, FabricKind::Udp];

    /// A pair of cores uses the highest that both can run.
    pub(crate) fn priority(self) -> u32 {
        match self {
            FabricKind::Shm => 100,
            FabricKind::Verbs => 50,
            FabricKind::Udp | FabricKind::Xdp => 10,
        }
    }

    /// The name that settings and reports use.
    pub fn name(self) -> &'static str {
        match self {
            FabricKind::Shm => "shm",
            FabricKind::Verbs => "verbs",
            FabricKind::Udp => "udp",
            FabricKind::Xdp => "xdp",
        }
    }
}

impl fmt::Display for FabricKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A core's own number for a peer, given out densely on first contact. The protocols
/// know peers only by this, so a peer need not be a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer(pub u32);

impl Peer {
    /// The core itself.
    pub const OWN: Peer = Peer(0);
}

/// One layer's state for each peer.
pub(crate) struct PerPeer<T>(Vec<T>);

impl<T> Default for PerPeer<T> {
    fn default() -> Self {
        PerPeer(Vec::new())
    }
}

impl<T> PerPeer<T> {
    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&T> {
        self.0.get(peer.0 as usize)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut T> {
        self.0.get_mut(peer.0 as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &T)> {
        (0..).map(Peer).zip(&self.0)
    }

    pub fn len(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn push(&mut self, state: T) -> Peer {
        self.0.push(state);
        Peer(self.0.len() as u32 - 1)
    }
}

impl<T: Default> PerPeer<T> {
    /// The peer's state, made if this is the first use.
    #[inline(always)]
    pub fn entry(&mut self, peer: Peer) -> &mut T {
        if peer.0 as usize >= self.0.len() {
            self.grow(peer);
        }
        &mut self[peer]
    }

    #[cold]
    fn grow(&mut self, peer: Peer) {
        self.0.resize_with(peer.0 as usize + 1, T::default);
    }
}

impl<T> Index<Peer> for PerPeer<T> {
    type Output = T;

    #[inline]
    fn index(&self, peer: Peer) -> &T {
        &self.0[peer.0 as usize]
    }
}

impl<T> IndexMut<Peer> for PerPeer<T> {
    #[inline]
    fn index_mut(&mut self, peer: Peer) -> &mut T {
        &mut self.0[peer.0 as usize]
    }
}

/// What a core calls a peer in handshakes. A member of its job goes by its rank. Any other peer is
/// given a name of its own when the two meet, so one that restarts is a stranger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name(pub u32);

impl Name {
    /// The first that is no rank.
    pub const FIRST_EXTERNAL: Name = Name(1 << 31);

    /// Both ends of a handshake between cores that are outside any job.
    pub const BY_ADDRESS: Name = Name(u32::MAX);

    pub fn rank(self) -> Option<Rank> {
        (self < Name::FIRST_EXTERNAL).then_some(Rank(self.0))
    }
}

impl From<Rank> for Name {
    fn from(rank: Rank) -> Name {
        Name(rank.0)
    }
}

/// What other cores may do to exposed memory. Join them with `|`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rights(u8);

impl Rights {
    pub(crate) const NONE: Rights = Rights(0);
    /// To get from it.
    pub const READ: Rights = Rights(1);
    /// To put into it.
    pub const WRITE: Rights = Rights(2);
    /// To use atomics and `accumulate` on it. Those both read and write.
    pub const ATOMIC: Rights = Rights(4);
    /// All three.
    pub const ALL: Rights = Rights(7);

    /// Whether it has every right of `other`.
    #[inline(always)]
    pub fn contains(self, other: Rights) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn bits(self) -> u8 {
        self.0
    }

    pub(crate) fn from_bits(bits: u8) -> Rights {
        Rights(bits & Rights::ALL.0)
    }
}

impl std::ops::BitOr for Rights {
    type Output = Rights;

    fn bitor(self, other: Rights) -> Rights {
        Rights(self.0 | other.0)
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(Rights::READ, "READ"), (Rights::WRITE, "WRITE"), (Rights::ATOMIC, "ATOMIC")];
        let names = all.into_iter().filter(|right| self.contains(right.0)).map(|right| right.1);
        f.write_str(&Vec::from_iter(names).join(" | "))
    }
}
