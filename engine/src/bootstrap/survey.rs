//! What this process has to work with, under its settings.

use crate::config::{Config, DEVICE, FABRIC, Parsed, nearest};
use crate::error::{During, Error, Result};
use crate::memory::room_for;
use crate::names::FabricKind;
use crate::sys;
use crate::sys::sandbox::{self, Need};
use crate::topology::{Demand, Machine, Port};
use crate::transport::net::driver::{self, PortInfo};

pub(crate) struct Survey {
    pub machine: Machine,
    pub cpus: Vec<u32>,
    pub ports: Vec<PortInfo>,
    /// Why no port at all can be listed.
    pub no_verbs: Option<String>,
}

impl Survey {
    pub fn of_this_host(settings: &Parsed) -> Result<Survey> {
        room_for(0).during("look at this host")?;
        sandbox::require(Need::Process)?;
        let (ports, no_verbs) = match driver::rdma_ports(&settings.steering) {
            Ok(ports) => (ports, None),
            Err(reason) => (Vec::new(), Some(reason)),
        };
        let cpus = sys::cpu::allowed().during("read this thread's CPU mask")?;
        let machine = Machine::discover(!ports.is_empty());
        let mut survey = Survey { machine, cpus, ports, no_verbs }.under(settings);
        driver::tell_apart(&mut survey.ports, &settings.steering);
        Ok(survey)
    }

    /// Takes all of the machine's CPUs as allowed, and its ports as active.
    pub fn of_machine(machine: Machine, settings: &Parsed) -> Survey {
        let mut cpus: Vec<_> = machine.cpus.keys().copied().collect();
        cpus.sort_unstable();
        let numbered =
            machine.devices.iter().flat_map(|d| d.ports.iter().map(|&port| (d.name.clone(), port)));
        let ports = numbered
            .map(|(device, port)| PortInfo { device, port, state: "active", ..PortInfo::default() })
            .collect();
        Survey { machine, cpus, ports, no_verbs: None }.under(settings)
    }

    fn under(mut self, settings: &Parsed) -> Survey {
        for port in &mut self.ports {
            let names = port.names();
            if !settings.fabrics.allows(&[FabricKind::Verbs.name()]) {
                port.problem = Some(format!("is left out by {FABRIC}"));
            } else if !settings
                .devices
                .allows(&names.iter().map(String::as_str).collect::<Vec<_>>())
            {
                port.problem = Some(format!("is left out by {DEVICE}"));
            }
        }
        self
    }

    /// A list may serve hosts that differ, so it is wrong only if it names nothing that is here.
    pub fn check_devices(
        &self,
        settings: &Parsed,
        interfaces: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let mut valid: Vec<_> =
            self.ports.iter().flat_map(PortInfo::names).chain(interfaces).collect();
        valid.sort_unstable();
        valid.dedup();
        if !settings.devices.insists() || valid.iter().any(|name| settings.devices.allows(&[name]))
        {
            for name in settings
                .devices
                .names()
                .filter(|name| !valid.iter().any(|v| v.eq_ignore_ascii_case(name)))
            {
                if let Some(meant) = nearest(name, valid.iter().map(String::as_str)) {
                    tracing::warn!("{DEVICE}: there is no {name:?} here (did you mean {meant}?)");
                }
            }
            return Ok(());
        }
        let guess = settings
            .devices
            .names()
            .find_map(|name| nearest(name, valid.iter().map(String::as_str)));
        let guess = guess.map(|name| format!(" (did you mean {name}?)")).unwrap_or_default();
        let cause = self.no_verbs.iter().filter(|why| why.contains("libibverbs"));
        let cause = String::from_iter(cause.map(|why| format!("; {why}")));
        Err(Error::setting(
            DEVICE,
            format!("names nothing that is here{guess}; choose from {}{cause}", valid.join(", ")),
        ))
    }

    /// As if the process had the host to itself.
    pub fn demand(&self, config: &Config) -> Demand {
        let port = |info: &PortInfo| Port {
            device: info.device.clone(),
            number: info.port,
            nodes: self.machine.nodes_of(&info.device),
            megabits: info.megabits,
            subnets: info.subnets.clone(),
            problem: info.problem.clone(),
        };
        Demand {
            cpus: self.cpus.clone(),
            taken: Vec::new(),
            nodes: self.cpus.iter().filter_map(|&cpu| self.machine.cpu(cpu).node).collect(),
            cores: config.cores,
            ports: self.ports.iter().map(port).collect(),
        }
    }

    /// Why a core has no port.
    pub fn why_no_port(&self) -> String {
        let problems = self
            .ports
            .iter()
            .filter_map(|port| Some(format!("{} {}", port.name(), port.problem.as_ref()?)));
        match (&self.no_verbs, problems.collect::<Vec<_>>()) {
            (Some(reason), _) => reason.clone(),
            (None, problems) if problems.is_empty() => "there is no RDMA device".into(),
            (None, problems) => format!("there is no usable RDMA port: {}", problems.join(", ")),
        }
    }
}
