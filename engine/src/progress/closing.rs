//! Leaving a job: deliver what was sent, say goodbye, and report what did not arrive.

use std::time::{Duration, Instant};

use super::engine::Engine;
use super::waiting::{Idling, Wait};
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::names::Peer;
use crate::protocol::rpc::Failure;
use crate::protocol::tagged::Lent;
use crate::wire::CloseReason;

/// How long a goodbye is repeated to a silent peer. One that has itself gone never acknowledges it.
pub(crate) const LINGER: Duration = Duration::from_millis(500);

pub(crate) fn close(worker: &mut Worker, wait: Wait, farewell: CloseReason) -> Result<()> {
    if farewell == CloseReason::Failed {
        worker.engine.collectives.fail(&worker.engine.peers.table);
    }
    // A neighbour whose call has not been answered yet is owed a goodbye too.
    worker.attend(&mut Lent::Nothing);
    worker.engine.messages.close(farewell);
    worker.engine.calls.close();
    if farewell == CloseReason::Failed {
        worker.engine.messages.cancel_sends();
        // Anyone may be waiting for this core, whether there has been contact or not.
        worker.engine.peers.contact_strangers(usize::MAX);
    }
    worker.engine.collectives.close(&mut worker.engine.peers);
    wait_for(worker, wait, Engine::is_drained);
    // A notice may be for a stranger that has long gone.
    wait_for(worker, linger(wait), |engine| engine.collectives.is_idle());
    let mismatch = worker.engine.collectives.unreported(&worker.engine.peers.table);
    let unfinished = worker.engine.unflushed().or_else(|| worker.engine.collectives.unfinished());
    let overdue = unfinished.map(|peer| Error::Undelivered {
        rank: worker.engine.peers.table.rank(peer),
        reason: "the time for closing ran out".into(),
    });
    let unhandled =
        (!worker.engine.calls.is_flushed()).then(|| Failure::TimedOut.error(true, None));
    let undelivered = worker.engine.take_undelivered().and(unhandled.map_or(Ok(()), Err));
    worker.engine.messages.cancel_sends();
    worker.turn(&mut Lent::Nothing);
    worker.bed.iter().for_each(|bed| bed.forget_neighbours(&worker.engine.peers));
    // To a peer that is short of messages, this is no orderly end.
    worker.engine.peers.leave(if overdue.is_some() { CloseReason::Failed } else { farewell });
    take_leave(worker, wait);
    mismatch.map_or(undelivered, Err).and(overdue.map_or(Ok(()), Err))
}

/// A peer that goes on sending has had neither the goodbye nor the acknowledgement in it, and would
/// report its messages as undelivered. If it never hears, its link ends with the peer time-out.
fn take_leave(worker: &mut Worker, wait: Wait) {
    loop {
        wait_for(worker, linger(wait), |engine| engine.peers.has_left());
        if !worker.engine.peers.take_missed_goodbye() || wait.overdue().is_some() {
            return;
        }
    }
}

/// A core that was leaked on a thread that has ended would keep its peers waiting for ever.
#[cold]
pub(crate) fn close_forgotten(worker: &mut Worker) {
    let rank = worker.engine.peers.table.rank(Peer::OWN);
    tracing::warn!("rank {rank} has failed: its thread ended without dropping the core");
    worker.hook = None;
    let _ =
        close(worker, linger(Wait { idling: Idling::Yield, deadline: None }), CloseReason::Failed);
}

fn linger(wait: Wait) -> Wait {
    Wait { deadline: Some(Instant::now() + LINGER), ..wait }
}

/// Waits until `test` holds or the deadline passes.
fn wait_for(worker: &mut Worker, wait: Wait, test: impl Fn(&Engine) -> bool) {
    worker.turn(&mut Lent::Nothing);
    let ready = |engine: &mut Engine| test(engine).then_some(());
    let _ = wait.napping().until(worker, &mut Lent::Nothing, ready, |_| wait.overdue());
}
