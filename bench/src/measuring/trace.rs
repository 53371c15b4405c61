//! The least, the mean and the most time in each of some dozens of slots, however long a run turns out to be.

use serde::{Deserialize, Serialize};

const MOST_SLOTS: usize = 64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub count: u64,
    pub sum: u64,
    pub least: u64,
    pub most: u64,
}

impl Slot {
    const EMPTY: Slot = Slot { count: 0, sum: 0, least: u64::MAX, most: 0 };

    #[inline]
    fn with(self, other: Slot) -> Slot {
        Slot {
            count: self.count + other.count,
            sum: self.sum.saturating_add(other.sum),
            least: self.least.min(other.least),
            most: self.most.max(other.most),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trace {
    slots: Vec<Slot>,
    /// A slot lasts for two to the power of this many nanoseconds.
    shift: u32,
}

impl Default for Trace {
    fn default() -> Trace {
        Trace { slots: vec![Slot::EMPTY; MOST_SLOTS], shift: 0 }
    }
}

impl Trace {
    /// `end` counts from the start of the run.
    #[inline]
    pub fn record(&mut self, len: u64, end: u64) {
        while end >> self.shift >= MOST_SLOTS as u64 {
            self.widen();
        }
        let slot = &mut self.slots[(end >> self.shift) as usize];
        *slot = slot.with(Slot { count: 1, sum: len, least: len, most: len });
    }

    #[cold]
    fn widen(&mut self) {
        for at in 0..MOST_SLOTS {
            let pair = self.slots.get(2 * at..2 * at + 2);
            self.slots[at] = pair.map_or(Slot::EMPTY, |pair| pair[0].with(pair[1]));
        }
        self.shift += 1;
    }

    /// Those that have samples, each with the seconds at its middle.
    pub fn slots(&self) -> impl Iterator<Item = (f64, Slot)> {
        let middle = |at: usize| (at as f64 + 0.5) * 2_f64.powi(self.shift as i32) / 1e9;
        self.slots
            .iter()
            .enumerate()
            .filter(|(_, it)| it.count > 0)
            .map(move |(at, &it)| (middle(at), it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_any_length_has_at_least_half_of_the_slots_and_all_its_samples() {
        for samples in [100, 4097, 100_000] {
            let mut trace = Trace::default();
            (1..=samples).for_each(|at| trace.record(7, 7 * at));
            assert!(trace.slots().count() >= MOST_SLOTS / 2);
            assert_eq!(trace.slots().map(|(_, slot)| slot.sum).sum::<u64>(), 7 * samples);
        }
    }
}
