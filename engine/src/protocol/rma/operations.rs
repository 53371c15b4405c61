//! An operation that is not done on the spot, from its start until it has been collected.

use slab::Slab;

use super::attachments::{departure, refusal};
use super::{Action, AttachmentId, Rma};
use crate::error::{AccessFault, Error, Result};
use crate::memory::{Buffer, Erased, Node, Nodes, Reserve};
use crate::names::Peer;
use crate::protocol::MAX_REQUESTS;
use crate::transfer::{Access, AccessId, Channel, Ended, Owner, Protocol, Start};
use crate::transport::{Direction, Urgency};
use crate::wire::frame::EAGER_MAX;
use crate::wire::rma::{Body, DirectAddress, RegionName, Request};

/// How many frames may await a peer's answer. That bounds what it must keep for this core.
const WINDOW: u32 = 64;
/// The most that a request has ahead of its bytes.
const PREFIX: usize = 16;
/// In place of an operation's id.
const FLUSH: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub attachment: AttachmentId,
    pub offset: usize,
    pub action: Action,
    /// A put or an accumulate is followed by a flush of its own, and ends with that.
    pub is_confirmed: bool,
}

/// An operation's own bytes.
#[derive(Default)]
pub(crate) struct Bytes {
    pub buffer: Buffer,
    /// The vector that the buffer borrows, if it is the engine's to keep.
    pub owner: Erased,
}

/// A slot and its generation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct OperationId(pub u64);

#[derive(Clone, Copy)]
enum Stage {
    /// It has frames left to send.
    Queued(Node),
    /// It awaits their answers.
    Sent,
    Rdma(AccessId),
    Ended,
}

struct Operation {
    id: OperationId,
    order: Order,
    peer: Peer,
    name: RegionName,
    bytes: Bytes,
    /// The bytes that have been sent or asked for, and those that have come.
    sent: usize,
    received: usize,
    stage: Stage,
    /// An atomic's is its old value.
    outcome: Result<u64>,
    /// The program will collect it. Otherwise a failure is left for a flush.
    is_held: bool,
    /// False if its peer was never reached, or has given up its number.
    has_lane: bool,
    completion: Option<Node>,
}

#[derive(Default)]
pub(super) struct Operations {
    table: Slab<Operation>,
    queued: Nodes<OperationId>,
    generation: u32,
}

impl Operations {
    fn get(&mut self, id: OperationId) -> Option<&mut Operation> {
        self.table.get_mut(id.0 as u32 as usize).filter(|operation| operation.id == id)
    }

    fn add(
        &mut self,
        order: Order,
        (peer, name): (Peer, RegionName),
        bytes: Bytes,
    ) -> &mut Operation {
        self.generation = self.generation.wrapping_add(1);
        let slot = self.table.vacant_entry();
        let id = OperationId(u64::from(self.generation) << 32 | slot.key() as u64);
        slot.insert(Operation {
            id,
            order,
            peer,
            name,
            bytes,
            sent: 0,
            received: 0,
            stage: Stage::Sent,
            outcome: Ok(0),
            is_held: true,
            has_lane: true,
            completion: None,
        })
    }

    pub fn running(&self) -> Vec<(OperationId, Peer)> {
        let running = self.table.iter().filter(|(_, it)| !matches!(it.stage, Stage::Ended));
        running.map(|(_, operation)| (operation.id, operation.peer)).collect()
    }
}

impl Rma {
    /// Starts an operation, which takes the bytes unless there is no room for it. Any other error is
    /// its outcome.
    pub fn start(
        &mut self,
        channel: &mut Channel<'_>,
        order: Order,
        bytes: &mut Bytes,
    ) -> Result<OperationId> {
        // A put that is copied aside takes a second place.
        let total = self.operations.table.len() + 2;
        if total > MAX_REQUESTS {
            return Err(Error::TooManyRequests { limit: MAX_REQUESTS });
        }
        self.operations.table.reserve_total(total)?;
        self.operations.queued.reserve_total(total)?;
        channel.transfers.reserve(Protocol::Rma, total + channel.peers.table.len() as usize)?;
        let peer = self.ask(channel, order.attachment);
        let attachment = &self.attachments[order.attachment.0];
        let lane = attachment.peer().filter(|_| !attachment.is_disconnected());
        let about = (lane.unwrap_or(Peer::OWN), attachment.name);
        let operation = self.operations.add(order, about, std::mem::take(bytes));
        operation.has_lane = lane.is_some();
        let id = operation.id;
        if let Some(outcome) = peer.and_then(|peer| self.route(channel, peer, id)).transpose() {
            self.end(channel, id, outcome);
        }
        Ok(id)
    }

