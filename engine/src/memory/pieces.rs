//! The memory that a request sends from or receives into: a list of pieces, used front to back.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::place::StridedBytes;
use super::{Buffer, Region, Store, Stored, addresses, copy};
use crate::sys::mapping::is_resident;

/// A place in a list of pieces.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    part: usize,
    offset: usize,
}

impl Cursor {
    /// So far into memory that is one piece.
    pub fn at(offset: usize) -> Cursor {
        Cursor { part: 0, offset }
    }

    /// Moves on within memory that is one piece, and returns where it was.
    fn pass(&mut self, len: usize) -> usize {
        self.offset += len;
        self.offset - len
    }

    /// Fills `out` from `parts`, which have that much left.
    #[inline]
    pub fn gather(&mut self, parts: &[impl AsRef<[u8]>], mut out: &mut [u8]) {
        while let Some(part) = parts.get(self.part) {
            let part = &part.as_ref()[self.offset..];
            if let Some(enough) = part.get(..out.len()) {
                self.offset += out.len();
                return copy(out, enough);
            }
            let (piece, rest) = out.split_at_mut(part.len());
            piece.copy_from_slice(part);
            (out, *self) = (rest, Cursor { part: self.part + 1, offset: 0 });
        }
    }

    /// Writes as much of `bytes` as `parts` have room for.
    #[inline]
    fn scatter(&mut self, parts: &mut [impl AsMut<[u8]>], mut bytes: &[u8]) {
        while let Some(part) = parts.get_mut(self.part) {
            let part = &mut part.as_mut()[self.offset..];
            if let Some(enough) = part.get_mut(..bytes.len()) {
                self.offset += bytes.len();
                return copy(enough, bytes);
            }
            let (piece, rest) = bytes.split_at(part.len());
            part.copy_from_slice(piece);
            (bytes, *self) = (rest, Cursor { part: self.part + 1, offset: 0 });
        }
    }
}

fn total_len(parts: &[impl AsRef<[u8]>]) -> Option<usize> {
    parts.iter().try_fold(0_usize, |sum, part| sum.checked_add(part.as_ref().len()))
}

/// Grows a vector for `len` more bytes, all of which are about to be written.
#[inline(never)]
fn make_room(bytes: &mut Vec<u8>, len: usize) -> bool {
    let has_room = bytes.try_reserve_exact(len).is_ok();
    if has_room {
        crate::sys::mapping::prefer_huge_pages(bytes.spare_capacity_mut());
    }
    has_room
}

/// A list of slices that an operation has borrowed.
pub struct Slices {
    pub(super) list: NonNull<[NonNull<[u8]>]>,
    pub(super) is_writable: bool,
}

// SAFETY: it stands for a `&[&[u8]]` or a `&mut [&mut [u8]]`.
unsafe impl Send for Slices {}

impl Slices {
    fn get(&self) -> &[&[u8]] {
        // SAFETY: references have the layout of pointers, and its maker vouches for these.
        unsafe { &*(self.list.as_ptr() as *const [&[u8]]) }
    }

    fn get_mut(&mut self) -> &mut [&mut [u8]] {
        if self.is_writable {
            // SAFETY: as for `get`. A writable list was made from exclusive references.
            unsafe { &mut *(self.list.as_ptr() as *mut [&mut [u8]]) }
        } else {
            &mut []
        }
    }
}

/// It is `pub` only to appear in a sealed trait.
#[derive(Default)]
pub enum Memory {
    /// No bytes.
    #[default]
    Empty,
    /// One buffer, which may be borrowed.
    One(Buffer),
    /// A gather or scatter list.
    List(Vec<Buffer>),
    /// The same, borrowed.
    Slices(Slices),
    /// Borrowed runs with gaps.
    Strided(Box<StridedBytes>),
    /// A vector, which a receive extends.
    Vector(Vec<u8>),
    /// The engine's copy of a send whose operation has returned.
    Stored(Stored),
}

impl Memory {
    /// The memory of a blocking send.
    ///
    /// # Safety
    ///
    /// It is used only while the list and its slices are borrowed, and only for a send.
    pub(crate) unsafe fn borrow(parts: &[&[u8]]) -> Memory {
        match parts {
            // SAFETY: the caller has promised that the bytes stay, and are only read.
            [only] => Memory::One(unsafe { Buffer::borrowed(NonNull::from(*only)) }),
            _ => Memory::slices(NonNull::from(parts).cast(), parts.len(), false),
        }
    }

    /// The memory of a blocking receive.
    ///
    /// # Safety
    ///
    /// It is used only while the list and its slices are borrowed, and nothing else uses them.
    pub(crate) unsafe fn borrow_mut(parts: &mut [&mut [u8]]) -> Memory {
        match (parts.len(), parts) {
            // SAFETY: the caller has promised that the bytes stay, and are the buffer's alone.
            (_, [only]) => Memory::One(unsafe { Buffer::borrowed(NonNull::from(&mut **only)) }),
            (len, parts) => Memory::slices(NonNull::from(parts).cast(), len, true),
        }
    }

    fn slices(first: NonNull<NonNull<[u8]>>, len: usize, is_writable: bool) -> Memory {
        Memory::Slices(Slices { list: NonNull::slice_from_raw_parts(first, len), is_writable })
    }

    /// The length of a send. `None` if that is too large to express.
    pub(crate) fn len(&self) -> Option<usize> {
        match self {
            Memory::Empty => Some(0),
            Memory::One(buffer) => Some(buffer.len()),
            Memory::List(buffers) => total_len(buffers),
            Memory::Slices(slices) => total_len(slices.get()),
            Memory::Strided(runs) => Some(runs.len()),
            Memory::Vector(bytes) => Some(bytes.len()),
            Memory::Stored(stored) => Some(stored.len()),
        }
    }

