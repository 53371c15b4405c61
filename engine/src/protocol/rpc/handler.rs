//! What a handler is given, and what it can do.

use std::fmt;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::Calls;
use super::Failure;
use super::caller::{CallOptions, CompletionTarget};
use super::memory::CallMemory;
use super::names::{PeerId, Procedure};
use super::server::{Asked, Bulk, CallId, Reply, ServerStage};
use crate::counters::Counter;
use crate::error::Result;
use crate::memory::{Buffer, DropQueue, Memory, SharedBuffer};
use crate::time::{Time, nanos};
use crate::transfer::Channel;
use crate::transport::Urgency;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::{Body, BulkUse};

/// Serves one procedure. Any `FnMut(Bytes, Call)` is one.
///
/// It runs on its core's thread, and must not block. If it panics, its call fails.
pub trait Handler: 'static {
    /// Handles a request that has arrived whole.
    fn handle(&mut self, request: Bytes<'_>, call: Call<'_>);

    /// Sees the start of a request of more than 8 KiB, before the rest is sent. Returns the buffer
    /// for all of it, or refuses it. A vector is grown if it has too little room, and any other
    /// buffer must be long enough. If the call ends before its handler runs, the buffer is dropped.
    fn admit(&mut self, _head: &Head<'_>) -> Result<Buffer, Failure> {
        Ok(Buffer::default())
    }
}

impl<F: FnMut(Bytes<'_>, Call<'_>) + 'static> Handler for F {
    #[inline]
    fn handle(&mut self, request: Bytes<'_>, call: Call<'_>) {
        self(request, call);
    }
}

/// The start of a long request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Head<'a> {
    /// Its first 256 bytes.
    pub bytes: &'a [u8],
    /// The length of all of it.
    pub len: usize,
    /// Who sends it.
    pub peer: PeerId,
    /// What [`Context::abort`] takes.
    pub call: CallId,
}

/// A request, which is used like a slice. A short one usually lies where the fabric put it.
#[derive(Debug)]
pub struct Bytes<'a>(pub(super) Request<'a>);

#[derive(Debug)]
pub(super) enum Request<'a> {
    Short(&'a [u8]),
    /// The buffer is used again, unless the handler takes it.
    Long(&'a mut Vec<u8>),
    Given(Buffer),
}

impl Bytes<'_> {
    /// Whether it lies in a buffer that [`Handler::admit`] gave, and that was not made from a vector.
    pub fn is_in_own_buffer(&self) -> bool {
        matches!(self.0, Request::Given(_))
    }

    /// Keeps it past the handler's return. Only a short one is copied.
    pub fn into_buffer(self) -> Buffer {
        match self.0 {
            Request::Short(bytes) => bytes.to_vec().into(),
            Request::Long(bytes) => std::mem::take(bytes).into(),
            Request::Given(buffer) => buffer,
        }
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Request::Short(bytes) => bytes,
            Request::Long(bytes) => bytes,
            Request::Given(buffer) => buffer,
        }
    }
}

/// Names a call that [`Context::call`] has started. Dropping it does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Started {
    peer: PeerId,
    id: u64,
}

