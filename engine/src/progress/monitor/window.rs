//! The page through which a core is watched: a `memfd` that holds its counters.
//!
//! ```text
//!   word 0: magic    1: counters    2: asked    3: answered    4: state    5: pid    6 to 12: the wait
//!   words 13 to 30: the oldest open call
//!   word 31: the number of the core's descriptor, or 0 from a release that does not say
//!   word 32 on: the counters
//!   then text: "rank size cpu", and a line for each counter with its name and "count" or "level"
//! ```
//!
//! A watcher opens it through `/proc/PID/fd`, which the kernel allows only to the same user. It
//! writes a new number to `asked`. The progress thread sees that and flags the core, whose next
//! pass stores its levels and its wait, and then copies `asked` to `answered`. The page names its
//! counters, so watcher and core may be of different releases.

use std::fmt::Write;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::wait::{OpenCall, Wait};
use super::{Snapshot, State, Value};
use crate::counters::{Counter, Counters, FRONT, WORDS};
use crate::names::Rank;
use crate::sys::words::Words;

const NAME: &str = "spinwire-counters";
const MAGIC: u64 = u64::from_le_bytes(*b"spinwtop");
const LEN: usize = 4096;

const COUNT: usize = 1;
const ASKED: usize = 2;
const ANSWERED: usize = 3;
const STATE: usize = 4;
const OWNER: usize = 5;
const WAIT: usize = 6;
const CALL: usize = 13;
const DESCRIPTOR: usize = FRONT - 1;
const _: () = assert!(CALL + OpenCall::WORDS <= DESCRIPTOR);

/// The core's side.
#[derive(Clone)]
pub(crate) struct Window(Words<WORDS>);

impl Window {
    /// Counters that can be watched, unless there is no file to be had for them.
    pub fn counters() -> Counters {
        let words = Words::in_file(NAME, LEN)
            .inspect_err(|error| tracing::info!("`spinwire top` will not see this core: {error}"));
        words.map_or_else(|_| Counters::new(), Counters)
    }

    pub fn of(counters: &Counters) -> Window {
        Window(counters.0.clone())
    }

    pub fn open(&self, rank: Rank, size: u32, cpu: Option<u32>) {
        let mut text = format!("{rank} {size} {}\n", cpu.map_or(-1, i64::from));
        for counter in Counter::ALL {
            let kind = if counter.is_level() { "level" } else { "count" };
            let _ = writeln!(text, "{} {kind}", counter.name());
        }
        if let Some(file) = self.0.file()
            && file.write_all_at(text.as_bytes(), 8 * WORDS as u64).is_ok()
        {
            self.0[DESCRIPTOR].store(file.as_raw_fd() as u64, Relaxed);
            self.0[COUNT].store(Counter::ALL.len() as u64, Relaxed);
            self.0[OWNER].store(std::process::id().into(), Relaxed);
            self.0[0].store(MAGIC, Release);
        }
    }

    /// The page lasts for as long as anyone has the counters.
    pub fn close(&self) {
        self.0[0].store(0, Relaxed);
    }

    /// The question that has not been answered, if there is one.
    #[inline]
    pub fn question(&self) -> Option<u64> {
        Some(self.0[ASKED].load(Acquire)).filter(|&asked| asked != self.0[ANSWERED].load(Relaxed))
    }

    pub fn answer(&self, question: u64, is_away: bool, wait: Wait, call: Option<&OpenCall>) {
        self.0[STATE].store(is_away.into(), Relaxed);
        self.0[WAIT..]
            .iter()
            .zip(wait.encode().into_iter().chain(OpenCall::encode(call)))
            .for_each(|(word, value)| word.store(value, Relaxed));
        self.0[ANSWERED].store(question, Release);
    }
}

/// The watcher's side.
pub(super) struct Page {
    process: u32,
    file: File,
    /// The process's descriptor.
    path: PathBuf,
    pub inode: u64,
}

impl Page {
    /// `None` unless the descriptor is for a page of that very process, which knows itself as
    /// `owner`. Forked children and other watchers have such descriptors too.
    pub fn open(path: PathBuf, process: u32, owner: u32) -> Option<Page> {
        let target = std::fs::read_link(&path).ok()?;
        let name = target.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
        let file =
            (name == NAME).then(|| File::options().read(true).write(true).open(&path))?.ok()?;
        // The number may have gone to another file meanwhile.
        rustix::fs::fcntl_get_seals(&file).ok()?;
        let page = Page { process, inode: file.metadata().ok()?.ino(), file, path };
        // A watcher in the same process may close its descriptor while the core is open.
        let is_cores = [Some(0), page.path.file_name()?.to_str()?.parse().ok()]
            .contains(&page.word(DESCRIPTOR));
        (is_cores && page.word(OWNER) == Some(owner.into())).then_some(page)
    }

    /// A process that is killed has no chance to close it.
    fn is_open(&self) -> bool {
        self.word(0) == Some(MAGIC) && self.path.metadata().is_ok_and(|it| it.ino() == self.inode)
    }

    fn word(&self, at: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, 8 * at as u64).ok().map(|()| u64::from_ne_bytes(bytes))
    }

    /// Returns the question, unless the core is not open.
    pub fn ask(&self) -> Option<u64> {
        let question = self.word(ASKED).filter(|_| self.is_open())?.wrapping_add(1);
        self.file.write_all_at(&question.to_ne_bytes(), 8 * ASKED as u64).ok().map(|()| question)
    }

    /// Another watcher may have asked since.
    pub fn has_answered(&self, question: u64) -> bool {
        let is_later = |answered: u64| answered.wrapping_sub(question) as i64 >= 0;
        !self.is_open() || self.word(ANSWERED).is_none_or(is_later)
    }

    /// `None` if the core has closed, or this is no such page.
    pub fn read(&self, question: u64) -> Option<Snapshot> {
        let (has_answered, mut bytes) = (self.has_answered(question), vec![0; 16 * LEN]);
        let len = self.file.read_at(&mut bytes, 0).ok().filter(|_| self.is_open())?;
        let words: Vec<_> =
            bytes[..len].as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        let count = usize::try_from(*words.get(COUNT).filter(|_| words[0] == MAGIC)?).ok()?;
        let counts = words.get(FRONT..)?.get(..count)?;
        let text = bytes[8 * (FRONT + count)..].split(|&byte| byte == 0).next()?;
        let mut lines = str::from_utf8(text).ok()?.lines();
        let mut place = lines.next()?.split(' ').map(|number| number.parse().ok());
        let is_name = |name: &str| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        let value = |(line, &value): (&str, &u64)| {
            let (name, kind) = line.split_once(' ').filter(|(name, _)| is_name(name))?;
            Some(Value { name: name.into(), is_level: kind == "level", value })
        };
        Some(Snapshot {
            process: self.process,
            rank: Rank(place.next()??),
            size: place.next()??,
            cpu: place.next()?,
            state: match (has_answered, words[STATE]) {
                (false, _) => State::Silent,
                (true, 0) => State::Polling,
                (true, _) => State::Away,
            },
            wait: Wait::decode(*words[WAIT..].first_chunk()?).filter(|_| has_answered),
            oldest_call: OpenCall::decode(words[CALL..].first_chunk()?).filter(|_| has_answered),
            values: lines.zip(counts).map(value).collect::<Option<_>>()?,
        })
    }
}
