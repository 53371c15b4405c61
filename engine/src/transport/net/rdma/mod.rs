//! RDMA reads and writes, over a bounded pool of RC queue pairs beside a network's links.
//!
//! Nothing depends on a connection. It may be closed at any moment, which fails its operations, and
//! whoever started them then uses frames. Closing is also how access is taken back in a hurry.

mod connecting;
mod operations;
mod staging;

use std::collections::VecDeque;
use std::io;

pub(crate) use operations::RdmaEvent;
pub(crate) use staging::Staged;

use self::connecting::{Connection, History};
use self::operations::Operation;
use self::staging::Staging;
use super::Net;
use super::connections::Connections;
use super::driver::RcQueuePairs;
use crate::counters::Counters;
use crate::memory::registration::Cache;
use crate::memory::{Nodes, Queue, Reserve};
use crate::names::{Peer, PerPeer};
use crate::time::Time;
use crate::transport::clock::Clock;
use crate::transport::table::PeerTable;
use crate::wire::transfer::{Epoch, Notice};

/// The operations that there is room for at first.
const FIRST_OPERATIONS: usize = 1024;

pub(super) struct State {
    pool: Vec<Option<Connection>>,
    peers: PerPeer<History>,
    /// The last queue pair's.
    serial: u32,
    operations: Nodes<Operation>,
    /// Operations of connections that have closed, until that is reported.
    failed: Queue,
    /// What is to be sent over the links.
    notices: VecDeque<(Peer, Epoch, Notice)>,
    staging: Staging,
    /// When stalled connections were last looked for.
    checked_at: Time,
}

impl State {
    pub fn has_events(&self) -> bool {
        !self.failed.is_empty()
    }

    /// When stalled connections are next to be looked for.
    pub fn next_check(&self) -> Time {
        if self.operations.len() > 0 { self.checked_at + connecting::STALL } else { Time::NEVER }
    }
}

/// A network's RDMA, with all that it works on.
pub(crate) struct Rdma<'a> {
    state: &'a mut State,
    queue_pairs: &'a mut dyn RcQueuePairs,
    pub cache: &'a mut Cache,
    links: &'a mut Connections,
    table: &'a PeerTable,
    clock: &'a Clock,
    counters: &'a Counters,
}

impl Net {
    /// Gives the network a pool of so many RC queue pairs, if its driver has any.
    pub fn use_rdma(&mut self, size: usize, node: Option<u32>) -> io::Result<()> {
        if size > 0 && self.driver.rc_queue_pairs().is_some() {
            let mut state = State {
                pool: std::iter::repeat_with(|| None).take(size).collect(),
                peers: PerPeer::default(),
                serial: 0,
                operations: Nodes::default(),
                failed: Queue::default(),
                notices: VecDeque::new(),
                staging: Staging::new(node),
                checked_at: Time::default(),
            };
            state.operations.reserve_total(FIRST_OPERATIONS).or(Err(io::ErrorKind::OutOfMemory))?;
            self.rdma = Some(Box::new(state));
        }
        Ok(())
    }

    pub(in crate::transport) fn has_rdma(&self) -> bool {
        self.rdma.is_some()
    }

    pub(in crate::transport) fn rdma<'a>(
        &'a mut self,
        table: &'a PeerTable,
        clock: &'a Clock,
    ) -> Option<Rdma<'a>> {
        Some(Rdma {
            state: self.rdma.as_mut()?,
            queue_pairs: self.driver.rc_queue_pairs()?,
            cache: self.cache.as_mut()?,
            links: &mut self.connections,
            table,
            clock,
            counters: &self.counters,
        })
    }
}

impl Rdma<'_> {
    /// The next notice to send. Each must leave ahead of any frame that is queued after it was made.
    pub fn next_notice(&mut self) -> Option<(Peer, Epoch, Notice)> {
        self.state.notices.pop_front()
    }

    /// Whether [`Rdma::next_event`] will come to have something to do.
    pub fn is_busy(&self) -> bool {
        self.state.operations.len() > 0
            || self.queue_pairs.is_busy()
            || self.state.pool.iter().flatten().any(Connection::awaits_driver)
    }

    #[cfg(test)]
    pub fn inject_failure(&mut self) {
        self.queue_pairs.inject_failure();
    }
}
