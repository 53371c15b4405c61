//! Memory that a core has exposed, as its program holds it.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::running::until;
use crate::api::core::Core;
use crate::api::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::{Erased, Exposed, OwnHeap, copy_racing};
use crate::names::Rights;
use crate::progress::request::Dropped;
use crate::reduction::Plain;
use crate::wire::rma::{RegionName, Shape};

/// What another core needs to [attach](Core::attach) to a region. It is [`Plain`], so it goes in any
/// message or collective. It is a secret: whoever is in contact with the region's core and has it has
/// the region's rights.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
#[doc(alias = "rkey")]
pub struct Key([u8; Key::LEN]);

impl Key {
    /// The bytes in one.
    pub const LEN: usize = 16;

    /// For a call or a message of bytes.
    pub fn to_bytes(self) -> [u8; Key::LEN] {
        self.0
    }

    /// It fails if they are not [`Key::LEN`] bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Key> {
        let details = format_args!("it has {} bytes, and needs {}", bytes.len(), Key::LEN);
        bytes.try_into().map(Key).map_err(|_| Error::invalid_with("that is no key", details))
    }

    pub(in crate::api) fn of(name: RegionName) -> Key {
        Key((u128::from(name.index) << 64 | u128::from(name.secret)).to_le_bytes())
    }

    pub(in crate::api) fn name(self) -> RegionName {
        let both = u128::from_le_bytes(self.0);
        RegionName { index: u32::try_from(both >> 64).unwrap_or(u32::MAX), secret: both as u64 }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

/// Memory that other cores can reach by its [`Key`], until it is revoked or dropped.
///
/// They may be writing to it at any moment, so it lends no slice before [`Region::revoke`]. Meanwhile
/// its own core copies from and to it, or attaches to it like any other.
///
/// ```
/// use spinwire::rma::{Key, Rights};
/// use spinwire::{Config, Rank, Tag};
///
/// spinwire::run(Config::default().cores(2), |core| {
///     let world = core.world();
///     if core.rank() == Rank(0) {
///         let mut region = core.expose(vec![0.0; 4], Rights::WRITE)?;
///         world.send(core, 1, Tag(0), &[region.key()])?;
///         core.recv(Rank(1), Tag(1), &mut [])?;
///         assert_eq!(region.revoke(core)?, [0.0, 1.5, 2.5, 0.0]);
///         return Ok(());
///     }
///     let mut key = [Key::default()];
///     world.recv(core, 0, Tag(0), &mut key)?;
///     core.attach::<f64>(Rank(0), key[0])?.put_notify(core, 1, &[1.5, 2.5], Tag(1))
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[must_use = "dropping it revokes the region"]
pub struct Region<T> {
    name: RegionName,
    pub(super) shape: Shape,
    memory: Arc<Exposed>,
    worker_cell: Weak<WorkerCell>,
    element: PhantomData<T>,
}

impl Core {
    /// Exposes a vector. Local peers reach it through the kernel, and their atomics need this core's
    /// engine, so prefer [`Core::alloc_region`].
    #[doc(alias = "ucp_mem_map", alias = "fi_mr_reg")]
    pub fn expose<T: Plain>(&mut self, data: Vec<T>, rights: Rights) -> Result<Region<T>> {
        Region::new(self, Exposed::of_vector(Erased::new(data)), rights)
    }

    /// Exposes `len` elements of zeroes on this core's NUMA node, which local peers reach by loads and
    /// stores. A forked child must not touch them.
    pub fn alloc_region<T: Plain>(&mut self, len: usize, rights: Rights) -> Result<Region<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let mapped = (bytes > 0).then(|| OwnHeap::alloc(bytes, self.node()).ok()).flatten();
        match mapped.filter(|buffer| buffer.as_ptr().cast::<T>().is_aligned()) {
            Some(buffer) => Region::new(self, Exposed::of_buffer(buffer), rights),
            None => self
                .expose(T::new_vec_zeroed(len).map_err(|_| Error::OutOfMemory { bytes })?, rights),
        }
    }
}

impl<T: Plain> Region<T> {
    /// The memory holds whole, aligned elements.
    pub(in crate::api) fn new(core: &Core, memory: Exposed, rights: Rights) -> Result<Region<T>> {
        Region::with_secret(core, memory, rights, u64::MAX)
    }

