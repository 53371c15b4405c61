//! The calling side: each call from its start until its answer has been collected.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::Failure;
use super::lanes::{Bulk, Lanes, push};
use super::names::{PeerId, Procedure};
use crate::counters::{Counter, Counters};
use crate::error::{Error, Result};
use crate::names::Peer;
use crate::protocol::tagged::MAX_REQUESTS;
use crate::time::Time;
use crate::transport::Transport;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;

/// How many calls may be with one peer at once. Others wait here, which bounds what it must hold.
pub(super) const WINDOW: usize = 128;
/// The bytes of a long request that its handler sees first.
pub(super) const HEAD_LEN: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Offered,
    /// So many bytes have gone.
    Sending(usize),
    /// The peer has all of it, so it may run.
    Sent,
    /// A reply of this length is coming in.
    Receiving(usize),
    Ended,
}

/// Who learns how a call ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CompletionTarget {
    Handle,
    /// The callback with this number.
    Callback(usize),
    /// It is one-way, and only a failure is noted.
    Flush,
    Nobody,
}

pub(crate) struct Terms {
    pub peer: PeerId,
    pub procedure: Procedure,
    pub deadline: Time,
    pub heir: CompletionTarget,
}

struct Call {
    id: u64,
    terms: Terms,
    stage: Stage,
    /// The request, and then the reply.
    bytes: Vec<u8>,
    outcome: Result<()>,
}

pub(super) struct Caller {
    calls: Slab<Call>,
    /// The high half of the next id.
    generation: u32,
    /// No call's deadline is before this.
    pub next_deadline: Time,
    /// Calls whose callbacks are due.
    pub ended: VecDeque<u64>,
    /// One-way calls that have not ended, and the first that failed, until that is reported.
    pub one_way: usize,
    pub one_way_failure: Option<Error>,
    /// Buffers of one-way calls, to be used again.
    pub spare: Vec<Vec<u8>>,
    longest_reply: usize,
    counters: Counters,
}

impl Caller {
    pub fn new(longest_reply: usize, counters: &Counters) -> Caller {
        Caller {
            calls: Slab::new(),
            generation: 0,
            next_deadline: Time::NEVER,
            ended: VecDeque::new(),
            one_way: 0,
            one_way_failure: None,
            spare: Vec::new(),
            longest_reply,
            counters: counters.clone(),
        }
    }

    #[inline]
    pub fn next_id(&self) -> u64 {
        u64::from(self.generation) << 32 | self.calls.vacant_key() as u64
    }

    /// Uses up the next id, for a call that is added next or not at all.
    #[inline]
    pub fn fresh_id(&mut self) -> u64 {
        let id = self.next_id();
        self.counters.bump(Counter::CallsMade);
        self.generation = self.generation.wrapping_add(1);
        id
    }

    fn find(&mut self, id: u64) -> Option<&mut Call> {
        self.calls.get_mut(id as u32 as usize).filter(|call| call.id == id)
    }

    /// Adds a call under the last fresh id. One that `is_sent` has gone to its peer already.
    pub fn add(&mut self, lanes: &mut Lanes, id: u64, terms: Terms, bytes: Vec<u8>, is_sent: bool) {
        let (peer, stage) = (terms.peer, if is_sent { Stage::Sent } else { Stage::Waiting });
        self.next_deadline = self.next_deadline.min(terms.deadline);
        self.one_way += usize::from(terms.heir == CompletionTarget::Flush);
        self.calls.insert(Call { id, terms, stage, bytes, outcome: Ok(()) });
        match lanes.find(peer) {
            Ok(lane) if is_sent => lane.in_flight += 1,
            Ok(_) if self.calls.len() > MAX_REQUESTS => {
                self.end(id, Err(Error::TooManyRequests { limit: MAX_REQUESTS }));
            }
            Ok(lane) => {
                lane.waiting.push_back(id);
                lanes.wake(peer.peer());
            }
            Err(cause) => self.fail(id, Failure::Disconnected, cause),
        }
    }

