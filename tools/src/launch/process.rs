//! One process of a job, in a process group of its own so that a signal reaches all it started.

use std::fmt;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{
    PTracer, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, getpid, getppid, getrlimit,
    kill_process_group, set_parent_process_death_signal, set_ptracer, setrlimit, waitid,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Exited(i32),
    Killed(i32),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            End::Exited(status) => write!(f, "exited with status {status}"),
            End::Killed(signal) => {
                let name = signal_hook::low_level::signal_name(signal).unwrap_or("unnamed");
                write!(f, "was killed by signal {signal} ({name})")
            }
        }
    }
}

pub struct Process {
    pub child: Child,
    pub end: Option<End>,
    index: u32,
    cores: u32,
}

impl Process {
    /// Must be called on the main thread, with whose end the process is killed.
    pub fn start(mut command: Command, index: u32, cores: u32) -> io::Result<Process> {
        let launcher = getpid();
        let die_with_launcher = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // Under Yama, this lets the job's processes copy from each other. Without, it fails.
            let _ = set_ptracer(PTracer::ProcessID(launcher));
            if getppid() == Some(launcher) {
                Ok(())
            } else {
                Err(io::ErrorKind::Interrupted.into())
            }
        };
        // SAFETY: between fork and exec, the closure makes three system calls and nothing else.
        let child = unsafe { command.process_group(0).pre_exec(die_with_launcher) }.spawn()?;
        Ok(Process { child, end: None, index, cores })
    }

    /// How the process ended, the first time that it is found to have. It is left a zombie, so
    /// that its id cannot pass to a stranger while signals may still be sent to it.
    pub fn newly_ended(&mut self) -> Option<End> {
        if self.end.is_some() {
            return None;
        }
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options).ok()??;
        self.end =
            status.exit_status().map(End::Exited).or(status.terminating_signal().map(End::Killed));
        self.end
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        // It may have left its group.
        if kill_process_group(pid, signal).is_err() {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (index, pid, first) =
            (self.index, self.child.id(), u64::from(self.index) * u64::from(self.cores));
        match u64::from(self.cores) {
            0 | 1 => write!(f, "rank {index} (pid {pid})"),
            cores => {
                write!(f, "process {index} (ranks {first} to {}, pid {pid})", first + cores - 1)
            }
        }
    }
}

/// The launcher holds two pipes for each process, and a core two descriptors for each local peer.
pub fn raise_file_limit() {
    /// Some programs walk over every possible descriptor.
    const ENOUGH: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(ENOUGH, |maximum| maximum.min(ENOUGH));
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}
