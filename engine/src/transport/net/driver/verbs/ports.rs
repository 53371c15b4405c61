//! The machine's RDMA ports, and whether this driver can run on each.

use std::io;
use std::net::Ipv6Addr;

use ibverbs_sys as ffi;

use super::address::{DEFAULT_PARTITION, FULL_MEMBER, Gid, GidKind, PortAddress};
use crate::config::{GID, GidChoice, PARTITION_KEY, Steering};
use crate::sys::interfaces::{Interface, interfaces};
use crate::sys::verbs::Device;
use crate::transport::net::driver::PortInfo;

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GRH_REQUIRED: u8 = 1;
/// The PCI vendor of the Elastic Fabric Adapter.
const AMAZON: u32 = 0x1d0f;

pub(super) struct Port {
    pub address: PortAddress,
    pub partition_index: u16,
    info: PortInfo,
}

/// Every port. A device that cannot be opened or asked stands as one port with that problem.
pub(crate) fn survey(steering: &Steering) -> Result<Vec<PortInfo>, String> {
    let devices = Device::open_where(|_| true)
        .map_err(|error| format!("cannot list RDMA devices: {error}"))?;
    let describe = |(name, device): (String, io::Result<Device>)| match device
        .and_then(|device| ports(&device, steering))
    {
        Ok(ports) => ports.into_iter().map(|port| port.info).collect(),
        Err(error) => {
            let problem = Some(format!("cannot be opened: {error}"));
            vec![PortInfo {
                device: name,
                port: 1,
                state: "unknown",
                problem,
                ..PortInfo::default()
            }]
        }
    };
    Ok(devices.into_iter().flat_map(describe).collect())
}

/// Opens a port that [`survey`] found usable.
pub(super) fn open(name: &str, number: u8, steering: &Steering) -> io::Result<(Device, Port)> {
    let found = Device::open_where(|known| known == name)?.pop();
    let device = found.ok_or(io::ErrorKind::NotFound)?.1?;
    let port = ports(&device, steering)?.into_iter().find(|port| port.address.port == number);
    Ok((device, port.ok_or(io::ErrorKind::NotFound)?))
}

fn ports(device: &Device, steering: &Steering) -> io::Result<Vec<Port>> {
    let numbers = 1..=device.limits()?.phys_port_cnt;
    let states =
        numbers.clone().map(|number| device.port(number)).collect::<io::Result<Vec<_>>>()?;
    let table = device.gids(states.iter().map(|state| state.gid_tbl_len.max(1) as usize).sum())?;
    let interfaces = interfaces();
    let describe = |(number, state)| {
        let entries: Vec<_> =
            table.iter().filter(|entry| entry.port_num == u32::from(number)).collect();
        port(device, (number, &state), &entries, &interfaces, steering)
    };
    Ok(numbers.zip(states).map(describe).collect())
}

fn port(
    device: &Device,
    (number, state): (u8, &ffi::ibv_port_attr),
    entries: &[&ffi::ibv_gid_entry],
    interfaces: &[Interface],
    steering: &Steering,
) -> Port {
    let gid = |entry: &&ffi::ibv_gid_entry| {
        Gid::classify(Device::gid_bytes(entry), entry.gid_type, entry.gid_index)
    };
    let all_gids: Vec<_> = entries.iter().filter_map(gid).collect();
    let is_wanted = |gid: &Gid| match steering.gid {
        Some(GidChoice::Index(index)) => u32::from(gid.index) == index,
        Some(GidChoice::Address(address)) => gid.bytes == address.octets(),
        None => true,
    };
    let is_ethernet = u32::from(state.link_layer) == ffi::IBV_LINK_LAYER_ETHERNET;
    let keys = (0..state.pkey_tbl_len).map_while(|index| device.partition_key(number, index).ok());
    let partition = choose_partition(keys, steering.partition_key);
    let address = PortAddress {
        device: device.name.clone(),
        port: number,
        mtu: 128 << state.active_mtu.clamp(ffi::IBV_MTU_256, ffi::IBV_MTU_4096),
        lid: (!is_ethernet).then_some(state.lid),
        needs_grh: state.flags & GRH_REQUIRED != 0,
        partition_key: partition.map_or(DEFAULT_PARTITION, |(_, key)| key),
        traffic_class: fact(device, &format!("tc/{number}/traffic_class"))
            .and_then(|text| global_class(&text))
            .unwrap_or(0),
        gids: all_gids.iter().copied().filter(is_wanted).collect(),
    };
    let state_name = match state.state {
        ffi::ibv_port_state::IBV_PORT_ACTIVE => "active",
        ffi::ibv_port_state::IBV_PORT_INIT | ffi::ibv_port_state::IBV_PORT_ARMED => "initializing",
        _ => "down",
    };
    let problem = match () {
        () if device.limits().is_ok_and(|limits| limits.vendor_id == AMAZON) => {
            Some("is an AWS EFA port, which has its own transport in place of InfiniBand's".into())
        }
        () if !device.has_datagrams() => {
            Some("is an iWARP or usNIC port, which has no UD queue pairs".into())
        }
        () if state_name != "active" => Some(format!("is {state_name}")),
        () if all_gids.is_empty() => Some("has no GID".into()),
        () if address.gids.is_empty() => Some(format!("has no GID that fits {GID}")),
        () if partition.is_none() && steering.partition_key.is_some() => {
            Some(format!("is not in the partition that {PARTITION_KEY} names"))
        }
        () => None,
    };
    let mut names: Vec<_> =
        entries.iter().filter_map(|entry| interface_name(entry.ndev_ifindex)).collect();
    names.dedup();
    let info = PortInfo {
        device: device.name.clone(),
        port: number,
        state: state_name,
        link_layer: if is_ethernet { "Ethernet" } else { "InfiniBand" },
        mtu: address.mtu,
        megabits: megabits(state),
        partition_key: (!is_ethernet).then_some(address.partition_key),
        rate: fact(device, &format!("ports/{number}/rate")),
        firmware: fact(device, "fw_ver"),
        gid_types: all_gids.iter().map(|gid| gid.kind.to_string()).collect(),
        lid: address.lid,
        gids: all_gids.iter().map(|gid| format!("{}: {gid} ({})", gid.index, gid.kind)).collect(),
        interfaces: names,
        subnets: address
            .gids
            .iter()
            .filter_map(|gid| subnet((&address, state.sm_lid), gid, interfaces))
            .collect(),
        problem,
    };
    Port { address, partition_index: partition.map_or(0, |(index, _)| index), info }
}

