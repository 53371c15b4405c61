//! The sizes to measure, as people type them.

use std::str::FromStr;

const MOST_SIZES: usize = 1000;

/// Sizes (`4KiB`) and ranges that double (`1:1M`), with commas between. Every suffix is a power of 1024.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub(crate) Vec<usize>);

impl Sizes {
    pub(crate) fn doubling(min: usize, max: usize) -> Sizes {
        let next = |&size: &usize| size.checked_mul(2).map(|double| double.max(1));
        Sizes(std::iter::successors(Some(min), next).take_while(|&size| size <= max).collect())
    }

    /// The range as the OSU benchmarks take it: `MAX`, `MIN:MAX` or `MIN:`.
    pub fn from_osu(text: &str) -> Result<Sizes, String> {
        let (min, max) = text.split_once(':').unwrap_or(("", text));
        let or = |part: &str, default| {
            if part.trim().is_empty() { Ok(default) } else { parse_size(part) }
        };
        let (min, max) = (or(min, usize::from(parse_size(max) != Ok(0)))?, or(max, 4 << 20)?);
        format!("{min}:{max}").parse()
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Sizes, String> {
        let mut sizes = Vec::new();
        for part in text.trim().trim_end_matches(',').split(',') {
            let (min, max) = part.split_once(':').unwrap_or((part, part));
            if !sizes.is_empty() && matches!(min.as_bytes(), [b'0', b'0'..=b'9', ..]) {
                return Err(format!("{text:?} is a list of sizes; write a number without commas"));
            }
            let (min, max) = (parse_size(min)?, parse_size(max)?);
            if min > max {
                return Err(format!("the range starts at {min}, after its end at {max}"));
            }
            sizes.extend(Sizes::doubling(min, max).0);
            if sizes.len() > MOST_SIZES {
                return Err(format!("there are more than {MOST_SIZES} sizes"));
            }
        }
        sizes.sort_unstable();
        sizes.dedup();
        Ok(Sizes(sizes))
    }
}

/// One size.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let tidy = text.trim().replace('_', "").to_ascii_lowercase();
    let (digits, suffix) =
        tidy.split_at(tidy.find(|c: char| !c.is_ascii_digit()).unwrap_or(tidy.len()));
    let unit = match suffix.trim() {
        "" | "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(1 << 10),
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size =
        digits.parse::<usize>().ok().zip(unit).and_then(|(count, unit)| count.checked_mul(unit));
    size.ok_or_else(|| format!("{text:?} is not a whole size, such as 8, 4KiB or 1M"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Result<Vec<usize>, String> {
        text.parse::<Sizes>().map(|sizes| sizes.0)
    }

    #[test]
    fn fuzz_sizes() {
        let words = [
            "0",
            "7",
            "18446744073709551615",
            "9223372036854775808",
            ":",
            ",",
            "k",
            "G",
            "iB",
            "_",
            " ",
            "é",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..random.u8(..6)).filter_map(|_| random.choice(words)).collect();
            for sizes in [text.parse(), Sizes::from_osu(&text)].into_iter().flatten() {
                assert!(!sizes.0.is_empty() && sizes.0.is_sorted(), "{text}");
            }
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4096", "4k", "4KiB", " 4 KB ", "4_096B"] {
            assert_eq!(sizes(text), Ok(vec![4096]), "{text}");
        }
        assert_eq!(sizes("0 : 5"), Ok(vec![0, 1, 2, 4]));
        assert_eq!(sizes("4KiB, 8,100,8:16,"), Ok(vec![8, 16, 100, 4096]));
        assert!(sizes("4,096").unwrap_err().contains("without commas"));
        assert_eq!(sizes("3K:6k"), Ok(vec![3072, 6144]));
        for text in ["", "k", "1.5M", "-1", "4x", "1:2:3", "99999999999999G"] {
            assert!(sizes(text).unwrap_err().contains("is not a whole size"), "{text}");
        }
        let osu =
            |text| Sizes::from_osu(text).map(|sizes| (sizes.0[0], sizes.0[sizes.0.len() - 1]));
        assert_eq!(
            ["64", "8:64", "1M:", ":2", "0"].map(osu),
            [(1, 64), (8, 64), (1 << 20, 4 << 20), (1, 2), (0, 0)].map(Ok)
        );
        assert_eq!(sizes("8:4").unwrap_err(), "the range starts at 8, after its end at 4");
    }
}
