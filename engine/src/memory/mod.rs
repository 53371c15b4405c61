//! Where bytes wait: the program's buffers, the pools that datagrams are built in, and containers
//! that allocate nothing once they are reserved.

#[allow(unsafe_code)]
mod buffer;
mod chains;
mod copy;
#[allow(unsafe_code)]
mod erased;
#[allow(unsafe_code)]
mod heap;
#[allow(unsafe_code)]
mod pool;
mod queues;
#[allow(unsafe_code)]
mod region;
pub(crate) mod registration;
#[allow(unsafe_code)]
mod shared;
mod store;

pub use buffer::Buffer;
pub(crate) use chains::Chains;
pub(crate) use copy::copy;
pub(crate) use erased::Erased;
pub(crate) use heap::{Heap, OwnHeap};
pub(crate) use pool::{Block, Loan, Pool, Tail};
pub(crate) use queues::{Nodes, Queue};
pub use region::Pinning;
pub(crate) use region::{Region, Witness, addresses};
pub use shared::SharedBuffer;
pub(crate) use store::{CHUNK, Store, Stored};
