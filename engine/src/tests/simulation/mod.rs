//! The production engine on a simulated network, in virtual time.
//!
//! `SIMULATION_SEED=N` replays one seed, and `SIMULATION_SEEDS=N` runs that many of each test.

mod collectives;
mod floods;
mod link;
mod matching;
mod one_sided;
mod paths;
mod rdma;
mod revocation;
mod sharing;
mod storms;
mod tuning;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;

use crate::counters::{Counter, Counters};
use crate::error::Result;
use crate::memory::Memory;
use crate::memory::registration::{Cache, Policy};
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::progress::engine::{Engine, Protocols};
use crate::progress::request::{Dropped, Request};
use crate::protocol::collective::{Collectives, Layout};
use crate::protocol::rma::Rma;
use crate::protocol::rpc::Calls;
use crate::protocol::tagged::{Messages, RequestId, Style};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
use crate::transfer::{Limits, Transfers};
use crate::transport::net::driver::simulated::{Faults, Switch};
use crate::transport::{
    AddressVector, Clock, Job, Net, PeerTable, Transport, Urgency, WorkerAddress,
};
use crate::wire::CloseReason;
use crate::wire::key::Key;

const PEER_TIMEOUT: Nanos = 10_000 * MILLISECOND;

fn for_each_seed(seeds: u64, test: impl Fn(u64)) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds = match setting("SIMULATION_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..setting("SIMULATION_SEEDS").unwrap_or(seeds),
    };
    for seed in seeds {
        let passed = catch_unwind(AssertUnwindSafe(|| test(seed))).is_ok();
        assert!(passed, "replay with SIMULATION_SEED={seed}");
    }
}

struct Node {
    engine: Box<Engine>,
    counters: Counters,
    /// It makes no progress before this.
    away_until: Time,
}

/// A send, which may have ended on the spot.
enum Sent {
    Ended(Result<Status>),
    Started(RequestId),
}

/// What each rank's device offers besides datagrams.
#[derive(Clone, Copy)]
struct Device {
    registration_limit: usize,
    rc_queue_pairs: usize,
    /// A second port, whose MTU is half that of the first.
    has_spare: bool,
}

impl Device {
    fn without_rc(seed: u64) -> Device {
        Device {
            registration_limit: (seed as usize % 4) << 18,
            rc_queue_pairs: 0,
            has_spare: false,
        }
    }

    fn with_rc(rc_queue_pairs: usize) -> Device {
        Device { registration_limit: 256 << 20, rc_queue_pairs, has_spare: false }
    }
}

struct World {
    switch: Switch,
    nodes: Vec<Node>,
    /// How long a pass of the loop takes.
    pass_time: Nanos,
}

impl World {
    /// A rank for each MTU, each on a host of its own.
    fn new(seed: u64, faults: Faults, mtus: &[usize], limits: Limits, blocks: usize) -> World {
        World::on_hosts(seed, faults, (mtus, &Vec::from_iter(0..mtus.len())), limits, blocks)
    }

    fn with_devices(seed: u64, faults: Faults, ranks: usize, device: Device) -> World {
        let hosts = (&vec![4096; ranks][..], &Vec::from_iter(0..ranks)[..]);
        World::build(seed, faults, hosts, (Limits::for_peers(ranks as u32), 512), device)
    }

    /// Ranks on one host still reach each other through the network.
    fn on_hosts(
        seed: u64,
        faults: Faults,
        hosts: (&[usize], &[usize]),
        limits: Limits,
        blocks: usize,
    ) -> World {
        World::build(seed, faults, hosts, (limits, blocks), Device::without_rc(seed))
    }

