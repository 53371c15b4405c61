//! What a core and its progress thread tell each other without a hand-over.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::sys::alarm::{EventFd, Timer};

/// A descriptor for rare events has become readable.
pub(crate) const HAS_EVENTS: u8 = 1;
/// The timer has run out or been stopped, or the thread has taken over. The core restarts it if it has traffic.
pub(crate) const IS_TIMER_OFF: u8 = 2;

/// Why the thread has woken, as bits. With none, its pause has ended.
pub(super) const STOP: u64 = 1;
pub(super) const EVENT: u64 = 2;
pub(super) const TIMER: u64 = 4;
pub(super) const ARRIVAL: u64 = 8;

pub(crate) struct Signals {
    /// The core's own.
    passes: CachePadded<AtomicU64>,
    flags: AtomicU8,
    /// When the timer runs out, something long is in flight.
    wants_help: AtomicBool,
    epoll: OwnedFd,
    stop: EventFd,
    /// A sandbox may refuse it. The thread then only ticks.
    timer: Option<Timer>,
    /// Wakes the core.
    pub(super) waker: Waker,
}

impl Signals {
    /// `events` are the descriptors for rare events.
    pub fn new<'a>(
        waker: Waker,
        mut events: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> io::Result<Signals> {
        let (stop, timer) = (EventFd::new()?, Timer::new().ok().filter(|timer| timer.set(None)));
        let (epoll, (passes, flags, wants_help)) =
            (epoll::create(epoll::CreateFlags::CLOEXEC)?, Default::default());
        let signals = Signals { passes, flags, wants_help, epoll, stop, timer, waker };
        signals.add(signals.stop.0.as_fd(), STOP)?;
        signals.timer.iter().try_for_each(|timer| signals.add(timer.as_fd(), TIMER))?;
        events.try_for_each(|event| signals.watch(event)).map(|()| signals)
    }

    /// By edge, since it stays readable until the core has had time to handle it.
    fn add(&self, descriptor: BorrowedFd<'_>, why: u64) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            descriptor,
            EventData::new_u64(why),
            EventFlags::IN | EventFlags::ET,
        )?)
    }

    /// Adds a descriptor for rare events.
    pub fn watch(&self, event: BorrowedFd<'_>) -> io::Result<()> {
        self.add(event, EVENT)
    }

    /// Has the thread woken once when a descriptor for arrivals is readable. False if that failed.
    pub fn watch_once(&self, arrivals: BorrowedFd<'_>) -> bool {
        let (data, flags) = (EventData::new_u64(ARRIVAL), EventFlags::IN | EventFlags::ONESHOT);
        epoll::modify(&self.epoll, arrivals, data, flags)
            .or_else(|_| epoll::add(&self.epoll, arrivals, data, flags))
            .is_ok()
    }

    /// While a socket is watched, each of its datagrams costs more.
    pub fn unwatch(&self, arrivals: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, arrivals);
    }

    pub fn has_timer(&self) -> bool {
        self.timer.is_some()
    }

    /// Wakes the thread after so long, in place of any earlier time. If the core `wants_help`, the thread
    /// then keeps trying to make progress, and otherwise tries once in a tick.
    pub fn set_timer(&self, delay: Duration, wants_help: bool) {
        self.wants_help.store(wants_help, Ordering::Relaxed);
        self.timer.iter().for_each(|timer| _ = timer.set(Some(delay)));
    }

    pub fn restart_watchdog(&self, timeout: Duration) {
        self.flags.fetch_and(!IS_TIMER_OFF, Ordering::Relaxed);
        self.set_timer(timeout, false);
    }

    pub fn stop_timer(&self) {
        self.timer.iter().for_each(|timer| _ = timer.set(None));
        self.raise(IS_TIMER_OFF);
    }

    /// Notes a pass that the core made itself, and returns how many it has made.
    #[inline(always)]
    pub fn count_progress(&self) -> u64 {
        let passes = self.passes() + 1;
        self.passes.store(passes, Ordering::Relaxed);
        passes
    }

    #[inline(always)]
    pub fn flags(&self) -> u8 {
        self.flags.load(Ordering::Relaxed)
    }

    /// Whether a watched descriptor has become readable since this last ran.
    #[inline]
    pub fn take_event_flag(&self) -> bool {
        self.flags() & HAS_EVENTS != 0
            && self.flags.fetch_and(!HAS_EVENTS, Ordering::Acquire) & HAS_EVENTS != 0
    }

    pub fn raise(&self, flag: u8) {
        self.flags.fetch_or(flag, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn passes(&self) -> u64 {
        self.passes.load(Ordering::Relaxed)
    }

    pub(super) fn take_wants_help(&self) -> bool {
        self.wants_help.swap(false, Ordering::Relaxed)
    }

    pub(super) fn stop(&self) {
        self.stop.ring();
    }

    /// Sleeps until something happens or for `pause`, and returns why it woke.
    pub(super) fn sleep(&self, pause: Duration, ready: &mut Vec<epoll::Event>) -> u64 {
        // Before Linux 5.11, epoll's own time-out counts only whole milliseconds.
        let pause = Timespec::try_from(pause).unwrap_or_default();
        if rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&pause))
            == Ok(0)
        {
            return 0;
        }
        ready.clear();
        let _ = epoll::wait(&self.epoll, spare_capacity(ready), Some(&Timespec::default()));
        ready.iter().fold(0, |why, event| why | event.data.u64())
    }
}
