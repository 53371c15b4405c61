//! Running the built command.

#![allow(dead_code, reason = "each test file uses a part")]

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

pub const SPINWIRE: &str = env!("CARGO_BIN_EXE_spinwire");

pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Spinning ranks of several jobs would only take each other's CPUs.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A shell command line, bounded in time, in which `$S` is the command under test.
pub fn shell(line: &str) -> Command {
    shell_within("4m", line)
}

pub fn shell_within(time: &str, line: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "-s", "KILL", time, "bash", "-c", line]).env("S", SPINWIRE);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SPINWIRE_")) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn finish(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ended { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

pub fn run(line: &str) -> Ended {
    let _alone = alone();
    finish(shell(line).spawn().unwrap())
}

pub fn run_in_empty_folder(line: &str) -> Ended {
    let (folder, _alone) = (tempfile::tempdir().unwrap(), alone());
    finish(shell(line).current_dir(&folder).spawn().unwrap())
}

/// Starts a command line, and reads its first lines of output.
pub fn start(line: &str, lines: usize) -> (Child, BufReader<ChildStdout>, Vec<String>) {
    let mut child = shell(line).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    let first = (&mut stdout).lines().take(lines).map(Result::unwrap).collect();
    (child, stdout, first)
}

#[track_caller]
pub fn report(line: &str) -> Value {
    let ended = run(&format!("{line} --format json"));
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    serde_json::from_str(&ended.stdout).unwrap()
}

pub fn column(report: &Value, field: &str) -> Vec<u64> {
    report["results"].as_array().unwrap().iter().map(|row| row[field].as_u64().unwrap()).collect()
}

pub fn counter(report: &Value, name: &str) -> f64 {
    report["counters"][name].as_f64().unwrap()
}

/// Builds `fork_status.c` with these flags, and has the rest of the command line preload it.
pub fn with_fork_status(flags: &str) -> String {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/fork_status.c");
    format!("cc -shared -fPIC {flags} '{source}' -o status.so && LD_PRELOAD=$PWD/status.so")
}
