//! Which of a peer's addresses reaches it.
//!
//! Each hello goes to one more of the peer's addresses than the last, and is answered where it came
//! from. Anything but a hello shows that its route works in both directions, and settles the path.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::config::Selection;
use crate::sys::interfaces::{Interface, is_link_local, likeliest, loopback};
use crate::sys::udp::{Socket, route_to};

/// The most addresses that a core gives out, and so that a hello goes to.
const MAX_ADDRESSES: usize = 16;

/// What a core tells its peers.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Address {
    /// Equal for cores that share a loopback interface.
    pub stack: String,
    pub ips: Vec<IpAddr>,
    pub port: u16,
    /// A virtual link may hand a GSO batch to AF_XDP uncut, where a short one would pass for one datagram.
    pub takes_gso: bool,
}

impl Address {
    /// Gives out the addresses of these interfaces, as far as they are of use.
    pub fn set_ips(&mut self, interfaces: &[Interface], devices: &Selection, is_dual: bool) {
        let allowed = interfaces.iter().filter(|i| i.is_outward() && devices.allows(&[&i.name]));
        let ips = allowed.map(|i| i.address).filter(|ip| is_dual || ip.is_ipv4());
        self.ips = ips.take(MAX_ADDRESSES).collect();
    }

    pub fn reach(&self) -> Vec<String> {
        let family = |ip: &IpAddr| match ip {
            IpAddr::V4(_) => "IPv4",
            _ if is_link_local(*ip) => "link-local IPv6",
            _ => "IPv6",
        };
        let families = BTreeSet::from_iter(self.ips.iter().map(family));
        let loopback = format!("its own loopback#{}", self.stack);
        families.into_iter().map(String::from).chain([loopback]).collect()
    }
}

/// The port in an address.
pub(crate) fn port_of(address: &[u8]) -> Option<u16> {
    postcard::from_bytes::<Address>(address).ok().map(|address| address.port)
}

/// An address without its stack, and with as many of its first IPs as there is `room` for.
pub(crate) fn shorten(address: &[u8], room: usize) -> Option<Vec<u8>> {
    let Address { ips, port, takes_gso, .. } = postcard::from_bytes(address).ok()?;
    let short = |ips: &[IpAddr]| crate::wire::encode(&(port.to_le_bytes(), takes_gso, ips));
    let mut kept = Vec::new();
    for ip in ips {
        kept.push(ip);
        if short(&kept).len() > room {
            kept.pop();
        }
    }
    Some(short(&kept))
}

/// The reach and the address from that, on another `port` if one is given.
pub(crate) fn expand(
    short: &[u8],
    stack: &str,
    port: Option<u16>,
) -> Option<(Vec<String>, Vec<u8>)> {
    let (own_port, takes_gso, ips) = postcard::from_bytes(short).ok()?;
    let address = Address {
        stack: stack.into(),
        ips,
        port: port.unwrap_or(u16::from_le_bytes(own_port)),
        takes_gso,
    };
    Some((address.reach(), crate::wire::encode(&address)))
}

pub(super) struct Route {
    pub candidates: Vec<SocketAddr>,
    /// Those that it started with, if it may have to choose again.
    pub first_candidates: Box<[SocketAddr]>,
    /// How many of the candidates a datagram goes to.
    fan: usize,
    has_received: bool,
    is_settled: bool,
    pub takes_gso: bool,
    pub last_error: Option<io::Error>,
}

impl Route {
    pub fn new(
        socket: &Socket,
        (own, interfaces): (&Address, &[Interface]),
        theirs: &Address,
    ) -> Result<Route, String> {
        let mut candidates = match theirs.stack == own.stack {
            true => vec![(loopback(interfaces), theirs.port).into()],
            false => likeliest(interfaces, &theirs.ips, theirs.port),
        };
        candidates.retain(|to| socket.is_dual || to.is_ipv4());
        candidates.truncate(MAX_ADDRESSES);
        if candidates.is_empty() {
            return Err(format!(
                "this host has each of the addresses that it gave, {:?}; name another interface in SPINWIRE_DEVICE",
                theirs.ips
            ));
        }
        Ok(Route {
            candidates,
            first_candidates: Box::default(),
            fan: 0,
            has_received: false,
            is_settled: false,
            takes_gso: theirs.takes_gso,
            last_error: None,
        })
    }

    /// How many candidates the next datagram goes to.
    #[inline]
    pub fn widen(&mut self) -> usize {
        self.fan = self.candidates.len().min(self.fan + 1);
        self.fan
    }

    /// Forgets which address has worked, and tries them all at once.
    pub fn unsettle(&mut self) {
        if !self.first_candidates.is_empty() {
            self.candidates = self.first_candidates.to_vec();
            (self.fan, self.has_received, self.is_settled) = (self.candidates.len(), false, false);
        }
    }

    /// Notes a datagram from the peer. `proves` that the peer hears us that way too.
    pub fn on_received(&mut self, origin: SocketAddr, proves: bool) {
        let plain = match origin.ip().to_canonical() {
            ip @ IpAddr::V4(_) => SocketAddr::new(ip, origin.port()),
            IpAddr::V6(_) => origin,
        };
        if self.is_settled {
            return;
        } else if proves || !self.has_received {
            self.candidates.clear();
            self.last_error = None;
        }
        if self.candidates.len() < MAX_ADDRESSES && !self.candidates.contains(&plain) {
            self.candidates.push(plain);
        }
        self.candidates.shrink_to_fit();
        (self.fan, self.has_received, self.is_settled) = (self.candidates.len(), true, proves);
    }

    #[inline]
    pub fn settled(&self) -> Option<SocketAddr> {
        self.is_settled.then(|| self.candidates[0])
    }

    pub fn limit(&self) -> Option<usize> {
        self.is_settled.then(|| route_to(self.candidates[0]).map_or(usize::MAX, |(_, limit)| limit))
    }

    pub fn describe(&self) -> String {
        let describe = |to: &SocketAddr| match route_to(*to) {
            Ok((from, limit)) => format!("from {from} to {to}, up to {limit} bytes"),
            Err(error) => format!("to {to}: {error}"),
        };
        let routes = self.candidates.iter().map(describe).collect::<Vec<_>>().join("; ");
        match (&self.last_error, self.is_settled) {
            (Some(error), _) => format!("UDP {routes}; the last error in sending was: {error}"),
            (None, false) => format!("UDP {routes}; is a firewall in the way?"),
            (None, true) => format!("UDP {routes}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_peers_address() {
        let address = |stack: &str, ips: [&str; 2]| Address {
            stack: stack.into(),
            ips: ips.map(|ip| ip.parse().unwrap()).into(),
            port: 7000,
            takes_gso: true,
        };
        let own = address("a", ["10.1.0.1", "fd00::1"]);
        let socket = Socket::open((loopback(&[]), 0).into(), 0).unwrap();
        let samples = [&own, &address("b", ["10.1.0.2", "fd00::2"])].map(crate::wire::encode);
        crate::tests::fuzz::fuzz(&samples, 1.0, |bytes| {
            let route = postcard::from_bytes(bytes).map(|it| Route::new(&socket, (&own, &[]), &it));
            matches!(route, Ok(Ok(route)) if (1..=MAX_ADDRESSES).contains(&route.candidates.len()))
        });
    }
}
