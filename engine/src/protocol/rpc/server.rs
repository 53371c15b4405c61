//! The serving side: the calls that are not answered the moment that they arrive.

use std::collections::{HashMap, VecDeque};

use slab::Slab;

use super::admission::{Admission, Held, Need};
use super::caller::Caller;
use super::lanes::{Lanes, Token};
use super::names::{PeerId, Procedure};
use super::spare::Spare;
use crate::counters::{Counter, Counters};
use crate::error::Failure;
use crate::memory::{Buffer, Memory, NoMemory, Node, Reserve, Reserved, room_for};
use crate::names::PerPeer;
use crate::time::Time;
use crate::transfer::{Channel, Ended, Mode, Protocol, Sink, Source, Transfers};
use crate::transport::Urgency;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;
use crate::wire::transfer::{Rts, TransferId};

/// What an open call counts for besides its bytes, which bounds their number too.
const OVERHEAD: usize = 1024;
/// Checks after which a transfer whose peer has not moved is given up: a whole peer time-out.
const MAX_STALLED_CHECKS: u32 = 9;

/// Names a call that this core serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub(super) peer: PeerId,
    pub(super) id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerStage {
    /// In the backlog or waiting for room, with its first bytes for its handler to see.
    RtsReceived(Rts),
    /// With the transfer's key.
    Receiving(TransferId, usize),
    /// In the backlog or waiting for room, to be run.
    Ready,
    /// Its handler has been started.
    Running,
    /// The RTS of a long reply has left, which is the call's last frame.
    Replying(TransferId, usize),
}

/// Memory of the caller's that a handler may read, or else write. See
/// [`Context::read_bulk`](super::Context::read_bulk).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bulk {
    /// Its length in bytes.
    pub len: usize,
    /// Whether it is there to be written. If not, it is there to be read.
    pub is_writable: bool,
}

/// What a request has asked for.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub procedure: Procedure,
    pub is_one_way: bool,
    /// On this core's clock.
    pub deadline: Time,
    pub bulk: Option<Bulk>,
}

pub(super) struct Served {
    pub asked: Asked,
    pub stage: ServerStage,
    /// The request or its first bytes, until its handler has it.
    pub memory: Memory,
    /// Its place among the calls that wait for room.
    waiting: Option<Node>,
    /// This core's call that moves a part of its bulk.
    pub part: Option<u64>,
    /// Its share of the memory for open calls, and of that for long requests and replies.
    short: usize,
    held: Held,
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
    /// What the open calls count for, and how many each peer has.
    short: usize,
    open_of: PerPeer<u32>,
    memory: usize,
    pub admission: Admission,
    /// Parts whose calls have ended, and which are to be given up.
    pub needless_parts: Vec<u64>,
    pub spare: Spare,
    pub counters: Counters,
}

