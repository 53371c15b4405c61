//! The time of every iteration at one size: a histogram for each interval, and the slowest.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::clock;
use super::largest::{Largest, Span};
use super::pulse;
use super::trace::Trace;
use crate::plan::{Length, Plan};

/// Times of whole iterations in nanoseconds, each with how often it occurred.
pub(crate) type Bins = Vec<(u64, u64)>;

/// So many episodes of a size are looked into.
pub(super) const EPISODES: usize = 64;

/// Three significant digits, up to an hour.
pub(crate) fn histogram<T: hdrhistogram::Counter>() -> Histogram<T> {
    Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are constant and valid")
}

/// The slowest 3% of so many samples, which has room for a loss of 1% each way, and at least enough
/// for a list of the worst.
pub(crate) fn tail_len(samples: u64) -> usize {
    (samples * 3 / 100).max(10) as usize
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Samples {
    pub start: u64,
    pub end: u64,
    pub intervals: Vec<Bins>,
    /// The longest first.
    pub slowest: Vec<Span>,
    /// The same, without those that began during a longer one, as the calls behind a stall do.
    pub episodes: Vec<Span>,
    pub trace: Trace,
}

impl Samples {
    pub fn count(&self) -> u64 {
        self.intervals.iter().flatten().map(|&(_, count)| count).sum()
    }
}

pub(crate) struct Recorder {
    start: u64,
    interval: u64,
    /// The last takes whatever runs over.
    most_intervals: usize,
    next_interval: u64,
    current: Histogram<u32>,
    /// Reading one or making one takes as long as a slow sample, so that is done outside the run.
    earlier: Vec<Histogram<u32>>,
    later: Vec<Histogram<u32>>,
    slowest: Largest,
    episodes: Largest,
    /// The longest of the episode that is going on.
    episode: Span,
    trace: Trace,
}

impl Recorder {
    pub fn start(plan: &Plan) -> Recorder {
        let (interval, most_intervals) = plan.intervals();
        let foreseen = if matches!(plan.length, Length::Time(_)) { most_intervals } else { 2 };
        let (current, later) = (histogram(), (1..foreseen).map(|_| histogram()).collect());
        let (earlier, slowest) =
            (Vec::with_capacity(foreseen), Largest::new(plan.slowest_kept(), 0));
        let (interval, start) = (interval.as_nanos() as u64, clock::now());
        pulse::beat_at(start);
        let next_interval = start.saturating_add(interval);
        Recorder {
            start,
            interval,
            most_intervals,
            next_interval,
            current,
            earlier,
            later,
            slowest,
            episodes: Largest::new(EPISODES, 0),
            episode: Span { len: 0, end: start },
            trace: Trace::default(),
        }
    }

    /// An iteration of `len` nanoseconds has ended at `end`, which is now.
    #[inline]
    pub fn record(&mut self, len: u64, end: u64) {
        while end >= self.next_interval {
            self.turn_over();
        }
        self.current.saturating_record(len);
        self.trace.record(len, end.saturating_sub(self.start));
        let span = Span { len, end };
        self.slowest.offer(span);
        if span.start() >= self.episode.end {
            self.episodes.offer(std::mem::replace(&mut self.episode, span));
        }
        self.episode = self.episode.max(span);
        pulse::beat_at(end);
    }

    #[cold]
    fn turn_over(&mut self) {
        if self.earlier.len() + 1 < self.most_intervals {
            let next = self.later.pop().unwrap_or_else(histogram);
            self.earlier.push(std::mem::replace(&mut self.current, next));
            self.next_interval += self.interval;
        } else {
            self.next_interval = u64::MAX;
        }
    }

    pub fn finish(mut self) -> Samples {
        self.episodes.offer(self.episode);
        let bins = |times: &Histogram<u32>| {
            times
                .iter_recorded()
                .map(|bin| (bin.value_iterated_to(), bin.count_at_value().into()))
                .collect()
        };
        let mut samples = Samples {
            start: self.start,
            end: clock::now(),
            intervals: self.earlier.iter().chain([&self.current]).map(bins).collect(),
            slowest: self.slowest.into_sorted(),
            episodes: self.episodes.into_sorted(),
            trace: self.trace,
        };
        // One rank may have the whole tail of several.
        samples.slowest.truncate(4 * tail_len(samples.count()));
        samples
    }
}
