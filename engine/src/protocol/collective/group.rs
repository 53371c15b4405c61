//! A group as one member sees it: the collectives so far, and whether it has been revoked.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use slab::Slab;

use super::agreement::Agreement;
use super::layout::Layout;
use crate::memory::Queue;
use crate::wire::collective::{Cause, CollectiveArgs, Stamp};

/// So many changes of collective are remembered, to show this rank's side of a late mismatch.
const HISTORY: usize = 256;
/// So many groups are kept after their release, for their revocation or their agreement.
const MAX_RELEASED: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Revocation {
    /// Collectives before this one may still finish.
    pub from: u64,
    pub cause: Cause,
    /// The other members have been told.
    pub is_spread: bool,
    /// The program has been told.
    pub is_reported: bool,
}

pub(super) struct Group {
    pub id: u64,
    /// The members and this core's number among them, once it is formed and until it is retired.
    pub seat: Option<(Arc<Layout>, usize)>,
    /// The number of collectives so far.
    pub next: u64,
    pub digest: u32,
    /// By number.
    pub running: Queue,
    pub revocation: Option<Revocation>,
    /// A collective that ends the group has been heard of: its number, and who began it.
    pub closing: Option<(u64, u32)>,
    /// The program has no handle for it any more.
    pub is_released: bool,
    /// Made by the first vote on shrinking it.
    pub agreement: Option<Box<Agreement>>,
    last: CollectiveArgs,
    last_hash: u32,
    /// The number from which each collective was repeated.
    history: VecDeque<(u64, CollectiveArgs)>,
}

impl Group {
    fn new(id: u64) -> Group {
        let (last, mut history) = (CollectiveArgs::default(), VecDeque::with_capacity(HISTORY));
        history.push_back((0, last));
        Group {
            id,
            seat: None,
            next: 0,
            digest: 0,
            running: Queue::default(),
            revocation: None,
            closing: None,
            is_released: false,
            agreement: None,
            last,
            last_hash: last.hash(),
            history,
        }
    }

    #[inline]
    pub fn stamp(&self, seq: u64) -> Stamp {
        Stamp { group: self.id, seq: seq as u32 }
    }

    /// The collective that a stamp's low bits stand for: the nearest to this rank's next.
    #[inline]
    pub fn number(&self, stamp: Stamp) -> u64 {
        self.next.saturating_add_signed((stamp.seq.wrapping_sub(self.next as u32) as i32).into())
    }

    /// Counts a collective.
    #[inline(always)]
    pub fn note(&mut self, args: CollectiveArgs) {
        if args != self.last {
            self.remember(args);
        }
        self.digest = (self.digest.rotate_left(13) ^ self.last_hash).wrapping_mul(0x9e37_79b1);
        self.next += 1;
    }

    fn remember(&mut self, args: CollectiveArgs) {
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((self.next, args));
        (self.last, self.last_hash) = (args, args.hash());
    }

    /// This rank's collective with a number before `next`, unless that is too long ago.
    pub fn args(&self, seq: u64) -> Option<CollectiveArgs> {
        self.history.iter().rev().find(|&&(first, _)| first <= seq).map(|&(_, args)| args)
    }

    #[inline]
    pub fn bars(&self, seq: u64) -> bool {
        self.revocation.is_some_and(|revocation| seq >= revocation.from)
    }

    /// Returns whether that is news. The first cause stands, since later ones are mostly its
    /// echoes, but a mismatch may come to light only after someone has left.
    pub fn revoke(&mut self, from: u64, cause: Cause) -> bool {
        let (from, cause, is_reported) = match self.revocation {
            None => (from, cause, false),
            Some(old) if matches!(old.cause, Cause::Left { .. }) && cause.is_mismatch() => {
                (from.min(old.from), cause, false)
            }
            Some(old) if from < old.from => (from, old.cause, old.is_reported),
            Some(_) => return false,
        };
        self.revocation = Some(Revocation { from, cause, is_spread: false, is_reported });
        true
    }

    /// Who it is that the group should now be closed for, if anyone.
    pub fn closer(&self, own: u32) -> Option<u32> {
        let asked = self.closing.filter(|&(seq, _)| seq == self.next).map(|(_, rank)| rank);
        let is_unchecked = self.is_released && !self.last.checks_everyone();
        asked.or(is_unchecked.then_some(own)).filter(|_| !self.bars(self.next))
    }

    pub fn agreement(&mut self) -> &mut Agreement {
        self.agreement.get_or_insert_with(|| Box::new(Agreement::new(self.id)))
    }

    pub fn is_shrinking(&self) -> bool {
        self.agreement.as_ref().is_some_and(|agreement| agreement.is_in_progress())
    }

    /// Whether its revocation says more than that someone has left.
    pub fn has_failed(&self) -> bool {
        self.revocation.is_some_and(|known| !matches!(known.cause, Cause::Left { .. }))
    }

    /// A mismatch in one of this rank's collectives that the program has not been told of.
    pub fn unreported(&self) -> Option<Cause> {
        let known = self.revocation.filter(|known| known.from < self.next && !known.is_reported);
        known.map(|known| known.cause).filter(|cause| cause.is_mismatch())
    }

    pub fn is_retired(&self) -> bool {
        self.history.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Groups {
    pub slots: Slab<Group>,
    by_id: BTreeMap<u64, usize>,
    /// Oldest first.
    released_slots: VecDeque<usize>,
}

impl Groups {
    #[inline]
    pub fn find(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub fn find_or_add(&mut self, id: u64) -> usize {
        *self.by_id.entry(id).or_insert_with(|| self.slots.insert(Group::new(id)))
    }

    /// Frees a released group. What others may still ask about is kept for a while, and so is a
    /// mismatch that closing has to report.
    pub fn retire(&mut self, mut slot: usize) {
        let group = &mut self.slots[slot];
        if group.has_failed() || group.agreement.is_some() {
            (group.seat, group.running, group.history) = Default::default();
            self.released_slots.push_back(slot);
            let is_void = |&slot: &usize| {
                !self.slots[slot].is_shrinking() && self.slots[slot].unreported().is_none()
            };
            let oldest = self
                .released_slots
                .iter()
                .take(self.released_slots.len().saturating_sub(MAX_RELEASED))
                .position(is_void);
            let Some(oldest) = oldest.and_then(|at| self.released_slots.remove(at)) else { return };
            slot = oldest;
        }
        self.by_id.remove(&self.slots.remove(slot).id);
    }

    /// The slots of the groups that pass `test`.
    pub fn those(&self, test: impl Fn(&Group) -> bool) -> Vec<usize> {
        self.slots.iter().filter(|(_, group)| test(group)).map(|(slot, _)| slot).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collective_numbers_outgrow_their_stamps() {
        let mut group = Group::new(0);
        group.next = (3 << 32) - 2;
        for seq in [group.next - 9, group.next, group.next + 9] {
            assert_eq!(group.number(group.stamp(seq)), seq);
        }
    }

    #[test]
    fn a_repeated_collective_takes_one_place_in_the_history() {
        let (mut group, args) =
            (Group::new(0), |count| CollectiveArgs { count, ..CollectiveArgs::default() });
        (0..10_000).for_each(|seq| group.note(args(1 + seq / 5000)));
        assert_eq!([0, 4999, 5000].map(|seq| group.args(seq)), [1, 1, 2].map(|n| Some(args(n))));
        (3..1000).for_each(|count| group.note(args(count)));
        assert_eq!((group.args(5000), group.args(group.next - 1)), (None, Some(args(999))));
    }
}
