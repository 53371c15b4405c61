//! Sending and receiving when all goes well, and when the caller errs.

use super::*;

over! { [shm, storm, udp, verbs]:
    every_size_arrives_intact,
    tags_select_and_equal_tags_keep_their_order,
    earlier_receives_come_before_a_blocking_one,
    any_source_keeps_each_senders_order,
    lists_are_gathered_and_scattered,
    a_long_message_is_truncated_and_the_stream_goes_on,
    a_length_beyond_4_gib_is_reported_whole,
    probing_leaves_the_message_in_place,
    a_core_can_send_to_itself_without_waiting,
    bad_arguments_are_typed_errors,
    cancelled_requests_hand_back_their_buffers,
    deadlines_end_waits_and_lose_nothing,
    sends_that_time_out_and_are_retried_arrive_once,
    many_requests_run_both_ways_at_once,
    small_sends_do_not_wait_for_a_receive,
}
over! { [shm, storm, udp, slow_verbs]:
    a_receive_stalled_behind_unmatched_rts_says_so,
}
over! { [shm]: a_message_behind_a_blocking_flood_overtakes_the_rest_of_it }

fn every_size_arrives_intact(over: Over) {
    over.job(2, move |core| {
        assert_eq!(core.fabric_to(other(core)), Some(over.carrier(core)));
        let edges =
            [40, 984, 4056, EAGER, 16 << 10, 1 << 20].into_iter().flat_map(|n| n - 1..=n + 1);
        for len in (0..34).chain(edges) {
            for sender in [Rank(0), Rank(1)] {
                if core.rank() == sender {
                    core.send(other(core), Tag(u64::MAX), &pattern(len as u64, len))?;
                } else {
                    expect(core, sender, u64::MAX, len as u64, len)?;
                }
            }
        }
        Ok(())
    });
}

fn tags_select_and_equal_tags_keep_their_order(over: Over) {
    let messages = [(1 << 40, LARGE), (2, 5), (1 << 40, 6), (3, LARGE), (2, 3000)];
    over.job(2, move |core| {
        if is_first(core) {
            let start =
                |(n, (tag, len))| core.isend(Rank(1), Tag(tag), Buffer::from(pattern(n, len)));
            let sends: Vec<_> = (0..).zip(messages).map(start).collect();
            return sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop));
        }
        for n in [3, 1, 4] {
            expect(core, Rank(0), messages[n].0, n as u64, messages[n].1)?;
        }
        assert_eq!(core.recv_alloc(Rank(0), Tags::Any)?.1.into_vec(), pattern(0, LARGE));
        assert_eq!(core.recv_alloc(Source::Any, Tags::Any)?.1.into_vec(), pattern(2, 6));
        Ok(())
    });
}

fn earlier_receives_come_before_a_blocking_one(over: Over) {
    over.job(2, |core| {
        for _ in 0..50 {
            if is_first(core) {
                meet(core)?;
                (0..2).try_for_each(|n| core.send(Rank(1), Tag(1), &pattern(n, 8)))?;
            } else {
                let earlier = core.irecv_alloc(Source::Any, Tag(1));
                meet(core)?;
                expect(core, Rank(0), 1, 1, 8)?;
                assert_eq!(core.wait(earlier).into_result()?.1.into_vec(), pattern(0, 8));
            }
        }
        Ok(())
    });
}

fn any_source_keeps_each_senders_order(over: Over) {
    over.job(7, |core| {
        let len = |number: u64| if number % 10 == 9 { 20_000 } else { 16 };
        let seed = |rank: Rank, number: u64| u64::from(rank.0) << 32 | number;
        if !is_first(core) {
            return (0..30).try_for_each(|n| {
                core.send(Rank(0), Tag(n), &pattern(seed(core.rank(), n), len(n)))
            });
        }
        let (mut next, mut buffer) = ([0; 7], [0; 20_000]);
        for _ in 0..6 * 30 {
            let status = core.recv(Source::Any, Tags::Any, &mut buffer)?;
            let number = &mut next[status.rank.0 as usize];
            assert_eq!(status.tag, Tag(*number));
            assert!(buffer[..status.len] == pattern(seed(status.rank, *number), len(*number)));
            *number += 1;
        }
        Ok(())
    });
}

