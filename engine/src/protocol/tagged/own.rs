//! Messages from a core to itself. They are copied, so a send never waits unless it is synchronous.

use super::receive::outcome_of;
use super::requests::State;
use super::unexpected::Bytes;
use super::{Envelope, Failure, Messages};
use crate::counters::Counter;
use crate::memory::{Cursor, Memory, NoMemory, Node};
use crate::transfer::{Completions, Transfers};
use crate::wire::frame::EAGER_MAX;

impl Messages {
    /// Returns the state of the send in `slot`.
    pub(super) fn send_to_self(
        &mut self,
        transfers: &mut Transfers,
        slot: usize,
        to: Envelope,
    ) -> Result<State, Failure> {
        // It must not pass for a receive meanwhile.
        self.requests[slot].state = State::Done(Ok(to));
        let (data, mut state) = (self.requests[slot].data(), State::Done(Ok(to)));
        if let Some(receive) = self.take_posted(&mut transfers.completions, &to, data) {
            self.take_own(&mut transfers.completions, [slot, receive], to);
        } else if self.requests[slot].is_synchronous {
            self.admit(transfers, Some(to.peer))?;
            self.unexpected.make_room(0).map_err(|NoMemory(bytes)| Failure::OutOfMemory(bytes))?;
            let node = self.unexpected.messages.push(to, (data, Bytes::InRequest(slot)));
            state = State::Unmatched(to, node);
        } else {
            let bytes = self.copy_own(slot, to.len)?;
            self.unexpected.messages.push(to, (data, bytes));
        }
        self.counters.bump(Counter::MessagesSent);
        Ok(state)
    }

    /// Copies from a send to a receive, and ends both.
    pub(super) fn take_own(
        &mut self,
        completions: &mut Completions,
        [send, receive]: [usize; 2],
        envelope: Envelope,
    ) {
        let source = std::mem::take(&mut self.requests[send].memory);
        let (request, mut cursor) = (&mut self.requests[receive], Cursor::default());
        source.for_each_piece(|piece| request.memory.write(&mut cursor, piece));
        request.end(outcome_of(envelope, &request.memory), completions);
        self.requests[send].memory = source;
        self.requests[send].end(Ok(envelope), completions);
    }

    /// If an unexpected message is still in its synchronous send, copies it and ends that.
    pub(super) fn release_own(
        &mut self,
        completions: &mut Completions,
        found: Node,
    ) -> Result<(), Failure> {
        if let &(envelope, (_, Bytes::InRequest(send))) = self.unexpected.messages.get(found) {
            let bytes = self.copy_own(send, envelope.len)?;
            self.unexpected.messages.body_mut(found).1 = bytes;
            self.requests[send].end(Ok(envelope), completions);
        }
        Ok(())
    }

    fn copy_own(&mut self, send: usize, len: usize) -> Result<Bytes, Failure> {
        let (source, no_memory): (&Memory, _) =
            (&self.requests[send].memory, Failure::OutOfMemory(len));
        self.unexpected.make_room(if len <= EAGER_MAX { len } else { 0 }).map_err(|_| no_memory)?;
        if len <= EAGER_MAX {
            return Ok(Bytes::Stored(self.unexpected.store.put_from(source, len)));
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(len).map_err(|_| no_memory)?;
        source.for_each_piece(|piece| copy.extend_from_slice(piece));
        Ok(Bytes::Own(copy))
    }
}
