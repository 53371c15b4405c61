//! Paths that fail and come back, many senders to one receiver, and long round trips.

use super::*;
use crate::error::Error;
use crate::progress::engine::Extras;
use crate::tests::pattern;

/// Rank `r` of `n` has port `r`, and the spare `n + r`.
fn with_spares(seed: u64, faults: Faults, ranks: usize, rc_queue_pairs: usize) -> World {
    World::with_devices(
        seed,
        faults,
        ranks,
        Device { has_spare: true, ..Device::with_rc(rc_queue_pairs) },
    )
}

fn exchange(world: &mut World) -> Nanos {
    world.transfer(0, 1, 20_000) + world.transfer(1, 0, 20_000)
}

/// Whether an exchange sends data between the first ports, and whether by a spare.
fn traffic(world: &mut World) -> [bool; 2] {
    let (ports, seen) = std::sync::mpsc::channel();
    world.drop_if(move |from, to, datagram| {
        datagram.len() > 200 && ports.send(from.max(to)).is_err()
    });
    exchange(world);
    world.switch.wire().filter = None;
    let (first, spare): (Vec<_>, Vec<_>) = seen.try_iter().partition(|&port| port < 2);
    [!first.is_empty(), !spare.is_empty()]
}

#[test]
fn a_link_leaves_a_dead_port_within_200_ms_and_comes_back_with_it() {
    for dead in [vec![0], vec![1], vec![0, 1], vec![0, 3]] {
        let mut world = with_spares(0, Faults::NONE, 2, 0);
        assert!(traffic(&mut world) == [true, false]);
        world.switch.wire().down.clone_from(&dead);
        assert!(exchange(&mut world) < 200 * MILLISECOND);
        world.idle_for(1000 * MILLISECOND);
        assert!(exchange(&mut world) < MILLISECOND && traffic(&mut world) == [false, true]);
        world.switch.wire().down.clear();
        world.idle_for(500 * MILLISECOND);
        assert!(traffic(&mut world) == [true, false], "{dead:?}");
        assert!(world.count(Counter::Failovers) >= 2 && world.count(Counter::Failbacks) >= 2);
        world.close();
    }
}

#[test]
fn a_ports_event_moves_its_links_at_once() {
    let mut world = with_spares(0, Faults::NONE, 2, 0);
    exchange(&mut world);
    world.switch.wire().down.push(1);
    let now = world.now();
    world.nodes[1].engine.progress(now, Extras { has_events: true, takes_staged: false }, None);
    world.idle_for(100 * MICROSECOND);
    assert!(exchange(&mut world) < MILLISECOND);
}

#[test]
fn a_pair_whose_first_choice_never_works_connects_on_a_spare() {
    let mut world = with_spares(0, Faults::NONE, 2, 0);
    world.drop_if(|from, to, _| from.max(to) < 2);
    assert!(exchange(&mut world) < 200 * MILLISECOND);
    world.close();
}

#[test]
fn a_path_that_works_in_one_direction_is_left() {
    for mute in 0..2 {
        let mut world = with_spares(0, Faults::NONE, 2, 0);
        exchange(&mut world);
        world.drop_if(move |from, _, _| from == mute);
        assert!(exchange(&mut world) < 200 * MILLISECOND);
        world.close();
    }
}

#[test]
fn a_read_by_rdma_that_stalls_is_finished_on_the_spare() {
    let mut world = with_spares(0, Faults::NONE, 2, 2);
    world.connect(0, 1);
    world.idle_for(20 * MILLISECOND);
    let (bytes, receive) = (pattern(1, 8 << 20), world.receive(1, Some(0), None));
    world.send(0, 1, 0, bytes.clone());
    world.run_until(|world| world.count(Counter::RdmaBytes) > 0);
    world.switch.wire().down.push(0);
    let waited = world.run_until(|world| world.is_done(1, receive));
    assert!(waited < 200 * MILLISECOND && world.collect(1, receive).1 == bytes, "{waited}");
    assert!(world.count(Counter::RdmaFallbacks) > 0);
}

#[test]
fn a_busy_peer_causes_no_failover() {
    for_each_seed(20, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = with_spares(seed, Faults { receive_ring: 16, ..Faults::NONE }, 2, 0);
        for _ in 0..10 {
            world.nodes[1].away_until = world.now() + random.u64(..900 * MILLISECOND);
            exchange(&mut world);
        }
        assert_eq!(world.count(Counter::Failovers), 0);
    });
}

#[test]
fn a_peer_is_lost_when_no_path_answers() {
    let mut world = with_spares(0, Faults::NONE, 2, 0);
    exchange(&mut world);
    world.switch.wire().down = vec![1, 3];
    let Sent::Started(send) = world.send(0, 1, 0, vec![0; 200_000]) else {
        panic!("it was not sent")
    };
    let error = world.finish(0, send).0.unwrap_err();
    assert!(
        matches!(error, Error::PeerLost { .. })
            && error.to_string().contains("no other path answers")
    );
}

