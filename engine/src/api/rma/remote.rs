//! Another core's region, and the operations on it.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};

use zerocopy::IntoBytes;

use super::running::{run, until};
use super::{Access, Key};
use crate::api::core::Core;
use crate::api::group::Group;
use crate::api::worker_cell::WorkerCell;
use crate::error::{AccessFault, Error, Result};
use crate::names::{Rank, Rights, Tag};
use crate::progress::request::Dropped;
use crate::protocol::rma::{Action, AttachmentId, Order, Target};
use crate::protocol::rpc::PeerId;
use crate::reduction::{Atomic, Change, Op, Plain, Update, bits_of, from_bits};
use crate::wire::rma::Shape;

/// Whose region it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Owner {
    /// A rank of the job, which may be this core.
    Rank(Rank),
    /// A service, a client, or the caller of a call.
    Peer(PeerId),
}

impl From<Rank> for Owner {
    fn from(rank: Rank) -> Owner {
        Owner::Rank(rank)
    }
}

impl From<PeerId> for Owner {
    fn from(peer: PeerId) -> Owner {
        Owner::Peer(peer)
    }
}

/// A region that this core has attached to, taken as elements of `T`. Indices count those.
///
/// An operation that is out of bounds, misaligned or not allowed gives [`Error::Access`], and touches
/// nothing. One whose deadline passes may have been done, in whole or in part.
#[repr(transparent)]
pub struct Remote<T>(Attached, PhantomData<T>);

struct Attached {
    id: AttachmentId,
    bytes: usize,
    /// Where a notification goes, unless the region is a service's or a client's.
    member: Option<(Group, Rank)>,
    worker_cell: Weak<WorkerCell>,
}

/// It allows nothing, until the owner has answered.
const UNKNOWN: Shape = Shape { len: 0, rights: Rights::NONE, skew: 0 };

impl Core {
    /// Attaches to the region that `owner` has exposed under this key. That takes a round trip, so keep
    /// the result. A wrong key gives [`AccessFault::UnknownKey`].
    #[doc(alias = "ucp_ep_rkey_unpack")]
    pub fn attach<T: Plain>(&mut self, owner: impl Into<Owner>, key: Key) -> Result<Remote<T>> {
        let (target, rank) = self.enter(|worker| match owner.into() {
            Owner::Rank(rank) => Ok((Target::Rank(rank), Some(rank))),
            Owner::Peer(id) => match worker.engine.calls.resolve(id) {
                Some(peer) => Ok((Target::Peer(peer), worker.engine.transport.table.member(peer))),
                None => {
                    let (fault, operation) = (AccessFault::Disconnected, "attaching".into());
                    Err(Error::Access { fault, operation, details: None })
                }
            },
        })?;
        let mut remote =
            Remote::new(self, (target, key, UNKNOWN), rank.map(|rank| (self.world(), rank)))?;
        Remote::confirm(self, [&mut remote]).map(|()| remote)
    }

    /// Waits until every one-sided operation of this core's has been done at its target, and reports
    /// the first failure that nothing else has.
    #[doc(alias = "MPI_Win_flush_all")]
    pub fn flush_remotes(&mut self) -> Result<()> {
        self.enter(|worker| {
            let (mut channel, protocols) = worker.engine.split();
            protocols.rma.begin_flush_all(&mut channel);
            until(worker, self.waiting(), |rma, channel| rma.flush_all(channel))
        })
    }
}

impl<T: Plain> Remote<T> {
    pub(super) fn new(
        core: &Core,
        (target, key, shape): (Target, Key, Shape),
        member: Option<(Group, Rank)>,
    ) -> Result<Remote<T>> {
        let id = core.enter(|worker| worker.engine.rma.attach(target, key.name(), shape))?;
        let worker_cell = Rc::downgrade(core.worker_cell());
        Ok(Remote(Attached { id, bytes: shape.len, member, worker_cell }, PhantomData))
    }

    /// Asks for a region, and does not wait. Its length stays 0.
    pub(in crate::api) fn start(core: &Core, owner: Rank, key: Key) -> Result<Remote<T>> {
        Remote::new(core, (Target::Rank(owner), key, UNKNOWN), None)
    }

    /// Asks for the region if need be, and tells whether there is nothing more to wait for.
    pub(in crate::api) fn is_answered(&self, core: &Core) -> bool {
        let Ok(id) = self.id_in(core.worker_cell()) else { return true };
        core.enter(|worker| {
            let (mut channel, protocols) = worker.engine.split();
            protocols.rma.ask(&mut channel, id).is_err() || protocols.rma.answer(id).is_some()
        })
    }

    /// Flushes the cores of these regions, all at once.
    pub(super) fn flush_each(core: &Core, remotes: &[Self]) -> Result<()> {
        core.enter(|worker| {
            let (mut channel, protocols) = worker.engine.split();
            protocols.rma.begin_flush_all(&mut channel);
            let (mut left, mut first) = (remotes, Ok(()));
            until(worker, core.waiting(), |rma, channel| {
                while let [next, rest @ ..] = left {
                    (first, left) = (first.clone().and(rma.flush(channel, next.0.id)?), rest);
                }
                Some(first.clone())
            })
        })
    }

