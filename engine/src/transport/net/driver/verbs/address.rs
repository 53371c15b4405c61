//! A port's address, and the routes from one to another.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use ibverbs_sys as ffi;
use serde::{Deserialize, Serialize};

use crate::config::{End, Steering};

/// Zero would stop RoCE v2 at the first router. This is Linux's default for IP.
const HOP_LIMIT: u8 = 64;
/// The bit of a partition key that says full membership.
pub(super) const FULL_MEMBER: u16 = 0x8000;
pub(super) const DEFAULT_PARTITION: u16 = 0xffff;

/// What a GID is good for, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum GidKind {
    Infiniband,
    RoceV2Ipv4,
    RoceV2Ipv6,
    RoceV2LinkLocal,
    RoceV1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Gid {
    pub bytes: [u8; 16],
    pub kind: GidKind,
    /// Its place in its own port's table, which says nothing about any other port.
    pub index: u8,
}

impl Gid {
    /// `None` for a hole in the table, or an entry that an address handle cannot name.
    pub fn classify(bytes: [u8; 16], gid_type: u32, index: u32) -> Option<Gid> {
        let ip = Ipv6Addr::from(bytes);
        let kind = match gid_type {
            // An unused entry may keep its subnet prefix.
            _ if bytes[8..] == [0; 8] => return None,
            ffi::IBV_GID_TYPE_IB => GidKind::Infiniband,
            ffi::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            ffi::IBV_GID_TYPE_ROCE_V2 if ip.to_ipv4_mapped().is_some() => GidKind::RoceV2Ipv4,
            ffi::IBV_GID_TYPE_ROCE_V2 if ip.is_unicast_link_local() => GidKind::RoceV2LinkLocal,
            ffi::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2Ipv6,
            _ => return None,
        };
        Some(Gid { bytes, kind, index: index.try_into().ok()? })
    }

    fn common_prefix(&self, other: &Gid) -> u32 {
        (u128::from_be_bytes(self.bytes) ^ u128::from_be_bytes(other.bytes)).leading_zeros()
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            GidKind::Infiniband => "InfiniBand",
            GidKind::RoceV2Ipv4 => "RoCE v2 IPv4",
            GidKind::RoceV2Ipv6 => "RoCE v2 IPv6",
            GidKind::RoceV2LinkLocal => "RoCE v2 link-local",
            GidKind::RoceV1 => "RoCE v1",
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Ipv6Addr::from(self.bytes).to_canonical())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PortAddress {
    pub device: String,
    pub port: u8,
    pub mtu: u32,
    /// The base LID on InfiniBand, and `None` on Ethernet.
    pub lid: Option<u16>,
    /// Some virtual InfiniBand ports are reached only with a global route header.
    pub needs_grh: bool,
    pub partition_key: u16,
    /// What the port itself is set to send with.
    #[serde(skip)]
    pub traffic_class: u8,
    pub gids: Vec<Gid>,
}

/// What a core tells its peers.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Address {
    pub port: PortAddress,
    pub queue_pair: u32,
    pub q_key: u32,
}

impl Address {
    pub fn decode(bytes: &[u8]) -> Result<Address, String> {
        postcard::from_bytes(bytes).map_err(|why| format!("its verbs address is malformed: {why}"))
    }
}

/// The prefixes that a short address leaves out of a GID: IPv4's, the link-local one, and none.
const PREFIXES: [&[u8]; 3] =
    [&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff], &[0xfe, 0x80, 0, 0, 0, 0, 0, 0], &[]];
const KINDS: [GidKind; 5] = [
    GidKind::Infiniband,
    GidKind::RoceV2Ipv4,
    GidKind::RoceV2Ipv6,
    GidKind::RoceV2LinkLocal,
    GidKind::RoceV1,
];

/// An address with only its best GID, in 9 to 25 bytes: the queue pair, the kind with the MTU, the GID's
/// index, on InfiniBand the LID and the partition key, and the rest of the GID.
pub(crate) fn shorten(address: &[u8]) -> Option<Vec<u8>> {
    let Address { port, queue_pair, .. } = Address::decode(address).ok()?;
    let gid = port.gids.iter().min_by_key(|gid| gid.kind)?;
    let bits = gid.kind as u8 | (port.mtu.ilog2() as u8 - 8) << 3 | u8::from(port.needs_grh) << 6;
    let mut short = [&queue_pair.to_le_bytes()[..3], &[bits, gid.index]].concat();
    short.extend(
        port.lid.into_iter().flat_map(|lid| [lid, port.partition_key]).flat_map(u16::to_le_bytes),
    );
    short.extend(PREFIXES.into_iter().find_map(|prefix| gid.bytes.strip_prefix(prefix))?);
    Some(short)
}

