//! Conjugate gradients, and the check of their answer.

use spinwire::{Core, Located, Op, Tag};

use crate::Error;
use crate::clock::{Clock, Part};
use crate::slab::Slab;

pub struct Solution {
    pub iterations: u64,
    /// As a fraction of the first.
    pub residual: f64,
    first_residual: f64,
    x: Vec<f64>,
}

/// Eight sums side by side, which the compiler may put in one vector register.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, rest_a), (b, rest_b), mut sums) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(rest_a.iter().zip(rest_b).map(|(a, b)| a * b)).sum()
}

/// Writes `A p` to `ap`. The inner rows are done while the edges travel to the neighbours.
fn multiply(
    core: &mut Core,
    slab: &Slab,
    p: &mut [f64],
    ap: &mut [f64],
    clock: &mut Clock,
) -> Result<(), Error> {
    let (world, rows, [above, below]) = (core.world(), slab.rows.len(), slab.neighbours);
    let (top, rest) = p.split_at_mut(slab.side);
    let (own, bottom) = rest.split_at_mut(rows * slab.side);
    let mut edges = own.chunks(slab.side);
    let (first, last) =
        (edges.clone().next().unwrap_or_default(), edges.next_back().unwrap_or_default());
    core.scope(|scope| {
        for (neighbour, ghost, edge) in [(above, top, first), (below, bottom, last)] {
            scope.irecv(&world, neighbour, Tag(0), ghost)?;
            scope.isend(&world, neighbour, Tag(0), edge)?;
        }
        clock.charge(Part::Halo);
        slab.apply(2..rows, (own, 1), ap);
        clock.charge(Part::Stencil);
        Ok(())
    })?;
    clock.charge(Part::Halo);
    slab.apply([1, rows].into_iter().take(rows), (p, 0), ap);
    clock.charge(Part::Stencil);
    Ok(())
}

/// Every rank gets the same bits from an allreduce, so all stop in the same iteration.
pub fn solve(
    core: &mut Core,
    slab: &Slab,
    (tolerance, most): (f64, u64),
    clock: &mut Clock,
) -> Result<Solution, Error> {
    let own = slab.own();
    let (mut x, mut r, mut p, mut ap) =
        (slab.zeroes()?, slab.zeroes()?, slab.zeroes()?, slab.zeroes()?);
    // From x = 0, the residual is the right-hand side.
    slab.apply(1..=slab.rows.len(), (&slab.known_solution()?, 0), &mut r);
    p.copy_from_slice(&r);
    let mut first = [dot(&r, &r)];
    core.allreduce(&mut first, Op::Sum)?;
    let total = |core: &mut Core, clock: &mut Clock, a: &[f64], b: &[f64]| {
        let mut sum = [dot(&a[own.clone()], &b[own.clone()])];
        clock.charge(Part::Vectors);
        core.allreduce(&mut sum, Op::Sum)?;
        clock.charge(Part::Allreduce);
        Ok::<_, Error>(sum[0])
    };

    let ([first], [mut squared], mut iterations) = (first, first, 0);
    clock.restart();
    while iterations < most && (squared / first).sqrt() > tolerance {
        multiply(core, slab, &mut p, &mut ap, clock)?;
        let alpha = squared / total(core, clock, &p, &ap)?;
        x[own.clone()].iter_mut().zip(&p[own.clone()]).for_each(|(x, p)| *x += alpha * p);
        r.iter_mut().zip(&ap).for_each(|(r, ap)| *r -= alpha * ap);
        let before = std::mem::replace(&mut squared, total(core, clock, &r, &r)?);
        let beta = squared / before;
        p[own.clone()].iter_mut().zip(&r[own.clone()]).for_each(|(p, r)| *p = r + beta * *p);
        clock.charge(Part::Vectors);
        iterations += 1;
    }
    Ok(Solution { iterations, residual: (squared / first).sqrt(), first_residual: first.sqrt(), x })
}

pub struct Check {
    /// The Euclidean distance from the known solution.
    pub error: f64,
    /// The most that the tolerance, and rounding, can account for.
    pub allowed: f64,
    /// The largest error at one point, with that point's number in the grid.
    pub worst: Located<f64>,
}

pub fn check(
    core: &mut Core,
    slab: &Slab,
    solution: &Solution,
    tolerance: f64,
) -> Result<Check, Error> {
    /// The residual that the iteration keeps drifts from the true one by less than this.
    const ROUNDING: f64 = 1e-13;
    let known = slab.known_solution()?;
    let errors =
        solution.x[slab.own()].iter().zip(&known[slab.own()]).map(|(x, known)| (x - known).abs());
    let mut squared = [errors.clone().map(|error| error * error).sum::<f64>()];
    let points = (slab.rows.start * slab.side..).zip(errors);
    let (at, error) = points.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let mut worst = [Located::new(error, at as u64)];
    core.allreduce(&mut squared, Op::Sum)?;
    core.allreduce(&mut worst, Op::Max)?;
    let allowed = (tolerance + ROUNDING) * solution.first_residual / slab.least_eigenvalue();
    Ok(Check { error: squared[0].sqrt(), allowed, worst: worst[0] })
}
