//! The `spinwire` command.

mod bench;
mod launch;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

/// Kernel-bypass messaging between pinned cores.
#[derive(Parser)]
#[command(name = "spinwire", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a job on this host
    Run(launch::Arguments),
    /// Measure latency, message rate or bandwidth
    Bench(bench::Arguments),
}

/// Why the command does not end with status 0.
enum Failure {
    /// A wrong call or setting: status 2.
    Usage(String),
    /// Status 1.
    Failed(String),
    /// Status 1, for a cause that has been printed.
    Reported,
}

/// Writes a line to standard error in one piece. If that is closed, there is nobody to tell.
fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("spinwire: {message}\n").as_bytes());
}

fn start_logging() -> Result<(), Failure> {
    let setting = std::env::var_os("SPINWIRE_LOG").unwrap_or_default();
    let level = match setting.to_string_lossy().trim() {
        "" => LevelFilter::WARN,
        text => text.parse().map_err(|_| {
            let levels = "off, error, warn, info, debug, trace";
            Failure::Usage(format!("SPINWIRE_LOG: {text:?} is not a level; choose from {levels}"))
        })?,
    };
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    log.log_internal_errors(false).with_writer(std::io::stderr).init();
    Ok(())
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let outcome = start_logging().and_then(|()| match command {
        Command::Run(arguments) => launch::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
    });
    let (status, message) = match outcome {
        Ok(()) => (0, None),
        Err(Failure::Reported) => (1, None),
        Err(Failure::Failed(message)) => (1, Some(message)),
        Err(Failure::Usage(message)) => (2, Some(message)),
    };
    message.into_iter().for_each(say);
    ExitCode::from(status)
}
