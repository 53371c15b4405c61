//! Shared memory: one ring for each direction of each pair of cores on a host.

mod inlets;
mod outlets;
mod ring;
mod segment;
mod switchboard;

pub(crate) use inlets::{Flow, Inlets};
pub(crate) use outlets::Outlets;
pub(crate) use switchboard::{Event, Line, Switchboard};
