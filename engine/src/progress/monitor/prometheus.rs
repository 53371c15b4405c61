//! Snapshots in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{OpenCall, Snapshot};
use crate::counters::Counter;

/// Every counter of these cores, labelled with `pid` and `rank`. A count is named
/// `spinwire_NAME_total`, and a level `spinwire_NAME`, with times in seconds.
///
/// A core with an open call has `spinwire_oldest_call_seconds`, whose labels say whom that is to and
/// for what.
///
/// If a process has one rank in several jobs, the label `job_index` tells the later ones apart.
pub fn prometheus(cores: &[Snapshot]) -> String {
    let (mut families, mut seen) = (BTreeMap::<_, String>::new(), BTreeMap::new());
    for core in cores {
        let mut labels = format!("pid=\"{}\",rank=\"{}\"", core.process, core.rank);
        let repeats =
            seen.entry((core.process, core.rank)).and_modify(|n| *n += 1).or_insert(0_u32);
        if *repeats > 0 {
            let _ = write!(labels, ",job_index=\"{repeats}\"");
        }
        if let Some(OpenCall { peer, procedure, age }) = &core.oldest_call {
            let name = "spinwire_oldest_call_seconds";
            let meaning = "For how long at least the core's oldest open call has waited.";
            let head = || format!("# HELP {name} {meaning}\n# TYPE {name} gauge\n");
            let peer = peer.replace('\\', r"\\").replace('"', r#"\""#);
            let (class, version, method) =
                (procedure.class(), procedure.version(), procedure.method());
            let _ = writeln!(
                families.entry(name.into()).or_insert_with(head),
                r#"{name}{{{labels},peer="{peer}",class="{class}",version="{version}",method="{method}"}} {}"#,
                seconds(crate::time::nanos(*age))
            );
        }
        for value in &core.values {
            let (stem, number) = match value.name.strip_suffix("_ns") {
                Some(stem) => (format!("{stem}_seconds"), seconds(value.value)),
                None => (value.name.to_string(), value.value.to_string()),
            };
            let (end, kind) = if value.is_level { ("", "gauge") } else { ("_total", "counter") };
            let name = format!("spinwire_{stem}{end}");
            let lines = families.entry(name.clone()).or_insert_with(|| {
                let known = Counter::ALL.iter().find(|counter| counter.name() == &*value.name);
                let meaning = known.map_or(&*value.name, |counter| counter.meaning());
                let meaning = meaning.replace("nanoseconds", "seconds");
                format!("# HELP {name} {meaning}\n# TYPE {name} {kind}\n")
            });
            let _ = writeln!(lines, "{name}{{{labels}}} {number}");
        }
    }
    families.into_values().collect()
}

fn seconds(nanoseconds: u64) -> String {
    let text = format!("{}.{:09}", nanoseconds / 1_000_000_000, nanoseconds % 1_000_000_000);
    text.trim_end_matches('0').trim_end_matches('.').into()
}
