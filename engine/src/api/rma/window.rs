//! A region on each member of a group.

use std::fmt;
use std::ptr::NonNull;

use zerocopy::transmute;

use super::{Key, Region, Remote};
use crate::api::collective::Collective;
use crate::api::core::Core;
use crate::api::forming;
use crate::api::group::Group;
use crate::error::{Error, Result};
use crate::names::{FabricKind, Rights};
use crate::protocol::collective::Kind;
use crate::protocol::rma::Target;
use crate::reduction::Plain;
use crate::wire::rma::Shape;

/// A region with all rights on each member of a group, and every member's access to all of them. The
/// regions may differ in length. No lock or epoch has to be opened first.
///
/// Dropping it revokes this member's region. So end with a [fence](Window::fence), or the others'
/// last operations may fail.
#[doc(alias = "MPI_Win")]
#[must_use = "dropping it revokes this member's region"]
pub struct Window<T> {
    remotes: Vec<Remote<T>>,
    /// Its key is given to nobody but the members' windows.
    region: Region<T>,
    group: Group,
    /// A collective on it has failed, so it is unknown who may have a slice.
    is_broken: bool,
}

impl Group {
    /// A collective that makes a window, with `len` elements of zeroes on this member. Local members
    /// reach those by loads and stores. A forked child must not touch them.
    #[doc(alias = "MPI_Win_allocate")]
    pub fn alloc_window<T: Plain>(&self, core: &mut Core, len: usize) -> Result<Window<T>> {
        let region = core.alloc_region(len, Rights::ALL);
        Window::new(core, self, region)
    }

    /// The same with a vector, which is slower between local members. See [`Core::expose`].
    #[doc(alias = "MPI_Win_create")]
    pub fn window<T: Plain>(&self, core: &mut Core, data: Vec<T>) -> Result<Window<T>> {
        let region = core.expose(data, Rights::ALL);
        Window::new(core, self, region)
    }
}

impl<T: Plain> Window<T> {
    pub(in crate::api) fn new(
        core: &mut Core,
        parent: &Group,
        region: Result<Region<T>>,
    ) -> Result<Window<T>> {
        let group = forming::copy(core, parent, Kind::Window, size_of::<T>() as u32)?;
        let window = region.and_then(|region| {
            let own: [[u64; 2]; 2] = [transmute!(region.key()), region.shape.to_words()];
            let mut all = vec![own; group.size()];
            group.allgather().run(core, &[own], &mut all)?;
            let attach = |(&rank, [key, shape]): (_, [[u64; 2]; 2])| {
                let key: Key = transmute!(key);
                let about = (Target::Rank(rank), key, Shape::from_words(shape));
                Remote::new(core, about, Some((parent.clone(), rank)))
            };
            let mut remotes =
                group.members().iter().zip(all).map(attach).collect::<Result<Vec<_>>>()?;
            // There is no contact with the others before their first use.
            let is_local = |&rank| matches!(core.fabric_to(rank), Some(FabricKind::Shm));
            let local = remotes.iter_mut().zip(group.members()).filter(|it| is_local(it.1));
            Remote::confirm(core, local.map(|it| it.0))?;
            Ok(Window { remotes, region, group: group.clone(), is_broken: false })
        });
        let mut window = window.inspect_err(|error| group.refuse(core.worker_cell(), error))?;
        window.meet(core, Kind::Fence).map(|()| window)
    }

    fn check(&self) -> Result<()> {
        let reason = "a fence or `with_local` on the window has failed; only `into_region` is left";
        if self.is_broken { Err(Error::invalid(reason)) } else { Ok(()) }
    }

    fn meet(&mut self, core: &mut Core, kind: Kind) -> Result<()> {
        Collective::<u8>::new(&self.group, kind).run_in_place(core, &mut [])
    }

    /// Flushes, meets, and leaves the window broken, for the caller to mend.
    fn synchronise(&mut self, core: &mut Core, kind: Kind) -> Result<()> {
        self.check().and(self.group.id_at(core))?;
        self.is_broken = true;
        let flushed = Remote::flush_each(core, &self.remotes);
        flushed.inspect_err(|error| self.group.refuse(core.worker_cell(), error))?;
        self.meet(core, kind)
    }

    /// The region of the member with this index in the group, which may be this one.
    #[inline]
    pub fn at(&self, member: usize) -> Result<&Remote<T>> {
        self.check()?;
        self.remotes.get(member).ok_or_else(|| {
            let details = format_args!("{member}, among {} members", self.remotes.len());
            Error::invalid_with("the group has no member with that index", details)
        })
    }

    /// A collective. Once it returns, every member's earlier operations have been done. It includes a
    /// [flush](Remote::flush) of each member. If it fails, so does every later use of the window.
    #[doc(alias = "MPI_Win_fence")]
    pub fn fence(&mut self, core: &mut Core) -> Result<()> {
        self.synchronise(core, Kind::Fence).map(|()| self.is_broken = false)
    }

    /// A collective that lends each member its own elements, between two fences. Nobody can start an
    /// operation on the window meanwhile, so `work` races with none.
    ///
    /// ```compile_fail
    /// # let mut core = spinwire::Core::open(spinwire::Config::default()).unwrap();
    /// let mut window = core.world().alloc_window::<u64>(&mut core, 1).unwrap();
    /// let kept = window.with_local(&mut core, |own| own);
    /// ```
    pub fn with_local<R>(
        &mut self,
        core: &mut Core,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        self.synchronise(core, Kind::WithLocal)?;
        // SAFETY: only the members' windows have the key. Each has had all its operations done, and is
        // borrowed by this function. It can be used again only after the next barrier has succeeded,
        // which needs this member.
        let value = work(unsafe { self.region.as_ptr().as_mut() });
        self.meet(core, Kind::Fence)?;
        self.is_broken = false;
        Ok(value)
    }

    /// This member's elements, as for [`Region::as_ptr`].
    pub fn as_ptr(&self) -> NonNull<[T]> {
        self.region.as_ptr()
    }

    /// Leaves the window, and keeps this member's region, which stays exposed until it is revoked.
    pub fn into_region(self) -> Region<T> {
        self.region
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("members", &self.remotes.len()).finish_non_exhaustive()
    }
}
