//! Tagged messages with all that the engine matches by.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::api::nonblocking;
use crate::api::request::{Handle, Private};
use crate::api::{Core, Payload, PayloadMut, Request};
use crate::error::Result;
use crate::memory::{Buffer, Memory, Node};
use crate::names::{Rank, Source, Status, Tag};
use crate::progress::engine::Engine;
use crate::progress::messages::Labels;
use crate::progress::worker::Worker;
use crate::protocol::tagged::{Awaits, Failure, RequestId, SendOptions, Style};
use crate::wire::tagged::Label;

/// A context for a binding's standing receives. One for any source does not fail when a peer is lost, which is
/// left for the program's own receives to report.
pub const BACKGROUND: u32 = crate::wire::tagged::BACKGROUND;

/// Where a message goes, and what it is matched by there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The receiver.
    pub to: Rank,
    /// A message fits only receives in its context. The methods of [`Core`] and of its world use
    /// context 0, and those of other groups none of these.
    pub context: u32,
    /// The tag.
    pub tag: Tag,
    /// Immediate data, which the receiver gets beside the bytes, and which is not matched by.
    pub data: Option<u64>,
}

/// The messages that a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The senders.
    pub from: Source,
    /// The context.
    pub context: u32,
    /// The tag.
    pub tag: Tag,
    /// The bits of the tag that need not agree, as in [`Tags::Masked`](crate::Tags::Masked).
    pub ignore: u64,
}

impl From<Filter> for Labels {
    fn from(Filter { context, tag: Tag(tag), ignore, .. }: Filter) -> Labels {
        Labels { label: Label { context: context.into(), tag }, ignore }
    }
}

/// A message that waits for a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// Its sender, tag and length.
    pub status: Status,
    /// Its immediate data.
    pub data: Option<u64>,
}

/// A message that only [`irecv_claimed`] can receive. Dropping it drops the message, and a sender that
/// still has the bytes gets [`Error::Aborted`](crate::Error::Aborted).
#[must_use = "dropping it drops the message"]
pub struct Claim(Handle);

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").finish_non_exhaustive()
    }
}

/// A buffer that costs no allocation.
///
/// # Safety
///
/// The bytes stay until its request has been waited for or cancelled or, for a send, until the core
/// has gone. Nothing else writes them meanwhile, or reads those of a receive. The buffer goes to a
/// function that starts a send or a receive, or a part of a call's bulk, which has it until its callback
/// runs. It is otherwise only dropped.
#[inline]
pub unsafe fn borrow(bytes: NonNull<[u8]>) -> Buffer {
    // SAFETY: the engine never hands such a request back while the bytes are exposed.
    unsafe { Buffer::borrowed(bytes) }
}

/// [`Core::isend`] with a whole header. It leaves at once, unless a batch scope is open.
pub fn isend<B: Payload>(core: &mut Core, header: Header, buffer: B) -> Request<B> {
    start_send(core, header, buffer, false)
}

/// [`isend`] for a message that ends only once a receive has matched it.
pub fn issend<B: Payload>(core: &mut Core, header: Header, buffer: B) -> Request<B> {
    start_send(core, header, buffer, true)
}

fn start_send<B: Payload>(
    core: &mut Core,
    header: Header,
    buffer: B,
    is_synchronous: bool,
) -> Request<B> {
    let Header { to, context, tag: Tag(tag), data } = header;
    nonblocking::start(
        core.worker_cell(),
        (buffer, RequestId::UNSTARTED_SEND),
        |buffer| buffer.into_memory(Private(())),
        |worker, id| {
            nonblocking::send_any(
                worker,
                id,
                (to, Label { context: context.into(), tag }),
                SendOptions { data, is_synchronous },
            )
        },
    )
}

/// [`Core::irecv`] with a whole filter.
pub fn irecv<B: PayloadMut>(core: &mut Core, filter: Filter, buffer: B) -> Request<B> {
    nonblocking::start(
        core.worker_cell(),
        (buffer, RequestId::UNSTARTED_RECEIVE),
        |buffer| buffer.into_memory(Private(())),
        |worker, id| nonblocking::receive(worker, id, filter.from, filter.into()),
    )
}

/// The immediate data of a request's message. A receive has it once it has ended.
pub fn data<B>(core: &Core, request: &Request<B>) -> Option<u64> {
    let id = request.0.id_at(core.worker_cell())?;
    core.enter(|worker| worker.engine.messages.data(id))
}

