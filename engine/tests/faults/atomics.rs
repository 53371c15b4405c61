//! One counter that ranks on every transport add to.

use spinwire::{Counter, FabricKind, Op, Rank};

use crate::job::{Job, as_rank};

crate::on! { [udp, verbs]: eight_ranks_on_mixed_transports_lose_no_addition }

fn eight_ranks_on_mixed_transports_lose_no_addition(fabric: &str) {
    as_rank(|core, part| {
        let (additions, world, rank) = (part.parse::<u64>().unwrap(), core.world(), core.rank().0);
        let mut window = world.alloc_window::<u64>(core, 1)?;
        // Each old value is seen once, so their sum shows a repeat that makes up for a loss.
        let mut sums = [0, 0, 0];
        for _ in 0..additions / 50 {
            let counter = window.at(0)?;
            let mut started = Vec::from_iter((0..49).map(|_| counter.ifetch_add(core, 0, 1)));
            sums[0] += counter.fetch_add(core, 0, 1)?;
            core.wait_all(&mut started)?;
            sums[0] += started.iter().map(|it| it.data()[0]).sum::<u64>();
            // Those that map the counter would otherwise end before the others begin.
            if rank < 4 {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        window.fence(core)?;
        let total = 8 * additions;
        assert_eq!(window.at(0)?.load(core, 0)?, total);
        assert!(rank == 0 || (core.fabric_to(Rank(0)) == Some(FabricKind::Shm)) == (rank < 4));
        sums[1..].copy_from_slice(
            &[Counter::Retransmits, Counter::Duplicates].map(|it| core.counters().get(it)),
        );
        core.allreduce(&mut sums, Op::Sum)?;
        assert!(sums[0] == total * (total - 1) / 2 && sums[1] > 0 && sums[2] > 0, "{sums:?}");
        window.fence(core)
    });
    let job = Job::new(fabric, 8, 10_000);
    let mut job = job.with("FAULTS", "loss=2%,duplicate=2%,reorder=2%");
    for rank in 0..8 {
        job.start_one(&format!(
            "export SPINWIRE_FABRIC={}{fabric}",
            if rank < 4 { "shm," } else { "" }
        ));
    }
    job.finish();
}
