//! What a driver with RC queue pairs does for the pool that manages them.

use super::Path;
use crate::wire::transfer::{QueuePairAddress, RdmaAddress};

/// The most work requests that one RC queue pair has outstanding.
pub(crate) const RC_DEPTH: usize = 16;

/// What mlx5 locks for one, with its share of the completion queue.
const LOCKED_BYTES: usize = 10 << 10;

/// How many of the `wanted` queue pairs a core may have, if so many cores share the process's limit on
/// locked memory. They take at most an eighth of that.
pub(crate) fn rc_queue_pairs_within(limit: Option<usize>, cores: usize, wanted: usize) -> usize {
    limit.map_or(wanted, |limit| wanted.min(limit / cores / 8 / LOCKED_BYTES))
}

#[cfg(feature = "verbs")]
pub(super) fn locked_bytes(queue_pairs: usize) -> usize {
    queue_pairs * LOCKED_BYTES
}

/// A place in the pool, and which of the queue pairs that have had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueuePairId {
    pub slot: u16,
    pub serial: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// An RDMA read or write of at least one byte.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub direction: Direction,
    pub local: RdmaAddress,
    pub remote: RdmaAddress,
    pub len: usize,
}

#[derive(Debug)]
#[cfg_attr(not(any(test, feature = "verbs")), allow(dead_code, reason = "it is for verbs"))]
pub(crate) enum QueuePairEvent {
    Created(QueuePairAddress),
    Connected,
    /// Its oldest work request has succeeded.
    Completed,
    Failed(String),
}

/// Making and connecting a queue pair take milliseconds, so each of those ends with an event.
pub(crate) trait RcQueuePairs {
    /// The slot is free. Unless the queue pair `allows_access`, its peer can use no key.
    fn create(&mut self, id: QueuePairId, path: Path, allows_access: bool);

    /// Follows [`QueuePairEvent::Created`].
    fn connect(&mut self, id: QueuePairId, theirs: QueuePairAddress);

    /// Frees the slot, in any state. From the return on, the device touches no memory for that queue
    /// pair or for its peer. Events about it may still come.
    fn destroy(&mut self, id: QueuePairId);

    /// The queue pair is connected, and has room.
    ///
    /// # Safety
    ///
    /// The local bytes stay valid and registered until the work has completed, or the queue pair has
    /// been destroyed or dropped. Nothing else uses those that a read writes.
    unsafe fn post(&mut self, id: QueuePairId, work: Work);

    fn next_event(&mut self) -> Option<(QueuePairId, QueuePairEvent)>;

    /// Whether an event is ready or will come, other than a completion.
    fn is_busy(&self) -> bool {
        false
    }

    /// Makes every connected queue pair fail.
    #[cfg(test)]
    fn inject_failure(&mut self);
}
