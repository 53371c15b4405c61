//! All that a core does, as a step function. It never blocks, so the core, its progress thread and
//! the simulator can each drive it.

use std::ops::{Deref, DerefMut};

use crate::memory::{NoMemory, Reserve, Reserved};
use crate::names::{Peer, Rank};
use crate::protocol::collective::Collectives;
use crate::protocol::rma::Rma;
use crate::protocol::rpc::{Calls, Handlers};
use crate::protocol::tagged::{Messages, Senders};
use crate::time::{Nanos, Time};
use crate::transfer::{Channel, Expulsion, Protocol, Start, Transfers};
use crate::transport::{Flow, Transport, Urgency};
use crate::wire::frame::{Frame, Layer};
use crate::wire::tagged::JOB;

/// How often, in each peer time-out, the peers that this core waits for are probed.
const CHECKS: Nanos = 8;

/// What a pass looks at besides rings and networks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras {
    /// One of the transport's descriptors for rare events is readable.
    pub has_events: bool,
    /// The core is not about to make another pass at once, or has been idle for a while.
    pub takes_staged: bool,
}

pub(crate) struct Protocols {
    pub messages: Messages,
    pub collectives: Collectives,
    pub calls: Calls,
    pub rma: Rma,
}

pub(crate) struct Engine {
    /// First, so that devices and peers are done with the requests' memory before that is freed.
    pub transport: Transport,
    pub transfers: Transfers,
    pub protocols: Protocols,
    check_every: Nanos,
    next_check: Time,
    /// The sources of probes that found nothing since the last check.
    pub(super) probed: Vec<Senders>,
    /// How many strangers the next check may contact in search of a possible sender.
    search: usize,
    /// The number of peers for whose credit there is room.
    provided_for: u32,
}

impl Deref for Engine {
    type Target = Protocols;

    #[inline(always)]
    fn deref(&self) -> &Protocols {
        &self.protocols
    }
}

impl DerefMut for Engine {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Protocols {
        &mut self.protocols
    }
}

impl Engine {
    /// It is in a box, since each move would take kilobytes of a stack that may be small.
    #[inline(never)]
    #[allow(clippy::boxed_local, reason = "the caller's frame has no room for it")]
    pub fn new(
        transport: Transport,
        transfers: Transfers,
        protocols: Box<Protocols>,
        peer_timeout: Nanos,
    ) -> Result<Box<Engine>, NoMemory> {
        let (check_every, place) = (peer_timeout / CHECKS, Box::new_uninit());
        let engine = Engine {
            probed: Vec::new(),
            transport,
            transfers,
            protocols: *protocols,
            check_every,
            next_check: Time(check_every),
            search: 0,
            provided_for: 0,
        };
        let mut engine = Box::write(place, engine);
        engine.reserve_first().map(|()| engine)
    }

    fn reserve_first(&mut self) -> Reserved {
        self.transfers.reserve_first()?;
        self.protocols.messages.reserve_first(&mut self.transfers)?;
        self.protocols.collectives.reserve_first(self.transfers.limits.reserve)?;
        self.reserve_for_peers()
    }

    /// The protocols, and what they reach their peers through.
    #[inline(always)]
    pub fn split(&mut self) -> (Channel<'_>, &mut Protocols) {
        (
            Channel { transfers: &mut self.transfers, peers: &mut self.transport },
            &mut self.protocols,
        )
    }

    /// One pass of the loop. Returns how much there was to do.
    #[inline]
    pub fn progress(
        &mut self,
        now: Time,
        Extras { has_events, takes_staged }: Extras,
        mut handlers: Option<&mut Handlers>,
    ) -> usize {
        // Take a batch from each transport, give each frame to its layer, and run the links' timers.
        let Engine { transport, transfers, protocols, .. } = self;
        let mut work = transport.poll(
            now,
            has_events,
            #[inline(always)]
            |peers, peer, record| {
                protocols.on_record(
                    Channel { transfers, peers },
                    peer,
                    record,
                    handlers.as_deref_mut(),
                )
            },
        );
        if takes_staged {
            work += transport.poll_staged(|peers, peer, record| {
                protocols.on_frames(
                    Channel { transfers, peers },
                    peer,
                    record,
                    handlers.as_deref_mut(),
                )
            });
        }
        if !transfers.is_sent() {
            transfers.note_poll(work > 0);
        }
        // An idle RC queue pair may have failed.
        transfers.uses_rdma |= has_events;
        if now >= self.next_check {
            transfers.uses_rdma = true;
            self.check_on_peers(now);
        }

        // Move the transfers on, and then the protocols.
        let (mut channel, Protocols { messages, collectives, calls, rma }) = self.split();
        work += channel.advance();
        work += messages.advance(&mut channel, now);
        work += collectives.advance(&mut channel, now);
        work += calls.advance(&mut channel, now, handlers);
        work += rma.advance(&mut channel);
        if !channel.peers.table.departures.is_empty() | channel.transfers.has_expelled() {
            work += self.on_departures();
        }
        if self.transport.table.len() != self.provided_for {
            self.provide_for_peers();
        }

        // Pack what waits, and send it with acknowledgements and repairs behind one doorbell.
        work += self.schedule();
        self.transport.flush_at(Some(now));
        self.transport.free_retired();
        if work == 0 {
            self.calls.idle_at = now;
        }
        work
    }

