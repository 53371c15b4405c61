//! The core and its public calls. It gives the layers below their time, and does the waiting.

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
mod seat;
mod serving;
pub(crate) mod setup;
mod site;
mod sleeping;
mod strays;
pub(crate) mod survey;
pub(crate) mod threads;
mod waiting;
mod watching;

pub use self::core::Core;
pub use calling::{Answer, Pending};
pub use collective::{Barrier, Collective};
pub use group::Group;
pub use levels::LinkState;
pub use operation::Operation;
pub use request::{Completion, Payload, PayloadMut, Request};
pub use seat::Seat;
pub use setup::{join, join_by};
pub use threads::run;
