//! The worker: the loop, and how an operation waits for it. It gives the layers below their time.

mod asynchronous;
pub(crate) mod closing;
pub(crate) mod engine;
pub(crate) mod finishing;
pub(crate) mod idling;
pub(crate) mod messages;
pub mod monitor;
pub(crate) mod request;
pub(crate) mod sleeping;
pub(crate) mod thread;
pub(crate) mod waiting;
mod watchdog;
pub(crate) mod watching;
pub(crate) mod worker;
