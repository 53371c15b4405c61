//! What a machine has, the plan that a process would follow on it, and what is wrong.

mod advice;
mod limits;
mod text;

use std::path::Path;

use serde::Serialize;

use crate::bootstrap::survey::Survey;
use crate::config::{Config, DEVICE, FABRIC, Parsed, read_text};
use crate::error::{Error, Result};
use crate::names::FabricKind;
use crate::sys::interfaces::{Interface, interfaces};
use crate::topology::{Machine, place, shared_subnet};
use crate::transport::net::driver::{PortInfo, xdp};
use advice::Problem;
use limits::Limits;

/// The report of `spinwire doctor`. It displays as text, and serialises as the command's JSON.
///
/// ```
/// let diagnosis = spinwire::Diagnosis::of_this_host(&spinwire::Config::from_env()?)?;
/// println!("{diagnosis}");
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// Goes up only if a field changes its meaning or goes away.
    schema: u32,
    allowed_cpus: Vec<u32>,
    physical_cores: usize,
    numa_nodes: usize,
    fabrics: Vec<FabricRow>,
    ports: Vec<PortInfo>,
    /// These two are `None` for a machine that is known only from a file.
    interfaces: Option<Vec<InterfaceRow>>,
    limits: Option<Limits>,
    cores: Vec<CoreRow>,
    problems: Vec<Problem>,
    #[serde(skip)]
    wants_xdp: bool,
}

#[derive(Debug, Serialize)]
struct FabricRow {
    name: &'static str,
    priority: u32,
    usable: bool,
    reason: String,
}

#[derive(Debug, Serialize)]
struct InterfaceRow {
    #[serde(flatten)]
    found: Interface,
    /// By the list of devices.
    is_allowed: bool,
}

impl std::ops::Deref for InterfaceRow {
    type Target = Interface;

    fn deref(&self) -> &Interface {
        &self.found
    }
}

#[derive(Debug, Serialize)]
struct CoreRow {
    cpu: Option<u32>,
    numa_node: Option<u32>,
    device: Option<String>,
    port: Option<u8>,
    reason: String,
}

impl Diagnosis {
    /// Looks at this host as a process with these settings would. It joins no job, and plans as if
    /// the process had the host to itself.
    pub fn of_this_host(config: &Config) -> Result<Diagnosis> {
        config.check_place()?;
        let settings = config.parse()?;
        let (survey, interfaces) = (Survey::of_this_host(&settings)?, interfaces());
        survey
            .check_devices(&settings, interfaces.iter().map(|interface| interface.name.clone()))?;
        let diagnosis = Diagnosis::new(
            config,
            &settings,
            survey,
            Some(interfaces),
            Some(Limits::of_this_process()),
        );
        Ok(diagnosis.advised(&crate::sys::active_rdma_ports()))
    }

    /// Plans for the machine in an XML file of hwloc's, with all its CPUs allowed and all its RDMA
    /// ports active.
    #[doc(hidden)]
    pub fn of_topology(config: &Config, file: impl AsRef<Path>) -> Result<Diagnosis> {
        let (settings, file) = (config.parse()?, file.as_ref());
        let machine = read_text(file).and_then(|xml| {
            Machine::from_xml(&xml).map_err(|problem| format!("{file:?}: {problem}"))
        });
        let survey = Survey::of_machine(machine.map_err(Error::setup)?, &settings);
        Ok(Diagnosis::new(config, &settings, survey, None, None).advised(&[]))
    }

    fn new(
        config: &Config,
        settings: &Parsed,
        survey: Survey,
        interfaces: Option<Vec<Interface>>,
        limits: Option<Limits>,
    ) -> Diagnosis {
        let demand = survey.demand(config);
        let places =
            place(&survey.machine, &[&demand], 0, shared_subnet([("", &demand)]).as_deref());
        let core = |place: crate::topology::CorePlacement| CoreRow {
            cpu: place.cpu.filter(|_| config.pin),
            numa_node: place.node.filter(|_| config.pin),
            device: place.port.as_ref().map(|port| port.device.clone()),
            port: place.port.map(|port| port.number),
            reason: if config.pin { place.reason } else { "pinning is turned off".into() },
        };
        let interface = |found: Interface| InterfaceRow {
            is_allowed: settings.devices.allows(&[&found.name]),
            found,
        };
        let distinct = |of: fn(crate::topology::Cpu) -> Option<u32>| {
            survey
                .cpus
                .iter()
                .map(|&id| of(survey.machine.cpu(id)))
                .collect::<std::collections::HashSet<_>>()
                .len()
        };
        Diagnosis {
            schema: 1,
            physical_cores: distinct(|cpu| Some(cpu.core)),
            numa_nodes: distinct(|cpu| cpu.node),
            fabrics: FabricKind::ALL
                .into_iter()
                .chain([FabricKind::Xdp])
                .map(|kind| fabric_row(kind, settings, &survey, interfaces.as_deref()))
                .collect(),
            wants_xdp: settings.fabrics.asks_for(FabricKind::Xdp.name()),
            cores: places.into_iter().map(core).collect(),
            allowed_cpus: survey.cpus,
            ports: survey.ports,
            interfaces: interfaces.map(|all| all.into_iter().map(interface).collect()),
            limits,
            problems: Vec::new(),
        }
    }

    fn advised(self, kernel_ports: &[String]) -> Diagnosis {
        Diagnosis { problems: advice::problems(&self, kernel_ports), ..self }
    }
}

fn fabric_row(
    kind: FabricKind,
    settings: &Parsed,
    survey: &Survey,
    interfaces: Option<&[Interface]>,
) -> FabricRow {
    let is_allowed =
        |interface: &Interface| interface.is_up && settings.devices.allows(&[&interface.name]);
    let status = match kind {
        FabricKind::Xdp => xdp_status(settings, interfaces, is_allowed),
        _ if !settings.fabrics.allows(&[kind.name()]) => Err(format!("{FABRIC} leaves it out")),
        FabricKind::Shm => Ok("for ranks on this host"),
        FabricKind::Verbs if survey.ports.iter().all(|port| port.problem.is_some()) => {
            Err(survey.why_no_port())
        }
        FabricKind::Verbs => Ok("for ranks on the same RDMA network"),
        FabricKind::Udp if interfaces.is_some_and(|all| !all.iter().any(is_allowed)) => {
            Err(format!("no network interface is both up and allowed by {DEVICE}"))
        }
        FabricKind::Udp
            if interfaces
                .is_some_and(|all| !all.iter().any(|i| is_allowed(i) && i.is_outward())) =>
        {
            Ok("for ranks on this host, since it has only loopback to use")
        }
        FabricKind::Udp => Ok("for any other rank"),
    };
    FabricRow {
        name: kind.name(),
        priority: kind.priority(),
        usable: status.is_ok(),
        reason: status.map_or_else(|why| why, Into::into),
    }
}

fn xdp_status(
    settings: &Parsed,
    interfaces: Option<&[Interface]>,
    is_allowed: impl Fn(&Interface) -> bool,
) -> Result<&'static str, String> {
    let obstacle = interfaces.and_then(|all| xdp::obstacle(all.iter().filter(|i| is_allowed(i))));
    match (settings.fabrics.asks_for(FabricKind::Xdp.name()), obstacle) {
        (true, None) => Ok("for UDP to other hosts, past the kernel"),
        (true, Some(obstacle)) => Err(obstacle),
        (false, None) => Err(format!("it is used only if {FABRIC} names it")),
        (false, Some(obstacle)) => Err(format!("{FABRIC} does not name it, and {obstacle}")),
    }
}
