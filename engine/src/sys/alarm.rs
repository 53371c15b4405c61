//! What a sleeping core is woken by: one descriptor that stands for many, and for a timer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// A descriptor that is readable from a ring until it is silenced.
pub(crate) struct EventFd(pub OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<EventFd> {
        super::stdio::reserve();
        Ok(EventFd(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// It fails only if it has been rung 2⁶⁴ times, and is readable then anyway.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// A descriptor that is readable from when its time has run out until it is set again.
pub(crate) struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Timer> {
        super::stdio::reserve();
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Timer(rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    /// Replaces the last time, or with `None` turns it off. False if it could not be set.
    pub fn set(&self, after: Option<Duration>) -> bool {
        let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let it_value = Timespec::try_from(after).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once).is_ok()
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Readable while any descriptor in it is, or once its time has run out.
pub(crate) struct Alarm {
    epoll: OwnedFd,
    timer: Timer,
}

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let timer = Timer::new()?;
        let alarm = Alarm { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, timer };
        alarm.add(alarm.timer.as_fd()).map(|()| alarm)
    }

    pub fn add(&self, event: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, event, EventData::new_u64(0), EventFlags::IN)?)
    }

    /// Closing a descriptor does not take it out while another process has a copy.
    pub fn remove(&self, event: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, event);
    }

    /// Replaces the last time, whether that has run out or not. False if it could not be set.
    pub fn set(&self, after: Duration) -> bool {
        self.timer.set(Some(after))
    }

    /// A signal may end it early.
    pub fn wait(&self) {
        let _ = rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], None);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
