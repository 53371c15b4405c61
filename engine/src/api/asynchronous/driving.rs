//! Sharing a core among tasks, and waking each when what it waits for has ended.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::{Either, LocalBoxFuture, select};
use futures_util::stream::FuturesUnordered;

use super::handlers::Procedures;
use super::operations::Kept;
use crate::api::completing::{self, Waitable};
use crate::api::core::Core;
use crate::error::Result;
use crate::progress::waiting::Wait;
use crate::protocol::tagged::Awaits;

type Task = LocalBoxFuture<'static, ()>;

/// A core for the tasks of its thread. Clones share it.
///
/// Every future of its is safe to drop, and says what that does. None has a deadline but a call's own: use
/// your executor's time-out. It takes over the core's completion queue, so set no tokens yourself.
#[derive(Clone)]
pub struct AsyncCore(pub(super) Rc<Shared>, pub(super) Option<Rc<Owner>>);

/// What the program's own clones share. The tasks have clones too, and so must go with the last of these.
pub(super) struct Owner(Weak<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|shared| shared.drop_tasks());
    }
}

pub(super) struct Shared {
    pub core: RefCell<Core>,
    /// The futures that wait for a request, by its token and a serial number.
    waiting: RefCell<BTreeMap<(u64, u64), Waker>>,
    /// Only a [`Client`](crate::rpc::Client) has any, so only [`AsyncCore::block_on`] sleeps by them.
    timers: RefCell<BTreeMap<(Instant, u64), Waker>>,
    serial: Cell<u64>,
    tasks: RefCell<FuturesUnordered<Task>>,
    spawned: RefCell<Vec<Task>>,
    /// The members that had gone when the futures last looked whether their waits are hopeless.
    departed: Cell<u32>,
    /// That of a driver which sleeps, and must hear of any use of the core.
    pub sleeper: Cell<Option<Waker>>,
    pub procedures: Procedures,
    pub kept: RefCell<Vec<Kept>>,
    /// The futures that wait for the core to be drained.
    pub draining: RefCell<Vec<Waker>>,
}

impl Shared {
    fn drop_tasks(&self) {
        self.procedures.clear();
        drop((
            self.tasks.try_borrow_mut().map(|mut it| std::mem::take(&mut *it)),
            self.spawned.take(),
        ));
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }
}

/// Runs a function when it is dropped.
pub(super) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// The waker of [`AsyncCore::block_on`].
struct Flag {
    is_set: AtomicBool,
    core: Waker,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::Release);
        self.core.wake_by_ref();
    }
}

impl AsyncCore {
    /// Takes over a core. With `idle` set to `sleep`, its thread sleeps while nothing happens. Otherwise
    /// it keeps polling, for the least latency.
    pub fn new(core: Core) -> AsyncCore {
        let (
            waiting,
            timers,
            serial,
            tasks,
            spawned,
            departed,
            sleeper,
            procedures,
            kept,
            draining,
        ) = Default::default();
        let core = RefCell::new(core);
        let shared = Rc::new(Shared {
            core,
            waiting,
            timers,
            serial,
            tasks,
            spawned,
            departed,
            sleeper,
            procedures,
            kept,
            draining,
        });
        let owner = Rc::new(Owner(Rc::downgrade(&shared)));
        AsyncCore(shared, Some(owner))
    }

    /// Gives the core back, unless there are other clones. In either case, its async handlers and its
    /// tasks are dropped first, with any clones that they have.
    pub fn into_core(self) -> Result<Core, AsyncCore> {
        self.unregister_all();
        self.0.drop_tasks();
        let AsyncCore(shared, owner) = self;
        Rc::try_unwrap(shared)
            .map(|shared| shared.core.into_inner())
            .map_err(|shared| AsyncCore(shared, owner))
    }

    /// Lends the core, to start something or to look at it. A blocking operation in here blocks every task.
    ///
    /// # Panics
    ///
    /// If the core is lent already, as a `RefCell` does: inside `with`, or in a handler that is not async.
    pub fn with<T>(&self, work: impl FnOnce(&mut Core) -> T) -> T {
        self.wake_sleeper();
        work(&mut self.0.core.borrow_mut())
    }

    fn wake_sleeper(&self) {
        self.0.sleeper.take().into_iter().for_each(Waker::wake);
    }

    /// Follows the drop of a future, which may have left the core something to send.
    pub(in crate::api) fn on_drop(&self, work: impl FnOnce(&mut Core)) {
        self.wake_sleeper();
        if let Ok(mut core) = self.0.core.try_borrow_mut() {
            work(&mut core);
        }
    }

