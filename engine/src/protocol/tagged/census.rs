//! What the message layer holds, for a monitor.

use super::Messages;
use super::requests::{State, Transfer};
use crate::names::Peer;
use crate::wire::frame::RequestId;

impl Messages {
    /// The sends and the receives that have not ended, and the messages that wait for a receive.
    pub fn depths(&self) -> [usize; 3] {
        let count =
            |test: fn(&State) -> bool| self.requests.states().filter(|it| test(it.1)).count();
        let is_receive = |state: &State| matches!(state, State::Posted(_) | State::Receiving(_));
        [count(State::is_send), count(is_receive), self.inbound.waiting()]
    }

    /// The first to have been started of the requests that have not ended.
    pub fn oldest(&self) -> Option<RequestId> {
        let open = self.requests.states().filter(|(_, state)| !matches!(state, State::Done(_)));
        let (slot, _) = open.min_by_key(|&(slot, _)| self.requests[slot].number)?;
        Some(self.requests.id(slot))
    }

    /// A request's peer and tag, where it has one of each.
    pub fn subject(&self, id: RequestId) -> Option<(Option<Peer>, Option<u64>)> {
        let state = &self.requests[self.requests.find(id)?].state;
        let tag = match state {
            State::Queued(envelope)
            | State::Announced(envelope)
            | State::Confirming(envelope)
            | State::Sending(Transfer { envelope, .. })
            | State::Receiving(Transfer { envelope, .. }) => Some(envelope.label.tag),
            State::Posted(pattern) => pattern.tag(),
            State::Pinging(_) | State::Done(_) => None,
        };
        Some((state.peer(), tag))
    }
}
