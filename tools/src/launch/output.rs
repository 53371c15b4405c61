//! Passing on the output of many processes without mixing their lines.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// A line is passed on unfinished once it is this old, since it may be a prompt, or this long.
const MAX_HOLD: Duration = Duration::from_millis(200);
const LONGEST_LINE: usize = 1 << 20;
const PIECE: usize = 64 << 10;

/// A progress bar ends its lines with a carriage return alone.
fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

struct Source {
    pipe: OwnedFd,
    held: Vec<u8>,
    held_since: Instant,
    is_open: bool,
}

impl Source {
    /// Reads up to `most` bytes, and returns how many.
    fn read(&mut self, most: usize) -> usize {
        let mut piece = [0; PIECE];
        match rustix::io::read(&self.pipe, &mut piece[..most.min(PIECE)]) {
            Ok(len @ 1..) => {
                if self.held.is_empty() || piece[..len].iter().any(ends_line) {
                    self.held_since = Instant::now();
                }
                self.held.extend_from_slice(&piece[..len]);
                return len;
            }
            Err(Errno::INTR) => {}
            Ok(0) | Err(_) => self.is_open = false,
        }
        0
    }

    /// Writes the whole lines, or with `all` everything.
    fn pass_on(&mut self, to: &mut impl Write, all: bool) -> io::Result<()> {
        let lines = self.held.iter().rposition(ends_line).map_or(0, |at| at + 1);
        let all = all || self.held.len() - lines >= LONGEST_LINE;
        let len = if all { self.held.len() } else { lines };
        to.write_all(self.held.drain(..len).as_slice())?;
        to.flush()
    }
}

/// A thread of its own, so that a slow reader of one stream holds up neither the other nor signals.
pub struct Forwarder {
    running: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

impl Forwarder {
    pub fn start(pipes: Vec<OwnedFd>, to: impl Write + Send + 'static) -> io::Result<Forwarder> {
        let (stop, running) = io::pipe()?;
        let source =
            |pipe| Source { pipe, held: Vec::new(), held_since: Instant::now(), is_open: true };
        let sources = pipes.into_iter().map(source).collect();
        let thread = std::thread::Builder::new().spawn(move || forward(sources, &stop, to))?;
        Ok(Forwarder { running, thread })
    }

    /// Passes on what has been written so far. It does not wait for the pipes to close, since the
    /// job may have left children that hold them.
    pub fn finish(self) -> io::Result<()> {
        drop(self.running);
        match self.thread.join() {
            Ok(Err(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            Ok(result) => result,
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }
}

/// After an error the pipes close, so that the processes see it as they would without a launcher.
fn forward(mut sources: Vec<Source>, stop: &PipeReader, mut to: impl Write) -> io::Result<()> {
    loop {
        let mut set: Vec<_> =
            sources.iter().map(|source| PollFd::new(&source.pipe, PollFlags::IN)).collect();
        set.push(PollFd::new(stop, PollFlags::IN));
        let holds = sources.iter().any(|source| !source.held.is_empty());
        let timeout = Timespec::try_from(MAX_HOLD / 2).ok().filter(|_| holds);
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut set, timeout.as_ref()))?;
        let mut ready: Vec<_> = set.iter().map(|entry| !entry.revents().is_empty()).collect();
        if ready.pop() == Some(true) {
            break;
        }
        for (source, is_ready) in sources.iter_mut().zip(ready) {
            if is_ready {
                source.read(PIECE);
            }
            let is_stale = !is_ready && source.held_since.elapsed() >= MAX_HOLD;
            source.pass_on(&mut to, is_stale || !source.is_open)?;
        }
        sources.retain(|source| source.is_open);
    }
    for source in &mut sources {
        let mut left = rustix::io::ioctl_fionread(&source.pipe)? as usize;
        while left > 0 && source.is_open {
            left -= source.read(left);
        }
        source.pass_on(&mut to, true)?;
    }
    Ok(())
}
