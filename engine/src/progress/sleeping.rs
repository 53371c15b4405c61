//! Going to sleep without missing anything: arm every source, poll once more, and only then sleep.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use super::worker::Worker;
use crate::protocol::rpc::Handlers;
use crate::sys::alarm::{Alarm, EventFd};
use crate::sys::wakeup;
use crate::transport::{Net, Transport};

/// The longest sleep while waiting for something that wakes nobody, such as room in a ring.
pub(crate) const NAP: Duration = Duration::from_micros(200);

/// What a core that may sleep shares with its progress thread, and with whoever has its waker.
pub(crate) struct WaitSet {
    alarm: Alarm,
    eventfd: EventFd,
    is_asleep: AtomicU64,
    is_woken: AtomicU64,
}

impl WaitSet {
    pub fn new(transport: &Transport) -> io::Result<Arc<WaitSet>> {
        let (alarm, eventfd) = (Alarm::new()?, EventFd::new()?);
        alarm.add(eventfd.0.as_fd())?;
        transport.events().chain(transport.arrivals()).try_for_each(|event| alarm.add(event))?;
        Ok(Arc::new(WaitSet {
            alarm,
            eventfd,
            is_asleep: AtomicU64::new(0),
            is_woken: AtomicU64::new(0),
        }))
    }

    /// Makes a fabric that was opened later wake the core too.
    pub fn add(&self, net: &Net) -> io::Result<()> {
        net.events().chain(net.driver().arrivals()).try_for_each(|event| self.alarm.add(event))
    }

    /// Comes before the core closes its rings, whose eventfd it could not silence after that.
    pub fn forget_local_peers(&self, transport: &Transport) {
        transport.local_arrivals().into_iter().for_each(|eventfd| self.alarm.remove(eventfd));
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }

    pub fn sleep(&self) {
        self.alarm.wait();
    }

    pub fn call(&self) {
        self.is_woken.store(1, Ordering::Release);
        if wakeup::needs_wakeup(&self.is_asleep) {
            self.eventfd.ring();
        }
    }

    /// Whether a waker has been used since the last time.
    #[inline]
    pub fn take_wakeup(&self) -> bool {
        self.is_woken.load(Ordering::Relaxed) != 0 && self.is_woken.swap(0, Ordering::Acquire) != 0
    }

    /// Spares others the system call that would wake the core.
    pub fn rise(&self, transport: &mut Transport) {
        self.is_asleep.store(0, Ordering::Relaxed);
        transport.disarm();
    }

    /// Makes the descriptor readable as soon as there is anything to do, and by `latest`. False
    /// if there already was.
    pub fn arm(
        &self,
        worker: &mut Worker,
        handlers: Option<&mut Handlers>,
        latest: Option<Instant>,
    ) -> bool {
        self.eventfd.silence();
        wakeup::mark_asleep(&self.is_asleep);
        let is_quiet = worker.engine.transport.arm() & (worker.handle_events(handlers) == 0);
        let mut longest = worker.until_next_timer();
        if worker.engine.is_held_up() {
            longest = longest.min(NAP);
        }
        // A wait may go on past its deadline, and must not spin then.
        let left =
            latest.map(|latest| latest.checked_duration_since(Instant::now()).unwrap_or(NAP));
        let is_armed = is_quiet && self.alarm.set(longest.min(left.unwrap_or(longest)));
        if !is_armed {
            self.rise(&mut worker.engine.transport);
        }
        is_armed
    }
}

impl Wake for WaitSet {
    fn wake(self: Arc<Self>) {
        self.call();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.call();
    }
}