/// The bytes of a reply. A long one that is owned is sent without a copy.
pub(super) enum Reply<'a> {
    Borrowed(&'a [u8]),
    Owned(Buffer),
    /// It is only read, and the program keeps it, so it takes none of the memory for calls.
    Shared(Buffer),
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
            short: 0,
            open_of: PerPeer::default(),
            admission: Admission::new(memory),
            needless_parts: Vec::new(),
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
            self.admission.reserve(total)?;
            self.open.try_reserve(Server::STEP).map_err(|_| NoMemory(0))?;
            room_for(Server::STEP * EAGER_MAX)?;
            self.reserved = total;
        }
        Ok(())
    }

    /// Whether the open calls take less than their quarter of the memory.
    #[inline(always)]
    fn is_within_limit(&self, transfers: &Transfers) -> bool {
        // A cancelled call leaves its id in the backlog.
        self.short + transfers.queued_bytes() + self.backlog.len() * size_of::<CallId>()
            <= self.memory / 4
    }

    /// Whether a short request may run where it lies, if nothing waits ahead of it.
    #[inline(always)]
    pub fn takes_at_once(&self, transfers: &Transfers, call: CallId) -> bool {
        self.has_room()
            && !self.is_draining
            && self.admission.is_open()
            && !self.open.contains_key(&call)
            && self.is_within_limit(transfers)
    }

    /// Opens a call whose request or RTS has come, unless it has to be refused. Beyond the limit, that
    /// is only one whose caller has another call here, so nobody is shut out by others.
    pub fn take(
        &mut self,
        (lanes, channel): (&mut Lanes, &mut Channel<'_>),
        (call, asked): (CallId, Asked),
        rts: Option<Rts>,
        bytes: &[u8],
    ) {
        let peer = call.peer.peer();
        let is_alone = *self.open_of.entry(peer) == 0
            && channel.transfers.queued_bytes_for(peer) == 0
            && self.backlog.len() <= 2 * self.reserved;
        let failure = match rts {
            _ if self.is_draining => Failure::Draining,
            Some(rts) if rts.len > self.memory => Failure::TooLarge,
            _ if !(is_alone || self.is_within_limit(channel.transfers)) => {
                return self.refuse_at_limit(lanes, channel, call);
            }
            _ if self.make_room(channel.transfers).is_err() => Failure::Overloaded,
            _ => {
                return self.keep(
                    call,
                    asked,
                    rts.map_or(ServerStage::Ready, ServerStage::RtsReceived),
                    bytes,
                );
            }
        };
        self.refuse(lanes, channel, call, failure, false);
    }

    /// Has a call wait for its turn.
    pub fn enqueue(&mut self, call: CallId, need: Need) {
        if let Some(served) = self.open.get_mut(&call) {
            served.waiting = Some(self.admission.enqueue(call, need));
        }
    }

    /// A call that has waited, and has room now.
    pub fn next_admitted(&mut self) -> Option<CallId> {
        let call = self.admission.is_due.then(|| self.admission.next())??;
        self.admission.dequeue(self.open.get_mut(&call)?.waiting.take()?);
        Some(call)
    }

    /// The next call of the backlog that is there for its handler or for a turn.
    pub fn next_in_backlog(&mut self) -> Option<CallId> {
        // A caller that uses an id again after cancelling has it in the backlog twice.
        let waits = |served: &Served| {
            matches!(served.stage, ServerStage::RtsReceived(_) | ServerStage::Ready)
                && served.waiting.is_none()
        };
        std::iter::from_fn(|| self.backlog.pop_front())
            .find(|call| self.open.get(call).is_some_and(waits))
    }

    /// Gives up the transfers whose callers have stopped, which would hold their memory for as long
    /// as such a caller is stopped.
    pub fn check(&mut self, caller: &Caller, lanes: &mut Lanes, channel: &mut Channel<'_>) {
        let mut stuck = Vec::new();
        for (&call, served) in &mut self.open {
            let transfer = match served.stage {
                ServerStage::Receiving(..) => Some(None),
                ServerStage::Replying(send, _) => Some(Some(send)),
                _ => served.part.and_then(|part| caller.send_of(part)),
            };
            let moved = channel.transfers.progress_mark(
                channel.peers,
                call.peer.peer(),
                transfer.flatten(),
            );
            let is_still = transfer.is_some() && moved == served.moved;
            (served.stalled_checks, served.moved) =
                (if is_still { served.stalled_checks + 1 } else { 0 }, moved);
            stuck.extend((served.stalled_checks >= MAX_STALLED_CHECKS).then_some(call));
        }
        stuck.into_iter().for_each(|call| self.fail(lanes, channel, call, Failure::Aborted));
        for call in self.admission.check(MAX_STALLED_CHECKS) {
            self.close(channel, call);
            self.refuse_at_limit(lanes, channel, call);
        }
    }

    /// Opens a call that is not open, with a copy of `bytes`.
    pub fn keep(&mut self, call: CallId, asked: Asked, stage: ServerStage, bytes: &[u8]) {
        let mut copy = if bytes.is_empty() { Vec::new() } else { self.spare.short() };
        copy.reserve_exact(bytes.len());
        copy.extend_from_slice(bytes);
        let short = OVERHEAD + copy.capacity();
        self.short += short;
        *self.open_of.entry(call.peer.peer()) += 1;
        let served = Served {
            asked,
            stage,
            memory: Memory::Vector(copy),
            waiting: None,
            part: None,
            short,
            held: Held::default(),
            stalled_checks: 0,
            moved: 0,
        };
        self.open.insert(call, served);
        self.backlog.extend((stage != ServerStage::Running).then_some(call));
    }

    /// Returns the stage that the call was in, if it was open.
    pub fn close(&mut self, channel: &mut Channel<'_>, call: CallId) -> Option<ServerStage> {
        let Served { stage, memory, waiting, part, short, mut held, .. } =
            self.open.remove(&call)?;
        self.short -= short;
        self.open_of[call.peer.peer()] -= 1;
        self.admission.hold(call.peer.peer(), &mut held, Held::default());
        waiting.into_iter().for_each(|node| self.admission.dequeue(node));
        self.needless_parts.extend(part);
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
        answer(lanes, channel, call, failure.answer(has_run), Urgency::Later);
    }

    #[cold]
    fn refuse_at_limit(&self, lanes: &mut Lanes, channel: &mut Channel<'_>, call: CallId) {
        self.counters.bump(Counter::CallsRefused);
        answer(lanes, channel, call, Failure::at_limit(), Urgency::Later);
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

    /// Counts the reply of a call whose handler has only queued it, or stops that.
    pub fn expect_reply(&mut self, call: CallId, is_queued: bool) {
        if let Some(served) = self.open.get_mut(&call) {
            let reply = self.admission.expected_reply(served.asked.procedure, is_queued);
            let held = Held { reply, ..served.held };
            self.admission.hold(call.peer.peer(), &mut served.held, held);
        }
    }

    /// Asks for the bytes of a long request, for which there is this memory.
    pub fn accept(&mut self, channel: &mut Channel<'_>, call: CallId, rts: Rts, memory: Memory) {
        let Some(served) = self.open.get_mut(&call) else { return };
        let transfer_key = self.transfer_keys.insert(Some(call));
        let held = Held { request: rts.len, arriving: rts.len, reply: 0 };
        self.admission.hold(call.peer.peer(), &mut served.held, held);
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
                let held = Held { arriving: 0, ..served.held };
                self.admission.hold(call.peer.peer(), &mut served.held, held);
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
            _ if served.asked.is_one_way => &[][..],
            Reply::Borrowed(bytes) => bytes,
            Reply::Owned(buffer) | Reply::Shared(buffer) => buffer,
        };
        if bytes.len() <= EAGER_MAX && served.held.request == 0 && served.asked.bulk.is_none() {
            channel.transfers.note_call_served();
        }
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
        let len = bytes.len();
        let held =
            Held { reply: if let Reply::Shared(_) = reply { 0 } else { len }, ..Held::default() };
        let mut memory = match reply {
            Reply::Owned(buffer) | Reply::Shared(buffer) => Memory::of(buffer),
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
            served.stage = ServerStage::Replying(send, transfer_key);
            self.admission.hold(call.peer.peer(), &mut served.held, held);
            if held.reply > 0 {
                self.admission.note_long_reply(served.asked.procedure, len);
            }
            answer(lanes, channel, call, Body::ReplyRts(rts), urgency);
        }
    }

    /// Ends the calls of peers that have gone. A one-way call that has arrived whole still runs.
    pub fn on_departures(&mut self, channel: &mut Channel<'_>) {
        let is_void = |(call, served): &(&CallId, &Served)| {
            channel.peers.table.is_gone(call.peer.peer())
                && !(served.asked.is_one_way && served.stage == ServerStage::Ready)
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
