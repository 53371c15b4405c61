//! Reads and writes of any length. Each is cut into work requests, and those of one connection take
//! turns in its send queue.

use super::connecting::Connection;
use super::{Rdma, State};
use crate::counters::Counter;
use crate::memory::{Node, Reserve};
use crate::names::Peer;
use crate::transport::net::driver::{QueuePairEvent, RC_DEPTH, Work};

/// The longest work request. A full send queue of these keeps a card busy for half a millisecond.
const CHUNK: usize = 1 << 20;

pub(super) struct Operation {
    token: u64,
    /// `None` once its connection has closed.
    peer: Option<Peer>,
    work: Work,
    posted: usize,
    completed: usize,
}

/// News of the operation that was started with this token.
#[derive(Clone, Copy)]
pub(crate) enum RdmaEvent {
    /// Its next `len` bytes have been moved. With the last of them, it has ended.
    Moved { token: u64, len: usize, is_last: bool },
    /// It has ended, and may have moved any of the rest.
    Failed { token: u64 },
}

impl Rdma<'_> {
    /// Starts an operation on the open connection to `peer`. `None` if there is no memory for one more.
    ///
    /// # Safety
    ///
    /// The local bytes stay valid and registered until it has ended or is cancelled, or the network
    /// has been dropped. Nothing else uses those that a read has yet to write.
    pub unsafe fn start(&mut self, peer: Peer, token: u64, work: Work) -> Option<Node> {
        let slot = usize::from(self.connection(peer)?.id.slot);
        let State { pool, operations, .. } = self.state;
        operations.reserve_total(operations.len() + 1).ok()?;
        let operation = Operation { token, peer: Some(peer), work, posted: 0, completed: 0 };
        let node = operations.push(&mut pool[slot].as_mut()?.waiting, operation);
        self.post(slot);
        Some(node)
    }

    /// Fills a connection's send queue.
    fn post(&mut self, slot: usize) {
        let State { pool, operations, .. } = self.state;
        let Some(Connection { id, waiting, posted, outstanding, .. }) = &mut pool[slot] else {
            return;
        };
        while outstanding.len() < RC_DEPTH
            && let Some((node, &Operation { work, posted: at, .. })) = operations.front(waiting)
        {
            let len = CHUNK.min(work.len - at);
            let part =
                Work { local: work.local.plus(at), remote: work.remote.plus(at), len, ..work };
            // SAFETY: `start` was promised that. An operation with work outstanding ends only with its
            // last completion, or after its queue pair has been destroyed.
            unsafe { self.queue_pairs.post(*id, part) };
            outstanding.push_back((node, len));
            operations[node].posted += len;
            operations.requeue(node, waiting, posted);
            if at + len < work.len {
                operations.requeue(node, posted, waiting);
            }
        }
    }

    /// Ends an operation whose end has not been reported. If the device has any of it, that closes its
    /// connection.
    pub fn cancel(&mut self, node: Node) {
        if let Operation { peer: Some(peer), posted, completed, .. } = self.state.operations[node] {
            if posted == completed
                && let Some(slot) = self.connection(peer).map(|it| usize::from(it.id.slot))
                && let Some(connection) = &mut self.state.pool[slot]
            {
                self.state.operations.remove(&mut connection.waiting, node);
                return;
            }
            self.disconnect(peer);
        }
        self.state.operations.remove(&mut self.state.failed, node);
    }

    pub(super) fn fail_operations(&mut self, connection: Connection) {
        let State { operations, failed, .. } = self.state;
        for mut queue in [connection.posted, connection.waiting] {
            while let Some((node, _)) = operations.front(&queue) {
                operations[node].peer = None;
                operations.requeue(node, &mut queue, failed);
            }
        }
    }

    /// Takes in what the driver has to report, up to the next news of an operation.
    pub fn next_event(&mut self) -> Option<RdmaEvent> {
        if self.state.operations.len() > 0 {
            self.check_on_stalled();
        }
        loop {
            if let Some(Operation { token, .. }) = self.state.operations.pop(&mut self.state.failed)
            {
                return Some(RdmaEvent::Failed { token });
            }
            let (id, event) = self.queue_pairs.next_event()?;
            let Some(peer) = self.by_id(id).map(|connection| connection.peer) else { continue };
            match event {
                QueuePairEvent::Created(address) => self.on_created(peer, address),
                QueuePairEvent::Connected => self.on_connected(peer),
                QueuePairEvent::Completed => return self.on_completed(id.slot.into()),
                QueuePairEvent::Failed(why) => {
                    self.counters.bump(Counter::RcFailures);
                    // A card that keeps failing must not flood the log.
                    if self.counters.get(Counter::RcFailures).is_power_of_two() {
                        let rank = self.table.job.own;
                        tracing::info!(
                            "rank {rank}: an RC queue pair has failed, so UD takes over: {why}"
                        );
                    }
                    self.disconnect(peer);
                }
            }
        }
    }

    fn on_completed(&mut self, slot: usize) -> Option<RdmaEvent> {
        let State { pool, operations, peers, .. } = self.state;
        let connection = pool[slot].as_mut()?;
        let (node, len) = connection.outstanding.pop_front()?;
        (connection.used_at, peers[connection.peer].unused) = (self.clock.now(), 0);
        operations[node].completed += len;
        let Operation { token, work, completed, .. } = operations[node];
        if completed == work.len {
            operations.remove(&mut connection.posted, node);
        }
        self.post(slot);
        Some(RdmaEvent::Moved { token, len, is_last: completed == work.len })
    }
}
