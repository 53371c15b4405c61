//! Sending: eagerly against credit, or behind an RTS. Sends to one peer start in order.

use std::io::Write;

use super::requests::{Holder, State, Style};
use super::{Envelope, Failure, Messages, RequestId, SendOptions};
use crate::counters::Counter;
use crate::memory::{Cursor, Memory};
use crate::names::Peer;
use crate::transfer::{Channel, Mode, Owner, Protocol, SendStage, Source, Start, cost};
use crate::transport::{Peers, Route, Urgency};
use crate::wire::frame::{EAGER_MAX, Outgoing};
use crate::wire::tagged::{Body, Label};

impl Messages {
    /// The fast path: has `send` send a whole message, if it is small, has credit and nothing is
    /// ahead of it. That needs no request.
    #[inline(always)]
    pub fn try_send(
        &self,
        channel: &mut Channel<'_>,
        to: (Peer, Label),
        bytes: &[u8],
        send: impl FnOnce(&mut Peers, &Outgoing<'_>) -> bool,
    ) -> bool {
        self.try_send_with(channel, to, (None, bytes), send)
    }

    /// The same for a message that may have immediate data.
    #[inline(always)]
    pub fn try_send_with(
        &self,
        channel: &mut Channel<'_>,
        (peer, label): (Peer, Label),
        (data, bytes): (Option<u64>, &[u8]),
        send: impl FnOnce(&mut Peers, &Outgoing<'_>) -> bool,
    ) -> bool {
        let is_sent = channel.send_eager(
            peer,
            Protocol::Tagged,
            bytes.len(),
            #[inline(always)]
            |peers| send(peers, &Body::Eager(label, data, bytes).encode()),
        );
        if is_sent {
            self.counters.bump(Counter::MessagesSent);
        }
        is_sent
    }

    /// [`Messages::try_send`] for the one buffer of a new request, which has then ended.
    #[inline(always)]
    pub fn try_start_send(
        &mut self,
        channel: &mut Channel<'_>,
        id: RequestId,
        (peer, label): (Peer, Label),
        send: impl FnOnce(&mut Peers, &Outgoing<'_>) -> bool,
    ) -> bool {
        let Memory::One(bytes) = &self.requests[id.slot()].memory else { return false };
        let (len, is_sent) = (bytes.len(), self.try_send(channel, (peer, label), bytes, send));
        self.requests[id.slot()].state = State::Done(Ok(Envelope { peer, label, len }));
        is_sent
    }

    /// Starts any send from a new request's memory. What it packs waits for a flush.
    pub fn start_send(
        &mut self,
        channel: &mut Channel<'_>,
        id: RequestId,
        to: Result<(Peer, Label), Failure>,
        SendOptions { data, is_synchronous }: SendOptions,
    ) {
        let slot = id.slot();
        self.requests[slot].set_data(data);
        self.requests[slot].is_synchronous = is_synchronous;
        let len = self.requests[slot].memory.len().ok_or(Failure::ListTooLong);
        let to = len.and_then(|len| to.map(|(peer, label)| Envelope { peer, label, len }));
        self.requests[slot].state =
            to.map_or_else(|failure| State::Done(Err(failure)), |to| self.route(channel, slot, to));
    }

    fn route(&mut self, channel: &mut Channel<'_>, slot: usize, to: Envelope) -> State {
        match channel.peers.table.route(to.peer) {
            Route::Own => {
                let sent = self.send_to_self(channel.transfers, slot, to);
                return sent.unwrap_or_else(|failure| State::Done(Err(failure)));
            }
            Route::Gone => return State::Done(Err(Failure::Gone(to.peer))),
            Route::Shm | Route::Net(_) => channel.open(to.peer),
        }
        let is_eager = self.is_eager(slot, to);
        let has_credit = is_eager && channel.has_credit(to.peer, Protocol::Tagged, to.len);
        if has_credit
            && channel.lets_pass(to.peer, Protocol::Tagged, to.len)
            && self.pack_eager(channel, slot, to)
        {
            return State::Done(Ok(to));
        } else if !self.requests[slot].style.is_blocking()
            && let Err(failure) = self.admit(channel.transfers, Some(to.peer))
        {
            return State::Done(Err(failure));
        }
        self.counters.add(Counter::CreditShortfalls, u64::from(!has_credit && is_eager));
        self.unfinished += 1;
        State::Queued(to, channel.enqueue(to.peer, Protocol::Tagged, slot as u64))
    }

    /// Whether it travels whole in one frame, once it has credit.
    fn is_eager(&self, slot: usize, to: Envelope) -> bool {
        to.len <= EAGER_MAX && !self.requests[slot].is_synchronous
    }

    fn pack_eager(&mut self, channel: &mut Channel<'_>, slot: usize, to: Envelope) -> bool {
        let (request, mut cursor) = (&self.requests[slot], Cursor::default());
        let (head, word) = Body::eager_head(to.label, request.data(), to.len);
        let word = word.map(u64::to_le_bytes);
        let mut prefix = word.as_ref().map_or(&[][..], |word| word);
        let fill = |mut out: &mut [u8]| {
            if !prefix.is_empty() {
                prefix = &prefix[out.write(prefix).unwrap_or(0)..];
            }
            request.memory.read(&mut cursor, &channel.transfers.store, out)
        };
        let is_packed = channel.peers.pack_with(to.peer, head, fill);
        if is_packed {
            channel.spend(to.peer, Protocol::Tagged, to.len);
            self.counters.bump(Counter::MessagesSent);
        }
        is_packed
    }

    /// Starts a queued send whose turn has come.
    pub fn resume(&mut self, channel: &mut Channel<'_>, token: u64) -> Start {
        let slot = token as usize;
        let State::Queued(to @ Envelope { peer, label, len }, _) = self.requests[slot].state else {
            return Start::Sent(0);
        };
        let is_eager = self.is_eager(slot, to);
        if is_eager && channel.has_credit(peer, Protocol::Tagged, len) {
            if !self.pack_eager(channel, slot, to) {
                return Start::NoRoom;
            }
            self.finish(channel, slot, Ok(to));
            return Start::Sent(len);
        }
        let limit = channel.credit_limit(peer, Protocol::Tagged);
        let waits_for_credit = is_eager && self.peers.entry(peer).demanded_at != Some(limit);
        if waits_for_credit
            || channel.transfers.unmatched(peer) >= channel.transfers.limits.unmatched_rts
        {
            if !channel.peers.send_frame(peer, &Body::Stalled { limit }.encode(), Urgency::Later) {
                return Start::NoRoom;
            }
            self.counters.bump(Counter::SendStalls);
            return Start::Blocked;
        }
        let request = &mut self.requests[slot];
        request.is_borrowed = request.memory.is_borrowed();
        let data = request.data();
        let mode = if request.style == Style::Timed { Mode::Timed } else { Mode::Received };
        let source = Source {
            owner: Owner { protocol: Protocol::Tagged, token },
            memory: &mut request.memory,
            len,
            mode,
            grain: 1,
        };
        let send_rts = |peers: &mut Peers, rts| {
            peers.send_frame(peer, &Body::Rts(label, data, rts).encode(), Urgency::Later)
        };
        let Some(send) = channel.start_rendezvous(peer, source, send_rts) else {
            return Start::NoRoom;
        };
        request.state = State::Sending(to, send);
        self.counters.bump(Counter::MessagesSent);
        Start::Sent(0)
    }

    /// Lets a small blocking send return, if it would otherwise wait for its receiver and the
    /// allowance lasts, by copying its bytes. Returns its message then.
    pub fn try_copy_aside(&mut self, channel: &mut Channel<'_>, id: RequestId) -> Option<Envelope> {
        let (slot, transfers) = (self.requests.find(id)?, &mut *channel.transfers);
        self.admit(transfers, None).ok()?;
        let request = &mut self.requests[slot];
        let to = request.state.envelope().filter(|to| {
            to.len <= EAGER_MAX && request.style.is_blocking() && !request.is_synchronous
        })?;
        (self.copied + cost(to.len) <= transfers.limits.allowance).then_some(())?;
        transfers.store.make_room(to.len).ok()?;
        let (memory, send) = match request.state {
            State::Queued(..) if transfers.is_blocked(to.peer, Protocol::Tagged) => {
                (&mut request.memory, None)
            }
            State::Sending(_, send) if transfers.send_stage(send) == Some(SendStage::RtsSent) => {
                (transfers.send_memory(send)?, Some(send))
            }
            _ => return None,
        };
        let borrowed = std::mem::take(memory);
        let copy = Memory::Stored(transfers.store.put_from(&borrowed, to.len));
        *send.and_then(|send| transfers.send_memory(send)).unwrap_or(&mut request.memory) = copy;
        self.copied += cost(to.len);
        request.holder = Holder::Flush;
        Some(to)
    }
}