    /// Sets a new operation on its way. It has a value if it has ended.
    fn route(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        id: OperationId,
    ) -> Result<Option<u64>> {
        let Some(operation) = self.operations.get(id) else { return Ok(None) };
        let (order @ Order { offset, action, .. }, name) = (operation.order, operation.name);
        let (attachment, buffer) =
            (&mut self.attachments[order.attachment.0], &mut operation.bytes.buffer);
        attachment.failure.clone().map_or(Ok(()), Err)?;
        let len = buffer.len();
        let misfit = |fault| attachment.misfit(&channel.peers.table, fault, (action, offset, len));
        action.check(attachment.shape, offset, len).map_err(misfit)?;
        // Atomics stay in order, so none may overtake one that is in a frame.
        if attachment.mapped.is_none() && self.lanes.all.entry(peer).is_quiet() {
            attachment.map();
        }
        if let Some(start) = attachment.mapped {
            let bytes = if matches!(action, Action::Get) {
                (&mut **buffer).into()
            } else {
                (&**buffer).into()
            };
            // SAFETY: as in `try_mapped`.
            return Ok(Some(unsafe { action.perform(start.0.as_ptr().add(offset), bytes) }));
        }
        let is_done = match (action, attachment.place, &attachment.memory) {
            _ if action.needs(len).1 == 0 => true,
            (Action::Put, Some(DirectAddress::Local(at)), Some(memory)) => {
                memory.write(at, offset, buffer)
            }
            (Action::Get, Some(DirectAddress::Local(at)), Some(memory)) => {
                memory.read(at, offset, buffer)
            }
            _ => false,
        };
        if is_done {
            return Ok(Some(0));
        }
        let (Action::Put | Action::Get, Some(DirectAddress::Rdma(start))) =
            (action, attachment.place)
        else {
            self.enqueue(channel, id);
            return Ok(None);
        };
        // A put that is copied ends at once for the program, and goes on as another operation.
        let mut memory = buffer.take();
        let direction =
            if matches!(action, Action::Put) { Direction::Write } else { Direction::Read };
        let is_copied =
            direction == Direction::Write && !order.is_confirmed && channel.is_staged(&memory);
        let mover = if is_copied {
            self.operations.add(order, (peer, name), Bytes::default()).id
        } else {
            id
        };
        let owner = Owner { protocol: Protocol::Rma, token: mover.0 };
        let started = channel.start_access(
            peer,
            Access { owner, direction, memory: &mut memory, remote: start.plus(offset) },
        );
        self.operations
            .get(id)
            .into_iter()
            .for_each(|operation| operation.bytes.buffer = memory.take());
        match started.zip(self.operations.get(mover)) {
            Some((access, operation)) => {
                (operation.stage, operation.is_held) = (Stage::Rdma(access), !is_copied);
                self.attachments[order.attachment.0].by_rdma += 1;
                self.lanes.open(peer).by_rdma += 1;
                Ok(is_copied.then_some(0))
            }
            None => {
                is_copied.then(|| self.operations.table.remove(mover.0 as u32 as usize));
                self.enqueue(channel, id);
                Ok(None)
            }
        }
    }

    fn enqueue(&mut self, channel: &mut Channel<'_>, id: OperationId) {
        let Some(&mut Operation { peer, order, .. }) = self.operations.get(id) else { return };
        let lane = self.lanes.open(peer);
        let node = self.operations.queued.push(&mut lane.queue, id);
        lane.is_unflushed |=
            !order.is_confirmed && matches!(order.action, Action::Put | Action::Accumulate(_));
        lane.schedule(channel, peer);
        self.operations.get(id).into_iter().for_each(|it| it.stage = Stage::Queued(node));
    }

    /// Sends the next frame of the lane whose turn has come.
    pub fn resume(&mut self, channel: &mut Channel<'_>, token: u64) -> Start {
        let peer = Peer(token as u32);
        let lane = &mut self.lanes.all[peer];
        let started = match self.operations.queued.front(&lane.queue) {
            None if !lane.wants_flush => Start::Sent(0),
            _ if lane.answers_due >= WINDOW => Start::Blocked,
            Some((_, &id)) => self.send_piece(channel, id),
            None if channel.peers.send_frame(
                peer,
                &Body::Flush(FLUSH).encode(),
                Urgency::Later,
            ) =>
            {
                (lane.wants_flush, lane.is_unflushed) = (false, false);
                (lane.answers_due, lane.flushes_due) = (lane.answers_due + 1, lane.flushes_due + 1);
                Start::Sent(0)
            }
            None => Start::NoRoom,
        };
        let lane = &mut self.lanes.all[peer];
        if let Start::Sent(_) = started {
            lane.is_scheduled = false;
            if !lane.queue.is_empty() || lane.wants_flush {
                lane.schedule(channel, peer);
            }
        }
        started
    }

