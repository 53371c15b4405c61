//! One rank's cells, and the arithmetic on them.

use std::ops::Range;

use spinwire::Strided;

use crate::Error;

/// The cells in a page of 4 KiB.
const PAGE: usize = 512;

/// It has one more cell on every side: a neighbour's, or else a boundary value.
pub struct Block<'a> {
    pub shape: [usize; 2],
    pub cells: &'a mut [f64],
}

impl<'a> Block<'a> {
    /// Two copies of these rows and columns of the grid, as they are at first.
    ///
    /// They are half a page out of step. A processor takes a load for one of an earlier store if their places in
    /// a page agree, which slows a step by several percent where the allocator is left to choose.
    pub fn pair(
        memory: &'a mut Vec<f64>,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<[Block<'a>; 2], Error> {
        let shape = [rows.len() + 2, columns.len() + 2];
        let len = shape[0] * shape[1];
        let second = len.next_multiple_of(PAGE) + PAGE / 2;
        let too_large =
            |_| format!("cannot allocate {len} cells; use a smaller --size or more ranks");
        memory.try_reserve_exact(second + len).map_err(too_large)?;
        for row in rows.start..rows.end + 2 {
            let value = |column| ((31 * row + 17 * column) % 101 + 1) as f64;
            memory.extend((columns.start..columns.end + 2).map(value));
        }
        memory.resize(second, 0.0);
        memory.extend_from_within(..len);
        let (first, second) = memory.split_at_mut(second);
        Ok([&mut first[..len], second].map(|cells| Block { shape, cells }))
    }

    /// Does each cell of `old` but those on its border. `old` starts at `corner` of a block. Returns the
    /// largest change.
    #[inline(always)]
    fn relax(&mut self, old: Strided<'_, f64, 2>, corner: [usize; 2]) -> f64 {
        let ([rows @ (3..), (3..)], mut largest) = (old.shape(), 0.0) else { return 0.0 };
        for row in 1..rows - 1 {
            let beside = old[row - 1][1..].iter().zip(&old[row + 1][1..]).zip(old[row].windows(3));
            let new = &mut self.cells[(corner[0] + row) * self.shape[1] + corner[1] + 1..];
            for (new, ((&above, &below), line)) in new.iter_mut().zip(beside) {
                largest = relax_cell(new, [above, below], line, largest);
            }
        }
        largest
    }

    /// Does the cells that need no neighbour's.
    pub fn relax_inner(&mut self, interior: Strided<'_, f64, 2>) -> f64 {
        self.relax(interior, [1, 1])
    }

    /// Does the rest. One pass does both sides, since a row's end shares a cache line with the next one's start.
    pub fn relax_rim(&mut self, old: &Block<'_>) -> Result<f64, Error> {
        let ([rows, columns], whole) = (old.shape, Strided::new(old.cells, old.shape)?);
        let top = self.relax(whole.part([0..3, 0..columns])?, [0, 0]);
        let bottom = self.relax(whole.part([rows - 3..rows, 0..columns])?, [rows - 3, 0]);
        let mut largest = top.max(bottom);
        let from = |row: usize| old.cells[row * columns..].chunks_exact(columns);
        let new = self.cells[2 * columns..].chunks_exact_mut(columns);
        for ((new, line), (above, below)) in
            new.zip(from(2)).zip(from(1).zip(from(3))).take(rows.saturating_sub(4))
        {
            for at in [1, columns - 2] {
                let beside = [above[at], below[at]];
                largest = relax_cell(&mut new[at], beside, &line[at - 1..at + 2], largest);
            }
        }
        Ok(largest)
    }

    pub fn checksum(&self) -> u64 {
        let [rows, columns] = self.shape;
        let own =
            self.cells.chunks(columns).take(rows - 1).skip(1).flat_map(|row| &row[1..columns - 1]);
        own.fold(0, |sum, cell| sum.wrapping_add(cell.to_bits()))
    }
}

/// Makes a cell the mean of the four beside it. `line` has the old cell between two of those. Returns the
/// larger of its change and `largest`.
#[inline(always)]
fn relax_cell(new: &mut f64, [above, below]: [f64; 2], line: &[f64], largest: f64) -> f64 {
    *new = 0.25 * (above + below + line[0] + line[2]);
    let change = (*new - line[1]).abs();
    if change > largest { change } else { largest }
}
