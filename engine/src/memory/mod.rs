//! Where bytes wait: the program's buffers, the pools that datagrams are built in, and containers
//! that allocate nothing once they are reserved.

#[allow(unsafe_code)]
mod buffer;
mod chains;
mod copy;
mod drop_queue;
#[allow(unsafe_code)]
mod erased;
#[allow(unsafe_code)]
mod exposed;
#[allow(unsafe_code)]
mod heap;
#[allow(unsafe_code)]
mod pieces;
#[allow(unsafe_code)]
mod place;
#[allow(unsafe_code)]
mod pool;
mod queues;
#[allow(unsafe_code)]
mod region;
pub(crate) mod registration;
mod reserve;
#[allow(unsafe_code)]
mod runs;
#[allow(unsafe_code)]
mod shared;
mod store;

pub use buffer::Buffer;
pub(crate) use chains::Chains;
pub(crate) use copy::{copy, write_frame};
pub(crate) use drop_queue::DropQueue;
pub(crate) use erased::Erased;
pub(crate) use exposed::{Exposed, copy_racing};
pub(crate) use heap::{Heap, OwnHeap};
pub(crate) use pieces::Cursor;
pub use pieces::Memory;
pub(crate) use place::Layouts;
pub use place::Place;
pub(crate) use pool::{Block, BlockRef, Pool, ZeroCopyPart};
pub(crate) use queues::{Node, Nodes, Queue};
pub use region::Pinning;
pub(crate) use region::{Region, WeakRegion, addresses};
pub(crate) use reserve::{NoMemory, Reserve, Reserved, room_for, room_if_large};
pub(crate) use runs::{MAX_AXES, Runs, dense_strides};
pub use shared::SharedBuffer;
pub(crate) use store::{CHUNK, Store, Stored};
