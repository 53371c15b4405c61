//! The sockets over which local peers pass their memory, and whose hang-up reports a death.
//!
//! Nothing here is on the data path.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use slab::Slab;

use crate::names::Peer;
use crate::sys::unix::{self, Packet};

const LISTENER: u64 = u64::MAX;

/// A socket to a local peer, or the pidfd of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ControlFd(usize);

pub(crate) enum Event {
    Packet(ControlFd, Packet),
    /// The line says no more, because the other end went or because of this error here. It stays
    /// until [`ControlSocket::hang_up`].
    Ended(ControlFd, Option<Errno>),
}

struct Entry {
    file: OwnedFd,
    is_socket: bool,
    peer: Option<Peer>,
}

impl Drop for Entry {
    /// Closing is not enough, since a forked child may hold a copy.
    fn drop(&mut self) {
        if self.is_socket {
            let _ = rustix::net::shutdown(&self.file, rustix::net::Shutdown::Both);
        }
    }
}

pub(crate) struct ControlSocket {
    listener: OwnedFd,
    epoll: OwnedFd,
    lines: Slab<Entry>,
    /// Given up when descriptors run out, so that a caller is refused instead of left waiting.
    spare: Option<OwnedFd>,
}

impl Drop for ControlSocket {
    /// Refuses callers, those in line too, even if a forked child holds a copy of the listener.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        while matches!(unix::accept(&self.listener), Ok(_) | Err(Errno::ACCESS)) {}
    }
}

impl ControlSocket {
    pub fn listen(name: &str) -> io::Result<ControlSocket> {
        let listener = unix::listen(name)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &listener, epoll::EventData::new_u64(LISTENER), epoll::EventFlags::IN)?;
        let spare = Some(listener.try_clone()?);
        Ok(ControlSocket { listener, epoll, lines: Slab::new(), spare })
    }

    /// Readable when [`ControlSocket::collect`] has something.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn start_connect(&mut self, name: &str, peer: Peer) -> Result<ControlFd, Errno> {
        self.add(Entry { file: unix::connect(name)?, is_socket: true, peer: Some(peer) })
    }

    /// Makes sure that the end of the process behind `control_fd` is reported, even if a forked child
    /// keeps its sockets open. Its own `pidfd` is needed only across PID namespaces. False if there
    /// was no way to.
    pub fn watch_process(
        &mut self,
        control_fd: ControlFd,
        pidfd: Option<OwnedFd>,
    ) -> Result<bool, Errno> {
        let Entry { file, peer, .. } = &self.lines[control_fd.0];
        let (pid, peer) = (Pid::from_raw(unix::peer(file)?.pid), *peer);
        if pid == Some(getpid()) {
            return Ok(true);
        }
        let mut watch = |file| self.add(Entry { file, is_socket: false, peer }).map(|_| true);
        let was_sent = pidfd.is_some();
        // Linux lets one open file wake at most 500 nested epolls, and all its local peers have
        // that.
        match (pidfd.map(&mut watch), pid) {
            (Some(watched), _) if watched != Err(Errno::INVAL) => watched,
            (_, Some(pid)) => match pidfd_open(pid, PidfdFlags::empty()) {
                Ok(pidfd) => watch(pidfd),
                Err(Errno::SRCH) if !was_sent => Err(Errno::CONNREFUSED),
                Err(_) => Ok(false),
            },
            (_, None) => Ok(false),
        }
    }

    fn add(&mut self, entry: Entry) -> Result<ControlFd, Errno> {
        let key = epoll::EventData::new_u64(self.lines.vacant_key() as u64);
        epoll::add(&self.epoll, &entry.file, key, epoll::EventFlags::IN)?;
        Ok(ControlFd(self.lines.insert(entry)))
    }

    pub fn peer(&self, control_fd: ControlFd) -> Option<Peer> {
        self.lines.get(control_fd.0)?.peer
    }

    /// The id of the process at the other end, or 0 if it has none here.
    pub fn process_id(&self, control_fd: ControlFd) -> libc::pid_t {
        unix::peer(&self.lines[control_fd.0].file).map_or(0, |peer| peer.pid)
    }

    pub fn assign(&mut self, control_fd: ControlFd, peer: Peer) {
        self.lines[control_fd.0].peer = Some(peer);
    }

    pub fn send(
        &self,
        control_fd: ControlFd,
        bytes: &[u8],
        files: &[BorrowedFd<'_>],
    ) -> Result<(), Errno> {
        unix::send(&self.lines[control_fd.0].file, bytes, files)
    }

    pub fn hang_up(&mut self, control_fd: ControlFd) {
        if let Some(entry) = self.lines.try_remove(control_fd.0) {
            let _ = epoll::delete(&self.epoll, &entry.file);
        }
    }

    pub fn hang_up_on(&mut self, peer: Peer) {
        let theirs = self.lines.iter().filter(|(_, entry)| entry.peer == Some(peer));
        for control_fd in theirs.map(|(key, _)| ControlFd(key)).collect::<Vec<_>>() {
            self.hang_up(control_fd);
        }
    }

    /// Everything that has happened. It goes on until nothing is ready, so all that a local peer
    /// sent on any line before it went is there together with its end.
    pub fn collect(&mut self) -> Vec<Event> {
        /// Callers that never stop must not keep the core here.
        const MAX_ROUNDS: usize = 4096;
        let (mut events, mut ready) = (Vec::new(), Vec::with_capacity(64));
        for _ in 0..MAX_ROUNDS {
            let at_once = Some(&Timespec::default());
            match epoll::wait(&self.epoll, spare_capacity(&mut ready), at_once) {
                Ok(1..) | Err(Errno::INTR) => {}
                _ => break,
            }
            for event in ready.drain(..) {
                match event.data.u64() {
                    LISTENER => self.accept(),
                    key => events.extend(self.read(ControlFd(key as usize))),
                }
            }
        }
        events
    }

    fn accept(&mut self) {
        let accepted = unix::accept(&self.listener)
            .and_then(|file| self.add(Entry { file, is_socket: true, peer: None }));
        if let Err(error @ (Errno::MFILE | Errno::NFILE)) = accepted {
            tracing::warn!("refusing a local peer: {error}; raise `ulimit -n`");
            self.spare = None;
            drop(unix::accept(&self.listener));
            self.spare = self.listener.try_clone().ok();
        }
    }

    fn read(&mut self, control_fd: ControlFd) -> Option<Event> {
        let entry = self.lines.get(control_fd.0)?;
        let error = match entry.is_socket.then(|| unix::receive(&entry.file)) {
            Some(Ok(Some(packet))) => return Some(Event::Packet(control_fd, packet)),
            // A reset is reported once, ahead of packets that can still be read.
            Some(Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET)) => return None,
            Some(Err(error)) => Some(error),
            Some(Ok(None)) | None => None,
        };
        let _ = epoll::delete(&self.epoll, &entry.file);
        Some(Event::Ended(control_fd, error))
    }
}
