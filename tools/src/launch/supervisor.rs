//! Watching a job's processes: passing on signals, naming failures, and ending the rest.

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use signal_hook::iterator::Signals;

use super::process::{End, Process};
use super::watchdog::Watchdog;
use crate::say;

/// The time between asking the rest to end and killing them.
const GRACE: Duration = Duration::from_secs(2);
const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
const OTHERS: [Signal; 5] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT, Signal::CHILD];

pub struct Supervisor {
    processes: Vec<Process>,
    /// Without one, the job runs all the same.
    watchdog: Option<Watchdog>,
    signals: Receiver<Signal>,
    keep_going: bool,
    /// The signals that were meant to end the job. Dying of one is not news.
    sent: Vec<Signal>,
    kill_at: Option<Instant>,
    has_failed: bool,
}

impl Supervisor {
    /// Catches signals from now on, so that none is missed while processes start.
    pub fn new(keep_going: bool) -> io::Result<Supervisor> {
        let wanted = ENDING.into_iter().chain(OTHERS).map(Signal::as_raw);
        let mut caught = Signals::new(wanted.filter(|&signal| !is_ignored(signal)))?;
        let (sender, signals) = channel();
        std::thread::Builder::new().spawn(move || {
            caught
                .forever()
                .filter_map(Signal::from_named_raw)
                .try_for_each(|signal| sender.send(signal))
        })?;
        let (processes, sent) = (Vec::new(), Vec::new());
        let watchdog = Watchdog::start()
            .inspect_err(|error| tracing::info!("cannot start a watchdog: {error}"))
            .ok();
        Ok(Supervisor {
            processes,
            watchdog,
            signals,
            keep_going,
            sent,
            kill_at: None,
            has_failed: false,
        })
    }

    pub fn adopt(&mut self, process: Process) {
        self.watchdog.iter_mut().for_each(|watchdog| watchdog.add(&process));
        self.processes.push(process);
    }

    /// Returns when every process has ended, and tells whether all succeeded.
    pub fn wait(mut self) -> bool {
        loop {
            self.look_for_ends();
            if !self.is_running() {
                return !self.has_failed;
            }
            let left = self.kill_at.map(|at| at.saturating_duration_since(Instant::now()));
            match self.signals.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok(Signal::CHILD) => {}
                Ok(signal) => self.forward(signal),
                Err(RecvTimeoutError::Timeout) => {
                    self.kill_at = None;
                    self.end_all(Signal::KILL);
                }
                Err(RecvTimeoutError::Disconnected) => return false,
            }
        }
    }

    fn is_running(&self) -> bool {
        self.processes.iter().any(|process| process.end.is_none())
    }

    fn look_for_ends(&mut self) {
        let had_failed = self.has_failed;
        for process in &mut self.processes {
            let Some(end) = process.newly_ended().filter(|&end| end != End::Exited(0)) else {
                continue;
            };
            let is_expected = self.sent.iter().any(|signal| end == End::Killed(signal.as_raw()));
            if !(is_expected && (self.has_failed || end == End::Killed(Signal::INT.as_raw()))) {
                say(format_args!("{process} {end}"));
            }
            self.has_failed = true;
        }
        if self.has_failed && !had_failed && !self.keep_going && self.is_running() {
            // After an interrupt they have all been asked already.
            if self.sent.is_empty() {
                say("ending the other processes");
                self.end_all(Signal::TERM);
            }
            self.kill_at = Some(Instant::now() + GRACE);
        }
    }

    fn forward(&mut self, signal: Signal) {
        if signal == Signal::INT && self.sent.contains(&signal) {
            say("interrupted again: killing the job");
            self.end_all(Signal::KILL);
        } else if ENDING.contains(&signal) {
            self.end_all(signal);
        } else {
            self.signal_all(signal);
        }
        if signal == Signal::TSTP {
            let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::STOP);
        }
    }

    fn end_all(&mut self, signal: Signal) {
        self.sent.push(signal);
        // Otherwise one may outlive another for long enough to report it lost.
        self.signal_all(Signal::STOP);
        self.signal_all(signal);
        self.signal_all(Signal::CONT);
    }

    fn signal_all(&self, signal: Signal) {
        self.processes.iter().for_each(|process| process.signal(signal));
    }
}

impl Drop for Supervisor {
    /// A job that did not succeed leaves nothing running.
    fn drop(&mut self) {
        if self.has_failed || self.is_running() {
            self.signal_all(Signal::KILL);
        }
        // Before the processes' ids are free again.
        self.watchdog = None;
        self.processes.iter_mut().for_each(|process| _ = process.child.wait());
    }
}

/// Under `nohup` a hang-up must stay ignored, here and in the job.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    signal == Signal::HUP.as_raw() && mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
