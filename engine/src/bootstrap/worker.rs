//! Putting a worker together from its open fabrics, and starting its progress thread.

use std::sync::Arc;
use std::task::Waker;

use super::joined::{Identity, Joined};
use super::site::{Opening, Site};
use crate::config::Idle;
use crate::counters::Counters;
use crate::error::{During, Result};
use crate::names::Rank;
use crate::progress::engine::{Engine, Protocols};
use crate::progress::monitor::Window;
use crate::progress::sleeping::WaitSet;
use crate::progress::thread::{ProgressThread, Signals, share};
use crate::progress::waiting::Idling;
use crate::progress::worker::Worker;
use crate::protocol::collective::{Collectives, Layout};
use crate::protocol::rma::Rma;
use crate::protocol::rpc::Calls;
use crate::protocol::tagged::Messages;
use crate::sys::clock::Clock;
use crate::time::nanos;
use crate::topology::claims;
use crate::transfer::Transfers;
use crate::transport::{self, AddressVector, Job, PeerTable, Transport};

pub(super) fn start_worker(
    opening: Opening,
    site: &Arc<Site>,
    addresses: &Arc<AddressVector>,
    world: Arc<Layout>,
) -> Result<Joined> {
    let Opening { rank, place, address, local, mut nets, counters } = opening;
    let others = (0..addresses.size()).map(Rank).filter(|&other| other != rank);
    nets.retain(|network| {
        others.clone().any(|other| addresses.choose(rank, other) == Some(network.properties.kind))
    });
    let (table, clock) =
        (PeerTable::new(Job::new(rank, addresses.clone()), counters.clone()), Clock::new());
    let transport = Transport::new(table, local, nets, transport::Clock::System(clock));
    let wait_set = (site.settings.idle == Idle::Sleep)
        .then(|| WaitSet::new(&transport))
        .transpose()
        .during("prepare for sleep")?;
    let waker = wait_set.clone().map_or_else(|| Waker::noop().clone(), Waker::from);
    let signals =
        Arc::new(Signals::new(waker.clone(), transport.events()).during("watch for events")?);
    let peer_timeout = site.config.peer_timeout;
    let protocols = protocols(site, (world.clone(), rank), waker, &counters);
    let transfers = Transfers::new(site.limits, &counters);
    let engine = Engine::new(transport, transfers, protocols, nanos(peer_timeout))
        .during(format_args!("reserve memory for rank {rank}"))?;
    let worker = Worker::new(engine, clock, wait_set.clone(), signals.clone(), counters.clone());
    let (mut owner, borrower) = share(worker);
    let (cpu, window) = (place.cpu.filter(|_| site.config.pin), Window::of(&counters));
    window.open(rank, addresses.size(), cpu);
    if !signals.has_timer() {
        owner.enter().engine.transport.never_hold_back();
    }
    let thread = if site.config.progress_thread {
        let (is_asked, cpus) = (move || window.question().is_some(), thread_cpus(&site.mask, cpu));
        ProgressThread::start(
            borrower,
            Worker::pass_for_core,
            is_asked,
            signals,
            (cpus, peer_timeout),
        )
        .during("start a progress thread")?
    } else {
        owner.enter().go_without_thread();
        ProgressThread::none(borrower, signals)
    };
    let idling = Idling::new(site.settings.idle, &place);
    tracing::info!(cpu, "rank {rank} of {} has joined: {}", addresses.size(), place.reason);
    let identity = Identity {
        rank,
        cpu,
        idling,
        wait_set,
        peer_timeout,
        addresses: addresses.clone(),
        world,
        counters,
        site: site.clone(),
        place,
        address,
    };
    Ok(Joined { thread, owner, identity })
}

/// The CPUs that no core has. Without any, a progress thread keeps to its own core's, since the peer
/// that it is working for may be spinning on another.
fn thread_cpus(mask: &[u32], own: Option<u32>) -> Arc<[u32]> {
    let taken = claims::taken(mask);
    let free = Vec::from_iter(mask.iter().copied().filter(|cpu| !taken.contains(cpu)));
    match (free.is_empty(), own) {
        (false, _) => free.into(),
        (true, Some(own)) => [own].into(),
        (true, None) => mask.into(),
    }
}

/// They are large, and are made in a frame of their own so that a small stack will do.
#[inline(never)]
fn protocols(
    site: &Site,
    (world, rank): (Arc<Layout>, Rank),
    waker: Waker,
    counters: &Counters,
) -> Box<Protocols> {
    Box::new(Protocols {
        messages: Messages::new(counters),
        collectives: Collectives::new(world, rank.0 as usize, counters),
        calls: Calls::new(site.config.call_memory.0.unwrap_or_default(), waker, counters),
        rma: Rma::new(counters),
    })
}
