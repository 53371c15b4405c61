//! Disagreement and death end every collective with the right error, and survivors agree on a new
//! group.

use super::collectives::{barrier, random_tuning, sum};
use super::*;
use crate::protocol::collective::{Decision, GroupId, Kind, Order, Tuning};
use crate::reduction::{Form, Method};
use crate::tests::cases::method;
use crate::wire::collective::{Cause, MAX_NOTICE, Notice, Stamp};
use crate::{Error, Op};

const KINDS: [Kind; 10] = [
    Kind::Broadcast,
    Kind::Reduce,
    Kind::Allreduce,
    Kind::Gather,
    Kind::Scatter,
    Kind::Allgather,
    Kind::Alltoall,
    Kind::ReduceScatter,
    Kind::Scan,
    Kind::ExclusiveScan,
];

/// A collective on bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spec {
    kind: Kind,
    count: usize,
    is_signed: bool,
    op: Op,
    root: usize,
}

impl Spec {
    fn random(random: &mut fastrand::Rng, size: usize) -> Spec {
        let (kind, count) =
            (KINDS[random.usize(..KINDS.len())], [0, 1, 50, 20_000][random.usize(..4)]);
        Spec { kind, count, is_signed: false, op: Op::Max, root: random.usize(..size) }.tidy()
    }

    fn reduces(self) -> bool {
        use Kind::*;
        matches!(self.kind, Reduce | Allreduce | ReduceScatter | Scan | ExclusiveScan)
    }

    /// Clears the arguments that its kind does not have.
    fn tidy(self) -> Spec {
        let has_root =
            matches!(self.kind, Kind::Broadcast | Kind::Reduce | Kind::Gather | Kind::Scatter);
        Spec {
            root: self.root * usize::from(has_root),
            op: if self.reduces() { self.op } else { Op::Max },
            ..self
        }
    }

    /// Differs in one argument.
    fn other(self, random: &mut fastrand::Rng, size: usize) -> Spec {
        let mut change = || match (random.u8(..5), Spec::random(random, size)) {
            (0, other) => Spec { kind: other.kind, ..self },
            (1, other) => Spec { count: other.count, ..self },
            (2, _) => Spec { is_signed: true, ..self },
            (3, _) => Spec { op: Op::BitOr, ..self },
            _ => Spec { root: random.usize(..size), ..self },
        };
        std::iter::repeat_with(|| change().tidy()).find(|&other| other != self).unwrap()
    }

    fn start(
        self,
        world: &mut World,
        rank: usize,
        fill: u8,
    ) -> crate::protocol::collective::TaskId {
        let blocks = match self.kind {
            Kind::Gather | Kind::Scatter if rank == self.root => world.nodes.len(),
            Kind::Allgather | Kind::Alltoall | Kind::ReduceScatter => world.nodes.len(),
            _ => 1,
        };
        let form = if self.is_signed { Form::of::<i8>() } else { Form::of::<u8>() };
        let method = if self.reduces() { method::<u8>(self.op) } else { Method::None };
        let order = Order { root: self.root as u32, method, ..Order::new(self.kind, form) };
        world.start((rank, GroupId::WORLD), &order, None, vec![fill; self.count * blocks])
    }
}

fn lossy_world(seed: u64, random: &mut fastrand::Rng, size: usize) -> World {
    let faults = Faults { loss: random.f64() * 0.05, reorder: 0.1, ..Faults::NONE };
    let mut world = World::for_collectives(seed, size, faults);
    world.tune(if random.bool() { Tuning::MEASURED } else { random_tuning(random) });
    world
}

