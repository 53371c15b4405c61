//! The core and its public calls. Only this layer blocks or reads the clock.

mod blocking;
mod bursts;
mod calling;
mod closing;
mod collecting;
mod collective;
mod core;
mod driver;
pub(crate) mod engine;
#[allow(unsafe_code)]
pub mod foreign;
mod forming;
mod group;
mod idling;
mod levels;
mod nonblocking;
mod operation;
mod registering;
mod request;
mod serving;
pub(crate) mod setup;
mod site;
mod sleeping;
pub(crate) mod survey;
pub(crate) mod threads;
mod waiting;

pub use self::core::Core;
pub use calling::{Answer, Pending};
pub use collective::{Barrier, Collective};
pub use group::Group;
pub use levels::LinkState;
pub use operation::Operation;
pub use request::{Completion, Payload, PayloadMut, Request};
pub use setup::{Seat, join, join_by};
pub use threads::run;