    /// Asks for the regions all at once, and waits for the answers.
    pub(super) fn confirm<'a>(
        core: &Core,
        remotes: impl IntoIterator<Item = &'a mut Self>,
    ) -> Result<()> {
        let remotes = Vec::from_iter(remotes);
        core.enter(|worker| {
            let (mut channel, protocols) = worker.engine.split();
            remotes.iter().try_for_each(|it| protocols.rma.ask(&mut channel, it.0.id).map(drop))?;
            for Remote(attached, _) in remotes {
                attached.bytes = until(worker, core.waiting(), |rma, _| rma.answer(attached.id))?;
            }
            // A local peer's heap has come by another way than its answer.
            if worker.engine.transport.has_silent_readers() {
                worker.handle_events(None);
            }
            Ok(())
        })
    }

    /// The number of whole elements in it.
    pub fn len(&self) -> usize {
        self.0.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same region, taken as elements of another type.
    pub fn cast<U: Plain>(&self) -> &Remote<U> {
        // SAFETY: both are transparent over an `Attached`.
        unsafe { NonNull::from(self).cast().as_ref() }
    }

    #[inline(always)]
    fn id_in(&self, cell: &Rc<WorkerCell>) -> Result<AttachmentId> {
        match std::ptr::eq(self.0.worker_cell.as_ptr(), Rc::as_ptr(cell)) {
            true => Ok(self.0.id),
            false => Err(Error::invalid("the remote region was attached by another core")),
        }
    }

    #[inline(always)]
    pub(in crate::api) fn order(
        &self,
        cell: &Rc<WorkerCell>,
        index: usize,
        action: Action,
    ) -> Result<Order> {
        Ok(Order {
            attachment: self.id_in(cell)?,
            offset: index.saturating_mul(size_of::<T>()),
            action,
            is_confirmed: false,
        })
    }

    /// Writes `data` from `index` on, and returns when `data` may be used again. It is sure to be there
    /// only after a [flush](Remote::flush).
    #[inline]
    #[doc(alias = "MPI_Put")]
    pub fn put(&self, core: &mut Core, index: usize, data: &[T]) -> Result<()> {
        let order = self.order(core.worker_cell(), index, Action::Put)?;
        // SAFETY: the slice is borrowed for the call, and a put only reads it.
        unsafe { run(core.worker_cell(), core.waiting(), order, data.as_bytes().into()) }.map(drop)
    }

    /// Fills `into` from `index` on.
    #[inline]
    #[doc(alias = "MPI_Get")]
    pub fn get(&self, core: &mut Core, index: usize, into: &mut [T]) -> Result<()> {
        let order = self.order(core.worker_cell(), index, Action::Get)?;
        // SAFETY: the slice is this call's alone, and any bytes are a `T`.
        unsafe { run(core.worker_cell(), core.waiting(), order, into.as_mut_bytes().into()) }
            .map(drop)
    }

    /// A put, and then an empty message with this tag to the region's rank. Once that has been received,
    /// this put and all earlier ones to that rank are there. For a [`Window`](super::Window), the message
    /// is in the group that it was made from.
    ///
    /// Services and clients exchange no messages. They flush, and then call or reply.
    pub fn put_notify(&self, core: &mut Core, index: usize, data: &[T], tag: Tag) -> Result<()> {
        let reason = "only a rank can be notified; flush, and then call or reply";
        let (group, rank) = self.0.member.as_ref().ok_or(Error::invalid(reason))?;
        self.put(core, index, data)?;
        core.enter(|worker| {
            let peer = worker.engine.transport.reach(*rank)?;
            match worker.engine.rma.has_sent_all(peer) {
                true => Ok(()),
                false => {
                    until(worker, core.waiting(), |rma, _| rma.has_sent_all(peer).then_some(Ok(())))
                }
            }
        })?;
        group.send(core, *rank, tag, &[0_u8; 0])
    }

    /// Waits until every one-sided operation of this core's on this region's core has been done there.
    /// It reports the first failure among them that nothing else has.
    #[inline]
    #[doc(alias = "MPI_Win_flush")]
    pub fn flush(&self, core: &mut Core) -> Result<()> {
        let id = self.id_in(core.worker_cell())?;
        if core.enter(|worker| worker.engine.rma.try_flush(id)) { Ok(()) } else { flush(core, id) }
    }

    /// Starts a put. Its end says that the vector is back, and a flush that the elements are there.
    #[doc(alias = "MPI_Rput")]
    pub fn iput(&self, core: &mut Core, index: usize, data: Vec<T>) -> Access<T> {
        Access::start(core, self.order(core.worker_cell(), index, Action::Put), data)
    }

    /// Starts a get, which fills the vector.
    #[doc(alias = "MPI_Rget")]
    pub fn iget(&self, core: &mut Core, index: usize, into: Vec<T>) -> Access<T> {
        Access::start(core, self.order(core.worker_cell(), index, Action::Get), into)
    }
}

