//! Receiving: giving each message to its receive, or keeping it until there is one.

use super::requests::{State, Style};
use super::unexpected::{Bytes, Message, Unexpected};
use super::{Envelope, Failure, Messages, Outcome, Pattern, RequestId};
use crate::counters::Counter;
use crate::memory::{Cursor, Memory, Node, copy};
use crate::names::Peer;
use crate::transfer::{Channel, Completions, Expulsion, Owner, Protocol, Sink, Transfers, cost};
use crate::transport::{Flow, Transport};
use crate::wire::frame::Frame;
use crate::wire::tagged::{Body, JOB};
use crate::wire::transfer::Rts;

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
        let is_awaited = |envelope: &Envelope| self.posted.find(envelope, &self.requests).is_some();
        let (exact, mut is_awaited) = (pattern.exact(), is_awaited);
        if self.unreported.concern(&pattern) || exact.as_ref().is_some_and(&mut is_awaited) {
            return None;
        }
        let envelope = transport.poll_one(
            pattern.source(),
            keep_polling,
            #[inline(always)]
            |peers, peer, record| {
                let (label, _, bytes) = Body::eager(Frame::lone(record)?)?;
                let envelope = Envelope { peer, label, len: bytes.len() };
                let is_ours = pattern.accepts(&envelope)
                    && (exact.is_some()
                        || (peers.table.member(peer).is_some() && !is_awaited(&envelope)));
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
        found: Node,
        buffer: &mut [u8],
    ) -> Option<Envelope> {
        let Unexpected { messages, store, .. } = &mut self.unexpected;
        let &(envelope, (_, Bytes::Stored(ref stored))) = messages.get(found) else { return None };
        store.read(stored, 0, buffer.get_mut(..envelope.len)?);
        let message = messages.remove(found);
        self.discard(channel, message);
        Some(envelope)
    }

    /// Posts a new request's one buffer, if no message at all is waiting and the receive has no
    /// cause to fail. Otherwise it does nothing.
    #[inline(always)]
    pub fn try_start_receive(&mut self, id: RequestId, pattern: Pattern) -> bool {
        let is_clear = self.unexpected.messages.is_empty()
            && !self.unreported.concern(&pattern)
            && pattern.source().is_none_or(|peer| !self.is_gone(peer))
            && !self.requests.is_beyond_limit();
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
        let pattern = match self.requests[slot].style.is_blocking() {
            false => pattern.and_then(|it| self.admit(channel.transfers, None).map(|()| it)),
            true => pattern,
        };
        self.requests[slot].state = match pattern.map(|pattern| (pattern, self.search(&pattern))) {
            Err(failure) | Ok((_, Some(Err(failure)))) => State::Done(Err(failure)),
            Ok((_, Some(Ok(found)))) => return self.take_unexpected(channel, slot, found),
            Ok((pattern, None)) => State::Posted(pattern),
        };
        if let State::Posted(_) = self.requests[slot].state {
            self.posted.push(slot, &self.requests);
        }
    }

    /// Turns a claim into the receive of its message.
    pub fn receive_claimed(
        &mut self,
        channel: &mut Channel<'_>,
        (id, style): (RequestId, Style),
        memory: Memory,
    ) {
        let Some(slot) = self.requests.find(id) else { return };
        if let State::Claimed(found) = self.requests[slot].state {
            (self.requests[slot].memory, self.requests[slot].style) = (memory, style);
            let message = self.remove_claimed(found);
            self.deliver(channel, slot, message);
        }
    }

    fn take_unexpected(&mut self, channel: &mut Channel<'_>, slot: usize, found: Node) {
        let len = self.unexpected.messages.get(found).0.len;
        if self.requests[slot].memory.prepare(len).is_none() {
            // The message stays, for a receive that brings a buffer.
            return self.requests[slot].state = State::Done(Err(Failure::OutOfMemory(len)));
        }
        let message = self.remove_unexpected(found);
        self.deliver(channel, slot, message);
    }

    /// Gives a message that has waited to a new request.
    fn deliver(
        &mut self,
        channel: &mut Channel<'_>,
        slot: usize,
        (envelope, (data, bytes)): Message,
    ) {
        let (request, mut cursor) = (&mut self.requests[slot], Cursor::default());
        request.set_data(data);
        match bytes {
            Bytes::Stored(stored) => {
                self.unexpected
                    .store
                    .drain(stored, |bytes| request.memory.write(&mut cursor, bytes));
                channel.free(envelope.peer, Protocol::Tagged, cost(envelope.len));
            }
            Bytes::Own(bytes) => request.memory.write(&mut cursor, &bytes),
            Bytes::InRequest(send) => {
                return self.take_own(&mut channel.transfers.completions, [send, slot], envelope);
            }
            Bytes::AtSender(rts) => return self.accept(channel, slot, envelope, rts),
        }
        request.state = State::Done(outcome_of(envelope, &request.memory));
    }

    /// Takes out the receive that a new message goes to, made ready for it.
    #[inline]
    pub(super) fn take_posted(
        &mut self,
        completions: &mut Completions,
        envelope: &Envelope,
        data: Option<u64>,
    ) -> Option<usize> {
        self.counters.bump(Counter::MessagesReceived);
        while let Some(slot) = self.posted.find(envelope, &self.requests) {
            self.posted.remove(slot, &self.requests);
            let request = &mut self.requests[slot];
            if request.memory.prepare(envelope.len).is_some() {
                request.set_data(data);
                return Some(slot);
            }
            request.end(Err(Failure::OutOfMemory(envelope.len)), completions);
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
            && let Some((label, data, bytes)) = Body::eager(frame)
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
            if data.is_some() {
                request.set_data(data);
            }
            was_blocking |= request.style.is_blocking();
            posted.remove(slot, requests);
            requests[slot].end(Ok(envelope), &mut channel.transfers.completions);
            (record, messages, freed) = (rest, messages + 1, freed + cost(bytes.len()));
        }
        self.counters.add(Counter::MessagesReceived, messages);
        channel.free(peer, Protocol::Tagged, freed);
        (record, if was_blocking { Flow::Enough } else { Flow::More })
    }

    pub(super) fn on_eager(
        &mut self,
        channel: &mut Channel<'_>,
        (envelope, data): (Envelope, Option<u64>),
        bytes: &[u8],
        holds: &dyn Fn(u64) -> bool,
    ) -> Flow {
        let (completions, mut cursor) = (&mut channel.transfers.completions, Cursor::default());
        let mut flow = Flow::More;
        if let Some(slot) = self.take_posted(completions, &envelope, data) {
            let request = &mut self.requests[slot];
            request.memory.write(&mut cursor, bytes);
            request.end(outcome_of(envelope, &request.memory), completions);
            flow = if request.style.is_blocking() { Flow::Enough } else { Flow::More };
        } else if self.unexpected.make_room(bytes.len()).is_err() {
            channel.expel(envelope.peer, Expulsion::NoMemory);
        } else if self.is_wanted(&envelope, holds) {
            let stored = self.unexpected.store.put(bytes.len(), |out| cursor.gather(&[bytes], out));
            self.unexpected.messages.push(envelope, (data, Bytes::Stored(stored)));
            return flow;
        }
        channel.free(envelope.peer, Protocol::Tagged, cost(envelope.len));
        flow
    }

    /// Whether the program could still start a receive for it.
    fn is_wanted(&self, envelope: &Envelope, holds: &dyn Fn(u64) -> bool) -> bool {
        let group = envelope.label.group();
        self.closing.is_none() && (group == JOB || holds(group))
    }

    pub(super) fn on_rts(
        &mut self,
        channel: &mut Channel<'_>,
        (envelope, data): (Envelope, Option<u64>),
        rts: Rts,
        holds: &dyn Fn(u64) -> bool,
    ) {
        self.peers.entry(envelope.peer).stalled_at = None;
        channel.on_rts(envelope.peer, &rts);
        match self.take_posted(&mut channel.transfers.completions, &envelope, data) {
            Some(slot) => self.accept(channel, slot, envelope, rts),
            None if !self.is_wanted(&envelope, holds) => {
                self.discard(channel, (envelope, (data, Bytes::AtSender(rts))))
            }
            None if self.unexpected.make_room(0).is_err() => {
                channel.expel(envelope.peer, Expulsion::NoMemory)
            }
            None => self.keep_rts(envelope, data, rts),
        }
    }

    fn accept(&mut self, channel: &mut Channel<'_>, slot: usize, envelope: Envelope, rts: Rts) {
        let request = &mut self.requests[slot];
        if channel.peers.table.is_gone(envelope.peer) {
            return request
                .end(Err(Failure::Gone(envelope.peer)), &mut channel.transfers.completions);
        }
        request.is_borrowed = request.memory.is_borrowed();
        let sink = Sink {
            owner: Owner { protocol: Protocol::Tagged, token: slot as u64 },
            memory: std::mem::take(&mut request.memory),
            reduction: None,
            may_be_written: !request.style.is_timed(),
        };
        request.state = State::Receiving(envelope, channel.accept(envelope.peer, rts, sink));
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
