//! The worker: an engine with its clock, which a core and its progress thread take turns to hold.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::idling::Idler;
use super::request::{Dropped, Request};
use super::sleeping::WaitSet;
use super::thread::Signals;
use crate::counters::{Counter, Counters};
use crate::memory::DropQueue;
use crate::protocol::rpc::Handlers;
use crate::sys::clock::Clock;
use crate::sys::thread::Thread;
use crate::time::Time;

/// Shared memory has no fine timers, so without any the clock is read once in so many passes.
const CLOCK_EVERY: u64 = 256;
/// With timers it is read for every pass, or once in so many of a wait that finds nothing.
const CLOCK_EVERY_SPINNING: u64 = 8;
/// Operations on the fast path do without the loop. It still runs after so many of them.
const PROGRESS_EVERY: u32 = 128;

pub(crate) struct Worker {
    pub engine: Engine,
    /// There is one if the core may sleep.
    pub wait_set: Option<Arc<WaitSet>>,
    pub idler: Idler,
    /// The loop has had work, or a waker was used, since the program last idled.
    pub has_activity: bool,
    /// What the program has asked to be run while it waits.
    pub hook: Option<Box<dyn FnMut() + Send>>,
    /// What an operation last had to wait for. It may have ended since.
    pub blocked_on: Option<Request>,
    /// The thread that the core can never leave.
    pub thread: Option<Thread>,
    clock: Clock,
    now: Time,
    fast_operations: u32,
    pub signals: Arc<Signals>,
    /// Handles that were dropped inside one of the core's own operations.
    pub dropped: Arc<DropQueue<Dropped>>,
    pub counters: Counters,
}

impl Worker {
    pub fn new(
        engine: Engine,
        clock: Clock,
        wait_set: Option<Arc<WaitSet>>,
        signals: Arc<Signals>,
        counters: Counters,
    ) -> Worker {
        Worker {
            dropped: DropQueue::new(
                wait_set.clone().map_or_else(|| Waker::noop().clone(), Waker::from),
            ),
            engine,
            wait_set,
            idler: Idler::default(),
            has_activity: false,
            hook: None,
            blocked_on: None,
            thread: None,
            clock,
            now: Time::default(),
            fast_operations: 0,
            signals,
            counters,
        }
    }

    /// One pass of the loop, by the core itself. The program's handlers run only if they are given.
    #[inline(always)]
    pub fn progress(&mut self, handlers: Option<&mut Handlers>) -> usize {
        self.pass(handlers, false)
    }

    /// The same. `is_spinning` says that an empty pass has just ended, so the time is about the same.
    #[inline(never)]
    pub fn pass(&mut self, handlers: Option<&mut Handlers>, is_spinning: bool) -> usize {
        let passes = self.signals.count_progress();
        let has_timers = (!is_spinning || passes.is_multiple_of(CLOCK_EVERY_SPINNING))
            && (self.engine.transport.needs_time()
                || self.engine.messages.next_timer() != Time::NEVER);
        if has_timers || passes.is_multiple_of(CLOCK_EVERY) {
            self.read_clock();
        }
        let has_events = self.signals.take_event_flag();
        if has_events {
            self.answer_monitor(false);
        }
        let work = self.run_engine(has_events, handlers);
        self.note(work)
    }

    #[inline(always)]
    fn run_engine(&mut self, has_events: bool, handlers: Option<&mut Handlers>) -> usize {
        self.fast_operations = 0;
        // A receive that was dropped must not take a message.
        if self.dropped.has_any() {
            self.dropped.take().into_iter().for_each(|dropped| self.engine.release(dropped));
        }
        self.engine.progress(self.now, has_events, handlers)
    }

    #[inline]
    fn note(&mut self, work: usize) -> usize {
        let work = work + usize::from(self.wait_set.as_ref().is_some_and(|set| set.take_wakeup()));
        self.has_activity |= work > 0;
        work
    }

    #[cold]
    fn progress_rarely(&mut self, has_events: bool, handlers: Option<&mut Handlers>) -> usize {
        self.read_clock();
        self.run_engine(has_events, handlers)
    }

    /// One pass by the progress thread.
    #[cold]
    pub fn stand_in(&mut self) -> usize {
        self.counters.bump(Counter::HousekeepingTurns);
        self.engine.collectives.on_progress_thread = true;
        let has_events = self.signals.take_event_flag();
        let work = self.progress_rarely(has_events, None);
        self.engine.collectives.on_progress_thread = false;
        self.answer_monitor(true);
        // The program may be asleep on the descriptor, which no longer shows what this has taken.
        if work > 0 {
            self.has_activity = true;
            self.wait_set.iter().for_each(|set| set.call());
        } else if self.thread.take_if(|thread| thread.has_ended()).is_some() {
            super::closing::close_forgotten(self);
        }
        work
    }

    /// A pass that looks at rare events without waiting for the progress thread to flag them.
    #[cold]
    pub fn handle_events(&mut self, handlers: Option<&mut Handlers>) -> usize {
        self.signals.count_progress();
        let work = self.progress_rarely(true, handlers);
        self.note(work)
    }

    #[inline(always)]
    pub fn read_clock(&mut self) {
        self.now = self.clock.now();
    }

    pub fn until_next_timer(&self) -> Duration {
        Duration::from_nanos(self.engine.next_timer().since(self.now))
    }

    #[inline]
    pub fn time_of(&self, deadline: Option<Instant>) -> Time {
        deadline.map_or(Time::NEVER, |at| self.clock.time_of(at))
    }

    /// Counts an operation on the fast path, and tells whether it is time for the loop.
    #[inline(always)]
    pub fn is_progress_due(&mut self) -> bool {
        self.fast_operations += 1;
        self.fast_operations >= PROGRESS_EVERY || self.engine.transport.needs_poll()
    }

    /// Follows a send on the fast path, when the peer no longer waits for this core.
    #[inline(always)]
    pub fn after_send(&mut self) {
        if self.is_progress_due() && !self.engine.transport.is_in_batch() {
            self.progress(None);
        }
    }

    /// Comes before a wait on the fast path, and tells whether that may be taken. Nothing may be
    /// neglected for long. A send is the better moment for the loop, so it gets the first chance.
    #[inline(always)]
    pub fn before_fast_wait(&mut self) -> bool {
        self.fast_operations += 1;
        if self.fast_operations > PROGRESS_EVERY + 1 {
            self.progress(None);
        }
        !self.engine.transfers.has_expelled()
    }

    /// Sends what an operation has packed or queued, without the delay of a poll. In a batch scope,
    /// that waits for the scope's end.
    #[inline(never)]
    pub fn push_out(&mut self) {
        if !self.engine.transport.is_in_batch() {
            self.engine.schedule();
            self.engine.transport.flush();
            self.after_send();
        }
        if self.engine.transport.is_in_batch() || !self.engine.transfers.is_sent() {
            self.engine.transport.defer_flush();
        }
    }

    /// Ends an operation that has waited: nothing that could leave now is left for the next one.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.engine.transport.is_packing() || !self.engine.is_idle() {
            self.progress(None);
        }
    }
}
