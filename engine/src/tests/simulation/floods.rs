//! A sender of small messages that outruns its receiver.

use std::collections::VecDeque;

use super::*;

const UNMATCHED_RTS: u64 = 1000;

/// Rank 0 always has more sends under way than credit and unmatched RTS allow.
struct Flood {
    world: World,
    sends: VecDeque<RequestId>,
    sent: u64,
    received: u64,
}

impl Flood {
    fn stalled() -> Flood {
        let limits = Limits {
            first_window: 32 << 10,
            max_window: 64 << 10,
            unmatched_rts: UNMATCHED_RTS as u32,
            ..Limits::for_peers(2)
        };
        let world = World::new(0, Faults::NONE, &[1024; 2], limits, 512);
        let mut flood = Flood { world, sends: VecDeque::new(), sent: 0, received: 0 };
        flood.top_up();
        flood.world.run_until(|world| world.count(Counter::SendStalls) > 0);
        flood
    }

    fn top_up(&mut self) {
        while let Some(&send) = self.sends.front().filter(|&&send| self.world.is_done(0, send)) {
            self.world.collect(0, send).0.unwrap();
            self.sends.pop_front();
        }
        while self.sent < self.received + 2 * UNMATCHED_RTS {
            if let Sent::Started(send) = self.world.send(0, 1, 0, self.sent.to_le_bytes().into()) {
                self.sends.push_back(send);
            }
            self.sent += 1;
        }
    }

    /// Receives one at a time with a pause between, and returns how many went by rendezvous
    /// meanwhile.
    fn receive(&mut self, count: u64, pause: Nanos) -> u64 {
        let before = self.world.count(Counter::MessagesAnnounced);
        for _ in 0..count {
            assert_eq!(self.take(0), self.received.to_le_bytes());
            self.received += 1;
            self.top_up();
            self.world.idle_for(pause);
        }
        self.world.count(Counter::MessagesAnnounced) - before
    }

    fn take(&mut self, tag: u64) -> Vec<u8> {
        let receive = self.world.receive(1, Some(0), Some(tag));
        while !self.world.is_done(1, receive) {
            assert!(self.world.now() < Time(PEER_TIMEOUT), "no progress");
            self.world.idle_for(MICROSECOND);
        }
        self.world.collect(1, receive).1
    }
}

#[test]
fn a_flood_goes_back_to_eager_messages_once_its_receiver_is_brisk() {
    let mut flood = Flood::stalled();
    flood.receive(10 * UNMATCHED_RTS, MICROSECOND);
    assert_eq!(flood.receive(30 * UNMATCHED_RTS, MICROSECOND), 0);
}

#[test]
fn a_slow_receiver_finds_every_message_waiting_for_it() {
    let mut flood = Flood::stalled();
    let start = flood.world.now();
    flood.receive(2 * UNMATCHED_RTS, MILLISECOND);
    assert!(flood.world.now().since(start) < 2 * UNMATCHED_RTS * (MILLISECOND + 5 * MICROSECOND));
}

#[test]
fn a_flood_whose_receiver_pauses_now_and_then_stays_eager() {
    let mut flood = Flood::stalled();
    for _ in 0..10 {
        assert_eq!(flood.receive(3 * UNMATCHED_RTS, MICROSECOND), 0);
        flood.world.idle_for(30 * MILLISECOND);
    }
}

#[test]
fn a_message_behind_a_flood_arrives_when_its_receiver_turns_to_it() {
    let mut flood = Flood::stalled();
    flood.receive(10 * UNMATCHED_RTS, MICROSECOND);
    // What is left is beyond credit, and within the unmatched RTS.
    for number in flood.received..flood.sent - UNMATCHED_RTS / 2 {
        assert_eq!(flood.take(0), number.to_le_bytes());
    }
    flood.world.send(0, 1, 1, vec![7]);
    let start = flood.world.now();
    assert_eq!(flood.take(1), [7]);
    let delay = flood.world.now().since(start);
    assert!((MILLISECOND..21 * MILLISECOND).contains(&delay), "{delay} ns");
}
