//! The value of `SPINWIRE_FAULTS`.

use super::value::unknown;

/// Chances from 0 to 1, for each datagram.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct FaultRates {
    pub loss: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub seed: u64,
}

impl FaultRates {
    /// `None` if nothing is asked for.
    pub(super) fn parse(text: &str) -> Result<Option<FaultRates>, String> {
        let mut rates = None::<FaultRates>;
        for item in text.to_lowercase().split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let rates = rates.get_or_insert_default();
            let (name, value) = item
                .split_once('=')
                .ok_or_else(|| format!("{item:?} is not NAME=VALUE, such as loss=1%"))?;
            match (name.trim(), value.trim()) {
                ("loss", value) => rates.loss = chance(value)?,
                ("duplicate", value) => rates.duplicate = chance(value)?,
                ("reorder", value) => rates.reorder = chance(value)?,
                ("seed", value) => {
                    rates.seed =
                        value.parse().map_err(|_| format!("{value:?} is not a whole number"))?
                }
                (name, _) => {
                    return Err(unknown("fault", name, ["loss", "duplicate", "reorder", "seed"]));
                }
            }
        }
        Ok(rates)
    }
}

/// A bare 1 is refused: it could mean 1% as well as always.
fn chance(text: &str) -> Result<f64, String> {
    let valid = crate::sys::float::in_default_mode(|| {
        let chance = match text.strip_suffix('%') {
            Some(percent) => percent.trim().parse::<f64>().ok().map(|percent| percent / 100.0),
            None => text.parse().ok().filter(|&fraction| fraction < 1.0),
        };
        chance.filter(|chance| (0.0..=1.0).contains(chance))
    });
    valid.ok_or_else(|| format!("{text:?} is not a chance, such as 1% or 0.01"))
}
