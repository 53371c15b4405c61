//! Typed messages within groups.

use super::*;
use crate::rpc::{Bytes, Call, Procedure};
use crate::{Group, Member, Op, Strided, StridedMut, Waitable};

over! { [shm, storm, udp, verbs]:
    structs_arrive_from_and_into_any_layout,
    a_length_that_does_not_divide_is_an_error,
    groups_keep_their_messages_apart_and_go_by_index,
    a_synchronous_send_waits_for_its_receive,
    masks_probes_and_claims_select,
    persistent_messages_are_waited_for_with_other_kinds,
    a_group_that_is_dropped_frees_its_messages,
    a_loss_fails_any_source_once_in_each_of_its_groups,
    a_wait_for_any_member_ends_when_none_is_left,
}
over! { [shm]:
    a_synchronous_send_to_self_ends_with_its_message,
    bad_members_and_layouts_are_refused,
    waiting_for_all_loses_no_error_and_goes_past_what_cannot_end,
    matching_through_the_api_agrees_with_a_search_of_plain_lists,
}

/// The index of the other member of a pair.
fn partner(group: &Group) -> usize {
    1 - group.index()
}

fn structs_arrive_from_and_into_any_layout(over: Over) {
    over.job(2, |core| {
        let group = core.world().dup(core)?;
        // Eager, with optimistic data, and long enough for a single copy.
        for (rows, to) in [0, 1, 40, 300, 2000]
            .into_iter()
            .flat_map(|rows| [(rows, partner(&group)), (rows, group.index())])
        {
            let array = |first: usize| {
                Vec::from_iter((first..first + 3 * rows).map(|id| Particle::new(id as u64)))
            };
            let (own, theirs) = (array(group.index()), array(to));
            let expected = Vec::from_iter(theirs.chunks(3).flat_map(|row| &row[1..]).copied());
            let columns = Strided::new(&own, [rows, 3])?.part([0..rows, 1..3])?;

            let mut packed = vec![Particle::new(0); 2 * rows + 1];
            let status = group.sendrecv(core, (to, Tag(1), &columns), (to, Tag(1), &mut packed))?;
            assert_eq!((status.index, status.count, status.len), (to, 2 * rows, 48 * rows));
            assert!(packed[..2 * rows] == expected && packed[2 * rows] == Particle::new(0));

            // What has come goes back, into every other element.
            let mut spread = vec![Particle::new(0); 4 * rows];
            let mut even = StridedMut::vector(&mut spread, 2 * rows, 1, 2)?;
            for sends in [true, false] {
                match sends == (group.index() <= to) {
                    true => group.send(core, to, Tag(2), &packed[..2 * rows])?,
                    false => assert_eq!(group.recv(core, to, Tag(2), &mut even)?.count, 2 * rows),
                }
            }
            assert!(spread.iter().step_by(2).eq(columns.rows().flatten()));
            assert!(spread.iter().skip(1).step_by(2).all(|gap| *gap == Particle::new(0)));

            for sends in [true, false] {
                match sends == (group.index() <= to) {
                    true => group.send(core, to, Tag(3), &columns)?,
                    false => assert!(group.recv_alloc::<Particle>(core, to, Tag(3))?.1 == expected),
                }
            }
        }
        Ok(())
    });
}

fn a_length_that_does_not_divide_is_an_error(over: Over) {
    over.job(2, |core| {
        let (world, from) = (core.world(), other(core));
        let partial = |len| Err(Error::PartialElement { rank: from, tag: Tag(0), len, width: 8 });
        // Those of the world are the core's own.
        [12, 20, 40].into_iter().try_for_each(|len| core.send(from, Tag(0), &vec![1; len]))?;
        assert_eq!(world.probe::<f64>(core, from, Tag(0)), partial(12));
        assert_eq!(world.recv_alloc::<f64>(core, from, Tag(0)).map(|it| it.0), partial(12));
        assert_eq!(world.probe::<f32>(core, from, Tag(0))?.count, 3);
        assert_eq!(world.recv(core, from, Tag(0), &mut [0.0_f64; 4]), partial(12));
        assert_eq!(world.irecv(core, from, Tag(0), vec![0_u64; 4])?.wait(core), partial(20));
        let mut cells = [0_u64; 6];
        let received =
            world.recv(core, from, Tag(0), &mut StridedMut::vector(&mut cells, 2, 1, 3)?);
        assert!(matches!(received, Err(Error::Truncated { len: 40, capacity: 16, .. })));
        assert_eq!(cells.map(u64::count_ones), [8, 0, 0, 8, 0, 0]);
        meet(core)
    });
}

