//! Regions, windows and what is done to them.

use std::sync::Barrier;

use super::*;
use crate::rma::{AccessFault, Key, Region, Remote, Rights};
use crate::{Op, Plain};

over! { [shm, storm, udp, verbs]:
    puts_and_gets_of_every_size_reach_both_kinds_of_region,
    a_target_that_computes_is_still_served,
}
over! { [shm, storm, loopback, verbs]:
    mistakes_are_errors_at_the_caller_and_touch_nothing,
    each_atomic_gives_the_old_value,
    a_notification_follows_its_put,
    a_window_orders_operations_by_its_fences,
    revoking_under_traffic_fails_later_accesses,
    a_target_that_dies_fails_what_is_outstanding,
    a_deadline_gives_a_get_its_slice_back,
}

const KEY: Tag = Tag(70);

/// Each rank of a pair exposes a region, and attaches to the other's.
pub(super) fn swap_regions<T: Plain>(
    core: &mut Core,
    region: Region<T>,
) -> Result<(Region<T>, Remote<T>)> {
    let mut key = [0; Key::LEN];
    core.send(other(core), KEY, &region.key().to_bytes())?;
    core.recv(other(core), KEY, &mut key)?;
    Ok((region, core.attach(other(core), Key::from_bytes(&key)?)?))
}

/// Zeroes that local peers map, or else a vector of them.
fn zeroes<T: Plain>(
    core: &mut Core,
    is_mapped: bool,
    len: usize,
    rights: Rights,
) -> Result<(Region<T>, Remote<T>)> {
    let region = match is_mapped {
        true => core.alloc_region(len, rights)?,
        false => core.expose(T::new_vec_zeroed(len).unwrap(), rights)?,
    };
    swap_regions(core, region)
}

#[track_caller]
fn fault<T: std::fmt::Debug>(result: Result<T>) -> AccessFault {
    match result {
        Err(Error::Access { fault, .. }) => fault,
        other => panic!("{other:?}"),
    }
}

fn puts_and_gets_of_every_size_reach_both_kinds_of_region(over: Over) {
    over.job(2, |core| {
        for is_mapped in [true, false] {
            let (region, remote) = zeroes::<u8>(core, is_mapped, LARGE + 5, Rights::ALL)?;
            let (own, theirs) = (u64::from(core.rank().0), u64::from(other(core).0));
            for (form, len) in [0, 1, 8, 900, EAGER + 1, 70_000, LARGE].into_iter().enumerate() {
                let (data, mut back) = (pattern(own + len as u64, len), vec![0; len]);
                match (form + usize::from(is_mapped)) % 3 {
                    0 => remote.put(core, 3, &data)?,
                    1 => assert!(remote.iput(core, 3, data.clone()).wait(core)? == data),
                    _ => core.scope(|scope| scope.put(&remote, 3, &data).map(drop))?,
                }
                remote.flush(core)?;
                meet(core)?;
                region.read(3, &mut back)?;
                assert!(back == pattern(theirs + len as u64, len), "{len}");
                match form % 3 {
                    0 => remote.get(core, 3, &mut back)?,
                    1 => back = remote.iget(core, 3, back).wait(core)?.to_vec(),
                    _ => core.scope(|scope| scope.get(&remote, 3, &mut back).map(drop))?,
                }
                assert!(back == data, "{len}");
                meet(core)?;
            }
            let all = region.into_vec(core)?;
            assert_eq!((&all[..3], &all[LARGE + 3..]), (&[0; 3][..], &[0; 2][..]));
        }
        Ok(())
    });
}

