//! Reliable tagged messages and collectives between pinned cores, over shared memory, RDMA and UDP.
//!
//! Each core is a rank with its own queues. After set-up, a message takes no lock and allocates
//! nothing, and a short one on shared memory or RDMA makes no system call.
//!
//! ```
//! use spinwire::{Config, Rank, Source, Tag};
//!
//! let heard = spinwire::run(Config::from_env()?.cores(2), |core| {
//!     let next = Rank((core.rank().0 + 1) % core.size());
//!     core.send(next, Tag(7), b"hello")?;
//!     let mut inbox = [0; 64];
//!     let status = core.recv(Source::Any, Tag(7), &mut inbox)?;
//!     assert_eq!(&inbox[..status.len], b"hello");
//!     Ok::<_, spinwire::Error>(status.rank)
//! })?;
//! assert_eq!(heard, [Rank(1), Rank(0)]);
//! # Ok::<(), spinwire::Error>(())
//! ```
//!
//! [`run`] gives each core a thread; [`Core::open`] and [`join`] use the program's own. [`Core`]
//! has the calls, [`Group`] the collectives, and [`Config`] the settings. The API has types and traits of
//! two other crates in it: `half` 2 and `serde` 1.

// A map of the source. A module uses only those below it, except that `config` asks `job` to check
// a launcher and an address, and `error` names why a call failed. The loop is `Engine::turn`, in
// `runtime/engine.rs`.

// What `spinwire doctor` reports.
mod diagnosis;

// The raw endpoint, and the public names for calls.
pub mod datagram;
pub mod rpc;

// The core, its loop and the public calls. The layers from `calls` to `link` never block.
mod runtime;

// Rings between threads, and watching a core from outside.
pub mod handoff;
pub mod monitor;

// Meeting peers outside the job, at a service's address.
mod service;

// Calls and replies.
mod calls;

// Groups, and collectives as schedules of transfers.
mod collective;

// The types that collectives carry, and the operations that combine them.
mod reduction;

// Tags, matching, eager and rendezvous transfers, credit.
mod message;

// The choice of a fabric for each peer, the handshake, the peer table.
mod connect;

// Reliability for one peer on a network.
mod link;

// Learning ranks and addresses from the job's other processes.
mod job;

// Shared-memory rings, and one trait for batches of datagrams.
mod fabric;

// Registrations with an RDMA device: the cache, and the pools that share a budget.
mod pinning;

// Keeping a busy core alive; buffers and pools; the machine, and placement on it.
mod housekeeping;
mod memory;
mod topology;

// Formats, settings, plain types, and wrappers over C and the kernel.
mod config;
mod counters;
mod error;
mod names;
mod sys;
mod time;
mod wire;

#[cfg(test)]
mod tests;

pub use config::Config;
pub use counters::{Counter, Counters};
pub use diagnosis::Diagnosis;
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use job::Exchange;
pub use memory::{Buffer, Pinning, SharedBuffer};
pub use names::{FabricKind, Rank, Source, Status, Tag, Tags};
pub use reduction::{CustomOp, Element, Located, Op, Operator};
#[doc(hidden)]
pub use runtime::foreign;
pub use runtime::{
    Barrier, Collective, Completion, Core, Group, LinkState, Operation, Payload, PayloadMut,
    Request, Seat, join, join_by, run,
};
