//! A report as tables and sentences, which the terminal and the page share.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::Report;
use super::row::{Figures, Row, Totals, WORST};
use super::text::{Table, bytes, or_dash, plain, time};
use crate::measuring::tail::Cause;
use crate::plan::Test;

const FIGURES: [&str; 8] = ["iters", "mean", "min", "p50", "p99", "p99.9", "p99.99", "max"];
const RATES: [&str; 2] = ["msgs/s", "MB/s"];

fn nanos(nanos: u64) -> String {
    time(nanos as f64)
}

impl Figures {
    fn cells(&self) -> impl Iterator<Item = String> {
        let times =
            [Some(self.min_ns)].into_iter().chain(self.percentiles()).chain([Some(self.max_ns)]);
        let is_empty = self.iters == 0;
        let times =
            std::iter::once(time(self.mean_ns)).chain(times.map(|it| or_dash(it.map(nanos))));
        std::iter::once(self.iters.to_string())
            .chain(times.map(move |it| if is_empty { "-".into() } else { it }))
    }
}

impl Totals {
    fn cells(&self) -> impl Iterator<Item = String> {
        self.figures
            .cells()
            .chain([format!("{:.0}", self.msgs_per_s), format!("{:.1}", self.mb_per_s)])
    }
}

impl Row {
    /// What the tail is put down to.
    pub(super) fn verdict(&self) -> String {
        let tail = &self.tail;
        if tail.samples == 0 {
            return "There is no tail: no sample took twice as long as the median.".into();
        }
        let cause = match (tail.cause, tail.stalled_rank.zip(tail.longest_gap_ns)) {
            (Cause::Stall, Some((rank, gap))) => {
                format!("is put down to a stall: rank {rank} did not poll for up to {}", nanos(gap))
            }
            (Cause::Retransmits, _) => "is put down to retransmits".into(),
            _ => "has no cause that shows here; a queue or a cache may be behind it".into(),
        };
        let counts = [
            (tail.stalls, "a stall"),
            (tail.retransmits, "retransmits"),
            (tail.unexplained, "no sign"),
        ];
        let counts = counts.into_iter().filter(|&(count, _)| count > 0);
        let counts = Vec::from_iter(counts.map(|(count, what)| format!("{count} had {what}")));
        let mut text = format!(
            "The tail {cause}. Of the slowest {} samples, {}.",
            tail.samples,
            counts.join(", ")
        );
        // In a closed loop, even a long stall is only one sample.
        if let Some((rank, gap)) =
            tail.stalled_rank.zip(tail.longest_gap_ns).filter(|_| tail.cause != Cause::Stall)
        {
            let _ = write!(text, " The longest stall was of rank {rank}, for {}.", nanos(gap));
        }
        text
    }
}