#[test]
fn nothing_is_lost_repeated_or_reordered_while_ports_fail_and_return() {
    let moves = std::cell::Cell::new([0; 2]);
    for_each_seed(40, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let ranks = random.usize(2..5);
        let mut world = with_spares(seed, Faults::random(random), ranks, seed as usize % 2);
        let (mut receives, mut sends) = (Vec::new(), Vec::new());
        for number in 0..60 {
            let (from, to) = (random.usize(..ranks), random.usize(..ranks));
            let bytes = pattern(
                number,
                if random.bool() { random.usize(..100) } else { random.usize(..100_000) },
            );
            let urgency = if random.bool() { Urgency::Now } else { Urgency::Later };
            sends.push((from, world.send_with(urgency, from, to, 0, bytes.clone())));
            receives.push((to, world.receive(to, Some(from), None), bytes));
            if random.u8(..6) == 0 {
                // Each rank keeps one of its two ports.
                let down = (0..ranks as u32).map(|rank| rank + ranks as u32 * random.u32(..3));
                world.switch.wire().down = down.collect();
            }
            let longest = if random.u8(..4) == 0 { 150 * MILLISECOND } else { 100 * MICROSECOND };
            world.idle_for(random.u64(..longest));
        }
        for (to, receive, bytes) in receives {
            let (status, received) = world.finish(to, receive);
            assert!(status.is_ok() && received == bytes, "{status:?}");
        }
        for (from, sent) in sends {
            if let Sent::Started(send) = sent {
                world.finish(from, send).0.unwrap();
            }
        }
        world.switch.wire().down.clear();
        world.close();
        let [away, back] = moves.get();
        moves.set([away + world.count(Counter::Failovers), back + world.count(Counter::Failbacks)]);
    });
    assert!(std::env::var("SIMULATION_SEED").is_ok() || !moves.get().contains(&0));
}

/// Every other rank sends to rank 0, whose passes take `pass_time`.
fn incast(world: &mut World, len: usize) {
    let senders = 1..world.nodes.len();
    let receives = Vec::from_iter(senders.clone().map(|from| world.receive(0, Some(from), None)));
    let sends = Vec::from_iter(
        senders.clone().map(|from| world.send(from, 0, 0, pattern(from as u64, len))),
    );
    for ((from, receive), sent) in senders.zip(receives).zip(sends) {
        assert!(world.finish(0, receive).1 == pattern(from as u64, len));
        if let Sent::Started(send) = sent {
            world.finish(from, send).0.unwrap();
        }
    }
}

#[test]
fn senders_keep_within_their_receivers_ring() {
    let mut world = World::new(0, Faults::NONE, &[1024; 9], Limits::for_peers(9), 512);
    (0..3).for_each(|_| incast(&mut world, 1 << 20));
    assert_eq!((world.switch.wire().overflows, world.count(Counter::PeersLost)), (0, 0));
}

#[test]
fn a_thousand_senders_to_one_receiver_all_finish_with_few_drops() {
    for_each_seed(1, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let latency = random.u64(2..20) * MICROSECOND;
        let faults = Faults { latency, receive_ring: 4096, ..Faults::NONE };
        let mut world = World::new(seed, faults, &[1024; 1001], Limits::for_peers(1001), 64);
        world.pass_time = 10 * MICROSECOND;
        incast(&mut world, 80_000);
        let (drops, sent) = (world.switch.wire().overflows, world.count(Counter::DatagramsSent));
        // Those of the first windows, which nobody has granted.
        assert!(drops < 16_000 && world.count(Counter::PeersLost) == 0, "{drops} of {sent}");
    });
}

#[test]
fn the_window_grows_to_fill_a_long_path() {
    // 400 Gb/s over a round trip of 40 µs holds 2,000 datagrams.
    let faults = Faults {
        latency: 20 * MICROSECOND,
        pace: [0, 20],
        receive_ring: 4096,
        send_queue: 4096,
        ..Faults::NONE
    };
    let mut world = World::new(0, faults, &[1024; 2], Limits::for_peers(2), 4096);
    (0..20).for_each(|_| _ = exchange(&mut world));
    world.pass_time = MICROSECOND / 2;
    let len = 32 << 20;
    let bytes_per_nanosecond = len as f64 / world.transfer(0, 1, len) as f64;
    assert!(bytes_per_nanosecond > 25.0, "{bytes_per_nanosecond}");
}

#[test]
fn a_peer_that_seldom_polls_is_reached_on_its_spare() {
    let mut world = with_spares(0, Faults::NONE, 2, 0);
    exchange(&mut world);
    world.switch.wire().down.push(1);
    let receive = world.receive(1, Some(0), None);
    world.send(0, 1, 0, vec![7]);
    for _ in 0..10 {
        world.nodes[1].away_until = world.now() + 300 * MILLISECOND;
        world.idle_for(300 * MILLISECOND + 20 * MICROSECOND);
    }
    assert!(world.is_done(1, receive));
}
