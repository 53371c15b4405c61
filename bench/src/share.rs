//! One rank's part in a benchmark.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use spinwire::{Core, Counter, Rank};

use crate::plan::{Plan, Test};
use crate::timing::Timing;
use crate::{Error, collective, datagram, handoff, pair, rpc, tags};

/// What one rank adds to the report.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Share {
    /// The fabric to its partner, in a test of pairs.
    pub fabric: Option<String>,
    /// How many of the higher ranks each fabric reaches.
    pub reaches: BTreeMap<String, u64>,
    pub counters: BTreeMap<String, u64>,
    /// One for each size, or none if the rank timed nothing.
    pub timings: Vec<Timing>,
}

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Share, Error> {
    agree(core, plan)?;
    let before: Vec<_> = core.counters().iter().collect();
    let (timings, partner) = match plan.test {
        Test::Collective(kind) => (collective::take_part(core, plan, kind)?, None),
        Test::Datagram => return datagram::take_part(core, plan),
        Test::Rpc => (rpc::take_part(core, plan)?, pair::partner(core)),
        Test::Handoff => (handoff::take_part(core, plan)?, None),
        _ => (pair::take_part(core, plan)?, pair::partner(core)),
    };
    let since = |(counter, before): (Counter, u64)| {
        (
            counter.name().to_owned(),
            core.counters().get(counter) - if counter == Counter::PinnedBytes { 0 } else { before },
        )
    };
    let counters = before.into_iter().map(since).collect();
    let mut reaches = BTreeMap::new();
    for fabric in (core.rank().0..core.size()).filter_map(|rank| core.fabric_to(Rank(rank))) {
        *reaches.entry(fabric.to_string()).or_default() += 1;
    }
    let fabric = partner.and_then(|rank| core.fabric_to(rank)).map(|fabric| fabric.to_string());
    Ok(Share { fabric, reaches, counters, timings })
}

/// Ranks that were started by hand may have been given different arguments, and would hang.
fn agree(core: &mut Core, plan: &Plan) -> Result<(), Error> {
    let (own, size) = (core.rank(), core.size());
    let [next, previous] = [1, size - 1].map(|places| Rank((own.0 + places) % size));
    let arguments = format!("{:?}", (plan.test, plan.sizes, plan.validate));
    core.send(next, tags::PLAN, arguments.as_bytes())?;
    if *core.recv_alloc(previous, tags::PLAN)?.1 != *arguments.as_bytes() {
        let problem =
            format!("ranks {own} and {previous} differ in their test, --size or --validate");
        return Err(Error::Unsuitable(problem));
    }
    Ok(())
}
