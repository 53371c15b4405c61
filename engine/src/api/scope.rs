//! Non-blocking operations on borrowed memory.
//!
//! What makes them sound is that the scope itself, which the program cannot forget, holds every
//! request. A handle only names one.

use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use zerocopy::IntoBytes;

use super::collecting;
use super::collective::Collective;
use super::completing::{self, At, Named, Sealed};
use super::core::Core;
use super::group::Group;
use super::halo::Halo;
use super::nonblocking::FOREIGN;
use super::planned::Planned;
use super::rma::{Remote, running};
use super::typed::{Borrowed, Claim, DataMut, Ends, GroupRequest, Strided};
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::{Erased, Memory, Node, Nodes, Place, Queue, Reserve};
use crate::names::{Member, Status, Tag, Tags};
use crate::progress::request::Request;
use crate::progress::waiting::Wait;
use crate::protocol::collective::{Lengths, TaskId};
use crate::protocol::rma::{Action, OperationId, Order};
use crate::protocol::tagged::Style;
use crate::reduction::Plain;
use crate::wire::collective::Why;

/// Starts sends, receives and collectives on memory that is borrowed for `'scope`. See
/// [`Core::scope`].
///
/// Starting one fails only for its arguments, or for lack of memory. Any other error comes from
/// [`Scope::wait`], or else from the scope's end.
///
/// Memory that is in flight cannot be changed or freed, and that of a receive cannot be read. So it is
/// declared outside the scope, and split first if a part is to be used meanwhile.
///
/// ```compile_fail,E0502
/// # let mut core = spinwire::Core::open(spinwire::Config::default())?;
/// # let (world, tag) = (core.world(), spinwire::Tag(0));
/// let mut ghost = [0.0; 4];
/// core.scope(|scope| {
///     scope.irecv(&world, 0, tag, &mut ghost)?;
///     Ok(ghost.iter().sum::<f64>())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
pub struct Scope<'scope, 'env: 'scope> {
    core: &'scope mut Core,
    /// That of the core which the scope began with, even if the program swaps that for another.
    cell: Rc<WorkerCell>,
    entries: Entries,
    /// Neither lifetime can be made longer or shorter, so a handle fits no other scope.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// Names something that a [`Scope`] has started on the buffer `B`. Dropping it does nothing: the
/// scope's end then waits.
pub struct Scoped<'scope, B> {
    node: Node,
    request: Request,
    cell: *const WorkerCell,
    /// As a plain reference, moving it would assert that nothing else uses its memory.
    buffer: MaybeUninit<B>,
    scope: PhantomData<&'scope mut &'scope ()>,
}

/// What a scope has started and not waited for, in order.
#[derive(Default)]
pub(super) struct Entries {
    nodes: Nodes<Entry>,
    queue: Queue,
}

enum Entry {
    Message(GroupRequest),
    Access(OperationId),
    /// With its plan, unless that is a halo's.
    Collective(TaskId, Option<Planned>),
}

