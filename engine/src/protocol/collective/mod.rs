//! Groups, and collectives as schedules of transfers.
//!
//! A collective becomes a `plan`, which the `fast_path` walks as far as it can and a `task` runs
//! from there. The `runtime` numbers each group's collectives and revokes it when one fails. Frames
//! come in through the `inbox`, and `stalls` finds the failures that no frame shows. Collectives
//! have their own frames and credit, so no message that the program leaves unreceived can stop them.

mod agreement;
mod args;
#[allow(unsafe_code)]
mod buffers;
mod cause;
mod closing;
mod fast_path;
mod grid;
mod group;
mod inbox;
mod layout;
mod membership;
mod plan;
mod runtime;
mod stalls;
#[allow(unsafe_code)]
mod task;
#[allow(unsafe_code)]
mod tasks;
mod unexpected;

use std::sync::Arc;

pub(crate) use agreement::Decision;
pub(crate) use args::{HaloShape, Irregular, Kind, Lengths, Order, fingerprint};
pub(crate) use grid::Grid;
pub(crate) use layout::Layout;
#[cfg(test)]
pub(crate) use plan::Tuning;
pub(crate) use tasks::TaskId;

use crate::counters::Counters;
use crate::error::{Error, Result};
use crate::memory::{Erased, Node, Reserved};
use crate::names::Peer;
use crate::reduction::Method;
use crate::time::Time;
use crate::transfer::{Channel, Protocol, Start, Transfers};
use crate::transport::{Departure, Flow, Transport};
use crate::wire::collective::{
    Body, Cause, CollectiveArgs, MAX_NOTICE, Notice, Portion, Stamp, Why,
};
use crate::wire::frame::Frame;
use crate::wire::tagged::JOB;
use agreement::Agreement;
use group::Group;
use inbox::{Arrival, DeferredEvent};
use runtime::GroupRuntime;
use tasks::{Key, State};

/// Names a group on this core, from when it is expected until it is released.
#[derive(Clone, Copy)]
pub(crate) struct GroupId {
    slot: usize,
    /// The same on every member.
    id: u64,
}

impl GroupId {
    pub const WORLD: GroupId = GroupId { slot: 0, id: JOB };

    /// That of its tagged messages.
    #[inline]
    pub fn context(self) -> u64 {
        self.id
    }
}

pub(crate) struct Collectives {
    runtime: GroupRuntime,
    deferred: Vec<(Peer, u64, DeferredEvent)>,
    /// The ids of the groups that this core is shrinking.
    shrinking: Vec<u64>,
    /// Waits end when one of these groups fails.
    pub watched: Vec<GroupId>,
    /// The ids of the groups that have been released, until their messages have been dropped.
    pub released: Vec<u64>,
    next_tick: Time,
    /// The progress thread is making this pass, and must run none of the program's code.
    pub on_progress_thread: bool,
}

impl Collectives {
    pub fn new(world: Arc<Layout>, me: usize, counters: &Counters) -> Collectives {
        let mut runtime = GroupRuntime::new(counters);
        let slot = runtime.groups.find_or_add(GroupId::WORLD.id);
        runtime.groups.slots[slot].seat = Some((world, me));
        Collectives {
            runtime,
            deferred: Vec::with_capacity(16),
            shrinking: Vec::new(),
            watched: Vec::new(),
            released: Vec::new(),
            next_tick: Time::default(),
            on_progress_thread: false,
        }
    }

    /// Makes room for so many running collectives, and as many early frames.
    pub fn reserve_first(&mut self, total: usize) -> Reserved {
        self.runtime.tasks.reserve(total)?;
        self.runtime.unexpected.reserve(total)
    }

    /// Makes room for all that peers may send against so much credit.
    pub fn reserve_for_peers(&mut self, credit: u64) -> Reserved {
        self.runtime.unexpected.store.reserve(credit)
    }

    /// A task's place in the completion queue.
    pub fn completion(&mut self, id: TaskId) -> &mut Option<Node> {
        &mut self.runtime.tasks[id].completion
    }

