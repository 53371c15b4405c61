//! The standard streams, which this process shares with whatever started it.
//!
//! Output and error remember whether anything has been reported on them. That is noted before the
//! write, so it is known by the time that a reader can react.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

static HAS_OUTPUT: AtomicBool = AtomicBool::new(false);
static HAS_DIAGNOSTICS: AtomicBool = AtomicBool::new(false);

pub struct Stdout;

pub struct Stderr;

/// Standard error for log lines, which do not count as diagnostics.
pub struct Log;

/// A descriptor that waits even if it is non-blocking. That flag is shared with other processes, so
/// it cannot be cleared.
pub struct Blocking<F>(pub F);

/// Whether anything has gone to standard output.
pub fn has_output() -> bool {
    HAS_OUTPUT.load(SeqCst)
}

/// Whether a line has gone to standard error. Progress does not count, since it ends no line.
pub fn has_diagnostics() -> bool {
    HAS_DIAGNOSTICS.load(SeqCst)
}

impl<F: AsFd> Blocking<F> {
    fn when_ready(
        &self,
        until: PollFlags,
        mut attempt: impl FnMut() -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match retry_on_intr(&mut attempt) {
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&self.0, until)], None))?
                }
                outcome => return Ok(outcome?),
            };
        }
    }

    /// Given a locked stream, this keeps other threads' lines out of `bytes`.
    fn write_whole(self, bytes: &[u8]) -> io::Result<usize> {
        let mut rest = bytes;
        while !rest.is_empty() {
            match self.when_ready(PollFlags::OUT, || rustix::io::write(&self.0, rest))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => rest = &rest[written..],
            }
        }
        Ok(bytes.len())
    }
}

impl<F: AsFd> Read for Blocking<F> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, || rustix::io::read(&self.0, &mut *bytes))
    }
}

/// As after `2>&1`.
fn are_one_file() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        rustix::fs::fstat(io::stdout()).map(identity)
            == rustix::fs::fstat(io::stderr()).map(identity)
    });
    *ANSWER
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        HAS_OUTPUT.fetch_or(!bytes.is_empty(), SeqCst);
        // A full pipe takes a write in parts, and lines of the other stream must not come between.
        let _other = are_one_file().then(|| io::stderr().lock());
        Blocking(io::stdout().lock()).write_whole(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        HAS_DIAGNOSTICS.fetch_or(bytes.contains(&b'\n'), SeqCst);
        Log.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Blocking(io::stderr().lock()).write_whole(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
