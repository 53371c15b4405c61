//! What the link does in chosen situations.

use super::*;
use crate::error::Error;
use crate::names::FabricKind;
use crate::wire::datagram::{DATA, Header};
use crate::wire::handshake::Handshake;
use crate::wire::tagged::Body;

const ROUND_TRIP: Nanos = 2 * Faults::NONE.latency;
/// The probe time-out on a steady link: a round trip, the timer's floor and the ack delay.
const PROBE: Nanos = ROUND_TRIP + 75 * MICROSECOND;

/// Drops rank 0's data datagrams with these numbers, counted from now.
fn lose(world: &World, numbers: &'static [u32]) {
    let mut count = 0;
    world.drop_if(move |from, _, datagram| {
        let is_data = from == 0 && datagram[0] >= DATA;
        count += u32::from(is_data);
        is_data && numbers.contains(&count)
    });
}

#[test]
fn a_ping_pong_takes_one_datagram_a_message() {
    let mut world = World::warm(2);
    let before = world.count(Counter::DatagramsSent);
    for _ in 0..500 {
        let receive = world.receive(1, Some(0), None);
        world.send(0, 1, 0, vec![0; 8]);
        while !world.is_done(1, receive) {
            world.step(world.now());
        }
        let receive = world.receive(0, Some(1), None);
        world.send(1, 0, 0, vec![0; 8]);
        while !world.is_done(0, receive) {
            world.step(world.now());
        }
    }
    assert_eq!(world.count(Counter::DatagramsSent) - before, 1000);
}

#[test]
fn small_messages_share_datagrams_and_a_doorbell() {
    let mut world = World::warm(2);
    let counters = world.nodes[0].counters.clone();
    let before = [Counter::DatagramsSent, Counter::Doorbells].map(|counter| counters.get(counter));
    (0..64).for_each(|_| _ = world.send(0, 1, 0, vec![0; 8]));
    world.idle_for(MILLISECOND);
    assert_eq!(counters.get(Counter::DatagramsSent) - before[0], 2);
    assert_eq!(counters.get(Counter::Doorbells) - before[1], 1);
}

#[test]
fn a_lost_tail_is_repaired_after_one_probe_time_out() {
    let mut world = World::warm(2);
    lose(&world, &[1]);
    assert!(world.transfer(0, 1, 8) <= PROBE + ROUND_TRIP);
    assert_eq!(world.count(Counter::Retransmits), 1);
}

#[test]
fn several_gaps_are_repaired_in_one_round_trip_without_a_timer() {
    let mut world = World::warm(2);
    lose(&world, &[1, 3, 4]);
    assert!(world.transfer(0, 1, 8192) <= 2 * ROUND_TRIP);
    assert_eq!((world.count(Counter::Retransmits), world.count(Counter::Probes)), (3, 0));
}

#[test]
fn a_lost_repair_is_found_by_later_datagrams() {
    let mut world = World::warm(2);
    let (mut first, mut drops) = (None, 0);
    world.drop_if(move |from, _, datagram| {
        let Some((header, body)) = Header::parse(datagram) else { return false };
        let is_it = from == 0 && body.len() > 900 && *first.get_or_insert(header.seq) == header.seq;
        drops += u32::from(is_it);
        is_it && drops <= 2
    });
    world.transfer(0, 1, 200_000);
    assert_eq!((world.count(Counter::Retransmits), world.count(Counter::Probes)), (2, 0));
}

#[test]
fn probes_become_rare_when_a_peer_often_pauses() {
    let mut world = World::warm(2);
    for round in 0..2000 {
        if round % 20 == 0 {
            world.nodes[1].away_until = world.now() + 400 * MICROSECOND;
        }
        world.transfer(0, 1, 8);
        world.transfer(1, 0, 8);
    }
    assert!(
        world.count(Counter::Probes) < 40,
        "{} probes for 100 pauses",
        world.count(Counter::Probes)
    );
}

