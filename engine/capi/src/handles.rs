//! Numbers that stand for objects, and for nothing once those have gone.
//!
//! ```text
//!   handle = | serial: 40 bits | slot: 24 bits |
//! ```
//!
//! Each table's serials start at random, so a number from another table or core is stale too.

use std::hash::{BuildHasher, RandomState};

use slab::Slab;
use spinwire::lowlevel;

use crate::error::spinwire_result::{SPINWIRE_ERR_NO_MEMORY, SPINWIRE_ERR_STALE};
use crate::error::{Fault, Outcome};

const SLOTS: u64 = 1 << 24;

pub(crate) struct Handles<T> {
    slots: Slab<(u64, T)>,
    serial: u64,
    /// The message for a stale one.
    stale: &'static str,
}

impl<T> Handles<T> {
    pub fn new(stale: &'static str) -> Handles<T> {
        let serial = RandomState::new().hash_one(()) / SLOTS * SLOTS;
        Handles { slots: Slab::with_capacity(256), serial, stale }
    }

    /// Keeps what `make` gives, which is told its handle and is not run if there is no room. The
    /// handle is never one of the header's constants.
    #[inline]
    pub fn add(&mut self, make: impl FnOnce(u64) -> Outcome<T>) -> Outcome<u64> {
        if self.slots.len() == self.slots.capacity() {
            // A slab has no reservation that can fail. It doubles, and an entry has a word of its own.
            lowlevel::room_for(2 * self.slots.len() * size_of::<(u64, u64, T)>())?;
        }
        let slot = self.slots.vacant_entry();
        if slot.key() as u64 >= SLOTS {
            return Err(SPINWIRE_ERR_NO_MEMORY.because("a core has 16,777,216 of these already"));
        }
        self.serial = self.serial.wrapping_add(SLOTS).max(SLOTS);
        let handle = self.serial | slot.key() as u64;
        slot.insert((handle, make(handle)?));
        Ok(handle)
    }

    #[inline]
    pub fn find(&self, handle: u64) -> Option<&T> {
        self.slots.get(slot_of(handle)).filter(|slot| slot.0 == handle).map(|slot| &slot.1)
    }

    #[inline]
    pub fn get(&self, handle: u64) -> Outcome<&T> {
        self.find(handle).ok_or_else(|| stale(self.stale))
    }

    #[inline]
    pub fn get_mut(&mut self, handle: u64) -> Outcome<&mut T> {
        let slot = self.slots.get_mut(slot_of(handle)).filter(|slot| slot.0 == handle);
        slot.map(|slot| &mut slot.1).ok_or(stale(self.stale))
    }

    #[inline]
    pub fn take(&mut self, handle: u64) -> Outcome<T> {
        self.get(handle)?;
        Ok(self.slots.remove(slot_of(handle)).1)
    }

    pub fn take_all(&mut self) -> Vec<T> {
        self.slots.drain().map(|slot| slot.1).collect()
    }
}

#[inline]
fn slot_of(handle: u64) -> usize {
    (handle % SLOTS) as usize
}

#[inline]
fn stale(message: &'static str) -> Fault {
    SPINWIRE_ERR_STALE.because(message)
}
