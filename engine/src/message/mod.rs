//! Tagged messages over the frames that [`Peers`] carries.
//!
//! ```text
//!   eager                     rendezvous
//!   Eager ───────▶            Announce ──────▶
//!         ◀─── Credit                  ◀────── Reply     once a receive matches
//!                             Data ... ──────▶
//!                                      ◀────── Confirm
//! ```
//!
//! Between neighbours, a long message has no Data frames: `pulls` and `pushes` copy it once. On
//! verbs, `gathers` has the device read it where it lies.

mod census;
mod credit;
mod data;
#[allow(unsafe_code)]
mod gathers;
mod inbound;
mod limits;
mod matching;
mod outbound;
mod pulls;
mod pushes;
mod requests;

pub use data::Memory;
pub(crate) use data::{Cursor, Data, Lent, total_len};
pub(crate) use limits::{Limits, cost};
pub(crate) use matching::{Envelope, Pattern};
pub(crate) use requests::{Failure, Outcome};

use crate::connect::{Departure, Flow, Peers, Route};
use crate::counters::Counters;
use crate::memory::copy;
use crate::names::Peer;
use crate::time::Time;
use crate::wire::frame::{Control, Frame, Head, Label, Other, RequestId};
use inbound::{Around, Inbound};
use outbound::Outbound;
use requests::{Requests, State, Transfer, Way};

/// What a request is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    /// A message, from this peer or from any.
    Message(Option<Peer>),
    /// Its turn to be sent, or the answer to a ping.
    Room,
    /// A receive at this peer.
    Match(Peer),
    /// The rest of a matched message, or its confirmation.
    Bytes(Peer),
}

pub(crate) struct Messages {
    requests: Requests,
    outbound: Outbound,
    inbound: Inbound,
    /// Peers that broke the protocol. Nothing more of theirs is read.
    expelled: Vec<Peer>,
}

impl Messages {
    pub fn new(limits: Limits, counters: &Counters) -> Messages {
        Messages {
            requests: Requests::new(limits.reserve),
            outbound: Outbound::new(limits, counters.clone()),
            inbound: Inbound::new(limits, counters.clone()),
            expelled: Vec::new(),
        }
    }

    /// [`Messages::try_send`] for the commonest case, one slice to another core. With `at_once`
    /// a neighbour sees it, and it is not just packed.
    #[inline(always)]
    pub fn try_send_slice(
        &mut self,
        peers: &mut Peers,
        to: Envelope,
        bytes: &[u8],
        at_once: bool,
    ) -> bool {
        self.outbound.try_slice(peers, to, bytes, at_once)
    }

    /// Finishes a send on the spot if that can be done. Otherwise it needs [`Messages::send`].
    #[inline]
    pub fn try_send(
        &mut self,
        peers: &mut Peers,
        to: Envelope,
        parts: &[impl AsRef<[u8]>],
    ) -> Option<Outcome> {
        let mut cursor = Cursor::default();
        match peers.table.route(to.peer) {
            Route::Own => Some(self.inbound.on_own(&mut self.requests, to, parts)),
            Route::Gone => Some(Err(Failure::Gone(to.peer))),
            Route::Shm | Route::Network(_) => {
                let push = |head| peers.push(to.peer, head, |out| cursor.gather(parts, out));
                self.outbound.try_eager(to, push).then_some(Ok(to))
            }
        }
    }

