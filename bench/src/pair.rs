//! How the two ranks of a pair go through a plan. The leader times, and tells the follower how
//! many iterations come next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use spinwire::{Core, Rank};

use crate::plan::{Length, Plan};
use crate::steps::Steps;
use crate::{Error, tags};

/// What one rank adds to the report.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Share {
    pub fabric: Option<String>,
    /// How many of the higher ranks each fabric reaches.
    pub reaches: BTreeMap<String, u64>,
    pub counters: BTreeMap<String, u64>,
    /// One for each size if the rank led a pair, and otherwise none.
    pub timings: Vec<Timing>,
}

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

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Share, Error> {
    let (own, pairs) = (core.rank(), core.size() / 2);
    let partner = match own.0 / pairs {
        0 => Rank(own.0 + pairs),
        1 if own.0 < 2 * pairs => Rank(own.0 - pairs),
        _ => return Ok(Share::default()),
    };
    agree(core, partner, plan)?;
    let before: Vec<_> = core.counters().iter().collect();
    let mut timings = Vec::new();
    for size in plan.sizes.iter() {
        let mut steps = Steps::new(plan, (own, partner), size)?;
        if own < partner {
            lead(core, partner, &mut steps, plan.warmup_length())?;
            timings.push(lead(core, partner, &mut steps, plan.length)?);
            core.send(partner, tags::COUNT, &0_u64.to_le_bytes())?;
        } else {
            follow(core, partner, &mut steps)?;
        }
    }
    let since = |(counter, before): (spinwire::Counter, u64)| {
        (counter.name().to_owned(), core.counters().get(counter) - before)
    };
    let counters = before.into_iter().map(since).collect();
    let mut reaches = BTreeMap::new();
    for fabric in (own.0..core.size()).filter_map(|rank| core.fabric_to(Rank(rank))) {
        *reaches.entry(fabric.to_string()).or_default() += 1;
    }
    Ok(Share {
        reaches,
        fabric: core.fabric_to(partner).map(|fabric| fabric.to_string()),
        counters,
        timings,
    })
}

/// Ranks that were started by hand may have been given different arguments, and would hang.
fn agree(core: &mut Core, partner: Rank, plan: &Plan) -> Result<(), Error> {
    let own = format!("{:?}", (plan.test, plan.sizes, plan.validate));
    core.send(partner, tags::COUNT, own.as_bytes())?;
    if *core.recv_alloc(partner, tags::COUNT)?.1 != *own.as_bytes() {
        let own = core.rank();
        let problem =
            format!("ranks {own} and {partner} differ in their test, --size or --validate");
        return Err(Error::Unsuitable(problem));
    }
    Ok(())
}

fn lead(
    core: &mut Core,
    partner: Rank,
    steps: &mut Steps,
    length: Length,
) -> Result<Timing, Error> {
    let (mut timing, mut times) = (Timing::default(), histogram());
    while let Some(count) = next_count(length, &timing) {
        core.send(partner, tags::COUNT, &count.to_le_bytes())?;
        core.recv(partner, tags::COUNT, &mut [])?;
        let start = Instant::now();
        // From one lap to the next is a whole iteration. What comes before the first and after
        // the last make up one more.
        let mut first = start;
        steps.lead(core, || first = Instant::now())?;
        let mut last = first;
        for _ in 1..count {
            steps.lead(core, || {
                let now = Instant::now();
                times
                    .saturating_record((now - std::mem::replace(&mut last, now)).as_nanos() as u64);
            })?;
        }
        let end = Instant::now();
        times.saturating_record(((first - start) + (end - last)).as_nanos() as u64);
        timing.iterations += count;
        timing.elapsed += end - start;
    }
    let samples = times.iter_recorded().map(|bin| (bin.value_iterated_to(), bin.count_at_value()));
    Ok(Timing { samples: samples.collect(), ..timing })
}

/// A timed run goes in stretches that grow, each aimed at the time that is left.
fn next_count(length: Length, so_far: &Timing) -> Option<u64> {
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

fn follow(core: &mut Core, partner: Rank, steps: &mut Steps) -> Result<(), Error> {
    loop {
        let mut count = [0; 8];
        core.recv(partner, tags::COUNT, &mut count)?;
        if count == [0; 8] {
            return Ok(());
        }
        core.send(partner, tags::COUNT, &[])?;
        (0..u64::from_le_bytes(count)).try_for_each(|_| steps.follow(core))?;
    }
}