/// The reach and the address from that.
pub(crate) fn expand(short: &[u8], job_id: u32) -> Option<(Vec<String>, Vec<u8>)> {
    let (&[a, b, c, bits, index], mut rest) = short.split_first_chunk()?;
    let kind = *KINDS.get(usize::from(bits & 7))?;
    let mut word = || Some(u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?));
    let (lid, partition_key) = if kind == GidKind::Infiniband {
        (Some(word()?), word()?)
    } else {
        (None, DEFAULT_PARTITION)
    };
    let bytes = PREFIXES.into_iter().find_map(|prefix| [prefix, rest].concat().try_into().ok())?;
    let port = PortAddress {
        device: "a port".into(),
        port: 1,
        mtu: 256 << (bits >> 3 & 7),
        lid,
        needs_grh: bits >> 6 & 1 == 1,
        partition_key,
        traffic_class: 0,
        gids: vec![Gid { bytes, kind, index }],
    };
    let (reach, queue_pair) = (port.reach(&port.gids[0]), u32::from_le_bytes([a, b, c, 0]));
    Some((vec![reach], crate::wire::encode(&Address { port, queue_pair, q_key: q_key(job_id) })))
}

/// With it, the device itself drops other jobs' datagrams. The top bit is for privileged use.
pub(super) fn q_key(job_id: u32) -> u32 {
    job_id >> 1
}

/// One way from a port to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub from: Gid,
    pub to: Gid,
    port: u8,
    lid: u16,
    is_global: bool,
    service_level: u8,
    traffic_class: u8,
}

impl Route {
    /// The path bits are zero, and the rate is the port's.
    pub fn attributes(&self) -> ffi::ibv_ah_attr {
        let mut attributes = ffi::ibv_ah_attr {
            dlid: self.lid,
            sl: self.service_level,
            port_num: self.port,
            ..Default::default()
        };
        if self.is_global {
            attributes.is_global = 1;
            attributes.grh.dgid = ffi::ibv_gid { raw: self.to.bytes };
            attributes.grh.sgid_index = self.from.index;
            attributes.grh.hop_limit = HOP_LIMIT;
            attributes.grh.traffic_class = self.traffic_class;
        }
        attributes
    }
}

impl PortAddress {
    /// Equal for two ports that may be able to reach each other by such GIDs.
    pub fn reach(&self, gid: &Gid) -> String {
        let prefix = Ipv6Addr::from_bits(u128::from_be_bytes(gid.bytes) >> 64 << 64);
        match (gid.kind, self.partition_key | FULL_MEMBER) {
            (GidKind::Infiniband, DEFAULT_PARTITION) => format!("InfiniBand {prefix}/64"),
            (GidKind::Infiniband, key) => format!("InfiniBand {prefix}/64 in partition {key:#06x}"),
            (kind, _) => kind.to_string(),
        }
    }

    /// The routes to `other`, best first: by kind of GID, and then by how much of the two addresses
    /// is the same, which puts a shared subnet ahead.
    pub fn routes_to(
        &self,
        other: &PortAddress,
        steering: &Steering,
    ) -> Result<Vec<Route>, String> {
        let refuse = |cause: &str| Err(format!("{cause} (from {self} to {other})"));
        if self.lid.is_some() != other.lid.is_some() {
            return refuse("one port is InfiniBand and the other Ethernet");
        } else if (self.partition_key ^ other.partition_key) & !FULL_MEMBER != 0 {
            return refuse("the ports are in different partitions");
        } else if (self.partition_key | other.partition_key) & FULL_MEMBER == 0 {
            return refuse("both ports are limited members of their partition, which cannot talk");
        }
        let lid = other.lid.unwrap_or(0);
        let is_global = self.lid.is_none() || self.needs_grh || other.needs_grh;
        let service_level = steering.service_level(&self.ends(), &other.ends());
        let traffic_class = steering.traffic_class.unwrap_or(self.traffic_class);
        let pairs = self.gids.iter().flat_map(|from| other.gids.iter().map(move |to| (from, to)));
        let mut routes: Vec<_> = pairs
            .filter(|(from, to)| from.kind == to.kind)
            // A LID means something only within one subnet prefix.
            .filter(|(from, to)| from.kind != GidKind::Infiniband || from.common_prefix(to) >= 64)
            .map(|(&from, &to)| Route {
                from,
                to,
                port: self.port,
                lid,
                is_global,
                service_level,
                traffic_class,
            })
            .collect();
        routes.sort_by_key(|route| (route.from.kind, Reverse(route.from.common_prefix(&route.to))));
        // A handle for version 1 is always made, reachable or not, so it would hide why the better
        // routes failed, and keep them from being tried again.
        if routes.first().is_some_and(|best| best.from.kind < GidKind::RoceV2LinkLocal) {
            routes.retain(|route| route.from.kind != GidKind::RoceV1);
        }
        match (routes.is_empty(), self.lid) {
            (false, _) => Ok(routes),
            (true, Some(_)) => refuse("the ports are on different InfiniBand subnets"),
            (true, None) => refuse("the ports have no kind of GID in common"),
        }
    }

