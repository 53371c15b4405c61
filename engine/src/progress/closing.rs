//! Leaving a job: deliver what was sent, send each peer a close message, and report what did not
//! arrive.

use std::time::{Duration, Instant};

use super::engine::{Engine, Protocols};
use super::waiting::{Idling, Wait};
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::protocol::rpc::Failure;
use crate::wire::CloseReason;

/// How long a close message is repeated to a silent peer. One that has itself gone never
/// acknowledges it.
pub(crate) const LINGER: Duration = Duration::from_millis(500);

pub(crate) fn close(worker: &mut Worker, wait: Wait, reason: CloseReason) -> Result<()> {
    if reason == CloseReason::Failed {
        let (mut channel, protocols) = worker.engine.split();
        protocols.collectives.fail(&mut channel);
    }
    // A local peer whose handshake has not been answered yet is owed a close too.
    worker.handle_events(None);
    let (mut channel, Protocols { messages, collectives, calls, rma }) = worker.engine.split();
    messages.close(&mut channel, reason);
    calls.close(&mut channel);
    rma.close(&mut channel);
    if reason == CloseReason::Failed {
        messages.cancel_sends(&mut channel);
        // Anyone may be waiting for this core, whether there has been contact or not.
        channel.peers.connect_remaining(usize::MAX);
    }
    collectives.close(&mut channel);
    wait_for(worker, wait, Engine::is_drained);
    // A notice may be for a stranger that has long gone.
    wait_for(worker, linger(wait), Engine::is_idle);

    let mismatch = worker.engine.collectives.unreported(&worker.engine.transport.table);
    let unfinished = worker
        .engine
        .unflushed()
        .or_else(|| worker.engine.collectives.unfinished())
        .or_else(|| worker.engine.rma.unfinished());
    let overdue = unfinished.map(|peer| Error::Undelivered {
        rank: worker.engine.transport.table.rank(peer),
        reason: "the time for closing ran out".into(),
    });
    let unhandled =
        (!worker.engine.calls.is_flushed()).then(|| Failure::TimedOut.error(true, None));
    let undelivered = worker.engine.take_undelivered().and(unhandled.map_or(Ok(()), Err));
    let (mut channel, protocols) = worker.engine.split();
    protocols.messages.cancel_sends(&mut channel);
    protocols.rma.stop(&mut channel);
    if !protocols.collectives.is_finished() {
        // A scope may still wait for one.
        protocols.collectives.fail(&mut channel);
    }
    worker.progress(None);
    worker
        .wait_set
        .iter()
        .for_each(|wait_set| wait_set.forget_local_peers(&worker.engine.transport));
    // To a peer that is short of messages, this is no orderly end.
    worker.engine.transport.close(if overdue.is_some() { CloseReason::Failed } else { reason });
    await_close(worker, wait);
    mismatch.map_or(undelivered, Err).and(overdue.map_or(Ok(()), Err))
}

/// A peer that goes on sending has had neither the close message nor the acknowledgement in it, and
/// would report its messages as undelivered. If it never hears, its link ends with the peer
/// time-out.
fn await_close(worker: &mut Worker, wait: Wait) {
    loop {
        wait_for(worker, linger(wait), |engine| engine.transport.is_closed());
        if !worker.engine.transport.take_missed_close() || wait.overdue().is_some() {
            return;
        }
    }
}

/// A core that was leaked on a thread that has ended would keep its peers waiting for ever.
#[cold]
pub(crate) fn close_forgotten(worker: &mut Worker) {
    let rank = worker.engine.transport.table.job.own;
    tracing::warn!("rank {rank} has failed: its thread ended without dropping the core");
    worker.hook = None;
    let _ = close(
        worker,
        linger(Wait { idling: Idling::Yield, deadline: None, handlers: None }),
        CloseReason::Failed,
    );
}

fn linger(wait: Wait<'_>) -> Wait<'_> {
    Wait { deadline: Some(Instant::now() + LINGER), ..wait }
}

/// Waits until `test` holds or the deadline passes.
fn wait_for(worker: &mut Worker, wait: Wait, test: impl Fn(&Engine) -> bool) {
    worker.progress(None);
    let ready = |engine: &mut Engine| test(engine).then_some(());
    let _ = wait.with_periodic_polls().until(worker, ready, |_| wait.overdue());
}
