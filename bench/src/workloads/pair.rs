//! How the two ranks of a pair go through a plan. The leader times, and tells the follower how
//! many iterations come next.

use spinwire::{Core, Rank};

use super::steps::Steps;
use crate::measuring::pulse;
use crate::measuring::recorder::Recorder;
use crate::measuring::timing::{Phase, Timing, in_passes, next_count};
use crate::plan::{Length, Plan, Test};
use crate::{Error, tags};

/// Of `n` ranks, rank `i` is paired with rank `i + n / 2`. With an odd number, the last has none.
pub(crate) fn partner(core: &Core) -> Option<Rank> {
    let (own, pairs) = (core.rank().0, core.size() / 2);
    (own < 2 * pairs).then(|| Rank((own + pairs) % (2 * pairs)))
}

/// The leader gets a timing for each size.
pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let Some(partner) = partner(core) else { return Ok(Vec::new()) };
    let ends = (partner, core.rank() < partner);
    let each = |size| {
        Steps::new(core, plan, ends, size)
            .and_then(|mut steps| at_size(core, plan, &mut steps))
            .transpose()
    };
    plan.sizes_in_turn().filter_map(each).collect()
}

/// Only the leader gets a timing.
pub(crate) fn at_size(
    core: &mut Core,
    plan: &Plan,
    steps: &mut Steps,
) -> Result<Option<Timing>, Error> {
    if !steps.is_leader {
        follow(core, plan, steps)?;
        return steps.bulk.take().map(|bulk| bulk.finish(core)).transpose().map(|_| None);
    }
    let mut timing =
        in_passes(plan, |length, recorder| lead(core, steps, (plan, length), recorder))?;
    if plan.test == Test::Overlap {
        let alone = timing.elapsed.as_nanos() as f64 / timing.iterations as f64;
        steps.computing = [alone.ceil() as u64, 0];
        let both = lead(core, steps, (plan, plan.half_length()), None)?;
        let exposed =
            (both.elapsed.as_nanos() as f64 - steps.computing[1] as f64) / both.iterations as f64;
        timing.overlap = Some((1.0 - exposed / alone).clamp(0.0, 1.0));
    }
    core.send(steps.partner, tags::COUNT, &[0; 16])?;
    timing.bulk_mb_per_s = steps.bulk.take().map(|bulk| bulk.finish(core)).transpose()?;
    Ok(Some(timing))
}

fn lead(
    core: &mut Core,
    steps: &mut Steps,
    (plan, length): (&Plan, Length),
    mut recorder: Option<&mut Recorder>,
) -> Result<Timing, Error> {
    let mut timing = Timing::default();
    while let Some(count) = next_count(length, &timing) {
        core.send(
            steps.partner,
            tags::COUNT,
            [count, steps.computing[0]].map(u64::to_le_bytes).as_flattened(),
        )?;
        core.recv(steps.partner, tags::COUNT, &mut [])?;
        timing.run((plan, count), recorder.as_deref_mut(), |phase| steps.step(core, phase))?;
    }
    Ok(timing)
}

fn follow(core: &mut Core, plan: &Plan, steps: &mut Steps) -> Result<(), Error> {
    loop {
        let mut words = [[0; 8]; 2];
        core.recv(steps.partner, tags::COUNT, words.as_flattened_mut())?;
        let [count @ (1..), computing] = words.map(u64::from_le_bytes) else { return Ok(()) };
        steps.computing[0] = computing;
        core.send(steps.partner, tags::COUNT, &[])?;
        for _ in 0..count {
            if plan.touch {
                [Phase::Write, Phase::Timed, Phase::Read]
                    .into_iter()
                    .try_for_each(|it| steps.step(core, it))?;
            } else {
                steps.step(core, Phase::Timed)?;
            }
            // Its answer has left, so the clock is free.
            pulse::beat();
        }
    }
}
