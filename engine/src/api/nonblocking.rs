//! The functions that start requests, and those that end them.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::request::{Completion, Handle, Payload, Request};
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::progress::engine::Engine;
use crate::progress::request;
use crate::progress::waiting::{Wait, collect};
use crate::progress::worker::Worker;
use crate::protocol::tagged::{Awaits, RequestId, Style};
use crate::transport::Urgency;

const FOREIGN: Error = Error::InvalidArgument { reason: "the request belongs to another core" };

/// Puts the program's memory in a new request, which `begin` then starts.
#[inline(always)]
pub(super) fn start<T, B>(
    worker_cell: &Rc<WorkerCell>,
    owned: T,
    into_memory: impl FnOnce(T) -> Memory,
    begin: impl FnOnce(&mut Worker, RequestId),
) -> Request<B> {
    let owned = ManuallyDrop::new(owned);
    let mut owner = worker_cell.borrow_mut();
    let worker = &mut *owner.enter();
    let (id, place) = worker.engine.messages.occupy(Style::Started);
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
        .then(|| worker.engine.known_destination(to, tag))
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
    let known = worker.engine.known_destination(rank, tag);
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
        send_any(worker, id, rank, tag);
    } else if !worker.engine.transport.is_packing() || worker.engine.transport.needs_poll() {
        worker.after_send();
    }
}

#[inline(never)]
fn send_any(worker: &mut Worker, id: RequestId, to: Rank, tag: Tag) {
    let to = worker.engine.destination(to, tag);
    let (mut channel, protocols) = worker.engine.split();
    protocols.messages.start_send(&mut channel, id, to);
    worker.push_out();
}

#[inline(always)]
pub(super) fn receive(worker: &mut Worker, id: RequestId, source: Source, tags: Tags) {
    let known = worker.engine.known_pattern(source, tags);
    if !known.is_some_and(|pattern| worker.engine.messages.try_start_receive(id, pattern)) {
        receive_any(worker, id, source, tags);
    }
}

#[inline(never)]
fn receive_any(worker: &mut Worker, id: RequestId, source: Source, tags: Tags) {
    let (pattern, was_sent) =
        (worker.engine.pattern(source, tags), worker.engine.transfers.is_sent());
    let (mut channel, protocols) = worker.engine.split();
    protocols.messages.start_receive(&mut channel, id, pattern);
    // The sender now waits for the CTS or the credit that a match has queued.
    if was_sent && !worker.engine.transfers.is_sent() {
        worker.push_out();
    }
}

/// Ends a request: after waiting for it, or with no `wait` by cancelling it.
#[inline(always)]
pub(super) fn end<B: Payload>(
    worker_cell: &Rc<WorkerCell>,
    wait: Option<&Wait>,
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
        None => match end_slowly(worker, wait, id) {
            (id, Ok(Status { rank, tag, len })) => (id, Ok(Status { rank, tag, len })),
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
    wait: Option<&Wait>,
    id: Option<RequestId>,
) -> (RequestId, Result<Status>) {
    let (result, memory) = match (id, wait) {
        (None, _) => (Err(FOREIGN), Memory::Empty),
        (Some(id), Some(wait)) => wait.finish(worker, id, |_| None),
        (Some(id), None) => {
            let ended = collect(worker, id);
            worker.settle();
            ended
        }
    };
    let (id, place) = worker.engine.messages.occupy(Style::Started);
    *place = memory;
    (id, result)
}

/// Another core's request counts as ended, so that waiting for it reports the mistake.
#[inline]
pub(super) fn awaits<B>(
    engine: &Engine,
    worker_cell: &Rc<WorkerCell>,
    request: &Request<B>,
) -> Awaits {
    request
        .0
        .id_at(worker_cell)
        .map_or(Awaits::Nothing, |id| engine.awaits(request::Request::Message(id)))
}

/// `awaits` tells what each of `requests` waits for. Returns the index of one that has ended.
pub(super) fn wait_any<R>(
    worker: &mut Worker,
    wait: Wait,
    requests: impl Iterator<Item = (usize, R)> + Clone,
    awaits: impl Fn(&Engine, R) -> Awaits,
) -> Result<usize> {
    if requests.clone().next().is_none() {
        return Err(Error::InvalidArgument { reason: "there are no requests to wait for" });
    }
    let ready = |engine: &mut Engine| {
        let ended = |(at, request)| (awaits(engine, request) == Awaits::Nothing).then_some(at);
        requests.clone().find_map(ended)
    };
    let review = |engine: &mut Engine| {
        let no_sender_error = |_, (_, request)| match awaits(engine, request) {
            Awaits::Message(source) => wait.no_sender_error(engine, source),
            _ => None,
        };
        requests
            .clone()
            .try_fold(Error::NoSender, no_sender_error)
            .or_else(|| wait.called_off(engine))
    };
    let found = wait.until(worker, None, ready, review);
    worker.settle();
    found
}
