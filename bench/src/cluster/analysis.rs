//! Which pairs are bad, and which hosts are to blame.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::hosts::Host;
use super::pair_test::{Half, PairTestStage};
use crate::report::text::time;

/// Fewer lost datagrams than this say nothing of a rate.
const FEW: u64 = 5;
/// More switches in the way add to latency. Bandwidth must show a link at half its rate.
const TOLERANCES: [f64; 2] = [3.0, 1.5];

/// What a pair must keep to.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Thresholds {
    /// The share of datagrams that may be lost in ping-pong.
    pub max_loss: f64,
    /// The most for the median one-way time of a short message.
    #[serde(rename = "max_latency_ns", serialize_with = "as_nanos")]
    pub max_latency: Option<Duration>,
    /// In millions of bytes a second, in the slower direction.
    pub min_mb_per_s: Option<f64>,
    /// By what factor latency and bandwidth may be worse than the median pair's. Without one, that
    /// is 3 and 1.5, unless hosts share a machine and so its CPUs.
    pub tolerance: Option<f64>,
}

fn as_nanos<S: serde::Serializer>(time: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_nanos() as u64).serialize(to)
}

/// The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fault {
    Unusable,
    Corrupt,
    Dead,
    FullSize,
    Loss,
    Latency,
    Bandwidth,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Problem {
    pub fault: Fault,
    pub detail: String,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Pair {
    pub ranks: [u32; 2],
    pub latency_ns: Option<u64>,
    pub full_size_latency_ns: Option<u64>,
    /// These three, and the loss, are for the worse direction.
    pub datagram_bytes: Option<usize>,
    pub full_datagram_bytes: Option<usize>,
    pub mb_per_s: Option<f64>,
    pub retransmits: u64,
    pub loss: f64,
    /// The gravest first.
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
pub(super) struct BadHost {
    pub rank: u32,
    pub host: String,
    #[serde(flatten)]
    pub problem: Problem,
}

#[derive(Debug, Serialize)]
pub(super) struct Findings {
    pub bad_hosts: Vec<BadHost>,
    pub pairs: Vec<Pair>,
    pub thresholds: Thresholds,
    /// The RDMA port that each host was measured on.
    #[serde(skip)]
    pub ports: BTreeMap<u32, String>,
}

impl Pair {
    fn new(ranks: [u32; 2], ends: &[Half], thresholds: Thresholds) -> Pair {
        // What was sent again and arrived twice was only late.
        let one_way = |(from, to): (&Half, &Half)| {
            (from.quiet[1].saturating_sub(to.quiet[2]), from.quiet[0].max(1))
        };
        let ways = ends.iter().zip(ends.iter().rev()).map(one_way);
        let (lost, loss) = ways
            .map(|(lost, sent)| (lost, lost as f64 / sent as f64))
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap_or_default();
        let all_sizes = || ends.iter().filter_map(|end| end.datagram);
        let sizes = all_sizes().reduce(|one, other| [0, 1].map(|at| one[at].min(other[at])));
        let mut pair = Pair {
            ranks,
            latency_ns: ends.iter().find_map(|end| end.latency_ns),
            full_size_latency_ns: ends.iter().find_map(|end| end.full_size_latency_ns),
            datagram_bytes: sizes.map(|sizes| sizes[0]),
            full_datagram_bytes: sizes.map(|sizes| sizes[1]),
            mb_per_s: ends.iter().filter_map(|end| end.mb_per_s).reduce(f64::min),
            retransmits: ends.iter().map(|end| end.retransmits).sum(),
            loss,
            problems: Vec::new(),
        };
        ends.iter()
            .filter_map(|end| end.difference.clone())
            .take(1)
            .for_each(|it| pair.note(Fault::Corrupt, it));
        let failure = ends.iter().filter_map(|end| Some((end.stage, end.failure.as_ref()?))).min();
        match failure {
            Some((PairTestStage::FullSize, why)) => pair.note(
                Fault::FullSize,
                format!("short messages get through, but long ones do not: {why}"),
            ),
            Some((PairTestStage::Bandwidth, why)) => {
                pair.note(Fault::Bandwidth, format!("it fails under load: {why}"))
            }
            Some((PairTestStage::Latency, why)) => pair.note(Fault::Dead, why.clone()),
            None => {}
        }
        // A link never goes below its first size, so that says nothing if long messages have
        // failed.
        match sizes.zip(all_sizes().map(|[_, full]| full).max()) {
            Some(([carried, full], _)) if carried < full => pair.note(Fault::FullSize, format!("datagrams of {full} bytes are dropped, and those of up to {carried} get through")),
            Some(([_, full], most)) if full < most => pair.note(Fault::FullSize, format!("one end's MTU allows datagrams of {full} bytes, and the other's of {most}")),
            _ => {}
        }
        if lost >= FEW && pair.loss > thresholds.max_loss {
            pair.note(
                Fault::Loss,
                format!(
                    "{:.2}% of the datagrams are lost, in the worse direction",
                    100.0 * pair.loss
                ),
            );
        }
        pair
    }

    /// Of each fault, the first is kept.
    fn note(&mut self, fault: Fault, detail: String) {
        self.problems.push(Problem { fault, detail });
        self.problems.sort_by_key(|problem| problem.fault);
        self.problems.dedup_by_key(|problem| problem.fault);
    }
}

fn median(values: impl Iterator<Item = f64>) -> Option<[f64; 2]> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    Some([*values.get(values.len().checked_sub(1)? / 2)?, values[values.len() / 2]])
}

/// Of two in the middle, the better counts: among four hosts, a slow one is in half of the pairs.
fn note_odd_pairs(pairs: &mut [Pair], thresholds: Thresholds, has_own_cpus: bool) {
    let [slower, thinner] =
        TOLERANCES.map(|usual| thresholds.tolerance.or(has_own_cpus.then_some(usual)));
    let sizes = median(pairs.iter().filter_map(|pair| Some(pair.full_datagram_bytes? as f64)));
    let latencies = median(pairs.iter().filter_map(|pair| Some(pair.latency_ns? as f64)));
    let rates = median(pairs.iter().filter_map(|pair| pair.mb_per_s));
    let longest = latencies.zip(slower).map(|([usual, _], factor)| usual * factor);
    let longest = longest
        .into_iter()
        .chain(thresholds.max_latency.map(|it| it.as_nanos() as f64))
        .reduce(f64::min);
    let least = rates.zip(thinner).map(|([_, usual], factor)| usual / factor);
    let least = least.into_iter().chain(thresholds.min_mb_per_s).reduce(f64::max);
    for pair in pairs {
        if let Some((own, [_, usual])) =
            pair.full_datagram_bytes.zip(sizes).filter(|(own, [_, usual])| (*own as f64) < *usual)
        {
            pair.note(
                Fault::FullSize,
                format!("its MTU allows datagrams of {own} bytes, where most have {usual}"),
            );
        }
        if let Some((own, most)) =
            pair.latency_ns.map(|it| it as f64).zip(longest).filter(|(own, most)| own > most)
        {
            pair.note(
                Fault::Latency,
                format!("the latency is {}, and should be at most {}", time(own), time(most)),
            );
        }
        if let Some((own, least)) = pair.mb_per_s.zip(least).filter(|(own, least)| own < least) {
            pair.note(
                Fault::Bandwidth,
                format!("the bandwidth is {own:.1} MB/s, and should be at least {least:.1}"),
            );
        }
    }
}

/// What a host's pairs have come to.
#[derive(Default)]
struct Tally<'a> {
    good_partners: Vec<u32>,
    bad: usize,
    /// For each fault, how many pairs have it as their gravest, and one of those.
    faults: BTreeMap<Fault, (usize, &'a Problem)>,
}

impl Tally<'_> {
    fn is_suspect(&self) -> bool {
        self.bad >= 2 && self.bad > self.good_partners.len()
    }
}

