//! The means with which a test makes a network fabric misbehave at a chosen moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::fabric::{Fabric, Saboteur};

#[derive(Default)]
pub struct Mischief {
    drops: AtomicU32,
    sabotage: AtomicBool,
}

impl Mischief {
    /// Loses the next `count` datagrams that this core sends.
    pub fn drop_next(&self, count: u32) {
        self.drops.store(count, SeqCst);
    }

    pub fn has_dropped_all(&self) -> bool {
        self.drops.load(SeqCst) == 0
    }

    /// Makes the queue pair fail at the next poll.
    #[cfg(feature = "verbs")]
    pub fn sabotage(&self) {
        self.sabotage.store(true, SeqCst);
    }
}

impl Saboteur for Arc<Mischief> {
    fn fate(&mut self) -> (usize, bool) {
        (1, false)
    }

    fn swallows(&mut self) -> bool {
        self.drops.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
    }

    fn before_poll(&mut self, fabric: &mut dyn Fabric) {
        if self.sabotage.swap(false, SeqCst) {
            fabric.sabotage();
        }
    }
}
