//! Calls and replies. Its public face is [`crate::rpc`].
//!
//! A request that arrives while the program's handlers are at hand runs where it lies. Any other
//! waits in the server's backlog.

mod caller;
mod dispatch;
mod handler;
mod lanes;
mod names;
mod server;
mod spare;

use std::sync::Arc;
use std::task::Waker;

pub(crate) use caller::{CallOptions, CompletionTarget};
pub(crate) use dispatch::Handlers;
pub(crate) use handler::Callback;
pub use handler::{Bytes, Call, Context, Deferred, Handler, Head, Standing, Started};
pub use names::{PeerEvent, PeerId, Procedure};
pub use server::CallId;

use self::caller::{Caller, WINDOW};
use self::handler::Request;
use self::lanes::{Lanes, Token};
use self::server::{Reply, Server, ServerStage, answer};
use crate::counters::Counters;
pub use crate::error::Failure;
use crate::error::Result;
use crate::memory::{DropQueue, Node, copy};
use crate::names::Peer;
use crate::time::Time;
use crate::transfer::{Channel, Protocol, Start, Transfers};
use crate::transport::{Departure, Peers, Transport, Urgency};
use crate::wire::frame::{EAGER_MAX, Frame};
use crate::wire::rpc::Body;

/// More frames than this wait only for a peer that ignores its window.
const MOST_QUEUED: usize = 4 * WINDOW as usize * EAGER_MAX;

pub(crate) struct Calls {
    lanes: Lanes,
    caller: Caller,
    server: Server,
    /// Deferred calls that were dropped without an answer.
    unanswered: Arc<DropQueue<CallId>>,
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
            lanes: Lanes::default(),
            caller: Caller::new(memory, counters),
            server: Server::new(memory, counters),
            unanswered: DropQueue::new(waker),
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
        match (body, handlers) {
            (Body::Request { procedure, is_one_way, bytes }, Some(handlers))
                if procedure != Procedure::PING.0
                    && !self.is_behind()
                    && self.server.has_room()
                    && !self.server.open.contains_key(&call)
                    && self.server.refusal(channel.transfers, 0).is_none() =>
            {
                let options = (Procedure(procedure), is_one_way);
                handlers.run(
                    (self, channel.reborrow(), urgency),
                    (call, false),
                    options,
                    Request::Short(bytes),
                );
                Some(())
            }
            _ => self.on_other(channel.reborrow(), call, frame),
        }
    }

    #[inline(never)]
    fn on_other(&mut self, mut channel: Channel<'_>, call: CallId, frame: Frame<'_>) -> Option<()> {
        let (channel, body) = (&mut channel, Body::parse(frame)?.1);
        self.end_transfers(channel);
        let Calls { lanes, caller, server, .. } = self;
        let (options, stage, len, bytes) = match body {
            Body::Request { procedure, is_one_way, bytes } => {
                ((procedure, is_one_way), ServerStage::Ready, 0, bytes)
            }
            Body::RequestRts { procedure, is_one_way, rts, first } => {
                ((procedure, is_one_way), ServerStage::RtsReceived(rts), rts.len, first)
            }
            Body::Cancel => {
                server.fail(lanes, channel, call, Failure::Cancelled);
                return Some(());
            }
            _ => return caller.on_answer(lanes, channel, (call.peer, call.id), body),
        };
        if server.open.contains_key(&call)
            || channel.transfers.queued_bytes_for(call.peer.peer()) > MOST_QUEUED
        {
            return None;
        }
        let room = server.make_room(channel.transfers).err().map(|_| Failure::Overloaded);
        match server.refusal(channel.transfers, len).or(room) {
            _ if options.0 == Procedure::PING.0 && stage == ServerStage::Ready => {
                answer(lanes, channel, call, Body::Reply(&[]), Urgency::Later)
            }
            Some(failure) => server.refuse(lanes, channel, call, failure, false),
            None => server.keep(call, (Procedure(options.0), options.1), stage, bytes),
        }
        Some(())
    }

    /// Whether something waits for the program that a new request must not overtake.
    #[inline(always)]
    fn is_behind(&self) -> bool {
        !self.server.backlog.is_empty()
            || self.lanes.events.as_ref().is_some_and(|events| !events.is_empty())
    }

    /// Starts a queued call whose turn has come.
    pub fn resume(&mut self, channel: &mut Channel<'_>, token: u64) -> Start {
        match Token::of(token) {
            Token::Caller(slot) => self.caller.resume(&mut self.lanes, channel, slot),
            Token::Server(_) | Token::Nobody => Start::Sent(0),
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
            || now >= self.caller.next_deadline();
        let work = if is_due { self.tidy(channel, now) } else { 0 };
        work + handlers
            .filter(|_| self.has_backlog())
            .map_or(0, |handlers| handlers.catch_up(self, channel))
    }

    fn end_transfers(&mut self, channel: &mut Channel<'_>) -> usize {
        let mut count = 0;
        while let Some(ended) = channel.transfers.next_ended(Protocol::Rpc) {
            match Token::of(ended.token) {
                Token::Caller(slot) => self.caller.on_transfer_ended(channel, slot, ended),
                Token::Nobody => {}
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
            match self.server.open.get(&call).is_some_and(|served| served.is_one_way) {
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
        ended + unanswered.len() + self.caller.expire(&mut self.lanes, channel, now)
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

    pub fn next_timer(&self) -> Time {
        self.caller.next_deadline()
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

    /// The peer of a call that has not ended.
    pub fn callee(&self) -> Option<Peer> {
        self.caller.open().next().map(|(_, peer)| peer)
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
        request: Vec<u8>,
        urgency: Urgency,
    ) -> u64 {
        self.caller.start(&mut self.lanes, channel, options, request, urgency)
    }

    /// The fast path: makes a short call without a record of it, if nothing is in the way. If the
    /// reply has not come by the time that the spin budget runs out, the call gets its record.
    #[inline(always)]
    pub fn try_call(
        &mut self,
        (transport, transfers): (&mut Transport, &mut Transfers),
        options: CallOptions,
        (request, reply): (&[u8], &mut Vec<u8>),
        keep_polling: impl FnMut(u32) -> bool,
    ) -> FastCall {
        let (peer, id) = (options.peer.peer(), self.caller.next_id());
        let body =
            Body::Request { procedure: options.procedure.0, is_one_way: false, bytes: request };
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
        let replied = transport.poll_one(
            Some(peer),
            keep_polling,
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
            return FastCall::Done;
        }
        self.caller.add_sent(&mut self.lanes, id, options, std::mem::take(reply));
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

    /// Takes a call's outcome and bytes. One that has not ended is given up first, for `failure`.
    pub fn collect(
        &mut self,
        channel: &mut Channel<'_>,
        id: u64,
        failure: Failure,
    ) -> (Result<()>, Vec<u8>) {
        self.caller
            .completion(id)
            .into_iter()
            .for_each(|it| channel.transfers.completions.remove(it));
        self.caller.give_up(&mut self.lanes, channel, id, failure);
        let (_, outcome, bytes) = self.caller.collect(id);
        (outcome, bytes)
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
                    matches!(Body::parse(*frame), Some((_, Body::Request { .. })))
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
        self.server.check(&mut self.lanes, channel);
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