#[test]
fn a_peer_that_was_away_costs_neither_window_nor_quick_repair() {
    let mut world = World::warm(2);
    (0..4).for_each(|_| _ = world.transfer(0, 1, 1 << 20));
    let usual = world.transfer(0, 1, 1 << 20);
    world.nodes[1].away_until = world.now() + 20 * MILLISECOND;
    world.transfer(0, 1, 8192);
    assert!(world.transfer(0, 1, 1 << 20) <= usual * 11 / 10);
    world.idle_for(MILLISECOND);
    lose(&world, &[1]);
    assert!(world.transfer(0, 1, 8) < 4 * PROBE);
}

#[test]
fn a_small_message_overtakes_the_data_of_a_large_one() {
    let mut world = World::warm(2);
    let large = world.receive(1, Some(0), Some(9));
    world.send(0, 1, 9, vec![0; 16 << 20]);
    world.idle_for(20 * ROUND_TRIP);
    assert!(world.transfer(0, 1, 8) <= 2 * ROUND_TRIP);
    world.transfer(0, 1, 9000);
    assert!(!world.is_done(1, large));
}

#[test]
fn a_flush_waits_for_a_send_that_was_cancelled_too_late() {
    let mut world = World::warm(2);
    world.receive(1, Some(0), None);
    // The first has the RTS.
    let mut is_first = true;
    world.drop_if(move |from, _, datagram| {
        from == 0 && datagram.len() > 500 && !std::mem::take(&mut is_first)
    });
    let Sent::Started(send) = world.send(0, 1, 0, vec![0; 9000]) else { panic!("it was eager") };
    world.idle_for(MILLISECOND);
    world.collect(0, send).0.unwrap();
    world.run_until(|world| world.nodes[0].engine.is_flushed());
    assert!(matches!(world.nodes[0].engine.take_undelivered(), Err(Error::Undelivered { .. })));
}

#[test]
fn an_empty_message_that_is_cancelled_after_its_rts_is_not_delivered() {
    let limits = Limits { first_window: 0, ..Limits::for_peers(2) };
    let mut world = World::new(0, Faults::NONE, &[1024; 2], limits, 64);
    let Sent::Started(send) = world.send(0, 1, 0, vec![]) else { panic!("it was eager") };
    // The receiver waits for another tag, and so demands an RTS.
    world.receive(1, Some(0), Some(1));
    world.run_until(|world| world.count(Counter::MessagesAnnounced) == 1);
    world.idle_for(MILLISECOND);
    assert_eq!(world.collect(0, send).0, Err(Error::Cancelled));
    let receive = world.receive(1, Some(0), None);
    assert_eq!(world.finish(1, receive).0, Err(Error::Aborted { rank: Rank(0) }));
}

#[test]
fn a_long_wait_for_any_source_contacts_one_peer() {
    let mut world = World::new(0, Faults::NONE, &[1024; 16], Limits::for_peers(16), 64);
    world.receive(0, None, None);
    world.idle_for(5 * PEER_TIMEOUT);
    assert_eq!(world.nodes[0].engine.transport.table.present().count(), 1);
}

#[test]
fn the_ends_agree_on_the_smaller_mtu() {
    let mut world = World::new(0, Faults::NONE, &[4096, 512], Limits::for_peers(2), 512);
    world.transfer(0, 1, 100_000);
    world.transfer(1, 0, 100_000);
    assert_eq!(world.count(Counter::Retransmits), 0);
}

#[test]
fn datagrams_grow_to_what_the_path_carries_and_no_further() {
    let faults = Faults { safe_datagram: 548, ..Faults::NONE };
    let mut world = World::new(0, faults, &[8972; 2], Limits::for_peers(2), 512);
    world.drop_if(|_, _, datagram| datagram.len() > 1372);
    world.transfer(0, 1, 100_000);
    world.idle_for(1000 * MILLISECOND);
    let before = world.nodes[0].counters.get(Counter::DatagramsSent);
    world.transfer(0, 1, 100 * (1372 - 32));
    // The RTS, and then full datagrams.
    assert_eq!(world.nodes[0].counters.get(Counter::DatagramsSent) - before, 101);
    assert_eq!(world.count(Counter::Retransmits), 0);
}

