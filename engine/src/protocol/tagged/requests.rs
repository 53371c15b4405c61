//! Sends, receives and pings that are under way, or done and not yet collected.

use std::ops::{Index, IndexMut};

use super::data::{Data, Memory};
use super::matching::{Envelope, Pattern};
use crate::names::{Peer, Rank};
use crate::wire::frame::{RequestId, SlotHandle};

/// Why a request failed, in terms that the runtime turns into an `Error`.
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

/// A rendezvous whose bytes are flowing.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub envelope: Envelope,
    /// The request at the other end.
    pub other: RequestId,
    pub left: usize,
}

#[derive(Clone, Copy)]
pub(super) enum State {
    /// A send that waits its turn.
    Queued(Envelope),
    /// A send that waits to be matched.
    Announced(Envelope),
    Sending(Transfer),
    /// A send that has all left.
    Confirming(Envelope),
    /// A receive that waits for a message.
    Posted(Pattern),
    Receiving(Transfer),
    Pinging(Peer),
    Done(Outcome),
}

impl State {
    /// The peer that the request cannot finish without.
    pub fn peer(&self) -> Option<Peer> {
        match self {
            State::Queued(envelope)
            | State::Announced(envelope)
            | State::Confirming(envelope)
            | State::Sending(Transfer { envelope, .. })
            | State::Receiving(Transfer { envelope, .. }) => Some(envelope.peer),
            State::Posted(pattern) => pattern.source(),
            State::Pinging(peer) => Some(*peer),
            State::Done(_) => None,
        }
    }

    pub fn is_send(&self) -> bool {
        matches!(
            self,
            State::Queued(_) | State::Announced(_) | State::Sending(_) | State::Confirming(_)
        )
    }
}

pub(super) struct Request {
    id: RequestId,
    /// Counts up from one request to the next. Its low half is the generation in the id.
    pub number: u64,
    pub state: State,
    pub data: Data,
    /// Nobody will collect it.
    pub is_detached: bool,
    /// A network may be reading its memory, or a neighbour writing it. Whatever its state, it keeps
    /// that until this is cleared.
    pub is_exposed: bool,
    pub way: Way,
    /// In a vacant slot, the next such.
    next_vacant: u32,
}

/// How the bytes of a long send leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Undecided,
    Frames,
    /// So many have gone [ahead](super::ahead) of the reply.
    Ahead(u32),
    /// A neighbour takes them.
    Slot(SlotHandle),
    /// It has this entry among the sends that a network gathers, or that are timed.
    Gather(u32),
}

/// Beyond so many, a new one is refused, unless it is a send that ends at once. They take 200 MiB.
pub(crate) const MAX_REQUESTS: usize = 1 << 20;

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

    #[inline(always)]
    pub fn insert(&mut self, state: State, data: Data) -> usize {
        let (id, request) = self.occupy();
        // A vacant slot owns nothing.
        std::mem::forget(std::mem::replace(&mut request.data, data));
        request.state = state;
        id.slot()
    }

    /// Makes a request whose state and data are still to be set. Its memory need not be dropped.
    #[inline(always)]
    pub fn occupy(&mut self) -> (RequestId, &mut Request) {
        let slot = self.vacant;
        while slot as usize >= self.slots.len() {
            self.grow();
        }
        let request = &mut self.slots[slot as usize];
        (self.vacant, self.taken, self.made) = (request.next_vacant, self.taken + 1, self.made + 1);
        (request.id, request.number) = (RequestId(self.made << 32 | u64::from(slot)), self.made);
        (request.is_detached, request.is_exposed, request.way) = (false, false, Way::Undecided);
        (request.id, request)
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.push(Request {
            id: VACANT,
            number: 0,
            state: State::Done(Err(Failure::Cancelled)),
            data: Data::new(Memory::Lent, 0),
            is_detached: false,
            is_exposed: false,
            way: Way::Undecided,
            next_vacant: self.slots.len() as u32 + 1,
        });
    }

    #[inline(always)]
    pub fn are_too_many(&self) -> bool {
        self.taken > MAX_REQUESTS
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

    /// Like [`Requests::find`], for an id that came from `peer`, who can name only its own.
    #[inline]
    pub fn find_for(&self, peer: Peer, id: RequestId) -> Option<usize> {
        self.find(id).filter(|&slot| self[slot].state.peer() == Some(peer))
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
        &mut request.data.memory
    }

    /// Notes that nothing else uses a request's memory any more.
    pub fn cover(&mut self, slot: usize) {
        self[slot].is_exposed = false;
        if self[slot].is_detached && matches!(self[slot].state, State::Done(_)) {
            self.remove(slot);
        }
    }

    pub fn states(&self) -> impl Iterator<Item = (usize, &State)> {
        let taken = self.slots.iter().enumerate().filter(|(_, request)| request.id != VACANT);
        taken.map(|(slot, request)| (slot, &request.state))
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
