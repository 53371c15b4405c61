//! A one-sided operation that has been started.

use std::fmt;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};

use super::running::{collect, start};
use crate::api::completing::{self, At, Named, Sealed};
use crate::api::core::Core;
use crate::api::nonblocking::FOREIGN;
use crate::api::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Erased;
use crate::progress::request::{Dropped, Request};
use crate::protocol::rma::{Action, OperationId, Order};
use crate::reduction::{Plain, from_bits};

/// A one-sided operation that has been started, and has its vector until it has been waited for. It is
/// [`Waitable`](crate::Waitable). If it is dropped it goes on, and a failure shows at the next flush.
///
/// ```
/// use spinwire::{Config, Core};
///
/// let mut core = Core::open(Config::default())?;
/// let window = core.world().window(&mut core, vec![5, 6, 7])?;
/// let mut get = window.at(0)?.iget(&mut core, 1, vec![0; 2]);
/// let mut add = window.at(0)?.ifetch_add(&mut core, 0, 10);
/// core.wait_all([&mut get, &mut add])?;
/// assert_eq!((get.data(), add.data()), (&[6, 7][..], &[5][..]));
/// # Ok::<(), spinwire::Error>(())
/// ```
#[must_use = "an access holds its vector and its result"]
pub struct Access<T> {
    running: Option<Running>,
    outcome: Result<()>,
    vector: Vec<T>,
    is_atomic: bool,
    old: Option<T>,
}

struct Running(OperationId, Weak<WorkerCell>);

impl<T: Plain> Access<T> {
    pub(super) fn start(core: &Core, order: Result<Order>, vector: Vec<T>) -> Access<T> {
        let mut owner = Erased::new(vector);
        let bytes = NonNull::new(owner.bytes()).unwrap_or(NonNull::from(&mut [][..]));
        // SAFETY: the operation takes the vector that has the bytes.
        let mut access = unsafe { Access::start_on(core, order, bytes, &mut owner) };
        access.vector = owner.take().unwrap_or_default();
        access
    }

    /// # Safety
    ///
    /// As for [`start`].
    pub(in crate::api) unsafe fn start_on(
        core: &Core,
        order: Result<Order>,
        bytes: NonNull<[u8]>,
        owner: &mut Erased,
    ) -> Access<T> {
        let is_atomic = matches!(order, Ok(Order { action: Action::Fetch { .. }, .. }));
        // SAFETY: the caller vouches for that.
        let id = order
            .and_then(|order| core.enter(|worker| unsafe { start(worker, order, bytes, owner) }));
        let running = id.as_ref().ok().map(|&id| Running(id, Rc::downgrade(core.worker_cell())));
        Access { running, outcome: id.map(drop), vector: Vec::new(), is_atomic, old: None }
    }

    /// Whether [`Access::wait`] would return at once. If not, this polls once and looks again.
    pub fn test(&self, core: &mut Core) -> bool {
        completing::test(core, self)
    }

    /// Waits for its end, and returns its [data](Access::data). If a deadline passes first, it goes on.
    pub fn wait(&mut self, core: &mut Core) -> Result<&[T]> {
        if let Some(request) = self.running.named(At(core.worker_cell())).0.transpose()? {
            core.enter(|worker| core.waiting().for_request(worker, request))?;
        }
        self.cancel(core)
    }

    /// Ends it now, and takes its vector back. Unless it had ended, the error is [`Error::Cancelled`],
    /// and it may still have been done, in whole or in part.
    pub fn cancel(&mut self, core: &mut Core) -> Result<&[T]> {
        if let Some(Request::Access(id)) =
            self.running.named(At(core.worker_cell())).0.transpose()?
        {
            let (outcome, mut owner) = core.enter(|worker| collect(worker, id, Error::Cancelled));
            self.old =
                outcome.as_ref().ok().filter(|_| self.is_atomic).map(|&bits| from_bits(bits));
            (self.running, self.outcome) = (None, outcome.map(drop));
            self.vector = owner.take().unwrap_or_default();
            core.enter(|worker| worker.settle());
        }
        self.outcome.clone().map(|()| self.data())
    }

    /// Its vector's elements, or an atomic's one old element. There are none while it runs.
    pub fn data(&self) -> &[T] {
        if self.is_atomic { self.old.as_slice() } else { &self.vector }
    }

    /// Its vector, to be used again. It is empty unless this has been waited for or cancelled.
    pub fn into_vec(self) -> Vec<T> {
        self.vector
    }
}

impl Sealed for Running {
    fn named(&self, At(cell): At<'_>) -> Named {
        let is_own = std::ptr::eq(self.1.as_ptr(), Rc::as_ptr(cell));
        Named(Some(is_own.then_some(Request::Access(self.0)).ok_or(FOREIGN)))
    }
}

impl<T: Plain> Sealed for Access<T> {
    fn named(&self, at: At<'_>) -> Named {
        match &self.outcome {
            // One that could not be started counts as ended, so that no wait passes over its error.
            Err(
                error @ (Error::InvalidArgument { .. }
                | Error::OutOfMemory { .. }
                | Error::TooManyRequests { .. }),
            ) => Named(Some(Err(error.clone()))),
            _ => self.running.named(at),
        }
    }

    fn conclude(&mut self, core: &mut Core) -> Result<()> {
        self.wait(core).map(drop)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        WorkerCell::release(&self.1, Dropped::Request(Request::Access(self.0)));
    }
}

impl<T> fmt::Debug for Access<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access")
            .field("is_running", &self.running.is_some())
            .finish_non_exhaustive()
    }
}
