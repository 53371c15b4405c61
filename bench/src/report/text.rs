//! Numbers and names as people read them.

use std::fmt::Write;

/// A size, in the largest unit that divides it.
pub fn bytes(size: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.iter().find(|(shift, _)| size > 0 && size.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", size >> shift),
        None => format!("{size} B"),
    }
}

/// About three significant digits.
pub fn time(nanos: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    match units.iter().find(|(scale, _)| nanos >= *scale).map(|(scale, unit)| (nanos / scale, unit))
    {
        Some((value @ ..10.0, unit)) => format!("{value:.2} {unit}"),
        Some((value @ ..100.0, unit)) => format!("{value:.1} {unit}"),
        Some((value, unit)) => format!("{value:.0} {unit}"),
        None => format!("{nanos:.0} ns"),
    }
}

/// A count or a rate, to about three significant digits.
pub fn count(value: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e4, "k")];
    match units.iter().find(|(least, _)| value >= *least) {
        Some((_, "k")) => format!("{:.1}k", value / 1e3),
        Some((scale, unit)) => format!("{:.2}{unit}", value / scale),
        None => format!("{value:.0}"),
    }
}

/// Text from a host or a file, with what could steer a terminal spelt out.
pub fn plain(text: &str) -> String {
    let spell =
        |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    text.chars().map(spell).collect()
}

/// Cells in columns, for a terminal or a page.
#[derive(Debug, Default)]
pub struct Table {
    pub(crate) titles: Vec<&'static str>,
    pub(crate) rows: Vec<Vec<String>>,
}

impl Table {
    /// A title that starts with `<` is that of a column of words, which is set to the left.
    pub fn new(titles: &[&'static str], rows: impl IntoIterator<Item = Vec<String>>) -> Table {
        Table { titles: titles.into(), rows: rows.into_iter().collect() }
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let titles = self.titles.iter().map(|title| title.trim_start_matches('<').into()).collect();
        let cells = self.rows.iter().map(|row| row.iter().map(|cell| plain(cell)).collect());
        let rows: Vec<Vec<String>> = std::iter::once(titles).chain(cells).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.titles.len()).filter_map(width).collect();
        for row in &rows {
            let mut line = String::new();
            for ((cell, &width), title) in row.iter().zip(&widths).zip(&self.titles) {
                match title.starts_with('<') {
                    true => write!(line, "  {cell:<width$}")?,
                    false => write!(line, "  {cell:>width$}")?,
                }
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// A dash for what is not known.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
