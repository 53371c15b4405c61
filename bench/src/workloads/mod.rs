//! What the ranks do in each benchmark.

mod calls;
pub mod collective;
mod contents;
pub mod datagram;
pub mod handoff;
pub mod incast;
pub mod jitter;
pub mod one_sided;
pub mod pair;
pub mod rpc;
mod schedule;
pub mod steps;
