//! The `spinwire` command. It is a library so that the Python package can hold it too.

mod bench;
mod doctor;
mod launch;
mod manual;
mod mpi;
mod ping;
mod streams;
mod top;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use clap::{Parser, Subcommand};
use spinwire::Config;
use tracing::level_filters::LevelFilter;

/// Kernel-bypass messaging between pinned cores.
#[derive(Parser)]
#[command(name = "spinwire", version, after_long_help = manual::MORE)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a job on this host
    Run(launch::Arguments),
    /// Measure messages, calls, collectives, the host's noise, or every pair of hosts
    Bench(Box<bench::Arguments>),
    /// Show this machine, the plan that an engine would follow on it, and what to mend; in a job,
    /// also how its hosts differ
    Doctor(doctor::Arguments),
    /// Run an MPI launcher so that its program uses spinwire, and say whether it did
    Mpi(mpi::Arguments),
    /// Connect to a service with SPINWIRE_KEY, and time calls to it
    Ping(ping::Arguments),
    /// Show the cores of running processes: rates, queues, and what they wait for
    Top(top::Arguments),
    /// Print the script that completes this command in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder
    Manual {
        /// The folder, which is made if it is missing
        folder: PathBuf,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

/// Why the command does not end with status 0.
enum Failure {
    /// A wrong call or setting: status 2.
    Usage(String),
    /// Status 1.
    Failed(String),
    /// Status 1, for a cause that has been printed.
    Reported,
    /// Status 2, for a cause that has been printed.
    ReportedUsage,
    /// That of a program which the command has run.
    Status(u8),
}

/// Writes a line to standard error in one piece. If that is closed, there is nobody to tell.
fn say(message: impl Display) {
    let _ = streams::Stderr.write_all(format!("spinwire: {message}\n").as_bytes());
}

impl From<spinwire::Error> for Failure {
    fn from(error: spinwire::Error) -> Failure {
        match error {
            spinwire::Error::Setting { .. } => Failure::Usage(error.to_string()),
            _ => Failure::Failed(error.to_string()),
        }
    }
}

/// Writes results to standard output. A reader that has had enough is no failure.
fn print(text: &str) -> Result<(), Failure> {
    match streams::Stdout.write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Failed(format!("cannot write the results: {error}")))
        }
        _ => Ok(()),
    }
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(&text.trim().to_lowercase().replace(['µ', 'μ'], "u"))
        .map_err(|_| "give a time with a unit, such as 500ms or 10s")
}

/// Reads the settings, and logs as much as they ask for.
fn configure() -> Result<Config, Failure> {
    configure_from(Config::default())
}

fn log(level: LevelFilter) -> impl tracing::Subscriber + Send + Sync {
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_ansi(false);
    log.log_internal_errors(false).with_writer(|| streams::Log).finish()
}

/// Sends the engine's log to standard error, unless it already goes somewhere.
pub fn start_log(config: &Config) {
    let level = config.log_level().parse().unwrap_or(LevelFilter::WARN);
    let _ = tracing::subscriber::set_global_default(log(level));
}

fn configure_from(defaults: Config) -> Result<Config, Failure> {
    let config = tracing::subscriber::with_default(log(LevelFilter::WARN), || defaults.with_env())?;
    start_log(&config);
    Ok(config)
}

fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Run(arguments) => configure().and_then(|_| launch::run(&arguments)),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments, configure()?),
        Command::Mpi(arguments) => configure().and_then(|_| mpi::run(&arguments)),
        Command::Ping(arguments) => ping::run(&arguments, configure()?),
        Command::Top(arguments) => top::run(&arguments),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Manual { folder } => manual::write_pages(&folder),
    }
}

/// Prints help or a wrong call. clap would give up on a non-blocking stream that is full.
fn explain(error: &clap::Error) -> Result<(), Failure> {
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
        && std::env::var_os("TERM").is_some_and(|it| it != "dumb");
    let text = |is_terminal| match is_terminal && has_colour {
        true => error.render().ansi().to_string(),
        false => error.render().to_string(),
    };
    if !error.use_stderr() {
        return print(&text(std::io::stdout().is_terminal()));
    }
    let _ = streams::Stderr.write_all(text(std::io::stderr().is_terminal()).as_bytes());
    Err(Failure::ReportedUsage)
}

/// How this command was started.
struct Invocation {
    /// The words that would start it again, of which there is at least one.
    program: Vec<OsString>,
    arguments: Vec<OsString>,
}

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

fn invocation() -> &'static Invocation {
    INVOCATION
        .get_or_init(|| Invocation { program: vec!["spinwire".into()], arguments: Vec::new() })
}

/// Runs the command, once in a process, and returns its status. `program` has the words that start it again.
pub fn main(mut program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    program.extend(program.is_empty().then(|| "spinwire".into()));
    let Invocation { arguments, .. } = INVOCATION.get_or_init(|| Invocation { program, arguments });
    if launch::watchdog::is_asked_for(arguments) {
        launch::watchdog::run();
        return 0;
    }
    let words = std::iter::once("spinwire".into()).chain(arguments.iter().cloned());
    let outcome = match Arguments::try_parse_from(words) {
        Ok(arguments) => run(arguments.command),
        Err(error) => explain(&error),
    };
    let (status, message) = match outcome {
        Err(Failure::ReportedUsage) => (2, None),
        Err(Failure::Status(status)) => (status, None),
        Ok(()) => (0, None),
        Err(Failure::Reported) => (1, None),
        Err(Failure::Failed(message)) => (1, Some(message)),
        Err(Failure::Usage(message)) => (2, Some(message)),
    };
    message.into_iter().for_each(say);
    status
}
