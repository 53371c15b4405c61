//! Calls and replies. Its public face is [`crate::rpc`].
//!
//! A request that arrives while the program's handlers are at hand runs where it lies. Any other
//! waits in the server's backlog.

mod admission;
#[allow(unsafe_code)]
mod bulk;
mod caller;
mod deadlines;
mod dispatch;
mod handler;
mod lanes;
mod memory;
mod names;
mod server;
mod spare;

use std::sync::Arc;
use std::task::Waker;

pub(crate) use caller::{CallOptions, CompletionTarget};
pub(crate) use dispatch::Handlers;
pub(crate) use handler::Callback;
pub use handler::{Bytes, Call, Context, Deferred, Handler, Head, Standing, Started};
pub(crate) use memory::{CallMemory, Offered};
pub use names::{PeerEvent, PeerId, Procedure};
pub use server::{Bulk, CallId};

use self::bulk::Part;
use self::caller::{Caller, WINDOW};
use self::handler::Request;
use self::lanes::{Lanes, Token};
use self::server::{Asked, Reply, Server, ServerStage, answer};
use crate::counters::Counters;
pub use crate::error::Failure;
use crate::error::Result;
use crate::memory::{DropQueue, Node, copy};
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transfer::{Channel, Protocol, Start, Transfers};
use crate::transport::{Departure, Peers, Route, Transport, Urgency};
use crate::wire::frame::{EAGER_MAX, Frame};
use crate::wire::rpc::{Body, BulkUse, Terms};

/// More frames than this wait only for a peer that ignores its window.
const MOST_QUEUED: usize = 4 * WINDOW as usize * EAGER_MAX;
/// A service on a network is probed so long after a call to it, and then ever more rarely. That shows a
/// restart while the call only waits for its reply.
const FIRST_PROBE: Nanos = 25 * MILLISECOND;
const LAST_PROBE: Nanos = 800 * MILLISECOND;

pub(crate) struct Calls {
    lanes: Lanes,
    caller: Caller,
    server: Server,
    /// Deferred calls that were dropped without an answer.
    unanswered: Arc<DropQueue<CallId>>,
    /// When the loop last found nothing to do.
    pub idle_at: Time,
    /// The next probe of the services that calls wait for, and the pause that it ends.
    probe: (Time, Nanos),
}

/// How far [`Calls::try_call`] got.
pub(crate) enum FastCall {
    Done,
    Started(u64),
    NotStarted,
}

impl Calls {
    /// `memory` bounds what is held for other cores' calls, and `waker` wakes this one.
    pub fn new(memory: usize, waker: Waker, counters: &Counters) -> Calls {
        Calls {
            lanes: Lanes::new(),
            caller: Caller::new(memory, counters),
            server: Server::new(memory, counters),
            unanswered: DropQueue::new(waker),
            idle_at: Time::default(),
            probe: (Time::NEVER, LAST_PROBE),
        }
    }

    /// Takes in a frame. `None` if it is impossible. `urgency` is that of what a handler sends.
    #[inline(always)]
    pub fn on_frame(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        frame: Frame<'_>,
        handlers: Option<&mut Handlers>,
        urgency: Urgency,
    ) -> Option<()> {
        let (id, body) = Body::parse(frame)?;
        let call = CallId { peer: self.lanes.open(peer), id };
        if let (Body::Request(terms, None, bytes), Some(handlers)) = (body, handlers)
            && terms.procedure != Procedure::PING.0
            && !matches!(terms.bulk, BulkUse::Part { .. })
            && !self.is_behind()
            && self.server.takes_at_once(channel.transfers, call)
            && let (asked, false) = self.read_terms(channel.peers, peer, terms)
        {
            let request = Request::Short(bytes);
            handlers.run((self, channel.reborrow(), urgency), (call, false), asked, request);
            return Some(());
        }
        self.on_other(channel.reborrow(), call, frame)
    }

    /// What a request asks for, and whether its deadline has passed.
    #[inline(always)]
    fn read_terms(&mut self, peers: &Peers, peer: Peer, terms: Terms) -> (Asked, bool) {
        let (deadline, is_expired) = terms.timing.map_or((Time::NEVER, false), |timing| {
            let now = peers.now();
            let deadline = self.lanes.lanes[peer].clock.deadline(timing, self.idle_at, now);
            (deadline, now >= deadline)
        });
        let bulk = match terms.bulk {
            BulkUse::Offer { len, is_writable } => {
                Some(Bulk { len: len.try_into().unwrap_or(usize::MAX), is_writable })
            }
            _ => None,
        };
        let (procedure, is_one_way) = (Procedure(terms.procedure), terms.is_one_way);
        (Asked { procedure, is_one_way, deadline, bulk }, is_expired)
    }

