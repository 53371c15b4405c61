//! How a send or a receive ends: waiting for it, giving it up at a deadline, and taking back its memory.

use std::time::{Duration, Instant};

use super::engine::Engine;
use super::request::Request;
use super::sleeping::NAP;
use super::waiting::Wait;
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::names::Status;
use crate::protocol::tagged::{Awaits, RequestId};

/// How long a peer may stand still past the deadline before a message is given up without it.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

impl Wait<'_> {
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
