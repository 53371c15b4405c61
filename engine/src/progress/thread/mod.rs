//! A thread for each core that keeps it alive while it is in user code.
//!
//! The progress thread sleeps on the core's rare events, such as a local peer's connection or
//! death, and flags them so that the core needs no system call to find out. When the core has not
//! polled for a tick, the progress thread borrows its engine and polls in its place.

#[allow(unsafe_code)]
mod handover;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
pub(crate) use handover::{Borrower, Owner, share};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};

use crate::sys::alarm::EventFd;

/// A core is found to be away after one to two of these.
const TICK: Duration = Duration::from_millis(7);
/// The first pause after a pass that found nothing to do. Each further one is twice as long.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// While the core sleeps. A monitor has no way to wake the progress thread.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Who sleeps.
const NEITHER: u8 = 0;
const CORE: u8 = 1;
const BOTH: u8 = 2;

const STOP: u64 = 0;
const EVENT: u64 = 1;

/// What a core and its progress thread tell each other without a hand-over.
pub(crate) struct Signals {
    passes: CachePadded<AtomicU64>,
    has_events: AtomicBool,
    sleepers: AtomicU8,
    /// Wakes a progress thread that sleeps along with its core.
    wakeup_fd: Option<EventFd>,
    /// Wakes the core.
    waker: Waker,
}

impl Signals {
    /// A core that may sleep has a `waker`.
    pub fn new(waker: Option<Waker>, watch: &Watch) -> io::Result<Signals> {
        let wakeup_fd = waker.is_some().then(EventFd::new).transpose()?;
        let waker = waker.unwrap_or_else(|| Waker::noop().clone());
        wakeup_fd.iter().try_for_each(|wakeup_fd| watch.add(wakeup_fd.0.as_fd()))?;
        let (passes, has_events) = Default::default();
        Ok(Signals { passes, has_events, sleepers: AtomicU8::new(NEITHER), wakeup_fd, waker })
    }

    /// Runs the core's `sleep`. Its own timers wake it, so the progress thread need not tick
    /// meanwhile.
    pub fn while_asleep(&self, sleep: impl FnOnce()) {
        self.sleepers.store(CORE, Ordering::Relaxed);
        sleep();
        if self.sleepers.swap(NEITHER, Ordering::Relaxed) == BOTH {
            self.wakeup_fd.iter().for_each(EventFd::ring);
        }
    }

    fn join_sleep(&self) -> bool {
        self.sleepers.compare_exchange(CORE, BOTH, Ordering::Relaxed, Ordering::Relaxed)
            != Err(NEITHER)
    }

    /// Notes a pass that the core made itself, and returns how many it has made.
    #[inline]
    pub fn count_progress(&self) -> u64 {
        let passes = self.passes.load(Ordering::Relaxed) + 1;
        self.passes.store(passes, Ordering::Relaxed);
        passes
    }

    fn flag_events(&self) {
        self.has_events.store(true, Ordering::Release);
    }

    /// Whether a watched descriptor has become readable since this last ran.
    #[inline]
    pub fn take_event_flag(&self) -> bool {
        self.has_events.load(Ordering::Relaxed) && self.has_events.swap(false, Ordering::Acquire)
    }
}

/// The descriptors that a progress thread sleeps on.
pub(crate) struct Watch {
    epoll: OwnedFd,
    stop: OwnedFd,
}

impl Watch {
    pub fn new<'a>(mut events: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Watch> {
        crate::sys::stdio::reserve();
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &stop, EventData::new_u64(STOP), EventFlags::IN)?;
        let watch = Watch { epoll, stop };
        events.try_for_each(|event| watch.add(event)).map(|()| watch)
    }

    pub fn add(&self, event: BorrowedFd<'_>) -> io::Result<()> {
        // By edge, since it stays readable until the core has had time to handle it.
        Ok(epoll::add(
            &self.epoll,
            event,
            EventData::new_u64(EVENT),
            EventFlags::IN | EventFlags::ET,
        )?)
    }

    /// Sleeps until an event or for `pause`. False if it is time to stop.
    fn sleep(&self, pause: Duration, ready: &mut Vec<epoll::Event>, signals: &Signals) -> bool {
        // Before Linux 5.11, epoll's own time-out counts only whole milliseconds.
        let pause = Timespec::try_from(pause).unwrap_or_default();
        let mut epoll = [PollFd::new(&self.epoll, PollFlags::IN)];
        if rustix::event::poll(&mut epoll, Some(&pause)) == Ok(0) {
            return true;
        }
        ready.clear();
        let _ = epoll::wait(&self.epoll, spare_capacity(ready), Some(&Timespec::default()));
        signals.flag_events();
        ready.iter().all(|event| event.data.u64() != STOP)
    }
}

/// Stops its thread when dropped.
pub(crate) struct ProgressThread {
    pub watch: Arc<Watch>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl ProgressThread {
    /// `pass` polls once, and returns how much there was to do. `is_asked` says whether the core
    /// has an event that no descriptor shows.
    pub fn start<T: Send + 'static>(
        (borrower, pass): (Borrower<T>, fn(&mut T) -> usize),
        is_asked: impl Fn() -> bool + Send + 'static,
        watch: Watch,
        signals: Arc<Signals>,
        cpus: Arc<[u32]>,
    ) -> io::Result<ProgressThread> {
        let watch = Arc::new(watch);
        let shared = watch.clone();
        let thread = crate::sys::thread::spawn_quiet("spinwire-async", cpus, move || {
            let (mut passes, mut last_polled, mut pause) = (0, Instant::now(), TICK);
            let mut ready = Vec::with_capacity(4);
            while shared.sleep(pause, &mut ready, &signals) {
                if is_asked() {
                    signals.flag_events();
                    signals.waker.wake_by_ref();
                }
                let latest = signals.passes.load(Ordering::Relaxed);
                if latest != passes {
                    (passes, last_polled) = (latest, Instant::now());
                }
                let is_away = last_polled.elapsed() >= TICK;
                pause = match is_away.then(|| borrower.try_with(pass)).flatten() {
                    Some(1..) => Duration::ZERO,
                    Some(0) => (2 * pause).clamp(SHORTEST_PAUSE, TICK),
                    None if is_away && signals.join_sleep() => LONGEST_PAUSE,
                    None => TICK,
                };
            }
        })?;
        Ok(ProgressThread { watch, thread: Some(thread), process: std::process::id() })
    }

    /// Whether this is a copy in a forked child. The thread does not exist there, and so never lets
    /// go of the engine, which keeps the child from tearing down what its parent still uses.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if self.is_forked() {
            std::mem::forget(self.thread.take());
        } else if rustix::io::write(&self.watch.stop, &1_u64.to_ne_bytes()).is_ok()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}
