//! One pair's measurements, from either end.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use spinwire::{Core, Counter, FabricKind, Rank};

use crate::Error;
use crate::measuring::timing::Timing;
use crate::plan::{Length, Plan, Test};
use crate::report::median;
use crate::workloads::pair;
use crate::workloads::steps::Steps;

/// It fills at least one datagram on any fabric.
const FULL_SIZE: usize = 16 << 10;
/// Far longer than a link takes to find its datagram size.
const SIZING: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum PairTestStage {
    #[default]
    Latency,
    FullSize,
    Bandwidth,
}

/// Datagrams that an end has sent, sent again, and got twice.
pub(super) type Counts = [u64; 3];

/// What one end has seen. It has the times of what it has led.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Half {
    pub latency_ns: Option<u64>,
    pub full_size_latency_ns: Option<u64>,
    pub mb_per_s: Option<f64>,
    /// The longest datagram that gets to the other end, and the longest that should.
    pub datagram: Option<[usize; 2]>,
    /// In ping-pong, where nothing is lost to congestion.
    pub quiet: Counts,
    pub retransmits: u64,
    pub port: Option<String>,
    /// The first message that was not what was sent.
    pub difference: Option<String>,
    pub stage: PairTestStage,
    /// Why it got no further than `stage`.
    pub failure: Option<String>,
}

/// The longest that a pair may take. A dead one ends sooner, with the peer time-out.
pub(super) fn limit(plan: &Plan) -> Duration {
    match plan.length {
        Length::Time(time) => time
            .saturating_mul(8)
            .saturating_add(Duration::from_secs(60))
            .min(Duration::from_secs(1 << 24)),
        Length::Iterations(_) => Duration::from_secs(600),
    }
}

fn counts(core: &Core) -> Counts {
    [Counter::DatagramsSent, Counter::Retransmits, Counter::Duplicates]
        .map(|it| core.counters().get(it))
}

pub(super) fn run(core: &mut Core, plan: &Plan, fabric: FabricKind, partner: Rank) -> Half {
    let (mut half, before) = (Half::default(), counts(core));
    let ended = match core.fabric_to(partner) {
        Some(other) if other != fabric => Err(format!("it would use {other}")),
        _ => core
            .with_timeout(limit(plan), |core| half.measure(core, plan, partner))
            .map_err(|it| it.to_string()),
    };
    Half {
        retransmits: counts(core)[1] - before[1],
        failure: ended.err(),
        port: core.port().filter(|_| fabric == FabricKind::Verbs),
        ..half
    }
}

impl Half {
    fn measure(&mut self, core: &mut Core, plan: &Plan, partner: Rank) -> Result<(), Error> {
        let (is_first, before) = (core.rank() < partner, counts(core));
        let mut time = |core: &mut Core, test, size, is_leader| {
            let mut steps =
                Steps::new(core, &Plan { test, ..plan.clone() }, (partner, is_leader), size)?;
            steps.first_difference = Some(self.difference.take());
            let timing = pair::at_size(core, plan, &mut steps);
            self.difference = steps.first_difference.flatten();
            timing
        };
        let one_way = |timing: Timing| median(&timing) / 2;
        self.latency_ns = time(core, Test::Latency, 8, is_first)?.map(one_way);

        self.stage = PairTestStage::FullSize;
        let start = Instant::now();
        while core.link_to(partner).is_some_and(|link| link.is_trying) && start.elapsed() < SIZING {
            core.poll();
        }
        self.datagram = core.link_to(partner).map(|link| [link.datagram, link.full_datagram]);
        self.full_size_latency_ns = time(core, Test::Latency, FULL_SIZE, is_first)?.map(one_way);
        self.quiet = std::array::from_fn(|at| counts(core)[at] - before[at]);

        self.stage = PairTestStage::Bandwidth;
        let size = plan.each_size().last().copied().unwrap_or(0);
        for is_leader in [is_first, !is_first] {
            if let Some(Timing { iterations, elapsed, .. }) =
                time(core, Test::Bandwidth, size, is_leader)?
            {
                self.mb_per_s = Some(
                    iterations as f64 * (plan.window * size) as f64 / elapsed.as_secs_f64() / 1e6,
                );
            }
        }
        Ok(())
    }
}