fn lists_are_gathered_and_scattered(over: Over) {
    over.job(2, |core| {
        for len in [10, 5000, LARGE] {
            let bytes = pattern(7, len);
            if is_first(core) {
                let parts = [&bytes[..1], &[], &bytes[1..len / 2], &bytes[len / 2..], &[]];
                core.send_vectored(Rank(1), Tag(0), &parts)?;
                let send = core.isend(
                    Rank(1),
                    Tag(0),
                    Vec::from(parts.map(|part| Buffer::from(part.to_vec()))),
                );
                assert_eq!(core.wait(send).into_result()?.1.len(), 5);
            } else {
                let (mut front, mut back) = (vec![0; len / 3], vec![0; len]);
                let status =
                    core.recv_vectored(Rank(0), Tag(0), &mut [&mut [], &mut front, &mut back])?;
                assert!(status.len == len && [front, back].concat()[..len] == bytes);
                let receive =
                    core.irecv(Rank(0), Tag(0), vec![Buffer::zeroed(len - 3)?, Buffer::zeroed(3)?]);
                let parts = core.wait(receive).into_result()?.1;
                assert!([&parts[0][..], &parts[1][..]].concat() == bytes);
            }
        }
        Ok(())
    });
}

fn a_long_message_is_truncated_and_the_stream_goes_on(over: Over) {
    over.job(2, |core| {
        for (len, capacity) in [(9, 8), (EAGER, 100), (LARGE, LARGE - 1), (LARGE, 0)] {
            if is_first(core) {
                core.send(Rank(1), Tag(4), &pattern(1, len))?;
                core.send(Rank(1), Tag(4), &pattern(2, 50))?;
            } else {
                let mut buffer = vec![0; capacity];
                let error = core.recv(Rank(0), Tag(4), &mut buffer).unwrap_err();
                assert_eq!(error, Error::Truncated { rank: Rank(0), tag: Tag(4), len, capacity });
                assert!(buffer == pattern(1, len)[..capacity]);
                expect(core, Rank(0), 4, 2, 50)?;
            }
        }
        Ok(())
    });
}

fn a_length_beyond_4_gib_is_reported_whole(over: Over) {
    over.job(2, |core| {
        let (part, mut buffer) = (pattern(1, 1 << 20), [0; 100]);
        if is_first(core) {
            return core.send_vectored(Rank(1), Tag(0), &vec![&part[..]; 4097]);
        }
        let error = core.recv(Rank(0), Tag(0), &mut buffer).unwrap_err();
        assert_eq!(
            error,
            Error::Truncated { rank: Rank(0), tag: Tag(0), len: 4097 << 20, capacity: 100 }
        );
        assert_eq!(buffer, part[..100]);
        Ok(())
    });
}

fn probing_leaves_the_message_in_place(over: Over) {
    over.job(2, |core| {
        for len in [3, LARGE] {
            if is_first(core) {
                core.send(Rank(1), Tag(5), &pattern(1, len))?;
            } else {
                let status = core.probe(Source::Any, Tags::Any)?;
                assert_eq!((status.rank, status.tag, status.len), (Rank(0), Tag(5), len));
                assert_eq!(core.try_probe(Rank(0), Tag(5))?, Some(status));
                assert_eq!(core.try_probe(Rank(0), Tag(6))?, None);
                expect(core, Rank(0), 5, 1, len)?;
            }
        }
        Ok(())
    });
}

fn a_core_can_send_to_itself_without_waiting(over: Over) {
    over.job(2, |core| {
        let own = core.rank();
        let posted = core.irecv_alloc(own, Tag(1));
        for len in [LARGE, 0, 200, LARGE] {
            core.send(own, Tag(1), &pattern(3, len))?;
        }
        assert!(core.wait(posted).into_result()?.1.into_vec() == pattern(3, LARGE));
        [0, 200, LARGE].into_iter().try_for_each(|len| expect(core, own, 1, 3, len))?;
        assert_eq!(core.recv(own, Tag(1), &mut []), Err(Error::NoSender));
        core.ping(own).map(drop)
    });
}