/// Takes the ends of many calls, each with a number.
pub type Standing = Rc<dyn Fn(u64, Result<Buffer>, &mut Context<'_>)>;
type Once = Box<dyn FnOnce(Result<()>, CallMemory, &mut Context<'_>)>;

pub(crate) enum Callback {
    Once(Once),
    Standing(Standing, u64),
}

impl Callback {
    pub(super) fn run(
        self,
        outcome: Result<()>,
        mut memory: CallMemory,
        context: &mut Context<'_>,
    ) {
        match self {
            Callback::Once(callback) => callback(outcome, memory, context),
            Callback::Standing(callback, number) => {
                callback(number, outcome.map(|()| memory.take_buffer(true)), context)
            }
        }
    }
}

/// The calls that never wait, for handlers and callbacks. A core's own loop gets one from
/// [`Core::with_context`](crate::Core::with_context).
pub struct Context<'a> {
    pub(super) calls: &'a mut Calls,
    pub(super) callbacks: &'a mut Slab<Callback>,
    pub(super) channel: Channel<'a>,
    /// That of the frames that it sends.
    pub(super) urgency: Urgency,
}

impl Context<'_> {
    /// Answers a deferred call. If that was cancelled, or its caller has gone, nothing is sent.
    pub fn reply(&mut self, deferred: Deferred, bytes: &[u8]) {
        deferred
            .into_id(self.calls)
            .into_iter()
            .for_each(|call| self.answer(call, Reply::Borrowed(bytes)));
    }

    /// Like [`Context::reply`], and does not copy a long reply.
    pub fn reply_buffer(&mut self, deferred: Deferred, buffer: Buffer) {
        if let Some(call) = deferred.into_id(self.calls) {
            self.answer(call, Reply::Owned(buffer));
        }
    }

    /// Like [`Context::reply_buffer`], for bytes that the service keeps.
    pub fn reply_shared(&mut self, deferred: Deferred, bytes: SharedBuffer) {
        if let Some(call) = deferred.into_id(self.calls) {
            self.answer(call, Reply::Shared(bytes.unwrap_to_read()));
        }
    }

    /// Fails a deferred call.
    pub fn fail(&mut self, deferred: Deferred, failure: Failure) {
        if let Some(call) = deferred.into_id(self.calls) {
            self.calls.server.fail(
                &mut self.calls.lanes,
                &mut self.channel,
                call,
                failure.passed_on(),
            );
        }
    }

    /// Fails a deferred call that has had no effect, so that its caller is told that it never ran.
    pub fn refuse(&mut self, deferred: Deferred, failure: Failure) {
        let call = deferred.into_id(self.calls);
        let Calls { server, lanes, .. } = self.calls;
        if let Some(call) = call.filter(|&call| server.close(&mut self.channel, call).is_some()) {
            server.refuse(lanes, &mut self.channel, call, failure.passed_on(), false);
        }
    }

    /// Whether anyone still waits for the answer to a deferred call.
    pub fn is_wanted(&self, deferred: &Deferred) -> bool {
        self.calls.server.is_running(deferred.call)
    }

    /// [`Call::deadline`] for a deferred call. `None` too if it is no longer wanted.
    pub fn deadline(&self, deferred: &Deferred) -> Option<Instant> {
        self.instant_of(self.calls.server.open.get(&deferred.call)?.asked.deadline)
    }

    /// [`Call::bulk`] for a deferred call. `None` too if it is no longer wanted.
    pub fn bulk(&self, deferred: &Deferred) -> Option<Bulk> {
        self.calls.server.open.get(&deferred.call)?.asked.bulk
    }

    /// Notes that a deferred call is only queued, until [`Context::begin`].
    pub(crate) fn note_queued(&mut self, deferred: &Deferred) {
        self.calls.server.expect_reply(deferred.call, true);
    }

    /// Gives a queued call back to be started, unless it has ended or is past its deadline.
    pub(crate) fn begin(&mut self, deferred: Deferred) -> Option<Deferred> {
        let (Calls { server, lanes, .. }, call) = (&mut *self.calls, deferred.call);
        server.expect_reply(call, false);
        let asked = server.open.get(&call).map(|served| served.asked);
        if asked
            .is_some_and(|it| it.deadline != Time::NEVER && self.channel.peers.now() >= it.deadline)
        {
            server.counters.bump(Counter::CallsExpired);
            server.close(&mut self.channel, call);
            server.refuse(lanes, &mut self.channel, call, Failure::TimedOut, false);
        }
        server.is_running(call).then_some(deferred)
    }

    fn instant_of(&self, deadline: Time) -> Option<Instant> {
        let left = (deadline != Time::NEVER).then(|| deadline.since(self.channel.peers.now()))?;
        Instant::now().checked_add(Duration::from_nanos(left))
    }

    /// Reads a part of a call's bulk into `memory`, or writes it from there. `then` gets both back.
    pub(crate) fn move_part(
        &mut self,
        deferred: Deferred,
        (offset, is_write): (usize, bool),
        memory: Memory,
        then: impl FnOnce(Deferred, Result<()>, Memory, &mut Context<'_>) + 'static,
    ) {
        let (call, len) = (deferred.call, memory.len().unwrap_or(usize::MAX));
        let memory = match is_write {
            true => CallMemory { request: memory, ..CallMemory::default() },
            false => CallMemory { reply: memory, ..CallMemory::default() },
        };
        let then = move |outcome: Result<()>, memory: CallMemory, context: &mut Context<'_>| {
            context.calls.server.open.get_mut(&call).and_then(|served| served.part.take());
            let is_whole = is_write || memory.reply_len == len;
            let outcome =
                outcome.and(is_whole.then_some(()).ok_or(Failure::OutOfBounds.error(true, None)));
            then(deferred, outcome, if is_write { memory.request } else { memory.reply }, context)
        };
        let target =
            CompletionTarget::Callback(self.callbacks.insert(Callback::Once(Box::new(then))));
        let options = CallOptions {
            peer: call.peer,
            procedure: Procedure(call.id),
            deadline: Time::NEVER,
            target,
        };
        let part = BulkUse::Part { offset: offset as u64, len: len as u64, is_write };
        let Calls { caller, lanes, server, .. } = self.calls;
        let fits = |bulk: Bulk| {
            bulk.is_writable == is_write
                && offset.checked_add(len).is_some_and(|end| end <= bulk.len)
        };
        match server.open.get_mut(&call) {
            Some(served) if served.asked.bulk.is_some_and(fits) => {
                let channel = (lanes, &mut self.channel);
                served.part = Some(caller.start(channel, (options, part), memory, self.urgency));
            }
            Some(_) => {
                caller.add_failed(&mut self.channel, (options, memory), Failure::OutOfBounds)
            }
            None => caller.add_failed(&mut self.channel, (options, memory), Failure::Cancelled),
        }
    }

    /// Gives up on a long request whose handler has not been started.
    pub fn abort(&mut self, call: CallId) {
        let stage = self.calls.server.open.get(&call).map(|served| served.stage);
        if matches!(stage, Some(ServerStage::Receiving(..) | ServerStage::Ready)) {
            self.calls.server.fail(
                &mut self.calls.lanes,
                &mut self.channel,
                call,
                Failure::Aborted,
            );
        }
    }

    /// Starts a call. `then` runs once it has ended, wherever a handler could, and gets the reply
    /// in the request's buffer, or in a new one if it does not fit there.
    pub fn call(
        &mut self,
        peer: PeerId,
        procedure: Procedure,
        request: Buffer,
        timeout: Option<Duration>,
        then: impl FnOnce(Result<Buffer>, &mut Context<'_>) + 'static,
    ) -> Started {
        let then = |outcome: Result<()>, mut memory: CallMemory, context: &mut Context<'_>| {
            then(outcome.map(|()| memory.take_buffer(true)), context)
        };
        self.start((peer, procedure), request, timeout, Callback::Once(Box::new(then)))
    }

    pub(crate) fn start(
        &mut self,
        (peer, procedure): (PeerId, Procedure),
        request: Buffer,
        timeout: Option<Duration>,
        then: Callback,
    ) -> Started {
        let deadline =
            timeout.map_or(Time::NEVER, |timeout| self.channel.peers.now() + nanos(timeout));
        let target = CompletionTarget::Callback(self.callbacks.insert(then));
        Started {
            peer,
            id: self.calls.start(
                &mut self.channel,
                CallOptions { peer, procedure, deadline, target },
                CallMemory::in_place(Memory::of(request)),
                self.urgency,
            ),
        }
    }

    /// Gives up a call that has not ended. Its callback gets [`Failure::Cancelled`].
    pub fn cancel(&mut self, call: Started) {
        if self.calls.lanes.find(call.peer).is_ok() {
            self.calls.caller.give_up(
                &mut self.calls.lanes,
                &mut self.channel,
                call.id,
                Failure::Cancelled,
            );
        }
    }

    fn answer(&mut self, call: CallId, reply: Reply<'_>) {
        self.calls.server.reply(
            &mut self.calls.lanes,
            &mut self.channel,
            call,
            reply,
            self.urgency,
        );
    }
}

