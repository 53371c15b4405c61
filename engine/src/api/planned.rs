//! A collective that has been planned and can be run many times, whoever has its memory.

use std::rc::Rc;

use super::collecting::{conclude, launch, wait_for};
use super::completing::{At, Named};
use super::core::Core;
use super::group::Group;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Erased;
use crate::progress::engine::Engine;
use crate::progress::request::{Dropped, Request};
use crate::protocol::collective::{Lengths, Order, TaskId};
use crate::transfer::LONG;
use crate::wire::collective::Why;

/// Dropping it lets a run finish.
pub(super) struct Planned {
    pub group: Group,
    pub task: Result<TaskId>,
    is_long: bool,
}

impl Planned {
    pub fn new(
        cell: &Rc<WorkerCell>,
        group: &Group,
        order: &Order<'_>,
        lengths: Lengths,
    ) -> Planned {
        let task = group.id_in(cell).and_then(|id| {
            cell.enter(|worker| {
                let (mut channel, protocols) = worker.engine.split();
                protocols.collectives.prepare(id, order, lengths, &mut channel)
            })
        });
        let is_long = lengths.output.max(lengths.input.unwrap_or(0)) > LONG;
        Planned { group: group.clone(), task, is_long }
    }

    /// For a plan that moves only some of its memory.
    pub fn moving(mut self, len: usize) -> Planned {
        self.is_long = len > LONG;
        self
    }

    /// Makes it the group's next collective, or revokes the group if it has no plan. It is not
    /// running, and `vectors` gives the input and the output at the lengths that were planned for.
    pub fn start(
        &self,
        cell: &Rc<WorkerCell>,
        vectors: impl FnOnce() -> [Erased; 2],
    ) -> Result<TaskId> {
        self.group.id_in(cell)?;
        let task = self.task.clone().inspect_err(|error| self.group.refuse(cell, error))?;
        cell.enter(|worker| {
            let Engine { transport, transfers, protocols, .. } = &mut worker.engine;
            protocols.collectives.start((transport, transfers), task, vectors());
            if self.is_long {
                worker.expect_long_collective();
            }
            launch(worker);
            worker.before_return();
        });
        Ok(task)
    }
}

impl Drop for Planned {
    fn drop(&mut self) {
        if let Ok(task) = self.task {
            self.group.release(Dropped::Request(Request::Collective(task)));
        }
    }
}

/// A plan, and how far its last run has got.
pub(super) struct Run {
    planned: Planned,
    /// `None` while it is running.
    outcome: Option<Result<()>>,
    /// It has failed to start, and nobody has been told.
    is_unreported: bool,
}

impl Run {
    pub fn new(planned: Planned) -> Run {
        let outcome = Some(Err(Error::invalid("the operation has not been started")));
        Run { planned, outcome, is_unreported: false }
    }

    pub fn is_running(&self) -> bool {
        self.outcome.is_none()
    }

    /// `vectors` is as for [`Planned::start`].
    pub fn start(&mut self, core: &Core, vectors: impl FnOnce() -> [Erased; 2]) -> Result<()> {
        self.planned.group.id_at(core)?;
        if self.is_running() {
            return Err(Error::invalid("the operation is running; wait for it first"));
        }
        let started = self.planned.start(core.worker_cell(), vectors).map(drop);
        self.outcome = started.is_err().then(|| started.clone());
        started
    }

    /// Keeps the error of a start for the next wait.
    pub fn defer(&mut self, error: Error) {
        (self.outcome, self.is_unreported) = (Some(Err(error)), true);
    }

    /// Once the run has ended, `take` gets its input and output.
    pub fn wait(&mut self, core: &Core, take: impl FnOnce(&mut [Erased; 2])) -> Result<()> {
        self.planned.group.id_at(core)?;
        self.is_unreported = false;
        if let (None, Ok(task)) = (&self.outcome, self.planned.task.clone()) {
            core.enter(|worker| {
                let waited = wait_for(worker, core.waiting(), task);
                if waited.is_ok() {
                    let (mut channel, protocols) = worker.engine.split();
                    let (outcome, vectors) = protocols.collectives.collect(task, &mut channel);
                    self.outcome = Some(outcome);
                    take(vectors);
                }
                worker.settle();
                waited
            })?;
        }
        self.outcome.clone().unwrap_or(Ok(()))
    }

    /// Ends a run, which fails if the wait for it is called off.
    pub fn conclude(&mut self, core: &Core) -> Result<()> {
        let (task, wait) = (self.planned.task.clone()?, core.waiting());
        // The run has ended even if this unwinds.
        self.outcome = Some(Err(Error::Cancelled));
        let outcome = core.enter(|worker| {
            conclude(worker, task, Why::Deadline, |worker| wait_for(worker, wait, task))
        });
        self.outcome.insert(outcome).clone()
    }

    pub fn named(&self, At(cell): At<'_>) -> Named {
        let task = || self.planned.group.id_in(cell).and(self.planned.task.clone());
        Named(match &self.outcome {
            None => Some(task().map(Request::Collective)),
            Some(outcome) => outcome.clone().err().filter(|_| self.is_unreported).map(Err),
        })
    }
}
