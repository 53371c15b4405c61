//! The receiving end of a rendezvous.
//!
//! Whatever goes wrong with a single copy, the bytes are asked for again in frames.

use std::collections::VecDeque;

use super::table::Table;
use super::{Channel, Interruption, Owner, Transfers};
use crate::counters::Counter;
use crate::memory::{Buffer, Cursor, Memory, Reserve, Reserved};
use crate::names::Peer;
use crate::reduction::Kernel;
use crate::transport::{Get, GetProgress};
use crate::wire::transfer::{Body, Rejection, RemoteAddress, Rts, TransferId};

/// Chunks of a single copy in a row, after which the next has a turn.
const CHUNKS_IN_A_ROW: u32 = 8;

/// Combines what arrives with an operand, instead of copying it.
pub(crate) struct Reduction {
    pub kernel: Kernel,
    /// `None` if that is the sink's own memory.
    pub operand: Option<Buffer>,
}

/// Where a transfer goes.
pub(crate) struct Sink {
    pub owner: Owner,
    pub memory: Memory,
    pub reduction: Option<Reduction>,
    /// Whether the bytes may come by a single copy, in any order.
    pub may_get: bool,
    /// Whether a local sender may then be given the memory to write to. If it is stopped in a write,
    /// the receive cannot end.
    pub may_be_written: bool,
    /// Whether the RTS has only just arrived, so that optimistic data is still to come.
    pub is_expected: bool,
}

impl Sink {
    /// One that takes frames as they arrive.
    pub fn streamed(owner: Owner, memory: Memory, reduction: Option<Reduction>) -> Sink {
        Sink { owner, memory, reduction, may_get: false, may_be_written: false, is_expected: false }
    }
}

struct Receive {
    sink: Sink,
    rts: Rts,
    cursor: Cursor,
    received: usize,
    len: usize,
    /// It stays until the sender is sure not to be writing, also after the copy is over.
    get: Option<Get>,
    is_getting: bool,
    chunks: u32,
    /// How it has ended, while its get stays.
    result: Option<Result<(), Interruption>>,
}

impl Receive {
    fn cts(&self, receive: TransferId, takes_optimistic: bool) -> Body<'static> {
        Body::Cts { send: self.rts.send, receive, len: self.len as u64, takes_optimistic }
    }
}

#[derive(Default)]
pub(super) struct Receives {
    table: Table<Receive>,
    /// Those that have or had a get. New ones start only after their senders have heard of them.
    getting: VecDeque<TransferId>,
    new: usize,
}

impl Receives {
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.table.reserve(total)?;
        self.getting.reserve_total(total)
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.getting.is_empty()
    }
}

impl Drop for Receives {
    /// Memory that a local peer may still be writing is never freed.
    fn drop(&mut self) {
        for &id in &self.getting {
            if let Some((_, receive)) = self.table.get_mut(id)
                && receive.get.as_ref().is_some_and(|get| !get.leave())
            {
                std::mem::forget(std::mem::take(&mut receive.sink.memory));
            }
        }
    }
}

impl Transfers {
    /// Whether a local peer may be writing to a receive's memory, even after a cancel.
    pub fn is_receive_exposed(&self, id: TransferId) -> bool {
        self.receives
            .table
            .get(id)
            .is_some_and(|(_, receive)| receive.get.as_ref().is_some_and(Get::is_exposed))
    }
}