#[test]
fn every_rank_learns_of_a_mismatch_and_none_takes_data_from_it() {
    for_each_seed(300, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=12);
        let mut world = lossy_world(seed, &mut random, size);
        let first = Spec::random(&mut random, size);
        let specs = [first, first.other(&mut random, size)];
        let mut sides: Vec<_> = (0..size)
            .map(|rank| if rank < 2 { rank } else { random.usize(..2) * (seed as usize % 2) })
            .collect();
        random.shuffle(&mut sides);
        let mut tasks = Vec::new();
        for (rank, &side) in sides.iter().enumerate() {
            tasks.push(specs[side].start(&mut world, rank, 1 << side));
            world.idle_for([0, 0, MILLISECOND, 90 * MILLISECOND][random.usize(..4)]);
        }
        let mut errors = vec![None; size];
        for (rank, task) in tasks.into_iter().enumerate() {
            match world.outcome(rank, task) {
                Ok(output) => assert!(output.iter().all(|&byte| byte == 1 << sides[rank])),
                Err(error) => errors[rank] = Some(error),
            }
        }
        // The others learn at the next collective, or at close.
        if random.bool() {
            let start =
                |rank| world.start((rank, GroupId::WORLD), &barrier(), None, Vec::<u8>::new());
            for (rank, task) in (0..size).map(start).collect::<Vec<_>>().into_iter().enumerate() {
                errors[rank] = Some(world.outcome(rank, task).unwrap_err());
            }
        } else {
            for (rank, error) in errors.iter_mut().enumerate() {
                let (ref mut channel, Protocols { collectives, .. }) =
                    world.nodes[rank].engine.split();
                collectives.close(channel);
                world.step(world.now());
                world.run_until(|world| world.nodes[rank].engine.collectives.is_finished());
                let (channel, Protocols { collectives, .. }) = world.nodes[rank].engine.split();
                *error = error.take().or(collectives.unreported(&channel.peers.table));
            }
        }
        for error in errors {
            let Some(Error::Mismatch { ranks: [a, b], calls }) = error else {
                panic!("{specs:?}: {error:?}")
            };
            assert_ne!(sides[a.0 as usize], sides[b.0 as usize]);
            assert!(calls.starts_with(&format!("as collective 1, rank {a} called ")), "{calls}");
        }
        assert!(world.now().0 < PEER_TIMEOUT);
    });
}

#[test]
fn ranks_that_each_wait_for_the_other_as_root_see_both_collectives() {
    let mut world = World::warm(2);
    let spec = |root| Spec { kind: Kind::Broadcast, count: 7, is_signed: true, op: Op::Max, root };
    let tasks = [0, 1].map(|rank| spec(1 - rank).start(&mut world, rank, 0));
    let error = world.outcome(0, tasks[0]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the ranks of a group disagree: as collective 1, rank 0 called broadcast(7 i8, root 1), but \
         rank 1 called broadcast(7 i8, root 0)"
    );
    assert!(matches!(world.outcome(1, tasks[1]), Err(Error::Mismatch { .. })));
}

impl World {
    fn kill(&mut self, rank: usize) {
        self.nodes[rank].away_until = Time::NEVER;
    }

    fn survivors(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&rank| self.nodes[rank].away_until != Time::NEVER).collect()
    }
}

#[test]
fn a_death_fails_every_survivors_collectives_and_names_the_dead() {
    for_each_seed(100, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=33);
        let (mut world, dead) = (lossy_world(seed, &mut random, size), random.usize(..size));
        // It dies before first contact, or in the middle of a collective.
        let spec = Spec { count: 300, ..Spec::random(&mut random, size) };
        let mut tasks: Vec<_> =
            (0..size).map(|rank| vec![spec.start(&mut world, rank, 1)]).collect();
        world.idle_for(random.u64(..300) * MICROSECOND * random.u64(..2));
        world.kill(dead);
        // One rank is busy elsewhere, and hears of it all the same.
        let (survivors, start) = (world.survivors(), world.now());
        let neighbours = [(dead + 1) % size, (dead + size - 1) % size];
        let busy = survivors
            .iter()
            .copied()
            .find(|rank| seed % 2 == 0 && size > 8 && !neighbours.contains(rank));
        let gather = Order::new(Kind::Alltoall, Form::of::<u8>());
        let later = |world: &mut World, rank| {
            world.start((rank, GroupId::WORLD), &gather, None, vec![0_u8; size])
        };
        survivors
            .iter()
            .filter(|&&rank| Some(rank) != busy)
            .for_each(|&rank| tasks[rank].push(later(&mut world, rank)));
        let mut errors = Vec::new();
        for &rank in survivors.iter().filter(|&&rank| Some(rank) != busy) {
            errors.extend(world.outcome(rank, tasks[rank][0]).err());
            errors.push(world.outcome(rank, tasks[rank][1]).unwrap_err());
        }
        assert!(world.now().since(start) < 3 * PEER_TIMEOUT / 2);
        world.idle_for(PEER_TIMEOUT / 10);
        for rank in survivors {
            let task = later(&mut world, rank);
            assert!(world.has_ended(rank, task));
            errors.push(world.outcome(rank, task).unwrap_err());
        }
        for error in errors {
            assert!(
                matches!(error, Error::Revoked { rank, .. } if rank.0 as usize == dead),
                "{error}"
            );
            assert!(error.to_string().contains(&format!("rank {dead} on host")), "{error}");
        }
    });
}

