//! Calls whose handles were dropped where the core was out of reach.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use super::server::CallId;

#[derive(Clone, Copy)]
pub(crate) enum Orphan {
    Made(u64),
    Served(CallId),
}

/// Only giving up a call takes the lock.
pub(crate) struct Orphans {
    calls: Mutex<Vec<Orphan>>,
    has_any: AtomicBool,
    waker: Waker,
}

impl Orphans {
    pub fn new(waker: Waker) -> Arc<Orphans> {
        Arc::new(Orphans { calls: Mutex::default(), has_any: AtomicBool::new(false), waker })
    }

    pub fn add(&self, orphan: Orphan) {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner).push(orphan);
        self.has_any.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> Vec<Orphan> {
        self.has_any.swap(false, Ordering::Acquire);
        std::mem::take(&mut self.calls.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
