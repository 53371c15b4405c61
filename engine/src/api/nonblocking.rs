//! The functions that start requests, and those that end them.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::request::{Completion, Handle, Payload, Request};
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::names::{Rank, Source, Status, Tag};
use crate::progress::finishing::{cancelling_on_unwind, collect};
use crate::progress::messages::Labels;
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::tagged::{Messages, RequestId, SendOptions, Style};
use crate::transfer::{Channel, LONG};
use crate::transport::Urgency;
use crate::wire::tagged::Label;

pub(super) const FOREIGN: Error = Error::invalid("the request belongs to another core");

/// Puts the program's memory in a new request, which `begin` then starts. If there is no memory for
/// that, the request has the id `unstarted`.
#[inline(always)]
pub(super) fn start<T, B>(
    worker_cell: &Rc<WorkerCell>,
    (owned, unstarted): (T, RequestId),
    into_memory: impl FnOnce(T) -> Memory,
    begin: impl FnOnce(&mut Worker, RequestId),
) -> Request<B> {
    start_in(Style::Started, worker_cell, (owned, unstarted), into_memory, begin)
}

/// [`start`] in another style.
#[inline(always)]
pub(super) fn start_in<T, B>(
    style: Style,
    worker_cell: &Rc<WorkerCell>,
    (owned, unstarted): (T, RequestId),
    into_memory: impl FnOnce(T) -> Memory,
    begin: impl FnOnce(&mut Worker, RequestId),
) -> Request<B> {
    let owned = ManuallyDrop::new(owned);
    let mut owner = worker_cell.borrow_mut();
    let worker = &mut *owner.enter();
    if !worker.engine.messages.has_slot() {
        drop(ManuallyDrop::into_inner(owned));
        return Request(Handle::new(unstarted, worker_cell), PhantomData);
    }
    let (id, place) = worker.engine.messages.occupy(style);
    std::mem::forget(std::mem::replace(place, into_memory(ManuallyDrop::into_inner(owned))));
    begin(worker, id);
    Request(Handle::new(id, worker_cell), PhantomData)
}

#[inline(always)]
pub(super) fn send(worker: &mut Worker, id: RequestId, to: Rank, tag: Tag) {
    let known = worker
        .engine
        .transport
        .is_packing()
        .then(|| worker.engine.known_destination(to, tag.into()))
        .flatten();
    let (mut channel, protocols) = worker.engine.split();
    let joins_others = |to @ (peer, _)| {
        protocols.messages.try_start_send(
            &mut channel,
            id,
            to,
            #[inline(always)]
            |peers, frame| peers.pack_tiny(peer, frame),
        )
    };
    if !known.is_some_and(joins_others) {
        send_small(worker, id, to, tag);
    }
}

#[inline(never)]
fn send_small(worker: &mut Worker, id: RequestId, rank: Rank, tag: Tag) {
    send_labelled(worker, id, rank, tag.into());
}

#[inline(always)]
pub(super) fn send_labelled(worker: &mut Worker, id: RequestId, rank: Rank, label: Label) {
    let known = worker.engine.known_destination(rank, label);
    let (mut channel, protocols) = worker.engine.split();
    let is_sent = |to @ (peer, _)| {
        protocols.messages.try_start_send(
            &mut channel,
            id,
            to,
            #[inline(always)]
            |peers, frame| peers.send_frame(peer, frame, Urgency::Soon),
        )
    };
    if !known.is_some_and(is_sent) {
        send_any(worker, id, (rank, label), SendOptions::default());
    } else {
        after_short_send(worker);
    }
}

/// [`send_labelled`] without a request. It does nothing if it fails.
#[inline(always)]
pub(super) fn try_send(
    worker: &mut Worker,
    (rank, label): (Rank, Label),
    data: Option<u64>,
    bytes: &[u8],
) -> bool {
    let Some(to @ (peer, _)) = worker.engine.known_destination(rank, label) else { return false };
    let (mut channel, protocols) = worker.engine.split();
    let is_sent = protocols.messages.try_send_with(
        &mut channel,
        to,
        (data, bytes),
        #[inline(always)]
        |peers, frame| peers.send_frame(peer, frame, Urgency::Soon),
    );
    if is_sent {
        after_short_send(worker);
    }
    is_sent
}

