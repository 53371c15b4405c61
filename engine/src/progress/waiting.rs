//! How a blocking operation waits: polling, idling and deadlines.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use super::engine::Engine;
pub(crate) use super::idling::Idling;
use super::idling::{Idler, SPIN_BEFORE_SLEEP};
use super::request::Request;
use super::sleeping::NAP;
use super::worker::{Pass, Worker};
use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::protocol::collective::TaskId;
use crate::protocol::rpc::Handlers;

/// A wait on the fast path lasts for so many looks at a ring, which take some microseconds, or while
/// the other ranks on its CPU run so many times. After that, the loop costs little by comparison.
const FAST_PATH_POLLS: u32 = 4096;
const YIELDS: u32 = 16;
/// A spinning wait looks at the clock and at its prospects once in so many passes.
const REVIEW_EVERY: u32 = 64;
/// And runs the program's hook once in so many empty ones, which is about once a microsecond.
const HOOK_EVERY: u32 = 32;
/// And takes what local peers have staged once in so many, which is longer than they need to fill a
/// record.
const STAGED_EVERY: u32 = 128;
/// Empty passes after which even a core that is told to spin offers its CPU, in case another is
/// pinned there too: some hundreds of microseconds.
const LONG_IDLE: u32 = 1 << 14;
/// Under a quota, `idle` sleeps for at most so long. The program counts on it to return by itself.
const LONGEST_IDLE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    pub idling: Idling,
    pub deadline: Option<Instant>,
    /// Those of the worker's own core, unless the program is holding them off.
    pub handlers: Option<&'a RefCell<Handlers>>,
}

impl<'a> Wait<'a> {
    /// One pass of the loop, with the handlers.
    #[inline(always)]
    pub fn progress(self, worker: &mut Worker, pass: Pass) -> usize {
        worker.progress_with(self.handlers.map(RefCell::borrow_mut).as_deref_mut(), pass)
    }

    /// Comes before a wait on the fast path, and tells whether that may be taken.
    #[inline(always)]
    pub fn before_fast_path(self, worker: &mut Worker) -> bool {
        if worker.is_progress_overdue() {
            self.progress(worker, Pass::Repeated);
        }
        !worker.engine.transfers.has_expelled()
    }

    /// Runs the loop until `ready` gives a value or, more rarely asked, `review` gives an error.
    #[inline]
    pub fn until<T>(
        self,
        worker: &mut Worker,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        review: impl FnMut(&mut Engine) -> Option<Error>,
    ) -> Result<T> {
        self.watching(worker, |worker| ready(&mut worker.engine), review)
    }

    /// Runs the loop until a pass has had work, unless one has since this last returned.
    pub fn for_activity(self, worker: &mut Worker) -> Result<()> {
        // News that came in other calls may be a request that has not been handled yet.
        self.progress(worker, Pass::Single);
        let has_activity =
            |worker: &mut Worker| std::mem::take(&mut worker.has_activity).then_some(());
        self.watching(worker, has_activity, |engine| self.called_off(engine))?;
        self.overdue().map_or(Ok(()), Err)
    }

    #[inline]
    fn watching<T>(
        self,
        worker: &mut Worker,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
        mut review: impl FnMut(&mut Engine) -> Option<Error>,
    ) -> Result<T> {
        let (mut passes, mut empty_passes) = (0_u32, 0_u32);
        let mut idle_since = None;
        if let Some(value) = ready(worker) {
            return Ok(value);
        }
        worker.idler.on_work();
        let mut handlers = self.handlers.map(RefCell::borrow_mut);
        loop {
            let spins = self.is_spinning(&worker.idler);
            // The hook may have taken any time.
            let pass = match empty_passes {
                1.. if !spins || empty_passes.is_multiple_of(STAGED_EVERY) => Pass::Single,
                1.. if !passes.is_multiple_of(HOOK_EVERY) => Pass::Spinning,
                _ if self.deadline.is_some() => Pass::Single,
                _ => Pass::Repeated,
            };
            worker.while_waiting();
            let work = worker.pass(handlers.as_deref_mut(), pass);
            if let Some(value) = ready(worker) {
                return Ok(value);
            }
            passes = passes.wrapping_add(1);
            let is_slow = work > 0 || !spins;
            if (passes.is_multiple_of(REVIEW_EVERY) || (is_slow && self.deadline.is_some()))
                && let Some(error) = review(&mut worker.engine)
            {
                return Err(error);
            }
            if let Some(hook) = &mut worker.hook
                && (is_slow || passes.is_multiple_of(HOOK_EVERY))
            {
                hook();
            }
            empty_passes = if work == 0 { empty_passes.wrapping_add(1) } else { 0 };
            let should_sleep = match self.idling {
                _ if work > 0 => {
                    idle_since = None;
                    worker.idler.on_work();
                    false
                }
                Idling::Auto | Idling::AutoUnder(_) => {
                    std::hint::spin_loop();
                    worker.idler.on_empty_pass(self.idling, &worker.counters)
                }
                Idling::Sleep | Idling::Nap
                    if idle_since.get_or_insert_with(Instant::now).elapsed()
                        >= SPIN_BEFORE_SLEEP =>
                {
                    true
                }
                Idling::Spin if !empty_passes.is_multiple_of(LONG_IDLE) => {
                    std::hint::spin_loop();
                    false
                }
                _ => {
                    std::thread::yield_now();
                    false
                }
            };
            if should_sleep {
                if let Some(error) = review(&mut worker.engine) {
                    return Err(error);
                }
                if !self.sleep(worker, handlers.as_deref_mut()) {
                    idle_since = None;
                    worker.idler.on_work();
                }
            }
        }
    }