fn bad_arguments_are_typed_errors(over: Over) {
    over.job(2, |core| {
        for rank in [Rank(2), Rank(u32::MAX)] {
            let invalid = Error::InvalidRank { rank, size: 2 };
            assert_eq!(core.send(rank, Tag(0), b"x").unwrap_err(), invalid);
            assert_eq!(core.recv(rank, Tag(0), &mut []).unwrap_err(), invalid);
            assert_eq!(core.probe(rank, Tag(0)).unwrap_err(), invalid);
            assert_eq!(core.try_probe(rank, Tag(0)).unwrap_err(), invalid);
            assert_eq!(core.ping(rank).unwrap_err(), invalid);
            assert_eq!(core.fabric_to(rank), None);
            let buffer = || Buffer::from(vec![7]);
            for request in [core.isend(rank, Tag(0), buffer()), core.irecv(rank, Tag(0), buffer())]
            {
                let ended = core.wait(request);
                assert_eq!(
                    (ended.result.unwrap_err(), &ended.buffer[..]),
                    (invalid.clone(), &[7][..])
                );
            }
        }
        assert!(matches!(core.wait_any::<Buffer>(&[]), Err(Error::InvalidArgument { .. })));
        assert_eq!(
            Buffer::zeroed(usize::MAX).unwrap_err(),
            Error::OutOfMemory { bytes: usize::MAX }
        );
        let mut stranger = Core::open(Config::default().pin(false))?;
        let foreign = stranger.irecv_alloc(Source::Any, Tags::Any);
        assert!(matches!(core.wait(foreign).result, Err(Error::InvalidArgument { .. })));
        meet(core)
    });
}

fn cancelled_requests_hand_back_their_buffers(over: Over) {
    over.job(2, |core| {
        let request = match is_first(core) {
            true => core.isend(Rank(1), Tag(1), Buffer::from(pattern(1, LARGE))),
            false => core.irecv(Rank(0), Tag(2), Buffer::from(pattern(1, LARGE))),
        };
        meet(core)?;
        assert!(!core.test(&request));
        let ended = core.cancel(request);
        assert!(ended.result == Err(Error::Cancelled) && ended.buffer[..] == pattern(1, LARGE));
        drop(core.irecv_alloc(Source::Any, Tag(2)));
        meet(core)?;
        if is_first(core) {
            (1..3).try_for_each(|tag| core.send(Rank(1), Tag(tag), &pattern(tag, 9)))
        } else {
            (1..3).try_for_each(|tag| expect(core, Rank(0), tag, tag, 9))
        }
    });
}

fn deadlines_end_waits_and_lose_nothing(over: Over) {
    over.job(2, |core| {
        let partner = other(core);
        let kept = [core.irecv_alloc(partner, Tag(3))];
        core.with_timeout(Duration::from_millis(5), |core| {
            assert_eq!(core.recv(partner, Tag(1), &mut []), Err(Error::TimedOut));
            assert_eq!(core.probe(partner, Tag(1)), Err(Error::TimedOut));
            assert_eq!(core.send(partner, Tag(2), &pattern(0, LARGE)), Err(Error::TimedOut));
            assert_eq!(
                core.with_timeout(Duration::MAX, |core| core.wait_any(&kept)),
                Err(Error::TimedOut)
            );
        });
        meet(core)?;
        assert_eq!(core.try_probe(partner, Tag(2))?, None);
        core.send(partner, Tag(3), b"kept")?;
        let [kept] = kept;
        assert_eq!(&core.wait(kept).into_result()?.1[..], b"kept");
        // Far too short a time for so long a message, which still must not be lost to it.
        if is_first(core) {
            return core.send(partner, Tag(4), &pattern(4, 8 * LARGE));
        }
        let mut buffer = vec![0; 8 * LARGE];
        while core.with_timeout(Duration::ZERO, |core| core.recv(partner, Tag(4), &mut buffer))
            == Err(Error::TimedOut)
        {}
        assert!(buffer == pattern(4, 8 * LARGE));
        Ok(())
    });
}

fn sends_that_time_out_and_are_retried_arrive_once(over: Over) {
    over.job(2, |core| {
        for n in 0..60 {
            if is_first(core) {
                let bytes = pattern(n, 20_000);
                while let Err(error) =
                    core.with_timeout(Duration::ZERO, |core| core.send(Rank(1), Tag(0), &bytes))
                {
                    assert_eq!(error, Error::TimedOut);
                }
            } else {
                std::thread::sleep(Duration::from_micros(20 * n));
                expect(core, Rank(0), 0, n, 20_000)?;
            }
        }
        Ok(())
    });
}

