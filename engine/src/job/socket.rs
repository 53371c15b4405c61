//! The root's address, and streams of length-prefixed messages that never block past a deadline.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};

use crate::config::ROOT;
use crate::error::{Error, Result};

const PREFIX: usize = 4;

/// Where process 0 listens.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum RootAddress {
    Tcp {
        host: String,
        port: u16,
    },
    /// `@NAME`: an abstract Unix socket, for a job on one host. It needs no free port.
    Local(String),
}

impl RootAddress {
    pub fn parse(text: &str) -> Result<RootAddress> {
        let text = text.trim();
        if let Some(name) = text.strip_prefix('@') {
            return Ok(RootAddress::Local(name.into()));
        }
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            let host = host.trim().trim_start_matches('[').trim_end_matches(']').to_lowercase();
            let is_host = host.parse::<IpAddr>().is_ok() || !host.contains([':', '/', ' ']);
            let port = port.trim().parse().ok().filter(|&port| port != 0)?;
            (is_host && !host.is_empty()).then_some(RootAddress::Tcp { host, port })
        });
        parsed.ok_or_else(|| {
            Error::setting(ROOT, format!("{text:?} is not HOST:PORT, such as node1:7777"))
        })
    }

    /// Whether only this host can reach it.
    pub fn is_loopback(&self) -> bool {
        match self {
            RootAddress::Local(_) => true,
            RootAddress::Tcp { host, .. } => {
                host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
            }
        }
    }

    pub fn listen(&self) -> io::Result<OwnedFd> {
        let listener: OwnedFd = match self {
            RootAddress::Local(name) => {
                UnixListener::bind_addr(&UnixAddr::from_abstract_name(name)?)?.into()
            }
            RootAddress::Tcp { host, port }
                if self.is_loopback() || host.parse::<IpAddr>().is_ok() =>
            {
                TcpListener::bind((host.as_str(), *port))?.into()
            }
            // A host often resolves its own name to loopback, while the others know better.
            RootAddress::Tcp { port, .. } => TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)))?
                .into(),
        };
        rustix::net::listen(&listener, i32::MAX)?;
        rustix::io::ioctl_fionbio(&listener, true)?;
        Ok(listener)
    }

    /// Tries each of the root's addresses once.
    pub fn connect(&self, deadline: Instant) -> io::Result<Stream> {
        let (host, port) = match self {
            RootAddress::Tcp { host, port } => (host.as_str(), *port),
            RootAddress::Local(name) => {
                return Stream::new(
                    UnixStream::connect_addr(&UnixAddr::from_abstract_name(name)?)?.into(),
                );
            }
        };
        let mut failure = ErrorKind::AddrNotAvailable.into();
        for address in (host, port).to_socket_addrs()? {
            let left = deadline.saturating_duration_since(Instant::now());
            let patience = left.clamp(Duration::from_millis(10), Duration::from_secs(3));
            match TcpStream::connect_timeout(&address, patience) {
                // With nobody listening, a socket that is given the root's port reaches itself.
                Ok(stream) if stream.local_addr()? == address => {
                    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
                }
                Ok(stream) => return Stream::new(stream.into()),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

pub(super) struct Stream {
    pub socket: OwnedFd,
    inbox: Vec<u8>,
}

impl Stream {
    fn new(socket: OwnedFd) -> io::Result<Stream> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        // This fails on a Unix socket, which has no delay to turn off.
        let _ = rustix::net::sockopt::set_tcp_nodelay(&socket, true);
        Ok(Stream { socket, inbox: Vec::new() })
    }

    pub fn accept(listener: &OwnedFd) -> io::Result<Stream> {
        Stream::new(rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?)
    }

    pub fn send(&mut self, message: &[u8], deadline: Instant) -> io::Result<()> {
        let len = u32::try_from(message.len()).map_err(io::Error::other)?;
        let framed = [&len.to_le_bytes(), message].concat();
        let mut rest = &framed[..];
        while !rest.is_empty() {
            match rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::AGAIN | Errno::INTR) => wait([&self.socket], PollFlags::OUT, deadline)?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The next message, if all of it is here. One longer than `most` is an error.
    pub fn try_receive(&mut self, most: usize) -> io::Result<Option<Vec<u8>>> {
        let mut piece = [0; 16 << 10];
        loop {
            if let Some((len, rest)) = self.inbox.split_first_chunk::<PREFIX>() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > most {
                    return Err(io::Error::other("it does not speak spinwire's protocol"));
                } else if rest.len() >= len {
                    return Ok(Some(self.inbox.drain(..PREFIX + len).skip(PREFIX).collect()));
                }
            }
            match rustix::net::recv(&self.socket, &mut piece[..], RecvFlags::empty()) {
                Ok((0, _)) => return Err(io::Error::other("it hung up")),
                Ok((len, _)) => self.inbox.extend_from_slice(&piece[..len]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn receive(&mut self, most: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        loop {
            match self.try_receive(most)? {
                Some(message) => return Ok(message),
                None => wait([&self.socket], PollFlags::IN, deadline)?,
            }
        }
    }
}

/// Sleeps until a socket may be ready. It is an error if the deadline has already passed.
pub(super) fn wait<'a>(
    sockets: impl IntoIterator<Item = &'a OwnedFd>,
    until: PollFlags,
    deadline: Instant,
) -> io::Result<()> {
    let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
    let mut set: Vec<_> =
        sockets.into_iter().map(|s| PollFd::from_borrowed_fd(s.as_fd(), until)).collect();
    match rustix::event::poll(&mut set, Timespec::try_from(left).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roots_are_read_as_people_type_them() {
        let tcp = |host: &str| Ok(RootAddress::Tcp { host: host.into(), port: 77 });
        assert_eq!(RootAddress::parse(" Node1:77\r\n"), tcp("node1"));
        assert_eq!(RootAddress::parse("[::1]:77"), tcp("::1"));
        for bad in ["node1", "node1:", ":77", "node1:0", "node1:99999", "tcp://node1:77", "::1"] {
            let message = RootAddress::parse(bad).unwrap_err().to_string();
            assert!(message.contains("is not HOST:PORT"), "{message}");
        }
    }
}
