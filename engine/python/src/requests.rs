//! The messages and collectives that have been started, each with the memory that it uses.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::time::Instant;

use pyo3::prelude::*;
use slab::Slab;
use spinwire::lowlevel::{self, BorrowedMessage, BorrowedOperation, Untyped};
use spinwire::{Core, Error, Group, Member, Result, Tag, Tags, Waitable};

use crate::collectives::Description;
use crate::memory::Memory;

/// The plans of so many collectives are kept for another use.
const PLANS: usize = 8;

/// Describes a message.
#[pyclass(frozen, get_all, eq, module = "spinwire")]
#[derive(Clone, Copy, PartialEq)]
pub struct Status {
    /// The sender's index in the group.
    source: usize,
    /// The message's tag.
    tag: u64,
    /// Its length in elements of the buffer, or for a probe in bytes.
    count: usize,
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("Status(source={}, tag={}, count={})", self.source, self.tag, self.count)
    }
}

impl From<spinwire::Status> for Status {
    fn from(status: spinwire::Status) -> Status {
        Status { source: status.index, tag: status.tag.0, count: status.count }
    }
}

/// Only a receive has a status.
pub type Outcome = Result<Option<Status>>;
pub type Buffers = [Option<Memory>; 2];

struct Plan {
    operation: BorrowedOperation,
    group: Group,
    description: Description,
}

#[allow(clippy::large_enum_variant, reason = "they lie in a table")]
enum Stage {
    Message(BorrowedMessage),
    Collective(Box<Plan>),
    Ended(Outcome),
}

struct Entry {
    stage: Stage,
    buffers: Buffers,
}

#[derive(Default)]
pub struct Requests {
    entries: Slab<Entry>,
    /// The sends and collectives that go on without a handle.
    detached: VecDeque<usize>,
    /// What the core no longer uses.
    spent: Vec<Memory>,
    /// The last used comes first.
    plans: VecDeque<Box<Plan>>,
}

impl Requests {
    fn add(&mut self, stage: Result<Stage>, buffers: Buffers) -> usize {
        self.entries.insert(Entry {
            stage: stage.unwrap_or_else(|error| Stage::Ended(Err(error))),
            buffers,
        })
    }

    fn start_message(
        &mut self,
        core: &mut Core,
        memory: Memory,
        describe: impl FnOnce(&Core, Untyped) -> Result<BorrowedMessage>,
    ) -> usize {
        // SAFETY: the entry keeps the memory until the message has ended, or the core has gone.
        let message =
            describe(core, unsafe { Untyped::whole(memory.bytes(), memory.element.width) });
        let started = message.and_then(|mut it| it.start(core).map(|()| Stage::Message(it)));
        self.add(started, [Some(memory), None])
    }

    pub fn send(
        &mut self,
        core: &mut Core,
        group: &Group,
        to: (Member, Tag),
        memory: Memory,
    ) -> usize {
        self.start_message(core, memory, |core, data| {
            BorrowedMessage::send(core, group, to, data, false)
        })
    }

    /// The memory may be written.
    pub fn receive(
        &mut self,
        core: &mut Core,
        group: &Group,
        from: (Member, Tags),
        memory: Memory,
    ) -> usize {
        self.start_message(core, memory, |core, data| {
            BorrowedMessage::receive(core, group, from, data)
        })
    }

    /// The buffers are the input and the output, which do not overlap. The second may be written.
    pub fn collective(
        &mut self,
        core: &mut Core,
        group: &Group,
        description: Description,
        buffers: Buffers,
    ) -> usize {
        let bytes =
            buffers.each_ref().map(|it| it.as_ref().map_or(NonNull::from(&[][..]), Memory::bytes));
        // SAFETY: the entry keeps the memory until the collective has ended, or the core has gone. A plan that is kept
        // is not started before it has been given other memory.
        let plan = unsafe {
            let fits = |plan: &mut Box<Plan>| {
                plan.description == description && plan.operation.move_to(bytes)
            };
            match self.plans.iter_mut().position(fits).and_then(|at| self.plans.remove(at)) {
                Some(plan) => Ok(plan),
                None => BorrowedOperation::new(
                    core,
                    description.on(group),
                    (!description.is_in_place).then_some(bytes[0]),
                    bytes[1],
                )
                .map(|operation| Box::new(Plan { operation, group: group.clone(), description })),
            }
        };
        let started =
            plan.and_then(|mut plan| plan.operation.start(core).map(|()| Stage::Collective(plan)));
        self.add(started, buffers)
    }

