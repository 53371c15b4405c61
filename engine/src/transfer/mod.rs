//! All that the protocols share: one scheduler for each peer, credit, one rendezvous and one
//! completion queue.
//!
//! A protocol sends an eager frame or an RTS of its own, straight away if nothing is ahead of it and
//! otherwise when the scheduler calls on it. From the RTS on, this layer owns the memory at each
//! end. It hands that back in an [`Ended`], and only once no peer or device can touch it.

mod completions;
mod credit;
mod eager_pieces;
mod limits;
mod method;
mod optimistic;
mod pacing;
#[allow(unsafe_code)]
mod rdma;
mod receive;
mod scheduler;
#[allow(unsafe_code)]
mod send;
mod table;

use std::collections::VecDeque;

pub(crate) use completions::Completions;
pub(crate) use limits::{Limits, cost};
pub(crate) use method::Mode;
pub(crate) use rdma::{Access, AccessId, RegionKey};
pub(crate) use receive::{Reduction, Sink};
pub(crate) use scheduler::Start;
pub(crate) use send::{SendStage, Source};

use self::credit::Budget;
use self::optimistic::UnexpectedData;
use self::pacing::Pacing;
use self::rdma::Accesses;
use self::receive::{BOUNCE, Receives};
use self::scheduler::Scheduler;
use self::send::Sends;
use crate::counters::Counters;
use crate::memory::{Memory, Reserve, Reserved, Store};
use crate::names::Peer;
use crate::transport::{Departure, Flow, Peers};
use crate::wire::frame::{EAGER_MAX, Frame};
use crate::wire::transfer::{Body, OPTIMISTIC_MAX};

/// A transfer of more is long: waking the progress thread costs little beside it.
pub(crate) const LONG: usize = OPTIMISTIC_MAX;

/// Those before `Rpc` have credit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Tagged,
    Collective,
    Rpc,
    Rma,
}

const PROTOCOLS: usize = 4;

impl Protocol {
    const ALL: [Protocol; PROTOCOLS] =
        [Protocol::Tagged, Protocol::Collective, Protocol::Rpc, Protocol::Rma];
}

/// Whose transfer or request it is. The token is the protocol's to choose.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub protocol: Protocol,
    pub token: u64,
}

/// Why a transfer did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    /// This end gave up.
    Cancelled,
    /// The other end did.
    Aborted,
    /// The peer is closing, or has gone.
    Gone,
}

/// Why nothing more of a peer's is read.
#[derive(Clone, Copy)]
pub(crate) enum Expulsion {
    Malformed,
    NoMemory,
}

impl Expulsion {
    pub fn reason(self) -> &'static str {
        match self {
            Expulsion::Malformed => "it sent a malformed frame",
            Expulsion::NoMemory => {
                "this core has no memory for its messages; raise `ulimit -v` or `ulimit -d` here"
            }
        }
    }
}

/// A send or a receive that has ended.
pub(crate) struct Ended {
    pub token: u64,
    pub result: Result<(), Interruption>,
    pub memory: Memory,
}

pub(crate) struct Transfers {
    scheduler: Scheduler,
    budgets: [Budget; 2],
    sends: Sends,
    receives: Receives,
    accesses: Accesses,
    /// The transport's RDMA may come to have something to report.
    pub uses_rdma: bool,
    unexpected_data: UnexpectedData,
    pacing: Pacing,
    /// The transfers that are long, and stand still unless this core makes progress.
    pub long: usize,
    /// Counts the long receives so far.
    pub long_receives: u32,
    /// By protocol.
    ended: [VecDeque<Ended>; PROTOCOLS],
    /// Counts those so far.
    ended_count: u32,
    /// Frames that wait for room, and the bytes of sends that are [stored](Memory::Stored).
    pub store: Store,
    pub completions: Completions,
    /// Peers that the worker is to part from.
    pub expelled: Vec<(Peer, Expulsion)>,
    /// By protocol, the sends and receives that there is room for.
    reserved: [usize; PROTOCOLS],
    pub limits: Limits,
    counters: Counters,
}

impl Transfers {
    /// Beyond the sends' allowance, the store has this much room for frames before it grows.
    const FRAMES: u64 = 4 << 20;
    /// The sends and receives of collectives, and those of calls, that there is room for at first.
    const FIRST: usize = 4096;

    pub fn new(limits: Limits, counters: &Counters) -> Transfers {
        Transfers {
            scheduler: Scheduler::default(),
            budgets: [Budget::new(&limits), Budget::new(&limits)],
            sends: Sends::default(),
            receives: Receives::default(),
            accesses: Accesses::default(),
            uses_rdma: false,
            unexpected_data: UnexpectedData::default(),
            pacing: Pacing::default(),
            long: 0,
            long_receives: 0,
            ended: Default::default(),
            ended_count: 0,
            store: Store::default(),
            completions: Completions::default(),
            expelled: Vec::new(),
            reserved: [limits.reserve, Transfers::FIRST, Transfers::FIRST, Transfers::FIRST / 4],
            limits,
            counters: counters.clone(),
        }
    }

