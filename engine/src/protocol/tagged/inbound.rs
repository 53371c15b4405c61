//! Receiving: giving each message to its receive, or keeping it until there is one.

use super::credit::Credit;
use super::data::{Data, Lent};
use super::limits::{Limits, cost};
use super::matching::{Envelope, Pattern, Posted, Waiting};
use super::outbound::Outbound;
use super::pulls::Pulls;
use super::requests::{Failure, Outcome, Requests, State, Transfer};
use crate::counters::{Counter, Counters};
use crate::memory::{Store, Stored, copy};
use crate::names::{Peer, PerPeer};
use crate::wire::CloseReason;
use crate::wire::frame::{Control, EAGER_MAX, Frame, Label, RequestId, SlotHandle};

/// Where the bytes of a waiting message are.
enum Body {
    Stored(Stored),
    /// A large message to this core itself.
    Own(Vec<u8>),
    /// Still with the sender.
    Announced(RequestId, Option<SlotHandle>),
}

#[derive(Default)]
struct Sender {
    /// Its announcements that wait here.
    announced: u32,
    /// The credit limit with which it last said that it is stalled, if nothing came since.
    stalled_at: Option<u64>,
    /// The receive that takes what it sends [ahead](super::ahead).
    taker: Option<RequestId>,
    is_gone: bool,
}

/// The parts of the message layer that receiving needs besides its own.
pub(super) struct Around<'a, 'b, 'c> {
    pub requests: &'a mut Requests,
    pub outbound: &'a mut Outbound,
    pub lent: &'a mut Lent<'b, 'c>,
}

pub(super) struct Inbound {
    pub pulls: Pulls,
    posted: Posted,
    waiting: Waiting<Body>,
    store: Store,
    credit: Credit,
    senders: PerPeer<Sender>,
    /// Lost peers that no any-source receive has reported yet.
    unreported: Vec<Peer>,
    closing: Option<CloseReason>,
    limits: Limits,
    counters: Counters,
}

impl Inbound {
    pub fn new(limits: Limits, counters: Counters) -> Inbound {
        Inbound {
            pulls: Pulls::new(limits.reserve, counters.clone()),
            posted: Posted::new(limits.reserve),
            waiting: Waiting::new(limits.reserve),
            store: Store::new(limits.budget),
            credit: Credit::new(limits),
            senders: PerPeer::default(),
            unreported: Vec::new(),
            closing: None,
            limits,
            counters,
        }
    }

    /// Whether a receive is sure to have to wait, as far as can be told without a search.
    #[inline(always)]
    pub fn is_clear(&self, pattern: &Pattern) -> bool {
        self.waiting() == 0
            && self.unreported.is_empty()
            && pattern.source().is_none_or(|peer| !self.is_gone(peer))
    }

    /// [`Inbound::post`] for a receive whose way [is clear](Inbound::is_clear).
    #[inline(always)]
    pub fn enlist(&mut self, requests: &Requests, slot: usize) {
        self.posted.push(slot, requests);
    }

    #[inline(never)]
    pub fn post(&mut self, around: &mut Around<'_, '_, '_>, slot: usize) {
        let State::Posted(pattern) = around.requests[slot].state else { return };
        if let Some(found) = self.oldest(&pattern) {
            self.take_waiting(around, slot, found);
        } else if let Some(failure) = self.doomed(&pattern) {
            around.requests[slot].state = State::Done(Err(failure));
        } else {
            self.posted.push(slot, around.requests);
        }
    }

    /// The oldest waiting message that fits, if there is one.
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Outcome> {
        let found = self.oldest(pattern);
        found.map(|slot| Ok(self.waiting.get(slot).0)).or_else(|| self.doomed(pattern).map(Err))
    }

    /// The place of the oldest waiting message that fits. What a departed peer only announced
    /// fails a receive that names the peer, so that its stream shows no silent gap. For any source
    /// it is dropped, since a loss fails those receives only once.
    #[inline]
    fn oldest(&mut self, pattern: &Pattern) -> Option<usize> {
        loop {
            let slot = self.waiting.find(pattern, |_| true)?;
            match self.waiting.get(slot) {
                (envelope, Body::Announced(..))
                    if pattern.source().is_none() && self.is_gone(envelope.peer) =>
                {
                    self.waiting.remove(slot);
                }
                _ => return Some(slot),
            }
        }
    }

