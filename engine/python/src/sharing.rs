//! A core that Python's threads share, and that its objects may be dropped from on any thread.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use slab::Slab;
use spinwire::{Core, Group, lowlevel};

use crate::error::closed;
use crate::requests::Requests;
use crate::serving::Serving;
use crate::waiting::Waiters;

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

pub struct State {
    /// First, so that it has done with the requests' memory before that is let go of.
    pub core: Core,
    pub groups: Slab<Group>,
    pub requests: Requests,
    pub waiters: Waiters,
    pub serving: Serving,
}

// SAFETY: the core is untied, and all that shares its reference counts is in
// here, and moves with it.
unsafe impl Send for State {}

pub enum Dropped {
    Group(usize),
    Request(usize),
}

pub struct Shared {
    state: Mutex<Option<State>>,
    /// A thread holds this while it waits for the state, so that the one which has that cannot take it again first.
    queue: Mutex<()>,
    contenders: AtomicUsize,
    waker: Waker,
    dropped: Mutex<Vec<Dropped>>,
    has_dropped: AtomicBool,
    forks: u32,
    /// That of blocking operations, in nanoseconds. The largest number stands for none.
    pub timeout: AtomicU64,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    pub fn new(core: Core) -> Shared {
        static ONCE: Once = Once::new();
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        // SAFETY: the handler only changes an atomic.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        lowlevel::untie(&core);
        let (groups, requests, waiters, serving) = Default::default();
        Shared {
            waker: core.waker(),
            state: Mutex::new(Some(State { core, groups, requests, waiters, serving })),
            queue: Mutex::default(),
            contenders: AtomicUsize::new(0),
            dropped: Mutex::default(),
            has_dropped: AtomicBool::new(false),
            forks: FORKS.load(Relaxed),
            timeout: AtomicU64::new(u64::MAX),
        }
    }

    /// A child shares its parent's rings, and any of the locks may be held for ever there.
    pub fn is_parents(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    /// Whether another thread wants the state, or has left something for it.
    pub fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0 || self.has_dropped.load(Relaxed)
    }

    /// The thread must have let go of the interpreter.
    fn lock(&self) -> MutexGuard<'_, Option<State>> {
        if !self.is_contended()
            && let Ok(state) = self.state.try_lock()
        {
            return state;
        }
        self.contenders.fetch_add(1, Relaxed);
        let _place = lock(&self.queue);
        self.waker.wake_by_ref();
        let state = lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    /// Runs `body` without the interpreter. It must not hold the state for long.
    pub fn enter<T: Send>(
        &self,
        py: Python<'_>,
        body: impl FnOnce(&mut State) -> T + Send,
    ) -> PyResult<T> {
        let mut body = Some(body);
        self.enter_until(py, |state| body.take().map_or(Continue(None), |body| Break(body(state))))
    }

    /// The same again and again. In between, other threads may enter, and this one is parked until the time given.
    pub fn enter_until<T: Send>(
        &self,
        py: Python<'_>,
        mut body: impl FnMut(&mut State) -> ControlFlow<T, Option<Instant>> + Send,
    ) -> PyResult<T> {
        if self.is_parents() {
            return Err(closed(
                py,
                "the core belongs to the process that this one was forked from",
            ));
        }
        let entered = py.detach(|| {
            loop {
                let mut guard = self.lock();
                let state = guard.as_mut()?;
                if self.has_dropped.load(Relaxed) && self.has_dropped.swap(false, Relaxed) {
                    let dropped = std::mem::take(&mut *lock(&self.dropped));
                    dropped.into_iter().for_each(|it| state.release(it));
                }
                state.requests.reap(&mut state.core);
                match body(state) {
                    Break(value) => return Some((value, state.requests.take_spent())),
                    Continue(None) => {}
                    Continue(Some(until)) => {
                        drop(guard);
                        std::thread::park_timeout(until.saturating_duration_since(Instant::now()));
                    }
                }
            }
        });
        entered.map(|(value, _spent)| value).ok_or_else(|| closed(py, "the core is closed"))
    }

    /// It takes effect now if the core is free, and otherwise before the next call does.
    pub fn release(&self, dropped: Dropped) {
        if self.is_parents() {
            return;
        } else if let Ok(mut guard) = self.state.try_lock() {
            let spent = guard.as_mut().map(|state| {
                state.release(dropped);
                state.requests.take_spent()
            });
            drop(guard);
            return drop(spent);
        }
        lock(&self.dropped).push(dropped);
        self.has_dropped.store(true, Relaxed);
        // A leader makes way, and finds it when it comes back.
        self.waker.wake_by_ref();
    }

    /// Closes the core, unless that has been done.
    pub fn close(&self, py: Python<'_>, timeout: Duration) -> spinwire::Result<()> {
        let close = || {
            let State { core, requests, waiters, .. } = self.lock().take()?;
            waiters.wake_all();
            Some((core.close_within(timeout), requests.into_memory()))
        };
        (!self.is_parents())
            .then(|| py.detach(close))
            .flatten()
            .map_or(Ok(()), |(closed, _spent)| closed)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if self.is_parents() {
            std::mem::forget(state);
        }
    }
}

impl State {
    fn release(&mut self, dropped: Dropped) {
        match dropped {
            Dropped::Group(index) => {
                self.requests.forget_plans(index);
                self.groups.remove(index);
            }
            Dropped::Request(index) => self.requests.release(&mut self.core, index),
        }
    }
}
