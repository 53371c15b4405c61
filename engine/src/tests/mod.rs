//! Tests that span the layers.

mod cases;
mod conformance;
pub(crate) mod fuzz;
#[cfg(fuzzing)]
#[allow(unsafe_code)]
mod guided;
mod simulation;

/// Bytes that differ for every `seed` and at every offset.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
