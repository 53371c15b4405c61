//! Calls and replies, as a step function. Its public face is [`crate::rpc`].
//!
//! The `caller` and the `server` share each peer's lane. A request that finds the program's
//! handlers lent to its turn runs where it lies; any other waits in the server's backlog.

mod caller;
mod dispatch;
mod handler;
mod lanes;
mod names;
mod orphans;
mod server;
mod spare;

use std::sync::Arc;
use std::task::Waker;

pub use crate::error::Failure;
pub(crate) use caller::{CompletionTarget, Terms};
pub(crate) use dispatch::Handlers;
pub(crate) use handler::Callback;
pub use handler::Standing;
pub use handler::{Bytes, Call, Context, Deferred, Handler, Head, Started};
pub use names::{PeerEvent, PeerId, Procedure};
pub(crate) use orphans::{Orphan, Orphans};
pub use server::CallId;

use crate::counters::Counters;
use crate::error::Result;
use crate::names::Peer;
use crate::time::Time;
use crate::transport::net::driver::BATCH;
use crate::transport::shm::SendRings;
use crate::transport::{Route, Shm, Transport};
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::{Body, Raw};
use caller::{Caller, WINDOW};
use handler::Place;
use lanes::{Bulk, Lanes, publish, push};
use server::{Reply, Server, Stage};

/// More frames than this wait only for a peer that ignores its window.
const MOST_QUEUED: usize = 4 * WINDOW * EAGER_MAX;

pub(crate) struct Calls {
    lanes: Lanes,
    caller: Caller,
    server: Server,
    pub orphans: Arc<Orphans>,
    /// For a time-out that a handler gives, since the last turn may be long ago.
    clock: Box<dyn Fn() -> Time + Send>,
}

impl Calls {
    /// `memory` bounds what is held for other cores' calls, and `waker` wakes this one.
    pub fn new(
        memory: usize,
        waker: Waker,
        clock: Box<dyn Fn() -> Time + Send>,
        counters: &Counters,
    ) -> Calls {
        Calls {
            lanes: Lanes::default(),
            caller: Caller::new(memory, counters),
            server: Server::new(memory, counters),
            orphans: Orphans::new(waker),
            clock,
        }
    }

    /// Takes in a frame. `None` if it is impossible.
    #[inline(always)]
    pub fn on_frame(
        &mut self,
        peer: Peer,
        raw: Raw<'_>,
        handlers: Option<&mut Handlers>,
        outlets: Option<&mut SendRings>,
    ) -> Option<()> {
        let call = CallId { peer: self.lanes.open(peer), id: raw.id };
        match (raw.parse()?, handlers) {
            (Body::Request { procedure, is_one_way, bytes }, Some(handlers))
                if procedure != Procedure::PING.0
                    && !self.is_behind()
                    && self.server.refusal(&self.lanes, 0).is_none() =>
            {
                handlers.run(
                    (self, outlets),
                    (call, false),
                    (Procedure(procedure), is_one_way),
                    Place::Short(bytes),
                );
                Some(())
            }
            _ => self.on_other(call, raw),
        }
    }

    #[inline(never)]
    fn on_other(&mut self, call: CallId, raw: Raw<'_>) -> Option<()> {
        let (Calls { lanes, caller, server, .. }, body) = (self, raw.parse()?);
        let (terms, stage, len, bytes) = match body {
            Body::Request { procedure, is_one_way, bytes } => {
                ((procedure, is_one_way), Stage::Ready, 0, bytes)
            }
            Body::Offer { procedure, is_one_way, len, head } => {
                let len = usize::try_from(len).unwrap_or(usize::MAX);
                ((procedure, is_one_way), Stage::Offered(len), len, head)
            }
            Body::Piece(_) | Body::ReplyAccept | Body::Cancel => {
                return server.on_frame(lanes, call, body);
            }
            _ => return caller.on_frame(lanes, call.peer, call.id, body),
        };
        if server.open.contains_key(&call) || lanes.lanes[call.peer.peer()].queued() > MOST_QUEUED {
            return None;
        }
        match server.refusal(lanes, len) {
            _ if terms.0 == Procedure::PING.0 && stage == Stage::Ready => {
                lanes.queue(call.peer.peer(), call.id, Body::Reply(&[]));
            }
            Some(failure) => server.refuse(lanes, call, failure, false),
            None => server.keep(call, (Procedure(terms.0), terms.1), stage, bytes),
        }
        Some(())
    }

    /// Whether something waits for the program that a new request must not overtake.
    #[inline]
    fn is_behind(&self) -> bool {
        !self.server.backlog.is_empty()
            || self.lanes.events.as_ref().is_some_and(|events| !events.is_empty())
    }

