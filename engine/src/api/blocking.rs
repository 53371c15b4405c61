//! Blocking operations on messages, which use the caller's slices only while they wait.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::memory::Memory;
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::progress::engine::Engine;
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::rpc::Handlers;
use crate::protocol::tagged::Style;
use crate::transport::{Route, Urgency};

/// The fast path of a send, which does nothing if it fails.
#[inline(always)]
pub(super) fn try_send(worker: &mut Worker, to: Rank, tag: Tag, bytes: &[u8]) -> bool {
    let Some(to @ (peer, _)) = worker.engine.known_destination(to, tag) else { return false };
    let (mut channel, protocols) = worker.engine.split();
    let is_sent = protocols.messages.try_send(
        &mut channel,
        to,
        bytes,
        #[inline(always)]
        |peers, frame| peers.send_frame(peer, frame, Urgency::Now),
    );
    if is_sent && worker.engine.transport.is_packing() {
        worker.push_out();
    } else if is_sent {
        worker.after_send();
    }
    is_sent
}

pub(super) fn send(
    worker: &mut Worker,
    wait: Wait,
    to: Rank,
    tag: Tag,
    parts: &[&[u8]],
) -> Result<()> {
    let to = worker.engine.destination(to, tag);
    let (mut channel, protocols) = worker.engine.split();
    let (id, memory) = protocols.messages.occupy(Style::of_blocking(wait.deadline.is_some()));
    // SAFETY: the request is collected below, or by `finish`, which also does so when it unwinds.
    // That waits until nothing uses the memory, unless the request has a copy by then.
    *memory = unsafe { Memory::borrow(parts) };
    protocols.messages.start_send(&mut channel, id, to, None);
    if protocols.messages.success(id).is_some() {
        *protocols.messages.vacate(id) = Memory::Empty;
        worker.push_out();
        return Ok(());
    }
    let copied = |engine: &mut Engine| {
        let (mut channel, protocols) = engine.split();
        protocols.messages.try_copy_aside(&mut channel, id).map(|to| Ok(engine.describe(to)))
    };
    let sent = wait.finish(worker, id, copied).0.map(drop);
    // A send that is copied aside at once has not polled for the credit that would let it go.
    worker.after_send();
    sent
}

/// The fast path of a receive, which leaves no trace if it fails.
#[inline(always)]
pub(super) fn try_receive(
    worker: &mut Worker,
    wait: Wait,
    (source, tags): (Source, Tags),
    buffer: &mut [u8],
) -> Option<Status> {
    worker.before_fast_wait().then_some(())?;
    let pattern = worker.engine.known_pattern(source, tags)?;
    let (Engine { transport, transfers, protocols, .. }, mut keep_polling) =
        (&mut worker.engine, wait.spin_budget(&worker.idler));
    let keep_polling = |cost| wait.idling.spins() && keep_polling(cost);
    let envelope = transfers.is_sent().then(|| {
        protocols.messages.try_receive((transport, transfers), pattern, buffer, keep_polling)
    })??;
    // Credit may have come up, or a send may have been left packed.
    if !transfers.is_sent() || transport.is_packing() {
        worker.push_out();
    }
    Some(worker.engine.describe(envelope))
}

pub(super) fn receive(
    worker: &mut Worker,
    wait: Wait,
    (source, tags): (Source, Tags),
    parts: &mut [&mut [u8]],
) -> Result<Status> {
    let pattern = worker.engine.pattern(source, tags);
    let (mut channel, protocols) = worker.engine.split();
    let (id, memory) = protocols.messages.occupy(Style::of_blocking(wait.deadline.is_some()));
    // SAFETY: `finish` collects the request, also when it unwinds, and waits until nothing uses the
    // memory.
    *memory = unsafe { Memory::borrow_mut(parts) };
    protocols.messages.start_receive(&mut channel, id, pattern);
    wait.finish(worker, id, |_| None).0
}

pub(super) fn probe(worker: &mut Worker, wait: Wait, source: Source, tags: Tags) -> Result<Status> {
    let pattern =
        worker.engine.pattern(source, tags).map_err(|failure| worker.engine.error(failure))?;
    let review = |engine: &mut Engine| {
        wait.no_sender_error(engine, pattern.source()).or_else(|| wait.called_off(engine))
    };
    let found = wait.until(worker, None, |engine| engine.probe(&pattern), review);
    worker.settle();
    found?
}

pub(super) fn flush(worker: &mut Worker, wait: Wait, handlers: &mut Handlers) -> Result<()> {
    worker.progress(Some(handlers));
    let flushed = |engine: &mut Engine| engine.is_flushed().then_some(());
    wait.with_periodic_polls()
        .until(worker, Some(handlers), flushed, |engine| wait.called_off(engine))?;
    worker.engine.take_undelivered()
}

pub(super) fn ping(worker: &mut Worker, wait: Wait, rank: Rank) -> Result<Duration> {
    let (start, (mut channel, protocols)) = (Instant::now(), worker.engine.split());
    let peer = channel.peers.reach(rank)?;
    match channel.peers.table.route(peer) {
        Route::Own => {}
        Route::Gone => return Err(channel.peers.table.error(peer)),
        Route::Shm | Route::Net(_) => {
            let id = protocols.messages.ping(&mut channel, peer);
            wait.finish(worker, id, |_| None).0?;
        }
    }
    Ok(start.elapsed())
}
