//! Waiting, so that Ctrl-C and other threads get through.
//!
//! One thread at a time is the *leader*: it runs the core's loop, for its own request and for those of the
//! *followers*, which sleep. It lets go of the core whenever another thread has something to start.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Thread, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use spinwire::{Error, lowlevel};

use crate::error::{OrRaise, invalid};
use crate::requests::{Outcome, Status};
use crate::sharing::{Dropped, Shared, State};

/// Python's signal handlers run so often.
pub const SIGNALS_EVERY: Duration = Duration::from_millis(50);
/// An operation that is no request has the core for so long at a time.
const SLICE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Waiters {
    leader: Option<ThreadId>,
    /// Each with its request.
    followers: Vec<(Thread, usize)>,
}

impl Waiters {
    pub fn wake_all(&self) {
        self.followers.iter().for_each(|(thread, _)| thread.unpark());
    }
}

enum Step {
    Ended(Outcome),
    /// It is the leader still, and comes back at once.
    Yielded,
    Following,
    /// It is neither, and its time is up.
    Paused,
}

impl State {
    fn step(&mut self, shared: &Shared, index: usize, until: Instant) -> Step {
        let (State { core, requests, waiters, .. }, thread) = (self, std::thread::current());
        waiters.followers.retain(|(other, _)| other.id() != thread.id());
        let step = match requests.running(index) {
            None => Step::Ended(requests.end(core, index, None)),
            Some(own) if waiters.leader.is_some_and(|leader| leader != thread.id()) => {
                if lowlevel::test(core, own) {
                    return Step::Ended(requests.end(core, index, None));
                } else if Instant::now() >= until {
                    return Step::Paused;
                }
                waiters.followers.push((thread, index));
                return Step::Following;
            }
            Some(own) => {
                // Another thread may have cancelled one meanwhile.
                let ended =
                    waiters.followers.extract_if(.., |(_, it)| requests.running(*it).is_none());
                ended.for_each(|(other, _)| other.unpark());
                let others = waiters.followers.iter().filter_map(|(_, it)| requests.running(*it));
                let list = std::iter::once(own).chain(others);
                match core.with_deadline(until, |core| {
                    lowlevel::wait_any_unless(core, list, || shared.is_contended())
                }) {
                    Ok(0) => Step::Ended(requests.end(core, index, None)),
                    Ok(other) => {
                        waiters.followers.swap_remove(other - 1).0.unpark();
                        Step::Yielded
                    }
                    Err(Error::TimedOut) if Instant::now() < until => Step::Yielded,
                    Err(Error::TimedOut) => Step::Paused,
                    Err(hopeless) => Step::Ended(requests.end(core, index, Some(hopeless))),
                }
            }
        };
        if matches!(step, Step::Yielded) {
            waiters.leader = Some(thread.id());
        } else if waiters.leader.is_none_or(|leader| leader == thread.id()) {
            waiters.leader = None;
            waiters.wake_all();
        }
        step
    }
}

/// When a wait of so many seconds ends. It never does for `None`, or for very many.
fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

pub fn duration(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(py, format!("the time-out is {seconds}; give seconds from 0 on, or None")))
        }
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}

impl Shared {
    /// Waits for the request that `find` gives, which is asked once. `None` if the deadline has passed. That and a
    /// signal leave it running. With `is_last`, it is released once it has ended.
    fn wait(
        &self,
        py: Python<'_>,
        (index, is_last): (&mut Option<usize>, bool),
        deadline: Option<Instant>,
        find: impl FnOnce(&mut State) -> usize + Send,
    ) -> PyResult<Option<Outcome>> {
        let mut find = Some(find);
        loop {
            let now = Instant::now();
            let pause = now + SIGNALS_EVERY;
            let until = deadline.map_or(pause, |deadline| deadline.min(pause));
            let ended = self.enter_until(py, |state| {
                let is_first = find.is_some() && state.waiters.leader.is_none();
                *index = find.take().map(|find| find(state)).or(*index);
                let Some(index) = *index else { return Break(None) };
                let soon = is_first
                    .then(|| state.requests.end_soon(&mut state.core, index, now))
                    .flatten();
                match soon.map_or_else(|| state.step(self, index, until), Step::Ended) {
                    Step::Ended(outcome) => {
                        if is_last {
                            state.requests.release(&mut state.core, index);
                        }
                        Break(Some(outcome))
                    }
                    Step::Paused => Break(None),
                    Step::Following => Continue(Some(until)),
                    Step::Yielded => Continue(None),
                }
            })?;
            if ended.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(ended);
            }
            py.check_signals()?;
        }
    }

    /// Starts a request, and returns it. If it `blocks`, this waits, gives up at the core's time-out or for a
    /// signal, and returns the status.
    pub fn run<'py>(
        self: &Arc<Self>,
        py: Python<'py>,
        blocks: bool,
        start: impl FnOnce(&mut State) -> usize + Send,
    ) -> PyResult<Bound<'py, PyAny>> {
        if !blocks {
            let index = self.enter(py, start)?;
            return Ok(Bound::new(py, Request { shared: self.clone(), index })?.into_any());
        }
        let mut index = None;
        let outcome = match self.wait(py, (&mut index, true), self.deadline(), start) {
            Ok(Some(outcome)) => outcome,
            waited => {
                let give_up = |State { core, requests, .. }: &mut State| {
                    let outcome =
                        index.map(|index| requests.end(core, index, Some(Error::TimedOut)));
                    index.inspect(|&index| requests.release(core, index));
                    outcome.unwrap_or(Ok(None))
                };
                let outcome = self.enter(py, give_up);
                waited.and(outcome)?
            }
        };
        outcome.or_raise(py)?.into_pyobject(py)
    }

    fn deadline(&self) -> Option<Instant> {
        deadline_after(
            Some(self.timeout.load(Relaxed)).filter(|&it| it != u64::MAX).map(Duration::from_nanos),
        )
    }

    /// Makes a blocking call that can be made again after a deadline, until it ends in another way.
    pub fn retry<T: Send>(
        &self,
        py: Python<'_>,
        mut call: impl FnMut(
            &mut spinwire::Core,
            &mut slab::Slab<spinwire::Group>,
        ) -> spinwire::Result<T>
        + Send,
    ) -> PyResult<T> {
        let deadline = self.deadline();
        loop {
            match self.enter(py, |State { core, groups, .. }| {
                core.with_timeout(SLICE, |core| call(core, groups))
            })? {
                Err(Error::TimedOut) if deadline.is_none_or(|it| Instant::now() < it) => {
                    py.check_signals()?
                }
                result => return result.or_raise(py),
            }
        }
    }
}

#[pyclass(frozen)]
pub struct Request {
    shared: Arc<Shared>,
    index: usize,
}

impl Request {
    fn outcome_within(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
    ) -> PyResult<Option<Outcome>> {
        let index = self.index;
        self.shared.wait(py, (&mut None, false), deadline_after(timeout), move |_| index)
    }
}

#[pymethods]
impl Request {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Status>> {
        self.outcome_within(py, duration(py, timeout)?)?
            .unwrap_or(Err(Error::TimedOut))
            .or_raise(py)
    }

    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.outcome_within(py, Some(Duration::ZERO))?.is_some())
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.shared.enter(py, |State { core, requests, .. }| {
            matches!(requests.end(core, self.index, Some(Error::Cancelled)), Err(Error::Cancelled))
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.shared.release(Dropped::Request(self.index));
    }
}