/// A host is bad if at least two of its pairs are, and most of them. The worst is taken out with
/// its pairs before the next is looked for, so that it does not count against its partners.
///
/// No host is to blame if no pair is good, or if it does well with others that look as bad: then
/// the fault lies between groups of hosts.
fn culprits(pairs: &[Pair]) -> Vec<(u32, Problem)> {
    let (mut left, mut found) = (Vec::from_iter(pairs), Vec::new());
    while left.iter().any(|pair| pair.problems.is_empty()) {
        let mut hosts = BTreeMap::<u32, Tally<'_>>::new();
        for (pair, end) in left.iter().flat_map(|pair| [(pair, 0), (pair, 1)]) {
            let tally = hosts.entry(pair.ranks[end]).or_default();
            match pair.problems.first() {
                Some(problem) => {
                    tally.bad += 1;
                    tally.faults.entry(problem.fault).or_insert((0, problem)).0 += 1;
                }
                None => tally.good_partners.push(pair.ranks[1 - end]),
            }
        }
        let stands_alone = |it: &Tally<'_>| {
            it.good_partners.is_empty()
                || it.good_partners.iter().any(|partner| !hosts[partner].is_suspect())
        };
        let blamed = hosts.iter().filter(|(_, it)| it.is_suspect() && stands_alone(it)).filter_map(
            |(&rank, it)| {
                let &(alike, commonest) =
                    it.faults.values().min_by_key(|(count, _)| Reverse(count))?;
                Some(((it.bad, alike), rank, commonest))
            },
        );
        let Some((_, rank, problem)) = blamed.min_by_key(|it| Reverse(it.0)) else { break };
        found.push((rank, problem.clone()));
        left.retain(|pair| !pair.ranks.contains(&rank));
    }
    found
}