    /// What a file of service levels may name this port.
    fn ends(&self) -> Vec<End> {
        self.lid
            .map(End::Lid)
            .into_iter()
            .chain(self.gids.iter().map(|gid| End::Gid(gid.bytes.into())))
            .collect()
    }

    pub fn describe_with(&self, gid: Option<&Gid>) -> String {
        let lid = self.lid.map(|lid| format!(", LID {lid}")).unwrap_or_default();
        let gid = gid.map(|gid| format!(", GID {gid}")).unwrap_or_default();
        let key = Some(self.partition_key).filter(|&key| key != DEFAULT_PARTITION);
        let key = key.map(|key| format!(", partition key {key:#06x}")).unwrap_or_default();
        format!("{}:{}{lid}{gid}{key}, MTU {}", self.device, self.port, self.mtu)
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe_with(self.gids.iter().min_by_key(|gid| gid.kind)))
    }
}

#[cfg(test)]
mod tests {
    use ffi::{IBV_GID_TYPE_IB as IB, IBV_GID_TYPE_ROCE_V1 as V1, IBV_GID_TYPE_ROCE_V2 as V2};

    use super::*;
    use crate::sys::verbs::Device;

    fn port(lid: Option<u16>, table: &[(u32, u32, &str)]) -> PortAddress {
        let gid = |&(index, kind, text): &(u32, u32, &str)| {
            Gid::classify(text.parse::<Ipv6Addr>().unwrap().octets(), kind, index)
        };
        let gids = table.iter().filter_map(gid).collect();
        PortAddress {
            device: "mlx5_0".into(),
            port: 2,
            mtu: 4096,
            lid,
            needs_grh: false,
            partition_key: DEFAULT_PARTITION,
            traffic_class: 0,
            gids,
        }
    }

    impl PortAddress {
        fn routes(&self, other: &PortAddress) -> Result<Vec<Route>, String> {
            self.routes_to(other, &Steering::default())
        }
    }