    /// Why a receive that finds no message must fail rather than wait.
    #[inline]
    fn doomed(&mut self, pattern: &Pattern) -> Option<Failure> {
        match pattern.source() {
            Some(peer) => self.is_gone(peer).then_some(Failure::Gone(peer)),
            None => (!self.unreported.is_empty()).then(|| Failure::Gone(self.unreported.remove(0))),
        }
    }

    #[inline]
    fn is_gone(&self, peer: Peer) -> bool {
        self.senders.get(peer).is_some_and(|sender| sender.is_gone)
    }

    fn take_waiting(&mut self, around: &mut Around<'_, '_, '_>, slot: usize, found: usize) {
        let request = &mut around.requests[slot];
        let len = self.waiting.get(found).0.len;
        if !request.data.prepare(len) {
            // The message stays, for a receive that brings a buffer.
            return request.state = State::Done(Err(Failure::OutOfMemory(len)));
        }
        let (envelope, body) = self.waiting.remove(found);
        match body {
            Body::Stored(stored) => {
                self.store.drain(stored, |bytes| request.data.write(around.lent, bytes));
                request.state = State::Done(verdict(envelope, &request.data));
                self.free_credit(around.outbound, envelope.peer, cost(envelope.len));
            }
            Body::Own(bytes) => {
                request.data.write(around.lent, &bytes);
                request.state = State::Done(verdict(envelope, &request.data));
            }
            Body::Announced(send, ticket) => {
                self.senders[envelope.peer].announced -= 1;
                self.reply(around, slot, envelope, (send, ticket), false);
            }
        }
    }

    /// Takes out the receive that a new message goes to, made ready for it.
    #[inline]
    fn claim(&mut self, requests: &mut Requests, envelope: &Envelope) -> Option<usize> {
        self.counters.bump(Counter::MessagesReceived);
        while let Some(slot) = self.posted.find(envelope, requests) {
            self.posted.remove(slot, requests);
            if requests[slot].data.prepare(envelope.len) {
                return Some(slot);
            }
            requests[slot].state = State::Done(Err(Failure::OutOfMemory(envelope.len)));
        }
        self.counters.bump(Counter::MessagesUnexpected);
        None
    }

    #[inline(always)]
    fn free_credit(&mut self, outbound: &mut Outbound, peer: Peer, cost: u64) {
        if self.credit.free(peer, cost) {
            self.grant_credit(outbound, peer);
        }
    }

    #[cold]
    fn grant_credit(&mut self, outbound: &mut Outbound, peer: Peer) {
        if peer != Peer::OWN
            && !self.is_gone(peer)
            && let Some(limit) = self.credit.grant(peer)
        {
            outbound.control(peer, Control::Credit { limit });
        }
    }

