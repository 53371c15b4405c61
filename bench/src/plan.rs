//! What to measure.

use std::time::Duration;

use crate::measuring::pulse;
use crate::progress::Progress;
use crate::report::text::bytes;
use crate::sizes::Sizes;

const SECOND: Duration = Duration::from_secs(1);
/// A longer run has longer intervals.
const MOST_INTERVALS: u64 = 600;

/// A benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// Blocking ping-pong.
    Latency,
    /// Windows of small non-blocking messages.
    Rate,
    /// Windows of non-blocking messages of every size.
    Bandwidth,
    /// Windows in both directions at once.
    Bibandwidth,
    /// An exchange, alone and then with computing between its start and its wait.
    Overlap,
    /// Echo calls.
    Rpc,
    /// A put and its flush.
    Put,
    /// A blocking get.
    Get,
    /// A blocking fetch-and-add.
    Atomic,
    /// A value to another core of the process, and back.
    Handoff,
    /// Ping-pong on the raw datagram endpoint.
    Datagram,
    /// Windows from every rank to one.
    Incast,
    /// Reading the clock, and nothing else.
    Jitter,
    /// Every pair of hosts, by [`accept`](crate::accept).
    Pairs,
    /// One call of all ranks after another.
    Collective(Kind),
}

macro_rules! kinds {
    ($($variant:ident = $name:literal,)+) => {
        /// A collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $(#[doc = $name] $variant,)+
        }

        impl Kind {
            const ALL: &[Kind] = &[$(Kind::$variant),+];

            fn name(self) -> &'static str {
                match self {
                    $(Kind::$variant => $name,)+
                }
            }
        }
    };
}

kinds! {
    Barrier = "barrier",
    Broadcast = "broadcast",
    Reduce = "reduce",
    Allreduce = "allreduce",
    Gather = "gather",
    Gatherv = "gatherv",
    Scatter = "scatter",
    Scatterv = "scatterv",
    Allgather = "allgather",
    Allgatherv = "allgatherv",
    Alltoall = "alltoall",
    Alltoallv = "alltoallv",
    ReduceScatter = "reduce-scatter",
    ReduceScatterv = "reduce-scatterv",
    Scan = "scan",
    ExclusiveScan = "exclusive-scan",
}

impl Kind {
    /// Those that do are sums of `f64`. The others move bytes.
    pub(crate) fn reduces(self) -> bool {
        use Kind::*;
        matches!(self, Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | ExclusiveScan)
    }
}

/// How a collective is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    /// On slices.
    Blocking,
    /// Started anew each time, and waited for.
    NonBlocking,
    /// Prepared once, and then started and waited for.
    Prepared,
}

impl Test {
    /// Every benchmark.
    pub fn all() -> impl Iterator<Item = Test> {
        let collectives = Kind::ALL.iter().map(|&kind| Test::Collective(kind));
        [Test::Latency, Test::Rate, Test::Bandwidth, Test::Bibandwidth, Test::Overlap]
            .into_iter()
            .chain([Test::Rpc, Test::Handoff, Test::Datagram])
            .chain([Test::Put, Test::Get, Test::Atomic, Test::Incast, Test::Jitter, Test::Pairs])
            .chain(collectives)
    }

    /// The name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Test::Latency => "latency",
            Test::Rate => "rate",
            Test::Bandwidth => "bandwidth",
            Test::Bibandwidth => "bibandwidth",
            Test::Overlap => "overlap",
            Test::Rpc => "rpc",
            Test::Put => "put",
            Test::Get => "get",
            Test::Atomic => "atomic",
            Test::Handoff => "handoff",
            Test::Datagram => "datagram",
            Test::Incast => "incast",
            Test::Jitter => "jitter",
            Test::Pairs => "pairs",
            Test::Collective(kind) => kind.name(),
        }
    }

    /// The sizes that are measured unless others are asked for.
    pub fn default_sizes(self) -> Sizes {
        match self {
            Test::Rate | Test::Rpc | Test::Atomic | Test::Handoff | Test::Datagram => {
                Sizes(vec![8])
            }
            Test::Incast | Test::Pairs => Sizes(vec![64 << 10]),
            _ => Sizes::doubling(1, 1 << 20),
        }
    }

    /// Whether an iteration is a window of messages.
    pub fn has_window(self) -> bool {
        matches!(self, Test::Rate | Test::Bandwidth | Test::Bibandwidth | Test::Incast)
    }
}

/// How long to run at each size.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// Exactly so many iterations.
    Iterations(u64),
    /// At least one iteration, and about this long.
    Time(Duration),
}

/// Where non-blocking tests get their buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Buffers {
    /// Ordinary vectors.
    Heap,
    /// From the engine.
    Engine,
}

