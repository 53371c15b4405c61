//! The layout of the OSU micro-benchmarks, for scripts that read theirs.

use std::fmt::Write;

use super::Report;
use super::row::Row;
use crate::plan::Test;

type Column = (&'static str, fn(&Row) -> f64);

impl Report {
    /// Lines that start with `#`, and then the size and the mean for each.
    pub fn to_osu(&self) -> String {
        let microseconds = |row: &Row| row.totals.figures.mean_ns / 1e3;
        let columns: &[Column] = match self.kind {
            Test::Rate => {
                &[("MB/s", |it| it.totals.mb_per_s), ("Messages/s", |it| it.totals.msgs_per_s)]
            }
            Test::Overlap => &[
                ("Pure Comm.(us)", microseconds),
                ("Overlap(%)", |it| 100.0 * it.overlap.unwrap_or(0.0)),
            ],
            Test::Bandwidth | Test::Bibandwidth | Test::Incast => {
                &[("Bandwidth (MB/s)", |it| it.totals.mb_per_s)]
            }
            Test::Collective(_) => &[("Avg Latency(us)", microseconds)],
            _ => &[("Latency (us)", microseconds)],
        };
        let (version, notes) = (self.setting.version, self.notes().join("; "));
        let mut text = format!("# spinwire {version}: {}; {notes}\n{:<10}", self.title(), "# Size");
        columns.iter().for_each(|(title, _)| _ = write!(text, "{title:>20}"));
        // A run that fails its check has no report.
        let [check, passed] = ["Validation", "Pass"]
            .map(|it| if self.validated { format!("{it:>20}") } else { String::new() });
        let _ = writeln!(text, "{check}");
        for row in &self.results {
            let _ = write!(text, "{:<10}", row.size);
            columns.iter().for_each(|(_, of)| _ = write!(text, "{:>20.3}", of(row)));
            let _ = writeln!(text, "{passed}");
        }
        text
    }
}
