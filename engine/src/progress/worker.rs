//! The engine with a clock: what a core and its housekeeper take turns to hold.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bursts::Bursts;
use super::engine::Engine;
use super::sleeping::WaitSet;
use super::strays::Strays;
use super::watching::Block;
use crate::counters::{Counter, Counters};
use crate::names::{Peer, Rank, Tag};
use crate::progress::thread::Signals;
use crate::protocol::tagged::Lent;
use crate::sys::clock::Clock;
use crate::sys::thread::Thread;
use crate::time::Time;
use crate::wire::frame::RequestId;

/// Shared memory has no fine timers, so without a network the clock is read once in so many turns.
const CLOCK_EVERY: u64 = 256;
/// Calls between neighbours can do without a turn. One is still taken after so many of them.
const TURN_EVERY: u32 = 128;

pub(crate) struct Worker {
    pub engine: Engine,
    /// There is one if the core may sleep.
    pub bed: Option<Arc<WaitSet>>,
    /// A turn has had work, or a waker was used, since the program last idled.
    pub has_news: bool,
    /// What the program has asked to be run while it waits.
    pub hook: Option<Box<dyn FnMut() + Send>>,
    pub blocked_on: Option<Block>,
    /// The thread that the core can never leave.
    pub thread: Option<Thread>,
    clock: Clock,
    now: Time,
    /// A non-blocking send has left since the last turn, so further ones are packed.
    is_packing: bool,
    bursts: Bursts,
    calls_since_turn: u32,
    pub signals: Arc<Signals>,
    pub strays: Arc<Strays>,
    pub counters: Counters,
}

impl Worker {
    pub fn new(
        engine: Engine,
        clock: Clock,
        bed: Option<Arc<WaitSet>>,
        signals: Arc<Signals>,
        counters: Counters,
    ) -> Worker {
        let now = Time::default();
        Worker {
            engine,
            bed,
            has_news: false,
            hook: None,
            blocked_on: None,
            thread: None,
            clock,
            now,
            is_packing: false,
            bursts: Bursts::default(),
            calls_since_turn: 0,
            strays: Strays::new(signals.clone()),
            signals,
            counters,
        }
    }

    /// A turn that the core takes itself.
    #[inline(never)]
    pub fn turn(&mut self, lent: &mut Lent<'_, '_>) -> usize {
        let turns = self.signals.count_turn();
        let has_timers = !self.engine.peers.networks.is_empty() || self.engine.messages.is_pacing();
        if has_timers || turns.is_multiple_of(CLOCK_EVERY) {
            self.now = self.clock.now();
        }
        (self.is_packing, self.calls_since_turn) = (false, 0);
        let attend = self.take_attention();
        if attend {
            self.answer_monitor(false);
        }
        let work = self.engine.turn(self.now, attend, lent);
        self.note(work)
    }

    #[inline(always)]
    fn take_attention(&mut self) -> bool {
        let is_called = self.signals.take_attention();
        if is_called {
            self.detach_strays();
        }
        is_called
    }

    #[cold]
    fn detach_strays(&mut self) {
        self.strays.take().into_iter().for_each(|id| self.engine.messages.detach(id));
    }

    #[inline]
    fn note(&mut self, work: usize) -> usize {
        let work = work + usize::from(self.bed.as_ref().is_some_and(|bed| bed.take_call()));
        self.has_news |= work > 0;
        work
    }

    /// A turn that the housekeeper takes.
    #[cold]
    pub fn stand_in(&mut self) -> usize {
        self.counters.bump(Counter::HousekeepingTurns);
        (self.now, self.is_packing) = (self.clock.now(), false);
        self.engine.collectives.is_standing_in = true;
        let attend = self.take_attention();
        let work = self.engine.turn(self.now, attend, &mut Lent::Nothing);
        self.engine.collectives.is_standing_in = false;
        self.answer_monitor(true);
        // The program may be asleep on the descriptor, which no longer shows what this turn took.
        if work > 0 {
            self.has_news = true;
            self.bed.iter().for_each(|bed| bed.call());
        } else if self.thread.take_if(|thread| thread.has_ended()).is_some() {
            super::closing::close_forgotten(self);
        }
        work
    }

    /// A turn that looks at rare events without waiting for the housekeeper to flag them.
    #[cold]
    pub fn attend(&mut self, lent: &mut Lent<'_, '_>) -> usize {
        self.signals.count_turn();
        (self.now, self.is_packing) = (self.clock.now(), false);
        self.detach_strays();
        let work = self.engine.turn(self.now, true, lent);
        self.note(work)
    }