#[test]
fn datagrams_shrink_with_their_path_and_grow_back() {
    // As on UDP and as on verbs, and with and without sealing.
    for (seed, safe_datagram) in (0..16).zip([548, usize::MAX, usize::MAX].into_iter().cycle()) {
        let faults = Faults { safe_datagram, ..Faults::NONE };
        let mut world = World::new(seed, faults, &[4096; 2], Limits::for_peers(2), 512);
        let datagrams = |world: &mut World| {
            world.idle_for(1000 * MILLISECOND);
            let before = world.nodes[0].counters.get(Counter::DatagramsSent);
            world.transfer(0, 1, 400_000);
            world.nodes[0].counters.get(Counter::DatagramsSent) - before
        };
        world.transfer(0, 1, 100_000);
        let (wide, start) = (datagrams(&mut world), world.now());
        world.drop_if(|_, _, datagram| datagram.len() > 1372);
        world.transfer(0, 1, 400_000);
        assert!(world.now().since(start) < 200 * MILLISECOND);
        assert!((299..310).contains(&datagrams(&mut world)));
        world.drop_if(|_, _, _| false);
        world.idle_for(31_000 * MILLISECOND);
        world.transfer(0, 1, 100_000);
        assert!(datagrams(&mut world) <= wide + 2);
    }
}

#[test]
fn a_silent_peer_is_lost_by_name_while_the_others_go_on() {
    let mut world = World::warm(3);
    world.nodes[1].away_until = Time::NEVER;
    let (start, receive) = (world.now(), world.receive(0, Some(1), None));
    (0..200).for_each(|_| _ = world.send(0, 1, 0, vec![0; 4000]));
    world.transfer(0, 2, 1 << 20);
    let error = world.finish(0, receive).0.unwrap_err();
    assert_eq!(
        error.to_string(),
        "rank 1 on host1 is lost: no answer for 10s (from port 0 to port 1)"
    );
    assert!((PEER_TIMEOUT..PEER_TIMEOUT * 5 / 4).contains(&world.now().since(start)));
    assert!(matches!(world.send(0, 1, 0, vec![]), Sent::Ended(Err(again)) if again == error));
    let undelivered = world.nodes[0].engine.take_undelivered();
    assert!(matches!(undelivered, Err(Error::Undelivered { rank: Rank(1), .. })));
    world.transfer(2, 0, 1 << 20);
}

#[test]
fn a_core_that_only_waits_notices_a_loss_once_for_any_source() {
    let mut world = World::warm(3);
    world.nodes[1].away_until = Time::NEVER;
    let first = world.receive(0, None, None);
    assert!(matches!(world.finish(0, first).0, Err(Error::PeerLost { rank: Rank(1), .. })));
    let second = world.receive(0, None, None);
    world.idle_for(3 * PEER_TIMEOUT);
    world.send(2, 0, 0, vec![]);
    assert_eq!(world.finish(0, second).0.unwrap().rank, Rank(2));
}

#[test]
fn a_path_that_drops_only_long_datagrams_is_a_loss_and_not_a_hang() {
    let mut world = World::warm(2);
    world.drop_if(|_, _, datagram| datagram.len() > 500);
    let receive = world.receive(1, Some(0), None);
    world.send(0, 1, 0, vec![0; 600]);
    assert!(matches!(world.finish(1, receive).0, Err(Error::PeerLost { .. })));
}