    #[test]
    fn service_level_and_traffic_class_follow_the_settings() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}7 9 5\r\n").unwrap();
        let config = crate::Config::default().service_level(2).traffic_class(104);
        let steering =
            config.service_level_file(file.path().to_str().unwrap()).parse().unwrap().steering;
        let here = PortAddress { needs_grh: true, ..port(Some(7), &[(0, IB, "fe80::1")]) };
        let to = |lid| {
            here.routes_to(&port(Some(lid), &[(0, IB, "fe80::2")]), &steering).unwrap()[0]
                .attributes()
        };
        assert_eq!((to(9).sl, to(10).sl, to(9).grh.traffic_class), (5, 2, 104));
    }

    #[test]
    fn the_ports_own_traffic_class_is_the_default() {
        let here = PortAddress { traffic_class: 106, ..port(None, &[(0, V2, "2001:db8::1")]) };
        let class = |config: crate::Config| {
            here.routes_to(&here, &config.parse().unwrap().steering).unwrap()[0].traffic_class
        };
        assert_eq!(
            [crate::Config::default(), crate::Config::default().traffic_class(0)].map(class),
            [106, 0]
        );
    }

    #[test]
    fn one_end_must_be_a_full_member_of_the_same_partition() {
        let member =
            |partition_key| PortAddress { partition_key, ..port(Some(7), &[(0, IB, "fe80::1")]) };
        assert!(member(0x12).routes(&member(0x8012)).is_ok());
        let why = |keys: [u16; 2]| member(keys[0]).routes(&member(keys[1])).unwrap_err();
        assert!(why([0x12, 0x12]).starts_with("both ports are limited members"));
        assert!(why([0x8012, 0xffff]).contains(
            "different partitions (from mlx5_0:2, LID 7, GID fe80::1, partition key 0x8012"
        ));
    }

    fn destination(attributes: &ffi::ibv_ah_attr) -> String {
        let entry = ffi::ibv_gid_entry { gid: attributes.grh.dgid, ..Default::default() };
        Ipv6Addr::from(Device::gid_bytes(&entry)).to_string()
    }

    #[test]
    fn infiniband_addresses_by_lid_without_a_global_header() {
        let here = port(Some(7), &[(0, IB, "fe80::1")]);
        let there = port(Some(0x1234), &[(0, IB, "fe80::2")]);
        let to = here.routes(&there).unwrap()[0].attributes();
        assert_eq!((to.dlid, to.is_global, to.port_num), (0x1234, 0, 2));
        assert_eq!((to.sl, to.src_path_bits, to.static_rate), (0, 0, 0));
    }

    #[test]
    fn an_infiniband_port_that_needs_a_global_header_gets_one_from_either_side() {
        let here = port(Some(7), &[(0, IB, "fe80::1"), (1, IB, "fe80::")]);
        let there = port(Some(9), &[(0, IB, "fe80::2"), (1, IB, "fe80::")]);
        let there = PortAddress { needs_grh: true, ..there };
        let to = here.routes(&there).unwrap()[0].attributes();
        assert_eq!((to.dlid, to.is_global, destination(&to).as_str()), (9, 1, "fe80::2"));
        assert_eq!(there.routes(&here).unwrap()[0].attributes().is_global, 1);
    }

    #[test]
    fn ports_that_cannot_meet_are_refused_with_both_ends() {
        let here = port(Some(7), &[(0, IB, "fe80::1")]);
        assert_eq!(
            here.routes(&port(Some(7), &[(0, IB, "fec0:0:0:1::2")])).unwrap_err(),
            "the ports are on different InfiniBand subnets (from mlx5_0:2, LID 7, GID fe80::1, \
             MTU 4096 to mlx5_0:2, LID 7, GID fec0:0:0:1::2, MTU 4096)"
        );
        let (v1, v2) = (port(None, &[(0, V1, "fe80::2")]), port(None, &[(0, V2, "fe80::3")]));
        assert!(here.routes(&v2).unwrap_err().starts_with("one port is InfiniBand"));
        assert!(v1.routes(&v2).unwrap_err().starts_with("the ports have no kind of GID"));
    }

    #[test]
    fn roce_chooses_the_gid_by_content_whatever_its_index() {
        let here = port(
            None,
            &[
                (0, V1, "fe80::1"),
                (1, V2, "fe80::1"),
                (2, V2, "::"),
                (3, V2, "2001:db8::1"),
                (4, V2, "::ffff:192.168.7.1"),
                (9, V2, "::ffff:10.1.0.1"),
            ],
        );
        let there = port(
            None,
            &[
                (0, V2, "::ffff:10.1.0.2"),
                (5, V1, "fe80::2"),
                (6, V2, "fe80::2"),
                (7, V2, "2001:db8::2"),
            ],
        );
        let routes = here.routes(&there).unwrap();
        assert_eq!(routes.iter().map(|route| route.from.index).collect::<Vec<_>>(), [9, 4, 3, 1]);
        let to = routes[0].attributes();
        assert_eq!((to.is_global, to.grh.sgid_index, to.grh.hop_limit), (1, 9, 64));
        assert_eq!(destination(&to), "::ffff:10.1.0.2");
    }

    #[test]
    fn a_short_address_leads_the_same_way() {
        for (lid, kind, text, len) in [
            (Some(9), IB, "fe80::2", 17),
            (Some(9), IB, "fec0::2", 25),
            (None, V2, "::ffff:10.1.0.2", 9),
            (None, V2, "2001:db8::2", 21),
        ] {
            let port = port(lid, &[(3, kind, text)]);
            let short = shorten(&crate::wire::encode(&Address {
                port: port.clone(),
                queue_pair: 0xab_cdef,
                q_key: 2,
            }))
            .unwrap();
            let back = Address::decode(&expand(&short, 4).unwrap().1).unwrap();
            assert_eq!(
                (short.len(), back.queue_pair, back.q_key, back.port.mtu),
                (len, 0xab_cdef, 2, 4096)
            );
            assert_eq!(port.routes(&back.port), port.routes(&port));
        }
    }

    #[test]
    fn fuzz_a_peers_port() {
        let here = port(None, &[(0, V2, "::ffff:10.1.0.2"), (5, V1, "fe80::2")]);
        crate::tests::fuzz::fuzz(&[crate::wire::encode(&here)], 1.0, |bytes| {
            postcard::from_bytes(bytes).is_ok_and(|there| {
                here.routes(&there).is_ok_and(|routes| routes[0].attributes().port_num == here.port)
            })
        });
    }
}
