//! `spinwire bench`: be one rank of a benchmark, or start a job of them.

use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use spinwire::Config;
use spinwire_bench::{Buffers, Error, Form, Length, Plan, Sizes, Test};

use crate::{Failure, Format, launch, parse_duration, print};

const DEFAULT_DURATION: Duration = Duration::from_millis(200);

/// Takes any case, `_` for `-`, and MPI's short names.
fn test_parser() -> impl TypedValueParser<Value = Test> {
    let value = |test: Test| match test.name() {
        name @ "latency" => {
            PossibleValue::new(name).help("Blocking ping-pong; times are half the round trip")
        }
        name @ "rate" => PossibleValue::new(name)
            .help("Windows of 64 non-blocking messages, 8 bytes each by default"),
        name @ "bandwidth" => PossibleValue::new(name).help("The same over a range of sizes"),
        name @ "rpc" => PossibleValue::new(name).help("Echo calls; times are the round trip"),
        name @ "handoff" => PossibleValue::new(name)
            .alias("hand-off")
            .help("A value to another core of the process and back; times are half of that"),
        name @ "datagram" => PossibleValue::new(name)
            .help("Ping-pong on the raw endpoint; times are half the round trip"),
        name @ "broadcast" => PossibleValue::new(name).alias("bcast"),
        name @ "exclusive-scan" => PossibleValue::new(name).aliases(["exclusive_scan", "exscan"]),
        name @ "reduce-scatter" => PossibleValue::new(name).alias("reduce_scatter"),
        name @ "reduce-scatterv" => PossibleValue::new(name).alias("reduce_scatterv"),
        name => PossibleValue::new(name),
    };
    PossibleValuesParser::new(Test::all().map(value)).try_map(move |name| {
        Test::all().find(|&test| value(test).matches(&name, true)).ok_or("no such test")
    })
}

#[derive(Clone, Copy, ValueEnum)]
enum FormName {
    Blocking,
    #[value(alias = "nonblocking")]
    NonBlocking,
    #[value(alias = "persistent")]
    Prepared,
}

#[derive(Clone, Copy, ValueEnum)]
enum BufferSource {
    Heap,
    Engine,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A test of pairs, or a collective of all ranks
    #[arg(ignore_case = true, value_parser = test_parser())]
    test: Test,
    /// Processes to start, when not inside a job [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=launch::MAX_PROCESSES))]
    ranks: Option<u32>,
    /// Fabrics to use (shm,verbs) or to leave out (^shm) [default: SPINWIRE_FABRIC]
    #[arg(long, value_name = "F")]
    fabric: Option<String>,
    /// A size (4KiB), or a range that doubles; for a collective, of one rank's block [default: 1:1M, and 8 for rate, rpc and datagram]
    #[arg(long, value_name = "BYTES|MIN:MAX")]
    size: Option<Sizes>,
    /// Timed iterations at each size
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Time at each size [default: 200ms]
    #[arg(long, value_name = "TIME", conflicts_with = "iters", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Untimed iterations at each size [default: a tenth of the timed part]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// Give each message its own contents, and check every byte and the order, or each result
    #[arg(long)]
    validate: bool,
    /// Where the buffers come from
    #[arg(long, ignore_case = true, default_value = "heap")]
    buffers: BufferSource,
    /// How a collective is called
    #[arg(long, ignore_case = true, default_value = "blocking")]
    form: FormName,
    /// For rpc: start so many calls a second whatever the replies do, and time each from when it was due
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate)]
    rate: Option<f64>,
    /// How to print the results
    #[arg(long, ignore_case = true, default_value = "table")]
    format: Format,
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let tidy = text.trim().trim_end_matches("/s").replace('_', "");
    let scaled = |(suffixes, unit): ([char; 2], f64)| Some((tidy.strip_suffix(suffixes)?, unit));
    let units = [(['k', 'K'], 1e3), (['M', 'M'], 1e6)];
    let (number, unit) = units.into_iter().find_map(scaled).unwrap_or((&tidy, 1.0));
    let rate = number.trim().parse().ok().map(|number: f64| number * unit);
    rate.filter(|rate| (0.01..=1e10).contains(rate))
        .ok_or("give calls a second, such as 5000, 100k or 1.5M")
}

impl Arguments {
    fn plan(&self, config: &Config) -> Plan {
        let test = self.test;
        let time = Length::Time(self.duration.unwrap_or(DEFAULT_DURATION));
        Plan {
            test,
            sizes: self.size.unwrap_or(test.default_sizes()),
            length: self.iters.map_or(time, Length::Iterations),
            warmup: self.warmup,
            validate: self.validate,
            rate: self.rate,
            config: config.clone(),
            buffers: match self.buffers {
                BufferSource::Heap => Buffers::Heap,
                BufferSource::Engine => Buffers::Engine,
            },
            form: match self.form {
                FormName::Blocking => Form::Blocking,
                FormName::NonBlocking => Form::NonBlocking,
                FormName::Prepared => Form::Prepared,
            },
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        match error {
            Error::Unsuitable(_) => Failure::Usage(error.to_string()),
            Error::Engine(error) => error.into(),
            _ => Failure::Failed(error.to_string()),
        }
    }
}

pub fn run(arguments: &Arguments, mut config: Config) -> Result<(), Failure> {
    config.check()?;
    if arguments.rate.is_some() && arguments.test != Test::Rpc {
        return Err(Failure::Usage("--rate is for the rpc test alone".into()));
    }
    if let Some(fabric) = &arguments.fabric {
        config = config.fabric(fabric);
        let renamed =
            |error: spinwire::Error| error.to_string().replacen("SPINWIRE_FABRIC", "--fabric", 1);
        config.check().map_err(|error| Failure::Usage(renamed(error)))?;
    }
    if config.is_in_job() {
        take_part(arguments, config)
    } else if arguments.test == Test::Handoff {
        take_part(arguments, config.cores(arguments.ranks.unwrap_or(2)))
    } else if arguments
        .fabric
        .as_ref()
        .is_some_and(|fabrics| fabrics.trim().eq_ignore_ascii_case("xdp"))
    {
        Err(Failure::Usage(
            "xdp is for ranks on different hosts; start this in a job on two".into(),
        ))
    } else {
        // A setting that names no device here is a wrong call, and not a failure of each rank.
        spinwire::Diagnosis::of_this_host(&config)?;
        let program = std::env::current_exe().map_err(|error| {
            Failure::Failed(format!("cannot find this program to start it again: {error}"))
        })?;
        launch::run(&launch::Arguments {
            processes: arguments.ranks.unwrap_or(2),
            cores: Some(1),
            keep_going: false,
            command: std::iter::once(program.into()).chain(std::env::args_os().skip(1)).collect(),
        })
    }
}

fn take_part(arguments: &Arguments, config: Config) -> Result<(), Failure> {
    let plan = arguments.plan(&config);
    // Its job must leave the interface's queues to the endpoints.
    let config = if plan.test == Test::Datagram { config.fabric("^xdp") } else { config };
    let reports = spinwire::run(config, |core| match arguments.ranks {
        Some(ranks) if ranks != core.size() => {
            Err(Error::Unsuitable(format!("--ranks is {ranks}, but this job has {}", core.size())))
        }
        _ => spinwire_bench::run(core, &plan),
    })?;
    let Some(report) = reports.into_iter().flatten().next() else { return Ok(()) };
    print(&match arguments.format {
        Format::Table => report.to_string(),
        Format::Json => report.to_json() + "\n",
    })
}
