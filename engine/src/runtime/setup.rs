//! Joining a job: two rounds of exchange, with the fabrics opened in between.
//!
//! The first round tells who runs where, which settles ranks, CPUs and the fabrics that are
//! needed. The second spreads every core's addresses, or the reason why a process has none.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::core::Core;
use super::driver::Driver;
use super::engine::Engine;
use super::waiting::Idling;
use crate::config::{Config, DEVICE, FABRIC, MAX_RANKS, Selection};
use crate::connect::{Card, Directory, Local, Network, Offer, Peers, ShmAddress, Table};
use crate::counters::Counters;
use crate::error::{During, Error, Result};
use crate::fabric::{self, Opened, Wishes};
use crate::housekeeping::{Housekeeper, Owner, Signals, Watch, share};
use crate::job::Exchange;
use crate::job::placement::{Demand, place};
use crate::message::{Limits, Messages};
use crate::names::{FabricKind, Rank};
use crate::sys::{self, cpu::Pinned};
use crate::time::nanos;

/// A core that has joined its job and waits for a thread. Until then, it is a busy peer.
pub struct Seat {
    pub(super) housekeeper: Housekeeper,
    pub(super) owner: Owner<Driver>,
    pub(super) identity: Identity,
}

/// What never changes about a core.
pub(super) struct Identity {
    pub rank: Rank,
    pub cpu: Option<u32>,
    pub idling: Idling,
    pub peer_timeout: Duration,
    pub directory: Arc<Directory>,
    pub counters: Counters,
}

impl Seat {
    /// The rank that the core has.
    pub fn rank(&self) -> Rank {
        self.identity.rank
    }

    /// Opens the core on this thread, and pins the thread until the core is dropped.
    pub fn open(self) -> Result<Core> {
        Core::take(self)
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seat").field("rank", &self.rank()).finish_non_exhaustive()
    }
}

/// Joins the job, for a program that has its own threads. Returns this process's cores in order of
/// rank, each to be sent to a thread and opened there.
///
/// ```
/// use spinwire::{Config, Rank};
///
/// let seats = spinwire::join(Config::default().cores(2))?;
/// let threads: Vec<_> = seats
///     .into_iter()
///     .map(|seat| std::thread::spawn(|| seat.open().map(|core| core.rank())))
///     .collect();
/// assert_eq!(threads.into_iter().last().unwrap().join().unwrap()?, Rank(1));
/// # Ok::<(), spinwire::Error>(())
/// ```
pub fn join(config: Config) -> Result<Vec<Seat>> {
    join_with(&config, &fabric::open_network)
}

/// What a process says in the first round.
#[derive(Serialize, Deserialize)]
struct Process {
    machine: String,
    /// `None` if it does not use shared memory.
    neighbourhood: Option<String>,
    cpus: Vec<u32>,
    cores: u32,
}

/// What follows from the first round.
struct Plan {
    first_rank: u32,
    /// A CPU for each core, unless there are too few.
    cpus: Option<Vec<u32>>,
    /// The cores that shared memory reaches, this process's included.
    neighbours: usize,
    needs_network: bool,
}

impl Plan {
    fn new(processes: &[Process], own: usize) -> Result<Plan> {
        let cores = |of: &[Process]| of.iter().map(|process| process.cores as usize).sum::<usize>();
        if cores(processes) > MAX_RANKS as usize {
            return Err(Error::setup(format_args!("a job can have at most {MAX_RANKS} ranks")));
        }
        let us = &processes[own];
        let on_machine = |process: &&Process| process.machine == us.machine;
        let demands = processes.iter().filter(on_machine);
        let demands: Vec<_> = demands.map(|p| Demand { cpus: &p.cpus, cores: p.cores }).collect();
        let is_near =
            |p: &&Process| p.neighbourhood.is_some() && p.neighbourhood == us.neighbourhood;
        let neighbours = processes.iter().filter(is_near).map(|p| p.cores as usize).sum();
        Ok(Plan {
            first_rank: cores(&processes[..own]) as u32,
            cpus: place(&demands, processes[..own].iter().filter(on_machine).count()),
            neighbours,
            needs_network: neighbours < cores(processes),
        })
    }
}

/// A core's open fabrics, before it knows of anyone else's.
struct Opening {
    rank: Rank,
    cpu: Option<u32>,
    card: Card,
    local: Option<Local>,
    network: Option<Network>,
    counters: Counters,
}

/// What the cores of a process have in common while they are set up.
struct Site<'a> {
    config: &'a Config,
    fabrics: Selection,
    neighbourhood: Option<String>,
    mask: Arc<[u32]>,
    plan: Plan,
    job_id: u32,
    open_network: &'a dyn Fn(&Wishes<'_>) -> Opened,
}

