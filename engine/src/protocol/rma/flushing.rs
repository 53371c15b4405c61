//! What is outstanding at each peer, and waiting until nothing is.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::attachments::departure;
use super::{AttachmentId, Rma};
use crate::error::{Error, Result};
use crate::memory::Queue;
use crate::names::{Peer, PerPeer};
use crate::transfer::{Channel, Protocol};
use crate::transport::PeerTable;

#[derive(Default)]
pub(super) struct Lane {
    /// Operations that have frames left to send, in order.
    pub queue: Queue,
    /// The scheduler has this lane's one token.
    pub is_scheduled: bool,
    /// Frames that have yet to be answered.
    pub answers_due: u32,
    pub by_rdma: u32,
    /// A put or an accumulate has no flush behind it yet, and the program is waiting for one.
    pub is_unflushed: bool,
    pub wants_flush: bool,
    /// Flushes that have yet to be answered.
    pub flushes_due: u32,
    /// The first failure that only a flush can report.
    pub failure: Option<Error>,
    is_listed: bool,
}

impl Lane {
    fn has_sent_all(&self) -> bool {
        self.queue.is_empty() && self.by_rdma == 0
    }

    pub fn is_quiet(&self) -> bool {
        self.has_sent_all() && self.answers_due == 0 && !self.is_unflushed
    }

    pub fn schedule(&mut self, channel: &mut Channel<'_>, peer: Peer) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            channel.enqueue(peer, Protocol::Rma, peer.0.into());
        }
    }

    /// Has a flush sent if one is needed, and tells whether nothing is outstanding.
    fn flush(&mut self, channel: &mut Channel<'_>, peer: Peer) -> bool {
        if self.is_unflushed {
            self.wants_flush = true;
            self.schedule(channel, peer);
        }
        self.is_quiet()
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    pub all: PerPeer<Lane>,
    /// Those that have been used since the last flush of all.
    listed: Vec<Peer>,
    /// The first failure among those that have left the list, and of operations that had no lane.
    pub failure: Option<Error>,
}

impl Lanes {
    pub fn open(&mut self, peer: Peer) -> &mut Lane {
        if !std::mem::replace(&mut self.all.entry(peer).is_listed, true) {
            self.listed.push(peer);
        }
        &mut self.all[peer]
    }

    pub fn listed(&self) -> impl Iterator<Item = Peer> {
        self.listed.iter().copied()
    }

    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        self.listed()
            .filter(|&peer| self.all[peer].answers_due > 0 || !self.all[peer].has_sent_all())
    }

    /// Its operations have ended. Puts and accumulates did so before anyone knew their fate.
    pub fn on_departure(&mut self, table: &PeerTable, peer: Peer) {
        let Some(lane) = self.all.get_mut(peer) else { return };
        if lane.is_unflushed || lane.flushes_due > 0 {
            lane.failure.get_or_insert_with(|| departure(table, peer));
        }
        (lane.answers_due, lane.flushes_due) = (0, 0);
        (lane.is_unflushed, lane.wants_flush) = (false, false);
        if table.member(peer).is_none() {
            // Another will get its number.
            self.failure = self.failure.take().or(lane.failure.take());
        }
    }
}

impl Rma {
    /// Whether every operation on `peer` is done, or ahead of any frame that is sent now.
    pub fn has_sent_all(&self, peer: Peer) -> bool {
        self.lanes.all.get(peer).is_none_or(Lane::has_sent_all)
    }

    /// The fast path of a flush: true if the region is mapped, and nothing is outstanding at its peer.
    #[inline(always)]
    pub fn try_flush(&self, AttachmentId(at): AttachmentId) -> bool {
        let attachment = self.attachments.get(at).filter(|attachment| attachment.mapped.is_some());
        let lane = attachment.and_then(|it| it.peer()).map(|peer| self.lanes.all.get(peer));
        fence(SeqCst);
        lane.is_some_and(|lane| lane.is_none_or(|lane| lane.is_quiet() && lane.failure.is_none()))
    }

    /// One step of flushing an attachment's peer. It has its outcome once nothing is outstanding there.
    pub fn flush(
        &mut self,
        channel: &mut Channel<'_>,
        AttachmentId(at): AttachmentId,
    ) -> Option<Result<()>> {
        let attachment = &self.attachments[at];
        if attachment.is_disconnected() {
            return attachment.failure.clone().map(Err);
        }
        let Some(peer) = attachment.peer() else { return Some(Ok(())) };
        let lane = self.lanes.all.entry(peer);
        lane.flush(channel, peer).then(|| lane.failure.take().map_or(Ok(()), Err))
    }

    pub fn begin_flush_all(&mut self, channel: &mut Channel<'_>) {
        fence(SeqCst);
        let Lanes { all, listed, .. } = &mut self.lanes;
        listed.iter().for_each(|&peer| _ = all[peer].flush(channel, peer));
    }

    /// [`Rma::flush`] for every peer.
    pub fn flush_all(&mut self, channel: &mut Channel<'_>) -> Option<Result<()>> {
        let Lanes { all, listed, failure } = &mut self.lanes;
        while let Some(&peer) = listed.last() {
            all[peer].flush(channel, peer).then(|| listed.pop())?;
            (all[peer].is_listed, *failure) = (false, failure.take().or(all[peer].failure.take()));
        }
        Some(failure.take().map_or(Ok(()), Err))
    }
}
