//! The groups and their running calls: how a call begins and ends, and how a group does.

use std::sync::Arc;

use super::call::{Kind, Lengths, Order};
use super::channel::Channel;
use super::group::Groups;
use super::layout::Layout;
use super::plan::{Action, Member, Tuning};
use super::task::{Around, Standing};
use super::tasks::{State, TaskId, Tasks};
use super::unexpected::Unexpected;
use crate::counters::{Counter, Counters};
use crate::error::{Error, Result};
use crate::names::Peer;
use crate::protocol::tagged::{Lent, Limits};
use crate::reduction::Form;
use crate::transport::Transport;
use crate::wire::collective::{Cause, Notice, Why};

pub(super) struct Board {
    pub groups: Groups,
    pub tasks: Tasks,
    pub channel: Channel,
    pub stash: Unexpected,
    pub counters: Counters,
    pub tuning: Tuning,
    pub running: usize,
}

impl Board {
    pub fn new(limits: Limits, counters: &Counters) -> Board {
        Board {
            groups: Groups::default(),
            tasks: Tasks::default(),
            channel: Channel::new(limits.first_window, limits.reserve / 8),
            stash: Unexpected::new(limits.budget / 2, limits.reserve),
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
        peers: &mut Transport,
    ) -> Result<()> {
        let group = &mut self.groups.slots[slot];
        let Some((layout, me)) = &group.seat else {
            return Err(Error::InvalidArgument { reason: "the group has not been formed" });
        };
        let member = Member { layout, me: *me, tuning: &self.tuning };
        self.tasks[id].group = slot;
        self.tasks[id].task.plan.make(member, order, lengths)?;
        self.tasks[id].task.connect(peers, &mut self.channel);
        group.running.reserve(self.tasks.capacity() - group.running.len());
        self.tasks.provide(id)
    }

    /// Makes the task its group's next call. The steps before `first` have been taken already.
    pub fn begin(&mut self, id: TaskId, first: usize, peers: &mut Transport) {
        let slot = self.tasks[id].group;
        let (group, task) = (&mut self.groups.slots[slot], &mut self.tasks[id]);
        let (seq, call) = (group.next, task.task.plan.call);
        if group.bars(seq) {
            task.state = State::Failed;
            return self.spread(slot, peers);
        }
        task.task.begin((seq, group.stamp(seq), group.digest), first);
        task.state = State::Running;
        group.note(call);
        group.running.push_back((seq, id));
        self.running += 1;
        self.counters.bump(Counter::Collectives);
        self.tasks.wake(id);
        let stamp = group.stamp(seq);
        let other = self.stash.senders(stamp).find(|(_, theirs)| !theirs.call.agrees_with(call));
        if let Some((peer, theirs)) = other {
            let ranks = [Peer::OWN, peer].map(|peer| peers.table.rank(peer));
            self.revoke(slot, seq, Cause::of_calls(seq, ranks, [call, theirs.call]), peers);
        }
    }

    /// Lets the woken tasks do what they can, and returns how much that was.
    pub fn run(
        &mut self,
        peers: &mut Transport,
        lent: &mut Lent<'_, '_>,
        may_run_custom: bool,
    ) -> usize {
        let (mut work, mut at) = (0, 0);
        // The end of one may begin another.
        while let Some(&id) = self.tasks.woken().get(at) {
            at += 1;
            let (slot, state) = (self.tasks[id].group, self.tasks[id].state);
            let Board { tasks, channel, stash, counters, .. } = self;
            let mut around = Around { peers, channel, stash, counters, may_run_custom, work: 0 };
            let running = tasks.open(id, lent).filter(|_| state == State::Running);
            let outcome =
                running.map(|(task, mut buffers)| task.advance(&mut around, &mut buffers));
            work += around.work;
            match outcome {
                Some(Ok(Standing::Pushing)) => continue,
                None | Some(Ok(Standing::Listening)) => {}
                Some(Ok(Standing::Finished)) => {
                    work += 1;
                    self.finish(id, peers);
                }
                Some(Err(cause)) => self.revoke(slot, self.tasks[id].task.seq, cause, peers),
            }
            // Its slot may have gone to the task that closes the group.
            if outcome.is_none()
                || outcome == Some(Ok(Standing::Listening))
                || self.tasks[id].state != State::Running
            {
                self.tasks.lull(id);
            }
        }
        self.tasks.sweep();
        work
    }

    /// Ends a task that has taken its last step.
    pub fn finish(&mut self, id: TaskId, peers: &mut Transport) {
        self.end(id, State::Idle);
        self.review(self.tasks[id].group, peers);
    }

    fn end(&mut self, id: TaskId, state: State) {
        let task = &mut self.tasks[id];
        let running = &mut self.groups.slots[task.group].running;
        if let Ok(at) = running.binary_search_by_key(&task.task.seq, |known| known.0) {
            running.remove(at);
        }
        self.running -= 1;
        task.state = state;
        if task.is_detached {
            self.tasks.recycle(id);
        }
    }

    /// How the task's last run ended.
    pub fn collect(&mut self, id: TaskId, peers: &mut Transport) -> Result<()> {
        let task = &mut self.tasks[id];
        if task.is_blocking {
            task.task.plan.custom = None;
        }
        let failed = (std::mem::take(&mut task.state) == State::Failed).then_some(task.group);
        failed.and_then(|slot| self.report(slot, peers)).map_or(Ok(()), Err)
    }

    /// The error of a group that is revoked, for the program.
    pub fn report(&mut self, slot: usize, peers: &mut Transport) -> Option<Error> {
        self.spread(slot, peers);
        let revocation = self.groups.slots[slot].revocation.as_mut()?;
        revocation.is_reported = true;
        Some(revocation.cause.error(&peers.table))
    }

    /// Gives up on the group from call `from` on, or from the next.
    pub fn give_up(&mut self, slot: usize, from: Option<u64>, why: Why, peers: &mut Transport) {
        let (rank, next) = (peers.table.rank(Peer::OWN).0, self.groups.slots[slot].next);
        self.revoke(slot, from.unwrap_or(next), Cause::GaveUp { rank, why }, peers);
    }

    /// Fails the group's calls from `from` on, here and on every other member.
    #[cold]
    pub fn revoke(&mut self, slot: usize, from: u64, cause: Cause, peers: &mut Transport) {
        self.revoke_here(slot, from, cause);
        self.spread(slot, peers);
        self.review(slot, peers);
    }

    pub fn revoke_here(&mut self, slot: usize, from: u64, cause: Cause) {
        let group = &mut self.groups.slots[slot];
        if group.revocation.is_none() {
            self.counters.bump(Counter::GroupsRevoked);
        }
        if group.revoke(from, cause) {
            let group = &*group;
            self.stash.purge(&mut self.channel, |stamp| {
                stamp.group == group.id && group.number(stamp) >= from
            });
            while let Some(&(_, id)) =
                self.groups.slots[slot].running.back().filter(|last| last.0 >= from)
            {
                self.end(id, State::Failed);
            }
        }
    }

    /// Tells the members a power of two away on either side, each of which does the same, so that
    /// the news gets round many deaths. It also tells every member that there is contact with,
    /// which then knows the cause before it sees this core leave.
    pub fn spread(&mut self, slot: usize, peers: &mut Transport) {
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
            peers.table.rank(Peer::OWN),
            revocation.cause.error(&peers.table)
        );
        let notice = Notice::Revoke { from: revocation.from, cause: revocation.cause };
        for (member, &rank) in layout.ranks.iter().enumerate().filter(|(member, _)| member != me) {
            let distance = member.abs_diff(*me);
            let is_relay =
                distance.is_power_of_two() || (layout.size() - distance).is_power_of_two();
            if let Some(peer) =
                if is_relay { peers.reach(rank).ok() } else { peers.table.find(rank) }
            {
                self.channel.notify(peer, stamp, notice);
            }
        }
    }

