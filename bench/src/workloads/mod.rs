//! What the ranks do in each benchmark.

mod bulk;
mod calls;
pub mod collective;
mod contents;
pub mod datagram;
pub mod echo;
pub mod handoff;
pub mod incast;
pub mod jitter;
pub mod one_sided;
mod open_loop;
pub mod pair;
pub mod rpc;
mod schedule;
pub mod steps;
