//! Collectives give the sequential result, the same bits every time, and scale logarithmically.

use zerocopy::IntoBytes;

use super::*;
use crate::memory::Erased;
use crate::protocol::collective::{GroupId, Kind, Lengths, Order, TaskId, Tuning};
use crate::reduction::Form;
use crate::tests::cases::{self, Case, Visitor};
use crate::{Element, Op};

impl World {
    /// Ranks are spread over hosts in blocks or at random, and credit may be scarce.
    pub(super) fn for_collectives(seed: u64, size: usize, faults: Faults) -> World {
        let mut random = fastrand::Rng::with_seed(seed ^ 0xc0);
        let (host_count, style) = (random.usize(1..=size.min(6)), random.u8(..3));
        let host =
            |rank| if style == 0 { random.usize(..host_count) } else { rank * host_count / size };
        let hosts: Vec<_> = (0..size).map(host).collect();
        let first_window = [256, 4096, 1 << 20][random.usize(..3)];
        let limits = Limits { first_window, reserve: 64, ..Limits::for_peers(size as u32) };
        World::on_hosts(seed, faults, (&vec![1024; size], &hosts), limits, 256)
    }

    pub(super) fn tune(&mut self, tuning: Tuning) {
        self.nodes.iter_mut().for_each(|node| node.engine.collectives.tune(tuning));
    }

    pub(super) fn start<T: Element>(
        &mut self,
        (rank, group): (usize, GroupId),
        order: &Order<'_>,
        input: Option<Vec<T>>,
        output: Vec<T>,
    ) -> TaskId {
        let (ref mut channel, Protocols { collectives, .. }) = self.nodes[rank].engine.split();
        let lengths =
            Lengths { input: input.as_deref().map(size_of_val), output: size_of_val(&*output) };
        let task = collectives.prepare(group, order, lengths, channel).unwrap();
        let Engine { transport, transfers, protocols, .. } = &mut *self.nodes[rank].engine;
        protocols.collectives.start(
            (transport, transfers),
            task,
            [input.unwrap_or_default(), output].map(Erased::new),
        );
        task
    }

    pub(super) fn has_ended(&self, rank: usize, task: TaskId) -> bool {
        self.nodes[rank].engine.collectives.has_ended(task)
    }

    /// Waits for a task, and returns its output.
    #[track_caller]
    pub(super) fn outcome(&mut self, rank: usize, task: TaskId) -> Result<Vec<u8>> {
        self.run_until(|world| world.has_ended(rank, task));
        let (ref mut channel, Protocols { collectives, .. }) = self.nodes[rank].engine.split();
        let (result, [_, output]) = collectives.collect(task, channel);
        // SAFETY: the task has ended, and still has its vectors.
        #[allow(unsafe_code)]
        let result = result.map(|()| unsafe { &*output.bytes() }.to_vec());
        collectives.discard(task, channel);
        result
    }

    /// Runs one collective of all ranks, in place, and returns the outputs and how long it took.
    pub(super) fn everywhere<T: Element>(
        &mut self,
        order: &Order<'_>,
        data: impl Fn(usize) -> Vec<T>,
    ) -> (Vec<Vec<u8>>, Nanos) {
        let (ranks, start) = (0..self.nodes.len(), self.now());
        let tasks: Vec<_> =
            ranks.map(|rank| self.start((rank, GroupId::WORLD), order, None, data(rank))).collect();
        // A step ends with a jump, so the time is taken before the one that completes.
        let mut ended_at = start;
        self.run_until(|world| {
            let is_over = tasks.iter().enumerate().all(|(rank, &task)| world.has_ended(rank, task));
            ended_at = if is_over { ended_at } else { world.now() };
            is_over
        });
        let outputs =
            tasks.into_iter().enumerate().map(|(rank, task)| self.outcome(rank, task).unwrap());
        (outputs.collect(), ended_at.since(start))
    }
}

pub(super) fn sum<T: Element>(kind: Kind) -> Order<'static> {
    Order { method: cases::method::<T>(Op::Sum), ..Order::new(kind, Form::of::<T>()) }
}

pub(super) fn barrier() -> Order<'static> {
    Order::new(Kind::Barrier, Form::of::<u8>())
}

