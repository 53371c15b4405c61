//! Making groups, losing their members, and going on with the rest.

use super::*;
use crate::{Group, Op};

over! { [shm, storm, udp, slow_verbs]:
    groups_have_the_members_and_order_that_were_asked_for,
    a_rank_that_fails_is_named_and_one_that_closes_is_left_out,
    a_shrink_and_an_operation_outlive_a_deadline,
    closing_after_a_broadcast_waits_for_nobodys_close,
    closing_in_time_reports_an_unfinished_collective,
    a_watch_ends_waits_for_messages_and_in_other_groups,
}
over! { [shm, storm, slow_udp, slow_verbs]:
    a_crash_revokes_its_groups_and_the_survivors_go_on,
}

/// The members' ranks in the job, as a collective finds them.
fn census(core: &mut Core, group: &Group) -> Result<Vec<u32>> {
    let mut ranks = vec![0; group.size()];
    group.allgather().run(core, &[core.rank().0], &mut ranks)?;
    assert!(ranks.iter().eq(group.members().iter().map(|rank| &rank.0)));
    assert_eq!(group.members()[group.index()], core.rank());
    Ok(ranks)
}

fn groups_have_the_members_and_order_that_were_asked_for(over: Over) {
    over.job(5, |core| {
        let (world, own) = (core.world(), core.rank().0);
        let half = world.split(core, u64::from(own % 2), -i64::from(own))?;
        assert_eq!(census(core, &half)?, [&[4, 2, 0][..], &[3, 1]][own as usize % 2]);
        let first = half.split(core, half.index() as u64 / 2, 7)?;
        assert_eq!(
            census(core, &first)?,
            [&[0][..], &[3, 1], &[4, 2], &[3, 1], &[4, 2]][own as usize]
        );
        match world.subgroup(core, &[Rank(3), Rank(0), Rank(4)])? {
            Some(some) => {
                assert_eq!(census(core, &some)?, [3, 0, 4]);
                let (mut root, mut before) = ([own], vec![0; some.index().min(1)]);
                some.broadcast(Rank(4)).run_in_place(core, &mut root)?;
                some.exclusive_scan(Op::Sum).run(core, &[own], &mut before)?;
                assert_eq!((root, before), ([4], vec![3; some.index().min(1)]));
            }
            None => assert!([1, 2].contains(&own)),
        }
        assert!(world.subgroup(core, &[])?.is_none());

        // The same collective on two groups, started in different orders.
        let mut groups = [(0, world.split(core, 0, 0)?), (1, world.split(core, 0, 0)?)];
        groups.rotate_left(own as usize % 2);
        let sums = groups
            .map(|(n, group)| (n, group.allreduce(Op::Sum).start_in_place(core, vec![n + 1])));
        for (n, mut sum) in sums {
            assert_eq!(sum.wait(core)?, [5 * (n + 1)]);
        }
        for list in [[Rank(0), Rank(0)], [Rank(0), Rank(5)]] {
            let result = world.split(core, 0, 0)?.subgroup(core, &list);
            assert!(matches!(result, Err(Error::InvalidArgument { .. })));
        }
        Ok(())
    });
}

fn on_threads(seats: Vec<Seat>, program: fn(Core) -> Result<()>) -> Result<()> {
    let start = |seat: Seat| std::thread::spawn(move || program(seat.open()?));
    let threads: Vec<_> = seats.into_iter().map(start).collect();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap())
}

fn a_crash_revokes_its_groups_and_the_survivors_go_on(over: Over) {
    let program = |mut core: Core| {
        let (mut group, own) = (core.world(), core.rank().0);
        let apart = group.split(&mut core, u64::from(own == 2 || own == 4), 0)?;
        for dead in [0, 3] {
            if own == dead {
                // Everyone has finished the collectives before.
                for &rank in group.members().iter().filter(|rank| rank.0 != own) {
                    core.recv(rank, Tag(0), &mut [])?;
                }
                core.crash();
                return Ok(());
            }
            let mut pending = group.allreduce(Op::Sum).start_in_place(&mut core, vec![1_u8; LARGE]);
            core.send(Rank(dead), Tag(0), &[])?;
            let error = pending.wait(&mut core).unwrap_err();
            assert!(matches!(error, Error::Revoked { rank, .. } if rank == Rank(dead)), "{error}");
            assert_eq!(pending.output().len(), LARGE);
            assert!(matches!(group.barrier().run(&mut core), Err(Error::Revoked { .. })));
            group = group.shrink(&mut core)?;
            assert_eq!(
                census(&mut core, &group)?,
                if dead == 0 { &[1, 2, 3, 4][..] } else { &[1, 2, 4] }
            );
        }
        // A group that was shrunk can be shrunk again, and one that lost nobody is whole.
        let again = core.world().shrink(&mut core)?;
        assert_eq!(census(&mut core, &again)?, [1, 2, 4]);
        assert_eq!(census(&mut core, &apart).ok(), (own != 1).then(|| vec![2, 4]));
        // The message to a dead rank may not have been acknowledged.
        assert!(matches!(core.close(), Ok(()) | Err(Error::Undelivered { .. })));
        Ok(())
    };
    let config = Config::default().cores(5).peer_timeout(Duration::from_secs(2));
    over.with_seats(config, move |seats, _| on_threads(seats, program)).unwrap();
}