    /// Whether a pass would have nothing to do but poll.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        let Engine { transport, transfers, .. } = self;
        self.is_idle()
            & transfers.is_sent()
            & (transfers.long == 0)
            & !(transfers.has_expelled() | transport.is_packing() | transport.needs_poll())
    }

    /// Takes the next record if that is one eager message, and tells whether any has come. `None` if
    /// another kind has, which is left for the loop.
    #[inline(always)]
    pub fn take_eager(&mut self, keep_polling: impl FnMut(u32) -> bool) -> Option<bool> {
        let (Engine { transport, transfers, protocols, .. }, mut has_come) = (self, false);
        let taken = transport.poll_one(None, keep_polling, |peers, peer, record| {
            has_come = true;
            Frame::lone(record).filter(|frame| frame.head.is_eager())?;
            Some(protocols.on_record(Channel { transfers, peers }, peer, record, None))
        });
        (taken.is_some() || !has_come).then_some(has_come)
    }

    /// Packs what the protocols have queued, and returns the number of frames.
    #[inline(always)]
    pub fn schedule(&mut self) -> usize {
        let (mut channel, protocols) = self.split();
        if channel.transfers.is_sent() {
            return 0;
        }
        channel.schedule(&mut |channel, protocol, token| protocols.resume(channel, protocol, token))
    }

    /// Fails what depends on peers that have gone.
    #[cold]
    fn on_departures(&mut self) -> usize {
        let Engine { transport, transfers, .. } = self;
        transfers.expelled.retain(|&(peer, why)| {
            transport.expel(peer, why.reason());
            !transport.table.is_gone(peer)
        });
        let departures = std::mem::take(&mut transport.table.departures);
        let (mut channel, Protocols { messages, collectives, calls, rma }) = self.split();
        collectives.on_departures(&mut channel, &departures);
        calls.on_departures(&mut channel, &departures);
        channel.on_departures(&departures);
        rma.on_departures(&mut channel, &departures);
        messages.on_departures(&mut channel, &departures, &|rank| collectives.groups_of(rank));
        departures.iter().for_each(|departure| self.transport.retire(departure.peer));
        departures.len()
    }

    /// Each new member comes with credit, and with the memory for that.
    #[cold]
    fn provide_for_peers(&mut self) {
        let new = (self.provided_for..self.transport.table.len()).map(Peer);
        if self.reserve_for_peers().is_err() {
            let (mut channel, _) = self.split();
            new.for_each(|peer| channel.expel(peer, Expulsion::NoMemory));
        }
    }

    fn reserve_for_peers(&mut self) -> Reserved {
        self.provided_for = self.transport.table.len();
        let credit = self.transfers.limits.promised(self.transport.table.job.present());
        self.protocols.messages.reserve_for_peers(self.provided_for, credit)?;
        self.protocols.collectives.reserve_for_peers(credit)?;
        self.probed.reserve_total(self.provided_for as usize + 1)
    }

    /// A receive sends nothing, so without this it would never notice that its sender has died.
    #[cold]
    fn check_on_peers(&mut self, now: Time) {
        self.next_check = now + self.check_every;
        let Engine { transport, protocols, probed, search, .. } = &mut *self;
        let others = protocols
            .collectives
            .awaited()
            .chain(protocols.calls.awaited())
            .chain(protocols.rma.awaited());
        let (mut last_group, mut is_searching) = (None, false);
        for awaited in
            protocols.messages.awaited().chain(probed.drain(..)).chain(others.map(Senders::Only))
        {
            match awaited {
                Senders::Only(peer) => transport.mark_awaited(peer),
                Senders::AnyOf(group) if last_group.replace(group) == Some(group) => {}
                // One live member shows that a wait for any source is not hopeless. Without one, look
                // ever wider, starting once the wait has lasted a whole period.
                Senders::AnyOf(JOB) if transport.table.present().next().is_some() => {}
                Senders::AnyOf(JOB) => {
                    transport.connect_remaining(*search);
                    is_searching = true;
                }
                Senders::AnyOf(group) => {
                    is_searching |=
                        search_among(transport, protocols.collectives.members(group), *search);
                }
            }
        }
        *search = if is_searching { search.saturating_mul(2).max(1) } else { 0 };
        transport.check_on_awaited(last_group.is_some());
        let (mut channel, protocols) = self.split();
        protocols.calls.check(&mut channel);
    }

    /// A peer that a flush is waiting for.
    pub fn unflushed(&self) -> Option<Peer> {
        self.messages.unflushed().or_else(|| self.transport.undelivered())
    }

    /// Whether every send has ended and every message has been acknowledged.
    pub fn is_flushed(&self) -> bool {
        self.messages.is_flushed()
            && self.calls.is_flushed()
            && self.transport.undelivered().is_none()
    }

    /// Whether nothing can be done until a frame arrives.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.transfers.is_idle() & self.collectives.is_idle()
    }

    /// Whether no peer that there is contact with needs anything more from this core.
    pub fn is_drained(&self) -> bool {
        self.is_flushed()
            && self.transfers.is_drained(&self.transport)
            && self.collectives.is_finished()
            && self.calls.is_drained()
            && self.rma.is_drained()
            && self.transport.is_idle()
    }

    /// Whether something waits for room, which wakes no sleeper.
    pub fn is_held_up(&self) -> bool {
        !self.is_idle() || self.transport.is_held_up()
    }

    /// No timer runs out before this.
    pub fn next_timer(&self) -> Time {
        let protocols =
            [self.messages.next_timer(), self.collectives.next_timer(), self.calls.next_timer()];
        protocols.into_iter().fold(self.next_check.min(self.transport.next_timer()), Time::min)
    }
}

