//! The worker: an engine with its clock, which a core and its progress thread take turns to hold.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::asynchronous::Asynchronous;
use super::engine::{Engine, Extras};
use super::idling::Idler;
use super::request::{Dropped, Request};
use super::sleeping::WaitSet;
use super::thread::Signals;
use super::watchdog::Watchdog;
use crate::counters::Counters;
use crate::memory::DropQueue;
use crate::protocol::rpc::Handlers;
use crate::sys::clock::Clock;
use crate::sys::thread::Thread;
use crate::time::Time;

/// The clock is read at least once in so many passes.
const MOST_WITHOUT_CLOCK: u64 = 256;
/// With timers it is read for every pass, or once in so many of a wait that finds nothing. Shared memory has none.
const SPINS_WITHOUT_CLOCK: u64 = 8;
/// A core that always finds work takes what local peers have staged once in so many passes.
const STAGED_EVERY_BUSY: u64 = 32;
/// Operations on the fast path do without the loop. It still runs after so many of them.
const PROGRESS_EVERY: u32 = 128;
/// A program that polls without a pause gets a whole pass once in so many nanoseconds.
const PASS_EVERY: u64 = 2000;
const FAST_PATH_ENDED: u32 = 1 << 30;

/// What comes after a pass, or came before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    /// The core may not make another for a while, or has been idle for one.
    Single,
    /// It is one of many, or no operation depends on what it finds.
    Repeated,
    /// The same, and an empty one has just ended, so the time is about the same.
    Spinning,
}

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
    pub(super) now: Time,
    pub(super) asynchronous: Asynchronous,
    pub(super) watchdog: Watchdog,
    /// Those since the last pass, and at how many of them it is next asked whether one is due.
    fast_operations: u32,
    next_check: u32,
    /// Until then, [`Worker::try_fast_poll`] may stand in for a pass.
    fast_polls_until: Time,
    pub signals: Arc<Signals>,
    /// Handles that were dropped inside one of the core's own operations.
    pub dropped: Arc<DropQueue<Dropped>>,
    pub counters: Counters,
}

impl Worker {
    /// Whatever can unwind comes before the engine is moved. That lets the compiler copy it from box to box,
    /// and not by way of a stack that may be small.
    #[inline(never)]
    #[allow(clippy::boxed_local, reason = "the caller's frame has no room for it")]
    pub fn new(
        engine: Box<Engine>,
        clock: Clock,
        wait_set: Option<Arc<WaitSet>>,
        signals: Arc<Signals>,
        counters: Counters,
    ) -> Box<Worker> {
        let dropped =
            DropQueue::new(wait_set.clone().map_or_else(|| Waker::noop().clone(), Waker::from));
        let (idler, asynchronous, watchdog) =
            (Idler::default(), Asynchronous::default(), Watchdog::new());
        let (now, place) = (Time::default(), Box::new_uninit());
        let worker = Worker {
            engine: *engine,
            wait_set,
            idler,
            has_activity: false,
            hook: None,
            blocked_on: None,
            thread: None,
            clock,
            now,
            asynchronous,
            watchdog,
            fast_operations: 0,
            next_check: PROGRESS_EVERY,
            fast_polls_until: now,
            signals,
            dropped,
            counters,
        };
        Box::write(place, worker)
    }

    /// One pass of the loop, by the core itself and outside a wait. The program's handlers run only if
    /// they are given.
    #[inline(always)]
    pub fn progress(&mut self, handlers: Option<&mut Handlers>) -> usize {
        self.progress_with(handlers, Pass::Single)
    }

    #[inline(always)]
    pub fn progress_with(&mut self, handlers: Option<&mut Handlers>, pass: Pass) -> usize {
        let work = self.pass(handlers, pass);
        self.before_return();
        work
    }

    #[inline(never)]
    pub fn pass(&mut self, handlers: Option<&mut Handlers>, pass: Pass) -> usize {
        let (passes, has_no_thread) =
            (self.signals.count_progress(), self.asynchronous.next_events.is_some());
        let has_timers = || {
            self.engine.transport.needs_time()
                || self.engine.messages.next_timer() != Time::NEVER
                || has_no_thread
        };
        let wants_time = if pass == Pass::Spinning {
            passes.is_multiple_of(SPINS_WITHOUT_CLOCK) && has_timers()
        } else {
            self.watchdog.count(1 + self.fast_operations % FAST_PATH_ENDED) || has_timers()
        };
        if wants_time || passes.is_multiple_of(MOST_WITHOUT_CLOCK) {
            self.read_clock();
        }
        let has_events = self.signals.take_event_flag() || (has_no_thread && self.are_events_due());
        if has_events {
            self.answer_monitor(false);
        }
        // One sender's stream must not hold back what another has staged.
        let takes_staged = pass == Pass::Single
            || (pass == Pass::Repeated && passes.is_multiple_of(STAGED_EVERY_BUSY));
        self.run_own_pass(Extras { has_events, takes_staged }, handlers)
    }

