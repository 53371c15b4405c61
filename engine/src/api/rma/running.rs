//! Starting a one-sided operation on bytes, and waiting for it.

use std::ptr::NonNull;

use crate::api::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Erased};
use crate::progress::engine::Engine;
use crate::progress::request::Request;
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::rma::{Bytes, OperationId, Order, Rma};
use crate::transfer::Channel;

/// Gives an operation up, unless it has been collected. A log subscriber can panic inside a pass, and
/// the operation must not outlive its slice then.
struct GiveUp<'a>(&'a mut Worker, OperationId);

impl Drop for GiveUp<'_> {
    fn drop(&mut self) {
        drop(collect(self.0, self.1, Error::Cancelled));
    }
}

/// Does an operation, and returns an atomic's old value.
///
/// # Safety
///
/// `bytes` may be read, and for a get written, for the length of the call.
#[inline(always)]
pub(in crate::api) unsafe fn run(
    cell: &WorkerCell,
    wait: Wait,
    order: Order,
    bytes: NonNull<[u8]>,
) -> Result<u64> {
    cell.enter(
        #[inline(always)]
        // SAFETY: the caller vouches for the bytes.
        |worker| unsafe {
            let Some(old) = worker.engine.rma.try_mapped(order, bytes) else {
                return run_slowly(worker, wait, order, bytes);
            };
            worker.after_send();
            Ok(old)
        },
    )
}

/// # Safety
///
/// As for [`run`].
#[inline(never)]
unsafe fn run_slowly(
    worker: &mut Worker,
    wait: Wait,
    order: Order,
    bytes: NonNull<[u8]>,
) -> Result<u64> {
    // SAFETY: the operation is collected before this returns.
    let id = unsafe { launch(worker, order, bytes, &mut Erased::default()) }?;
    finish(worker, Some(wait), id)
}

/// Starts an operation, which takes `owner` unless there is an error.
///
/// # Safety
///
/// `bytes` may be read, and for a get written, until it is collected or has ended. Nothing else uses
/// those of a get, or writes those of any other.
pub(in crate::api) unsafe fn start(
    worker: &mut Worker,
    order: Order,
    bytes: NonNull<[u8]>,
    owner: &mut Erased,
) -> Result<OperationId> {
    // SAFETY: the caller has promised the same.
    unsafe { launch(worker, order, bytes, owner) }.inspect(|_| worker.before_return())
}

/// [`start`] for an operation that may go on to wait.
///
/// # Safety
///
/// As for that.
unsafe fn launch(
    worker: &mut Worker,
    order: Order,
    bytes: NonNull<[u8]>,
    owner: &mut Erased,
) -> Result<OperationId> {
    // SAFETY: the caller vouches for that.
    let buffer = unsafe { Buffer::borrowed(bytes) };
    let mut bytes = Bytes { buffer, owner: std::mem::take(owner) };
    let (mut channel, protocols) = worker.engine.split();
    let started = protocols.rma.start(&mut channel, order, &mut bytes);
    *owner = bytes.owner;
    let (id, guard) = started.map(|id| (id, GiveUp(worker, id)))?;
    guard.0.push_out_before_wait();
    std::mem::forget(guard);
    Ok(id)
}

/// Waits for an operation on borrowed bytes, and gives it up if that fails or there is no `wait`.
pub(in crate::api) fn finish(
    worker: &mut Worker,
    wait: Option<Wait>,
    id: OperationId,
) -> Result<u64> {
    let guard = GiveUp(worker, id);
    let waited = wait.and_then(|wait| wait.for_request(guard.0, Request::Access(id)).err());
    let (outcome, _) = collect(guard.0, id, waited.unwrap_or(Error::Cancelled));
    guard.0.settle();
    outcome
}

pub(super) fn collect(worker: &mut Worker, id: OperationId, why: Error) -> (Result<u64>, Erased) {
    let (mut channel, protocols) = worker.engine.split();
    protocols.rma.collect(&mut channel, id, why)
}

/// Runs the loop until `ready` gives an outcome, or the wait is called off.
pub(super) fn until<T>(
    worker: &mut Worker,
    wait: Wait,
    mut ready: impl FnMut(&mut Rma, &mut Channel<'_>) -> Option<Result<T>>,
) -> Result<T> {
    let mut ready = |engine: &mut Engine| {
        let (mut channel, protocols) = engine.split();
        ready(&mut protocols.rma, &mut channel)
    };
    let outcome = ready(&mut worker.engine);
    worker.push_out_before_wait();
    let outcome =
        outcome.map_or_else(|| wait.until(worker, ready, |engine| wait.called_off(engine)), Ok);
    worker.settle();
    outcome?
}