    /// Runs a task for as long as the core is driven.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.0.spawned.borrow_mut().push(Box::pin(task));
        self.wake_sleeper();
    }

    /// Drives the core on this thread until `future` has ended. That may wait for anything which wakes
    /// it, from any thread.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let flag = Arc::new(Flag { is_set: true.into(), core: self.with(|core| core.waker()) });
        let (waker, mut future) = (Waker::from(flag.clone()), pin!(future));
        let context = &mut Context::from_waker(&waker);
        loop {
            if flag.is_set.load(Ordering::Relaxed)
                && flag.is_set.swap(false, Ordering::Acquire)
                && let Poll::Ready(value) = future.as_mut().poll(context)
            {
                return value;
            }
            let is_busy = self.step(context) || flag.is_set.load(Ordering::Relaxed);
            let timer = self.0.timers.borrow().first_key_value().map(|((at, _), _)| *at);
            // Idling fails only when that timer runs out.
            self.with(|core| match timer {
                _ if is_busy => _ = core.poll(),
                Some(at) => _ = core.with_deadline(at, Core::idle),
                None => _ = core.idle(),
            });
        }
    }

    /// Wakes the futures whose requests have ended, and runs the tasks. False if nothing is left to do
    /// until the core or `context` has news.
    pub(super) fn step(&self, context: &mut Context<'_>) -> bool {
        self.start_handlers();
        if let Ok(mut tasks) = self.0.tasks.try_borrow_mut() {
            tasks.extend(self.0.spawned.borrow_mut().drain(..));
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(context) {}
        }
        let (core, waiting) = (self.0.core.borrow(), self.0.waiting.borrow());
        let next_token = || {
            core.enter(|worker| {
                worker.release_dropped();
                worker.engine.next_token()
            })
        };
        let ended = std::iter::from_fn(next_token)
            .flat_map(|token| waiting.range((token, 0)..=(token, u64::MAX)));
        ended.for_each(|(_, waker)| waker.wake_by_ref());
        let departed = core.enter(|worker| worker.engine.transport.table.job.departed);
        if self.0.departed.replace(departed) != departed {
            waiting.values().for_each(Waker::wake_by_ref);
        }
        if !self.0.draining.borrow().is_empty() && core.is_drained() {
            self.0.draining.take().into_iter().for_each(Waker::wake);
        }
        while let Some(first) =
            self.0.timers.borrow_mut().first_entry().filter(|it| it.key().0 <= Instant::now())
        {
            first.remove().wake();
        }
        !self.0.spawned.borrow().is_empty() || self.0.procedures.has_arrivals()
    }

    /// Waits until something that has been started has ended, or never can. Dropping this leaves it as it
    /// is. Its own `wait` then returns at once, with its result.
    pub async fn ended(&self, started: &(impl Waitable + ?Sized)) -> Result<()> {
        let key = Cell::new(None);
        let _guard = OnDrop(|| {
            key.take().into_iter().for_each(|key| drop(self.0.waiting.borrow_mut().remove(&key)));
            self.wake_sleeper();
        });
        poll_fn(|context| {
            let mut core = self.0.core.borrow_mut();
            // Another task may yet send to this core, as it may before a deadline.
            let wait = Wait { deadline: Some(Instant::now()), ..core.waiting() };
            let outcome = core.enter(|worker| {
                match completing::awaits(&worker.engine, core.worker_cell(), started) {
                    None | Some(Awaits::Nothing) => Some(Ok(())),
                    Some(awaits) => wait.hopeless(&worker.engine, awaits).map(Err),
                }
            });
            if let Some(outcome) = outcome {
                return Poll::Ready(outcome);
            }
            let own = match key.get() {
                Some(own) => own,
                None => {
                    let serial = self.0.next_serial();
                    (core.token_or(started, serial)?, serial)
                }
            };
            key.set(Some(own));
            self.0.waiting.borrow_mut().insert(own, context.waker().clone());
            Poll::Pending
        })
        .await
    }

    pub(crate) async fn sleep_until(&self, at: Instant) {
        let key = (at, self.0.next_serial());
        let _guard = OnDrop(|| drop(self.0.timers.borrow_mut().remove(&key)));
        poll_fn(|context| {
            if Instant::now() >= at {
                return Poll::Ready(());
            }
            self.0.timers.borrow_mut().insert(key, context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// `None` if the deadline passes first.
    pub(in crate::api) async fn until<T>(
        &self,
        deadline: Option<Instant>,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let Some(deadline) = deadline else { return Some(future.await) };
        match select(pin!(future), pin!(self.sleep_until(deadline))).await {
            Either::Left((value, _)) => Some(value),
            Either::Right(_) => None,
        }
    }
}

impl fmt::Debug for AsyncCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncCore").finish_non_exhaustive()
    }
}