#[test]
fn a_peer_that_never_answers_is_unreachable_with_both_ends() {
    let mut world = World::new(0, Faults::NONE, &[1024; 2], Limits::for_peers(2), 64);
    world.drop_if(|from, _, _| from == 1);
    let Sent::Started(send) = world.send(0, 1, 0, vec![]) else { panic!("sent without a link") };
    assert_eq!(
        world.finish(0, send).0.unwrap_err().to_string(),
        "rank 1 on host1 was never reached: no answer for 10s (from port 0 to port 1)"
    );
}

#[test]
fn stopping_and_continuing_a_job_loses_no_peer() {
    let mut world = World::warm(2);
    lose(&world, &[1, 2, 3]);
    let receive = world.receive(1, Some(0), None);
    world.send(0, 1, 0, vec![]);
    for _ in 0..3 {
        world.step(world.now());
        world.switch.wire().now.0 += 100 * PEER_TIMEOUT;
    }
    world.finish(1, receive).0.unwrap();
    assert_eq!(world.count(Counter::PeersLost), 0);
}

#[test]
fn idle_peers_cost_no_datagrams() {
    let mut world = World::warm(3);
    let before = world.count(Counter::DatagramsSent);
    world.idle_for(5 * PEER_TIMEOUT);
    assert_eq!(world.count(Counter::DatagramsSent), before);
}

#[test]
fn datagrams_of_an_earlier_run_are_counted_and_dropped() {
    let (copies, seen) = std::sync::mpsc::channel();
    let mut earlier = World::new(77, Faults::NONE, &[1024; 2], Limits::for_peers(2), 64);
    earlier.drop_if(move |_, to, datagram| {
        to == 1 && datagram[0] >= DATA && copies.send(datagram.to_vec()).is_err()
    });
    (0..80).for_each(|_| _ = earlier.transfer(0, 1, 8));
    let mut world = World::warm(2);
    seen.try_iter().for_each(|datagram| world.switch.wire().inject(1, datagram));
    world.transfer(0, 1, 100);
    assert_eq!(world.count(Counter::Rejected), 80);
}

#[test]
fn the_link_id_that_one_peer_learns_is_unlike_anothers() {
    let (mut world, (ids, seen)) = (World::warm(3), std::sync::mpsc::channel());
    world.drop_if(move |_, to, datagram| {
        let (header, _) = Header::parse(datagram).unwrap();
        to == 0 && header.has(DATA) && ids.send(header.address.get()).is_err()
    });
    (1..3).for_each(|from| _ = world.transfer(from, 0, 8));
    let [first, second] = Vec::from_iter(seen.try_iter())[..] else { panic!() };
    assert!(((first ^ second) >> 24).count_ones() > 8, "{first:x}, {second:x}");
}

#[test]
fn a_peer_of_another_version_is_a_clear_error() {
    let mut world = World::new(0, Faults::NONE, &[1024; 2], Limits::for_peers(2), 64);
    world.nodes[1].away_until = Time::NEVER;
    let (key, fabric) = (Key::new(b"simulated"), FabricKind::Verbs);
    let hello = Handshake {
        sealing: Default::default(),
        on_path: None,
        is_hello: true,
        fabric,
        from: Rank(1).into(),
        to: Rank(0).into(),
        link_id: 1,
        max_datagram: 1024,
    };
    let mut bytes = hello.seal(&key);
    bytes[2] = 1;
    world.switch.wire().inject(0, key.seal(&bytes));
    let receive = world.receive(0, Some(1), None);
    let message = world.finish(0, receive).0.unwrap_err().to_string();
    assert!(
        message.starts_with("rank 1 on host1 was never reached: it speaks version 1"),
        "{message}"
    );
}

#[test]
fn a_peer_that_sends_a_malformed_frame_is_lost() {
    let mut world = World::warm(2);
    let peers = &mut world.nodes[0].engine.transport;
    let peer = peers.reach(Rank(1)).unwrap();
    assert!(
        peers
            .pack_with(peer, Body::eager_head(Default::default(), None, 9000).0, |out| out.fill(0))
    );
    let receive = world.receive(1, Some(0), None);
    let message = world.finish(1, receive).0.unwrap_err().to_string();
    assert_eq!(message, "rank 0 on host0 is lost: it sent a malformed frame");
}

