//! How a blocking call waits: idling, deadlines, and noticing a wait that can never end.

use std::time::{Duration, Instant};

use super::engine::Engine;
use super::sleeping::NAP;
use super::watching::Block;
use super::worker::Worker;
use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::names::{Peer, Status};
use crate::protocol::tagged::{Awaits, Lent, Memory};
use crate::wire::frame::RequestId;

/// A spinning wait looks at the clock and at its prospects once in so many turns.
const REVIEW_EVERY: u32 = 64;
/// And runs the program's hook once in so many empty ones, which is about once a microsecond.
const HOOK_EVERY: u32 = 32;
/// Empty turns after which even a spinning core offers its CPU, in case another job has pinned a
/// core there too: some hundreds of microseconds.
const LONG_IDLE: u32 = 1 << 14;
/// A core that may sleep first stays awake for this long, since waking takes about as long.
const DROWSE: Duration = Duration::from_micros(20);
/// How long a peer may stand still past the deadline before a message is given up without it.
const STANDSTILL: Duration = Duration::from_secs(1);

/// What a core does when a turn found nothing to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Idling {
    Spin,
    /// It shares its CPU with other ranks.
    Yield,
    /// It yields for a moment, and then sleeps until there is work.
    Sleep,
    /// The same, but in short spells while shared memory is open, where reading wakes nobody.
    Nap,
}

#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub idling: Idling,
    pub deadline: Option<Instant>,
}

impl Wait {
    /// Takes turns until `ready` gives a value or, more rarely asked, `review` gives an error.
    #[inline]
    pub fn until<T>(
        self,
        worker: &mut Worker,
        lent: &mut Lent<'_, '_>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        review: impl FnMut(&mut Engine) -> Option<Error>,
    ) -> Result<T> {
        self.watching(worker, lent, |worker| ready(&mut worker.engine), review)
    }

    /// Takes turns until one has had work, unless one has since this last returned.
    pub fn for_news(self, worker: &mut Worker, lent: &mut Lent<'_, '_>) -> Result<()> {
        // News that came in other calls may be a request that has not been handled yet.
        worker.turn(lent);
        let has_news = |worker: &mut Worker| std::mem::take(&mut worker.has_news).then_some(());
        self.watching(worker, lent, has_news, |engine| self.called_off(engine))?;
        self.overdue().map_or(Ok(()), Err)
    }

    #[inline]
    fn watching<T>(
        self,
        worker: &mut Worker,
        lent: &mut Lent<'_, '_>,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
        mut review: impl FnMut(&mut Engine) -> Option<Error>,
    ) -> Result<T> {
        let (mut turns, mut empty_turns) = (0_u32, 0_u32);
        let mut idle_since = None;
        if let Some(value) = ready(worker) {
            return Ok(value);
        }
        loop {
            let work = worker.turn(lent);
            if let Some(value) = ready(worker) {
                return Ok(value);
            }
            turns = turns.wrapping_add(1);
            let is_slow = work > 0 || self.idling != Idling::Spin;
            if (turns.is_multiple_of(REVIEW_EVERY) || (is_slow && self.deadline.is_some()))
                && let Some(error) = review(&mut worker.engine)
            {
                return Err(error);
            }
            if let Some(hook) = &mut worker.hook
                && (is_slow || turns.is_multiple_of(HOOK_EVERY))
            {
                hook();
            }
            empty_turns = if work == 0 { empty_turns.wrapping_add(1) } else { 0 };
            match self.idling {
                _ if work > 0 => idle_since = None,
                Idling::Sleep | Idling::Nap
                    if idle_since.get_or_insert_with(Instant::now).elapsed() >= DROWSE =>
                {
                    if let Some(error) = review(&mut worker.engine) {
                        return Err(error);
                    }
                    if !self.sleep(worker, lent) {
                        idle_since = None;
                    }
                }
                Idling::Spin if !empty_turns.is_multiple_of(LONG_IDLE) => std::hint::spin_loop(),
                _ => std::thread::yield_now(),
            }
        }
    }

    /// False if there turned out to be work instead.
    #[cold]
    fn sleep(self, worker: &mut Worker, lent: &mut Lent<'_, '_>) -> bool {
        // Asking whether anything is still unread would miss a reading since the wait last looked.
        let awaits_reading = self.idling == Idling::Nap && worker.engine.peers.local.is_some();
        let is_nap = awaits_reading || worker.hook.is_some();
        let nap = is_nap.then(|| Instant::now() + NAP);
        let Some(bed) = worker.bed.clone() else { return false };
        let is_armed = bed.arm(worker, lent, nap.or(self.deadline));
        if is_armed {
            worker.counters.bump(Counter::Sleeps);
            worker.signals.while_asleep(|| bed.sleep());
            bed.rise(&mut worker.engine.peers);
            worker.read_clock();
        }
        is_armed
    }

