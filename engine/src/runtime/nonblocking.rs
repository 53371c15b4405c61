//! The calls that start requests, and those that end them.

use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::driver::Driver;
use super::engine::Engine;
use super::request::{Completion, Home, Payload, Progress, Request};
use super::waiting::{Wait, collect};
use crate::error::{Error, Result};
use crate::message::{Awaits, Lent, Memory, total_len};
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::wire::frame::RequestId;

const FOREIGN: Error = Error::InvalidArgument { reason: "the request belongs to another core" };

#[inline(never)]
pub(super) fn send(driver: &mut Driver, to: Rank, tag: Tag, memory: Memory) -> RequestId {
    let envelope = driver.engine.envelope(to, tag, total_len(memory.parts()));
    let Engine { peers, messages, .. } = &mut driver.engine;
    let Ok(to) = envelope else { return messages.ended(envelope, memory) };
    let id = match messages.try_send(peers, to, memory.parts()) {
        Some(outcome) => messages.ended(outcome, memory),
        None => messages.send(to, memory),
    };
    driver.send_soon(to.peer);
    id
}

#[inline(never)]
pub(super) fn post(driver: &mut Driver, id: RequestId, source: Source, tags: Tags) {
    let pattern = driver.engine.pattern(source, tags);
    if driver.engine.messages.post(id, pattern) {
        driver.turn(&mut Lent::Nothing);
    }
}

/// Ends a request: after waiting for it, or with no `wait` by cancelling it.
///
/// A success takes its buffer last, straight from the engine, and never passes it to a function.
/// Otherwise that is copied through the stack in odd pieces, which costs more than all the rest.
#[inline(always)]
pub(super) fn end<B: Payload>(
    driver: &mut Driver,
    home: &Rc<Home>,
    wait: Option<&Wait>,
    progress: Progress<B>,
) -> Completion<B> {
    let id = match progress {
        Progress::Sent(status, buffer) => {
            let mut buffer = ManuallyDrop::new(buffer);
            driver.settle();
            return Completion { result: Ok(status), buffer: B::take(&mut buffer) };
        }
        Progress::Started(ticket) => ticket.redeem(home),
    };
    if driver.is_settled()
        && let Some(id) = id
        && let Some(envelope) = driver.engine.messages.success(id)
    {
        let result = Ok(driver.engine.describe(envelope));
        return Completion { result, buffer: B::take_from(driver.engine.messages.vacate(id)) };
    }
    let (result, memory) = end_slowly(driver, wait, id);
    let buffer = B::take_from(&mut ManuallyDrop::new(memory));
    match result {
        Ok(Status { rank, tag, len }) => Completion { result: Ok(Status { rank, tag, len }), buffer },
        Err(error) => Completion { result: Err(error), buffer },
    }
}

#[inline(never)]
fn end_slowly(driver: &mut Driver, wait: Option<&Wait>, id: Option<RequestId>) -> (Result<Status>, Memory) {
    match (id, wait) {
        (None, _) => (Err(FOREIGN), Memory::Lent),
        (Some(id), Some(wait)) => wait.finish(driver, id, &mut Lent::Nothing, |_| None),
        (Some(id), None) => {
            let ended = collect(driver, id);
            driver.settle();
            ended
        }
    }
}

/// Another core's request counts as ended, so that waiting for it reports the mistake.
#[inline]
pub(super) fn awaits<B>(engine: &Engine, home: &Rc<Home>, request: &Request<B>) -> Awaits {
    match &request.0 {
        Progress::Started(ticket) => {
            ticket.id_at(home).map_or(Awaits::Nothing, |id| engine.messages.awaits(id))
        }
        Progress::Sent(..) => Awaits::Nothing,
    }
}

/// `awaits` tells what each of `requests` waits for. Returns the index of one that has ended.
pub(super) fn wait_any<R>(
    driver: &mut Driver,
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
    let found = wait.until(driver, &mut Lent::Nothing, ready, review);
    driver.settle();
    found
}