    /// A group has been dropped, and its place may go to another.
    pub fn forget_plans(&mut self, group: usize) {
        self.plans.retain(|plan| plan.description.group != group);
        for (_, entry) in &mut self.entries {
            if let Stage::Collective(plan) = &mut entry.stage
                && plan.description.group == group
            {
                plan.description.group = usize::MAX;
            }
        }
    }

    /// Waits for a collective on the engine's fast path, which takes some microseconds at most. `now` has passed.
    pub fn end_soon(&mut self, core: &mut Core, index: usize, now: Instant) -> Option<Outcome> {
        let Stage::Collective(plan) = &mut self.entries[index].stage else { return None };
        let result = core.with_deadline(now, |core| plan.operation.wait(core));
        (!lowlevel::is_running(core, &plan.operation))
            .then(|| self.note_end(index, result.map(|()| None)))
    }

    fn note_end(&mut self, index: usize, outcome: Outcome) -> Outcome {
        let Entry { stage, buffers } = &mut self.entries[index];
        if let Stage::Collective(plan) = std::mem::replace(stage, Stage::Ended(outcome.clone()))
            && outcome.is_ok()
            && plan.description.group != usize::MAX
        {
            self.plans.truncate(PLANS - 1);
            self.plans.push_front(plan);
        }
        self.spent.extend(buffers.iter_mut().filter_map(Option::take));
        outcome
    }

    /// `None` once it has been ended.
    pub fn running(&self, index: usize) -> Option<&dyn Waitable> {
        match &self.entries.get(index)?.stage {
            Stage::Message(message) => Some(message),
            Stage::Collective(plan) => Some(&plan.operation),
            Stage::Ended(_) => None,
        }
    }

    /// The outcome of one that has ended. With an error it is given up, and has that error unless it is too late.
    pub fn end(&mut self, core: &mut Core, index: usize, giving_up: Option<Error>) -> Outcome {
        let outcome = match &mut self.entries[index].stage {
            Stage::Ended(outcome) => outcome.clone(),
            Stage::Message(message) => {
                let status =
                    if giving_up.is_some() { message.cancel(core) } else { message.wait(core) };
                match (status, giving_up) {
                    (Err(Error::Cancelled), Some(error)) => Err(error),
                    (status, _) => {
                        status.map(|it| it.filter(|_| message.is_receive()).map(Status::from))
                    }
                }
            }
            Stage::Collective(plan) => {
                let Plan { operation, group, .. } = &mut **plan;
                let giving_up = giving_up.filter(|_| !lowlevel::test(core, operation));
                if giving_up.is_some() {
                    _ = group.revoke(core);
                }
                operation.wait(core).map(|()| None).map_err(|error| giving_up.unwrap_or(error))
            }
        };
        self.note_end(index, outcome)
    }

    /// Nobody will ask for it any more. A receive is cancelled, and anything else goes on.
    pub fn release(&mut self, core: &mut Core, index: usize) {
        match &self.entries[index].stage {
            Stage::Message(message) if !message.is_receive() => self.detached.push_back(index),
            Stage::Collective(..) => self.detached.push_back(index),
            _ => {
                _ = self.end(core, index, Some(Error::Cancelled));
                self.entries.remove(index);
            }
        }
    }

    /// Lets go of detached requests that have ended, up to the first that has not, which goes to the back.
    pub fn reap(&mut self, core: &mut Core) {
        while let Some(index) = self.detached.pop_front() {
            if self.running(index).is_some_and(|it| !lowlevel::test(core, it)) {
                return self.detached.push_back(index);
            } else if let Err(error) = self.end(core, index, None) {
                tracing::warn!(
                    "rank {}: a request that was dropped has failed: {error}",
                    core.rank()
                );
            }
            self.entries.remove(index);
        }
    }

    pub fn take_spent(&mut self) -> Vec<Memory> {
        std::mem::take(&mut self.spent)
    }

    /// For when the core has gone.
    pub fn into_memory(self) -> Vec<Memory> {
        self.entries
            .into_iter()
            .flat_map(|(_, it)| it.buffers)
            .flatten()
            .chain(self.spent)
            .collect()
    }
}
