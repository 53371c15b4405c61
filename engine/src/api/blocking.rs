//! The calls that wait, and use the caller's slices only while they do.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::progress::engine::Engine;
use crate::progress::waiting::{Idling, Wait};
use crate::progress::worker::Worker;
use crate::protocol::tagged::{Data, Lent, Memory, total_len};
use crate::transport::Route;

#[inline]
pub(super) fn send(
    worker: &mut Worker,
    wait: Wait,
    to: Rank,
    tag: Tag,
    parts: &[&[u8]],
) -> Result<()> {
    let to = worker.engine.envelope(to, tag, total_len(parts));
    let to = to.map_err(|failure| worker.engine.error(failure))?;
    let Engine { peers, messages, .. } = &mut worker.engine;
    if let Some(outcome) = messages.try_send(peers, to, parts) {
        worker.send_now(to.peer);
        return worker.engine.status(outcome).map(drop);
    }
    let id = messages.send(to, Memory::Lent);
    let copied = |engine: &mut Engine| {
        engine.messages.try_copy_aside(id, parts).then(|| engine.status(Ok(to)))
    };
    wait.finish(worker, id, &mut Lent::Source(parts), copied).0.map(drop)
}

/// The short way for a small message from a neighbour, which leaves no trace if it fails.
#[inline(always)]
pub(super) fn try_receive(
    worker: &mut Worker,
    wait: Wait,
    (source, tags): (Source, Tags),
    buffer: &mut [u8],
) -> Option<Status> {
    /// A microsecond or two. After a longer wait, the general way costs little by comparison.
    const LOOKS: u32 = 2048;
    worker.keep_up();
    let pattern = worker.engine.pattern(source, tags).ok()?;
    let looks = if wait.idling == Idling::Spin { LOOKS } else { 1 };
    let Engine { peers, messages, .. } = &mut worker.engine;
    let envelope = messages.try_receive(peers, pattern, buffer, looks)?;
    // Only credit can have come up.
    if !messages.is_idle() {
        worker.turn(&mut Lent::Nothing);
    }
    Some(worker.engine.describe(envelope))
}

#[inline]
pub(super) fn receive(
    worker: &mut Worker,
    wait: Wait,
    (source, tags): (Source, Tags),
    mut data: Data,
    lent: &mut Lent<'_, '_>,
) -> (Result<Status>, Memory) {
    // A sender that is stopped while it writes would keep the call past any deadline.
    data.may_be_written = wait.deadline.is_none();
    match worker.engine.pattern(source, tags) {
        Ok(pattern) => {
            let id = worker.engine.messages.receive(pattern, data, lent);
            wait.finish(worker, id, lent, |_| None)
        }
        Err(failure) => (Err(worker.engine.error(failure)), data.memory),
    }
}

pub(super) fn probe(worker: &mut Worker, wait: Wait, source: Source, tags: Tags) -> Result<Status> {
    let pattern =
        worker.engine.pattern(source, tags).map_err(|failure| worker.engine.error(failure))?;
    let review = |engine: &mut Engine| {
        wait.hopeless(engine, pattern.source()).or_else(|| wait.called_off(engine))
    };
    let found = wait.until(worker, &mut Lent::Nothing, |engine| engine.probe(&pattern), review);
    worker.settle();
    found?
}

pub(super) fn flush(worker: &mut Worker, wait: Wait, lent: &mut Lent<'_, '_>) -> Result<()> {
    worker.turn(lent);
    let flushed = |engine: &mut Engine| engine.is_flushed().then_some(());
    wait.napping().until(worker, lent, flushed, |engine| wait.called_off(engine))?;
    worker.engine.take_undelivered()
}

pub(super) fn ping(worker: &mut Worker, wait: Wait, rank: Rank) -> Result<Duration> {
    let start = Instant::now();
    let peer = worker.engine.peers.reach(rank)?;
    match worker.engine.peers.table.route(peer) {
        Route::Own => {}
        Route::Gone => return Err(worker.engine.peers.table.error(peer)),
        Route::Shm | Route::Network(_) => {
            let id = worker.engine.messages.ping(peer);
            wait.finish(worker, id, &mut Lent::Nothing, |_| None).0?;
        }
    }
    Ok(start.elapsed())
}