    /// Revokes the groups that a lost peer was in. One that is revoked already lets its earlier
    /// calls go on, since the loss is most likely an echo.
    #[cold]
    pub fn on_loss(&mut self, peer: Peer, is_watching: bool, peers: &mut Transport) {
        let (rank, cause) = (peers.table.rank(peer), Cause::of_departure(peer, &peers.table));
        let has_it = |(layout, _): &(Arc<Layout>, usize)| layout.find(rank).is_some();
        for slot in self
            .groups
            .those(|group| group.revocation.is_none() && group.seat.as_ref().is_some_and(has_it))
        {
            // A program that uses no collectives is spared the notices.
            if self.groups.slots[slot].next == 0 && !is_watching {
                self.revoke_here(slot, 0, cause);
            } else {
                self.revoke(slot, 0, cause, peers);
            }
        }
    }

    /// Once no call is running, closes the group if that is due, or frees it if it was released.
    pub fn review(&mut self, slot: usize, peers: &mut Transport) {
        let group = &mut self.groups.slots[slot];
        if !group.running.is_empty() || group.is_buried() {
            return;
        }
        let id = group.id;
        match group.closer(peers.table.rank(Peer::OWN).0).filter(|_| group.seat.is_some()) {
            Some(closer) => self.close(slot, closer, peers),
            None if group.is_released => {
                self.groups.retire(slot);
                self.stash.purge(&mut self.channel, |stamp| stamp.group == id);
            }
            None => {}
        }
    }

    /// Runs the barrier that checks a group's last calls. Members join it by themselves, as soon
    /// as they have finished those calls, so it waits for no more than they could have.
    fn close(&mut self, slot: usize, closer: u32, peers: &mut Transport) {
        let order = Order { root: closer, ..Order::new(Kind::Close, Form::of::<u8>()) };
        let id = self.tasks.take();
        if self.plan((id, slot), &order, Lengths::NONE, peers).is_err() {
            return self.tasks.recycle(id);
        }
        // Every member comes to this end by itself.
        let group = &mut self.groups.slots[slot];
        group.revoke(group.next + 1, Cause::Left { rank: closer });
        group.revocation.iter_mut().for_each(|revocation| revocation.is_spread = true);
        // Asking every round's peer now draws all members in within logarithmically many hops.
        let (stamp, plan) = (group.stamp(group.next), &self.tasks[id].task.plan);
        for step in plan.steps.iter().filter(|step| step.action == Action::Send) {
            self.channel.notify(step.peer, stamp, Notice::Query(plan.call));
        }
        self.tasks[id].is_detached = true;
        self.begin(id, 0, peers);
    }
}
