//! A line of comma-separated values for each size.

use serde::Serialize;

use super::Report;

/// What is not known, or rests on too few samples, is an empty cell.
#[derive(Serialize)]
struct Line<'a> {
    test: &'a str,
    fabric: &'a str,
    ranks: usize,
    size: usize,
    iters: u64,
    mean_ns: f64,
    min_ns: u64,
    p50_ns: Option<u64>,
    p99_ns: Option<u64>,
    p999_ns: Option<u64>,
    p9999_ns: Option<u64>,
    max_ns: u64,
    msgs_per_s: f64,
    mb_per_s: f64,
    overlap: Option<f64>,
    bulk_mb_per_s: Option<f64>,
    runs: usize,
    least_mean_ns: Option<f64>,
    most_mean_ns: Option<f64>,
    touched: bool,
    validated: bool,
    clock_cost_ns: f64,
    clock_resolution_ns: f64,
    warnings: &'a str,
}

impl Report {
    /// The first line has the columns' names.
    pub fn to_csv(&self) -> String {
        let (mut writer, warnings) =
            (csv::Writer::from_writer(Vec::new()), self.warnings.join("; "));
        for row in &self.results {
            let (figures, spread) = (&row.totals.figures, row.spread());
            let [p50_ns, p99_ns, p999_ns, p9999_ns] = figures.percentiles();
            let line = Line {
                test: self.test,
                fabric: &self.fabric,
                ranks: self.ranks,
                size: row.size,
                iters: figures.iters,
                mean_ns: figures.mean_ns,
                min_ns: figures.min_ns,
                p50_ns,
                p99_ns,
                p999_ns,
                p9999_ns,
                max_ns: figures.max_ns,
                msgs_per_s: row.totals.msgs_per_s,
                mb_per_s: row.totals.mb_per_s,
                overlap: row.overlap,
                bulk_mb_per_s: row.bulk_mb_per_s,
                runs: row.runs.len().max(1),
                least_mean_ns: spread.map(|it| it[0]),
                most_mean_ns: spread.map(|it| it[1]),
                touched: self.touched,
                validated: self.validated,
                clock_cost_ns: self.clock.cost_ns,
                clock_resolution_ns: self.clock.resolution_ns,
                warnings: &warnings,
            };
            writer.serialize(line).expect("a line has only numbers and text, and goes to memory");
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
    }
}
