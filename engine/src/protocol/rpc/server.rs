//! The serving side: the calls that are not answered the moment that they arrive.

use std::collections::{HashMap, VecDeque};

use slab::Slab;

use super::lanes::{Lanes, Token};
use super::names::{PeerId, Procedure};
use super::spare::Spare;
use crate::counters::{Counter, Counters};
use crate::error::Failure;
use crate::memory::{Buffer, Memory, NoMemory, Reserve, Reserved, room_for};
use crate::transfer::{Channel, Ended, Mode, Protocol, Sink, Source, Transfers};
use crate::transport::Urgency;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;
use crate::wire::transfer::{Rts, TransferId};

/// What an open call counts for besides its bytes, which bounds their number too.
const OVERHEAD: usize = 1024;
/// Checks after which a transfer whose peer has not moved is given up: a whole peer time-out.
const MAX_STALLED_CHECKS: u32 = 9;

const SHORT: usize = 0;
const LONG: usize = 1;

/// Names a call that this core serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub(super) peer: PeerId,
    pub(super) id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerStage {
    /// In the backlog, with its first bytes, for its handler to see those.
    RtsReceived(Rts),
    /// With the transfer's key.
    Receiving(TransferId, usize),
    /// In the backlog, to be run.
    Ready,
    /// Its handler has been started.
    Running,
    /// The RTS of a long reply has left, which is the call's last frame.
    Replying(TransferId, usize),
}

pub(super) struct Served {
    pub procedure: Procedure,
    pub is_one_way: bool,
    pub stage: ServerStage,
    /// The request or its first bytes, while it is in the backlog.
    pub memory: Memory,
    /// Its share of the memory for short calls, and of that for long ones.
    held: [usize; 2],
    /// Checks since a transfer with its peer last moved, and how far those had got.
    stalled_checks: u32,
    moved: u64,
}

pub(super) struct Server {
    pub open: HashMap<CallId, Served>,
    /// Those that wait for the program, oldest first. Any that have ended are skipped.
    pub backlog: VecDeque<CallId>,
    /// The call of each transfer that has not ended, unless the call has.
    transfer_keys: Slab<Option<CallId>>,
    pub is_draining: bool,
    /// The open calls that there is memory for.
    reserved: usize,
    held: [usize; 2],
    memory: usize,
    pub spare: Spare,
    pub counters: Counters,
}

/// The bytes of a reply. A long one that is owned is sent without a copy.
pub(super) enum Reply<'a> {
    Borrowed(&'a [u8]),
    /// It is only read.
    Owned(Buffer),
}

impl Server {
    /// Memory is checked for so many more calls at a time. Each makes small allocations.
    const STEP: usize = 128;

    pub fn new(memory: usize, counters: &Counters) -> Server {
        let ((open, backlog, transfer_keys), spare) = (Default::default(), Spare::new(memory));
        Server {
            open,
            backlog,
            transfer_keys,
            is_draining: false,
            reserved: Server::STEP,
            held: [0; 2],
            memory,
            spare,
            counters: counters.clone(),
        }
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.open.len() < self.reserved
    }

    /// Makes room for one more open call, and for its transfer.
    pub fn make_room(&mut self, transfers: &mut Transfers) -> Reserved {
        self.backlog.reserve_total(self.backlog.len() + 1)?;
        if !self.has_room() {
            let total = self.reserved + Server::STEP;
            transfers.reserve(Protocol::Rpc, 2 * total)?;
            self.transfer_keys.reserve_total(total)?;
            self.open.try_reserve(Server::STEP).map_err(|_| NoMemory(0))?;
            room_for(Server::STEP * EAGER_MAX)?;
            self.reserved = total;
        }
        Ok(())
    }

    /// Why a request cannot be taken, if it cannot. `len` is that of a long one, and otherwise 0.
    /// Short calls have room of their own, so that no long ones can shut them out.
    #[inline]
    pub fn refusal(&self, transfers: &Transfers, len: usize) -> Option<Failure> {
        // A cancelled call leaves its id in the backlog.
        let short =
            self.held[SHORT] + transfers.queued_bytes() + self.backlog.len() * size_of::<CallId>();
        match len {
            _ if self.is_draining => Some(Failure::Draining),
            _ if len > self.memory => Some(Failure::TooLarge),
            _ if short > self.memory / 4 => Some(Failure::Overloaded),
            _ => (len > 0 && self.held[LONG] > self.memory - len).then_some(Failure::Overloaded),
        }
    }

