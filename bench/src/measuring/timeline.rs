//! The intervals of all ranks, merged as they come, so that rank 0 never holds them all.

use std::collections::BTreeMap;

use super::recorder::Bins;
use super::timing::Timing;

/// For each size and interval.
#[derive(Default)]
pub(crate) struct Timeline(Vec<Vec<BTreeMap<u64, u64>>>);

fn add(to: &mut BTreeMap<u64, u64>, bins: &Bins) {
    bins.iter().for_each(|&(time, count)| *to.entry(time).or_default() += count);
}

impl Timeline {
    /// Leaves each timing with one interval, for its whole run.
    pub fn absorb(&mut self, timings: &mut [Timing]) {
        self.0.resize_with(self.0.len().max(timings.len()), Vec::new);
        for (merged, Timing { samples, .. }) in self.0.iter_mut().zip(timings) {
            merged.resize_with(merged.len().max(samples.intervals.len()), BTreeMap::new);
            let mut whole = BTreeMap::new();
            for (merged, bins) in merged.iter_mut().zip(&samples.intervals) {
                add(merged, bins);
                add(&mut whole, bins);
            }
            samples.intervals = vec![whole.into_iter().collect()];
        }
    }

    pub fn into_sizes(self) -> impl Iterator<Item = Vec<Bins>> {
        self.0.into_iter().map(|intervals| intervals.into_iter().map(Vec::from_iter).collect())
    }
}
