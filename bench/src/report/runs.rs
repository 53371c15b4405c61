//! One report of several runs, and whether they can be trusted.

use super::Report;

/// A rank that has lost more of its time was disturbed.
const MOST_TAKEN: f64 = 0.1;

impl Report {
    /// Each size has the results of its run with the median mean. Counts are over all runs.
    pub(crate) fn of_runs(mut runs: Vec<Report>) -> Option<Report> {
        let mut each_size =
            Vec::from_iter(runs.iter_mut().map(|run| std::mem::take(&mut run.results).into_iter()));
        let mut report = runs.into_iter().reduce(Report::add_counts)?;
        while let Some(mut rows) =
            each_size.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>()
        {
            let figures = Vec::from_iter(
                rows.iter().map(|row| row.totals.figures.clone()).filter(|_| rows.len() > 1),
            );
            rows.sort_by(|one, other| {
                one.totals.figures.mean_ns.total_cmp(&other.totals.figures.mean_ns)
            });
            report.results.push(super::Row { runs: figures, ..rows.swap_remove(rows.len() / 2) });
        }
        let worst =
            report.system.iter().max_by(|one, other| one.cpu_taken.total_cmp(&other.cpu_taken));
        report.warnings.extend(worst.filter(|it| it.cpu_taken > MOST_TAKEN).map(|it| {
            let cause = if it.cpu.is_some() { "other work" } else { "other ranks or other work" };
            let (rank, percent) = (it.rank, 100.0 * it.cpu_taken);
            format!("the run was disturbed: {cause} had rank {rank}'s CPU for up to {percent:.0}% of a size's time")
        }));
        let is_widened = |row: &&super::Row| row.totals.figures.max_ns > row.times.max();
        let widened = Vec::from_iter(
            report.results.iter().filter(is_widened).map(|row| super::text::bytes(row.size)),
        );
        report.warnings.extend((!widened.is_empty()).then(|| {
            format!("at {}, the mean's own pass was slower than every sample, so the maximum is only a lower bound", widened.join(", "))
        }));
        Some(report)
    }

    fn add_counts(mut self, later: Report) -> Report {
        for (name, count) in later.counters {
            let is_level = name == spinwire::Counter::PinnedBytes.name();
            self.counters
                .entry(name)
                .and_modify(|sum| *sum = if is_level { count } else { *sum + count });
        }
        for (sum, later) in self.system.iter_mut().zip(later.system) {
            sum.cpu_taken = sum.cpu_taken.max(later.cpu_taken);
            sum.noise.add(later.noise);
        }
        self
    }
}

impl super::Row {
    /// The least and the most of its runs' means.
    pub fn spread(&self) -> Option<[f64; 2]> {
        let means = || self.runs.iter().map(|run| run.mean_ns);
        Some([means().reduce(f64::min)?, means().reduce(f64::max)?])
    }
}
