//! The memory that a request sends from or receives into, always front to back.
//!
//! A blocking call's slices are never stored. The call lends them to each turn of the loop as a
//! [`Lent`], and its request keeps only its place in them, so nothing can outlive the call. Where a
//! device or a neighbour has been told their address, the call stays until that is taken back.

use std::any::Any;
use std::mem::ManuallyDrop;

use crate::memory::{Buffer, Store, Stored, copy};

/// What the call that is running lends to its turns.
pub(crate) enum Lent<'a, 'b> {
    Nothing,
    Source(&'a [&'b [u8]]),
    Target(&'a mut [&'b mut [u8]]),
    /// A collective's input and output.
    Both(&'a [u8], &'a mut [u8]),
    /// The program's handlers, whose type only the layer of calls knows.
    Handlers(&'a mut dyn Any),
}

impl Lent<'_, '_> {
    #[inline]
    pub fn handlers<T: Any>(&mut self) -> Option<&mut T> {
        if let Lent::Handlers(handlers) = self { handlers.downcast_mut() } else { None }
    }
}

/// A place in a list of slices.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    part: usize,
    offset: usize,
}

impl Cursor {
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

/// The length of a gather or scatter list. `None` if that is too large to express.
#[inline]
pub(crate) fn total_len(parts: &[impl AsRef<[u8]>]) -> Option<usize> {
    parts.iter().try_fold(0_usize, |sum, part| sum.checked_add(part.as_ref().len()))
}

/// What a request owns. It is `pub` only to appear in a sealed trait.
#[derive(Default)]
pub enum Memory {
    /// Nothing: the bytes are in the [`Lent`].
    #[default]
    Lent,
    /// One buffer.
    One(Buffer),
    /// A gather or scatter list.
    List(Vec<Buffer>),
    /// A vector that is allocated for the message, once that is matched.
    Fresh(Vec<u8>),
}

impl Memory {
    /// The bytes of a non-blocking send.
    pub(crate) fn parts(&self) -> &[Buffer] {
        match self {
            Memory::One(buffer) => std::slice::from_ref(buffer),
            Memory::List(buffers) => buffers,
            Memory::Lent | Memory::Fresh(_) => &[],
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
        let bytes =
            if let Memory::Fresh(bytes) = self { std::mem::take(bytes) } else { Vec::new() };
        *self = Memory::One(bytes.into());
    }

    /// Whether the program gets it back when the request ends, whatever the engine does.
    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self, Memory::Lent) || matches!(self, Memory::One(buffer) if buffer.is_borrowed())
    }
}

pub(crate) struct Data {
    pub memory: Memory,
    /// The length of a send, or the most that a receive takes.
    pub len: usize,
    /// Whether a neighbour may be given it to write to.
    pub may_be_written: bool,
    cursor: Cursor,
    /// The engine's copy of a send whose call has returned.
    copy: Option<Stored>,
}

impl Data {
    #[inline]
    pub fn new(memory: Memory, len: usize) -> Data {
        Data { memory, len, may_be_written: true, cursor: Cursor::default(), copy: None }
    }

    /// Makes it that of a new receive into the memory that it has.
    #[inline(always)]
    pub(super) fn renew(&mut self) {
        self.len = match &self.memory {
            Memory::One(buffer) => buffer.len(),
            Memory::List(buffers) => total_len(buffers).unwrap_or(usize::MAX),
            Memory::Fresh(_) | Memory::Lent => usize::MAX,
        };
        (self.may_be_written, self.cursor) = (true, Cursor::default());
    }

    /// Whether it is a blocking call's.
    #[inline]
    pub(super) fn is_lent(&self) -> bool {
        matches!(self.memory, Memory::Lent)
    }

    /// Fills `out` with the next bytes of a send.
    #[inline]
    pub(super) fn read(&mut self, lent: &Lent<'_, '_>, copies: &Store, out: &mut [u8]) {
        match (&self.copy, &self.memory, lent) {
            (Some(copy), ..) => {
                copies.read(copy, self.cursor.offset, out);
                self.cursor.offset += out.len();
            }
            (_, Memory::One(buffer), _) => self.cursor.gather(std::slice::from_ref(buffer), out),
            (_, Memory::List(buffers), _) => self.cursor.gather(buffers, out),
            (_, Memory::Lent, Lent::Source(parts)) => self.cursor.gather(parts, out),
            _ => debug_assert!(false, "a send outlived its call"),
        }
    }

    /// Passes over bytes of a [source](Data::source) that have left another way.
    pub(super) fn skip(&mut self, len: usize) {
        self.cursor.offset += len;
    }

    /// The bytes of a send, if they are in one piece.
    pub(super) fn source<'a>(&'a self, lent: &'a Lent<'_, '_>) -> Option<&'a [u8]> {
        match (&self.memory, lent) {
            _ if self.copy.is_some() => None,
            (Memory::One(buffer), _) => Some(buffer),
            (Memory::Lent, Lent::Source([only])) => Some(only),
            _ => None,
        }
    }

    /// The room of a receive of `len` bytes that has had none yet, if that is in one piece.
    pub(super) fn target<'a>(
        &'a mut self,
        lent: &'a mut Lent<'_, '_>,
        len: usize,
    ) -> Option<&'a mut [u8]> {
        if let Memory::Fresh(_) = self.memory {
            self.memory = Memory::One(Buffer::zeroed(len).ok()?);
        }
        self.room(lent, len)
    }

    /// The same, if that room is there already.
    #[inline(always)]
    pub(super) fn room<'a>(
        &'a mut self,
        lent: &'a mut Lent<'_, '_>,
        len: usize,
    ) -> Option<&'a mut [u8]> {
        match (&mut self.memory, lent) {
            (Memory::One(buffer), _) => buffer.get_mut(..len),
            (Memory::Lent, Lent::Target([only])) => only.get_mut(..len),
            _ => None,
        }
    }

    /// Makes a receive ready for a message of `len` bytes. False if there is no memory for it.
    #[inline]
    pub fn prepare(&mut self, len: usize) -> bool {
        match &mut self.memory {
            Memory::Fresh(bytes) => bytes.try_reserve_exact(len).is_ok(),
            _ => true,
        }
    }

    /// Takes the next bytes of a receive, and drops what does not fit.
    #[inline]
    pub fn write(&mut self, lent: &mut Lent<'_, '_>, bytes: &[u8]) {
        match (&mut self.memory, lent) {
            (Memory::One(buffer), _) => self.cursor.scatter(std::slice::from_mut(buffer), bytes),
            (Memory::List(buffers), _) => self.cursor.scatter(buffers, bytes),
            (Memory::Fresh(so_far), _) => so_far.extend_from_slice(bytes),
            (Memory::Lent, Lent::Target(parts)) => self.cursor.scatter(parts, bytes),
            (Memory::Lent, _) => debug_assert!(false, "a receive outlived its call"),
        }
    }

    /// Copies a send, of which nothing has been read yet, so that its call can return.
    pub(super) fn copy_aside(&mut self, parts: &[&[u8]], copies: &mut Store) {
        let mut cursor = Cursor::default();
        self.copy = Some(copies.put(self.len, |out| cursor.gather(parts, out)));
    }

    /// Frees the copy, and tells whether there was one.
    pub(super) fn free_copy(&mut self, copies: &mut Store) -> bool {
        self.copy.take().map(|copy| copies.drain(copy, |_| {})).is_some()
    }
}
