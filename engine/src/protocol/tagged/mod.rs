//! Tagged messages.
//!
//! A message of up to 8 KiB travels in one eager frame, against credit. Any other waits at its
//! sender behind an RTS, until a receive matches it and the transfer layer moves its bytes.

mod demand;
mod ending;
mod losses;
mod matching;
mod own;
mod pattern;
mod receive;
mod requests;
mod send;
mod unexpected;

pub(crate) use pattern::{Envelope, Pattern, Senders};
pub(crate) use requests::{Failure, Outcome, RequestId, SendOptions, Style};

use self::demand::Demand;
use self::losses::Losses;
use self::matching::Posted;
use self::requests::{Requests, State};
use self::unexpected::Unexpected;
use crate::counters::Counters;
use crate::memory::{Memory, NoMemory, Node, Reserved};
use crate::names::{Peer, PerPeer};
use crate::protocol::MAX_REQUESTS;
use crate::time::Time;
use crate::transfer::{Channel, Protocol, SendStage, Transfers};
use crate::transport::Flow;
use crate::wire::CloseReason;
use crate::wire::frame::Frame;
use crate::wire::tagged::{Body, Label};
use crate::wire::transfer::TransferId;

/// What a request is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    Message(Senders),
    /// A receive on this very core.
    OwnReceive,
    /// Its turn to be sent, or the answer to a ping.
    Room,
    /// A receive at this peer.
    Match(Peer),
    /// The rest of a matched message, or its FIN.
    Bytes(Peer),
}

/// What this protocol keeps for each peer.
#[derive(Default)]
struct PeerState {
    /// Its messages that wait here as an RTS.
    unexpected_rts: u32,
    is_gone: bool,
    /// The credit limit with which it last said that it is stalled, if no RTS has come since.
    stalled_at: Option<u64>,
    /// The credit limit with which it last asked for an RTS for every message.
    demanded_at: Option<u64>,
}

pub(crate) struct Messages {
    requests: Requests,
    posted: Posted,
    unexpected: Unexpected,
    peers: PerPeer<PeerState>,
    demand: Demand,
    unreported: Losses,
    closing: Option<CloseReason>,
    /// The sends that have not ended, and the cost of those that were copied aside.
    unfinished: usize,
    copied: u64,
    /// Peers for which a send failed after its operation had returned, until the worker takes note.
    pub undelivered: Vec<Peer>,
    /// Why a send was refused that nobody collected.
    pub refused: Option<Failure>,
    counters: Counters,
}

impl Messages {
    pub fn new(counters: &Counters) -> Messages {
        Messages {
            requests: Requests::new(),
            posted: Posted::new(),
            unexpected: Unexpected::new(),
            peers: PerPeer::default(),
            demand: Demand::default(),
            unreported: Losses::default(),
            closing: None,
            unfinished: 0,
            copied: 0,
            undelivered: Vec::new(),
            refused: None,
            counters: counters.clone(),
        }
    }

    /// Makes the room that a core starts with.
    pub fn reserve_first(&mut self, transfers: &mut Transfers) -> Reserved {
        self.unexpected.reserve(transfers.limits.reserve)?;
        self.reserve_requests(transfers, transfers.limits.reserve)
    }

    /// Makes room for all that so many peers may send against `credit` in all.
    pub fn reserve_for_peers(&mut self, peers: u32, credit: u64) -> Reserved {
        self.demand.reserve(peers);
        self.unexpected.store.reserve(credit)
    }

    #[cold]
    fn reserve_requests(&mut self, transfers: &mut Transfers, total: usize) -> Reserved {
        self.posted.reserve(self.requests.reserve(total)?)?;
        transfers.reserve(Protocol::Tagged, total)?;
        self.requests.set_limit(total);
        Ok(())
    }

