//! Collectives in all their forms, and what goes on around them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use zerocopy::IntoBytes;

use super::*;
use crate::tests::cases::{self, Case, Visitor};
use crate::{CustomOp, Element, Group, Op};

over! { [shm, storm, udp, slow_verbs]:
    every_collective_matches_a_sequential_reference,
    many_in_flight_may_be_waited_for_in_any_order,
    a_flood_of_messages_or_broadcasts_holds_up_no_other_group,
    a_collective_goes_on_while_its_core_computes,
    a_custom_operation_runs_only_on_its_cores_thread,
    ranks_that_disagree_see_both_collectives,
    ranks_that_only_send_learn_of_a_mismatch_at_close,
    a_rank_that_gives_up_releases_the_others,
    structs_are_moved_and_reduced,
    an_alltoallv_exchanges_its_own_counts,
    a_root_that_lags_takes_what_was_sent_ahead,
}
over! { [shm]: an_error_about_a_length_names_the_buffer_and_the_numbers, arrays_of_other_numbers_are_a_mismatch }

/// Plays this rank's part of each case, in a form that it chooses for itself.
struct Player<'a> {
    core: &'a mut Core,
    group: Group,
    random: fastrand::Rng,
}

impl Visitor for Player<'_> {
    fn visit<T: Element>(&mut self, case: Case<T>) {
        let (core, me) = (&mut *self.core, self.group.index());
        let Some(collective) = case.describe(&self.group) else {
            let barrier = self.group.barrier();
            return match self.random.bool() {
                true => barrier.run(core).unwrap(),
                false => _ = barrier.start(core).wait(core).unwrap(),
            };
        };
        // Each is made twice, to try a plan that is kept.
        let (part, is_blocking) = (&case.parts[me], self.random.bool());
        let mut prepared = match part.input.clone() {
            Some(input) => collective.prepare(core, input, part.output.clone()),
            None => collective.prepare_in_place(core, part.output.clone()),
        };
        for _ in 0..2 {
            let mut output = part.output.clone();
            match (&part.input, is_blocking) {
                (input, _) if self.random.u8(..4) == 0 => core
                    .scope(|scope| match input {
                        Some(input) => scope.start(collective, input, &mut output).map(drop),
                        None => scope.start_in_place(collective, &mut output).map(drop),
                    })
                    .unwrap(),
                (Some(input), true) => collective.run(core, input, &mut output).unwrap(),
                (None, true) => collective.run_in_place(core, &mut output).unwrap(),
                (input, false) => {
                    prepared.input_mut().copy_from_slice(input.as_ref().unwrap_or(&output));
                    prepared.start(core).unwrap();
                    output = prepared.wait(core).unwrap().to_vec();
                }
            }
            case.check(me, output.as_bytes());
        }
    }
}

fn every_collective_matches_a_sequential_reference(over: Over) {
    // Emulated guests are a hundred times slower.
    let count = if matches!(over, Over::Shm | Over::Udp) { 150 } else { 40 };
    for size in [1, 2, 5] {
        over.job(size, move |core| {
            let (group, random) = (core.world(), fastrand::Rng::with_seed(core.rank().0.into()));
            let (mut player, mut shared) =
                (Player { core, group, random }, fastrand::Rng::with_seed(size.into()));
            for case in 0..count {
                let most = if case % 5 == 0 { 20_000 } else { 200 };
                cases::random(&mut shared, size as usize, most, &mut player);
            }
            Ok(())
        });
    }
}

fn many_in_flight_may_be_waited_for_in_any_order(over: Over) {
    over.job(3, |core| {
        let (world, own) = (core.world(), u64::from(core.rank().0));
        let len = |n: u64| if n.is_multiple_of(16) { 5000 } else { 3 };
        let start =
            |n| (n, world.allreduce(Op::Sum).start_in_place(core, vec![n * 10 + own; len(n)]));
        let mut flying: Vec<_> = (0..100).map(start).collect();
        assert!(matches!(flying[0].1.start(core), Err(Error::InvalidArgument { .. })));
        fastrand::Rng::with_seed(own).shuffle(&mut flying);
        // One that is dropped still takes part.
        flying.truncate(90);
        for (n, mut sum) in flying {
            while n % 2 == 0 && !sum.test(core) {}
            assert_eq!(sum.wait(core)?, vec![n * 30 + 3; len(n)]);
            assert_eq!(sum.into_vectors().1.len(), len(n));
        }
        Ok(())
    });
}

