//! Receiving: giving each message to its receive, or keeping it until there is one.

use super::matching::{Envelope, Pattern, Waiting};
use super::requests::{State, Style};
use super::{Failure, Messages, Outcome, RequestId};
use crate::counters::Counter;
use crate::memory::{Chains, Cursor, Memory, Store, Stored, copy};
use crate::names::Peer;
use crate::transfer::{Channel, Owner, Protocol, Sink, Transfers, cost};
use crate::transport::{Flow, Transport};
use crate::wire::CloseReason;
use crate::wire::frame::{EAGER_MAX, Frame};
use crate::wire::tagged::Body;
use crate::wire::transfer::{Rejection, Rts, TransferId};

/// Where the bytes of an unexpected message are.
enum Bytes {
    Stored(Stored),
    /// A large message to this core itself.
    Own(Vec<u8>),
    AtSender(Rts),
}

/// The unexpected queue: messages that wait for a receive.
pub(super) struct Unexpected {
    messages: Waiting<Bytes>,
    /// Those that are an RTS, by sender and transfer.
    by_transfer: Chains,
    pub store: Store,
}

fn hash(peer: Peer, send: TransferId) -> u32 {
    ((send.0 ^ u64::from(peer.0) << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

impl Unexpected {
    pub fn new(reserve: usize) -> Unexpected {
        Unexpected {
            messages: Waiting::new(reserve),
            by_transfer: Chains::new(reserve),
            store: Store::new(0),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.messages.len()
    }
}

impl Messages {
    /// The fast path of a blocking receive, which needs no request. It takes an eager message from
    /// the unexpected queue, or as the next thing to arrive while `keep_polling` says to wait.
    /// Otherwise nothing has been taken.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        (transport, transfers): (&mut Transport, &mut Transfers),
        pattern: Pattern,
        buffer: &mut [u8],
        keep_polling: impl FnMut(u32) -> bool,
    ) -> Option<Envelope> {
        // What can be found out before the message is here adds nothing to its latency.
        if let Some(found) = self.unexpected.messages.find(&pattern) {
            return self.take_stored(&mut Channel { transfers, peers: transport }, found, buffer);
        }
        let is_claimed = |envelope: &Envelope| self.posted.find(envelope, &self.requests).is_some();
        let (exact, mut is_claimed) = (pattern.exact(), is_claimed);
        if !self.unreported.is_empty() || exact.as_ref().is_some_and(&mut is_claimed) {
            return None;
        }
        let envelope = transport.poll_one(
            pattern.source(),
            keep_polling,
            #[inline(always)]
            |peers, peer, record| {
                let (label, bytes) = Body::eager(Frame::lone(record)?)?;
                let envelope = Envelope { peer, label, len: bytes.len() };
                let is_ours = pattern.accepts(&envelope)
                    && (exact.is_some()
                        || (peers.table.member(peer).is_some() && !is_claimed(&envelope)));
                copy(buffer.get_mut(..bytes.len()).filter(|_| is_ours)?, bytes);
                Some(envelope)
            },
        )?;
        self.counters.bump(Counter::MessagesReceived);
        Channel { transfers, peers: transport }.free(
            envelope.peer,
            Protocol::Tagged,
            cost(envelope.len),
        );
        Some(envelope)
    }

    #[inline(never)]
    fn take_stored(
        &mut self,
        channel: &mut Channel<'_>,
        found: usize,
        buffer: &mut [u8],
    ) -> Option<Envelope> {
        let Unexpected { messages, store, .. } = &mut self.unexpected;
        let (envelope, Bytes::Stored(stored)) = messages.get(found) else { return None };
        store.read(stored, 0, buffer.get_mut(..envelope.len)?);
        Some(self.drop_unexpected(channel, found))
    }

    /// Posts a new request's one buffer, if no message at all is waiting and the receive has no
    /// cause to fail. Otherwise it does nothing.
    #[inline(always)]
    pub fn try_start_receive(&mut self, id: RequestId, pattern: Pattern) -> bool {
        let is_clear = self.unexpected.len() == 0
            && self.unreported.is_empty()
            && pattern.source().is_none_or(|peer| !self.is_gone(peer))
            && !self.requests.refuses(id.slot());
        if is_clear {
            self.requests[id.slot()].state = State::Posted(pattern);
            self.posted.push(id.slot(), &self.requests);
        }
        is_clear
    }

    /// Starts any receive into a new request's memory.
    pub fn start_receive(
        &mut self,
        channel: &mut Channel<'_>,
        id: RequestId,
        pattern: Result<Pattern, Failure>,
    ) {
        let slot = id.slot();
        let pattern = pattern.and_then(|pattern| {
            if self.requests.refuses(slot) { Err(Failure::TooMany(None)) } else { Ok(pattern) }
        });
        self.requests[slot].state = match pattern.map(|pattern| (pattern, self.search(&pattern))) {
            Err(failure) | Ok((_, Some(Err(failure)))) => State::Done(Err(failure)),
            Ok((_, Some(Ok(found)))) => return self.take_unexpected(channel, slot, found),
            Ok((pattern, None)) => State::Posted(pattern),
        };
        if let State::Posted(_) = self.requests[slot].state {
            self.posted.push(slot, &self.requests);
        }
    }

    /// The oldest waiting message that fits, if there is one.
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Outcome> {
        let found = self.search(pattern);
        self.demand.has_probed |= found.is_none();
        found.map(|found| found.map(|found| self.unexpected.messages.get(found).0))
    }

    /// The place of the oldest waiting message that fits, or why a receive must fail and not wait.
    ///
    /// What a departed peer left as an RTS fails a receive that names the peer, so that its stream
    /// shows no silent gap. For any source it is dropped, since a loss fails those only once.
    fn search(&mut self, pattern: &Pattern) -> Option<Result<usize, Failure>> {
        while let Some(found) = self.unexpected.messages.find(pattern) {
            match self.unexpected.messages.get(found) {
                (envelope, Bytes::AtSender(_))
                    if pattern.source().is_none() && self.is_gone(envelope.peer) =>
                {
                    _ = self.remove_unexpected(found)
                }
                _ => return Some(Ok(found)),
            }
        }
        let gone = match pattern.source() {
            Some(peer) => self.is_gone(peer).then_some(peer),
            None => (!self.unreported.is_empty()).then(|| self.unreported.remove(0)),
        };
        gone.map(|peer| Err(Failure::Gone(peer)))
    }

    fn remove_unexpected(&mut self, found: usize) -> (Envelope, Bytes) {
        let (envelope, bytes) = self.unexpected.messages.remove(found);
        if let Bytes::AtSender(_) = bytes {
            self.unexpected.by_transfer.remove(found);
            self.peers[envelope.peer].unexpected_rts -= 1;
        }
        (envelope, bytes)
    }

    fn drop_unexpected(&mut self, channel: &mut Channel<'_>, found: usize) -> Envelope {
        let (envelope, bytes) = self.remove_unexpected(found);
        match bytes {
            Bytes::Stored(stored) => {
                self.unexpected.store.drain(stored, |_| {});
                channel.free(envelope.peer, Protocol::Tagged, cost(envelope.len));
            }
            Bytes::AtSender(rts) => self
                .rejection()
                .into_iter()
                .for_each(|why| channel.reject(envelope.peer, rts.send, why)),
            Bytes::Own(_) => {}
        }
        envelope
    }

    /// A core that has failed leaves it to its close, or the sender would take it for closed.
    pub(super) fn rejection(&self) -> Option<Rejection> {
        match self.closing {
            None => Some(Rejection::GaveUp),
            Some(CloseReason::Closed) => Some(Rejection::Closing),
            Some(CloseReason::Failed) => None,
        }
    }

    fn take_unexpected(&mut self, channel: &mut Channel<'_>, slot: usize, found: usize) {
        let len = self.unexpected.messages.get(found).0.len;
        if !self.requests[slot].memory.prepare(len) {
            // The message stays, for a receive that brings a buffer.
            return self.requests[slot].state = State::Done(Err(Failure::OutOfMemory(len)));
        }
        let ((envelope, bytes), mut cursor) = (self.remove_unexpected(found), Cursor::default());
        let request = &mut self.requests[slot];
        match bytes {
            Bytes::Stored(stored) => {
                self.unexpected
                    .store
                    .drain(stored, |bytes| request.memory.write(&mut cursor, bytes));
                channel.free(envelope.peer, Protocol::Tagged, cost(envelope.len));
            }
            Bytes::Own(bytes) => request.memory.write(&mut cursor, &bytes),
            Bytes::AtSender(rts) => return self.accept(channel, slot, envelope, rts, false),
        }
        request.state = State::Done(outcome_of(envelope, &request.memory));
    }

    /// Takes out the receive that a new message goes to, made ready for it.
    #[inline]
    fn claim(&mut self, envelope: &Envelope) -> Option<usize> {
        self.counters.bump(Counter::MessagesReceived);
        while let Some(slot) = self.posted.find(envelope, &self.requests) {
            self.posted.remove(slot, &self.requests);
            if self.requests[slot].memory.prepare(envelope.len) {
                return Some(slot);
            }
            self.requests[slot].state = State::Done(Err(Failure::OutOfMemory(envelope.len)));
        }
        self.counters.bump(Counter::MessagesUnexpected);
        None
    }

    /// Takes the commonest frames: eager messages at the front of `record` whose receives are
    /// posted, with room in one piece. Returns the rest of the record.
    #[inline(always)]
    pub fn take_expected<'r>(
        &mut self,
        mut channel: Channel<'_>,
        peer: Peer,
        mut record: &'r [u8],
    ) -> (&'r [u8], Flow) {
        let (mut messages, mut freed, mut was_blocking) = (0, 0, false);
        let Messages { posted, requests, .. } = self;
        while let Some((frame, rest)) = Frame::split(record)
            && let Some((label, bytes)) = Body::eager(frame)
        {
            let envelope = Envelope { peer, label, len: bytes.len() };
            let Some(slot) = posted.find(&envelope, requests) else { break };
            let request = &mut requests[slot];
            let Some(room) =
                request.memory.buffer().and_then(|buffer| buffer.get_mut(..bytes.len()))
            else {
                break;
            };
            copy(room, bytes);
            was_blocking |= request.style != Style::Started;
            posted.remove(slot, requests);
            requests[slot].state = State::Done(Ok(envelope));
            (record, messages, freed) = (rest, messages + 1, freed + cost(bytes.len()));
        }
        self.counters.add(Counter::MessagesReceived, messages);
        channel.free(peer, Protocol::Tagged, freed);
        (record, if was_blocking { Flow::Enough } else { Flow::More })
    }

    pub(super) fn on_eager(
        &mut self,
        channel: &mut Channel<'_>,
        envelope: Envelope,
        bytes: &[u8],
    ) -> Flow {
        let (claimed, mut cursor) = (self.claim(&envelope), Cursor::default());
        if let Some(slot) = claimed {
            let request = &mut self.requests[slot];
            request.memory.write(&mut cursor, bytes);
            request.state = State::Done(outcome_of(envelope, &request.memory));
        } else if self.closing.is_none() {
            let stored = self.unexpected.store.put(bytes.len(), |out| cursor.gather(&[bytes], out));
            self.unexpected.messages.push(envelope, Bytes::Stored(stored));
            return Flow::More;
        }
        channel.free(envelope.peer, Protocol::Tagged, cost(envelope.len));
        if claimed.is_some_and(|slot| self.requests[slot].style != Style::Started) {
            Flow::Enough
        } else {
            Flow::More
        }
    }

    /// Takes a message from this core itself.
    pub(super) fn on_own(&mut self, envelope: Envelope, source: &Memory) -> Outcome {
        if let Some(slot) = self.claim(&envelope) {
            let (request, mut cursor) = (&mut self.requests[slot], Cursor::default());
            source.for_each_piece(|piece| request.memory.write(&mut cursor, piece));
            request.state = State::Done(outcome_of(envelope, &request.memory));
        } else if envelope.len <= EAGER_MAX {
            let stored = self.unexpected.store.put_from(source, envelope.len);
            self.unexpected.messages.push(envelope, Bytes::Stored(stored));
        } else {
            let mut copy = Vec::new();
            copy.try_reserve_exact(envelope.len).map_err(|_| Failure::OutOfMemory(envelope.len))?;
            source.for_each_piece(|piece| copy.extend_from_slice(piece));
            self.unexpected.messages.push(envelope, Bytes::Own(copy));
        }
        self.counters.bump(Counter::MessagesSent);
        Ok(envelope)
    }

    pub(super) fn on_rts(&mut self, channel: &mut Channel<'_>, envelope: Envelope, rts: Rts) {
        self.peers.entry(envelope.peer).stalled_at = None;
        if let Some(slot) = self.claim(&envelope) {
            return self.accept(channel, slot, envelope, rts, true);
        }
        let found = self.unexpected.messages.push(envelope, Bytes::AtSender(rts));
        self.unexpected.by_transfer.push(found, hash(envelope.peer, rts.send));
        self.peers[envelope.peer].unexpected_rts += 1;
        if self.closing.is_some() {
            self.drop_unexpected(channel, found);
        }
    }

    fn accept(
        &mut self,
        channel: &mut Channel<'_>,
        slot: usize,
        envelope: Envelope,
        rts: Rts,
        is_expected: bool,
    ) {
        let request = &mut self.requests[slot];
        if channel.peers.table.is_gone(envelope.peer) {
            return request.state = State::Done(Err(Failure::Gone(envelope.peer)));
        }
        request.is_borrowed = request.memory.is_borrowed();
        let sink = Sink {
            owner: Owner { protocol: Protocol::Tagged, token: slot as u64 },
            memory: std::mem::take(&mut request.memory),
            reduction: None,
            may_get: true,
            may_be_written: request.style != Style::Timed,
            is_expected,
        };
        request.state = State::Receiving(envelope, channel.accept(envelope.peer, rts, sink));
    }

    /// An RTS that does not wait here has been matched, and its CTS is on its way.
    pub(super) fn on_withdraw(&mut self, channel: &mut Channel<'_>, peer: Peer, send: TransferId) {
        let is_it = |&found: &usize| matches!(self.unexpected.messages.get(found), (envelope, Bytes::AtSender(rts)) if (envelope.peer, rts.send) == (peer, send));
        let found = self.unexpected.by_transfer.candidates(hash(peer, send)).find(is_it);
        if let Some(found) = found {
            self.remove_unexpected(found);
            channel.reject(peer, send, Rejection::Withdrawn);
        }
    }

    /// Turns away what waits and all that comes, so that no sender waits for a closing core.
    pub(super) fn stop_receiving(&mut self, channel: &mut Channel<'_>, reason: CloseReason) {
        self.closing = Some(reason);
        self.unexpected
            .messages
            .slots()
            .into_iter()
            .for_each(|found| _ = self.drop_unexpected(channel, found));
    }
}

/// The outcome of a receive that has had all it holds.
#[inline]
pub(super) fn outcome_of(envelope: Envelope, memory: &Memory) -> Outcome {
    let capacity = memory.capacity();
    if envelope.len <= capacity {
        Ok(envelope)
    } else {
        Err(Failure::Truncated { envelope, capacity })
    }
}