fn find(engine: &mut Engine, filter: Filter) -> Result<Option<(Found, Node)>> {
    let pattern = engine.pattern(filter.from, filter).map_err(|failure| engine.error(failure))?;
    Ok(engine.find(&pattern).transpose()?.map(|node| {
        let (envelope, data) = engine.messages.describe(node);
        (Found { status: engine.describe(envelope), data }, node)
    }))
}

/// Describes the oldest waiting message that fits. It does not poll.
pub fn peek(core: &mut Core, filter: Filter) -> Result<Option<Found>> {
    core.enter(|worker| Ok(find(&mut worker.engine, filter)?.map(|(found, _)| found)))
}

/// Like [`peek`], and takes the message out of matching, as `MPI_Improbe` does. To its sender it is
/// matched, so if that gives up, the receive fails with [`Error::Aborted`](crate::Error::Aborted).
pub fn claim(core: &mut Core, filter: Filter) -> Result<Option<(Found, Claim)>> {
    core.enter(|worker| {
        let Some((found, node)) = find(&mut worker.engine, filter)? else { return Ok(None) };
        Ok(Some((found, Claim(Handle::new(worker.engine.claim(node)?, core.worker_cell())))))
    })
}

/// Starts to receive a claimed message. With another core's claim, the request fails.
pub fn irecv_claimed<B: PayloadMut>(
    core: &mut Core,
    Claim(handle): Claim,
    buffer: B,
) -> Request<B> {
    if let Some(id) = handle.id_at(core.worker_cell()) {
        let memory = buffer.into_memory(Private(()));
        core.enter(|worker| nonblocking::receive_claimed(worker, (id, Style::Started), memory));
        return Request(handle, PhantomData);
    }
    nonblocking::start(
        core.worker_cell(),
        (buffer, RequestId::UNSTARTED_RECEIVE),
        |buffer| buffer.into_memory(Private(())),
        |worker, id| {
            let (mut channel, protocols) = worker.engine.split();
            protocols.messages.start_receive(&mut channel, id, Err(Failure::ForeignClaim));
        },
    )
}

/// Sends a short message, if that needs no request. The bytes are then free again. It is false for one that
/// would have to wait, as for credit or a connection, and then nothing has been done.
#[inline]
pub fn try_send(core: &mut Core, header: Header, bytes: &[u8]) -> bool {
    let Header { to, context, tag: Tag(tag), data } = header;
    core.enter(|worker| {
        nonblocking::try_send(worker, (to, Label { context: context.into(), tag }), data, bytes)
    })
}

/// Starts a round trip to `rank`. Once it has ended, that core has every message whose send had ended
/// before it started. The program there need do nothing for it.
pub fn iping(core: &mut Core, rank: Rank) -> Request {
    nonblocking::start(
        core.worker_cell(),
        (Buffer::default(), RequestId::UNSTARTED_SEND),
        Memory::One,
        |worker, id| {
            let to = worker.engine.destination(rank, Label::default());
            let (mut channel, protocols) = worker.engine.split();
            protocols.messages.start_ping(&mut channel, id, to.map(|(peer, _)| peer));
            worker.push_out();
        },
    )
}

/// Cancels a receive that has no message yet. Any other request goes on, and is given back.
pub fn cancel_unmatched<B>(
    core: &mut Core,
    request: Request<B>,
) -> std::result::Result<(), Request<B>> {
    let is_cancelled = request.0.id_at(core.worker_cell()).is_some_and(|id| {
        core.enter(|Worker { engine, .. }| {
            let is_unmatched =
                matches!(engine.messages.awaits(&engine.transfers, id), Awaits::Message(_));
            let (mut channel, protocols) = engine.split();
            is_unmatched.then(|| drop(protocols.messages.collect(&mut channel, id))).is_some()
        })
    });
    if !is_cancelled {
        return Err(request);
    }
    request.0.into_id(core.worker_cell());
    Ok(())
}

/// [`Core::try_next_token`] without its poll.
#[inline]
pub fn ended_token(core: &mut Core) -> Option<u64> {
    core.enter(|worker| worker.engine.next_token())
}

/// [`Core::poll`] for a caller that does so without a pause. Between whole passes it only takes one eager
/// message. It is false if nothing can have ended. If it `expects` one, it waits some hundreds of nanoseconds.
#[inline]
pub fn poll_often(core: &mut Core, expects: bool) -> bool {
    const LOOKS: u32 = 512;
    let wait = core.waiting();
    core.enter(|worker| {
        let fast = wait
            .is_spinning(&worker.idler)
            .then(|| worker.try_fast_poll(if expects { LOOKS } else { 0 }));
        fast.flatten().unwrap_or_else(|| {
            wait.poll(worker, false);
            true
        })
    })
}
