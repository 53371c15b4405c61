//! Making calls: blocking, started and one-way. Handlers run while these wait, so two cores may
//! call each other.

use std::fmt;
use std::rc::{Rc, Weak};

use super::core::Core;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::names::{Peer, Rank};
use crate::progress::engine::Engine;
use crate::progress::request::{Dropped, Request};
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::rpc::{
    CallOptions, CompletionTarget, Failure, FastCall, Handlers, PeerId, Procedure,
};
use crate::transport::Urgency;

/// A call's outcome, and its bytes.
type Ended = (Result<()>, Vec<u8>);

/// A call that has been started. Dropping it cancels the call.
#[must_use = "dropping it cancels the call"]
pub struct Pending {
    id: u64,
    worker_cell: Weak<WorkerCell>,
}

/// How a call ended.
#[derive(Debug)]
#[must_use = "the call may have failed"]
#[non_exhaustive]
pub struct Answer {
    /// Why there is no reply, if there is none.
    pub result: Result<()>,
    /// The request's buffer. It now holds the reply, or still the request if the call never ran.
    /// One that was not made from a vector has been copied, and this is the copy. It is empty after
    /// dozens of calls in a row have been refused with [`Error::OutOfMemory`] and not waited for.
    pub buffer: Buffer,
}

impl Answer {
    /// The reply, or the error alone.
    pub fn into_result(self) -> Result<Buffer> {
        self.result.map(|()| self.buffer)
    }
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
        self.enter_serving(|worker, wait, handlers| {
            let deadline = worker.time_of(wait.deadline);
            let options =
                || CallOptions { peer, procedure, deadline, target: CompletionTarget::Handle };
            let may_wait = worker.before_fast_wait();
            let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
            let try_call = || {
                protocols.calls.try_call(
                    (transport, transfers),
                    options(),
                    (request, reply),
                    wait.spin_budget(&worker.idler),
                )
            };
            let id = match may_wait.then(try_call) {
                Some(FastCall::Done) => return Ok(()),
                Some(FastCall::Started(id)) => id,
                _ => start(worker, options(), copied(std::mem::take(reply), request)?),
            };
            let result;
            (result, *reply) = finish(worker, wait, handlers, id);
            result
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
    ///     // Testing goes on serving, until the other has its reply too.
    ///     let mut done = core.world().barrier().start(core);
    ///     while !done.test(core) {}
    ///     done.wait(core).map(drop)
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn start_call(&mut self, peer: PeerId, procedure: Procedure, request: Buffer) -> Pending {
        self.enter(|worker| {
            let options = CallOptions {
                peer,
                procedure,
                deadline: worker.time_of(self.waiting().deadline),
                target: CompletionTarget::Handle,
            };
            Pending {
                id: start(worker, options, request.into_vec()),
                worker_cell: Rc::downgrade(self.worker_cell()),
            }
        })
    }

    /// Makes a one-way call. It waits only while hundreds to this peer have not been handled.
    ///
    /// [`Core::flush`] waits until all have been, and reports the first that failed.
    pub fn notify(&mut self, peer: PeerId, procedure: Procedure, request: &[u8]) -> Result<()> {
        self.enter_serving(|worker, wait, handlers| {
            let room = |engine: &mut Engine| engine.calls.room_for_one_way(peer);
            let buffer = wait
                .until(worker, Some(handlers), room, |engine| wait.called_off(engine))
                .map_err(|error| why_given_up(&error).error(false, None))?;
            let options = CallOptions {
                peer,
                procedure,
                deadline: worker.time_of(wait.deadline),
                target: CompletionTarget::Flush,
            };
            start(worker, options, copied(buffer, request)?);
            Ok(())
        })
    }
}

impl Pending {
    pub(super) fn id_at(&self, worker_cell: &Rc<WorkerCell>) -> Result<u64> {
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
        self.end(core, finish)
    }

    /// Ends the call now, with [`Failure::Cancelled`] unless it has ended already. Its peer may
    /// still run it, and a reply that comes later is dropped.
    pub fn cancel(self, core: &mut Core) -> Answer {
        self.end(core, |worker, _, _, id| collect(worker, id, Failure::Cancelled))
    }

    fn end(
        mut self,
        core: &mut Core,
        how: fn(&mut Worker, Wait, &mut Handlers, u64) -> Ended,
    ) -> Answer {
        if let Err(error) = self.id_at(core.worker_cell()) {
            return Answer { result: Err(error), buffer: Buffer::default() };
        }
        self.worker_cell = Weak::new();
        let (result, bytes) =
            core.enter_serving(|worker, wait, handlers| how(worker, wait, handlers, self.id));
        Answer { result, buffer: bytes.into() }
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

fn copied(mut buffer: Vec<u8>, bytes: &[u8]) -> Result<Vec<u8>> {
    buffer.clear();
    buffer.try_reserve(bytes.len()).map_err(|_| Failure::Overloaded.error(false, None))?;
    buffer.extend_from_slice(bytes);
    Ok(buffer)
}

/// Besides a deadline, only a watched group ends a wait.
fn why_given_up(error: &Error) -> Failure {
    if *error == Error::TimedOut { Failure::TimedOut } else { Failure::Cancelled }
}

fn start(worker: &mut Worker, options: CallOptions, request: Vec<u8>) -> u64 {
    let (mut channel, protocols) = worker.engine.split();
    let id = protocols.calls.start(&mut channel, options, request, Urgency::Now);
    worker.push_out();
    id
}

#[inline(never)]
fn finish(worker: &mut Worker, wait: Wait, handlers: &mut Handlers, id: u64) -> Ended {
    let waited = wait.for_request(worker, Request::Call(id), Some(handlers));
    collect(worker, id, waited.err().as_ref().map_or(Failure::Cancelled, why_given_up))
}

/// One that has not ended is given up, for `failure`.
fn collect(worker: &mut Worker, id: u64, failure: Failure) -> Ended {
    let (mut channel, protocols) = worker.engine.split();
    let ended = protocols.calls.collect(&mut channel, id, failure);
    worker.settle();
    ended
}
