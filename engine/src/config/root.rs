//! The address at which processes meet.

use std::net::{IpAddr, Ipv6Addr};

use super::{Config, KEY, ROOT};
use crate::error::{Error, Result};

/// Names that stand for loopback on every host, whatever its resolver says of them.
const LOOPBACK_NAMES: [&str; 6] = [
    "localhost",
    "localhost.localdomain",
    "localhost4",
    "localhost6",
    "ip6-localhost",
    "ip6-loopback",
];

/// Where process 0, or a service, listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RootAddress {
    Tcp {
        host: String,
        port: u16,
    },
    /// `@NAME`: an abstract Unix socket, for a job of one user on one host. It needs no free port.
    Local(String),
}

impl RootAddress {
    pub fn parse(text: &str) -> Result<RootAddress> {
        RootAddress::read(text, 1).map_err(|problem| Error::setting(ROOT, problem))
    }

    pub fn read(text: &str, least_port: u16) -> Result<RootAddress, String> {
        let text = text.trim();
        if let Some(name) = text.strip_prefix('@') {
            return Ok(RootAddress::Local(name.into()));
        }
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            let port = port.trim().parse().ok().filter(|&port| port >= least_port)?;
            let root = RootAddress::tcp(host, port);
            let RootAddress::Tcp { host, .. } = &root else { return None };
            let is_name = !host.is_empty() && !host.contains([':', '/', ' ', '%']);
            (is_name || root.ip().is_some()).then_some(root)
        });
        parsed.ok_or_else(|| {
            format!("{text:?} is not HOST:PORT, such as node1:7777 or [fd00::1]:7777")
        })
    }

    /// `host` may be in brackets. Its scope names an interface, where letter case matters.
    pub fn tcp(host: &str, port: u16) -> RootAddress {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']').trim();
        let (name, scope) = host.split_at(host.find('%').unwrap_or(host.len()));
        RootAddress::Tcp { host: name.to_lowercase() + scope, port }
    }

    /// The host without any scope, unless it is a name.
    pub fn ip(&self) -> Option<IpAddr> {
        let RootAddress::Tcp { host, .. } = self else { return None };
        let ip = match host.split_once('%') {
            Some((ip, _)) => ip.parse::<Ipv6Addr>().ok()?.into(),
            None => host.parse::<IpAddr>().ok()?,
        };
        Some(ip.to_canonical())
    }

    /// Whether the host is a name for loopback, in either family.
    pub fn is_localhost(&self) -> bool {
        let RootAddress::Tcp { host, .. } = self else { return false };
        LOOPBACK_NAMES.contains(&host.trim_end_matches('.'))
    }

    /// Whether only this host can reach it.
    pub fn is_loopback(&self) -> bool {
        matches!(self, RootAddress::Local(_))
            || self.is_localhost()
            || self.ip().is_some_and(|ip| ip.is_loopback())
    }
}

impl From<std::net::SocketAddr> for RootAddress {
    fn from(address: std::net::SocketAddr) -> RootAddress {
        let text = address.to_string();
        RootAddress::tcp(text.rsplit_once(':').map_or("", |(host, _)| host), address.port())
    }
}

impl std::fmt::Display for RootAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            RootAddress::Tcp { host, port } if host.contains(':') => {
                write!(f, "[{}]:{port}", host.escape_debug())
            }
            RootAddress::Tcp { host, port } => write!(f, "{}:{port}", host.escape_debug()),
            RootAddress::Local(name) => write!(f, "@{}", name.escape_debug()),
        }
    }
}

impl Config {
    /// The root of a job that is formed by hand.
    pub(crate) fn root_by_hand(&self) -> Result<RootAddress> {
        let root = RootAddress::parse(&self.root)?;
        if self.key.0.is_empty() && !root.is_loopback() {
            let problem = "is needed unless the root is a loopback address: give every process the same secret text";
            return Err(Error::setting(KEY, problem));
        }
        Ok(root)
    }
}
