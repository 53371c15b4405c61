//! `spinwire doctor`: the machine, the plan for it, and what to mend.

use std::path::PathBuf;

use spinwire::{Config, Diagnosis};

use crate::{Failure, Format, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// Cores to plan for [default: SPINWIRE_CORES, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    cores: Option<u32>,
    /// Plan for the machine in this file, from `lstopo --of xml`
    #[arg(long, value_name = "FILE.xml")]
    topology: Option<PathBuf>,
    /// How to print the report
    #[arg(long, ignore_case = true, default_value = "table")]
    format: Format,
}

pub fn run(arguments: &Arguments, mut config: Config) -> Result<(), Failure> {
    if let Some(cores) = arguments.cores {
        config = config.cores(cores);
    }
    // Every process takes part first, so that one host's trouble leaves none waiting.
    let is_in_job = config.is_in_job() && arguments.topology.is_none();
    let (job, met) = match is_in_job.then(|| spinwire_bench::differences(&config)) {
        Some(Ok(None)) => return Ok(()),
        Some(Ok(job)) => (job, Ok(())),
        Some(Err(error)) => (None, Err(error.into())),
        None => (None, Ok(())),
    };
    let diagnosis = match &arguments.topology {
        Some(file) => {
            Diagnosis::of_topology(&config, file).map_err(|error| Failure::Usage(error.to_string()))
        }
        None => Diagnosis::of_this_host(&config).map_err(Failure::from),
    };
    // Whichever half there is gets printed.
    let report = Report { diagnosis: diagnosis.as_ref().ok(), job };
    let text = match arguments.format {
        _ if report.diagnosis.is_none() && report.job.is_none() => String::new(),
        Format::Table => {
            let halves =
                [report.diagnosis.map(Diagnosis::to_string), report.job.map(|job| job.to_string())];
            Vec::from_iter(halves.into_iter().flatten()).join("\n")
        }
        Format::Json => {
            serde_json::to_string(&report).map_err(|error| Failure::Failed(error.to_string()))?
                + "\n"
        }
    };
    print(&text).and(diagnosis.map(drop)).and(met)
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    diagnosis: Option<&'a Diagnosis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<spinwire_bench::Differences>,
}
