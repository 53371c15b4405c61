//! The calls that start requests, and those that end them.

use std::rc::Rc;

use super::driver::Driver;
use super::engine::Engine;
use super::request::{Completion, Home, Payload, Private, Progress, Request, Ticket};
use super::waiting::{Wait, collect};
use crate::error::{Error, Result};
use crate::message::{Awaits, Data, Lent, total_len};
use crate::names::{Rank, Source, Status, Tag, Tags};

const FOREIGN: Error = Error::InvalidArgument { reason: "the request belongs to another core" };

#[inline]
fn ended<B>(result: Result<Status>, buffer: B) -> Request<B> {
    Request(Progress::Ended(Completion { result, buffer }))
}

#[inline(never)]
pub(super) fn send<B: Payload>(
    driver: &mut Driver,
    home: &Rc<Home>,
    to: Rank,
    tag: Tag,
    buffer: B,
) -> Request<B> {
    let to = match driver.engine.envelope(to, tag, total_len(buffer.parts())) {
        Ok(to) => to,
        Err(error) => return ended(Err(error), buffer),
    };
    let Engine { peers, messages, .. } = &mut driver.engine;
    if let Some(outcome) = messages.try_send(peers, to, buffer.parts()) {
        driver.send_soon(to.peer);
        return ended(driver.engine.status(outcome), buffer);
    }
    let id = messages.send(to, buffer.into_memory(Private(())));
    driver.send_soon(to.peer);
    Request(Progress::Started(Ticket::new(id, home)))
}

#[inline]
pub(super) fn receive<B: Payload>(
    driver: &mut Driver,
    home: &Rc<Home>,
    (source, tags): (Source, Tags),
    data: Data,
) -> Request<B> {
    let pattern = match driver.engine.pattern(source, tags) {
        Ok(pattern) => pattern,
        Err(error) => return ended(Err(error), B::from_memory(data.memory)),
    };
    let was_idle = driver.engine.messages.is_idle();
    let id = driver.engine.messages.receive(pattern, data, &mut Lent::Nothing);
    // The sender is waiting for the reply or the credit that a match has just queued.
    if was_idle && !driver.engine.messages.is_idle() {
        driver.turn(&mut Lent::Nothing);
    }
    Request(Progress::Started(Ticket::new(id, home)))
}

/// Ends a request: after waiting for it, or with no `wait` by cancelling it.
#[inline]
pub(super) fn end<B: Payload>(
    driver: &mut Driver,
    home: &Rc<Home>,
    wait: Option<Wait>,
    request: Request<B>,
) -> Completion<B> {
    let id = match request.0 {
        Progress::Ended(completion) => {
            driver.settle();
            return completion;
        }
        Progress::Started(ticket) => ticket.redeem(home),
    };
    let Some(id) = id else { return Completion { result: Err(FOREIGN), buffer: B::default() } };
    let (result, memory) = match wait {
        Some(wait) if !driver.engine.messages.is_done(id) => {
            wait.finish(driver, id, &mut Lent::Nothing, |_| None)
        }
        _ => {
            let ended = collect(driver, id);
            driver.settle();
            ended
        }
    };
    Completion { result, buffer: B::from_memory(memory) }
}

/// Another core's request counts as ended, so that waiting for it reports the mistake.
#[inline]
pub(super) fn awaits<B>(engine: &Engine, home: &Rc<Home>, request: &Request<B>) -> Awaits {
    match &request.0 {
        Progress::Started(ticket) => {
            ticket.id_at(home).map_or(Awaits::Nothing, |id| engine.messages.awaits(id))
        }
        Progress::Ended(_) => Awaits::Nothing,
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
