//! The staging area: short frames that are packed for a ring, where an idle reader can take them.
//!
//! Written into the ring one by one, each frame would wait for a line that the reader is polling. So
//! the writer gathers them in lines that the reader leaves alone, and copies them over as one record.
//! If it goes away before that, a reader with nothing else to do copies them out, and later skips as
//! much of that record. The writer pays one store for each message.
//!
//! The area is used again only after its record has been published. So a copy is good if the ring is
//! still empty after it.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use super::ring::Reader;
use super::segment::{STAGING_LEN, Segment};

/// The first so many bytes of the record at this position in the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Staged(pub u64);

impl Staged {
    #[inline(always)]
    pub fn new(position: u64, len: usize) -> Staged {
        Staged(position << u16::BITS | len as u64)
    }

    /// Its length if it is of the record at `position`, and otherwise 0.
    #[inline]
    pub fn len_at(self, position: u64) -> usize {
        let len = usize::from(self.0 as u16);
        if self == Staged::new(position, len) { len.min(STAGING_LEN) } else { 0 }
    }
}

impl Reader<Segment> {
    /// The bytes that are staged for the next record.
    #[inline]
    pub fn staged(&self) -> usize {
        Staged(self.shared.staged().load(Acquire)).len_at(self.position())
    }

    /// Takes the staged frames that are new, if the ring is empty, and returns their length in `copy`.
    pub fn take_staged(&mut self, copy: &mut [u8; STAGING_LEN]) -> Option<usize> {
        let (end, position) = (self.staged(), self.position());
        let len = end.checked_sub(self.skip).filter(|&len| len > 0)?;
        copy[..len].copy_from_slice(self.shared.staging(self.skip, len));
        fence(Acquire);
        (matches!(self.peek(), Ok(None)) && self.position() == position).then(|| {
            self.skip = end;
            self.shared.taken().store(Staged::new(position, end).0, Release);
            len
        })
    }
}
