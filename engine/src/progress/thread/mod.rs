//! A thread for each core that keeps it alive while it is in user code.
//!
//! The progress thread sleeps on the core's rare events, such as a local peer's connection or
//! death, and flags them so that the core needs no system call to find out. While the core is away,
//! the progress thread borrows its engine and polls in its place.

#[allow(unsafe_code)]
mod handover;
mod schedule;
mod signals;

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub(crate) use handover::{Borrower, Owner, share};
pub(crate) use schedule::{LONGEST_PAUSE, TICK, ThreadPass};
pub(crate) use signals::{HAS_EVENTS, IS_TIMER_OFF, Signals};

use self::schedule::{Schedule, Wakeup};
use self::signals::{ARRIVAL, EVENT, STOP, TIMER};
use crate::sys::thread::{ask_for_short_slices, spawn_quiet};

/// Stops its thread when dropped.
pub(crate) struct ProgressThread {
    pub signals: Arc<Signals>,
    /// The thread or, if there is none, its hold on the engine.
    thread: Option<Result<JoinHandle<()>, Box<dyn Any + Send>>>,
    process: u32,
}

impl ProgressThread {
    /// For a core that goes without.
    pub fn none<T: Send + 'static>(borrower: Borrower<T>, signals: Arc<Signals>) -> ProgressThread {
        ProgressThread {
            signals,
            thread: Some(Err(Box::new(borrower))),
            process: std::process::id(),
        }
    }

    /// `pass_for_core` polls once. `is_asked` says whether the core has an event that no descriptor shows.
    pub fn start<T: Send + 'static>(
        borrower: Borrower<T>,
        pass_for_core: fn(&mut T, bool) -> ThreadPass,
        is_asked: impl Fn() -> bool + Send + 'static,
        signals: Arc<Signals>,
        (cpus, peer_timeout): (Arc<[u32]>, Duration),
    ) -> io::Result<ProgressThread> {
        let longest =
            if signals.has_timer() { (peer_timeout / 8).clamp(TICK, LONGEST_PAUSE) } else { TICK };
        let shared = signals.clone();
        let thread = spawn_quiet("spinwire-async", cpus, move || {
            ask_for_short_slices();
            let (mut schedule, mut ready) =
                (Schedule::new(Instant::now(), longest), Vec::with_capacity(8));
            loop {
                let (why, is_asked) = (shared.sleep(schedule.pause, &mut ready), is_asked());
                if why & STOP != 0 {
                    return;
                } else if why & EVENT != 0 || is_asked {
                    shared.raise(HAS_EVENTS);
                }
                if is_asked {
                    shared.waker.wake_by_ref();
                }
                let has_expired = why & TIMER != 0;
                if has_expired {
                    shared.raise(IS_TIMER_OFF);
                }
                let seen = Wakeup {
                    now: Instant::now(),
                    passes: shared.passes(),
                    has_expired,
                    wants_help: has_expired && shared.take_wants_help(),
                    has_arrival: why & ARRIVAL != 0,
                };
                schedule.on_wakeup(seen, |arms| {
                    borrower.try_with(|worker| pass_for_core(worker, arms))
                });
            }
        })?;
        Ok(ProgressThread { signals, thread: Some(Ok(thread)), process: std::process::id() })
    }

    /// Whether this is a copy in a forked child. The thread does not exist there, and so never lets
    /// go of the engine, which keeps the child from tearing down what its parent still uses.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        match self.thread.take() {
            thread if self.is_forked() => std::mem::forget(thread),
            Some(Ok(thread)) => {
                self.signals.stop();
                let _ = thread.join();
            }
            _ => {}
        }
    }
}
