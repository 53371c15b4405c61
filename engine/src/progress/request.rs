//! One name for anything that has been started, whichever protocol it belongs to. Waiting for it,
//! giving it a token, dropping it and describing it all go through here.

use super::engine::Engine;
use crate::error::{Error, Result};
use crate::memory::Node;
use crate::protocol::collective::{GroupId, TaskId};
use crate::protocol::rma::{AttachmentId, OperationId};
use crate::protocol::tagged::{Awaits, RequestId};
use crate::transfer::{Completions, Owner, Protocol};
use crate::wire::rma::RegionName;

#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// A send, a receive or a ping.
    Message(RequestId),
    Collective(TaskId),
    Call(u64),
    /// A one-sided operation.
    Access(OperationId),
}

impl From<Request> for Owner {
    fn from(request: Request) -> Owner {
        match request {
            Request::Message(id) => id.owner(),
            Request::Collective(task) => task.owner(),
            Request::Call(token) => Owner { protocol: Protocol::Rpc, token },
            Request::Access(OperationId(token)) => Owner { protocol: Protocol::Rma, token },
        }
    }
}

impl From<Owner> for Request {
    fn from(owner: Owner) -> Request {
        match owner.protocol {
            Protocol::Tagged => Request::Message(RequestId::of(owner)),
            Protocol::Collective => Request::Collective(TaskId::of(owner)),
            Protocol::Rpc => Request::Call(owner.token),
            Protocol::Rma => Request::Access(OperationId(owner.token)),
        }
    }
}

/// What a handle stood for that the program has dropped.
#[derive(Clone, Copy)]
pub(crate) enum Dropped {
    Request(Request),
    Group(GroupId),
    Region(RegionName),
    Attachment(AttachmentId),
}

impl Engine {
    #[inline(always)]
    pub fn has_ended(&self, request: Request) -> bool {
        match request {
            Request::Message(id) => self.messages.is_done(id),
            Request::Collective(task) => self.collectives.has_ended(task),
            Request::Call(id) => self.calls.has_ended(id),
            Request::Access(id) => self.rma.has_ended(id),
        }
    }

    pub fn awaits(&self, request: Request) -> Awaits {
        match request {
            Request::Message(id) => self.messages.awaits(&self.transfers, id),
            _ if self.has_ended(request) => Awaits::Nothing,
            _ => Awaits::Room,
        }
    }

    /// How something has ended, without collecting it.
    pub fn outcome(&mut self, request: Request) -> Result<()> {
        let (mut channel, protocols) = self.split();
        match request {
            Request::Message(id) => {
                self.messages.outcome(id).map_or(Ok(()), |outcome| self.status(outcome).map(drop))
            }
            Request::Collective(task) => protocols.collectives.outcome(task, &mut channel),
            Request::Call(id) => self.calls.outcome(id),
            Request::Access(id) => self.rma.outcome(id).map(drop),
        }
    }

    /// The completion queue, and a request's place in it. `None` if there was no memory to start it.
    fn completion(&mut self, request: Request) -> Option<(&mut Completions, &mut Option<Node>)> {
        let place = match request {
            Request::Message(id) => self.protocols.messages.completion(id),
            Request::Collective(task) => Some(self.protocols.collectives.completion(task)),
            Request::Call(id) => self.protocols.calls.completion(id),
            Request::Access(id) => self.protocols.rma.completion(id),
        };
        Some((&mut self.transfers.completions, place?))
    }

    /// Has `token` put in the completion queue once the request has ended, in place of any other.
    pub fn set_token(&mut self, request: Request, token: u64) -> Result<()> {
        let has_ended = self.has_ended(request);
        let (completions, place) =
            self.completion(request).ok_or(Error::OutOfMemory { bytes: 0 })?;
        let node = Some(completions.add(request.into(), token)?);
        completions.remove(place);
        *place = node;
        completions.complete(node.filter(|_| has_ended));
        Ok(())
    }

    pub fn token(&mut self, request: Request) -> Option<u64> {
        let (completions, place) = self.completion(request)?;
        place.map(|node| completions.token(node))
    }

    /// Takes the first token from the completion queue.
    #[inline]
    pub fn next_token(&mut self) -> Option<u64> {
        let (request, token) = self.transfers.completions.first_ended()?;
        let (completions, place) = self.completion(request.into())?;
        completions.remove(place);
        Some(token)
    }

    /// A send, a collective or a one-sided operation goes on, a receive or a call is cancelled, a
    /// group is left, and a region is revoked.
    /// Nothing is sent before the next progress, so this is harmless in a forked child.
    #[cold]
    pub fn release(&mut self, dropped: Dropped) {
        let (mut channel, protocols) = self.split();
        match dropped {
            Dropped::Request(Request::Message(id)) => protocols.messages.detach(&mut channel, id),
            Dropped::Request(Request::Collective(task)) => {
                protocols.collectives.discard(task, &mut channel)
            }
            Dropped::Request(Request::Call(id)) => protocols.calls.abandon(&mut channel, id),
            Dropped::Request(Request::Access(id)) => protocols.rma.release(&mut channel, id),
            Dropped::Region(name) => protocols.rma.revoke(&mut channel, name),
            Dropped::Attachment(id) => protocols.rma.detach(&mut channel, id),
            Dropped::Group(group) => {
                protocols.collectives.release(group, &mut channel);
                self.forget_released_groups();
            }
        }
    }
}
