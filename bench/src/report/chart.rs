//! Lines and dots on two axes, as SVG.

use std::fmt::{self, Display};

use super::html::Text;

const SIZE: [f64; 2] = [540.0, 290.0];
/// The plot's edges: left and right, and bottom and top.
const EDGES: [[f64; 2]; 2] = [[62.0, 498.0], [246.0, 12.0]];
const MOST_TICKS: usize = 8;
/// The width of a character of a label, at most.
const CHARACTER: f64 = 7.5;

#[derive(Clone, Copy)]
pub(super) enum Scale {
    /// From 0.
    Linear,
    /// With ticks at the powers of this base.
    Log(f64),
}

pub(super) struct Axis {
    pub scale: Scale,
    pub label: fn(f64) -> String,
}

pub(super) struct Series {
    pub name: String,
    pub points: Vec<[f64; 2]>,
    pub is_joined: bool,
}

pub(super) struct Chart {
    pub title: String,
    /// What runs along the bottom.
    pub across: &'static str,
    pub axes: [Axis; 2],
    pub series: Vec<Series>,
}

impl Scale {
    fn straighten(self, value: f64) -> f64 {
        match self {
            Scale::Linear => value,
            Scale::Log(_) => value.ln(),
        }
    }

    /// At least two, of which the first and the last take in the range.
    fn ticks(self, least: f64, most: f64) -> Vec<f64> {
        match self {
            Scale::Linear => {
                let rough = most.max(1e-9) / (MOST_TICKS - 2) as f64;
                let unit = 10_f64.powf(rough.log10().floor());
                let step =
                    [1.0, 2.0, 5.0, 10.0].map(|it| it * unit).into_iter().find(|&it| it >= rough);
                let step = step.unwrap_or(rough);
                (0..=(most / step - 0.02).ceil().max(1.0) as i32)
                    .map(|at| f64::from(at) * step)
                    .collect()
            }
            Scale::Log(base) => {
                let first = (least.log(base) + 1e-9).floor() as i32;
                let powers = ((most.log(base) - 1e-9).ceil() as i32 - first).max(1) as usize;
                let step = powers.div_ceil(MOST_TICKS - 1);
                (0..=powers.div_ceil(step))
                    .map(|at| base.powi(first + (at * step) as i32))
                    .collect()
            }
        }
    }
}

impl Chart {
    /// Those that both axes can show.
    fn shown<'a>(&'a self, series: &'a Series) -> impl Iterator<Item = [f64; 2]> {
        let fits = |point: &[f64; 2]| {
            self.axes.iter().zip(point).all(|(axis, &it)| axis.scale.straighten(it).is_finite())
        };
        series.points.iter().copied().filter(fits)
    }
}

impl Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ticks = [0, 1].map(|axis| {
            let values =
                || self.series.iter().flat_map(|series| self.shown(series)).map(move |it| it[axis]);
            let [least, most] =
                [values().reduce(f64::min), values().reduce(f64::max)].map(|it| it.unwrap_or(1.0));
            self.axes[axis].scale.ticks(least, most)
        });
        let place = |axis: usize, value: f64| {
            let ends = [ticks[axis][0], ticks[axis][ticks[axis].len() - 1], value];
            let ([first, last, value], [from, to]) =
                (ends.map(|it| self.axes[axis].scale.straighten(it)), EDGES[axis]);
            from + (to - from) * (value - first) / (last - first)
        };
        let label = |axis: usize, value| Text((self.axes[axis].label)(value));
        let ([width, height], [[left, right], [bottom, top]], title) =
            (SIZE, EDGES, Text(&self.title));
        writeln!(
            f,
            r#"<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">"#
        )?;
        let widest =
            ticks[0].iter().map(|&tick| label(0, tick).0.chars().count() + 1).max().unwrap_or(1);
        let labels_every =
            (widest as f64 * CHARACTER * (ticks[0].len() - 1) as f64 / (right - left)).ceil();
        for (index, &tick) in ticks[0].iter().enumerate() {
            let (x, text) = (place(0, tick), label(0, tick));
            write!(f, r#"<path class="grid" d="M{x:.1} {top}V{bottom}"/>"#)?;
            if index % labels_every as usize != 0 {
                continue;
            }
            writeln!(
                f,
                r#"<text x="{x:.1}" y="{}" text-anchor="middle">{text}</text>"#,
                bottom + 17.0
            )?;
        }
        for (y, text) in ticks[1].iter().map(|&tick| (place(1, tick), label(1, tick))) {
            write!(f, r#"<path class="grid" d="M{left} {y:.1}H{right}"/>"#)?;
            writeln!(
                f,
                r#"<text x="{}" y="{y:.1}" dy="4" text-anchor="end">{text}</text>"#,
                left - 6.0
            )?;
        }
        let middle = (left + right) / 2.0;
        writeln!(
            f,
            r#"<text x="{middle}" y="{}" text-anchor="middle">{}</text>"#,
            height - 8.0,
            self.across
        )?;
        for (colour, series) in self.series.iter().enumerate() {
            write!(f, r#"<g class="c{}"><polyline points=""#, colour % 4)?;
            for [x, y] in self.shown(series).filter(|_| series.is_joined) {
                write!(f, "{:.1},{:.1} ", place(0, x), place(1, y))?;
            }
            writeln!(f, r#""/>"#)?;
            let radius = if series.points.len() > 30 { 1.5 } else { 3.0 };
            for [x, y] in self.shown(series) {
                write!(
                    f,
                    r#"<circle cx="{:.1}" cy="{:.1}" r="{radius}">"#,
                    place(0, x),
                    place(1, y)
                )?;
                writeln!(
                    f,
                    "<title>{}, {}: {}</title></circle>",
                    Text(&series.name),
                    label(0, x),
                    label(1, y)
                )?;
            }
            writeln!(f, "</g>")?;
        }
        write!(f, r#"</svg><div class="legend">"#)?;
        for (colour, series) in self.series.iter().enumerate() {
            write!(f, r#"<span class="c{}">● {}</span> "#, colour % 4, Text(&series.name))?;
        }
        write!(f, "</div></figure>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_take_in_the_range() {
        assert_eq!(Scale::Linear.ticks(3.0, 47.0), [0.0, 10.0, 20.0, 30.0, 40.0, 50.0]);
        assert_eq!(Scale::Log(10.0).ticks(110.0, 1000.0), [100.0, 1000.0]);
        assert_eq!(Scale::Log(2.0).ticks(8.0, 8.0), [8.0, 16.0]);
        assert_eq!(Scale::Linear.ticks(0.0, 0.0).len(), 2);
    }
}
