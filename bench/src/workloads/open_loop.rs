//! Starting round trips as they fall due, and timing each from then.

use std::collections::VecDeque;
use std::time::Duration;

use spinwire::Core;

use super::schedule::Schedule;
use crate::Error;
use crate::measuring::recorder::Recorder;
use crate::measuring::timing::Timing;
use crate::measuring::{clock, pulse};
use crate::plan::Plan;

/// How many round trips of this size may be under way. Later ones start late, and the delay counts.
pub(super) fn most_open(size: usize) -> usize {
    ((64 << 20) / size.max(1)).clamp(1, 128)
}

pub(super) trait RoundTrips {
    type Open;

    /// `None` if too many are under way.
    fn start(&mut self, core: &mut Core) -> Option<Self::Open>;
    fn has_ended(open: &Self::Open, core: &mut Core) -> bool;
    fn finish(&mut self, core: &mut Core, open: Self::Open) -> Result<(), Error>;
}

pub(super) fn measure(
    core: &mut Core,
    plan: &Plan,
    trips: &mut impl RoundTrips,
    rate: f64,
) -> Result<Timing, Error> {
    as_due(core, plan, trips, Schedule { rate, length: plan.warmup_length(), is_warmup: true })?;
    as_due(core, plan, trips, Schedule { rate, length: plan.length, is_warmup: false })
}

fn as_due<T: RoundTrips>(
    core: &mut Core,
    plan: &Plan,
    trips: &mut T,
    schedule: Schedule,
) -> Result<Timing, Error> {
    let mut open = VecDeque::with_capacity(most_open(0));
    let (mut started, mut waited, mut recorder) = (0_u64, Duration::ZERO, Recorder::start(plan));
    let start = clock::now();
    loop {
        let (now, due) = (clock::now(), start.saturating_add(schedule.due(started)));
        pulse::beat_at(now);
        // The last has its share of the time, as all others do.
        let elapsed = Duration::from_nanos(now.max(due) - start);
        let is_over = schedule.is_over(started, now - start)?;
        if is_over && open.is_empty() {
            let (waited, samples) = (Some(waited), recorder.finish());
            return Ok(Timing {
                iterations: started,
                elapsed,
                waited,
                samples,
                ..Timing::default()
            });
        }
        if !is_over
            && due <= now
            && let Some(trip) = trips.start(core)
        {
            open.push_back((trip, due));
            started += 1;
        }
        core.poll();
        while open.front().is_some_and(|(trip, _)| T::has_ended(trip, core))
            && let Some((trip, due)) = open.pop_front()
        {
            let now = clock::now();
            trips.finish(core, trip)?;
            recorder.record(now - due, now);
            waited += Duration::from_nanos(now - due);
        }
    }
}
