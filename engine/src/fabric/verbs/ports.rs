//! Finding a port to use.

use std::io;

use ibverbs_sys as ffi;

use super::address::{Gid, PortAddress};
use crate::config::{DEVICE, Selection};
use crate::sys::verbs::Device;

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GRH_REQUIRED: u8 = 1;

struct Port {
    address: PortAddress,
    is_active: bool,
    /// The network interfaces that its GIDs belong to.
    interfaces: Vec<String>,
}

/// The first active port that `wanted` allows, or what is wrong with each.
pub(super) fn choose(wanted: &Selection) -> Result<(Device, PortAddress), String> {
    let devices =
        Device::open_all().map_err(|error| format!("cannot list RDMA devices: {error}"))?;
    let mut passed_over = Vec::new();
    for device in devices {
        let listed = device.and_then(|device| match ports(&device) {
            Ok(ports) => Ok((device, ports)),
            Err(error) => Err(format!("{} cannot be queried: {error}", device.name)),
        });
        let Ok((device, ports)) = listed.map_err(|reason| passed_over.push(reason)) else {
            continue;
        };
        for Port { address, is_active, interfaces } in ports {
            let name = format!("{}:{}", device.name, address.port);
            let aliases = [&device.name, &name].into_iter().chain(&interfaces).map(String::as_str);
            if !wanted.allows(&aliases.collect::<Vec<_>>()) {
                passed_over.push(format!("{name} is left out by {DEVICE}"));
            } else if !is_active {
                passed_over.push(format!("{name} is not active"));
            } else if address.gids.is_empty() {
                passed_over.push(format!("{name} has no GID"));
            } else {
                return Ok((device, address));
            }
        }
    }
    if passed_over.is_empty() {
        return Err("there is no RDMA device".into());
    }
    Err(format!("there is no usable RDMA port: {}", passed_over.join(", ")))
}

fn ports(device: &Device) -> io::Result<Vec<Port>> {
    let numbers = 1..=device.limits()?.phys_port_cnt;
    let states =
        numbers.clone().map(|number| device.port(number)).collect::<io::Result<Vec<_>>>()?;
    let table = device.gids(states.iter().map(|state| state.gid_tbl_len.max(1) as usize).sum())?;
    let describe = |(number, state): (u8, ffi::ibv_port_attr)| {
        let entries = table.iter().filter(|entry| entry.port_num == u32::from(number));
        let gid = |entry| Gid::classify(Device::gid_bytes(entry), entry.gid_type, entry.gid_index);
        let is_ethernet = u32::from(state.link_layer) == ffi::IBV_LINK_LAYER_ETHERNET;
        let address = PortAddress {
            device: device.name.clone(),
            port: number,
            mtu: 128 << state.active_mtu.clamp(ffi::IBV_MTU_256, ffi::IBV_MTU_4096),
            lid: (!is_ethernet).then_some(state.lid),
            needs_grh: state.flags & GRH_REQUIRED != 0,
            gids: entries.clone().filter_map(gid).collect(),
        };
        let interfaces = entries.filter_map(|entry| interface_name(entry.ndev_ifindex)).collect();
        Port { address, is_active: state.state == ffi::ibv_port_state::IBV_PORT_ACTIVE, interfaces }
    };
    Ok(numbers.zip(states).map(describe).collect())
}

fn interface_name(index: u32) -> Option<String> {
    let (socket, _) = std::os::unix::net::UnixDatagram::pair().ok()?;
    rustix::net::netdevice::index_to_name(socket, index).ok()
}
