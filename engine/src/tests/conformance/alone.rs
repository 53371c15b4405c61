//! The receiver finishes alone: its sender makes no call, and has no progress thread.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::rpc::{Bytes, Call, Procedure};
use crate::{CustomOp, Op};

const SIZES: [usize; 8] = [64, 1000, EAGER, EAGER + 1, 16 << 10, 40_000, (64 << 10) - 1, 64 << 10];

over! { [shm, loopback, plain_xdp, verbs]:
    a_posted_receive_ends,
    a_receive_that_comes_after_its_bytes_ends,
    every_send_of_a_burst_arrives,
    a_cancel_that_gets_no_answer_is_in_doubt,
    a_reply_may_overtake_the_end_of_its_request,
}
over! { [shm]:
    it_needs_no_single_copy,
    a_local_receiver_pulls_at_any_size_and_however_many,
    a_receiver_that_closes_after_taking_staged_messages_has_had_them,
    bytes_that_there_was_no_room_to_keep_are_sent_again,
    long_collectives_and_calls_take_a_single_copy,
    a_sender_does_not_wait_for_its_receivers_own_step,
}

/// For each case, rank 0 starts sends of those lengths and does nothing until rank 1 has had them.
fn while_the_sender_stands_still(
    over: Over,
    config: Config,
    is_posted: bool,
    cases: Vec<Vec<usize>>,
) {
    let (gate, config) = (Barrier::new(2), config.cores(2).progress_thread(false));
    let job = over.try_job(config, move |core, _| {
        // That finds the path's MTU, and opens the congestion window.
        for _ in 0..20 {
            if is_first(core) {
                core.send(Rank(1), Tag(0), &pattern(0, 128 << 10))?;
            } else {
                expect(core, Rank(0), 0, 0, 128 << 10)?;
            }
        }
        for lens in &cases {
            let post = |core: &mut Core| {
                Vec::from_iter(
                    lens.iter().map(|&len| core.irecv(Rank(0), Tag(1), Buffer::from(vec![0; len]))),
                )
            };
            let posted = (is_posted && !is_first(core)).then(|| post(core));
            if is_first(core) {
                meet(core).and_then(|()| core.flush())?;
                let start = |&len: &usize| {
                    core.isend(Rank(1), Tag(1), Buffer::from(pattern(len as u64, len)))
                };
                let sends = Vec::from_iter(lens.iter().map(start));
                gate.wait();
                sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))?;
                continue;
            }
            meet(core)?;
            let received = core.with_timeout(Duration::from_secs(60), |core| {
                if !is_posted {
                    // This is behind them.
                    core.probe(Rank(0), Tag(1))?;
                    while core.poll() {}
                }
                posted.unwrap_or_else(|| post(core)).into_iter().try_for_each(|receive| {
                    let (status, bytes) = core.wait(receive).into_result()?;
                    assert!(*bytes == pattern(status.len as u64, bytes.len()));
                    Ok(())
                })
            });
            gate.wait();
            received.inspect_err(|error: &Error| panic!("{lens:?}: {error}"))?;
        }
        assert_eq!(core.counters().get(Counter::HousekeepingTurns), 0);
        Ok(())
    });
    job.unwrap();
}

fn each_size() -> Vec<Vec<usize>> {
    SIZES.map(|len| vec![len]).into()
}

fn a_posted_receive_ends(over: Over) {
    while_the_sender_stands_still(over, Config::default(), true, each_size());
}

fn a_receive_that_comes_after_its_bytes_ends(over: Over) {
    while_the_sender_stands_still(over, Config::default(), false, each_size());
}

fn every_send_of_a_burst_arrives(over: Over) {
    let longest = if over == Over::Shm { 200 } else { 20 };
    let bursts = (1..longest).map(|count| vec![[8, 64, 300][count % 3]; count]);
    while_the_sender_stands_still(
        over,
        Config::default(),
        true,
        bursts.chain([vec![10_000; 4]]).collect(),
    );
}

fn it_needs_no_single_copy(over: Over) {
    while_the_sender_stands_still(over, Config::default().single_copy(false), true, each_size());
}

fn a_local_receiver_pulls_at_any_size_and_however_many(over: Over) {
    while_the_sender_stands_still(
        over,
        Config::default(),
        false,
        vec![vec![LARGE, 5 << 20], vec![20_000; 100]],
    );
}

fn a_receiver_that_closes_after_taking_staged_messages_has_had_them(over: Over) {
    let config = Config::default().cores(2).progress_thread(false).pin(false);
    let job = over.with_seats(config, |mut seats, _| {
        let (mut receiver, mut sender) = (seats.remove(1).open()?, seats.remove(0).open()?);
        let first = sender.isend(Rank(1), Tag(0), Buffer::default());
        while receiver.try_probe(Rank(0), Tag(0))?.is_none()
            | (sender.with_timeout(A_WHILE, Core::flush).is_err())
        {}
        let sends = [(); 12].map(|()| sender.isend(Rank(1), Tag(1), Buffer::from(pattern(1, 8))));
        (0..12).try_for_each(|_| expect(&mut receiver, Rank(0), 1, 1, 8))?;
        receiver.close()?;
        drop((first, sends));
        sender.close()
    });
    job.unwrap();
}

