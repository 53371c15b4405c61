//! How a request ends for the program: collected, cancelled, given up, or closed with its core.

use super::requests::State;
use super::{Envelope, Failure, Memory, Messages, Outcome};
use crate::names::Peer;
use crate::wire::CloseReason;
use crate::wire::frame::{Control, RequestId};

impl Messages {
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
            _ => {
                // One that was copied aside would otherwise be removed twice.
                request.is_detached = false;
                self.cancel(slot)
            }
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
    pub(super) fn fail(&mut self, slot: usize, failure: Failure) {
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
            _ => {
                if let (Err(Failure::TooMany(Some(peer))), _) = self.collect(id) {
                    self.refused.get_or_insert(peer);
                }
            }
        }
    }

    /// Stops receiving for good. Sends go on, and their failures count as undelivered.
    pub fn close(&mut self, farewell: CloseReason) {
        self.inbound.close(&mut self.outbound, farewell);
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
