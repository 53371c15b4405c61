//! Reading a machine with hwloc.

use std::error::Error;

use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::types::{OSDeviceType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};
use rustix::io::Errno;

use super::{Cpu, Device, Machine};
use crate::sys::float::in_default_mode;

impl Machine {
    /// This machine. Walking the PCI buses is slow, so it is done only `with_devices`.
    pub fn discover(with_devices: bool) -> Machine {
        // hwloc would try ever longer masks, without end.
        if rustix::thread::sched_getaffinity(None).is_err_and(|error| error != Errno::INVAL) {
            return Machine::default();
        }
        crate::sys::stdio::reserve();
        in_default_mode(|| load(Topology::builder(), with_devices)).unwrap_or_else(|error| {
            tracing::warn!(
                "cannot read the machine's topology, so cores are placed blindly: {error}"
            );
            Machine::default()
        })
    }

    /// The machine that `lstopo` described.
    pub fn from_xml(xml: &str) -> Result<Machine, String> {
        check_attributes(xml)?;
        let builder = Topology::builder().from_xml(xml.trim_start()).map_err(Into::into);
        let machine = builder
            .and_then(|builder| in_default_mode(|| load(builder, true)))
            .ok()
            .filter(|m| !m.cpus.is_empty());
        machine.ok_or_else(|| "hwloc cannot read it; make one with `lstopo --of xml`".into())
    }
}

/// hwloc trusts its files, and crashes on one that lacks these.
fn check_attributes(xml: &str) -> Result<(), String> {
    for tag in xml.split("<object").skip(1).filter_map(|rest| rest.split('>').next()) {
        let has = |name: &str| {
            tag.split_whitespace()
                .any(|word| word.strip_prefix(name).is_some_and(|rest| rest.starts_with('=')))
        };
        let is =
            |kinds: &[&str]| kinds.iter().any(|kind| tag.contains(&format!(" type=\"{kind}\"")));
        let needs = [
            ("type", true),
            ("cpuset", !is(&["Bridge", "PCIDev", "OSDev", "Misc"])),
            ("complete_cpuset", has("cpuset")),
            ("nodeset", is(&["NUMANode"]) || has("complete_nodeset")),
            ("complete_nodeset", has("nodeset")),
            ("os_index", is(&["PU", "NUMANode"])),
        ];
        if let Some((name, _)) =
            needs.into_iter().find(|&(name, is_needed)| is_needed && !has(name))
        {
            return Err(format!(
                "an object lacks its {name}; make the file anew with `lstopo --of xml`"
            ));
        }
    }
    Ok(())
}

/// CPUs outside this process's cgroup are kept, so that all processes of a host see the same.
fn load(builder: TopologyBuilder, with_devices: bool) -> Result<Machine, Box<dyn Error>> {
    let devices = if with_devices { TypeFilter::KeepImportant } else { TypeFilter::KeepNone };
    let topology = builder
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        .with_io_type_filter(devices)?
        .build()?;
    let nodes: Vec<_> = topology.objects_with_type(ObjectType::NUMANode).collect();
    // Memory without CPUs of its own comes later in the list, and is never anyone's nearest.
    let node_of = |cpu: usize| {
        nodes
            .iter()
            .find(|node| node.cpuset().is_some_and(|set| set.is_set(cpu)))
            .and_then(|node| id(node))
    };
    let cpu = |thread: &TopologyObject| {
        let core = thread.ancestors().find(|above| above.object_type() == ObjectType::Core);
        let first =
            core.and_then(|core| core.cpuset()?.first_set()).map(|cpu| usize::from(cpu) as u32);
        Some((id(thread)?, Cpu { core: first.or(id(thread))?, node: node_of(thread.os_index()?) }))
    };
    let mut machine = Machine {
        cpus: topology.objects_with_type(ObjectType::PU).filter_map(cpu).collect(),
        ..Machine::default()
    };
    machine.devices = topology.os_devices().filter_map(|object| device(object, &machine)).collect();
    for matrix in topology.distances(Some(DistancesKind::MEANS_LATENCY)).unwrap_or_default() {
        for ((from, to), distance) in matrix.object_distances() {
            let node = |end: Option<&TopologyObject>| {
                id(end.filter(|end| end.object_type() == ObjectType::NUMANode)?)
            };
            machine.distances.extend(node(from).zip(node(to)).map(|pair| (pair, distance)));
        }
    }
    Ok(machine)
}

fn id(object: &TopologyObject) -> Option<u32> {
    object.os_index()?.try_into().ok()
}

fn device(object: &TopologyObject, machine: &Machine) -> Option<Device> {
    let Some(ObjectAttributes::OSDevice(attributes)) = object.attributes() else { return None };
    if attributes.device_type() != OSDeviceType::OpenFabrics {
        return None;
    }
    let nodes_where = |test: &dyn Fn(u32) -> bool| {
        let cpus = machine.cpus.iter().filter(|(id, _)| test(**id));
        Vec::from_iter(
            cpus.filter_map(|(_, cpu)| cpu.node).collect::<std::collections::BTreeSet<_>>(),
        )
    };
    let near = object.first_non_io_ancestor()?.cpuset()?;
    let mut nodes = nodes_where(&|cpu| near.is_set(cpu as usize));
    // hwloc hangs a device of unknown place on the whole machine.
    if nodes.len() > 1 && nodes == nodes_where(&|_| true) {
        nodes.clear();
    }
    let mut ports: Vec<_> =
        (1..=16).filter(|port| object.info(&format!("Port{port}State")).is_some()).collect();
    if ports.is_empty() {
        ports.push(1);
    }
    Some(Device { name: object.name()?.to_string_lossy().into_owned(), nodes, ports })
}