impl Report {
    /// With `rates`, the last two columns are those, unless the test has none.
    fn table(
        &self,
        first: &[&'static str],
        rates: bool,
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Table {
        let rates = if rates && self.kind != Test::Jitter { &RATES[..] } else { &[] };
        let titles = [first, &FIGURES, rates].concat();
        Table::new(&titles, rows.map(|row| row[..titles.len()].to_vec()))
    }

    pub(super) fn by_size(&self) -> Table {
        let cells =
            |row: &Row| std::iter::once(bytes(row.size)).chain(row.totals.cells()).collect();
        let mut table = self.table(&["size"], true, self.results.iter().map(cells));
        type Cell = fn(&Row) -> Option<String>;
        let further: [(_, Cell); 3] = [
            ("overlap", |row| row.overlap.map(|it| format!("{:.0}%", 100.0 * it))),
            ("bulk MB/s", |row| row.bulk_mb_per_s.map(|it| format!("{it:.1}"))),
            ("spread of the mean", |row| {
                row.spread().map(|[least, most]| format!("{} to {}", time(least), time(most)))
            }),
        ];
        for (title, cell) in further {
            if let Some(cells) = self.results.iter().map(cell).collect::<Option<Vec<_>>>() {
                table.titles.push(title);
                table.rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
            }
        }
        table
    }

    /// Each table about one size, with its heading.
    pub(super) fn details(&self, row: &Row) -> [(&'static str, Table); 3] {
        let intervals = row.intervals.iter().map(|interval| {
            std::iter::once(format!("{} s", (interval.start_s * 1e3).round() / 1e3))
                .chain(interval.figures.cells())
                .collect()
        });
        let ranks = row.by_rank.iter().map(|it| {
            [it.rank.to_string(), or_dash(it.peer)].into_iter().chain(it.totals.cells()).collect()
        });
        let worst = row.slowest.iter().take(WORST).map(|sample| {
            let gap = |gap| or_dash((gap > 0).then(|| nanos(gap)));
            vec![
                format!("{:.6} s", sample.at_s),
                nanos(sample.time_ns),
                sample.rank.to_string(),
                or_dash(sample.peer),
                sample.retransmits.to_string(),
                gap(sample.own_gap_ns),
                gap(sample.peer_gap_ns),
                format!("{:?}", sample.cause).to_lowercase(),
            ]
        });
        let titles =
            ["at", "time", "rank", "peer", "retransmits", "own gap", "peer's gap", "<cause"];
        [
            ("Over time", self.table(&["from"], false, intervals)),
            ("By rank", self.table(&["rank", "peer"], true, ranks)),
            (
                "The worst samples of separate episodes, with the longest gap between polls at each end",
                Table::new(&titles, worst),
            ),
        ]
    }

    pub(super) fn noise(&self) -> Table {
        let rows = self.system.iter().map(|rank| {
            let (noise, host) = (&rank.noise, rank.host.clone());
            let [gave, taken] =
                [noise.voluntary_switches, noise.involuntary_switches].map(|it| it.to_string());
            vec![
                rank.rank.to_string(),
                host,
                or_dash(rank.cpu),
                gave,
                taken,
                or_dash(noise.interrupts),
            ]
        });
        let titles =
            ["rank", "<host", "CPU", "voluntary switches", "forced switches", "interrupts"];
        Table::new(&titles, rows)
    }

    /// Ranks of one host have seen the same, give or take a moment.
    pub(super) fn nic_errors(&self) -> String {
        let mut seen = BTreeSet::new();
        let all = self
            .system
            .iter()
            .flat_map(|rank| rank.noise.nic_errors.iter().map(move |it| (rank, it)));
        let new = all.filter(|(rank, (name, _))| seen.insert((&rank.host, *name)));
        match Vec::from_iter(
            new.map(|(rank, (name, count))| format!("{name} +{count} on {}", rank.host)),
        ) {
            none if none.is_empty() => "No error counter of a NIC has moved.".into(),
            moved => format!("Error counters that have moved: {}.", moved.join(", ")),
        }
    }

    /// What the first table does not show.
    pub(super) fn remarks(&self) -> Vec<String> {
        let mut remarks = self.notes();
        if self.results.iter().any(|row| row.totals.figures.percentiles().contains(&None)) {
            remarks
                .insert(0, "a dash is a percentile with fewer than ten samples beyond it".into());
        }
        remarks.extend(self.results.first().filter(|row| !row.runs.is_empty()).map(|row| {
            format!("each line is from the run with the median mean, of {} runs", row.runs.len())
        }));
        let pairs = (self.ranks / 2) as f64;
        let is_behind =
            |rate: &f64| self.results.iter().any(|row| row.totals.msgs_per_s < 0.9 * rate * pairs);
        remarks.extend(self.rate.filter(is_behind).map(|rate| {
            format!(
                "the calls did not keep up with {rate} a second, so the times grow with the run"
            )
        }));
        remarks.extend(self.results.iter().filter_map(|row| row.lost).map(|lost| {
            format!("{:.3}% of the time went to interruptions of more than 1 µs", 100.0 * lost)
        }));
        if self.kind == Test::Jitter && self.system.iter().any(|rank| rank.cpu.is_none()) {
            remarks.push("ranks are not pinned, and may have interrupted each other".into());
        }
        if self.fabric == "shm" && self.setting.settings.contains_key("SPINWIRE_FAULTS") {
            remarks.push("SPINWIRE_FAULTS does nothing to shared memory; add --fabric udp".into());
        }
        let count = |name| self.counters.get(name).copied().unwrap_or(0);
        if count("datagrams_sent") > 0 && ![Test::Datagram, Test::Jitter].contains(&self.kind) {
            let [messages, datagrams, doorbells, retransmits] =
                ["messages_sent", "datagrams_sent", "doorbells", "retransmits"].map(count);
            let messages = messages + count("calls_made");
            remarks.push(format!(
                "{messages} messages and calls, {datagrams} datagrams, {doorbells} doorbells, {retransmits} retransmits"
            ));
        }
        remarks
    }

    /// For a terminal. With `details`, each size has its intervals, its ranks and its tail.
    pub fn to_text(&self, details: bool) -> String {
        let mut text =
            format!("{}; times are for {}\n{}", self.title(), self.timed(), self.by_size());
        self.remarks().iter().for_each(|remark| _ = writeln!(text, "{remark}"));
        for row in self.results.iter().filter(|_| details) {
            let at = if self.results.len() > 1 {
                format!(", at {}", bytes(row.size))
            } else {
                String::new()
            };
            for (heading, table) in self.details(row) {
                let _ = write!(text, "\n{heading}{at}\n{table}");
            }
            let _ = writeln!(text, "{}", row.verdict());
        }
        if details {
            let _ = writeln!(
                text,
                "\nOver the whole run\n{}{}",
                self.noise(),
                plain(&self.nic_errors())
            );
        }
        text
    }
}