fn a_rank_that_fails_is_named_and_one_that_closes_is_left_out(over: Over) {
    let job = over.try_job(Config::default().cores(4), |core, _| {
        if core.rank() == Rank(3) {
            return Err(Error::Cancelled);
        }
        let error = core.barrier().unwrap_err();
        assert!(matches!(error, Error::Revoked { rank: Rank(3), is_lost: true, .. }), "{error}");
        if !is_first(core) {
            let rest = core.world().shrink(core).unwrap();
            assert_eq!(census(core, &rest), Ok(vec![1, 2]));
        }
        Ok(())
    });
    assert_eq!(job, Err(Error::Cancelled));
}

fn a_shrink_and_an_operation_outlive_a_deadline(over: Over) {
    over.job(2, |core| {
        let world = core.world();
        (!is_first(core)).then(|| meet(core)).transpose()?;
        let mut sum = world.allreduce(Op::Sum).start_in_place(core, vec![1]);
        if is_first(core) {
            assert_eq!(
                core.with_timeout(A_WHILE, |core| sum.wait(core).map(drop)),
                Err(Error::TimedOut)
            );
            assert_eq!(
                core.with_timeout(A_WHILE, |core| world.shrink(core).map(drop)),
                Err(Error::TimedOut)
            );
            meet(core)?;
        }
        assert_eq!(sum.wait(core)?, [2]);
        let both = world.shrink(core)?;
        assert_eq!(census(core, &both)?, [0, 1]);
        Ok(())
    });
}

fn closing_after_a_broadcast_waits_for_nobodys_close(over: Over) {
    over.job(3, |core| {
        let mut data = [core.rank().0 + 7];
        core.broadcast(&mut data, Rank(0))?;
        assert_eq!(data, [7]);
        if !is_first(core) {
            assert_eq!(core.recv(Rank(0), Tag(0), &mut []), Err(Error::PeerLeft { rank: Rank(0) }));
            for _ in 0..3 {
                let split = core.world().split(core, 0, 0).map(drop);
                for result in [split, core.barrier()] {
                    assert!(matches!(
                        result,
                        Err(Error::Revoked { rank: Rank(0), is_lost: false, .. })
                    ));
                }
            }
        }
        Ok(())
    });
}

fn closing_in_time_reports_an_unfinished_collective(over: Over) {
    let program = |mut core: Core| {
        if !is_first(&core) {
            assert!(matches!(core.recv(Rank(0), Tag(0), &mut []), Err(Error::PeerLost { .. })));
            return Ok(());
        }
        core.ping(Rank(1))?;
        drop(core.world().broadcast(Rank(0)).start_in_place(&mut core, vec![0_u8; LARGE]));
        assert!(matches!(
            core.close_within(A_WHILE),
            Err(Error::Undelivered { rank: Rank(1), .. })
        ));
        Ok(())
    };
    over.with_seats(Config::default().cores(2), move |seats, _| on_threads(seats, program))
        .unwrap();
}

fn a_watch_ends_waits_for_messages_and_in_other_groups(over: Over) {
    over.job(4, |core| {
        let world = core.world();
        let other = world.split(core, 0, 0)?;
        let result = world.watch(core, |core| match core.rank().0 {
            0 => {
                (1..4).try_for_each(|rank| core.recv(Rank(rank), Tag(1), &mut []).map(drop))?;
                world.revoke(core).and_then(|()| core.barrier())
            }
            rank => core.send(Rank(0), Tag(1), &[]).and_then(|()| match rank {
                1 => core.recv(Rank(0), Tag(0), &mut []).map(drop),
                2 => core.send(Rank(0), Tag(0), &[0; LARGE]),
                _ => other.barrier().run(core),
            }),
        });
        assert_eq!(result.unwrap_err().to_string(), "the group is revoked: rank 0 revoked it");
        let all = world.shrink(core)?;
        assert_eq!(census(core, &all)?, [0, 1, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_group_serves_only_its_own_core() {
    let [mut first, mut second] =
        [(); 2].map(|()| Core::open(Config::default().pin(false)).unwrap());
    let world = first.world();
    let mut sum = world.allreduce(Op::Sum).start_in_place(&mut first, vec![4]);
    assert!(matches!(world.barrier().run(&mut second), Err(Error::InvalidArgument { .. })));
    assert!(matches!(sum.wait(&mut second), Err(Error::InvalidArgument { .. })));
    assert_eq!(sum.wait(&mut first).unwrap(), [4]);
}

#[test]
fn arguments_that_do_not_fit_are_named() {
    type Call = fn(&mut Core, &Group) -> Result<()>;
    let calls: [(Call, &str); 5] = [
        (|core, group| group.broadcast(Rank(2)).run_in_place(core, &mut [0]), "the root is not"),
        (
            |core, group| group.alltoallv(&[1, 1], &[0, 0]).run(core, &[0; 2], &mut []),
            "as much as it receives",
        ),
        (
            |core, group| group.allgatherv(&[usize::MAX, 2]).run_in_place(core, &mut [0]),
            "the sum of its counts",
        ),
        (|core, group| group.reduce_scatter(Op::Min).run(core, &[0; 4], &mut [0]), "own block"),
        (
            |core, group| group.allgather().run_in_place(core, &mut [[0_u8; 0]; 2]),
            "at least one byte",
        ),
    ];
    Over::Shm.job(2, move |core| {
        for (call, reason) in calls {
            let group = core.world().split(core, 0, 0)?;
            let error = call(core, &group).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
        Ok(())
    });
}
