//! The receiving end of a rendezvous.
//!
//! Whatever goes wrong with a single copy or with RDMA, the bytes are asked for again in frames.

use std::collections::VecDeque;
use std::ops::Range;

use super::rdma::RdmaReceive;
use super::table::Table;
use super::{Channel, Interruption, LONG, Owner, Transfers};
use crate::counters::Counter;
use crate::memory::{Buffer, Cursor, Memory, Reserve, Reserved};
use crate::names::Peer;
use crate::reduction::Kernel;
use crate::sys::cache::{append_non_temporal, copy_non_temporal};
use crate::transport::{Get, GetStep};
use crate::wire::transfer::{Body, Rejection, RemoteAddress, Rts, TransferId};

/// Chunks of a single copy in a row, after which the next has a turn.
const CHUNKS_IN_A_ROW: u32 = 8;
/// It stays in the second-level cache.
pub(super) const BOUNCE: usize = 64 << 10;
/// A receive of this length would not stay in the caches, and is written past them. A first touch is the
/// exception: the kernel zeroes each page then, which leaves it in the caches.
const NON_TEMPORAL: usize = 32 << 20;
/// That takes a fence for each piece, which a datagram is too short for.
const NON_TEMPORAL_PIECE: usize = 16 << 10;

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
    /// Whether a local sender may be given the memory to write to, in any order. If it is stopped in a
    /// write, the receive cannot end.
    pub may_be_written: bool,
}

impl Sink {
    /// One that takes the bytes in order, and whose memory no peer touches.
    pub fn streamed(owner: Owner, memory: Memory, reduction: Option<Reduction>) -> Sink {
        Sink { owner, memory, reduction, may_be_written: false }
    }
}

pub(super) struct Receive {
    pub sink: Sink,
    pub rts: Rts,
    pub cursor: Cursor,
    /// The bytes at the front that have been taken in.
    pub received: usize,
    pub len: usize,
    /// Those that have come in frames, which the transport has counted.
    framed: usize,
    /// `None` until a piece is long enough for that to matter.
    is_non_temporal: Option<bool>,
    pub rdma: Option<RdmaReceive>,
    /// It stays until the sender is sure not to be writing, also after the copy is over.
    get: Option<Get>,
    is_getting: bool,
    chunks: u32,
    /// How it has ended, while its get stays.
    result: Option<Result<(), Interruption>>,
}

impl Receive {
    pub fn cts(&self, receive: TransferId, takes_optimistic: bool) -> Body<'static> {
        let start = (!takes_optimistic).then_some(self.received as u64);
        Body::Cts { send: self.rts.send, receive, len: self.len as u64, start }
    }

    /// Copies or reduces the next bytes. `None` if they cut a value in two.
    #[inline(always)]
    pub fn take_in(&mut self, bytes: &[u8]) -> Option<()> {
        let range = self.received..self.received + bytes.len();
        let is_non_temporal = bytes.len() >= NON_TEMPORAL_PIECE
            && *self.is_non_temporal.get_or_insert_with(|| {
                self.len >= NON_TEMPORAL && self.sink.memory.is_resident_at(self.len / 2)
            });
        match &mut self.sink {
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
            Sink { memory: Memory::One(out), .. } if is_non_temporal => {
                copy_non_temporal(&mut out[range.clone()], bytes);
                self.cursor = Cursor::at(range.end);
            }
            Sink { memory: Memory::Vector(out), .. } if is_non_temporal => {
                append_non_temporal(out, bytes)
            }
            Sink { memory, .. } => memory.write(&mut self.cursor, bytes),
        }
        self.received = range.end;
        Some(())
    }

    /// Takes in the next chunk of a single copy. `None` if the sender's memory cannot be read.
    fn read(&mut self, get: &Get, chunk: Range<usize>, bounce: &mut Vec<u8>) -> Option<()> {
        (chunk.start == self.received).then_some(())?;
        if let Some(bytes) = get.mapped(chunk.start, chunk.len()).filter(|_| !self.is_one_buffer())
        {
            return self.take_in(bytes);
        }
        match &mut self.sink.memory {
            Memory::One(buffer) if self.sink.reduction.is_none() => {
                get.read(chunk.start, &mut buffer[chunk.clone()]).then_some(())?;
                (self.received, self.cursor) = (chunk.end, Cursor::at(chunk.end));
            }
            Memory::Vector(bytes) => {
                bytes.resize(chunk.end, 0);
                if get.read(chunk.start, &mut bytes[chunk.start..]) {
                    self.received = chunk.end;
                }
                bytes.truncate(self.received);
            }
            _ => {
                bounce.resize(BOUNCE, 0);
                for offset in chunk.clone().step_by(bounce.len()) {
                    let len = bounce.len().min(chunk.end - offset);
                    let piece = &mut bounce[..len];
                    get.read(offset, piece).then(|| self.take_in(piece))??;
                }
            }
        }
        (self.received == chunk.end).then_some(())
    }

    fn is_one_buffer(&self) -> bool {
        matches!(self.sink, Sink { memory: Memory::One(_), reduction: None, .. })
    }
}

