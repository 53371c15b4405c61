//! What has changed between two reports.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use super::SCHEMA;
use super::row::supports;
use super::text::{Table, bytes, plain, time};

/// The figure that a regression is judged by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// The mean, which also gives the rates.
    Mean,
    /// The median.
    P50,
    /// The 99th percentile.
    P99,
    /// The 99.9th percentile.
    P999,
    /// The maximum.
    Max,
}

const NAMES: [&str; 5] = ["mean", "p50", "p99", "p99.9", "max"];

#[derive(Debug, Deserialize)]
struct Stored {
    test: String,
    fabric: String,
    ranks: u32,
    rate: Option<f64>,
    results: Vec<Figures>,
    #[serde(default)]
    settings: BTreeMap<String, String>,
    #[serde(default)]
    warnings: Vec<String>,
    #[serde(flatten)]
    rest: BTreeMap<String, serde_json::Value>,
}

/// The fields that say how a run was made. An earlier release has written only some of them.
const OPTIONS: [&str; 6] = ["validated", "touched", "buffers", "form", "window", "bulk"];

impl Stored {
    /// Each way in which it may differ from another, with its value if that is known.
    fn ways(&self) -> BTreeMap<&str, Option<String>> {
        let is_complete = self.rest.contains_key("touched");
        let option = |name| {
            self.rest.get(name).map(ToString::to_string).or(is_complete.then(|| "none".into()))
        };
        let processor = self.rest.get("machines").and_then(|it| it[0]["cpu"].as_str());
        let given = [
            ("fabric", Some(self.fabric.clone())),
            ("ranks", Some(self.ranks.to_string())),
            ("rate", Some(self.rate.map_or("none".into(), |rate| rate.to_string()))),
            ("batched", Some(self.rest.contains_key("batched").to_string())),
            ("processor", processor.map(Into::into)),
        ];
        let settings = self.settings.iter().map(|(name, value)| (&**name, Some(value.clone())));
        OPTIONS.into_iter().map(|name| (name, option(name))).chain(given).chain(settings).collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
struct Figures {
    #[serde(default)]
    size: usize,
    samples: Option<u64>,
    #[serde(default)]
    runs: Vec<Figures>,
    mean_ns: f64,
    p50_ns: f64,
    p99_ns: f64,
    p999_ns: f64,
    max_ns: f64,
}

impl Figures {
    /// In the order of the metrics.
    fn all(&self) -> [f64; 5] {
        [self.mean_ns, self.p50_ns, self.p99_ns, self.p999_ns, self.max_ns]
    }

    /// Whether the metric at this index has enough samples, as far as is known.
    fn supports(&self, metric: usize) -> bool {
        self.samples.is_none_or(|samples| supports(samples, [0, 2, 100, 1000, 0][metric]))
    }

    /// The least and the most of that metric, if the report has several runs.
    fn range(&self, metric: usize) -> Option<[f64; 2]> {
        let values = || self.runs.iter().map(|run| run.all()[metric]);
        Some([values().reduce(f64::min)?, values().reduce(f64::max)?])
    }
}

/// Whether the two ranges of a metric overlap. `None` unless both reports have several runs.
fn is_noise([old, new]: &[Figures; 2], metric: usize) -> Option<bool> {
    let (old, new) = (old.range(metric)?, new.range(metric)?);
    Some(old[0] <= new[1] && new[0] <= old[1])
}

fn read(path: &Path) -> Result<Stored, String> {
    const MAX_FILE: u64 = 256 << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {path:?}: {error}"))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(format!("{path:?} is longer than the limit of {} MiB", MAX_FILE >> 20));
    } else if bytes.contains(&0) {
        return Err(format!("{path:?} is not UTF-8 text; save it in that encoding"));
    }
    let no_report = |why: &dyn fmt::Display| {
        format!("{path:?} is not from `spinwire bench --format json`: {why}")
    };
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    // A batch system may have put lines of its own round it.
    let start = text.lines().find(|line| line.trim_start().starts_with('{'));
    let start = start.ok_or_else(|| no_report(&"it has no JSON object"))?.as_ptr().addr()
        - text.as_ptr().addr();
    let mut values =
        serde_json::Deserializer::from_str(&text[start..]).into_iter::<serde_json::Value>();
    let value = values.next().transpose().map_err(|error| no_report(&error))?.unwrap_or_default();
    if values.next().is_some_and(|next| next.is_ok_and(|next| next.get("schema").is_some())) {
        Err(format!("{path:?} holds more than one report"))
    } else if value["schema"].as_u64() > Some(SCHEMA.into()) {
        Err(format!("{path:?} has schema {}, from a later release than this", value["schema"]))
    } else if value["test"] == "pairs" {
        Err(format!("{path:?} is a report of `pairs`, which has no results by size to compare"))
    } else {
        Stored::deserialize(value).map_err(|error| no_report(&error))
    }
}

/// Two reports of one test. It displays as a table.
#[derive(Debug)]
pub struct Comparison {
    reports: [Stored; 2],
    /// The sizes that both have.
    common: Vec<[Figures; 2]>,
}

/// How much longer it takes now: 0.1 for a tenth.
fn growth(before: f64, after: f64) -> f64 {
    if before == after { 0.0 } else { after / before - 1.0 }
}

impl Comparison {
    /// Reads the two files, or says why they cannot be compared.
    pub fn of(before: &Path, after: &Path) -> Result<Comparison, String> {
        let [old, new] = [read(before)?, read(after)?];
        let both = |old: &Figures| {
            Some([old.clone(), new.results.iter().find(|new| new.size == old.size)?.clone()])
        };
        let common: Vec<_> = old.results.iter().filter_map(both).collect();
        if old.test != new.test {
            Err(format!("{before:?} is of {:?}, but {after:?} of {:?}", old.test, new.test))
        } else if common.is_empty() {
            Err(format!("{before:?} and {after:?} have no size in common"))
        } else {
            Ok(Comparison { reports: [old, new], common })
        }
    }

