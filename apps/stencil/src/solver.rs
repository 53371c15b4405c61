//! The steps, and all that they communicate.

use std::time::{Duration, Instant};

use spinwire::{Core, Group, Op};

use crate::Error;
use crate::block::Block;

pub struct Solution {
    /// The wrapping sum of the cells' bit patterns, which no order of adding changes.
    pub checksum: u64,
    /// The largest change of a cell in the last step.
    pub residual: f64,
    /// That of all steps.
    pub time: Duration,
}

pub fn solve(core: &mut Core, group: &Group, size: usize, steps: u64) -> Result<Solution, Error> {
    let grid = group.cartesian(core, &[0, 0], &[false, false])?;
    let memory = &mut Vec::new();
    let [mut old, mut new] = Block::pair(memory, grid.share(0, size), grid.share(1, size))?;
    let mut halo = grid.halo(core, old.shape, [1, 1])?;
    grid.barrier().run(core)?;
    let (start, mut residual) = (Instant::now(), [0.0]);
    for _ in 0..steps {
        let inner = core.scope(|s| Ok(new.relax_inner(s.exchange(&mut halo, old.cells)?)))?;
        residual = [inner.max(new.relax_rim(&old)?)];
        grid.allreduce(Op::Max).run_in_place(core, &mut residual)?;
        std::mem::swap(&mut old, &mut new);
    }
    let (time, mut checksum) = (start.elapsed(), [old.checksum()]);
    grid.allreduce(Op::Sum).run_in_place(core, &mut checksum)?;
    Ok(Solution { checksum: checksum[0], residual: residual[0], time })
}