#[derive(Default)]
pub(super) struct Receives {
    pub table: Table<Receive>,
    /// Those that have or had a get. New ones start only after their senders have heard of them.
    getting: VecDeque<TransferId>,
    new: usize,
    /// What the kernel copies into, for bytes that are then reduced or scattered.
    pub bounce: Vec<u8>,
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
            is_non_temporal: None,
            sink,
            rts,
            cursor,
            received: 0,
            framed: 0,
            len,
            rdma: None,
            get: None,
            is_getting: false,
            chunks: 0,
            result: None,
        };
        let takes_optimistic = len == rts.len && self.has_optimistic(peer, &rts);
        let answer = match self.begin_get(peer, &mut receive) {
            Some(target) => {
                self.transfers.receives.getting.push_back(id);
                self.transfers.receives.new += 1;
                Body::Get { send: rts.send, receive: id, len: len as u64, target }
            }
            None if rts.rdma.is_some() => {
                self.begin_rdma(peer, id, &mut receive).unwrap_or_else(|| receive.cts(id, false))
            }
            None => {
                self.transfers
                    .counters
                    .add(Counter::SingleCopyFallbacks, rts.slot.is_some().into());
                receive.cts(id, takes_optimistic)
            }
        };
        self.control(peer, &answer.encode());
        self.transfers.receives.table.insert(peer, receive);
        self.transfers.long += usize::from(len > LONG);
        self.transfers.long_receives =
            self.transfers.long_receives.wrapping_add((len > LONG).into());
        if rts.is_optimistic {
            self.hand_over_optimistic(peer, rts.send, takes_optimistic.then_some(id));
        }
        id
    }

    /// Returns where the sender may write, if a single copy has begun.
    fn begin_get(&mut self, peer: Peer, receive: &mut Receive) -> Option<RemoteAddress> {
        let Receive { sink, rts, len, .. } = receive;
        let mut get = self.peers.get(peer, rts.slot?, *len)?;
        if sink.may_be_written && matches!(sink.memory, Memory::Vector(_)) {
            sink.memory = Memory::One(Buffer::zeroed(*len).ok()?);
        }
        let room = sink.memory.buffer().filter(|_| sink.may_be_written);
        let target = room.map(|room| self.peers.expose_target(peer, &mut get, &room[..*len]));
        (receive.get, receive.is_getting) = (Some(get), true);
        Some(target.unwrap_or_default())
    }

    /// Turns down an RTS that was not accepted.
    pub fn reject(&mut self, peer: Peer, send: TransferId, why: Rejection) {
        self.hand_over_optimistic(peer, send, None);
        self.control(peer, &Body::Reject { send, why }.encode());
    }

    /// `None` if the bytes are not those that were asked for.
    pub(super) fn on_data(
        &mut self,
        peer: Peer,
        id: TransferId,
        offset: u32,
        bytes: &[u8],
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
        if receive.rdma.is_some() {
            self.stop_exposing(id)?;
            return self.on_data(peer, id, offset, bytes);
        }
        let is_next = offset == receive.received as u32 && !receive.is_getting;
        (is_next && bytes.len() <= receive.len - receive.received)
            .then(|| receive.take_in(bytes))??;
        receive.framed += bytes.len();
        if receive.received == receive.len {
            self.end_receive(id, Ok(()));
        }
        Some(())
    }

    pub(super) fn on_abort(&mut self, peer: Peer, id: TransferId) {
        let Some(receive) = self.transfers.receives.table.named_by(peer, id) else { return };
        let (send, is_by_rdma) = (receive.rts.send, receive.rdma.is_some());
        self.end_receive(id, Err(Interruption::Aborted));
        if is_by_rdma {
            // A sender that is being read cannot tell by itself whether that came too late.
            self.reject(peer, send, Rejection::Withdrawn);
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

    pub(super) fn end_receive(&mut self, id: TransferId, result: Result<(), Interruption>) {
        self.stop_rdma_receive(id, result.is_ok());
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
            let Receive { sink: Sink { owner, memory, .. }, len, framed, .. } =
                self.transfers.receives.table.remove(id);
            let unframed = result.map_or(0, |()| len.saturating_sub(framed));
            self.transfers.counters.add(Counter::BytesReceived, unframed as u64);
            self.transfers.long -= usize::from(len > LONG);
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
                Some(GetStep::Read(_)) => {
                    let Receives { table, getting, .. } = &mut self.transfers.receives;
                    if table
                        .get(id)
                        .is_some_and(|(_, receive)| receive.chunks.is_multiple_of(CHUNKS_IN_A_ROW))
                    {
                        getting.rotate_left(at + 1);
                    }
                    return work + 1;
                }
                Some(GetStep::Wait) => at += 1,
                _ if self.try_leave(id) => {
                    self.transfers.receives.getting.remove(at);
                    work += 1;
                }
                _ => at += 1,
            }
        }
        work
    }

    /// `None` if the receive's get was over already, or has failed.
    fn step(&mut self, id: TransferId) -> Option<GetStep> {
        let Transfers { receives: Receives { table, bounce, .. }, scheduler, counters, .. } =
            self.transfers;
        let (peer, receive) = table.get_mut(id).filter(|(_, receive)| receive.is_getting)?;
        let get = receive.get.take()?;
        let step = get.step(receive.len);
        let is_read = matches!(&step, GetStep::Read(chunk) if receive.read(&get, chunk.clone(), bounce).is_some());
        receive.get = Some(get);
        match step {
            GetStep::Wait => {}
            GetStep::Read(_) if is_read => {
                let lane = scheduler.lanes.entry(peer);
                (lane.moved, receive.chunks) = (lane.moved.wrapping_add(1), receive.chunks + 1);
            }
            GetStep::Read(_) => {
                counters.bump(Counter::SingleCopyFallbacks);
                receive.is_getting = false;
                let cts = receive.cts(id, false);
                self.control(peer, &cts.encode());
                return None;
            }
            GetStep::Finished => {
                counters.bump(Counter::SingleCopies);
                self.end_receive(id, Ok(()));
            }
            GetStep::Cancelled => self.end_receive(id, Err(Interruption::Aborted)),
        }
        Some(step)
    }

    pub(super) fn end_receives_from_departed(&mut self) {
        for id in self.transfers.receives.table.ids_where(|peer| self.peers.table.is_gone(peer)) {
            self.end_receive(id, Err(Interruption::Gone));
        }
    }
}
