//! A checkpoint server that is sharded across cores, and its async client.
//!
//! A client offers its memory as bulk, and the server reads or writes that when it is ready. So nothing is
//! copied aside at either end, and a checkpoint may be of any size.

mod client;
mod protocol;
mod server;
mod store;

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser};
use futures_util::StreamExt;
use spinwire::Config;
use spinwire::rpc::Client;
use tracing_subscriber::filter::LevelFilter;

use client::Checkpoints;

/// Files that are in memory and on their way at one time.
const AT_ONCE: usize = 4;

/// A server that keeps checkpoints in memory. Both ends take their secret from SPINWIRE_KEY.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the server, until SIGINT or SIGTERM drains it
    Serve {
        /// Where to listen; port 0 takes a free one
        #[arg(value_name = "HOST:PORT")]
        address: String,
        /// Cores, each with a shard [default: SPINWIRE_CORES]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
        cores: Option<u32>,
        /// The memory for checkpoints, which is divided among the cores
        #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = |text: &str| parse_size::parse_size(text.trim()))]
        capacity: u64,
    },
    /// Save files, each under its own name without its folder
    Save(Files),
    /// Replace files by the checkpoints of their names
    Restore(Files),
}

#[derive(Args)]
struct Files {
    /// Where the server listens
    #[arg(value_name = "HOST:PORT")]
    address: String,
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// How long to wait for a server that is away
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    wait: Duration,
}

type Error = Box<dyn std::error::Error + Send + Sync>;

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn run(command: Command) -> Result<ExitCode, Error> {
    let config = Config::default().idle("sleep").with_env()?.alone();
    let log = tracing_subscriber::fmt().with_max_level(config.log_level().parse::<LevelFilter>()?);
    log.with_ansi(false).log_internal_errors(false).with_writer(std::io::stderr).try_init()?;
    let (Files { address, files, wait }, saves) = match command {
        Command::Serve { address, cores, capacity } => {
            let config = cores.into_iter().fold(config, Config::cores);
            return server::run(config, &address, capacity.try_into()?).map(|()| ExitCode::SUCCESS);
        }
        Command::Save(files) => (files, true),
        Command::Restore(files) => (files, false),
    };
    let mut names = HashSet::new();
    if let Some(twice) = files.iter().find(|file| saves && !names.insert(file.file_name())) {
        return Err(format!(
            "{twice:?} would replace another of the files, which has the same name"
        )
        .into());
    }
    let key = config.secret().to_owned();
    let checkpoints = Checkpoints(Client::new(config, &address, &key)?.retry_time(wait));
    let each = async |file: &PathBuf| {
        let done =
            if saves { checkpoints.save(file).await } else { checkpoints.restore(file).await };
        done.inspect_err(|error| eprintln!("spinwire-checkpoint: {file:?}: {error}")).is_ok()
    };
    let all = futures_util::stream::iter(&files).map(&each).buffer_unordered(AT_ONCE);
    let outcomes: Vec<bool> = runtime()?.block_on(all.collect());
    Ok(if outcomes.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("spinwire-checkpoint: {error}");
        let is_setting = matches!(error.downcast_ref(), Some(spinwire::Error::Setting { .. }));
        ExitCode::from(if is_setting { 2 } else { 1 })
    })
}
