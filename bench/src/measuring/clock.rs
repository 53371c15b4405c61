//! This process's clock, and how it relates to rank 0's.

use std::cell::Cell;
use std::sync::LazyLock;

use spinwire::{Core, Rank};

use crate::{Error, tags};

const TRIES: usize = 8;

static CLOCK: LazyLock<(quanta::Clock, u64)> = LazyLock::new(|| {
    let clock = quanta::Clock::new();
    let origin = clock.raw();
    (clock, origin)
});

/// What a reading takes, and the step by which readings differ.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Quality {
    pub cost_ns: f64,
    pub resolution_ns: f64,
}

impl Quality {
    pub fn measure() -> Quality {
        const READINGS: u64 = 1000;
        fn divisor(one: u64, other: u64) -> u64 {
            if other == 0 { one } else { divisor(other, one % other) }
        }
        let (clock, origin) = &*CLOCK;
        let batch = |_| {
            let start = now();
            (0..READINGS).fold(start, |_, _| std::hint::black_box(now())) - start
        };
        let step = (0..READINGS).fold(0, |step, _| divisor(step, clock.raw().abs_diff(*origin)));
        Quality {
            cost_ns: (0..5).map(batch).min().unwrap_or(0) as f64 / READINGS as f64,
            resolution_ns: clock.delta_as_nanos(0, step.saturating_mul(READINGS)) as f64
                / READINGS as f64,
        }
    }
}

/// Calibrates the clock. Call it before opening a core: a process has one calibration, which the engine
/// would otherwise make at a low priority, where preemption can put it out.
pub fn calibrate_clock() {
    LazyLock::force(&CLOCK);
}

/// Nanoseconds by the processor's counter.
#[inline]
pub(crate) fn now() -> u64 {
    thread_local! {
        /// A thread that is not pinned may move to a CPU whose counter is behind.
        static LATEST: Cell<u64> = const { Cell::new(0) };
    }
    let (clock, origin) = &*CLOCK;
    let now = clock.delta_as_nanos(*origin, clock.raw()).max(LATEST.get());
    LATEST.set(now);
    now
}

/// What the two clocks read at one moment, to within half a round trip.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reading {
    own: u64,
    common: u64,
}

/// Every rank calls this. Rank 0 asks each in turn, and takes the answer that came soonest.
pub(crate) fn compare(core: &mut Core) -> Result<Reading, Error> {
    let mut words = [[0; 8]; 2];
    if core.rank() != Rank(0) {
        for _ in 0..TRIES {
            core.recv(Rank(0), tags::CLOCK, &mut [])?;
            core.send(Rank(0), tags::CLOCK, &now().to_le_bytes())?;
        }
        core.recv(Rank(0), tags::CLOCK, words.as_flattened_mut())?;
        let [own, common] = words.map(u64::from_le_bytes);
        return Ok(Reading { own, common });
    }
    for rank in (1..core.size()).map(Rank) {
        let mut shortest = u64::MAX;
        for _ in 0..TRIES {
            let (asked, mut theirs) = (now(), [0; 8]);
            core.send(rank, tags::CLOCK, &[])?;
            core.recv(rank, tags::CLOCK, &mut theirs)?;
            let trip = now() - asked;
            if trip < shortest {
                (shortest, words) = (trip, [theirs, (asked + trip / 2).to_le_bytes()]);
            }
        }
        core.send(rank, tags::CLOCK, words.as_flattened())?;
    }
    let own = now();
    Ok(Reading { own, common: own })
}

/// A time of this process's on rank 0's clock. The readings from before and after take out drift.
pub(crate) fn in_common([first, last]: [Reading; 2], time: u64) -> u64 {
    let span = |from: u64, to: u64| i128::from(to) - i128::from(from);
    let scaled = span(first.own, time) * span(first.common, last.common);
    (i128::from(first.common) + scaled / span(first.own, last.own).max(1)).max(0) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_and_a_drift_are_taken_out() {
        let readings = [Reading { own: 5000, common: 100 }, Reading { own: 6000, common: 1110 }];
        assert_eq!([5000, 5500, 6000].map(|time| in_common(readings, time)), [100, 605, 1110]);
    }
}