fn groups_keep_their_messages_apart_and_go_by_index(over: Over) {
    over.job(3, |core| {
        let world = core.world();
        let groups =
            [world.clone(), world.dup(core)?, world.split(core, 0, -i64::from(core.rank().0))?];
        for (number, group) in groups.iter().enumerate() {
            group.send(core, (group.index() + 1) % 3, Tag(0), &[number, group.index()])?;
        }
        for (number, group) in groups.iter().enumerate().rev() {
            let (mut heard, before) = ([9; 2], (group.index() + 2) % 3);
            let status = group.recv(core, Source::Any, Tags::Any, &mut heard)?;
            assert_eq!(
                (heard, status.index, status.rank),
                ([number, before], before, group.members()[before])
            );
        }
        core.barrier()?;
        // A rank names the same member as its index does.
        let (group, next, before) =
            (&groups[2], Rank((core.rank().0 + 1) % 3), Rank((core.rank().0 + 2) % 3));
        let status =
            group.sendrecv(core, (next, Tag(1), &[1_u8]), (before, Tag(1), &mut [0_u8]))?;
        assert_eq!(Some(status.index), group.index_of(before));

        let mut untouched = [7];
        let status =
            group.sendrecv(core, (None, Tag(0), &[1]), (Member::Nobody, Tag(0), &mut untouched))?;
        let claimed = group.claim(core, None, Tag(0))?.recv(core, &mut untouched)?;
        assert_eq!((status.count, claimed, untouched), (0, status, [7]));
        assert_eq!(group.irecv(core, None, Tag(0), vec![0])?.wait(core)?, status);
        Ok(())
    });
}

fn a_synchronous_send_waits_for_its_receive(over: Over) {
    over.job(2, |core| {
        let group = core.world().dup(core)?;
        for len in [0, 1, 5000] {
            let values = vec![7_u32; len];
            if is_first(core) {
                let late =
                    core.with_timeout(A_WHILE / 10, |core| group.ssend(core, 1, Tag(1), &values));
                assert_eq!(late, Err(Error::TimedOut));
                let mut send = group.prepare_ssend(core, 1, Tag(0), values.clone())?;
                send.start(core)?;
                // The next has to pass it, and comes back.
                meet(core)?;
                assert!(!send.test(core));
                meet(core)?;
                send.wait(core)?;
                group.ssend(core, 1, Tag(0), &values)?;
                core.scope(|scope| scope.issend(&group, 1, Tag(0), &values).map(drop))?;
            } else {
                meet(core)?;
                meet(core)?;
                for _ in 0..3 {
                    let (status, received) = group.recv_alloc::<u32>(core, 0, Tags::Any)?;
                    assert!(status.tag == Tag(0) && received == values);
                }
            }
        }
        assert_eq!(core.counters().get(Counter::CreditShortfalls), 0);
        Ok(())
    });
}

fn a_synchronous_send_to_self_ends_with_its_message(over: Over) {
    over.job(1, |core| {
        let world = core.world();
        assert!(
            world.ssend(core, 0, Tag(0), &[1]).unwrap_err().to_string().contains("receive first")
        );
        let mut send = world.prepare_ssend(core, 0, Tag(0), vec![2])?;
        send.start(core)?;
        assert_eq!((send.test(core), send.cancel(core)), (false, Err(Error::Cancelled)));
        assert_eq!(world.try_probe::<i32>(core, 0, Tags::Any)?, None);

        let mut value = [0];
        send.start(core)?;
        world.recv(core, 0, Tag(0), &mut value)?;
        assert_eq!((send.test(core), send.wait(core)?.count, value), (true, 1, [2]));

        send.start(core)?;
        let claim = world.claim(core, 0, Tag(0))?;
        send.wait(core)?;
        send.data_mut()[0] = 3;
        send.start(core)?;
        drop(send);
        assert_eq!((claim.recv(core, &mut value)?.count, value), (1, [2]));
        assert_eq!(world.recv_alloc::<i32>(core, 0, Tag(0))?.1, [3]);

        let mut receive = world.irecv(core, 0, Tag(0), vec![0])?;
        world.ssend(core, 0, Tag(0), &[4])?;
        receive.wait(core)?;
        assert_eq!(receive.into_vec(), [4]);
        core.flush()
    });
}

