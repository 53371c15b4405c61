//! The host's network interfaces and their addresses.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use if_addrs::IfAddr;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Interface {
    pub name: String,
    /// The scope of a link-local address.
    #[serde(skip)]
    pub index: u32,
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

/// Whether it is an IPv6 address that is good on one link only, and so needs a scope.
pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// One entry for each address, fast ones first and bridges last. Every interface has a link-local
/// IPv6 address, so those are listed only if the host has no other way out.
pub(crate) fn try_interfaces() -> Result<Vec<Interface>, String> {
    super::stdio::reserve();
    let found = if_addrs::get_if_addrs()
        .map_err(|error| format!("cannot list network interfaces: {error}"))?;
    let fact = |name: &str, fact| {
        std::fs::read_to_string(format!("/sys/class/net/{name}/{fact}")).ok()?.trim().parse().ok()
    };
    let describe = |found: if_addrs::Interface| Interface {
        index: found.index.unwrap_or(0),
        address: found.ip(),
        prefix: match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        mtu: fact(&found.name, "mtu"),
        speed: fact(&found.name, "speed"),
        is_up: found.is_oper_up()
            || super::netlink::has_carrier(device(&found.name)).unwrap_or(false),
        is_bridge: std::fs::exists(format!("/sys/class/net/{}/bridge", found.name))
            .unwrap_or(false),
        name: found.name,
    };
    let (link_local, routable): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|found| is_link_local(found.ip()));
    let mut all: Vec<_> = routable.into_iter().map(describe).collect();
    if !all.iter().any(|interface| interface.is_outward() && !interface.is_bridge) {
        all.extend(link_local.into_iter().map(describe));
    }
    Ok(best_first(all))
}

/// An IPv4 address may have a label, such as `eth0:1`, in place of its interface's name.
fn device(label: &str) -> &str {
    label.split(':').next().unwrap_or(label)
}

/// The address by which this host reaches itself. It may lack 127.0.0.1, ::1 or both.
pub(crate) fn loopback(own: &[Interface]) -> IpAddr {
    let usable = own.iter().filter(|i| i.is_up && !is_link_local(i.address)).map(|i| i.address);
    let best = usable.min_by_key(|ip| (!ip.is_loopback(), ip.is_ipv6(), *ip));
    best.unwrap_or(Ipv4Addr::LOCALHOST.into())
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
        let is_last_resort = (i.is_bridge, is_link_local(i.address), is_lone);
        (is_last_resort, *nth, Reverse((i.speed, i.mtu)), i.address.is_ipv6())
    });
    ranked.into_iter().map(|(_, interface)| interface).collect()
}

/// Those of a peer's addresses that are worth trying from here, likeliest first: one on a subnet of
/// ours before others, and otherwise in the peer's order. One that this host has too, as a
/// container bridge does, would lead back here. A link-local one is tried on each link.
pub(crate) fn likeliest(own: &[Interface], theirs: &[IpAddr], port: u16) -> Vec<SocketAddr> {
    let mut addresses: Vec<_> =
        theirs.iter().copied().filter(|&ip| own.iter().all(|i| i.address != ip)).collect();
    addresses.sort_by_key(|&ip| match own.iter().find(|interface| interface.is_on_subnet(ip)) {
        Some(interface) if interface.is_up && !interface.is_bridge => 0,
        None => 1,
        Some(_) => 2,
    });
    let links = || own.iter().filter(|i| i.is_up && is_link_local(i.address));
    let with_port = |ip| match ip {
        IpAddr::V6(v6) if is_link_local(ip) => {
            links().map(|link| SocketAddrV6::new(v6, port, 0, link.index).into()).collect()
        }
        _ => vec![SocketAddr::new(ip, port)],
    };
    addresses.into_iter().flat_map(with_port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(address: &str, prefix: u8, is_bridge: bool) -> Interface {
        Interface {
            name: String::new(),
            index: 7,
            address: address.parse().unwrap(),
            prefix,
            mtu: None,
            speed: None,
            is_up: true,
            is_bridge,
        }
    }

    fn to_try(own: &[Interface], theirs: &str) -> String {
        let theirs = Vec::from_iter(theirs.split(' ').map(|ip| ip.parse().unwrap()));
        Vec::from_iter(likeliest(own, &theirs, 9).iter().map(ToString::to_string)).join(" ")
    }

    #[test]
    fn a_shared_subnet_comes_first_and_a_bridge_last_or_never() {
        let own = [
            interface("10.1.0.1", 24, false),
            interface("172.17.0.1", 16, true),
            interface("fd00::1", 64, false),
        ];
        assert_eq!(
            to_try(&own, "172.17.0.1 172.17.0.9 10.1.1.2 10.1.0.2 fd00::2 fe80::2"),
            "10.1.0.2:9 [fd00::2]:9 10.1.1.2:9 172.17.0.9:9"
        );
    }

    #[test]
    fn a_link_local_address_gets_this_hosts_scope() {
        assert_eq!(to_try(&[interface("fe80::1", 64, false)], "fe80::2"), "[fe80::2%7]:9");
    }

    #[test]
    fn loopback_is_whichever_address_the_host_has() {
        let own = ["10.1.0.1", "::1", "127.0.0.1"].map(|address| interface(address, 8, false));
        for count in 1..=own.len() {
            assert_eq!(loopback(&own[..count]), own[count - 1].address);
        }
    }
}