    /// The short way for the commonest frames: eager messages at the front of `record` whose
    /// receives are posted, with room in one piece. Returns the rest of the record, and whether a
    /// blocking receive has ended.
    #[inline(never)]
    pub fn take_expected<'r>(
        &mut self,
        Around { requests, outbound, lent }: Around<'_, '_, '_>,
        peer: Peer,
        mut record: &'r [u8],
    ) -> (&'r [u8], bool) {
        let (mut messages, mut freed, mut was_blocking) = (0, 0, false);
        while let Some((label, bytes, rest)) = Frame::eager(record) {
            let envelope = Envelope { peer, label, len: bytes.len() };
            let Some(slot) = self.posted.find(&envelope, requests) else { break };
            let data = &mut requests[slot].data;
            let Some(room) = data.room(lent, bytes.len()) else { break };
            copy(room, bytes);
            was_blocking |= data.is_lent();
            self.posted.remove(slot, requests);
            requests[slot].state = State::Done(Ok(envelope));
            (record, messages, freed) = (rest, messages + 1, freed + cost(bytes.len()));
        }
        self.counters.add(Counter::MessagesReceived, messages);
        self.free_credit(outbound, peer, freed);
        (record, was_blocking)
    }

    /// Returns whether the message has ended a blocking receive.
    pub fn on_eager(
        &mut self,
        around: &mut Around<'_, '_, '_>,
        envelope: Envelope,
        mut bytes: &[u8],
    ) -> bool {
        let claimed = self.claim(around.requests, &envelope);
        if let Some(slot) = claimed {
            let request = &mut around.requests[slot];
            request.data.write(around.lent, bytes);
            request.state = State::Done(verdict(envelope, &request.data));
        } else if self.closing.is_none() {
            let stored = self.store.put(bytes.len(), |out| {
                let (piece, rest) = bytes.split_at(out.len());
                out.copy_from_slice(piece);
                bytes = rest;
            });
            self.waiting.push(envelope, Body::Stored(stored));
            return false;
        }
        self.free_credit(around.outbound, envelope.peer, cost(envelope.len));
        claimed.is_some_and(|slot| around.requests[slot].data.is_lent())
    }

    /// Whether no waiting message, and no loss that is still to be reported, ends a new receive.
    #[inline(always)]
    pub fn would_wait(&self, pattern: &Pattern) -> bool {
        self.unreported.is_empty() && self.waiting.find(pattern, |_| true).is_none()
    }

    /// Whether a posted receive would get this message.
    #[inline(always)]
    pub fn is_claimed(&mut self, requests: &Requests, envelope: &Envelope) -> bool {
        self.posted.find(envelope, requests).is_some()
    }

    /// Accounts for an eager message that a blocking receive has taken without a request.
    #[inline(always)]
    pub fn on_snatched(&mut self, outbound: &mut Outbound, envelope: Envelope) {
        self.counters.bump(Counter::MessagesReceived);
        self.free_credit(outbound, envelope.peer, cost(envelope.len));
    }

    /// Takes a message from this core itself, whose bytes are `parts`.
    pub fn on_own(
        &mut self,
        requests: &mut Requests,
        envelope: Envelope,
        parts: &[impl AsRef<[u8]>],
    ) -> Outcome {
        if let Some(slot) = self.claim(requests, &envelope) {
            let request = &mut requests[slot];
            parts.iter().for_each(|part| request.data.write(&mut Lent::Nothing, part.as_ref()));
            request.state = State::Done(verdict(envelope, &request.data));
        } else if envelope.len <= EAGER_MAX {
            let mut cursor = super::data::Cursor::default();
            let stored = self.store.put(envelope.len, |out| cursor.gather(parts, out));
            self.waiting.push(envelope, Body::Stored(stored));
        } else {
            let mut copy = Vec::new();
            copy.try_reserve_exact(envelope.len).map_err(|_| Failure::OutOfMemory(envelope.len))?;
            parts.iter().for_each(|part| copy.extend_from_slice(part.as_ref()));
            self.waiting.push(envelope, Body::Own(copy));
        }
        self.counters.bump(Counter::MessagesSent);
        Ok(envelope)
    }

    pub fn on_announce(
        &mut self,
        around: &mut Around<'_, '_, '_>,
        envelope: Envelope,
        (send, ticket): (RequestId, Option<SlotHandle>),
    ) {
        let claimed = self.claim(around.requests, &envelope);
        let has_room = |&slot: &usize| envelope.len <= around.requests[slot].data.len;
        let taker = claimed.filter(|slot| ticket.is_none() && has_room(slot));
        let sender = self.senders.entry(envelope.peer);
        (sender.stalled_at, sender.taker) = (None, taker.map(|slot| around.requests.id(slot)));
        if let Some(slot) = claimed {
            self.reply(around, slot, envelope, (send, ticket), taker.is_some());
        } else if self.closing.is_some() {
            self.decline(around.outbound, envelope.peer, send, false);
        } else {
            self.senders[envelope.peer].announced += 1;
            self.waiting.push(envelope, Body::Announced(send, ticket));
        }
    }

    /// Asks for the bytes of an announced message, or for as many as the receive holds.
    fn reply(
        &mut self,
        around: &mut Around<'_, '_, '_>,
        slot: usize,
        envelope: Envelope,
        (send, ticket): (RequestId, Option<SlotHandle>),
        takes_ahead: bool,
    ) {
        let (receive, peer) = (around.requests.id(slot), envelope.peer);
        let request = &mut around.requests[slot];
        if self.is_gone(peer) {
            return request.state = State::Done(Err(Failure::Gone(peer)));
        }
        let left = envelope.len.min(request.data.len);
        request.state = State::Receiving(Transfer { envelope, other: send, left });
        match ticket {
            Some(ticket) => self.pulls.add(receive, ticket),
            None => {
                let len = left as u64;
                around.outbound.control(peer, Control::Reply { send, receive, len, takes_ahead })
            }
        }
    }

    pub fn taker(&self, peer: Peer) -> Option<RequestId> {
        self.senders.get(peer)?.taker
    }

    /// False if the announcement does not wait here.
    pub fn on_withdraw(&mut self, peer: Peer, label: Label, send: RequestId) -> bool {
        let pattern = Pattern::new(label.context, Some(peer), Some(label.tag));
        let is_it = |body: &Body| matches!(body, Body::Announced(id, _) if *id == send);
        let Some(found) = self.waiting.find(&pattern, is_it) else { return false };
        self.waiting.remove(found);
        self.senders[peer].announced -= 1;
        true
    }

    pub fn on_stalled(&mut self, peer: Peer, limit: u64) {
        self.senders.entry(peer).stalled_at = Some(limit);
    }

    #[inline(always)]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether `peer` holds back messages, and will until one of its earlier ones is received.
    pub fn is_stalled(&self, peer: Peer) -> bool {
        self.senders.get(peer).is_some_and(|sender| {
            !sender.is_gone
                && sender.announced >= self.limits.announcements
                && sender.stalled_at == Some(self.credit.limit(peer))
        })
    }

    /// Ends a receive that has not ended, and tells the sender if it was matched.
    pub fn fail(
        &mut self,
        requests: &mut Requests,
        outbound: &mut Outbound,
        slot: usize,
        failure: Failure,
    ) {
        match requests[slot].state {
            State::Posted(_) => self.posted.remove(slot, requests),
            State::Receiving(Transfer { envelope, other: send, .. })
                if failure == Failure::Cancelled =>
            {
                self.decline(outbound, envelope.peer, send, true);
            }
            _ => {}
        }
        requests[slot].state = State::Done(Err(failure));
    }

    /// A core that has failed leaves it to its goodbye, or the sender would take it for closed.
    fn decline(&self, outbound: &mut Outbound, peer: Peer, send: RequestId, was_matched: bool) {
        if self.closing != Some(CloseReason::Failed) {
            let closing = self.closing.is_some();
            outbound.control(peer, Control::Decline { send, closing, was_matched });
        }
    }

    /// `unreported` says that the peer is lost and no any-source receive was there to be told.
    pub fn on_departure(&mut self, peer: Peer, unreported: bool) {
        self.senders.entry(peer).is_gone = true;
        self.credit.on_departure(peer);
        if unreported {
            self.unreported.push(peer);
        }
    }

    /// Turns away what waits and all that comes, so that no sender waits for a closing core.
    pub fn close(&mut self, outbound: &mut Outbound, farewell: CloseReason) {
        self.closing = Some(farewell);
        for slot in self.waiting.slots() {
            match self.waiting.remove(slot) {
                (envelope, Body::Stored(stored)) => {
                    self.store.drain(stored, |_| {});
                    self.free_credit(outbound, envelope.peer, cost(envelope.len));
                }
                (Envelope { peer, .. }, Body::Announced(send, _)) if !self.is_gone(peer) => {
                    self.senders[peer].announced -= 1;
                    self.decline(outbound, peer, send, false);
                }
                _ => {}
            }
        }
    }
}

/// Takes the next bytes of a rendezvous, which only a frame that `may_end` it does. False if they
/// are more than was asked for.
pub(super) fn on_data(
    around: &mut Around<'_, '_, '_>,
    (peer, receive): (Peer, RequestId),
    bytes: &[u8],
    may_end: bool,
) -> bool {
    around.outbound.on_data_received(peer);
    // Data that was on its way when its receive was cancelled is dropped.
    let Some(slot) = around.requests.find_for(peer, receive) else { return true };
    let request = &mut around.requests[slot];
    let State::Receiving(transfer) = &mut request.state else { return false };
    let Some(left) = transfer.left.checked_sub(bytes.len()) else { return false };
    transfer.left = left;
    request.data.write(around.lent, bytes);
    if left == 0 && may_end {
        around.outbound.control(peer, Control::Confirm { send: transfer.other });
        request.state = State::Done(verdict(transfer.envelope, &request.data));
    }
    true
}

#[inline]
pub(super) fn verdict(envelope: Envelope, data: &Data) -> Outcome {
    if envelope.len <= data.len {
        Ok(envelope)
    } else {
        Err(Failure::Truncated { envelope, capacity: data.len })
    }
}
