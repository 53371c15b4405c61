//! The calls that start requests, and those that end them.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::request::{Completion, Home, Payload, Request, Ticket};
use crate::error::{Error, Result};
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::progress::engine::Engine;
use crate::progress::waiting::{Wait, collect};
use crate::progress::worker::Worker;
use crate::protocol::tagged::{Awaits, Lent, Memory};
use crate::wire::frame::RequestId;

const FOREIGN: Error = Error::InvalidArgument { reason: "the request belongs to another core" };

/// Puts the program's memory in a new request, which `begin` then starts.
#[inline(always)]
pub(super) fn start<T, B>(
    home: &Rc<Home>,
    owned: T,
    into_memory: impl FnOnce(T) -> Memory,
    begin: impl FnOnce(&mut Worker, RequestId),
) -> Request<B> {
    let owned = ManuallyDrop::new(owned);
    let mut owner = home.borrow_mut();
    let worker = &mut *owner.enter();
    let (id, place) = worker.engine.messages.occupy();
    std::mem::forget(std::mem::replace(place, into_memory(ManuallyDrop::into_inner(owned))));
    begin(worker, id);
    Request(Ticket::new(id, home), PhantomData)
}

#[inline(always)]
pub(super) fn send(worker: &mut Worker, id: RequestId, to: Rank, tag: Tag) {
    if !(worker.is_packing() && worker.engine.try_pack_tiny(id, to, tag).is_some()) {
        send_small(worker, id, to, tag);
    }
}

#[inline(never)]
fn send_small(worker: &mut Worker, id: RequestId, to: Rank, tag: Tag) {
    if !worker.try_send_soon(id, to, tag) {
        send_slowly(worker, id, to, tag);
    }
}

#[inline(never)]
fn send_slowly(worker: &mut Worker, id: RequestId, to: Rank, tag: Tag) {
    let to = worker.engine.envelope(to, tag, worker.engine.messages.held_len(id));
    let Engine { peers, messages, .. } = &mut worker.engine;
    messages.send_held(peers, id, to);
    if let Ok(to) = to {
        worker.send_soon(to.peer);
    }
}

#[inline(always)]
pub(super) fn receive(worker: &mut Worker, id: RequestId, source: Source, tags: Tags) {
    if worker.engine.try_post_held(id, source, tags).is_none() {
        receive_slowly(worker, id, source, tags);
    }
}

#[inline(never)]
fn receive_slowly(worker: &mut Worker, id: RequestId, source: Source, tags: Tags) {
    let pattern = worker.engine.pattern(source, tags);
    if worker.engine.messages.receive_held(id, pattern) {
        worker.turn(&mut Lent::Nothing);
    }
}

/// Ends a request: after waiting for it, or with no `wait` by cancelling it.
#[inline(always)]
pub(super) fn end<B: Payload>(
    home: &Rc<Home>,
    wait: Option<&Wait>,
    request: Request<B>,
) -> Completion<B> {
    let id = request.0.redeem(home);
    let mut owner = home.borrow_mut();
    let worker = &mut *owner.enter();
    let success = id
        .filter(|_| !worker.is_packing())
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
        (None, _) => (Err(FOREIGN), Memory::Lent),
        (Some(id), Some(wait)) => wait.finish(worker, id, &mut Lent::Nothing, |_| None),
        (Some(id), None) => {
            let ended = collect(worker, id);
            worker.settle();
            ended
        }
    };
    let (id, place) = worker.engine.messages.occupy();
    *place = memory;
    (id, result)
}

/// Another core's request counts as ended, so that waiting for it reports the mistake.
#[inline]
pub(super) fn awaits<B>(engine: &Engine, home: &Rc<Home>, request: &Request<B>) -> Awaits {
    request.0.id_at(home).map_or(Awaits::Nothing, |id| engine.messages.awaits(id))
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
        let hopeless = |_, (_, request)| match awaits(engine, request) {
            Awaits::Message(source) => wait.hopeless(engine, source),
            _ => None,
        };
        requests.clone().try_fold(Error::NoSender, hopeless).or_else(|| wait.called_off(engine))
    };
    let found = wait.until(worker, &mut Lent::Nothing, ready, review);
    worker.settle();
    found
}
