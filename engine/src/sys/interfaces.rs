//! The host's network interfaces and their addresses.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;

use if_addrs::IfAddr;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub prefix: u8,
    pub mtu: Option<u32>,
    /// In Mbit/s.
    #[serde(rename = "mbit_per_s")]
    pub speed: Option<u32>,
    pub is_up: bool,
    /// Bridges for containers and virtual machines lead nowhere more often than not.
    pub is_bridge: bool,
}

impl Interface {
    fn network_bits(&self, address: IpAddr) -> u128 {
        let (bits, width) = match address {
            IpAddr::V4(ip) => (ip.to_bits().into(), 32_u32),
            IpAddr::V6(ip) => (ip.to_bits(), 128),
        };
        bits & u128::MAX.checked_shl(width.saturating_sub(self.prefix.into())).unwrap_or(0)
    }

    pub fn is_on_subnet(&self, other: IpAddr) -> bool {
        other.is_ipv4() == self.address.is_ipv4()
            && self.network_bits(other) == self.network_bits(self.address)
    }

    /// Such as `10.1.0.0/16`.
    #[cfg(feature = "verbs")]
    pub fn subnet(&self) -> String {
        let bits = self.network_bits(self.address);
        let network: IpAddr = match self.address {
            IpAddr::V4(_) => std::net::Ipv4Addr::from_bits(bits as u32).into(),
            IpAddr::V6(_) => std::net::Ipv6Addr::from_bits(bits).into(),
        };
        format!("{network}/{}", self.prefix)
    }

    /// Whether another host could send to it.
    pub fn is_outward(&self) -> bool {
        self.is_up && !self.address.is_loopback()
    }
}

/// One entry for each address, fast ones first and bridges last. Link-local IPv6 addresses are left
/// out, since they mean nothing without the other host's interface.
pub(crate) fn try_interfaces() -> Result<Vec<Interface>, String> {
    super::stdio::reserve();
    let found = if_addrs::get_if_addrs()
        .map_err(|error| format!("cannot list network interfaces: {error}"))?;
    let fact = |name: &str, fact| {
        std::fs::read_to_string(format!("/sys/class/net/{name}/{fact}")).ok()?.trim().parse().ok()
    };
    let describe = |found: if_addrs::Interface| Interface {
        address: found.ip(),
        prefix: match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        mtu: fact(&found.name, "mtu"),
        speed: fact(&found.name, "speed"),
        is_up: found.is_oper_up(),
        is_bridge: std::fs::exists(format!("/sys/class/net/{}/bridge", found.name))
            .unwrap_or(false),
        name: found.name,
    };
    let mut all: Vec<_> = found.into_iter().map(describe).collect();
    all.retain(
        |interface| !matches!(interface.address, IpAddr::V6(ip) if ip.is_unicast_link_local()),
    );
    Ok(best_first(all))
}

/// For callers that can do without any.
pub(crate) fn interfaces() -> Vec<Interface> {
    try_interfaces().inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()
}

/// Lists of addresses get cut short, so no one interface may fill the front of one.
fn best_first(all: Vec<Interface>) -> Vec<Interface> {
    let mut seen = HashMap::<String, u32>::new();
    let mut ranked: Vec<_> = all
        .into_iter()
        .map(|i| (*seen.entry(i.name.clone()).and_modify(|n| *n += 1).or_default(), i))
        .collect();
    ranked.sort_by_key(|(nth, i)| {
        let is_lone = i.prefix == if i.address.is_ipv4() { 32 } else { 128 };
        (i.is_bridge, is_lone, *nth, Reverse((i.speed, i.mtu)), i.address.is_ipv6())
    });
    ranked.into_iter().map(|(_, interface)| interface).collect()
}

/// Those of a peer's addresses that are worth trying from here, likeliest first: one on a subnet of
/// ours before others, and otherwise in the peer's order. One that this host has too, as a
/// container bridge does, would lead back here.
pub(crate) fn likeliest(own: &[Interface], theirs: &[IpAddr]) -> Vec<IpAddr> {
    let mut addresses: Vec<_> =
        theirs.iter().copied().filter(|&ip| own.iter().all(|i| i.address != ip)).collect();
    addresses.sort_by_key(|&ip| match own.iter().find(|interface| interface.is_on_subnet(ip)) {
        Some(interface) if interface.is_up && !interface.is_bridge => 0,
        None => 1,
        Some(_) => 2,
    });
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_subnet_comes_first_and_a_bridge_last_or_never() {
        let interface = |address: &str, prefix, is_bridge| Interface {
            name: String::new(),
            address: address.parse().unwrap(),
            prefix,
            mtu: None,
            speed: None,
            is_up: true,
            is_bridge,
        };
        let own = [
            interface("10.1.0.1", 24, false),
            interface("172.17.0.1", 16, true),
            interface("fd00::1", 64, false),
        ];
        let ips =
            |text: &str| text.split(' ').map(|ip| ip.parse().unwrap()).collect::<Vec<IpAddr>>();
        let theirs = ips("172.17.0.1 172.17.0.9 10.1.1.2 10.1.0.2 fd00::2");
        assert_eq!(likeliest(&own, &theirs), ips("10.1.0.2 fd00::2 10.1.1.2 172.17.0.9"));
    }
}
