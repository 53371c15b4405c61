//! Typed messages within a group.

mod blocking;
mod claim;
mod data;
mod message;
mod request;
mod strided;

pub use claim::Claim;
pub use data::{Borrowed, Data, DataMut, Untyped};
pub use message::Message;
pub(super) use request::{Ends, GroupRequest};
pub use strided::{Strided, StridedMut};