impl Channel<'_> {
    /// Asks for the bytes of an RTS, or for as many as the sink holds. The peer has not gone.
    pub fn accept(&mut self, peer: Peer, rts: Rts, sink: Sink) -> TransferId {
        let (id, len) =
            (self.transfers.receives.table.next_id(), rts.len.min(sink.memory.capacity()));
        let cursor = Cursor::default();
        let mut receive = Receive {
            sink,
            rts,
            cursor,
            received: 0,
            len,
            get: None,
            is_getting: false,
            chunks: 0,
            result: None,
        };
        let answer = match self.begin_get(peer, &mut receive) {
            Some(target) => {
                self.transfers.receives.getting.push_back(id);
                self.transfers.receives.new += 1;
                Body::Get { send: rts.send, receive: id, len: len as u64, target }
            }
            None => {
                let takes_optimistic =
                    receive.sink.is_expected && rts.slot.is_none() && len == rts.len;
                if takes_optimistic {
                    self.transfers.scheduler.lanes.entry(peer).optimistic = Some((rts.send, id));
                }
                self.transfers
                    .counters
                    .add(Counter::SingleCopyFallbacks, rts.slot.is_some().into());
                receive.cts(id, takes_optimistic)
            }
        };
        self.control(peer, &answer.encode());
        self.transfers.receives.table.insert(peer, receive)
    }

    /// Returns where the sender may write, if a single copy has begun.
    fn begin_get(&mut self, peer: Peer, receive: &mut Receive) -> Option<RemoteAddress> {
        let Receive { sink, rts, len, .. } = receive;
        let mut get = self.peers.get(peer, rts.slot.filter(|_| sink.may_get)?, *len)?;
        if let Memory::Vector(_) = sink.memory {
            sink.memory = Memory::One(Buffer::zeroed(*len).ok()?);
        }
        let room = sink.memory.buffer()?.get(..*len)?;
        let target = sink.may_be_written.then(|| self.peers.expose_target(peer, &mut get, room));
        (receive.get, receive.is_getting) = (Some(get), true);
        Some(target.unwrap_or_default())
    }

    /// Turns down an RTS that was not accepted.
    pub fn reject(&mut self, peer: Peer, send: TransferId, why: Rejection) {
        self.control(peer, &Body::Reject { send, why }.encode());
    }

    pub(super) fn on_optimistic(
        &mut self,
        peer: Peer,
        send: TransferId,
        offset: u32,
        bytes: &[u8],
    ) -> Option<()> {
        match self.transfers.scheduler.lanes.get(peer).and_then(|lane| lane.optimistic) {
            // Only a frame that follows the CTS ends a receive, so that the send can be withdrawn
            // for just as long as without optimistic data.
            Some((wanted, receive)) if wanted == send => {
                self.on_data(peer, receive, offset, bytes, false)
            }
            _ => Some(()),
        }
    }

    /// `None` if the bytes are not those that were asked for.
    pub(super) fn on_data(
        &mut self,
        peer: Peer,
        id: TransferId,
        offset: u32,
        bytes: &[u8],
        may_end: bool,
    ) -> Option<()> {
        let Transfers { receives, scheduler, .. } = self.transfers;
        let lane = scheduler.lanes.entry(peer);
        lane.moved = lane.moved.wrapping_add(1);
        // Data that was on its way when its receive was cancelled is dropped.
        let Some(receive) =
            receives.table.named_by(peer, id).filter(|receive| receive.result.is_none())
        else {
            return Some(());
        };
        let range = receive.received..receive.received + bytes.len();
        (offset == range.start as u32 && range.end <= receive.len && !receive.is_getting)
            .then_some(())?;
        match &mut receive.sink {
            Sink {
                reduction: Some(Reduction { kernel, operand }),
                memory: Memory::One(out),
                ..
            } => {
                bytes.len().is_multiple_of(kernel.grain).then_some(())?;
                kernel.apply(
                    &mut out[range.clone()],
                    operand.as_ref().map(|own| &own[range.clone()]),
                    bytes,
                );
            }
            Sink { memory, .. } => memory.write(&mut receive.cursor, bytes),
        }
        receive.received = range.end;
        if may_end && range.end == receive.len {
            self.end_receive(id, Ok(()));
        }
        Some(())
    }

    pub(super) fn on_abort(&mut self, peer: Peer, id: TransferId) {
        if self.transfers.receives.table.named_by(peer, id).is_some() {
            self.end_receive(id, Err(Interruption::Aborted));
        }
    }

    /// Ends a receive, and tells its sender why if there is a reason.
    pub fn cancel_receive(&mut self, id: TransferId, why: Option<Rejection>) {
        if let (Some((peer, &Receive { rts, result: None, .. })), Some(why)) =
            (self.transfers.receives.table.get(id), why)
        {
            self.reject(peer, rts.send, why);
        }
        self.end_receive(id, Err(Interruption::Cancelled));
    }

    fn end_receive(&mut self, id: TransferId, result: Result<(), Interruption>) {
        let Some((peer, receive)) = self.transfers.receives.table.get_mut(id) else { return };
        let is_news = receive.result.is_none();
        (receive.result, receive.is_getting) = (receive.result.or(Some(result)), false);
        let Rts { send, wants_fin, .. } = receive.rts;
        if is_news && result.is_ok() && wants_fin {
            self.control(peer, &Body::Fin { send }.encode());
        }
        self.try_leave(id);
    }

    /// Ends a get that is over, and hands back the memory of a receive that has ended. False for as
    /// long as the sender may still be writing.
    fn try_leave(&mut self, id: TransferId) -> bool {
        let Some((peer, receive)) = self.transfers.receives.table.get_mut(id) else { return true };
        receive.get.take_if(|get| get.leave() || self.peers.table.is_gone(peer));
        let has_left = receive.get.is_none();
        if let Some(result) = receive.result.filter(|_| has_left) {
            let Sink { owner, memory, .. } = self.transfers.receives.table.remove(id).sink;
            self.transfers.end(owner, result, memory);
        }
        has_left
    }

    /// Copies at most a chunk. Returns how much there was to do.
    #[inline(never)]
    pub(super) fn advance_gets(&mut self) -> usize {
        let new = std::mem::take(&mut self.transfers.receives.new);
        let (mut work, mut at) = (new, 0);
        while at + new < self.transfers.receives.getting.len() {
            let id = self.transfers.receives.getting[at];
            match self.step(id) {
                Some(GetProgress::Copied) => {
                    let Receives { table, getting, .. } = &mut self.transfers.receives;
                    if table
                        .get(id)
                        .is_some_and(|(_, receive)| receive.chunks.is_multiple_of(CHUNKS_IN_A_ROW))
                    {
                        getting.rotate_left(at + 1);
                    }
                    return work + 1;
                }
                Some(GetProgress::Waiting) => at += 1,
                _ if self.try_leave(id) => {
                    self.transfers.receives.getting.remove(at);
                    work += 1;
                }
                _ => at += 1,
            }
        }
        work
    }

    /// `None` if the receive's get was over already.
    fn step(&mut self, id: TransferId) -> Option<GetProgress> {
        let Transfers { receives, scheduler, counters, .. } = self.transfers;
        let (peer, receive) =
            receives.table.get_mut(id).filter(|(_, receive)| receive.is_getting)?;
        let progress =
            receive.get.as_ref()?.step(&mut receive.sink.memory.buffer()?[..receive.len]);
        match progress {
            GetProgress::Waiting => {}
            GetProgress::Copied => {
                let lane = scheduler.lanes.entry(peer);
                (lane.moved, receive.chunks) = (lane.moved.wrapping_add(1), receive.chunks + 1);
            }
            GetProgress::Finished => {
                counters.bump(Counter::SingleCopies);
                self.end_receive(id, Ok(()));
            }
            GetProgress::Cancelled => self.end_receive(id, Err(Interruption::Aborted)),
            GetProgress::Failed => {
                counters.bump(Counter::SingleCopyFallbacks);
                receive.is_getting = false;
                let cts = receive.cts(id, false);
                self.control(peer, &cts.encode());
            }
        }
        Some(progress)
    }

    pub(super) fn end_receives_from_departed(&mut self) {
        for id in self.transfers.receives.table.ids_where(|peer| self.peers.table.is_gone(peer)) {
            self.end_receive(id, Err(Interruption::Gone));
        }
    }
}
