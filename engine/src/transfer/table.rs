//! Transfers by id. An id is never used twice, so a late frame finds nothing.

use slab::Slab;

use crate::memory::{Reserve, Reserved};
use crate::names::Peer;
use crate::wire::transfer::TransferId;

pub(super) struct Table<T> {
    slots: Slab<(TransferId, Peer, T)>,
    generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Table<T> {
        Table { slots: Slab::new(), generation: 0 }
    }
}

impl<T> Table<T> {
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.slots.reserve_total(total)
    }

    /// The id that the next will have.
    pub fn next_id(&self) -> TransferId {
        TransferId(u64::from(self.generation) << 32 | self.slots.vacant_key() as u64)
    }

    pub fn insert(&mut self, peer: Peer, transfer: T) -> TransferId {
        let id = self.next_id();
        self.generation = self.generation.wrapping_add(1);
        self.slots.insert((id, peer, transfer));
        id
    }

    pub fn get(&self, id: TransferId) -> Option<(Peer, &T)> {
        let (known, peer, transfer) = self.slots.get(index(id))?;
        (*known == id).then_some((*peer, transfer))
    }

    pub fn get_mut(&mut self, id: TransferId) -> Option<(Peer, &mut T)> {
        let (known, peer, transfer) = self.slots.get_mut(index(id))?;
        (*known == id).then_some((*peer, transfer))
    }

    /// The id of the transfer that has this [`index`] now.
    pub fn id_at(&self, index: usize) -> Option<TransferId> {
        self.slots.get(index).map(|slot| slot.0)
    }

    /// For an id that came from `peer`, who can name only its own.
    pub fn named_by(&mut self, peer: Peer, id: TransferId) -> Option<&mut T> {
        self.get_mut(id).filter(|found| found.0 == peer).map(|found| found.1)
    }

    /// It is in the table.
    pub fn remove(&mut self, id: TransferId) -> T {
        self.slots.remove(index(id)).2
    }

    pub fn ids_where(&self, test: impl Fn(Peer) -> bool) -> Vec<TransferId> {
        // The table keeps its greatest length, and its free slots come last as a rule.
        let used = self.slots.iter().take(self.slots.len());
        used.filter(|(_, slot)| test(slot.1)).map(|(_, slot)| slot.0).collect()
    }
}

/// No two in a table have the same at one time.
pub(super) fn index(id: TransferId) -> usize {
    id.0 as u32 as usize
}