    /// Runs what waits for `handlers`, ends what is overdue or has lost its peer, and packs what
    /// is due. Returns how much there was to do.
    #[inline]
    pub fn advance(
        &mut self,
        now: Time,
        peers: &mut Transport,
        handlers: Option<&mut Handlers>,
    ) -> usize {
        let mut work = 0;
        if !peers.table.farewells.is_empty()
            || self.orphans.has_any()
            || now >= self.caller.next_deadline
        {
            work += self.tidy(now, peers);
        }
        if let Some(handlers) =
            handlers.filter(|_| self.is_behind() || !self.caller.ended.is_empty())
        {
            work += handlers.catch_up(self);
        }
        if !self.is_idle() {
            work += self.pack(peers);
        }
        work
    }

    #[cold]
    fn tidy(&mut self, now: Time, peers: &mut Transport) -> usize {
        let (farewells, orphans) = (peers.table.take_farewells(), self.orphans.take());
        for &peer in &farewells {
            let (is_lost, reason) = peers.table.obituary(peer);
            self.caller.on_departure(peer, &reason);
            self.server.on_departure(peer);
            self.lanes.close(peer, is_lost, reason);
        }
        for &orphan in &orphans {
            match orphan {
                Orphan::Made(id) => self.abandon(id),
                Orphan::Served(call)
                    if self.server.open.get(&call).is_some_and(|served| served.is_one_way) =>
                {
                    self.server.reply((&mut self.lanes, None), call, Reply::Borrowed(&[]))
                }
                Orphan::Served(call) => {
                    self.server.fail(&mut self.lanes, call, Failure::Unanswered)
                }
            }
        }
        let is_due = now >= self.caller.next_deadline;
        farewells.len()
            + orphans.len()
            + if is_due { self.caller.expire(&mut self.lanes, now) } else { 0 }
    }

    #[inline(never)]
    pub fn pack(&mut self, peers: &mut Transport) -> usize {
        let mut frames = 0;
        for at in 0..self.lanes.busy.len() {
            let peer = self.lanes.busy[at];
            frames += self.caller.start_waiting(&mut self.lanes, peer, peers);
            frames += self.pack_bulk(peer, peers);
            frames += self.lanes.pack(peer, peers);
        }
        self.lanes.sweep(WINDOW);
        frames
    }

    /// Packs at most a batch, of one request or reply. They take turns.
    fn pack_bulk(&mut self, peer: Peer, peers: &mut Transport) -> usize {
        // Short frames go first, so that a long transfer cannot starve them.
        let mut frames = self.lanes.pack(peer, peers);
        let Some(bulk) = self.lanes.lanes[peer].bulk.pop_front() else { return frames };
        let send = |bytes: &[u8]| {
            let mut sent = 0;
            for _ in 0..BATCH {
                let piece = &bytes[sent..][..peers.piece(peer).min(bytes.len() - sent)];
                let (id, body) = match bulk {
                    Bulk::Request(id) => (id, Body::Piece(piece)),
                    Bulk::Reply(id) => (id, Body::ReplyPiece(piece)),
                };
                if piece.is_empty() || !push(peers, peer, id, body) {
                    break;
                }
                sent += piece.len();
            }
            sent
        };
        let sent = match bulk {
            Bulk::Request(id) => self.caller.send_piece(id, send),
            Bulk::Reply(id) => {
                let call = CallId { peer: self.lanes.open(peer), id };
                self.server.send_piece(&mut self.lanes, call, send)
            }
        };
        frames += usize::from(sent != Some(0));
        self.lanes.lanes[peer].bulk.extend(sent.map(|_| bulk));
        frames
    }

