//! What to measure.

use std::str::FromStr;
use std::time::Duration;

use crate::measuring::pulse;
use crate::progress::Progress;
use crate::report::text::bytes;

const SECOND: Duration = Duration::from_secs(1);
/// A longer run has longer intervals.
const MOST_INTERVALS: u64 = 600;

/// The messages in one iteration of [`Test::Rate`] and [`Test::Bandwidth`].
pub(crate) const WINDOW: usize = 64;

/// A benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// Blocking ping-pong.
    Latency,
    /// Windows of small non-blocking messages.
    Rate,
    /// Windows of non-blocking messages of every size.
    Bandwidth,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
        [Test::Latency, Test::Rate, Test::Bandwidth, Test::Rpc, Test::Handoff, Test::Datagram]
            .into_iter()
            .chain([Test::Put, Test::Get, Test::Atomic, Test::Incast, Test::Jitter, Test::Pairs])
            .chain(collectives)
    }

    /// The name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Test::Latency => "latency",
            Test::Rate => "rate",
            Test::Bandwidth => "bandwidth",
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
                Sizes { min: 8, max: 8 }
            }
            Test::Incast | Test::Pairs => Sizes { min: 64 << 10, max: 64 << 10 },
            _ => Sizes { min: 1, max: 1 << 20 },
        }
    }

    /// How many of the times that are reported make up an iteration.
    pub(crate) fn legs(self) -> u64 {
        if matches!(self, Test::Latency | Test::Handoff | Test::Datagram) { 2 } else { 1 }
    }

    /// The messages in an iteration, not counting a window's reply. A call counts as one.
    pub(crate) fn messages(self) -> u64 {
        match self {
            Test::Latency | Test::Handoff | Test::Datagram => 2,
            Test::Rate | Test::Bandwidth | Test::Incast | Test::Pairs => WINDOW as u64,
            Test::Rpc
            | Test::Put
            | Test::Get
            | Test::Atomic
            | Test::Jitter
            | Test::Collective(_) => 1,
        }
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Where buffers come from.
    pub buffers: Buffers,
    /// How a collective is called.
    pub form: Form,
    /// The calls that fall due each second, which makes [`Test::Rpc`] open-loop.
    pub rate: Option<f64>,
    /// What the job was formed with, and what [`Test::Datagram`] opens its endpoint with.
    pub config: spinwire::Config,
    /// Told how far the run has got.
    pub progress: Progress,
}

impl Plan {
    /// A barrier has no size, a value that is handed off or added has one, and a sum has whole numbers.
    pub(crate) fn each_size(&self) -> Vec<usize> {
        let fit = |size: usize| match self.test {
            Test::Collective(Kind::Barrier) | Test::Jitter => 0,
            Test::Handoff | Test::Atomic => size_of::<u64>(),
            Test::Collective(kind) if kind.reduces() => size.saturating_add(7) & !7,
            _ => size,
        };
        let mut sizes: Vec<_> = self.sizes.iter().map(fit).collect();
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

    /// How long each interval of the results is, and the most that there are.
    pub(crate) fn intervals(&self) -> (Duration, usize) {
        match self.length {
            Length::Time(time) if self.is_long() => {
                let interval = Duration::from_secs(time.as_secs().div_ceil(MOST_INTERVALS));
                (interval, time.div_duration_f64(interval).ceil() as usize)
            }
            // Enough to draw.
            Length::Time(time) if self.sizes.min == self.sizes.max => (time / 10, 10),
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

/// One size (`4KiB`), or a range that doubles (`1:1M`). Every suffix is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    min: usize,
    max: usize,
}

impl Sizes {
    fn iter(self) -> impl Iterator<Item = usize> {
        let next = |&size: &usize| size.checked_mul(2).map(|double| double.max(1));
        std::iter::successors(Some(self.min), next).take_while(move |&size| size <= self.max)
    }
}

impl Sizes {
    /// The range as the OSU benchmarks take it: `MAX`, `MIN:MAX` or `MIN:`.
    pub fn from_osu(text: &str) -> Result<Sizes, String> {
        let (min, max) = text.split_once(':').unwrap_or(("", text));
        let or = |part: &str, default| {
            if part.trim().is_empty() { Ok(default) } else { parse_size(part) }
        };
        let (min, max) = (or(min, usize::from(parse_size(max) != Ok(0)))?, or(max, 4 << 20)?);
        format!("{min}:{max}").parse()
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Sizes, String> {
        let (min, max) = text.split_once(':').unwrap_or((text, text));
        let (min, max) = (parse_size(min)?, parse_size(max)?);
        if min > max {
            return Err(format!("the range starts at {min}, after its end at {max}"));
        }
        Ok(Sizes { min, max })
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    let tidy = text.trim().replace('_', "").to_ascii_lowercase();
    let (digits, suffix) =
        tidy.split_at(tidy.find(|c: char| !c.is_ascii_digit()).unwrap_or(tidy.len()));
    let unit = match suffix.trim() {
        "" | "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(1 << 10),
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size =
        digits.parse::<usize>().ok().zip(unit).and_then(|(count, unit)| count.checked_mul(unit));
    size.ok_or_else(|| format!("{text:?} is not a whole size, such as 8, 4KiB or 1M"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Result<Vec<usize>, String> {
        text.parse::<Sizes>().map(|sizes| sizes.iter().collect())
    }

    #[test]
    fn fuzz_sizes() {
        let words = [
            "0",
            "7",
            "18446744073709551615",
            "9223372036854775808",
            ":",
            "k",
            "G",
            "iB",
            "_",
            " ",
            "é",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..random.u8(..6)).filter_map(|_| random.choice(words)).collect();
            for sizes in [text.parse(), Sizes::from_osu(&text)].into_iter().flatten() {
                assert!((1..=65).contains(&sizes.iter().take(100).count()), "{text}");
            }
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4096", "4k", "4KiB", " 4 KB ", "4_096B"] {
            assert_eq!(sizes(text), Ok(vec![4096]), "{text}");
        }
        assert_eq!(sizes("0 : 5"), Ok(vec![0, 1, 2, 4]));
        assert_eq!(sizes("3K:6k"), Ok(vec![3072, 6144]));
        for text in ["", "k", "1.5M", "-1", "4x", "1:2:3", "99999999999999G"] {
            assert!(sizes(text).unwrap_err().contains("is not a whole size"), "{text}");
        }
        let osu = |text| Sizes::from_osu(text).map(|sizes| (sizes.min, sizes.max));
        assert_eq!(
            ["64", "8:64", "1M:", ":2", "0"].map(osu),
            [(1, 64), (8, 64), (1 << 20, 4 << 20), (1, 2), (0, 0)].map(Ok)
        );
        assert_eq!(sizes("8:4").unwrap_err(), "the range starts at 8, after its end at 4");
    }
}
