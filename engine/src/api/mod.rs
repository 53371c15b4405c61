//! The public types. Each operation checks its arguments, starts a request, and perhaps waits for
//! it.

mod batch;
#[allow(unsafe_code)]
mod blocking;
mod calling;
#[allow(unsafe_code)]
mod collecting;
mod collective;
mod completing;
mod core;
pub mod datagram;
mod diagnosis;

mod forming;
mod group;
pub mod handoff;
mod idling;
mod levels;
pub mod lowlevel;
mod nonblocking;
mod operation;
mod registering;
mod request;
pub mod rpc;
pub(crate) mod seat;
mod serving;
pub(crate) mod threads;
mod worker_cell;

pub use self::core::Core;
pub use calling::{Answer, Pending};
pub use collective::{Barrier, Collective};
pub use completing::Waitable;
pub use diagnosis::Diagnosis;
pub use group::Group;
pub use levels::LinkState;
pub use operation::Operation;
pub use request::{Completion, Payload, PayloadMut, Request};
pub use seat::{Seat, join, join_by};
pub use threads::run;
