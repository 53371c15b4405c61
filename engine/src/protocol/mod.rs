//! What programs exchange: tagged messages, collectives and calls.
//!
//! Each protocol has its own eager frames and its own matching. They share the transfer layer, and
//! none knows which transport carries it. None blocks or reads a clock.

pub(crate) mod collective;
pub(crate) mod rpc;
pub(crate) mod tagged;
