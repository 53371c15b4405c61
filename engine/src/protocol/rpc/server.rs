//! The serving side: the calls that are not answered the moment that they arrive.

use std::collections::{HashMap, VecDeque};

use super::Failure;
use super::lanes::{Bulk, Lanes};
use super::names::{PeerId, Procedure};
use super::spare::Spare;
use crate::counters::{Counter, Counters};
use crate::memory::Buffer;
use crate::names::Peer;
use crate::transport::shm::SendRings;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;

/// What an open call counts for besides its bytes, which bounds their number too.
const OVERHEAD: usize = 1024;
/// Checks after which a transfer that has not moved is given up: a whole peer time-out.
const PATIENCE: u32 = 9;
const SHORT: usize = 0;
const LONG: usize = 1;

/// Names a call that this core serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub(super) peer: PeerId,
    pub(super) id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// In the backlog, with its first bytes, for its handler to see those.
    Offered(usize),
    /// A request of this length is coming in.
    Receiving(usize),
    /// In the backlog, to be run.
    Ready,
    /// Its handler has been started.
    Running,
    /// A long reply waits to be accepted.
    Replying,
    /// So many bytes of it have gone.
    Sending(usize),
}

pub(super) struct Served {
    pub procedure: Procedure,
    pub is_one_way: bool,
    pub stage: Stage,
    pub bytes: Vec<u8>,
    /// In place of `bytes`: a buffer that is no vector, and how much of a request it has had.
    pub given: Option<(Buffer, usize)>,
    /// Its share of the memory for short calls, and of that for long ones.
    held: [usize; 2],
    /// Checks since its transfer last moved.
    standstill: u32,
}

impl Served {
    /// Takes the next bytes of a request of `len`, and returns how many it now has.
    pub fn append(&mut self, bytes: &[u8], len: usize) -> Option<usize> {
        let before = self.given.as_ref().map_or(self.bytes.len(), |&(_, filled)| filled);
        let after = Some(before + bytes.len()).filter(|&after| after <= len)?;
        match &mut self.given {
            Some((buffer, filled)) => {
                buffer[before..after].copy_from_slice(bytes);
                *filled = after;
            }
            None => self.bytes.extend_from_slice(bytes),
        }
        Some(after)
    }
}

pub(super) struct Server {
    pub open: HashMap<CallId, Served>,
    /// Those that wait for the program, oldest first. Any that have ended are skipped.
    pub backlog: VecDeque<CallId>,
    pub is_draining: bool,
    held: [usize; 2],
    memory: usize,
    pub spare: Spare,
    pub counters: Counters,
}

impl Server {
    pub fn new(memory: usize, counters: &Counters) -> Server {
        let ((open, backlog), spare) = (Default::default(), Spare::new(memory));
        Server {
            open,
            backlog,
            is_draining: false,
            held: [0; 2],
            memory,
            spare,
            counters: counters.clone(),
        }
    }

    /// Why a request cannot be taken, if it cannot. `len` is that of a long one, and otherwise 0.
    /// Short calls have room of their own, so that no long ones can shut them out.
    #[inline]
    pub fn refusal(&self, lanes: &Lanes, len: usize) -> Option<Failure> {
        // A cancelled call leaves its id in the backlog.
        let short = self.held[SHORT] + lanes.queued + self.backlog.len() * size_of::<CallId>();
        match len {
            _ if self.is_draining => Some(Failure::Draining),
            _ if len > self.memory => Some(Failure::TooLarge),
            _ if short > self.memory / 4 => Some(Failure::Overloaded),
            _ => (len > 0 && self.held[LONG] > self.memory - len).then_some(Failure::Overloaded),
        }
    }

    fn free(&mut self, held: [usize; 2]) {
        self.held = [self.held[SHORT] - held[SHORT], self.held[LONG] - held[LONG]];
    }

    /// Gives up the transfers that their callers have stopped moving, which would hold their
    /// memory for as long as such a caller is stopped.
    pub fn check(&mut self, lanes: &mut Lanes) {
        let mut stuck = Vec::new();
        for (&call, served) in &mut self.open {
            let is_moving =
                matches!(served.stage, Stage::Receiving(_) | Stage::Replying | Stage::Sending(_));
            served.standstill = if is_moving { served.standstill + 1 } else { 0 };
            stuck.extend((served.standstill >= PATIENCE).then_some(call));
        }
        stuck.into_iter().for_each(|call| self.fail(lanes, call, Failure::Aborted));
    }

    /// Opens a call, with a copy of `bytes`.
    pub fn keep(
        &mut self,
        call: CallId,
        (procedure, is_one_way): (Procedure, bool),
        stage: Stage,
        bytes: &[u8],
    ) {
        let mut copy = if bytes.is_empty() { Vec::new() } else { self.spare.short() };
        copy.reserve_exact(bytes.len());
        copy.extend_from_slice(bytes);
        let held =
            [OVERHEAD + copy.capacity(), if let Stage::Offered(len) = stage { len } else { 0 }];
        self.held = [self.held[SHORT] + held[SHORT], self.held[LONG] + held[LONG]];
        let served =
            Served { procedure, is_one_way, stage, bytes: copy, given: None, held, standstill: 0 };
        let twin = self.open.insert(call, served);
        self.free(twin.map_or([0; 2], |twin| twin.held));
        self.backlog.extend((stage != Stage::Running).then_some(call));
    }

