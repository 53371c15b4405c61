//! How the two ranks of a pair go through a plan. The leader times, and tells the follower how
//! many iterations come next.

use std::time::Instant;

use spinwire::{Core, Rank};

use crate::plan::{Length, Plan};
use crate::steps::Steps;
use crate::timing::{Timing, histogram, next_count, samples};
use crate::{Error, tags};

/// Of `n` ranks, rank `i` is paired with rank `i + n / 2`. With an odd number, the last has none.
pub(crate) fn partner(core: &Core) -> Option<Rank> {
    let (own, pairs) = (core.rank().0, core.size() / 2);
    (own < 2 * pairs).then(|| Rank((own + pairs) % (2 * pairs)))
}

/// The leader gets a timing for each size.
pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let (own, mut timings) = (core.rank(), Vec::new());
    let Some(partner) = partner(core) else { return Ok(timings) };
    for size in plan.each_size() {
        let mut steps = Steps::new(core, plan, (own, partner), size)?;
        if own < partner {
            lead(core, partner, &mut steps, plan.warmup_length())?;
            timings.push(lead(core, partner, &mut steps, plan.length)?);
            core.send(partner, tags::COUNT, &0_u64.to_le_bytes())?;
        } else {
            follow(core, partner, &mut steps)?;
        }
    }
    Ok(timings)
}

fn lead(
    core: &mut Core,
    partner: Rank,
    steps: &mut Steps,
    length: Length,
) -> Result<Timing, Error> {
    let (mut timing, mut times) = (Timing::default(), histogram());
    while let Some(count) = next_count(length, &timing) {
        core.send(partner, tags::COUNT, &count.to_le_bytes())?;
        core.recv(partner, tags::COUNT, &mut [])?;
        let start = Instant::now();
        // From one lap to the next is a whole iteration. What comes before the first and after
        // the last make up one more.
        let mut first = start;
        steps.lead(core, || first = Instant::now())?;
        let mut last = first;
        for _ in 1..count {
            steps.lead(core, || {
                let now = Instant::now();
                times
                    .saturating_record((now - std::mem::replace(&mut last, now)).as_nanos() as u64);
            })?;
        }
        let end = Instant::now();
        times.saturating_record(((first - start) + (end - last)).as_nanos() as u64);
        timing.iterations += count;
        timing.elapsed += end - start;
    }
    Ok(Timing { samples: samples(&times), ..timing })
}

fn follow(core: &mut Core, partner: Rank, steps: &mut Steps) -> Result<(), Error> {
    loop {
        let mut count = [0; 8];
        core.recv(partner, tags::COUNT, &mut count)?;
        if count == [0; 8] {
            return Ok(());
        }
        core.send(partner, tags::COUNT, &[])?;
        (0..u64::from_le_bytes(count)).try_for_each(|_| steps.follow(core))?;
    }
}