fn masks_probes_and_claims_select(over: Over) {
    over.job(2, |core| {
        let group = core.world().dup(core)?;
        let (from, masked) = (partner(&group), |tag| Tags::Masked { tag: Tag(tag), ignore: 0xf });
        assert!(group.try_claim::<u64>(core, Source::Any, Tags::Any)?.is_none());
        meet(core)?;
        let send = |(tag, len)| group.isend(core, from, Tag(tag), vec![tag; len]);
        let mut sends =
            [(0x11, 1), (0x22, 9000), (0x23, 3), (0x24, 4)].map(send).map(Result::unwrap);
        let long = group.claim(core, from, masked(0x20))?;
        assert_eq!((long.status().tag, long.status().count), (Tag(0x22), 9000));
        assert_eq!(group.probe::<u64>(core, Source::Any, masked(0x2f))?.tag, Tag(0x23));
        assert_eq!(group.try_probe::<u32>(core, from, masked(0x10))?.map(|it| it.count), Some(2));
        let short = group.try_claim(core, from, masked(0x20))?.unwrap();
        let (mut first, mut second) = (vec![0_u64; 9000], [0_u64; 3]);
        assert_eq!(group.recv_alloc::<u64>(core, from, masked(0x20))?.1, [0x24; 4]);
        core.scope(|scope| scope.irecv_claimed(long, &mut first).map(drop))?;
        short.recv(core, &mut second)?;
        assert!(first == [0x22; 9000] && second == [0x23; 3]);
        group.recv(core, from, masked(0x1e), &mut second)?;

        // The core's own calls take a mask too.
        core.send(other(core), Tag(0x35), &[])?;
        assert_eq!(core.recv(other(core), masked(0x30), &mut [])?.tag, Tag(0x35));
        core.wait_all(&mut sends)
    });
}

fn persistent_messages_are_waited_for_with_other_kinds(over: Over) {
    const ECHO: Procedure = Procedure::new(1, 1, 0);
    over.job(2, |core| {
        core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
        let (group, peer, mut ended) =
            (core.world().dup(core)?, core.peer(other(core))?, Vec::new());
        let mut sum = group.allreduce(Op::Sum).prepare_in_place(core, vec![0]);
        for len in [2, 12_000] {
            let mut send = group.prepare_send(core, partner(&group), Tag(0), vec![0_u64; len])?;
            let mut receive =
                group.prepare_recv(core, Source::Any, Tag(0), vec![0_u64; len + 1])?;
            for step in 1..4 {
                send.data_mut().fill(step);
                sum.input_mut()[0] = step;
                receive.start(core)?;
                assert!(receive.data().is_empty() && receive.start(core).is_err());
                send.start(core).and(sum.start(core))?;
                let mut call = core.start_call(peer, ECHO, vec![1].into());
                while step == 2 && ended.len() < 4 {
                    core.test_some([&receive as &dyn Waitable, &send, &sum, &call], &mut ended)?;
                }
                core.wait_all([&mut receive as &mut dyn Waitable, &mut send, &mut sum, &mut call])?;
                assert!(receive.data()[..len] == vec![step; len] && sum.output() == [2 * step]);
                assert_eq!((receive.wait(core)?.count, &*call.wait(core).buffer), (len, &[1][..]));
                // Those that are idle are passed over.
                core.test_some([&receive as &dyn Waitable, &send, &sum], &mut ended)?;
                assert!(ended.is_empty());
            }
        }
        let mut receives =
            [1, 2].map(|tag| group.irecv(core, partner(&group), Tag(tag), vec![0]).unwrap());
        core.set_token(&receives[1], 5)?;
        group.send(core, partner(&group), Tag(1), &[1, 2])?;
        group.send(core, partner(&group), Tag(2), &[3])?;
        assert_eq!(core.next_token()?, 5);
        assert!(matches!(core.wait_all(&mut receives), Err(Error::Truncated { .. })));
        assert_eq!(receives.map(|it| it.into_vec()[0]), [1, 3]);
        let mut done = group.barrier().start(core);
        core.wait_all([&mut done])
    });
}

