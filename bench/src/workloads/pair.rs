//! How the two ranks of a pair go through a plan. The leader times, and tells the follower how
//! many iterations come next.

use std::time::Duration;

use spinwire::{Core, Rank};

use super::steps::Steps;
use crate::measuring::recorder::Recorder;
use crate::measuring::timing::{Timing, next_count};
use crate::measuring::{clock, pulse};
use crate::plan::{Length, Plan};
use crate::{Error, tags};

/// Of `n` ranks, rank `i` is paired with rank `i + n / 2`. With an odd number, the last has none.
pub(crate) fn partner(core: &Core) -> Option<Rank> {
    let (own, pairs) = (core.rank().0, core.size() / 2);
    (own < 2 * pairs).then(|| Rank((own + pairs) % (2 * pairs)))
}

/// The leader gets a timing for each size.
pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let Some(partner) = partner(core) else { return Ok(Vec::new()) };
    let is_leader = core.rank() < partner;
    let each = |size| {
        let steps = Steps::new(core, plan, (core.rank(), partner), size);
        steps
            .and_then(|mut steps| at_size(core, plan, (partner, is_leader), &mut steps))
            .transpose()
    };
    plan.sizes_in_turn().filter_map(each).collect()
}

/// Only the leader gets a timing.
pub(crate) fn at_size(
    core: &mut Core,
    plan: &Plan,
    (partner, is_leader): (Rank, bool),
    steps: &mut Steps,
) -> Result<Option<Timing>, Error> {
    if !is_leader {
        return follow(core, partner, steps).map(|()| None);
    }
    lead(core, partner, steps, (plan, plan.warmup_length()))?;
    let timing = lead(core, partner, steps, (plan, plan.length))?;
    core.send(partner, tags::COUNT, &0_u64.to_le_bytes())?;
    Ok(Some(timing))
}

fn lead(
    core: &mut Core,
    partner: Rank,
    steps: &mut Steps,
    (plan, length): (&Plan, Length),
) -> Result<Timing, Error> {
    let (mut timing, mut recorder) = (Timing::default(), Recorder::start(plan));
    while let Some(count) = next_count(length, &timing) {
        core.send(partner, tags::COUNT, &count.to_le_bytes())?;
        core.recv(partner, tags::COUNT, &mut [])?;
        let start = clock::now();
        // From one lap to the next is a whole iteration. What comes before the first and after
        // the last make up one more.
        let mut first = start;
        steps.lead(core, || first = clock::now())?;
        let mut last = first;
        for _ in 1..count {
            steps.lead(core, || {
                let now = clock::now();
                recorder.record(now - std::mem::replace(&mut last, now), now);
            })?;
        }
        let end = clock::now();
        recorder.record((first - start) + (end - last), end);
        timing.iterations += count;
        timing.elapsed += Duration::from_nanos(end - start);
    }
    Ok(Timing { samples: recorder.finish(), ..timing })
}

fn follow(core: &mut Core, partner: Rank, steps: &mut Steps) -> Result<(), Error> {
    loop {
        let mut count = [0; 8];
        core.recv(partner, tags::COUNT, &mut count)?;
        if count == [0; 8] {
            return Ok(());
        }
        core.send(partner, tags::COUNT, &[])?;
        // Its answer has left, so the clock is free.
        (0..u64::from_le_bytes(count))
            .try_for_each(|_| steps.follow(core).map(|()| pulse::beat()))?;
    }
}
