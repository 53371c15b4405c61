//! How all ranks go through the plan of a collective. Rank 0 says how many calls come next.

use std::time::Instant;

use spinwire::{Core, Rank};

use super::calls::{Calls, Sample};
use crate::Error;
use crate::measuring::recorder::Recorder;
use crate::measuring::timing::{Timing, in_passes, next_count};
use crate::plan::{Kind, Length, Plan};

pub(crate) fn take_part(core: &mut Core, plan: &Plan, kind: Kind) -> Result<Vec<Timing>, Error> {
    let measure = if kind.reduces() { measure::<f64> } else { measure::<u8> };
    plan.sizes_in_turn().map(|size| measure(core, plan, kind, size)).collect()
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
    in_passes(plan, |length, recorder| back_to_back(core, &mut calls, (plan, length), recorder))
}

fn back_to_back<T: Sample>(
    core: &mut Core,
    calls: &mut Calls<'_, T>,
    (plan, length): (&Plan, Length),
    mut recorder: Option<&mut Recorder>,
) -> Result<Timing, Error> {
    // A rank that only sends is done early, so the pace is set by the time until all are.
    let (mut own, mut all) = (Timing::default(), Timing::default());
    loop {
        let mut count = [next_count(length, &all).unwrap_or(0)];
        core.broadcast(&mut count, Rank(0))?;
        let count @ 1.. = count[0] else { return Ok(own) };
        core.barrier()?;
        let start = Instant::now();
        own.run((plan, count), recorder.as_deref_mut(), |phase| calls.step(core, phase))?;
        core.barrier()?;
        (all.iterations, all.elapsed) = (own.iterations, all.elapsed + start.elapsed());
    }
}
