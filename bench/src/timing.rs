//! What a rank measures at one size, and for how long.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::plan::{Length, Plan};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub iterations: u64,
    pub elapsed: Duration,
    /// In an open loop, the times of all iterations added up.
    pub waited: Option<Duration>,
    /// Times of whole iterations in nanoseconds, each with how often it occurred.
    pub samples: Vec<(u64, u64)>,
}

/// Three significant digits, up to an hour.
pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are constant and valid")
}

pub(crate) fn samples(times: &Histogram<u64>) -> Vec<(u64, u64)> {
    times.iter_recorded().map(|bin| (bin.value_iterated_to(), bin.count_at_value())).collect()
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

/// The times of `count` steps, with the clock read after each.
pub(crate) fn sample(
    count: u64,
    mut step: impl FnMut() -> Result<(), Error>,
) -> Result<Vec<(u64, u64)>, Error> {
    let (mut times, mut last) = (histogram(), Instant::now());
    for _ in 0..count {
        step()?;
        let now = Instant::now();
        times.saturating_record((now - std::mem::replace(&mut last, now)).as_nanos() as u64);
    }
    Ok(samples(&times))
}

/// Warms up and times steps that have no moment in which the clock is free. The mean comes from
/// steps with nothing between them, and the percentiles from as many again.
pub(crate) fn measure(
    plan: &Plan,
    mut step: impl FnMut() -> Result<(), Error>,
) -> Result<Timing, Error> {
    let mut back_to_back = |length| {
        let mut timing = Timing::default();
        while let Some(count) = next_count(length, &timing) {
            let start = Instant::now();
            (0..count).try_for_each(|_| step())?;
            timing.elapsed += start.elapsed();
            timing.iterations += count;
        }
        Ok::<_, Error>(timing)
    };
    back_to_back(plan.warmup_length())?;
    let timing = back_to_back(plan.half_length())?;
    Ok(Timing { samples: sample(timing.iterations, step)?, ..timing })
}
