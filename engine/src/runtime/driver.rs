//! The engine with a clock: what a core and its housekeeper take turns to hold.

use std::sync::Arc;
use std::time::Instant;

use super::engine::Engine;
use crate::connect::Route;
use crate::counters::{Counter, Counters};
use crate::housekeeping::Signals;
use crate::message::Lent;
use crate::names::Peer;
use crate::time::{Time, nanos};

/// Shared memory has no fine timers, so without a network the clock is read once in so many turns.
const CLOCK_EVERY: u64 = 256;
/// A core that only sends to neighbours still takes a turn after so many batches.
const TURN_EVERY: u32 = 256;

pub(super) struct Driver {
    pub engine: Engine,
    origin: Instant,
    now: Time,
    /// A non-blocking send has left since the last turn, so further ones are packed.
    is_packing: bool,
    batches: u32,
    signals: Arc<Signals>,
    counters: Counters,
}

impl Driver {
    pub fn new(engine: Engine, signals: Arc<Signals>, counters: Counters) -> Driver {
        let (origin, now) = (Instant::now(), Time::default());
        Driver { engine, origin, now, is_packing: false, batches: 0, signals, counters }
    }

    /// A turn that the core takes itself.
    pub fn turn(&mut self, lent: &mut Lent<'_, '_>) -> usize {
        let turns = self.signals.count_turn();
        if self.engine.peers.network.is_some() || turns.is_multiple_of(CLOCK_EVERY) {
            self.now = read_clock(self.origin);
        }
        self.is_packing = false;
        self.engine.turn(self.now, self.signals.take_attention(), lent)
    }

    /// A turn that the housekeeper takes.
    #[cold]
    pub fn stand_in(&mut self) -> usize {
        self.counters.bump(Counter::HousekeepingTurns);
        (self.now, self.is_packing) = (read_clock(self.origin), false);
        self.engine.turn(self.now, self.signals.take_attention(), &mut Lent::Nothing)
    }

    /// A turn that looks at rare events without waiting for the housekeeper to flag them.
    #[cold]
    pub fn attend(&mut self) {
        self.now = read_clock(self.origin);
        self.engine.turn(self.now, true, &mut Lent::Nothing);
    }

    /// Sends what is packed, the last of which is for `peer`.
    #[inline]
    pub fn send_now(&mut self, peer: Peer) {
        self.engine.peers.transmit(|| read_clock(self.origin));
        self.is_packing = false;
        self.batches = self.batches.wrapping_add(1);
        // A link cannot go on without its acknowledgements, and the datagram has already left.
        if self.engine.peers.table.route(peer) == Route::Network
            || self.batches.is_multiple_of(TURN_EVERY)
            || !self.engine.messages.is_idle()
        {
            self.turn(&mut Lent::Nothing);
        }
    }

    /// Sends the first non-blocking send after a turn at once, and later ones when they fill a
    /// batch.
    #[inline]
    pub fn send_soon(&mut self, peer: Peer) {
        if !self.is_packing || self.engine.peers.batch_is_full(peer) {
            self.send_now(peer);
            self.is_packing = true;
        }
    }

    /// Ends a blocking call: nothing that could leave now is left waiting for the next one.
    #[inline]
    pub fn settle(&mut self) {
        if self.is_packing || !self.engine.messages.is_idle() {
            self.turn(&mut Lent::Nothing);
        }
    }
}

fn read_clock(origin: Instant) -> Time {
    Time(nanos(origin.elapsed()))
}