fn a_group_that_is_dropped_frees_its_messages(over: Over) {
    over.job(2, |core| {
        // Together they need more than the credit, which has to come back.
        for round in 0..50 {
            let group = core.world().dup(core)?;
            let kept = (is_first(core) || round % 2 == 0).then_some(group);
            meet(core)?;
            if let Some(group) = kept.as_ref().filter(|_| is_first(core)) {
                (0..4).try_for_each(|_| group.send(core, 1, Tag(0), &[0_u8; EAGER]))?;
            }
            meet(core)?;
        }
        assert_eq!(core.counters().get(Counter::CreditShortfalls), 0);
        let group = core.world().dup(core)?;
        if is_first(core) {
            let sent = group.send(core, 1, Tag(0), &vec![0_u8; LARGE]);
            assert_eq!(sent, Err(Error::Aborted { rank: Rank(1) }));
        } else {
            group.probe::<u8>(core, 0, Tag(0))?;
            drop(group);
        }
        meet(core)
    });
}

fn a_loss_fails_any_source_once_in_each_of_its_groups(over: Over) {
    let job = over.try_job(Config::default().cores(3), |core, _| {
        let world = core.world();
        let (copy, pair) =
            (world.dup(core)?, world.split(core, (core.rank() == Rank(2)).into(), 0)?);
        if core.rank() == Rank(2) {
            (0..2).try_for_each(|rank| core.recv(Rank(rank), Tag(0), &mut []).map(drop))?;
            return Err(Error::Cancelled);
        }
        let is_loss = |result| matches!(result, Err(Error::PeerLost { rank: Rank(2), .. }));
        let mut waiting =
            [&copy, &pair].map(|it| it.irecv(core, Source::Any, Tag(1), vec![0]).unwrap());
        core.send(Rank(2), Tag(0), &[]).unwrap();
        assert!(is_loss(waiting[0].wait(core)));
        assert!(is_loss(world.recv(core, Source::Any, Tag(1), &mut [0])));
        meet(core).unwrap();
        for group in [&pair, &pair, &copy] {
            group.send(core, other(core), Tag(1), &[1]).unwrap();
        }
        waiting[1].wait(core).unwrap();
        for group in [&pair, &copy] {
            group.recv(core, Source::Any, Tag(1), &mut [0]).unwrap();
        }
        // The survivors' group has messages of its own.
        let rest = copy.shrink(core).unwrap();
        rest.sendrecv(core, (partner(&rest), Tag(1), &[1]), (Source::Any, Tag(1), &mut [0]))
            .unwrap();
        Ok(())
    });
    assert_eq!(job, Err(Error::Cancelled));
}

fn a_wait_for_any_member_ends_when_none_is_left(over: Over) {
    let config = Config::default().cores(3).peer_timeout(Duration::from_secs(2));
    let job = over.try_job(config, |core, _| {
        let pair = core.world().split(core, (core.rank() == Rank(2)).into(), 0)?;
        match core.rank().0 {
            0 => {
                assert_eq!(pair.recv(core, Source::Any, Tags::Any, &mut [0]), Err(Error::NoSender));
                assert_eq!(pair.probe::<u8>(core, Source::Any, Tags::Any), Err(Error::NoSender));
                core.send(Rank(2), Tag(0), &[])
            }
            1 => Ok(()),
            _ => core.recv(Rank(0), Tag(0), &mut []).map(drop),
        }
    });
    job.unwrap();
}

fn waiting_for_all_loses_no_error_and_goes_past_what_cannot_end(over: Over) {
    over.job(1, |core| {
        let world = core.world();
        let mut list = [0, 1, 2].map(|tag| world.irecv(core, 0, Tag(tag), vec![0]).unwrap());
        world.send(core, 0, Tag(0), &[1, 2])?;
        world.send(core, 0, Tag(2), &[3])?;
        let mut in_time =
            |core: &mut Core| core.with_timeout(Duration::ZERO, |core| core.wait_all(&mut list));
        assert!(matches!(in_time(core), Err(Error::Truncated { .. })));
        assert_eq!(in_time(core), Err(Error::TimedOut));
        assert_eq!(core.wait_all(&mut list), Err(Error::NoSender));
        assert_eq!(list.map(|it| it.into_vec()), [[1], [0], [3]]);
        Ok(())
    });
}

