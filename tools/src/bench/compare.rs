//! `spinwire bench compare`.

use std::path::PathBuf;

use spinwire_bench::{Comparison, Metric};

use super::numbers::parse_share;
use crate::{Failure, print, say};

#[derive(Clone, Copy, clap::ValueEnum)]
enum MetricName {
    Mean,
    #[value(alias = "median")]
    P50,
    P99,
    #[value(name = "p99.9", alias = "p999")]
    P999,
    Max,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The earlier report, from --format json
    #[arg(value_name = "A.json")]
    before: PathBuf,
    /// The later one
    #[arg(value_name = "B.json")]
    after: PathBuf,
    /// Exit with 1 if B takes longer than A by more than this at any size, such as 10%
    #[arg(long, value_name = "PERCENT", value_parser = parse_share)]
    fail_above: Option<f64>,
    /// The figure that --fail-above goes by
    #[arg(long, ignore_case = true, default_value = "mean", requires = "fail_above")]
    metric: MetricName,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let comparison = Comparison::of(&arguments.before, &arguments.after).map_err(Failure::Usage)?;
    print(&comparison.to_string())?;
    let metric = match arguments.metric {
        MetricName::Mean => Metric::Mean,
        MetricName::P50 => Metric::P50,
        MetricName::P99 => Metric::P99,
        MetricName::P999 => Metric::P999,
        MetricName::Max => Metric::Max,
    };
    let unjudged = comparison.unjudged(metric);
    if !unjudged.is_empty() {
        say(format_args!(
            "warning: --metric has too few samples at {}, and is not judged there",
            unjudged.join(", ")
        ));
    }
    let regression = arguments.fail_above.and_then(|limit| comparison.regression(metric, limit));
    regression.map_or(Ok(()), |regression| Err(Failure::Failed(regression)))
}
