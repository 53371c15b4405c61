//! Joining a job: two rounds of exchange, with the fabrics opened in between.
//!
//! The first round tells who runs where, which settles ranks, CPUs and the fabrics that are
//! needed. The second spreads every core's addresses, or the reason why a process has none.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::joined::Joined;
use super::site::{Opener, Site};
use super::survey::Survey;
use super::worker::start_worker;
use crate::bootstrap::job::{Carrier, Rounds};
use crate::config::{Config, Idle, MAX_RANKS, Parsed};
use crate::error::{Error, Result};
use crate::names::{FabricKind, Rank};
use crate::protocol::collective::Layout;
use crate::sys;
use crate::sys::sandbox::{self, Need};
use crate::topology::{CorePlacement, Demand, Quota, claims, shared_subnet, take_places};
use crate::transfer::Limits;
use crate::transport::net::driver;
use crate::transport::{AddressVector, WorkerAddress};

/// Joins through the program's own allgather.
pub(crate) fn join_by(config: &Config, carrier: Carrier<'_>) -> Result<Vec<Joined>> {
    let mut exchange = Rounds::over(carrier, config)?;
    let surroundings = look_around(config).inspect_err(|error| exchange.withdraw(error))?;
    meet(config, surroundings, exchange, &driver::open)
}

/// What a process says in the first round.
#[derive(Serialize, Deserialize)]
struct Process {
    machine: String,
    stack: String,
    /// Elements cross as they lie in memory.
    is_big_endian: bool,
    /// `None` if it does not use shared memory.
    shm_domain: Option<String>,
    demand: Demand,
}

fn cores<'a>(processes: impl IntoIterator<Item = &'a Process>) -> usize {
    processes.into_iter().map(|process| process.demand.cores as usize).sum()
}

pub(crate) fn join_with(config: &Config, opener: Opener<'_>) -> Result<Vec<Joined>> {
    let surroundings = look_around(config)?;
    if config.size.map_or(config.launcher.is_some(), |size| size > 1) {
        sandbox::require(Need::Meeting)?;
    }
    meet(config, surroundings, Rounds::open(config)?, opener)
}

fn look_around(config: &Config) -> Result<(Parsed, Survey)> {
    let settings = config.parse()?;
    Survey::of_this_host(&settings).map(|survey| (settings, survey))
}

/// The job's processes in this network namespace are taken to be in one container, and so to share
/// the quota.
fn quota(us: &Process, processes: &[Process]) -> Option<Quota> {
    let neighbours = || processes.iter().filter(|process| process.stack == us.stack);
    let cpus: BTreeSet<_> = neighbours().flat_map(|process| &process.demand.cpus).collect();
    Quota::of(sys::cgroup::cpu_quota()?, cores(neighbours()).min(cpus.len()), cpus.len())
}

/// With `auto`, cores under a quota sleep. Their fabrics are opened so that they can wake them.
pub(super) fn idle_under(
    quota: Option<Quota>,
    settings: &mut Parsed,
    places: &mut [CorePlacement],
) {
    if settings.idle == Idle::Auto && quota.is_some() && sandbox::require(Need::Sleep).is_ok() {
        places.iter_mut().for_each(|place| place.quota = quota);
        settings.idle = Idle::Sleep;
    }
}

pub(super) fn check_sandbox(site: &Site) -> Result<()> {
    [
        (Need::Core, true),
        (Need::Sleep, site.settings.idle == Idle::Sleep),
        (Need::Shm, site.local_peers > 0),
        (Need::LocalPeers, site.local_peers > 1),
    ]
    .into_iter()
    .filter(|&(_, is_needed)| is_needed)
    .try_for_each(|(need, _)| sandbox::require(need))
    .map_err(|error| Error::setup(format_args!("on {}, {error}", sys::host_name())))
}

