//! Blocking operations on messages, which use the caller's slices only while they wait.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::memory::{Memory, Node};
use crate::names::{Rank, Source, Status};
use crate::progress::engine::Engine;
use crate::progress::messages::Labels;
use crate::progress::waiting::Wait;
use crate::progress::worker::{Pass, Worker};
use crate::protocol::tagged::{Awaits, SendOptions, Style};
use crate::transport::Urgency;
use crate::wire::tagged::Label;

/// The fast path of a send, which does nothing if it fails.
#[inline(always)]
pub(super) fn try_send(worker: &mut Worker, to: Rank, label: Label, bytes: &[u8]) -> bool {
    let Some(to @ (peer, _)) = worker.engine.known_destination(to, label) else { return false };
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

pub(super) fn send_parts(
    worker: &mut Worker,
    wait: Wait,
    to: (Rank, Label),
    parts: &[&[u8]],
) -> Result<()> {
    // SAFETY: it goes to a send, which has done with it when it returns or unwinds.
    send(worker, wait, to, unsafe { Memory::borrow(parts) }, SendOptions::default()).0
}

/// When this returns or unwinds, nothing uses `source` any more. It comes back unless it has been
/// replaced by a copy.
pub(super) fn send(
    worker: &mut Worker,
    wait: Wait,
    (to, label): (Rank, Label),
    source: Memory,
    options: SendOptions,
) -> (Result<()>, Memory) {
    let to = worker.engine.destination(to, label);
    let (mut channel, protocols) = worker.engine.split();
    let (id, memory) = protocols.messages.occupy(Style::of_blocking(wait.deadline.is_some()));
    *memory = source;
    protocols.messages.start_send(&mut channel, id, to, options);
    if protocols.messages.success(id).is_some() {
        let memory = std::mem::take(protocols.messages.vacate(id));
        worker.push_out();
        return (Ok(()), memory);
    }
    let copied = |engine: &mut Engine| {
        let (mut channel, protocols) = engine.split();
        protocols.messages.try_copy_aside(&mut channel, id).map(|to| Ok(engine.describe(to)))
    };
    let (sent, memory) = wait.finish(worker, id, copied);
    // A send that is copied aside at once has not polled for the credit that would let it go.
    worker.after_send();
    (sent.map(drop), memory)
}

/// The fast path of a receive, which leaves no trace if it fails.
#[inline(always)]
pub(super) fn try_receive(
    worker: &mut Worker,
    wait: Wait,
    (source, labels): (Source, Labels),
    buffer: &mut [u8],
) -> Option<Status> {
    wait.before_fast_path(worker).then_some(())?;
    let pattern = worker.engine.known_pattern(source, labels)?;
    let (Engine { transport, transfers, protocols, .. }, mut keep_polling) =
        (&mut worker.engine, wait.spin_budget(&worker.idler));
    transfers.is_sent().then_some(())?;
    let envelope = protocols.messages.try_receive(
        (transport, transfers),
        pattern,
        buffer,
        #[inline(always)]
        |cost| wait.idling.spins() && keep_polling(cost),
    )?;
    // Credit may have come up, or a send may have been left packed.
    if !transfers.is_sent() || transport.is_packing() {
        worker.push_out();
    }
    Some(worker.engine.describe(envelope))
}

pub(super) fn receive_parts(
    worker: &mut Worker,
    wait: Wait,
    wanted: (Source, Labels),
    parts: &mut [&mut [u8]],
) -> Result<Status> {
    // SAFETY: the receive has done with it when it returns or unwinds.
    receive(worker, wait, wanted, unsafe { Memory::borrow_mut(parts) }).0
}

/// When this returns or unwinds, nothing uses `sink` any more.
pub(super) fn receive(
    worker: &mut Worker,
    wait: Wait,
    (source, labels): (Source, Labels),
    sink: Memory,
) -> (Result<Status>, Memory) {
    let pattern = worker.engine.pattern(source, labels);
    let (mut channel, protocols) = worker.engine.split();
    let (id, memory) = protocols.messages.occupy(Style::of_blocking(wait.deadline.is_some()));
    *memory = sink;
    protocols.messages.start_receive(&mut channel, id, pattern);
    wait.finish(worker, id, |_| None)
}

/// Waits for a message that fits, and shows it to `take` before anything else can happen to it.
pub(super) fn find<T>(
    worker: &mut Worker,
    wait: Wait,
    (source, labels): (Source, Labels),
    take: impl FnOnce(&mut Engine, Node) -> Result<T>,
) -> Result<T> {
    let pattern =
        worker.engine.pattern(source, labels).map_err(|failure| worker.engine.error(failure))?;
    let review = |engine: &mut Engine| {
        wait.hopeless(engine, Awaits::Message(pattern.senders()))
            .or_else(|| wait.called_off(engine))
    };
    let found = wait.until(worker, |engine| engine.find(&pattern), review);
    let taken = found.and_then(|found| take(&mut worker.engine, found?));
    worker.settle();
    taken
}

/// [`find`] among the messages that are here now.
pub(super) fn try_find<T>(
    Worker { engine, .. }: &mut Worker,
    (source, labels): (Source, Labels),
    take: impl FnOnce(&mut Engine, Node) -> Result<T>,
) -> Result<Option<T>> {
    let pattern = engine.pattern(source, labels).map_err(|failure| engine.error(failure))?;
    engine.find(&pattern).map(|found| take(engine, found?)).transpose()
}

pub(super) fn flush(worker: &mut Worker, wait: Wait) -> Result<()> {
    wait.progress(worker, Pass::Single);
    let flushed = |engine: &mut Engine| engine.is_flushed().then_some(());
    wait.with_periodic_polls().until(worker, flushed, |engine| wait.called_off(engine))?;
    worker.engine.take_undelivered()
}

pub(super) fn ping(worker: &mut Worker, wait: Wait, rank: Rank) -> Result<Duration> {
    let (start, (mut channel, protocols)) = (Instant::now(), worker.engine.split());
    let peer = channel.peers.reach(rank)?;
    let (id, _) = protocols.messages.occupy(Style::Blocking);
    protocols.messages.start_ping(&mut channel, id, Ok(peer));
    wait.finish(worker, id, |_| None).0?;
    Ok(start.elapsed())
}
