//! Listening at a root address, in whichever address families this host has.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixListener};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::socket::Stream;
use crate::config::{Ports, RootAddress};
use crate::sys::interfaces::interfaces;

/// How often to ask the kernel for a port that is free in both families.
const ATTEMPTS: usize = 16;

/// The sockets that listen at one address. `localhost` takes one for each family.
pub(crate) struct Listening {
    pub sockets: Vec<OwnedFd>,
    /// 0 for a Unix socket.
    pub port: u16,
}

impl Listening {
    /// Port 0 takes a free one of `ports`.
    pub fn at(address: &RootAddress, ports: &Ports) -> io::Result<Listening> {
        crate::sys::stdio::reserve();
        let port = match address {
            RootAddress::Tcp { port, .. } => *port,
            RootAddress::Local(name) => {
                let socket = UnixListener::bind_addr(&UnixAddr::from_abstract_name(name)?)?;
                return Ok(Listening { sockets: vec![listen(socket.into())?], port: 0 });
            }
        };
        if address.is_localhost() {
            let attempt = || ports.bind(port, |port| Listening::at_each(address.resolve()?, port));
            let is_taken = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
            let retries = if port == 0 { ATTEMPTS } else { 0 };
            let mut outcomes = std::iter::repeat_with(attempt).take(retries);
            outcomes.find(|it| !it.as_ref().is_err_and(is_taken)).unwrap_or_else(attempt)
        } else if address.ip().is_some_and(|ip| !ip.is_unspecified()) {
            ports.bind(port, |port| Listening::at_each(address.resolve()?, port))
        } else if address.ip() == Some(Ipv4Addr::UNSPECIFIED.into()) {
            // It means every interface, and so IPv6 too, unless the port is another's there.
            let ipv4 = |port| Listening::at_each(vec![(Ipv4Addr::UNSPECIFIED, port).into()], port);
            Listening::everywhere(port, ports).or_else(|_| ports.bind(port, ipv4))
        } else {
            // A host often resolves its own name to loopback, while the others know better.
            Listening::everywhere(port, ports)
        }
    }

    /// On every interface, in both families.
    pub fn everywhere(port: u16, ports: &Ports) -> io::Result<Listening> {
        crate::sys::stdio::reserve();
        let at = |ip: IpAddr, port| Listening::at_each(vec![(ip, port).into()], port);
        ports.bind(port, |port| match at(Ipv6Addr::UNSPECIFIED.into(), port) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                at(Ipv4Addr::UNSPECIFIED.into(), port)
            }
            outcome => outcome,
        })
    }

    /// At one port of all those addresses that this host has.
    fn at_each(addresses: Vec<SocketAddr>, mut port: u16) -> io::Result<Listening> {
        let (mut sockets, mut failure) = (Vec::new(), None);
        for mut address in addresses {
            address.set_port(port);
            match bind(address).and_then(listen) {
                Ok(socket) => {
                    port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
                    sockets.push(socket);
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.filter(|_| sockets.is_empty()).map_or(Ok(Listening { sockets, port }), Err)
    }

    /// The next connection on any of the sockets.
    pub fn accept(&self) -> io::Result<Stream> {
        let is_idle = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        let mut outcomes = self.sockets.iter().map(Stream::accept);
        outcomes
            .find(|it| !it.as_ref().is_err_and(is_idle))
            .unwrap_or(Err(ErrorKind::WouldBlock.into()))
    }
}

fn bind(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    match net::bind(&socket, &address) {
        // A new IPv6 address is tentative for a second or two, and until then needs this option.
        Err(rustix::io::Errno::ADDRNOTAVAIL) if may_be_tentative(address.ip()) => {
            sockopt::set_ip_freebind(&socket, true)?;
            net::bind(&socket, &address)?;
        }
        outcome => outcome?,
    }
    Ok(socket)
}

fn may_be_tentative(ip: IpAddr) -> bool {
    ip.is_ipv6() && interfaces().iter().any(|interface| interface.address == ip)
}

/// Makes room for a whole job to connect at once.
fn listen(socket: OwnedFd) -> io::Result<OwnedFd> {
    net::listen(&socket, i32::MAX)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}
