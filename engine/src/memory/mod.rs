//! Where bytes wait: the program's buffers, and the pools that datagrams are built in.

mod buffer;
mod pool;

pub use buffer::Buffer;
pub(crate) use pool::{Block, Loan, Pool};