fn many_requests_run_both_ways_at_once(over: Over) {
    over.job(2, |core| {
        let (partner, len) = (other(core), |n: u64| [1, 700, 9000, 40][n as usize % 4]);
        let sends: Vec<_> = (0..400)
            .map(|n| core.isend(partner, Tag(n), Buffer::from(pattern(n, len(n)))))
            .collect();
        let mut receives: Vec<_> =
            (0..400).rev().map(|n| core.irecv_alloc(partner, Tag(n))).collect();
        while !receives.is_empty() {
            let ended = receives.swap_remove(core.wait_any(&receives)?);
            let (status, buffer) = core.wait(ended).into_result()?;
            assert!(buffer[..] == pattern(status.tag.0, len(status.tag.0)));
        }
        sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))
    });
}

fn small_sends_do_not_wait_for_a_receive(over: Over) {
    over.job(2, |core| {
        // Half as much again as the credit.
        (0..190).try_for_each(|n| core.send(other(core), Tag(1), &pattern(n, EAGER)))?;
        meet(core)?;
        assert!(core.counters().get(Counter::CreditShortfalls) > 0);
        (0..190).try_for_each(|n| expect(core, other(core), 1, n, EAGER))?;
        core.flush()
    });
}

/// Those that are left at the end are beyond credit, so the sender may be waiting for some.
fn a_message_behind_a_blocking_flood_overtakes_the_rest_of_it(over: Over) {
    const COUNT: u64 = 100_000;
    over.job(2, |core| {
        if is_first(core) {
            (0..COUNT).try_for_each(|at| core.send(Rank(1), Tag(1), &at.to_le_bytes()))?;
            return core.send(Rank(1), Tag(2), &[]);
        }
        assert_eq!(core.recv(Rank(0), Tag(2), &mut []), Err(Error::Stalled { rank: Rank(0) }));
        let mut bytes = [0; 8];
        for at in 0..COUNT {
            if at == COUNT - 8000 {
                core.recv(Rank(0), Tag(2), &mut [])?;
            }
            core.recv(Rank(0), Tag(1), &mut bytes)?;
            assert_eq!(bytes, at.to_le_bytes());
        }
        Ok(())
    });
}

fn a_receive_stalled_behind_unmatched_rts_says_so(over: Over) {
    const COUNT: u64 = 26_000;
    over.job(2, |core| {
        if is_first(core) {
            (0..COUNT).for_each(|_| drop(core.isend(Rank(1), Tag(1), Buffer::default())));
            drop(core.isend(Rank(1), Tag(2), Buffer::default()));
            return core.flush();
        }
        assert_eq!(core.recv(Rank(0), Tag(2), &mut []), Err(Error::Stalled { rank: Rank(0) }));
        assert_eq!(core.probe(Source::Any, Tag(2)), Err(Error::Stalled { rank: Rank(0) }));
        let receives: Vec<_> = (0..COUNT).map(|_| core.irecv_alloc(Rank(0), Tag(1))).collect();
        receives.into_iter().try_for_each(|receive| core.wait(receive).result.map(drop))?;
        expect(core, Rank(0), 2, 0, 0)
    });
}

over! { [shm, loopback]: bursts_of_tiny_sends_of_mixed_lengths_keep_their_order }

fn bursts_of_tiny_sends_of_mixed_lengths_keep_their_order(over: Over) {
    over.job(2, |core| {
        let mut random = fastrand::Rng::with_seed(0);
        // Together they go round a ring more than once.
        for _ in 0..800 {
            let lens = Vec::from_iter((0..random.u64(..200)).map(|tag| (tag, random.usize(..40))));
            let start = |&(tag, len): &(u64, usize)| match is_first(core) {
                true => core.isend(Rank(1), Tag(tag), Buffer::from(pattern(tag, len))),
                false => core.irecv(Rank(0), Tags::Any, Buffer::from(vec![0; 40])),
            };
            for (request, (tag, len)) in
                Vec::from_iter(lens.iter().map(start)).into_iter().zip(lens)
            {
                let (status, bytes) = core.wait(request).into_result()?;
                assert_eq!((status.tag, &bytes[..status.len]), (Tag(tag), &*pattern(tag, len)));
            }
        }
        core.flush()
    });
}
