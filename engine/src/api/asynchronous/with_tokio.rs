//! Driving a core from a tokio runtime.

use std::convert::Infallible;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::task::Poll;
use std::time::Instant;

use futures_util::future::{Either, select};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::AsyncCore;
use crate::api::core::Core;
use crate::error::{During, Result};
use crate::progress::idling::SPIN_BEFORE_SLEEP;

impl AsyncCore {
    /// Drives the core until `future` has ended. See [`AsyncCore::drive`].
    pub async fn run_until<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        match select(pin!(future), pin!(self.drive())).await {
            Either::Left((value, _)) => Ok(value),
            Either::Right((Err(error), _)) => Err(error),
        }
    }

    /// Drives the core for as long as this is polled, on a tokio runtime with I/O. It is not `Send`, so await
    /// it in `block_on`, or spawn it on a `LocalSet`. Only one may run at a time.
    ///
    /// With `idle` set to `sleep`, the thread sleeps whenever neither the core nor a task has work. Otherwise
    /// the core polls between the other tasks.
    pub async fn drive(&self) -> Result<Infallible> {
        let (descriptor, mut worked_at) = (self.with(watch)?, Instant::now());
        poll_fn(|context| {
            self.0.sleeper.take();
            if self.with(Core::poll) | self.step(context) {
                worked_at = Instant::now();
            }
            let Some(descriptor) =
                descriptor.as_ref().filter(|_| worked_at.elapsed() >= SPIN_BEFORE_SLEEP)
            else {
                context.waker().wake_by_ref();
                return Poll::Pending;
            };
            while let Poll::Ready(ready) = descriptor.poll_read_ready(context) {
                ready.during("wait for a core")?.clear_ready();
            }
            match self.with(Core::arm)? {
                true => self.0.sleeper.set(Some(context.waker().clone())),
                false => context.waker().wake_by_ref(),
            }
            Poll::Pending
        })
        .await
    }
}

/// `None` for a core that never sleeps.
fn watch(core: &mut Core) -> Result<Option<AsyncFd<OwnedFd>>> {
    let Ok(descriptor) = core.descriptor() else { return Ok(None) };
    let descriptor = descriptor.try_clone_to_owned().during("watch a core")?;
    // SAFETY: it owns the descriptor, which so stays open and the same for as long as it lives.
    let watched = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    watched.map(Some).map_err(std::io::Error::from).during("watch a core")
}