fn a_flood_of_messages_or_broadcasts_holds_up_no_other_group(over: Over) {
    over.job(2, |core| {
        let world = core.world();
        let copy = world.split(core, 0, 0)?;
        let flood = |core: &mut Core| {
            let data = |n| if is_first(core) { pattern(n, 4000) } else { vec![0; 4000] };
            let data: Vec<_> = (0..300).map(data).collect();
            data.into_iter()
                .map(|data| copy.broadcast(Rank(0)).start_in_place(core, data))
                .collect::<Vec<_>>()
        };
        // Each is more than its credit.
        let early = is_first(core).then(|| flood(core));
        (0..300).try_for_each(|n| core.send(other(core), Tag(n), &pattern(n, 4000)))?;
        core.barrier()?;
        for (n, mut broadcast) in (0..).zip(early.unwrap_or_else(|| flood(core))) {
            assert!(broadcast.wait(core)? == pattern(n, 4000));
            expect(core, other(core), n, n, 4000)?;
        }
        assert_eq!(core.try_probe(other(core), Tags::Any).ok().flatten(), None);
        Ok(())
    });
}

fn a_collective_goes_on_while_its_core_computes(over: Over) {
    let is_done = AtomicBool::new(false);
    over.job(3, move |core| {
        let mut sum = core.world().allreduce(Op::Sum).start_in_place(core, vec![1_u8; LARGE]);
        while is_first(core) && !is_done.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(sum.wait(core)?.iter().all(|&sum| sum == 3));
        is_done.store(true, SeqCst);
        Ok(())
    });
}

fn a_custom_operation_runs_only_on_its_cores_thread(over: Over) {
    over.job(2, |core| {
        let home = std::thread::current().id();
        let last = CustomOp::new("last", move |_, higher: u32| {
            assert_eq!(std::thread::current().id(), home);
            higher
        });
        let own = core.rank().0;
        let mut result = core.world().allreduce(&last).start_in_place(core, vec![own; 9000]);
        std::thread::sleep(A_WHILE * own);
        assert_eq!(result.wait(core)?, [1; 9000]);

        let panics = CustomOp::new("panics", move |a: u8, _| {
            if own == 1 { std::panic::resume_unwind(Box::new(())) } else { a }
        });
        let error = core.allreduce(&mut [0], &panics).and_then(|()| core.barrier()).unwrap_err();
        assert_eq!(error.to_string(), "the group is revoked: rank 1 panicked within a collective");
        Ok(())
    });
}