    /// Makes room for a protocol to have so many sends and receives at once. It does that before it
    /// starts them, so nothing here has to fail midway.
    #[inline]
    pub fn reserve(&mut self, protocol: Protocol, total: usize) -> Reserved {
        let mut reserved = self.reserved;
        if total > reserved[protocol as usize] {
            reserved[protocol as usize] = total.next_power_of_two();
            self.reserve_for(reserved)?;
        }
        Ok(())
    }

    /// Makes the room that a core starts with.
    pub fn reserve_first(&mut self) -> Reserved {
        self.store.reserve(self.limits.allowance + Transfers::FRAMES)?;
        self.completions.reserve(self.limits.reserve)?;
        self.unexpected_data.reserve()?;
        self.receives.bounce.reserve_total(BOUNCE)?;
        self.reserve_for(self.reserved)
    }

    #[cold]
    fn reserve_for(&mut self, reserved: [usize; PROTOCOLS]) -> Reserved {
        let all = reserved.iter().sum();
        self.scheduler.reserve(all)?;
        self.sends.reserve(all)?;
        self.receives.reserve(all)?;
        self.ended
            .iter_mut()
            .zip(reserved)
            .try_for_each(|(ended, total)| ended.reserve_total(total))?;
        self.reserved = reserved;
        Ok(())
    }

    /// Whether a frame might be from a peer that was expelled.
    #[inline(always)]
    pub fn has_expelled(&self) -> bool {
        !self.expelled.is_empty()
    }

    pub fn is_expelled(&self, peer: Peer) -> bool {
        self.expelled.iter().any(|&(expelled, _)| expelled == peer)
    }

    #[inline(always)]
    pub fn has_ended(&self, protocol: Protocol) -> bool {
        !self.ended[protocol as usize].is_empty()
    }

    pub fn next_ended(&mut self, protocol: Protocol) -> Option<Ended> {
        let ended = &mut self.ended[protocol as usize];
        let next = ended.pop_front();
        if ended.is_empty() {
            // It starts at the front again, which is in the cache.
            ended.clear();
        }
        next
    }

    /// Takes one of them out of turn. One that has just been cancelled is the last.
    pub fn take_ended(&mut self, Owner { protocol, token }: Owner) -> Option<Ended> {
        let ended = &mut self.ended[protocol as usize];
        ended.iter().rposition(|ended| ended.token == token).and_then(|at| ended.remove(at))
    }

    /// Whether every frame that could be packed has been, and no copy is left to this core.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() & self.is_still() & self.ended.iter().all(VecDeque::is_empty)
    }

    #[inline(always)]
    fn is_still(&self) -> bool {
        self.sends.is_idle() & self.receives.is_idle()
    }

    /// The last limit that `peer` was given, and the cost of its frames that have been freed.
    pub fn credit_of(&self, peer: Peer, protocol: Protocol) -> [u64; 2] {
        let account = self.scheduler.lanes.get(peer).map(|lane| &lane.credit[protocol as usize]);
        account.map_or([self.limits.first_window, 0], |account| {
            [account.given(&self.limits), account.freed]
        })
    }

    fn end(
        &mut self,
        Owner { protocol, token }: Owner,
        result: Result<(), Interruption>,
        memory: Memory,
    ) {
        self.ended_count = self.ended_count.wrapping_add(1);
        self.ended[protocol as usize].push_back(Ended { token, result, memory });
    }
}

/// What a protocol reaches its peers through.
pub(crate) struct Channel<'a> {
    pub transfers: &'a mut Transfers,
    pub peers: &'a mut Peers,
}

