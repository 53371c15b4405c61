//! The groups and their running collectives: how a collective begins and ends, and how a group
//! does.

use std::sync::Arc;

use super::args::{Kind, Lengths, Order};
use super::group::Groups;
use super::layout::Layout;
use super::notify;
use super::plan::{Action, Member, Tuning};
use super::task::{Context, TaskStatus};
use super::tasks::{State, TaskId, Tasks};
use super::unexpected::Unexpected;
use crate::counters::{Counter, Counters};
use crate::error::{Error, Result};
use crate::names::Peer;
use crate::reduction::Form;
use crate::transfer::{Channel, Ended, Protocol};
use crate::wire::collective::{Cause, Notice, Why};

pub(super) struct GroupRuntime {
    pub groups: Groups,
    pub tasks: Tasks,

    pub unexpected: Unexpected,
    pub counters: Counters,
    pub tuning: Tuning,
    pub running: usize,
}

impl GroupRuntime {
    pub fn new(counters: &Counters) -> GroupRuntime {
        GroupRuntime {
            groups: Groups::default(),
            tasks: Tasks::default(),
            unexpected: Unexpected::new(),
            counters: counters.clone(),
            tuning: Tuning::MEASURED,
            running: 0,
        }
    }

    /// Gives a task its plan, and all that it needs to run it without allocating.
    pub fn plan(
        &mut self,
        (id, slot): (TaskId, usize),
        order: &Order<'_>,
        lengths: Lengths,
        channel: &mut Channel<'_>,
    ) -> Result<()> {
        let Some((layout, me)) = &self.groups.slots[slot].seat else {
            return Err(Error::invalid("the group has not been formed"));
        };
        let member = Member { layout, me: *me, tuning: &self.tuning };
        self.tasks[id].group = slot;
        self.tasks[id].task.plan.make(member, order, lengths)?;
        let before = self.tasks[id].task.width();
        self.tasks[id].task.connect(channel)?;
        self.tasks.width += self.tasks[id].task.width() - before;
        channel.transfers.reserve(Protocol::Collective, self.tasks.width)?;
        self.tasks.provide(id)
    }

    /// Makes the task its group's next collective. The steps before `first` have been taken
    /// already.
    pub fn begin(&mut self, id: TaskId, first: usize, channel: &mut Channel<'_>) {
        let slot = self.tasks[id].group;
        let (group, task) = (&mut self.groups.slots[slot], &mut self.tasks[id]);
        let (seq, args) = (group.next, task.task.plan.args.full);
        if group.bars(seq) {
            task.state = State::Failed;
            return self.spread(slot, channel);
        }
        task.task.begin((seq, group.stamp(seq), group.digest), first);
        task.state = State::Running;
        group.note(args);
        self.tasks.enter(id, &mut group.running);
        self.running += 1;
        self.counters.bump(Counter::Collectives);
        self.tasks.wake(id);
        let stamp = group.stamp(seq);
        let other =
            self.unexpected.senders(stamp).find(|(_, theirs)| !theirs.args.agrees_with(args));
        if let Some((peer, theirs)) = other {
            let ranks = [Peer::OWN, peer].map(|peer| channel.peers.table.rank(peer));
            self.revoke(slot, seq, Cause::of_args(seq, ranks, [args, theirs.args]), channel);
        }
    }

    /// Lets the woken tasks do what they can, and returns how much that was.
    pub fn run(&mut self, channel: &mut Channel<'_>, may_run_custom: bool) -> usize {
        let (mut work, mut at) = (self.end_transfers(channel), 0);
        // The end of one may begin another.
        while let Some(&id) = self.tasks.woken().get(at) {
            at += 1;
            let (slot, state) = (self.tasks[id].group, self.tasks[id].state);
            let GroupRuntime { tasks, unexpected, counters, .. } = self;
            let mut context = Context { channel, unexpected, counters, may_run_custom, work: 0 };
            let (task, mut buffers) = tasks.open(id);
            let outcome =
                (state == State::Running).then(|| task.advance(&mut context, &mut buffers));
            work += context.work;
            if outcome != Some(Ok(TaskStatus::Deferred)) {
                self.tasks.clear_woken(id);
            }
            match outcome {
                None | Some(Ok(TaskStatus::Waiting | TaskStatus::Deferred)) => {}
                Some(Ok(TaskStatus::Finished)) => {
                    work += 1;
                    self.finish(id, channel);
                }
                Some(Err(cause)) => self.revoke(slot, self.tasks[id].task.seq, cause, channel),
            }
        }
        self.tasks.sweep();
        work
    }

