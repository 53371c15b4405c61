//! A core's tasks, with their memory. They are reused, so steady work allocates nothing.

use zerocopy::FromZeros;

use super::args::{Lengths, mix};
use super::buffers::Buffers;
use super::task::Task;
use crate::error::{Error, Result};
use crate::memory::{
    Chains, Erased, Node, Nodes, Queue, Reserve, Reserved, room_for, room_if_large,
};
use crate::reduction::Custom;
use crate::transfer::{Owner, Protocol};
use crate::wire::collective::Stamp;

/// How many plans of blocking collectives are kept.
const RECENT: usize = 8;
/// Each task makes small allocations. Room for them is checked once for so many new tasks.
const CHECK_EVERY: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TaskId(usize);

impl TaskId {
    pub fn owner(self) -> Owner {
        Owner { protocol: Protocol::Collective, token: (self.0 as u64) << 32 }
    }

    pub fn of(owner: Owner) -> TaskId {
        TaskId::of_token(owner.token).0
    }

    /// The task that a token of the transfer layer's is for, and the place of a step in its round.
    pub(super) fn of_token(token: u64) -> (TaskId, usize) {
        (TaskId((token >> 32) as usize), token as u32 as usize)
    }
}

/// Everything that the plan of a blocking collective depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub group: u64,
    pub shape: u64,
    pub width: usize,
    pub lengths: Lengths,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Idle,
    Running,
    /// Its group has the cause.
    Failed,
}

#[derive(Default)]
pub(super) struct Slot {
    pub task: Task,
    pub group: usize,
    pub state: State,
    /// It works in the slices of a blocking collective, and in the shared scratch.
    pub is_blocking: bool,
    /// Nobody will collect it.
    pub is_detached: bool,
    /// The input and the output, while it runs.
    pub vectors: [Erased; 2],
    /// Its place in the completion queue.
    pub completion: Option<Node>,
    scratch: Vec<u8>,
    is_woken: bool,
    /// Its place among its group's running tasks.
    node: Option<Node>,
}

#[derive(Default)]
pub(super) struct Tasks {
    /// The queues of each group's running tasks, and an index over them all.
    pub running: Nodes<TaskId>,
    by_stamp: Chains,
    slots: Vec<Slot>,
    free: Vec<TaskId>,
    /// Those that have something to do, oldest first.
    woken: Vec<TaskId>,
    /// Those of blocking collectives. Without a key, a plan is not used again.
    recent: Vec<(Option<Key>, TaskId)>,
    evictions: usize,
    /// Custom operations that are done with. The progress thread must not run their destructors.
    pub retired: Vec<Custom>,
    /// The most transfers that all of them can have at once.
    pub width: usize,
    /// Only one collective blocks at a time.
    scratch: Vec<u8>,
}

impl std::ops::Index<TaskId> for Tasks {
    type Output = Slot;

    #[inline]
    fn index(&self, id: TaskId) -> &Slot {
        &self.slots[id.0]
    }
}

impl std::ops::IndexMut<TaskId> for Tasks {
    #[inline]
    fn index_mut(&mut self, id: TaskId) -> &mut Slot {
        &mut self.slots[id.0]
    }
}

fn hash(stamp: Stamp) -> u32 {
    mix(stamp.group, stamp.seq.into()) as u32
}

