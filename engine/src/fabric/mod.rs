//! What carries bytes between cores.
//!
//! A network fabric implements [`Fabric`]: it moves datagrams and promises nothing, and a link on
//! top makes it reliable. [`shm`] loses nothing, so it carries frames without a link.

pub(crate) mod shm;
#[cfg(test)]
pub(crate) mod simulated;
#[cfg(feature = "verbs")]
pub(crate) mod verbs;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::config::Selection;
use crate::counters::Counters;
use crate::memory::{Block, Pool};
use crate::names::FabricKind;

/// The most completions, or records of one ring, that a turn of the loop takes.
pub(crate) const BATCH: usize = 40;
/// The longest header that [`Fabric::stage`] is given: a greeting, or an ack with its bitmap.
#[cfg(any(test, feature = "verbs"))]
pub(crate) const MAX_HEADER: usize = 64;

/// A fabric's number for the way to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path(pub u32);

/// Datagrams that may be lost, repeated or reordered, but arrive whole. No call blocks.
pub(crate) trait Fabric: Send {
    fn kind(&self) -> FabricKind;

    /// What a peer passes to [`Fabric::open_path`] to reach this core.
    fn address(&self) -> Vec<u8>;

    /// The longest datagram that this end carries, header included.
    fn max_datagram(&self) -> usize;

    /// Starts to find the way to a peer, or says why there can be none.
    fn open_path(&mut self, address: &[u8]) -> Result<Path, String>;

    /// Both ends of a path, for someone who wants to know why it does not work.
    fn describe(&self, path: Path) -> String;

    /// The memory that bodies are sent from.
    fn pool(&mut self) -> &mut Pool;

    /// Adds a datagram to the batch. The header is copied, and the body may be read at any time
    /// until its loan ends. False if the queue is full or the path is not ready: try again later.
    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool;

    /// Sends the batch, if there is one.
    fn ring_doorbell(&mut self);

    /// Takes up to [`BATCH`] completions, and returns how many. Each datagram among them is lent
    /// to `deliver` for the length of the call.
    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8], &mut Pool)) -> usize;

    /// A descriptor that becomes readable when [`Fabric::attend`] has work.
    fn events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Handles rare events. Unlike the other calls, this one may enter the kernel.
    fn attend(&mut self) {}

    /// Makes the device's queues fail, as after an error in a work request.
    #[cfg(test)]
    fn sabotage(&mut self) {
        unimplemented!("only a verbs queue pair can fail");
    }
}

/// What a core asks for when it opens a network fabric.
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "no network fabric"))]
pub(crate) struct Wishes<'a> {
    pub devices: &'a Selection,
    /// How many cores share the process's limits.
    pub cores: usize,
    /// The same throughout a job, and most likely different in any other.
    pub job_id: u32,
    /// Where background threads may run.
    pub cpus: &'a Arc<[u32]>,
    pub counters: &'a Counters,
}

/// A fabric, or why it is not supported here, or else a real error.
pub(crate) type Opened = Result<Result<Box<dyn Fabric>, String>, String>;

#[cfg(feature = "verbs")]
pub(crate) use verbs::open as open_network;

#[cfg(not(feature = "verbs"))]
pub(crate) fn open_network(_: &Wishes<'_>) -> Opened {
    Ok(Err("spinwire was built without its `verbs` feature".into()))
}
