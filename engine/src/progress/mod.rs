//! The worker: the loop, and how a call waits for it. It gives the layers below their time.

mod bursts;
pub(crate) mod closing;
pub(crate) mod engine;
pub mod monitor;
pub(crate) mod sleeping;
pub(crate) mod strays;
pub(crate) mod thread;
pub(crate) mod waiting;
pub(crate) mod watching;
pub(crate) mod worker;
