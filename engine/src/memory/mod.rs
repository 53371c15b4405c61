//! Where bytes wait: the program's buffers, and the pools that datagrams are built in.

mod buffer;
mod copy;
mod pool;

pub use buffer::Buffer;
pub(crate) use copy::copy;
pub(crate) use pool::{Block, Loan, Pool};
