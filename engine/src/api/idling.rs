//! The program's own loop: polling, idling, and sleeping on a descriptor.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;

use super::core::Core;
use crate::config::IDLE;
use crate::error::{Error, Result};
use crate::progress::engine::Engine;
use crate::progress::sleeping::WaitSet;
use crate::progress::waiting::Idling;

impl Core {
    /// Makes one pass of the loop, and tells whether there was anything to do. If there was not
    /// and the core shares its CPU, it may yield.
    pub fn poll(&mut self) -> bool {
        self.enter(|worker| self.waiting().poll(worker, false))
    }

    /// Waits, by spinning, yielding or sleeping, until something has happened since this last
    /// returned: a message, the end of a request, or a use of [`Core::waker`]. It may return for
    /// nothing. Unless the `idle` setting is `sleep`, it only polls once, and under a CPU quota may
    /// then sleep for up to a millisecond. It fails at a deadline.
    ///
    /// A loop looks at all that it cares for, and then idles. Nothing is missed in between.
    #[inline]
    pub fn idle(&mut self) -> Result<()> {
        if self.waiting().idling == Idling::Sleep {
            return self.enter(|worker| self.waiting().for_activity(worker));
        }
        if self.holds > 0 || !self.try_serve() {
            self.enter(|worker| self.waiting().poll(worker, true));
        }
        self.waiting().overdue().map_or(Ok(()), Err)
    }

    /// The fast path of a request. False if the loop should run too.
    #[inline(never)]
    fn try_serve(&mut self) -> bool {
        /// Looks at a ring for some hundreds of nanoseconds, so that the program's loop is not held
        /// up for long.
        const FAST_PATH_POLLS: u32 = 512;
        let wait = self.waiting();
        self.enter_serving(|worker, handlers| {
            let (Engine { transport, transfers, protocols, .. }, mut spent) =
                (&mut worker.engine, 0);
            let keep_polling = |cost| {
                spent += cost;
                spent < FAST_PATH_POLLS
            };
            let may_wait = wait.is_spinning(&worker.idler)
                && !handlers.is_empty()
                && !transfers.has_expelled()
                && transfers.is_idle();
            may_wait
                && protocols.calls.try_serve((transport, transfers), handlers, keep_polling)
                && transfers.is_sent()
                && !transport.is_packing()
                && !protocols.calls.has_backlog()
                && !worker.is_progress_due()
        })
    }

    /// Has every blocking operation run `hook` again and again while it waits, in place of any
    /// earlier hook. That keeps a library going which needs to be called, such as MPI.
    ///
    /// A wait of a few microseconds runs no hook. The core stands still while one runs, so it must
    /// return promptly. A core that sleeps wakes for it every 200 µs.
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tags};
    /// use std::{sync::mpsc, time::Duration};
    ///
    /// let (mut core, (ticks, ticked)) = (Core::open(Config::default())?, mpsc::sync_channel(1));
    /// core.while_waiting(move || _ = ticks.try_send(()));
    /// while ticked.try_recv().is_err() {
    ///     _ = core.with_timeout(Duration::from_millis(1), |core| core.probe(Source::Any, Tags::Any));
    /// }
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn while_waiting(&mut self, hook: impl FnMut() + Send + 'static) {
        drop(self.enter(|worker| worker.hook.replace(Box::new(hook))));
    }

    /// Ends [`Core::idle`], or makes the descriptor readable, from any thread.
    pub fn waker(&self) -> Waker {
        self.wait_set().cloned().map_or_else(|| Waker::noop().clone(), Waker::from)
    }

    /// A descriptor for the program's own `epoll` loop, if the `idle` setting is `sleep`. Wait for
    /// it to be readable only after [`Core::arm`] has returned true, and never read from it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.needed_wait_set().map(|wait_set| wait_set.descriptor())
    }

    /// Returns true if the program may now sleep on [`Core::descriptor`], which becomes readable
    /// when the core has work or a timer runs out. False means that something has happened since
    /// it last ran: poll, look at it, and call again. Do nothing else with the core before
    /// sleeping.
    ///
    /// ```
    /// # fn wait_until_readable(_: std::os::fd::BorrowedFd<'_>) {}
    /// use spinwire::{Config, Core, Source, Tag};
    ///
    /// let mut core = Core::open(Config::default().idle("sleep"))?;
    /// let receive = core.irecv_alloc(Source::Any, Tag(0));
    /// # core.send(core.rank(), Tag(0), b"")?;
    /// while !core.test(&receive) {
    ///     if core.arm()? {
    ///         wait_until_readable(core.descriptor()?);
    ///     }
    /// }
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn arm(&mut self) -> Result<bool> {
        let wait_set = self.needed_wait_set()?;
        Ok(self.enter(|worker| {
            let has_activity =
                worker.has_activity || (self.holds == 0 && worker.engine.calls.has_backlog());
            let is_armed = !has_activity && wait_set.arm(worker, None, None);
            worker.has_activity = false;
            is_armed
        }))
    }

    fn needed_wait_set(&self) -> Result<&Arc<WaitSet>> {
        self.wait_set()
            .filter(|_| self.waiting().idling == Idling::Sleep)
            .ok_or_else(|| Error::setting(IDLE, "must be `sleep` for a core to have a descriptor"))
    }
}
