//! HdrHistogram's interval log.

use std::io::{self, Write};
use std::time::Duration;

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::Report;
use super::row::histogram_of;

impl Report {
    /// A histogram of nanoseconds for each interval. With several sizes, each is tagged with its
    /// own.
    pub fn write_hlog(&self, to: &mut impl Write) -> io::Result<()> {
        let first = self.results.iter().map(|row| row.start).min().unwrap_or(0);
        let start = self.setting.origin + Duration::from_nanos(first);
        writeln!(to, "#[Histogram log format version 1.3]")?;
        let mut serializer = V2DeflateSerializer::new();
        let mut log = IntervalLogWriterBuilder::new()
            .add_comment(&format!("[spinwire {}; nanoseconds for {}]", self.title(), self.timed()))
            .add_comment(&format!("[{}]", self.notes().join("; ")))
            .with_start_time(start)
            .with_base_time(start)
            // Tools take the column of maxima for milliseconds.
            .with_max_value_divisor(1e6)
            .begin_log_with(to, &mut serializer)?;
        let mut rows = Vec::from_iter(&self.results);
        rows.sort_by_key(|row| row.start);
        for row in rows {
            let (size, offset) =
                (row.size.to_string(), Duration::from_nanos(row.start.saturating_sub(first)));
            for interval in &row.intervals {
                let [start, length] =
                    [interval.start_s, interval.length_s].map(Duration::from_secs_f64);
                let tag = Tag::new(&size).filter(|_| self.results.len() > 1);
                log.write_histogram(
                    &histogram_of(interval.bins.clone()),
                    offset + start,
                    length,
                    tag,
                )
                .map_err(io::Error::other)?;
            }
        }
        Ok(())
    }
}
