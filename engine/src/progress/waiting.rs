//! How a blocking operation waits: idling, deadlines, and noticing a wait that can never end.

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
use crate::memory::Memory;
use crate::names::Status;
use crate::protocol::collective::TaskId;
use crate::protocol::rpc::Handlers;
use crate::protocol::tagged::{Awaits, RequestId};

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
/// How long a peer may stand still past the deadline before a message is given up without it.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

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

    /// Why there is no point in waiting for that.
    pub fn hopeless(self, engine: &Engine, awaits: Awaits) -> Option<Error> {
        let (error, is_only_own) = match awaits {
            Awaits::Message(senders) => {
                (engine.no_sender_error(senders)?, engine.is_only_own(senders))
            }
            Awaits::OwnReceive => {
                let reason = "a synchronous send to this core itself would wait for ever; \
                              start its receive first";
                (Error::invalid(reason), true)
            }
            _ => return None,
        };
        // Someone who waits a while for this core itself expects the time to run out.
        (!(is_only_own && self.deadline.is_some())).then_some(error)
    }

    /// Waits for a request and collects it. `early` may let go of it before it has ended, and
    /// says what to report then.
    #[inline]
    pub fn finish(
        self,
        worker: &mut Worker,
        id: RequestId,
        mut early: impl FnMut(&mut Engine) -> Option<Result<Status>>,
    ) -> (Result<Status>, Memory) {
        let mut late = None;
        worker.blocked_on = Some(Request::Message(id));
        let guard = CancelOnUnwind { worker: &mut *worker, id };
        let ready = |engine: &mut Engine| match engine.messages.is_done(id) {
            true => Some(None),
            false => early(engine).map(Some),
        };
        let waited = self.until(guard.worker, ready, |engine| self.review(engine, id, &mut late));
        let worker = &mut *guard.worker;
        let ended = match waited {
            Ok(Some(status)) => (status, Memory::Empty),
            waited => {
                let (status, memory) = collect(worker, id);
                // Only calling off the wait can have cancelled it, here or by asking the receiver.
                let explain = |error| match error {
                    Error::Cancelled => waited
                        .err()
                        .or_else(|| self.called_off(&mut worker.engine))
                        .unwrap_or(Error::TimedOut),
                    other => other,
                };
                (status.map_err(explain), memory)
            }
        };
        worker.settle();
        std::mem::forget(guard);
        ended
    }

    /// A deadline ends the wait for a match. An RTS is taken back only with the
    /// receiver's consent, and a matched message is let finish, since giving up on either would
    /// harm the other end. Both last only while the peer is seen to move.
    fn review(self, engine: &mut Engine, id: RequestId, late: &mut Option<Late>) -> Option<Error> {
        let (peer, error) = match engine.awaits(Request::Message(id)) {
            awaits @ (Awaits::Message(_) | Awaits::OwnReceive) => {
                return self.hopeless(engine, awaits).or_else(|| self.called_off(engine));
            }
            Awaits::Room | Awaits::Nothing => return self.called_off(engine),
            Awaits::Match(peer) => (peer, self.called_off(engine)?),
            Awaits::Bytes(peer) => {
                (peer, Error::Abandoned { rank: engine.transport.table.rank(peer) })
            }
        };
        self.called_off(engine)?;
        let (mut channel, protocols) = engine.split();
        if late.is_none() {
            protocols.messages.ask_to_withdraw(&mut channel, id);
        }
        let moved = channel.transfers.progress_mark(
            channel.peers,
            peer,
            protocols.messages.transfer_of(id),
        );
        let since =
            late.filter(|late| late.moved == moved).map_or_else(Instant::now, |late| late.since);
        *late = Some(Late { moved, since });
        (since.elapsed() >= STALL_TIMEOUT).then(|| {
            match protocols.messages.give_up_undecided(&mut channel, id) {
                true => Error::InDoubt { rank: channel.peers.table.rank(peer) },
                false => error,
            }
        })
    }
}

/// Takes a request's result and memory. One that has not ended is cancelled first.
#[inline(always)]
pub(crate) fn collect(worker: &mut Worker, id: RequestId) -> (Result<Status>, Memory) {
    match worker.engine.messages.success(id) {
        Some(envelope) => (
            Ok(worker.engine.describe(envelope)),
            std::mem::take(worker.engine.messages.vacate(id)),
        ),
        None => collect_failed(worker, id),
    }
}

#[inline(never)]
fn collect_failed(worker: &mut Worker, id: RequestId) -> (Result<Status>, Memory) {
    let taken_back = take_back(worker, id);
    let (mut channel, protocols) = worker.engine.split();
    let (outcome, memory) = protocols.messages.collect(&mut channel, id);
    (taken_back.and_then(|()| worker.engine.status(outcome)), memory)
}

/// Cancels a request, and waits until no device and no peer uses its memory, which as a rule takes
/// some microseconds, or a round trip for a send whose bytes have followed its RTS. A local peer that
/// has been stopped in the middle of a write keeps a buffer, and is waited for if the memory is borrowed.
fn take_back(worker: &mut Worker, id: RequestId) -> Result<()> {
    let is_exposed = |engine: &Engine| engine.messages.is_exposed(&engine.transfers, id);
    if !is_exposed(&worker.engine) {
        return Ok(());
    }
    let (mut channel, protocols) = worker.engine.split();
    let (writer, start) = (protocols.messages.cancel(&mut channel, id), Instant::now());
    while is_exposed(&worker.engine) {
        worker.progress(None);
        if !is_exposed(&worker.engine) {
            break;
        }
        let Engine { transport, transfers, protocols, .. } = &worker.engine;
        let transfer = protocols.messages.transfer_of(id);
        let is_read = transfer.is_some_and(|it| transfers.is_send_exposed(it));
        if let Some(peer) = writer.filter(|_| start.elapsed() >= STALL_TIMEOUT && !is_read) {
            let rank = transport.table.rank(peer);
            return Err(match transfer.is_some_and(|it| transfers.is_undecided(it)) {
                true => Error::InDoubt { rank },
                false => Error::Abandoned { rank },
            });
        } else if start.elapsed() >= NAP {
            std::thread::sleep(NAP);
        }
    }
    Ok(())
}

/// A request that has outlived its deadline, and since when its peer has not moved.
#[derive(Clone, Copy)]
struct Late {
    moved: u64,
    since: Instant,
}

/// Runs `work`, and if that unwinds, ends the request first.
#[inline(always)]
pub(crate) fn cancelling_on_unwind<T>(
    worker: &mut Worker,
    id: RequestId,
    work: impl FnOnce(&mut Worker) -> T,
) -> T {
    let guard = CancelOnUnwind { worker, id };
    let value = work(guard.worker);
    std::mem::forget(guard);
    value
}

/// A log subscriber can panic inside a pass. The request must not outlive its operation's slices
/// then.
struct CancelOnUnwind<'a> {
    worker: &'a mut Worker,
    id: RequestId,
}

impl Drop for CancelOnUnwind<'_> {
    fn drop(&mut self) {
        drop(collect(self.worker, self.id));
    }
}
