//! The receiver's part in the single copy from a neighbour.
//!
//! Whatever goes wrong with it, the message is asked for again through the ring.

use std::collections::VecDeque;
use std::sync::Arc;

use super::inbound::{Around, verdict};
use super::requests::{Failure, Requests, State, Transfer};
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::transport::shm::{Cut, Neighbour, Step};
use crate::transport::{Route, Transport};
use crate::wire::frame::{Control, Place, RequestId, SlotHandle};

/// Chunks in a row, after which a message lets the next have a turn.
const STINT: u32 = 8;

struct Pull {
    receive: RequestId,
    peer: Peer,
    neighbour: Arc<Neighbour>,
    ticket: SlotHandle,
    source: Place,
    is_exposed: bool,
    /// It only waits to be sure that the sender is not writing.
    is_over: bool,
    chunks: u32,
}

pub(super) struct Pulls {
    /// Receives that have been matched in this turn, or since the last.
    matched: Vec<(RequestId, SlotHandle)>,
    active: VecDeque<Pull>,
    counters: Counters,
}

fn receiving(requests: &Requests, id: RequestId) -> Option<(usize, Transfer)> {
    let slot = requests.find(id)?;
    if let State::Receiving(transfer) = requests[slot].state {
        Some((slot, transfer))
    } else {
        None
    }
}

impl Pulls {
    pub fn new(reserve: usize, counters: Counters) -> Pulls {
        Pulls {
            matched: Vec::with_capacity(reserve),
            active: VecDeque::with_capacity(reserve),
            counters,
        }
    }

    pub fn add(&mut self, receive: RequestId, ticket: SlotHandle) {
        self.matched.push((receive, ticket));
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.matched.is_empty() && self.active.is_empty()
    }

    /// Copies at most a chunk. New ones start after that, so that their senders hear of them before
    /// this core is busy again. Returns how much there was to do.
    #[inline(never)]
    pub fn advance(&mut self, peers: &mut Transport, around: &mut Around<'_, '_, '_>) -> usize {
        let (mut work, mut at, mut has_copied) = (self.matched.len(), 0, false);
        while let Some(pull) = self.active.get_mut(at).filter(|_| !has_copied) {
            has_copied = !pull.is_over && pull.copy(around, &self.counters);
            if pull.is_over && (pull.leave() || peers.table.route(pull.peer) == Route::Gone) {
                pull.cover(around.requests);
                self.active.remove(at);
                work += 1;
            } else if has_copied && pull.chunks.is_multiple_of(STINT) {
                self.active.rotate_left(at + 1);
            } else {
                at += 1;
            }
        }
        for (receive, ticket) in self.matched.drain(..) {
            let Some((slot, transfer)) = receiving(around.requests, receive) else { continue };
            let pull = Pull::start(peers, around, (slot, transfer), ticket);
            if pull.is_none() {
                fall_back(around, receive, transfer, &self.counters);
            }
            self.active.extend(pull);
        }
        work + usize::from(has_copied)
    }

    /// Memory that a neighbour may still be writing is never freed.
    pub fn abandon(&mut self, requests: &mut Requests) {
        for pull in self.active.drain(..).filter(|pull| !pull.leave()) {
            if let Some(slot) = requests.find(pull.receive) {
                std::mem::forget(std::mem::take(&mut requests[slot].data.memory));
            }
        }
    }
}

fn fall_back(
    around: &mut Around<'_, '_, '_>,
    receive: RequestId,
    transfer: Transfer,
    counters: &Counters,
) {
    counters.bump(Counter::SingleCopyFallbacks);
    let (send, len) = (transfer.other, transfer.left as u64);
    let reply = Control::Reply { send, receive, len, takes_ahead: false };
    around.outbound.control(transfer.envelope.peer, reply);
}

impl Pull {
    fn start(
        peers: &mut Transport,
        around: &mut Around<'_, '_, '_>,
        (slot, transfer): (usize, Transfer),
        ticket: SlotHandle,
    ) -> Option<Pull> {
        let (local, peer, len) = (peers.local.as_mut()?, transfer.envelope.peer, transfer.left);
        let neighbour = local.neighbour(peer)?.clone();
        let source = Some(neighbour.berth(ticket).source())
            .filter(|&source| neighbour.reaches(source, len))?;
        let (receive, request) = (around.requests.id(slot), &mut around.requests[slot]);
        let may_be_written = request.data.may_be_written;
        let room = request.data.target(around.lent, len)?;
        let mut target =
            if may_be_written { local.place_for(peer, room) } else { Place::default() };
        if !crate::sys::pins_survive_forks() {
            target.address = 0;
        }
        let is_exposed = target != Place::default();
        request.is_exposed = is_exposed;
        neighbour.count_target(is_exposed.into());
        around.outbound.control(
            peer,
            Control::Share { send: transfer.other, receive, len: len as u64, target },
        );
        Some(Pull {
            receive,
            peer,
            neighbour,
            ticket,
            source,
            is_exposed,
            is_over: false,
            chunks: 0,
        })
    }

    /// Returns whether it has copied a chunk.
    fn copy(&mut self, around: &mut Around<'_, '_, '_>, counters: &Counters) -> bool {
        let Some((slot, transfer)) = receiving(around.requests, self.receive) else {
            self.is_over = true;
            return false;
        };
        let request = &mut around.requests[slot];
        request.state =
            State::Done(match self.neighbour.berth(self.ticket).step(Cut::of(transfer.left)) {
                Step::Wait => return false,
                Step::Read(chunk) => {
                    let (room, at) = (request.data.target(around.lent, transfer.left), chunk.start);
                    self.is_over = !room
                        .is_some_and(|room| self.neighbour.read(self.source, at, &mut room[chunk]));
                    if self.is_over {
                        fall_back(around, self.receive, transfer, counters);
                    }
                    around.outbound.on_data_received(self.peer);
                    self.chunks += 1;
                    return true;
                }
                Step::Finished => {
                    counters.bump(Counter::SingleCopies);
                    around.outbound.control(self.peer, Control::Confirm { send: transfer.other });
                    verdict(transfer.envelope, &request.data)
                }
                Step::Cancelled => Err(Failure::Aborted(self.peer)),
            });
        self.is_over = true;
        false
    }

    /// False for as long as the sender may still be writing.
    fn leave(&self) -> bool {
        !self.is_exposed || self.neighbour.berth(self.ticket).leave()
    }

    fn cover(&self, requests: &mut Requests) {
        if let Some(slot) = requests.find(self.receive).filter(|_| self.is_exposed) {
            self.neighbour.count_target(-1);
            requests.cover(slot);
        }
    }
}
