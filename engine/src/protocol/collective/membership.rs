//! A group's life on this core: expected, formed, revoked, shrunk and released.

use std::sync::Arc;

use super::agreement::{Agreement, Decision};
use super::args::mix;
use super::inbox::DeferredEvent;
use super::{Collectives, GroupId, Layout};
use crate::error::Result;
use crate::names::{Peer, Rank};
use crate::transfer::Channel;
use crate::transport::Route;
use crate::wire::collective::{Cause, Why};
use crate::wire::tagged::JOB;

impl Collectives {
    /// Whether the program has the group with this id, or is about to get it.
    pub fn is_held(&self, id: u64) -> bool {
        let groups = &self.runtime.groups;
        groups.find(id).is_some_and(|slot| !groups.slots[slot].is_released)
    }

    /// The members of the group with this id, if it has been formed.
    pub fn members(&self, id: u64) -> &[Rank] {
        let groups = &self.runtime.groups;
        let seat = groups.find(id).and_then(|slot| groups.slots[slot].seat.as_ref());
        seat.map_or(&[], |(layout, _)| &layout.ranks)
    }

    /// The ids of the program's groups that have this rank. That of the job has every peer.
    pub fn groups_of(&self, rank: Rank) -> Vec<u64> {
        let has_it = |(layout, _): &(Arc<Layout>, usize)| layout.find(rank).is_some();
        let groups = self.runtime.groups.slots.iter().map(|(_, group)| group);
        let others = groups
            .filter(|it| it.id != JOB && !it.is_released && it.seat.as_ref().is_some_and(has_it));
        others.map(|group| group.id).chain([JOB]).collect()
    }

    /// Makes ready for the group that the next collective on `parent` will give those with this
    /// colour. Nobody can finish that collective and use the group before all have done so.
    pub fn expect(
        &mut self,
        parent: GroupId,
        colour: u64,
        channel: &mut Channel<'_>,
    ) -> Result<GroupId> {
        let group = &self.runtime.groups.slots[parent.slot];
        let (next, is_barred) = (group.next, group.bars(group.next));
        // A collective that is barred takes no number, so the id would not be a new one.
        match is_barred.then(|| self.runtime.report(parent.slot, channel)).flatten() {
            Some(error) => Err(error),
            None => Ok(self.add(mix(mix(parent.id, next), colour))),
        }
    }

    /// Makes ready for a group that has no parent. `None` if its label is in use.
    pub fn expect_labelled(&mut self, members: &[Rank], label: u64) -> Option<GroupId> {
        // No collective of the world's has this number.
        let origin = mix(mix(GroupId::WORLD.id, u64::MAX - 1), label);
        let id = members.iter().map(|member| member.0.into()).fold(origin, mix);
        // Unlike any other id, this one may have been a group's before.
        self.runtime.tasks.forget(id);
        self.runtime.groups.find(id).is_none().then(|| self.add(id))
    }

    fn add(&mut self, id: u64) -> GroupId {
        GroupId { slot: self.runtime.groups.find_or_add(id), id }
    }

    /// Gives an expected group its members, and returns those that have been lost already.
    pub fn form(
        &mut self,
        group: GroupId,
        layout: Arc<Layout>,
        me: usize,
        channel: &mut Channel<'_>,
    ) -> Vec<Peer> {
        let table = &channel.peers.table;
        let known = layout.ranks.iter().filter_map(|&rank| table.job.find(rank));
        let gone = known.filter(|&peer| table.route(peer) == Route::Gone);
        let is_lost = |&peer: &Peer| matches!(Cause::of_departure(peer, table), Cause::Lost { .. });
        let lost = Vec::from_iter(gone.filter(is_lost));
        let loss = lost.first().map(|&peer| Cause::of_departure(peer, table));
        self.runtime.groups.slots[group.slot].seat = Some((layout, me));
        loss.into_iter().for_each(|cause| self.runtime.revoke(group.slot, 0, cause, channel));
        self.runtime.spread(group.slot, channel);
        lost
    }

    /// An expected group will not be formed here. Where it is, it fails as `parent` did.
    pub fn abandon(&mut self, group: GroupId, parent: GroupId, channel: &mut Channel<'_>) {
        if let Some(known) = self.runtime.groups.slots[parent.slot].revocation {
            self.runtime.revoke_here(group.slot, 0, known.cause, channel);
        }
        self.release(group, channel);
    }

    /// Fails every collective of the group, on every member.
    pub fn revoke(&mut self, group: GroupId, channel: &mut Channel<'_>) {
        self.runtime.give_up(group.slot, Some(0), Why::Asked, channel);
    }

    /// The program will start no more collectives on the group. Nothing is sent before the next
    /// pass, so this is harmless in a forked child.
    pub fn release(&mut self, group: GroupId, channel: &mut Channel<'_>) {
        self.runtime.groups.slots[group.slot].is_released = true;
        self.released.push(group.id);
        self.deferred.push((Peer::OWN, group.id, DeferredEvent::Closing));
        let Some(agreement) = &mut self.runtime.groups.slots[group.slot].agreement else { return };
        agreement.release(channel);
        if agreement.is_in_progress() || agreement.decision.is_some() {
            let successor = successor(group, agreement);
            let successor = self.add(successor);
            self.release(successor, channel);
        }
    }

    /// Starts to agree on the group's survivors, or goes on with that. Returns their expected
    /// group.
    pub fn shrink(
        &mut self,
        group: GroupId,
        members: &Layout,
        channel: &mut Channel<'_>,
    ) -> GroupId {
        self.runtime.give_up(group.slot, None, Why::Shrink, channel);
        let revocation = &mut self.runtime.groups.slots[group.slot].revocation;
        revocation.iter_mut().for_each(|revocation| revocation.is_reported = true);
        let agreement = self.runtime.groups.slots[group.slot].agreement();
        agreement.join(&members.ranks);
        let successor = successor(group, agreement);
        self.shrinking.push(group.id);
        self.deliberate(channel);
        self.add(successor)
    }

    pub fn take_decision(&mut self, group: GroupId) -> Option<Decision> {
        self.runtime.groups.slots[group.slot].agreement().decision.take()
    }
}

/// The id of the group that the current attempt to shrink `group` gives.
fn successor(group: GroupId, agreement: &Agreement) -> u64 {
    mix(mix(group.id, u64::MAX), agreement.current().into())
}
