//! Results, as JSON and as a table.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::plan::{Plan, Test};
use crate::share::Share;
use crate::timing::{Timing, histogram};

/// Goes up only if a field changes its meaning or goes away.
const SCHEMA: u32 = 1;

/// A benchmark's results. It displays as a table.
#[derive(Debug, Serialize)]
pub struct Report {
    schema: u32,
    test: &'static str,
    fabric: String,
    ranks: usize,
    pairs_by_fabric: BTreeMap<String, u64>,
    validated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate: Option<f64>,
    results: Vec<Row>,
    counters: BTreeMap<String, u64>,
    #[serde(skip)]
    timed: &'static str,
}

#[derive(Debug, Serialize)]
struct Row {
    size: usize,
    iters: u64,
    mean_ns: f64,
    p50_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    max_ns: u64,
    msgs_per_s: f64,
    mb_per_s: f64,
}

impl Row {
    /// Times are over all pairs, rates are their sum, and `iters` is the mean for a pair. For a
    /// collective, percentiles are over all ranks, and the rest is the slowest rank's.
    fn new(test: Test, size: usize, timings: &[&Timing]) -> Row {
        let mut times = histogram();
        for &(time, count) in timings.iter().flat_map(|timing| &timing.samples) {
            times.saturating_record_n(time, count);
        }
        let slowest = timings.iter().copied().max_by_key(|timing| timing.elapsed);
        let pairs = if matches!(test, Test::Collective(_)) { slowest.as_slice() } else { timings };
        let iterations: u64 = pairs.iter().map(|pair| pair.iterations).sum();
        let time = |pair: &&Timing| pair.waited.unwrap_or(pair.elapsed).as_nanos() as f64;
        let nanos: f64 = pairs.iter().map(time).sum();
        let rate = |pair: &&Timing| {
            (pair.iterations * test.messages()) as f64 / pair.elapsed.as_secs_f64()
        };
        let msgs_per_s: f64 = pairs.iter().map(rate).sum();
        let at = |quantile| times.value_at_quantile(quantile) / test.legs();
        Row {
            size,
            iters: iterations / pairs.len().max(1) as u64,
            mean_ns: nanos / (iterations * test.legs()) as f64,
            p50_ns: at(0.5),
            p99_ns: at(0.99),
            p999_ns: at(0.999),
            max_ns: at(1.0),
            msgs_per_s,
            mb_per_s: msgs_per_s * size as f64 / 1e6,
        }
    }
}

impl Report {
    pub(crate) fn new(plan: &Plan, shares: &[Share]) -> Report {
        let row = |(index, size)| {
            let pairs: Vec<_> =
                shares.iter().filter_map(|share| share.timings.get(index)).collect();
            Row::new(plan.test, size, &pairs)
        };
        let sum = |of: fn(&Share) -> &BTreeMap<String, u64>| {
            let mut sums = BTreeMap::new();
            for (name, count) in shares.iter().flat_map(of) {
                *sums.entry(name.clone()).or_default() += count;
            }
            sums
        };
        let pairs_by_fabric = sum(|share| &share.reaches);
        let fabrics: BTreeSet<_> = match plan.test {
            Test::Collective(_) => pairs_by_fabric.keys().map(String::as_str).collect(),
            Test::Handoff => ["ring"].into(),
            _ => shares.iter().filter_map(|share| share.fabric.as_deref()).collect(),
        };
        Report {
            schema: SCHEMA,
            test: plan.test.name(),
            fabric: Vec::from_iter(fabrics).join(","),
            ranks: shares.len(),
            validated: plan.validate,
            rate: plan.rate,
            results: plan.each_size().into_iter().enumerate().map(row).collect(),
            counters: sum(|share| &share.counters),
            pairs_by_fabric,
            timed: match plan.test {
                Test::Latency | Test::Handoff | Test::Datagram => "half a round trip",
                Test::Rpc if plan.rate.is_some() => "a call, from when it was due",
                Test::Rpc => "a round trip",
                Test::Rate | Test::Bandwidth => "a window of 64",
                Test::Collective(_) => "a call, and the mean is the slowest rank's",
            },
        }
    }