#[inline(always)]
fn after_short_send(worker: &mut Worker) {
    if !worker.engine.transport.is_packing()
        || worker.engine.transport.needs_poll()
        || worker.is_timer_off()
    {
        worker.after_send();
    } else if worker.engine.transport.is_holding_back() {
        worker.before_return();
    }
}

#[inline(never)]
pub(super) fn send_any(
    worker: &mut Worker,
    id: RequestId,
    (to, label): (Rank, Label),
    options: SendOptions,
) {
    let to = worker.engine.destination(to, label);
    let (mut channel, protocols) = worker.engine.split();
    protocols.messages.start_send(&mut channel, id, to, options);
    worker.push_out();
}

#[inline(always)]
pub(super) fn receive(worker: &mut Worker, id: RequestId, source: Source, labels: Labels) {
    let known = worker.engine.known_pattern(source, labels);
    let is_long = worker.engine.messages.capacity(id) > LONG;
    if !known.is_some_and(|pattern| worker.engine.messages.try_start_receive(id, pattern)) {
        receive_any(worker, id, source, labels);
    } else if is_long {
        worker.expect_long_message();
    }
}

#[inline(never)]
pub(super) fn receive_any(worker: &mut Worker, id: RequestId, source: Source, labels: Labels) {
    let pattern = worker.engine.pattern(source, labels);
    let is_long = worker.engine.messages.capacity(id) > LONG;
    matching(worker, |channel, messages| messages.start_receive(channel, id, pattern));
    if is_long {
        worker.expect_long_message();
    }
}

pub(super) fn receive_claimed(worker: &mut Worker, request: (RequestId, Style), memory: Memory) {
    cancelling_on_unwind(worker, request.0, |worker| {
        matching(worker, |channel, messages| messages.receive_claimed(channel, request, memory))
    });
}

/// Runs what may match a message. Its sender then waits for the CTS or the credit that was queued.
#[inline(always)]
fn matching(worker: &mut Worker, begin: impl FnOnce(&mut Channel<'_>, &mut Messages)) {
    let was_sent = worker.engine.transfers.is_sent();
    let (mut channel, protocols) = worker.engine.split();
    begin(&mut channel, &mut protocols.messages);

    if was_sent && !worker.engine.transfers.is_sent() {
        worker.push_out();
    }
}

/// Ends a request: after waiting for it, or with no `wait` by cancelling it.
#[inline(always)]
pub(super) fn end<'a, B: Payload>(
    worker_cell: &Rc<WorkerCell>,
    wait: impl FnOnce() -> Option<Wait<'a>>,
    request: Request<B>,
) -> Completion<B> {
    let id = request.0.into_id(worker_cell);
    let mut owner = worker_cell.borrow_mut();
    let worker = &mut *owner.enter();
    let success = id
        .filter(|_| !worker.engine.transport.is_packing())
        .and_then(|id| Some((id, worker.engine.messages.success(id)?)));
    let (id, result) = match success {
        Some((id, envelope)) => (id, Ok(worker.engine.describe(envelope))),
        None => match end_slowly(worker, wait(), id) {
            (id, Ok(Status { rank, tag, len, .. })) => (id, Ok(Status::of_bytes(rank, tag, len))),
            (id, Err(error)) => (id, Err(error)),
        },
    };
    let result = ManuallyDrop::new(result);
    let buffer = B::take_from(worker.engine.messages.vacate(id));
    Completion { result: ManuallyDrop::into_inner(result), buffer }
}

/// Leaves the memory in a request that only has to be vacated.
#[inline(never)]
fn end_slowly(
    worker: &mut Worker,
    wait: Option<Wait>,
    id: Option<RequestId>,
) -> (RequestId, Result<Status>) {
    let (result, memory) = match (id, wait) {
        (None, _) => (Err(FOREIGN), Memory::Empty),
        (Some(id), Some(wait)) => wait.finish(worker, id, |_| None),
        (Some(id), None) => {
            let ended = cancelling_on_unwind(worker, id, |worker| collect(worker, id));
            worker.settle();
            ended
        }
    };
    let (id, place) = worker.engine.messages.occupy(Style::Started);
    *place = memory;
    (id, result)
}
