//! Long messages by RDMA, and the pool of RC queue pairs.

use super::*;
use crate::error::Error;
use crate::names::Rights;
use crate::tests::pattern;

const LONG: usize = 3 << 20;

fn started(sent: Sent) -> RequestId {
    let Sent::Started(id) = sent else { panic!("a long send has ended on the spot") };
    id
}

impl World {
    pub(super) fn at(&self, node: usize, counter: Counter) -> u64 {
        self.nodes[node].counters.get(counter)
    }

    /// Moves a message that is just long enough to ask for a connection, and lets that be made.
    pub(super) fn connect(&mut self, from: usize, to: usize) {
        self.transfer(from, to, 8);
        self.transfer(from, to, 70_000);
        self.idle_for(MILLISECOND);
    }

    /// Starts a message from rank 0 to rank 1, and returns when part of it has been read.
    fn in_mid_read(device: Device) -> (World, RequestId, RequestId) {
        let mut world = World::with_devices(0, Faults::NONE, 2, device);
        world.connect(0, 1);
        let send = started(world.send(0, 1, 0, pattern(1, 20 << 20)));
        let receive = world.receive(1, Some(0), Some(0));
        world.run_until(|world| world.at(1, Counter::RdmaBytes) > 0);
        assert!(!world.is_done(1, receive));
        (world, send, receive)
    }

    fn queue_pairs(&self, node: u32) -> usize {
        self.switch.wire().cards.queue_pairs(node)[0]
    }
}

#[test]
fn the_first_goes_in_datagrams_and_the_next_is_read_while_its_sender_computes() {
    let mut world = World::with_devices(0, Faults::NONE, 2, Device::with_rc(32));
    world.connect(0, 1);
    assert_eq!((world.count(Counter::RdmaBytes), world.count(Counter::RcConnections)), (0, 2));
    let send = started(world.send(0, 1, 0, pattern(1, LONG)));
    world.idle_for(MILLISECOND);
    world.nodes[0].away_until = Time::NEVER;
    let (datagrams, receive) = (world.count(Counter::DatagramsSent), world.receive(1, None, None));
    assert!(world.finish(1, receive).1 == pattern(1, LONG));
    assert!(world.count(Counter::DatagramsSent) < datagrams + 5);
    world.nodes[0].away_until = Time(0);
    world.finish(0, send).0.unwrap();
    assert_eq!([0, 1].map(|node| world.at(node, Counter::RdmaBytes)), [LONG as u64; 2]);
    world.close();
}

#[test]
fn ends_that_connect_at_once_make_one_connection() {
    for_each_seed(100, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let faults = Faults { rdma_failure: 0.0, ..Faults::random(random) };
        let mut world = World::with_devices(seed, faults, 2, Device::with_rc(1));
        world.transfer(0, 1, 8);
        world.transfer(1, 0, 8);
        for round in 0..2 {
            let before = world.count(Counter::RdmaBytes);
            let first = started(world.send(0, 1, 0, pattern(0, 70_000)));
            world.idle_for(random.u64(..20 * faults.latency) * (seed % 2));
            let sends = [first, started(world.send(1, 0, 0, pattern(1, 70_000)))];
            for (at, send) in sends.into_iter().enumerate() {
                let receive = world.receive(1 - at, None, None);
                assert!(world.finish(1 - at, receive).1 == pattern(at as u64, 70_000));
                world.finish(at, send).0.unwrap();
            }
            world.idle_for(400 * MILLISECOND);
            assert!(round == 0 || world.count(Counter::RdmaBytes) - before == 4 * 70_000);
        }
        assert_eq!([0, 1].map(|node| world.at(node, Counter::RcConnections)), [1, 1]);
        world.close();
    });
}