    fn build(
        seed: u64,
        faults: Faults,
        (mtus, hosts): (&[usize], &[usize]),
        (limits, blocks): (Limits, usize),
        device: Device,
    ) -> World {
        let switch = Switch::new(seed, faults, None);
        let net = |(rank, &mtu): (u32, &usize)| {
            let counters = Counters::new();
            let incarnation = fastrand::Rng::with_seed(seed ^ u64::from(rank)).u64(..);
            let driver = switch.plug(mtu, blocks, &counters);
            let policy = Policy { limit: device.registration_limit, keeps_idle: true };
            let cache =
                driver.registrar().map(|domain| Cache::new(domain, policy, None, &counters));
            let mut net =
                Net::new(driver, cache, incarnation, PEER_TIMEOUT, None, &counters).unwrap();
            net.use_rdma(device.rc_queue_pairs, None).unwrap();
            if seed % 7 == 3 && device.rc_queue_pairs == 0 {
                net.encrypt = crate::config::Encrypt::Always;
            }
            (net, counters)
        };
        let mut nets = Vec::from_iter((0..).zip(mtus).map(net));
        for ((net, counters), mtu) in nets.iter_mut().zip(mtus).filter(|_| device.has_spare) {
            net.add_spare(switch.plug(mtu / 2, 64, counters)).unwrap();
        }
        let worker = |port: u32| {
            let address = nets[port as usize].0.address();
            WorkerAddress {
                host: format!("host{}", hosts[port as usize]).into(),
                is_oversubscribed: seed % 5 == 4,
                first_window: limits.first_window as u32,
                transport_addresses: [Err("none".into()), Ok(address), Err("none".into())],
            }
        };
        let workers = (0..mtus.len() as u32).map(worker).collect();
        let addresses = Arc::new(AddressVector::new(workers, Key::new(b"simulated")));
        let everyone = Arc::new(Layout::of_job(&addresses));
        let node = |(rank, (net, counters)): (u32, (Net, Counters))| {
            let table = PeerTable::new(Job::new(Rank(rank), addresses.clone()), counters.clone());
            let transport =
                Transport::new(table, None, vec![net], Clock::Simulated(switch.clone()));
            let protocols = Protocols {
                messages: Messages::new(&counters),
                collectives: Collectives::new(everyone.clone(), rank as usize, &counters),
                calls: Calls::new(64 << 20, Waker::noop().clone(), &counters),
                rma: Rma::new(&counters),
            };
            let engine = Engine::new(
                transport,
                Transfers::new(limits, &counters),
                Box::new(protocols),
                PEER_TIMEOUT,
            )
            .unwrap();
            Node { engine, counters, away_until: Time(0) }
        };
        let nodes = (0..).zip(nets).map(node).collect();
        World { switch, nodes, pass_time: MICROSECOND }
    }

    /// A faultless network on which rank 0 and each other rank know their round trip.
    fn warm(ranks: usize) -> World {
        let limits = Limits::for_peers(ranks as u32);
        let mut world = World::new(0, Faults::NONE, &vec![1024; ranks], limits, 512);
        for other in (1..ranks).cycle().take(50 * (ranks - 1)) {
            world.transfer(0, other, 8);
            world.transfer(other, 0, 8);
        }
        world.idle_for(MILLISECOND);
        world
    }

    fn now(&self) -> Time {
        self.switch.wire().now
    }

    fn count(&self, counter: Counter) -> u64 {
        self.nodes.iter().map(|node| node.counters.get(counter)).sum()
    }

    fn drop_if(&self, filter: impl FnMut(u32, u32, &[u8]) -> bool + Send + 'static) {
        self.switch.wire().filter = Some(Box::new(filter));
    }

    /// Runs one pass of each node's loop. If none had anything to do, time jumps to the next event,
    /// or to `latest` if that is sooner.
    fn step(&mut self, latest: Time) {
        let now = self.now();
        let (mut work, mut next) = (0, latest);
        for node in self.nodes.iter_mut().filter(|node| node.away_until <= now) {
            work += node.engine.progress(now, Default::default(), None);
            work += usize::from(node.engine.transport.is_held_up());
        }
        let mut wire = self.switch.wire();
        for (port, node) in self.nodes.iter().enumerate() {
            let ports = (port..wire.ports()).step_by(self.nodes.len());
            let event =
                ports.map(|port| wire.next_event(port)).fold(node.engine.next_timer(), Time::min);
            next = next.min(event.max(node.away_until));
        }
        wire.now = if work > 0 { now + self.pass_time } else { next.max(now + self.pass_time) };
    }

    /// Returns how long it took.
    #[track_caller]
    fn run_until(&mut self, mut done: impl FnMut(&mut World) -> bool) -> Nanos {
        let start = self.now();
        while !done(self) {
            assert!(self.now().since(start) < 10 * PEER_TIMEOUT, "no progress");
            self.step(Time::NEVER);
        }
        self.now().since(start)
    }

    fn idle_for(&mut self, span: Nanos) {
        let end = self.now() + span;
        while self.now() < end {
            self.step(end);
        }
    }

    /// It leaves with the sender's next progress.
    fn send(&mut self, from: usize, to: usize, tag: u64, bytes: Vec<u8>) -> Sent {
        self.send_with(Urgency::Later, from, to, tag, bytes)
    }

