//! Making calls: blocking, started and one-way.

use std::fmt;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};

use super::invocation::{Answer, Invocation, Shared};
use crate::api::core::Core;
use crate::api::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Memory};
use crate::names::{Peer, Rank};
use crate::progress::engine::Engine;
use crate::progress::request::{Dropped, Request};
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::rpc::{
    CallMemory, CallOptions, CompletionTarget, Failure, FastCall, Offered, PeerId, Procedure,
};
use crate::time::nanos;
use crate::transport::Urgency;

/// A call's outcome, and its memory.
type Ended = (Result<()>, CallMemory);

/// A call that has been started. Dropping it cancels the call.
#[must_use = "dropping it cancels the call"]
pub struct Pending {
    id: u64,
    shared: Shared,
    worker_cell: Weak<WorkerCell>,
}

/// Memory that a blocking call offers its handler.
#[derive(Debug)]
pub enum BulkSlice<'a> {
    /// The handler may [read](super::Context::read_bulk) it.
    Readable(&'a [u8]),
    /// The handler may [write](super::Context::write_bulk) it.
    Writable(&'a mut [u8]),
}

impl Core {
    /// Another rank of the job, as a peer to call.
    pub fn peer(&mut self, rank: Rank) -> Result<PeerId> {
        self.enter(|worker| {
            let Engine { transport, protocols, .. } = &mut worker.engine;
            match transport.reach(rank)? {
                Peer::OWN => Err(Error::invalid("a core cannot call itself")),
                peer => protocols.calls.identify(peer, transport),
            }
        })
    }

    /// Calls a procedure, and replaces the contents of `reply` with its answer.
    ///
    /// Every failure, a deadline's too, is an [`Error::Call`] that says whether the call may have
    /// run. `reply` is then undefined.
    #[inline]
    pub fn call(
        &mut self,
        peer: PeerId,
        procedure: Procedure,
        request: &[u8],
        reply: &mut Vec<u8>,
    ) -> Result<()> {
        let wait = self.waiting();
        self.enter(|worker| {
            let options = options(worker, wait, (peer, procedure), CompletionTarget::Handle);
            let may_wait = wait.before_fast_path(worker);
            let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
            let try_call = || {
                protocols.calls.try_call(
                    (transport, transfers),
                    options,
                    (request, reply),
                    wait.spin_budget(&worker.idler),
                )
            };
            match may_wait.then(try_call) {
                Some(FastCall::Done) => Ok(()),
                Some(FastCall::Started(id)) => take_reply(finish(worker, Some(wait), id), reply),
                _ => call_slices(worker, wait, options, (request, None), reply),
            }
        })
    }

    /// Like [`Core::call`], for a request that is gathered from pieces and a reply that is scattered
    /// over others. Returns the reply's length. One that they cannot hold fails with
    /// [`Failure::TooLarge`], and `SPINWIRE_CALL_MEMORY` here does not apply.
    pub fn call_vectored(
        &mut self,
        peer: PeerId,
        procedure: Procedure,
        request: &[&[u8]],
        reply: &mut [&mut [u8]],
    ) -> Result<usize> {
        let wait = self.waiting();
        self.enter(|worker| {
            // SAFETY: `run` has done with both when it returns or unwinds, and only reads a request.
            let (request, reply) = unsafe { (Memory::borrow(request), Memory::borrow_mut(reply)) };
            let options = options(worker, wait, (peer, procedure), CompletionTarget::Handle);
            let (result, memory) =
                run(worker, wait, options, CallMemory { request, reply, ..CallMemory::default() });
            result.map(|()| memory.reply_len)
        })
    }

    /// Like [`Core::call`], and offers the handler memory of any length, which it reads or writes when it
    /// is ready. See [`Context::read_bulk`](super::Context::read_bulk).
    pub fn call_with_bulk(
        &mut self,
        peer: PeerId,
        procedure: Procedure,
        request: &[u8],
        bulk: BulkSlice<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<()> {
        let wait = self.waiting();
        self.enter(|worker| {
            let options = options(worker, wait, (peer, procedure), CompletionTarget::Handle);
            call_slices(worker, wait, options, (request, Some(bulk)), reply)
        })
    }

    /// Starts a call, and returns at once. Replies may come in any order. The deadline that holds
    /// now is the call's for good.
    ///
    /// ```
    /// use spinwire::rpc::{Bytes, Call, Procedure};
    /// use spinwire::{Config, Rank};
    ///
    /// const DOUBLE: Procedure = Procedure::new(1, 1, 0);
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     core.register(DOUBLE, |request: Bytes, call: Call| call.reply(&request.repeat(2)))?;
    ///     let other = core.peer(Rank(1 - core.rank().0))?;
    ///     let pending = core.start_call(other, DOUBLE, b"ab".to_vec().into());
    ///     assert_eq!(&*pending.wait(core).into_result()?, b"abab");
    ///     // Waiting goes on serving, until the other has its reply too.
    ///     core.barrier()
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn start_call(&mut self, peer: PeerId, procedure: Procedure, request: Buffer) -> Pending {
        self.invoke(peer, Invocation::new(procedure, request))
    }

    /// [`Core::start_call`] with more ways to give the request, the reply and bulk.
    #[inline]
    pub fn invoke(&mut self, peer: PeerId, call: Invocation) -> Pending {
        let Invocation { memory, options: given } = call;
        self.enter(|worker| {
            let mut options =
                options(worker, self.waiting(), (peer, given.procedure), CompletionTarget::Handle);
            if let Some(timeout) = given.timeout {
                options.deadline =
                    options.deadline.min(worker.engine.transport.now() + nanos(timeout));
            }
            let id = start(worker, options, memory);
            let pending = Pending {
                id,
                shared: given.shared,
                worker_cell: Rc::downgrade(self.worker_cell()),
            };
            worker.push_out();
            pending
        })
    }

    /// Makes a one-way call. It waits only while hundreds to this peer have not been handled.
    ///
    /// [`Core::flush`] waits until all have been, and reports the first that failed.
    pub fn notify(&mut self, peer: PeerId, procedure: Procedure, request: &[u8]) -> Result<()> {
        let wait = self.waiting();
        self.enter(|worker| {
            let room = |engine: &mut Engine| engine.calls.room_for_one_way(peer);
            let mut copy = wait
                .until(worker, room, |engine| wait.called_off(engine))
                .map_err(|error| why_given_up(&error).error(false, None))?;
            copy.clear();
            copy.try_reserve(request.len()).map_err(|_| Failure::Overloaded.error(false, None))?;
            copy.extend_from_slice(request);
            let options = options(worker, wait, (peer, procedure), CompletionTarget::Flush);
            start(worker, options, CallMemory::in_place(Memory::Vector(copy)));
            worker.push_out();
            Ok(())
        })
    }
}

impl Pending {
    pub(in crate::api) fn id_at(&self, worker_cell: &Rc<WorkerCell>) -> Result<u64> {
        let is_at = std::ptr::eq(self.worker_cell.as_ptr(), Rc::as_ptr(worker_cell));
        is_at.then_some(self.id).ok_or(Error::invalid("the call belongs to another core"))
    }

    /// Whether [`Pending::wait`] would return at once. This does not poll.
    pub fn has_ended(&self, core: &Core) -> bool {
        self.id_at(core.worker_cell()).is_err()
            || core.enter(|worker| worker.engine.calls.has_ended(self.id))
    }

    /// Waits for the call to end. If a deadline passes first, the call is given up.
    pub fn wait(self, core: &mut Core) -> Answer {
        let shared = self.shared;
        let (result, memory) = self.end(core, Some(core.waiting()));
        Answer::new(result, memory, shared)
    }

    /// Ends the call now, with [`Failure::Cancelled`] unless it has ended already. Its peer may
    /// still run it, and a reply that comes later is dropped.
    pub fn cancel(self, core: &mut Core) -> Answer {
        let shared = self.shared;
        let (result, memory) = self.end(core, None);
        Answer::new(result, memory, shared)
    }

    pub(in crate::api) fn end(mut self, core: &Core, wait: Option<Wait>) -> Ended {
        if let Err(error) = self.id_at(core.worker_cell()) {
            return (Err(error), CallMemory::default());
        }
        self.worker_cell = Weak::new();
        core.enter(|worker| finish(worker, wait, self.id))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        WorkerCell::release(&self.worker_cell, Dropped::Request(Request::Call(self.id)));
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// Besides a deadline, only a watched group ends a wait.
fn why_given_up(error: &Error) -> Failure {
    if *error == Error::TimedOut { Failure::TimedOut } else { Failure::Cancelled }
}

#[inline(always)]
fn options(
    worker: &Worker,
    wait: Wait,
    to: (PeerId, Procedure),
    target: CompletionTarget,
) -> CallOptions {
    CallOptions { peer: to.0, procedure: to.1, deadline: worker.time_of(wait.deadline), target }
}

/// What it packs waits for a flush.
fn start(worker: &mut Worker, options: CallOptions, memory: CallMemory) -> u64 {
    let (mut channel, protocols) = worker.engine.split();
    protocols.calls.start(&mut channel, options, memory, Urgency::Now)
}

#[inline(never)]
fn call_slices(
    worker: &mut Worker,
    wait: Wait,
    options: CallOptions,
    (request, bulk): (&[u8], Option<BulkSlice<'_>>),
    reply: &mut Vec<u8>,
) -> Result<()> {
    // SAFETY: `run` has done with these when it returns or unwinds, and writes only a bulk that is
    // writable.
    let borrow = |bytes: NonNull<[u8]>| unsafe { Buffer::borrowed(bytes) };
    let bulk = bulk.map(|bulk| match bulk {
        BulkSlice::Readable(bytes) => Offered { buffer: borrow(bytes.into()), is_writable: false },
        BulkSlice::Writable(bytes) => Offered { buffer: borrow(bytes.into()), is_writable: true },
    });
    let (request, room) =
        (Memory::One(borrow(request.into())), Memory::Vector(std::mem::take(reply)));
    let memory = CallMemory { request, reply: room, bulk, ..CallMemory::default() };
    take_reply(run(worker, wait, options, memory), reply)
}

fn take_reply((result, memory): Ended, reply: &mut Vec<u8>) -> Result<()> {
    *reply = memory.reply.into_vector();
    result
}

/// Makes a call. When this returns or unwinds, nothing uses its memory any more.
fn run(worker: &mut Worker, wait: Wait, options: CallOptions, memory: CallMemory) -> Ended {
    let id = start(worker, options, memory);
    let guard = GiveUp(worker, id);
    guard.0.push_out_before_wait();
    std::mem::forget(guard);
    finish(worker, Some(wait), id)
}

/// Ends a call: after waiting for it, or with no `wait` by cancelling it.
#[inline(never)]
fn finish(worker: &mut Worker, wait: Option<Wait>, id: u64) -> Ended {
    let guard = GiveUp(worker, id);
    let called_off = wait.and_then(|wait| wait.for_request(guard.0, Request::Call(id)).err());
    let ended = collect(guard.0, id, called_off.as_ref().map_or(Failure::Cancelled, why_given_up));
    std::mem::forget(guard);
    match worker.engine.transport.is_packing() || !worker.engine.transfers.has_only_paced() {
        true => worker.settle(),
        false => worker.before_return(),
    }
    ended
}

/// One that has not ended is given up, for `failure`. A device that is reading its memory then lets go
/// within microseconds as a rule, and within a second at most.
fn collect(worker: &mut Worker, id: u64, failure: Failure) -> Ended {
    let (mut channel, protocols) = worker.engine.split();
    protocols.calls.give_up(&mut channel, id, failure);
    while !worker.engine.calls.has_ended(id) {
        worker.progress(None);
    }
    let (mut channel, protocols) = worker.engine.split();
    protocols.calls.collect(&mut channel, id)
}

/// A log subscriber can panic inside the loop. A call must not outlive its slices then.
struct GiveUp<'a>(&'a mut Worker, u64);

impl Drop for GiveUp<'_> {
    fn drop(&mut self) {
        drop(collect(self.0, self.1, Failure::Cancelled));
    }
}