    pub fn send(&mut self, to: Envelope, memory: Memory) -> RequestId {
        let slot = self.requests.insert(State::Queued(to), Data::new(memory, to.len));
        self.outbound.queue(&mut self.requests, slot, to);
        self.requests.id(slot)
    }

    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, data: Data, lent: &mut Lent<'_, '_>) -> RequestId {
        let slot = self.requests.insert(State::Posted(pattern), data);
        if !self.inbound.try_post(&self.requests, slot, &pattern) {
            let (requests, outbound) = (&mut self.requests, &mut self.outbound);
            self.inbound.post(&mut Around { requests, outbound, lent }, slot);
        }
        self.requests.id(slot)
    }

    /// The first half of a non-blocking call: a request, and the place for its memory, which need
    /// not be dropped. One of the calls for held memory comes next.
    #[inline(always)]
    pub fn occupy(&mut self) -> (RequestId, &mut Memory) {
        let (id, request) = self.requests.occupy();
        (id, &mut request.data.memory)
    }

    /// `None` if it is too large to express.
    pub fn held_len(&self, id: RequestId) -> Option<usize> {
        total_len(self.requests[id.slot()].data.memory.parts())
    }

    /// [`Messages::try_send_slice`] for held memory.
    #[inline(always)]
    pub fn try_send_held(
        &mut self,
        peers: &mut Peers,
        id: RequestId,
        (peer, label): (Peer, Label),
        at_once: bool,
    ) -> bool {
        let request = &mut self.requests[id.slot()];
        let Memory::One(bytes) = &request.data.memory else { return false };
        let to = Envelope { peer, label, len: bytes.len() };
        request.state = State::Done(Ok(to));
        self.outbound.try_slice(peers, to, bytes, at_once)
    }

    pub fn send_held(&mut self, peers: &mut Peers, id: RequestId, to: Outcome) {
        let slot = id.slot();
        self.requests[slot].state = State::Done(to);
        let Ok(to) = to else { return };
        let memory = std::mem::take(&mut self.requests[slot].data.memory);
        let outcome = self.try_send(peers, to, memory.parts());
        self.requests[slot].data = Data::new(memory, to.len);
        match outcome {
            Some(outcome) => self.requests[slot].state = State::Done(outcome),
            None => self.outbound.queue(&mut self.requests, slot, to),
        }
    }

    /// Returns whether a peer now waits for a reply or credit that a match has queued.
    #[inline(always)]
    pub fn receive_held(&mut self, id: RequestId, pattern: Result<Pattern, Failure>) -> bool {
        let slot = id.slot();
        self.requests[slot].data.renew();
        match pattern {
            Ok(pattern) => {
                self.requests[slot].state = State::Posted(pattern);
                if self.inbound.try_post(&self.requests, slot, &pattern) {
                    return false;
                }
            }
            Err(failure) => self.requests[slot].state = State::Done(Err(failure)),
        }
        let was_idle = self.is_idle();
        let (requests, outbound, lent) =
            (&mut self.requests, &mut self.outbound, &mut Lent::Nothing);
        self.inbound.post(&mut Around { requests, outbound, lent }, slot);
        was_idle && !self.is_idle()
    }

    /// Finishes a blocking receive without a request, if the next thing to come from a neighbour,
    /// within `looks` looks at the rings, is a lone eager message for it. Otherwise it needs
    /// [`Messages::receive`], and nothing has been taken.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        peers: &mut Peers,
        pattern: Pattern,
        buffer: &mut [u8],
        looks: u32,
    ) -> Option<Envelope> {
        let is_near = match pattern.source() {
            Some(peer) => peers.table.route(peer) == Route::Shm,
            None => peers.networks.is_empty(),
        };
        let is_idle = self.is_idle() && self.expelled.is_empty();
        let Messages { requests, outbound, inbound, .. } = self;
        // What can be found out before the message is here adds nothing to its latency.
        let exact = pattern.exact();
        if !(is_near && is_idle && inbound.would_wait(&pattern))
            || exact.is_some_and(|envelope| inbound.is_claimed(requests, &envelope))
        {
            return None;
        }
        let envelope = peers.local.as_mut()?.inlets.snatch(
            looks,
            #[inline(always)]
            |peer, record| {
                let (label, bytes, []) = Frame::eager(record)? else { return None };
                let (envelope, target) =
                    (Envelope { peer, label, len: bytes.len() }, buffer.get_mut(..bytes.len())?);
                let is_ours = pattern.accepts(&envelope)
                    && (exact.is_some() || !inbound.is_claimed(requests, &envelope));
                is_ours.then_some(())?;
                copy(target, bytes);
                Some(envelope)
            },
        )?;
        inbound.on_snatched(outbound, envelope);
        Some(envelope)
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Option<Outcome> {
        self.inbound.probe(pattern)
    }

    /// `peer` is another core, and has not gone.
    pub fn ping(&mut self, peer: Peer) -> RequestId {
        let slot = self.requests.insert(State::Pinging(peer), Data::new(Memory::Lent, 0));
        let request = self.requests.id(slot);
        self.outbound.control(peer, Control::Ping { request });
        request
    }

    #[inline]
    pub fn is_done(&self, id: RequestId) -> bool {
        let request = self.requests.find(id).map(|slot| &self.requests[slot]);
        request.is_none_or(|request| matches!(request.state, State::Done(_)) && !request.is_exposed)
    }

    /// Whether something outside the engine may be using a request's memory.
    #[inline]
    pub fn is_exposed(&self, id: RequestId) -> bool {
        self.requests.find(id).is_some_and(|slot| self.requests[slot].is_exposed)
    }

    /// Cancels a request, unless it is too late for that, and starts to take back its memory.
    /// Returns its peer if it has to wait for that one, and the memory is its own.
    #[cold]
    pub fn recall(&mut self, id: RequestId) -> Option<Peer> {
        let slot = self.requests.find(id)?;
        let request = &mut self.requests[slot];
        let is_owned = !request.data.memory.is_borrowed();
        let writer = request.state.peer().filter(|_| is_owned && !request.state.is_send());
        match request.state {
            State::Done(_) => {}
            State::Confirming(_) => _ = self.outbound.withhold(request, false),
            _ => self.cancel(slot),
        }
        writer
    }

    pub fn awaits(&self, id: RequestId) -> Awaits {
        match self.requests.find(id).map(|slot| &self.requests[slot].state) {
            Some(State::Done(_)) if self.is_exposed(id) => Awaits::Room,
            None | Some(State::Done(_)) => Awaits::Nothing,
            Some(State::Posted(pattern)) => Awaits::Message(pattern.source()),
            Some(State::Queued(_) | State::Pinging(_)) => Awaits::Room,
            Some(State::Announced(envelope)) => Awaits::Match(envelope.peer),
            Some(State::Confirming(envelope)) => Awaits::Bytes(envelope.peer),
            Some(State::Sending(transfer) | State::Receiving(transfer)) => {
                Awaits::Bytes(transfer.envelope.peer)
            }
        }
    }

    /// A number that changes whenever this request, or any other long one with `peer`, gets
    /// further.
    pub fn moved(&self, id: RequestId, peer: Peer) -> u64 {
        let own = match self.requests.find(id).map(|slot| self.requests[slot].way) {
            Some(Way::Berth(ticket)) => self.outbound.pushes.progress(ticket),
            _ => 0,
        };
        self.outbound.moved(peer).wrapping_add(own)
    }

    /// Asks for an announced send back. It ends as cancelled if it had not been matched yet, and
    /// otherwise goes on. Any other request is left alone.
    pub fn ask_to_withdraw(&mut self, send: RequestId) {
        if let Some(slot) = self.requests.find(send)
            && let State::Announced(Envelope { peer, label, .. }) = self.requests[slot].state
        {
            self.outbound.control(peer, Control::Withdraw { label, send });
        }
    }

    /// The message of a request that has succeeded, and can be [vacated](Messages::vacate).
    #[inline(always)]
    pub fn success(&self, id: RequestId) -> Option<Envelope> {
        let request = &self.requests[self.requests.find(id)?];
        match &request.state {
            State::Done(Ok(Envelope { peer, label, len })) if !request.is_exposed => {
                Some(Envelope { peer: *peer, label: *label, len: *len })
            }
            _ => None,
        }
    }

    /// Ends a request that has succeeded. The caller takes what its memory owns.
    #[inline(always)]
    pub fn vacate(&mut self, id: RequestId) -> &mut Memory {
        self.requests.vacate(id.slot())
    }

    /// Takes a request's outcome and memory. One that has not ended is cancelled first. One that is
    /// exposed keeps its memory, so a borrowed slice must have been [recalled](Messages::recall).
    pub fn collect(&mut self, id: RequestId) -> (Outcome, Memory) {
        let Some(slot) = self.requests.find(id) else {
            return (Err(Failure::Cancelled), Memory::Lent);
        };
        if self.requests[slot].is_exposed {
            self.recall(id);
            let request = &mut self.requests[slot];
            request.is_detached = true;
            let outcome = match request.state {
                State::Done(outcome) => outcome,
                State::Confirming(envelope) => Ok(envelope),
                _ => Err(Failure::Cancelled),
            };
            return (outcome, Memory::Lent);
        }
        let request = &mut self.requests[slot];
        match request.state {
            State::Done(_) => {}
            // Too late: every byte has left. A flush still waits for the confirmation.
            State::Confirming(envelope) => {
                request.is_detached = true;
                return (Ok(envelope), std::mem::take(&mut request.data.memory));
            }
            _ => self.cancel(slot),
        }
        let outcome = match self.requests[slot].state {
            State::Done(outcome) => outcome,
            _ => Err(Failure::Cancelled),
        };
        (outcome, self.requests.remove(slot))
    }

    #[cold]
    fn cancel(&mut self, slot: usize) {
        if self.requests[slot].state.is_send() {
            self.outbound.cancel(&mut self.requests, slot);
        } else {
            self.fail(slot, Failure::Cancelled);
        }
    }

    /// Ends a request that has not ended.
    fn fail(&mut self, slot: usize, failure: Failure) {
        if self.requests[slot].state.is_send() {
            self.outbound.finish(&mut self.requests, slot, Err(failure));
        } else {
            self.inbound.fail(&mut self.requests, &mut self.outbound, slot, failure);
        }
    }

    /// Gives up a request that nobody will collect: a send goes on, and anything else ends.
    pub fn detach(&mut self, id: RequestId) {
        match self.requests.find(id) {
            Some(slot) if self.requests[slot].state.is_send() => {
                self.requests[slot].is_detached = true
            }
            _ => drop(self.collect(id)),
        }
    }

    /// Lets a small blocking send return if it would otherwise wait for a match.
    pub fn try_copy_aside(&mut self, id: RequestId, parts: &[&[u8]]) -> bool {
        let slot = self.requests.find(id);
        slot.is_some_and(|slot| self.outbound.try_copy_aside(&mut self.requests, slot, parts))
    }

    /// Takes in a record of frames from `peer`. Those of other layers go to `above`, which
    /// answers `None` if one is impossible.
    #[inline]
    pub fn on_record(
        &mut self,
        peer: Peer,
        mut record: &[u8],
        lent: &mut Lent<'_, '_>,
        mut above: impl FnMut(Other<'_>, &mut Lent<'_, '_>) -> Option<Flow>,
    ) -> Flow {
        let mut flow = Flow::More;
        if self.expelled.contains(&peer) {
            return flow;
        }
        while !record.is_empty() {
            if Head::parse(record).is_some_and(|(head, _)| head.is_eager()) {
                let around =
                    Around { requests: &mut self.requests, outbound: &mut self.outbound, lent };
                let was_blocking;
                (record, was_blocking) = self.inbound.take_expected(around, peer, record);
                flow = if was_blocking { Flow::Enough } else { flow };
                if record.is_empty() {
                    break;
                }
            }
            let around =
                &mut Around { requests: &mut self.requests, outbound: &mut self.outbound, lent };
            let Some((frame, rest)) = Frame::parse(record) else { return self.expel(peer) };
            let is_sound = match frame {
                Frame::Eager { label, bytes } => {
                    let envelope = Envelope { peer, label, len: bytes.len() };
                    if self.inbound.on_eager(around, envelope, bytes) {
                        flow = Flow::Enough;
                    }
                    true
                }
                Frame::Data { receive, bytes } => inbound::on_data(around, peer, receive, bytes),
                Frame::Control(control) => self.on_control(peer, control, lent),
                Frame::Other(raw) => above(raw, lent).map(|wish| flow = flow.max(wish)).is_some(),
            };
            if !is_sound {
                return self.expel(peer);
            }
            record = rest;
        }
        flow
    }

    #[cold]
    fn expel(&mut self, peer: Peer) -> Flow {
        self.expelled.push(peer);
        Flow::Enough
    }

    /// False if the frame is impossible. One about a request that has ended is merely late.
    fn on_control(&mut self, peer: Peer, control: Control, lent: &mut Lent<'_, '_>) -> bool {
        let Messages { requests, outbound, inbound, .. } = self;
        let named = |id| requests.find_for(peer, id).map(|slot| (slot, requests[slot].state));
        match control {
            Control::Announce { label, send, len, ticket } => {
                let Ok(len) = usize::try_from(len) else { return false };
                let around = &mut Around { requests, outbound, lent };
                inbound.on_announce(around, Envelope { peer, label, len }, (send, ticket));
            }
            Control::Reply { send, receive, len } => {
                return outbound.on_reply(requests, peer, (send, receive), (len, None));
            }
            Control::Share { send, receive, len, target } => {
                return outbound.on_reply(requests, peer, (send, receive), (len, Some(target)));
            }
            Control::Confirm { send } => match named(send) {
                Some((slot, State::Confirming(envelope))) => {
                    outbound.finish(requests, slot, Ok(envelope))
                }
                Some((slot, State::Sending(Transfer { envelope, .. })))
                    if matches!(requests[slot].way, Way::Berth(_)) =>
                {
                    outbound.finish(requests, slot, Ok(envelope));
                }
                _ => {}
            },
            Control::Decline { send, closing, was_matched } => {
                if let Some((slot, state)) = named(send).filter(|(_, state)| state.is_send()) {
                    let failure = match state {
                        _ if closing => Failure::Gone(peer),
                        State::Announced(_) if !was_matched => Failure::Cancelled,
                        _ => Failure::Aborted(peer),
                    };
                    self.fail(slot, failure);
                }
            }
            Control::Withdraw { label, send } => {
                // Otherwise it was matched, and the reply is on its way.
                if inbound.on_withdraw(peer, label, send) {
                    outbound.control(
                        peer,
                        Control::Decline { send, closing: false, was_matched: false },
                    );
                }
            }
            Control::Abort { receive } => {
                if let Some((slot, State::Receiving(_))) = named(receive) {
                    self.fail(slot, Failure::Aborted(peer));
                }
            }
            Control::Credit { limit } => outbound.on_credit(peer, limit),
            Control::Stalled { limit } => inbound.on_stalled(peer, limit),
            Control::Ping { request } => outbound.control(peer, Control::Pong { request }),
            Control::Pong { request } => {
                if let Some((slot, State::Pinging(_))) = named(request) {
                    let answer = Envelope { peer, label: Label::default(), len: 0 };
                    requests[slot].state = State::Done(Ok(answer));
                }
            }
        }
        true
    }

    /// Fails what depends on peers that have gone, and packs what waits to be sent. Returns how
    /// much there was to do.
    #[inline]
    pub fn advance(&mut self, now: Time, peers: &mut Peers, lent: &mut Lent<'_, '_>) -> usize {
        if !(peers.table.departures.is_empty() && self.expelled.is_empty()) {
            self.see_off(peers);
        }
        let (Messages { requests, outbound, inbound, .. }, mut work) = (self, 0);
        if !inbound.pulls.is_idle() {
            work += inbound.pulls.advance(peers, &mut Around { requests, outbound, lent });
        }
        if !outbound.gathers.is_idle() {
            work += outbound.gathers.advance(now, peers, requests);
        }
        if outbound.is_busy() {
            work += outbound.pack(now, peers, requests, lent);
        }
        work
    }

    #[cold]
    fn see_off(&mut self, peers: &mut Peers) {
        self.expelled.retain(|&peer| {
            peers.expel(peer);
            peers.table.route(peer) != Route::Gone
        });
        for Departure { peer, is_loss } in std::mem::take(&mut peers.table.departures) {
            let takes_any =
                |state: &State| matches!(state, State::Posted(p) if p.source().is_none());
            let unreported = is_loss && !self.requests.states().any(|(_, state)| takes_any(state));
            let depends =
                |state: &State| state.peer() == Some(peer) || (is_loss && takes_any(state));
            for slot in self.requests.slots_where(depends) {
                self.fail(slot, Failure::Gone(peer));
            }
            self.inbound.on_departure(peer, unreported);
            self.outbound.on_departure(peer);
        }
    }

    /// The peer of each request that has not ended. `None` stands for any peer.
    pub fn awaited(&self) -> impl Iterator<Item = Option<Peer>> {
        let states = self.requests.states().map(|(_, state)| state);
        states.filter(|state| !matches!(state, State::Done(_))).map(State::peer)
    }

    pub fn is_stalled(&self, peer: Peer) -> bool {
        self.inbound.is_stalled(peer)
    }

    /// Whether every send has ended.
    pub fn is_flushed(&self) -> bool {
        self.outbound.is_flushed()
    }

    /// The peer of a send that has not ended.
    pub fn unflushed(&self) -> Option<Peer> {
        self.requests.states().find(|(_, state)| state.is_send())?.1.peer()
    }

    /// Whether every frame, of any kind, has been packed, and no copy is left to this core.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.outbound.is_busy() && self.inbound.pulls.is_idle() && self.outbound.gathers.is_idle()
    }

    /// Peers for which a send failed after its call had returned.
    pub fn take_undelivered(&mut self) -> Vec<Peer> {
        std::mem::take(&mut self.outbound.undelivered)
    }

    /// Stops receiving for good. Sends go on, and their failures count as undelivered.
    pub fn close(&mut self) {
        self.inbound.close(&mut self.outbound);
        for slot in self.requests.slots_where(|_| true) {
            self.detach(self.requests.id(slot));
        }
    }

    /// Gives up every send that has not ended.
    pub fn cancel_sends(&mut self) {
        for slot in self.requests.slots_where(State::is_send) {
            self.cancel(slot);
        }
    }
}

impl Drop for Messages {
    /// Neighbours must be done with the requests' memory before that is freed.
    fn drop(&mut self) {
        self.inbound.pulls.abandon(&mut self.requests);
        for slot in self.requests.slots_where(State::is_send) {
            self.outbound.withhold(&mut self.requests[slot], false);
        }
    }
}