fn ranks_that_disagree_see_both_collectives(over: Over) {
    type Call = fn(&mut Core, &Group, u32) -> Result<()>;
    let calls: [(Call, [&str; 2]); 9] = [
        (
            |core, group, odd| {
                let op = CustomOp::new(["a", "b"][odd as usize], u8::max);
                group.allreduce(&op).run_in_place(core, &mut [1])
            },
            ["name has checksum 0061)", "name has checksum 0062)"],
        ),
        (
            |core, group, odd| {
                group
                    .allreduce(Op::Sum)
                    .run_in_place(core, &mut vec![1.0; 1 + 99_999 * odd as usize])
            },
            ["allreduce(1 f64, Sum)", "rank 2 called allreduce(100000 f64, Sum)"],
        ),
        (
            |core, group, odd| {
                group
                    .allreduce([Op::Min, Op::Max][odd as usize])
                    .run_in_place(core, &mut [[1_u8; 2]])
            },
            ["allreduce(1 [u8; 2], Min)", "rank 2 called allreduce(1 [u8; 2], Max)"],
        ),
        (
            |core, group, odd| match odd {
                0 => group.scan(Op::Sum).run_in_place(core, &mut [1_u32]),
                _ => group.barrier().run(core),
            },
            ["scan(1 u32, Sum)", "rank 2 called barrier"],
        ),
        (
            |core, group, odd| {
                group.broadcast::<i64>(Rank(2 - 2 * odd)).run_in_place(core, &mut [])
            },
            ["broadcast(0 i64, root 2)", "rank 2 called broadcast(0 i64, root 0)"],
        ),
        (
            |core, group, odd| {
                let own = vec![1_u16; 1 + odd as usize];
                group.gatherv(Rank(0), &[1; 3]).run(core, &own, &mut [0; 3])
            },
            [
                "rank 2 called gatherv(u16, root 0) with a count of 2 for rank 0",
                "a count of 1 from rank 2",
            ],
        ),
        (
            |core, group, odd| {
                let own = vec![1_u8; 20_000 + 10_000 * odd as usize];
                group.gatherv(Rank(0), &[20_000; 3]).run(core, &own, &mut vec![0; 60_000])
            },
            ["with a count of 30000 for rank 0", "a count of 20000 from rank 2"],
        ),
        (
            |core, group, odd| {
                let own = vec![1_u8; 20_000 - 3616 * odd as usize];
                group.gatherv(Rank(0), &[20_000; 3]).run(core, &own, &mut vec![0; 60_000])
            },
            ["with a count of 16384 for rank 0", "a count of 20000 from rank 2"],
        ),
        (
            |core, group, odd| group.subgroup(core, &[Rank(0), Rank(1 + odd)]).map(drop),
            ["called subgroup(a list", "rank 2 called subgroup("],
        ),
    ];
    over.job(3, move |core| {
        for (call, parts) in calls {
            let group = core.world().split(core, 0, 0)?;
            let odd = core.rank().0 / 2;
            let error =
                call(core, &group, odd).and_then(|()| group.barrier().run(core)).unwrap_err();
            assert!(matches!(error, Error::Mismatch { .. }), "{error}");
            assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
            assert_eq!(group.barrier().run(core), Err(error));
        }
        core.barrier()
    });
}

fn ranks_that_only_send_learn_of_a_mismatch_at_close(over: Over) {
    let test = |seats: Vec<Seat>, _: &[Arc<Mischief>]| {
        let close = |seat: Seat| {
            let mut core = seat.open()?;
            let own = core.rank();
            std::thread::sleep(A_WHILE * own.0);
            core.broadcast(&mut [1_u8], own).and_then(|()| core.close())
        };
        let threads: Vec<_> =
            seats.into_iter().map(|seat| std::thread::spawn(move || close(seat))).collect();
        for thread in threads {
            assert!(matches!(thread.join().unwrap(), Err(Error::Mismatch { .. })));
        }
        Ok(())
    };
    over.with_seats(Config::default().cores(2), test).unwrap();
}

fn a_rank_that_gives_up_releases_the_others(over: Over) {
    type GiveUp = fn(&mut Core, Group);
    let ways: [(GiveUp, &str); 5] = [
        (|core, group| group.revoke(core).unwrap(), "rank 0 revoked it"),
        (|_, group| drop(group), "rank 0 closed, or dropped the group, before this call"),
        (
            |core, group| {
                let result = group.allgather().run(core, &[0_u8; 2], &mut [0; 3]);
                assert!(matches!(result, Err(Error::InvalidArgument { .. })));
            },
            "rank 0 called a collective with an invalid argument",
        ),
        (
            |core, group| {
                let mut bitwise = group.allreduce(Op::BitOr).start_in_place(core, vec![1.5_f32]);
                assert!(matches!(bitwise.wait(core), Err(Error::InvalidArgument { .. })));
                assert_eq!(bitwise.output(), [1.5]);
            },
            "rank 0 called a collective with an invalid argument",
        ),
        (
            |core, group| {
                let result = core.with_timeout(A_WHILE, |core| group.barrier().run(core));
                assert_eq!(result, Err(Error::TimedOut));
            },
            "rank 0 gave up on a collective at its deadline",
        ),
    ];
    over.job(3, move |core| {
        for (give_up, reason) in ways {
            let group = core.world().split(core, 0, 0)?;
            if is_first(core) {
                give_up(core, group);
                core.send(Rank(2), Tag(0), &[])?;
            } else {
                if core.rank() == Rank(2) {
                    core.recv(Rank(0), Tag(0), &mut [])?;
                }
                let error = group.barrier().run(core).unwrap_err();
                assert_eq!(error.to_string(), format!("the group is revoked: {reason}"));
            }
        }
        core.barrier()
    });
}

