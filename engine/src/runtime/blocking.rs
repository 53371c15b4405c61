//! The calls that wait, and use the caller's slices only while they do.

use std::time::{Duration, Instant};

use super::driver::Driver;
use super::engine::Engine;
use super::waiting::{Idling, Wait};
use crate::connect::Route;
use crate::error::Result;
use crate::message::{Data, Lent, Memory, total_len};
use crate::names::{Rank, Source, Status, Tag, Tags};

#[inline]
pub(super) fn send(
    driver: &mut Driver,
    wait: Wait,
    to: Rank,
    tag: Tag,
    parts: &[&[u8]],
) -> Result<()> {
    let to = driver.engine.envelope(to, tag, total_len(parts));
    let to = to.map_err(|failure| driver.engine.error(failure))?;
    let Engine { peers, messages, .. } = &mut driver.engine;
    if let Some(outcome) = messages.try_send(peers, to, parts) {
        driver.send_now(to.peer);
        return driver.engine.status(outcome).map(drop);
    }
    let id = messages.send(to, Memory::Lent);
    let copied = |engine: &mut Engine| {
        engine.messages.try_copy_aside(id, parts).then(|| engine.status(Ok(to)))
    };
    wait.finish(driver, id, &mut Lent::Source(parts), copied).0.map(drop)
}

/// The short way for a small message from a neighbour, which leaves no trace if it fails.
#[inline(always)]
pub(super) fn try_receive(
    driver: &mut Driver,
    wait: Wait,
    (source, tags): (Source, Tags),
    buffer: &mut [u8],
) -> Option<Status> {
    /// A microsecond or two. After a longer wait, the general way costs little by comparison.
    const LOOKS: u32 = 2048;
    driver.keep_up();
    let pattern = driver.engine.pattern(source, tags).ok()?;
    let looks = if wait.idling == Idling::Spin { LOOKS } else { 1 };
    let Engine { peers, messages, .. } = &mut driver.engine;
    let envelope = messages.try_receive(peers, pattern, buffer, looks)?;
    // Only credit can have come up.
    if !messages.is_idle() {
        driver.turn(&mut Lent::Nothing);
    }
    Some(driver.engine.describe(envelope))
}

#[inline]
pub(super) fn receive(
    driver: &mut Driver,
    wait: Wait,
    (source, tags): (Source, Tags),
    mut data: Data,
    lent: &mut Lent<'_, '_>,
) -> (Result<Status>, Memory) {
    // A sender that is stopped while it writes would keep the call past any deadline.
    data.may_be_written = wait.deadline.is_none();
    match driver.engine.pattern(source, tags) {
        Ok(pattern) => {
            let id = driver.engine.messages.receive(pattern, data, lent);
            wait.finish(driver, id, lent, |_| None)
        }
        Err(failure) => (Err(driver.engine.error(failure)), data.memory),
    }
}

pub(super) fn probe(driver: &mut Driver, wait: Wait, source: Source, tags: Tags) -> Result<Status> {
    let pattern =
        driver.engine.pattern(source, tags).map_err(|failure| driver.engine.error(failure))?;
    let review = |engine: &mut Engine| {
        wait.hopeless(engine, pattern.source()).or_else(|| wait.called_off(engine))
    };
    let found = wait.until(driver, &mut Lent::Nothing, |engine| engine.probe(&pattern), review);
    driver.settle();
    found?
}

pub(super) fn flush(driver: &mut Driver, wait: Wait, lent: &mut Lent<'_, '_>) -> Result<()> {
    driver.turn(lent);
    let flushed = |engine: &mut Engine| engine.is_flushed().then_some(());
    wait.napping().until(driver, lent, flushed, |engine| wait.called_off(engine))?;
    driver.engine.take_undelivered()
}

pub(super) fn ping(driver: &mut Driver, wait: Wait, rank: Rank) -> Result<Duration> {
    let start = Instant::now();
    let peer = driver.engine.peers.reach(rank)?;
    match driver.engine.peers.table.route(peer) {
        Route::Own => {}
        Route::Gone => return Err(driver.engine.peers.table.error(peer)),
        Route::Shm | Route::Network(_) => {
            let id = driver.engine.messages.ping(peer);
            wait.finish(driver, id, &mut Lent::Nothing, |_| None).0?;
        }
    }
    Ok(start.elapsed())
}
