//! One rank's part in a benchmark.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use spinwire::{Core, Counter, Counters, Rank};

use crate::measuring::clock;
use crate::measuring::pulse::{self, Log};
use crate::measuring::system::{Machine, Noise};
use crate::measuring::timing::Timing;
use crate::plan::{Plan, Test};
use crate::workloads::{collective, datagram, echo, handoff, incast, jitter, one_sided, pair, rpc};
use crate::{Error, tags};

/// What one rank adds to the report. Its times are on rank 0's clock.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Share {
    /// The one rank that it deals with, if there is such a one, and the fabric to that.
    pub peer: Option<u32>,
    pub fabric: Option<String>,
    /// How many of the higher ranks each fabric reaches.
    pub reaches: BTreeMap<String, u64>,
    pub counters: BTreeMap<String, u64>,
    /// One for each size, or none if the rank timed nothing.
    pub timings: Vec<Timing>,
    pub machine: Machine,
    pub cpu: Option<u32>,
    pub noise: Noise,
    /// The largest share of any size's time for which it was kept from its CPU.
    pub cpu_taken: f64,
}

pub(crate) fn counts(counters: &Counters) -> BTreeMap<String, u64> {
    let kept = counters
        .iter()
        .filter(|&(counter, _)| !counter.is_level() || counter == Counter::PinnedBytes);
    kept.map(|(counter, count)| (counter.name().into(), count)).collect()
}

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<(Share, Log), Error> {
    if core.rank() == Rank(0) {
        plan.progress.show();
    }
    agree(core, plan)?;
    let (machine, first) = (Machine::here(), clock::compare(core)?);
    pulse::start(core);
    let mut share = work(core, plan)?;
    let readings = [first, clock::compare(core)?];
    for samples in share.timings.iter_mut().map(|timing| &mut timing.samples) {
        let ends =
            samples.slowest.iter_mut().chain(&mut samples.episodes).map(|span| &mut span.end);
        for time in ends.chain([&mut samples.start, &mut samples.end]) {
            *time = clock::in_common(readings, *time);
        }
    }
    for fabric in (core.rank().0..core.size()).filter_map(|rank| core.fabric_to(Rank(rank))) {
        *share.reaches.entry(fabric.to_string()).or_default() += 1;
    }
    let log = pulse::finish(readings);
    Ok((Share { machine, cpu: core.cpu(), cpu_taken: log.cpu_taken, ..share }, log))
}

fn work(core: &mut Core, plan: &Plan) -> Result<Share, Error> {
    let (noise_before, mut counts_before) = (Noise::so_far(core.cpu()), counts(core.counters()));
    let (mut endpoint, mut own_noise) = (None, None);
    let (timings, peer) = match plan.test {
        Test::Collective(kind) => (collective::take_part(core, plan, kind)?, None),
        Test::Rpc => (rpc::take_part(core, plan)?, pair::partner(core)),
        Test::Put | Test::Get | Test::Atomic => {
            (one_sided::take_part(core, plan)?, pair::partner(core))
        }
        Test::Handoff => (handoff::take_part(core, plan)?, handoff::partner(core)),
        Test::Incast => (incast::take_part(core, plan)?, Some(incast::TARGET)),
        Test::Datagram => {
            let share = endpoint.insert(datagram::take_part(core, plan)?);
            (std::mem::take(&mut share.timings), pair::partner(core))
        }
        Test::Jitter => {
            let (timings, noise) = jitter::take_part(core, plan)?;
            own_noise = Some(noise);
            (timings, None)
        }
        Test::Pairs => return Err(Error::Unsuitable("pairs forms its own job".into())),
        Test::Latency if plan.rate.is_some() => (echo::take_part(core, plan)?, pair::partner(core)),
        Test::Latency | Test::Rate | Test::Bandwidth | Test::Bibandwidth | Test::Overlap => {
            (pair::take_part(core, plan)?, pair::partner(core))
        }
    };
    let share = endpoint.unwrap_or_else(|| {
        counts_before.remove(Counter::PinnedBytes.name());
        let mut counters = counts(core.counters());
        counters
            .iter_mut()
            .for_each(|(name, count)| *count -= counts_before.get(name).unwrap_or(&0));
        let fabric = peer.and_then(|rank| core.fabric_to(rank)).map(|fabric| fabric.to_string());
        Share { fabric, counters, ..Share::default() }
    });
    let noise = own_noise.unwrap_or_else(|| Noise::so_far(core.cpu()).since(&noise_before));
    Ok(Share { peer: peer.map(|rank| rank.0), timings, noise, ..share })
}

/// Ranks that were started by hand may have been given different arguments, and would hang.
fn agree(core: &mut Core, plan: &Plan) -> Result<(), Error> {
    let (own, size) = (core.rank(), core.size());
    let [next, previous] = [1, size - 1].map(|places| Rank((own.0 + places) % size));
    let Plan { test, sizes, validate, touch, window, runs, bulk, rate, .. } = plan;
    let ways = (validate, plan.is_long(), touch, window, runs, bulk, rate.is_some());
    let (arguments, theirs) =
        (format!("{test:?} {sizes:?} {ways:?}"), core.irecv_alloc(previous, tags::PLAN));
    core.send(next, tags::PLAN, arguments.as_bytes())?;
    if *core.wait(theirs).into_result()?.1 != *arguments.as_bytes() {
        let problem = format!(
            "ranks {own} and {previous} differ in their test, --size, --duration or another option"
        );
        return Err(Error::Unsuitable(problem));
    }
    Ok(())
}
