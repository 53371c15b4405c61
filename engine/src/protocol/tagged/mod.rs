//! Tagged messages over the frames that [`Transport`] carries.
//!
//! ```text
//!   eager                     rendezvous
//!   Eager ───────▶            Announce ──────▶
//!         ◀─── Credit                  ◀────── Reply     once a receive matches
//!                             Data ... ──────▶
//!                                      ◀────── Confirm
//! ```
//!
//! Between neighbours, a long message has no Data frames: `pulls` and `pushes` copy it once. On a
//! network, `gathers` has the device or the kernel read it where it lies.

mod ahead;
mod census;
mod credit;
mod data;
mod ending;
#[allow(unsafe_code)]
mod gathers;
mod inbound;
mod intake;
mod limits;
mod matching;
mod outbound;
mod pace;
mod pulls;
mod pushes;
mod requests;

pub use data::Memory;
pub(crate) use data::{Cursor, Data, Lent, total_len};
pub(crate) use limits::{Limits, cost};
pub(crate) use matching::{Envelope, Pattern};
pub(crate) use requests::{Failure, MAX_REQUESTS, Outcome};

use crate::counters::Counters;
use crate::memory::copy;
use crate::names::Peer;
use crate::time::Time;
use crate::transport::{Departure, Route, Transport};
use crate::wire::frame::{Control, Frame, Head, Label, RequestId};
use inbound::{Around, Inbound};
use outbound::Outbound;
use requests::{Requests, State, Way};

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
    /// The peer of a send that was one request too many, and that nobody collected.
    pub refused: Option<Peer>,
}

impl Messages {
    pub fn new(limits: Limits, counters: &Counters) -> Messages {
        Messages {
            requests: Requests::new(limits.reserve),
            outbound: Outbound::new(limits, counters.clone()),
            inbound: Inbound::new(limits, counters.clone()),
            expelled: Vec::new(),
            refused: None,
        }
    }

    /// [`Messages::try_send`] for the commonest case, one slice to another core. With `at_once`
    /// a neighbour sees it, and it is not just packed.
    #[inline(always)]
    pub fn try_send_slice(
        &mut self,
        peers: &mut Transport,
        to: Envelope,
        bytes: &[u8],
        at_once: bool,
    ) -> bool {
        self.outbound.try_eager(
            to,
            #[inline(always)]
            |head| peers.push_slice(to.peer, head, bytes, at_once),
        )
    }

    /// Finishes a send on the spot if that can be done. Otherwise it needs [`Messages::send`].
    #[inline]
    pub fn try_send(
        &mut self,
        peers: &mut Transport,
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
        if self.inbound.is_clear(&pattern) {
            self.inbound.enlist(&self.requests, slot);
        } else {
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
        id: RequestId,
        (peer, label): (Peer, Label),
        push: impl FnOnce(Head, &[u8]) -> bool,
    ) -> bool {
        let request = &mut self.requests[id.slot()];
        let Memory::One(bytes) = &request.data.memory else { return false };
        let to = Envelope { peer, label, len: bytes.len() };
        request.state = State::Done(Ok(to));
        self.outbound.try_eager(
            to,
            #[inline(always)]
            |head| push(head, bytes),
        )
    }

    pub fn send_held(&mut self, peers: &mut Transport, id: RequestId, to: Outcome) {
        let slot = id.slot();
        self.requests[slot].state = State::Done(to);
        let Ok(to) = to else { return };
        let memory = std::mem::take(&mut self.requests[slot].data.memory);
        let outcome = self.try_send(peers, to, memory.parts());
        self.requests[slot].data = Data::new(memory, to.len);
        match outcome {
            Some(outcome) => self.requests[slot].state = State::Done(outcome),
            None if self.requests.are_too_many() => {
                self.requests[slot].state = State::Done(Err(Failure::TooMany(Some(to.peer))));
            }
            None => self.outbound.queue(&mut self.requests, slot, to),
        }
    }

    /// [`Messages::receive_held`] for one buffer, if no message at all is waiting.
    #[inline(always)]
    pub fn try_post_held(&mut self, id: RequestId, pattern: Pattern) -> bool {
        let is_clear = !self.requests.are_too_many() && self.inbound.is_clear(&pattern);
        let request = &mut self.requests[id.slot()];
        let posts = is_clear && matches!(request.data.memory, Memory::One(_));
        if posts {
            request.data.renew();
            request.state = State::Posted(pattern);
            self.inbound.enlist(&self.requests, id.slot());
        }
        posts
    }

    /// Returns whether a peer now waits for a reply or credit that a match has queued.
    pub fn receive_held(&mut self, id: RequestId, pattern: Result<Pattern, Failure>) -> bool {
        let slot = id.slot();
        self.requests[slot].data.renew();
        match pattern {
            Ok(_) if self.requests.are_too_many() => {
                self.requests[slot].state = State::Done(Err(Failure::TooMany(None)));
            }
            Ok(pattern) => self.requests[slot].state = State::Posted(pattern),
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
        peers: &mut Transport,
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
            Some(Way::Slot(ticket)) => self.outbound.pushes.progress(ticket),
            _ => 0,
        };
        self.outbound.moved(peer).wrapping_add(own)
    }

    /// Lets a small blocking send return if it would otherwise wait for a match.
    pub fn try_copy_aside(&mut self, id: RequestId, parts: &[&[u8]]) -> bool {
        let slot = self.requests.find(id);
        slot.is_some_and(|slot| self.outbound.try_copy_aside(&mut self.requests, slot, parts))
    }

    /// Fails what depends on peers that have gone, and packs what waits to be sent. Returns how
    /// much there was to do.
    #[inline]
    pub fn advance(&mut self, now: Time, peers: &mut Transport, lent: &mut Lent<'_, '_>) -> usize {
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
    fn see_off(&mut self, peers: &mut Transport) {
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

    /// Whether a turn needs the time to be exact.
    #[inline]
    pub fn is_pacing(&self) -> bool {
        self.outbound.is_pacing
    }

    /// Peers for which a send failed after its call had returned.
    pub fn take_undelivered(&mut self) -> Vec<Peer> {
        std::mem::take(&mut self.outbound.undelivered)
    }
}