    /// The most that a receive takes.
    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        match self {
            Memory::One(buffer) => buffer.len(),
            Memory::Vector(_) => usize::MAX,
            _ => self.len().unwrap_or(usize::MAX),
        }
    }

    /// Whether the program has it back when the request ends, whatever the engine does.
    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self, Memory::Slices(_) | Memory::Strided(_))
            || matches!(self, Memory::One(buffer) if buffer.is_borrowed())
    }

    /// The bytes of a send, if they are in one piece of the program's.
    #[inline]
    pub(crate) fn contiguous(&self) -> Option<&[u8]> {
        match self {
            Memory::One(buffer) => Some(buffer),
            Memory::Vector(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The addresses of the first `len` bytes, which a device may be given, if they are in one piece.
    /// Those of a vector may lie in its spare capacity. A buffer that the engine owns has a region.
    pub(crate) fn addresses(&mut self, len: usize) -> Option<(Range<usize>, Option<&Arc<Region>>)> {
        let (start, region) = match self {
            Memory::One(buffer) if len <= buffer.len() => {
                (addresses(buffer).start, (!buffer.is_borrowed()).then(|| buffer.region()))
            }
            Memory::Vector(bytes) if len <= bytes.capacity() => {
                (bytes.as_mut_ptr().expose_provenance(), None)
            }
            _ => return None,
        };
        Some((start..start + len, region))
    }

    /// Notes that a device has written the first `len` bytes of a receive.
    ///
    /// # Safety
    ///
    /// It has, at the [addresses](Memory::addresses) that it was given.
    pub(crate) unsafe fn assume_written(&mut self, len: usize) -> Cursor {
        if let Memory::Vector(bytes) = self {
            // SAFETY: the caller vouches for that.
            unsafe { bytes.set_len(len) };
        }
        Cursor::at(len)
    }

    /// The buffer, if it is one.
    #[inline(always)]
    pub(crate) fn buffer(&mut self) -> Option<&mut Buffer> {
        if let Memory::One(buffer) = self { Some(buffer) } else { None }
    }

    /// Fills `out` with the next bytes of a send. `store` has those that are stored.
    #[inline]
    pub(crate) fn read(&self, cursor: &mut Cursor, store: &Store, out: &mut [u8]) {
        match self {
            Memory::Empty => {}
            Memory::One(buffer) => cursor.gather(std::slice::from_ref(buffer), out),
            Memory::List(buffers) => cursor.gather(buffers, out),
            Memory::Slices(slices) => cursor.gather(slices.get(), out),
            Memory::Strided(runs) => runs.read(cursor.pass(out.len()), out),
            Memory::Vector(bytes) => cursor.gather(std::slice::from_ref(bytes), out),
            Memory::Stored(stored) => store.read(stored, cursor.pass(out.len()), out),
        }
    }

    /// Passes on each piece of the program's memory.
    pub(crate) fn for_each_piece(&self, mut take: impl FnMut(&[u8])) {
        match self {
            Memory::Empty | Memory::Stored(_) => {}
            Memory::One(buffer) => take(buffer),
            Memory::List(buffers) => buffers.iter().for_each(|buffer| take(buffer)),
            Memory::Slices(slices) => slices.get().iter().for_each(|slice| take(slice)),
            Memory::Strided(runs) => runs.for_each_run(take),
            Memory::Vector(bytes) => take(bytes),
        }
    }

    /// Makes a receive ready for `len` bytes. `None` if there is no memory for them.
    #[inline]
    pub(crate) fn prepare(&mut self, len: usize) -> Option<()> {
        match self {
            Memory::Vector(bytes) if bytes.capacity() - bytes.len() < len => {
                make_room(bytes, len).then_some(())
            }
            _ => Some(()),
        }
    }

    /// Whether a receive's memory is in one piece, and has been touched at this offset. It takes a system call.
    pub(crate) fn is_resident_at(&self, offset: usize) -> bool {
        match self {
            Memory::One(buffer) => is_resident(buffer.as_ptr().addr() + offset),
            Memory::Vector(bytes) => is_resident(bytes.as_ptr().addr() + offset),
            _ => false,
        }
    }

    /// Takes the next bytes of a receive, and drops what does not fit.
    #[inline]
    pub(crate) fn write(&mut self, cursor: &mut Cursor, bytes: &[u8]) {
        match self {
            Memory::Empty | Memory::Stored(_) => {}
            Memory::One(buffer) => cursor.scatter(std::slice::from_mut(buffer), bytes),
            Memory::List(buffers) => cursor.scatter(buffers, bytes),
            Memory::Slices(slices) => cursor.scatter(slices.get_mut(), bytes),
            Memory::Strided(runs) => runs.write(cursor.pass(bytes.len()), bytes),
            Memory::Vector(so_far) => so_far.extend_from_slice(bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn take_buffer(&mut self) -> Buffer {
        while !matches!(self, Memory::One(_)) {
            self.make_buffer();
        }
        // One store leaves it owning nothing, where an empty buffer would take four.
        match &mut *ManuallyDrop::new(std::mem::take(self)) {
            Memory::One(buffer) => buffer.take(),
            _ => Buffer::default(),
        }
    }

    #[cold]
    fn make_buffer(&mut self) {
        *self = Memory::One(std::mem::take(self).into_vector().into());
    }

    /// A buffer, as a vector if it was made from one.
    pub(crate) fn of(buffer: Buffer) -> Memory {
        buffer.try_into_vec().map_or_else(Memory::One, Memory::Vector)
    }

    /// Empty unless it is a vector.
    pub(crate) fn into_vector(self) -> Vec<u8> {
        if let Memory::Vector(bytes) = self { bytes } else { Vec::new() }
    }
}
