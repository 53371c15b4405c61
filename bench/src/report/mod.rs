//! Results, and the forms that they are written in.

mod chart;
mod compare;
mod csv;
mod hlog;
pub(crate) mod html;
mod osu;
mod page;
mod row;
mod runs;
mod table;
pub mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

pub use compare::{Comparison, Metric};
use row::Row;
pub(crate) use row::median;
use serde::Serialize;

use crate::measuring::clock;
use crate::measuring::system::{Machine, Noise};
use crate::measuring::tail::Slow;
use crate::measuring::timeline::Timeline;
use crate::plan::{Buffers, Form, Plan, Test};
use crate::share::Share;

/// Goes up only if a field changes its meaning or goes away.
pub(crate) const SCHEMA: u32 = 1;

/// A benchmark's results.
#[derive(Debug, Serialize)]
pub struct Report {
    schema: u32,
    test: &'static str,
    fabric: String,
    ranks: usize,
    pairs_by_fabric: BTreeMap<String, u64>,
    validated: bool,
    touched: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    batched: bool,
    buffers: Buffers,
    form: Form,
    #[serde(skip_serializing_if = "Option::is_none")]
    window: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bulk: Option<usize>,
    clock: clock::Quality,
    /// Why the figures cannot be trusted.
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate: Option<f64>,
    results: Vec<Row>,
    counters: BTreeMap<String, u64>,
    system: Vec<System>,
    #[serde(flatten)]
    setting: Setting,
    #[serde(skip)]
    kind: Test,
    #[serde(skip)]
    legs: u64,
    #[serde(skip)]
    is_one_pass: bool,
}

/// What the kernel has counted for one rank, over the whole run.
#[derive(Debug, Serialize)]
struct System {
    rank: usize,
    host: String,
    cpu: Option<u32>,
    cpu_taken: f64,
    #[serde(flatten)]
    noise: Noise,
}

/// Where and how a run was made.
#[derive(Debug, Serialize)]
pub(crate) struct Setting {
    version: &'static str,
    date: String,
    command: String,
    settings: BTreeMap<&'static str, String>,
    machines: Vec<Machine>,
    /// The time of day at which this process's clock read 0.
    #[serde(skip)]
    origin: SystemTime,
}

impl Setting {
    pub fn new<'a>(plan: &Plan, machines: impl Iterator<Item = &'a Machine>) -> Setting {
        let origin = SystemTime::now() - Duration::from_nanos(clock::now());
        let is_place = |name: &str| ["_RANK", "_SIZE", "_ROOT"].iter().any(|it| name.ends_with(it));
        let mut seen = BTreeSet::new();
        Setting {
            version: env!("CARGO_PKG_VERSION"),
            date: humantime::format_rfc3339_seconds(origin.max(SystemTime::UNIX_EPOCH)).to_string(),
            command: format!("spinwire {}", plan.command),
            settings: plan.config.changes().into_iter().filter(|it| !is_place(it.0)).collect(),
            machines: machines.filter(|machine| seen.insert(&machine.host)).cloned().collect(),
            origin,
        }
    }
}

impl Report {
    pub(crate) fn new(
        plan: &Plan,
        shares: &[Share],
        timeline: Timeline,
        tails: Vec<Vec<Slow>>,
    ) -> Report {
        let mut intervals = timeline.into_sizes();
        let row = |(index, (size, tail)): (usize, (usize, Vec<Slow>))| {
            let timed = shares.iter().zip(0..).filter_map(|(share, rank)| {
                Some(row::Timed { rank, peer: share.peer, timing: share.timings.get(index)? })
            });
            Row::new(
                plan,
                size,
                &Vec::from_iter(timed),
                &intervals.next().unwrap_or_default(),
                &tail,
            )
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
            Test::Jitter => ["none"].into(),
            _ => shares.iter().filter_map(|share| share.fabric.as_deref()).collect(),
        };
        let system = |(rank, share): (usize, &Share)| System {
            rank,
            host: share.machine.host.clone(),
            cpu: share.cpu,
            cpu_taken: share.cpu_taken,
            noise: share.noise.clone(),
        };
        Report {
            schema: SCHEMA,
            test: plan.test.name(),
            fabric: Vec::from_iter(fabrics).join(","),
            ranks: shares.len(),
            validated: plan.validate,
            touched: plan.touch,
            batched: plan.batch,
            buffers: plan.buffers,
            form: plan.form,
            window: plan.test.has_window().then_some(plan.window),
            bulk: plan.bulk,
            clock: clock::Quality::measure(),
            warnings: Vec::new(),
            rate: plan.rate,
            results: plan.each_size().into_iter().zip(tails).enumerate().map(row).collect(),
            counters: sum(|share| &share.counters),
            pairs_by_fabric,
            system: shares.iter().enumerate().map(system).collect(),
            setting: Setting::new(plan, shares.iter().map(|share| &share.machine)),
            kind: plan.test,
            legs: plan.legs(),
            is_one_pass: plan.is_one_pass(),
        }
    }

    /// One object, on one line.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report has only numbers and text")
    }

    fn title(&self) -> String {
        let Report { test, fabric, ranks, .. } = self;
        let ranks = if *ranks == 1 { "1 rank".into() } else { format!("{ranks} ranks") };
        let ranks = if self.batched { ranks + ", in batch scopes" } else { ranks };
        let ranks = self.bulk.map_or(ranks.clone(), |size| {
            format!("{ranks}, beside messages of {}", text::bytes(size))
        });
        match self.kind {
            Test::Jitter => format!("{test}, {ranks}"),
            _ if self.validated => format!("{test} on {fabric}, {ranks}, validated"),
            _ => format!("{test} on {fabric}, {ranks}"),
        }
    }

    /// What the times are for.
    fn timed(&self) -> String {
        let window = self.window.unwrap_or(1);
        match self.kind {
            Test::Latency if self.rate.is_some() => "a round trip, from when it was due".into(),
            Test::Latency | Test::Handoff | Test::Datagram => "half a round trip".into(),
            Test::Rpc if self.rate.is_some() => "a call, from when it was due".into(),
            Test::Rpc | Test::Get | Test::Atomic => "a round trip".into(),
            Test::Put => "a put and its flush".into(),
            Test::Rate | Test::Bandwidth | Test::Incast | Test::Pairs => {
                format!("a window of {window}")
            }
            Test::Bibandwidth => format!("a window of {window} each way"),
            Test::Overlap => "an exchange without computing".into(),
            Test::Jitter => "one reading of the clock to the next".into(),
            Test::Collective(_) => "a call, and the mean is the slowest rank's".into(),
        }
    }

    /// How it was measured, and then each warning. Every format has these.
    fn notes(&self) -> Vec<String> {
        let buffers = match (self.touched, self.validated) {
            _ if self.results.iter().all(|row| row.size == 0) => "",
            (_, true) => "buffers are touched within the timed part; ",
            (true, _) => "buffers are touched outside the timed part; ",
            _ => "buffers are untouched, and so may stay cached; ",
        };
        let clock::Quality { cost_ns, resolution_ns } = self.clock;
        let included = if self.is_one_pass { ", which the mean includes," } else { "," };
        let method = format!(
            "{buffers}the clock costs {cost_ns:.0} ns a reading{included} and its resolution is {resolution_ns:.1} ns"
        );
        std::iter::once(method)
            .chain(self.warnings.iter().map(|it| format!("warning: {it}")))
            .collect()
    }
}