/// Switch-over points so low that short buffers reach every algorithm.
pub(super) fn random_tuning(random: &mut fastrand::Rng) -> Tuning {
    let radix = random.usize(2..=16);
    let mut point = || [0, 40, 700, 1 << 30][random.usize(..4)];
    Tuning {
        radix,
        wide_reduction: point(),
        short_allreduce: point(),
        short_local_allreduce: point(),
        short_rooted_for_few: point(),
        short_rooted: point(),
        ring_allreduce: point(),
        ring_allgather: point(),
        ring_reduce_scatter: point(),
        short_block: point(),
        many: point() / 20,
        segment: point() + 64,
    }
}

/// A case, whatever its type.
trait Script {
    fn start(&self, world: &mut World, member: (usize, &[Rank]), at: (usize, GroupId)) -> TaskId;
    fn check(&self, rank: usize, output: &[u8]);
}

impl<T: Element> Script for Case<T> {
    fn start(
        &self,
        world: &mut World,
        (member, members): (usize, &[Rank]),
        at: (usize, GroupId),
    ) -> TaskId {
        let part = &self.parts[member];
        world.start(at, &self.order(member, members), part.input.clone(), part.output.clone())
    }

    fn check(&self, member: usize, output: &[u8]) {
        Case::check(self, member, output);
    }
}

impl Visitor for Vec<Box<dyn Script>> {
    fn visit<T: Element>(&mut self, case: Case<T>) {
        self.push(Box::new(case));
    }
}

/// One member's way through its group's cases.
struct Player {
    at: (usize, GroupId),
    member: usize,
    script: usize,
    started: usize,
    flying: Vec<(usize, TaskId)>,
}

#[test]
fn every_collective_matches_a_sequential_reference() {
    for_each_seed(66, |seed| {
        let (mut random, size) = (fastrand::Rng::with_seed(seed), 1 + seed as usize % 33);
        let faults = Faults { receive_ring: 256, ..Faults::random(&mut random) };
        let mut world =
            World::for_collectives(seed, size, Faults { loss: faults.loss.max(0.01), ..faults });
        world.tune(if seed % 4 == 3 { Tuning::MEASURED } else { random_tuning(&mut random) });

        // The world, and beside it some of its ranks in another order.
        let mut some: Vec<_> =
            (0..size as u32).map(Rank).filter(|rank| rank.0 == 0 || random.bool()).collect();
        random.shuffle(&mut some);
        let layout = Arc::new(Layout::new(
            some.clone(),
            &world.nodes[0].engine.transport.table.job.addresses,
        ));
        let player =
            |at, member, script| Player { at, member, script, started: 0, flying: Vec::new() };
        let mut players: Vec<_> =
            (0..size).map(|rank| player((rank, GroupId::WORLD), rank, 0)).collect();
        for (member, rank) in some.iter().map(|rank| rank.0 as usize).enumerate() {
            let (ref mut channel, Protocols { collectives, .. }) = world.nodes[rank].engine.split();
            let group = collectives.expect(GroupId::WORLD, 0, channel).unwrap();
            collectives.form(group, layout.clone(), member, channel);
            players.push(player((rank, group), member, 1));
        }
        let scripts = [(size, 12), (some.len(), 4)].map(|(size, cases)| {
            let mut script: Vec<Box<dyn Script>> = Vec::new();
            (0..cases).for_each(|_| cases::random(&mut random, size, 2500, &mut script));
            script
        });

        let members = [(0..size as u32).map(Rank).collect(), some];
        let depth = random.usize(1..6);
        while !players.is_empty() {
            assert!(world.now().0 < 10 * PEER_TIMEOUT, "no progress");
            let mut latest = Time::NEVER;
            players.retain_mut(|Player { at, member, script, started, flying }| {
                let (script, members) = (&scripts[*script], &members[*script][..]);
                for (case, task) in flying
                    .extract_if(.., |(_, task)| world.has_ended(at.0, *task))
                    .collect::<Vec<_>>()
                {
                    script[case].check(*member, &world.outcome(at.0, task).unwrap());
                }
                if *started < script.len() && flying.len() < depth {
                    latest = world.now() + faults.latency;
                    if random.u8(..4) == 0 {
                        flying.push((
                            *started,
                            script[*started].start(&mut world, (*member, members), *at),
                        ));
                        *started += 1;
                    }
                }
                *started < script.len() || !flying.is_empty()
            });
            world.step(if players.is_empty() { world.now() } else { latest });
        }
        assert_eq!(world.count(Counter::GroupsRevoked), 0);
        world.close();
        assert!(world.nodes.iter().all(|node| node.engine.collectives.holds() == (0, false)));
    });
}

