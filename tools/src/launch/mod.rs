//! `spinwire run`: start the processes of a job on this host, and see them to their end.

mod output;
#[allow(unsafe_code)]
mod process;
mod supervisor;
pub mod watchdog;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::Failure;
use crate::streams::{Blocking, Stderr, Stdout};
use output::Forwarder;
use process::Process;
use supervisor::Supervisor;

/// Far more than one host can run, but few enough that a slip of the finger is caught.
pub const MAX_PROCESSES: i64 = 4096;

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of processes
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=MAX_PROCESSES))]
    pub processes: u32,
    /// Cores, and so ranks, in each process [default: SPINWIRE_CORES, or 1]
    #[arg(long, value_name = "PER_PROCESS", value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub cores: Option<u32>,
    /// Let the other processes go on when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let failed = |error: io::Error| Failure::Failed(format!("cannot launch the job: {error}"));
    process::raise_file_limit();
    let (root, key) = (format!("@spinwire-{}", token().map_err(failed)?), token().map_err(failed)?);
    let inherited =
        std::env::var("SPINWIRE_CORES").ok().and_then(|cores| cores.trim().parse().ok());
    let cores = arguments.cores.or(inherited).unwrap_or(1);
    // From here on, returning early ends the processes that were started.
    let mut supervisor = Supervisor::new(arguments.keep_going).map_err(failed)?;
    let (mut stdouts, mut stderrs) = (Vec::new(), Vec::new());
    for index in 0..arguments.processes {
        let mut command = Command::new(&arguments.command[0]);
        command.args(&arguments.command[1..]).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.stdin(if index == 0 { first_input() } else { Stdio::null() });
        command
            .env("SPINWIRE_RANK", index.to_string())
            .env("SPINWIRE_SIZE", arguments.processes.to_string());
        command.env("SPINWIRE_ROOT", &root).env("SPINWIRE_KEY", &key);
        command.envs(arguments.cores.map(|cores| ("SPINWIRE_CORES", cores.to_string())));
        let mut process = Process::start(command, index, cores).map_err(|error| {
            let message = format!("cannot start {:?}: {error}", arguments.command[0]);
            match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                    Failure::Usage(message)
                }
                _ => Failure::Failed(message),
            }
        })?;
        stdouts.extend(process.child.stdout.take().map(Into::into));
        stderrs.extend(process.child.stderr.take().map(Into::into));
        if let Some(mut input) = process.child.stdin.take() {
            std::thread::spawn(move || io::copy(&mut Blocking(io::stdin()), &mut input));
        }
        supervisor.adopt(process);
    }
    let stdout = Forwarder::start(stdouts, Stdout).map_err(failed)?;
    let stderr = Forwarder::start(stderrs, Stderr).map_err(failed)?;
    let succeeded = supervisor.wait();
    let written = stdout.finish().and(stderr.finish());
    written
        .map_err(|error| Failure::Failed(format!("cannot forward the job's output: {error}")))?;
    if succeeded { Ok(()) } else { Err(Failure::Reported) }
}

/// Process 0 gets standard input. Being in a process group of its own, it may not read a terminal
/// itself, so that is passed on through a pipe.
fn first_input() -> Stdio {
    match io::stdin().is_terminal().then(|| rustix::termios::tcgetpgrp(io::stdin())) {
        None => Stdio::inherit(),
        Some(Ok(foreground)) if foreground == rustix::process::getpgrp() => Stdio::piped(),
        Some(_) => Stdio::null(),
    }
}

fn token() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes[..], GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
