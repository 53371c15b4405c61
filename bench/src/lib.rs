//! Microbenchmarks for spinwire, written against its public API alone.
//!
//! This is the inside of `spinwire bench`. The command line and the JSON are what is kept stable.

mod cluster;
mod measuring;
mod plan;
mod progress;
mod report;
mod share;
mod sizes;
mod workloads;

pub use cluster::{Acceptance, Differences, Thresholds, accept, differences};
pub use measuring::clock::calibrate_clock;
use measuring::timeline::Timeline;
pub use plan::{Buffers, Form, Kind, Length, Plan, Test};
pub use progress::Progress;
pub use report::{Comparison, Metric, Report, text};
pub use sizes::{Sizes, parse_size};
use spinwire::{Core, Rank};

/// The tags that the benchmarks use.
mod tags {
    use spinwire::Tag;

    pub const DATA: Tag = Tag(0);
    pub const REPLY: Tag = Tag(1);
    pub const COUNT: Tag = Tag(2);
    pub const SHARE: Tag = Tag(3);
    pub const PLAN: Tag = Tag(4);
    pub const CLOCK: Tag = Tag(5);
    pub const BULK: Tag = Tag(6);
}

/// Why a benchmark did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call into the engine failed.
    #[error(transparent)]
    Engine(#[from] spinwire::Error),
    /// The job does not suit the plan.
    #[error("{0}")]
    Unsuitable(String),
    /// A raw datagram did not get through, and nothing sends it again.
    #[error("a datagram was lost: {0}")]
    Lost(String),
    /// A message was not what was sent, or a result not what it should be.
    #[error("validation failed: {0}")]
    Difference(String),
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Unsuitable(format!("a rank's results: {error}; are all of one release?"))
    }
}

/// Runs the plan. Every rank of the job calls this, and rank 0 gets the report.
pub fn run(core: &mut Core, plan: &Plan) -> Result<Option<Report>, Error> {
    if core.size() < 2 && plan.test != Test::Jitter {
        return Err(Error::Unsuitable("a benchmark needs at least 2 ranks; the job has 1".into()));
    }
    let runs = (0..plan.runs.max(1)).filter_map(|_| run_once(core, plan).transpose());
    Ok(Report::of_runs(runs.collect::<Result<_, _>>()?))
}

fn run_once(core: &mut Core, plan: &Plan) -> Result<Option<Report>, Error> {
    let (share, log) = share::take_part(core, plan)?;
    let (mut shares, mut timeline) = (Vec::new(), Timeline::default());
    if core.rank() == Rank(0) {
        let mut keep = |mut share: share::Share| {
            timeline.absorb(&mut share.timings);
            shares.push(share);
        };
        keep(share);
        for rank in (1..core.size()).map(Rank) {
            keep(serde_json::from_slice(&core.recv_alloc(rank, tags::SHARE)?.1)?);
        }
    } else {
        core.send(Rank(0), tags::SHARE, &serde_json::to_vec(&share)?)?;
    }
    let tails = measuring::tail::explain(core, plan, &shares, &log)?;
    Ok((core.rank() == Rank(0)).then(|| Report::new(plan, &shares, timeline, tails)))
}
