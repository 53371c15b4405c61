//! Opening the fabrics of a process's cores: between the two rounds of joining, or later for peers
//! outside the job.

use std::sync::{Arc, Once};

use super::survey::Survey;
use crate::config::{Config, Encrypt, FABRIC, FAULTS, Idle, Parsed};
use crate::counters::Counters;
use crate::error::{During, Error, Result};
use crate::memory::registration::cache_for;
use crate::names::{FabricKind, Rank};
use crate::progress::monitor::Window;
use crate::sys::{self, cpu::Pinned};
use crate::time::nanos;
use crate::topology::CorePlacement;
use crate::transfer::Limits;
use crate::transport::net::driver::{
    Chance, Driver, Faulty, OpenParameters, Opened, Role, rc_queue_pairs_within, udp,
};
use crate::transport::{AddressOrReason, Net, Shm, TransportAddress, WorkerAddress};

pub(crate) type Opener<'a> = &'a dyn Fn(FabricKind, &OpenParameters<'_>) -> Opened;

/// What the cores of a process need to open their fabrics.
pub(crate) struct Site {
    pub config: Config,
    pub settings: Parsed,
    pub survey: Survey,
    pub mask: Arc<[u32]>,
    /// The cores that shared memory reaches, this process's included.
    pub local_peers: usize,
    /// The cores that a network may come to reach.
    pub remote_peers: usize,
    /// The job's cores in this network namespace, which share `SPINWIRE_PORTS`.
    pub neighbours: usize,
    pub limits: Limits,
    pub needs_network: bool,
    /// Whether every process is in this network namespace.
    pub is_one_stack: bool,
    pub job_id: u32,
    /// The name of its one core's Unix socket, if that is not to be random.
    pub socket: Option<String>,
}

/// A core's open fabrics, before it knows of anyone else's.
pub(crate) struct Opening {
    pub rank: Rank,
    pub place: CorePlacement,
    pub address: WorkerAddress,
    pub local: Option<Shm>,
    pub nets: Vec<Net>,
    pub counters: Counters,
}

impl Site {
    pub fn open(&self, rank: Rank, place: CorePlacement, opener: Opener<'_>) -> Result<Opening> {
        let host = sys::host_name();
        let address = WorkerAddress {
            host: host.as_str().into(),
            is_oversubscribed: place.is_oversubscribed,
            first_window: self.limits.first_window as u32,
            transport_addresses: FabricKind::ALL
                .map(|_| Err(format!("{FABRIC} leaves it out").into())),
        };
        let mut opening = Opening {
            rank,
            place,
            address,
            local: None,
            nets: Vec::new(),
            counters: Window::counters(),
        };
        self.open_fabrics(&mut opening, opener)
            .map_err(|error| Error::setup(format_args!("rank {rank} on {host}: {error}")))?;
        Ok(opening)
    }

    fn open_fabrics(&self, opening: &mut Opening, opener: Opener<'_>) -> Result<()> {
        // What a device's worker allocates comes from the NUMA node of the CPU that asks.
        let _pinned = opening
            .place
            .cpu
            .filter(|_| self.config.pin)
            .map(Pinned::to)
            .transpose()
            .during("pin a core")?;
        let mut unsupported = Vec::new();
        for fabric in FabricKind::ALL
            .into_iter()
            .filter(|fabric| self.settings.fabrics.allows(&[fabric.name()]))
        {
            let address_or_reason = match fabric {
                FabricKind::Shm => self.open_shm(opening)?,
                _ if self.needs_network => {
                    let is_udp = fabric == FabricKind::Udp;
                    match is_udp.then(|| udp::obstacle(&self.settings.devices)).flatten() {
                        Some(reason) => Err(reason.into()),
                        None => self.open_network(fabric, opening, opener, self.is_one_stack)?,
                    }
                }
                _ => Err("shared memory reaches every rank".into()),
            };
            unsupported.extend(
                address_or_reason
                    .as_ref()
                    .err()
                    .map(|reason| format!("cannot use {fabric}: {reason}")),
            );
            opening.address.transport_addresses[fabric as usize] = address_or_reason;
        }
        // Fabrics were allowed and are needed, and none of them runs here.
        if self.needs_network && opening.nets.is_empty() && !unsupported.is_empty() {
            return Err(Error::setup(unsupported.join("; ")));
        }
        Ok(())
    }

    pub fn node(&self, place: &CorePlacement) -> Option<u32> {
        place.node.filter(|_| self.config.pin)
    }

    fn open_shm(&self, opening: &mut Opening) -> Result<AddressOrReason> {
        let socket = self.socket.clone().unwrap_or(format!("spinwire-{}", sys::token()?));
        let local = Shm::listen(
            &socket,
            self.local_peers,
            self.node(&opening.place),
            self.settings.idle == Idle::Sleep,
            &opening.counters,
        );
        opening.local.insert(local.during("set up shared memory")?).copies_once =
            self.config.single_copy;
        Ok(Ok(TransportAddress::new(vec![sys::shm_domain()], socket.into_bytes())))
    }

    /// With `is_one_stack`, loopback is enough.
    pub fn open_network(
        &self,
        kind: FabricKind,
        opening: &mut Opening,
        opener: Opener<'_>,
        is_one_stack: bool,
    ) -> Result<AddressOrReason> {
        let (counters, node) = (&opening.counters, self.node(&opening.place));
        let port = opening.place.port.as_ref().map(|port| (port.device.as_str(), port.number));
        // Without registrations, there is nothing for RDMA to move. And what it moves is not sealed.
        let is_sealed = self.settings.encrypt == Encrypt::Always;
        let may_register = self.config.registration_limit.0 != Some(0) && !is_sealed;
        let wanted = if may_register { self.config.rc_queue_pairs as usize } else { 0 };
        let cores = self.config.cores as usize;
        let rc_queue_pairs = rc_queue_pairs_within(sys::limits::hard_lock_limit(), cores, wanted);
        let parameters = OpenParameters {
            port: port.ok_or_else(|| self.survey.why_no_port()),
            devices: &self.settings.devices,
            steering: &self.settings.steering,
            max_datagram: self.config.mtu.0.unwrap_or(usize::MAX),
            rc_queue_pairs,
            role: Role::Main {
                peers: self.remote_peers,
                has_spare_port: opening.place.spare_port.is_some(),
            },
            node,
            is_one_stack,
            wants_xdp: self.settings.fabrics.asks_for(FabricKind::Xdp.name()),
            cores,
            job_id: self.job_id,
            cpus: &self.mask,
            counters,
        };
        let fabric = match opener(kind, &parameters).map_err(Error::setup)? {
            Ok(fabric) => self.with_faults(fabric, opening),
            Err(reason) => return Ok(Err(reason.into())),
        };
        let (incarnation, timeout) =
            (u64::from_le_bytes(sys::random()?), nanos(self.config.peer_timeout));
        let cache = fabric
            .registrar()
            .filter(|_| !is_sealed)
            .map(|device| cache_for(&self.config, device, counters))
            .transpose()?;
        let mut network = Net::new(fabric, cache, incarnation, timeout, node, counters)
            .during("reserve memory for datagrams")?;
        network.use_rdma(rc_queue_pairs, node).during("reserve memory for RDMA")?;

        network.encrypt = self.settings.encrypt;
        let wants_verbs = self.settings.fabrics.allows(&[FabricKind::Verbs.name()]);
        network.is_fallback =
            kind == FabricKind::Udp && wants_verbs && !sys::active_rdma_ports().is_empty();
        if kind == FabricKind::Verbs {
            self.open_spares(&mut network, opening, opener, parameters)
                .during("watch spare ports")?;
        }
        let address = network.address();
        opening.nets.push(network);
        Ok(Ok(address))
    }

    /// Opens what a port's links can move to, as far as that works: another port, and UDP.
    fn open_spares(
        &self,
        network: &mut Net,
        opening: &Opening,
        opener: Opener<'_>,
        main: OpenParameters<'_>,
    ) -> std::io::Result<()> {
        let port =
            opening.place.spare_port.as_ref().map(|port| (port.device.as_str(), port.number));
        let allows_udp = self.settings.fabrics.allows(&[FabricKind::Udp.name()])
            && udp::obstacle(&self.settings.devices).is_none()
            // It must not take the port that another core needs for its own socket.
            && self.settings.steering.ports.range().is_none_or(|ports| ports.len() >= 2 * self.neighbours);
        let parameters = OpenParameters {
            port: port.ok_or_else(String::new),
            max_datagram: network.properties.max_datagram,
            rc_queue_pairs: 0,
            role: Role::Spare,
            wants_xdp: false,
            ..main
        };
        for kind in
            port.map(|_| FabricKind::Verbs).into_iter().chain(allows_udp.then_some(FabricKind::Udp))
        {
            match opener(kind, &parameters).and_then(|opened| opened) {
                Ok(driver) => network.add_spare(self.with_faults(driver, opening))?,
                Err(reason) => {
                    tracing::info!("rank {} has no spare on {kind}: {reason}", opening.rank)
                }
            }
        }
        Ok(())
    }

    fn with_faults(&self, driver: Box<dyn Driver>, opening: &Opening) -> Box<dyn Driver> {
        let Some(rates) = self.settings.faults else { return driver };
        static WARNED: Once = Once::new();
        WARNED.call_once(|| tracing::warn!("{FAULTS} is set: injecting {:?}", self.config.faults));
        Faulty::around(driver, Chance::new(rates, opening.rank.0, &opening.counters))
    }
}
