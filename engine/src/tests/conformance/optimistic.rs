//! Messages whose bytes follow their RTS at once.

use super::*;

const MIDDLING: [usize; 5] = [EAGER + 1, 16 << 10, 40_000, (64 << 10) - 1, 64 << 10];

over! { [shm]: what_a_full_ring_does_not_take_follows_later }
over! { [shm, storm, loopback]:
    they_arrive_whether_or_not_a_receive_is_posted_and_has_room,
    one_that_is_given_up_ends_no_receive_well,
    several_in_flight_reach_their_own_scattered_receives,
    a_cancelled_receive_leaves_nothing_for_the_next,
}

fn they_arrive_whether_or_not_a_receive_is_posted_and_has_room(over: Over) {
    over.job(2, |core| {
        for (len, is_early) in MIDDLING.into_iter().flat_map(|len| [(len, true), (len, false)]) {
            for capacity in [len + 1, len, len - 1, 0] {
                let bytes = pattern(capacity as u64, len);
                if is_first(core) {
                    meet(core)?;
                    let send = core.isend(Rank(1), Tag(1), Buffer::from(bytes));
                    meet(core)?;
                    core.wait(send).result?;
                    continue;
                }
                let post =
                    |core: &mut Core| core.irecv(Rank(0), Tag(1), Buffer::from(vec![0; capacity]));
                let early = is_early.then(|| post(core));
                (0..2).try_for_each(|_| meet(core))?;
                let receive = early.unwrap_or_else(|| post(core));
                let (ended, fits) = (core.wait(receive), len.min(capacity));
                assert_eq!(ended.result.is_ok(), len <= capacity);
                assert!(ended.buffer[..fits] == bytes[..fits]);
            }
        }
        Ok(())
    });
}

/// With so many ranks a ring has 64 KiB, which is less than the longest such message needs.
fn what_a_full_ring_does_not_take_follows_later(over: Over) {
    over.job(64, |core| {
        for len in MIDDLING.into_iter().cycle().take(if core.rank().0 < 2 { 12 } else { 0 }) {
            if is_first(core) {
                meet(core)?;
                core.send(Rank(1), Tag(1), &pattern(1, len))?;
            } else {
                let receive = core.irecv_alloc(Rank(0), Tag(1));
                meet(core)?;
                assert!(core.wait(receive).into_result()?.1[..] == pattern(1, len));
            }
        }
        Ok(())
    });
}

/// A send that reports its cancelling must not have been received, though all its bytes had left.
fn one_that_is_given_up_ends_no_receive_well(over: Over) {
    over.job(2, |core| {
        for len in MIDDLING.into_iter().cycle().take(40) {
            if is_first(core) {
                meet(core)?;
                let send = core.isend(Rank(1), Tag(1), Buffer::from(pattern(1, len)));
                core.poll();
                let was_sent = core.cancel(send).result.is_ok();
                core.send(Rank(1), Tag(2), &[was_sent.into()])?;
            } else {
                let (receive, mut was_sent) = (core.irecv_alloc(Rank(0), Tag(1)), [0]);
                meet(core)?;
                core.recv(Rank(0), Tag(2), &mut was_sent)?;
                let ended = if was_sent == [1] { core.wait(receive) } else { core.cancel(receive) };
                assert_eq!(ended.result.is_ok(), was_sent == [1]);
                assert!(ended.result.is_err() || ended.buffer[..] == pattern(1, len));
            }
        }
        Ok(())
    });
}

fn several_in_flight_reach_their_own_scattered_receives(over: Over) {
    over.job(2, |core| {
        let mut lens = MIDDLING;
        for _ in 0..20 {
            lens.rotate_left(1);
            meet(core)?;
            if is_first(core) {
                let start =
                    |len| core.isend(Rank(1), Tag(1), Buffer::from(pattern(len as u64, len)));
                for send in lens.map(start) {
                    core.wait(send).result?;
                }
                continue;
            }
            for len in lens {
                let mut bytes = vec![0; len];
                let (front, back) = bytes.split_at_mut(5001);
                core.recv_vectored(Rank(0), Tag(1), &mut [front, &mut [], back])?;
                assert!(bytes == pattern(len as u64, len));
            }
        }
        Ok(())
    });
}

fn a_cancelled_receive_leaves_nothing_for_the_next(over: Over) {
    over.job(2, |core| {
        for (round, len) in (0..200).zip(MIDDLING.into_iter().cycle()) {
            if is_first(core) {
                meet(core)?;
                let send = core.isend(Rank(1), Tag(2 + round), Buffer::from(pattern(1, len)));
                core.send(Rank(1), Tag(1), &pattern(2, len))?;
                drop(core.cancel(send));
            } else {
                let receive = core.irecv_alloc(Rank(0), Tag(2 + round));
                meet(core)?;
                (0..round % 7).for_each(|_| _ = core.poll());
                let ended = core.cancel(receive);
                assert!(ended.result.is_err() || ended.buffer[..] == pattern(1, len));
                assert!(core.recv_alloc(Rank(0), Tag(1))?.1[..] == pattern(2, len));
            }
        }
        Ok(())
    });
}
