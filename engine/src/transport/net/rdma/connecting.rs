//! The pool of connections: making one on first need, and closing it.
//!
//! ```text
//!   Creating ──▶ Offered ──▶ Connecting ──▶ Connected ──▶ Open
//!       Connect ⇢    ⇠ Connect        Ready ⇢      ⇠ Ready
//! ```
//!
//! Both ends take the same steps, so both may start at once. Either may send `Disconnect` from any
//! state. That ends the [`Epoch`], and a notice from an earlier one means nothing.

use std::collections::VecDeque;

use super::Rdma;
use crate::counters::Counter;
use crate::memory::{Node, Queue};
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{QueuePairId, RC_DEPTH};
use crate::wire::transfer::{Epoch, Notice, QueuePairAddress};

/// A connection makes room for another only after it has been idle for so long. A core that takes
/// turns with more peers than the pool holds would otherwise connect all the time, and use none.
const LEAST_IDLE: Nanos = 500 * MILLISECOND;
/// The pause after a connection has closed. It doubles with each that closes unused, so many times.
const FIRST_PAUSE: Nanos = 100 * MILLISECOND;
const DOUBLINGS: u8 = 7;
/// A card completes the longest work request many times over in this.
pub(super) const STALL: Nanos = 10 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The driver makes the queue pair. The peer's may be known already.
    Creating(Option<QueuePairAddress>),
    /// It waits for the peer's.
    Offered,
    /// The driver connects the two. The peer may be ready already.
    Connecting {
        is_peer_ready: bool,
    },
    /// It waits for the peer to be ready.
    Connected,
    Open,
}

pub(super) struct Connection {
    pub id: QueuePairId,
    pub peer: Peer,
    phase: Phase,
    pub used_at: Time,
    /// The transfers whose memory the peer may be reading or writing through it.
    exposures: u32,
    /// Operations that have bytes left to post, and those that have none.
    pub waiting: Queue,
    pub posted: Queue,
    /// The work requests that the driver has, oldest first, with their lengths.
    pub outstanding: VecDeque<(Node, usize)>,
}

impl Connection {
    pub fn awaits_driver(&self) -> bool {
        matches!(self.phase, Phase::Creating(_) | Phase::Connecting { .. })
    }

    fn is_idle(&self) -> bool {
        self.exposures == 0 && self.outstanding.is_empty()
    }
}

/// What is kept for every peer, whether it has a connection or not.
#[derive(Default)]
pub(super) struct History {
    epoch: Epoch,
    slot: Option<u16>,
    /// When the last attempt ended.
    closed_at: Option<Time>,
    /// Connections in a row that have moved nothing.
    pub unused: u8,
    /// It has been given a region's key, and so may be using its connection unseen.
    has_key: bool,
}