fn mistakes_are_errors_at_the_caller_and_touch_nothing(over: Over) {
    over.job(2, |core| {
        for is_mapped in [true, false] {
            let (mut all, remote) = zeroes::<u64>(core, is_mapped, 4, Rights::ALL)?;
            let (mut readable, only_read) = zeroes::<u64>(core, is_mapped, 4, Rights::READ)?;
            let (_writable, only_write) = zeroes::<u64>(core, is_mapped, 4, Rights::WRITE)?;
            for index in [3, 4, usize::MAX / 8 + 1, usize::MAX] {
                assert_eq!(fault(remote.put(core, index, &[1, 1])), AccessFault::OutOfBounds);
                assert_eq!(fault(remote.get(core, index, &mut [1, 1])), AccessFault::OutOfBounds);
                assert_eq!(
                    fault(remote.accumulate(core, index, Op::Sum, &[1, 1])),
                    AccessFault::OutOfBounds
                );
            }
            let message = remote.fetch_add(core, 4, 1).unwrap_err().to_string();
            assert!(
                message.contains("8 bytes from byte 32 on, and the region has 32"),
                "{message}"
            );
            assert_eq!(fault(only_read.put(core, 0, &[1])), AccessFault::NotAllowed);
            assert_eq!(
                fault(only_write.iget(core, 0, vec![1]).wait(core)),
                AccessFault::NotAllowed
            );
            assert_eq!(fault(only_write.swap(core, 0, 1)), AccessFault::NotAllowed);
            let floats = remote.cast::<f64>().fetch_op(core, 0, Op::BitOr, 1.0);
            assert!(matches!(floats, Err(Error::InvalidArgument { .. })));
            // It is a key of this core's, and not of the other's.
            for key in [all.key(), Key::default()] {
                assert_eq!(fault(core.attach::<u8>(other(core), key)), AccessFault::UnknownKey);
            }
            core.flush_remotes()?;
            meet(core)?;
            assert_eq!((&*all.revoke(core)?, &*readable.revoke(core)?), (&[0; 4][..], &[0; 4][..]));
        }
        Ok(())
    });
}

fn each_atomic_gives_the_old_value(over: Over) {
    over.job(2, |core| {
        for is_mapped in [true, false] {
            let (mut region, remote) = zeroes::<i32>(core, is_mapped, 5000, Rights::ATOMIC)?;
            assert_eq!(
                (remote.fetch_add(core, 0, i32::MAX)?, remote.fetch_add(core, 0, 1)?),
                (0, i32::MAX)
            );
            assert_eq!(
                (remote.swap(core, 0, 6)?, remote.compare_swap(core, 0, 5, 9)?),
                (i32::MIN, 6)
            );
            assert_eq!(
                (remote.compare_swap(core, 0, 6, -7)?, remote.fetch_op(core, 0, Op::Max, 3)?),
                (6, -7)
            );
            let mut started = [
                remote.ifetch_op(core, 0, Op::BitXor, 1),
                remote.iswap(core, 0, 10),
                remote.icompare_swap(core, 0, 10, 0),
            ];
            core.wait_all(&mut started)?;
            assert_eq!(started.each_ref().map(|it| it.data()[0]), [3, 2, 10]);
            let ramp = Vec::from_iter(0..5000);
            remote.accumulate(core, 0, Op::Sum, &ramp)?;
            drop(remote.iaccumulate(core, 0, Op::Product, vec![-2; 5000]));
            assert_eq!(remote.load(core, 4999)?, -9998);
            let floats = remote.cast::<f32>();
            assert_eq!((floats.fetch_add(core, 0, 1.5)?, floats.swap(core, 0, 0.0)?), (0.0, 1.5));
            remote.flush(core)?;
            meet(core)?;
            assert!(region.revoke(core)?.iter().copied().eq(ramp.iter().map(|it| -2 * it)));
        }
        Ok(())
    });
}

fn a_notification_follows_its_put(over: Over) {
    over.job(2, |core| {
        let (region, remote) = zeroes::<u8>(core, false, 70_000, Rights::WRITE)?;
        for (round, len) in (0..12).zip([8, 70_000, 3000].into_iter().cycle()) {
            let (data, mut seen) = (pattern(round, len), vec![0; len]);
            if round % 2 == u64::from(core.rank().0) {
                drop(remote.iput(core, 0, data[..len / 2].to_vec()));
                remote.put_notify(core, len / 2, &data[len / 2..], Tag(round))?;
            } else {
                core.recv(other(core), Tag(round), &mut [])?;
                region.read(0, &mut seen)?;
                assert!(seen == data, "round {round}");
            }
        }
        meet(core)
    });
}

fn a_window_orders_operations_by_its_fences(over: Over) {
    over.job(3, |core| {
        let (world, own) = (core.world(), core.rank().0 as usize);
        let mut window = match own {
            0 => world.window(core, vec![0_u32; 3])?,
            _ => world.alloc_window(core, 3 + own)?,
        };
        assert_eq!([0, 1, 2].map(|member| window.at(member).unwrap().len()), [3, 4, 5]);
        assert!(window.at(3).is_err());
        for round in 1..4 {
            (0..3).try_for_each(|to| window.at(to)?.put(core, own, &[round * own as u32]))?;
            window.with_local(core, |cells| {
                assert_eq!(cells[..3], [0, round, 2 * round]);
                cells[0] = 100 + own as u32;
            })?;
            let mut next = [0];
            window.at((own + 1) % 3)?.get(core, 0, &mut next)?;
            assert_eq!(next, [100 + (own as u32 + 1) % 3]);
            window.fence(core)?;
        }
        let mismatch = match own {
            0 => world.alloc_window::<u8>(core, 1).map(drop),
            _ => world.alloc_window::<u64>(core, 1).map(drop),
        };
        assert!(matches!(mismatch, Err(Error::Mismatch { .. } | Error::Revoked { .. })));
        Ok(())
    });
}

