//! A key-value service that is sharded across cores, and its client.
//!
//! A client calls the core that owns its key, so the cores share nothing and take no lock.

mod client;
mod protocol;
mod service;
mod shard;

use std::ffi::OsString;
use std::io::{ErrorKind, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use spinwire::Config;
use tracing_subscriber::filter::LevelFilter;

use client::Client;
use protocol::{Method, request};

/// A key-value service in memory. Both ends take their secret from SPINWIRE_KEY.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The longest that a client waits for each reply, connecting included
    #[arg(long, global = true, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

#[derive(Args)]
struct Place {
    /// Where the service listens
    #[arg(value_name = "HOST:PORT")]
    address: String,
    /// Up to 255 bytes
    key: OsString,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service, until SIGINT or SIGTERM drains it
    Serve {
        /// Where to listen; port 0 takes a free one
        #[arg(value_name = "HOST:PORT")]
        address: String,
        /// Cores, each with a shard [default: SPINWIRE_CORES]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
        cores: Option<u32>,
        /// Print a line for each client that comes or goes
        #[arg(short, long)]
        verbose: bool,
    },
    /// Store a value
    Put {
        #[command(flatten)]
        place: Place,
        /// Without it, all of standard input
        #[arg(allow_hyphen_values = true)]
        value: Option<OsString>,
    },
    /// Write a value to standard output, as it is
    Get(Place),
    /// Remove a key
    Delete(Place),
    /// Read `put KEY VALUE`, `get KEY` and `delete KEY` from standard input, a line each
    Shell {
        /// Where the service listens
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
}

type Error = Box<dyn std::error::Error + Send + Sync>;

fn run(Arguments { command, timeout }: Arguments) -> Result<(), Error> {
    let config = Config::default().idle("sleep").with_env()?.alone();
    let log = tracing_subscriber::fmt().with_max_level(config.log_level().parse::<LevelFilter>()?);
    log.with_ansi(false).log_internal_errors(false).with_writer(std::io::stderr).try_init()?;
    let (method, place, value) = match command {
        Command::Serve { address, cores: Some(cores), verbose } => {
            return service::run(config.cores(cores), &address, verbose);
        }
        Command::Serve { address, verbose, .. } => return service::run(config, &address, verbose),
        Command::Shell { address } => return Client::new(config, &address, timeout)?.shell(),
        Command::Put { place, value } => (Method::Put, place, value),
        Command::Get(place) => (Method::Get, place, None),
        Command::Delete(place) => (Method::Delete, place, None),
    };
    let mut request = request(place.key.as_encoded_bytes())?;
    match value {
        Some(value) => request.extend(value.as_encoded_bytes()),
        None if method == Method::Put => drop(std::io::stdin().read_to_end(&mut request)?),
        None => {}
    }
    let reply = Client::new(config, &place.address, timeout)?.call(method, request)?;
    let mut stdout = std::io::stdout();
    stdout.write_all(&reply.ok_or_else(|| format!("there is no key {:?}", place.key))?)?;
    Ok(stdout.flush()?)
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    if error
        .downcast_ref()
        .is_some_and(|error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("spinwire-kv: {error}");
    let is_setting = matches!(error.downcast_ref(), Some(spinwire::Error::Setting { .. }));
    ExitCode::from(if is_setting { 2 } else { 1 })
}
