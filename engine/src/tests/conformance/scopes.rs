//! Non-blocking operations on borrowed memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;
use crate::{Op, StridedMut, Waitable};

over! { [shm, storm, udp, verbs]:
    a_scope_waits_for_messages_and_collectives,
    requests_can_be_ended_within_their_scope,
    however_a_scope_is_left_its_memory_is_free,
    a_collective_that_is_given_up_revokes_its_group,
}
over! { [shm]: a_scope_outlasts_the_swapping_of_its_core, a_panic_within_a_start_ends_that_request }

fn a_scope_waits_for_messages_and_collectives(over: Over) {
    over.job(2, |core| {
        let (world, own) = (core.world(), u64::from(core.rank().0));
        for rows in [1, 3000] {
            let (mut cells, mut sum) = (vec![own; 3 * rows], [0]);
            let (mut ghost, rest) = StridedMut::new(&mut cells, [rows, 3])?.split_at(1, 1)?;
            let input = [own + 1];
            let seen = core.scope(|scope| {
                // A handle that is never dropped changes nothing.
                let _ = std::mem::ManuallyDrop::new(scope.irecv(
                    &world,
                    1 - world.index(),
                    Tag(0),
                    &mut ghost,
                )?);
                scope.isend(
                    &world,
                    1 - world.index(),
                    Tag(0),
                    rest.view().part([0..rows, 1..2])?,
                )?;
                scope.start(world.allreduce(Op::Sum), &input, &mut sum)?;
                // Scopes nest, and blocking operations go on beside them.
                let mut inner = [own];
                scope.core().scope(|scope| {
                    scope.start_in_place(world.allreduce(Op::Max), &mut inner).map(drop)
                })?;
                meet(scope.core())?;
                Ok([rest[[rows - 1, 0]], inner[0]])
            })?;
            ghost.reborrow().part([0..rows, 0..1])?.rows_mut().for_each(|row| row[0] += 10);
            assert!(cells == [11 - own, own, own].repeat(rows));
            assert_eq!((seen, sum), ([own, 1], [3]));
        }
        Ok(())
    });
}

fn requests_can_be_ended_within_their_scope(over: Over) {
    over.job(2, |core| {
        let (world, to) = (core.world(), other(core));
        let (mut first, mut never, mut short) = ([0; 2], [7], [0]);
        let ended = core.scope(|scope| {
            let cancelled = scope.irecv(&world, to, Tag(9), &mut never)?;
            let receive = scope.irecv(&world, to, Tag(0), &mut first)?;
            scope.irecv(&world, to, Tag(1), &mut short)?;
            scope.isend(&world, to, Tag(0), &[4, 5])?;
            assert_eq!(scope.core().wait_any_of([&cancelled as &dyn Waitable, &receive])?, 1);
            let barrier = scope.barrier(&world)?;
            while !scope.test(&barrier) {}
            assert!(scope.test(&receive) && !scope.test(&cancelled));
            let (status, first) = scope.wait(receive)?;
            // A buffer that has come back can be changed, and used again.
            first[0] += 2;
            scope.isend(&world, to, Tag(1), &first[..status.count])?;
            assert_eq!(scope.cancel(cancelled)?, (None, &mut [7]));
            assert!(matches!(
                scope.isend(&world, 2, Tag(0), &[0]),
                Err(Error::InvalidArgument { .. })
            ));
            Ok(())
        });
        assert!(matches!(ended, Err(Error::Truncated { .. })) && short == [6], "{ended:?}");
        meet(core)
    });
}