    /// Says where the metric has grown by more than `limit`, which is 0.1 for a tenth, unless that is noise.
    pub fn regression(&self, metric: Metric, limit: f64) -> Option<String> {
        let real = self.common.iter().filter(|both| {
            both.iter().all(|it| it.supports(metric as usize))
                && is_noise(both, metric as usize) != Some(true)
        });
        let changes = real.map(|[old, new]| {
            (old.size, growth(old.all()[metric as usize], new.all()[metric as usize]))
        });
        // What is exactly at the limit may have come out a hair above it.
        let worse = changes.filter(|&(_, change)| change > limit + 1e-9);
        let worse = Vec::from_iter(
            worse.map(|(size, it)| format!("{} ({:+.1}%)", bytes(size), 100.0 * it)),
        );
        let name = NAMES[metric as usize];
        (!worse.is_empty()).then(|| format!("the {name} has regressed at {}", worse.join(", ")))
    }

    /// The sizes at which the metric has too few samples to be judged.
    pub fn unjudged(&self, metric: Metric) -> Vec<String> {
        let unjudged =
            self.common.iter().filter(|both| both.iter().any(|it| !it.supports(metric as usize)));
        unjudged.map(|[old, _]| bytes(old.size)).collect()
    }

    /// Why the two may not be comparable.
    fn warnings(&self) -> Vec<String> {
        let ways = self.reports.each_ref().map(Stored::ways);
        let differences = BTreeSet::from_iter(ways.iter().flat_map(BTreeMap::keys))
            .into_iter()
            .filter_map(|name| {
                let [old, new] = ways
                    .each_ref()
                    .map(|it| it.get(name).cloned().unwrap_or(Some("its default".into())));
                let (old, new) = (old?, new?);
                (old != new).then(|| {
                    format!("the runs differ in their settings: {name} was {old}, and then {new}")
                })
            });
        let own = self.reports.iter().zip(["first", "second"]);
        differences
            .chain(own.flat_map(|(it, which)| {
                it.warnings.iter().map(move |it| format!("in the {which}, {it}"))
            }))
            .collect()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [old, new] =
            self.reports.each_ref().map(|Stored { test, fabric, ranks, rate, .. }| {
                let rate = rate.map(|rate| format!(", {rate} calls a second")).unwrap_or_default();
                plain(&format!("{test} on {fabric}, {ranks} ranks{rate}"))
            });
        let against = if old == new { String::new() } else { format!(", and then {new}") };
        writeln!(f, "{old}{against}; a change with + is slower")?;
        let has_runs = self.common.iter().all(|both| is_noise(both, 0).is_some());
        let rows = self.common.iter().map(|both @ [old, new]| {
            let change = |at| match old.supports(at) && new.supports(at) {
                true => format!("{:+.1}%", 100.0 * growth(old.all()[at], new.all()[at])),
                false => "-".into(),
            };
            let verdict = match is_noise(both, 0) {
                Some(true) => "noise",
                _ if new.mean_ns > old.mean_ns => "slower",
                _ => "faster",
            };
            let means = [bytes(old.size), time(old.mean_ns), time(new.mean_ns)];
            means
                .into_iter()
                .chain((0..NAMES.len()).map(change))
                .chain(has_runs.then(|| verdict.into()))
                .collect()
        });
        let verdict = if has_runs { &["<the mean is"][..] } else { &[] };
        write!(
            f,
            "{}",
            Table::new(&[&["size", "mean before", "after"][..], &NAMES, verdict].concat(), rows)
        )?;
        if !has_runs {
            writeln!(f, "to tell a change from chance, make both reports with --repeat 5")?;
        }
        self.warnings()
            .iter()
            .try_for_each(|warning| writeln!(f, "warning: {}", plain(warning)))?;
        for (report, which) in self.reports.iter().zip(["first", "second"]) {
            let alone = report
                .results
                .iter()
                .filter(|it| self.common.iter().all(|both| both[0].size != it.size));
            let alone = Vec::from_iter(alone.map(|it| bytes(it.size)));
            if !alone.is_empty() {
                writeln!(f, "only in the {which}: {}", alone.join(", "))?;
            }
        }
        Ok(())
    }
}
