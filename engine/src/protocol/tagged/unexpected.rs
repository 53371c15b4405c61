//! The unexpected queue: messages that wait for a receive, and probing and claiming them.

use super::matching::Unmatched;
use super::requests::{State, Style};
use super::{Envelope, Failure, Messages, Pattern, RequestId, Senders};
use crate::memory::{Chains, Node, Reserve, Reserved, Store, Stored};
use crate::names::Peer;
use crate::transfer::{Channel, Protocol, Transfers, cost};
use crate::wire::CloseReason;
use crate::wire::tagged::Label;
use crate::wire::transfer::{Rejection, Rts, TransferId};

/// Where the bytes of an unexpected message are.
pub(super) enum Bytes {
    Stored(Stored),
    /// A large message to this core itself.
    Own(Vec<u8>),
    /// In the memory of a synchronous send to this core itself, by its slot.
    InRequest(usize),
    AtSender(Rts),
}

/// An unexpected message, with its immediate data.
pub(super) type Message = (Envelope, (Option<u64>, Bytes));

pub(super) struct Unexpected {
    pub messages: Unmatched<(Option<u64>, Bytes)>,
    /// Those that are an RTS and have not been claimed, by sender and transfer.
    by_transfer: Chains,
    pub store: Store,
}

fn hash(peer: Peer, send: TransferId) -> u32 {
    ((send.0 ^ u64::from(peer.0) << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

impl Unexpected {
    pub fn new() -> Unexpected {
        Unexpected {
            messages: Unmatched::new(),
            by_transfer: Chains::default(),
            store: Store::default(),
        }
    }

    #[inline]
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.messages.reserve(total)?;
        self.by_transfer.reserve_total(total)
    }

    /// A withdrawal no longer finds it.
    fn keep_from_sender(&mut self, found: Node) {
        if let (_, (_, Bytes::AtSender(_))) = self.messages.get(found) {
            self.by_transfer.remove(found.index());
        }
    }

    /// Makes room for one more message, of which so many bytes are stored.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> Reserved {
        self.reserve(self.messages.len() + 1)?;
        self.store.make_room(len)
    }
}

impl Messages {
    /// Keeps an RTS that no receive was posted for. There is room for it.
    pub(super) fn keep_rts(&mut self, envelope: Envelope, data: Option<u64>, rts: Rts) {
        let found = self.unexpected.messages.push(envelope, (data, Bytes::AtSender(rts)));
        self.unexpected.by_transfer.push(found.index(), hash(envelope.peer, rts.send));
        self.peers[envelope.peer].unexpected_rts += 1;
    }

    /// The oldest waiting message that fits, or why a receive must fail and not wait.
    ///
    /// What a departed peer left as an RTS fails a receive that names the peer, so that its stream
    /// shows no silent gap. For any source it is dropped, since a loss fails those only once.
    pub(super) fn search(&mut self, pattern: &Pattern) -> Option<Result<Node, Failure>> {
        while let Some(found) = self.unexpected.messages.find(pattern) {
            match self.unexpected.messages.get(found) {
                (envelope, (_, Bytes::AtSender(_)))
                    if pattern.source().is_none() && self.is_gone(envelope.peer) =>
                {
                    _ = self.remove_unexpected(found)
                }
                _ => return Some(Ok(found)),
            }
        }
        let gone = match pattern.senders() {
            Senders::Only(peer) => self.is_gone(peer).then_some(peer),
            Senders::AnyOf(_) if !pattern.reports_losses() => None,
            Senders::AnyOf(group) => self.unreported.take(group),
        };
        gone.map(|peer| Err(Failure::Gone(peer)))
    }

    /// The same, for a program that will ask again if there is none.
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Result<Node, Failure>> {
        let found = self.search(pattern);
        self.demand.has_probed |= found.is_none();
        found
    }

    /// The envelope and immediate data of a message that has just been found.
    pub fn describe(&self, found: Node) -> (Envelope, Option<u64>) {
        let (envelope, (data, _)) = self.unexpected.messages.get(found);
        (*envelope, *data)
    }

    /// Keeps a message that has just been found from every receive but [`Messages::receive_claimed`].
    /// To its sender, it is matched.
    pub fn claim(&mut self, transfers: &mut Transfers, found: Node) -> Result<RequestId, Failure> {
        self.has_slot().then_some(()).ok_or(Failure::NoRoom(None, 0))?;
        let (id, _) = self.requests.occupy(Style::Started);
        self.admit(transfers, None)
            .and_then(|()| self.release_own(&mut transfers.completions, found))
            .inspect_err(|_| _ = self.requests.remove(id.slot()))?;
        self.requests[id.slot()].state = State::Claimed(found);
        self.unexpected.keep_from_sender(found);
        self.unexpected.messages.claim(found);
        Ok(id)
    }

    pub(super) fn remove_unexpected(&mut self, found: Node) -> Message {
        self.unexpected.keep_from_sender(found);
        let message = self.unexpected.messages.remove(found);
        self.uncount(message)
    }

    pub(super) fn remove_claimed(&mut self, found: Node) -> Message {
        let message = self.unexpected.messages.remove_claimed(found);
        self.uncount(message)
    }

    fn uncount(&mut self, message: Message) -> Message {
        if let (envelope, (_, Bytes::AtSender(_))) = &message {
            self.peers[envelope.peer].unexpected_rts -= 1;
        }
        message
    }

    /// Frees a message's bytes, or turns them away.
    pub(super) fn discard(&mut self, channel: &mut Channel<'_>, (envelope, (_, bytes)): Message) {
        match (bytes, self.rejection()) {
            (Bytes::Stored(stored), _) => {
                self.unexpected.store.drain(stored, |_| {});
                channel.free(envelope.peer, Protocol::Tagged, cost(envelope.len));
            }
            (Bytes::AtSender(rts), Some(why)) => channel.reject(envelope.peer, rts.send, why),
            (Bytes::InRequest(send), _) => self.requests[send]
                .end(Err(Failure::Aborted(Peer::OWN)), &mut channel.transfers.completions),
            (Bytes::AtSender(_), None) | (Bytes::Own(_), _) => {}
        }
    }

    /// A core that has failed leaves it to its close, or the sender would take it for closed.
    pub(super) fn rejection(&self) -> Option<Rejection> {
        match self.closing {
            None => Some(Rejection::GaveUp),
            Some(CloseReason::Closed) => Some(Rejection::Closing),
            Some(CloseReason::Failed) => None,
        }
    }

    /// An RTS that does not wait here has been matched or claimed, and will get its answer.
    pub(super) fn on_withdraw(&mut self, channel: &mut Channel<'_>, peer: Peer, send: TransferId) {
        let is_it = |&found: &Node| match self.unexpected.messages.get(found) {
            (envelope, (_, Bytes::AtSender(rts))) => (envelope.peer, rts.send) == (peer, send),
            _ => false,
        };
        let found =
            self.unexpected.by_transfer.candidates(hash(peer, send)).map(Node::at).find(is_it);
        if let Some(found) = found {
            self.remove_unexpected(found);
            channel.reject(peer, send, Rejection::Withdrawn);
        }
    }

    /// Turns away what waits in a group that the program has let go of, so that it holds no credit.
    pub fn forget_group(&mut self, channel: &mut Channel<'_>, group: u64) {
        self.unreported.forget(group);
        let all = Pattern::new(None, Label { context: group, tag: 0 }, u64::MAX);
        while let Some(found) = self.unexpected.messages.find(&all) {
            let message = self.remove_unexpected(found);
            self.discard(channel, message);
        }
    }

    /// Turns away what waits and all that comes, so that no sender waits for a closing core.
    pub(super) fn stop_receiving(&mut self, channel: &mut Channel<'_>, reason: CloseReason) {
        self.closing = Some(reason);
        if let count @ 1.. = self.unexpected.messages.len() {
            tracing::info!(
                "rank {} closes with {count} messages that it has not received",
                channel.peers.table.job.own
            );
        }
        while let Some(found) = self.unexpected.messages.oldest() {
            let message = self.remove_unexpected(found);
            self.discard(channel, message);
        }
    }
}