fn meet(
    config: &Config,
    (mut settings, survey): (Parsed, Survey),
    mut exchange: Rounds<'_>,
    opener: Opener<'_>,
) -> Result<Vec<Joined>> {
    let pins = config.pin && sys::cpu::can_pin();
    if config.pin && !pins {
        tracing::info!(
            "cores stay unpinned, since sched_setaffinity or sched_getaffinity is refused"
        );
    }
    let taken = if pins { claims::taken(&survey.cpus) } else { Vec::new() };
    let us = Process {
        machine: sys::machine_id(),
        stack: sys::network_stack(),
        is_big_endian: cfg!(target_endian = "big"),
        shm_domain: settings.fabrics.allows(&[FabricKind::Shm.name()]).then(sys::shm_domain),
        demand: Demand { taken, ..survey.demand(config) },
    };

    let processes = exchange.round(&us)?;
    let (size, before) = (cores(&processes), &processes[..exchange.process()]);
    if size > MAX_RANKS as usize {
        return Err(Error::setup(format_args!("a job can have at most {MAX_RANKS} ranks")));
    }
    if processes.iter().any(|process| process.is_big_endian != us.is_big_endian) {
        return Err(Error::setup("the job's hosts differ in byte order"));
    }
    let is_here = |process: &&Process| process.machine == us.machine;
    let demands: Vec<_> = processes.iter().filter(is_here).map(|process| &process.demand).collect();
    let subnet =
        shared_subnet(processes.iter().map(|process| (process.machine.as_str(), &process.demand)));
    let own = before.iter().filter(is_here).count();
    let mut places = take_places(&survey.machine, &demands, own, subnet.as_deref(), pins);
    idle_under(quota(&us, &processes), &mut settings, &mut places);
    let local_peers =
        cores(processes.iter().filter(|p| p.shm_domain.is_some() && p.shm_domain == us.shm_domain));
    let key = exchange.job_key();
    let [a, b, c, d, ..] = key.digest(b"id");
    let site = Arc::new(Site {
        config: config.clone().pin(pins),
        mask: survey.cpus.as_slice().into(),
        settings,
        survey,
        local_peers,
        neighbours: cores(processes.iter().filter(|process| process.stack == us.stack)),
        remote_peers: size - local_peers.max(1),
        limits: Limits::for_peers(size as u32),
        needs_network: local_peers < size,
        is_one_stack: processes.iter().all(|process| process.stack == us.stack),
        job_id: u32::from_le_bytes([a, b, c, d]),
        socket: None,
    });

    let ranks = (cores(before) as u32..).map(Rank);
    // What is wrong on this host alone is found only now, so that the others hear of it.
    let interfaces = sys::interfaces::interfaces().into_iter().map(|interface| interface.name);
    // A loop takes some KiB less of the stack than `collect`.
    let open_all = |()| {
        let mut openings = Vec::new();
        for (rank, place) in ranks.zip(places) {
            openings.push(site.open(rank, place, opener)?);
        }
        Ok(openings)
    };
    let openings: Result<Vec<_>> = check_sandbox(&site)
        .and_then(|()| site.survey.check_devices(&site.settings, interfaces))
        .and_then(open_all);
    let workers: Result<Vec<WorkerAddress>, String> = match &openings {
        Ok(openings) => Ok(openings.iter().map(|opening| opening.address.clone()).collect()),
        Err(error @ Error::Setting { .. }) => Err(format!("on {}, {error}", sys::host_name())),
        Err(error) => Err(error.to_string()),
    };
    let everyone = exchange.round(&workers);
    let openings = openings?;
    let workers =
        everyone?.into_iter().collect::<Result<Vec<_>, _>>().map_err(Error::setup)?.concat();
    let addresses = Arc::new(AddressVector::new(workers, key));
    let world = Arc::new(Layout::of_job(&addresses));
    openings
        .into_iter()
        .map(|opening| start_worker(opening, &site, &addresses, world.clone()))
        .collect()
}
