//! Leaving a job: deliver what was sent, say goodbye, and report what did not arrive.

use std::time::{Duration, Instant};

use super::driver::Driver;
use super::engine::Engine;
use super::waiting::{Idling, Wait};
use crate::calls::Failure;
use crate::error::{Error, Result};
use crate::message::Lent;
use crate::names::Peer;
use crate::wire::Farewell;

/// How long a goodbye is repeated to a silent peer. One that has itself gone never acknowledges it.
pub(super) const LINGER: Duration = Duration::from_millis(500);

pub(super) fn close(driver: &mut Driver, wait: Wait, farewell: Farewell) -> Result<()> {
    if farewell == Farewell::Failed {
        driver.engine.collectives.fail(&driver.engine.peers.table);
    }
    // A neighbour whose call has not been answered yet is owed a goodbye too.
    driver.attend(&mut Lent::Nothing);
    driver.engine.messages.close(farewell);
    driver.engine.calls.close();
    if farewell == Farewell::Failed {
        driver.engine.messages.cancel_sends();
        // Anyone may be waiting for this core, whether there has been contact or not.
        driver.engine.peers.contact_strangers(usize::MAX);
    }
    driver.engine.collectives.close(&mut driver.engine.peers);
    wait_for(driver, wait, Engine::is_drained);
    // A notice may be for a stranger that has long gone.
    wait_for(driver, linger(wait), |engine| engine.collectives.is_idle());
    let mismatch = driver.engine.collectives.unreported(&driver.engine.peers.table);
    let unfinished = driver.engine.unflushed().or_else(|| driver.engine.collectives.unfinished());
    let overdue = unfinished.map(|peer| Error::Undelivered {
        rank: driver.engine.peers.table.rank(peer),
        reason: "the time for closing ran out".into(),
    });
    let unhandled =
        (!driver.engine.calls.is_flushed()).then(|| Failure::TimedOut.error(true, None));
    let undelivered = driver.engine.take_undelivered().and(unhandled.map_or(Ok(()), Err));
    driver.engine.messages.cancel_sends();
    driver.turn(&mut Lent::Nothing);
    driver.bed.iter().for_each(|bed| bed.forget_neighbours(&driver.engine.peers));
    // To a peer that is short of messages, this is no orderly end.
    driver.engine.peers.leave(if overdue.is_some() { Farewell::Failed } else { farewell });
    take_leave(driver, wait);
    mismatch.map_or(undelivered, Err).and(overdue.map_or(Ok(()), Err))
}

/// A peer that goes on sending has had neither the goodbye nor the acknowledgement in it, and would
/// report its messages as undelivered. If it never hears, its link ends with the peer time-out.
fn take_leave(driver: &mut Driver, wait: Wait) {
    loop {
        wait_for(driver, linger(wait), |engine| engine.peers.has_left());
        if !driver.engine.peers.take_missed_goodbye() || wait.overdue().is_some() {
            return;
        }
    }
}

/// A core that was leaked on a thread that has ended would keep its peers waiting for ever.
#[cold]
pub(super) fn close_forgotten(driver: &mut Driver) {
    let rank = driver.engine.peers.table.rank(Peer::OWN);
    tracing::warn!("rank {rank} has failed: its thread ended without dropping the core");
    driver.hook = None;
    let _ = close(driver, linger(Wait { idling: Idling::Yield, deadline: None }), Farewell::Failed);
}

fn linger(wait: Wait) -> Wait {
    Wait { deadline: Some(Instant::now() + LINGER), ..wait }
}

/// Waits until `test` holds or the deadline passes.
fn wait_for(driver: &mut Driver, wait: Wait, test: impl Fn(&Engine) -> bool) {
    driver.turn(&mut Lent::Nothing);
    let ready = |engine: &mut Engine| test(engine).then_some(());
    let _ = wait.napping().until(driver, &mut Lent::Nothing, ready, |_| wait.overdue());
}
