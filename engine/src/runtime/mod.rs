//! The core and its public calls. Only this layer blocks or reads the clock.

mod blocking;
mod closing;
mod core;
mod driver;
pub(crate) mod engine;
mod nonblocking;
mod request;
pub(crate) mod setup;
mod site;
pub(crate) mod survey;
pub(crate) mod threads;
mod waiting;

pub use self::core::Core;
pub use request::{Completion, Payload, Request};
pub use setup::{Seat, join};
pub use threads::run;
