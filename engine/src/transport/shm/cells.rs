//! Cells: blocks for long frames that two local peers pass back and forth.
//!
//! Writing to a ring has to take each line from the reader's cache, or from the shared one. But a
//! cell that a core has just read is in its own, and is written in half the time. So the reader of a
//! cell keeps it, and uses it for its next long frame in the other direction. The ring then carries
//! only the cell's number.
//!
//! Each end starts with the cells behind its own ring. Where traffic flows one way they all end up at
//! the receiver, and the sender uses the ring.

use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::sys::mapping::Mapping;

/// A piece of a long message with its head, and a whole number of pairs of lines.
pub(super) const CELL: usize = (16 << 10) + 128;
/// The most behind one ring.
const MOST: usize = 16;

/// The cells behind a ring of so many bytes.
pub(super) const fn count_for(ring_bytes: usize) -> usize {
    let count = ring_bytes / (64 << 10);
    if count < MOST { count } else { MOST }
}

/// Those below [`MOST`] are behind the ring that this end writes, and the others behind the peer's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cell(u8);

impl Cell {
    /// The cell that the writer of a ring calls by this number.
    #[inline]
    pub fn named(number: u8) -> Cell {
        Cell(number ^ MOST as u8)
    }

    #[inline]
    pub fn number(self) -> u8 {
        self.0
    }
}

/// The cells of a pair of peers.
#[derive(Clone)]
pub(super) struct Cells(Arc<[Mapping; 2]>);

impl Cells {
    pub fn new(own: Mapping, theirs: Mapping) -> Cells {
        Cells([own, theirs].into())
    }

    #[inline]
    fn place(&self, Cell(number): Cell, len: usize) -> Option<(&Mapping, usize)> {
        let (block, index) = (self.0.get(usize::from(number) / MOST)?, usize::from(number) % MOST);
        ((index + 1) * CELL <= block.len() && len <= CELL).then_some((block, index * CELL))
    }

    /// `None` if there is no such cell, or it is not so long.
    #[inline]
    pub fn bytes(&self, cell: Cell, len: usize) -> Option<&[u8]> {
        self.place(cell, len).map(|(mapping, offset)| mapping.bytes(offset, len))
    }
}

/// The cells that this end may write.
pub(super) struct OwnCells {
    cells: Cells,
    /// The one that was read last is at the top.
    free: ArrayVec<Cell, { 2 * MOST }>,
}

impl OwnCells {
    pub fn new(cells: Cells) -> OwnCells {
        OwnCells { free: (0..(cells.0[0].len() / CELL) as u8).map(Cell).collect(), cells }
    }

    #[inline(always)]
    pub fn has_any(&self) -> bool {
        !self.free.is_empty()
    }

    /// Takes a cell for a frame of `len` bytes, which is to be passed on.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<(Cell, &mut [u8])> {
        let (mapping, offset) = self.cells.place(*self.free.last()?, len)?;
        // SAFETY: the range is in the mapping. This end has finished reading the cell, and has the
        // only right to it until it has been passed on.
        let bytes = unsafe { std::slice::from_raw_parts_mut(mapping.address(offset, len), len) };
        Some((self.free.pop()?, bytes))
    }

    /// Keeps a cell that has been read.
    #[inline]
    pub fn keep(&mut self, cell: Cell) {
        if !self.free.contains(&cell) {
            let _ = self.free.try_push(cell);
        }
    }
}
