//! How a request ends: finished, collected, cancelled, given up, or closed with its core.

use super::receive::outcome_of;
use super::requests::{Holder, State};
use super::{Envelope, Failure, Messages, Outcome, RequestId};
use crate::memory::Memory;
use crate::names::Peer;
use crate::transfer::{Channel, Ended, Interruption, Protocol, SendStage, Transfers, cost};
use crate::wire::CloseReason;
use crate::wire::tagged::Body;

impl Messages {
    /// Ends the requests whose transfers have ended, and returns their number.
    #[inline(never)]
    pub(super) fn end_transfers(&mut self, channel: &mut Channel<'_>) -> usize {
        let mut count = 0;
        while let Some(Ended { token, result, memory }) =
            channel.transfers.next_ended(Protocol::Tagged)
        {
            let request = &mut self.requests[token as usize];
            let Some(envelope) = request.state.envelope() else { continue };
            let outcome = match result {
                Ok(()) if request.state.is_send() => Ok(envelope),
                Ok(()) => outcome_of(envelope, &memory),
                Err(Interruption::Cancelled) => Err(Failure::Cancelled),
                Err(Interruption::Aborted) => Err(Failure::Aborted(envelope.peer)),
                Err(Interruption::Gone) => Err(Failure::Gone(envelope.peer)),
            };
            request.memory = memory;
            self.finish(channel, token as usize, outcome);
            count += 1;
        }
        count
    }

    /// Ends a request that has its memory, and is in no queue.
    pub(super) fn finish(&mut self, channel: &mut Channel<'_>, slot: usize, outcome: Outcome) {
        let request = &mut self.requests[slot];
        let state = request.state;
        request.end(outcome, &mut channel.transfers.completions);
        self.unfinished -= usize::from(state.is_send());
        if request.holder == Holder::Program {
            return;
        }
        let is_unreported = |peer: &Peer| {
            request.holder == Holder::Flush && outcome.is_err() && !self.undelivered.contains(peer)
        };
        let undelivered = state.peer().filter(is_unreported);
        self.undelivered.extend(undelivered);
        if let Memory::Stored(copy) = self.requests.remove(slot) {
            self.copied -= cost(copy.len());
            channel.transfers.store.drain(copy, |_| {});
        }
    }

    /// Ends a request that has no transfer, if it has not ended.
    pub(super) fn fail(&mut self, channel: &mut Channel<'_>, slot: usize, failure: Failure) {
        match self.requests[slot].state {
            State::Queued(to, node) => channel.dequeue(to.peer, Protocol::Tagged, node),
            State::Posted(_) => self.posted.remove(slot, &self.requests),
            State::Claimed(found) => {
                let message = self.remove_claimed(found);
                self.discard(channel, message);
            }
            State::Unmatched(_, found) => _ = self.remove_unexpected(found),
            State::Pinging(_) => {}
            State::Sending(..) | State::Receiving(..) | State::Done(_) => return,
        }
        self.finish(channel, slot, Err(failure));
    }

    /// Whether a device may be reading a request's memory, a local peer writing it, or its receiver
    /// taking it without a word.
    pub fn is_exposed(&self, transfers: &Transfers, id: RequestId) -> bool {
        match self.requests.find(id).map(|slot| self.requests[slot].state) {
            Some(State::Sending(_, send)) => {
                transfers.is_send_exposed(send) || transfers.is_undecided(send)
            }
            Some(State::Receiving(_, receive)) => transfers.is_receive_exposed(receive),
            _ => false,
        }
    }

    /// Cancels a request, unless it is too late for that, and starts to take back its memory.
    /// Returns its peer if it has to wait for that one, and can stop waiting.
    #[cold]
    pub fn cancel(&mut self, channel: &mut Channel<'_>, id: RequestId) -> Option<Peer> {
        let slot = self.requests.find(id)?;
        let (state, is_borrowed) = (self.requests[slot].state, self.requests[slot].is_borrowed);
        match state {
            State::Sending(_, send) => {
                self.ask_to_withdraw(channel, id);
                channel.cancel_send(send);
            }
            State::Receiving(_, receive) => channel.cancel_receive(receive, self.rejection()),
            _ => self.fail(channel, slot, Failure::Cancelled),
        }
        self.end_transfers(channel);
        let is_undecided =
            self.transfer_of(id).is_some_and(|send| channel.transfers.is_undecided(send));
        state.peer().filter(|_| is_undecided || (!is_borrowed && !state.is_send()))
    }