/// `obstacles` has an entry for each process, and each half has its own rank first.
pub(super) fn judge(
    hosts: &[Host],
    obstacles: &[Option<String>],
    halves: Vec<([u32; 2], Half)>,
    thresholds: Thresholds,
) -> Findings {
    let machines: BTreeSet<_> = hosts.iter().map(|host| &host.identity[0]).collect();
    let mut ends = BTreeMap::<_, Vec<Half>>::new();
    let mut ports = BTreeMap::new();
    for ([own, other], half) in halves {
        ports.extend(half.port.clone().map(|port| (own, port)));
        ends.entry([own.min(other), own.max(other)]).or_default().push(half);
    }
    let mut pairs =
        Vec::from_iter(ends.iter().map(|(&ranks, ends)| Pair::new(ranks, ends, thresholds)));
    note_odd_pairs(&mut pairs, thresholds, machines.len() == hosts.len());
    let mut blamed = BTreeMap::from_iter(culprits(&pairs));
    let bad_host = |host: &Host| {
        let unusable = obstacles[host.rank as usize]
            .clone()
            .map(|detail| Problem { fault: Fault::Unusable, detail });
        let problem = unusable.or_else(|| blamed.remove(&host.rank))?;
        Some(BadHost { rank: host.rank, host: host.machine.host.clone(), problem })
    };
    Findings { bad_hosts: hosts.iter().filter_map(bad_host).collect(), pairs, thresholds, ports }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(hosts: u32, make: impl Fn([u32; 2]) -> Pair) -> Vec<Pair> {
        let all = (0..hosts).flat_map(|a| (a + 1..hosts).map(move |b| [a, b]));
        all.map(|ranks| Pair { ranks, ..make(ranks) }).collect()
    }

    fn blamed(hosts: u32, fault: impl Fn([u32; 2]) -> Option<Fault>) -> Vec<(u32, Fault)> {
        let problem = |fault| Problem { fault, detail: String::new() };
        let pairs = pairs(hosts, |ranks| Pair {
            problems: Vec::from_iter(fault(ranks).map(problem)),
            ..Pair::default()
        });
        culprits(&pairs).into_iter().map(|(rank, problem)| (rank, problem.fault)).collect()
    }

    #[test]
    fn a_bad_host_is_named_and_its_partners_are_not() {
        let two = |ranks: [u32; 2]| match ranks {
            _ if ranks.contains(&3) => Some(Fault::FullSize),
            _ => ranks.contains(&1).then_some(Fault::Loss),
        };
        assert_eq!(blamed(4, two), [(3, Fault::FullSize), (1, Fault::Loss)]);
        assert_eq!(
            blamed(3, |ranks| ranks.contains(&0).then_some(Fault::Dead)),
            [(0, Fault::Dead)]
        );
        assert_eq!(blamed(8, |ranks| (ranks == [2, 5]).then_some(Fault::Dead)), []);
        assert_eq!(blamed(5, |_| Some(Fault::Latency)), []);
        for edge in 2..=4 {
            assert_eq!(blamed(8, |[a, b]| (a < edge && edge <= b).then_some(Fault::Dead)), []);
        }
    }

    #[test]
    fn one_slow_host_of_four_does_not_set_the_standard() {
        let mut pairs = pairs(4, |ranks| {
            let (latency, rate) = if ranks.contains(&2) { (9000, 6e3) } else { (1000, 12e3) };
            Pair { latency_ns: Some(latency), mb_per_s: Some(rate), ..Pair::default() }
        });
        note_odd_pairs(
            &mut pairs,
            Thresholds { max_loss: 0.0, max_latency: None, min_mb_per_s: None, tolerance: None },
            true,
        );
        assert!(
            pairs
                .iter()
                .all(|pair| pair.problems.len() == if pair.ranks.contains(&2) { 2 } else { 0 })
        );
    }
}