/// The index and the key of the first partition that is wanted and has the port as a full member, or else
/// as a limited one. Two limited members cannot talk.
fn choose_partition(keys: impl Iterator<Item = u16>, wanted: Option<u16>) -> Option<(u16, u16)> {
    let is_wanted = |&(_, key): &(u16, u16)| {
        key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0)
    };
    let mut limited = None;
    for (index, key) in (0..).zip(keys).filter(is_wanted) {
        if key & FULL_MEMBER != 0 {
            return Some((index, key));
        }
        limited.get_or_insert((index, key));
    }
    limited
}

/// The port's nominal rate, or 0 if it does not say.
fn megabits(state: &ffi::ibv_port_attr) -> u32 {
    // By the number of the bit that is set: from SDR to XDR, and then the widths.
    const LANE: [u32; 9] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    let of = |table: &[u32], bits: u32| {
        bits.checked_ilog2().and_then(|at| table.get(at as usize).copied())
    };
    let lane = of(&LANE, state.active_speed_ex.max(state.active_speed.into()));
    lane.zip(of(&LANES, state.active_width.into())).map_or(0, |(lane, lanes)| lane * lanes)
}

/// What an administrator has set for all of a port's traffic, in the words of NVIDIA's driver.
fn global_class(text: &str) -> Option<u8> {
    text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}

fn fact(device: &Device, file: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("/sys/class/infiniband/{}/{file}", device.name));
    text.ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Link-local and RoCE v1 GIDs look alike on every network, so they tell nothing. Most InfiniBand fabrics
/// have the same prefix too, but their subnet managers' LIDs may differ.
fn subnet(
    (port, manager): (&PortAddress, u16),
    gid: &Gid,
    interfaces: &[Interface],
) -> Option<String> {
    let ip = Ipv6Addr::from(gid.bytes).to_canonical();
    match gid.kind {
        GidKind::Infiniband => Some(format!("{} of manager {manager}", port.reach(gid))),
        GidKind::RoceV2Ipv4 | GidKind::RoceV2Ipv6 => {
            interfaces.iter().find(|i| i.address == ip).map(Interface::subnet)
        }
        GidKind::RoceV2LinkLocal | GidKind::RoceV1 => None,
    }
}

fn interface_name(index: u32) -> Option<String> {
    let (socket, _) = std::os::unix::net::UnixDatagram::pair().ok()?;
    rustix::net::netdevice::index_to_name(socket, index).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_membership_comes_first_and_empty_entries_never() {
        let choose = |keys: &[u16], wanted| choose_partition(keys.iter().copied(), wanted);
        assert_eq!(choose(&[0x7fff, 0x8000, 0x8012, 0xffff], None), Some((2, 0x8012)));
        assert_eq!(choose(&[0, 0x7fff, 0x12], None), Some((1, 0x7fff)));
        assert_eq!(choose(&[0xffff, 0x12, 0x8012], Some(0x12)), Some((2, 0x8012)));
        assert_eq!(choose(&[0xffff], Some(0x12)), None);
    }

    #[test]
    fn the_rate_is_the_lanes_times_their_speed() {
        let rate = |(active_width, active_speed, active_speed_ex)| {
            megabits(&ffi::ibv_port_attr {
                active_width,
                active_speed,
                active_speed_ex,
                ..Default::default()
            })
        };
        let ports = [(1, 32, 0), (16, 64, 0), (2, 64, 0), (2, 128, 256), (0, 0, 0)];
        assert_eq!(ports.map(rate), [25_000, 100_000, 200_000, 800_000, 0]);
    }

    #[test]
    fn only_the_global_traffic_class_counts() {
        let texts =
            ["Global tclass=106\ndst_ip=10.0.0.1/32,tclass=8", "dst_ip=10.0.0.1/32,tclass=8"];
        assert_eq!(texts.map(global_class), [Some(106), None]);
    }
}
