//! What a rank measures at one size, and for how long.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::plan::Length;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub iterations: u64,
    pub elapsed: Duration,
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
