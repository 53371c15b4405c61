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
    // Every process takes part first, so that one host's trouble is reported, and leaves none
    // waiting.
    let job = match config.is_in_job() && arguments.topology.is_none() {
        true => match spinwire_bench::differences(&config)? {
            None => return Ok(()),
            differences => differences,
        },
        false => None,
    };
    let diagnosis = match &arguments.topology {
        Some(file) => Diagnosis::of_topology(&config, file)
            .map_err(|error| Failure::Usage(error.to_string()))?,
        None => Diagnosis::of_this_host(&config)?,
    };
    print(&match arguments.format {
        Format::Table => {
            format!("{diagnosis}{}", job.map(|job| format!("\n{job}")).unwrap_or_default())
        }
        Format::Json => {
            let json = serde_json::to_string(&Json { diagnosis, job });
            json.map_err(|error| Failure::Failed(error.to_string()))? + "\n"
        }
    })
}

#[derive(serde::Serialize)]
struct Json {
    #[serde(flatten)]
    diagnosis: Diagnosis,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<spinwire_bench::Differences>,
}
