//! Frames as they arrive: each is checked against this rank's own call, and handed to its task.

use super::board::Board;
use super::tasks::TaskId;
use crate::counters::Counter;
use crate::names::Peer;
use crate::protocol::tagged::Lent;
use crate::transport::Flow;
use crate::wire::collective::{Body, Call, Cause, Notice, Opening, Raw, Signature, Stamp, Vote};

/// What has to wait until the poll is over, since acting on it takes the peer table.
#[derive(Clone, Copy)]
pub(super) enum News {
    /// The peer's call, and this rank's if it is still known.
    Differs {
        seq: u64,
        theirs: Call,
        own: Option<Call>,
    },
    Revoked {
        from: u64,
        cause: Cause,
    },
    /// The peer has dropped the group.
    Dropped {
        seq: u64,
    },
    /// The group has been released, or the peer is closing it.
    Closing,
    Vote {
        attempt: u32,
        vote: Vote,
    },
}

/// A frame's sender and stamp, and where its news goes.
pub(super) struct Arrival<'a> {
    pub board: &'a mut Board,
    pub news: &'a mut Vec<(Peer, u64, News)>,
    pub peer: Peer,
    pub stamp: Stamp,
}

impl Arrival<'_> {
    /// `None` if the frame is impossible. One for a call that has failed is merely late.
    #[inline]
    pub fn take(mut self, raw: Raw<'_>, lent: &mut Lent<'_, '_>) -> Option<Flow> {
        let (body, peer) = (raw.parse()?, self.peer);
        let call = self.board.groups.find(self.stamp.group).map(|slot| {
            let group = &self.board.groups.slots[slot];
            (slot, group.number(self.stamp))
        });
        let id = call.and_then(|(slot, seq)| self.board.groups.slots[slot].task(seq));
        match (body, id.and_then(|id| self.board.tasks.open(id, lent))) {
            (Body::Opening(signature, opening), _) => {
                self.board.counters.bump(Counter::MessagesReceived);
                let is_kept =
                    call.is_some_and(|call| self.on_opening(call, id, (signature, opening), lent));
                if let (false, Opening::Whole(bytes)) = (is_kept, opening) {
                    self.board.channel.free(peer, bytes.len());
                }
            }
            (Body::Accept, Some((task, _))) => task.on_accept(peer).then_some(())?,
            (Body::Piece(bytes), Some((task, mut buffers))) => {
                task.on_piece(peer, bytes, &mut buffers).then_some(())?;
            }
            (Body::Accept | Body::Piece(_), None) => {}
            (Body::Notice(notice), _) => {
                self.on_notice(call, id, notice);
                return Some(Flow::More);
            }
        }
        let Some(id) = id else { return Some(Flow::More) };
        self.board.tasks.wake(id);
        let slot = &self.board.tasks[id];
        Some(if slot.is_blocking && slot.task.is_between_rounds() {
            Flow::Enough
        } else {
            Flow::More
        })
    }

    fn report(&mut self, news: News) {
        self.news.push((self.peer, self.stamp.group, news));
    }

    /// Whether this rank's call with that number, which it has begun, is the same.
    fn agrees(
        &mut self,
        (slot, seq): (usize, u64),
        id: Option<TaskId>,
        theirs: Call,
    ) -> Option<bool> {
        let own = match id {
            Some(id) => Some(self.board.tasks[id].task.plan.call),
            None => self.board.groups.slots[slot].call(seq),
        };
        let agrees = own.map(|own| own.agrees_with(theirs));
        if agrees == Some(false) {
            self.report(News::Differs { seq, theirs, own });
        }
        agrees
    }

    /// The peer has made a call that this rank has not reached.
    fn on_early(&mut self, slot: usize, seq: u64, theirs: Call) {
        if let Some(closer) = theirs.closer() {
            self.board.groups.slots[slot].closing = Some((seq, closer));
            self.report(News::Closing);
        }
    }

    /// Returns whether the frame was put in the stash.
    fn on_opening(
        &mut self,
        (slot, seq): (usize, u64),
        id: Option<TaskId>,
        (signature, opening): (Signature, Opening<'_>),
        lent: &mut Lent<'_, '_>,
    ) -> bool {
        let group = &self.board.groups.slots[slot];
        if group.bars(seq) || group.is_buried() {
            return false;
        }
        if seq >= group.next {
            self.on_early(slot, seq, signature.call);
        } else {
            let agrees = self.agrees((slot, seq), id, signature.call);
            if agrees.is_none() {
                // The call ended without this frame, so it was another.
                self.report(News::Differs { seq, theirs: signature.call, own: None });
            }
            let running = id.filter(|_| agrees == Some(true));
            let Some((task, mut buffers)) = running.and_then(|id| self.board.tasks.open(id, lent))
            else {
                return false;
            };
            if let Some(at) = task.listening_to(self.peer) {
                if let Err(cause) = task.on_opening(at, signature.digest, opening, &mut buffers) {
                    // Nothing more from the peer may pass for what was refused.
                    self.board.revoke_here(slot, seq, cause);
                    self.report(News::Revoked { from: seq, cause });
                }
                return false;
            }
        }
        self.board.counters.bump(Counter::MessagesUnexpected);
        self.board.stash.put(self.stamp, self.peer, signature, opening);
        true
    }

    fn on_notice(&mut self, call: Option<(usize, u64)>, id: Option<TaskId>, notice: Notice) {
        match (notice, call) {
            (Notice::Credit(repaid), _) => self.board.channel.on_credit(self.peer, repaid),
            (Notice::Shrink { attempt, vote }, _) => self.report(News::Vote { attempt, vote }),
            (Notice::Revoke { from, cause }, Some(_)) => self.report(News::Revoked { from, cause }),
            (Notice::Unknown, Some((_, seq))) => self.report(News::Dropped { seq }),
            (Notice::Revoke { .. } | Notice::Unknown, None) => {}
            (Notice::Query(theirs), _) => {
                let answer =
                    call.map_or(Some(Notice::Unknown), |call| self.on_query(call, id, theirs));
                answer
                    .into_iter()
                    .for_each(|answer| self.board.channel.notify(self.peer, self.stamp, answer));
            }
        }
    }

    /// A peer that is merely early gets no answer, and asks again.
    fn on_query(
        &mut self,
        (slot, seq): (usize, u64),
        id: Option<TaskId>,
        theirs: Call,
    ) -> Option<Notice> {
        let group = &self.board.groups.slots[slot];
        match group.revocation {
            Some(known) if seq >= known.from => {
                Some(Notice::Revoke { from: known.from, cause: known.cause })
            }
            _ if group.is_buried() => Some(Notice::Unknown),
            _ if seq >= group.next => {
                let will_never_come = group.is_released && theirs.closer().is_none();
                self.on_early(slot, seq, theirs);
                will_never_come.then_some(Notice::Unknown)
            }
            _ => self.agrees((slot, seq), id, theirs).and(None),
        }
    }
}
