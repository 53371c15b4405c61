//! Registrations with an RDMA device, which are slow to make and few to have.

mod cache;
mod pool;
mod race;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;

pub(crate) use cache::{Cache, Lease, Policy};
pub(crate) use pool::Member;
pub(crate) use race::Race;

/// A registration, which ends when this is dropped.
pub(crate) trait Pin: Send {
    fn key(&self) -> u32;
}

pub(crate) trait Registrar: Send {
    /// Lets the device read the whole pages at these addresses.
    fn register(&self, pages: Range<usize>) -> io::Result<Box<dyn Pin>>;
}
