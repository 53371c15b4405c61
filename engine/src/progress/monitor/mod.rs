//! Watching running cores, of this process or of others of the same user on this host.
//!
//! A core pays nothing for this but its counters' plain stores. It works out its levels and its
//! wait only when it is asked.
//!
//! ```
//! use spinwire::monitor::{self, Monitor};
//! use spinwire::{Config, Core, Tag};
//!
//! let mut core = Core::open(Config::default())?;
//! core.send(core.rank(), Tag(0), b"hello")?;
//! let cores = Monitor::of_process(std::process::id())?.look();
//! assert_eq!(cores[0].get("waiting_messages"), Some(1));
//! assert!(monitor::prometheus(&cores).contains("spinwire_messages_sent_total{"));
//! # Ok::<(), spinwire::Error>(())
//! ```

mod prometheus;
mod wait;
mod window;

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

pub use prometheus::prometheus;
pub use wait::OpenCall;
pub(crate) use wait::{Need, Wait};
use window::Page;
pub(crate) use window::Window;

use crate::error::{During, Result};
use crate::names::Rank;
use crate::progress::thread::LONGEST_PAUSE;

/// Where a core's thread is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// In the engine, or between operations that follow each other closely.
    Polling,
    /// In the program's own code for 7 ms or more, while the progress thread stands in.
    Away,
    /// It did not answer: it is stopped, or stuck in a handler. Its levels are out of date.
    Silent,
}

#[derive(Clone, Debug)]
struct Value {
    name: Box<str>,
    is_level: bool,
    value: u64,
}

/// One core at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The id of its process.
    pub process: u32,
    /// Its rank.
    pub rank: Rank,
    /// The number of ranks in its job.
    pub size: u32,
    /// The CPU that it is pinned to.
    pub cpu: Option<u32>,
    /// Where its thread is.
    pub state: State,
    /// The call of its own that has been open longest.
    pub oldest_call: Option<OpenCall>,
    wait: Option<Wait>,
    values: Vec<Value>,
}

impl Snapshot {
    /// The value of the [`Counter`](crate::Counter) with this name, if the core's release has it.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.counters().find(|counter| counter.0 == name).map(|counter| counter.1)
    }

    /// Every counter's name and value.
    pub fn counters(&self) -> impl Iterator<Item = (&str, u64)> {
        self.values.iter().map(|value| (&*value.name, value.value))
    }

    /// What it has started and not finished, in words, such as "a message from rank 3". Of several
    /// things, it is the one that it most likely blocks on.
    pub fn waits_for(&self) -> Option<String> {
        self.wait.as_ref().map(|wait| match &self.oldest_call {
            Some(call) if wait.need == Need::Reply => call.to_string(),
            _ => wait.to_string(),
        })
    }

    /// The rank that [`Snapshot::waits_for`] names.
    pub fn awaited_rank(&self) -> Option<Rank> {
        self.wait.as_ref()?.rank()
    }
}

/// The cores that some processes had open when this was made.
#[derive(Default)]
pub struct Monitor {
    pages: Vec<Page>,
    /// A process that watches itself has two descriptors for each page.
    inodes: HashSet<u64>,
}

impl Monitor {
    /// It fails if there is no such process, or it is another user's.
    pub fn of_process(process: u32) -> Result<Monitor> {
        let mut monitor = Monitor::default();
        monitor.add(process).map(|()| monitor)
    }

    /// Watches another process's cores too.
    pub fn add(&mut self, process: u32) -> Result<()> {
        crate::sys::stdio::reserve();
        let is_own = process == std::process::id();
        let folder =
            Path::new("/proc").join(if is_own { "self".into() } else { process.to_string() });
        let entries =
            folder.join("fd").read_dir().during(format_args!("look at process {process}"))?;
        // In a container, it has another number for itself.
        let status = std::fs::read(folder.join("status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        let owner =
            numbers.and_then(|it| it.split_whitespace().last()?.parse().ok()).unwrap_or(process);
        let pages = entries.flatten().filter_map(|entry| Page::open(entry.path(), process, owner));
        self.pages.extend(pages.filter(|page| self.inodes.insert(page.inode)));
        Ok(())
    }

    /// Asks each core that is still open, and returns them in order of process and rank. That takes
    /// some milliseconds, and up to a second if one sleeps or is silent. It may be called on a
    /// core's own thread, but not in a handler.
    pub fn look(&self) -> Vec<Snapshot> {
        let asked: Vec<_> =
            self.pages.iter().filter_map(|page| Some((page, page.ask()?))).collect();
        let deadline = Instant::now() + 2 * LONGEST_PAUSE;
        for (page, question) in &asked {
            while !page.has_answered(*question) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        let mut cores: Vec<_> =
            asked.iter().filter_map(|(page, question)| page.read(*question)).collect();
        cores.sort_by_key(|core| (core.process, core.rank));
        cores
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").field("cores", &self.pages.len()).finish_non_exhaustive()
    }
}
