//! Bytes that many sends read at once.

use std::fmt;
use std::ops::{Bound, Deref, RangeBounds};
use std::sync::Arc;

use super::buffer::Buffer;
use super::region::{Pinning, Region};

/// Bytes that no longer change, to be sent to many peers at once. Clones and slices share them, and
/// one registration.
///
/// ```
/// use spinwire::{Config, Rank, SharedBuffer, Tag};
///
/// let table = SharedBuffer::from(vec![7; 100_000]);
/// spinwire::run(Config::default().cores(3), |core| {
///     if core.rank() == Rank(0) {
///         let sends = [1, 2].map(|to| core.isend(Rank(to), Tag(0), table.clone()));
///         return sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop));
///     }
///     core.recv_alloc(Rank(0), Tag(0)).map(|(_, copy)| assert_eq!(*copy, *table))
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Default)]
pub struct SharedBuffer(Buffer);

impl SharedBuffer {
    /// Takes over anything that keeps bytes, such as a read-only mapping, without copying them.
    /// It is dropped as for [`Buffer::adopt`].
    pub fn adopt<T: AsRef<[u8]> + Send + 'static>(owner: T) -> SharedBuffer {
        SharedBuffer(Buffer::over(Region::owning(owner, |owner| (*owner).as_ref().into())))
    }

    /// A part of it. `None` if the range does not lie within it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<SharedBuffer> {
        let start = match range.start_bound() {
            Bound::Unbounded => 0,
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.checked_add(1)?,
        };
        let len = self.get((range.start_bound().cloned(), range.end_bound().cloned()))?.len();
        // SAFETY: the buffer inside a shared one is never written.
        unsafe { self.0.alias(start..start + len) }.map(SharedBuffer)
    }

    /// Says how long it stays registered, for its clones and slices too.
    pub fn set_pinning(&self, pinning: Pinning) {
        self.0.existing_region().into_iter().for_each(|region| region.set_pinning(pinning));
    }

    /// For a send or a reply, which only reads it, and hands it to nobody but [`Self::rewrap`].
    pub(crate) fn unwrap_to_read(self) -> Buffer {
        self.0
    }

    pub(crate) fn rewrap(buffer: Buffer) -> SharedBuffer {
        SharedBuffer(buffer)
    }
}

impl Clone for SharedBuffer {
    fn clone(&self) -> SharedBuffer {
        self.slice(..).unwrap_or_default()
    }
}

impl From<Buffer> for SharedBuffer {
    fn from(buffer: Buffer) -> SharedBuffer {
        SharedBuffer(buffer.into_adopted())
    }
}

impl From<Vec<u8>> for SharedBuffer {
    fn from(bytes: Vec<u8>) -> SharedBuffer {
        SharedBuffer::adopt(bytes)
    }
}

impl From<Arc<[u8]>> for SharedBuffer {
    fn from(bytes: Arc<[u8]>) -> SharedBuffer {
        SharedBuffer::adopt(bytes)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuffer({} bytes)", self.len())
    }
}
