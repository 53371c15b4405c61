//! A report as a page.

use super::Report;
use super::chart::{Axis, Chart, Scale, Series};
use super::html::{Page, Text};
use super::row::{Figures, Row, supports};
use super::text::{bytes, time};
use crate::measuring::trace::Slot;

/// So many of the slowest samples are drawn.
const DOTS: usize = 300;
const TIMES: Axis = Axis { scale: Scale::Log(10.0), label: time };
const SIZES: Axis = Axis { scale: Scale::Log(2.0), label: |size| bytes(size.round() as usize) };

fn line(name: &str, points: impl Iterator<Item = [f64; 2]>) -> Series {
    Series { name: name.into(), points: points.collect(), is_joined: true }
}

/// The median, the 99th percentile and the maximum along some axis.
fn spread<'a>(points: impl Iterator<Item = (f64, &'a Figures)> + Clone) -> Vec<Series> {
    let of = |name, of: fn(&Figures) -> Option<u64>| {
        line(name, points.clone().filter_map(|(x, it)| Some([x, of(it)? as f64])))
    };
    vec![
        of("p50", |it| it.percentiles()[0]),
        of("p99", |it| it.percentiles()[1]),
        of("max", |it| Some(it.max_ns)),
    ]
}

/// The axis is 1 / (1 - quantile), so that each further nine takes as much room.
fn percentiles(row: &Row) -> Chart {
    let samples = row.times.len() as f64;
    let places = (0..)
        .map(|step| 10_f64.powf(f64::from(step) / 12.0))
        .take_while(|&it| supports(row.times.len(), it as u64));
    let points = places.map(|x| [x, row.times.value_at_quantile(1.0 - 1.0 / x) as f64]);
    let label = |x: f64| {
        format!("{:.*}%", (x.log10().ceil() as usize).saturating_sub(2), 100.0 - 100.0 / x)
    };
    Chart {
        title: "Percentiles".into(),
        across: "share of the samples",
        axes: [Axis { scale: Scale::Log(10.0), label }, TIMES],
        series: vec![
            line("time", points),
            line("max", [[samples, row.totals.figures.max_ns as f64]].into_iter()),
        ],
    }
}

fn over_time(row: &Row, legs: u64) -> Chart {
    let traced = |name, of: fn(Slot) -> u64| {
        line(name, row.trace.slots().map(|(at, it)| [at, (of(it) / legs) as f64]))
    };
    let mut series = match row.intervals.len() {
        ..10 => vec![
            traced("min", |it| it.least),
            traced("mean", |it| it.sum / it.count),
            traced("max", |it| it.most),
        ],
        _ => spread(row.intervals.iter().map(|it| (it.start_s + it.length_s / 2.0, &it.figures))),
    };
    let dots = row.slowest.iter().take(DOTS).map(|sample| [sample.at_s, sample.time_ns as f64]);
    series.push(Series { is_joined: false, ..line("slowest samples", dots) });
    let label = |seconds: f64| if seconds > 0.0 { time(seconds * 1e9) } else { "0".into() };
    Chart {
        title: "Latency over time".into(),
        across: "time since the start",
        axes: [Axis { scale: Scale::Linear, label }, TIMES],
        series,
    }
}

impl Report {
    fn charts_by_size(&self) -> [Chart; 2] {
        let rows = self.results.iter().map(|row| (row.size as f64, &row.totals));
        let mut series = spread(rows.clone().map(|(size, totals)| (size, &totals.figures)));
        series.push(line("mean", rows.clone().map(|(size, it)| [size, it.figures.mean_ns])));
        [
            Chart { title: "Latency by size".into(), across: "size", axes: [SIZES, TIMES], series },
            Chart {
                title: "Bandwidth by size".into(),
                across: "size",
                axes: [
                    SIZES,
                    Axis {
                        scale: Scale::Linear,
                        label: |rate| format!("{}", (rate * 1e6).round() / 1e6),
                    },
                ],
                series: vec![line("MB/s", rows.map(|(size, it)| [size, it.mb_per_s]))],
            },
        ]
    }

    /// One page that needs no other file, and has no script.
    pub fn to_html(&self) -> String {
        let mut page = Page::new(&self.title());
        page.element(r#"p class="note""#, format_args!("Times are for {}.", self.timed()));
        page.table(&self.by_size());
        for remark in self.remarks() {
            page.element(
                if remark.starts_with("warning") { r#"p class="verdict""# } else { "p" },
                remark,
            );
        }
        if self.results.iter().filter(|row| row.size > 0).count() > 1 {
            let [latency, bandwidth] = self.charts_by_size();
            page.raw(format_args!(r#"<div class="charts">{latency}{bandwidth}</div>"#));
        }
        page.element("h2", "The tail");
        for (index, row) in self.results.iter().enumerate() {
            let open = if index == 0 { " open" } else { "" };
            page.raw(format_args!("<details{open}><summary>{}</summary>", Text(bytes(row.size))));
            page.element(r#"p class="verdict""#, row.verdict());
            page.raw(format_args!(
                r#"<div class="charts">{}{}</div>"#,
                percentiles(row),
                over_time(row, self.legs)
            ));
            for (heading, table) in self
                .details(row)
                .iter()
                .rev()
                .filter(|it| it.0 != "Over time" || it.1.rows.len() > 1)
            {
                page.element("h3", heading);
                page.table(table);
            }
            page.raw("</details>");
        }
        page.element("h2", "Over the whole run");
        page.table(&self.noise());
        page.element("p", self.nic_errors());
        page.finish(&self.setting)
    }
}