    #[inline(always)]
    fn run_own_pass(&mut self, extras: Extras, handlers: Option<&mut Handlers>) -> usize {
        let had_traffic = !matches!(self.fast_operations, 0 | FAST_PATH_ENDED);
        let work = self.run_engine(extras, handlers);
        self.watchdog.note_traffic(had_traffic || work > 0);
        if self.is_timer_off() || self.watchdog.is_due(self.now) {
            self.renew_watchdog();
        }
        self.next_check = if self.watchdog.has_rare_operations() { 1 } else { PROGRESS_EVERY };
        let work = work + usize::from(self.wait_set.as_ref().is_some_and(|set| set.take_wakeup()));
        self.has_activity |= work > 0;
        work
    }

    #[inline(always)]
    pub(super) fn run_engine(&mut self, extras: Extras, handlers: Option<&mut Handlers>) -> usize {
        self.fast_operations = 0;
        // A receive that was dropped must not take a message.
        self.release_dropped();
        let has_handlers = handlers.is_some();
        let work = self.engine.progress(self.now, extras, handlers);
        // Waits that all end on the fast path must not leave a request unanswered.
        if !has_handlers && self.engine.calls.has_backlog() {
            self.end_fast_path();
        }
        work
    }

    #[inline(always)]
    pub fn release_dropped(&mut self) {
        if self.dropped.has_any() {
            self.dropped.take().into_iter().for_each(|dropped| self.engine.release(dropped));
        }
    }

    /// Stands in for a pass if there has just been one and only eager messages come. It looks for one for about
    /// so many looks at a ring, and tells whether it took any. `None` if a pass is needed.
    #[inline(always)]
    pub fn try_fast_poll(&mut self, mut looks: u32) -> Option<bool> {
        let now = self.clock.now();
        if now >= self.fast_polls_until {
            self.fast_polls_until = now + PASS_EVERY;
            return None;
        }
        (self.engine.is_settled() && !self.dropped.has_any()).then_some(())?;
        let has_taken = self.engine.take_eager(|cost| {
            looks = looks.saturating_sub(cost);
            looks > 0
        })?;
        self.has_activity |= has_taken;
        (!has_taken || self.engine.is_settled()).then_some(has_taken)
    }

    /// Makes the next operation on the fast path run the loop.
    pub(super) fn end_fast_path(&mut self) {
        self.fast_operations = FAST_PATH_ENDED;
    }

    /// A pass that looks at rare events without waiting for the progress thread to flag them.
    #[cold]
    pub fn handle_events(&mut self, handlers: Option<&mut Handlers>) -> usize {
        self.signals.count_progress();
        self.read_clock();
        if self.asynchronous.next_events.is_some() {
            self.answer_monitor(false);
        }
        self.run_own_pass(Extras { has_events: true, takes_staged: true }, handlers)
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
        self.needs_pass_after(PROGRESS_EVERY) || self.engine.transport.needs_poll()
    }

    /// Whether there have been `most` operations on the fast path, or fewer have taken until the watchdog is due.
    #[inline(always)]
    fn needs_pass_after(&mut self, most: u32) -> bool {
        self.fast_operations >= self.next_check
            && (self.fast_operations >= most || self.is_watchdog_due())
    }

    /// At a steady pace, the next check comes before the watchdog runs out.
    #[cold]
    fn is_watchdog_due(&mut self) -> bool {
        self.next_check = PROGRESS_EVERY.min(self.fast_operations + self.fast_operations / 2);
        self.read_clock();
        self.watchdog.is_due(self.now)
    }

    /// Follows a send on the fast path, when the peer no longer waits for this core.
    #[inline(always)]
    pub fn after_send(&mut self) {
        if self.is_progress_due() && !self.engine.transport.is_in_batch() {
            self.progress_with(None, Pass::Repeated);
        }
    }

    /// Counts a wait on the fast path, and tells whether the loop must run first. Nothing may be
    /// neglected for long. A send is the better moment for the loop, so it gets the first chance.
    #[inline(always)]
    pub fn is_progress_overdue(&mut self) -> bool {
        self.fast_operations += 1;
        self.needs_pass_after(PROGRESS_EVERY + 2)
    }

    /// Sends what an operation has packed or queued, without the delay of a poll. In a batch scope,
    /// that waits for the scope's end.
    #[inline(never)]
    pub fn push_out(&mut self) {
        self.push_out_before_wait();
        self.before_return();
    }

    /// The same for an operation that goes on to wait, and so needs no timer for the progress thread.
    #[inline(always)]
    pub fn push_out_before_wait(&mut self) {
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
            self.pass(None, Pass::Repeated);
        }
        self.before_return();
    }
}
