//! The calling side: each call from its start until its answer has been collected.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use slab::Slab;

use super::lanes::{Lanes, Token};
use super::memory::CallMemory;
use super::names::{PeerId, Procedure};
use crate::counters::{Counter, Counters};
use crate::error::{Error, Failure, Result};
use crate::memory::{Cursor, Memory, NoMemory, Node, Reserve, Reserved};
use crate::names::Peer;
use crate::protocol::MAX_REQUESTS;
use crate::time::Time;
use crate::transfer::{
    Channel, Ended, Interruption, Mode, Protocol, SendStage, Sink, Source, Start,
};
use crate::transport::{Peers, Urgency};
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::{Body, BulkUse, FIRST, Terms, Timing};
use crate::wire::transfer::{Rejection, Rts, TransferId};

/// How many calls may be with one peer at once. Others wait here, which bounds what it must hold.
pub(super) const WINDOW: u32 = 128;
/// Beyond the calls that there is memory for, so many that are refused keep their requests.
const FOR_REFUSED: usize = 64;
/// The id of a call for which there was not even a slot.
const UNSTARTED: u64 = u64::MAX;
/// In the id of a part. Those are outside the window, since the calls that fill it may wait for them.
const PART: u64 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallerStage {
    Queued(Node),
    Sending(TransferId),
    /// The peer does not have all of the request, and will not get it.
    Unsent,
    /// The peer has all of it, so it may run.
    Sent,
    Receiving(TransferId),
    /// It has its outcome, and a device has yet to let go of its memory.
    Ending,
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

#[derive(Clone, Copy)]
pub(crate) struct CallOptions {
    pub peer: PeerId,
    pub procedure: Procedure,
    pub deadline: Time,
    pub target: CompletionTarget,
}

impl CallOptions {
    #[inline(always)]
    pub(super) fn terms(&self, bulk: BulkUse, peers: &Peers) -> Terms {
        let timing = (self.deadline != Time::NEVER).then(|| {
            let now = peers.now();
            Timing { sent_at: now.0, timeout: self.deadline.since(now) }
        });
        let is_one_way = self.target == CompletionTarget::Flush;
        Terms { procedure: self.procedure.0, is_one_way, timing, bulk }
    }
}

pub(super) struct Call {
    pub id: u64,
    pub options: CallOptions,
    pub stage: CallerStage,
    pub memory: CallMemory,
    bulk: BulkUse,
    /// The transfers that have some of its memory.
    pub transfers: u32,
    /// The last transfer of a part of its bulk, with the id of the callee's request if that is a write.
    pub part: Option<(TransferId, Option<u64>)>,
    outcome: Result<()>,
    /// Its place in the completion queue.
    completion: Option<Node>,
    /// When it was first seen to be open. The clock is not read for its start.
    seen_at: Time,
}

impl Call {
    fn is_running(&self) -> bool {
        !matches!(self.stage, CallerStage::Ending | CallerStage::Ended)
    }
}

pub(super) struct Caller {
    pub calls: Slab<Call>,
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
    (id % PART) as usize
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

    /// A call that has no outcome yet.
    pub fn running(&mut self, id: u64) -> Option<&mut Call> {
        self.calls.get_mut(slot(id)).filter(|call| call.id == id && call.is_running())
    }

    fn insert(&mut self, id: u64, options: CallOptions, memory: CallMemory) -> &mut Call {
        if options.deadline != Time::NEVER {
            if self.deadlines.len() > 2 * self.calls.len() + 16 {
                self.deadlines.retain(|&Reverse((_, id))| {
                    self.calls.get(slot(id)).is_some_and(|call| call.id == id)
                });
            }
            self.deadlines.push(Reverse((options.deadline, id)));
        }
        self.one_way += usize::from(options.target == CompletionTarget::Flush);
        self.calls.vacant_entry().insert(Call {
            id,
            options,
            stage: CallerStage::Unsent,
            memory,
            bulk: BulkUse::None,
            transfers: 0,
            part: None,
            outcome: Ok(()),
            completion: None,
            seen_at: Time::NEVER,
        })
    }

    /// Adds a call under the last fresh id, whose request has gone to its peer already.
    pub fn add_sent(&mut self, lanes: &mut Lanes, id: u64, options: CallOptions, reply: Vec<u8>) {
        lanes.lanes[options.peer.peer()].in_flight += 1;
        let memory = CallMemory { reply: Memory::Vector(reply), ..CallMemory::default() };
        self.insert(id, options, memory).stage = CallerStage::Sent;
    }

    /// Makes room for one more call and its transfers, beside as many of the server's.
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
        (lanes, channel): (&mut Lanes, &mut Channel<'_>),
        (mut options, bulk): (CallOptions, BulkUse),
        memory: CallMemory,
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
        let is_part = matches!(bulk, BulkUse::Part { .. });
        let id = self.fresh_id() | if is_part { PART } else { 0 };
        let (peer, len) = (options.peer, memory.request.len());
        self.insert(id, options, memory).bulk = bulk;
        match (lanes.find(peer).map(|lane| lane.in_flight < WINDOW), len) {
            (Err(cause), _) => self.fail(lanes, channel, id, Failure::Disconnected, cause),
            (_, None) => self.fail(lanes, channel, id, Failure::TooLarge, None),
            _ if room.is_err() => self.end(channel, id, room.map_err(Error::from)),
            _ if self.calls.len() > MAX_REQUESTS => {
                self.end(channel, id, Err(Error::TooManyRequests { limit: MAX_REQUESTS }))
            }
            _ if is_part => _ = self.send(lanes, channel, slot(id), urgency),
            (Ok(true), Some(len))
                if channel.lets_pass(peer.peer(), Protocol::Rpc, len.min(EAGER_MAX))
                    && self.send(lanes, channel, slot(id), urgency) => {}
            _ => {
                let token = Token::Request(slot(id)).owner().token;
                self.calls[slot(id)].stage =
                    CallerStage::Queued(channel.enqueue(peer.peer(), Protocol::Rpc, token));
                lanes.lanes[peer.peer()].waiting += 1;
            }
        }
        id
    }

    /// Adds a call that has failed before it could start, so that its callback is run like any other.
    pub fn add_failed(
        &mut self,
        channel: &mut Channel<'_>,
        (options, memory): (CallOptions, CallMemory),
        failure: Failure,
    ) {
        let id = self.fresh_id();
        self.insert(id, options, memory);
        self.end(channel, id, Err(failure.error(false, None)));
    }

    /// Sends a request or its RTS. False if there is no room for it, for which a part is copied aside.
    fn send(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        slot: usize,
        urgency: Urgency,
    ) -> bool {
        let Call {
            id, options, stage, memory: CallMemory { request, .. }, bulk, transfers, ..
        } = &mut self.calls[slot];
        let (peer, terms) = (options.peer.peer(), options.terms(*bulk, channel.peers));
        let (len, is_part) = (request.len().unwrap_or_default(), *id & PART != 0);
        if len > EAGER_MAX {
            let mut first = [0; FIRST];
            request.read(&mut Cursor::default(), &channel.transfers.store, &mut first);
            let owner = Token::Request(slot).owner();
            let source = Source { owner, memory: request, len, mode: Mode::OnRequest, grain: 1 };
            let mut of_part = None;
            let send_rts = |peers: &mut Peers, rts| match is_part {
                true => of_part.replace(rts).is_none(),
                false => terms
                    .with_rts(*id, (rts, &first), |frame| peers.send_frame(peer, frame, urgency)),
            };
            let Some(send) = channel.start_rendezvous(peer, source, send_rts) else { return false };
            if let Some(rts) = of_part {
                terms.with_rts(*id, (rts, &first), |frame| channel.reply(peer, frame, urgency));
            }
            (*stage, *transfers) = (CallerStage::Sending(send), 1);
        } else {
            let bytes = request.contiguous().unwrap_or_else(|| {
                let joined = &mut lanes.joined[..len];
                request.read(&mut Cursor::default(), &channel.transfers.store, joined);
                joined
            });
            let frame = Body::Request(terms, None, bytes).encode(*id);
            if is_part {
                channel.reply(peer, &frame, urgency);
            } else if !channel.peers.send_frame(peer, &frame, urgency) {
                return false;
            }
            *stage = CallerStage::Sent;
        }
        *lanes.lanes[peer].sent(is_part) += 1;
        true
    }

    /// Starts a queued call whose turn has come.
    pub fn resume(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>, slot: usize) -> Start {
        let call = &self.calls[slot];
        let (peer, len) = (call.options.peer.peer(), call.memory.request.len().unwrap_or_default());
        if lanes.lanes[peer].in_flight >= WINDOW {
            return Start::Blocked;
        } else if !self.send(lanes, channel, slot, Urgency::Later) {
            return Start::NoRoom;
        }
        lanes.lanes[peer].waiting -= 1;
        Start::Sent(len.min(EAGER_MAX))
    }

    /// Takes back the memory of a request whose transfer has ended.
    pub fn on_request_ended(&mut self, channel: &mut Channel<'_>, slot: usize, ended: Ended) {
        let call = &mut self.calls[slot];
        call.memory.request = ended.memory;
        if let CallerStage::Sending(_) = call.stage {
            call.stage = if ended.result.is_ok() { CallerStage::Sent } else { CallerStage::Unsent };
        }
        self.on_transfer_ended(channel, slot);
    }

    /// The same for a reply.
    pub fn on_reply_ended(&mut self, channel: &mut Channel<'_>, slot: usize, ended: Ended) {
        let call = &mut self.calls[slot];
        call.memory.reply = ended.memory;
        if let (CallerStage::Receiving(_), id) = (call.stage, call.id) {
            call.stage = CallerStage::Sent;
            match ended.result {
                Ok(()) => self.end(channel, id, Ok(())),
                Err(Interruption::Aborted) => {
                    self.end(channel, id, Err(Failure::Aborted.error(true, None)))
                }
                // Whoever has cancelled it, or sees the peer go, says why.
                Err(_) => {}
            }
        }
        self.on_transfer_ended(channel, slot);
    }

    /// Comes last for each of a call's transfers.
    pub fn on_transfer_ended(&mut self, channel: &mut Channel<'_>, slot: usize) {
        self.calls[slot].transfers -= 1;
        self.try_complete(channel, slot);
    }

    /// Takes a call out of its queue or its transfer. That may show that it has ended.
    fn withdraw(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>, id: u64) {
        let Some(call) = self.running(id) else { return };
        match call.stage {
            CallerStage::Queued(node) => {
                call.stage = CallerStage::Unsent;
                lanes.lanes[call.options.peer.peer()].waiting -= 1;
                channel.dequeue(call.options.peer.peer(), Protocol::Rpc, node);
            }
            CallerStage::Sending(send) => {
                if channel.transfers.may_be_received(send) {
                    call.stage = CallerStage::Sent;
                }
                channel.abandon_send(send);
                call.note_if_sent(channel);
                if let Some(ended) = channel.transfers.take_ended(Token::Request(slot(id)).owner())
                {
                    self.on_request_ended(channel, slot(id), ended);
                }
            }
            CallerStage::Receiving(receive) => {
                channel.cancel_receive(receive, Some(Rejection::GaveUp));
                if let Some(ended) = channel.transfers.take_ended(Token::Reply(slot(id)).owner()) {
                    self.on_reply_ended(channel, slot(id), ended);
                }
            }
            _ => {}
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
        self.withdraw(lanes, channel, id);
        let has_left =
            |call: &mut Call| matches!(call.stage, CallerStage::Sent | CallerStage::Receiving(_));
        let may_have_run = self.running(id).is_some_and(has_left);
        self.end(channel, id, Err(failure.error(may_have_run, cause)));
    }

    /// Gives a call its outcome. It ends once it has all its memory back.
    fn end(&mut self, channel: &mut Channel<'_>, id: u64, outcome: Result<()>) {
        let Some(call) = self.running(id) else { return };
        (call.stage, call.outcome) = (CallerStage::Ending, outcome);
        call.stop_part(channel);
        self.try_complete(channel, slot(id));
    }

    fn try_complete(&mut self, channel: &mut Channel<'_>, slot: usize) {
        let call = &mut self.calls[slot];
        if (call.stage, call.transfers) != (CallerStage::Ending, 0) {
            return;
        }
        call.stage = CallerStage::Ended;
        match (call.options.target, call.id) {
            (CompletionTarget::Handle, _) => {
                channel.transfers.completions.complete(call.completion)
            }
            (CompletionTarget::Callback(_), id) => self.ended.push_back(id),
            (CompletionTarget::Nobody, id) => drop(self.collect(id)),
            (CompletionTarget::Flush, id) => {
                let (_, outcome, mut memory) = self.collect(id);
                let bytes = memory.take_buffer(false).into_vec();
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
    pub fn collect(&mut self, id: u64) -> (CompletionTarget, Result<()>, CallMemory) {
        match self.calls.try_remove(slot(id)) {
            Some(Call { options, outcome, memory, .. }) => (options.target, outcome, memory),
            None => (CompletionTarget::Handle, Err(NoMemory(0).into()), CallMemory::default()),
        }
    }

    /// Gives a call its outcome now, if it has none. The peer's answer to that frees its place.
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

    /// The calls that have no outcome yet, with their peers.
    pub fn open(&self) -> impl Iterator<Item = (u64, Peer)> {
        let open = self.calls.iter().take(self.calls.len()).filter(|(_, call)| call.is_running());
        open.map(|(_, call)| (call.id, call.options.peer.peer()))
    }

    /// For a call that has no outcome yet, the send of its request if that goes on.
    pub fn send_of(&self, id: u64) -> Option<Option<TransferId>> {
        let call = self.calls.get(slot(id)).filter(|call| call.id == id && call.is_running())?;
        Some(if let CallerStage::Sending(send) = call.stage { Some(send) } else { None })
    }

    /// The call that has been open longest, and since when at least. Parts are left out.
    pub fn oldest(&mut self, now: Time) -> Option<(CallOptions, Time)> {
        let (len, generation) = (self.calls.len(), self.generation);
        let open = self.calls.iter_mut().take(len).map(|(_, call)| call);
        let own =
            open.filter(|call| call.is_running() && !matches!(call.bulk, BulkUse::Part { .. }));
        let seen = own.map(|call| {
            call.seen_at = call.seen_at.min(now);
            (generation.wrapping_sub((call.id >> 32) as u32), call.options, call.seen_at)
        });
        seen.max_by_key(|seen| seen.0).map(|(_, options, seen_at)| (options, seen_at))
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
        let (lane, longest) = (&mut lanes.lanes[peer.peer()], self.longest_reply);
        let sent = lane.sent(id & PART != 0);
        *sent = sent.checked_sub(1)?;
        channel.unblock(peer.peer(), Protocol::Rpc);
        let Some(call) = self.running(id).filter(|call| call.options.peer == peer) else {
            if let Body::ReplyRts(rts) = answer {
                channel.reject(peer.peer(), rts.send, Rejection::GaveUp);
            }
            self.counters.bump(Counter::LateReplies);
            return Some(());
        };
        call.note_if_sent(channel);
        match (answer, call.stage) {
            (Body::Reply(bytes), CallerStage::Sent) => {
                if call.bulk == BulkUse::None && call.memory.request.len() <= Some(EAGER_MAX) {
                    channel.transfers.note_call_made();
                }
                let placed = call.memory.place_reply(bytes.len(), longest);
                if placed.is_ok() {
                    call.memory.reply.write(&mut Cursor::default(), bytes);
                }
                self.end(channel, id, placed);
            }
            (Body::ReplyRts(rts), CallerStage::Sent) => self.accept(channel, id, rts),
            (
                Body::Failure { kind, code },
                CallerStage::Sending(_) | CallerStage::Unsent | CallerStage::Sent,
            ) => {
                if let CallerStage::Sending(send) = call.stage {
                    channel.abandon_refused_send(send);
                }
                self.withdraw(lanes, channel, id);
                self.end(channel, id, Err(Failure::decode(kind, code)));
            }
            _ => return None,
        }
        Some(())
    }

    fn accept(&mut self, channel: &mut Channel<'_>, id: u64, rts: Rts) {
        let call = &mut self.calls[slot(id)];
        let peer = call.options.peer.peer();
        if let Err(error) = call.memory.place_reply(rts.len, self.longest_reply) {
            channel.reject(peer, rts.send, Rejection::GaveUp);
            return self.end(channel, id, Err(error));
        }
        let memory = std::mem::take(&mut call.memory.reply);
        let sink = Sink::streamed(Token::Reply(slot(id)).owner(), memory, None);
        call.transfers += 1;
        call.stage = CallerStage::Receiving(channel.accept(peer, rts, sink));
    }
}

impl Call {
    /// A device may not have been seen to finish with a request that has left whole.
    fn note_if_sent(&mut self, channel: &Channel<'_>) {
        if let CallerStage::Sending(send) = self.stage
            && channel.transfers.send_stage(send) == Some(SendStage::Ending(Ok(())))
        {
            self.stage = CallerStage::Sent;
        }
    }
}
