//! Groups, as the program holds them.

use std::fmt;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::collective::{Barrier, Collective};
use super::core::Core;
use super::forming;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Reserve;
use crate::names::Rank;
use crate::progress::request::Dropped;
use crate::protocol::collective::{GroupId, Kind, Layout};
use crate::reduction::{Operator, Plain};

/// Ranks that exchange typed messages and run collectives together, as one member holds them. It is
/// what MPI calls a communicator. [`Core::world`] is the first.
///
/// A message fits only receives in its own group, and those of the world are the same as a
/// [`Core`]'s. Its other end is a [`Member`](crate::Member), as a rule by its index in the group.
///
/// Every member must make the same collectives in the same order; if not, they get
/// [`Error::Mismatch`]. Those of one group touch no other group's, and no tagged message. Blocks
/// and counts are in the order of [`Group::members`]. A [`Rank`], such as a root, is always the
/// job's.
///
/// The methods that return a [`Collective`] only describe one. Below, `n` is the group's size.
///
/// ```
/// use spinwire::{Config, Op};
///
/// let sums = spinwire::run(Config::default().cores(4), |core| {
///     let rank = core.rank().0;
///     let half = core.world().split(core, u64::from(rank % 2), 0)?;
///     let mut sum = [rank];
///     half.allreduce(Op::Sum).run_in_place(core, &mut sum).map(|()| sum[0])
/// })?;
/// assert_eq!(sums, [2, 4, 2, 4]);
/// # Ok::<(), spinwire::Error>(())
/// ```
///
/// Clones are the same group. When the last is dropped, and all that has been started or prepared in
/// it, this rank has left the group. Messages that it has not received there are dropped.
#[derive(Clone)]
#[doc(alias = "communicator", alias = "MPI_Comm")]
pub struct Group(Rc<Membership>);

struct Membership {
    id: GroupId,
    layout: Arc<Layout>,
    me: usize,
    worker_cell: Weak<WorkerCell>,
}

impl Group {
    pub(super) fn new(
        id: GroupId,
        layout: Arc<Layout>,
        me: usize,
        worker_cell: &Rc<WorkerCell>,
    ) -> Group {
        Group(Rc::new(Membership { id, layout, me, worker_cell: Rc::downgrade(worker_cell) }))
    }

    #[inline]
    pub(super) fn id_at(&self, core: &Core) -> Result<GroupId> {
        self.id_in(core.worker_cell())
    }

    #[inline]
    pub(super) fn id_in(&self, worker_cell: &Rc<WorkerCell>) -> Result<GroupId> {
        match std::ptr::eq(self.0.worker_cell.as_ptr(), Rc::as_ptr(worker_cell)) {
            true => Ok(self.0.id),
            false => Err(Error::invalid("the group belongs to another core")),
        }
    }

    #[inline]
    pub(super) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(super) fn release(&self, dropped: Dropped) {
        WorkerCell::release(&self.0.worker_cell, dropped);
    }

    /// This core cannot make the group's next collective, and the others must not wait for it.
    #[cold]
    pub(super) fn refuse(&self, worker_cell: &Rc<WorkerCell>, error: &Error) {
        let Ok(id) = self.id_in(worker_cell) else { return };
        worker_cell.enter(|worker| {
            let (mut channel, protocols) = worker.engine.split();
            protocols.collectives.refuse(id, error, &mut channel);
            worker.settle();
        });
    }

    /// This core's place among the members.
    #[inline]
    pub fn index(&self) -> usize {
        self.0.me
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.0.layout.size()
    }

    /// The members, in the group's order.
    #[inline]
    pub fn members(&self) -> &[Rank] {
        &self.0.layout.ranks
    }

    /// The index of the member that has this rank in the job.
    #[inline]
    pub fn index_of(&self, rank: Rank) -> Option<usize> {
        self.0.layout.find(rank)
    }

