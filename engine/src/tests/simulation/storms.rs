//! Random traffic under every fault at once.

use std::cell::Cell;
use std::collections::VecDeque;

use super::*;
use crate::error::Error;
use crate::tests::pattern;
use crate::wire::frame::EAGER_MAX;

/// Half of the worlds have limits so small that credit, unmatched RTS and blocks keep running out.
/// Half have RC queue pairs, of which some have too few, or too little memory to register. In a fifth,
/// the paths narrow midway.
fn stormy_world(seed: u64, random: &mut fastrand::Rng) -> World {
    let mtus: Vec<_> = (0..random.usize(2..5)).map(|_| 256 << random.u8(..5)).collect();
    let usual = Limits { reserve: 16, ..Limits::for_peers(mtus.len() as u32) };
    let tight = Limits { shared: 32 << 10, first_window: 12 << 10, unmatched_rts: 3, ..usual };
    let (limits, blocks) = if random.bool() { (usual, 512) } else { (tight, 64) };
    let device = match seed / 4 % 6 {
        0 => Device { rc_queue_pairs: 4, ..Device::without_rc(seed) },
        pool @ (1 | 2) => Device::with_rc(pool as usize * 2 - 1),
        _ => Device::without_rc(seed),
    };
    let hosts = (&mtus[..], &Vec::from_iter(0..mtus.len())[..]);
    let (mut faults, narrows) = (Faults::random(random), seed % 5 == 4);
    if narrows {
        // A datagram's fragments leave together, and a real receive ring has room for them.
        faults.receive_ring = faults.receive_ring.max(32);
    }
    let mut world = World::build(seed, faults, hosts, (limits, blocks), device);
    if device.rc_queue_pairs > 0 {
        (1..mtus.len()).for_each(|other| world.connect(0, other));
        world.idle_for(20 * MILLISECOND);
        world.switch.wire().faults.rdma_failure = random.f64() * 0.3;
    }
    if narrows {
        let (mut before, size) = (random.u32(..500), random.usize(548..2000));
        world.drop_if(move |_, _, datagram| {
            before = before.saturating_sub(1);
            before == 0 && datagram.len() > size
        });
    }
    world
}

fn random_len(random: &mut fastrand::Rng) -> usize {
    match random.u8(..20) {
        0 => 0,
        1 => random.usize(EAGER_MAX - 2..EAGER_MAX + 3),
        2 => random.usize(..200_000),
        3..8 => random.usize(..EAGER_MAX),
        _ => random.usize(..100),
    }
}

/// Lets some time pass, in which a node may stop polling for a while.
fn dawdle(world: &mut World, random: &mut fastrand::Rng) {
    if random.u8(..50) == 0 {
        let (node, now) = (random.usize(..world.nodes.len()), world.now());
        world.nodes[node].away_until = now + random.u64(..5 * MILLISECOND);
    }
    if random.u8(..4) == 0 {
        world.idle_for(random.u64(..100 * MICROSECOND));
    }
}

#[test]
fn every_message_arrives_once_intact_and_in_order() {
    use Counter::*;
    let expected = [
        Retransmits,
        Probes,
        Duplicates,
        OutOfOrder,
        SendQueueFull,
        CreditShortfalls,
        SendStalls,
        BytesGathered,
        RegistrationFailures,
        RdmaBytes,
        RdmaFallbacks,
    ];
    let seen = expected.map(|_| Cell::new(0));
    for_each_seed(120, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = stormy_world(seed, random);
        let (ranks, earlier) = (world.nodes.len(), world.count(MessagesReceived));
        let takes_any: Vec<_> = (0..ranks).map(|_| random.bool()).collect();
        // By receiver and then sender: the number and length of each message still to come.
        let mut due = vec![vec![VecDeque::new(); ranks]; ranks];
        let (mut unposted, mut receives, mut sends) = (VecDeque::new(), Vec::new(), Vec::new());
        let mut number = 0;
        while number < 300 || !unposted.is_empty() {
            for _ in 0..random.u64(..20).min(300 - number) {
                let (from, to, len) =
                    (random.usize(..ranks), random.usize(..ranks), random_len(random));
                let urgency = if random.bool() { Urgency::Now } else { Urgency::Later };
                sends.push((
                    from,
                    world.send_with(urgency, from, to, number % 3, pattern(number, len)),
                ));
                due[to][from].push_back((number, len));
                unposted.push_back((from, to, number % 3));
                number += 1;
                dawdle(&mut world, random);
            }
            for (from, to, tag) in unposted.drain(..random.usize(..20).min(unposted.len())) {
                let (from, tag) = if takes_any[to] {
                    (None, None)
                } else {
                    (Some(from), Some(tag).filter(|_| random.bool()))
                };
                receives.push((to, world.receive(to, from, tag)));
                dawdle(&mut world, random);
            }
        }
        for (to, receive) in receives {
            let (status, bytes) = world.finish(to, receive);
            let status = status.unwrap();
            let (number, len) = due[to][status.rank.0 as usize].pop_front().unwrap();
            assert_eq!((status.tag, status.len), (Tag(number % 3), len));
            assert!(bytes == pattern(number, len), "message {number} differs");
        }
        for (from, sent) in sends {
            match sent {
                Sent::Ended(result) => result.unwrap(),
                Sent::Started(id) => world.finish(from, id).0.unwrap(),
            };
        }
        world.run_until(|world| world.nodes.iter().all(|node| node.engine.is_drained()));
        world.idle_for(1000 * MILLISECOND);
        for node in &mut world.nodes {
            assert_eq!(node.engine.transport.nets()[0].blocks_in_use(), [0, 0]);
        }
        world.close();
        assert_eq!(world.count(MessagesReceived) - earlier, 300);
        world.nodes.iter_mut().for_each(|node| node.engine.take_undelivered().unwrap());
        seen.iter()
            .zip(expected)
            .for_each(|(sum, counter)| sum.set(sum.get() + world.count(counter)));
    });
    if std::env::var("SIMULATION_SEED").is_err() {
        assert!(seen.iter().all(|sum| sum.get() > 0), "a fault never happened: {seen:?}");
    }
}