impl Core {
    /// Runs `body`, which starts sends, receives and collectives on borrowed memory, and then waits for
    /// them all. It returns the first error among them. It is like [`std::thread::scope`].
    ///
    /// If `body` fails or panics, they are cancelled instead, and a collective that has not ended
    /// revokes its group. The same happens when a deadline passes. Either way, nothing uses the memory
    /// once this returns. Scopes allocate nothing after the first few, and may be nested.
    ///
    /// ```
    /// use spinwire::{Config, Tag};
    ///
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     let (world, other) = (core.world(), 1 - core.world().index());
    ///     let mut cells = vec![f64::from(core.rank().0); 100];
    ///     let (ghost, interior) = cells.split_at_mut(10);
    ///     let sum = core.scope(|scope| {
    ///         scope.irecv(&world, other, Tag(0), ghost)?;
    ///         scope.isend(&world, other, Tag(0), &interior[80..])?;
    ///         Ok(interior.iter().sum::<f64>())
    ///     })?;
    ///     assert_eq!((cells[0], sum), (other as f64, 90.0 * cells[99]));
    ///     Ok::<_, spinwire::Error>(())
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn scope<'env, T>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        self.try_scope(body)
    }

    /// [`Core::scope`] for a body that has an error type of its own.
    pub fn try_scope<'env, T, E: From<Error>>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (cell, entries) =
            (self.worker_cell().clone(), self.spare_entries.pop().unwrap_or_default());
        let mut scope = Scope { core: self, cell, entries, lifetimes: PhantomData };
        let value = body(&mut scope)?;
        Ok(scope.wait_for_all().map(|()| value)?)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// The core, for any other operation.
    pub fn core(&mut self) -> &mut Core {
        self.core
    }

    /// Starts a [send](Group::send). It needs no further call to leave.
    #[inline]
    #[doc(alias = "MPI_Isend")]
    pub fn isend<B: Borrowed + 'scope>(
        &mut self,
        group: &Group,
        to: impl Into<Member>,
        tag: Tag,
        data: B,
    ) -> Result<Scoped<'scope, B>> {
        self.send(group, Ends::of_send(&self.cell, group, to.into(), tag, false)?, data)
    }

    /// Starts a [synchronous send](Group::ssend).
    #[doc(alias = "MPI_Issend")]
    pub fn issend<B: Borrowed + 'scope>(
        &mut self,
        group: &Group,
        to: impl Into<Member>,
        tag: Tag,
        data: B,
    ) -> Result<Scoped<'scope, B>> {
        self.send(group, Ends::of_send(&self.cell, group, to.into(), tag, true)?, data)
    }

    /// Starts a [receive](Group::recv).
    #[inline]
    #[doc(alias = "MPI_Irecv")]
    pub fn irecv<B: Borrowed + DataMut + 'scope>(
        &mut self,
        group: &Group,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
        buffer: B,
    ) -> Result<Scoped<'scope, B>> {
        let ends = Ends::of_receive(&self.cell, group, from.into(), tags.into())?;
        self.receive(buffer, |cell, memory, style| {
            Ok(GroupRequest::start((cell, group), ends, memory, style))
        })
    }

    /// Starts to receive a message that has been claimed.
    #[doc(alias = "MPI_Imrecv")]
    pub fn irecv_claimed<B: Borrowed + DataMut + 'scope>(
        &mut self,
        claim: Claim<B::Element>,
        buffer: B,
    ) -> Result<Scoped<'scope, B>> {
        self.receive(buffer, |cell, memory, style| claim.start(cell, memory, style))
    }

    /// Starts a collective on slices.
    pub fn start<T: Plain>(
        &mut self,
        collective: Collective<'_, T>,
        input: &'scope [T],
        output: &'scope mut [T],
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        self.collective(collective, Some(input.as_bytes()), output)
    }

    /// Like [`Scope::start`], with `data` as both input and output.
    pub fn start_in_place<T: Plain>(
        &mut self,
        collective: Collective<'_, T>,
        data: &'scope mut [T],
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        self.collective(collective, None, data)
    }

    /// Starts a barrier.
    #[doc(alias = "MPI_Ibarrier")]
    pub fn barrier(&mut self, group: &Group) -> Result<Scoped<'scope, &'scope mut [u8]>> {
        self.start_in_place(group.barrier().0, &mut [])
    }

    /// Starts a [`Halo`]'s run on `array`, whose ghost cells are filled when the scope ends. Returns
    /// the interior, which can be read meanwhile.
    ///
    /// ```
    /// use spinwire::Config;
    ///
    /// spinwire::run(Config::default().cores(4), |core| {
    ///     let grid = core.world().cartesian(core, &[0, 0], &[true, true])?;
    ///     let (mut halo, mut cells) = (grid.halo(core, [5, 5], [1, 1])?, [grid.index(); 25]);
    ///     let centre = core.scope(|scope| Ok(scope.exchange(&mut halo, &mut cells)?[[1, 1]]))?;
    ///     assert_eq!([Some(centre), Some(cells[2])], [Some(grid.index()), grid.shift(0, -1)]);
    ///     Ok::<_, spinwire::Error>(())
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn exchange<T: Plain, const N: usize>(
        &mut self,
        halo: &'scope mut Halo<T, N>,
        array: &'scope mut [T],
    ) -> Result<Strided<'scope, T, N>> {
        let array = NonNull::from(halo.fit(&self.cell, array)?);
        self.make_room().inspect_err(|error| halo.planned.group.refuse(&self.cell, error))?;
        // SAFETY: the array is borrowed for `'scope`, and a halo writes nothing of its interior.
        let interior = unsafe { Strided::within(array, halo.shape, halo.interior()) }?;
        let bytes = NonNull::slice_from_raw_parts(array.cast(), array.len() * size_of::<T>());
        self.entries.push(Entry::Collective(halo.planned.task.clone()?, None));
        // SAFETY: the entry ends the task within `'scope`, for which the halo is borrowed too.
        let buffers = || [Erased::default(), unsafe { Erased::borrowed(bytes) }];
        halo.planned.start(&self.cell, buffers)?;
        Ok(interior)
    }

    /// Starts a one-sided put. Its end says that `data` is free, and a flush that the elements are there.
    pub fn put<T: Plain>(
        &mut self,
        remote: &Remote<T>,
        index: usize,
        data: &'scope [T],
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        let order = remote.order(&self.cell, index, Action::Put)?;
        // SAFETY: they are borrowed for `'scope`, and a put only reads them.
        let named = unsafe { self.access(order, data.as_bytes().into()) }?;
        Ok(self.handle(named, MaybeUninit::new(data)))
    }

    /// Starts a one-sided get.
    pub fn get<T: Plain>(
        &mut self,
        remote: &Remote<T>,
        index: usize,
        into: &'scope mut [T],
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        let (order, mut buffer) =
            (remote.order(&self.cell, index, Action::Get)?, MaybeUninit::new(into));
        // SAFETY: it holds a slice, which has the elements to itself for `'scope`.
        let named = unsafe { self.access(order, buffer.assume_init_mut().as_mut_bytes().into()) }?;
        Ok(self.handle(named, buffer))
    }

    /// # Safety
    ///
    /// The bytes are borrowed for `'scope`, and exclusively for a get.
    unsafe fn access(&mut self, order: Order, bytes: NonNull<[u8]>) -> Result<(Node, Request)> {
        self.make_room()?;
        // SAFETY: the caller vouches for the bytes, and the entry ends the operation within `'scope`.
        let id = self.cell.enter(|worker| unsafe {
            running::start(worker, order, bytes, &mut Erased::default())
        })?;
        Ok((self.entries.push(Entry::Access(id)), Request::Access(id)))
    }

    /// Whether [`Scope::wait`] would return at once. If not, this polls once and looks again.
    pub fn test<B>(&mut self, started: &Scoped<'scope, B>) -> bool {
        completing::test(self.core, started)
    }

    /// Waits for one of them now, as [`Core::wait`] does, and gives its buffer back. The status of a
    /// collective names this core, and has a count of 0.
    pub fn wait<B>(&mut self, started: Scoped<'scope, B>) -> Result<(Status, B)> {
        let entry = self.entries.remove(started.node);
        let status = self.conclude(entry, Some(self.core.waiting()))?;
        // SAFETY: it was made from a `B`, and the engine has done with its memory.
        Ok((status, unsafe { started.buffer.assume_init() }))
    }

    /// Ends one of them now, as [`Core::cancel`] does, and gives its buffer back. The status is `None`
    /// unless it was too late to cancel. A collective that has not ended revokes its group.
    pub fn cancel<B>(&mut self, started: Scoped<'scope, B>) -> Result<(Option<Status>, B)> {
        let entry = self.entries.remove(started.node);
        let status = match self.conclude(entry, None) {
            Err(Error::Cancelled) => None,
            other => Some(other?),
        };
        // SAFETY: it was made from a `B`, and the engine has done with its memory.
        Ok((status, unsafe { started.buffer.assume_init() }))
    }

    #[inline]
    fn send<B: Borrowed + 'scope>(
        &mut self,
        group: &Group,
        ends: Ends,
        data: B,
    ) -> Result<Scoped<'scope, B>> {
        let (width, buffer) = (data.width(), MaybeUninit::new(data));
        let start =
            |cell: &_, memory, style| Ok(GroupRequest::start((cell, group), ends, memory, style));
        // SAFETY: it holds a `B`, which borrows the place for `'scope`.
        let named =
            unsafe { self.message((buffer.assume_init_ref().place(), false, width), start) }?;
        Ok(self.handle(named, buffer))
    }

    #[inline]
    fn receive<B: Borrowed + DataMut + 'scope>(
        &mut self,
        buffer: B,
        start: impl FnOnce(&Rc<WorkerCell>, (Memory, usize), Style) -> Result<GroupRequest>,
    ) -> Result<Scoped<'scope, B>> {
        let (width, mut buffer) = (buffer.width(), MaybeUninit::new(buffer));
        // SAFETY: it holds a `B`, which has the place to itself for `'scope`.
        let named =
            unsafe { self.message((buffer.assume_init_mut().place_mut(), true, width), start) }?;
        Ok(self.handle(named, buffer))
    }

    /// # Safety
    ///
    /// The place is borrowed for `'scope`, and exclusively if it `is_written`. Only then does `start`
    /// start a receive.
    #[inline]
    unsafe fn message(
        &mut self,
        (place, is_written, width): (Place, bool, usize),
        start: impl FnOnce(&Rc<WorkerCell>, (Memory, usize), Style) -> Result<GroupRequest>,
    ) -> Result<(Node, Request)> {
        self.make_room()?;
        // SAFETY: the caller vouches for the place, and its entry ends the request within `'scope`.
        let memory = unsafe { self.cell.layouts.borrow_mut().borrow(place, is_written) }?;
        let style = Style::of_borrowing(self.core.waiting().deadline.is_some());
        let request = start(&self.cell, (memory, width), style)?;
        let name = request.named(At(&self.cell)).0.unwrap_or(Err(FOREIGN));
        match name {
            Ok(name) if !request.is_refused(&self.cell) => {
                Ok((self.entries.push(Entry::Message(request)), name))
            }
            _ => Err(request.end_borrowed(&self.cell, None).err().unwrap_or(FOREIGN)),
        }
    }

    fn collective<T: Plain>(
        &mut self,
        Collective { group, order, .. }: Collective<'_, T>,
        input: Option<&'scope [u8]>,
        output: &'scope mut [T],
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        let lengths = Lengths { input: input.map(<[u8]>::len), output: size_of_val(output) };
        let planned = Planned::new(&self.cell, group, &order, lengths);
        let task = self
            .make_room()
            .and(planned.task.clone())
            .inspect_err(|it| group.refuse(&self.cell, it))?;
        let (node, mut buffer) =
            (self.entries.push(Entry::Collective(task, Some(planned))), MaybeUninit::new(output));
        // SAFETY: both are borrowed for `'scope`, within which the entry ends the task. That never
        // writes its input.
        let vectors = unsafe {
            [input.unwrap_or_default().into(), buffer.assume_init_mut().as_mut_bytes().into()]
                .map(|bytes| Erased::borrowed(bytes))
        };
        if let Entry::Collective(_, Some(planned)) = &self.entries.nodes[node] {
            planned.start(&self.cell, || vectors)?;
        }
        Ok(self.handle((node, Request::Collective(task)), buffer))
    }

    #[inline]
    fn make_room(&mut self) -> Result<()> {
        Ok(self.entries.nodes.reserve_total(self.entries.nodes.len() + 1)?)
    }

    #[inline]
    fn handle<B>(
        &self,
        (node, request): (Node, Request),
        buffer: MaybeUninit<B>,
    ) -> Scoped<'scope, B> {
        Scoped { node, request, cell: Rc::as_ptr(&self.cell), buffer, scope: PhantomData }
    }

    fn wait_for_all(&mut self) -> Result<()> {
        let mut first = Ok(());
        while let Some(entry) = self.entries.pop() {
            first = first.and(self.conclude(entry, Some(self.core.waiting())).map(drop));
        }
        first
    }

    fn cancel_all(&mut self) {
        while let Some(entry) = self.entries.pop() {
            // The program's own failure is the one to report.
            let _ = self.conclude(entry, None);
        }
    }

    /// With no `wait`, it is cancelled. When this returns or unwinds, nothing uses its memory.
    fn conclude(&self, entry: Entry, wait: Option<Wait>) -> Result<Status> {
        // The handlers of a core that was swapped in are not this worker's.
        let is_own = Rc::ptr_eq(self.core.worker_cell(), &self.cell);
        let wait = wait.map(|wait| Wait { handlers: wait.handlers.filter(|_| is_own), ..wait });
        let (task, _plan) = match entry {
            Entry::Message(request) => return request.end_borrowed(&self.cell, wait.as_ref()),
            Entry::Access(id) => {
                return self.cell.enter(|worker| {
                    running::finish(worker, wait, id)?;
                    Ok(Status::of_bytes(worker.engine.transport.table.job.own, Tag(0), 0))
                });
            }
            Entry::Collective(task, plan) => (task, plan),
        };
        let why = match wait {
            Some(_) => Why::Deadline,
            None if std::thread::panicking() => Why::Panic,
            None => Why::Scope,
        };
        self.cell.enter(|worker| {
            collecting::conclude(worker, task, why, |worker| {
                wait.map_or(Ok(()), |wait| collecting::wait_for(worker, wait, task))
            })?;
            Ok(Status::of_bytes(worker.engine.transport.table.job.own, Tag(0), 0))
        })
    }
}

impl Entries {
    #[inline]
    fn push(&mut self, entry: Entry) -> Node {
        self.nodes.push(&mut self.queue, entry)
    }

    fn remove(&mut self, node: Node) -> Entry {
        self.nodes.remove(&mut self.queue, node)
    }

    fn pop(&mut self) -> Option<Entry> {
        self.nodes.pop(&mut self.queue)
    }
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        /// A log subscriber can panic within a cancel, and the rest must end all the same.
        struct Rest<'a, 'scope, 'env>(&'a mut Scope<'scope, 'env>);
        impl Drop for Rest<'_, '_, '_> {
            fn drop(&mut self) {
                self.0.cancel_all();
            }
        }
        Rest(self).0.cancel_all();
        self.core.spare_entries.push(std::mem::take(&mut self.entries));
    }
}

impl<B> Sealed for Scoped<'_, B> {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        Named(Some(
            std::ptr::eq(self.cell, Rc::as_ptr(cell)).then_some(self.request).ok_or(FOREIGN),
        ))
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("started", &self.entries.nodes.len()).finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Scoped<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").finish_non_exhaustive()
    }
}