impl Channel<'_> {
    #[inline(always)]
    pub fn reborrow(&mut self) -> Channel<'_> {
        Channel { transfers: self.transfers, peers: self.peers }
    }

    /// Nothing more of the peer's is read, and it counts as lost.
    #[cold]
    pub fn expel(&mut self, peer: Peer, why: Expulsion) {
        if !self.transfers.is_expelled(peer) {
            self.transfers.expelled.push((peer, why));
        }
    }

    /// Makes the peer's lane ahead of its use, with the credit that its address gives.
    pub fn open(&mut self, peer: Peer) {
        let window = self.peers.table.address(peer).first_window.into();
        let accounts = &mut self.transfers.scheduler.lanes.entry(peer).credit;
        accounts.iter_mut().for_each(|account| account.limit = account.limit.max(window));
    }

    /// Whether an eager frame with `len` bytes has credit. Not before the lane is open.
    #[inline(always)]
    pub fn has_credit(&self, peer: Peer, protocol: Protocol, len: usize) -> bool {
        len <= EAGER_MAX && self.can_spend(peer, protocol, len)
    }

    #[inline(always)]
    fn can_spend(&self, peer: Peer, protocol: Protocol, len: usize) -> bool {
        let account =
            self.transfers.scheduler.lanes.get(peer).map(|lane| &lane.credit[protocol as usize]);
        account.is_some_and(|account| account.spent + cost(len) <= account.limit)
    }

    /// The peer's last limit.
    pub fn credit_limit(&self, peer: Peer, protocol: Protocol) -> u64 {
        self.transfers.scheduler.lanes[peer].credit[protocol as usize].limit
    }

    #[inline(always)]
    pub fn spend(&mut self, peer: Peer, protocol: Protocol, len: usize) {
        self.transfers.scheduler.lanes[peer].credit[protocol as usize].spent += cost(len);
    }

    /// Has `send` send an eager frame with `len` bytes, if that has credit and nothing is ahead of
    /// it. This is the fast path of every protocol with credit.
    #[inline(always)]
    pub fn send_eager(
        &mut self,
        peer: Peer,
        protocol: Protocol,
        len: usize,
        send: impl FnOnce(&mut Peers) -> bool,
    ) -> bool {
        let Some(lane) = self.transfers.scheduler.lanes.get_mut(peer) else { return false };
        let account = &lane.credit[protocol as usize];
        let spent = account.spent + cost(len);
        let is_sent = len <= EAGER_MAX
            && spent <= account.limit
            && lane.lets_pass(protocol, len)
            && send(self.peers);
        if is_sent {
            lane.credit[protocol as usize].spent = spent;
        }
        is_sent
    }

    /// Notes that eager frames of the peer's, of this total [`cost`], take up no more room.
    #[inline(always)]
    pub fn free(&mut self, peer: Peer, protocol: Protocol, cost: u64) {
        let account = &mut self.transfers.scheduler.lanes.entry(peer).credit[protocol as usize];
        account.freed += cost;
        if account.freed >= account.due {
            self.reborrow().grant(peer, protocol);
        }
    }

    #[cold]
    fn grant(mut self, peer: Peer, protocol: Protocol) {
        let Transfers { scheduler, budgets, limits, .. } = self.transfers;
        let account = &mut scheduler.lanes[peer].credit[protocol as usize];
        if self.peers.table.route(peer).fabric().is_some()
            && let Some(limit) = budgets[protocol as usize].grant(account, limits)
        {
            self.control(peer, &Body::Credit { account: protocol as u32, limit }.encode());
        }
    }

    /// Takes in a frame of this layer's. `None` if it is impossible. One about a transfer that has
    /// ended is merely late.
    pub fn on_frame(&mut self, peer: Peer, frame: Frame<'_>) -> Option<Flow> {
        let (before, mut flow) = (self.transfers.ended_count, Flow::More);
        match Body::parse(frame)? {
            Body::Data { receive, offset, bytes } => {
                let is_paced = self.transfers.is_paced(receive);
                self.on_data(peer, receive, offset, bytes)?;
                if is_paced {
                    flow = self.after_piece(peer, bytes.len());
                }
            }
            Body::Pace => self.on_pace(peer),
            Body::Optimistic { send, offset, bytes } => {
                self.on_optimistic(peer, send, offset, bytes)?
            }
            Body::Cts { send, receive, len, start } => {
                self.on_cts(peer, (send, receive), (start, len), None)?
            }
            Body::Get { send, receive, len, target } => {
                self.on_cts(peer, (send, receive), (Some(0), len), Some(target))?
            }
            Body::Reading { send, receive } => self.on_reading(peer, (send, receive))?,
            Body::Exposed { send, receive, len, target } => {
                self.on_exposed(peer, (send, receive), len, target)?
            }
            Body::Written { receive, len } => self.on_written(peer, receive, len),
            Body::Connection(epoch, notice) => self.on_notice(peer, epoch, notice)?,
            Body::Fin { send } => self.on_fin(peer, send),
            Body::Reject { send, why } => self.on_reject(peer, send, why),
            Body::Abort { receive } => self.on_abort(peer, receive),
            Body::Credit { account, limit } => {
                let credit = &mut self.transfers.scheduler.lanes.entry(peer).credit;
                credit.get_mut(account as usize)?.limit = limit;
                self.unblock(peer, Protocol::ALL[account as usize]);
            }
        }
        // More may follow, for which the program or a collective is about to get ready.
        Some(if self.transfers.ended_count != before { Flow::Enough } else { flow })
    }

    /// Copies from local peers, follows RDMA, and takes memory back from devices. Returns how much
    /// there was to do.
    #[inline(always)]
    pub fn advance(&mut self) -> usize {
        if self.transfers.is_still() & !self.transfers.uses_rdma {
            return 0;
        }
        self.advance_gets() + self.advance_revocations() + self.advance_rdma()
    }

    /// Ends the transfers with peers that have gone, and drops the frames that wait for them.
    #[cold]
    pub fn on_departures(&mut self, departures: &[Departure]) {
        self.disconnect_departed(departures);
        self.end_sends_to_departed();
        self.end_receives_from_departed();
        for &Departure { peer, .. } in departures {
            let Transfers { scheduler, budgets, .. } = self.transfers;
            budgets
                .iter_mut()
                .zip(&mut scheduler.lanes.entry(peer).credit)
                .for_each(|(budget, account)| budget.close(account));
            self.clear_lane(peer);
        }
    }
}
