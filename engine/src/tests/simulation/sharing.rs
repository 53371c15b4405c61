//! No protocol starves another on a slow link.

use super::*;
use crate::protocol::collective::{GroupId, Kind, Order};
use crate::reduction::Form;

const LONG: usize = 1 << 20;

/// Two ranks at 1 Gbit/s, and how long a long message takes them alone.
fn slow_pair() -> (World, Nanos) {
    let faults = Faults { pace: [0, 8 * MICROSECOND], ..Faults::NONE };
    let mut world = World::new(0, faults, &[1024; 2], Limits::for_peers(2), 512);
    let alone = world.transfer(0, 1, LONG);
    (world, alone)
}

#[test]
fn a_message_gets_its_share_beside_broadcasts() {
    for (count, len) in [(16, LONG), (4000, 4000)] {
        let (mut world, alone) = slow_pair();
        let order = Order::new(Kind::Broadcast, Form::of::<u8>());
        for rank in (0..2).cycle().take(2 * count) {
            world.start((rank, GroupId::WORLD), &order, None, vec![0_u8; len]);
        }
        world.idle_for(MILLISECOND);
        assert!(world.transfer(0, 1, LONG) < 3 * alone, "beside broadcasts of {len} bytes");
    }
}

#[test]
fn a_broadcast_gets_its_share_beside_messages() {
    for (count, len) in [(16, LONG), (4000, 4000)] {
        let (mut world, alone) = slow_pair();
        for _ in 0..count {
            world.receive(1, Some(0), Some(1));
            world.send(0, 1, 1, vec![0; len]);
        }
        world.idle_for(MILLISECOND);
        let order = Order::new(Kind::Broadcast, Form::of::<u8>());
        let (_, took) = world.everywhere(&order, |_| vec![0_u8; LONG]);
        assert!(took < 3 * alone, "beside messages of {len} bytes");
    }
}
