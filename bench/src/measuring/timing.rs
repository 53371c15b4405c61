//! What a rank measures at one size, and for how long.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::clock;
use super::recorder::{Recorder, Samples};
use crate::Error;
use crate::plan::{Length, Plan, Test};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub iterations: u64,
    pub elapsed: Duration,
    /// In an open loop, the times of all iterations added up.
    pub waited: Option<Duration>,
    pub samples: Samples,
}

impl Timing {
    /// Adds `count` steps. With a recorder, the clock is read after each.
    #[inline]
    pub fn run(
        &mut self,
        count: u64,
        recorder: Option<&mut Recorder>,
        mut step: impl FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let start = Instant::now();
        if let Some(recorder) = recorder {
            let mut last = clock::now();
            for _ in 0..count {
                step()?;
                let now = clock::now();
                recorder.record(now - std::mem::replace(&mut last, now), now);
            }
        } else {
            (0..count).try_for_each(|_| step())?;
        }
        (self.iterations, self.elapsed) = (self.iterations + count, self.elapsed + start.elapsed());
        Ok(())
    }
}

/// A timed run goes in stretches that grow, each aimed at the time that is left.
pub(crate) fn next_count(length: Length, so_far: &Timing) -> Option<u64> {
    match length {
        Length::Iterations(total) => Some(total - so_far.iterations).filter(|&count| count > 0),
        Length::Time(_) if so_far.iterations == 0 => Some(1),
        Length::Time(total) => {
            let left = total.checked_sub(so_far.elapsed)?.div_duration_f64(so_far.elapsed);
            Some((so_far.iterations as f64 * left.min(4.0)) as u64)
                .filter(|&count| count > 0 && left > 0.02)
        }
    }
}

/// Warms up and times steps that have no moment in which the clock is free. `pass` runs them for
/// some length.
///
/// The mean comes from steps with nothing between them, and the percentiles from as many again. A
/// long run is for its tail, and so times every step. So does an incast, whose senders would not be
/// in the same pass.
pub(crate) fn in_passes(
    plan: &Plan,
    mut pass: impl FnMut(Length, Option<&mut Recorder>) -> Result<Timing, Error>,
) -> Result<Timing, Error> {
    pass(plan.warmup_length(), None)?;
    let is_one_pass = plan.is_long() || plan.test == Test::Incast;
    let bare = (!is_one_pass).then(|| pass(plan.half_length(), None)).transpose()?;
    let length = bare.as_ref().map_or(plan.length, |bare| Length::Iterations(bare.iterations));
    let mut recorder = Recorder::start(plan);
    let timed = pass(length, Some(&mut recorder))?;
    Ok(Timing { samples: recorder.finish(), ..bare.unwrap_or(timed) })
}

/// [`in_passes`], for a rank that sets its own pace.
pub(crate) fn measure(
    plan: &Plan,
    mut step: impl FnMut() -> Result<(), Error>,
) -> Result<Timing, Error> {
    in_passes(plan, |length, mut recorder| {
        let mut timing = Timing::default();
        while let Some(count) = next_count(length, &timing) {
            timing.run(count, recorder.as_deref_mut(), &mut step)?;
        }
        Ok(timing)
    })
}
