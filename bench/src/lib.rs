//! Microbenchmarks for spinwire, written against its public API alone.
//!
//! This is the inside of `spinwire bench`. The command line and the JSON are what is kept stable.

mod calls;
mod collective;
mod contents;
mod datagram;
mod handoff;
mod pair;
mod plan;
mod report;
mod rpc;
mod share;
mod steps;
mod timing;

pub use plan::{Buffers, Form, Kind, Length, Plan, Sizes, Test};
pub use report::Report;
use spinwire::{Core, Rank};

/// The tags that the benchmarks use.
mod tags {
    use spinwire::Tag;

    pub const DATA: Tag = Tag(0);
    pub const REPLY: Tag = Tag(1);
    pub const COUNT: Tag = Tag(2);
    pub const SHARE: Tag = Tag(3);
    pub const PLAN: Tag = Tag(4);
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

/// Runs the plan. Every rank of the job calls this, and rank 0 gets the report.
pub fn run(core: &mut Core, plan: &Plan) -> Result<Option<Report>, Error> {
    if core.size() < 2 {
        return Err(Error::Unsuitable("a benchmark needs at least 2 ranks; the job has 1".into()));
    }
    let share = share::take_part(core, plan)?;
    let malformed =
        |error: serde_json::Error| Error::Unsuitable(format!("a rank's results: {error}"));
    if core.rank() != Rank(0) {
        core.send(Rank(0), tags::SHARE, &serde_json::to_vec(&share).map_err(malformed)?)?;
        return Ok(None);
    }
    let mut shares = vec![share];
    for rank in (1..core.size()).map(Rank) {
        let (_, bytes) = core.recv_alloc(rank, tags::SHARE)?;
        shares.push(serde_json::from_slice(&bytes).map_err(malformed)?);
    }
    Ok(Some(Report::new(plan, &shares)))
}
