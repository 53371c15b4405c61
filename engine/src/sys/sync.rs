//! The primitives that lock-free protocols are written against, so that the code which loom
//! checks is the code that ships.

use std::sync::atomic::{AtomicU64, Ordering, compiler_fence, fence};
use std::sync::{Mutex, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

/// An atomic 64-bit word.
pub(crate) trait Word: Default {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    /// Swaps in a zero.
    fn take(&self) -> u64;
    /// A sequentially consistent one.
    fn fence();
}

/// A lock, and a pair of fences that together act as two sequentially consistent ones.
pub(crate) trait Barriers: Default {
    type Word: Word;

    /// The fence for the side that passes often.
    fn light(&self);
    /// The fence for the side that passes rarely. False if it could not be made.
    fn heavy(&self) -> bool;
    fn locked<R>(&self, work: impl FnOnce() -> R) -> R;
}

impl Word for AtomicU64 {
    #[inline]
    fn take(&self) -> u64 {
        self.swap(0, Ordering::AcqRel)
    }

    #[inline]
    fn fence() {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn get(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn set(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

/// With `membarrier` the light fence is free. Where the kernel refuses that, both sides fence.
pub(crate) struct Native {
    asymmetric: bool,
    lock: Mutex<()>,
}

impl Default for Native {
    fn default() -> Self {
        let asymmetric = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Native { asymmetric, lock: Mutex::new(()) }
    }
}

impl Barriers for Native {
    type Word = AtomicU64;

    #[inline]
    fn light(&self) {
        if self.asymmetric { compiler_fence(Ordering::SeqCst) } else { fence(Ordering::SeqCst) }
    }

    fn heavy(&self) -> bool {
        fence(Ordering::SeqCst);
        !self.asymmetric || membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }

    fn locked<R>(&self, work: impl FnOnce() -> R) -> R {
        let _held = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        work()
    }
}

#[cfg(test)]
pub(crate) mod modelled {
    use loom::sync::atomic::{AtomicU64, Ordering, fence};

    impl super::Word for AtomicU64 {
        fn take(&self) -> u64 {
            self.swap(0, Ordering::AcqRel)
        }

        fn fence() {
            fence(Ordering::SeqCst);
        }

        fn get(&self, order: Ordering) -> u64 {
            self.load(order)
        }

        fn set(&self, value: u64, order: Ordering) {
            self.store(value, order);
        }
    }

    #[derive(Default)]
    pub struct Loom(loom::sync::Mutex<()>);

    impl super::Barriers for Loom {
        type Word = AtomicU64;

        fn light(&self) {
            fence(Ordering::SeqCst);
        }

        fn heavy(&self) -> bool {
            fence(Ordering::SeqCst);
            true
        }

        fn locked<R>(&self, work: impl FnOnce() -> R) -> R {
            let _held = self.0.lock().unwrap();
            work()
        }
    }
}
