//! An operation that has returned never needs its caller to call again.

use std::io::{Read, Write, pipe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

over! { [shm, storm, udp, verbs]:
    packed_and_large_sends_leave_while_their_core_is_away,
    a_core_that_is_away_is_busy_and_not_lost,
    a_wait_that_only_its_hook_can_end_ends_under_each_policy,
}
over! { [storm, udp, verbs]:
    a_dropped_datagram_is_resent_while_its_core_blocks_on_a_pipe,
    a_dropped_acknowledgement_is_asked_for_while_its_core_blocks_on_a_pipe,
}
over! { [slow_verbs]:
    a_failed_queue_pair_is_reset_and_nothing_is_lost,
}
over! { [shm]: a_parked_ring_wakes_for_its_next_message }

/// Rank 0 runs `before` and blocks in `read` until rank 1 has run `meanwhile` and closed.
fn while_rank_0_reads_a_pipe(
    over: Over,
    config: Config,
    before: impl Fn(&mut Core, &[Arc<Mischief>]) -> Result<()> + Send + Sync + 'static,
    meanwhile: impl Fn(&mut Core) -> Result<()> + Send + Sync + 'static,
) {
    let (reader, writer) = pipe().unwrap();
    let job = over.with_seats(config.cores(2), move |mut seats, mischief| {
        let (second, first) = (seats.pop().unwrap(), seats.pop().unwrap());
        std::thread::scope(|scope| {
            let peer = scope.spawn(|| {
                // Moved here, so that a failure hangs up and lets the reader go too.
                let (mut writer, mut core) = (writer, second.open()?);
                meanwhile(&mut core)?;
                core.close()?;
                writer.write_all(b"!").unwrap();
                Ok::<_, Error>(())
            });
            let mut core = first.open()?;
            before(&mut core, mischief)?;
            let _ = (&reader).read(&mut [0]).unwrap();
            peer.join().unwrap()?;
            assert!(mischief.iter().all(|mischief| mischief.has_dropped_all()));
            assert!(over == Over::Shm || core.counters().get(Counter::HousekeepingTurns) > 0);
            assert_eq!(
                core.recv(Rank(1), Tag(99), &mut []),
                Err(Error::PeerLeft { rank: Rank(1) })
            );
            core.close()
        })
    });
    job.unwrap();
}

/// Rank 0 sends, with the next datagrams of rank `loser` dropped.
fn send_with_losses_at(over: Over, loser: usize) {
    let before = move |core: &mut Core, mischief: &[Arc<Mischief>]| {
        meet(core)?;
        core.flush()?;
        mischief[loser].drop_next(3);
        core.send(Rank(1), Tag(1), &pattern(1, 100))
    };
    while_rank_0_reads_a_pipe(over, Config::default(), before, |core| {
        meet(core)?;
        expect(core, Rank(0), 1, 1, 100)?;
        // Only an acknowledgement from the blocked core lets this one close without an error.
        core.send(Rank(0), Tag(2), b"thanks")
    });
}

fn a_dropped_datagram_is_resent_while_its_core_blocks_on_a_pipe(over: Over) {
    send_with_losses_at(over, 0);
}

fn a_dropped_acknowledgement_is_asked_for_while_its_core_blocks_on_a_pipe(over: Over) {
    send_with_losses_at(over, 1);
}

fn packed_and_large_sends_leave_while_their_core_is_away(over: Over) {
    // The last few are packed. A local peer can fetch the long one by itself.
    const LENS: [usize; 14] = [8, 8, LARGE, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8];
    let before = |core: &mut Core, _: &[Arc<Mischief>]| {
        meet(core)?;
        LENS.into_iter()
            .for_each(|len| drop(core.isend(Rank(1), Tag(1), Buffer::from(pattern(1, len)))));
        Ok(())
    };
    while_rank_0_reads_a_pipe(over, Config::default(), before, |core| {
        meet(core)?;
        LENS.into_iter().try_for_each(|len| expect(core, Rank(0), 1, 1, len))
    });
}

fn a_core_that_is_away_is_busy_and_not_lost(over: Over) {
    const TIMEOUT: Duration = Duration::from_secs(1);
    while_rank_0_reads_a_pipe(
        over,
        Config::default().peer_timeout(TIMEOUT),
        |_, _| Ok(()),
        |core| {
            let waited =
                core.with_timeout(2 * TIMEOUT, |core| core.recv(Rank(0), Tags::Any, &mut []));
            assert_eq!(waited, Err(Error::TimedOut));
            core.ping(Rank(0)).map(drop)
        },
    );
}

#[cfg(feature = "verbs")]
fn a_failed_queue_pair_is_reset_and_nothing_is_lost(over: Over) {
    let job = over.try_job(Config::default().cores(2), |core, mischief| {
        for round in 0..6 {
            let send = core.isend(other(core), Tag(0), Buffer::from(pattern(round, LARGE)));
            let receive = core.irecv_alloc(other(core), Tag(0));
            (0..20).for_each(|_| _ = core.poll());
            if round % 2 == u64::from(core.rank().0) {
                let resets = core.counters().get(Counter::QueuePairResets);
                mischief.inject_failure();
                // Soft-RoCE shows a failure that was asked for only to the next send.
                while core.counters().get(Counter::QueuePairResets) == resets {
                    core.ping(other(core))?;
                }
            }
            assert!(core.wait(receive).into_result()?.1[..] == pattern(round, LARGE));
            core.wait(send).result?;
            meet(core)?;
        }
        Ok(())
    });
    job.unwrap();
}

fn a_parked_ring_wakes_for_its_next_message(over: Over) {
    over.job(8, |core| {
        for round in 0..4 {
            if is_first(core) {
                while core.counters().get(Counter::RingsParked) < 7 * round {
                    core.poll();
                }
                for rank in (1..8).map(Rank) {
                    core.send(rank, Tag(0), &[])?;
                    expect(core, rank, 1, round, 8)?;
                }
            } else {
                // Sleeping leaves the CPUs to rank 0, which needs many polls to park a ring.
                while core.try_probe(Rank(0), Tag(0))?.is_none() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                core.recv(Rank(0), Tag(0), &mut [])?;
                core.send(Rank(0), Tag(1), &pattern(round, 8))?;
            }
        }
        Ok(())
    });
}

fn a_wait_that_only_its_hook_can_end_ends_under_each_policy(over: Over) {
    for policy in ["spin", "yield", "sleep"] {
        let runs = Arc::new(AtomicUsize::new(0));
        let job = over.try_job(Config::default().cores(2).idle(policy), move |core, _| {
            let counted = runs.clone();
            if core.rank() == Rank(0) {
                core.while_waiting(move || _ = counted.fetch_add(1, Relaxed));
            }
            while core.rank() == Rank(1) && runs.load(Relaxed) < 300 {
                std::thread::yield_now();
            }
            core.barrier()
        });
        assert_eq!(job, Ok(()));
    }
}
