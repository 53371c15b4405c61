//! Memory that other cores and devices may read and write at any moment.
//!
//! No reference is made to it while they can. It is reached by atomics, or by a copy that the compiler
//! cannot see into, and so takes for what another process or a device does.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::{FromBytes, IntoBytes};

use super::{Buffer, Erased};

/// It is shared between the program's handle and the engine. Whoever has it alone may treat it as
/// ordinary memory again.
pub(crate) struct Exposed {
    pub bytes: NonNull<[u8]>,
    owner: Result<Erased, Buffer>,
}

// SAFETY: its owner is `Send`, and is reached only through `&mut self`.
unsafe impl Send for Exposed {}
// SAFETY: a shared one gives only an address.
unsafe impl Sync for Exposed {}

impl Exposed {
    pub fn of_vector(vector: Erased) -> Exposed {
        let bytes = NonNull::new(vector.bytes()).unwrap_or(NonNull::from(&mut [][..]));
        Exposed { bytes, owner: Ok(vector) }
    }

    pub fn of_buffer(mut buffer: Buffer) -> Exposed {
        Exposed { bytes: NonNull::from(&mut *buffer), owner: Err(buffer) }
    }

    /// The vector that it was made from, if it was.
    pub fn take_vector<T: FromBytes + IntoBytes + Send + 'static>(&mut self) -> Option<Vec<T>> {
        let vector = self.owner.as_mut().ok()?.take()?;
        self.bytes = NonNull::slice_from_raw_parts(self.bytes.cast(), 0);
        Some(vector)
    }
}

/// Copies bytes that others may be using. One aligned word is copied whole.
///
/// # Safety
///
/// Both ranges are mapped, and `to` may be written. Any bytes are valid there.
#[inline(always)]
pub(crate) unsafe fn copy_racing(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the ranges, and the words are aligned.
    unsafe {
        if len == size_of::<u64>() && (from.addr() | to.addr()).is_multiple_of(len) {
            let word = (*from.cast::<AtomicU64>()).load(Relaxed);
            return AtomicU64::from_ptr(to.cast()).store(word, Relaxed);
        }
        let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
        std::hint::black_box(memmove)(to.cast(), from.cast(), len);
    }
}