    /// One object, on one line.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report has only numbers and text")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { test, fabric, ranks, timed, .. } = self;
        let validated = if self.validated { ", validated" } else { "" };
        writeln!(f, "{test} on {fabric}, {ranks} ranks{validated}; times are for {timed}")?;
        let titles = ["size", "iters", "mean", "p50", "p99", "p99.9", "max", "msgs/s", "MB/s"];
        write_line(f, titles.map(String::from))?;
        for row in &self.results {
            let [p50, p99, p999, max] =
                [row.p50_ns, row.p99_ns, row.p999_ns, row.max_ns].map(|ns| time(ns as f64));
            let (messages, megabytes) =
                (format!("{:.0}", row.msgs_per_s), format!("{:.1}", row.mb_per_s));
            let (size, iters, mean) = (bytes(row.size), row.iters.to_string(), time(row.mean_ns));
            write_line(f, [size, iters, mean, p50, p99, p999, max, messages, megabytes])?;
        }
        let pairs = (ranks / 2) as f64;
        let is_behind =
            |rate: &f64| self.results.iter().any(|row| row.msgs_per_s < 0.9 * rate * pairs);
        if let Some(rate) = self.rate.filter(is_behind) {
            writeln!(
                f,
                "the calls did not keep up with {rate} a second, so the times grow with the run"
            )?;
        }
        let count = |name| self.counters.get(name).copied().unwrap_or(0);
        if count("datagrams_sent") > 0 && *test != Test::Datagram.name() {
            let [messages, datagrams, doorbells, retransmits] =
                ["messages_sent", "datagrams_sent", "doorbells", "retransmits"].map(count);
            let messages = messages + count("calls_made");
            writeln!(
                f,
                "{messages} messages and calls, {datagrams} datagrams, {doorbells} doorbells, {retransmits} retransmits"
            )?;
        }
        Ok(())
    }
}

fn write_line(f: &mut fmt::Formatter<'_>, cells: [String; 9]) -> fmt::Result {
    cells.iter().try_for_each(|cell| write!(f, " {cell:>9}"))?;
    writeln!(f)
}

fn bytes(size: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.iter().find(|(shift, _)| size > 0 && size.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", size >> shift),
        None => format!("{size} B"),
    }
}

/// About three significant digits.
fn time(nanos: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    match units.iter().find(|(scale, _)| nanos >= *scale).map(|(scale, unit)| (nanos / scale, unit))
    {
        Some((value @ ..10.0, unit)) => format!("{value:.2} {unit}"),
        Some((value @ ..100.0, unit)) => format!("{value:.1} {unit}"),
        Some((value, unit)) => format!("{value:.0} {unit}"),
        None => format!("{nanos:.0} ns"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn timing() -> Timing {
        let samples = vec![(400, 980), (1000, 19), (2000, 1)];
        Timing { iterations: 1000, elapsed: Duration::from_micros(500), waited: None, samples }
    }

    #[test]
    fn latency_is_half_of_each_round_trip() {
        let row = Row::new(Test::Latency, 8, &[&timing()]);
        assert_eq!((row.mean_ns, row.p50_ns, row.p99_ns, row.max_ns), (250.0, 200, 500, 1000));
        assert_eq!((row.msgs_per_s, row.mb_per_s), (4e6, 32.0));
    }

    #[test]
    fn the_mean_of_a_collective_is_the_slowest_ranks() {
        let slow = Timing { elapsed: Duration::from_micros(800), ..timing() };
        let row = Row::new(Test::Collective(crate::Kind::Scan), 8, &[&timing(), &slow, &timing()]);
        assert_eq!(
            (row.iters, row.mean_ns, row.p50_ns, row.msgs_per_s),
            (1000, 800.0, 400, 1.25e6)
        );
    }

    #[test]
    fn the_rates_of_pairs_add_up() {
        let row = Row::new(Test::Rate, 8, &[&timing(), &timing()]);
        assert_eq!((row.iters, row.mean_ns, row.p50_ns, row.msgs_per_s), (1000, 500.0, 400, 256e6));
    }
}
