//! A value that its owner uses without a lock, and that another thread may borrow meanwhile.
//!
//! The owner stores "inside" and loads "claimed"; the borrower stores "claimed" and loads
//! "inside". With a fence between each store and load, at least one sees the other. The borrower
//! pays for both fences. Its claim stands until the owner comes back and ends it under the lock,
//! so a long asynchronous costs one heavy fence, and the owner waits for at most one use.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::sync::{Barriers, Native, Word};

#[derive(Default)]
struct Handover<B: Barriers> {
    inside: B::Word,
    /// Changed only under the lock.
    claimed: B::Word,
    barriers: B,
}

impl<B: Barriers> Handover<B> {
    #[inline]
    fn enter(&self) {
        // With release, a borrower that reads any later value also sees the uses before this.
        self.inside.set(1, Release);
        self.barriers.light();
        if self.claimed.get(Relaxed) != 0 {
            self.reclaim();
        }
    }

    #[cold]
    fn reclaim(&self) {
        self.barriers.locked(|| self.claimed.set(0, Relaxed));
    }

    #[inline]
    fn exit(&self) {
        self.inside.set(0, Release);
    }

    fn try_borrow<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        // This spares a fence, and lets an owner that waits for the lock have it.
        if self.inside.get(Relaxed) != 0 {
            return None;
        }
        self.barriers.locked(|| {
            if self.claimed.get(Relaxed) == 0 {
                self.claimed.set(1, Relaxed);
                if !self.barriers.heavy() || self.inside.get(Acquire) != 0 {
                    self.claimed.set(0, Relaxed);
                    return None;
                }
            }
            Some(work())
        })
    }
}

struct Shared<T> {
    handover: Handover<Native>,
    value: UnsafeCell<T>,
    process: u32,
}

// SAFETY: the hand-over gives the value to one thread at a time, as a mutex would.
unsafe impl<T: Send> Sync for Shared<T> {}

pub(crate) struct Owner<T>(Arc<Shared<T>>);
pub(crate) struct Borrower<T>(Arc<Shared<T>>);
pub(crate) struct Entered<'a, T>(&'a Shared<T>);

#[inline(never)]
#[allow(clippy::boxed_local, reason = "the caller's frame has no room for it")]
pub(crate) fn share<T>(value: Box<T>) -> (Owner<T>, Borrower<T>) {
    let (handover, process, place) = (Handover::default(), std::process::id(), Box::new_uninit());
    let shared = Box::write(place, Shared { handover, value: UnsafeCell::new(*value), process });
    let shared = Arc::<Shared<T>>::from(shared);
    (Owner(shared.clone()), Borrower(shared))
}

impl<T> Owner<T> {
    #[inline]
    pub fn enter(&mut self) -> Entered<'_, T> {
        self.0.handover.enter();
        Entered(&self.0)
    }

    /// `None` in a forked child if the value was borrowed, since no borrower is there to return it.
    pub fn enter_to_drop(&mut self) -> Option<Entered<'_, T>> {
        let is_lost =
            self.0.handover.claimed.get(Relaxed) != 0 && self.0.process != std::process::id();
        (!is_lost).then(|| self.enter())
    }
}

impl<T> Deref for Entered<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the owner is inside until this guard is dropped, which keeps the borrower out.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above, and `Owner::enter` takes `&mut self`, so this is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Entered<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.handover.exit();
    }
}

impl<T> Borrower<T> {
    /// Runs `work` unless the owner is inside.
    pub fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: while this runs the owner is outside or waits for the lock, as does any other
        // borrower.
        self.0.handover.try_borrow(|| work(unsafe { &mut *self.0.value.get() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::sync::modelled::Loom;

    #[test]
    fn loom_owner_and_borrower_never_overlap_and_see_each_others_work() {
        loom::model(|| {
            let shared =
                std::rc::Rc::new((Handover::<Loom>::default(), loom::cell::UnsafeCell::new(0)));
            let add = |cell: &loom::cell::UnsafeCell<usize>| {
                // SAFETY: loom fails the test if two accesses to its cell are not ordered.
                cell.with_mut(|n| unsafe {
                    *n += 1;
                    *n
                })
            };
            let other = shared.clone();
            let borrower = loom::thread::spawn(move || {
                (0..2).filter_map(|_| other.0.try_borrow(|| add(&other.1))).count()
            });
            for _ in 0..2 {
                shared.0.enter();
                add(&shared.1);
                shared.0.exit();
            }
            let borrowed = borrower.join().unwrap();
            assert_eq!(add(&shared.1), 3 + borrowed);
        });
    }
}
