//! The findings of `pairs` as a page, with a matrix of the hosts for each figure.

use std::collections::BTreeMap;

use super::Acceptance;
use super::analysis::{Fault, Pair};
use crate::report::html::{Page, Text};
use crate::report::text::time;

/// With more hosts than this, cells have colours alone.
const NUMBERED: usize = 20;

struct Figure {
    title: &'static str,
    of: fn(&Pair) -> Option<f64>,
    show: fn(f64) -> String,
    is_more_better: bool,
    fault: Fault,
}

const FIGURES: [Figure; 4] = [
    Figure {
        title: "Latency",
        of: |pair| Some(pair.latency_ns? as f64),
        show: time,
        is_more_better: false,
        fault: Fault::Latency,
    },
    Figure {
        title: "Bandwidth, in MB/s",
        of: |pair| pair.mb_per_s,
        show: |rate| format!("{rate:.0}"),
        is_more_better: true,
        fault: Fault::Bandwidth,
    },
    Figure {
        title: "Loss",
        of: |pair| pair.latency_ns.map(|_| pair.loss),
        show: |loss| format!("{:.2}%", 100.0 * loss),
        is_more_better: false,
        fault: Fault::Loss,
    },
    Figure {
        title: "The longest datagram, in bytes",
        of: |pair| Some(pair.datagram_bytes? as f64),
        show: |bytes| bytes.to_string(),
        is_more_better: true,
        fault: Fault::FullSize,
    },
];

impl Acceptance {
    /// One page that needs no other file, and has no script.
    pub fn to_html(&self) -> String {
        let mut page = Page::new(&self.title());
        let style =
            if self.has_passed() { r#"p class="verdict""# } else { r#"p class="verdict bad""# };
        self.verdicts().iter().for_each(|verdict| page.element(style, verdict));
        page.element("h2", "Matrices");
        page.element(
            r#"p class="note""#,
            "A darker cell is worse, and a red one has failed. Each has its details as a tooltip.",
        );
        page.raw(r#"<div class="charts">"#);
        let has_values = |figure: &&Figure| {
            figure.fault == Fault::Latency
                || self.findings.pairs.iter().any(|it| (figure.of)(it).is_some())
        };
        FIGURES.iter().filter(has_values).for_each(|figure| self.draw(&mut page, figure));
        page.raw("</div>");
        page.element("h2", "Pairs");
        page.table(&self.table());
        page.finish(&self.setting)
    }

    fn draw(&self, page: &mut Page, figure: &Figure) {
        let pairs = BTreeMap::from_iter(self.findings.pairs.iter().map(|pair| (pair.ranks, pair)));
        let values = pairs.values().filter_map(|pair| (figure.of)(pair));
        let best =
            values.reduce(if figure.is_more_better { f64::max } else { f64::min }).unwrap_or(0.0);
        let heading = |page: &mut Page, (rank, name): (u32, &str)| {
            let is_bad = self.findings.bad_hosts.iter().any(|host| host.rank == rank);
            page.element(
                if is_bad { r#"th class="bad""# } else { "th" },
                format_args!("{rank}: {name}"),
            );
        };
        let dense = if self.labels.len() > NUMBERED { " dense" } else { "" };
        page.raw(format_args!(r#"<figure><figcaption>{}</figcaption><div class="scroll"><table class="matrix{dense}"><tr><th>"#, figure.title));
        self.host_names().for_each(|host| heading(page, host));
        for (row, name) in self.host_names() {
            page.raw("<tr>");
            heading(page, (row, name));
            for (column, _) in self.host_names() {
                match pairs.get(&[row.min(column), row.max(column)]) {
                    Some(pair) => page.raw(figure.cell(pair, best)),
                    None => page.element("td", if row == column { "" } else { "-" }),
                }
            }
        }
        page.raw("</table></div></figure>");
    }
}

impl Figure {
    fn cell(&self, pair: &Pair, best: f64) -> String {
        let (value, [one, other]) = ((self.of)(pair), pair.ranks);
        let text = value.map_or("-".into(), self.show);
        match pair.problems.iter().find(|problem| problem.fault == self.fault || value.is_none()) {
            Some(problem) => {
                let text = if value.is_some() { &text } else { "failed" };
                format!(
                    r#"<td class="bad" title="{one} and {other}: {}">{text}"#,
                    Text(&problem.detail)
                )
            }
            None => {
                let worse =
                    value.map_or(0.0, |value| (value - best).abs() / value.max(best).max(1e-9));
                let shade = 0.08 + 0.5 * worse;
                format!(
                    r#"<td style="background:#0969da{:02x}" title="{one} and {other}: {text}">{text}"#,
                    (255.0 * shade) as u8
                )
            }
        }
    }
}