    /// Takes the fast path if it can, as a core does.
    fn send_with(
        &mut self,
        urgency: Urgency,
        from: usize,
        to: usize,
        tag: u64,
        bytes: Vec<u8>,
    ) -> Sent {
        let engine = &mut self.nodes[from].engine;
        let to @ (peer, _) = engine.destination(Rank(to as u32), Tag(tag)).unwrap();
        let (channel, Protocols { messages, .. }) = &mut engine.split();
        let (id, memory) = messages.occupy(Style::Started);
        *memory = Memory::One(bytes.into());
        if !messages
            .try_start_send(channel, id, to, |peers, frame| peers.send_frame(peer, frame, urgency))
        {
            messages.start_send(channel, id, Ok(to), Default::default());
        }
        if messages.is_done(id) { Sent::Ended(self.collect(from, id).0) } else { Sent::Started(id) }
    }

    fn receive(&mut self, at: usize, from: Option<usize>, tag: Option<u64>) -> RequestId {
        let engine = &mut self.nodes[at].engine;
        let source = from.map_or(Source::Any, |rank| Source::Rank(Rank(rank as u32)));
        let pattern =
            engine.pattern(source, tag.map_or(Tags::Any, |tag| Tags::Only(Tag(tag)))).unwrap();
        let (channel, Protocols { messages, .. }) = &mut engine.split();
        let (id, memory) = messages.occupy(Style::Started);
        *memory = Memory::Vector(Vec::new());
        messages.start_receive(channel, id, Ok(pattern));
        id
    }

    fn is_done(&self, at: usize, id: RequestId) -> bool {
        self.nodes[at].engine.messages.is_done(id)
    }

    /// Cancels the request if it has not ended. A send's buffer is spoilt as soon as it is back.
    fn collect(&mut self, at: usize, id: RequestId) -> (Result<Status>, Vec<u8>) {
        let is_exposed = |engine: &Engine| engine.messages.is_exposed(&engine.transfers, id);
        if is_exposed(&self.nodes[at].engine) {
            let (channel, protocols) = &mut self.nodes[at].engine.split();
            protocols.messages.cancel(channel, id);
        }
        self.run_until(|world| !is_exposed(&world.nodes[at].engine));
        let engine = &mut self.nodes[at].engine;
        let (channel, protocols) = &mut engine.split();
        let (outcome, mut memory) = protocols.messages.collect(channel, id);
        if let Memory::One(buffer) = &mut memory {
            std::hint::black_box(buffer).fill(0xdd);
        }
        (engine.status(outcome), memory.into_vector())
    }

    #[track_caller]
    fn finish(&mut self, at: usize, id: RequestId) -> (Result<Status>, Vec<u8>) {
        self.run_until(|world| world.is_done(at, id));
        self.collect(at, id)
    }

    /// Moves one message, checks it, and returns how long it took to be received.
    #[track_caller]
    fn transfer(&mut self, from: usize, to: usize, len: usize) -> Nanos {
        let (start, bytes) = (self.now(), super::pattern(self.now().0, len));
        let receive = self.receive(to, Some(from), Some(0));
        if let Sent::Started(send) = self.send(from, to, 0, bytes.clone()) {
            self.nodes[from].engine.release(Dropped::Request(Request::Message(send)));
        }
        // A step ends with a jump, so the time is taken before the one that completes.
        let mut received_at = start;
        while !self.is_done(to, receive) {
            received_at = self.now();
            assert!(received_at.since(start) < PEER_TIMEOUT, "no progress");
            self.step(Time::NEVER);
        }
        let (status, received) = self.collect(to, receive);
        assert!(status.is_ok() && received == bytes, "{status:?}");
        received_at.since(start)
    }

    /// Closes every node in the steps that a core takes, and checks that nothing has leaked.
    fn close(&mut self) {
        for node in &mut self.nodes {
            let (channel, Protocols { messages, collectives, .. }) = &mut node.engine.split();
            messages.close(channel, CloseReason::Closed);
            collectives.close(channel);
        }
        self.step(Time::NEVER);
        let mut is_leaving = vec![false; self.nodes.len()];
        self.run_until(|world| {
            for (node, is_leaving) in world.nodes.iter_mut().zip(&mut is_leaving) {
                if !*is_leaving && node.engine.is_drained() && node.engine.is_idle() {
                    node.engine.transport.close(CloseReason::Closed);
                    *is_leaving = true;
                }
            }
            !is_leaving.contains(&false)
                && world.nodes.iter().all(|node| node.engine.transport.is_closed())
        });
        self.idle_for(100 * MILLISECOND);
        assert_eq!((self.count(Counter::PeersLost), self.switch.wire().cards.violations), (0, 0));
        for node in &mut self.nodes {
            assert_eq!(node.engine.transport.nets()[0].blocks_in_use()[0], 0);
            assert_eq!(node.engine.messages.awaited().count(), 0);
        }
    }
}
