//! Seeded fuzzing: sound inputs, mangled a little or a lot. `FUZZ_ROUNDS=N` sets how many.
//!
//! Each parser's test lies beside it and has `fuzz` in its name. `scripts/fuzz` runs the same tests
//! under libFuzzer.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// What parsers trip over.
const WORDS: [&[u8]; 24] = [
    b"\0\0\0\0",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\x0f",
    b"\x80",
    b"0",
    b"-1",
    b"65535",
    b"4294967295",
    b"18446744073709551615",
    b"1e308",
    b"nan",
    b"0x",
    b"years",
    b" ",
    b"\n",
    b",",
    b"=",
    b":",
    b"[",
    b"^",
    b"%",
    b"\"",
    "é\u{feff}".as_bytes(),
    "İµ".as_bytes(),
];

fn mangle(input: &mut Vec<u8>, samples: &[impl AsRef<[u8]>], random: &mut fastrand::Rng) {
    let at = random.usize(..=input.len());
    let end = input.len().min(at + random.usize(..9));
    let (word, other) =
        (random.choice(WORDS).unwrap(), samples[random.usize(..samples.len())].as_ref());
    match random.u8(..8) {
        0 => input.truncate(at),
        1 => drop(input.drain(at..end)),
        2 => drop(input.splice(at..end, word.iter().copied())),
        3 => drop(input.splice(at..at, other[random.usize(..=other.len())..].iter().copied())),
        4 => input[at..].iter_mut().zip(word).for_each(|(byte, new)| *byte = *new),
        5 => random.fill(&mut input[at..end]),
        _ => input[at..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
}

/// `accepts` runs the parser. It must take every sample, refuse some input, and never panic.
/// `share` is how much of the usual number of rounds it gets.
#[track_caller]
pub(crate) fn fuzz(
    samples: &[impl AsRef<[u8]>],
    share: f64,
    mut accepts: impl FnMut(&[u8]) -> bool,
) {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(20_000.0, |rounds| rounds.parse().unwrap());
    let (random, mut refused) = (&mut fastrand::Rng::with_seed(1), 0);
    for sample in samples.iter().map(AsRef::as_ref) {
        assert!(accepts(sample), "a sample was refused: {}", sample.escape_ascii());
    }
    #[cfg(fuzzing)]
    super::guided::run(samples, &mut accepts);
    for round in 0..(rounds * share) as usize {
        let mut input = samples[round % samples.len()].as_ref().to_vec();
        (0..1 << random.u8(..4)).for_each(|_| mangle(&mut input, samples, random));
        let outcome = catch_unwind(AssertUnwindSafe(|| accepts(&input)));
        refused += u32::from(!outcome.unwrap_or_else(|_| panic!("on {}", input.escape_ascii())));
    }
    assert!(refused > 0);
}

#[track_caller]
pub(crate) fn fuzz_text(samples: &[&str], share: f64, mut accepts: impl FnMut(&str) -> bool) {
    fuzz(samples, share, |bytes| accepts(&String::from_utf8_lossy(bytes)));
}
