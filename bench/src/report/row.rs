//! The results at one size.

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::measuring::recorder::{Bins, histogram};
use crate::measuring::tail::{Cause, Slow};
use crate::measuring::timing::Timing;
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

#[derive(Debug, Serialize)]
pub(super) struct Figures {
    pub iters: u64,
    pub mean_ns: f64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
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
    pub intervals: Vec<Interval>,
    pub by_rank: Vec<OfRank>,
    pub tail: Tail,
    #[serde(rename = "worst", serialize_with = "only_the_worst")]
    pub slowest: Vec<Sample>,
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
fn reported(test: Test, bins: &[Bins]) -> impl Iterator<Item = (u64, u64)> {
    bins.iter().flatten().map(move |&(time, count)| (time / test.legs(), count))
}

impl Figures {
    fn of(times: &Histogram<u64>) -> Figures {
        let [p50_ns, p99_ns, p999_ns, max_ns] =
            [0.5, 0.99, 0.999, 1.0].map(|it| times.value_at_quantile(it));
        Figures { iters: times.len(), mean_ns: times.mean(), p50_ns, p99_ns, p999_ns, max_ns }
    }
}

impl Totals {
    /// Times are over all pairs, rates are their sum, and `iters` is the mean for a pair. For a
    /// collective, percentiles are over all ranks, and the rest is the slowest rank's.
    fn new(test: Test, size: usize, timings: &[&Timing]) -> (Totals, Histogram<u64>) {
        let times =
            histogram_of(timings.iter().flat_map(|it| reported(test, &it.samples.intervals)));
        let slowest = timings.iter().copied().max_by_key(|timing| timing.elapsed);
        let pairs = if matches!(test, Test::Collective(_)) { slowest.as_slice() } else { timings };
        let iterations: u64 = pairs.iter().map(|pair| pair.iterations).sum();
        let time = |pair: &&Timing| pair.waited.unwrap_or(pair.elapsed).as_nanos() as f64;
        let nanos: f64 = pairs.iter().map(time).sum();
        let rate = |pair: &&Timing| {
            (pair.iterations * test.messages()) as f64 / pair.elapsed.as_secs_f64()
        };
        let msgs_per_s = match slowest.filter(|_| test == Test::Incast) {
            // Those that end first leave the others more than their share.
            Some(slowest) => (iterations * test.messages()) as f64 / slowest.elapsed.as_secs_f64(),
            None => pairs.iter().map(rate).sum(),
        };
        let figures = Figures {
            iters: iterations / pairs.len().max(1) as u64,
            mean_ns: nanos / (iterations * test.legs()) as f64,
            ..Figures::of(&times)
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

impl Tail {
    fn new(slow: &[Slow], usual: u64) -> Tail {
        let slow = || slow.iter().filter(|slow| slow.stands_out(usual));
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
        Tail {
            cause: is_lossy
                .then_some(Cause::Retransmits)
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
            (reported(plan.test, &merged[index..=index]).collect(), index as f64 * each_s);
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
        let (totals, times) = Totals::new(test, size, &timings);
        let (usual, start) =
            (totals.figures.p50_ns * test.legs(), timings.iter().map(|it| it.samples.start).min());
        let start = start.unwrap_or(0);
        // Nothing but a stall delays a reading of the clock.
        let is_jitter = test == Test::Jitter;
        let own_gap = |slow: &Slow| if is_jitter { slow.span.len } else { slow.own_gap };
        let slow = Vec::from_iter(slow.iter().map(|slow| Slow { own_gap: own_gap(slow), ..*slow }));
        let sample = |slow: &Slow| Sample {
            at_s: slow.span.start().saturating_sub(start) as f64 / 1e9,
            time_ns: slow.span.len / test.legs(),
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
            totals: Totals::new(test, size, &[timing]).0,
        };
        Row {
            size,
            lost: is_jitter.then(|| share_beyond(&times, INTERRUPTION)),
            intervals: intervals(plan, &timings, merged),
            by_rank: timed.iter().map(of_rank).collect(),
            tail: Tail::new(&slow, usual),
            slowest: slow.iter().map(sample).collect(),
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
        (Totals::new(test, 8, timings).0.figures, Totals::new(test, 8, timings).0)
    }

    fn timing() -> Timing {
        let intervals = vec![vec![(400, 980)], vec![(1000, 19), (2000, 1)]];
        let samples = Samples { intervals, ..Samples::default() };
        Timing { iterations: 1000, elapsed: Duration::from_micros(500), waited: None, samples }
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

    #[test]
    fn many_losses_outweigh_one_short_stall_but_not_one_that_fills_the_tail() {
        let cause = |stalled: u64, lost: u64| {
            let slow = |len, end, peer_gap| Slow {
                span: Span { len, end },
                rank: 0,
                peer: Some(1),
                retransmits: 1,
                own_gap: 0,
                peer_gap,
            };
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