    pub fn read_clock(&mut self) {
        self.now = self.clock.now();
    }

    pub fn until_next_timer(&self) -> Duration {
        Duration::from_nanos(self.engine.next_timer().since(self.now))
    }

    /// The short way for a small blocking send, which does nothing if it fails.
    #[inline(always)]
    pub fn try_send_now(&mut self, to: Rank, tag: Tag, bytes: &[u8]) -> bool {
        let Some(peer) = self.engine.try_send(to, tag, bytes) else { return false };
        if self.engine.peers.is_far(peer) {
            self.send_now(peer);
        } else if self.is_turn_due() {
            self.turn(&mut Lent::Nothing);
        }
        true
    }

    /// The same for a non-blocking send.
    #[inline(always)]
    pub fn try_send_soon(&mut self, id: RequestId, to: Rank, tag: Tag) -> bool {
        let Some(peer) = self.engine.try_send_held(id, to, tag, !self.is_packing) else {
            return false;
        };
        if self.engine.peers.is_far(peer) {
            self.send_soon(peer);
        }
        self.is_packing = true;
        true
    }

    /// Sends what is packed, the last of which is for `peer`.
    #[inline(never)]
    pub fn send_now(&mut self, peer: Peer) {
        if !self.engine.peers.networks.is_empty() {
            self.read_clock();
        }
        let now = self.now;
        self.engine.peers.transmit(|| now);
        self.is_packing = false;
        // A link cannot go on without its acknowledgements, and the datagram has already left.
        if self.engine.peers.network(peer).is_some_and(|network| network.needs_poll(peer, now))
            || self.is_turn_due()
            || !self.engine.messages.is_idle()
        {
            self.turn(&mut Lent::Nothing);
        }
    }

    /// Sends the first non-blocking send after a turn at once, and later ones when they fill a
    /// batch.
    #[inline]
    pub fn send_soon(&mut self, peer: Peer) {
        let (peers, is_first) = (&mut self.engine.peers, !self.is_packing);
        let at_once = match peers.is_far(peer) {
            true => self.bursts.on_send(is_first) || peers.batch_is_full(peer),
            false => is_first,
        };
        if at_once {
            self.send_now(peer);
        }
        self.is_packing = true;
    }

    /// Sends the first frames of a collective that has begun, without the delay of a poll.
    #[inline]
    pub fn launch(&mut self, lent: &mut Lent<'_, '_>) {
        let Engine { peers, collectives, .. } = &mut self.engine;
        collectives.advance(self.now, peers, lent);
        peers.transmit(|| self.clock.now());
        self.is_packing = false;
        // Calls that only send would otherwise never see an acknowledgement.
        if !peers.networks.is_empty() {
            self.turn(lent);
        }
    }

    /// Counts a call that took no turn, and tells whether it is time for one.
    #[inline]
    pub fn is_turn_due(&mut self) -> bool {
        self.calls_since_turn += 1;
        self.is_packing || self.calls_since_turn >= TURN_EVERY
    }

    /// Sends what calls have queued.
    #[inline]
    pub fn send_calls(&mut self) {
        let Engine { peers, calls, .. } = &mut self.engine;
        if !calls.is_idle() {
            calls.pack(peers);
            peers.transmit(|| self.clock.now());
        }
    }

    #[inline]
    pub fn time_of(&self, deadline: Option<Instant>) -> Time {
        deadline.map_or(Time::NEVER, |at| self.clock.time_of(at))
    }

    /// Comes before a wait that takes no turns: nothing may be left packed, or be neglected for
    /// long. A send is the better moment for the turn, so it gets the first chance.
    #[inline]
    pub fn keep_up(&mut self) {
        self.calls_since_turn += 1;
        if self.is_packing || self.calls_since_turn > TURN_EVERY + 1 {
            self.turn(&mut Lent::Nothing);
        }
    }

    /// Ends a blocking call: nothing that could leave now is left waiting for the next one.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.is_packing || !self.engine.is_idle() {
            self.turn(&mut Lent::Nothing);
        }
    }

    /// Whether non-blocking sends may be waiting for the next turn.
    #[inline(always)]
    pub fn is_packing(&self) -> bool {
        self.is_packing
    }
}