    /// For a wait whose end may come without any event, such as a neighbour's reading.
    pub fn napping(self) -> Wait {
        Wait {
            idling: if self.idling == Idling::Sleep { Idling::Nap } else { self.idling },
            ..self
        }
    }

    pub fn overdue(self) -> Option<Error> {
        self.deadline.filter(|&deadline| Instant::now() >= deadline).map(|_| Error::TimedOut)
    }

    /// The deadline has passed, or a watched group has failed.
    pub fn called_off(self, engine: &mut Engine) -> Option<Error> {
        engine.collectives.alarm(None, &mut engine.peers).or_else(|| self.overdue())
    }

    /// Why there is no point in waiting for a message from `source`.
    pub fn hopeless(self, engine: &Engine, source: Option<Peer>) -> Option<Error> {
        // Someone who waits a while for a message to self expects the time to run out.
        let only_own = source == Some(Peer::OWN) || engine.peers.table.directory.size() == 1;
        engine.hopeless(source).filter(|_| !(only_own && self.deadline.is_some()))
    }

    /// Waits for a request and collects it. `early` may let go of it before it has ended, and
    /// says what to report then.
    #[inline]
    pub fn finish(
        self,
        worker: &mut Worker,
        id: RequestId,
        lent: &mut Lent<'_, '_>,
        mut early: impl FnMut(&mut Engine) -> Option<Result<Status>>,
    ) -> (Result<Status>, Memory) {
        let mut late = None;
        worker.blocked_on = Some(Block::Request(id));
        let guard = CancelOnUnwind { worker: &mut *worker, id };
        let ready = |engine: &mut Engine| match engine.messages.is_done(id) {
            true => Some(None),
            false => early(engine).map(Some),
        };
        let waited =
            self.until(guard.worker, lent, ready, |engine| self.review(engine, id, &mut late));
        let worker = &mut *guard.worker;
        let ended = match waited {
            Ok(Some(status)) => (status, Memory::Lent),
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

    /// A deadline ends the wait for a match. An announcement is taken back only with the
    /// receiver's consent, and a matched message is let finish, since giving up on either would
    /// harm the other end. Both last only while the peer is seen to move.
    fn review(self, engine: &mut Engine, id: RequestId, late: &mut Option<Late>) -> Option<Error> {
        let (peer, error) = match engine.messages.awaits(id) {
            Awaits::Message(source) => {
                return self.hopeless(engine, source).or_else(|| self.called_off(engine));
            }
            Awaits::Room | Awaits::Nothing => return self.called_off(engine),
            Awaits::Match(peer) => (peer, self.called_off(engine)?),
            Awaits::Bytes(peer) => (peer, Error::Abandoned { rank: engine.peers.table.rank(peer) }),
        };
        self.called_off(engine)?;
        if late.is_none() {
            engine.messages.ask_to_withdraw(id);
        }
        let moved = engine.messages.moved(id, peer);
        let since =
            late.filter(|late| late.moved == moved).map_or_else(Instant::now, |late| late.since);
        *late = Some(Late { moved, since });
        (since.elapsed() >= STANDSTILL).then_some(error)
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
    if worker.engine.messages.is_exposed(id)
        && let Err(error) = recall(worker, id)
    {
        return (Err(error), worker.engine.messages.collect(id).1);
    }
    let (outcome, memory) = worker.engine.messages.collect(id);
    (worker.engine.status(outcome), memory)
}

/// Waits until no device and no neighbour uses a request's memory, which as a rule takes some
/// microseconds. A neighbour that has been stopped in the middle of a write keeps a buffer, and is
/// waited for if the memory is borrowed.
#[cold]
fn recall(worker: &mut Worker, id: RequestId) -> Result<()> {
    let (writer, start) = (worker.engine.messages.recall(id), Instant::now());
    while worker.engine.messages.is_exposed(id) {
        worker.turn(&mut Lent::Nothing);
        if let Some(peer) = writer.filter(|_| start.elapsed() >= STANDSTILL) {
            return Err(Error::Abandoned { rank: worker.engine.peers.table.rank(peer) });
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

/// A log subscriber can panic inside a turn. The request must not outlive its call's slices then.
struct CancelOnUnwind<'a> {
    worker: &'a mut Worker,
    id: RequestId,
}

impl Drop for CancelOnUnwind<'_> {
    fn drop(&mut self) {
        drop(collect(self.worker, self.id));
    }
}