fn a_target_that_computes_is_still_served(over: Over) {
    let computing = Barrier::new(2);
    over.job(2, move |core| {
        let (mut region, remote) = zeroes::<u64>(core, false, 2, Rights::ALL)?;
        meet(core)?;
        computing.wait();
        if is_first(core) {
            remote.put(core, 0, &[7])?;
            (0..20)
                .try_for_each(|old| remote.fetch_add(core, 1, 1).map(|it| assert_eq!(it, old)))?;
            remote.flush(core)?;
        }
        computing.wait();
        assert_eq!(region.revoke(core)?, if is_first(core) { [0, 0] } else { [7, 20] });
        Ok(())
    });
}

fn revoking_under_traffic_fails_later_accesses(over: Over) {
    over.job(2, |core| {
        for (is_mapped, len) in [(true, 8), (false, 8), (true, 70_000), (false, 70_000)] {
            let (mut region, remote) = zeroes::<u8>(core, is_mapped, len, Rights::ALL)?;
            if is_first(core) {
                let mut put = |round: u64| {
                    remote.put(core, 0, &vec![(round % 250 + 1) as u8; len])?;
                    if round % 4 == 3 { remote.flush(core) } else { Ok(()) }
                };
                assert_eq!(fault((0..).try_for_each(&mut put)), AccessFault::UnknownKey);
                assert_eq!(fault(remote.load(core, 0)), AccessFault::UnknownKey);
                _ = remote.flush(core);
                meet(core)?;
            } else {
                let mut first = [0];
                while first[0] < 5 {
                    core.poll();
                    region.read(0, &mut first)?;
                }
                region.revoke(core)?.fill(0);
                meet(core)?;
                assert!(region.into_vec(core)? == vec![0; len]);
            }
        }
        Ok(())
    });
}

fn a_target_that_dies_fails_what_is_outstanding(over: Over) {
    let config = Config::default().cores(2).pin(false).peer_timeout(Duration::from_secs(2));
    let job = over.with_seats(config, |mut seats, _| {
        let (second, first) = (seats.pop().unwrap(), seats.pop().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut core = second.open().unwrap();
                let both = zeroes::<u8>(&mut core, false, LARGE, Rights::ALL).unwrap();
                core.recv(Rank(0), Tag(0), &mut []).unwrap();
                core.crash();
                drop(both);
            });
            let mut core = first.open()?;
            let (mut region, remote) = zeroes::<u8>(&mut core, false, LARGE, Rights::ALL)?;
            let mut into = vec![0; LARGE];
            let ended = (0..).try_for_each(|round| {
                if round == 3 {
                    core.send(Rank(1), Tag(0), &[])?;
                }
                remote.get(&mut core, 0, &mut into)
            });
            assert!(matches!(ended, Err(Error::PeerLost { rank: Rank(1), .. })), "{ended:?}");
            assert!(matches!(remote.fetch_add(&mut core, 0, 1), Err(Error::PeerLost { .. })));
            // Both have been reported, and must not fail the survivors' next window.
            core.flush_remotes()?;
            drop(remote.iput(&mut core, 0, vec![1]));
            let alone = core.world().shrink(&mut core)?;
            alone.alloc_window::<u8>(&mut core, 1)?.fence(&mut core)?;
            assert!(matches!(remote.flush(&mut core), Err(Error::PeerLost { .. })));
            // It waits for no word from the dead.
            region.revoke(&mut core).map(drop)
        })
    });
    job.unwrap();
}

fn a_deadline_gives_a_get_its_slice_back(over: Over) {
    over.job(2, |core| {
        let region = core.expose(pattern(1, LARGE), Rights::READ)?;
        let (_region, remote) = swap_regions(core, region)?;
        let mut into = vec![0; LARGE];
        for round in 0..6 {
            let limit = Duration::from_micros(round * round * 20);
            match core.with_timeout(limit, |core| remote.get(core, 0, &mut into)) {
                Ok(()) => assert!(into == pattern(1, LARGE)),
                Err(error) => assert_eq!(error, Error::TimedOut),
            }
            into.fill(0);
            remote.flush(core)?;
            assert!(into.iter().all(|&byte| byte == 0));
        }
        meet(core)
    });
}
