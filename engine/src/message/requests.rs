//! Sends, receives and pings that are under way, or done and not yet collected.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::data::Data;
use super::matching::{Envelope, Pattern};
use crate::names::Peer;
use crate::wire::frame::{RequestId, Ticket};

/// Why a request failed, in terms that the runtime turns into an `Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Truncated { envelope: Envelope, capacity: usize },
    Cancelled,
    Aborted(Peer),
    Gone(Peer),
    OutOfMemory(usize),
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
    /// Counts up from one request to the next. Its low half is the generation in a [`RequestId`].
    pub number: u64,
    pub state: State,
    pub data: Data,
    /// Nobody will collect it.
    pub is_detached: bool,
    /// A device may be reading its memory, or a neighbour writing it. Whatever its state, it keeps
    /// that until this is cleared.
    pub is_exposed: bool,
    pub way: Way,
}

/// How the bytes of a long send leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Undecided,
    Frames,
    /// A neighbour takes them.
    Berth(Ticket),
    /// It has this entry among the sends that a device gathers, or that are timed.
    Gather(u32),
}

pub(super) struct Requests {
    slots: Slab<Request>,
    made: u64,
}

impl Requests {
    pub fn new(reserve: usize) -> Requests {
        Requests { slots: Slab::with_capacity(reserve), made: 0 }
    }

    #[inline]
    pub fn insert(&mut self, state: State, data: Data) -> usize {
        self.made += 1;
        self.slots.insert(Request {
            number: self.made,
            state,
            data,
            is_detached: false,
            is_exposed: false,
            way: Way::Undecided,
        })
    }

    #[inline]
    pub fn id(&self, slot: usize) -> RequestId {
        RequestId(self[slot].number << 32 | slot as u64)
    }

    /// The place of a request, unless it has been collected.
    #[inline]
    pub fn find(&self, id: RequestId) -> Option<usize> {
        let slot = id.0 as u32 as usize;
        (self.slots.get(slot)?.number as u32 == (id.0 >> 32) as u32).then_some(slot)
    }

    /// Like [`Requests::find`], for an id that came from `peer`, who can name only its own.
    #[inline]
    pub fn find_for(&self, peer: Peer, id: RequestId) -> Option<usize> {
        self.find(id).filter(|&slot| self[slot].state.peer() == Some(peer))
    }

    #[inline]
    pub fn remove(&mut self, slot: usize) -> Request {
        self.slots.remove(slot)
    }

    /// Notes that nothing else uses a request's memory any more.
    pub fn cover(&mut self, slot: usize) {
        self[slot].is_exposed = false;
        if self[slot].is_detached && matches!(self[slot].state, State::Done(_)) {
            self.remove(slot);
        }
    }

    pub fn states(&self) -> impl Iterator<Item = (usize, &State)> {
        self.slots.iter().map(|(slot, request)| (slot, &request.state))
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
