//! What programs exchange: tagged messages, collectives and calls.
//!
//! Each protocol has its own eager frames and its own matching. They share the transfer layer, and
//! none knows which transport carries it. None blocks or reads a clock.

pub(crate) mod collective;
#[allow(unsafe_code)]
pub(crate) mod rma;
pub(crate) mod rpc;
pub(crate) mod tagged;

/// A core holds at most so many sends and receives, and as many calls. One more is refused, unless
/// it is a send that ends at once.
pub(crate) const MAX_REQUESTS: usize = 1 << 20;