#[test]
fn a_transfer_within_its_credit_ends_before_its_receiver_begins() {
    for (first_window, ends_alone) in [(1 << 20, true), (6000, false), (0, false)] {
        let limits = Limits { first_window, ..Limits::for_peers(2) };
        let mut world = World::new(0, Faults::NONE, &[1024; 2], limits, 256);
        world.everywhere(&barrier(), |_| Vec::<u8>::new());
        let (order, own) = (sum::<u64>(Kind::Reduce), Vec::from_iter(0..1500_u64));
        let leaf = world.start((1, GroupId::WORLD), &order, None, own.clone());
        world.idle_for(MILLISECOND);
        assert_eq!(world.has_ended(1, leaf), ends_alone, "a window of {first_window}");
        let root = world.start((0, GroupId::WORLD), &order, None, own.clone());
        let doubled = Vec::from_iter(own.iter().map(|value| 2 * value));
        assert_eq!(world.outcome(0, root).unwrap(), doubled.as_bytes());
        world.outcome(1, leaf).unwrap();
    }
}

#[test]
fn pieces_are_reduced_once_wherever_credit_or_room_runs_out() {
    for_each_seed(40, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, faults) = (random.usize(2..=5), Faults::random(&mut random));
        let limits = Limits { first_window: random.u64(..80_000), ..Limits::for_peers(5) };
        let mtus = vec![[512, 1472, 4096, 8972][random.usize(..4)]; size];
        let mut world = World::new(seed, faults, &mtus, limits, random.usize(32..256));
        // The tasks run at once, and each rank starts them at its own pace.
        let counts = [(); 4].map(|()| random.u64(1000..8200 * size as u64));
        let mut tasks = vec![Vec::new(); size];
        while tasks.iter().any(|own| own.len() < counts.len()) {
            let rank = random.usize(..size);
            if let Some(&count) = counts.get(tasks[rank].len()) {
                let own = Vec::from_iter((0..count).map(|at| at << (8 * rank)));
                let order = sum::<u64>(Kind::Allreduce);
                tasks[rank].push(world.start((rank, GroupId::WORLD), &order, None, own));
            }
            world.idle_for(random.u64(..4) * faults.latency);
        }
        let factor: u64 = (0..size).map(|rank| 1 << (8 * rank)).sum();
        for (rank, own) in tasks.into_iter().enumerate() {
            for (task, count) in own.into_iter().zip(counts) {
                let sums = Vec::from_iter((0..count).map(|at| at * factor));
                assert!(world.outcome(rank, task).unwrap() == sums.as_bytes());
            }
        }
        world.close();
        assert!(world.nodes.iter().all(|node| node.engine.collectives.holds() == (0, false)));
    });
}

#[test]
fn floats_have_the_same_bits_on_every_rank_whatever_the_network_does() {
    for_each_seed(24, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, count) = (random.usize(3..=20), [1, 200, 9000][seed as usize % 3]);
        // Magnitudes so different that any other order of operands shows.
        let mut value = |_| (random.f32() - 0.5) * 2_f32.powi(random.i32(-12..12));
        let data: Vec<Vec<f32>> =
            (0..size).map(|_| (0..count * size.min(4) + size).map(&mut value).collect()).collect();
        let tuning = if seed % 2 == 0 { Tuning::MEASURED } else { random_tuning(&mut random) };
        let run = |faults| {
            let mut world = World::for_collectives(seed, size, faults);
            world.tune(tuning);
            [Kind::Allreduce, Kind::Reduce, Kind::Scan, Kind::ReduceScatter].map(|kind| {
                world
                    .everywhere(&sum::<f32>(kind), |rank| {
                        data[rank][..data[0].len() / size * size].to_vec()
                    })
                    .0
            })
        };
        let calm = run(Faults::NONE);
        assert!(calm[0].iter().all(|output| *output == calm[0][0]));
        assert!(run(Faults { loss: 0.1, reorder: 0.3, ..Faults::NONE }) == calm);
    });
}

