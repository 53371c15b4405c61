//! The solver as a user runs it.

use std::process::Command;

const LOSSY: [(&str, &str); 2] =
    [("SPINWIRE_FABRIC", "udp"), ("SPINWIRE_FAULTS", "loss=3%,duplicate=2%,reorder=5%")];

/// The checksum and the residual.
fn solve(ranks: u32, settings: &[(&str, &str)], size: usize, steps: u32) -> (u64, f64) {
    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", "120", env!("CARGO_BIN_EXE_spinwire-stencil")]);
    command.args(format!("--size {size} --steps {steps} --format json").split(' '));
    let output = command
        .env("SPINWIRE_CORES", ranks.to_string())
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ranks"], ranks);
    (report["checksum"].as_u64().unwrap(), report["residual"].as_f64().unwrap())
}

/// The same steps in one plain loop.
fn reference(size: usize, steps: u32) -> (u64, f64) {
    let row = |i| Vec::from_iter((0..size + 2).map(|j| ((31 * i + 17 * j) % 101 + 1) as f64));
    let (mut old, mut residual) = (Vec::from_iter((0..size + 2).map(row)), 0.0_f64);
    let cells = || (1..=size).flat_map(|i| (1..=size).map(move |j| (i, j)));
    for _ in 0..steps {
        let mut new = old.clone();
        cells().for_each(|(i, j)| {
            new[i][j] = 0.25 * (old[i - 1][j] + old[i + 1][j] + old[i][j - 1] + old[i][j + 1])
        });
        residual = cells().map(|(i, j)| (new[i][j] - old[i][j]).abs()).fold(0.0, f64::max);
        old = new;
    }
    (cells().fold(0, |sum, (i, j)| sum.wrapping_add(old[i][j].to_bits())), residual)
}

fn agree((checksum, residual): (u64, f64), expected: (u64, f64)) -> bool {
    // Reading a decimal number may be off in the last place.
    checksum == expected.0 && (residual - expected.1).abs() <= 1e-15 * expected.1
}

#[test]
fn any_number_of_ranks_gives_what_a_plain_loop_does() {
    for (size, steps) in [(1, 2), (3, 5), (7, 0), (47, 60)] {
        for ranks in [1, 4, 6] {
            assert!(
                agree(solve(ranks, &[], size, steps), reference(size, steps)),
                "{size} on {ranks}"
            );
        }
    }
}

#[test]
fn loss_changes_no_figure() {
    // The larger has rows that are too long for one frame.
    for (ranks, size, steps) in [(6, 47, 60), (2, 1100, 3)] {
        assert!(agree(solve(ranks, &LOSSY, size, steps), reference(size, steps)), "{size}");
    }
}