#[test]
fn silent_peers_leave_the_pool_to_live_ones_and_lose_nothing_if_they_return() {
    const SILENT: std::ops::Range<usize> = 2..40;
    let mut world = World::new(0, Faults::NONE, &[1024; 40], Limits::for_peers(40), 64);
    (1..40).for_each(|other| _ = world.transfer(0, other, 8));
    world.idle_for(MILLISECOND);
    for other in SILENT {
        world.nodes[other].away_until = world.now() + PEER_TIMEOUT / 2;
        (0..2).for_each(|tag| _ = world.send(0, other, tag, crate::tests::pattern(tag, 8000)));
    }
    world.idle_for(PEER_TIMEOUT / 5);
    assert!(world.transfer(0, 1, 300_000) < 10 * MILLISECOND);
    for (other, tag) in SILENT.flat_map(|other| [(other, 0), (other, 1)]) {
        let receive = world.receive(other, Some(0), Some(tag));
        assert!(world.finish(other, receive).1 == crate::tests::pattern(tag, 8000));
    }
    world.close();
}

#[test]
fn a_link_is_at_full_speed_again_after_a_cut_of_two_seconds() {
    let mut world = World::warm(2);
    let time = |world: &mut World| (0..8).map(|_| world.transfer(0, 1, 1 << 20)).last().unwrap();
    let before = time(&mut world);
    let receive = world.receive(1, Some(0), Some(1));
    if let Sent::Started(send) = world.send(0, 1, 1, vec![7; 1 << 20]) {
        world.nodes[0].engine.release(Dropped::Request(Request::Message(send)));
    }
    world.idle_for(before / 2);
    world.drop_if(|_, _, _| true);
    world.idle_for(2000 * MILLISECOND);
    world.drop_if(|_, _, _| false);
    assert!(world.run_until(|world| world.is_done(1, receive)) < 70 * MILLISECOND);
    assert_eq!(world.collect(1, receive).1, vec![7; 1 << 20]);
    assert!(time(&mut world) <= before * 11 / 10);
}

#[test]
fn no_sender_starves_in_an_incast_on_a_tiny_ring() {
    for_each_seed(3, |seed| {
        let faults = Faults { loss: 0.02, reorder: 0.1, receive_ring: 8, ..Faults::NONE };
        let mut world = World::new(seed, faults, &[4096; 8], Limits::for_peers(8), 512);
        (1..8).for_each(|from| _ = world.transfer(from, 0, 8));
        let receives: Vec<_> = (1..8).map(|from| world.receive(0, Some(from), None)).collect();
        (1..8).for_each(|from| _ = world.send(from, 0, 0, vec![from as u8; 4 << 20]));
        let first = world.run_until(|world| receives.iter().any(|&it| world.is_done(0, it)));
        let rest = world.run_until(|world| receives.iter().all(|&it| world.is_done(0, it)));
        // One after another, the rest would take six times as long as the first.
        assert!(rest < 2 * first, "{first} ns, and then {rest}");
        for (from, receive) in (1..).zip(receives) {
            assert!(world.finish(0, receive).1 == vec![from; 4 << 20]);
        }
        assert_eq!(world.count(Counter::PeersLost), 0);
    });
}

#[test]
fn whichever_datagrams_of_a_short_job_are_lost_it_ends_with_its_message() {
    for lost in 0..1_u32 << 11 {
        let mut world = World::new(0, Faults::NONE, &[1024; 2], Limits::for_peers(2), 64);
        let mut fates = lost;
        world.drop_if(move |_, _, _| {
            let is_lost = fates & 1 == 1;
            fates >>= 1;
            is_lost
        });
        world.transfer(0, 1, 8);
        world.close();
    }
}
