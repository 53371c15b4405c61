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
//! has messages of bytes, [`Group`] typed messages and collectives, [`Scope`] both of those on
//! borrowed memory without blocking, [`rma`] one-sided operations, [`rpc`] calls and services,
//! [`asynchronous`] futures, and [`Config`] the settings.
//! The API has types and traits of
//! three other crates in it: `half` 2, `serde` 1 and `zerocopy` 0.8.

// A map of the source. A layer uses only those below it, which `tests/layers.rs` checks. The loop
// is `Engine::progress`, in `progress/engine.rs`.

// The public types: arguments in, a request started, a wait.
mod api;

// Launchers, joining a job, meeting a service, and opening transports.
mod bootstrap;

// The worker: the loop, waiting, idling and the progress thread.
mod progress;

// Tagged messages, collectives, calls and one-sided operations. No layer from here down blocks.
mod protocol;

// What those share: one scheduler for each peer, credit, and one rendezvous.
mod transfer;

// Reliable, ordered frames to any peer, over shared memory or a network.
mod transport;

// Buffers, pools and registrations; element types and their operations; the machine.
mod memory;
mod reduction;
mod topology;

// Formats, settings, plain types, and wrappers over C and the kernel.
mod config;
mod counters;
mod error;
mod names;
mod sys;
mod time;
mod wire;

#[cfg(doctest)]
#[path = "tests/borrowing.rs"]
mod borrowing;
#[cfg(test)]
mod tests;

pub use api::{
    Barrier, Borrowed, Cartesian, Claim, Collective, Completion, Core, Data, DataMut, Diagnosis,
    Group, Halo, LinkState, Message, Operation, Payload, PayloadMut, Request, Scope, Scoped, Seat,
    Strided, StridedMut, Waitable, asynchronous, datagram, handoff, join, join_by, lowlevel, rma,
    rpc, run,
};
pub use bootstrap::job::Exchange;
pub use config::Config;
pub use counters::{Counter, Counters};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use memory::{Buffer, Pinning, SharedBuffer};
pub use names::{FabricKind, Member, Rank, Source, Status, Tag, Tags};
pub use progress::monitor;
pub use reduction::{CustomOp, Element, Located, Op, Operator, Plain};