/// The means to answer a call. Dropping it fails the call, unless that is one-way.
pub struct Call<'a> {
    pub(super) context: Context<'a>,
    pub(super) call: CallId,
    pub(super) asked: Asked,
    /// Whether the server has a record of it, which one that is answered at once does not need.
    pub(super) is_open: bool,
    pub(super) is_settled: &'a mut bool,
}

impl<'a> Call<'a> {
    /// Who made it.
    pub fn peer(&self) -> PeerId {
        self.call.peer
    }

    /// What [`Handler::admit`] knew it by.
    pub fn id(&self) -> CallId {
        self.call
    }

    /// Whether its caller wants no reply. Any is dropped.
    pub fn is_one_way(&self) -> bool {
        self.asked.is_one_way
    }

    /// When its caller gives up, if that has a deadline. It is never earlier than the caller's own, and
    /// later by about the time that a request travels. A call that is past it is not started.
    pub fn deadline(&self) -> Option<Instant> {
        self.context.instant_of(self.asked.deadline)
    }

    /// The memory that its caller has offered, if any.
    pub fn bulk(&self) -> Option<Bulk> {
        self.asked.bulk
    }

    /// Answers it.
    #[inline]
    pub fn reply(mut self, bytes: &[u8]) {
        if self.is_open || bytes.len() > EAGER_MAX {
            return self.answer(Reply::Borrowed(bytes));
        }
        *self.is_settled = true;
        let (Context { mut channel, urgency, .. }, bytes) =
            (self.context, if self.asked.is_one_way { &[] } else { bytes });
        channel.reply(self.call.peer.peer(), &Body::Reply(bytes).encode(self.call.id), urgency);
        channel.transfers.note_call_served();
    }