    /// Ends a send whose receiver has not said whether it took the bytes. False for any other request.
    pub fn give_up_undecided(&mut self, channel: &mut Channel<'_>, id: RequestId) -> bool {
        let send = self.transfer_of(id).filter(|&send| channel.transfers.is_undecided(send));
        send.into_iter().for_each(|send| channel.abandon_send(send));
        self.end_transfers(channel);
        send.is_some()
    }

    /// Asks for a send's RTS back. It ends as cancelled if it had not been matched yet, and
    /// otherwise goes on. Any other request is left alone.
    pub fn ask_to_withdraw(&mut self, channel: &mut Channel<'_>, id: RequestId) {
        if let Some(State::Sending(to, send)) =
            self.requests.find(id).map(|slot| self.requests[slot].state)
            && channel.transfers.send_stage(send) == Some(SendStage::RtsSent)
        {
            channel.control(to.peer, &Body::Withdraw(send).encode());
        }
    }

    /// The message of a request that has succeeded, and can be [vacated](Messages::vacate) since it
    /// is not in the completion queue.
    #[inline(always)]
    pub fn success(&self, id: RequestId) -> Option<Envelope> {
        let request = &self.requests[self.requests.find(id)?];
        match &request.state {
            State::Done(Ok(Envelope { peer, label, len })) if request.completion.is_none() => {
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
    /// still [exposed](Messages::is_exposed) keeps its memory, so a borrower must wait before this.
    pub fn collect(&mut self, channel: &mut Channel<'_>, id: RequestId) -> (Outcome, Memory) {
        let held = |slot: &usize| self.requests[*slot].holder == Holder::Program;
        let Some(slot) = self.requests.find(id).filter(held) else {
            let failure =
                if id.is_unstarted() { Failure::NoRoom(None, 0) } else { Failure::Cancelled };
            return (Err(failure), Memory::Empty);
        };
        channel.transfers.completions.remove(&mut self.requests[slot].completion);
        self.cancel(channel, id);
        self.give_up_undecided(channel, id);
        let request = &mut self.requests[slot];
        let (holder, outcome, memory) = match request.state {
            State::Done(outcome) => return (outcome, self.requests.remove(slot)),
            State::Sending(to, send) => match channel.transfers.send_stage(send) {
                // Too late: every byte has left. A flush still waits for the FIN.
                Some(SendStage::Sent) => {
                    (Holder::Flush, Ok(to), channel.transfers.send_memory(send).map(std::mem::take))
                }
                Some(SendStage::Ending(Ok(()))) => (Holder::Nobody, Ok(to), None),
                _ => (Holder::Nobody, Err(Failure::Cancelled), None),
            },
            _ => (Holder::Nobody, Err(Failure::Cancelled), None),
        };
        request.holder = holder;
        (outcome, memory.unwrap_or_default())
    }

    /// Gives up a request that nobody will collect: a send goes on, and anything else ends.
    pub fn detach(&mut self, channel: &mut Channel<'_>, id: RequestId) {
        if let Some(State::Unmatched(_, found)) =
            self.requests.find(id).map(|slot| self.requests[slot].state)
            && let Err(failure) = self.release_own(&mut channel.transfers.completions, found)
        {
            self.refused.get_or_insert(failure);
        }
        match self.requests.find(id).map(|slot| &mut self.requests[slot]) {
            Some(request) if request.holder == Holder::Program && request.state.is_send() => {
                channel.transfers.completions.remove(&mut request.completion);
                request.holder = Holder::Flush
            }
            _ => match self.collect(channel, id).0 {
                Err(failure @ (Failure::TooMany(Some(_)) | Failure::NoRoom(Some(_), _))) => {
                    self.refused.get_or_insert(failure);
                }
                Err(failure) if id == RequestId::UNSTARTED_SEND => {
                    _ = self.refused.get_or_insert(failure)
                }
                _ => {}
            },
        }
    }

    /// Stops receiving for good. Sends go on, and their failures count as undelivered.
    pub fn close(&mut self, channel: &mut Channel<'_>, reason: CloseReason) {
        self.stop_receiving(channel, reason);
        for slot in self.requests.slots_where(|_| true) {
            self.detach(channel, self.requests.id(slot));
        }
    }

    /// Gives up every send that has not ended.
    pub fn cancel_sends(&mut self, channel: &mut Channel<'_>) {
        for slot in self.requests.slots_where(State::is_send) {
            let id = self.requests.id(slot);
            self.cancel(channel, id);
            self.transfer_of(id).into_iter().for_each(|send| channel.abandon_send(send));
        }
        self.end_transfers(channel);
    }
}