#[test]
fn survivors_agree_on_a_group_even_if_more_die_meanwhile() {
    for_each_seed(300, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(1..=12);
        let mut world = lossy_world(seed, &mut random, size);
        world.everywhere(&Order::new(Kind::Alltoall, Form::of::<u8>()), |_| vec![0_u8; size]);
        (1..size)
            .filter(|_| random.u8(..5) == 0)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|rank| world.kill(rank - 1));
        let at_first = world.survivors();
        let address_vector = world.nodes[0].engine.transport.table.job.addresses.clone();
        let (everyone, mut groups) = (Layout::of_job(&address_vector), vec![GroupId::WORLD; size]);
        for &rank in &at_first {
            let (ref mut channel, Protocols { collectives, .. }) = world.nodes[rank].engine.split();
            groups[rank] = collectives.shrink(GroupId::WORLD, &everyone, channel);
            world.idle_for(random.u64(..3) * 20 * MICROSECOND);
        }

        // Leaders above all die, at moments when something is going on.
        let (mut decisions, mut datagrams) = (vec![None; size], 0);
        world.run_until(|world| {
            for (node, decision) in world.nodes.iter_mut().zip(&mut decisions) {
                match node.engine.collectives.take_decision(GroupId::WORLD) {
                    Some(Decision::Without(excluded)) => *decision = Some(excluded),
                    Some(Decision::Excluded) => panic!("a live rank was left out"),
                    None => {}
                }
            }
            let (survivors, sent) = (world.survivors(), world.count(Counter::DatagramsSent));
            let is_lively =
                sent - std::mem::replace(&mut datagrams, sent) + 1 >= survivors.len() as u64;
            if survivors.len() > 1 && is_lively && random.u64(..40) < seed % 8 {
                world.kill(survivors[random.usize(..survivors.len()) * random.usize(..2)]);
            }
            world.survivors().into_iter().all(|rank| decisions[rank].is_some())
        });

        // Even those that decided and then died had the same.
        let excluded = decisions.iter().flatten().next().unwrap().clone();
        assert!(decisions.iter().flatten().all(|decision| *decision == excluded), "{decisions:?}");
        let members: Vec<_> =
            (0..size).filter(|&rank| !excluded.contains(&Rank(rank as u32))).collect();
        let survivors = world.survivors();
        assert!(survivors.iter().all(|rank| members.contains(rank)));
        assert!(members.iter().all(|rank| at_first.contains(rank)));

        let layout = Arc::new(Layout::new(
            members.iter().map(|&rank| Rank(rank as u32)).collect(),
            &address_vector,
        ));
        let start = |&rank: &usize| {
            let (ref mut channel, Protocols { collectives, .. }) = world.nodes[rank].engine.split();
            collectives.form(
                groups[rank],
                layout.clone(),
                layout.find(Rank(rank as u32)).unwrap(),
                channel,
            );
            world.start((rank, groups[rank]), &sum::<u8>(Kind::Allreduce), None, vec![rank as u8])
        };
        for (task, &rank) in
            survivors.iter().map(start).collect::<Vec<_>>().into_iter().zip(&survivors)
        {
            match world.outcome(rank, task) {
                Ok(sum) => assert_eq!(
                    (&members, sum),
                    (&survivors, vec![members.iter().sum::<usize>() as u8])
                ),
                Err(Error::Revoked { rank, .. }) => {
                    assert!(!survivors.contains(&(rank.0 as usize)))
                }
                Err(error) => panic!("{error}"),
            }
        }
    });
}

