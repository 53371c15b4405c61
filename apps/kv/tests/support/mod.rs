//! The service and its clients as processes.

#![allow(dead_code, reason = "each test file uses a part")]

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub const KEY: &str = "a secret";

/// It is killed when dropped.
pub struct Process {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
}

pub fn command(fabric: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_spinwire-kv"));
    command.args(arguments).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped());
    command.envs([
        ("SPINWIRE_KEY", KEY),
        ("SPINWIRE_FABRIC", fabric),
        ("SPINWIRE_PEER_TIMEOUT", "3s"),
    ]);
    command
}

impl Process {
    pub fn start(fabric: &str, arguments: &[&str]) -> Process {
        Process::of(&mut command(fabric, arguments))
    }

    pub fn of(command: &mut Command) -> Process {
        let mut child = command.spawn().unwrap();
        Process { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// With the address that it listens at.
    pub fn service(fabric: &str, address: &str, cores: &str) -> (Process, String) {
        let mut service = Process::start(fabric, &["serve", address, "--cores", cores]);
        let address = service.address();
        (service, address)
    }

    /// From a service's first line.
    pub fn address(&mut self) -> String {
        self.line().split(' ').nth(2).unwrap().into()
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn tell(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.line()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its input, and tells whether it then ends well.
    pub fn succeeds(&mut self) -> bool {
        self.child.stdin = None;
        eventually(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().success()
    }

    pub fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.child.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[track_caller]
pub fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came about");
        std::thread::sleep(Duration::from_micros(300));
    }
}