#[test]
fn a_pool_of_two_serves_eight_peers_and_closes_the_least_recently_used() {
    let mut world = World::with_devices(0, Faults::NONE, 9, Device::with_rc(2));
    for round in 0..3 {
        let sends =
            Vec::from_iter((1..9).map(|to| started(world.send(0, to, 0, pattern(round, 300_000)))));
        for peer in 1..9 {
            let receive = world.receive(peer, Some(0), Some(0));
            assert!(world.finish(peer, receive).1 == pattern(round, 300_000));
            world.transfer(peer, 0, 300_000);
            assert!(world.queue_pairs(0) <= 2);
        }
        sends.into_iter().for_each(|send| _ = world.finish(0, send).0.unwrap());
    }
    // Taking turns must not make it connect again and again.
    assert_eq!((world.at(0, Counter::RcConnections), world.at(0, Counter::RcEvictions)), (2, 0));
    for peer in (1..9).rev() {
        world.idle_for(20_000 * MILLISECOND);
        world.connect(0, peer);
        let before = world.at(peer, Counter::RdmaBytes);
        world.transfer(0, peer, 300_000);
        assert_eq!(world.at(peer, Counter::RdmaBytes) - before, 300_000);
        if peer < 8 {
            let connected = Vec::from_iter((1..9).filter(|&it| world.queue_pairs(it as u32) > 0));
            assert_eq!((connected, world.queue_pairs(0)), (vec![peer, peer + 1], 2));
        }
    }
    world.close();
}

#[test]
fn a_queue_pair_that_fails_in_mid_transfer_leaves_the_rest_to_datagrams() {
    for failing in 0..2 {
        let (mut world, send, receive) = World::in_mid_read(Device::with_rc(32));
        world.nodes[failing].engine.transport.rdma().unwrap().inject_failure();
        assert!(world.finish(1, receive).1 == pattern(1, 20 << 20));
        world.finish(0, send).0.unwrap();
        let read = world.at(1, Counter::RdmaBytes);
        assert!(read < 20 << 20 && world.at(1, Counter::RdmaFallbacks) == 1);
        world.idle_for(200 * MILLISECOND);
        world.connect(0, 1);
        world.transfer(0, 1, LONG);
        assert_eq!(world.at(1, Counter::RdmaBytes) - read, LONG as u64);
        world.close();
    }
}

#[test]
fn a_send_whose_reader_is_killed_comes_back_with_no_queue_pair_left() {
    let (mut world, send, _) = World::in_mid_read(Device::with_rc(32));
    world.nodes[1].away_until = Time::NEVER;
    world.run_until(|world| world.is_done(0, send));
    assert_eq!(world.queue_pairs(0), 0);
    assert!(matches!(world.collect(0, send).0, Err(Error::PeerLost { rank: Rank(1), .. })));
}

#[test]
fn a_read_from_a_sender_that_is_killed_fails_by_its_name() {
    let (mut world, _, receive) = World::in_mid_read(Device::with_rc(32));
    world.nodes[0].engine.transport.rdma().unwrap().inject_failure();
    world.nodes[0].away_until = Time::NEVER;
    assert!(matches!(world.finish(1, receive).0, Err(Error::PeerLost { rank: Rank(0), .. })));
    assert_eq!(world.queue_pairs(1), 0);
}

#[test]
fn a_cancel_in_mid_read_never_delivers_bytes_that_were_rewritten() {
    for cancelling in 0..2 {
        let (mut world, send, receive) = World::in_mid_read(Device::with_rc(32));
        let ids = [send, receive];
        let first = world.collect(cancelling, ids[cancelling]);
        let second = world.finish(1 - cancelling, ids[1 - cancelling]);
        let ((sent, _), (received, bytes)) =
            if cancelling == 0 { (first, second) } else { (second, first) };
        assert!(received.is_err() || (sent.is_ok() && bytes == pattern(1, 20 << 20)));
        assert_eq!(world.switch.wire().cards.exposed(0, Rights::WRITE), 0);
        world.transfer(0, 1, LONG);
        world.close();
    }
}

#[test]
fn a_cancel_that_comes_after_the_whole_read_finds_the_send_received() {
    let mut world = World::with_devices(0, Faults::NONE, 2, Device::with_rc(32));
    world.connect(0, 1);
    let send = started(world.send(0, 1, 0, pattern(1, LONG)));
    world.idle_for(MILLISECOND);
    world.nodes[0].away_until = world.now() + MILLISECOND;
    let receive = world.receive(1, None, None);
    world.finish(1, receive).0.unwrap();
    world.collect(0, send).0.unwrap();
    world.close();
}

#[test]
fn what_cannot_be_registered_goes_in_datagrams() {
    let device = Device { registration_limit: 2 << 20, rc_queue_pairs: 32, has_spare: false };
    let mut world = World::with_devices(0, Faults::NONE, 2, device);
    world.connect(0, 1);
    world.transfer(0, 1, LONG);
    assert_eq!(world.count(Counter::RdmaBytes), 0);
    world.transfer(0, 1, 1 << 20);
    assert_eq!(world.at(1, Counter::RdmaBytes), 1 << 20);
    world.close();
}
