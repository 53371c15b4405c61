//! Sends, receives and pings that are under way, or done and not yet collected.

use std::ops::{Index, IndexMut};

use super::matching::{Envelope, Pattern};
use crate::memory::{Memory, Node};
use crate::names::{Peer, Rank};
use crate::protocol::MAX_REQUESTS;
use crate::wire::transfer::TransferId;

/// Names a request by its index and generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId(pub(super) u64);

impl RequestId {
    #[inline(always)]
    pub(super) fn slot(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Why a request failed, in terms that the worker turns into an `Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Truncated {
        envelope: Envelope,
        capacity: usize,
    },
    Cancelled,
    Aborted(Peer),
    Gone(Peer),
    OutOfMemory(usize),
    NoSuchRank(Rank),
    ListTooLong,
    /// With the peer of a send.
    TooMany(Option<Peer>),
}

pub(crate) type Outcome = Result<Envelope, Failure>;

/// In `Sending` and `Receiving`, the transfer layer has the request's memory.
#[derive(Clone, Copy)]
pub(super) enum State {
    /// A send that waits its turn, or for credit.
    Queued(Envelope, Node),
    Sending(Envelope, TransferId),
    /// A receive that waits for a message.
    Posted(Pattern),
    Receiving(Envelope, TransferId),
    Pinging(Peer),
    Done(Outcome),
}

impl State {
    pub fn envelope(&self) -> Option<Envelope> {
        match *self {
            State::Queued(envelope, _)
            | State::Sending(envelope, _)
            | State::Receiving(envelope, _) => Some(envelope),
            State::Posted(_) | State::Pinging(_) | State::Done(_) => None,
        }
    }

    /// The peer that the request cannot finish without.
    pub fn peer(&self) -> Option<Peer> {
        match self {
            State::Posted(pattern) => pattern.source(),
            State::Pinging(peer) => Some(*peer),
            other => other.envelope().map(|envelope| envelope.peer),
        }
    }

    pub fn is_send(&self) -> bool {
        matches!(self, State::Queued(..) | State::Sending(..))
    }
}

/// The kind of operation that a request is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Started,
    /// Its operation waits until it has ended.
    Blocking,
    /// The same with a deadline, which a sender that is stopped while it writes would make it miss.
    Timed,
}

/// Who learns how a request ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Program,
    /// Nobody collects it, but the next flush reports a failure.
    Flush,
    Nobody,
}

pub(super) struct Request {
    id: RequestId,
    /// Counts up from one request to the next. Its low half is the generation in the id.
    pub number: u64,
    pub state: State,
    pub memory: Memory,
    pub style: Style,
    pub holder: Holder,
    /// While the transfer layer has the memory, whether that is borrowed.
    pub is_borrowed: bool,
    /// In a vacant slot, the next such.
    next_vacant: u32,
}

/// The id in a vacant slot. It names another slot, so nothing is found by it.
const VACANT: RequestId = RequestId(u64::MAX);

/// A request is filled in and emptied where it lies: moving one costs as much as a message.
pub(super) struct Requests {
    slots: Vec<Request>,
    /// The head of the vacant slots' list, which ends with the first slot that is not made yet.
    vacant: u32,
    taken: usize,
    made: u64,
}

impl Requests {
    pub fn new(reserve: usize) -> Requests {
        Requests { slots: Vec::with_capacity(reserve), vacant: 0, taken: 0, made: 0 }
    }

    /// Makes a request whose state is still to be set. Its memory is empty.
    #[inline(always)]
    pub fn occupy(&mut self, style: Style) -> (RequestId, &mut Request) {
        let slot = self.vacant;
        while slot as usize >= self.slots.len() {
            self.grow();
        }
        let request = &mut self.slots[slot as usize];
        (self.vacant, self.taken, self.made) = (request.next_vacant, self.taken + 1, self.made + 1);
        (request.id, request.number) = (RequestId(self.made << 32 | u64::from(slot)), self.made);
        (request.style, request.holder) = (style, Holder::Program);
        (request.id, request)
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.push(Request {
            id: VACANT,
            number: 0,
            state: State::Done(Err(Failure::Cancelled)),
            memory: Memory::Empty,
            style: Style::Started,
            holder: Holder::Program,
            is_borrowed: false,
            next_vacant: self.slots.len() as u32 + 1,
        });
    }

    /// Whether a request is one too many. A blocking operation's never is.
    #[inline(always)]
    pub fn refuses(&self, slot: usize) -> bool {
        self.taken > MAX_REQUESTS && self[slot].style == Style::Started
    }

    #[inline]
    pub fn id(&self, slot: usize) -> RequestId {
        self[slot].id
    }

    /// The place of a request, unless it has been collected.
    #[inline]
    pub fn find(&self, id: RequestId) -> Option<usize> {
        (self.slots.get(id.slot())?.id == id).then_some(id.slot())
    }

    pub fn remove(&mut self, slot: usize) -> Memory {
        std::mem::take(self.vacate(slot))
    }

    /// The caller takes what the memory owns.
    #[inline(always)]
    pub fn vacate(&mut self, slot: usize) -> &mut Memory {
        let request = &mut self.slots[slot];
        (request.id, request.next_vacant) = (VACANT, self.vacant);
        (self.vacant, self.taken) = (slot as u32, self.taken - 1);
        &mut request.memory
    }

    fn states(&self) -> impl Iterator<Item = (usize, &State)> {
        let taken = self.slots.iter().enumerate().filter(|(_, request)| request.id != VACANT);
        taken.map(|(slot, request)| (slot, &request.state))
    }

    /// Those that have not ended.
    pub fn open(&self) -> impl Iterator<Item = (usize, &State)> {
        self.states().filter(|(_, state)| !matches!(state, State::Done(_)))
    }

    pub fn slots_where(&self, test: impl Fn(&State) -> bool) -> Vec<usize> {
        self.states().filter(|(_, state)| test(state)).map(|(slot, _)| slot).collect()
    }
}

impl Index<usize> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, slot: usize) -> &Request {
        &self.slots[slot]
    }
}

impl IndexMut<usize> for Requests {
    #[inline]
    fn index_mut(&mut self, slot: usize) -> &mut Request {
        &mut self.slots[slot]
    }
}