fn bad_members_and_layouts_are_refused(over: Over) {
    over.job(2, |core| {
        let alone = core.world().split(core, core.rank().0.into(), 0)?;
        let mut stranger = Core::open(Config::default().pin(false))?;
        let (data, mut buffer) = ([0; 6], [0; 6]);
        for (result, words) in [
            (alone.send(core, 1, Tag(0), &data), "the index is 1, and the last is 0"),
            (alone.send(core, other(core), Tag(0), &data), "none is rank"),
            (alone.send(core, Source::Any, Tag(0), &data), "cannot go to any member"),
            (alone.send(&mut stranger, 0, Tag(0), &data), "another core"),
            (
                alone.sendrecv(core, (0, Tag(0), &data), (7, Tag(0), &mut buffer)).map(drop),
                "the index is 7",
            ),
            (Strided::new(&data, [2, 4]).map(drop), "has 6 elements, but its shape is [2, 4]"),
            (Strided::new(&data, [usize::MAX, 2]).map(drop), "has 6 elements"),
            (
                Strided::new(&data, [2, 3])?.part([0..2, 2..4]).map(drop),
                "[0..2, 2..4], and the shape is [2, 3]",
            ),
            (Strided::vector(&data, 3, 1, 3).map(drop), "3 blocks of 1 that start 3 apart"),
            (StridedMut::vector(&mut buffer, 2, 2, 1).map(drop), "not overlap"),
            (StridedMut::new(&mut buffer, [6])?.split_at(1, 0).map(drop), "no such axis"),
            (StridedMut::new(&mut buffer, [6])?.split_at(0, 7).map(drop), "0..7"),
        ] {
            let error = result.unwrap_err();
            assert!(
                matches!(error, Error::InvalidArgument { .. }) && error.to_string().contains(words),
                "{error}"
            );
        }
        assert_eq!(alone.try_probe::<u8>(core, 0, Tags::Any)?, None);
        Ok(())
    });
}

/// Messages from a core to itself arrive at once, so every step has one right result.
fn matching_through_the_api_agrees_with_a_search_of_plain_lists(over: Over) {
    over.job(1, |core| {
        for seed in 0..40 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let groups = [core.world().dup(core)?, core.world().dup(core)?];
            // A group, a tag and a mask, with the request; the same with the number that was sent.
            let (mut posted, mut waiting) = (
                Vec::<(_, crate::Message<u64>)>::new(),
                Vec::<(_, u64, crate::Message<u64>)>::new(),
            );
            let fits = |(group, tag, ignore): (usize, u64, u64), sent: (usize, u64)| {
                (group, tag | ignore) == (sent.0, sent.1 | ignore)
            };
            for number in 0..300 {
                let (at, tag, ignore) =
                    (random.usize(..2), random.u64(..8), [0, 1, 6, u64::MAX][random.usize(..4)]);
                let (group, tags) = (&groups[at], Tags::Masked { tag: Tag(tag), ignore });
                let from = [Member::Any, Member::Index(0)][random.usize(..2)];
                let found = waiting.iter().position(|(sent, ..)| fits((at, tag, ignore), *sent));
                match random.u8(..10) {
                    0..4 => {
                        let mut send = group.prepare_ssend(core, 0, Tag(tag), vec![number])?;
                        send.start(core)?;
                        let found = posted.iter().position(|(wanted, _)| fits(*wanted, (at, tag)));
                        assert_eq!(send.test(core), found.is_some());
                        match found.map(|at| posted.remove(at).1) {
                            Some(mut receive) => assert_eq!(
                                (receive.wait(core)?.tag, receive.data()),
                                (Tag(tag), &[number][..])
                            ),
                            None => waiting.push(((at, tag), number, send)),
                        }
                    }
                    4..7 => {
                        let mut receive = group.irecv(core, from, tags, vec![0])?;
                        assert_eq!(receive.test(core), found.is_some());
                        match found.map(|at| waiting.remove(at)) {
                            Some((_, number, send)) => {
                                receive.wait(core)?;
                                assert!(send.test(core) && receive.data() == [number]);
                            }
                            None => posted.push(((at, tag, ignore), receive)),
                        }
                    }
                    7 => {
                        let (claim, mut value) = (group.try_claim(core, from, tags)?, [0_u64]);
                        let claimed =
                            claim.map(|claim| claim.recv(core, &mut value).map(|_| value[0]));
                        assert_eq!(claimed.transpose()?, found.map(|at| waiting.remove(at).1));
                    }
                    8 if !posted.is_empty() => {
                        assert_eq!(
                            posted.remove(random.usize(..posted.len())).1.cancel(core),
                            Err(Error::Cancelled)
                        );
                    }
                    9 if !waiting.is_empty() => {
                        assert_eq!(
                            waiting.remove(random.usize(..waiting.len())).2.cancel(core),
                            Err(Error::Cancelled)
                        );
                    }
                    _ => {}
                }
            }
            assert!(
                posted.iter().all(|it| !it.1.test(core))
                    && waiting.iter().all(|it| !it.2.test(core))
            );
        }
        Ok(())
    });
}
