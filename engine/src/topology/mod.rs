//! What a machine looks like, and where on it each core goes.

pub(crate) mod claims;
#[cfg(feature = "hwloc")]
mod hwloc;
mod placement;
mod taking;

use std::collections::HashMap;

pub(crate) use placement::{CorePlacement, Demand, Port, Quota, place, shared_subnet};
pub(crate) use taking::take_places;

#[derive(Clone, Copy)]
pub(crate) struct Cpu {
    /// Equal for the hyperthreads of one physical core.
    pub core: u32,
    pub node: Option<u32>,
}

/// An RDMA device.
pub(crate) struct Device {
    pub name: String,
    /// The NUMA nodes next to it. None if that is not known.
    pub nodes: Vec<u32>,
    pub ports: Vec<u8>,
}

/// The default machine is one of which nothing is known, and serves where hwloc is missing.
#[derive(Default)]
pub(crate) struct Machine {
    pub cpus: HashMap<u32, Cpu>,
    pub devices: Vec<Device>,
    /// Between NUMA nodes, on the firmware's scale where 10 is local.
    pub distances: HashMap<(u32, u32), u64>,
}

impl Machine {
    /// A CPU that is not known counts as a physical core.
    pub fn cpu(&self, id: u32) -> Cpu {
        self.cpus.get(&id).copied().unwrap_or(Cpu { core: !id, node: None })
    }

    pub fn nodes_of(&self, device: &str) -> Vec<u32> {
        self.devices
            .iter()
            .find(|known| known.name == device)
            .map_or(Vec::new(), |d| d.nodes.clone())
    }
}

#[cfg(not(feature = "hwloc"))]
impl Machine {
    /// Without hwloc, every CPU is a physical core on one NUMA node.
    pub fn discover(_with_devices: bool) -> Machine {
        let allowed = crate::sys::cpu::allowed().unwrap_or_default();
        let cpus = allowed.into_iter().map(|id| (id, Cpu { core: id, node: Some(0) })).collect();
        Machine { cpus, ..Machine::default() }
    }

    pub fn from_xml(_: &str) -> Result<Machine, String> {
        Err("spinwire was built without its `hwloc` feature".into())
    }
}