impl Rdma<'_> {
    pub(super) fn connection(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.state.pool[usize::from(self.state.peers.get(peer)?.slot?)].as_mut()
    }

    pub(super) fn by_id(&mut self, id: QueuePairId) -> Option<&mut Connection> {
        self.state.pool[usize::from(id.slot)].as_mut().filter(|connection| connection.id == id)
    }

    /// The epoch of the open connection to `peer`. If there is none, this starts to make one.
    pub fn connect(&mut self, peer: Peer) -> Option<Epoch> {
        let &mut History { epoch, slot, closed_at, unused, .. } = self.state.peers.entry(peer);
        self.links.get(peer).filter(|link| !link.is_on_spare)?;
        let pause = FIRST_PAUSE << unused.saturating_sub(1).min(DOUBLINGS);
        if slot.is_none()
            && closed_at.is_none_or(|at| self.clock.now().since(at) >= pause)
            && self.links.get(peer).is_some_and(|link| link.open_link().is_some())
            && !self.create(peer, None)
        {
            self.state.peers[peer].closed_at = Some(self.clock.now());
        }
        self.is_open(peer, epoch).then_some(epoch)
    }

    pub fn is_open(&mut self, peer: Peer, epoch: Epoch) -> bool {
        self.connection(peer).is_some_and(|connection| connection.phase == Phase::Open)
            && self.state.peers[peer].epoch == epoch
    }

    /// False if the pool has no room.
    #[cold]
    fn create(&mut self, peer: Peer, theirs: Option<QueuePairAddress>) -> bool {
        let Some(path) =
            self.links.get(peer).filter(|link| !link.is_on_spare).map(|link| link.path)
        else {
            return false;
        };
        let Some(slot) = self.make_room() else { return false };
        self.state.serial = self.state.serial.wrapping_add(1);
        let id = QueuePairId { slot: slot as u16, serial: self.state.serial };
        self.state.pool[slot] = Some(Connection {
            id,
            peer,
            phase: Phase::Creating(theirs),
            used_at: self.clock.now(),
            exposures: 0,
            waiting: Queue::default(),
            posted: Queue::default(),
            outstanding: VecDeque::with_capacity(RC_DEPTH),
        });
        self.state.peers[peer].slot = Some(id.slot);
        self.count_queue_pairs();
        // A key works on every queue pair of its protection domain.
        self.queue_pairs.create(id, path, !self.table.is_client(peer));
        true
    }

    /// It is not counted down, since a forked child that drops a request writes the same counter.
    fn count_queue_pairs(&self) {
        self.counters.set(Counter::RcQueuePairs, self.state.pool.iter().flatten().count() as u64);
    }

    /// A free slot, for which the least recently used idle connection is closed if need be.
    fn make_room(&mut self) -> Option<usize> {
        self.state.pool.iter().position(Option::is_none).or_else(|| {
            let idle = self.state.pool.iter().flatten().filter(|connection| connection.is_idle());
            let oldest = idle.min_by_key(|connection| connection.used_at)?;
            let (peer, slot) = (oldest.peer, oldest.id.slot);
            (self.clock.now().since(oldest.used_at) >= LEAST_IDLE).then_some(())?;
            if self.state.peers[peer].has_key {
                self.connection(peer)?.used_at = self.clock.now();
                self.notify(peer, Notice::Evict);
                return None;
            }
            self.counters.bump(Counter::RcEvictions);
            self.disconnect(peer);
            Some(slot.into())
        })
    }

    fn notify(&mut self, peer: Peer, notice: Notice) {
        self.state.notices.push_back((peer, self.state.peers[peer].epoch, notice));
    }

    /// The driver has made a queue pair.
    pub(super) fn on_created(&mut self, peer: Peer, own: QueuePairAddress) {
        self.notify(peer, Notice::Connect(own));
        let Some(connection) = self.connection(peer) else { return };
        if let Phase::Creating(Some(theirs)) =
            std::mem::replace(&mut connection.phase, Phase::Offered)
        {
            self.pair(peer, theirs);
        }
    }

    fn pair(&mut self, peer: Peer, theirs: QueuePairAddress) {
        let Some(connection) = self.connection(peer) else { return };
        connection.phase = Phase::Connecting { is_peer_ready: false };
        let id = connection.id;
        self.queue_pairs.connect(id, theirs);
    }

    /// The driver has connected one.
    pub(super) fn on_connected(&mut self, peer: Peer) {
        self.notify(peer, Notice::Ready);
        self.counters.bump(Counter::RcConnections);
        let Some(connection) = self.connection(peer) else { return };
        connection.phase = match connection.phase {
            Phase::Connecting { is_peer_ready: true } => Phase::Open,
            _ => Phase::Connected,
        };
    }

    /// Takes in a peer's notice. `None` if it is impossible.
    pub fn on_notice(&mut self, peer: Peer, epoch: Epoch, notice: Notice) -> Option<()> {
        let &mut History { epoch: own, closed_at, .. } = self.state.peers.entry(peer);
        let next = match (notice, self.connection(peer).map(|connection| connection.phase)) {
            _ if epoch != own => return Some(()),
            (Notice::Disconnect, _) => {
                self.close(peer);
                return Some(());
            }
            (Notice::Evict, _) => {
                let now = self.clock.now();
                let is_unused =
                    |it: &mut Connection| it.is_idle() && now.since(it.used_at) >= LEAST_IDLE;
                if self.connection(peer).is_some_and(is_unused) {
                    self.counters.bump(Counter::RcEvictions);
                    self.disconnect(peer);
                }
                return Some(());
            }
            (Notice::Connect(theirs), None) => {
                // A peer that ignores the pause gets no queue pair made for each of its frames.
                let is_early =
                    closed_at.is_some_and(|at| self.clock.now().since(at) < FIRST_PAUSE / 2);
                if is_early || !self.create(peer, Some(theirs)) {
                    self.disconnect(peer);
                }
                return Some(());
            }
            (Notice::Connect(theirs), Some(Phase::Offered)) => {
                self.pair(peer, theirs);
                return Some(());
            }
            (Notice::Connect(theirs), Some(Phase::Creating(None))) => Phase::Creating(Some(theirs)),
            (Notice::Ready, Some(Phase::Connecting { .. })) => {
                Phase::Connecting { is_peer_ready: true }
            }
            (Notice::Ready, Some(Phase::Connected)) => Phase::Open,
            _ => return None,
        };
        self.connection(peer).map(|connection| connection.phase = next)
    }

    /// RC takes half a second or more to give up on a dead port. So the links of connections that have stalled
    /// are made to find out, and once one has left its path, its connection is closed.
    pub(super) fn check_on_stalled(&mut self) {
        let now = self.clock.now();
        if now.since(self.state.checked_at) < STALL {
            return;
        }
        self.state.checked_at = now;
        for slot in 0..self.state.pool.len() {
            let is_stalled =
                |it: &&Connection| !it.outstanding.is_empty() && now.since(it.used_at) >= STALL;
            let Some(&Connection { peer, .. }) = self.state.pool[slot].as_ref().filter(is_stalled)
            else {
                continue;
            };
            match self.links.touch(peer) {
                Some(link) if link.is_on_spare => self.disconnect(peer),
                link => link.and_then(|it| it.open_link()).into_iter().for_each(|link| link.ask()),
            }
        }
    }

    /// Ends the epoch, and tells the peer.
    pub(super) fn disconnect(&mut self, peer: Peer) {
        self.notify(peer, Notice::Disconnect);
        self.close(peer);
    }

    #[cold]
    fn close(&mut self, peer: Peer) {
        let history = self.state.peers.entry(peer);
        history.epoch = Epoch(history.epoch.0.wrapping_add(1));
        (history.closed_at, history.unused) =
            (Some(self.clock.now()), history.unused.saturating_add(1));
        let closed = history.slot.take().and_then(|slot| self.state.pool[usize::from(slot)].take());
        if let Some(connection) = closed {
            self.queue_pairs.destroy(connection.id);
            self.count_queue_pairs();
            self.fail_operations(connection);
        }
    }

    /// Leaves nothing of a peer that has gone for the next with its number.
    pub fn forget(&mut self, peer: Peer) {
        self.close(peer);
        self.state.peers[peer] = History::default();
    }

    /// From now on, only `peer` can tell whether its connection is idle.
    pub fn note_key(&mut self, peer: Peer) {
        self.state.peers.entry(peer).has_key = true;
    }

    /// Keeps the open connection to `peer` from making room, while a transfer's key is with that peer.
    pub fn begin_exposure(&mut self, peer: Peer) {
        self.connection(peer).into_iter().for_each(|connection| connection.exposures += 1);
    }

    /// Unless the peer has said that it `is_done` with the key, its connection is closed.
    pub fn end_exposure(&mut self, peer: Peer, epoch: Epoch, is_done: bool) {
        let (is_open, now) = (self.is_open(peer, epoch), self.clock.now());
        match self.connection(peer).filter(|_| is_open) {
            Some(connection) if is_done => {
                (connection.exposures, connection.used_at) = (connection.exposures - 1, now);
                self.state.peers[peer].unused = 0;
            }
            Some(_) => self.disconnect(peer),
            None => {}
        }
    }
}