    /// The same, with only these `bits` of secret in its key.
    pub(in crate::api) fn with_secret(
        core: &Core,
        memory: Exposed,
        rights: Rights,
        bits: u64,
    ) -> Result<Region<T>> {
        if size_of::<T>() == 0 {
            return Err(Error::invalid("the elements of a region must have a size"));
        }
        let memory = Arc::new(memory);
        let (name, shape) =
            core.enter(|worker| worker.engine.rma.expose(memory.clone(), rights, bits))?;
        let worker_cell = Rc::downgrade(core.worker_cell());
        Ok(Region { name, shape, memory, worker_cell, element: PhantomData })
    }

    /// What others attach with.
    pub fn key(&self) -> Key {
        Key::of(self.name)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.len / size_of::<T>()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its elements, for a program that itself keeps its uses of them apart from those of other cores.
    pub fn as_ptr(&self) -> NonNull<[T]> {
        NonNull::slice_from_raw_parts(self.memory.bytes.cast(), self.len())
    }

    fn locate(&self, index: usize, count: usize) -> Result<*mut u8> {
        if index > self.len() || count > self.len() - index {
            let details = format_args!("{count} from {index} on, among {}", self.len());
            return Err(Error::invalid_with("the elements are not all in the region", details));
        }
        Ok(self.as_ptr().cast::<T>().as_ptr().wrapping_add(index).cast())
    }

    /// Copies elements out, from `index` on. Those that are being written may be old, new or a mixture.
    pub fn read(&self, index: usize, into: &mut [T]) -> Result<()> {
        let from = self.locate(index, into.len())?;
        // SAFETY: that is within the region, which this keeps, and any bytes are a `T`.
        unsafe { copy_racing(from, into.as_mut_ptr().cast(), size_of_val(into)) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies elements in, from `index` on, whatever rights others have.
    pub fn write(&self, index: usize, data: &[T]) -> Result<()> {
        let to = self.locate(index, data.len())?;
        fence(Ordering::Release);
        // SAFETY: that is within the region, which this keeps, and which lends a slice only through
        // `&mut self`.
        unsafe { copy_racing(data.as_ptr().cast(), to, size_of_val(data)) };
        Ok(())
    }

    /// Takes the memory back. From the return on, nobody else can reach it, and their operations fail
    /// with [`AccessFault::UnknownKey`](super::AccessFault::UnknownKey).
    ///
    /// It waits to hear from each peer that has attached and reaches the memory directly. If a deadline
    /// passes first, the revoke goes on, and this can be called again.
    pub fn revoke(&mut self, core: &mut Core) -> Result<&mut [T]> {
        if Arc::get_mut(&mut self.memory).is_none() {
            if !std::ptr::eq(self.worker_cell.as_ptr(), Rc::as_ptr(core.worker_cell())) {
                return Err(Error::invalid("the region belongs to another core"));
            }
            core.enter(|worker| {
                until(worker, core.waiting(), |rma, channel| {
                    rma.revoke(channel, self.name);
                    rma.has_released(self.name).then_some(Ok(()))
                })
            })?;
        }
        let reason = "a local peer that was cut off may still be writing to the region; use `read`";
        Arc::get_mut(&mut self.memory).ok_or(Error::invalid(reason))?;
        // SAFETY: the engine keeps its share of the memory for as long as anyone else can reach it.
        Ok(unsafe { self.as_ptr().as_mut() })
    }

    /// [Revokes](Region::revoke) it, and gives the vector back. Elements that were in none are copied.
    pub fn into_vec(mut self, core: &mut Core) -> Result<Vec<T>> {
        self.revoke(core)?;
        if let Some(vector) = Arc::get_mut(&mut self.memory).and_then(Exposed::take_vector) {
            return Ok(vector);
        }
        let (mut copy, bytes) = (Vec::new(), self.shape.len);
        copy.try_reserve_exact(self.len()).map_err(|_| Error::OutOfMemory { bytes })?;
        copy.extend_from_slice(self.revoke(core)?);
        Ok(copy)
    }
}

impl<T> Drop for Region<T> {
    fn drop(&mut self) {
        WorkerCell::release(&self.worker_cell, Dropped::Region(self.name));
    }
}

impl<T> fmt::Debug for Region<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { len, rights, .. } = self.shape;
        f.debug_struct("Region")
            .field("bytes", &len)
            .field("rights", &rights)
            .finish_non_exhaustive()
    }
}
