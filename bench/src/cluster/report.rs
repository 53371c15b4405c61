//! The findings of `pairs`, as JSON and as text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use spinwire::FabricKind;

use super::analysis::{Fault, Findings, Pair};
use super::hosts::Host;
use crate::plan::Plan;
use crate::report::text::{Table, or_dash, plain, time};
use crate::report::{SCHEMA, Setting};

/// With more pairs than this, a table has only the bad ones.
const ALL_SHOWN: usize = 120;
/// So many bad pairs have their details spelt out.
const TOLD: usize = 20;

/// How every pair of hosts has done. It displays as text.
#[derive(Debug, Serialize)]
pub struct Acceptance {
    schema: u32,
    test: &'static str,
    fabric: &'static str,
    ranks: usize,
    validated: bool,
    passed: bool,
    /// Why some pairs were not measured.
    cut_short: Option<String>,
    hosts: Vec<Named>,
    #[serde(flatten)]
    pub(super) findings: Findings,
    #[serde(flatten)]
    pub(super) setting: Setting,
    #[serde(skip)]
    pub(super) labels: BTreeMap<u32, String>,
}

#[derive(Debug, Serialize)]
struct Named {
    rank: u32,
    host: String,
    address: Option<String>,
    port: Option<String>,
    usable_ports: usize,
}

impl Fault {
    pub(super) fn name(self) -> &'static str {
        match self {
            Fault::Unusable => "unusable",
            Fault::Corrupt => "wrong bytes",
            Fault::Dead => "dead",
            Fault::FullSize => "full-size datagrams",
            Fault::Loss => "loss",
            Fault::Latency => "latency",
            Fault::Bandwidth => "bandwidth",
        }
    }
}

impl Acceptance {
    pub(super) fn new(
        plan: &Plan,
        fabric: FabricKind,
        hosts: &[Host],
        findings: Findings,
        cut_short: Option<String>,
    ) -> Acceptance {
        let named = |it: &Host| Named {
            rank: it.rank,
            host: it.machine.host.clone(),
            address: it.address.clone(),
            port: findings.ports.get(&it.rank).cloned(),
            usable_ports: it.usable_ports,
        };
        let is_clean = findings.bad_hosts.is_empty()
            && findings.pairs.iter().all(|pair| pair.problems.is_empty());
        Acceptance {
            schema: SCHEMA,
            test: plan.test.name(),
            fabric: fabric.name(),
            ranks: hosts.len(),
            validated: plan.validate,
            passed: is_clean && cut_short.is_none(),
            cut_short,
            hosts: hosts.iter().map(named).collect(),
            findings,
            setting: Setting::new(plan, hosts.iter().map(|host| &host.machine)),
            labels: hosts.iter().map(|host| (host.rank, host.label())).collect(),
        }
    }

    /// Whether every pair was measured, and kept to the thresholds.
    pub fn has_passed(&self) -> bool {
        self.passed
    }

    /// One object, on one line.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report has only numbers and text")
    }

    pub(super) fn title(&self) -> String {
        format!("pairs on {}, {} hosts", self.fabric, self.ranks)
    }

    pub(super) fn host_names(&self) -> impl Iterator<Item = (u32, &str)> {
        self.hosts.iter().map(|host| (host.rank, host.host.as_str()))
    }

    pub(super) fn table(&self) -> Table {
        let pairs = &self.findings.pairs;
        let cells = |pair: &Pair| {
            let times = [pair.latency_ns, pair.full_size_latency_ns]
                .map(|it| or_dash(it.map(|it| time(it as f64))));
            let faults = Vec::from_iter(pair.problems.iter().map(|problem| problem.fault.name()));
            let rest = [
                or_dash(pair.datagram_bytes),
                or_dash(pair.mb_per_s.map(|rate| format!("{rate:.1}"))),
                pair.retransmits.to_string(),
                or_dash(pair.latency_ns.map(|_| format!("{:.2}%", 100.0 * pair.loss))),
                faults.join(", "),
            ];
            [format!("{} and {}", pair.ranks[0], pair.ranks[1])]
                .into_iter()
                .chain(times)
                .chain(rest)
                .collect()
        };
        let shown =
            pairs.iter().filter(|pair| pairs.len() <= ALL_SHOWN || !pair.problems.is_empty());
        Table::new(
            &["ranks", "8 B", "16 KiB", "datagram", "MB/s", "retransmits", "loss", "<problems"],
            shown.map(cells),
        )
    }

    /// The bad hosts, the bad pairs that those do not explain, and the sum of it.
    pub(super) fn verdicts(&self) -> Vec<String> {
        let Findings { bad_hosts, pairs, .. } = &self.findings;
        let hosts = bad_hosts.iter().map(|it| {
            format!(
                "Bad host: {}: {}: {}",
                self.labels[&it.rank],
                it.problem.fault.name(),
                it.problem.detail
            )
        });
        let others = pairs
            .iter()
            .filter(|pair| bad_hosts.iter().all(|host| !pair.ranks.contains(&host.rank)));
        let others = others.filter_map(|pair| {
            let (problem, [one, other]) =
                (pair.problems.first()?, pair.ranks.map(|rank| &self.labels[&rank]));
            Some(format!(
                "Bad pair: {one} and {other}: {}: {}",
                problem.fault.name(),
                problem.detail
            ))
        });
        let more = others.clone().count().checked_sub(TOLD).filter(|&more| more > 0).map(|more| {
            format!("Bad pairs that no one host explains: {more} more. Look at switches, and at the thresholds.")
        });
        let ports = BTreeSet::from_iter(self.hosts.iter().filter_map(|host| host.port.as_deref()));
        let has_more = self.hosts.iter().any(|host| host.usable_ports > 1);
        let ports = (!ports.is_empty()).then(|| {
            let rest =
                if has_more { " Hosts have other ports too, which --device picks." } else { "" };
            format!("Measured on {}.{rest}", Vec::from_iter(ports).join(", "))
        });
        let others = others.take(TOLD).chain(more).chain(ports);
        let cut_short = self.cut_short.iter().map(|why| format!("Cut short: {why}"));
        let good = pairs.iter().filter(|pair| pair.problems.is_empty()).count();
        let (outcome, all) =
            (if self.passed { "Passed" } else { "Failed" }, self.ranks * (self.ranks - 1) / 2);
        hosts
            .chain(others)
            .chain(cut_short)
            .chain([format!("{outcome}: {good} of {all} pairs are good.")])
            .collect()
    }
}

impl fmt::Display for Acceptance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}; times are medians, one way\n{}", self.title(), self.table())?;
        self.verdicts().iter().try_for_each(|line| writeln!(f, "{}", plain(line)))
    }
}
