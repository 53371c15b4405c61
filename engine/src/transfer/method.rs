//! The choice of how a rendezvous moves its bytes, and every threshold that it goes by.

use crate::memory::Memory;
use crate::names::Peer;
use crate::transport::{Capabilities, Peers, Reach};
use crate::wire::frame::EAGER_MAX;

/// From here, engine buffers go to a local peer in a single copy. Shorter ones are quicker through
/// the ring.
const SINGLE_COPY_MAPPED: usize = 16 << 10;
/// The same for any other memory. The ring needs the sender at hand, as a blocking one is, whereas
/// a receiver can make a single copy while the sender computes.
const SINGLE_COPY_STARTED: usize = 64 << 10;
const SINGLE_COPY_BLOCKING: usize = 192 << 10;
/// From here, a network reads the program's memory. A shorter message is copied in less time than
/// its pieces and its registration are looked after.
const ZERO_COPY: usize = 32 << 10;
/// The same for memory that must be registered for this send alone. The copy that this spares
/// overlaps with the wire, and registering does not.
const ZERO_COPY_UNCACHED: usize = 1 << 20;

/// How the two ends of a transfer behave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// The sender blocks until the receiver has the bytes.
    Blocking,
    /// The sender may compute until then.
    Started,
    /// The receiver reduces or appends the bytes as they arrive, so they come in frames. The send
    /// ends when the last has left.
    Streamed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// Copied into frames, after the CTS.
    Copied,
    /// The same, and also right behind the RTS, in case a receive is posted.
    Optimistic,
    SingleCopy,
    /// With `is_kept`, a new registration stays with the buffer.
    ZeroCopy {
        is_kept: bool,
    },
}

pub(super) fn choose(peers: &mut Peers, peer: Peer, memory: &mut Memory, mode: Mode) -> Method {
    let Some(buffer) = memory.buffer().filter(|buffer| buffer.len() > EAGER_MAX) else {
        return Method::Copied;
    };
    let (Capabilities { optimistic, single_copy, zero_copy }, len) =
        (peers.capabilities(peer, buffer), buffer.len());
    let by_kernel = if mode == Mode::Blocking { SINGLE_COPY_BLOCKING } else { SINGLE_COPY_STARTED };
    let is_kept = !buffer.is_borrowed();
    match (single_copy, zero_copy) {
        (_, Reach::Free) if len >= ZERO_COPY => Method::ZeroCopy { is_kept },
        (_, Reach::ByKernel) if len >= if is_kept { ZERO_COPY } else { ZERO_COPY_UNCACHED } => {
            Method::ZeroCopy { is_kept }
        }
        _ if mode == Mode::Streamed => Method::Copied,
        (Reach::Free, _) if len >= SINGLE_COPY_MAPPED => Method::SingleCopy,
        (Reach::ByKernel, _) if len >= by_kernel => Method::SingleCopy,
        _ if optimistic && len < by_kernel => Method::Optimistic,
        _ => Method::Copied,
    }
}
