//! Listening and connecting at a root address, and streams of length-prefixed messages that never
//! block past a deadline.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::config::RootAddress;

const PREFIX: usize = 4;

impl RootAddress {
    pub fn listen(&self) -> io::Result<OwnedFd> {
        crate::sys::stdio::reserve();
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
            RootAddress::Tcp { port, .. } => return Ok(listen_everywhere(*port)?.0),
        };
        prepare(listener)
    }

    /// Tries each of the root's addresses once.
    pub fn connect(&self, connect_timeout: Duration) -> io::Result<Stream> {
        crate::sys::stdio::reserve();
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
            match TcpStream::connect_timeout(&address, connect_timeout) {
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

/// Listens on every interface, at `port` or with 0 at a free one, which it returns.
pub(super) fn listen_everywhere(port: u16) -> io::Result<(OwnedFd, u16)> {
    crate::sys::stdio::reserve();
    let dual = || {
        let socket = rustix::net::socket_with(
            AddressFamily::INET6,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
        rustix::net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
            .map(|()| socket.into())
    };
    let listener = dual().or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))?;
    let port = listener.local_addr()?.port();
    Ok((prepare(listener.into())?, port))
}

/// Makes room for a whole job to connect at once.
fn prepare(listener: OwnedFd) -> io::Result<OwnedFd> {
    rustix::net::listen(&listener, i32::MAX)?;
    rustix::io::ioctl_fionbio(&listener, true)?;
    Ok(listener)
}

pub(crate) struct Stream {
    pub socket: OwnedFd,
    inbox: Vec<u8>,
}

impl Stream {
    fn new(mut socket: OwnedFd) -> io::Result<Stream> {
        if rustix::net::sockopt::socket_domain(&socket)? == AddressFamily::UNIX {
            socket = crate::sys::unix::same_user(socket)
                .map_err(|_| io::Error::other("the other end is another user"))?;
        }
        rustix::io::ioctl_fionbio(&socket, true)?;
        // This fails on a Unix socket, which has no delay to turn off.
        let _ = rustix::net::sockopt::set_tcp_nodelay(&socket, true);
        Ok(Stream { socket, inbox: Vec::new() })
    }

    pub fn accept(listener: &OwnedFd) -> io::Result<Stream> {
        crate::sys::stdio::reserve();
        Stream::new(rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?)
    }

    pub fn send(&mut self, message: &[u8], deadline: Instant) -> io::Result<()> {
        let len = u32::try_from(message.len()).map_err(io::Error::other)?;
        let framed = [&len.to_le_bytes(), message].concat();
        let mut rest = &framed[..];
        while !rest.is_empty() {
            match rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, deadline)?,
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
                Ok((0, _)) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok((len, _)) => self.inbox.extend_from_slice(&piece[..len]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn wait(&self, until: PollFlags, deadline: Instant) -> io::Result<()> {
        if Instant::now() >= deadline {
            return Err(ErrorKind::TimedOut.into());
        }
        wait([&self.socket], until, deadline).map(drop)
    }

    pub fn receive(&mut self, most: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        loop {
            match self.try_receive(most)? {
                Some(message) => return Ok(message),
                None => self.wait(PollFlags::IN, deadline)?,
            }
        }
    }
}

/// Sleeps until a socket is ready or the deadline passes, and tells for each whether it is.
pub(crate) fn wait<'a>(
    sockets: impl IntoIterator<Item = &'a OwnedFd>,
    until: PollFlags,
    deadline: Instant,
) -> io::Result<Vec<bool>> {
    let left = deadline.saturating_duration_since(Instant::now());
    let mut set: Vec<_> =
        sockets.into_iter().map(|s| PollFd::from_borrowed_fd(s.as_fd(), until)).collect();
    match rustix::event::poll(&mut set, Timespec::try_from(left).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => {
            Ok(set.iter().map(|entry| !entry.revents().is_empty()).collect())
        }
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

    #[test]
    fn fuzz_addresses() {
        let samples = ["node1:7000", "[fd00::1]:7000", "10.0.0.1:1", "@name"];
        crate::tests::fuzz::fuzz_text(&samples, 1.0, |text| RootAddress::parse(text).is_ok());
    }
}