    /// Fails a call that has not ended, by what this end knows of it.
    fn fail(&mut self, id: u64, failure: Failure, cause: Option<Arc<str>>) {
        let may_have_run = self
            .find(id)
            .is_some_and(|call| matches!(call.stage, Stage::Sent | Stage::Receiving(_)));
        self.end(id, Err(failure.error(may_have_run, cause)));
    }

    fn end(&mut self, id: u64, outcome: Result<()>) {
        let Some(call) = self.find(id) else { return };
        (call.stage, call.outcome) = (Stage::Ended, outcome);
        match call.terms.heir {
            CompletionTarget::Handle => {}
            CompletionTarget::Callback(_) => self.ended.push_back(id),
            CompletionTarget::Nobody => drop(self.collect(id)),
            CompletionTarget::Flush => {
                let (_, outcome, bytes) = self.collect(id);
                self.one_way -= 1;
                self.one_way_failure = self.one_way_failure.take().or(outcome.err());
                self.spare.extend((bytes.capacity() <= 2 * EAGER_MAX).then_some(bytes));
            }
        }
    }

    pub fn has_ended(&self, id: u64) -> bool {
        self.calls.get(id as u32 as usize).is_none_or(|call| call.stage == Stage::Ended)
    }

    /// Takes a call that has ended.
    pub fn collect(&mut self, id: u64) -> (CompletionTarget, Result<()>, Vec<u8>) {
        let Call { terms, outcome, bytes, .. } = self.calls.remove(id as u32 as usize);
        (terms.heir, outcome, bytes)
    }

    /// Ends a call now, if it has not ended. The peer's answer to that frees its place.
    pub fn give_up(&mut self, lanes: &mut Lanes, id: u64, failure: Failure) {
        let Some(call) = self.find(id).filter(|call| call.stage != Stage::Ended) else { return };
        let peer = call.terms.peer.peer();
        match call.stage {
            Stage::Waiting => {
                let waiting = &mut lanes.lanes[peer].waiting;
                waiting.iter().position(|&other| other == id).and_then(|at| waiting.remove(at));
            }
            _ => lanes.queue(peer, id, Body::Cancel),
        }
        self.fail(id, failure, None);
    }

    /// Cancels a call that nobody will collect.
    pub fn abandon(&mut self, lanes: &mut Lanes, id: u64) {
        match self.find(id) {
            Some(call) if call.stage == Stage::Ended => drop(self.collect(id)),
            Some(call) => {
                call.terms.heir = CompletionTarget::Nobody;
                self.give_up(lanes, id, Failure::Cancelled);
            }
            None => {}
        }
    }

    fn running(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().map(|(_, call)| call).filter(|call| call.stage != Stage::Ended)
    }

    /// Returns how many calls that ended.
    #[cold]
    pub fn expire(&mut self, lanes: &mut Lanes, now: Time) -> usize {
        let late = self.running().filter(|call| call.terms.deadline <= now).map(|call| call.id);
        let late: Vec<_> = late.collect();
        late.iter().for_each(|&id| self.give_up(lanes, id, Failure::TimedOut));
        self.next_deadline =
            self.running().map(|call| call.terms.deadline).min().unwrap_or(Time::NEVER);
        late.len()
    }

