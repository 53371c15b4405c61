//! The memory of non-blocking operations.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use super::region::{Pinning, Region};
use crate::error::{Error, Result};

/// In the capacity of a buffer that is no vector, beside its first length. No vector has so much.
const ADOPTED: usize = isize::MIN as usize;

/// Bytes that a non-blocking operation takes, and hands back when its request ends.
///
/// It is used like a slice. It comes from a `Vec<u8>`, from [`Core::alloc`](crate::Core::alloc), or
/// from [any other owner of bytes](Buffer::adopt). Use it again: it is registered with an RDMA
/// device only once.
///
/// ```
/// let mut buffer = spinwire::Buffer::from(vec![1, 2, 3]);
/// buffer[0] = 7;
/// assert_eq!(buffer.into_vec(), [7, 2, 3]);
/// ```
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    /// Unless this has `ADOPTED`, the three are a vector that the buffer owns.
    capacity: usize,
    /// It has the owner of adopted bytes. A vector gets one when it is first registered.
    region: ManuallyDrop<Option<Arc<Region>>>,
}

// SAFETY: it owns its bytes as a vector does, or through a region, which is `Send` and `Sync`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only lends its bytes to be read.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// A buffer of `len` zeroes on the heap.
    pub fn zeroed(len: usize) -> Result<Buffer> {
        let zeroes = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len);
        zeroes.map(Buffer::from).map_err(|_| Error::OutOfMemory { bytes: len })
    }

    /// Takes over anything that owns bytes, such as a mapping, without copying them.
    ///
    /// If nobody collects its request, the owner is dropped inside the engine, perhaps on another
    /// thread. So its `Drop` must not wait for a lock that is held while the core is used.
    ///
    /// ```
    /// let mut buffer = spinwire::Buffer::adopt([0_u8; 4]);
    /// buffer[3] = 1;
    /// assert_eq!(buffer.into_owner::<[u8; 4]>().unwrap(), [0, 0, 0, 1]);
    /// ```
    pub fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Buffer {
        Buffer::over(Region::owning(Adopted(owner), |owner| owner.0.as_mut().into()))
    }

    #[inline(always)]
    fn of(bytes: NonNull<[u8]>, capacity: usize, region: Option<Arc<Region>>) -> Buffer {
        Buffer {
            start: bytes.cast(),
            len: bytes.len(),
            capacity,
            region: ManuallyDrop::new(region),
        }
    }

    /// Leaves an empty one, as `mem::take` does, but moves each field by itself. See `drop`.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Buffer {
        let start = std::mem::replace(&mut self.start, NonNull::dangling());
        let bytes = NonNull::slice_from_raw_parts(start, std::mem::take(&mut self.len));
        Buffer::of(bytes, std::mem::take(&mut self.capacity), self.region.take())
    }

    /// Bytes that something else keeps. The engine treats them as it does a blocking operation's.
    ///
    /// # Safety
    ///
    /// They stay, and nothing else writes them, for as long as the buffer. If it is written to,
    /// nothing else reads them either.
    #[inline]
    pub(crate) unsafe fn borrowed(bytes: NonNull<[u8]>) -> Buffer {
        Buffer::of(bytes, ADOPTED | bytes.len(), None)
    }

    #[inline]
    pub(crate) fn is_borrowed(&self) -> bool {
        self.capacity >= ADOPTED && self.region.is_none()
    }

    pub(super) fn over((region, bytes): (Arc<Region>, NonNull<[u8]>)) -> Buffer {
        Buffer::of(bytes, ADOPTED | bytes.len(), Some(region))
    }

    /// `len` bytes at `start`, within a `whole` that `owner` keeps.
    ///
    /// # Safety
    ///
    /// Those bytes are initialised, and the buffer's alone until `owner` is dropped.
    pub(crate) unsafe fn within<T: Any + Send>(
        owner: T,
        whole: NonNull<[u8]>,
        start: usize,
        len: usize,
    ) -> Buffer {
        let mut buffer = Buffer::over(Region::owning(owner, |_| whole));
        (buffer.len, buffer.capacity) = (len, ADOPTED | len);
        // SAFETY: the caller vouches for that place.
        unsafe { buffer.move_to(whole, start) };
        buffer
    }

    /// The most that [`Buffer::resize`] can make of one that is no vector.
    pub(crate) fn first_len(&self) -> usize {
        self.capacity & !ADOPTED
    }

    /// Makes a buffer that came from [`Buffer::within`] stand for other bytes of its whole.
    ///
    /// # Safety
    ///
    /// As there.
    pub(crate) unsafe fn move_to(&mut self, whole: NonNull<[u8]>, start: usize) {
        assert!(start + self.first_len() <= whole.len());
        // SAFETY: that is within the whole.
        self.start = unsafe { whole.cast::<u8>().add(start) };
    }

    #[inline]
    pub(crate) fn is_owned_by<T: Any>(&self) -> bool {
        self.region.as_ref().is_some_and(|region| region.owns::<T>())
    }

    /// Gives back what was adopted, or else the buffer.
    pub fn into_owner<T: Any>(mut self) -> Result<T, Buffer> {
        let is_it = |region: &mut Arc<Region>| region.owns::<Adopted<T>>();
        let Some(region) = self.region.take_if(is_it) else { return Err(self) };
        let owner = Arc::into_inner(region).and_then(Region::into_owner);
        let owner = owner.and_then(|owner| owner.downcast::<Adopted<T>>().ok());
        owner.map(|owner| owner.0).ok_or_else(Buffer::default)
    }

    /// The same bytes as a vector. They are copied only if it was not made from one.
    pub fn into_vec(self) -> Vec<u8> {
        self.try_into_vec().unwrap_or_else(|other| other.to_vec())
    }

    #[inline]
    pub(crate) fn try_into_vec(mut self) -> Result<Vec<u8>, Buffer> {
        if self.capacity >= ADOPTED {
            return Err(self);
        }
        *self.region = None;
        let parts = ManuallyDrop::new(self);
        // SAFETY: these are the parts of a vector, and the buffer is not dropped.
        Ok(unsafe { Vec::from_raw_parts(parts.start.as_ptr(), parts.len, parts.capacity) })
    }

    /// Shortens it to `len` bytes, unless it has no more. It keeps its memory.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Gives it a new length, as after a reply has shortened it. A vector grows with zeroes. Any other
    /// buffer gets its own bytes back, and fails beyond its first length.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len <= self.len || self.capacity.checked_sub(ADOPTED).is_some_and(|first| len <= first) {
            self.len = len;
            return Ok(());
        }
        let fixed =
            Error::invalid("a buffer that is no vector cannot grow beyond its first length");
        let mut bytes = self.take().try_into_vec().map_err(|own| *self = own).or(Err(fixed))?;
        let grown = bytes.try_reserve_exact(len - bytes.len()).map(|()| bytes.resize(len, 0));
        *self = bytes.into();
        grown.or(Err(Error::OutOfMemory { bytes: len }))
    }

    /// Says how long it stays registered.
    pub fn set_pinning(&mut self, pinning: Pinning) {
        self.region().set_pinning(pinning);
    }

    pub(crate) fn region(&mut self) -> &Arc<Region> {
        let region = self.region.take().unwrap_or_else(|| Region::of(self));
        self.region.insert(region)
    }

    /// A second buffer over a part of adopted bytes.
    ///
    /// # Safety
    ///
    /// Neither may be written to from now on.
    pub(super) unsafe fn alias(&self, part: Range<usize>) -> Option<Buffer> {
        let bytes = self.get(part)?.into();
        Some(
            Option::clone(&self.region)
                .map_or_else(Buffer::default, |region| Buffer::over((region, bytes))),
        )
    }

    /// The same bytes, kept by a region. A vector is registered anew.
    pub(super) fn into_adopted(self) -> Buffer {
        let pinning = self.existing_region().map_or_else(Pinning::default, Region::pinning);
        let mut adopted = self.try_into_vec().map_or_else(|adopted| adopted, Buffer::adopt);
        adopted.set_pinning(pinning);
        adopted
    }

    pub(super) fn existing_region(&self) -> Option<&Region> {
        self.region.as_deref()
    }
}

/// Tells an owner that the program gave from those of the engine's own.
struct Adopted<T>(T);

impl Default for Buffer {
    #[inline]
    fn default() -> Buffer {
        Vec::new().into()
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        let mut bytes = ManuallyDrop::new(bytes);
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Buffer::of(NonNull::slice_from_raw_parts(start, bytes.len()), bytes.capacity(), None)
    }
}

impl Drop for Buffer {
    /// Nothing here takes the buffer's address, so the program can keep its fields in registers.
    /// Moving them through the stack in pieces of different widths stalls the processor.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: these are the buffer's parts, which nothing uses after this.
        unsafe { free(self.start, self.capacity, self.region.take()) }
    }
}

/// # Safety
///
/// The parts are those of a buffer that is being dropped.
#[inline(never)]
unsafe fn free(start: NonNull<u8>, capacity: usize, region: Option<Arc<Region>>) {
    drop(region);
    if capacity < ADOPTED {
        // SAFETY: they are then those of a vector, which nothing else owns.
        drop(unsafe { Vec::from_raw_parts(start.as_ptr(), 0, capacity) });
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the vector or the region keeps so many initialised bytes there.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. Only a buffer inside a `SharedBuffer` shares its bytes or may not
        // write them, and that is never lent out to be written.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