fn bytes_that_there_was_no_room_to_keep_are_sent_again(over: Over) {
    over.job(11, |core| {
        let seed = |rank: Rank, tag| u64::from(rank.0) * 8 + tag;
        if is_first(core) {
            (1..11).try_for_each(|rank| core.recv(Rank(rank), Tag(8), &mut []).map(drop))?;
            let mut all = (1..11).map(Rank).flat_map(|rank| (0..8).map(move |tag| (rank, tag)));
            return all.try_for_each(|(rank, tag)| expect(core, rank, tag, seed(rank, tag), 9000));
        }
        let start = |tag| {
            core.isend(Rank(0), Tag(tag), Buffer::from(pattern(seed(core.rank(), tag), 9000)))
        };
        let sends = Vec::from_iter((0..8).map(start));
        core.send(Rank(0), Tag(8), &[])?;
        sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))
    });
}

fn long_collectives_and_calls_take_a_single_copy(over: Over) {
    const ECHO: Procedure = Procedure::new(1, 1, 0);
    over.job(2, |core| {
        core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
        meet(core)?;
        let copies = |core: &Core| core.counters().get(Counter::SingleCopies);
        let mut engine_buffer = core.alloc(1 << 20)?;
        for (round, data) in (1..).zip([&mut vec![0; 1 << 20][..], &mut engine_buffer]) {
            data.copy_from_slice(&pattern(1, 1 << 20));
            core.allreduce(data, Op::Sum)?;
            assert!(
                data.iter()
                    .copied()
                    .eq(pattern(1, 1 << 20).into_iter().map(|byte| byte.wrapping_mul(2)))
            );
            assert_eq!(copies(core), 2 * round);
        }
        let (peer, mut reply) = (core.peer(other(core))?, Vec::new());
        core.call(peer, ECHO, &pattern(2, LARGE), &mut reply)?;
        let done = core.world().barrier().start(core);
        while !done.test(core) {}
        assert!(reply == pattern(2, LARGE) && copies(core) == 6);
        Ok(())
    });
}

fn a_sender_does_not_wait_for_its_receivers_own_step(over: Over) {
    static HAS_RETURNED: AtomicBool = AtomicBool::new(false);
    over.job(2, |core| {
        let start = Instant::now();
        let sum = CustomOp::new("sum", move |a: u64, b: u64| {
            while !HAS_RETURNED.load(Ordering::Relaxed) {
                assert!(start.elapsed().as_secs() < 20, "the sender still waits for its FIN");
                std::thread::yield_now();
            }
            a + b
        });
        let mut data = vec![1; 1 << 17];
        meet(core)?;
        core.world().reduce(&sum, Rank(0)).run_in_place(core, &mut data)?;
        HAS_RETURNED.store(true, Ordering::Relaxed);
        assert!(!is_first(core) || data.iter().all(|&total| total == 2));
        Ok(())
    });
}

fn a_cancel_that_gets_no_answer_is_in_doubt(over: Over) {
    let (gate, config) = (Barrier::new(2), Config::default().cores(2).progress_thread(false));
    let job = over.try_job(config, move |core, _| {
        let mut inbox =
            (!is_first(core)).then(|| core.irecv(Rank(0), Tag(1), Buffer::from(vec![0; 9000])));
        meet(core).and_then(|()| core.flush())?;
        // Until both have flushed, each must answer the other.
        let end = std::time::Instant::now() + A_WHILE;
        while std::time::Instant::now() < end {
            core.poll();
        }
        gate.wait();
        if is_first(core) {
            let send = core.isend(Rank(1), Tag(1), Buffer::from(pattern(1, 9000)));
            let ended = core.cancel(send);
            gate.wait();
            assert!(
                matches!(ended.result, Err(Error::InDoubt { rank: Rank(1) })),
                "{:?}",
                ended.result
            );
            assert!(*ended.buffer == pattern(1, 9000));
        } else if let Some(receive) = inbox.take() {
            gate.wait();
            assert!(*core.wait(receive).into_result()?.1 == pattern(1, 9000));
        }
        meet(core)
    });
    job.unwrap();
}

fn a_reply_may_overtake_the_end_of_its_request(over: Over) {
    const LENGTH: Procedure = Procedure::new(1, 1, 0);
    let job = over.try_job(Config::default().cores(2).progress_thread(false), |core, _| {
        core.register(LENGTH, |request: Bytes, call: Call| {
            call.reply(&request.len().to_le_bytes())
        })?;
        meet(core)?;
        if is_first(core) {
            let peer = core.peer(Rank(1))?;
            let pending = core.start_call(peer, LENGTH, pattern(1, 1 << 20).into());
            while !pending.has_ended(core) {
                core.poll();
                std::thread::sleep(Duration::from_millis(2));
            }
            assert_eq!(*pending.wait(core).into_result()?, (1_usize << 20).to_le_bytes());
        }
        let done = core.world().barrier().start(core);
        while !done.test(core) {}
        Ok(())
    });
    job.unwrap();
}
