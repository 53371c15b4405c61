//! Rates and shares, as people type them.

pub fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let tidy = text.trim().trim_end_matches("/s").replace('_', "");
    let scaled = |(suffixes, unit): ([char; 2], f64)| Some((tidy.strip_suffix(suffixes)?, unit));
    let units = [(['k', 'K'], 1e3), (['M', 'M'], 1e6)];
    let (number, unit) = units.into_iter().find_map(scaled).unwrap_or((&tidy, 1.0));
    let rate = number.trim().parse().ok().map(|number: f64| number * unit);
    rate.filter(|rate| (0.01..=1e10).contains(rate))
        .ok_or("give calls a second, such as 5000, 100k or 1.5M")
}

fn number(text: &str, least: f64) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= least)
}

/// Gives 0.1 for `10%`. Without the sign, `0.1` could mean either.
pub fn parse_share(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').and_then(|percent| number(percent, 0.0));
    let none = || number(text, 0.0).filter(|&number| number == 0.0);
    percent
        .or_else(none)
        .map(|percent| percent / 100.0)
        .ok_or("give a percentage with its sign, such as 10% or 0.5%")
}

pub fn parse_factor(text: &str) -> Result<f64, &'static str> {
    number(text.trim().trim_end_matches(['x', '×']), 1.0)
        .ok_or("give a factor of 1 or more, such as 1.5")
}

/// Gives millions of bytes a second.
pub fn parse_bandwidth(text: &str) -> Result<f64, &'static str> {
    let text = text.trim().trim_end_matches("/s").trim_end_matches("ps");
    let units =
        [("GB", 1e3), ("MB", 1.0), ("Gbit", 125.0), ("Mbit", 0.125), ("Gb", 125.0), ("Mb", 0.125)];
    let rate =
        units.iter().find_map(|(unit, scale)| Some(number(text.strip_suffix(unit)?, 0.0)? * scale));
    rate.ok_or("give a rate with one of these units: 500MB/s, 11GB/s, 900Mbit/s or 90Gbit/s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_needed_wherever_its_lack_could_mislead() {
        assert_eq!(["10%", " 50 %", "0"].map(parse_share), [0.1, 0.5, 0.0].map(Ok));
        assert!(["10", "0.1", "-1%", "nan%"].iter().all(|text| parse_share(text).is_err()));
        assert_eq!(
            ["2GB/s", "16 Gbps", "16Gbit/s", "2000MB"].map(parse_bandwidth),
            [Ok(2000.0); 4]
        );
        assert!(["2000", "2gb/s"].iter().all(|text| parse_bandwidth(text).is_err()));
    }
}
