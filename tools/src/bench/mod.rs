//! `spinwire bench`: be one rank of a benchmark, or start a job of them.

mod arguments;
mod compare;
mod numbers;
mod output;

use std::io::IsTerminal;
use std::time::Duration;

pub use arguments::Arguments;
use arguments::{Format, Other};
use spinwire::{Config, Rank};
use spinwire_bench::{Error, Plan, Test};

use crate::{Failure, configure_from, invocation, launch, print, say};

/// A dead host costs this much in each round of `pairs`.
const PAIRS_PEER_TIMEOUT: Duration = Duration::from_secs(2);

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        match error {
            Error::Unsuitable(_) => Failure::Usage(error.to_string()),
            Error::Engine(error) => error.into(),
            _ => Failure::Failed(error.to_string()),
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let test = match (&arguments.other, arguments.test) {
        (Some(Other::Compare(arguments)), _) => return compare::run(arguments),
        (None, test) => test.ok_or(Failure::Usage("name a test".into()))?,
    };
    arguments.check(test)?;
    let config = configure(arguments, test)?;
    if config.is_in_job() {
        return take_part(arguments, test, config);
    }
    check_files(arguments).map_err(Failure::Usage)?;
    if arguments.hlog.is_none() && arguments.html.is_none() {
        output::end_with_reader();
    }
    if test == Test::Handoff {
        take_part(arguments, test, config.cores(arguments.ranks.unwrap_or(2)))
    } else if test == Test::Jitter {
        take_part(arguments, test, config.cores(arguments.ranks.unwrap_or(1)))
    } else if arguments.fabric.as_ref().is_some_and(|it| it.trim().eq_ignore_ascii_case("xdp")) {
        Err(Failure::Usage(
            "xdp is for ranks on different hosts; start this in a job on two".into(),
        ))
    } else {
        // A setting that names no device here is a wrong call, and not a failure of each rank.
        spinwire::Diagnosis::of_this_host(&config)?;
        start_job(arguments)
    }
}

fn configure(arguments: &Arguments, test: Test) -> Result<Config, Failure> {
    let mut config = match test {
        Test::Pairs => configure_from(Config::default().peer_timeout(PAIRS_PEER_TIMEOUT))?,
        Test::Jitter => configure_from(Config::default())?.idle("sleep"),
        _ => configure_from(Config::default())?,
    };
    config.check()?;
    type Set = fn(Config, String) -> Config;
    let flags: [(&str, _, Set); 2] = [
        ("fabric", &arguments.fabric, Config::fabric),
        ("device", &arguments.device, Config::device),
    ];
    for (name, value, set) in flags {
        let Some(value) = value else { continue };
        config = set(config, value.clone());
        let (variable, flag) = (format!("SPINWIRE_{}", name.to_uppercase()), format!("--{name}"));
        config
            .check()
            .map_err(|error| Failure::Usage(error.to_string().replacen(&variable, &flag, 1)))?;
    }
    Ok(config)
}

fn check_files(arguments: &Arguments) -> Result<(), String> {
    arguments.hlog.iter().chain(&arguments.html).try_for_each(|path| output::check(path))
}

fn start_job(arguments: &Arguments) -> Result<(), Failure> {
    let mut command = [&invocation().program[..], &invocation().arguments].concat();
    // Its processes write to pipes.
    if std::io::stderr().is_terminal() {
        command.insert(
            command.iter().position(|word| word == "--").unwrap_or(command.len()),
            "--progress".into(),
        );
    }
    let processes = arguments.ranks.unwrap_or(2);
    launch::run(&launch::Arguments { processes, cores: Some(1), keep_going: false, command })
}

fn take_part(arguments: &Arguments, test: Test, config: Config) -> Result<(), Failure> {
    spinwire_bench::calibrate_clock();
    let plan = arguments.plan(test, &config);
    let work =
        || if test == Test::Pairs { accept(arguments, &plan) } else { measure(arguments, &plan) };
    let ended = match arguments.progress || std::io::stderr().is_terminal() {
        true => output::with_progress(&plan.progress, work),
        false => work(),
    };
    let Some((text, outcome)) = ended? else { return Ok(()) };
    for option in arguments.ignored(test) {
        let open_loop = if arguments.rate.is_some() { " in an open loop" } else { "" };
        say(format_args!(
            "warning: {option} does not apply to {}{open_loop}, and was ignored",
            test.name()
        ));
    }
    print(&text).and(outcome)
}

/// What the process that reports is to print, and how it is then to end.
type Ended = Result<Option<(String, Result<(), Failure>)>, Failure>;

fn measure(arguments: &Arguments, plan: &Plan) -> Ended {
    let config = plan.config.clone();
    // Its job must leave the interface's queues to the endpoints.
    let config = if plan.test == Test::Datagram { config.fabric("^xdp") } else { config };
    let reports = spinwire::run(config, |core| match arguments.ranks {
        Some(ranks) if ranks != core.size() => {
            Err(Error::Unsuitable(format!("--ranks is {ranks}, but this job has {}", core.size())))
        }
        _ if core.rank() != Rank(0) => spinwire_bench::run(core, plan),
        _ => check_files(arguments)
            .map_err(Error::Unsuitable)
            .and_then(|()| spinwire_bench::run(core, plan)),
    })?;
    let Some(report) = reports.into_iter().flatten().next() else { return Ok(None) };
    let hlog = output::save(arguments.hlog.as_deref(), || {
        let mut log = Vec::new();
        report.write_hlog(&mut log).map(|()| log)
    });
    let html = output::save(arguments.html.as_deref(), || Ok(report.to_html().into()));
    let text = match arguments.format {
        Format::Table => report.to_text(arguments.tail || plan.is_long()),
        Format::Json => report.to_json() + "\n",
        Format::Csv => report.to_csv(),
        Format::Osu => report.to_osu(),
    };
    Ok(Some((text, hlog.and(html))))
}

fn accept(arguments: &Arguments, plan: &Plan) -> Ended {
    let is_ready = || check_files(arguments).map_err(Error::Unsuitable);
    let Some(report) = spinwire_bench::accept(plan, arguments.thresholds(), is_ready)? else {
        return Ok(None);
    };
    let html = output::save(arguments.html.as_deref(), || Ok(report.to_html().into()));
    let text =
        if arguments.format == Format::Json { report.to_json() + "\n" } else { report.to_string() };
    let verdict = report
        .has_passed()
        .then_some(())
        .ok_or(Failure::Failed("not every pair of hosts has passed".into()));
    Ok(Some((text, html.and(verdict))))
}
