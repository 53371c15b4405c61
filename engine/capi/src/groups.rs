//! Groups of ranks.

use std::mem::MaybeUninit;

use spinwire::{Cartesian, Core, Group, Rank, lowlevel};

use crate::arguments::{array, out};
use crate::core::{enter, spinwire_core};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::handles::Handles;

/// Ranks that exchange messages and run collectives together, as one member holds them. The other end
/// of a message goes by its index in the group. A root goes by its rank in the
/// job, and blocks and counts are in the order of the members.
pub type spinwire_group = u64;

/// The group of all the job's ranks.
pub const SPINWIRE_WORLD: spinwire_group = 1;

/// As the index of a member: none, as beyond the edge of a grid.
pub const SPINWIRE_NOBODY: u32 = u32::MAX - 1;

pub(crate) struct Groups {
    world: Group,
    others: Handles<Held>,
}

pub(crate) enum Held {
    Group(Group),
    Grid(Cartesian),
}

impl Groups {
    pub fn new(world: Group) -> Groups {
        Groups { world, others: Handles::new("the group has been freed, or is not this core's") }
    }

    #[inline]
    pub fn get(&self, group: spinwire_group) -> Outcome<&Group> {
        if group == SPINWIRE_WORLD {
            return Ok(&self.world);
        }
        Ok(match self.others.get(group)? {
            Held::Group(group) => group,
            Held::Grid(grid) => grid,
        })
    }

    pub fn grid(&self, group: spinwire_group) -> Outcome<&Cartesian> {
        match (group != SPINWIRE_WORLD).then(|| self.others.get(group)).transpose()? {
            Some(Held::Grid(grid)) => Ok(grid),
            _ => Err(SPINWIRE_ERR_ARGUMENT
                .because("the group is no grid; spinwire_grid_new() makes one")),
        }
    }
}

/// The body of a function that makes a group out of `parent`.
fn form(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    group: Option<&mut MaybeUninit<spinwire_group>>,
    make: impl FnOnce(&mut Core, &Group) -> Outcome<Group>,
) -> spinwire_result {
    let group = out(group, "group");
    enter(core, |core, kept| {
        let (group, parent) = (group?, kept.groups.get(parent)?.clone());
        *group = kept.groups.others.add(|_| make(core, &parent).map(Held::Group))?;
        Ok(())
    })
}

/// The same for a collective. `check` looks at its other arguments, and if any is bad the other members
/// do not wait for this one.
pub(crate) fn form_together<T>(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    group: Option<&mut MaybeUninit<spinwire_group>>,
    check: impl FnOnce(&Groups) -> Outcome<T>,
    make: impl FnOnce(&mut Core, &Group, T) -> spinwire::Result<Option<Held>>,
) -> spinwire_result {
    let group = out(group, "group");
    enter(core, |core, kept| {
        let parent = kept.groups.get(parent)?.clone();
        let checked = group.and_then(|group| Ok((group, check(&kept.groups)?)));
        let (group, arguments) = checked.inspect_err(|_| lowlevel::refuse(&parent, core))?;
        if let Some(held) = make(core, &parent, arguments)? {
            *group = kept.groups.others.add(|_| Ok(held))?;
        }
        Ok(())
    })
}

/// A blocking collective that makes a new group of the same members, with any grid that it has. A library does that to keep its
/// messages and collectives apart from its caller's.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_dup(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    group: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    let grid = |groups: &Groups| Ok(groups.grid(parent).ok().cloned());
    form_together(core, parent, group, grid, |core, parent, grid| match grid {
        Some(grid) => grid.dup(core).map(Held::Grid).map(Some),
        None => parent.dup(core).map(Held::Group).map(Some),
    })
}

/// A blocking collective that puts the members of `parent` with each `colour` into a new group.
/// They are in order of `key`, and where that is equal as they were.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_split(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    colour: u64,
    key: i64,
    group: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    form_together(
        core,
        parent,
        group,
        |_| Ok(()),
        |core, parent, ()| parent.split(core, colour, key).map(Held::Group).map(Some),
    )
}

