//! One rank's cells, and the arithmetic on them.

use std::ops::Range;

use spinwire::Strided;

use crate::Error;

/// It has one more cell on every side: a neighbour's, or else a boundary value.
pub struct Block {
    pub shape: [usize; 2],
    pub cells: Vec<f64>,
}

impl Block {
    /// These rows and columns of the grid, as they are at first.
    pub fn new(rows: Range<usize>, columns: Range<usize>) -> Result<Block, Error> {
        let (shape, mut cells) = ([rows.len() + 2, columns.len() + 2], Vec::new());
        let len = shape[0] * shape[1];
        let too_large =
            |_| format!("cannot allocate {len} cells; use a smaller --size or more ranks");
        cells.try_reserve_exact(len).map_err(too_large)?;
        for row in rows.start..rows.end + 2 {
            let value = |column| ((31 * row + 17 * column) % 101 + 1) as f64;
            cells.extend((columns.start..columns.end + 2).map(value));
        }
        Ok(Block { shape, cells })
    }

    /// Makes each cell of `old`, but those on its border, the mean of the four beside it. `old` starts
    /// at `corner` of a block. Returns the largest change.
    fn relax(&mut self, old: Strided<'_, f64, 2>, corner: [usize; 2]) -> f64 {
        let ([rows @ (3..), (3..)], mut largest) = (old.shape(), 0.0) else { return 0.0 };
        let (mut above, mut line) = (&old[0], &old[1]);
        let first = (corner[0] + 1) * self.shape[1] + corner[1] + 1;
        for (new, row) in self.cells[first..].chunks_mut(self.shape[1]).zip(2..rows) {
            let below = &old[row];
            let vertical = above[1..].iter().zip(&below[1..]);
            for ((new, (up, down)), line) in new.iter_mut().zip(vertical).zip(line.windows(3)) {
                *new = 0.25 * (up + down + line[0] + line[2]);
                let change = (*new - line[1]).abs();
                largest = if change > largest { change } else { largest };
            }
            (above, line) = (line, below);
        }
        largest
    }

    /// Does the cells that need no neighbour's.
    pub fn relax_inner(&mut self, interior: Strided<'_, f64, 2>) -> f64 {
        self.relax(interior, [1, 1])
    }

    /// Does the rest.
    pub fn relax_rim(&mut self, old: &Block) -> Result<f64, Error> {
        let ([rows, columns], whole) = (old.shape, Strided::new(&old.cells, old.shape)?);
        let (top, bottom) = ([0..3, 0..columns], [rows - 3..rows, 0..columns]);
        let (left, right) = ([1..rows - 1, 0..3], [1..rows - 1, columns - 3..columns]);
        [top, bottom, left, right].into_iter().try_fold(0.0, |largest: f64, part| {
            let corner = [part[0].start, part[1].start];
            Ok(largest.max(self.relax(whole.part(part)?, corner)))
        })
    }

    pub fn checksum(&self) -> u64 {
        let [rows, columns] = self.shape;
        let own =
            self.cells.chunks(columns).take(rows - 1).skip(1).flat_map(|row| &row[1..columns - 1]);
        own.fold(0, |sum, cell| sum.wrapping_add(cell.to_bits()))
    }
}