#[test]
fn cancelling_at_any_moment_loses_no_message_in_silence() {
    for_each_seed(120, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = stormy_world(seed, random);
        let long = if seed / 4 % 6 < 3 { 70_000 } else { 40_000 };
        let lens: Vec<_> =
            (0..100).map(|_| if random.bool() { random_len(random) } else { long }).collect();
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        let (mut sent, mut received) = (vec![None; lens.len()], Vec::new());
        for (number, &len) in lens.iter().enumerate() {
            match world.send(0, 1, number as u64, pattern(number as u64, len)) {
                Sent::Ended(result) => sent[number] = Some(result),
                Sent::Started(id) => sends.push((number, id)),
            }
            receives.push((number, world.receive(1, Some(0), Some(number as u64))));
            world.idle_for(random.u64(..400 * MICROSECOND));
            if random.u8(..4) == 0 && !sends.is_empty() {
                let (number, id) =
                    sends.remove(random.usize(sends.len().saturating_sub(4)..sends.len()));
                sent[number] = Some(world.collect(0, id).0);
            }
            if random.u8(..6) == 0 {
                let (number, id) =
                    receives.remove(random.usize(receives.len().saturating_sub(4)..receives.len()));
                match world.collect(1, id) {
                    (Err(Error::Cancelled), _) => {
                        receives.push((number, world.receive(1, Some(0), Some(number as u64))));
                        received.push((number, (Err(Error::Cancelled), Vec::new())));
                    }
                    ended => received.push((number, ended)),
                }
            }
        }
        for (number, id) in sends {
            sent[number] = Some(world.finish(0, id).0);
        }
        world.run_until(|world| world.nodes.iter().all(|node| node.engine.is_drained()));
        received.extend(receives.into_iter().map(|(number, id)| (number, world.collect(1, id))));
        for (number, sent) in sent.into_iter().enumerate() {
            let ends: Vec<_> =
                received.iter().filter(|(n, _)| *n == number).map(|(_, end)| end).collect();
            let whole: Vec<_> = ends.iter().filter(|(status, _)| status.is_ok()).collect();
            assert!(whole.iter().all(|(_, bytes)| *bytes == pattern(number as u64, lens[number])));
            match sent.unwrap() {
                // Both ends may have cancelled with every byte on its way.
                Ok(_) => assert!(
                    whole.len() == 1 || (whole.is_empty() && ends.len() > 1),
                    "message {number}"
                ),
                Err(Error::Cancelled | Error::Aborted { .. }) => {
                    assert!(whole.is_empty(), "message {number}")
                }
                Err(error) => panic!("{error}"),
            }
        }
        world.close();
    });
}

#[test]
fn closing_in_the_midst_of_traffic_ends_without_losing_a_peer() {
    for_each_seed(200, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = stormy_world(seed, random);
        let ranks = world.nodes.len();
        for _ in 0..random.usize(..100) {
            let (from, to) = (random.usize(..ranks), random.usize(..ranks));
            world.send(from, to, 0, vec![0; random_len(random)]);
            if random.bool() {
                world.receive(to, Some(from), None);
            }
            dawdle(&mut world, random);
        }
        world.close();
    });
}

#[test]
fn mangled_datagrams_never_panic_or_hang_the_engine() {
    for_each_seed(200, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = stormy_world(seed, random);
        let (copies, seen) = std::sync::mpsc::channel();
        world.drop_if(move |_, to, datagram| copies.send((to, datagram.to_vec())).is_err());
        for _ in 0..60 {
            world.send(0, 1, 0, vec![0; random_len(random)]);
            world.receive(1, Some(0), None);
            world.idle_for(100 * MICROSECOND);
            for (to, mut datagram) in seen.try_iter().take(8).collect::<Vec<_>>() {
                let at = random.usize(..datagram.len().min(60));
                match random.u8(..8) {
                    0 => datagram.truncate(at),
                    _ => datagram[at] = datagram[at].wrapping_add(random.u8(1..4)),
                }
                world.switch.wire().inject(to, datagram);
            }
        }
        // Forgery can cost a link its messages, but the link of another pair is not touched.
        if world.nodes.len() == 4 {
            world.transfer(2, 3, 20_000);
        }
        world.idle_for(PEER_TIMEOUT / 10);
        assert!(world.count(Counter::DatagramsReceived) > 0);
    });
}