/// Contacts up to `most` strangers among the ranks, unless another of them is known to be there.
/// Returns whether none is.
fn search_among(transport: &mut Transport, ranks: &[Rank], mut most: usize) -> bool {
    let mut known = ranks.iter().filter_map(|&rank| transport.table.job.find(rank));
    if known.any(|peer| peer != Peer::OWN && !transport.table.is_gone(peer)) {
        return false;
    }
    for &rank in ranks {
        if most > 0 && transport.table.job.find(rank).is_none() {
            most -= usize::from(transport.try_reach(rank).is_some());
        }
    }
    true
}

impl Protocols {
    /// Takes a record. The commonest has only eager messages whose receives are posted.
    #[inline(always)]
    fn on_record(
        &mut self,
        mut channel: Channel<'_>,
        peer: Peer,
        record: &[u8],
        handlers: Option<&mut Handlers>,
    ) -> Flow {
        let is_eager = Frame::split(record).is_some_and(|(frame, _)| frame.head.is_eager());
        let (rest, flow) = match is_eager
            && !channel.transfers.has_expelled()
            && channel.peers.table.member(peer).is_some()
        {
            true => self.messages.take_expected(channel.reborrow(), peer, record),
            false => (record, Flow::More),
        };
        if rest.is_empty() { flow } else { flow.max(self.on_frames(channel, peer, rest, handlers)) }
    }

    /// Gives each frame to its layer. A peer whose frame is impossible is expelled.
    #[inline(never)]
    fn on_frames(
        &mut self,
        mut channel: Channel<'_>,
        peer: Peer,
        mut record: &[u8],
        mut handlers: Option<&mut Handlers>,
    ) -> Flow {
        let (is_member, mut flow) = (channel.peers.table.member(peer).is_some(), Flow::More);
        while !record.is_empty() && !channel.transfers.is_expelled(peer) {
            let taken = Frame::split(record).and_then(|(frame, rest)| {
                record = rest;
                match frame.head.layer() {
                    Layer::Transfer => channel.on_frame(peer, frame),
                    Layer::Tagged if is_member => {
                        let holds = |group| self.collectives.is_held(group);
                        self.messages.on_frame(&mut channel, peer, frame, &holds)
                    }
                    Layer::Collective if channel.peers.table.is_in_job(peer) => {
                        self.collectives.on_frame(&mut channel, peer, frame)
                    }
                    Layer::Rpc => self
                        .calls
                        .on_frame(
                            &mut channel,
                            peer,
                            frame,
                            handlers.as_deref_mut(),
                            Urgency::Later,
                        )
                        .map(|()| Flow::More),
                    Layer::Rma => self.rma.on_frame(&mut channel, peer, frame).map(|()| Flow::More),
                    Layer::Tagged | Layer::Collective => None,
                }
            });
            let Some(wanted_flow) = taken else {
                channel.expel(peer, Expulsion::Malformed);
                return Flow::Enough;
            };
            flow = flow.max(wanted_flow);
        }
        flow
    }

    /// Starts a short message whose turn has come.
    fn resume(&mut self, channel: &mut Channel<'_>, protocol: Protocol, token: u64) -> Start {
        match protocol {
            Protocol::Tagged => self.messages.resume(channel, token),
            Protocol::Collective => self.collectives.resume(channel, token),
            Protocol::Rpc => self.calls.resume(channel, token),
            Protocol::Rma => self.rma.resume(channel, token),
        }
    }
}
