//! Blocking collectives, which use the caller's slices only while they wait.

use crate::error::Result;
use crate::progress::engine::Engine;
use crate::progress::waiting::{Idling, Wait};
use crate::progress::watching::Block;
use crate::progress::worker::Worker;
use crate::protocol::collective::{GroupId, Lengths, Order, TaskId};
use crate::protocol::tagged::Lent;
use crate::wire::collective::Why;

/// How often a call looks at an empty ring before it takes turns instead: for a few microseconds,
/// or while the other ranks on its CPU run a few times.
const LOOKS: u32 = 4096;
const YIELDS: u32 = 16;

/// Says, after each look at an empty ring, whether to look again.
#[inline(always)]
pub(super) fn patience(wait: Wait) -> impl FnMut() -> bool {
    let mut looks = 0;
    move || {
        looks += 1;
        match wait.idling {
            Idling::Spin => looks < LOOKS,
            // A yield can take a whole time slice, which a deadline has no room for.
            _ => (looks < YIELDS && wait.deadline.is_none()).then(std::thread::yield_now).is_some(),
        }
    }
}

/// Without `input`, the call is in place.
#[inline(always)]
pub(super) fn run(
    worker: &mut Worker,
    wait: Wait,
    (group, order): (GroupId, &Order<'_>),
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<()> {
    worker.keep_up();
    let lengths = Lengths { input: input.map(<[u8]>::len), output: output.len() };
    let Engine { peers, collectives, .. } = &mut worker.engine;
    match collectives.recall(group, order, lengths, peers) {
        Ok(task) => run_task(worker, wait, task, input.unwrap_or_default(), output),
        Err(error) => {
            worker.settle();
            Err(error)
        }
    }
}

#[inline(never)]
fn run_task(
    worker: &mut Worker,
    wait: Wait,
    task: TaskId,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let Engine { peers, collectives, .. } = &mut worker.engine;
    if !collectives.try_run(task, &mut Lent::Both(input, output), peers, patience(wait)) {
        return finish(worker, wait, task, &mut Lent::Both(input, output));
    }
    worker.settle();
    Ok(())
}

#[inline(never)]
fn finish(worker: &mut Worker, wait: Wait, task: TaskId, lent: &mut Lent<'_, '_>) -> Result<()> {
    let guard = AbortOnUnwind { worker: &mut *worker, task };
    guard.worker.launch(lent);
    let waited = wait_for(guard.worker, wait, task, lent);
    std::mem::forget(guard);
    let Engine { peers, collectives, .. } = &mut worker.engine;
    if waited.is_err() {
        collectives.abort(task, Why::Deadline, peers);
    }
    let result = collectives.collect(task, peers).0;
    worker.settle();
    waited.and(result)
}

/// Takes turns until the task ends, the deadline passes or a watched group fails.
#[inline]
pub(super) fn wait_for(
    worker: &mut Worker,
    wait: Wait,
    task: TaskId,
    lent: &mut Lent<'_, '_>,
) -> Result<()> {
    worker.blocked_on = Some(Block::Collective(task));
    let has_ended = |engine: &mut Engine| engine.collectives.has_ended(task).then_some(());
    wait.until(worker, lent, has_ended, |engine| {
        engine.collectives.alarm(Some(task), &mut engine.peers).or_else(|| wait.overdue())
    })
}

/// A log subscriber can panic inside a turn. The task must not outlive its call's slices then.
struct AbortOnUnwind<'a> {
    worker: &'a mut Worker,
    task: TaskId,
}

impl Drop for AbortOnUnwind<'_> {
    fn drop(&mut self) {
        let Engine { peers, collectives, .. } = &mut self.worker.engine;
        collectives.abort(self.task, Why::Panic, peers);
    }
}