    /// Whether every frame that could be packed has been.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.lanes.busy.is_empty()
    }

    pub fn next_timer(&self) -> Time {
        self.caller.next_deadline
    }

    /// The peers that a call of this core's waits for, or whose calls it holds.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        self.caller.awaited().chain(self.server.open.keys().map(|call| call.peer.peer()))
    }

    /// The calls of this core's that have not ended, and those of others that it has not answered.
    pub fn depths(&self) -> [usize; 2] {
        [self.caller.awaited().count(), self.server.open.len()]
    }

    /// The peer of a call that has not ended.
    pub fn callee(&self) -> Option<Peer> {
        self.caller.awaited().next()
    }

    /// The id of a peer that has been contacted.
    pub fn identify(&mut self, peer: Peer, peers: &Transport) -> Result<PeerId> {
        match peers.table.route(peer) {
            Route::Gone => {
                Err(Failure::Disconnected.error(false, Some(peers.table.obituary(peer).1)))
            }
            _ => Ok(self.lanes.open(peer)),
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

    /// Returns the call's id. It leaves with the next turn.
    pub fn start(&mut self, terms: Terms, request: Vec<u8>) -> u64 {
        let id = self.caller.fresh_id();
        self.caller.add(&mut self.lanes, id, terms, request, false);
        id
    }

    /// Makes a short call to a neighbour without a record of it, if nothing is in the way. If the
    /// reply has not come by the time that patience runs out, the call is started in earnest.
    #[inline(always)]
    pub fn try_call(
        &mut self,
        local: &mut Shm,
        terms: Terms,
        (request, reply): (&[u8], &mut Vec<u8>),
        is_patient: impl FnMut() -> bool,
    ) -> Shortcut {
        let is_clear = self
            .lanes
            .find(terms.peer)
            .is_ok_and(|lane| lane.waiting.is_empty() && lane.in_flight < WINDOW);
        if !is_clear || request.len() > EAGER_MAX {
            return Shortcut::Barred;
        }
        let (peer, id) = (terms.peer.peer(), self.caller.next_id());
        let body =
            Body::Request { procedure: terms.procedure.0, is_one_way: false, bytes: request };
        if !publish(&mut local.outlets, peer, id, body) {
            return Shortcut::Barred;
        }
        self.caller.fresh_id();
        let take = |record: &[u8]| {
            match Raw::lone(record).filter(|raw| raw.id == id)?.parse()? {
                Body::Reply(bytes) if bytes.len() == reply.len() => {
                    crate::memory::copy(reply, bytes)
                }
                Body::Reply(bytes) => bytes.clone_into(reply),
                _ => return None,
            }
            Some(())
        };
        if local.inlets.snatch_from(peer, is_patient, take).is_some() {
            return Shortcut::Done;
        }
        self.caller.add(&mut self.lanes, id, terms, std::mem::take(reply), true);
        Shortcut::Started(id)
    }

    /// A buffer for a one-way call, unless too many wait for this peer already.
    pub fn room_for_one_way(&mut self, peer: PeerId) -> Option<Vec<u8>> {
        let is_full = self.lanes.find(peer).is_ok_and(|lane| lane.waiting.len() >= WINDOW);
        (!is_full).then(|| self.caller.spare.pop().unwrap_or_default())
    }

    pub fn has_ended(&self, id: u64) -> bool {
        self.caller.has_ended(id)
    }

    /// Takes a call's outcome and bytes. One that has not ended is given up first, for `failure`.
    pub fn collect(&mut self, id: u64, failure: Failure) -> (Result<()>, Vec<u8>) {
        self.caller.give_up(&mut self.lanes, id, failure);
        let (_, outcome, bytes) = self.caller.collect(id);
        (outcome, bytes)
    }

    pub fn abandon(&mut self, id: u64) {
        self.caller.abandon(&mut self.lanes, id);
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

    /// Looks at the neighbours' rings up to `looks` times, and takes in a lone frame of a call,
    /// with its reply going straight back. Returns whether there was one.
    #[inline(always)]
    pub fn try_serve(&mut self, local: &mut Shm, handlers: &mut Handlers, looks: u32) -> bool {
        let Shm { inlets, outlets, .. } = local;
        let serve = |peer, record: &[u8]| {
            self.on_frame(peer, Raw::lone(record)?, Some(handlers), Some(outlets))
        };
        inlets.snatch(looks, serve).is_some()
    }

    /// Whether the next turn that has the handlers will run some.
    #[inline]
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

    pub fn is_drained(&self) -> bool {
        self.server.open.is_empty() && self.is_idle()
    }

    /// To be called eight times in each peer time-out.
    pub fn check(&mut self) {
        self.server.check(&mut self.lanes);
    }

    /// Fails the calls that only the program could get any further. Replies go on.
    pub fn close(&mut self) {
        self.drain();
        let is_stuck = |stage| !matches!(stage, Stage::Replying | Stage::Sending(_));
        let stuck = self.server.open.iter().filter(|(_, served)| is_stuck(served.stage));
        for call in stuck.map(|(&call, _)| call).collect::<Vec<_>>() {
            self.server.fail(&mut self.lanes, call, Failure::Draining);
        }
    }
}

/// How far [`Calls::try_call`] got.
pub(crate) enum Shortcut {
    Done,
    Started(u64),
    Barred,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_is_used_again_runs_once_and_on_its_own_request() {
        let mut calls =
            Calls::new(1 << 20, Waker::noop().clone(), Box::new(Time::default), &Counters::new());
        let (mut handlers, (tell, told)) = (Handlers::default(), std::sync::mpsc::channel());
        let handler = move |request: Bytes<'_>, call: Call<'_>| {
            tell.send(request.len()).unwrap();
            let (call, mut context) = call.defer();
            context.reply_shared(call, vec![0; 100_000].into());
        };
        handlers.set(Procedure(1), Some(Box::new(handler)));
        let request = Body::Request { procedure: 1, is_one_way: false, bytes: &[1] };
        let offer = Body::Offer { procedure: 1, is_one_way: false, len: 50_000, head: &[1] };
        for (id, body) in
            [request, Body::Cancel, request, offer, Body::Cancel, offer].into_iter().enumerate()
        {
            let frame = body.encode(id as u64 / 3);
            let record = [&frame.head.to_bytes()[..], frame.words(), frame.bytes].concat();
            calls.on_frame(Peer(1), Raw::lone(&record).unwrap(), None, None).unwrap();
        }
        handlers.catch_up(&mut calls);
        assert_eq!(Vec::from_iter(told.try_iter()), [1]);
    }
}
