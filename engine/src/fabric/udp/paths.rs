//! Which of a peer's addresses reaches it.
//!
//! Until a greeting has come from the peer, each hello goes to one more of its addresses than the
//! last. From then on, datagrams go to where that greeting came from.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::net::SocketAddrAny;
use serde::{Deserialize, Serialize};

use crate::sys::interfaces::{Interface, likeliest};
use crate::sys::udp::{Socket, route_to};

/// The most addresses that a core gives out, and so that a hello goes to.
pub(super) const MAX_ADDRESSES: usize = 16;

/// What a core tells its peers.
#[derive(Serialize, Deserialize)]
pub(super) struct Address {
    /// Equal for cores that share a loopback interface.
    pub stack: String,
    pub ips: Vec<IpAddr>,
    pub port: u16,
}

pub(super) struct Route {
    pub candidates: Vec<(SocketAddr, SocketAddrAny)>,
    /// How many of the candidates a datagram goes to.
    pub fan: usize,
    is_settled: bool,
    pub last_error: Option<io::Error>,
}

impl Route {
    pub fn new(
        socket: &Socket,
        (own, interfaces): (&Address, &[Interface]),
        theirs: &Address,
    ) -> Result<Route, String> {
        let mut ips = match theirs.stack == own.stack {
            true => vec![Ipv4Addr::LOCALHOST.into()],
            false => likeliest(interfaces, &theirs.ips),
        };
        ips.retain(|ip| socket.is_dual || ip.is_ipv4());
        ips.truncate(MAX_ADDRESSES);
        if ips.is_empty() {
            return Err(format!("this host has all of its addresses too: {:?}", theirs.ips));
        }
        let candidate = |ip| {
            (SocketAddr::new(ip, theirs.port), socket.target(SocketAddr::new(ip, theirs.port)))
        };
        Ok(Route {
            candidates: ips.into_iter().map(candidate).collect(),
            fan: 0,
            is_settled: false,
            last_error: None,
        })
    }

    /// How many candidates the next datagram goes to.
    #[inline]
    pub fn widen(&mut self) -> usize {
        self.fan = self.candidates.len().min(self.fan + 1);
        self.fan
    }

    pub fn settle(&mut self, socket: &Socket, origin: SocketAddr) {
        if !std::mem::replace(&mut self.is_settled, true) {
            let plain = match origin.ip().to_canonical() {
                ip @ IpAddr::V4(_) => SocketAddr::new(ip, origin.port()),
                IpAddr::V6(_) => origin,
            };
            self.candidates = vec![(plain, socket.target(plain))];
            self.last_error = None;
        }
    }

    pub fn limit(&self) -> Option<usize> {
        route_to(self.candidates[0].0).ok().map(|(_, limit)| limit)
    }

    pub fn describe(&self) -> String {
        let way = |(to, _): &(SocketAddr, _)| match route_to(*to) {
            Ok((from, limit)) => format!("from {from} to {to}, up to {limit} bytes"),
            Err(error) => format!("to {to}: {error}"),
        };
        let ways = self.candidates.iter().map(way).collect::<Vec<_>>().join("; ");
        match (&self.last_error, self.is_settled) {
            (Some(error), _) => format!("UDP {ways}; the last error in sending was: {error}"),
            (None, false) => format!("UDP {ways}; is a firewall in the way?"),
            (None, true) => format!("UDP {ways}"),
        }
    }
}
