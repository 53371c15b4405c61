//! Copies of small messages, in chained chunks of one arena.
//!
//! Chunks of one size cannot fragment, so the room that credit promises is really there. The
//! arena is reserved as peers are added, and takes up memory only as far as it has been used.

use super::{Cursor, Memory, Reserve, Reserved};

pub(crate) const CHUNK: usize = 128;
const END: u32 = u32::MAX;

/// The bytes of one message.
#[must_use]
pub struct Stored {
    first: u32,
    len: u32,
}

impl Stored {
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }
}

pub(crate) struct Store {
    chunks: Vec<[u8; CHUNK]>,
    /// The chunk that follows each one, in its message or among the free.
    next: Vec<u32>,
    free: u32,
    /// The chunks that are not free.
    used: usize,
}

impl Default for Store {
    fn default() -> Store {
        Store { chunks: Vec::new(), next: Vec::new(), free: END, used: 0 }
    }
}

impl Store {
    /// Makes room for so many bytes in all.
    pub fn reserve(&mut self, bytes: u64) -> Reserved {
        self.chunks.reserve_total(bytes as usize / CHUNK)?;
        self.next.reserve_total(bytes as usize / CHUNK)
    }

    /// Makes room for one more message of `len` bytes.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> Reserved {
        self.reserve(((self.used + len.div_ceil(CHUNK)) * CHUNK) as u64)
    }

    /// Keeps a copy of the program's memory, which has `len` bytes.
    pub fn put_from(&mut self, source: &Memory, len: usize) -> Stored {
        let mut cursor = Cursor::default();
        self.put(len, |out| source.read(&mut cursor, &Store::default(), out))
    }

    /// Keeps `len` bytes, which `fill` writes piece by piece.
    #[inline]
    pub fn put(&mut self, len: usize, mut fill: impl FnMut(&mut [u8])) -> Stored {
        let (mut first, mut last) = (END, END);
        for offset in (0..len).step_by(CHUNK) {
            let chunk = self.take();
            fill(&mut self.chunks[chunk as usize][..CHUNK.min(len - offset)]);
            match self.next.get_mut(last as usize) {
                Some(next) => *next = chunk,
                None => first = chunk,
            }
            last = chunk;
        }
        self.used += len.div_ceil(CHUNK);
        Stored { first, len: len as u32 }
    }

    #[inline]
    fn take(&mut self) -> u32 {
        let chunk = self.free;
        match self.next.get_mut(chunk as usize) {
            Some(next) => {
                self.free = std::mem::replace(next, END);
                chunk
            }
            None => {
                self.chunks.push([0; CHUNK]);
                self.next.push(END);
                self.next.len() as u32 - 1
            }
        }
    }

    /// Copies out the bytes from `offset` on.
    pub fn read(&self, stored: &Stored, offset: usize, mut out: &mut [u8]) {
        let mut chunk = (0..offset / CHUNK).fold(stored.first, |at, _| self.next[at as usize]);
        let mut skip = offset % CHUNK;
        while !out.is_empty() {
            let (piece, rest) = out.split_at_mut(out.len().min(CHUNK - skip));
            piece.copy_from_slice(&self.chunks[chunk as usize][skip..][..piece.len()]);
            (out, chunk, skip) = (rest, self.next[chunk as usize], 0);
        }
    }

    /// Passes on the bytes piece by piece, and frees them.
    #[inline]
    pub fn drain(&mut self, stored: Stored, mut take: impl FnMut(&[u8])) {
        let mut chunk = stored.first;
        self.used -= stored.len().div_ceil(CHUNK);
        for offset in (0..stored.len()).step_by(CHUNK) {
            take(&self.chunks[chunk as usize][..CHUNK.min(stored.len() - offset)]);
            let next = std::mem::replace(&mut self.next[chunk as usize], self.free);
            (self.free, chunk) = (chunk, next);
        }
    }
}
