//! The calling side: each call from its start until its answer has been collected.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use slab::Slab;

use super::lanes::{Lanes, Token};
use super::names::{PeerId, Procedure};
use crate::counters::{Counter, Counters};
use crate::error::{Error, Failure, Result};
use crate::memory::{Memory, NoMemory, Node, Reserve, Reserved};
use crate::names::Peer;
use crate::protocol::MAX_REQUESTS;
use crate::time::Time;
use crate::transfer::{
    Channel, Completions, Ended, Interruption, Mode, Protocol, SendStage, Sink, Source, Start,
};
use crate::transport::{Peers, Urgency};
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;
use crate::wire::transfer::{Rejection, Rts, TransferId};

/// How many calls may be with one peer at once. Others wait here, which bounds what it must hold.
pub(super) const WINDOW: u32 = 128;
/// The bytes of a long request that its handler sees first.
const HEAD_LEN: usize = 256;
/// Beyond the calls that there is memory for, so many that are refused keep their requests.
const FOR_REFUSED: usize = 64;
/// The id of a call for which there was not even a slot.
const UNSTARTED: u64 = u64::MAX;

/// While a call is `Sending` or `Receiving`, the transfer layer has its bytes. They are a vector
/// that no peer writes, so a cancelled transfer hands them back at once unless a device reads them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CallerStage {
    Queued(Node),
    Sending(TransferId),
    /// The peer does not have all of the request, and will not get it.
    Unsent,
    /// The peer has all of it, so it may run.
    Sent,
    Receiving(TransferId),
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

pub(crate) struct CallOptions {
    pub peer: PeerId,
    pub procedure: Procedure,
    pub deadline: Time,
    pub target: CompletionTarget,
}

struct Call {
    id: u64,
    options: CallOptions,
    stage: CallerStage,
    /// The request, and then the reply.
    bytes: Vec<u8>,
    outcome: Result<()>,
    /// Its place in the completion queue.
    completion: Option<Node>,
}

