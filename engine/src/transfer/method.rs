//! The choice of how a rendezvous moves its bytes, and every threshold that it goes by.

use std::ops::RangeInclusive;

use super::scheduler::Lane;
use crate::memory::Memory;
use crate::names::Peer;
use crate::transport::{Capabilities, Peers, Reach};
use crate::wire::frame::EAGER_MAX;
use crate::wire::transfer::OPTIMISTIC_MAX;

/// The lengths whose bytes may leave without a CTS, though they are too many for one frame.
pub(super) const OPTIMISTIC: RangeInclusive<usize> = EAGER_MAX + 1..=OPTIMISTIC_MAX;
/// From here, engine buffers go to a local peer in a single copy. Shorter ones are quicker through
/// the ring.
const SINGLE_COPY_MAPPED: usize = 16 << 10;
/// The same for any other memory, which the kernel copies. A shorter message takes a single copy only
/// in place of optimistic data, since its receiver would otherwise need the sender again.
const SINGLE_COPY_BY_KERNEL: usize = OPTIMISTIC_MAX + 1;
/// The same for a collective, whose two ends are both at hand. Up to here, two copies stay in the
/// caches, and are quicker than the kernel's one.
const SINGLE_COPY_COLLECTIVE: usize = (256 << 10) + 1;
/// From here, a network reads the program's memory. A shorter message is copied in less time than
/// its pieces and its registration are looked after.
const ZERO_COPY: usize = 32 << 10;
/// The same for memory that must be registered for this send alone. The copy that this spares
/// overlaps with the wire, and registering does not.
const ZERO_COPY_UNCACHED: usize = 1 << 20;
/// From here, RDMA moves memory whose registration is kept. A shorter message follows its RTS at
/// once, and so needs no round trip.
const RDMA: usize = OPTIMISTIC_MAX + 1;
/// The same for memory that must be registered for this transfer alone. Below it, a receive, a put
/// or a get goes through the staging area.
pub(super) const RDMA_UNCACHED: usize = 256 << 10;
/// So many optimistic sends to a peer may wait for their CTS. Beyond that the receiver lags, and has
/// no room to keep their bytes.
const MOST_OPTIMISTIC: u8 = 8;

/// What the sender needs of a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It ends once the receiver has the bytes.
    Received,
    /// The same, and until the CTS it can be given up without the receiver's word.
    Timed,
    /// It ends once its memory is needed no more.
    Buffered,
    /// The same, and nothing leaves before the CTS.
    OnRequest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// Copied into frames.
    Copied,
    SingleCopy,
    ZeroCopy,
}

pub(super) struct Choice {
    pub method: Method,
    /// The frames follow the RTS as optimistic data, and do not wait for the CTS.
    pub is_optimistic: bool,
    /// RDMA comes first, if there is a connection for it.
    pub prefers_rdma: bool,
}

pub(super) fn choose(
    peers: &mut Peers,
    (peer, lane): (Peer, &Lane),
    (memory, len): (&Memory, usize),
    mode: Mode,
    grain: usize,
) -> Choice {
    let may_follow = OPTIMISTIC.contains(&len)
        && mode != Mode::OnRequest
        && lane.optimistic_sends < MOST_OPTIMISTIC;

    let Some(bytes) = memory.contiguous().filter(|_| len > EAGER_MAX) else {
        return Choice { method: Method::Copied, is_optimistic: may_follow, prefers_rdma: false };
    };
    let Capabilities { single_copy, zero_copy, rdma } = peers.capabilities(peer, bytes);
    let is_kept = matches!(memory, Memory::One(buffer) if !buffer.is_borrowed());
    let from = match single_copy {
        // Chunks are whole pages, and none may cut a value in two.
        Reach::Free | Reach::ByKernel if !grain.is_power_of_two() => usize::MAX,
        Reach::ByKernel if mode == Mode::Buffered => SINGLE_COPY_COLLECTIVE,
        Reach::Free | Reach::ByKernel if !may_follow && mode != Mode::OnRequest => 0,
        Reach::Free => SINGLE_COPY_MAPPED,
        Reach::ByKernel => SINGLE_COPY_BY_KERNEL,
        Reach::Never => usize::MAX,
    };
    let is_worth = |reach, [cached, uncached]: [usize; 2]| match reach {
        Reach::Never => false,
        Reach::ByKernel if !is_kept => len >= uncached,
        Reach::ByKernel | Reach::Free => len >= cached,
    };
    let method = match () {
        () if len >= from => Method::SingleCopy,
        () if is_worth(zero_copy, [ZERO_COPY, ZERO_COPY_UNCACHED]) => Method::ZeroCopy,
        () => Method::Copied,
    };
    Choice {
        method,
        is_optimistic: may_follow && method != Method::SingleCopy,
        prefers_rdma: is_worth(rdma, [RDMA, RDMA_UNCACHED]),
    }
}