fn structs_are_moved_and_reduced(over: Over) {
    over.job(3, |core| {
        let (world, all) = (core.world(), [0, 1, 2].map(Particle::new));
        let (own, mut three, mut one) =
            ([all[world.index()]], [Particle::new(9); 3], [Particle::new(9)]);
        world.allgather().run(core, &own, &mut three)?;
        assert_eq!(three, all);
        world.scatter(Rank(1)).run(core, &three, &mut one)?;
        assert_eq!(one, own);
        world.alltoall().run(core, &all, &mut three)?;
        assert_eq!(three, [own[0]; 3]);
        world.gather(Rank(1)).run(core, &own, &mut three)?;
        assert_eq!(three, if world.index() == 1 { all } else { [own[0]; 3] });
        let (ones, reversed, mut back) = ([1; 3], [2, 1, 0], [all[2], all[1], all[0]]);
        world.allgatherv(&ones).output_displacements(&reversed).run(core, &own, &mut three)?;
        assert_eq!(three, back);
        world.scatterv(Rank(0), &ones).run(core, &back, &mut one)?;
        assert_eq!(one, [back[world.index()]]);
        world.gatherv(Rank(2), &ones).run(core, &own, &mut back)?;
        assert_eq!(back, if world.index() == 2 { all } else { three });
        world.alltoallv(&ones, &ones).input_displacements(&reversed).run(core, &all, &mut three)?;
        assert_eq!(three, [all[2 - world.index()]; 3]);
        let ring = world.cartesian(core, &[3], &[true])?;
        ring.neighbour_alltoall().run(core, &[own[0]; 2], &mut three[..2])?;
        assert_eq!(three[..2], [2, 1].map(|steps| all[(world.index() + steps) % 3]));
        one = own;
        core.broadcast(&mut one, Rank(2))?;
        assert_eq!(one, [all[2]]);
        let last =
            CustomOp::new("last", |a: Particle, b: Particle| Particle { id: a.id + b.id, ..b });
        let mut sum = world.allreduce(&last).start_in_place(core, own.to_vec());
        assert_eq!(sum.wait(core)?, [Particle { id: 3, ..all[2] }]);
        Ok(())
    });
}

fn an_alltoallv_exchanges_its_own_counts(over: Over) {
    over.job(3, |core| {
        let (world, mut output, mut received) = (core.world(), Vec::new(), Vec::new());
        for scale in [3, 1500, 0] {
            let block =
                |from: usize, to: usize| vec![10 * from + to; scale * ((from + 2 * to) % 3)];
            let blocks = [0, 1, 2].map(|to| block(world.index(), to));
            let sent = blocks.each_ref().map(Vec::len);
            world.alltoallv_into(core, (&blocks.concat(), &sent), (&mut output, &mut received))?;
            let expected = [0, 1, 2].map(|from| block(from, world.index()));
            assert!(output == expected.concat() && received == expected.each_ref().map(Vec::len));
        }
        Ok(())
    });
}