    /// Tells tasks of their transfers that have ended, and returns the number of those.
    fn end_transfers(&mut self, channel: &mut Channel<'_>) -> usize {
        let mut count = 0;
        while let Some(Ended { token, result, .. }) =
            channel.transfers.next_ended(Protocol::Collective)
        {
            let (id, step) = TaskId::of_token(token);
            self.tasks[id].task.on_transfer_ended(step, result.is_ok());
            match self.tasks[id].state {
                State::Running => self.tasks.wake(id),
                _ => self.report_end(id, channel),
            }
            count += 1;
        }
        count
    }

    #[inline]
    pub fn has_ended(&self, id: TaskId) -> bool {
        self.tasks[id].state != State::Running && self.tasks[id].task.lent == 0
    }

    /// If the task has ended, tells the completion queue, or frees one that nobody will collect.
    pub fn report_end(&mut self, id: TaskId, channel: &mut Channel<'_>) {
        if self.has_ended(id) {
            channel.transfers.completions.complete(self.tasks[id].completion);
            if self.tasks[id].is_detached {
                self.tasks.recycle(id);
            }
        }
    }

    /// Each group's running tasks, oldest first, up to `most` of them.
    pub fn running(&self, most: usize) -> impl Iterator<Item = TaskId> {
        self.groups
            .slots
            .iter()
            .flat_map(move |(_, group)| self.tasks.running.iter(&group.running).take(most).copied())
    }

    /// Ends a task that has taken its last step.
    pub fn finish(&mut self, id: TaskId, channel: &mut Channel<'_>) {
        self.end(id, State::Idle, channel);
        self.review(self.tasks[id].group, channel);
    }

    fn end(&mut self, id: TaskId, state: State, channel: &mut Channel<'_>) {
        let group = self.tasks[id].group;
        self.tasks.leave(id, &mut self.groups.slots[group].running);
        self.running -= 1;
        self.tasks[id].state = state;
        self.report_end(id, channel);
    }

    /// How the task's last run ended.
    pub fn collect(&mut self, id: TaskId, channel: &mut Channel<'_>) -> Result<()> {
        let task = &mut self.tasks[id];
        channel.transfers.completions.remove(&mut task.completion);
        if task.is_blocking {
            (task.task.plan.custom, task.vectors) = Default::default();
        }
        let outcome = self.outcome(id, channel);
        self.tasks[id].state = State::Idle;
        outcome
    }

    pub fn outcome(&mut self, id: TaskId, channel: &mut Channel<'_>) -> Result<()> {
        let failed = (self.tasks[id].state == State::Failed).then_some(self.tasks[id].group);
        failed.and_then(|slot| self.report(slot, channel)).map_or(Ok(()), Err)
    }

    /// The error of a group that is revoked, for the program.
    pub fn report(&mut self, slot: usize, channel: &mut Channel<'_>) -> Option<Error> {
        self.spread(slot, channel);
        let revocation = self.groups.slots[slot].revocation.as_mut()?;
        revocation.is_reported = true;
        Some(revocation.cause.error(&channel.peers.table))
    }

    /// Gives up on the group from collective `from` on, or from the next.
    pub fn give_up(&mut self, slot: usize, from: Option<u64>, why: Why, channel: &mut Channel<'_>) {
        let (rank, next) = (channel.peers.table.job.own.0, self.groups.slots[slot].next);
        self.revoke(slot, from.unwrap_or(next), Cause::GaveUp { rank, why }, channel);
    }

    /// Fails the group's collectives from `from` on, here and on every other member.
    #[cold]
    pub fn revoke(&mut self, slot: usize, from: u64, cause: Cause, channel: &mut Channel<'_>) {
        self.revoke_here(slot, from, cause, channel);
        self.spread(slot, channel);
        self.review(slot, channel);
    }

