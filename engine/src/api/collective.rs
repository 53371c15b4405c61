//! A collective as the program describes it, and the three ways to make it happen.

use std::fmt;
use std::marker::PhantomData;

use zerocopy::IntoBytes;

use super::collecting;
use super::core::Core;
use super::group::Group;
use super::operation::Operation;
use crate::error::Result;
use crate::names::Rank;
use crate::protocol::collective::{Irregular, Kind, Order};
use crate::reduction::{Form, Method, Plain};

/// A collective on elements of type `T`, which one of a [`Group`]'s methods has described.
///
/// [`run`](Collective::run) blocks, [`start`](Collective::start) does not, and
/// [`prepare`](Collective::prepare) makes something to start many times. Each has an in-place
/// form, and [`Scope::start`](crate::Scope::start) starts one on slices. The members need not all use
/// the same one.
///
/// An output may be longer than is needed, and the rest is then left alone. The exceptions are where
/// its length is the only way to give the count: in place with no counts, and away from the root of
/// [`Group::broadcast`] and [`Group::scatter`].
///
/// ```
/// use spinwire::{Config, Op, Rank};
///
/// spinwire::run(Config::default().cores(2), |core| {
///     let (world, own) = (core.world(), core.rank().0);
///     let mut sum = world.allreduce(Op::Sum).start_in_place(core, vec![own + 1]);
///     let mut ranks = [0; 2];
///     world.allgather().run(core, &[own], &mut ranks)?;
///     assert_eq!((sum.wait(core)?[0], ranks), (3, [0, 1]));
///     Ok::<_, spinwire::Error>(())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use = "nothing happens until it is run or started"]
pub struct Collective<'a, T> {
    pub(super) group: &'a Group,
    pub(super) order: Order<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Plain> Collective<'a, T> {
    #[inline]
    pub(super) fn new(group: &'a Group, kind: Kind) -> Self {
        Collective { group, order: Order::new(kind, Form::of_plain::<T>()), element: PhantomData }
    }

    #[inline]
    pub(super) fn root(self, root: Rank) -> Self {
        Collective { order: Order { root: root.0, ..self.order }, ..self }
    }

    #[inline]
    pub(super) fn method(self, method: Method<'a>) -> Self {
        Collective { order: Order { method, ..self.order }, ..self }
    }

    #[inline]
    pub(super) fn counts(self, first: &'a [usize], second: &'a [usize]) -> Self {
        self.irregular(|it| it.counts = Some([first, second]))
    }

    #[inline]
    pub(super) fn irregular(mut self, change: impl FnOnce(&mut Irregular<'a>)) -> Self {
        change(self.order.irregular.get_or_insert_default());
        self
    }

    /// Says at which element of the input each block starts, for [`Group::scatterv`] and
    /// [`Group::alltoallv`]. Such blocks may be in any order, leave gaps and overlap.
    pub fn input_displacements(self, displacements: &'a [usize]) -> Self {
        self.irregular(|it| it.displacements[0] = Some(displacements))
    }

    /// Says at which element of the output each block starts, for [`Group::gatherv`],
    /// [`Group::allgatherv`] and [`Group::alltoallv`]. Such blocks may be in any order, and what
    /// lies between them is left alone. They must not overlap.
    ///
    /// ```
    /// use spinwire::Config;
    ///
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     let (world, mut all) = (core.world(), [0; 4]);
    ///     let gather = world.allgatherv(&[1, 1]).output_displacements(&[3, 1]);
    ///     gather.run(core, &[world.index() + 7], &mut all)?;
    ///     assert_eq!(all, [0, 8, 0, 7]);
    ///     Ok::<_, spinwire::Error>(())
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn output_displacements(self, displacements: &'a [usize]) -> Self {
        self.irregular(|it| it.displacements[1] = Some(displacements))
    }

    /// Returns when this rank's part is done, and `output` has its result.
    ///
    /// If this fails, or a deadline passes, the group is revoked, and `output` is undefined.
    #[inline]
    pub fn run(self, core: &mut Core, input: &[T], output: &mut [T]) -> Result<()> {
        self.block(core, Some(input.as_bytes()), output.as_mut_bytes())
    }

    /// Like [`Collective::run`], with `data` as both input and output.
    #[inline]
    pub fn run_in_place(self, core: &mut Core, data: &mut [T]) -> Result<()> {
        self.block(core, None, data.as_mut_bytes())
    }

    #[inline(always)]
    fn block(self, core: &mut Core, input: Option<&[u8]>, output: &mut [u8]) -> Result<()> {
        let call = (self.group.id_at(core)?, &self.order);
        core.enter(
            #[inline(always)]
            |worker| collecting::run(worker, core.waiting(), call, input, output),
        )
    }

    /// Starts it and returns at once. Any error, and the vectors, come back through the operation.
    pub fn start(self, core: &mut Core, input: Vec<T>, output: Vec<T>) -> Operation<T> {
        self.prepare(core, input, output).started(core)
    }

    /// Like [`Collective::start`], with `data` as both input and output.
    pub fn start_in_place(self, core: &mut Core, data: Vec<T>) -> Operation<T> {
        self.prepare_in_place(core, data).started(core)
    }

    /// Plans it and reserves its memory, so that it can be started many times without allocating.
    /// This involves no other rank. An error comes back when the operation is started.
    pub fn prepare(self, core: &mut Core, input: Vec<T>, output: Vec<T>) -> Operation<T> {
        Operation::prepare(core, self.group, &self.order, Some(input), output)
    }

    /// Like [`Collective::prepare`], with `data` as both input and output.
    pub fn prepare_in_place(self, core: &mut Core, data: Vec<T>) -> Operation<T> {
        Operation::prepare(core, self.group, &self.order, None, data)
    }
}

impl<T> fmt::Debug for Collective<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective").field("kind", &self.order.kind).finish_non_exhaustive()
    }
}

/// A [`Collective`] without data, which ends on no member before it has begun on all.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until it is run or started"]
pub struct Barrier<'a>(pub(super) Collective<'a, u8>);

impl Barrier<'_> {
    /// As [`Collective::run`].
    #[inline]
    pub fn run(self, core: &mut Core) -> Result<()> {
        self.0.run_in_place(core, &mut [])
    }

    /// As [`Collective::start`].
    pub fn start(self, core: &mut Core) -> Operation<u8> {
        self.0.start_in_place(core, Vec::new())
    }

    /// As [`Collective::prepare`].
    pub fn prepare(self, core: &mut Core) -> Operation<u8> {
        self.0.prepare_in_place(core, Vec::new())
    }
}
