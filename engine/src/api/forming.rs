//! Making a group out of another.

use std::collections::HashSet;
use std::sync::Arc;

use super::collective::Collective;
use super::core::Core;
use super::group::Group;
use crate::error::{Error, Result};
use crate::names::Rank;
use crate::progress::engine::{Engine, Protocols};
use crate::protocol::collective::{Decision, GroupId, Kind, Layout, fingerprint};

pub(super) fn split(core: &mut Core, parent: &Group, colour: u64, key: i64) -> Result<Group> {
    let parent_id = parent.id_at(core)?;
    let id = expect(core, parent_id, colour)?;
    let mut colours_and_keys = vec![[0; 2]; parent.members().len()];
    let gathered = Collective::new(parent, Kind::Split).run(
        core,
        &[[colour, key as u64]],
        &mut colours_and_keys,
    );
    let ranks = gathered.map(|()| {
        let members = colours_and_keys.iter().zip(parent.members());
        let mut members: Vec<_> = members.filter(|(entry, _)| entry[0] == colour).collect();
        members.sort_by_key(|(entry, _)| entry[1] as i64);
        members.into_iter().map(|(_, &rank)| rank).collect()
    });
    form(core, (id, parent_id), ranks)
}

pub(super) fn subgroup(core: &mut Core, parent: &Group, members: &[Rank]) -> Result<Option<Group>> {
    let parent_id = parent.id_at(core)?;
    if let Err(error) = check_list(parent, members) {
        parent.refuse(core.worker_cell(), &error);
        return Err(error);
    }
    let is_listed = members.contains(&core.rank());
    let id = is_listed.then(|| expect(core, parent_id, 0)).transpose()?;
    let list = Rank(fingerprint(members.iter().map(|member| member.0.into())));
    let met = Collective::<u8>::new(parent, Kind::Subgroup).root(list).run_in_place(core, &mut []);
    match id {
        Some(id) => form(core, (id, parent_id), met.map(|()| members.to_vec())).map(Some),
        None => met.map(|()| None),
    }
}

/// A group of the same members, who all give the same `checksum`.
pub(super) fn copy(core: &mut Core, parent: &Group, kind: Kind, checksum: u32) -> Result<Group> {
    let parent_id = parent.id_at(core)?;
    let id = expect(core, parent_id, 0)?;
    let met = Collective::<u8>::new(parent, kind).root(Rank(checksum)).run_in_place(core, &mut []);
    form(core, (id, parent_id), met.map(|()| parent.members().to_vec()))
}

/// A group that each member makes by itself.
pub(super) fn labelled(core: &mut Core, members: &[Rank], label: u64) -> Result<Group> {
    check_list(&core.world(), members)?;
    if !members.contains(&core.rank()) {
        return Err(Error::invalid("the list must hold this core's own rank"));
    }
    let id = core.enter(|worker| worker.engine.collectives.expect_labelled(members, label));
    let id = id.ok_or(Error::invalid("another group has that label"))?;
    form(core, (id, GroupId::WORLD), Ok(members.to_vec()))
}

fn check_list(parent: &Group, members: &[Rank]) -> Result<()> {
    let mut unlisted: HashSet<_> = parent.members().iter().collect();
    let reason = "the list must hold members of the group, each at most once";
    let is_valid = members.iter().all(|member| unlisted.remove(member));
    is_valid.then_some(()).ok_or(Error::invalid(reason))
}

pub(super) fn shrink(core: &mut Core, parent: &Group) -> Result<Group> {
    let (parent_id, wait) = (parent.id_at(core)?, core.waiting());
    let (id, decision) = core.enter(|worker| {
        let (mut channel, protocols) = worker.engine.split();
        let id = protocols.collectives.shrink(parent_id, parent.layout(), &mut channel);
        let decided = |engine: &mut Engine| engine.collectives.take_decision(parent_id);
        let decision = wait.until(worker, decided, |_| wait.overdue());
        worker.settle();
        (id, decision)
    });
    let ranks = match decision? {
        Decision::Without(excluded) => {
            let remains = |rank: &Rank| excluded.binary_search(rank).is_err();
            Ok(parent.members().iter().copied().filter(remains).collect())
        }
        Decision::Excluded => {
            let reason =
                format!("the others count rank {} as lost, and go on without it", core.rank());
            Err(Error::Revoked { rank: core.rank(), is_lost: true, reason: reason.into() })
        }
    };
    form(core, (id, parent_id), ranks)
}

fn expect(core: &Core, parent: GroupId, colour: u64) -> Result<GroupId> {
    core.enter(|worker| {
        let (mut channel, protocols) = worker.engine.split();
        let id = protocols.collectives.expect(parent, colour, &mut channel);
        worker.settle();
        id
    })
}

/// Gives an expected group its members, among whom this core is, or gives it up.
fn form(
    core: &mut Core,
    (id, parent): (GroupId, GroupId),
    ranks: Result<Vec<Rank>>,
) -> Result<Group> {
    core.enter(|worker| {
        let (mut channel, Protocols { messages, collectives, .. }) = worker.engine.split();
        let ranks = match ranks {
            Ok(ranks) => ranks,
            Err(error) => {
                collectives.abandon(id, parent, &mut channel);
                worker.engine.forget_released_groups();
                return Err(error);
            }
        };
        let layout = Arc::new(Layout::new(ranks, &channel.peers.table.job.addresses));
        let me = layout.find(core.rank()).unwrap_or_default();
        for lost in collectives.form(id, layout.clone(), me, &mut channel) {
            messages.note_loss(id.context(), lost);
        }
        worker.settle();
        Ok(Group::new(id, layout, me, core.worker_cell()))
    })
}
