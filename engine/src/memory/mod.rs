//! Where bytes wait: the program's buffers, the pools that datagrams are built in, and containers
//! that allocate nothing once they are reserved.

mod buffer;
mod chains;
mod copy;
#[allow(unsafe_code)]
mod erased;
mod pool;
mod queues;
mod store;

pub use buffer::Buffer;
pub(crate) use chains::Chains;
pub(crate) use copy::copy;
pub(crate) use erased::Erased;
pub(crate) use pool::{Block, Loan, Pool};
pub(crate) use queues::{Nodes, Queue};
pub(crate) use store::{CHUNK, Store, Stored};
