//! The public types. Each operation checks its arguments, starts a request, and perhaps waits for
//! it.

pub mod asynchronous;
mod batch;
#[allow(unsafe_code)]
mod blocking;
mod cartesian;
#[allow(unsafe_code)]
mod collecting;
mod collective;
mod completing;
mod core;
pub mod datagram;
mod diagnosis;
mod forming;
mod group;
mod halo;
pub mod handoff;
mod idling;
mod levels;
pub mod lowlevel;
mod nonblocking;
mod operation;
mod planned;
mod registering;
mod request;
#[allow(unsafe_code)]
pub mod rma;
pub mod rpc;
#[allow(unsafe_code)]
mod scope;
pub(crate) mod seat;
pub(crate) mod threads;
#[allow(unsafe_code)]
mod typed;
mod worker_cell;

pub use self::core::Core;
pub use cartesian::Cartesian;
pub use collective::{Barrier, Collective};
pub use completing::Waitable;
pub use diagnosis::Diagnosis;
pub use group::Group;
pub use halo::Halo;
pub use levels::LinkState;
pub use operation::Operation;
pub use request::{Completion, Payload, PayloadMut, Request};
pub use scope::{Scope, Scoped};
pub use seat::{Seat, join, join_by};
pub use threads::run;
pub use typed::{Borrowed, Claim, Data, DataMut, Message, Strided, StridedMut};