    /// Takes in a frame. `None` if it is impossible.
    #[inline(never)]
    pub fn on_frame(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        frame: Frame<'_>,
    ) -> Option<Flow> {
        let (stamp, body) = Body::parse(frame)?;
        if let Body::Portion(_, Portion::Rts(rts)) = &body {
            channel.on_rts(peer, rts);
        }
        Some(
            Arrival {
                channel,
                runtime: &mut self.runtime,
                deferred: &mut self.deferred,
                peer,
                stamp,
            }
            .take(body),
        )
    }

    /// Starts a queued send whose turn has come.
    pub fn resume(&mut self, channel: &mut Channel<'_>, token: u64) -> Start {
        let (id, step) = TaskId::of_token(token);
        let (task, mut buffers) = self.runtime.tasks.open(id);
        let started = task.resume(step, channel, &self.runtime.counters, &mut buffers);
        if task.is_between_rounds() {
            self.runtime.tasks.wake(id);
        }
        started
    }

    /// Acts on what the poll brought, and takes the steps that are due. Returns how much that was.
    #[inline(always)]
    pub fn advance(&mut self, channel: &mut Channel<'_>, now: Time) -> usize {
        if now >= self.next_tick {
            self.tick(channel, now);
        }
        if self.is_idle() && !channel.transfers.has_ended(Protocol::Collective) {
            0
        } else {
            self.work(channel)
        }
    }

    #[cold]
    fn tick(&mut self, channel: &mut Channel<'_>, now: Time) {
        self.next_tick = now + stalls::TICK;
        stalls::check(&mut self.runtime, channel, &mut self.deferred);
        self.deliberate(channel);
    }

    /// Takes the steps that are due.
    #[inline(never)]
    pub fn work(&mut self, channel: &mut Channel<'_>) -> usize {
        let deferred = self.deferred.len();
        for at in 0..deferred {
            self.act_on(self.deferred[at], channel);
        }
        self.deferred.clear();
        let work = self.runtime.run(channel, !self.on_progress_thread);
        if deferred > 0 {
            self.deliberate(channel);
        }
        deferred + work
    }

    /// Comes after [`Collectives::advance`]: what a lost peer sent may be all that a task needs.
    #[cold]
    pub fn on_departures(&mut self, channel: &mut Channel<'_>, departures: &[Departure]) {
        for departure in departures.iter().filter(|departure| departure.is_loss) {
            self.runtime.on_loss(departure.peer, !self.watched.is_empty(), channel);
        }
        self.deliberate(channel);
    }

    #[cold]
    fn act_on(
        &mut self,
        (peer, id, deferred): (Peer, u64, DeferredEvent),
        channel: &mut Channel<'_>,
    ) {
        let (runtime, ranks) =
            (&mut self.runtime, [Peer::OWN, peer].map(|peer| channel.peers.table.rank(peer)));
        let slot = runtime.groups.find(id);
        match (deferred, slot) {
            (DeferredEvent::Vote { attempt, vote }, _) => {
                let mut forgotten = Agreement::new(id);
                let group = slot.map(|slot| &mut runtime.groups.slots[slot]);
                let is_released = group.as_ref().is_none_or(|group| group.is_released);
                let agreement = group.map_or(&mut forgotten, Group::agreement);
                if is_released {
                    agreement.release(channel);
                }
                agreement.on_vote((peer, ranks[1]), attempt, vote, channel);
            }
            (_, None) => {}
            (DeferredEvent::Differs { seq, theirs, own }, Some(slot)) => {
                let forgotten = Cause::Past { seq, ranks: ranks.map(|rank| rank.0) };
                let cause = own.map_or(forgotten, |own| Cause::of_args(seq, ranks, [own, theirs]));
                runtime.revoke(slot, seq, cause, channel);
            }
            (DeferredEvent::Revoked { from, cause }, Some(slot)) => {
                runtime.revoke(slot, from, cause, channel)
            }
            (DeferredEvent::Dropped { seq }, Some(slot)) => {
                // All that it ever sent came before this.
                let task = runtime
                    .tasks
                    .find(runtime.groups.slots[slot].stamp(seq))
                    .map(|id| &runtime.tasks[id].task);
                if task.is_some_and(|task| task.awaited().any(|awaited| awaited == peer)) {
                    runtime.revoke(slot, seq, Cause::Left { rank: ranks[1].0 }, channel);
                }
            }
            (DeferredEvent::Closing, Some(slot)) => runtime.review(slot, channel),
        }
    }

