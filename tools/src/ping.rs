//! `spinwire ping`: is the service there, through which fabric, and how far away?

use std::time::{Duration, Instant};

use spinwire::rpc::Procedure;
use spinwire::{Config, Core};

use crate::{Failure, Format, parse_duration, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the service listens
    #[arg(value_name = "HOST:PORT")]
    address: String,
    /// Calls to make
    #[arg(short, long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    count: u32,
    /// The longest wait for the connection, and for each reply
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    timeout: Duration,
    /// How to print the results
    #[arg(long, ignore_case = true, default_value = "table")]
    format: Format,
}

pub fn run(arguments: &Arguments, config: Config) -> Result<(), Failure> {
    let (address, key) = (arguments.address.trim(), config.secret().to_owned());
    // Silence is reported with both ends' addresses, so that should come before the deadline.
    let silence =
        (arguments.timeout / 2).clamp(Duration::from_millis(50), Duration::from_secs(3600));
    // The service may be pinned to the CPU that this would choose.
    let mut core =
        Core::open(config.peer_timeout(silence).alone().cores(1).pin(false).idle("yield"))?;
    let start = Instant::now();
    let service = core.with_timeout(arguments.timeout, |core| core.connect(address, &key))?;
    let (connecting, fabric) =
        (start.elapsed(), core.fabric_of(service).map(|kind| kind.to_string()));
    let call = |core: &mut Core| {
        let start = Instant::now();
        core.call(service, Procedure::PING, &[], &mut Vec::new()).map(|()| start.elapsed())
    };
    let times = (0..arguments.count).map(|_| core.with_timeout(arguments.timeout, call));
    let mut times = times.collect::<Result<Vec<_>, _>>()?;
    times.sort();
    let (count, fabric) = (times.len(), fabric.unwrap_or_default());
    let [min, median, max] = [0, count / 2, count - 1].map(|at| times[at]);
    print(&match arguments.format {
        Format::Table => format!(
            "{address} answers on {fabric}; connecting took {connecting:.1?}\n\
             round trip of {count}: min {min:.1?}, median {median:.1?}, max {max:.1?}\n"
        ),
        Format::Json => {
            let [connecting, min, median, max] =
                [connecting, min, median, max].map(|time| time.as_nanos() as u64);
            let report = serde_json::json!({
                "schema": 1, "address": address, "fabric": fabric, "calls": count,
                "connect_ns": connecting, "min_ns": min, "p50_ns": median, "max_ns": max,
            });
            format!("{report}\n")
        }
    })
}