    /// Gives up the transfers whose callers have stopped, which would hold their memory for as long
    /// as such a caller is stopped.
    pub fn check(&mut self, lanes: &mut Lanes, channel: &mut Channel<'_>) {
        let mut stuck = Vec::new();
        for (&call, served) in &mut self.open {
            let moved = channel.transfers.progress_mark(channel.peers, call.peer.peer(), None);
            let is_still =
                matches!(served.stage, ServerStage::Receiving(..) | ServerStage::Replying(..))
                    && moved == served.moved;
            (served.stalled_checks, served.moved) =
                (if is_still { served.stalled_checks + 1 } else { 0 }, moved);
            stuck.extend((served.stalled_checks >= MAX_STALLED_CHECKS).then_some(call));
        }
        stuck.into_iter().for_each(|call| self.fail(lanes, channel, call, Failure::Aborted));
    }

    /// Opens a call that is not open, with a copy of `bytes`.
    pub fn keep(
        &mut self,
        call: CallId,
        (procedure, is_one_way): (Procedure, bool),
        stage: ServerStage,
        bytes: &[u8],
    ) {
        let mut copy = if bytes.is_empty() { Vec::new() } else { self.spare.short() };
        copy.reserve_exact(bytes.len());
        copy.extend_from_slice(bytes);
        let held = [
            OVERHEAD + copy.capacity(),
            if let ServerStage::RtsReceived(rts) = stage { rts.len } else { 0 },
        ];
        self.held = [self.held[SHORT] + held[SHORT], self.held[LONG] + held[LONG]];
        self.open.insert(
            call,
            Served {
                procedure,
                is_one_way,
                stage,
                memory: Memory::Vector(copy),
                held,
                stalled_checks: 0,
                moved: 0,
            },
        );
        self.backlog.extend((stage != ServerStage::Running).then_some(call));
    }

    /// Returns the stage that the call was in, if it was open.
    pub fn close(&mut self, channel: &mut Channel<'_>, call: CallId) -> Option<ServerStage> {
        let Served { stage, memory, held, .. } = self.open.remove(&call)?;
        self.held = [self.held[SHORT] - held[SHORT], self.held[LONG] - held[LONG]];
        self.spare.put(memory.into_vector());
        if let ServerStage::Receiving(_, transfer_key) | ServerStage::Replying(_, transfer_key) =
            stage
        {
            self.transfer_keys.get_mut(transfer_key).and_then(Option::take);
        }
        match stage {
            // The call's failure tells the caller.
            ServerStage::Receiving(receive, _) => channel.cancel_receive(receive, None),
            ServerStage::Replying(send, _) => channel.cancel_send(send),
            _ => {}
        }
        Some(stage)
    }

    pub fn is_running(&self, call: CallId) -> bool {
        self.open.get(&call).is_some_and(|served| served.stage == ServerStage::Running)
    }

    /// Ends a call that is not open, or no longer.
    #[cold]
    pub fn refuse(
        &self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        call: CallId,
        failure: Failure,
        has_run: bool,
    ) {
        self.counters.add(Counter::CallsRefused, (!has_run).into());
        let (kind, code) = failure.encode(has_run);
        answer(lanes, channel, call, Body::Failure { kind, code }, Urgency::Later);
    }

    /// Ends a call, if it is open.
    pub fn fail(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        call: CallId,
        failure: Failure,
    ) {
        match self.close(channel, call) {
            None | Some(ServerStage::Replying(..)) => {}
            Some(stage) => {
                self.refuse(lanes, channel, call, failure, stage == ServerStage::Running)
            }
        }
    }