    /// Whether the core spins at present.
    #[inline(always)]
    pub fn is_spinning(self, idler: &Idler) -> bool {
        self.idling.spins() && !idler.is_yielding()
    }

    /// One pass for the program's own loop, which tells whether there was anything to do. Only if it
    /// `may_sleep` can it sleep, and only for a moment.
    #[inline]
    pub fn poll(self, worker: &mut Worker, may_sleep: bool) -> bool {
        let work = worker.pass(self.handlers.map(RefCell::borrow_mut).as_deref_mut(), Pass::Single);
        worker.before_return_from(may_sleep);
        if work > 0 {
            worker.idler.on_work();
            return true;
        }
        match self.idling {
            Idling::Yield => std::thread::yield_now(),
            Idling::Auto | Idling::AutoUnder(_) => {
                let idling = if may_sleep { self.idling } else { Idling::Auto };
                if worker.idler.on_empty_pass(idling, &worker.counters) {
                    let latest = Instant::now() + LONGEST_IDLE;
                    let deadline = Some(self.deadline.map_or(latest, |own| own.min(latest)));
                    let mut handlers = self.handlers.map(RefCell::borrow_mut);
                    Wait { deadline, ..self }.sleep(worker, handlers.as_deref_mut());
                }
            }
            Idling::Spin | Idling::Sleep | Idling::Nap => {}
        }
        false
    }

    /// False if there turned out to be work instead.
    #[cold]
    fn sleep(self, worker: &mut Worker, handlers: Option<&mut Handlers>) -> bool {
        // Asking whether anything is still unread would miss a reading since the wait last looked.
        let awaits_reading =
            self.idling == Idling::Nap && worker.engine.transport.has_silent_readers();
        let is_nap = awaits_reading || worker.hook.is_some();
        let nap = is_nap.then(|| Instant::now() + NAP);
        let Some(wait_set) = worker.wait_set.clone() else { return false };
        let is_armed = wait_set.arm(worker, handlers, nap.or(self.deadline));
        if is_armed {
            worker.counters.bump(Counter::Sleeps);
            wait_set.sleep();
            wait_set.rise(&mut worker.engine.transport);
            worker.read_clock();
        }
        is_armed
    }

    /// For a wait whose end may come without any event, such as a local peer's reading.
    pub fn with_periodic_polls(self) -> Wait<'a> {
        match self.idling {
            Idling::Sleep | Idling::AutoUnder(_) => Wait { idling: Idling::Nap, ..self },
            _ => self,
        }
    }

    pub fn overdue(self) -> Option<Error> {
        self.deadline.filter(|&deadline| Instant::now() >= deadline).map(|_| Error::TimedOut)
    }

    /// The deadline has passed, or a watched group has failed.
    pub fn called_off(self, engine: &mut Engine) -> Option<Error> {
        self.called_off_for(engine, None)
    }

    /// A collective that is waited for is ended by its own group's failure in good time anyway.
    fn called_off_for(self, engine: &mut Engine, task: Option<TaskId>) -> Option<Error> {
        let (mut channel, protocols) = engine.split();
        protocols.collectives.alarm(task, &mut channel).or_else(|| self.overdue())
    }

    /// Waits until a collective, a call or a one-sided operation has ended, or the wait is called off.
    pub fn for_request(self, worker: &mut Worker, request: Request) -> Result<()> {
        worker.blocked_on = Some(request);
        let task = if let Request::Collective(task) = request { Some(task) } else { None };
        let has_ended = |engine: &mut Engine| engine.has_ended(request).then_some(());
        self.until(worker, has_ended, |engine| self.called_off_for(engine, task))
    }

    /// Says, after each look on the fast path that found nothing, whether to look again.
    #[inline(always)]
    pub fn spin_budget(self, idler: &Idler) -> impl FnMut(u32) -> bool + use<'a> {
        // While `auto` yields, the loop does that, since it sees when the sharing ends.
        let (mut spent, mut yields) = (if idler.is_yielding() { FAST_PATH_POLLS } else { 0 }, 0);
        move |cost| match self.idling {
            Idling::Spin | Idling::Auto | Idling::AutoUnder(_) => {
                spent += cost;
                spent < FAST_PATH_POLLS
            }
            // A yield can take a whole time slice, which a deadline has no room for.
            _ => {
                yields += 1;
                (yields < YIELDS && self.deadline.is_none()).then(std::thread::yield_now).is_some()
            }
        }
    }
}