    /// Returns the stage that the call was in, if it was open.
    pub fn close(&mut self, call: CallId) -> Option<(Stage, bool)> {
        let served = self.open.remove(&call)?;
        self.free(served.held);
        self.spare.put(served.bytes);
        Some((served.stage, served.is_one_way))
    }

    pub fn is_running(&self, call: CallId) -> bool {
        self.open.get(&call).is_some_and(|served| served.stage == Stage::Running)
    }

    /// Ends a call that is not open, or no longer.
    #[cold]
    pub fn refuse(&self, lanes: &mut Lanes, call: CallId, failure: Failure, has_run: bool) {
        if !has_run {
            self.counters.bump(Counter::CallsRefused);
        }
        let (kind, code) = failure.encode(has_run);
        lanes.answer(call.peer, call.id, Body::Failure { kind, code });
    }

    /// Ends a call, if it is open.
    pub fn fail(&mut self, lanes: &mut Lanes, call: CallId, failure: Failure) {
        if let Some((stage, _)) = self.close(call) {
            let has_run = matches!(stage, Stage::Running | Stage::Replying | Stage::Sending(_));
            self.refuse(lanes, call, failure, has_run);
        }
    }

    /// Answers a call that is running, and does nothing for any other.
    pub fn reply(
        &mut self,
        (lanes, outlets): (&mut Lanes, Option<&mut SendRings>),
        call: CallId,
        reply: Reply<'_>,
    ) {
        let Some(served) = self.open.get_mut(&call).filter(|served| served.stage == Stage::Running)
        else {
            return;
        };
        let bytes = match &reply {
            _ if served.is_one_way => &[][..],
            Reply::Borrowed(bytes) => bytes,
            Reply::Owned(buffer) => buffer,
        };
        if bytes.len() <= EAGER_MAX {
            if lanes.find(call.peer).is_ok() {
                lanes.send(outlets, call.peer.peer(), call.id, Body::Reply(bytes));
            }
            self.close(call);
            return;
        }
        let (len, others) = (bytes.len(), self.held[LONG] - served.held[LONG]);
        if others > 0 && others + len > self.memory {
            return self.fail(lanes, call, Failure::Overloaded);
        }
        served.bytes = match reply {
            Reply::Owned(buffer) => buffer
                .try_into_vec()
                .map_err(|other| served.given = Some((other, 0)))
                .unwrap_or_default(),
            Reply::Borrowed(bytes) => {
                let mut copy = self.spare.long(len);
                if copy.try_reserve_exact(len).is_err() {
                    return self.fail(lanes, call, Failure::Overloaded);
                }
                copy.extend_from_slice(bytes);
                copy
            }
        };
        (served.stage, served.held[LONG], self.held[LONG]) = (Stage::Replying, len, others + len);
        lanes.queue(call.peer.peer(), call.id, Body::ReplyOffer(len as u64));
    }

    /// Offers `send` the rest of a long reply, and returns how much of it that took.
    pub fn send_piece(
        &mut self,
        lanes: &mut Lanes,
        call: CallId,
        send: impl FnOnce(&[u8]) -> usize,
    ) -> Option<usize> {
        let served = self.open.get_mut(&call)?;
        let Stage::Sending(before) = served.stage else { return None };
        let bytes = served.given.as_ref().map_or(&served.bytes[..], |(buffer, _)| buffer);
        let (sent, len) = (before + send(&bytes[before..]), bytes.len());
        served.stage = Stage::Sending(sent);
        if sent > before {
            served.standstill = 0;
        }
        if sent == len {
            self.close(call);
            lanes.queue(call.peer.peer(), call.id, Body::Reply(&[]));
        }
        Some(sent - before)
    }

    /// For a call that is open, or was. `None` if the frame is impossible.
    pub fn on_frame(&mut self, lanes: &mut Lanes, call: CallId, body: Body<'_>) -> Option<()> {
        let Some(served) = self.open.get_mut(&call) else { return Some(()) };
        served.standstill = 0;
        match (body, served.stage) {
            (Body::Piece(bytes), Stage::Receiving(len)) => {
                if served.append(bytes, len)? == len {
                    served.stage = Stage::Ready;
                    self.backlog.push_back(call);
                }
            }
            (Body::ReplyAccept, Stage::Replying) => {
                served.stage = Stage::Sending(0);
                lanes.lanes[call.peer.peer()].bulk.push_back(Bulk::Reply(call.id));
                lanes.wake(call.peer.peer());
            }
            (Body::Cancel, _) => self.fail(lanes, call, Failure::Cancelled),
            _ => return None,
        }
        Some(())
    }

    /// A one-way call that has arrived whole still runs.
    pub fn on_departure(&mut self, peer: Peer) {
        let is_void = |call: &CallId, served: &Served| {
            call.peer.peer() == peer && !(served.is_one_way && served.stage == Stage::Ready)
        };
        let void: Vec<_> = self.open.extract_if(|call, served| is_void(call, served)).collect();
        void.into_iter().for_each(|(_, served)| self.free(served.held));
    }
}

/// The bytes of a reply. A long one that is owned is sent without a copy.
pub(super) enum Reply<'a> {
    Borrowed(&'a [u8]),
    /// It is only read.
    Owned(Buffer),
}