    fn deliberate(&mut self, channel: &mut Channel<'_>) {
        let groups = &mut self.runtime.groups;
        self.shrinking.retain(|&id| {
            groups.find(id).is_some_and(|slot| {
                groups.slots[slot].agreement().advance(channel);
                groups.slots[slot].is_shrinking()
            })
        });
    }

    /// Whether nothing can be done until a frame arrives.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.runtime.tasks.woken().is_empty() && self.deferred.is_empty()
    }

    /// The peers that a collective or an agreement is waiting for.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        let collectives =
            self.runtime.running(usize::MAX).flat_map(|id| self.runtime.tasks[id].task.awaited());
        let agreements =
            self.runtime.groups.slots.iter().filter_map(|(_, group)| group.agreement.as_deref());
        collectives.chain(agreements.flat_map(Agreement::awaited))
    }

    pub fn running(&self) -> impl Iterator<Item = TaskId> {
        self.runtime.running(usize::MAX)
    }

    /// The number, the arguments and an awaited peer of a collective, unless it has ended.
    pub fn subject(&self, id: TaskId) -> Option<(u64, CollectiveArgs, Option<Peer>)> {
        let task = &self.runtime.tasks[id].task;
        (!self.has_ended(id)).then(|| (task.seq, task.plan.args.full, task.awaited().next()))
    }

    // Starting collectives.

    /// The task for a blocking collective, which is planned unless it was made lately.
    #[inline(always)]
    pub fn blocking_task(
        &mut self,
        group: GroupId,
        order: &Order<'_>,
        lengths: Lengths,
        channel: &mut Channel<'_>,
    ) -> Result<TaskId> {
        let key = Key { group: group.id, shape: order.shape(), width: order.form.width, lengths };
        match self.runtime.tasks.recent(key) {
            Some(id) => Ok(id),
            None => self.plan_blocking(group, order, key, channel),
        }
    }

    #[inline(never)]
    fn plan_blocking(
        &mut self,
        group: GroupId,
        order: &Order<'_>,
        key: Key,
        channel: &mut Channel<'_>,
    ) -> Result<TaskId> {
        let planned = self.runtime.tasks.evict().and_then(|id| {
            self.runtime.plan((id, group.slot), order, key.lengths, channel).map(|()| id)
        });
        let id = planned.inspect_err(|error| self.refuse(group, error, channel))?;
        if order.irregular.is_none() && !matches!(order.method, Method::Custom(..)) {
            self.runtime.tasks.remember(id, key);
        }
        Ok(id)
    }

    /// Runs a blocking collective on the fast path, and returns whether that finished it. If not, it
    /// has begun, and [`Collectives::lend`] is next.
    #[inline(always)]
    pub fn try_run(
        &mut self,
        below: (&mut Transport, &mut Transfers),
        id: TaskId,
        slices: (&[u8], &mut [u8]),
        may_wait: bool,
        keep_polling: impl FnMut(u32) -> bool,
    ) -> bool {
        if !may_wait {
            self.runtime.begin(id, 0, &mut Channel { peers: below.0, transfers: below.1 });
            return false;
        }
        fast_path::begin(&mut self.runtime, below, id, Some(slices), keep_polling)
    }

    /// Gives a task its input and output, until it is collected.
    pub fn lend(&mut self, id: TaskId, vectors: [Erased; 2]) {
        self.runtime.tasks[id].vectors = vectors;
    }

    /// Takes a started task as far as the fast path leads.
    pub fn run_fast_path(
        &mut self,
        below: (&mut Transport, &mut Transfers),
        id: TaskId,
        keep_polling: impl FnMut(u32) -> bool,
    ) {
        fast_path::resume(&mut self.runtime, below, id, keep_polling);
    }

    /// A task that can be started many times.
    pub fn prepare(
        &mut self,
        group: GroupId,
        order: &Order<'_>,
        lengths: Lengths,
        channel: &mut Channel<'_>,
    ) -> Result<TaskId> {
        let id = self.runtime.tasks.take()?;
        let planned = self.runtime.plan((id, group.slot), order, lengths, channel);
        planned.map(|()| id).inspect_err(|_| self.runtime.tasks.recycle(id))
    }

    /// The task is not running, and the vectors have the lengths that it was prepared for.
    pub fn start(
        &mut self,
        below: (&mut Transport, &mut Transfers),
        id: TaskId,
        vectors: [Erased; 2],
    ) {
        self.lend(id, vectors);
        fast_path::begin(&mut self.runtime, below, id, None, |_| false);
    }

    /// This rank cannot make the group's next collective, and the others must not wait for it.
    #[cold]
    pub fn refuse(&mut self, group: GroupId, error: &Error, channel: &mut Channel<'_>) {
        let why =
            if matches!(error, Error::OutOfMemory { .. }) { Why::Memory } else { Why::Argument };
        self.runtime.give_up(group.slot, None, why, channel);
    }

    #[inline]
    pub fn has_ended(&self, id: TaskId) -> bool {
        self.runtime.has_ended(id)
    }

    /// Fails a task that is running, which ends once no transfer has its memory. If a watched group
    /// has failed, that is the cause.
    #[cold]
    pub fn abort(&mut self, id: TaskId, why: Why, channel: &mut Channel<'_>) {
        if self.runtime.tasks[id].state == State::Running {
            let (slot, seq) = (self.runtime.tasks[id].group, self.runtime.tasks[id].task.seq);
            match self
                .failed_watch(Some(id))
                .and_then(|failed| self.runtime.groups.slots[failed].revocation)
            {
                Some(known) => self.runtime.revoke(slot, seq, known.cause, channel),
                None => self.runtime.give_up(slot, Some(seq), why, channel),
            }
        }
    }

    /// A task's own group ends it in good time anyway.
    fn failed_watch(&self, waited_for: Option<TaskId>) -> Option<usize> {
        let own = waited_for.map(|id| self.runtime.tasks[id].group);
        let mut slots = self.watched.iter().map(|group| group.slot);
        slots.find(|&slot| Some(slot) != own && self.runtime.groups.slots[slot].has_failed())
    }

    /// The error of a watched group that has failed.
    pub fn alarm(
        &mut self,
        waited_for: Option<TaskId>,
        channel: &mut Channel<'_>,
    ) -> Option<Error> {
        let slot = self.failed_watch(waited_for)?;
        self.runtime.report(slot, channel)
    }

    /// How a task has ended, which it keeps.
    pub fn outcome(&mut self, id: TaskId, channel: &mut Channel<'_>) -> Result<()> {
        self.runtime.outcome(id, channel)
    }

    /// How a task ended, and its vectors.
    pub fn collect(
        &mut self,
        id: TaskId,
        channel: &mut Channel<'_>,
    ) -> (Result<()>, &mut [Erased; 2]) {
        (self.runtime.collect(id, channel), &mut self.runtime.tasks[id].vectors)
    }

    /// Frees a prepared task, once it has ended.
    pub fn discard(&mut self, id: TaskId, channel: &mut Channel<'_>) {
        channel.transfers.completions.remove(self.completion(id));
        self.runtime.tasks[id].is_detached = true;
        self.runtime.report_end(id, channel);
        if !self.on_progress_thread {
            self.runtime.tasks.retired.clear();
        }
    }

    #[cfg(test)]
    pub fn tune(&mut self, tuning: Tuning) {
        self.runtime.tuning = tuning;
    }

    pub fn next_timer(&self) -> Time {
        if self.is_finished() && self.shrinking.is_empty() { Time::NEVER } else { self.next_tick }
    }

    /// The groups and early frames that are held.
    #[cfg(test)]
    pub fn holds(&self) -> (usize, bool) {
        (self.runtime.groups.slots.len(), !self.runtime.unexpected.is_empty())
    }
}

fn notify(channel: &mut Channel<'_>, peer: Peer, stamp: Stamp, notice: Notice) {
    channel.control(peer, &stamp.notice(&notice, &mut [0; MAX_NOTICE]));
}
