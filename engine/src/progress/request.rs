//! One name for anything that has been started, whichever protocol it belongs to. Waiting for it,
//! dropping it and describing it all go through here.

use super::engine::Engine;
use crate::protocol::collective::{GroupId, TaskId};
use crate::protocol::tagged::{Awaits, RequestId};

#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// A send, a receive or a ping.
    Message(RequestId),
    Collective(TaskId),
    Call(u64),
}

/// What a handle stood for that the program has dropped.
#[derive(Clone, Copy)]
pub(crate) enum Dropped {
    Request(Request),
    Group(GroupId),
}

impl Engine {
    #[inline(always)]
    pub fn has_ended(&self, request: Request) -> bool {
        match request {
            Request::Message(id) => self.messages.is_done(id),
            Request::Collective(task) => self.collectives.has_ended(task),
            Request::Call(id) => self.calls.has_ended(id),
        }
    }

    pub fn awaits(&self, request: Request) -> Awaits {
        match request {
            Request::Message(id) => self.messages.awaits(&self.transfers, id),
            _ if self.has_ended(request) => Awaits::Nothing,
            _ => Awaits::Room,
        }
    }

    /// A send or a collective goes on, a receive or a call is cancelled, and a group is left.
    /// Nothing is sent before the next progress, so this is harmless in a forked child.
    #[cold]
    pub fn release(&mut self, dropped: Dropped) {
        let (mut channel, protocols) = self.split();
        match dropped {
            Dropped::Request(Request::Message(id)) => protocols.messages.detach(&mut channel, id),
            Dropped::Request(Request::Collective(task)) => protocols.collectives.discard(task),
            Dropped::Request(Request::Call(id)) => protocols.calls.abandon(&mut channel, id),
            Dropped::Group(group) => protocols.collectives.release(group, &mut channel),
        }
    }
}
