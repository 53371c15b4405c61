//! Standard output and error, which remember whether anything has been reported on them.
//!
//! That is noted before the write, so it is known by the time that a reader can react.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static HAS_OUTPUT: AtomicBool = AtomicBool::new(false);
static HAS_DIAGNOSTICS: AtomicBool = AtomicBool::new(false);

pub struct Stdout;

pub struct Stderr;

/// Whether anything has gone to standard output.
pub fn has_output() -> bool {
    HAS_OUTPUT.load(SeqCst)
}

/// Whether a line has gone to standard error. Progress does not count, since it ends no line.
pub fn has_diagnostics() -> bool {
    HAS_DIAGNOSTICS.load(SeqCst)
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        HAS_OUTPUT.fetch_or(!bytes.is_empty(), SeqCst);
        io::stdout().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        HAS_DIAGNOSTICS.fetch_or(bytes.contains(&b'\n'), SeqCst);
        io::stderr().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
