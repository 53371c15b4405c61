//! Ending what a job's processes have started, if the launcher is killed.
//!
//! The kernel kills the launcher's own children, but not theirs, such as the program behind a
//! wrapper script. So a second process reads the job's process groups from a pipe, and kills them
//! if that closes.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::process::Process;

/// The argument that makes this program a watchdog.
const FLAG: &str = "--watchdog";

/// Dropping it ends the watchdog, and leaves the job alone.
pub struct Watchdog(Child);

impl Watchdog {
    /// In a process group of its own, so that what kills the launcher's group spares it.
    pub fn start() -> io::Result<Watchdog> {
        let program = &crate::invocation().program;
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).arg(FLAG).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().map(Watchdog)
    }

    pub fn add(&mut self, process: &Process) {
        // In one write, so that it is never cut short to another's id.
        let line = format!("{}\n", process.child.id());
        let _ = self.0.stdin.as_mut().map(|pipe| pipe.write_all(line.as_bytes()));
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn is_asked_for(arguments: &[OsString]) -> bool {
    arguments == [FLAG]
}

pub fn run() {
    let groups = io::read_to_string(io::stdin()).unwrap_or_default();
    // To `kill`, group 1 would mean every process.
    let ids = groups.lines().filter_map(|line| line.parse().ok()).filter(|&id| id > 1);
    for group in ids.filter_map(Pid::from_raw) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}