/// A benchmark with its settings.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The benchmark.
    pub test: Test,
    /// The message sizes.
    pub sizes: Sizes,
    /// The timed part at each size.
    pub length: Length,
    /// Untimed iterations before it. The default is a tenth of `length`.
    pub warmup: Option<u64>,
    /// Whether each message has its own contents, which the receiver checks.
    pub validate: bool,
    /// Whether each window of sends is started in one batch scope.
    pub batch: bool,
    /// Whether buffers are written before each iteration and read after it, outside the timed part.
    pub touch: bool,
    /// The messages in a window.
    pub window: usize,
    /// How often the whole plan is run.
    pub runs: u32,
    /// The size of the long messages that flow beside those of [`Test::Latency`].
    pub bulk: Option<usize>,
    /// Where buffers come from.
    pub buffers: Buffers,
    /// How a collective is called.
    pub form: Form,
    /// The iterations that fall due each second, which makes [`Test::Rpc`] or [`Test::Latency`] open-loop.
    pub rate: Option<f64>,
    /// What the job was formed with, and what [`Test::Datagram`] opens its endpoint with.
    pub config: spinwire::Config,
    /// Told how far the run has got.
    pub progress: Progress,
    /// The arguments that asked for it, for the report.
    pub command: String,
}

impl Plan {
    /// The test with every default.
    pub fn new(test: Test) -> Plan {
        Plan {
            test,
            sizes: test.default_sizes(),
            length: Length::Time(if test == Test::Jitter { 2 * SECOND } else { SECOND / 5 }),
            warmup: None,
            validate: false,
            batch: false,
            touch: false,
            window: 64,
            runs: 1,
            bulk: None,
            buffers: Buffers::Heap,
            form: Form::Blocking,
            rate: None,
            config: Default::default(),
            progress: Progress::default(),
            command: String::new(),
        }
    }

    /// How many of the times that are reported make up an iteration.
    pub(crate) fn legs(&self) -> u64 {
        let is_ping_pong = matches!(self.test, Test::Latency | Test::Handoff | Test::Datagram);
        if is_ping_pong && self.rate.is_none() { 2 } else { 1 }
    }

    /// The messages in an iteration, not counting a window's reply. A call counts as one.
    pub(crate) fn messages(&self) -> u64 {
        match self.test {
            Test::Bibandwidth => 2 * self.window as u64,
            Test::Overlap => 2,
            test if test.has_window() => self.window as u64,
            _ => self.legs(),
        }
    }

    /// A barrier has no size, a value that is handed off or added has one, and a sum has whole numbers.
    pub(crate) fn each_size(&self) -> Vec<usize> {
        let fit = |size: usize| match self.test {
            Test::Collective(Kind::Barrier) | Test::Jitter => 0,
            Test::Handoff | Test::Atomic => size_of::<u64>(),
            Test::Collective(kind) if kind.reduces() => size.saturating_add(7) & !7,
            _ => size,
        };
        let mut sizes: Vec<_> = self.sizes.0.iter().copied().map(fit).collect();
        sizes.dedup();
        sizes
    }

    /// The sizes, for the rank that goes through them.
    pub(crate) fn sizes_in_turn(&self) -> impl Iterator<Item = usize> {
        let sizes = self.each_size();
        let steps = sizes.len();
        let expected = if let Length::Time(time) = self.length { Some(time) } else { None };
        sizes.into_iter().enumerate().map(move |(step, size)| {
            self.progress.begin(
                if size > 0 { bytes(size) } else { String::new() },
                (step, steps),
                expected,
            );
            pulse::next_size();
            size
        })
    }

    /// Whether it runs for long enough at each size to be about the tail.
    pub fn is_long(&self) -> bool {
        matches!(self.length, Length::Time(time) if time >= SECOND)
    }

    /// Whether the mean comes from the iterations that are sampled. A long run is for its tail, an incast's senders
    /// would not be in the same pass, and the others read the clock anyway.
    pub(crate) fn is_one_pass(&self) -> bool {
        let has_no_passes = matches!(self.test, Test::Incast | Test::Pairs | Test::Jitter);
        self.is_long() || self.touch || self.rate.is_some() || has_no_passes
    }

    /// How long each interval of the results is, and the most that there are.
    pub(crate) fn intervals(&self) -> (Duration, usize) {
        match self.length {
            Length::Time(time) if self.is_long() => {
                let interval = Duration::from_secs(time.as_secs().div_ceil(MOST_INTERVALS));
                (interval, time.div_duration_f64(interval).ceil() as usize)
            }
            // Enough to draw.
            Length::Time(time) if self.sizes.0.len() == 1 => (time / 10, 10),
            Length::Time(_) => (SECOND, 1),
            Length::Iterations(_) => (SECOND, MOST_INTERVALS as usize),
        }
    }

    /// The most samples of a size whose cause is looked into.
    pub(crate) fn slowest_kept(&self) -> usize {
        if self.is_long() { 2048 } else { 128 }
    }

    /// For a test that takes its mean and its percentiles from separate iterations.
    pub(crate) fn half_length(&self) -> Length {
        match self.length {
            Length::Time(time) => Length::Time(time / 2),
            iterations => iterations,
        }
    }

    pub(crate) fn warmup_length(&self) -> Length {
        match (self.warmup, self.length) {
            (Some(iterations), _) => Length::Iterations(iterations),
            (None, Length::Iterations(iterations)) => Length::Iterations(iterations / 10 + 1),
            (None, Length::Time(time)) => Length::Time(time / 10),
        }
    }
}
