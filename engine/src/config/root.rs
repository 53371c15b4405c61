//! The address at which processes meet.

use std::net::IpAddr;

use super::{Config, KEY, ROOT};
use crate::error::{Error, Result};

/// Where process 0, or a service, listens.
#[derive(Debug, PartialEq, Eq)]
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
            let host = host.trim().trim_start_matches('[').trim_end_matches(']').to_lowercase();
            let is_host = host.parse::<IpAddr>().is_ok() || !host.contains([':', '/', ' ']);
            let port = port.trim().parse().ok().filter(|&port| port >= least_port)?;
            (is_host && !host.is_empty()).then_some(RootAddress::Tcp { host, port })
        });
        parsed.ok_or_else(|| format!("{text:?} is not HOST:PORT, such as node1:7777"))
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
