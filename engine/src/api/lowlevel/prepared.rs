//! Sends, receives and collectives on memory that the engine does not own, which can be started many
//! times.

use std::fmt;
use std::ptr::NonNull;

use super::collectives::Type;
use crate::api::completing::{self, At, Named, Sealed};
use crate::api::planned::{Planned, Run};
use crate::api::typed::{Ends, GroupRequest, Untyped};
use crate::api::{Cartesian, Claim, Collective, Core, Data, Group, Waitable, halo};
use crate::error::{Error, Result};
use crate::memory::{Erased, Memory};
use crate::names::{Member, Status, Tag, Tags};
use crate::progress::waiting::Wait;
use crate::protocol::collective::Lengths;
use crate::protocol::tagged::Style;

/// A [`Message`](crate::Message) on borrowed memory.
///
/// A running receive must be waited for or cancelled before its memory goes. Dropping a running send
/// lets it go on, until the core has gone at the latest.
pub struct BorrowedMessage {
    group: Group,
    /// `None` for that of a claim, which runs only once.
    ends: Option<Ends>,
    data: Untyped,
    running: Option<GroupRequest>,
}

impl BorrowedMessage {
    /// A send that has not been started.
    #[inline]
    pub fn send(
        core: &Core,
        group: &Group,
        (to, tag): (Member, Tag),
        data: Untyped,
        is_synchronous: bool,
    ) -> Result<Self> {
        let ends = Some(Ends::of_send(core.worker_cell(), group, to, tag, is_synchronous)?);
        Ok(BorrowedMessage { group: group.clone(), ends, data, running: None })
    }

    /// A receive that has not been started.
    #[inline]
    pub fn receive(
        core: &Core,
        group: &Group,
        (from, tags): (Member, Tags),
        data: Untyped,
    ) -> Result<Self> {
        let ends = Some(Ends::of_receive(core.worker_cell(), group, from, tags)?);
        Ok(BorrowedMessage { group: group.clone(), ends, data, running: None })
    }

    /// The receive of a claimed message, which is running.
    pub fn claimed(core: &mut Core, claim: Claim<u8>, data: Untyped) -> Result<Self> {
        let (memory, style) = lend(core, data, true)?;
        let request = claim.start(core.worker_cell(), memory, style)?;
        Ok(BorrowedMessage {
            group: request.group().clone(),
            ends: None,
            data,
            running: Some(request),
        })
    }

    /// Whether it writes its memory.
    pub fn is_receive(&self) -> bool {
        self.ends.is_none_or(Ends::is_receive)
    }

    /// As [`Message::start`](crate::Message::start).
    pub fn start(&mut self, core: &mut Core) -> Result<()> {
        let cell = self.group.id_at(core).map(|_| core.worker_cell())?;
        let ends = self.ends.filter(|_| self.running.is_none());
        let ends = ends.ok_or(Error::invalid("the message is running; wait for it first"))?;
        let (memory, style) = lend(core, self.data, ends.is_receive())?;
        let request =
            self.running.insert(GroupRequest::start((cell, &self.group), ends, memory, style));
        if request.is_refused(cell) { self.cancel(core).map(drop) } else { Ok(()) }
    }

    /// As [`Core::wait`]. `None` if it is not running.
    pub fn wait(&mut self, core: &mut Core) -> Result<Option<Status>> {
        self.end(core, Some(&core.waiting()))
    }

    /// As [`Core::cancel`]. `None` if it is not running.
    pub fn cancel(&mut self, core: &mut Core) -> Result<Option<Status>> {
        self.end(core, None)
    }

    fn end(&mut self, core: &Core, wait: Option<&Wait>) -> Result<Option<Status>> {
        self.group.id_at(core)?;
        self.running
            .take()
            .map(|request| request.end_borrowed(core.worker_cell(), wait))
            .transpose()
    }
}

fn lend(core: &Core, data: Untyped, is_written: bool) -> Result<((Memory, usize), Style)> {
    // SAFETY: whoever made `data` has vouched for it, for as long as any request on it.
    let memory =
        unsafe { core.worker_cell().layouts.borrow_mut().borrow(data.place(), is_written) }?;
    Ok(((memory, data.width()), Style::of_borrowing(core.waiting().deadline.is_some())))
}

/// An [`Operation`](crate::Operation) on borrowed bytes.
pub struct BorrowedOperation {
    run: Run,
    /// The input, which in place is empty, and the output.
    buffers: [NonNull<[u8]>; 2],
}

