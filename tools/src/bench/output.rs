//! What a benchmark writes besides its results: files, and its progress.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use spinwire_bench::Progress;

use crate::{Failure, streams};

/// Each line costs the benchmark a context switch.
const REDRAW: Duration = Duration::from_millis(250);

/// The shell leaves the `~` of `--html=~/page.html` alone.
fn expand(path: &Path) -> PathBuf {
    let within = path.strip_prefix("~").ok().zip(std::env::home_dir());
    within.map_or(path.into(), |(rest, home)| home.join(rest))
}

/// Finds out before a long run whether its file can be written, and leaves an old one as it is.
pub fn check(path: &Path) -> Result<(), String> {
    let path = expand(path);
    let tried = match File::create_new(&path) {
        Ok(_) => std::fs::remove_file(&path),
        // Opening a pipe would wait for its reader, and then end its input.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            match path.is_file() || path.is_dir() {
                true => File::options().append(true).open(&path).map(drop),
                false => Ok(()),
            }
        }
        Err(error) => Err(error),
    };
    tried.map_err(|error| format!("cannot write {path:?}: {error}"))
}

/// Does nothing without a path.
pub fn save(
    path: Option<&Path>,
    contents: impl FnOnce() -> io::Result<Vec<u8>>,
) -> Result<(), Failure> {
    let Some(path) = path.map(expand) else { return Ok(()) };
    let written = contents().and_then(|bytes| std::fs::write(&path, bytes));
    written.map_err(|error| Failure::Failed(format!("cannot write {path:?}: {error}")))
}

/// Ends this process, and so its job, once nobody is left to read the results.
///
/// A reader may go because of what it has read, and that must not hide a failure. Results come last,
/// so after them the run ends by itself. After a diagnostic, it may be about to fail.
pub fn end_with_reader() {
    let watch = || {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        let polled = rustix::io::retry_on_intr(|| poll(&mut watched, None));
        if polled.is_ok() && watched[0].revents() == PollFlags::ERR && !streams::has_output() {
            std::process::exit(streams::has_diagnostics().into());
        }
    };
    // Without the thread, the benchmark merely runs to its end.
    let _ = std::thread::Builder::new().spawn(watch);
}

/// Keeps a line on standard error up to date while `work` runs, and then takes it away.
pub fn with_progress<T>(progress: &Progress, work: impl FnOnce() -> T) -> T {
    let draw = |line: &str| _ = streams::Log.write_all(format!("\x1b[K{line}\r").as_bytes());
    let (working, done) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while done.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                progress.line().iter().for_each(|line| draw(line));
            }
            progress.line().iter().for_each(|_| draw(""));
        });
        let _working = working;
        work()
    })
}