    #[inline(never)]
    fn on_other(&mut self, mut channel: Channel<'_>, call: CallId, frame: Frame<'_>) -> Option<()> {
        let (channel, body, peer) = (&mut channel, Body::parse(frame)?.1, call.peer.peer());
        self.end_transfers(channel);
        let (terms, rts, bytes) = match body {
            Body::Request(terms, rts, bytes) => (terms, rts, bytes),
            Body::Cancel => {
                self.server.fail(&mut self.lanes, channel, call, Failure::Cancelled);
                return Some(());
            }
            _ => {
                return self.caller.on_answer(&mut self.lanes, channel, (call.peer, call.id), body);
            }
        };
        if self.server.open.contains_key(&call)
            || channel.transfers.queued_bytes_for(peer) > MOST_QUEUED
        {
            return None;
        }
        let (asked, _) = self.read_terms(channel.peers, peer, terms);
        if let BulkUse::Part { offset, len, is_write } = terms.bulk {
            let part = Part { own: call, of: terms.procedure, offset, len, is_write, bytes, rts };
            return self.caller.on_part(&mut self.lanes, channel, part);
        } else if asked.procedure == Procedure::PING && rts.is_none() {
            answer(&mut self.lanes, channel, call, Body::Reply(&[]), Urgency::Later);
        } else {
            self.server.take((&mut self.lanes, channel), (call, asked), rts, bytes);
        }
        Some(())
    }

    /// Whether something waits for the program that a new request must not overtake.
    #[inline(always)]
    fn is_behind(&self) -> bool {
        !self.server.backlog.is_empty()
            || self.server.admission.is_due
            || self.lanes.events.as_ref().is_some_and(|events| !events.is_empty())
    }

    /// Starts a queued call whose turn has come.
    pub fn resume(&mut self, channel: &mut Channel<'_>, token: u64) -> Start {
        match Token::of(token) {
            Token::Request(slot) => self.caller.resume(&mut self.lanes, channel, slot),
            _ => Start::Sent(0),
        }
    }

    /// Ends what is overdue or was dropped, and runs what waits for `handlers`. Returns how much
    /// there was to do.
    #[inline(always)]
    pub fn advance(
        &mut self,
        channel: &mut Channel<'_>,
        now: Time,
        handlers: Option<&mut Handlers>,
    ) -> usize {
        let is_due = channel.transfers.has_ended(Protocol::Rpc)
            || self.unanswered.has_any()
            || !self.server.needless_parts.is_empty()
            || now >= self.next_timer();
        let work = if is_due { self.tidy(channel, now) } else { 0 };
        work + handlers
            .filter(|_| self.has_backlog())
            .map_or(0, |handlers| handlers.catch_up(self, channel))
    }

