//! A sender that nobody receives from.

use std::time::Duration;

use spinwire::{Core, Error, Rank, Result, Tag};

use crate::job::{Job, TIME_LIMIT, as_rank, report, resident};

crate::on! { [shm, slow_udp, xdp, verbs]: a_flood_is_held_back_in_bounded_memory_and_troubles_nobody }

const FLOOD: Tag = Tag(0);
const ASIDE: Tag = Tag(1);

fn flood(core: &mut Core, count: u64) -> Result<()> {
    let mut was_held_back = false;
    for number in 0..count {
        let send = |core: &mut Core| core.send(Rank(0), FLOOD, &number.to_le_bytes());
        if !was_held_back {
            match core.with_timeout(Duration::from_millis(300), send) {
                Err(Error::TimedOut) => was_held_back = true,
                sent => {
                    sent?;
                    continue;
                }
            }
            core.send(Rank(2), ASIDE, &[])?;
        }
        send(core)?;
    }
    assert!(was_held_back);
    Ok(())
}

/// It answers the bystander while the flood stands, and takes that only afterwards.
fn endure(core: &mut Core, count: u64) -> Result<()> {
    for _ in 0..100 {
        let ping = core.irecv_alloc(Rank(2), ASIDE);
        while !core.test(&ping) {
            std::thread::yield_now();
        }
        core.send(Rank(2), ASIDE, &[])?;
    }
    let mut bytes = [0; 8];
    (0..count).try_for_each(|number| {
        core.recv(Rank(1), FLOOD, &mut bytes).map(|_| assert_eq!(bytes, number.to_le_bytes()))
    })
}

fn stand_by(core: &mut Core) -> Result<()> {
    core.recv(Rank(1), ASIDE, &mut [])?;
    (0..100).try_for_each(|_| {
        core.send(Rank(0), ASIDE, &[])?;
        core.recv(Rank(0), ASIDE, &mut []).map(drop)
    })
}

fn a_flood_is_held_back_in_bounded_memory_and_troubles_nobody(fabric: &str) {
    let count = crate::size(fabric, [10_000_000, 200_000, 70_000]);
    as_rank(|core, _| {
        core.barrier()?;
        let before = resident();
        match core.rank().0 {
            0 => endure(core, count)?,
            1 => flood(core, count)?,
            _ => stand_by(core)?,
        }
        let growth = resident().saturating_sub(before);
        report(&format!("flood: rank {} grew by {growth} KiB", core.rank()));
        assert!(growth < 32 << 10);
        Ok(())
    });
    let log =
        Job::new(fabric, 3, "").start().finish_within(3, TIME_LIMIT * (1 + count as u32 / 500_000));
    log.lines().filter(|line| line.contains("flood:")).for_each(|line| println!("{fabric} {line}"));
}