    /// Makes room for the newest request to go on after its operation, or says why it is one too
    /// many. `to` is the peer of a send.
    #[inline]
    fn admit(&mut self, transfers: &mut Transfers, to: Option<Peer>) -> Result<(), Failure> {
        while self.requests.is_beyond_limit() {
            if self.requests.limit() >= MAX_REQUESTS {
                return Err(Failure::TooMany(to));
            }
            self.reserve_requests(transfers, MAX_REQUESTS.min(2 * self.requests.limit()))
                .map_err(|NoMemory(bytes)| Failure::NoRoom(to, bytes))?;
        }
        Ok(())
    }

    /// False if there is no memory even for a request that is refused.
    #[inline(always)]
    pub fn has_slot(&mut self) -> bool {
        self.requests.has_slot()
    }

    /// The immediate data of a request's message.
    pub fn data(&self, id: RequestId) -> Option<u64> {
        self.requests[self.requests.find(id)?].data()
    }

    /// A request's place in the completion queue.
    pub fn completion(&mut self, id: RequestId) -> Option<&mut Option<Node>> {
        self.requests.find(id).map(|slot| &mut self.requests[slot].completion)
    }

    /// The first half of an operation: a request, and the place for its memory, which need not be
    /// dropped. One of the functions that start a request comes next.
    #[inline(always)]
    pub fn occupy(&mut self, style: Style) -> (RequestId, &mut Memory) {
        let (id, request) = self.requests.occupy(style);
        (id, &mut request.memory)
    }

    /// Makes a new request end after a round trip to a peer.
    pub fn start_ping(
        &mut self,
        channel: &mut Channel<'_>,
        id: RequestId,
        to: Result<Peer, Failure>,
    ) {
        self.requests[id.slot()].state = match to {
            Ok(Peer::OWN) => return self.start_nothing(id, Label::default()),
            Ok(peer) if channel.peers.table.is_gone(peer) => State::Done(Err(Failure::Gone(peer))),
            Ok(peer) => {
                channel.control(peer, &Body::Ping(id.0).encode());
                State::Pinging(peer)
            }
            Err(failure) => State::Done(Err(failure)),
        };
    }

    /// Ends a new request that has no other end.
    pub fn start_nothing(&mut self, id: RequestId, label: Label) {
        self.requests[id.slot()].state =
            State::Done(Ok(Envelope { peer: Peer::OWN, label, len: 0 }));
    }

    /// Takes in a frame. `None` if it is impossible. `holds` tells whether the program can still
    /// receive in the group with an id.
    #[inline(never)]
    pub fn on_frame(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        frame: Frame<'_>,
        holds: &dyn Fn(u64) -> bool,
    ) -> Option<Flow> {
        match Body::parse(frame)? {
            Body::Eager(label, data, bytes) => {
                let envelope = Envelope { peer, label, len: bytes.len() };
                return Some(self.on_eager(channel, (envelope, data), bytes, holds));
            }
            Body::Rts(label, data, rts) => {
                self.on_rts(channel, (Envelope { peer, label, len: rts.len }, data), rts, holds)
            }
            Body::Withdraw(send) => self.on_withdraw(channel, peer, send),
            Body::Stalled { limit } => {
                self.peers.entry(peer).stalled_at = Some(limit);
                self.demand.on_stalled(peer);
            }
            Body::Demand => {
                channel.open(peer);
                self.peers.entry(peer).demanded_at =
                    Some(channel.credit_limit(peer, Protocol::Tagged));
                channel.unblock(peer, Protocol::Tagged);
            }
            Body::Ping(number) => channel.control(peer, &Body::Pong(number).encode()),
            Body::Pong(number) => {
                if let Some(slot) = self.requests.find(RequestId(number))
                    && matches!(self.requests[slot].state, State::Pinging(pinged) if pinged == peer)
                {
                    self.finish(
                        channel,
                        slot,
                        Ok(Envelope { peer, label: Label::default(), len: 0 }),
                    );
                }
            }
        }
        Some(Flow::More)
    }

    /// Ends the requests whose transfers have ended, and returns how much there was to do.
    #[inline(always)]
    pub fn advance(&mut self, channel: &mut Channel<'_>, now: Time) -> usize {
        let ended = if channel.transfers.has_ended(Protocol::Tagged) {
            self.end_transfers(channel)
        } else {
            0
        };
        ended + if now >= self.next_timer() { self.demand_from_stalled(channel, now) } else { 0 }
    }

