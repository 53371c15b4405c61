//! Sends, receives and pings that are under way, or done and not yet collected.

use std::ops::{Index, IndexMut};

use super::pattern::{Envelope, Pattern};
use crate::memory::{Memory, NoMemory, Node, Reserve, Reserved};
use crate::names::{Peer, Rank};
use crate::transfer::{Completions, Owner, Protocol};
use crate::wire::transfer::TransferId;

/// Names a request by its index and generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId(pub(super) u64);

impl RequestId {
    /// Of a send, and of a receive, for which there was not even a slot.
    pub const UNSTARTED_SEND: RequestId = RequestId(u64::MAX - 1);
    pub const UNSTARTED_RECEIVE: RequestId = RequestId(u64::MAX - 2);

    pub fn is_unstarted(self) -> bool {
        self == RequestId::UNSTARTED_SEND || self == RequestId::UNSTARTED_RECEIVE
    }

    pub fn owner(self) -> Owner {
        Owner { protocol: Protocol::Tagged, token: self.0 }
    }

    pub fn of(owner: Owner) -> RequestId {
        RequestId(owner.token)
    }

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
    ForeignClaim,
    /// With the peer of a send.
    TooMany(Option<Peer>),
    /// There is no memory for one more request. With the peer of a send.
    NoRoom(Option<Peer>, usize),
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
    /// No receive, but a message in the unexpected queue that is kept for one.
    Claimed(Node),
    /// A synchronous send to this core itself, whose message is in the unexpected queue.
    Unmatched(Envelope, Node),
    Pinging(Peer),
    Done(Outcome),
}

impl State {
    pub fn envelope(&self) -> Option<Envelope> {
        match *self {
            State::Queued(envelope, _)
            | State::Sending(envelope, _)
            | State::Unmatched(envelope, _)
            | State::Receiving(envelope, _) => Some(envelope),
            State::Posted(_) | State::Claimed(_) | State::Pinging(_) | State::Done(_) => None,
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
    /// The same with a deadline, which it must keep on borrowed memory even if its peer is stopped.
    StartedTimed,
    /// Its operation waits until it has ended.
    Blocking,
    /// The same with such a deadline.
    Timed,
}

impl Style {
    pub fn of_blocking(has_deadline: bool) -> Style {
        if has_deadline { Style::Timed } else { Style::Blocking }
    }

    pub fn of_borrowing(has_deadline: bool) -> Style {
        if has_deadline { Style::StartedTimed } else { Style::Started }
    }

    #[inline(always)]
    pub(super) fn is_blocking(self) -> bool {
        matches!(self, Style::Blocking | Style::Timed)
    }

    pub(super) fn is_timed(self) -> bool {
        matches!(self, Style::StartedTimed | Style::Timed)
    }
}

/// What a send may have besides its bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct SendOptions {
    /// Immediate data.
    pub data: Option<u64>,
    /// It ends only once it has been matched, however short it is.
    pub is_synchronous: bool,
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
    /// Set for a send that has not ended at once.
    pub is_synchronous: bool,
    /// The immediate data of its message, if that has any.
    has_data: bool,
    data: u64,
    /// Its place in the completion queue. A vacant slot has none.
    pub completion: Option<Node>,
    /// In a vacant slot, the next such.
    next_vacant: u32,
}

impl Request {
    #[inline]
    pub fn data(&self) -> Option<u64> {
        self.has_data.then_some(self.data)
    }

    #[inline]
    pub fn set_data(&mut self, data: Option<u64>) {
        (self.has_data, self.data) = (data.is_some(), data.unwrap_or(0));
    }

    #[inline(always)]
    pub fn end(&mut self, outcome: Outcome, completions: &mut Completions) {
        self.state = State::Done(outcome);
        completions.complete(self.completion);
    }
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
    /// How many there may be before the other tables need more room.
    limit: usize,
}

/// The slots beyond the limit, in which requests that are refused keep their memory and outcome.
const FOR_REFUSED: usize = 4096;
/// The slots that only a blocking operation gets.
const FOR_BLOCKING: usize = 2;

impl Requests {
    pub fn new() -> Requests {
        Requests { slots: Vec::new(), vacant: 0, taken: 0, made: 0, limit: 0 }
    }

    /// Makes room for so many requests, and returns the number of slots.
    pub fn reserve(&mut self, total: usize) -> Result<usize, NoMemory> {
        self.slots.reserve_total(total + FOR_REFUSED).map(|()| self.slots.capacity())
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// Whether a request can be made that is no blocking operation's.
    #[inline(always)]
    pub fn has_slot(&mut self) -> bool {
        (self.vacant as usize) < self.slots.len() || self.try_grow().is_ok()
    }

    #[cold]
    fn try_grow(&mut self) -> Reserved {
        self.slots.reserve_total(self.slots.len() + 1 + FOR_BLOCKING).map(|()| self.grow())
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
        (request.style, request.holder, request.has_data) = (style, Holder::Program, false);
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
            is_synchronous: false,
            has_data: false,
            data: 0,
            completion: None,
            next_vacant: self.slots.len() as u32 + 1,
        });
    }

    /// Whether there are more requests than the other tables have room for.
    #[inline(always)]
    pub fn is_beyond_limit(&self) -> bool {
        self.taken > self.limit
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
        self.states().filter(|(_, state)| !matches!(state, State::Done(_) | State::Claimed(_)))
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