    pub fn on_departure(&mut self, peer: Peer, cause: &Arc<str>) {
        let theirs =
            self.running().filter(|call| call.terms.peer.peer() == peer).map(|call| call.id);
        for id in theirs.collect::<Vec<_>>() {
            self.fail(id, Failure::Disconnected, Some(cause.clone()));
        }
    }

    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        self.running().map(|call| call.terms.peer.peer())
    }

    /// Sends the waiting calls that the window and the fabric have room for, and returns how many.
    pub fn start_waiting(&mut self, lanes: &mut Lanes, peer: Peer, peers: &mut Transport) -> usize {
        let (lane, mut count) = (&mut lanes.lanes[peer], 0);
        while let Some(call) =
            lane.waiting.front().filter(|_| lane.in_flight < WINDOW).and_then(|&id| self.find(id))
        {
            let (procedure, is_one_way, bytes) = (
                call.terms.procedure.0,
                call.terms.heir == CompletionTarget::Flush,
                &call.bytes[..],
            );
            let (body, stage) = match bytes.len() <= EAGER_MAX {
                true => (Body::Request { procedure, is_one_way, bytes }, Stage::Sent),
                false => {
                    let (len, head) = (bytes.len() as u64, &bytes[..HEAD_LEN]);
                    (Body::Offer { procedure, is_one_way, len, head }, Stage::Offered)
                }
            };
            if !push(peers, peer, call.id, body) {
                break;
            }
            call.stage = stage;
            lane.waiting.pop_front();
            lane.in_flight += 1;
            count += 1;
        }
        count
    }

    /// Offers `send` the rest of a long request, and returns how much of it that took.
    pub fn send_piece(&mut self, id: u64, send: impl FnOnce(&[u8]) -> usize) -> Option<usize> {
        let call = self.find(id)?;
        let Stage::Sending(before) = call.stage else { return None };
        let sent = before + send(&call.bytes[before..]);
        call.stage = if sent == call.bytes.len() { Stage::Sent } else { Stage::Sending(sent) };
        Some(sent - before)
    }

    /// `None` if the frame is impossible. One for a call that was given up is merely late.
    pub fn on_frame(
        &mut self,
        lanes: &mut Lanes,
        peer: PeerId,
        id: u64,
        body: Body<'_>,
    ) -> Option<()> {
        let longest = self.longest_reply;
        let call =
            self.find(id).filter(|call| call.terms.peer == peer && call.stage != Stage::Ended);
        let outcome = match (body, call.map(|call| (call.stage, call))) {
            (Body::Accept, Some((Stage::Offered, call))) => {
                call.stage = Stage::Sending(HEAD_LEN);
                lanes.lanes[peer.peer()].bulk.push_back(Bulk::Request(id));
                lanes.wake(peer.peer());
                return Some(());
            }
            (Body::ReplyOffer(len), Some((Stage::Sent, call))) => {
                call.bytes.clear();
                match usize::try_from(len).ok().filter(|&len| len <= longest) {
                    Some(len) if call.bytes.try_reserve_exact(len).is_ok() => {
                        call.stage = Stage::Receiving(len);
                        lanes.queue(peer.peer(), id, Body::ReplyAccept);
                    }
                    Some(_) => self.give_up(lanes, id, Failure::Overloaded),
                    None => {
                        lanes.queue(peer.peer(), id, Body::Cancel);
                        let cause = format!(
                            "the reply has {len} bytes, and SPINWIRE_CALL_MEMORY here is {longest}"
                        );
                        self.fail(id, Failure::TooLarge, Some(cause.into()));
                    }
                }
                return Some(());
            }
            (Body::ReplyPiece(bytes), Some((Stage::Receiving(len), call))) => {
                (bytes.len() <= len - call.bytes.len())
                    .then(|| call.bytes.extend_from_slice(bytes))?;
                return Some(());
            }
            (Body::Accept | Body::ReplyOffer(_) | Body::ReplyPiece(_), None) => return Some(()),
            (Body::Reply(bytes), Some((Stage::Sent, call))) => {
                call.bytes.clear();
                call.bytes.extend_from_slice(bytes);
                Some(Ok(()))
            }
            (Body::Reply([]), Some((Stage::Receiving(len), call))) if call.bytes.len() == len => {
                Some(Ok(()))
            }
            (Body::Failure { kind, code }, Some(_)) => {
                let (failure, has_run) = Failure::decode(kind, code);
                Some(Err(failure.error(has_run, None)))
            }
            (Body::Reply(_) | Body::Failure { .. }, None) => None,
            _ => return None,
        };
        let lane = &mut lanes.lanes[peer.peer()];
        lane.in_flight = lane.in_flight.checked_sub(1)?;
        if !lane.waiting.is_empty() {
            lanes.wake(peer.peer());
        }
        match outcome {
            Some(outcome) => self.end(id, outcome),
            None => self.counters.bump(Counter::LateReplies),
        }
        Some(())
    }
}