    pub fn revoke_here(&mut self, slot: usize, from: u64, cause: Cause, channel: &mut Channel<'_>) {
        let group = &mut self.groups.slots[slot];
        if group.revocation.is_none() {
            self.counters.bump(Counter::GroupsRevoked);
        }
        if group.revoke(from, cause) {
            let group = &*group;
            self.unexpected
                .purge(channel, |stamp| stamp.group == group.id && group.number(stamp) >= from);
            while let Some(&id) = self.tasks.running.back(&self.groups.slots[slot].running)
                && self.tasks[id].task.seq >= from
            {
                self.tasks[id].task.cancel(channel);
                self.end(id, State::Failed, channel);
            }
        }
    }

    /// Tells the members a power of two away on either side, each of which does the same, so that
    /// the news gets round many deaths. It also tells every member that there is contact with,
    /// which then knows the cause before it sees this core leave.
    pub fn spread(&mut self, slot: usize, channel: &mut Channel<'_>) {
        let group = &mut self.groups.slots[slot];
        let stamp = group.stamp(0);
        let (Some((layout, me)), Some(revocation)) = (&group.seat, &mut group.revocation) else {
            return;
        };
        if std::mem::replace(&mut revocation.is_spread, true) {
            return;
        }
        tracing::info!(
            "rank {}: {}",
            channel.peers.table.job.own,
            revocation.cause.error(&channel.peers.table)
        );
        let notice = Notice::Revoke { from: revocation.from, cause: revocation.cause };
        for (member, &rank) in layout.ranks.iter().enumerate().filter(|(member, _)| member != me) {
            let distance = member.abs_diff(*me);
            let is_relay =
                distance.is_power_of_two() || (layout.size() - distance).is_power_of_two();
            if let Some(peer) = if is_relay {
                channel.peers.reach(rank).ok()
            } else {
                channel.peers.table.job.find(rank)
            } {
                notify(channel, peer, stamp, notice);
            }
        }
    }

    /// Revokes the groups that a lost peer was in. One that is revoked already lets its earlier
    /// collectives go on, since the loss is most likely an echo.
    #[cold]
    pub fn on_loss(&mut self, peer: Peer, is_watching: bool, channel: &mut Channel<'_>) {
        let (rank, cause) =
            (channel.peers.table.rank(peer), Cause::of_departure(peer, &channel.peers.table));
        let has_it = |(layout, _): &(Arc<Layout>, usize)| layout.find(rank).is_some();
        for slot in self
            .groups
            .those(|group| group.revocation.is_none() && group.seat.as_ref().is_some_and(has_it))
        {
            // A program that uses no collectives is spared the notices.
            if self.groups.slots[slot].next == 0 && !is_watching {
                self.revoke_here(slot, 0, cause, channel);
            } else {
                self.revoke(slot, 0, cause, channel);
            }
        }
    }

    /// Once no collective is running, closes the group if that is due, or frees it if it was
    /// released.
    pub fn review(&mut self, slot: usize, channel: &mut Channel<'_>) {
        let group = &mut self.groups.slots[slot];
        if !group.running.is_empty() || group.is_retired() {
            return;
        }
        let id = group.id;
        match group.closer(channel.peers.table.job.own.0).filter(|_| group.seat.is_some()) {
            Some(closer) => self.close(slot, closer, channel),
            None if group.is_released => {
                self.groups.retire(slot);
                self.unexpected.purge(channel, |stamp| stamp.group == id);
            }
            None => {}
        }
    }

    /// Runs the barrier that checks a group's last collectives. Members join it by themselves, as
    /// soon as they have finished those collectives, so it waits for no more than they could have.
    fn close(&mut self, slot: usize, closer: u32, channel: &mut Channel<'_>) {
        let order = Order { root: closer, ..Order::new(Kind::Close, Form::of::<u8>()) };
        let Ok(id) = self.tasks.take() else { return };
        if self.plan((id, slot), &order, Lengths::NONE, channel).is_err() {
            return self.tasks.recycle(id);
        }
        // Every member comes to this end by itself.
        let group = &mut self.groups.slots[slot];
        group.revoke(group.next + 1, Cause::Left { rank: closer });
        group.revocation.iter_mut().for_each(|revocation| revocation.is_spread = true);
        // Asking every round's peer now draws all members in within logarithmically many hops.
        let (stamp, plan) = (group.stamp(group.next), &self.tasks[id].task.plan);
        for step in plan.steps.iter().filter(|step| step.action == Action::Send) {
            notify(channel, step.peer, stamp, Notice::Query(plan.args.full));
        }
        self.tasks[id].is_detached = true;
        self.begin(id, 0, channel);
    }
}
