//! Frames as they arrive: each is checked against this rank's own collective, and handed to its
//! task.

use super::notify;
use super::runtime::GroupRuntime;
use super::tasks::TaskId;
use crate::counters::Counter;
use crate::names::Peer;
use crate::transfer::{Channel, Expulsion, Protocol, cost};
use crate::transport::Flow;
use crate::wire::collective::{
    Body, Cause, CollectiveArgs, Notice, Portion, Signature, Stamp, Vote,
};

/// What has to wait until the poll is over, since acting on it takes the peer table.
#[derive(Clone, Copy)]
pub(super) enum DeferredEvent {
    /// The peer's collective, and this rank's if it is still known.
    Differs {
        seq: u64,
        theirs: CollectiveArgs,
        own: Option<CollectiveArgs>,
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
pub(super) struct Arrival<'a, 'b> {
    pub channel: &'a mut Channel<'b>,
    pub runtime: &'a mut GroupRuntime,
    pub deferred: &'a mut Vec<(Peer, u64, DeferredEvent)>,
    pub peer: Peer,
    pub stamp: Stamp,
}

impl Arrival<'_, '_> {
    /// A frame for a call that has failed is merely late.
    #[inline]
    pub fn take(mut self, body: Body<'_>) -> Flow {
        let args = self
            .runtime
            .groups
            .find(self.stamp.group)
            .map(|slot| (slot, self.runtime.groups.slots[slot].number(self.stamp)));
        let id = self.runtime.tasks.find(self.stamp);
        let (signature, portion) = match body {
            Body::Portion(signature, portion) => (signature, portion),
            Body::Notice(notice) => {
                self.on_notice(args, id, notice);
                return Flow::More;
            }
        };
        self.runtime.counters.add(Counter::MessagesReceived, portion.is_last().into());
        let is_kept = args.is_some_and(|args| self.on_portion(args, id, (signature, portion)));
        if let (false, Portion::Eager { bytes, .. }) = (is_kept, portion) {
            self.channel.free(self.peer, Protocol::Collective, cost(bytes.len()));
        }
        let Some(id) = id else { return Flow::More };
        self.runtime.tasks.wake(id);
        let slot = &self.runtime.tasks[id];
        if slot.is_blocking && slot.task.is_between_rounds() { Flow::Enough } else { Flow::More }
    }

    fn report(&mut self, deferred: DeferredEvent) {
        self.deferred.push((self.peer, self.stamp.group, deferred));
    }

    /// Whether this rank's collective with that number, which it has begun, is the same.
    fn agrees(
        &mut self,
        (slot, seq): (usize, u64),
        id: Option<TaskId>,
        theirs: CollectiveArgs,
    ) -> Option<bool> {
        let own = match id {
            Some(id) => Some(self.runtime.tasks[id].task.plan.args.full),
            None => self.runtime.groups.slots[slot].args(seq),
        };
        let agrees = own.map(|own| own.agrees_with(theirs));
        if agrees == Some(false) {
            self.report(DeferredEvent::Differs { seq, theirs, own });
        }
        agrees
    }

    /// The peer has made a collective that this rank has not reached.
    fn on_early(&mut self, slot: usize, seq: u64, theirs: CollectiveArgs) {
        if let Some(closer) = theirs.closer() {
            self.runtime.groups.slots[slot].closing = Some((seq, closer));
            self.report(DeferredEvent::Closing);
        }
    }

    /// Returns whether the frame was put in the unexpected.
    fn on_portion(
        &mut self,
        (slot, seq): (usize, u64),
        id: Option<TaskId>,
        (signature, portion): (Signature, Portion<'_>),
    ) -> bool {
        let group = &self.runtime.groups.slots[slot];
        if group.bars(seq) || group.is_retired() {
            return false;
        }
        if seq >= group.next {
            self.on_early(slot, seq, signature.args);
        } else {
            let agrees = self.agrees((slot, seq), id, signature.args);
            if agrees.is_none() {
                // The collective ended without this frame, so it was another.
                self.report(DeferredEvent::Differs { seq, theirs: signature.args, own: None });
            }
            let running = id.filter(|_| agrees == Some(true));
            let Some((task, mut buffers)) = running.map(|id| self.runtime.tasks.open(id)) else {
                return false;
            };
            if let Some(at) = task.listening_to(self.peer) {
                if let Err(cause) =
                    task.on_portion(at, signature.digest, portion, self.channel, &mut buffers)
                {
                    // Nothing more from the peer may pass for what was refused.
                    self.runtime.revoke_here(slot, seq, cause, self.channel);
                    self.report(DeferredEvent::Revoked { from: seq, cause });
                }
                return false;
            }
        }
        self.runtime.counters.add(Counter::MessagesUnexpected, portion.is_last().into());
        let kept = self.runtime.unexpected.put(self.stamp, self.peer, signature, portion);
        kept.inspect_err(|_| self.channel.expel(self.peer, Expulsion::NoMemory)).is_ok()
    }

    fn on_notice(&mut self, args: Option<(usize, u64)>, id: Option<TaskId>, notice: Notice) {
        match (notice, args) {
            (Notice::Shrink { attempt, vote }, _) => {
                self.report(DeferredEvent::Vote { attempt, vote })
            }
            (Notice::Revoke { from, cause }, Some(_)) => {
                self.report(DeferredEvent::Revoked { from, cause })
            }
            (Notice::Unknown, Some((_, seq))) => self.report(DeferredEvent::Dropped { seq }),
            (Notice::Revoke { .. } | Notice::Unknown, None) => {}
            (Notice::Query(theirs), _) => {
                let answer =
                    args.map_or(Some(Notice::Unknown), |args| self.on_query(args, id, theirs));
                answer
                    .into_iter()
                    .for_each(|answer| notify(self.channel, self.peer, self.stamp, answer));
            }
        }
    }

    /// A peer that is merely early gets no answer, and asks again.
    fn on_query(
        &mut self,
        (slot, seq): (usize, u64),
        id: Option<TaskId>,
        theirs: CollectiveArgs,
    ) -> Option<Notice> {
        let group = &self.runtime.groups.slots[slot];
        match group.revocation {
            Some(known) if seq >= known.from => {
                Some(Notice::Revoke { from: known.from, cause: known.cause })
            }
            _ if group.is_retired() => Some(Notice::Unknown),
            _ if seq >= group.next => {
                let will_never_come = group.is_released && theirs.closer().is_none();
                self.on_early(slot, seq, theirs);
                will_never_come.then_some(Notice::Unknown)
            }
            _ => self.agrees((slot, seq), id, theirs).and(None),
        }
    }
}
