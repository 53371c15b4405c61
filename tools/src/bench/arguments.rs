//! What `spinwire bench` can be told.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use spinwire::Config;
use spinwire_bench::{Buffers, Form, Kind, Length, Plan, Sizes, Test, Thresholds, parse_size};

use super::compare;
use super::numbers::{parse_bandwidth, parse_factor, parse_rate, parse_share};
use crate::{Failure, invocation, launch, parse_duration};

const DEFAULT_MAX_LOSS: f64 = 0.005;

/// Takes any case, `_` for `-`, and MPI's short names.
fn test_parser() -> impl TypedValueParser<Value = Test> {
    let value = |test: Test| match test.name() {
        name @ "latency" => {
            PossibleValue::new(name).help("Blocking ping-pong; times are half the round trip")
        }
        name @ "rate" => PossibleValue::new(name)
            .help("Windows of non-blocking messages, 8 bytes each by default"),
        name @ "bandwidth" => PossibleValue::new(name).help("The same over a range of sizes"),
        name @ "bibandwidth" => {
            PossibleValue::new(name).alias("bibw").help("The same in both directions at once")
        }
        name @ "overlap" => {
            PossibleValue::new(name).help("The share of an exchange that computing hides")
        }
        name @ "rpc" => PossibleValue::new(name).help("Echo calls; times are the round trip"),
        name @ "put" => PossibleValue::new(name).help("A one-sided put and its flush"),
        name @ "get" => PossibleValue::new(name).help("A one-sided get"),
        name @ "atomic" => PossibleValue::new(name).help("A one-sided fetch-and-add of 8 bytes"),
        name @ "handoff" => PossibleValue::new(name)
            .alias("hand-off")
            .help("A value to another core of the process and back; times are half of that"),
        name @ "datagram" => PossibleValue::new(name)
            .help("Ping-pong on the raw endpoint; times are half the round trip"),
        name @ "incast" => {
            PossibleValue::new(name).help("Windows from every rank to rank 0 at once")
        }
        name @ "jitter" => PossibleValue::new(name)
            .help("The host's own noise, as gaps between readings of the clock"),
        name @ "pairs" => PossibleValue::new(name)
            .help("Every pair of hosts; it names the bad ones, and then exits with 1"),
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

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
    Osu,
}

#[derive(clap::Subcommand)]
pub enum Other {
    /// Show what has changed between two reports in JSON
    Compare(compare::Arguments),
}

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub struct Arguments {
    #[command(subcommand)]
    pub other: Option<Other>,
    /// A test, or a collective of all ranks
    #[arg(required = true, ignore_case = true, value_parser = test_parser())]
    pub test: Option<Test>,
    /// Processes to start, when not inside a job [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=launch::MAX_PROCESSES))]
    pub ranks: Option<u32>,
    /// Fabrics to use (shm,verbs) or to leave out (^shm) [default: SPINWIRE_FABRIC]
    #[arg(long, value_name = "F")]
    pub fabric: Option<String>,
    /// RDMA ports or interfaces to use (mlx5_0:1) or to leave out (^eth0) [default: SPINWIRE_DEVICE]
    #[arg(long, value_name = "D")]
    pub device: Option<String>,
    /// Sizes (8,100,4KiB), or a range that doubles; for a collective, of one rank's block [default: 1:1M; 8 for rate, rpc and datagram; 64KiB for incast and pairs]
    #[arg(long, value_name = "BYTES,..|MIN:MAX")]
    pub size: Option<Sizes>,
    /// Sizes as the OSU benchmarks take them: up to MAX, from MIN to MAX, or from MIN on
    #[arg(short, long, value_name = "[MIN:]MAX", conflicts_with = "size", value_parser = Sizes::from_osu)]
    message_size: Option<Sizes>,
    /// Timed iterations at each size
    #[arg(short, long, alias = "iterations", value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub iters: Option<u64>,
    /// Time at each size; from 1s on, the tail is shown [default: 200ms, and 2s for jitter]
    #[arg(long, value_name = "TIME", conflicts_with = "iters", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// Untimed iterations at each size [default: a tenth of the timed part]
    #[arg(short = 'x', long, value_name = "N")]
    pub warmup: Option<u64>,
    /// Give each message its own contents, and check every byte and the order, or each result
    #[arg(short = 'c', long, alias = "validation")]
    pub validate: bool,
    /// For rate, bandwidth and bibandwidth: start each window of sends in one batch scope
    #[arg(long)]
    batch: bool,
    /// Write each buffer before an iteration and read it after, outside the timed part
    #[arg(long)]
    touch: bool,
    /// The messages in a window [default: 64]
    #[arg(short = 'W', long, alias = "window-size", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=16384))]
    window: Option<u32>,
    /// Make so many whole runs, and give the median and the spread
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeat: Option<u32>,
    /// For latency: keep messages of this size flowing beside those that are timed
    #[arg(long, value_name = "BYTES", conflicts_with = "rate", value_parser = parse_size)]
    bulk: Option<usize>,
    /// Where the buffers come from [default: heap]
    #[arg(long, ignore_case = true)]
    buffers: Option<BufferSource>,
    /// How a collective is called [default: blocking]
    #[arg(long, ignore_case = true)]
    form: Option<FormName>,
    /// For rpc and latency: start so many round trips a second whatever the replies do, and time each from when it was due
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate)]
    pub rate: Option<f64>,
    /// How to print the results
    #[arg(long, help_heading = "Output", ignore_case = true, default_value = "table")]
    pub format: Format,
    /// In a table, show the results over time and by rank, the worst samples and their cause
    #[arg(long, help_heading = "Output")]
    pub tail: bool,
    /// Also write an HdrHistogram interval log
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    pub hlog: Option<PathBuf>,
    /// Also write a page with charts
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Show progress on standard error even if that is no terminal, as under a launcher
    #[arg(long, help_heading = "Output", overrides_with = "progress")]
    pub progress: bool,
    /// The share of datagrams that a pair may lose [default: 0.5%]
    #[arg(long, help_heading = "For pairs", value_name = "PERCENT", value_parser = parse_share)]
    max_loss: Option<f64>,
    /// The longest one-way latency that a pair may have, such as 3us
    #[arg(long, help_heading = "For pairs", value_name = "TIME", value_parser = parse_duration)]
    max_latency: Option<Duration>,
    /// The least bandwidth that a pair must have, such as 11GB/s or 90Gbit/s
    #[arg(long, help_heading = "For pairs", value_name = "RATE", value_parser = parse_bandwidth)]
    min_bandwidth: Option<f64>,
    /// How many times worse than the median pair's those two may be [default: 3 and 1.5, if no hosts share a machine]
    #[arg(long, help_heading = "For pairs", value_name = "FACTOR", value_parser = parse_factor)]
    tolerance: Option<f64>,
}

