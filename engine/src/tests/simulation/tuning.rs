//! The measurement behind the switch-over points, in virtual time on a model of a 100 Gb/s network.
//! `cargo test -p spinwire switch_over -- --ignored --nocapture` prints it.

use super::collectives::sum;
use super::*;
use crate::protocol::collective::{Kind, Order, Tuning};
use crate::reduction::Method;

/// 2 µs from port to port, 12.5 GB/s and 10 million datagrams a second.
const NETWORK: Faults =
    Faults { latency: 2 * MICROSECOND, pace: [100, 80], receive_ring: 4096, ..Faults::NONE };

/// The credit that happens to be left decides whether a transfer waits for a CTS, so one run says little.
const RUNS: Nanos = 6;

/// Moves a point to one extreme or the other.
type Point = fn(&mut Tuning, usize);

/// How long a collective takes on average with blocks of `len` bytes.
fn time(world: &mut World, kind: Kind, len: usize) -> Nanos {
    use Kind::*;
    let (ranks, mut order): (usize, Order<'_>) = (world.nodes.len(), sum::<u8>(kind));
    if matches!(kind, Broadcast | Gather | Allgather | Alltoall) {
        order.method = Method::None;
    }
    let has_all =
        |rank| matches!((kind, rank), (Gather, 0) | (Allgather | Alltoall | ReduceScatter, _));
    let data = |rank| vec![1_u8; if has_all(rank) { len * ranks } else { len }];
    // The first makes contact and opens the congestion windows.
    world.everywhere(&order, data);
    (0..RUNS).map(|_| world.everywhere(&order, data).1).sum::<Nanos>() / RUNS
}

#[test]
#[ignore = "slow"]
fn no_switch_over_point_is_far_from_the_best() {
    let rooted: Point = |tuning, to| (tuning.short_rooted, tuning.short_rooted_for_few) = (to, to);
    let bundles: Point = |tuning, to| (tuning.short_block, tuning.many) = (to, 0);
    // With the least and the greatest length to try, as powers of two.
    let points: [(Kind, Point, [u32; 2]); 10] = [
        (Kind::Reduce, |tuning, to| tuning.wide_reduction = to, [11, 15]),
        (Kind::Allreduce, |tuning, to| tuning.short_allreduce = to, [12, 18]),
        (Kind::Reduce, rooted, [13, 19]),
        (Kind::Broadcast, rooted, [13, 19]),
        (Kind::Allreduce, |tuning, to| tuning.ring_allreduce = to, [17, 21]),
        (Kind::Allgather, |tuning, to| tuning.ring_allgather = to, [12, 18]),
        (Kind::ReduceScatter, |tuning, to| tuning.ring_reduce_scatter = to, [7, 15]),
        (Kind::Gather, bundles, [5, 11]),
        (Kind::Alltoall, bundles, [5, 11]),
        (Kind::Scan, |tuning, to| tuning.segment = to.max(32 << 10), [17, 21]),
    ];
    let mut worst = 0.0_f64;
    for ranks in [4, 7, 16, 27, 64] {
        let limits = Limits::for_peers(ranks as u32);
        let mut world = World::new(0, NETWORK, &vec![4096; ranks], limits, 1024);
        world.pass_time = 200;
        for (kind, point, [least, most]) in points {
            print!("{ranks} ranks, {kind:?}:");
            let blocks =
                if matches!(kind, Kind::Allgather | Kind::ReduceScatter) { ranks } else { 1 };
            let lengths = (least..=most).step_by(2).map(|bits| 1_usize << bits);
            for len in lengths.filter(|len| len * blocks * ranks <= 16 << 20) {
                let [chosen, long, short] = [None, Some(0), Some(usize::MAX)].map(|extreme| {
                    let mut tuning = Tuning::MEASURED;
                    extreme.into_iter().for_each(|to| point(&mut tuning, to));
                    world.tune(tuning);
                    time(&mut world, kind, len) as f64 / 1000.0
                });
                print!(" {len} B {chosen:.0} µs ({short:.0}, {long:.0});");
                worst = worst.max(chosen / long.min(short));
            }
            println!();
        }
    }
    assert!(worst < 1.5, "a choice takes {worst} times as long as the other");
}
