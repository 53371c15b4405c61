//! Reading a setting's value from text, as people type it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub(super) trait Value: Sized {
    /// What the builder takes.
    type Given;

    fn given(value: Self::Given) -> Self;

    /// `text` has no spaces around it, and is empty only as a default.
    fn read(text: &str) -> Result<Self, String>;

    /// `None` for text, and for what is unset.
    fn number(&self) -> Option<u64>;

    /// As it could be typed.
    fn show(&self) -> String;
}

/// Text that stays out of debug output.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// A number of bytes, if one is set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size(pub Option<usize>);

macro_rules! values {
    ($($kind:ty: $given:ty => $convert:expr, |$text:ident| $read:expr, |$value:pat_param| $number:expr, |$shown:pat_param| $show:expr;)+) => {$(
        impl Value for $kind {
            type Given = $given;

            fn given(value: $given) -> Self {
                $convert(value)
            }

            fn read($text: &str) -> Result<Self, String> {
                $read
            }

            fn number(&self) -> Option<u64> {
                let $value = self;
                $number
            }

            fn show(&self) -> String {
                let $shown = self;
                $show
            }
        }
    )+};
}

values! {
    String: String => Self::from, |text| Ok(text.into()), |_| None, |text| text.clone();
    Secret: String => Secret, |text| Ok(Secret(text.into())), |_| None, |_| String::new();
    u32: u32 => Self::from, |text| number(text), |&n| Some(n.into()), |n| n.to_string();
    Option<u32>: u32 => Some, |text| unless_empty(text, number), |n| n.map(u64::from), |n| or_empty(n);
    u8: u8 => Self::from, |text| narrow(text), |&n| Some(n.into()), |n| n.to_string();
    Option<u8>: u8 => Some, |text| unless_empty(text, narrow), |n| n.map(u64::from), |n| or_empty(n);
    Option<u16>: u16 => Some, |text| unless_empty(text, narrow), |n| n.map(u64::from), |n| or_empty(n);
    PathBuf: PathBuf => Self::from, |text| Ok(text.into()), |_| None, |path| path.display().to_string();
    Size: usize => |bytes| Size(Some(bytes)), |text| unless_empty(text, size).map(Size),
        |Size(bytes)| bytes.map(|bytes| bytes as u64), |Size(bytes)| or_empty(bytes);
    bool: bool => Self::from, |text| switch(text), |&on| Some(on.into()), |on| on.to_string();
    Duration: Duration => Self::from, |text| duration(text), |&time| Some(crate::time::nanos(time)),
        |&time| humantime::format_duration(time).to_string();
}

fn or_empty(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn unless_empty<T>(text: &str, read: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    (!text.is_empty()).then(|| read(text)).transpose()
}

/// In decimal, or in hexadecimal after `0x`.
pub(crate) fn number(text: &str) -> Result<u32, String> {
    let parsed = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.map_err(|_| format!("{text:?} is not a whole number from 0 up"))
}

fn narrow<T: TryFrom<u32>>(text: &str) -> Result<T, String> {
    let most = (1_u64 << (8 * size_of::<T>())) - 1;
    number(text)?.try_into().map_err(|_| format!("is {text}, but must be at most {most}"))
}

fn size(text: &str) -> Result<usize, String> {
    let tidy = text.to_ascii_lowercase().replace('_', "");
    let digits = tidy.trim_end_matches('b').trim_end_matches('i');
    let scaled = |suffix, unit| digits.strip_suffix(suffix).map(|digits| (digits, unit));
    let (digits, unit) = scaled('k', 1 << 10)
        .or(scaled('m', 1 << 20))
        .or(scaled('g', 1 << 30))
        .unwrap_or((digits, 1));
    let bytes = digits.trim().parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    bytes.ok_or_else(|| format!("{text:?} is not a whole size, such as 1472 or 4KiB"))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(unknown("switch", text, ["true", "false"])),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| format!("{text:?} is not a time with a unit, such as 500ms or 10s"))
}

/// The valid name that `name` is most likely a slip for, if any is close.
pub(crate) fn nearest<'a>(name: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let valid: Vec<_> = valid.into_iter().collect();
    let overlaps = |long: &str, short: &str| {
        short.len() > 3 && (long.starts_with(short) || long.ends_with(short))
    };
    let partial = valid
        .iter()
        .copied()
        .find(|v| overlaps(&name, &v.to_lowercase()) || overlaps(&v.to_lowercase(), &name));
    let distances =
        valid.into_iter().map(|v| (strsim::damerau_levenshtein(&name, &v.to_lowercase()), v));
    distances
        .min()
        .filter(|&(distance, v)| distance <= (v.len() / 3).clamp(1, 3))
        .map(|(_, v)| v)
        .or(partial)
}

/// Says that `name` is no valid `what`, which one may have been meant, and which there are.
pub(crate) fn unknown<'a>(
    what: &str,
    name: &str,
    valid: impl IntoIterator<Item = &'a str>,
) -> String {
    let valid: Vec<_> = valid.into_iter().collect();
    let guess = nearest(name, valid.iter().copied()).map(|v| format!(" (did you mean {v}?)"));
    format!(
        "{name:?} is not a {what}{}; choose from {}",
        guess.unwrap_or_default(),
        valid.join(", ")
    )
}
