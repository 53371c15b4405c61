//! The choice of how a rendezvous moves its bytes, and every threshold that it goes by.

use super::scheduler::Lane;
use crate::memory::Memory;
use crate::names::Peer;
use crate::transport::{Capabilities, Peers, Reach};
use crate::wire::frame::EAGER_MAX;
use crate::wire::transfer::OPTIMISTIC_MAX;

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
    /// With `is_kept`, a new registration stays with the buffer.
    ZeroCopy {
        is_kept: bool,
    },
}

/// Also tells whether the frames follow the RTS as optimistic data, or wait for the CTS.
pub(super) fn choose(
    peers: &mut Peers,
    (peer, lane): (Peer, &Lane),
    (memory, len): (&Memory, usize),
    mode: Mode,
    grain: usize,
) -> (Method, bool) {
    let may_follow = (EAGER_MAX + 1..=OPTIMISTIC_MAX).contains(&len)
        && mode != Mode::OnRequest
        && lane.optimistic_sends < MOST_OPTIMISTIC;

    let Some(bytes) = memory.contiguous().filter(|_| len > EAGER_MAX) else {
        return (Method::Copied, may_follow);
    };
    let Capabilities { single_copy, zero_copy } = peers.capabilities(peer, bytes);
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
    let method = match zero_copy {
        _ if len >= from => return (Method::SingleCopy, false),
        Reach::Free if len >= ZERO_COPY => Method::ZeroCopy { is_kept },
        Reach::ByKernel if len >= if is_kept { ZERO_COPY } else { ZERO_COPY_UNCACHED } => {
            Method::ZeroCopy { is_kept }
        }
        _ => Method::Copied,
    };
    (method, may_follow)
}
