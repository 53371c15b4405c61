//! Shared memory: one ring for each direction of each pair of cores on a host.

#[allow(unsafe_code)]
mod cells;
mod control;
mod peer_memory;
mod peers;
mod receive_rings;
mod ring;
mod segment;
mod send_rings;
mod single_copy;
mod slot;
mod staging;

pub(crate) use peer_memory::PeerMemory;
pub(crate) use peers::Shm;
pub(super) use segment::STAGING_LEN;
pub(super) use send_rings::SendRings;
pub(crate) use single_copy::Get;
pub(crate) use slot::Step as GetStep;
