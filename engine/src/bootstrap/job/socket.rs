//! Connecting to a root address, and streams of length-prefixed messages that never block past a
//! deadline.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixStream};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, recv};

use crate::config::RootAddress;
use crate::memory::Reserve;
use crate::sys::interfaces::is_link_local;

const PREFIX: usize = 4;

impl RootAddress {
    /// The addresses of a TCP root, in the order to try them.
    pub(super) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let RootAddress::Tcp { host, port } = self else { return Ok(Vec::new()) };
        let invalid = |problem: &str| io::Error::new(ErrorKind::InvalidInput, problem);
        match self.ip() {
            ip if self.is_localhost() || ip.is_some_and(|ip| ip.is_unspecified()) => {
                Ok(vec![(Ipv4Addr::LOCALHOST, *port).into(), (Ipv6Addr::LOCALHOST, *port).into()])
            }
            Some(ip) if !is_link_local(ip) => Ok(vec![(ip, *port).into()]),
            Some(_) if !host.contains('%') => Err(invalid(
                "a link-local address needs this host's interface, as in [fe80::1%eth0]:7777",
            )),
            Some(_) => match (host.as_str(), *port).to_socket_addrs() {
                Ok(addresses) => Ok(addresses.collect()),
                Err(_) => Err(invalid("what follows the % is no interface of this host")),
            },
            None => Ok((host.as_str(), *port).to_socket_addrs()?.collect()),
        }
    }

    /// Tries each of the root's addresses once, all within `timeout`.
    pub fn connect(&self, timeout: Duration) -> io::Result<Stream> {
        crate::sys::stdio::reserve();
        if let RootAddress::Local(name) = self {
            let stream = UnixStream::connect_addr(&UnixAddr::from_abstract_name(name)?)?;
            return Stream::new(stream.into());
        }
        let addresses = self.resolve()?;
        let deadline = Instant::now() + timeout;
        let mut failures = Vec::new();
        for (tried, address) in addresses.iter().enumerate() {
            // A family that drops everything must leave time for the other.
            let left = deadline.saturating_duration_since(Instant::now());
            let share = (left / (addresses.len() - tried) as u32).max(Duration::from_millis(1));
            match TcpStream::connect_timeout(address, share) {
                // With nobody listening, a socket that is given the root's port reaches itself.
                Ok(stream) if stream.local_addr()? == *address => {
                    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
                    failures.push(ErrorKind::ConnectionRefused.into());
                }
                Ok(stream) => return Stream::new(stream.into()),
                Err(error) => failures.push(error),
            }
        }
        // That this host lacks one of the families is not the cause.
        let tells_least = |error: &io::Error| {
            (error.kind() != ErrorKind::ConnectionRefused, error.kind() != ErrorKind::TimedOut)
        };
        Err(failures.into_iter().min_by_key(tells_least).unwrap_or(ErrorKind::NotFound.into()))
    }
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

    pub(super) fn accept(listener: &OwnedFd) -> io::Result<Stream> {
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
        const PIECE: usize = 16 << 10;
        loop {
            if let Some((len, rest)) = self.inbox.split_first_chunk::<PREFIX>() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > most {
                    return Err(io::Error::other("it does not speak spinwire's protocol"));
                } else if rest.len() >= len {
                    let rest = self.inbox.split_off(PREFIX + len);
                    self.inbox.drain(..PREFIX);
                    return Ok(Some(std::mem::replace(&mut self.inbox, rest)));
                }
            }
            let mut piece = Vec::with_capacity(PIECE);
            match recv(&self.socket, spare_capacity(&mut piece), RecvFlags::empty()) {
                Ok((0, _)) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(_) => {
                    let total = self.inbox.len() + piece.len();
                    self.inbox
                        .reserve_total(total)
                        .map_err(|error| io::Error::other(error.to_string()))?;
                    self.inbox.append(&mut piece);
                }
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
        assert_eq!(RootAddress::parse("[FE80::1%enP1s0]:77"), tcp("fe80::1%enP1s0"));
        for local in ["LocalHost.", "ip6-localhost", "[::ffff:127.0.0.1]", "[::1%lo]", "127.1.2.3"]
        {
            assert!(RootAddress::parse(&format!("{local}:77")).unwrap().is_loopback(), "{local}");
        }
        for (address, cause) in
            [("fe80::1", "needs this host's"), ("fe80::1%none0", "no interface")]
        {
            let message = RootAddress::tcp(address, 77).resolve().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
        for bad in ["node1", "node1:", ":77", "node1:0", "node1:99999", "tcp://node1:77", "::1"] {
            let message = RootAddress::parse(bad).unwrap_err().to_string();
            assert!(message.contains("is not HOST:PORT"), "{message}");
        }
    }

    #[test]
    fn fuzz_addresses() {
        let samples = ["node1:7000", "[fd00::1]:7000", "[fe80::1%eth0]:1", "10.0.0.1:1", "@name"];
        crate::tests::fuzz::fuzz_text(&samples, 1.0, |text| RootAddress::parse(text).is_ok());
    }
}