    #[inline(always)]
    fn is_gone(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|state| state.is_gone)
    }

    #[inline]
    pub fn is_done(&self, id: RequestId) -> bool {
        self.requests
            .find(id)
            .is_none_or(|slot| matches!(self.requests[slot].state, State::Done(_)))
    }

    /// How a request has ended, which it keeps.
    #[inline]
    pub fn outcome(&self, id: RequestId) -> Option<Outcome> {
        match self.requests.find(id).map(|slot| &self.requests[slot].state) {
            Some(State::Done(outcome)) => Some(*outcome),
            Some(_) => None,
            None if id.is_unstarted() => Some(Err(Failure::NoRoom(None, 0))),
            None => Some(Err(Failure::Cancelled)),
        }
    }

    pub fn awaits(&self, transfers: &Transfers, id: RequestId) -> Awaits {
        match self.requests.find(id).map(|slot| &self.requests[slot].state) {
            None | Some(State::Done(_) | State::Claimed(_)) => Awaits::Nothing,
            Some(State::Posted(pattern)) => Awaits::Message(pattern.senders()),
            Some(State::Unmatched(..)) => Awaits::OwnReceive,
            Some(State::Queued(..) | State::Pinging(_)) => Awaits::Room,
            Some(State::Sending(envelope, send)) => match transfers.send_stage(*send) {
                Some(SendStage::RtsSent) => Awaits::Match(envelope.peer),
                Some(SendStage::Sending | SendStage::Sent) => Awaits::Bytes(envelope.peer),
                Some(SendStage::Ending(_)) | None => Awaits::Room,
            },
            Some(State::Receiving(envelope, _)) => Awaits::Bytes(envelope.peer),
        }
    }

    /// The transfer of a send that has one.
    pub fn transfer_of(&self, id: RequestId) -> Option<TransferId> {
        if let State::Sending(_, send) = self.requests[self.requests.find(id)?].state {
            Some(send)
        } else {
            None
        }
    }

    /// The other end of each request that has not ended.
    pub fn awaited(&self) -> impl Iterator<Item = Senders> {
        self.requests.open().filter_map(|(_, state)| match state {
            State::Posted(pattern) => Some(pattern.senders()),
            other => other.peer().map(Senders::Only),
        })
    }

    /// Whether a receive waits for its message.
    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    /// The most that a new receive can take.
    #[inline(always)]
    pub fn capacity(&self, id: RequestId) -> usize {
        self.requests[id.slot()].memory.capacity()
    }

    /// Whether every send has ended.
    pub fn is_flushed(&self) -> bool {
        self.unfinished == 0
    }

    /// The peer of a send that has not ended.
    pub fn unflushed(&self) -> Option<Peer> {
        self.requests.open().find(|(_, state)| state.is_send())?.1.peer()
    }

    // For a monitor.

    /// The sends and the receives that have not ended, and the messages that wait for a receive.
    pub fn depths(&self) -> [usize; 3] {
        let is_receive =
            |(_, state): &(usize, &State)| matches!(state, State::Posted(_) | State::Receiving(..));
        [
            self.unfinished,
            self.requests.open().filter(is_receive).count(),
            self.unexpected.messages.len(),
        ]
    }

    /// The first to have been started of the requests that have not ended.
    pub fn oldest(&self) -> Option<RequestId> {
        let (slot, _) = self.requests.open().min_by_key(|&(slot, _)| self.requests[slot].number)?;
        Some(self.requests.id(slot))
    }

    /// A request's peer and tag, where it has one of each.
    pub fn subject(&self, id: RequestId) -> Option<(Option<Peer>, Option<u64>)> {
        let state = &self.requests[self.requests.find(id)?].state;
        let tag = match state {
            State::Posted(pattern) => pattern.tag(),
            other => other.envelope().map(|envelope| envelope.label.tag),
        };
        Some((state.peer(), tag))
    }
}
