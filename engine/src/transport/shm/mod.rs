//! Shared memory: one ring for each direction of each pair of cores on a host.

mod control;
mod peer_memory;
mod peers;
mod receive_rings;
mod ring;
mod segment;
mod send_rings;
mod single_copy;
mod slot;

pub(crate) use peers::Shm;
pub(super) use send_rings::SendRings;
pub(crate) use single_copy::{Get, GetProgress};
