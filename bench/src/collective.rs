//! How all ranks go through the plan of a collective. Rank 0 says how many calls come next.
//!
//! Reading the clock costs a good part of a short call, and no rank can do it while it waits. So
//! the mean comes from calls with nothing between them, and the percentiles from as many again.

use std::time::Instant;

use spinwire::{Core, Rank};

use crate::Error;
use crate::calls::{Calls, Sample};
use crate::plan::{Kind, Length, Plan};
use crate::timing::{Timing, next_count, sample};

pub(crate) fn take_part(core: &mut Core, plan: &Plan, kind: Kind) -> Result<Vec<Timing>, Error> {
    let measure = if kind.reduces() { measure::<f64> } else { measure::<u8> };
    plan.each_size().into_iter().map(|size| measure(core, plan, kind, size)).collect()
}

fn measure<T: Sample>(
    core: &mut Core,
    plan: &Plan,
    kind: Kind,
    size: usize,
) -> Result<Timing, Error> {
    let (world, count) = (core.world(), size / size_of::<T>());
    let counts = vec![count; core.size() as usize];
    let mut calls = Calls::<T>::new(core, plan, (&world, kind), &counts)?;
    back_to_back(core, &mut calls, plan.warmup_length())?;
    let timing = back_to_back(core, &mut calls, plan.half_length())?;
    core.barrier()?;
    Ok(Timing { samples: sample(timing.iterations, || calls.call(core))?, ..timing })
}

fn back_to_back<T: Sample>(
    core: &mut Core,
    calls: &mut Calls<'_, T>,
    length: Length,
) -> Result<Timing, Error> {
    // A rank that only sends is done early, so the pace is set by the time until all are.
    let (mut own, mut all) = (Timing::default(), Timing::default());
    loop {
        let mut count = [next_count(length, &all).unwrap_or(0)];
        core.broadcast(&mut count, Rank(0))?;
        let count @ 1.. = count[0] else { return Ok(own) };
        core.barrier()?;
        let start = Instant::now();
        (0..count).try_for_each(|_| calls.call(core))?;
        (own.iterations, own.elapsed) = (own.iterations + count, own.elapsed + start.elapsed());
        core.barrier()?;
        (all.iterations, all.elapsed) = (own.iterations, all.elapsed + start.elapsed());
    }
}
