//! What collectives keep for each peer: credit of their own, and notices that wait to be sent.
//!
//! A peer may hold one window of this core's `Whole` frames for calls that it has not reached.
//! Beyond that a transfer is only offered, so a lack of credit slows a sender and never stops it.

use crate::memory::{Nodes, Queue};
use crate::names::{Peer, PerPeer};
use crate::protocol::tagged::{Cursor, cost};
use crate::transport::{Route, Transport};
use crate::wire::collective::{MAX_NOTICE, Notice, Stamp};
use crate::wire::frame::{EAGER_MAX, Head};

/// The costs are totals since the start.
#[derive(Default)]
struct Lane {
    spent: u64,
    repaid: u64,
    freed: u64,
    reported: u64,
    notices: Queue,
}

pub(super) struct Channel {
    lanes: PerPeer<Lane>,
    notices: Nodes<(Stamp, Notice)>,
    /// The lanes that have notices.
    busy: Vec<Peer>,
    window: u64,
}

impl Channel {
    pub fn new(window: u64, reserve: usize) -> Channel {
        let (notices, busy) = (Nodes::new(reserve), Vec::with_capacity(reserve));
        Channel { lanes: PerPeer::default(), notices, busy, window }
    }

    /// Makes the peer's lane ahead of its use.
    pub fn open(&mut self, peer: Peer) {
        self.lanes.entry(peer);
    }

    #[inline(always)]
    pub fn can_afford(&self, peer: Peer, len: usize) -> bool {
        let lane = &self.lanes[peer];
        len <= EAGER_MAX && lane.spent + cost(len) <= lane.repaid + self.window
    }

    #[inline(always)]
    pub fn spend(&mut self, peer: Peer, len: usize) {
        self.lanes[peer].spent += cost(len);
    }

    pub fn on_credit(&mut self, peer: Peer, repaid: u64) {
        let lane = self.lanes.entry(peer);
        lane.repaid = repaid.min(lane.spent);
    }

    /// Notes that a `Whole` frame of the peer's takes up no more room.
    #[inline(always)]
    pub fn free(&mut self, peer: Peer, len: usize) {
        let lane = self.lanes.entry(peer);
        lane.freed += cost(len);
        if lane.freed - lane.reported >= self.window / 4 {
            self.repay(peer);
        }
    }

    #[cold]
    fn repay(&mut self, peer: Peer) {
        let lane = &mut self.lanes[peer];
        lane.reported = lane.freed;
        let notice = Notice::Credit(lane.freed);
        self.notify(peer, Stamp::default(), notice);
    }

    pub fn notify(&mut self, peer: Peer, stamp: Stamp, notice: Notice) {
        if !self.has_backlog(peer) {
            self.busy.push(peer);
        }
        self.notices.push(&mut self.lanes.entry(peer).notices, (stamp, notice));
    }

    pub fn has_backlog(&self, peer: Peer) -> bool {
        self.lanes.get(peer).is_some_and(|lane| !lane.notices.is_empty())
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Packs the notices that there is room for, and returns their number.
    pub fn pack(&mut self, peers: &mut Transport) -> usize {
        let mut frames = 0;
        self.busy.retain(|&peer| {
            let queue = &mut self.lanes[peer].notices;
            if peers.table.route(peer) == Route::Gone {
                self.notices.clear(queue);
            }
            while let Some((stamp, notice)) = self.notices.front(queue) {
                let mut room = [0; MAX_NOTICE];
                let (head, body) = stamp.notice(&notice, &mut room);
                if !push(peers, peer, head, &[body]) {
                    return true;
                }
                self.notices.pop(queue);
                frames += 1;
            }
            false
        });
        frames
    }
}

/// Packs a frame whose body is gathered from `parts`. False if there is no room for it now.
#[inline]
pub(super) fn push(peers: &mut Transport, peer: Peer, head: Head, parts: &[&[u8]]) -> bool {
    let mut cursor = Cursor::default();
    peers.push(peer, head, |out| cursor.gather(parts, out))
}
