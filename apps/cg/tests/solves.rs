//! The solver as a user runs it.

use std::process::Command;

/// The exit status, and the standard output.
fn solve(settings: &[(&str, &str)], arguments: &str) -> (Option<i32>, String) {
    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", "120", env!("CARGO_BIN_EXE_spinwire-cg")]);
    let output =
        command.args(arguments.split(' ')).envs(settings.iter().copied()).output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

/// What is left without the times.
fn figures(report: &str) -> &str {
    report.split("\n\n").next().unwrap()
}

#[test]
fn it_finds_the_known_solution_on_any_number_of_ranks() {
    for (ranks, grid) in [("1", 1), ("1", 40), ("2", 40), ("3", 41), ("5", 3), ("5", 7)] {
        let (status, report) = solve(&[("SPINWIRE_CORES", ranks)], &format!("--grid {grid}"));
        assert!(status == Some(0) && report.contains("the answer is right"), "{report}");
        assert!(report.contains(&format!("{ranks} ranks")) && report.contains("halo exchange"));
    }
}

#[test]
fn loss_changes_no_figure() {
    let udp = [
        ("SPINWIRE_CORES", "3"),
        ("SPINWIRE_FABRIC", "udp"),
        ("SPINWIRE_FAULTS", "loss=3%,reorder=5%"),
    ];
    let (calm, lossy) = (solve(&udp[..1], "--grid 30"), solve(&udp, "--grid 30"));
    assert_eq!((lossy.0, figures(&lossy.1)), (Some(0), figures(&calm.1)));
}

#[test]
fn an_unfinished_answer_is_a_failure_and_a_bad_argument_a_wrong_call() {
    let (status, report) = solve(&[("SPINWIRE_CORES", "2")], "--grid 40 --max-iterations 5");
    assert!(status == Some(1) && report.contains("WRONG"), "{report}");
    assert_eq!(solve(&[], "--tolerance nan").0, Some(2));
}
