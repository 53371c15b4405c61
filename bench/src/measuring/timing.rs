//! What a rank measures at one size, and for how long.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::clock;
use super::recorder::{Recorder, Samples};
use crate::Error;
use crate::plan::{Length, Plan};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub iterations: u64,
    pub elapsed: Duration,
    /// What went to touching buffers, and is not in that.
    pub untimed: Duration,
    /// In an open loop, the times of all iterations added up.
    pub waited: Option<Duration>,
    pub samples: Samples,
    /// The share of an iteration that computing has hidden.
    pub overlap: Option<f64>,
    /// The speed of the long messages beside it.
    pub bulk_mb_per_s: Option<f64>,
}

/// The parts of an iteration. Unless buffers are touched, it has only the timed one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Write,
    Timed,
    Read,
}

impl Timing {
    /// Adds `count` iterations. The clock is read between them only with a recorder, or to leave out touching.
    #[inline]
    pub fn run(
        &mut self,
        (plan, count): (&Plan, u64),
        mut recorder: Option<&mut Recorder>,
        mut step: impl FnMut(Phase) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (start, mut timed) = (Instant::now(), Duration::ZERO);
        if plan.touch {
            for _ in 0..count {
                step(Phase::Write)?;
                let before = clock::now();
                step(Phase::Timed)?;
                let now = clock::now();
                timed += Duration::from_nanos((now - before).max(1));
                recorder.iter_mut().for_each(|recorder| recorder.record(now - before, now));
                step(Phase::Read)?;
            }
        } else if let Some(recorder) = recorder {
            let mut last = clock::now();
            for _ in 0..count {
                step(Phase::Timed)?;
                let now = clock::now();
                recorder.record(now - std::mem::replace(&mut last, now), now);
            }
        } else {
            (0..count).try_for_each(|_| step(Phase::Timed))?;
        }
        let whole = start.elapsed();
        let timed = if plan.touch { timed } else { whole };
        self.iterations += count;
        (self.elapsed, self.untimed) =
            (self.elapsed + timed, self.untimed + whole.saturating_sub(timed));
        Ok(())
    }
}

/// A timed run goes in stretches that grow, each aimed at the time that is left.
pub(crate) fn next_count(length: Length, so_far: &Timing) -> Option<u64> {
    match length {
        Length::Iterations(total) => Some(total - so_far.iterations).filter(|&count| count > 0),
        Length::Time(_) if so_far.iterations == 0 => Some(1),
        Length::Time(total) => {
            let spent = so_far.elapsed + so_far.untimed;
            let left = total.checked_sub(spent)?.div_duration_f64(spent);
            Some((so_far.iterations as f64 * left.min(4.0)) as u64)
                .filter(|&count| count > 0 && left > 0.02)
        }
    }
}

/// Warms up and times steps. `pass` runs them for some length.
///
/// The mean comes from steps with nothing between them, and the percentiles from as many again.
pub(crate) fn in_passes(
    plan: &Plan,
    mut pass: impl FnMut(Length, Option<&mut Recorder>) -> Result<Timing, Error>,
) -> Result<Timing, Error> {
    pass(plan.warmup_length(), None)?;
    let bare = (!plan.is_one_pass()).then(|| pass(plan.half_length(), None)).transpose()?;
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
    measure_phases(plan, |phase| if phase == Phase::Timed { step() } else { Ok(()) })
}

/// [`measure`], for a test that can touch its buffers.
pub(crate) fn measure_phases(
    plan: &Plan,
    mut step: impl FnMut(Phase) -> Result<(), Error>,
) -> Result<Timing, Error> {
    in_passes(plan, |length, mut recorder| {
        let mut timing = Timing::default();
        while let Some(count) = next_count(length, &timing) {
            timing.run((plan, count), recorder.as_deref_mut(), &mut step)?;
        }
        Ok(timing)
    })
}