/// A blocking collective that makes a new group of the listed members of `parent`, by their ranks in
/// the job and in that order. Every member calls it with the same list, and those not in it get 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_subgroup(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    members: *const u32,
    count: usize,
    group: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    // SAFETY: it is the caller's array for the length of the call.
    let members = |_: &Groups| unsafe { array(members, count, "members") };
    form_together(core, parent, group, members, |core, parent, members| {
        Ok(parent
            .subgroup(core, &Vec::from_iter(members.iter().copied().map(Rank)))?
            .map(Held::Group))
    })
}

/// Makes a group of the listed ranks, for a program whose members can already talk to each other.
///
/// Only they call it, with the same list, and with a `label` that none of them has given another
/// group. It sends nothing, so the program sees to it that all have returned before any uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_of(
    core: Option<&spinwire_core>,
    members: *const u32,
    count: usize,
    label: u64,
    group: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    form(core, SPINWIRE_WORLD, group, |core, _| {
        // SAFETY: it is the caller's array for the length of the call.
        let members = unsafe { array(members, count, "members") }?;
        let members: Vec<_> = members.iter().copied().map(Rank).collect();
        Ok(lowlevel::labelled_group(core, &members, label)?)
    })
}

/// Makes a new group of the members that remain, and revokes `parent`. It waits until each member
/// has called it, died, closed or freed the group. All that return get the same members.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_shrink(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    group: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    form(core, parent, group, |core, parent| Ok(parent.shrink(core)?))
}

/// Fails the group's pending and later collectives on every member, with SPINWIRE_ERR_REVOKED.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_revoke(
    core: Option<&spinwire_core>,
    group: spinwire_group,
) -> spinwire_result {
    enter(core, |core, kept| Ok(kept.groups.get(group)?.revoke(core)?))
}

/// Gives the number of members, and this core's place among them. Either may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_size(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    size: Option<&mut MaybeUninit<usize>>,
    index: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let places = [out(size, "size"), out(index, "index")];
    enter(core, |_, kept| {
        let group = kept.groups.get(group)?;
        for (place, value) in places.into_iter().zip([group.size(), group.index()]) {
            place.into_iter().for_each(|place| *place = value);
        }
        Ok(())
    })
}

/// Gives the rank in the job of the member at `index`.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_member(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    index: usize,
    rank: Option<&mut MaybeUninit<u32>>,
) -> spinwire_result {
    let rank = out(rank, "rank");
    enter(core, |_, kept| {
        let member = kept.groups.get(group)?.members().get(index);
        *rank? = member.ok_or(SPINWIRE_ERR_ARGUMENT.because("the group has no such member"))?.0;
        Ok(())
    })
}

/// Gives the index of the member that has this rank in the job, or else SPINWIRE_NOBODY.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_index_of(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    rank: u32,
    index: Option<&mut MaybeUninit<u32>>,
) -> spinwire_result {
    let index = out(index, "index");
    enter(core, |_, kept| {
        *index? = or_nobody(kept.groups.get(group)?.index_of(Rank(rank)));
        Ok(())
    })
}

pub(crate) fn or_nobody(index: Option<usize>) -> u32 {
    index.map_or(SPINWIRE_NOBODY, |index| index as u32)
}

/// Leaves a group, once its requests and claims are released. It does not wait. Messages that have not
/// been received there are dropped.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_free(
    core: Option<&spinwire_core>,
    group: spinwire_group,
) -> spinwire_result {
    enter(core, |_, kept| match group {
        SPINWIRE_WORLD => Err(SPINWIRE_ERR_ARGUMENT.because("SPINWIRE_WORLD cannot be freed")),
        _ => kept.groups.others.take(group).map(drop),
    })
}
