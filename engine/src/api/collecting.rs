//! Waiting for collectives. One on the caller's slices has ended when its wait returns or unwinds.

use std::ptr::NonNull;

use crate::error::Result;
use crate::memory::Erased;
use crate::progress::engine::Engine;
use crate::progress::request::Request;
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::collective::{GroupId, Lengths, Order, TaskId};
use crate::wire::collective::Why;

/// Without `input`, the collective is in place.
#[inline(always)]
pub(super) fn run(
    worker: &mut Worker,
    wait: Wait,
    (group, order): (GroupId, &Order<'_>),
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<()> {
    let lengths = Lengths { input: input.map(<[u8]>::len), output: output.len() };
    let (mut channel, protocols) = worker.engine.split();
    match protocols.collectives.blocking_task(group, order, lengths, &mut channel) {
        Ok(task) => run_task(worker, wait, task, input.unwrap_or_default(), output),
        Err(error) => {
            worker.settle();
            Err(error)
        }
    }
}

/// The slices have the lengths that the task was planned for.
#[inline(never)]
pub(super) fn run_task(
    worker: &mut Worker,
    wait: Wait,
    task: TaskId,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let may_wait = wait.before_fast_path(worker);
    let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
    if !protocols.collectives.try_run(
        (transport, transfers),
        task,
        (input, output),
        may_wait,
        wait.spin_budget(&worker.idler),
    ) {
        return finish(worker, wait, task, input, output);
    }
    if transport.is_packing() | transport.needs_poll() | !transfers.is_sent() {
        worker.progress(None);
    }
    Ok(())
}

#[inline(never)]
fn finish(
    worker: &mut Worker,
    wait: Wait,
    task: TaskId,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    // SAFETY: the guard ends the task before this returns or unwinds, and a task that has ended
    // touches neither slice. It never writes its input.
    let slices =
        unsafe { [NonNull::from(input), output.into()].map(|slice| Erased::borrowed(slice)) };
    worker.engine.collectives.lend(task, slices);
    conclude(worker, task, Why::Deadline, |worker| {
        launch(worker);
        wait.for_request(worker, Request::Collective(task))
    })
}

/// Waits until a task that has been launched has ended, or the wait is called off.
pub(super) fn wait_for(worker: &mut Worker, wait: Wait, task: TaskId) -> Result<()> {
    if wait.before_fast_path(worker) {
        let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
        protocols.collectives.run_fast_path(
            (transport, transfers),
            task,
            wait.spin_budget(&worker.idler),
        );
    }
    wait.for_request(worker, Request::Collective(task))
}

/// Ends a task and collects it. If it is still running after `wait`, it fails for the reason given.
pub(super) fn conclude(
    worker: &mut Worker,
    task: TaskId,
    why: Why,
    wait: impl FnOnce(&mut Worker) -> Result<()>,
) -> Result<()> {
    let mut guard = End { worker: &mut *worker, task, why: Why::Panic };
    let waited = wait(guard.worker);
    guard.why = why;
    // If this unwinds, the guard goes on with it.
    guard.end();
    std::mem::forget(guard);
    let (mut channel, protocols) = worker.engine.split();
    let result = protocols.collectives.collect(task, &mut channel).0;
    worker.settle();
    waited.and(result)
}

/// Sends the first frames of a collective that has begun, without the delay of a poll. A wait or
/// [`Worker::before_return`] follows.
pub(super) fn launch(worker: &mut Worker) {
    let (mut channel, protocols) = worker.engine.split();
    protocols.collectives.work(&mut channel);
    worker.push_out_before_wait();
}

/// Fails a task that is still running, and waits until no device reads its memory. A log subscriber
/// can panic inside the loop, and the task must not outlive its operation's slices then either.
struct End<'a> {
    worker: &'a mut Worker,
    task: TaskId,
    why: Why,
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl End<'_> {
    fn end(&mut self) {
        let (mut channel, protocols) = self.worker.engine.split();
        protocols.collectives.abort(self.task, self.why, &mut channel);
        while !self.worker.engine.collectives.has_ended(self.task) {
            self.worker.progress(None);
        }
    }
}
