//! The C library. `include/spinwire.h` is generated from the doc comments here, and starts with the
//! rules that every caller keeps. Each `unsafe` block that touches a caller's pointer rests on
//! them.
//!
//! A pointer to one object is taken as an `Option` of a reference, so NULL needs no `unsafe`.

#![allow(unsafe_code, reason = "all of it is a boundary with C")]
#![allow(non_camel_case_types, reason = "these are the names in C")]
#![allow(clippy::too_many_arguments, reason = "C has no builders")]

// In the order of the header.
mod error;

mod log;

mod config;

mod opening;

mod core;

mod messages;

mod requests;

mod completing;

mod groups;

mod grids;

mod elements;

mod data;

mod typed;

mod collectives;

mod describing;

mod calling;

mod serving;

mod admitting;

mod bulk;

mod regions;

mod windows;

mod accesses;

mod handoff;

mod memory;

mod counters;

// What the functions have in common.
mod arguments;
mod callbacks;
mod handles;
mod launch;

#[cfg(test)]
mod tests;