impl Arguments {
    /// Refuses what the test would pass over.
    pub fn check(&self, test: Test) -> Result<(), Failure> {
        let has_thresholds = self.max_loss.or(self.min_bandwidth).or(self.tolerance).is_some()
            || self.max_latency.is_some();
        let by_size =
            self.hlog.is_some() || self.tail || matches!(self.format, Format::Osu | Format::Csv);
        let problem = match test {
            _ if self.rate.is_some() && !matches!(test, Test::Rpc | Test::Latency) => {
                "--rate is for the rpc and latency tests alone"
            }
            _ if self.batch
                && !matches!(test, Test::Rate | Test::Bandwidth | Test::Bibandwidth) =>
            {
                "--batch is for the rate, bandwidth and bibandwidth tests alone"
            }
            _ if self.ranks == Some(1) && test != Test::Jitter => {
                "--ranks is 1, but this test needs at least 2"
            }
            Test::Pairs if by_size => {
                "pairs has no --hlog, --tail, or --format osu or csv; it has --html and --format json"
            }
            _ if has_thresholds && test != Test::Pairs => {
                "--max-loss, --max-latency, --min-bandwidth and --tolerance are for the pairs test alone"
            }
            _ if self.hlog.is_some() && self.hlog == self.html => {
                "--hlog and --html name the same file"
            }
            _ => return Ok(()),
        };
        Err(Failure::Usage(problem.into()))
    }

    pub fn thresholds(&self) -> Thresholds {
        Thresholds {
            max_loss: self.max_loss.unwrap_or(DEFAULT_MAX_LOSS),
            max_latency: self.max_latency,
            min_mb_per_s: self.min_bandwidth,
            tolerance: self.tolerance,
        }
    }

    /// The options that have been given, and do nothing in this test.
    pub fn ignored(&self, test: Test) -> impl Iterator<Item = &'static str> {
        use Test::*;
        let (is_collective, is_barrier) =
            (matches!(test, Collective(_)), test == Collective(Kind::Barrier));
        let has_one_size = is_barrier || matches!(test, Atomic | Handoff | Jitter);
        let can_touch =
            !has_one_size && !matches!(test, Datagram | Incast | Pairs) && self.rate.is_none();
        let options = [
            ("--size", self.size.is_some() || self.message_size.is_some(), !has_one_size),
            ("--touch", self.touch, can_touch),
            ("--window", self.window.is_some(), test.has_window()),
            ("--repeat", self.repeat.is_some(), test != Pairs),
            ("--bulk", self.bulk.is_some(), test == Latency),
            (
                "--buffers",
                self.buffers.is_some(),
                !has_one_size && !is_collective && test != Datagram,
            ),
            ("--form", self.form.is_some(), is_collective),
            ("--validate", self.validate, !is_barrier && test != Jitter),
            ("--warmup", self.warmup.is_some(), test != Jitter),
            ("--fabric", self.fabric.is_some(), !matches!(test, Handoff | Jitter)),
            ("--device", self.device.is_some(), !matches!(test, Handoff | Jitter)),
        ];
        options
            .into_iter()
            .filter(|&(_, is_given, applies)| is_given && !applies)
            .map(|(name, ..)| name)
    }

    pub fn plan(&self, test: Test, config: &Config) -> Plan {
        let (usual, applies) = (Plan::new(test), |name| self.ignored(test).all(|it| it != name));
        let length = self.iters.map(Length::Iterations).or(self.duration.map(Length::Time));
        Plan {
            sizes: self.size.clone().or(self.message_size.clone()).unwrap_or(usual.sizes.clone()),
            length: length.unwrap_or(usual.length),
            warmup: self.warmup,
            validate: self.validate,
            batch: self.batch,
            touch: self.touch && applies("--touch"),
            window: self
                .window
                .filter(|_| applies("--window"))
                .map_or(usual.window, |it| it as usize),
            runs: self.repeat.unwrap_or(usual.runs),
            bulk: self.bulk.filter(|_| applies("--bulk")),
            rate: self.rate,
            config: config.clone(),
            command: Vec::from_iter(invocation().arguments.iter().map(|it| it.to_string_lossy()))
                .join(" "),
            buffers: match self.buffers.filter(|_| applies("--buffers")) {
                None | Some(BufferSource::Heap) => Buffers::Heap,
                Some(BufferSource::Engine) => Buffers::Engine,
            },
            form: match self.form.filter(|_| applies("--form")) {
                None | Some(FormName::Blocking) => Form::Blocking,
                Some(FormName::NonBlocking) => Form::NonBlocking,
                Some(FormName::Prepared) => Form::Prepared,
            },
            ..usual
        }
    }
}