impl Tasks {
    /// Makes room for so many running tasks.
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.running.reserve_total(total)?;
        self.by_stamp.reserve_total(total)
    }

    /// Makes a task that has begun the last of its group's running ones.
    pub fn enter(&mut self, id: TaskId, queue: &mut Queue) {
        self[id].node = Some(self.running.push(queue, id));
        self.by_stamp.push(id.0, hash(self[id].task.envelope.stamp));
    }

    pub fn leave(&mut self, id: TaskId, queue: &mut Queue) {
        if let Some(node) = self[id].node.take() {
            self.running.remove(queue, node);
            self.by_stamp.remove(id.0);
        }
    }

    /// The running task that a frame is for.
    pub fn find(&self, stamp: Stamp) -> Option<TaskId> {
        self.by_stamp
            .candidates(hash(stamp))
            .map(TaskId)
            .find(|&id| self[id].task.envelope.stamp == stamp)
    }

    pub fn take(&mut self) -> Result<TaskId> {
        if let Some(id) = self.free.pop() {
            return Ok(id);
        }
        let (index, mut slot) = (self.slots.len(), Slot::default());
        if (index + 1).is_multiple_of(CHECK_EVERY) {
            room_for(0)?;
        }
        self.reserve(index + 1)?;
        [&mut self.free, &mut self.woken]
            .into_iter()
            .try_for_each(|list| list.reserve_total(index + 1))?;
        self.slots.reserve_total(index + 1)?;
        slot.task.index = index as u32;
        self.slots.push(slot);
        Ok(TaskId(index))
    }

    pub fn recycle(&mut self, id: TaskId) {
        let slot = &mut self[id];
        (slot.state, slot.is_detached, slot.vectors) = (State::Idle, false, Default::default());
        let custom = slot.task.plan.custom.take();
        self.retired.extend(custom);
        self.free.push(id);
    }

    #[inline(always)]
    pub fn recent(&self, key: Key) -> Option<TaskId> {
        self.recent.iter().find(|(known, _)| *known == Some(key)).map(|&(_, id)| id)
    }

    /// A task for a blocking collective, which may have held an older plan.
    pub fn evict(&mut self) -> Result<TaskId> {
        if let Some(&(_, id)) = self.recent.iter().find(|(key, _)| key.is_none()) {
            return Ok(id);
        }
        if self.recent.len() < RECENT {
            let id = self.take()?;
            self[id].is_blocking = true;
            self.recent.push((None, id));
            return Ok(id);
        }
        self.evictions += 1;
        let (key, id) = &mut self.recent[self.evictions % RECENT];
        *key = None;
        Ok(*id)
    }

    pub fn remember(&mut self, id: TaskId, key: Key) {
        self.recent.iter_mut().filter(|known| known.1 == id).for_each(|known| known.0 = Some(key));
    }

    pub fn forget(&mut self, group: u64) {
        self.recent.iter_mut().for_each(|(key, _)| _ = key.take_if(|key| key.group == group));
    }

    /// Makes sure of the scratch that the task's plan needs. It only grows.
    pub fn provide(&mut self, id: TaskId) -> Result<()> {
        let slot = &mut self.slots[id.0];
        let bytes = slot.task.plan.scratch;
        let scratch = if slot.is_blocking { &mut self.scratch } else { &mut slot.scratch };
        if scratch.len() < bytes {
            room_if_large(bytes)?;
            *scratch = u8::new_vec_zeroed(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
        }
        Ok(())
    }

    /// A running task and its memory.
    pub fn open(&mut self, id: TaskId) -> (&mut Task, Buffers<'_>) {
        self.open_with(id, None)
    }

    /// The same with a blocking collective's input and output, which the task has not been given.
    #[inline(always)]
    pub fn open_with<'a>(
        &'a mut self,
        id: TaskId,
        slices: Option<(&'a [u8], &'a mut [u8])>,
    ) -> (&'a mut Task, Buffers<'a>) {
        let Slot { task, is_blocking, vectors, scratch, .. } = &mut self.slots[id.0];
        let [input, output] = match slices {
            Some((input, output)) => [std::ptr::from_ref(input).cast_mut(), output],
            None => vectors.each_ref().map(Erased::bytes),
        };
        let scratch = if *is_blocking { &mut self.scratch } else { scratch };
        let scratch = std::ptr::slice_from_raw_parts_mut(scratch.as_mut_ptr(), scratch.len());
        // SAFETY: the three are borrowed here, or are the task's own until it has ended.
        (task, unsafe { Buffers::new([input, output, scratch]) })
    }

    pub fn wake(&mut self, id: TaskId) {
        if !std::mem::replace(&mut self[id].is_woken, true) {
            self.woken.push(id);
        }
    }

    #[inline]
    pub fn woken(&self) -> &[TaskId] {
        &self.woken
    }

    /// Takes the task out of the woken ones, at the next [`Tasks::sweep`].
    pub fn clear_woken(&mut self, id: TaskId) {
        self[id].is_woken = false;
    }

    /// One that was woken again meanwhile is listed twice, and stays once.
    pub fn sweep(&mut self) {
        self.woken.retain(|id| std::mem::take(&mut self.slots[id.0].is_woken));
        self.woken.iter().for_each(|id| self.slots[id.0].is_woken = true);
    }
}