pub(crate) fn join_with(
    config: &Config,
    open_network: &dyn Fn(&Wishes<'_>) -> Opened,
) -> Result<Vec<Seat>> {
    config.check()?;
    let fabrics = config.fabric_selection()?;
    let neighbourhood = fabrics.allows(&[FabricKind::Shm.name()]).then(sys::neighbourhood);
    let cpus = sys::cpu::allowed().during("read this thread's CPU mask")?;
    let own = Process { machine: sys::machine_id(), neighbourhood, cpus, cores: config.cores };

    let mut exchange = Exchange::open(config)?;
    let plan = Plan::new(&exchange.round(&own)?, config.process as usize)?;
    let key = exchange.job_key();
    let [a, b, c, d, ..] = key.digest(b"id");
    let (mask, job_id) = (own.cpus.into(), u32::from_le_bytes([a, b, c, d]));
    let site = Site {
        config,
        fabrics,
        neighbourhood: own.neighbourhood,
        mask,
        plan,
        job_id,
        open_network,
    };

    let openings: Result<Vec<_>> = (0..config.cores).map(|core| site.open(core)).collect();
    let cards: Result<Vec<Card>, String> = match &openings {
        Ok(openings) => Ok(openings.iter().map(|opening| opening.card.clone()).collect()),
        Err(error) => Err(error.to_string()),
    };
    let everyone = exchange.round(&cards);
    let openings = openings?;
    let cards =
        everyone?.into_iter().collect::<Result<Vec<_>, _>>().map_err(Error::setup)?.concat();
    let directory = Arc::new(Directory { cards, key });
    openings.into_iter().map(|opening| site.seat(opening, &directory)).collect()
}

impl Site<'_> {
    fn open(&self, core: u32) -> Result<Opening> {
        let (rank, host) = (Rank(self.plan.first_rank + core), sys::host_name());
        let cpu =
            self.plan.cpus.as_ref().filter(|_| self.config.pin).map(|cpus| cpus[core as usize]);
        let counters = Counters::new();
        let failed = |error| Error::setup(format_args!("rank {rank} on {host}: {error}"));
        // Memory comes from the NUMA node of the CPU that first touches it.
        let _pinned = cpu.map(Pinned::to).transpose().during("pin a core").map_err(failed)?;
        let (shm, local) = split(self.open_shm(&counters).map_err(failed)?);
        let (verbs, network) = split(self.open_verbs(&counters).map_err(failed)?);
        let card = Card { host: host.as_str().into(), shm, verbs };
        Ok(Opening { rank, cpu, card, local, network, counters })
    }

    fn open_shm(&self, counters: &Counters) -> Result<Offer<(ShmAddress, Local)>> {
        let Some(neighbourhood) = self.neighbourhood.clone() else {
            return Ok(Err(format!("{FABRIC} leaves it out")));
        };
        let socket = format!("spinwire-{:032x}", u128::from_le_bytes(sys::random()?));
        let local = Local::listen(&socket, self.plan.neighbours, counters)
            .during("set up shared memory")?;
        Ok(Ok((ShmAddress { neighbourhood, socket }, local)))
    }

    fn open_verbs(&self, counters: &Counters) -> Result<Offer<(Vec<u8>, Network)>> {
        if !self.fabrics.allows(&[FabricKind::Verbs.name()]) {
            return Ok(Err(format!("{FABRIC} leaves it out")));
        } else if !self.plan.needs_network {
            return Ok(Err("shared memory reaches every rank".into()));
        }
        let devices = &Selection::parse(DEVICE, &self.config.devices)?;
        let (cores, job_id) = (self.config.cores as usize, self.job_id);
        let wishes = Wishes { devices, cores, job_id, cpus: &self.mask, counters };
        let is_required =
            self.fabrics.insists() || devices.insists() || self.neighbourhood.is_none();
        let fabric = match (self.open_network)(&wishes).map_err(Error::setup)? {
            Ok(fabric) => fabric,
            Err(reason) if is_required => return Err(reason).during("use verbs"),
            Err(reason) => return Ok(Err(reason)),
        };
        let (address, incarnation) = (fabric.address(), u64::from_le_bytes(sys::random()?));
        let network = Network::new(fabric, incarnation, nanos(self.config.peer_timeout), counters);
        Ok(Ok((address, network.during("reserve memory for datagrams")?)))
    }

    fn seat(&self, opening: Opening, directory: &Arc<Directory>) -> Result<Seat> {
        let Opening { rank, cpu, local, network, counters, .. } = opening;
        let peer_timeout = self.config.peer_timeout;
        let peers =
            Peers { table: Table::new(rank, directory.clone(), counters.clone()), local, network };
        let watch = Watch::new(peers.events()).during("watch for events")?;
        let messages = Messages::new(Limits::for_job(directory.size()), &counters);
        let engine = Engine::new(peers, messages, nanos(peer_timeout));
        let signals = Arc::new(Signals::default());
        let (owner, borrower) = share(Driver::new(engine, signals.clone(), counters.clone()));
        let housekeeper =
            Housekeeper::start((borrower, Driver::stand_in), watch, signals, self.mask.clone())
                .during("start a housekeeping thread")?;
        let idling = if self.plan.cpus.is_some() { Idling::Spin } else { Idling::Yield };
        tracing::info!("rank {rank} of {} has joined, on CPU {cpu:?}", directory.size());
        let identity =
            Identity { rank, cpu, idling, peer_timeout, directory: directory.clone(), counters };
        Ok(Seat { housekeeper, owner, identity })
    }
}

fn split<A, B>(offer: Offer<(A, B)>) -> (Offer<A>, Option<B>) {
    match offer {
        Ok((address, fabric)) => (Ok(address), Some(fabric)),
        Err(reason) => (Err(reason), None),
    }
}