    fn end_transfers(&mut self, channel: &mut Channel<'_>) -> usize {
        let mut count = 0;
        while let Some(ended) = channel.transfers.next_ended(Protocol::Rpc) {
            match Token::of(ended.token) {
                Token::Request(slot) => self.caller.on_request_ended(channel, slot, ended),
                Token::Reply(slot) => self.caller.on_reply_ended(channel, slot, ended),
                Token::BulkRead(slot) => self.caller.on_transfer_ended(channel, slot),
                Token::BulkWritten(slot) => {
                    self.caller.on_part_written(&mut self.lanes, channel, slot, ended)
                }
                Token::Server(transfer_key) => {
                    self.server.on_transfer_ended(&mut self.lanes, channel, transfer_key, ended)
                }
            }
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn tidy(&mut self, channel: &mut Channel<'_>, now: Time) -> usize {
        let ended = self.end_transfers(channel);
        let unanswered =
            if self.unanswered.has_any() { self.unanswered.take() } else { Vec::new() };
        for &call in &unanswered {
            match self.server.open.get(&call).is_some_and(|served| served.asked.is_one_way) {
                true => self.server.reply(
                    &mut self.lanes,
                    channel,
                    call,
                    Reply::Borrowed(&[]),
                    Urgency::Later,
                ),
                false => self.server.fail(&mut self.lanes, channel, call, Failure::Unanswered),
            }
        }
        while let Some(part) = self.server.needless_parts.pop() {
            self.caller.give_up(&mut self.lanes, channel, part, Failure::Cancelled);
        }
        if now >= self.probe.0 {
            self.probe(channel.peers, now);
        }
        ended + unanswered.len() + self.caller.expire(&mut self.lanes, channel, now)
    }

    /// Follows a call that may have to wait.
    #[inline]
    fn start_probing(&mut self, peers: &Peers, peer: Peer) {
        let is_service = || {
            peer.0 < peers.table.len()
                && matches!(peers.table.route(peer), Route::Net(_))
                && peers.table.member(peer).is_none()
        };
        if self.probe.1 > FIRST_PROBE && is_service() {
            self.probe = (peers.now() + FIRST_PROBE, FIRST_PROBE);
        }
    }

    fn probe(&mut self, peers: &mut Peers, now: Time) {
        let waiting = self.caller.open().map(|(_, peer)| peers.probe(peer)).count();
        let (pause, is_last) = (2 * self.probe.1, waiting == 0 || self.probe.1 >= LAST_PROBE);
        self.probe = (if is_last { Time::NEVER } else { now + pause }, pause);
    }

    /// Ends the calls to and from peers that have gone.
    #[cold]
    pub fn on_departures(&mut self, channel: &mut Channel<'_>, departures: &[Departure]) {
        self.end_transfers(channel);
        self.caller.on_departures(&mut self.lanes, channel);
        self.server.on_departures(channel);
        for &Departure { peer, .. } in departures {
            let (is_lost, reason) = channel.peers.table.close_reason(peer);
            self.lanes.close(peer, is_lost, reason);
        }
    }

    #[inline(always)]
    pub fn next_timer(&self) -> Time {
        self.caller.next_deadline().min(self.probe.0)
    }

    /// The peers that a call of this core's waits for, or whose calls it holds.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        self.caller
            .open()
            .map(|(_, peer)| peer)
            .chain(self.server.open.keys().map(|call| call.peer.peer()))
    }

    /// The calls of this core's that have not ended, and those of others that it has not answered.
    pub fn depths(&self) -> [usize; 2] {
        [self.caller.open().count(), self.server.open.len()]
    }

    /// The call of this core's that has been open longest, and for how long at least.
    pub fn oldest(&mut self, now: Time) -> Option<(Peer, Procedure, Nanos)> {
        let (options, seen_at) = self.caller.oldest(now)?;
        Some((options.peer.peer(), options.procedure, now.since(seen_at)))
    }

    /// The id of a peer that has been contacted.
    pub fn identify(&mut self, peer: Peer, peers: &Peers) -> Result<PeerId> {
        match peers.table.is_gone(peer) {
            true => Err(Failure::Disconnected.error(false, Some(peers.table.close_reason(peer).1))),
            false => Ok(self.lanes.open(peer)),
        }
    }

    /// The peer, unless its connection has ended.
    pub fn resolve(&mut self, id: PeerId) -> Option<Peer> {
        self.lanes.find(id).ok().map(|_| id.peer())
    }

    pub fn record_events(&mut self) {
        self.lanes.events.get_or_insert_default();
    }

    // Calling.

    /// Returns the call's id.
    pub fn start(
        &mut self,
        channel: &mut Channel<'_>,
        options: CallOptions,
        memory: CallMemory,
        urgency: Urgency,
    ) -> u64 {
        let bulk = memory.bulk.as_ref().map_or(BulkUse::None, |Offered { buffer, is_writable }| {
            BulkUse::Offer { len: buffer.len() as u64, is_writable: *is_writable }
        });
        let id = self.caller.start((&mut self.lanes, channel), (options, bulk), memory, urgency);
        self.start_probing(channel.peers, options.peer.peer());
        id
    }

    /// The fast path: makes a short call without a record of it, if nothing is in the way. If the
    /// reply has not come by the time that the spin budget runs out, the call gets its record.
    #[inline(always)]
    pub fn try_call(
        &mut self,
        (transport, transfers): (&mut Transport, &mut Transfers),
        options: CallOptions,
        (request, reply): (&[u8], &mut Vec<u8>),
        mut keep_polling: impl FnMut(u32) -> bool,
    ) -> FastCall {
        let (peer, id) = (options.peer.peer(), self.caller.next_id());
        let body = Body::Request(options.terms(BulkUse::None, transport), None, request);
        let is_sent = request.len() <= EAGER_MAX
            && self.lanes.find(options.peer).is_ok_and(|lane| lane.in_flight < WINDOW)
            && Channel { transfers, peers: transport }.lets_pass(
                peer,
                Protocol::Rpc,
                request.len(),
            )
            && transport.send_frame(peer, &body.encode(id), Urgency::Now);
        if !is_sent {
            return FastCall::NotStarted;
        }
        self.caller.fresh_id();
        // Bulk must not stand still meanwhile.
        let may_spin = transfers.is_sent();
        let replied = transport.poll_one(
            Some(peer),
            |cost| may_spin && keep_polling(cost),
            #[inline(always)]
            |_, from, record| {
                match Body::parse(Frame::lone(record)?)
                    .filter(|frame| (from, frame.0) == (peer, id))?
                    .1
                {
                    Body::Reply(bytes) if bytes.len() == reply.len() => copy(reply, bytes),
                    Body::Reply(bytes) => bytes.clone_into(reply),
                    _ => return None,
                }
                Some(())
            },
        );
        if replied.is_some() {
            transfers.note_call_made();
            return FastCall::Done;
        }
        self.caller.add_sent(&mut self.lanes, id, options, std::mem::take(reply));
        transfers.expect_reply();
        self.start_probing(transport, peer);
        FastCall::Started(id)
    }

    /// A buffer for a one-way call, unless too many wait for this peer already.
    pub fn room_for_one_way(&mut self, peer: PeerId) -> Option<Vec<u8>> {
        let is_full = self.lanes.find(peer).is_ok_and(|lane| lane.waiting >= WINDOW);
        (!is_full).then(|| self.caller.spare.pop().unwrap_or_default())
    }

    pub fn has_ended(&self, id: u64) -> bool {
        self.caller.has_ended(id)
    }

    /// How a call has ended, which it keeps.
    pub fn outcome(&self, id: u64) -> Result<()> {
        self.caller.outcome(id)
    }

    /// Gives a call its outcome now, unless it has one. It has ended once no device has its memory.
    pub fn give_up(&mut self, channel: &mut Channel<'_>, id: u64, failure: Failure) {
        self.caller.give_up(&mut self.lanes, channel, id, failure);
    }

    /// Takes the outcome and the memory of a call that has ended.
    pub fn collect(&mut self, channel: &mut Channel<'_>, id: u64) -> (Result<()>, CallMemory) {
        self.caller
            .completion(id)
            .into_iter()
            .for_each(|it| channel.transfers.completions.remove(it));
        let (_, outcome, memory) = self.caller.collect(id);
        (outcome, memory)
    }

    pub fn abandon(&mut self, channel: &mut Channel<'_>, id: u64) {
        self.caller
            .completion(id)
            .into_iter()
            .for_each(|it| channel.transfers.completions.remove(it));
        self.caller.abandon(&mut self.lanes, channel, id);
    }

    /// A call's place in the completion queue.
    pub fn completion(&mut self, id: u64) -> Option<&mut Option<Node>> {
        self.caller.completion(id)
    }

    /// Whether every one-way call has ended.
    pub fn is_flushed(&self) -> bool {
        self.caller.one_way == 0
    }

    /// Reports, once, the first one-way call that failed.
    pub fn take_failure(&mut self) -> Result<()> {
        self.caller.one_way_failure.take().map_or(Ok(()), Err)
    }

    // Serving.

    /// The fast path: takes in a lone frame of a call, if that is the next thing to arrive while
    /// `keep_polling` says to wait. A reply goes straight back. Returns whether there was one.
    #[inline(always)]
    pub fn try_serve(
        &mut self,
        (transport, transfers): (&mut Transport, &mut Transfers),
        handlers: &mut Handlers,
        keep_polling: impl FnMut(u32) -> bool,
    ) -> bool {
        let served = transport.poll_one(
            None,
            keep_polling,
            #[inline(always)]
            |peers, peer, record| {
                let frame = Frame::lone(record).filter(|frame| {
                    matches!(Body::parse(*frame), Some((_, Body::Request(_, None, _))))
                })?;
                self.on_frame(
                    &mut Channel { transfers, peers },
                    peer,
                    frame,
                    Some(handlers),
                    Urgency::Now,
                )
            },
        );
        served.is_some()
    }

    /// Whether the next progress that has the handlers will run some.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.is_behind() || !self.caller.ended.is_empty()
    }

    /// Refuses new calls from now on.
    pub fn drain(&mut self) {
        self.server.is_draining = true;
    }

    pub fn is_draining(&self) -> bool {
        self.server.is_draining
    }

    /// Whether every call that has arrived has been answered.
    pub fn is_drained(&self) -> bool {
        self.server.open.is_empty()
    }

    /// To be called eight times in each peer time-out.
    pub fn check(&mut self, channel: &mut Channel<'_>) {
        self.server.check(&self.caller, &mut self.lanes, channel);
        self.caller.oldest(channel.peers.now());
    }

    /// Fails the calls that only the program could get any further. Replies go on.
    pub fn close(&mut self, channel: &mut Channel<'_>) {
        self.drain();
        let stuck = self
            .server
            .open
            .iter()
            .filter(|(_, served)| !matches!(served.stage, ServerStage::Replying(..)));
        for call in Vec::from_iter(stuck.map(|(&call, _)| call)) {
            self.server.fail(&mut self.lanes, channel, call, Failure::Draining);
        }
    }
}
