//! Shared memory: one ring for each direction of each pair of cores on a host.

mod control;
mod neighbour;
mod peers;
mod receive_rings;
mod ring;
mod segment;
mod send_rings;
mod slot;

pub(crate) use control::{ControlSocket, Event, Line};
pub(crate) use neighbour::Neighbour;
pub(crate) use peers::Shm;
pub(crate) use receive_rings::{Flow, ReceiveRings};
pub(crate) use segment::Doorbell;
pub(crate) use send_rings::SendRings;
pub(crate) use slot::{Cut, SLOTS, Step};