pub(super) struct Caller {
    calls: Slab<Call>,
    /// The high half of the next id.
    generation: u32,
    /// With ids. Those of calls that have ended are skipped.
    deadlines: BinaryHeap<Reverse<(Time, u64)>>,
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

fn slot(id: u64) -> usize {
    id as u32 as usize
}

impl Caller {
    pub fn new(longest_reply: usize, counters: &Counters) -> Caller {
        Caller {
            calls: Slab::new(),
            generation: 0,
            deadlines: BinaryHeap::new(),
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

    /// A call that has not ended.
    fn running(&mut self, id: u64) -> Option<&mut Call> {
        self.calls
            .get_mut(slot(id))
            .filter(|call| call.id == id && call.stage != CallerStage::Ended)
    }

    fn insert(&mut self, id: u64, options: CallOptions, bytes: Vec<u8>, stage: CallerStage) {
        if options.deadline != Time::NEVER {
            if self.deadlines.len() > 2 * self.calls.len() + 16 {
                self.deadlines.retain(|&Reverse((_, id))| {
                    self.calls.get(slot(id)).is_some_and(|call| call.id == id)
                });
            }
            self.deadlines.push(Reverse((options.deadline, id)));
        }
        self.one_way += usize::from(options.target == CompletionTarget::Flush);
        self.calls.insert(Call { id, options, stage, bytes, outcome: Ok(()), completion: None });
    }

    /// Adds a call under the last fresh id, whose request has gone to its peer already.
    pub fn add_sent(&mut self, lanes: &mut Lanes, id: u64, options: CallOptions, bytes: Vec<u8>) {
        lanes.lanes[options.peer.peer()].in_flight += 1;
        self.insert(id, options, bytes, CallerStage::Sent);
    }

    /// Makes room for one more call, and for its transfer. The server has the other half of those.
    #[inline]
    fn make_room(&mut self, channel: &mut Channel<'_>, deadline: Time) -> Reserved {
        self.calls.reserve_total(self.calls.len() + FOR_REFUSED)?;
        self.deadlines
            .try_reserve(usize::from(deadline != Time::NEVER))
            .map_err(|_| NoMemory(0))?;
        channel.transfers.reserve(Protocol::Rpc, 2 * self.calls.len() + 1)
    }

    /// A call's place in the completion queue.
    pub fn completion(&mut self, id: u64) -> Option<&mut Option<Node>> {
        self.calls.get_mut(slot(id)).filter(|call| call.id == id).map(|call| &mut call.completion)
    }

    /// Starts a call, and returns its id.
    pub fn start(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        mut options: CallOptions,
        bytes: Vec<u8>,
        urgency: Urgency,
    ) -> u64 {
        let room = self.make_room(channel, options.deadline);
        if room.is_err() {
            if options.target == CompletionTarget::Handle
                && self.calls.len() + 1 >= self.calls.capacity()
            {
                return UNSTARTED;
            }
            options.deadline = Time::NEVER;
        }
        let (id, peer, len) = (self.fresh_id(), options.peer, bytes.len().min(EAGER_MAX));
        self.insert(id, options, bytes, CallerStage::Unsent);
        let is_next = |lane: &mut super::lanes::Lane| lane.in_flight < WINDOW;
        match lanes.find(peer).map(is_next) {
            Err(cause) => self.fail(lanes, channel, id, Failure::Disconnected, cause),
            Ok(_) if room.is_err() => {
                self.end(&mut channel.transfers.completions, id, room.map_err(Error::from))
            }
            Ok(_) if self.calls.len() > MAX_REQUESTS => self.end(
                &mut channel.transfers.completions,
                id,
                Err(Error::TooManyRequests { limit: MAX_REQUESTS }),
            ),
            Ok(true)
                if channel.lets_pass(peer.peer(), Protocol::Rpc, len)
                    && self.send(lanes, channel, slot(id), urgency) => {}
            Ok(_) => {
                let token = Token::Caller(slot(id)).owner().token;
                self.calls[slot(id)].stage =
                    CallerStage::Queued(channel.enqueue(peer.peer(), Protocol::Rpc, token));
                lanes.lanes[peer.peer()].waiting += 1;
            }
        }
        id
    }

    /// Sends a request or its RTS. False if there is no room for it.
    fn send(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        slot: usize,
        urgency: Urgency,
    ) -> bool {
        let Call { id, options, stage, bytes, .. } = &mut self.calls[slot];
        let (peer, procedure, is_one_way) =
            (options.peer.peer(), options.procedure.0, options.target == CompletionTarget::Flush);
        if let Some(&first) = bytes.first_chunk::<HEAD_LEN>().filter(|_| bytes.len() > EAGER_MAX) {
            let (len, mut memory) = (bytes.len(), Memory::Vector(std::mem::take(bytes)));
            let source = Source {
                owner: Token::Caller(slot).owner(),
                memory: &mut memory,
                len,
                mode: Mode::OnRequest,
                grain: 1,
            };
            let send_rts = |peers: &mut Peers, rts| {
                peers.send_frame(
                    peer,
                    &Body::RequestRts { procedure, is_one_way, rts, first: &first }.encode(*id),
                    urgency,
                )
            };
            let Some(send) = channel.start_rendezvous(peer, source, send_rts) else {
                *bytes = memory.into_vector();
                return false;
            };
            *stage = CallerStage::Sending(send);
        } else if channel.peers.send_frame(
            peer,
            &Body::Request { procedure, is_one_way, bytes }.encode(*id),
            urgency,
        ) {
            *stage = CallerStage::Sent;
        } else {
            return false;
        }
        lanes.lanes[peer].in_flight += 1;
        true
    }

    /// Starts a queued call whose turn has come.
    pub fn resume(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>, slot: usize) -> Start {
        let (peer, len) = (self.calls[slot].options.peer.peer(), self.calls[slot].bytes.len());
        if lanes.lanes[peer].in_flight >= WINDOW {
            return Start::Blocked;
        } else if !self.send(lanes, channel, slot, Urgency::Later) {
            return Start::NoRoom;
        }
        lanes.lanes[peer].waiting -= 1;
        Start::Sent(len.min(EAGER_MAX))
    }

    /// Takes back the bytes of a call whose transfer has ended.
    pub fn on_transfer_ended(
        &mut self,
        channel: &mut Channel<'_>,
        slot: usize,
        Ended { result, memory, .. }: Ended,
    ) {
        let call = &mut self.calls[slot];
        let id = call.id;
        call.bytes = memory.into_vector();
        match (call.stage, result) {
            (CallerStage::Sending(_), Ok(())) => call.stage = CallerStage::Sent,
            (CallerStage::Sending(_), Err(_)) => call.stage = CallerStage::Unsent,
            (_, Ok(())) => self.end(&mut channel.transfers.completions, id, Ok(())),
            (_, Err(Interruption::Aborted)) => self.end(
                &mut channel.transfers.completions,
                id,
                Err(Failure::Aborted.error(true, None)),
            ),
            // Whoever has cancelled it, or sees the peer go, says why.
            (_, Err(_)) => call.stage = CallerStage::Sent,
        }
    }

    /// Takes a call out of its queue or its transfer. That may show that it has ended.
    fn withdraw_call(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>, id: u64) {
        let Some(call) = self.running(id) else { return };
        match call.stage {
            CallerStage::Queued(node) => {
                call.stage = CallerStage::Unsent;
                lanes.lanes[call.options.peer.peer()].waiting -= 1;
                return channel.dequeue(call.options.peer.peer(), Protocol::Rpc, node);
            }
            CallerStage::Sending(send) => {
                channel.abandon_send(send);
                if let Some(ended) = channel.transfers.pass_on(send, Token::Nobody.owner(), true) {
                    return self.on_transfer_ended(channel, slot(id), ended);
                }
            }
            CallerStage::Receiving(receive) => {
                channel.cancel_receive(receive, Some(Rejection::GaveUp))
            }
            CallerStage::Unsent | CallerStage::Sent | CallerStage::Ended => return,
        }
        if let Some(ended) = channel.transfers.take_ended(Token::Caller(slot(id)).owner()) {
            self.on_transfer_ended(channel, slot(id), ended);
        }
    }

    /// Fails a call that has not ended, by what this end knows of it.
    fn fail(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        id: u64,
        failure: Failure,
        cause: Option<Arc<str>>,
    ) {
        self.withdraw_call(lanes, channel, id);
        let may_have_run = self.running(id).is_some_and(|call| call.stage == CallerStage::Sent);
        self.end(&mut channel.transfers.completions, id, Err(failure.error(may_have_run, cause)));
    }

    fn end(&mut self, completions: &mut Completions, id: u64, outcome: Result<()>) {
        let Some(call) = self.running(id) else { return };
        (call.stage, call.outcome) = (CallerStage::Ended, outcome);
        match call.options.target {
            CompletionTarget::Handle => completions.complete(call.completion),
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
        self.calls.get(slot(id)).is_none_or(|call| call.stage == CallerStage::Ended)
    }

    pub fn outcome(&self, id: u64) -> Result<()> {
        self.calls.get(slot(id)).map_or(Err(NoMemory(0).into()), |call| call.outcome.clone())
    }

    /// Takes a call that has ended.
    pub fn collect(&mut self, id: u64) -> (CompletionTarget, Result<()>, Vec<u8>) {
        match self.calls.try_remove(slot(id)) {
            Some(Call { options, outcome, bytes, .. }) => (options.target, outcome, bytes),
            None => (CompletionTarget::Handle, Err(NoMemory(0).into()), Vec::new()),
        }
    }

    /// Ends a call now, if it has not ended. The peer's answer to that frees its place.
    pub fn give_up(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        id: u64,
        failure: Failure,
    ) {
        let Some(call) = self.running(id) else { return };
        if !matches!(call.stage, CallerStage::Queued(_) | CallerStage::Receiving(_)) {
            channel.control(call.options.peer.peer(), &Body::Cancel.encode(id));
        }
        self.fail(lanes, channel, id, failure, None);
    }

    /// Cancels a call that nobody will collect.
    pub fn abandon(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>, id: u64) {
        match self.calls.get_mut(slot(id)).filter(|call| call.id == id) {
            Some(call) if call.stage == CallerStage::Ended => drop(self.collect(id)),
            Some(call) => {
                call.options.target = CompletionTarget::Nobody;
                self.give_up(lanes, channel, id, Failure::Cancelled);
            }
            None => {}
        }
    }

    /// No call's deadline is before this.
    #[inline(always)]
    pub fn next_deadline(&self) -> Time {
        self.deadlines.peek().map_or(Time::NEVER, |first| first.0.0)
    }

    /// Returns how many calls that ended.
    #[cold]
    pub fn expire(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>, now: Time) -> usize {
        let mut count = 0;
        while now >= self.next_deadline()
            && let Some(Reverse((_, id))) = self.deadlines.pop()
        {
            count += usize::from(self.running(id).is_some());
            self.give_up(lanes, channel, id, Failure::TimedOut);
        }
        count
    }

    /// Fails the calls to peers that have gone.
    pub fn on_departures(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>) {
        let theirs =
            Vec::from_iter(self.open().filter(|&(_, peer)| channel.peers.table.is_gone(peer)));
        for (id, peer) in theirs {
            let cause = channel.peers.table.close_reason(peer).1;
            self.fail(lanes, channel, id, Failure::Disconnected, Some(cause));
        }
    }

    /// The calls that have not ended, with their peers.
    pub fn open(&self) -> impl Iterator<Item = (u64, Peer)> {
        let open = self
            .calls
            .iter()
            .take(self.calls.len())
            .filter(|(_, call)| call.stage != CallerStage::Ended);
        open.map(|(_, call)| (call.id, call.options.peer.peer()))
    }

    /// Takes the frame that ends a call at its peer. `None` if that is impossible. One for a call
    /// that was given up is merely late.
    pub fn on_answer(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        (peer, id): (PeerId, u64),
        answer: Body<'_>,
    ) -> Option<()> {
        let lane = &mut lanes.lanes[peer.peer()];
        lane.in_flight = lane.in_flight.checked_sub(1)?;
        channel.unblock(peer.peer(), Protocol::Rpc);
        let Some(call) = self.running(id).filter(|call| call.options.peer == peer) else {
            if let Body::ReplyRts(rts) = answer {
                channel.reject(peer.peer(), rts.send, Rejection::GaveUp);
            }
            self.counters.bump(Counter::LateReplies);
            return Some(());
        };
        // The device may not have been seen to finish with a request that has arrived.
        if let CallerStage::Sending(send) = call.stage
            && channel.transfers.send_stage(send) == Some(SendStage::Ending(Ok(())))
        {
            channel.transfers.pass_on(send, Token::Nobody.owner(), false);
            call.stage = CallerStage::Sent;
        }
        match (answer, call.stage) {
            (Body::Reply(bytes), CallerStage::Sent) => {
                bytes.clone_into(&mut call.bytes);
                self.end(&mut channel.transfers.completions, id, Ok(()));
            }
            (Body::ReplyRts(rts), CallerStage::Sent) => self.accept(channel, id, rts),
            (
                Body::Failure { kind, code },
                CallerStage::Sending(_) | CallerStage::Unsent | CallerStage::Sent,
            ) => {
                let (failure, has_run) = Failure::decode(kind, code);
                if let CallerStage::Sending(send) = call.stage {
                    channel.abandon_refused_send(send);
                }
                self.withdraw_call(lanes, channel, id);
                self.end(&mut channel.transfers.completions, id, Err(failure.error(has_run, None)));
            }
            _ => return None,
        }
        Some(())
    }

    fn accept(&mut self, channel: &mut Channel<'_>, id: u64, rts: Rts) {
        let (call, longest, len) = (&mut self.calls[slot(id)], self.longest_reply, rts.len);
        let peer = call.options.peer.peer();
        call.bytes.clear();
        let error = if len > longest {
            let cause =
                format!("the reply has {len} bytes, and SPINWIRE_CALL_MEMORY here is {longest}");
            Failure::TooLarge.error(true, Some(cause.into()))
        } else if call.bytes.try_reserve_exact(len).is_err() {
            Failure::Overloaded.error(true, None)
        } else {
            let sink = Sink::streamed(
                Token::Caller(slot(id)).owner(),
                Memory::Vector(std::mem::take(&mut call.bytes)),
                None,
            );
            return call.stage = CallerStage::Receiving(channel.accept(peer, rts, sink));
        };
        channel.reject(peer, rts.send, Rejection::GaveUp);
        self.end(&mut channel.transfers.completions, id, Err(error));
    }
}