fn however_a_scope_is_left_its_memory_is_free(over: Over) {
    over.job(2, |core| {
        let (world, to) = (core.world(), other(core));
        for (way, len) in (0..3).flat_map(|way| [(way, 8), (way, 20_000), (way, LARGE)]) {
            let (mut incoming, mut outgoing) = (vec![0_u8; len], vec![1_u8; len]);
            let timeout = if way == 2 { A_WHILE / 10 } else { Duration::MAX };
            let left = catch_unwind(AssertUnwindSafe(|| {
                core.with_timeout(timeout, |core| {
                    core.scope(|scope| {
                        scope.irecv(&world, to, Tag(0), &mut incoming)?;
                        scope.issend(&world, to, Tag(1), &outgoing)?;
                        match way {
                            0 => Err(Error::NoSender),
                            1 => std::panic::resume_unwind(Box::new(())),
                            _ => Ok(()),
                        }
                    })
                })
            }));
            assert_eq!(
                left.ok(),
                [Some(Err(Error::NoSender)), None, Some(Err(Error::TimedOut))][way]
            );
            outgoing.fill(2);
            meet(core)?;
            // The send is withdrawn, and the receive takes nothing.
            let mut again = vec![0_u8; len];
            let status =
                world.sendrecv(core, (to, Tag(0), &outgoing), (to, Tags::Any, &mut again))?;
            assert!(status.tag == Tag(0) && again == outgoing && incoming == vec![0; len]);
        }
        Ok(())
    });
}

fn a_collective_that_is_given_up_revokes_its_group(over: Over) {
    over.job(2, |core| {
        let (group, mut data) = (core.world().dup(core)?, vec![1_u8; LARGE]);
        meet(core)?;
        if is_first(core) {
            let left = core.scope(|scope| {
                scope
                    .start_in_place(group.allreduce(Op::Sum), &mut data)
                    .and(Err::<(), _>(Error::NoSender))
            });
            assert_eq!(left, Err(Error::NoSender));
            data.fill(9);
        }
        meet(core)?;
        let error = group.allreduce(Op::Sum).run_in_place(core, &mut data.clone()).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("rank 0 gave up on a collective that it had started in a scope"),
            "{error}"
        );
        meet(core)?;
        assert!(data == vec![if is_first(core) { 9 } else { 1 }; LARGE]);
        Ok(())
    });
}

fn a_scope_outlasts_the_swapping_of_its_core(_: Over) {
    for forgets in [false, true] {
        let open = || Core::open(Config::default().pin(false)).unwrap();
        let (mut core, mut buffer) = (open(), [0]);
        let world = core.world();
        let mut swapped = None;
        let ended = core.try_scope(|scope| {
            scope.irecv(&world, 0, Tag(0), &mut buffer)?;
            swapped = Some(std::mem::replace(scope.core(), open())).filter(|_| forgets);
            Ok::<_, Box<dyn std::error::Error>>(())
        });
        assert!(
            ended.is_err_and(|error| !forgets || error.downcast_ref() == Some(&Error::NoSender))
        );
        swapped.iter_mut().for_each(|first| world.send(first, 0, Tag(0), &[1]).unwrap());
        assert_eq!(buffer, [0]);
    }
}

/// Some starts make a pass of the loop, in which a log subscriber may panic.
fn a_panic_within_a_start_ends_that_request(over: Over) {
    let config = Config::default().cores(3).pin(false).progress_thread(false);
    let job = over.with_seats(config, |seats, _| {
        let cores = seats.into_iter().map(Seat::open).collect::<Result<Vec<_>>>()?;
        let [mut sender, receiver, mut third] = cores.try_into().unwrap();
        let _ = third.isend(Rank(0), Tag(0), Buffer::default());
        while sender.try_probe(Rank(2), Tag(0))?.is_none() {
            third.poll();
        }
        // The sender logs this loss in its next pass.
        third.fail();

        let (world, mut bytes, mut started) = (sender.world(), vec![1_u8; 8], 0);
        let logs = tracing_subscriber::fmt()
            .with_writer(|| -> std::io::Sink { std::panic::resume_unwind(Box::new(())) });
        let left = catch_unwind(AssertUnwindSafe(|| {
            tracing::subscriber::with_default(logs.finish(), || {
                sender.scope(|scope| {
                    (0..1000).try_for_each(|_| {
                        scope.issend(&world, 1, Tag(1), &bytes).map(|_| started += 1)
                    })
                })
            })
        }));
        assert!(left.is_err() && started < 1000);
        bytes.fill(2);
        assert_eq!(sender.open_sends(), 0);
        [sender, receiver].into_iter().for_each(Core::crash);
        Ok(())
    });
    job.unwrap();
}