    fn send_piece(&mut self, channel: &mut Channel<'_>, id: OperationId) -> Start {
        let Some(operation) = self.operations.get(id) else { return Start::Sent(0) };
        let Operation {
            peer, name, order: Order { offset, action, is_confirmed, .. }, sent, ..
        } = *operation;
        let rest = &operation.bytes.buffer[sent..];
        let is_answered = matches!(action, Action::Get | Action::Fetch { .. });
        if rest.is_empty() && !is_answered {
            if !channel.peers.send_frame(peer, &Body::Flush(id.0).encode(), Urgency::Later) {
                return Start::NoRoom;
            }
            self.lanes.all[peer].answers_due += 1;
            self.leave(channel, id);
            return Start::Sent(0);
        }
        // A long one goes in frames that fit a datagram each, and cut no value in two.
        let mut piece = || {
            let room = channel.peers.piece(peer, PREFIX).clamp(64, EAGER_MAX);
            &rest[..rest.len().min(room / 8 * 8)]
        };
        let request = match action {
            Action::Put => Request::Put(piece()),
            Action::Accumulate(update) => {
                Request::Accumulate { update: update.encode(), bytes: piece() }
            }
            Action::Get => Request::Get { id: id.0, len: rest.len().min(EAGER_MAX) },
            Action::Fetch { update, operand, expected } => {
                Request::Fetch { id: id.0, update: update.encode(), operand, expected }
            }
        };
        let frame = Body::Request(name, (offset + sent) as u64, request).encode();
        if !channel.peers.send_frame(peer, &frame, Urgency::Later) {
            return Start::NoRoom;
        }
        let len = if let Request::Get { len, .. } = request { len } else { frame.payload.len() };
        let (is_last, carried) = (len == rest.len(), frame.payload.len());
        operation.sent += len;
        self.lanes.all[peer].answers_due += u32::from(is_answered);
        if is_last && (is_answered || !is_confirmed) {
            self.leave(channel, id);
            (!is_answered).then(|| self.end(channel, id, Ok(0)));
        }
        Start::Sent(carried)
    }

    /// `None` if it is impossible. One for an operation that has ended is merely late.
    pub(super) fn on_answer(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        id: u64,
        answer: Result<&[u8], AccessFault>,
    ) -> Option<()> {
        let (lane, id) = (self.lanes.all.get_mut(peer)?, OperationId(id));
        lane.answers_due = lane.answers_due.checked_sub(1)?;
        channel.unblock(peer, Protocol::Rma);
        let refused = |what, fault| refusal(&channel.peers.table, peer, what, fault, None);
        lane.flushes_due = lane.flushes_due.checked_sub((id.0 == FLUSH).into())?;
        if let (FLUSH, Err(fault)) = (id.0, answer) {
            lane.failure.get_or_insert_with(|| refused("an earlier put or accumulate", fault));
        }
        let awaits = |it: &&mut Operation| {
            it.peer == peer && matches!(it.stage, Stage::Queued(_) | Stage::Sent)
        };
        let Some(operation) = self.operations.get(id).filter(awaits) else { return Some(()) };
        let outcome = match (operation.order.action, answer) {
            (action, Err(fault)) => Err(refused(action.name(), fault)),
            (Action::Fetch { .. }, Ok(bytes)) => Ok(u64::from_le_bytes(bytes.try_into().ok()?)),
            (Action::Put | Action::Accumulate(_), Ok([]))
                if matches!(operation.stage, Stage::Sent) =>
            {
                Ok(0)
            }
            (Action::Get, Ok(bytes)) => {
                let asked = &mut operation.bytes.buffer[operation.received..operation.sent];
                (bytes.len() == asked.len().min(EAGER_MAX))
                    .then(|| asked[..bytes.len()].copy_from_slice(bytes))?;
                operation.received += bytes.len();
                if operation.received < operation.bytes.buffer.len() {
                    return Some(());
                }
                Ok(0)
            }
            _ => return None,
        };
        self.leave(channel, id);
        self.end(channel, id, outcome);
        Some(())
    }