#[inline(never)]
fn flush(core: &Core, id: AttachmentId) -> Result<()> {
    core.enter(|worker| until(worker, core.waiting(), |rma, channel| rma.flush(channel, id)))
}

pub(in crate::api) const NO_SUCH_ATOMIC: Error =
    Error::invalid("atomics are for numbers of up to 64 bits, and the bitwise ones for integers");

/// Atomics need [`Rights::ATOMIC`]. All on one element are atomic against each other, from whichever
/// cores and transports they come, if they use a type of the same size. Puts and gets are not.
impl<T: Atomic> Remote<T> {
    #[inline(always)]
    fn atomic(&self, core: &Core, index: usize, change: Change, values: [T; 2]) -> Result<Order> {
        let [operand, expected] = values.map(|value| bits_of(value.as_bytes()));
        let update = Update::of::<T>(change).ok_or(NO_SUCH_ATOMIC)?;
        self.order(core.worker_cell(), index, Action::Fetch { update, operand, expected })
    }

    #[inline(always)]
    fn fetch(&self, core: &Core, index: usize, change: Change, values: [T; 2]) -> Result<T> {
        let order = self.atomic(core, index, change, values)?;
        // SAFETY: there are no bytes.
        unsafe { run(core.worker_cell(), core.waiting(), order, NonNull::from(&[][..])) }
            .map(from_bits)
    }

    fn accumulation(&self, core: &Core, index: usize, op: Op) -> Result<Order> {
        let update = Update::of::<T>(Change::Apply(op)).ok_or(NO_SUCH_ATOMIC)?;
        self.order(core.worker_cell(), index, Action::Accumulate(update))
    }

    /// Adds to an element, and returns what it was. Integers wrap.
    #[inline]
    pub fn fetch_add(&self, core: &mut Core, index: usize, value: T) -> Result<T> {
        self.fetch_op(core, index, Op::Sum, value)
    }

    /// Combines an element with `value`, and returns what it was.
    #[inline(always)]
    #[doc(alias = "MPI_Fetch_and_op")]
    pub fn fetch_op(&self, core: &mut Core, index: usize, op: Op, value: T) -> Result<T> {
        self.fetch(core, index, Change::Apply(op), [value; 2])
    }

    /// Replaces an element, and returns what it was.
    #[inline]
    pub fn swap(&self, core: &mut Core, index: usize, value: T) -> Result<T> {
        self.fetch(core, index, Change::Swap, [value; 2])
    }

    /// Replaces an element if it has the bits of `expected`, and returns what it was.
    #[inline]
    #[doc(alias = "MPI_Compare_and_swap")]
    pub fn compare_swap(&self, core: &mut Core, index: usize, expected: T, value: T) -> Result<T> {
        self.fetch(core, index, Change::CompareSwap, [value, expected])
    }

    /// Reads an element that atomics may be changing.
    #[inline]
    pub fn load(&self, core: &mut Core, index: usize) -> Result<T> {
        self.fetch(core, index, Change::Load, [T::new_zeroed(); 2])
    }

    /// Combines the elements from `index` on with `data`, each atomically. Like a put, it is sure to have
    /// been done only after a flush.
    #[doc(alias = "MPI_Accumulate")]
    pub fn accumulate(&self, core: &mut Core, index: usize, op: Op, data: &[T]) -> Result<()> {
        let order = self.accumulation(core, index, op)?;
        // SAFETY: the slice is borrowed for the call, and is only read.
        unsafe { run(core.worker_cell(), core.waiting(), order, data.as_bytes().into()) }.map(drop)
    }

    /// Starts an accumulate, which ends as a started put does.
    #[doc(alias = "MPI_Raccumulate")]
    pub fn iaccumulate(&self, core: &mut Core, index: usize, op: Op, data: Vec<T>) -> Access<T> {
        Access::start(core, self.accumulation(core, index, op), data)
    }

    /// Starts a [`Remote::fetch_add`]. Here and below, its data is the one old element.
    pub fn ifetch_add(&self, core: &mut Core, index: usize, value: T) -> Access<T> {
        self.ifetch_op(core, index, Op::Sum, value)
    }

    /// Starts a [`Remote::fetch_op`].
    pub fn ifetch_op(&self, core: &mut Core, index: usize, op: Op, value: T) -> Access<T> {
        Access::start(core, self.atomic(core, index, Change::Apply(op), [value; 2]), Vec::new())
    }

    /// Starts a [`Remote::swap`].
    pub fn iswap(&self, core: &mut Core, index: usize, value: T) -> Access<T> {
        Access::start(core, self.atomic(core, index, Change::Swap, [value; 2]), Vec::new())
    }

    /// Starts a [`Remote::compare_swap`].
    pub fn icompare_swap(&self, core: &mut Core, index: usize, expected: T, value: T) -> Access<T> {
        Access::start(
            core,
            self.atomic(core, index, Change::CompareSwap, [value, expected]),
            Vec::new(),
        )
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        WorkerCell::release(&self.worker_cell, Dropped::Attachment(self.id));
    }
}

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("bytes", &self.0.bytes).finish_non_exhaustive()
    }
}
