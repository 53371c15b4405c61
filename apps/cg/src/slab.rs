//! One rank's rows of the grid, and the five-point Laplacian on them.
//!
//! A vector has one more row above and below, for its neighbours' edges. Outside the grid, values
//! are zero.

use std::ops::Range;

use crate::Error;

pub struct Slab {
    pub side: usize,
    /// In the whole grid. Ranks beyond the number of rows have none.
    pub rows: Range<usize>,
    /// The ranks that have the rows above and below.
    pub neighbours: [Option<usize>; 2],
}

impl Slab {
    pub fn new(side: usize, rank: usize, ranks: usize) -> Slab {
        let edge = |rank: usize| side / ranks * rank + rank.min(side % ranks);
        let rows = edge(rank)..edge(rank + 1);
        let above = (rows.start > 0 && !rows.is_empty()).then(|| rank - 1);
        let below = (rows.end < side).then_some(rank + 1);
        Slab { side, rows, neighbours: [above, below] }
    }

    pub fn zeroes(&self) -> Result<Vec<f64>, Error> {
        let (mut vector, len) = (Vec::new(), (self.rows.len() + 2) * self.side);
        let too_large =
            |_| format!("cannot allocate {len} values; use a smaller --grid or more ranks");
        vector.try_reserve_exact(len).map_err(too_large)?;
        vector.resize(len, 0.0);
        Ok(vector)
    }

    /// Where a row lies in a vector. The slab's own count from 1.
    pub fn row(&self, row: usize) -> Range<usize> {
        row * self.side..(row + 1) * self.side
    }

    /// Where the slab's own rows lie in a vector.
    pub fn own(&self) -> Range<usize> {
        self.side..(self.rows.len() + 1) * self.side
    }

    /// The known solution, with the neighbours' edges. It is far from any eigenvector, which would
    /// be found in one iteration.
    pub fn known_solution(&self) -> Result<Vec<f64>, Error> {
        let (mut vector, step) = (self.zeroes()?, 1.0 / (self.side + 1) as f64);
        let rows = (self.rows.start..).zip(vector.chunks_mut(self.side));
        for (row, values) in rows.filter(|(row, _)| (1..=self.side).contains(row)) {
            for (column, value) in (1..).zip(values) {
                let (x, y) = (f64::from(column) * step, row as f64 * step);
                *value = 16.0 * x * (1.0 - x) * y * (1.0 - y) * (x * y).exp() + (7.0 * x + y).sin();
            }
        }
        Ok(vector)
    }

    /// Writes some rows of `A v` to `out`. `v` may be a part of a vector, from row `first` on.
    pub fn apply(
        &self,
        rows: impl Iterator<Item = usize>,
        (v, first): (&[f64], usize),
        out: &mut [f64],
    ) {
        for row in rows {
            let [above, middle, below] =
                [row - 1, row, row + 1].map(|row| &v[self.row(row - first)]);
            let out = &mut out[self.row(row)];
            for (((out, above), middle), below) in out.iter_mut().zip(above).zip(middle).zip(below)
            {
                *out = 4.0 * middle - above - below;
            }
            out[1..].iter_mut().zip(middle).for_each(|(out, left)| *out -= left);
            out.iter_mut().zip(&middle[1..]).for_each(|(out, right)| *out -= right);
        }
    }

    /// The least eigenvalue of `A`, which bounds the error by the residual.
    pub fn least_eigenvalue(&self) -> f64 {
        8.0 * (std::f64::consts::FRAC_PI_2 / (self.side + 1) as f64).sin().powi(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stencil_is_the_laplacian_with_zeroes_outside() {
        let (slab, mut out) = (Slab::new(2, 0, 1), [0.0; 8]);
        slab.apply(1..=2, (&[0.0, 0.0, 1.0, 2.0, 3.0, 5.0, 0.0, 0.0], 0), &mut out);
        assert_eq!(out[slab.own()], [-1.0, 2.0, 6.0, 15.0]);
        assert!((slab.least_eigenvalue() - 2.0).abs() < 1e-12);
    }
}
