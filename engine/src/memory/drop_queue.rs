//! Deferred drops: what handles stood for that were dropped where their core was out of reach, as
//! in a handler or on another thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

/// Only such a drop takes the lock.
pub(crate) struct DropQueue<T> {
    items: Mutex<Vec<T>>,
    has_any: AtomicBool,
    waker: Waker,
}

impl<T> DropQueue<T> {
    /// `waker` wakes the core.
    pub fn new(waker: Waker) -> Arc<DropQueue<T>> {
        Arc::new(DropQueue { items: Mutex::default(), has_any: AtomicBool::new(false), waker })
    }

    pub fn add(&self, item: T) {
        self.items.lock().unwrap_or_else(PoisonError::into_inner).push(item);
        self.has_any.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }

    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed)
    }

    /// In the order of their drops.
    pub fn take(&self) -> Vec<T> {
        self.has_any.swap(false, Ordering::Acquire);
        std::mem::take(&mut self.items.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