    /// Asks for the bytes of a long request, for which there is this memory.
    pub fn accept(&mut self, channel: &mut Channel<'_>, call: CallId, rts: Rts, memory: Memory) {
        let Some(served) = self.open.get_mut(&call) else { return };
        let transfer_key = self.transfer_keys.insert(Some(call));
        let sink = Sink::streamed(Token::Server(transfer_key).owner(), memory, None);
        served.stage =
            ServerStage::Receiving(channel.accept(call.peer.peer(), rts, sink), transfer_key);
    }

    pub fn on_transfer_ended(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        transfer_key: usize,
        Ended { result, memory, .. }: Ended,
    ) {
        let found = self
            .transfer_keys
            .remove(transfer_key)
            .and_then(|call| Some((call, self.open.get_mut(&call)?)));
        let Some((call, served)) = found else { return self.spare.put(memory.into_vector()) };
        served.memory = memory;
        match (served.stage, result) {
            (ServerStage::Receiving(..), Ok(())) => {
                served.stage = ServerStage::Ready;
                self.backlog.push_back(call);
            }
            _ => self.fail(lanes, channel, call, Failure::Cancelled),
        }
    }

    /// Answers a call that is running, and does nothing for any other.
    pub fn reply(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        call: CallId,
        reply: Reply<'_>,
        urgency: Urgency,
    ) {
        let Some(served) =
            self.open.get_mut(&call).filter(|served| served.stage == ServerStage::Running)
        else {
            return;
        };
        let bytes = match &reply {
            _ if served.is_one_way => &[][..],
            Reply::Borrowed(bytes) => bytes,
            Reply::Owned(buffer) => buffer,
        };
        if bytes.len() <= EAGER_MAX || channel.peers.table.is_gone(call.peer.peer()) {
            answer(
                lanes,
                channel,
                call,
                Body::Reply(&bytes[..bytes.len().min(EAGER_MAX)]),
                urgency,
            );
            self.close(channel, call);
            return;
        }
        let (len, others) = (bytes.len(), self.held[LONG] - served.held[LONG]);
        if others > 0 && others + len > self.memory {
            return self.fail(lanes, channel, call, Failure::Overloaded);
        }
        let mut memory = match reply {
            Reply::Owned(buffer) => buffer.try_into_vec().map_or_else(Memory::One, Memory::Vector),
            Reply::Borrowed(bytes) => {
                let mut copy = self.spare.long(len);
                if copy.try_reserve_exact(len).is_err() {
                    return self.fail(lanes, channel, call, Failure::Overloaded);
                }
                copy.extend_from_slice(bytes);
                Memory::Vector(copy)
            }
        };
        let (transfer_key, mut rts) = (self.transfer_keys.insert(Some(call)), None);
        let source = Source {
            owner: Token::Server(transfer_key).owner(),
            memory: &mut memory,
            len,
            mode: Mode::OnRequest,
            grain: 1,
        };
        // The RTS is an answer like any other, and is copied aside if there is no room for it.
        let send = channel
            .start_rendezvous(call.peer.peer(), source, |_, made| rts.replace(made).is_none());
        if let Some((send, rts)) = send.zip(rts) {
            (served.stage, served.held[LONG], self.held[LONG]) =
                (ServerStage::Replying(send, transfer_key), len, others + len);
            answer(lanes, channel, call, Body::ReplyRts(rts), urgency);
        }
    }

    /// Ends the calls of peers that have gone. A one-way call that has arrived whole still runs.
    pub fn on_departures(&mut self, channel: &mut Channel<'_>) {
        let is_void = |(call, served): &(&CallId, &Served)| {
            channel.peers.table.is_gone(call.peer.peer())
                && !(served.is_one_way && served.stage == ServerStage::Ready)
        };
        let void = Vec::from_iter(self.open.iter().filter(is_void).map(|(&call, _)| call));
        void.into_iter().for_each(|call| _ = self.close(channel, call));
    }
}

/// Sends a call's last frame, unless its peer has gone. A one-way call can outlive its caller.
#[inline(always)]
pub(super) fn answer(
    lanes: &mut Lanes,
    channel: &mut Channel<'_>,
    call: CallId,
    body: Body<'_>,
    urgency: Urgency,
) {
    if lanes.find(call.peer).is_ok() {
        channel.reply(call.peer.peer(), &body.encode(call.id), urgency);
    }
}
