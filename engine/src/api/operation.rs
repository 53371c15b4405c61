//! Collectives that do not block, as the program holds them.

use std::fmt;
use std::rc::Rc;

use super::collecting::launch;
use super::core::Core;
use super::group::Group;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Erased;
use crate::progress::engine::Engine;
use crate::progress::request::{Dropped, Request};
use crate::protocol::collective::{Lengths, Order, TaskId};
use crate::reduction::Element;
use crate::transfer::{Channel, LONG};

/// A collective that owns its vectors, and can be started any number of times.
///
/// It runs from a start until a [`wait`](Operation::wait) has seen it end. Meanwhile the engine has
/// the vectors, and they look empty. It goes on while the core's thread does other things, except
/// for the steps that apply a [`CustomOp`](crate::CustomOp). Dropping it lets it finish. Until
/// then, it keeps this rank in its group.
///
/// ```
/// use spinwire::{Config, Op};
///
/// spinwire::run(Config::default().cores(2), |core| {
///     let mut sum = core.world().allreduce(Op::Sum).prepare(core, vec![0.0], vec![0.0]);
///     for step in [1.0, 2.0] {
///         sum.input_mut()[0] = step;
///         sum.start(core)?;
///         assert_eq!(sum.wait(core)?, [2.0 * step]);
///     }
///     Ok::<_, spinwire::Error>(())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[must_use = "an operation holds its vectors and its result"]
pub struct Operation<T> {
    group: Group,
    task: Result<TaskId>,
    is_long: bool,
    /// `None` if it is in place.
    input: Option<Vec<T>>,
    output: Vec<T>,
    /// How the last run ended. `None` while it is running.
    outcome: Option<Result<()>>,
}

impl<T: Element> Operation<T> {
    pub(super) fn prepare(
        core: &mut Core,
        group: &Group,
        order: &Order<'_>,
        input: Option<Vec<T>>,
        output: Vec<T>,
    ) -> Self {
        let lengths =
            Lengths { input: input.as_deref().map(size_of_val), output: size_of_val(&*output) };
        let mut operation = Operation::plan(core, group, order, lengths);
        (operation.input, operation.output) = (input, output);
        operation
    }

    /// It has no vectors yet.
    pub(super) fn plan(core: &Core, group: &Group, order: &Order<'_>, lengths: Lengths) -> Self {
        let task = group.id_at(core).and_then(|id| {
            core.enter(|worker| {
                let (mut channel, protocols) = worker.engine.split();
                protocols.collectives.prepare(id, order, lengths, &mut channel)
            })
        });
        let outcome =
            Some(Err(Error::InvalidArgument { reason: "the operation has not been started" }));
        let is_long = lengths.output.max(lengths.input.unwrap_or(0)) > LONG;
        Operation { group: group.clone(), task, is_long, input: None, output: Vec::new(), outcome }
    }

    pub(super) fn started(mut self, core: &mut Core) -> Self {
        if let Err(error) = self.start(core) {
            self.outcome = Some(Err(error));
        }
        self
    }

    /// Makes this the group's next collective, and returns at once.
    ///
    /// It fails if the operation is running, or if its arguments were invalid, which revokes the
    /// group. Any other error comes from [`Operation::wait`].
    pub fn start(&mut self, core: &mut Core) -> Result<()> {
        self.start_on(core, |operation| {
            let input = operation.input.as_mut().map(std::mem::take).unwrap_or_default();
            [input, std::mem::take(&mut operation.output)].map(Erased::new)
        })
    }

    /// `vectors` gives the input and the output, at the lengths that were planned for.
    pub(super) fn start_on(
        &mut self,
        core: &Core,
        vectors: impl FnOnce(&mut Self) -> [Erased; 2],
    ) -> Result<()> {
        let group = self.group.id_at(core)?;
        if self.outcome.is_none() {
            return Err(Error::InvalidArgument {
                reason: "the operation is running; wait for it first",
            });
        }
        core.enter(|worker| {
            let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
            match &self.task {
                Ok(task) => {
                    protocols.collectives.start((transport, transfers), *task, vectors(self));
                    self.outcome = None;
                }
                Err(error) => {
                    protocols.collectives.refuse(
                        group,
                        error,
                        &mut Channel { transfers, peers: transport },
                    );
                    self.outcome = Some(Err(error.clone()));
                }
            }
            if self.is_long {
                worker.expect_long_collective();
            }
            launch(worker);
        });
        self.outcome.clone().unwrap_or(Ok(()))
    }

    /// Whether [`Operation::wait`] would return at once. If not, this polls once and looks again.
    pub fn test(&self, core: &mut Core) -> bool {
        let Some(task) = self.running().filter(|_| self.group.id_at(core).is_ok()) else {
            return true;
        };
        let has_ended =
            |core: &Core| core.enter(|worker| worker.engine.collectives.has_ended(task));
        has_ended(core) || {
            core.poll();
            has_ended(core)
        }
    }

    /// Waits for the run to end, and returns the output. After that it gives the same answer until
    /// the next start.
    ///
    /// If a deadline passes first, the operation goes on, and can be waited for again. To end it
    /// instead, [revoke](Group::revoke) the group.
    pub fn wait(&mut self, core: &mut Core) -> Result<&mut [T]> {
        self.group.id_at(core)?;
        if let Some(task) = self.running() {
            let wait = core.waiting();
            core.enter(|worker| {
                if worker.before_fast_wait() {
                    let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
                    protocols.collectives.run_fast_path(
                        (transport, transfers),
                        task,
                        wait.spin_budget(&worker.idler),
                    );
                }
                let waited = wait.for_request(worker, Request::Collective(task), None);
                if waited.is_ok() {
                    let (mut channel, protocols) = worker.engine.split();
                    let (outcome, [input, output]) =
                        protocols.collectives.collect(task, &mut channel);
                    self.input
                        .iter_mut()
                        .for_each(|vector| *vector = input.take().unwrap_or_default());
                    (self.output, self.outcome) =
                        (output.take().unwrap_or_default(), Some(outcome));
                }
                worker.settle();
                waited
            })?;
        }
        self.outcome.clone().unwrap_or(Ok(())).map(|()| &mut *self.output)
    }

    /// The input of the next run. In place, that is the output of the last.
    pub fn input_mut(&mut self) -> &mut [T] {
        self.input.as_mut().unwrap_or(&mut self.output)
    }

    /// The output of the last run.
    pub fn output(&self) -> &[T] {
        &self.output
    }

    /// The input and the output. In place, the first is empty.
    pub fn into_vectors(mut self) -> (Vec<T>, Vec<T>) {
        (self.input.take().unwrap_or_default(), std::mem::take(&mut self.output))
    }
}

impl<T> Operation<T> {
    fn running(&self) -> Option<TaskId> {
        self.task.as_ref().ok().copied().filter(|_| self.outcome.is_none())
    }

    /// Its task, or why it is not running on this core.
    pub(super) fn running_at(&self, worker_cell: &Rc<WorkerCell>) -> Result<TaskId> {
        let idle = Error::InvalidArgument { reason: "the operation is not running" };
        self.group.id_in(worker_cell).and(self.task.clone()).and(self.running().ok_or(idle))
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if let Ok(task) = self.task {
            self.group.release(Dropped::Request(Request::Collective(task)));
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("is_running", &self.outcome.is_none())
            .finish_non_exhaustive()
    }
}