#[test]
fn a_network_that_falls_in_two_leaves_nobody_waiting() {
    let mut world = World::new(0, Faults::NONE, &[1024; 6], Limits::for_peers(6), 64);
    world.drop_if(|from, to, _| from % 2 != to % 2);
    let everyone = Layout::of_job(&world.nodes[0].engine.transport.table.job.addresses);
    for (ref mut channel, Protocols { collectives, .. }) in
        world.nodes.iter_mut().map(|node| node.engine.split())
    {
        collectives.shrink(GroupId::WORLD, &everyone, channel);
    }
    for rank in 0..6 {
        let mut decision = None;
        world.run_until(|world| {
            decision = world.nodes[rank].engine.collectives.take_decision(GroupId::WORLD);
            decision.is_some()
        });
        let others = [0, 2, 4].map(|even| Rank(even + 1 - rank as u32 % 2));
        assert!(matches!(decision, Some(Decision::Without(excluded)) if excluded == others));
    }
}

#[test]
fn the_death_of_the_leaders_whole_host_costs_no_time_out_for_each_rank() {
    let mut world = World::new(0, Faults::NONE, &[1024; 48], Limits::for_peers(48), 64);
    let everyone = Layout::of_job(&world.nodes[0].engine.transport.table.job.addresses);
    (0..40).for_each(|rank| world.kill(rank));
    for (ref mut channel, Protocols { collectives, .. }) in
        world.nodes[40..].iter_mut().map(|node| node.engine.split())
    {
        collectives.shrink(GroupId::WORLD, &everyone, channel);
    }
    let time = world.run_until(|world| {
        world.nodes[47].engine.collectives.take_decision(GroupId::WORLD).is_some()
    });
    assert!(time < 3 * PEER_TIMEOUT);
}

#[test]
fn a_late_member_joins_a_close_although_later_collectives_are_revoked() {
    let mut world = World::warm(2);
    let broadcast =
        Spec { kind: Kind::Broadcast, count: 1, is_signed: false, op: Op::Max, root: 0 };
    let first = broadcast.start(&mut world, 0, 1);
    world.outcome(0, first).unwrap();
    let (ref mut channel, Protocols { collectives, .. }) = world.nodes[0].engine.split();
    collectives.close(channel);
    world.idle_for(MILLISECOND);
    // As from a third member, which has joined and then made another collective.
    let peers = &mut world.nodes[0].engine.transport;
    let (notice, mut room) =
        (Notice::Revoke { from: 2, cause: Cause::Left { rank: 0 } }, [0; MAX_NOTICE]);
    let frame = Stamp::default().notice(&notice, &mut room);
    let peer = peers.reach(Rank(1)).unwrap();
    assert!(peers.send_frame(peer, &frame, Urgency::Later));
    world.idle_for(MILLISECOND);
    let second = broadcast.start(&mut world, 1, 0);
    assert_eq!(world.outcome(1, second), Ok(vec![1]));
    world.run_until(|world| world.nodes[0].engine.collectives.is_finished());
}

#[test]
fn groups_that_were_shrunk_and_dropped_are_not_kept_for_ever() {
    let mut world = World::warm(2);
    let everyone = Arc::new(Layout::of_job(&world.nodes[0].engine.transport.table.job.addresses));
    let mut groups = [GroupId::WORLD; 2];
    for _ in 0..600 {
        let old = groups;
        for (node, group) in world.nodes.iter_mut().zip(&mut groups) {
            let (channel, protocols) = &mut node.engine.split();
            *group = protocols.collectives.shrink(*group, &everyone, channel);
        }
        for rank in 0..2 {
            world.run_until(|world| {
                world.nodes[rank].engine.collectives.take_decision(old[rank]).is_some()
            });
            let (ref mut channel, Protocols { collectives, .. }) = world.nodes[rank].engine.split();
            collectives.form(groups[rank], everyone.clone(), rank, channel);
            collectives.release(old[rank], channel);
        }
    }
    assert!(world.nodes.iter().all(|node| node.engine.collectives.holds().0 < 300));
}
