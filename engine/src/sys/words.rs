//! Atomic words, in a file that other processes can find if need be.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::mapping::Mapping;

/// Clones share the words.
pub(crate) struct Words<const N: usize> {
    first: NonNull<[AtomicU64; N]>,
    backing: Arc<Backing<N>>,
}

#[repr(align(128))]
struct Padded<const N: usize>([AtomicU64; N]);

enum Backing<const N: usize> {
    Heap(Box<Padded<N>>),
    File(Mapping, File),
}

// SAFETY: it stands for an `Arc<[AtomicU64; N]>`.
unsafe impl<const N: usize> Send for Words<N> {}
// SAFETY: as for `Send`.
unsafe impl<const N: usize> Sync for Words<N> {}

impl<const N: usize> Words<N> {
    pub fn private() -> Words<N> {
        Words::at(Backing::Heap(Box::new(Padded(std::array::from_fn(|_| AtomicU64::new(0))))))
    }

    /// They are at the start of a `memfd` with this name, which has `len` bytes.
    pub fn in_file(name: &str, len: usize) -> io::Result<Words<N>> {
        let (mapping, file) = Mapping::named(name, len.max(8 * N), None)?;
        Ok(Words::at(Backing::File(mapping, file.into())))
    }

    fn at(backing: Backing<N>) -> Words<N> {
        let backing = Arc::new(backing);
        let first = match &*backing {
            Backing::Heap(words) => NonNull::from(&words.0),
            Backing::File(mapping, _) => mapping.whole().cast(),
        };
        Words { first, backing }
    }

    pub fn file(&self) -> Option<&File> {
        if let Backing::File(_, file) = &*self.backing { Some(file) } else { None }
    }
}

impl<const N: usize> Clone for Words<N> {
    fn clone(&self) -> Words<N> {
        Words { first: self.first, backing: self.backing.clone() }
    }
}

impl<const N: usize> Deref for Words<N> {
    type Target = [AtomicU64; N];

    #[inline]
    fn deref(&self) -> &[AtomicU64; N] {
        // SAFETY: `backing` keeps so many aligned words there, and any bits are valid in them.
        unsafe { self.first.as_ref() }
    }
}