    /// Like [`Call::reply`], and does not copy a long reply.
    pub fn reply_buffer(mut self, buffer: Buffer) {
        self.answer(Reply::Owned(buffer));
    }

    /// Like [`Call::reply_buffer`], for bytes that the service keeps.
    pub fn reply_shared(mut self, bytes: SharedBuffer) {
        self.answer(Reply::Shared(bytes.unwrap_to_read()));
    }

    /// Fails it, most often with a [`Failure::Code`].
    pub fn fail(self, failure: Failure) {
        let (deferred, mut context) = self.defer();
        context.fail(deferred, failure);
    }

    /// Fails it before it has had any effect, so that its caller is told that it never ran.
    pub fn refuse(self, failure: Failure) {
        let (deferred, mut context) = self.defer();
        context.refuse(deferred, failure);
    }

    /// Puts off the answer, which may then be given through any [`Context`] of this core.
    ///
    /// ```
    /// use spinwire::rpc::{Bytes, Call, Procedure};
    /// use spinwire::{Config, Rank};
    ///
    /// const LATER: Procedure = Procedure::new(1, 1, 0);
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     if core.rank() == Rank(0) {
    ///         let (service, mut reply) = (core.peer(Rank(1))?, Vec::new());
    ///         return core.call(service, LATER, b"", &mut reply).map(|()| assert_eq!(reply, b"now"));
    ///     }
    ///     let (mut queue, mut waiting) = spinwire::handoff::ring(1)?;
    ///     core.register(LATER, move |_: Bytes, call: Call| drop(queue.try_send(call.defer().0)))?;
    ///     loop {
    ///         core.idle()?;
    ///         if let Ok(deferred) = waiting.try_recv() {
    ///             return Ok(core.with_context(|context| context.reply(deferred, b"now")));
    ///         }
    ///     }
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn defer(mut self) -> (Deferred, Context<'a>) {
        self.open();
        (
            Deferred { call: self.call, unanswered: Some(self.context.calls.unanswered.clone()) },
            self.context,
        )
    }

    /// For other calls that the handler makes.
    pub fn context(&mut self) -> &mut Context<'a> {
        &mut self.context
    }

    #[inline(never)]
    fn answer(&mut self, reply: Reply<'_>) {
        self.open();
        self.context.answer(self.call, reply);
    }

    fn open(&mut self) {
        *self.is_settled = true;
        if !self.is_open {
            self.context.calls.server.keep(self.call, self.asked, ServerStage::Running, &[]);
        }
    }
}

/// A call that is yet to be answered. It may visit other threads, but only the core that it came
/// from can answer. Dropping it anywhere fails the call, unless that is one-way.
#[must_use = "its caller is waiting"]
pub struct Deferred {
    call: CallId,
    unanswered: Option<Arc<DropQueue<CallId>>>,
}

impl Deferred {
    /// On another core, it is dropped instead.
    fn into_id(mut self, calls: &Calls) -> Option<CallId> {
        self.unanswered
            .take_if(|unanswered| Arc::ptr_eq(unanswered, &calls.unanswered))
            .map(|_| self.call)
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.unanswered.iter().for_each(|unanswered| unanswered.add(self.call));
    }
}

macro_rules! opaque {
    ($($type:ty: $name:literal),+) => {$(
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct($name).finish_non_exhaustive()
            }
        }
    )+};
}

opaque!(Context<'_>: "Context", Call<'_>: "Call", Deferred: "Deferred");