    /// Returns how many there were. What RDMA has failed to do is done in frames, from the start.
    #[inline(never)]
    pub(super) fn end_accesses(&mut self, channel: &mut Channel<'_>) -> usize {
        let mut count = 0;
        while let Some(Ended { token, result, mut memory }) =
            channel.transfers.next_ended(Protocol::Rma)
        {
            let id = OperationId(token);
            let Some(operation) = self.operations.get(id) else { continue };
            let Operation { peer, order, .. } = *operation;
            (operation.bytes.buffer, operation.stage) = (memory.take_buffer(), Stage::Sent);
            self.on_rdma_ended(channel, peer, order.attachment);
            match result {
                Ok(()) => self.end(channel, id, Ok(0)),
                Err(_) if channel.peers.table.is_gone(peer) => {
                    self.end(channel, id, Err(departure(&channel.peers.table, peer)))
                }
                Err(_) => self.enqueue(channel, id),
            }
            count += 1;
        }
        count
    }

    fn on_rdma_ended(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        AttachmentId(at): AttachmentId,
    ) {
        self.lanes.all[peer].by_rdma -= 1;
        self.attachments[at].by_rdma -= 1;
        self.settle(channel, at);
    }

    /// Takes an operation out of its queue, or away from the device.
    fn leave(&mut self, channel: &mut Channel<'_>, id: OperationId) {
        let Some(operation) = self.operations.get(id) else { return };
        let Operation { peer, order, .. } = *operation;
        match std::mem::replace(&mut operation.stage, Stage::Sent) {
            Stage::Queued(node) => {
                _ = self.operations.queued.remove(&mut self.lanes.all[peer].queue, node)
            }
            Stage::Rdma(access) => {
                operation.bytes.buffer = channel.cancel_access(access);
                // A put may still land, until the peer has heard that the connection is closed.
                self.lanes.all[peer].is_unflushed |= matches!(order.action, Action::Put);
                self.on_rdma_ended(channel, peer, order.attachment);
            }
            Stage::Sent | Stage::Ended => {}
        }
    }

    /// It is in no queue.
    fn end(&mut self, channel: &mut Channel<'_>, id: OperationId, outcome: Result<u64>) {
        let Some(operation) = self.operations.get(id) else { return };
        (operation.stage, operation.outcome) = (Stage::Ended, outcome);
        channel.transfers.completions.complete(operation.completion);
        if !operation.is_held {
            let Operation { peer, outcome, has_lane, .. } =
                self.operations.table.remove(id.0 as u32 as usize);
            if let Err(error) = outcome {
                let lanes = &mut self.lanes;
                let first =
                    if has_lane { &mut lanes.open(peer).failure } else { &mut lanes.failure };
                first.get_or_insert(error);
            }
        }
    }

    /// Ends an operation now, if it has not ended. It may have been done, in whole or in part.
    pub(super) fn give_up(&mut self, channel: &mut Channel<'_>, id: OperationId, why: Error) {
        self.end_accesses(channel);
        if !self.has_ended(id) {
            self.leave(channel, id);
            self.end(channel, id, Err(why));
        }
    }

    fn find(&self, id: OperationId) -> Option<&Operation> {
        self.operations.table.get(id.0 as u32 as usize).filter(|operation| operation.id == id)
    }

    pub fn has_ended(&self, id: OperationId) -> bool {
        self.find(id).is_none_or(|operation| matches!(operation.stage, Stage::Ended))
    }

    /// How an operation has ended, which it keeps.
    pub fn outcome(&self, id: OperationId) -> Result<u64> {
        self.find(id).map_or(Err(Error::Cancelled), |operation| operation.outcome.clone())
    }

    /// An operation's place in the completion queue.
    pub fn completion(&mut self, id: OperationId) -> Option<&mut Option<Node>> {
        self.operations.get(id).map(|operation| &mut operation.completion)
    }

    /// Takes an operation's outcome and bytes. One that has not ended is given up first, for `why`.
    pub fn collect(
        &mut self,
        channel: &mut Channel<'_>,
        id: OperationId,
        why: Error,
    ) -> (Result<u64>, Erased) {
        let Some(operation) = self.operations.get(id) else { return (Err(why), Erased::default()) };
        channel.transfers.completions.remove(&mut operation.completion);
        self.give_up(channel, id, why);
        let Operation { outcome, bytes, .. } = self.operations.table.remove(id.0 as u32 as usize);
        (outcome, bytes.owner)
    }

    /// Lets an operation that nobody will collect go on.
    pub fn release(&mut self, channel: &mut Channel<'_>, id: OperationId) {
        let Some(operation) = self.operations.get(id) else { return };
        channel.transfers.completions.remove(&mut operation.completion);
        operation.is_held = false;
        if let Stage::Ended = operation.stage {
            let outcome = operation.outcome.clone();
            self.end(channel, id, outcome);
        }
    }
}
