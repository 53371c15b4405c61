//! A core's tasks, with their memory. They are reused, so steady work allocates nothing.

use zerocopy::FromZeros;

use super::buffers::Buffers;
use super::call::Lengths;
use super::task::Task;
use crate::error::{Error, Result};
use crate::memory::Erased;
use crate::protocol::tagged::Lent;
use crate::reduction::Custom;

/// How many plans of blocking calls are kept.
const RECENT: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TaskId(usize);

/// Everything that the plan of a blocking call depends on.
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
    /// It works in the slices of a blocking call, and in the shared scratch.
    pub is_blocking: bool,
    /// Nobody will collect it.
    pub is_detached: bool,
    /// The input and the output, while it runs.
    pub vectors: [Erased; 2],
    scratch: Vec<u8>,
    is_woken: bool,
}

#[derive(Default)]
pub(super) struct Tasks {
    slots: Vec<Slot>,
    free: Vec<TaskId>,
    /// Those that have something to do, oldest first.
    woken: Vec<TaskId>,
    /// Those of blocking calls. Without a key, a plan is not used again.
    recent: Vec<(Option<Key>, TaskId)>,
    evictions: usize,
    /// Custom operations that are done with. The housekeeper must not run their destructors.
    pub retired: Vec<Custom>,
    /// Only one call blocks at a time.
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

impl Tasks {
    pub fn take(&mut self) -> TaskId {
        self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.free.reserve(self.slots.len());
            self.woken.reserve(self.slots.len() - self.woken.len());
            TaskId(self.slots.len() - 1)
        })
    }

    /// The number of tasks that there have ever been at once.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub fn recycle(&mut self, id: TaskId) {
        let slot = &mut self[id];
        (slot.state, slot.is_detached, slot.vectors) = (State::Idle, false, Default::default());
        let custom = slot.task.plan.custom.take();
        self.retired.extend(custom);
        self.free.push(id);
    }

    #[inline(always)]
    pub fn recall(&self, key: Key) -> Option<TaskId> {
        self.recent.iter().find(|(known, _)| *known == Some(key)).map(|&(_, id)| id)
    }

    /// A task for a blocking call, which may have held an older plan.
    pub fn evict(&mut self) -> TaskId {
        if let Some(&(_, id)) = self.recent.iter().find(|(key, _)| key.is_none()) {
            return id;
        }
        if self.recent.len() < RECENT {
            let id = self.take();
            self[id].is_blocking = true;
            self.recent.push((None, id));
            return id;
        }
        self.evictions += 1;
        let (key, id) = &mut self.recent[self.evictions % RECENT];
        *key = None;
        *id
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
            *scratch = u8::new_vec_zeroed(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
        }
        Ok(())
    }

    /// A task and its memory. `None` for a blocking call's outside of that call.
    #[inline(always)]
    pub fn open<'a>(
        &'a mut self,
        id: TaskId,
        lent: &'a mut Lent<'_, '_>,
    ) -> Option<(&'a mut Task, Buffers<'a>)> {
        let Slot { task, is_blocking, vectors: [input, output], scratch, .. } =
            &mut self.slots[id.0];
        let buffers = match (is_blocking, lent) {
            (false, _) => Buffers { input: input.read(), output: output.bytes(), scratch },
            (true, Lent::Both(input, output)) => {
                Buffers { input, output, scratch: &mut self.scratch }
            }
            (true, _) => return None,
        };
        Some((task, buffers))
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
    pub fn lull(&mut self, id: TaskId) {
        self[id].is_woken = false;
    }

    pub fn sweep(&mut self) {
        self.woken.retain(|id| self.slots[id.0].is_woken);
    }
}
