//! Shared memory: one ring for each direction of each pair of cores on a host.

mod berth;
mod inlets;
mod neighbour;
mod outlets;
mod ring;
mod segment;
mod switchboard;

pub(crate) use berth::{BERTHS, Cut, Step};
pub(crate) use inlets::{Flow, Inlets};
pub(crate) use neighbour::Neighbour;
pub(crate) use outlets::Outlets;
pub(crate) use segment::Bell;
pub(crate) use switchboard::{Event, Line, Switchboard};