impl BorrowedOperation {
    /// Prepares a collective. Without `input` it is in place. An error revokes the group.
    ///
    /// # Safety
    ///
    /// The two do not overlap, and stay from each start until a wait has seen the run end, or the core
    /// has gone. Nothing else writes them meanwhile, or reads the output.
    pub unsafe fn new(
        core: &Core,
        Collective { group, order, .. }: Collective<'_, u8>,
        input: Option<NonNull<[u8]>>,
        output: NonNull<[u8]>,
    ) -> Result<Self> {
        let lengths = Lengths { input: input.map(NonNull::len), output: output.len() };
        let planned = Planned::new(core.worker_cell(), group, &order, lengths);
        planned.task.clone().inspect_err(|error| group.refuse(core.worker_cell(), error))?;
        Ok(BorrowedOperation {
            run: Run::new(planned),
            buffers: [input.unwrap_or(NonNull::from(&[])), output],
        })
    }

    /// Prepares a [`Halo`](crate::Halo) on the array at `start`, from the extent and the width of the
    /// ghost layers along each axis.
    ///
    /// # Safety
    ///
    /// As for [`BorrowedOperation::new`], of that array, but its interior may be read.
    pub unsafe fn halo(
        core: &Core,
        grid: &Cartesian,
        (start, element): (NonNull<u8>, Type),
        [shape, widths]: [&[usize]; 2],
        has_corners: bool,
    ) -> Result<Self> {
        let (planned, len) = halo::plan(grid, core, element.form, [shape, widths], has_corners)?;
        let buffers = [NonNull::from(&[][..]), NonNull::slice_from_raw_parts(start, len)];
        Ok(BorrowedOperation { run: Run::new(planned), buffers })
    }

    /// Has its next runs use other memory. It is false, and does nothing, if it is running or a length differs.
    ///
    /// # Safety
    ///
    /// As for [`BorrowedOperation::new`]. In place, the input is empty.
    pub unsafe fn move_to(&mut self, buffers: [NonNull<[u8]>; 2]) -> bool {
        let fits =
            !self.run.is_running() && buffers.map(NonNull::len) == self.buffers.map(NonNull::len);
        fits.then(|| self.buffers = buffers).is_some()
    }

    /// As [`Operation::start`](crate::Operation::start).
    pub fn start(&mut self, core: &mut Core) -> Result<()> {
        // SAFETY: its maker has vouched for them. A task touches them only while it runs, and never
        // writes its input.
        self.run.start(core, || self.buffers.map(|bytes| unsafe { Erased::borrowed(bytes) }))
    }

    /// Runs it as [`Collective::run`] does.
    pub fn run(&mut self, core: &mut Core) -> Result<()> {
        self.start(core)?;
        self.run.conclude(core)
    }

    /// As [`Operation::wait`](crate::Operation::wait), but it succeeds if it is not running.
    pub fn wait(&mut self, core: &mut Core) -> Result<()> {
        if self.run.is_running() { self.run.wait(core, |_| {}) } else { Ok(()) }
    }
}

/// [`Group::probe`] for elements of this type, or unless it `waits`, [`Group::try_probe`].
pub fn probe_as(
    core: &mut Core,
    group: &Group,
    wanted: (Member, Tags),
    element: Type,
    waits: bool,
) -> Result<Option<Status>> {
    group.look(core, wanted, (element.width(), waits), |_, status| Ok(status))
}

/// The same for [`Group::claim`].
pub fn claim_as(
    core: &mut Core,
    group: &Group,
    wanted: (Member, Tags),
    element: Type,
    waits: bool,
) -> Result<Option<Claim<u8>>> {
    let cell = &core.worker_cell().clone();
    group.look(core, wanted, (element.width(), waits), |found, status| {
        group.take(cell, found, status)
    })
}

/// Whether something has ended or is idle. If not, this polls once and looks again.
pub fn test(core: &mut Core, started: &dyn Waitable) -> bool {
    completing::test(core, &started)
}

/// [`Core::wait_any_of`] for a binding whose threads share a core. It ends with [`Error::TimedOut`] once it
/// `should_stop`, which it asks every few microseconds, and after each use of [`Core::waker`]. A list of which
/// nothing is running waits only for that, or for the deadline.
pub fn wait_any_unless<W: Waitable>(
    core: &mut Core,
    list: impl Iterator<Item = W> + Clone,
    should_stop: impl FnMut() -> bool,
) -> Result<usize> {
    core.until_any(list, should_stop)
}

/// Whether something has been started, and not waited for since.
pub fn is_running(core: &Core, started: &dyn Waitable) -> bool {
    started.named(At(core.worker_cell())).0.is_some()
}

impl Sealed for BorrowedMessage {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        self.running.named(at)
    }
}

impl Sealed for BorrowedOperation {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        self.run.named(at)
    }
}

impl fmt::Debug for BorrowedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BorrowedMessage")
            .field("is_running", &self.running.is_some())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for BorrowedOperation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BorrowedOperation")
            .field("is_running", &self.run.is_running())
            .finish_non_exhaustive()
    }
}