/// The most peers that a rank has, and the one-way latencies that the barrier and the allreduce take.
fn cost_at(hosts: usize, each: usize) -> [u64; 3] {
    let size = hosts * each;
    let places: Vec<_> = (0..size).map(|rank| rank / each).collect();
    let limits =
        Limits { reserve: 16, shared: 1 << 16, allowance: 0, ..Limits::for_peers(size as u32) };
    let faults = Faults { loss: 0.01, ..Faults::NONE };
    let mut world = World::on_hosts(0, faults, (&vec![1024; size], &places), limits, 32);
    let run = |world: &mut World| {
        let (sums, time) = world.everywhere(&sum::<u64>(Kind::Allreduce), |rank| vec![rank as u64]);
        assert!(sums.iter().all(|sum| sum == (size * (size - 1) / 2).as_bytes()));
        [world.everywhere(&barrier(), |_| Vec::<u8>::new()).1, time]
            .map(|time| time / faults.latency)
    };
    run(&mut world);
    world.switch.wire().faults = Faults::NONE;
    world.idle_for(100 * MILLISECOND);
    let [barrier, allreduce] = run(&mut world);
    let peers = world.nodes.iter().map(|node| node.engine.transport.table.present().count());
    [peers.max().unwrap() as u64, barrier, allreduce]
}

#[test]
fn rounds_and_peers_grow_logarithmically_up_to_8192_ranks() {
    for (hosts, each) in [(2, 4), (8, 16), (1, 100), (100, 1), (23, 45), (64, 128)] {
        let [peers, barrier, allreduce] = cost_at(hosts, each);
        let bits = u64::from((hosts * each).next_power_of_two().ilog2());
        println!("{hosts} hosts of {each}: {peers} peers, {barrier} and {allreduce} rounds");
        assert!(peers <= 3 * bits && barrier <= bits + 2 && allreduce <= bits + 3);
    }
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_has_come() {
    for_each_seed(33, |seed| {
        let (size, mut random) = (1 + seed as usize % 33, fastrand::Rng::with_seed(seed));
        let mut world = World::for_collectives(seed, size, Faults::NONE);
        let last = random.usize(..size);
        let start = |world: &mut World, rank| {
            (rank, world.start((rank, GroupId::WORLD), &barrier(), None, Vec::<u8>::new()))
        };
        let mut tasks: Vec<_> =
            (0..size).filter(|&rank| rank != last).map(|rank| start(&mut world, rank)).collect();
        // A late rank is not a dead one.
        world.idle_for(3 * PEER_TIMEOUT);
        assert!(tasks.iter().all(|&(rank, task)| !world.has_ended(rank, task)));
        tasks.push(start(&mut world, last));
        tasks
            .into_iter()
            .for_each(|(rank, task)| assert_eq!(world.outcome(rank, task), Ok(vec![])));
    });
}

#[test]
fn across_hosts_the_network_carries_each_hosts_data_once() {
    let (hosts, each, len) = (4, 8, 64 << 10);
    let places: Vec<_> = (0..hosts * each).map(|rank| rank % hosts).collect();
    let limits = Limits::for_peers(32);
    let mut world = World::on_hosts(0, Faults::NONE, (&[4096; 32], &places), limits, 256);
    let crossed = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let (count, relaxed) = (crossed.clone(), std::sync::atomic::Ordering::Relaxed);
    world.drop_if(move |from, to, datagram| {
        count.fetch_add(datagram.len() * usize::from(from % 4 != to % 4), relaxed);
        false
    });
    // What the collective must move between hosts, in vectors.
    for (kind, least) in [(Kind::Allreduce, 2 * (hosts - 1)), (Kind::Reduce, hosts - 1)] {
        world.everywhere(&sum::<u8>(kind), |_| vec![1_u8; len]);
        let bytes = crossed.swap(0, relaxed);
        assert!((least * len..least * len * 3 / 2).contains(&bytes), "{kind:?}: {bytes}");
    }
}

#[test]
fn any_rank_can_close_after_a_broadcast_without_the_others_programs() {
    for_each_seed(66, |seed| {
        let size = 1 + seed as usize % 33;
        let mut world = World::for_collectives(seed, size, Faults::NONE);
        world.everywhere(&Order::new(Kind::Broadcast, Form::of::<u8>()), |_| vec![0_u8]);
        let closer = fastrand::Rng::with_seed(seed).usize(..size);
        let (ref mut channel, Protocols { collectives, .. }) = world.nodes[closer].engine.split();
        collectives.close(channel);
        let time = world.run_until(|world| world.nodes[closer].engine.collectives.holds().0 == 0);
        assert!(time < 40 * Faults::NONE.latency, "{time} ns");
    });
}
