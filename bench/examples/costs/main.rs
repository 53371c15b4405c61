//! What `scripts/compare` measures beyond `spinwire bench`. Each test prints its figures on a line.

mod crowd;
mod footprint;
mod lockstep;
mod queues;
mod service;

use std::process::ExitCode;

use spinwire::{Config, Core, Error};

const USAGE: &str = "usage: costs meet | crowd POSTED | resident | peers | posted N | queued N | \
                     flood N | lockstep WINDOW ROUNDS | bulk WAY | beside WAY CONNECTIONS | calls";

fn main() -> ExitCode {
    let words = Vec::from_iter(std::env::args().skip(1));
    let numbers = Vec::from_iter(words.iter().skip(1).map_while(|word| word.parse().ok()));
    let run = |config: Config| match (words.first().map(String::as_str), &numbers[..]) {
        (Some("meet"), []) => spinwire::run(config, Core::barrier).map(drop),
        (Some("crowd"), &[posted]) => crowd::latency(config, posted),
        (Some("resident"), []) => footprint::resident(config),
        (Some("peers"), []) => footprint::peers(config),
        (Some("posted"), &[count]) => queues::posted(config, count),
        (Some("queued"), &[count]) => queues::queued(config, count),
        (Some("flood"), &[count]) => queues::flood(config, count),
        (Some("lockstep"), &[window, rounds]) => lockstep::run(config, window, rounds),
        (Some("bulk"), &[way]) => service::bulk(config, way),
        (Some("beside"), &[way, connections]) => service::beside(config, way, connections),
        (Some("calls"), []) => service::calls(config),
        _ => {
            eprintln!("{USAGE}");
            std::process::exit(2)
        }
    };
    let outcome: Result<(), Error> = Config::from_env().and_then(run);
    outcome.inspect_err(|error| eprintln!("costs: {error}")).map_or(1, |()| 0).into()
}