fn an_error_about_a_length_names_the_buffer_and_the_numbers(over: Over) {
    type Mistake = fn(&mut Core, &Group) -> Result<()>;
    const MISTAKES: [(Mistake, &str); 9] = [
        (
            |core, on| on.allreduce(Op::Sum).run(core, &[0.0; 4], &mut [0.0; 3]),
            "the output of allreduce has 3 elements, but needs 4, as many as the input has",
        ),
        (
            |core, on| on.allgather().run(core, &[0; 3], &mut [0; 5]),
            "the output of allgather has 5 elements, but needs 6, for 2 blocks of 3",
        ),
        (
            |core, on| on.alltoall().run_in_place(core, &mut [0; 5]),
            "the buffer of alltoall has 5 elements, which do not divide into 2 blocks",
        ),
        (
            |core, on| on.alltoallv(&[1, 1], &[1, 1]).run(core, &[0; 3], &mut [0; 3]),
            "the input of alltoallv has 3 elements, but needs 2, which is the sum of its counts",
        ),
        (
            |core, on| on.allgatherv(&[1, 1, 1]).run(core, &[0], &mut [0; 3]),
            "the output of allgatherv has 2 blocks, but 3 counts",
        ),
        (
            |core, on| {
                on.allgatherv(&[2, 2]).output_displacements(&[0, usize::MAX]).run(
                    core,
                    &[0; 2],
                    &mut [0; 4],
                )
            },
            "the output of allgatherv has 4 elements, but block 1 is at",
        ),
        (
            |core, on| {
                on.allgatherv(&[2, 2]).output_displacements(&[1, 0]).run(core, &[0; 2], &mut [0; 4])
            },
            "in the output of allgatherv, block 1 is at 0..2 and block 0 at 1..3",
        ),
        (
            |core, on| on.allgather().output_displacements(&[1, 0]).run(core, &[0], &mut [0; 2]),
            "displacements are for the output of gatherv",
        ),
        (
            |core, on| on.alltoallv_into(core, (&[0], &[1]), (&mut Vec::new(), &mut Vec::new())),
            "the input of alltoallv has 2 blocks, but 1 counts",
        ),
    ];
    over.job(2, |core| {
        for (mistake, words) in MISTAKES {
            let group = core.world().dup(core)?;
            // A plan that is kept must not stand in for another.
            group.allgather().run(core, &[0], &mut [0; 2])?;
            meet(core)?;
            match if is_first(core) { mistake(core, &group) } else { group.barrier().run(core) } {
                Err(error @ Error::InvalidArgument { .. }) => {
                    assert!(error.to_string().contains(words), "{error}")
                }
                other => assert!(
                    !is_first(core) && matches!(other, Err(Error::Revoked { .. })),
                    "{words}"
                ),
            }
        }
        Ok(())
    });
}

fn arrays_of_other_numbers_are_a_mismatch(over: Over) {
    over.job(2, |core| {
        let world = core.world();
        let gathered = match is_first(core) {
            true => world.allgather().run_in_place(core, &mut [[0_f32; 2]; 2]),
            false => world.allgather().run_in_place(core, &mut [[0_i32; 2]; 2]),
        };
        let error = gathered.unwrap_err().to_string();
        assert!(error.contains("[f32; 2]") && error.contains("[i32; 2]"), "{error}");
        Ok(())
    });
}

fn a_root_that_lags_takes_what_was_sent_ahead(over: Over) {
    const ROUNDS: u64 = 20;
    over.job(3, |core| {
        let (world, own, is_root) = (core.world(), u64::from(core.rank().0), is_first(core));
        while is_root && core.counters().get(Counter::MessagesUnexpected) < 2 * ROUNDS {
            core.poll();
        }
        for round in 0..ROUNDS {
            let (mut all, mut sum) = (vec![0; 3 * usize::from(is_root)], vec![0; is_root.into()]);
            world.gather(Rank(0)).run(core, &[round + own], &mut all)?;
            world.reduce(Op::Sum, Rank(0)).run(core, &[round * own], &mut sum)?;
            assert!(!is_root || (all == [round, round + 1, round + 2] && sum == [3 * round]));
        }
        // A frame that came early is checked like any other.
        let counts = if is_root { vec![1, 2, 1] } else { Vec::new() };
        let mut all = vec![0; counts.iter().sum()];
        while is_root && core.counters().get(Counter::MessagesReceived) < 4 * ROUNDS + 2 {
            core.poll();
        }
        let gathered = world.gatherv(Rank(0), &counts).run(core, &[own], &mut all);
        assert!(matches!(gathered.and(core.barrier()), Err(Error::Mismatch { .. })));
        Ok(())
    });
}