    /// No member gets past it until all have reached it.
    #[inline]
    pub fn barrier(&self) -> Barrier<'_> {
        Barrier(Collective::new(self, Kind::Barrier))
    }

    /// Every output becomes the root's input. Other inputs are ignored.
    #[inline]
    pub fn broadcast<T: Plain>(&self, root: Rank) -> Collective<'_, T> {
        Collective::new(self, Kind::Broadcast).root(root)
    }

    /// The root's output becomes all inputs, combined element by element. Other outputs are left
    /// alone.
    #[inline]
    pub fn reduce<'a, T: Plain>(
        &'a self,
        op: impl Operator<'a, T>,
        root: Rank,
    ) -> Collective<'a, T> {
        Collective::new(self, Kind::Reduce).method(op.method()).root(root)
    }

    /// Every output becomes all inputs, combined element by element, with the same bits on each.
    #[inline]
    pub fn allreduce<'a, T: Plain>(&'a self, op: impl Operator<'a, T>) -> Collective<'a, T> {
        Collective::new(self, Kind::Allreduce).method(op.method())
    }

    /// The root's output, of `n` blocks, gets each member's input. Other outputs are left alone.
    ///
    /// In place, the root has all `n` blocks, with its own filled in, and the others have one.
    #[inline]
    pub fn gather<T: Plain>(&self, root: Rank) -> Collective<'_, T> {
        Collective::new(self, Kind::Gather).root(root)
    }

    /// [`Group::gather`] with a count for each member, which matter only at the root. Here and in
    /// every such collective, the blocks follow each other without gaps, unless it is given
    /// [displacements](Collective::output_displacements).
    pub fn gatherv<'a, T: Plain>(&'a self, root: Rank, counts: &'a [usize]) -> Collective<'a, T> {
        self.gather(root).counts(counts, &[])
    }

    /// Each member's output becomes its one of the `n` blocks in the root's input. Other inputs are
    /// ignored.
    ///
    /// In place, the root has all `n` blocks, which stay as they are, and the others have one.
    #[inline]
    pub fn scatter<T: Plain>(&self, root: Rank) -> Collective<'_, T> {
        Collective::new(self, Kind::Scatter).root(root)
    }

    /// [`Group::scatter`] with a count for each member, which matter only at the root. Any other
    /// member that gives them may have a longer output than its count.
    pub fn scatterv<'a, T: Plain>(&'a self, root: Rank, counts: &'a [usize]) -> Collective<'a, T> {
        self.scatter(root).counts(counts, &[])
    }

    /// Every output, of `n` blocks, gets each member's input.
    ///
    /// In place, a member has all `n` blocks, with its own filled in.
    #[inline]
    pub fn allgather<T: Plain>(&self) -> Collective<'_, T> {
        Collective::new(self, Kind::Allgather)
    }

    /// [`Group::allgather`] with a count for each member.
    pub fn allgatherv<'a, T: Plain>(&'a self, counts: &'a [usize]) -> Collective<'a, T> {
        self.allgather().counts(counts, &[])
    }

    /// Inputs and outputs have `n` blocks. Member `i`'s block `j` becomes member `j`'s block `i`.
    #[inline]
    pub fn alltoall<T: Plain>(&self) -> Collective<'_, T> {
        Collective::new(self, Kind::Alltoall)
    }

    /// [`Group::alltoall`] with the counts that this member sends to each, and receives from each.
    pub fn alltoallv<'a, T: Plain>(
        &'a self,
        sent: &'a [usize],
        received: &'a [usize],
    ) -> Collective<'a, T> {
        self.alltoall().counts(sent, received)
    }

    /// A blocking [`Group::alltoallv`] that exchanges the counts itself. `output` is resized to hold
    /// what this member gets, and `received` to hold the count from each.
    ///
    /// ```
    /// use spinwire::Config;
    ///
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     let (world, mut keys, mut counts) = (core.world(), Vec::new(), Vec::new());
    ///     world.alltoallv_into(core, (&[1, 2, 3], &[2, 1]), (&mut keys, &mut counts))?;
    ///     assert_eq!(keys, [&[1, 2, 1, 2][..], &[3, 3]][world.index()]);
    ///     Ok::<_, spinwire::Error>(())
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn alltoallv_into<T: Plain>(
        &self,
        core: &mut Core,
        (input, sent): (&[T], &[usize]),
        (output, received): (&mut Vec<T>, &mut Vec<usize>),
    ) -> Result<()> {
        fn resize<T: Plain>(vector: &mut Vec<T>, len: usize) -> Result<()> {
            vector.truncate(len);
            vector.reserve_total(len)?;
            vector.resize(len, T::new_zeroed());
            Ok(())
        }
        let size = self.size();
        let checked = match sent.len() {
            len if len == size => resize(received, size),
            len => Err(Error::invalid_with(
                "a list has the wrong length",
                format_args!("the input of alltoallv has {size} blocks, but {len} counts"),
            )),
        };
        checked.inspect_err(|error| self.refuse(core.worker_cell(), error))?;
        self.alltoall().run(core, sent, received)?;
        let total = received.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        resize(output, total).inspect_err(|error| self.refuse(core.worker_cell(), error))?;
        self.alltoallv(sent, received).run(core, input, output)
    }

    /// Inputs have `n` blocks. Member `i`'s output becomes everyone's block `i`, combined.
    ///
    /// In place, the result replaces block `i`, and the others stay as they are.
    #[inline]
    pub fn reduce_scatter<'a, T: Plain>(&'a self, op: impl Operator<'a, T>) -> Collective<'a, T> {
        Collective::new(self, Kind::ReduceScatter).method(op.method())
    }

    /// [`Group::reduce_scatter`] with a count for each member.
    pub fn reduce_scatterv<'a, T: Plain>(
        &'a self,
        op: impl Operator<'a, T>,
        counts: &'a [usize],
    ) -> Collective<'a, T> {
        self.reduce_scatter(op).counts(counts, &[])
    }

    /// Member `i`'s output becomes the inputs of members 0 to `i`, combined.
    #[inline]
    pub fn scan<'a, T: Plain>(&'a self, op: impl Operator<'a, T>) -> Collective<'a, T> {
        Collective::new(self, Kind::Scan).method(op.method())
    }

    /// [`Group::scan`] without the member's own input. Member 0's output is left alone.
    #[inline]
    pub fn exclusive_scan<'a, T: Plain>(&'a self, op: impl Operator<'a, T>) -> Collective<'a, T> {
        Collective::new(self, Kind::ExclusiveScan).method(op.method())
    }

    /// A blocking collective that makes a new group of the same members. A library does that to keep
    /// its messages and collectives apart from its caller's.
    #[doc(alias = "MPI_Comm_dup")]
    pub fn dup(&self, core: &mut Core) -> Result<Group> {
        forming::copy(core, self, Kind::Dup, 0)
    }

    /// A blocking collective that puts the members with each `colour` into a new group. They are
    /// in order of `key`, and where that is equal as they are here.
    pub fn split(&self, core: &mut Core, colour: u64, key: i64) -> Result<Group> {
        forming::split(core, self, colour, key)
    }

    /// A blocking collective that makes a new group of the listed members of this one, in that
    /// order. Every member calls it with the same list, and those not in it get `None`.
    pub fn subgroup(&self, core: &mut Core, members: &[Rank]) -> Result<Option<Group>> {
        forming::subgroup(core, self, members)
    }

    /// Fails the group's pending and later collectives on every member, with [`Error::Revoked`].
    /// A member's death and any failed collective do that by themselves.
    pub fn revoke(&self, core: &mut Core) -> Result<()> {
        let id = self.id_at(core)?;
        core.enter(|worker| {
            let (mut channel, protocols) = worker.engine.split();
            protocols.collectives.revoke(id, &mut channel);
            worker.settle();
        });
        Ok(())
    }

    /// Runs `body`, in which every wait ends with this group's error once it is revoked, as it
    /// would at a deadline. So a rank that waits for a message, or in another group, also finds its
    /// way to [`Group::shrink`]. A member that merely leaves does not set this off.
    pub fn watch<T, E: From<Error>>(
        &self,
        core: &mut Core,
        body: impl FnOnce(&mut Core) -> Result<T, E>,
    ) -> Result<T, E> {
        struct Unwatch<'a>(&'a mut Core);
        impl Drop for Unwatch<'_> {
            fn drop(&mut self) {
                self.0.enter(|worker| _ = worker.engine.collectives.watched.pop());
            }
        }
        let id = self.id_at(core)?;
        core.enter(|worker| worker.engine.collectives.watched.push(id));
        body(Unwatch(core).0)
    }

    /// Makes a new group of the members that remain, in their old order, and revokes this one.
    ///
    /// It waits until each member has called it, died, closed or dropped the group. All that return
    /// get the same members, even if more die meanwhile. One that dies late may be among them: the
    /// new group is then revoked, and can be shrunk in turn. If a deadline passes, the agreement
    /// goes on, and calling again waits for the same one.
    ///
    /// ```
    /// use spinwire::{Config, Error, Rank};
    ///
    /// spinwire::run(Config::default().cores(3), |core| {
    ///     let mut group = core.world();
    ///     if core.rank() != Rank(1) {
    ///         while let Err(Error::Revoked { .. }) = group.barrier().run(core) {
    ///             group = group.shrink(core)?;
    ///         }
    ///         assert_eq!(group.members(), [Rank(0), Rank(2)]);
    ///     }
    ///     Ok::<_, Error>(())
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn shrink(&self, core: &mut Core) -> Result<Group> {
        forming::shrink(core, self)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        WorkerCell::release(&self.worker_cell, Dropped::Group(self.id));
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut group = f.debug_struct("Group");
        group.field("index", &self.index()).field("size", &self.size()).finish_non_exhaustive()
    }
}
