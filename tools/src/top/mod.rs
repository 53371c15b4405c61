//! `spinwire top`: the cores of running processes.

mod processes;
mod view;

use std::io::{ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

use spinwire::monitor::{self, Snapshot};
use view::View;

use crate::{Failure, parse_duration, print};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    /// An object on a line for each look
    Json,
    /// Every counter in Prometheus's text format, once
    Prometheus,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A process, or the launcher of some [default: all of this user's]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Print once, after one interval
    #[arg(long)]
    once: bool,
    /// The time between looks, which rates are taken over
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
    /// How to print
    #[arg(long, ignore_case = true, default_value = "table")]
    format: Format,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let first = processes::monitor(arguments.pid)?.look();
    if first.is_empty() {
        return Err(Failure::Failed(match arguments.pid {
            Some(pid) => {
                format!("process {pid} has no spinwire core open, nor has any that it started")
            }
            None => "no process of this user's on this host has a spinwire core open".into(),
        }));
    } else if arguments.format == Format::Prometheus {
        return print(&monitor::prometheus(&first));
    }
    let (mut views, mut last) = (compare(&first, &[], Duration::ZERO), Instant::now());
    loop {
        std::thread::sleep(arguments.interval.max(SHORTEST_INTERVAL));
        let cores =
            processes::monitor(arguments.pid).map(|monitor| monitor.look()).unwrap_or_default();
        if cores.is_empty() {
            crate::say("every core has closed");
            return if arguments.once { Err(Failure::Reported) } else { Ok(()) };
        }
        views = compare(&cores, &views, std::mem::replace(&mut last, Instant::now()).elapsed());
        match crate::streams::Stdout.write_all(frame(arguments, &views).as_bytes()) {
            Ok(()) if !arguments.once => {}
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                return Err(Failure::Failed(format!("cannot write the results: {error}")));
            }
            _ => return Ok(()),
        }
    }
}

fn compare(cores: &[Snapshot], before: &[View], elapsed: Duration) -> Vec<View> {
    let mut unmatched = Vec::from_iter(before);
    let view = |core: &Snapshot| {
        // A process may have one rank in several jobs, which keep their order.
        let at = unmatched.iter().position(|view| view.key() == (core.process, core.rank.0));
        View::new(core, processes::name(core.process), at.map(|at| unmatched.remove(at)), elapsed)
    };
    cores.iter().map(view).collect()
}

fn frame(arguments: &Arguments, cores: &[View]) -> String {
    if arguments.format == Format::Json {
        return serde_json::json!({ "schema": 1, "cores": cores }).to_string() + "\n";
    }
    let (text, out) = (view::as_text(cores), std::io::stdout());
    if arguments.once {
        return text;
    } else if !out.is_terminal() {
        return text + "\n";
    }
    // What does not fit would scroll the rest away.
    let size =
        rustix::termios::tcgetwinsize(&out).ok().filter(|size| size.ws_row > 2 && size.ws_col > 0);
    let (rows, columns) =
        size.map_or((usize::MAX, usize::MAX), |size| (size.ws_row.into(), size.ws_col.into()));
    let fit = |line: &str| String::from_iter(line.chars().take(columns - 1)) + "\x1b[K\n";
    let hidden = text.lines().count().saturating_sub(rows - 2);
    let more = if hidden > 0 {
        format!("; {hidden} more lines, which --once prints")
    } else {
        String::new()
    };
    let note = fit(&format!("Ctrl-C ends this{more}"));
    format!("\x1b[H{}{note}\x1b[J", String::from_iter(text.lines().take(rows - 2).map(fit)))
}
