//! The machine's RDMA ports, and whether this driver can run on each.

use std::io;
use std::net::Ipv6Addr;

use ibverbs_sys as ffi;

use super::address::{Gid, GidKind, PortAddress};
use crate::config::{GID, GidChoice, PARTITION_KEY, Steering};
use crate::sys::interfaces::{Interface, interfaces};
use crate::sys::verbs::Device;
use crate::transport::net::driver::PortInfo;

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GRH_REQUIRED: u8 = 1;
/// The bit of a partition key that says full membership.
const FULL_MEMBER: u16 = 0x8000;

pub(super) struct Port {
    pub address: PortAddress,
    pub partition_index: u16,
    info: PortInfo,
}

/// Every port. A device that cannot be opened or asked stands as one port with that problem.
pub(crate) fn survey(steering: &Steering) -> Result<Vec<PortInfo>, String> {
    let devices =
        Device::open_all().map_err(|error| format!("cannot list RDMA devices: {error}"))?;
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
    let found = Device::open_all()?.into_iter().find(|(known, _)| known == name);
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
    let address = PortAddress {
        device: device.name.clone(),
        port: number,
        mtu: 128 << state.active_mtu.clamp(ffi::IBV_MTU_256, ffi::IBV_MTU_4096),
        lid: (!is_ethernet).then_some(state.lid),
        needs_grh: state.flags & GRH_REQUIRED != 0,
        gids: all_gids.iter().copied().filter(is_wanted).collect(),
    };
    let has_key = |key: u16, index| {
        device.partition_key(number, index).is_ok_and(|own| (own ^ key) & !FULL_MEMBER == 0)
    };
    let partition = steering
        .partition_key
        .map_or(Some(0), |key| (0..state.pkey_tbl_len).find(|&index| has_key(key, index)));
    let state_name = match state.state {
        ffi::ibv_port_state::IBV_PORT_ACTIVE => "active",
        ffi::ibv_port_state::IBV_PORT_INIT | ffi::ibv_port_state::IBV_PORT_ARMED => "initializing",
        _ => "down",
    };
    let problem = match () {
        () if !device.has_datagrams() => {
            Some("is an iWARP or usNIC port, which has no UD queue pairs".into())
        }
        () if state_name != "active" => Some(format!("is {state_name}")),
        () if all_gids.is_empty() => Some("has no GID".into()),
        () if address.gids.is_empty() => Some(format!("has no GID that fits {GID}")),
        () if partition.is_none() => {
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
        rate: fact(device, &format!("ports/{number}/rate")),
        firmware: fact(device, "fw_ver"),
        gid_types: all_gids.iter().map(|gid| gid.kind.to_string()).collect(),
        lid: address.lid,
        gids: all_gids.iter().map(|gid| format!("{}: {gid} ({})", gid.index, gid.kind)).collect(),
        interfaces: names,
        subnets: address.gids.iter().filter_map(|gid| subnet(gid, interfaces)).collect(),
        problem,
    };
    Port { address, partition_index: partition.unwrap_or(0), info }
}

fn fact(device: &Device, file: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("/sys/class/infiniband/{}/{file}", device.name));
    text.ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Link-local and RoCE v1 GIDs look alike on every network, so they tell nothing.
fn subnet(gid: &Gid, interfaces: &[Interface]) -> Option<String> {
    let ip = Ipv6Addr::from(gid.bytes).to_canonical();
    match gid.kind {
        GidKind::Infiniband => Some(gid.reach()),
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
