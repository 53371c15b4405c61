//! libibverbs, with each object owned by a type that frees it.
//!
//! Every object holds on to the one it was made from, so they are freed in an order that the
//! library accepts whichever is dropped first.

mod completion_queue;
mod connected;
mod device;
mod domain;
mod fork;
mod library;
mod queue_pair;

use std::io;
use std::ptr::NonNull;

pub(crate) use completion_queue::CompletionQueue;
pub(crate) use connected::{ConnectedQueuePair, Connection};
pub(crate) use device::{Device, DeviceEvent};
pub(crate) use domain::{AddressHandle, Domain, Registration};
pub(super) use fork::copies_on_fork;
pub(crate) use queue_pair::{Capacity, QueuePair};

/// For calls that return null and set `errno`.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// For calls that return an error number, or −1 and set `errno`.
#[inline(always)]
fn checked(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}
