//! The results at one size.

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::measuring::recorder::{Bins, histogram};
use crate::measuring::tail::{Cause, Slow};
use crate::measuring::timing::Timing;
use crate::measuring::trace::Trace;
use crate::plan::{Plan, Test};

/// So many of the slowest samples are listed.
pub(super) const WORST: usize = 10;
/// In the jitter test, a longer time between readings was taken from the thread.
const INTERRUPTION: u64 = 1000;

pub(super) struct Timed<'a> {
    pub rank: u32,
    pub peer: Option<u32>,
    pub timing: &'a Timing,
}

/// A percentile is shown only if at least so many samples lie beyond it.
const LEAST_BEYOND: u64 = 10;

/// Whether there are enough samples for the percentile that one in `rarity` lies beyond.
pub(super) fn supports(samples: u64, rarity: u64) -> bool {
    samples >= LEAST_BEYOND * rarity
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Figures {
    pub iters: u64,
    pub samples: u64,
    pub mean_ns: f64,
    pub min_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub p9999_ns: Option<u64>,
    pub max_ns: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Totals {
    #[serde(flatten)]
    pub figures: Figures,
    pub msgs_per_s: f64,
    pub mb_per_s: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct Row {
    pub size: usize,
    #[serde(flatten)]
    pub totals: Totals,
    /// For the jitter test, the share of its time that went to interruptions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overlap: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bulk_mb_per_s: Option<f64>,
    /// The figures of each run, if there were several. All else is from the run with the median mean.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<Figures>,
    pub intervals: Vec<Interval>,
    pub by_rank: Vec<OfRank>,
    pub tail: Tail,
    /// The worst sample of each episode.
    #[serde(rename = "worst", serialize_with = "only_the_worst")]
    pub slowest: Vec<Sample>,
    /// That of the rank with the worst sample, in whole iterations.
    #[serde(skip)]
    pub trace: Trace,
    /// On rank 0's clock.
    #[serde(skip)]
    pub start: u64,
    #[serde(skip)]
    pub times: Histogram<u64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Interval {
    pub start_s: f64,
    pub length_s: f64,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(skip)]
    pub bins: Bins,
}

#[derive(Debug, Serialize)]
pub(super) struct OfRank {
    pub rank: u32,
    pub peer: Option<u32>,
    #[serde(flatten)]
    pub totals: Totals,
}

/// How many each cause has of the slowest samples that took twice the median or more.
#[derive(Debug, Serialize)]
pub(super) struct Tail {
    pub cause: Cause,
    pub samples: usize,
    pub stalls: usize,
    pub retransmits: usize,
    pub unexplained: usize,
    /// The longest stall in any of them, and whose it was.
    pub stalled_rank: Option<u32>,
    pub longest_gap_ns: Option<u64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Sample {
    pub at_s: f64,
    pub time_ns: u64,
    pub rank: u32,
    pub peer: Option<u32>,
    pub retransmits: u64,
    pub own_gap_ns: u64,
    pub peer_gap_ns: u64,
    pub cause: Cause,
}

fn only_the_worst<S: serde::Serializer>(all: &[Sample], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(all.iter().take(WORST))
}

pub(super) fn histogram_of(bins: impl IntoIterator<Item = (u64, u64)>) -> Histogram<u64> {
    let mut times = histogram();
    bins.into_iter().for_each(|(time, count)| times.saturating_record_n(time, count));
    times
}

/// Of whole iterations.
pub(crate) fn median(timing: &Timing) -> u64 {
    histogram_of(timing.samples.intervals.concat()).value_at_quantile(0.5)
}

/// From the times of whole iterations to those that are reported.
fn reported(plan: &Plan, bins: &[Bins]) -> impl Iterator<Item = (u64, u64)> {
    bins.iter().flatten().map(move |&(time, count)| (time / plan.legs(), count))
}

impl Figures {
    fn of(times: &Histogram<u64>) -> Figures {
        let [p50_ns, p99_ns, p999_ns, p9999_ns, max_ns] =
            [0.5, 0.99, 0.999, 0.9999, 1.0].map(|it| times.value_at_quantile(it));
        let (samples, min_ns) = (times.len(), times.min());
        let p9999_ns = supports(samples, 10_000).then_some(p9999_ns);
        Figures {
            iters: samples,
            samples,
            mean_ns: times.mean(),
            min_ns,
            p50_ns,
            p99_ns,
            p999_ns,
            p9999_ns,
            max_ns,
        }
    }

    /// From the median to the 99.99th, where the samples are enough.
    pub fn percentiles(&self) -> [Option<u64>; 4] {
        let of = |time, rarity| supports(self.samples, rarity).then_some(time);
        [of(self.p50_ns, 2), of(self.p99_ns, 100), of(self.p999_ns, 1000), self.p9999_ns]
    }
}

impl Totals {
    /// Times are over all pairs, rates are their sum, and `iters` is the mean for a pair. For a
    /// collective, percentiles are over all ranks, and the rest is the slowest rank's.
    fn new(plan: &Plan, size: usize, timings: &[&Timing]) -> (Totals, Histogram<u64>) {
        let test = plan.test;
        let times =
            histogram_of(timings.iter().flat_map(|it| reported(plan, &it.samples.intervals)));
        let slowest = timings.iter().copied().max_by_key(|timing| timing.elapsed);
        let pairs = if matches!(test, Test::Collective(_)) { slowest.as_slice() } else { timings };
        let iterations: u64 = pairs.iter().map(|pair| pair.iterations).sum();
        let time = |pair: &&Timing| pair.waited.unwrap_or(pair.elapsed).as_nanos() as f64;
        let nanos: f64 = pairs.iter().map(time).sum();
        let rate = |pair: &&Timing| {
            (pair.iterations * plan.messages()) as f64 / pair.elapsed.as_secs_f64()
        };
        let msgs_per_s = match slowest.filter(|_| test == Test::Incast) {
            // Those that end first leave the others more than their share.
            Some(slowest) => (iterations * plan.messages()) as f64 / slowest.elapsed.as_secs_f64(),
            None => pairs.iter().map(rate).sum(),
        };
        let (sampled, mean_ns) = (Figures::of(&times), nanos / (iterations * plan.legs()) as f64);
        // The iterations behind the mean may not be the sampled ones. Some took at least as long as it, and some at most.
        let figures = Figures {
            iters: iterations / pairs.len().max(1) as u64,
            mean_ns,
            min_ns: sampled.min_ns.min(mean_ns as u64),
            max_ns: sampled.max_ns.max(mean_ns.ceil() as u64),
            ..sampled
        };
        (Totals { figures, msgs_per_s, mb_per_s: msgs_per_s * size as f64 / 1e6 }, times)
    }
}

/// Samples of one rank that overlap count once.
fn incidents<'a>(slow: impl Iterator<Item = &'a Slow>) -> usize {
    let mut spans = Vec::from_iter(slow.map(|slow| (slow.rank, slow.span.end, slow.span.start())));
    spans.sort_unstable();
    spans.chunk_by(|&(rank, end, _), &(next, _, start)| rank == next && start < end).count()
}

/// The worst of each run of samples that overlap, on any rank, or that are slow and follow each other. The worst come
/// first.
fn episodes(slow: &[Slow], usual: u64) -> Vec<&Slow> {
    let (mut in_order, mut worst, mut end) = (Vec::from_iter(slow), Vec::<&Slow>::new(), 0);
    in_order.sort_unstable_by_key(|it| it.span.start());
    for slow in in_order {
        let slack = if slow.stands_out(usual) { usual } else { 0 };
        match worst.last_mut().filter(|_| slow.span.start() < end + slack) {
            Some(last) if last.span < slow.span => *last = slow,
            Some(_) => {}
            None => worst.push(slow),
        }
        end = end.max(slow.span.end);
    }
    worst.sort_unstable_by_key(|it| std::cmp::Reverse(it.span));
    worst
}

impl Tail {
    fn new(slow: &[Slow], usual: u64) -> Tail {
        let slow = || slow.iter().filter(|slow| slow.is_in_tail && slow.stands_out(usual));
        let with = |cause| slow().filter(move |slow| slow.cause(usual) == cause);
        let causes = [Cause::Stall, Cause::Retransmits, Cause::Unexplained];
        let [stalls, retransmits, unexplained] = causes.map(|cause| with(cause).count());
        let longest =
            with(Cause::Stall).map(|slow| (slow.own_gap.max(slow.peer_gap), slow.staller())).max();
        let commonest = causes.into_iter().max_by_key(|&cause| with(cause).count());
        // In an open loop, a few stalls delay more samples than hundreds of losses do.
        let is_lossy = 10 * retransmits >= slow().count()
            && retransmits > unexplained
            && incidents(with(Cause::Retransmits)) > incidents(with(Cause::Stall));
        // In a closed loop, each stall is one sample among many that are only a little slow.
        let [stalled, others @ ..] =
            causes.map(|cause| with(cause).map(|it| it.span.len - usual).sum::<u64>());
        let stalls_often = incidents(with(Cause::Stall)) >= 3 && stalled > others.iter().sum();
        Tail {
            cause: is_lossy
                .then_some(Cause::Retransmits)
                .or(stalls_often.then_some(Cause::Stall))
                .or(commonest)
                .unwrap_or(Cause::Unexplained),
            samples: slow().count(),
            stalls,
            retransmits,
            unexplained,
            stalled_rank: longest.map(|(_, rank)| rank),
            longest_gap_ns: longest.map(|(gap, _)| gap),
        }
    }
}

fn intervals(plan: &Plan, timings: &[&Timing], merged: &[Bins]) -> Vec<Interval> {
    let whole = timings.iter().map(|it| it.samples.end.saturating_sub(it.samples.start)).max();
    let (whole_s, each_s) = (whole.unwrap_or(0) as f64 / 1e9, plan.intervals().0.as_secs_f64());
    let interval = |index: usize| {
        let (bins, start_s): (Bins, _) =
            (reported(plan, &merged[index..=index]).collect(), index as f64 * each_s);
        let length_s =
            if index + 1 == merged.len() { (whole_s - start_s).max(0.0) } else { each_s };
        Interval { start_s, length_s, figures: Figures::of(&histogram_of(bins.clone())), bins }
    };
    (0..merged.len()).map(interval).collect()
}

impl Row {
    pub fn new(
        plan: &Plan,
        size: usize,
        timed: &[Timed<'_>],
        merged: &[Bins],
        slow: &[Slow],
    ) -> Row {
        let (test, timings) = (plan.test, Vec::from_iter(timed.iter().map(|timed| timed.timing)));
        let (totals, times) = Totals::new(plan, size, &timings);
        let (usual, start) =
            (totals.figures.p50_ns * plan.legs(), timings.iter().map(|it| it.samples.start).min());
        let start = start.unwrap_or(0);
        // Nothing but a stall delays a reading of the clock.
        let is_jitter = test == Test::Jitter;
        let own_gap = |slow: &Slow| if is_jitter { slow.span.len } else { slow.own_gap };
        let slow = Vec::from_iter(slow.iter().map(|slow| Slow { own_gap: own_gap(slow), ..*slow }));
        let sample = |slow: &Slow| Sample {
            at_s: slow.span.start().saturating_sub(start) as f64 / 1e9,
            time_ns: slow.span.len / plan.legs(),
            rank: slow.rank,
            peer: slow.peer,
            retransmits: slow.retransmits,
            own_gap_ns: slow.own_gap,
            peer_gap_ns: slow.peer_gap,
            cause: slow.cause(usual),
        };
        let of_rank = |&Timed { rank, peer, timing }: &Timed<'_>| OfRank {
            rank,
            peer,
            totals: Totals::new(plan, size, &[timing]).0,
        };
        let sum = |of: fn(&Timing) -> Option<f64>| {
            timings.iter().filter_map(|it| of(it)).reduce(|a, b| a + b)
        };
        let worst = timings.iter().max_by_key(|it| it.samples.slowest.first());
        Row {
            size,
            overlap: sum(|it| it.overlap).map(|sum| sum / timings.len() as f64),
            bulk_mb_per_s: sum(|it| it.bulk_mb_per_s),
            runs: Vec::new(),
            trace: worst.map(|it| it.samples.trace.clone()).unwrap_or_default(),
            lost: is_jitter.then(|| share_beyond(&times, INTERRUPTION)),
            intervals: intervals(plan, &timings, merged),
            by_rank: timed.iter().map(of_rank).collect(),
            tail: Tail::new(&slow, usual),
            slowest: episodes(&slow, usual).into_iter().map(sample).collect(),
            totals,
            start,
            times,
        }
    }
}

/// The share of all the time that samples longer than `least` took.
fn share_beyond(times: &Histogram<u64>, least: u64) -> f64 {
    let sum = |least| {
        let bins = times.iter_recorded().filter(|bin| bin.value_iterated_to() > least);
        bins.fold(0.0, |sum, bin| {
            sum + bin.value_iterated_to() as f64 * bin.count_at_value() as f64
        })
    };
    sum(least) / sum(0).max(1.0)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::measuring::largest::Span;
    use crate::measuring::recorder::Samples;

    fn totals(test: Test, timings: &[&Timing]) -> (Figures, Totals) {
        let totals = Totals::new(&Plan::new(test), 8, timings).0;
        (totals.figures.clone(), totals)
    }

    fn timing() -> Timing {
        let intervals = vec![vec![(400, 980)], vec![(1000, 19), (2000, 1)]];
        let samples = Samples { intervals, ..Samples::default() };
        Timing {
            iterations: 1000,
            elapsed: Duration::from_micros(500),
            samples,
            ..Timing::default()
        }
    }

    #[test]
    fn latency_is_half_of_each_round_trip() {
        let (row, all) = totals(Test::Latency, &[&timing()]);
        assert_eq!((row.mean_ns, row.p50_ns, row.p99_ns, row.max_ns), (250.0, 200, 500, 1000));
        assert_eq!((all.msgs_per_s, all.mb_per_s), (4e6, 32.0));
    }

    #[test]
    fn the_mean_of_a_collective_is_the_slowest_ranks() {
        let slow = Timing { elapsed: Duration::from_micros(800), ..timing() };
        let (row, all) =
            totals(Test::Collective(crate::Kind::Scan), &[&timing(), &slow, &timing()]);
        assert_eq!(
            (row.iters, row.mean_ns, row.p50_ns, all.msgs_per_s),
            (1000, 800.0, 400, 1.25e6)
        );
    }

    fn slow(len: u64, end: u64, peer_gap: u64) -> Slow {
        Slow {
            span: Span { len, end },
            rank: 0,
            peer: Some(1),
            retransmits: 1,
            own_gap: 0,
            peer_gap,
            is_in_tail: true,
        }
    }

    #[test]
    fn the_mean_is_within_the_extremes_and_a_rare_percentile_needs_samples() {
        let (row, _) =
            totals(Test::Latency, &[&Timing { elapsed: Duration::from_millis(9), ..timing() }]);
        assert_eq!((row.mean_ns, row.max_ns), (4500.0, 4500));
        assert_eq!(row.percentiles(), [Some(200), Some(500), None, None]);
    }

    #[test]
    fn the_calls_behind_one_stall_are_one_episode() {
        let backlog = (0..50).map(|at| slow(9000 - 100 * at, 10_000 + at, 8000));
        let all = Vec::from_iter(backlog.chain([slow(300, 50_000, 0), slow(700, 90_000, 0)]));
        assert_eq!(
            Vec::from_iter(episodes(&all, 10).iter().map(|it| it.span.len)),
            [9000, 700, 300]
        );
    }

    #[test]
    fn a_few_repeated_stalls_outweigh_many_samples_that_are_a_little_slow() {
        let little = (1..100).map(|at| Slow { retransmits: 0, ..slow(25, 100 * at, 0) });
        let stalls = (1..5).map(|at| slow(4000, 50_000 * at, 4000));
        assert_eq!(Tail::new(&Vec::from_iter(little.chain(stalls)), 10).cause, Cause::Stall);
    }

    #[test]
    fn many_losses_outweigh_one_short_stall_but_not_one_that_fills_the_tail() {
        let cause = |stalled: u64, lost: u64| {
            let stall = (0..stalled).map(|at| slow(9000 - at, 10_000 + at, 8000));
            let losses = (0..lost).map(|at| slow(100, 20_000 + 500 * at, 0));
            Tail::new(&Vec::from_iter(stall.chain(losses)), 10).cause
        };
        assert_eq!([cause(400, 200), cause(590, 10)], [Cause::Retransmits, Cause::Stall]);
    }

    #[test]
    fn the_rates_of_pairs_add_up() {
        let (row, all) = totals(Test::Rate, &[&timing(), &timing()]);
        assert_eq!((row.iters, row.mean_ns, row.p50_ns, all.msgs_per_s), (1000, 500.0, 400, 256e6));
    }
}
