//! Large reservations, which fail with an error where Rust's collections would abort the process.
//!
//! Small allocations cannot fail that way. So a large one is made only if it leaves room for those.

use std::collections::VecDeque;

use slab::Slab;

use crate::error::Error;
use crate::sys::mapping::{LARGE, check_room};

/// The bytes that could not be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NoMemory(pub usize);

pub(crate) type Reserved = Result<(), NoMemory>;

impl From<NoMemory> for Error {
    fn from(NoMemory(bytes): NoMemory) -> Error {
        Error::OutOfMemory { bytes }
    }
}

impl std::fmt::Display for NoMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the process is out of address space; raise `ulimit -v` or `ulimit -d`")
    }
}

/// Checks that so many bytes could be allocated now, in any number of parts.
#[cold]
pub(crate) fn room_for(bytes: usize) -> Reserved {
    check_room(bytes).map_err(|_| NoMemory(bytes))
}

/// [`room_for`], unless the bytes are few.
pub(crate) fn room_if_large(bytes: usize) -> Reserved {
    if bytes < LARGE { Ok(()) } else { room_for(bytes) }
}

/// A collection that can be given room ahead of its use. The room takes no memory until then.
pub(crate) trait Reserve {
    /// Makes room for so many items in all.
    fn reserve_total(&mut self, total: usize) -> Reserved;
}

/// The capacity to grow to, if there is memory for that many `T`.
#[cold]
fn enlarged<T>(capacity: usize, total: usize) -> Result<usize, NoMemory> {
    let capacity = total.max(capacity.saturating_mul(2));
    room_if_large(capacity.saturating_mul(size_of::<T>())).map(|()| capacity)
}

impl<T> Reserve for Vec<T> {
    #[inline]
    fn reserve_total(&mut self, total: usize) -> Reserved {
        if total > self.capacity() {
            // `realloc` would copy the unused part too, and so make it resident.
            let (capacity, mut larger) = (enlarged::<T>(self.capacity(), total)?, Vec::new());
            larger
                .try_reserve_exact(capacity)
                .map_err(|_| NoMemory(capacity.saturating_mul(size_of::<T>())))?;
            larger.append(self);
            *self = larger;
        }
        Ok(())
    }
}

impl<T> Reserve for VecDeque<T> {
    #[inline]
    fn reserve_total(&mut self, total: usize) -> Reserved {
        if total > self.capacity() {
            let mut larger = Vec::new();
            larger.reserve_total(total.max(2 * self.capacity()))?;
            larger.extend(self.drain(..));
            *self = larger.into();
        }
        Ok(())
    }
}

impl<T> Reserve for Slab<T> {
    #[inline]
    fn reserve_total(&mut self, total: usize) -> Reserved {
        if total > self.capacity() {
            // A slab has no reservation that can fail, and an entry has a word beside its value.
            self.reserve_exact(enlarged::<(T, usize)>(self.capacity(), total)? - self.len());
        }
        Ok(())
    }
}
