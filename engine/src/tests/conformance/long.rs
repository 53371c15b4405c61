//! Long messages from and into every kind of memory: one copy between local peers, and none at a
//! network's sender.

use super::*;
use crate::{Pinning, SharedBuffer};

over! { [shm, storm, udp, verbs]:
    every_kind_of_memory_reaches_every_other,
    a_cancelled_send_never_delivers_what_was_written_afterwards,
    a_cancelled_receive_gets_no_byte_once_its_buffer_is_back,
}
over! { [storm, verbs]:
    a_new_buffer_at_an_old_address_sends_its_own_bytes,
    one_registration_serves_many_peers_and_every_slice,
    the_limit_holds_and_what_does_not_fit_is_copied,
    foreign_memory_is_registered_until_it_is_invalidated,
    only_a_long_borrowed_slice_is_registered_and_only_for_its_send,
}
over! { [storm, slow_verbs]:
    a_thousand_sends_from_one_buffer_register_it_once,
}
over! { [udp]: long_sends_are_read_where_they_lie }
over! { [shm]:
    local_peers_copy_once_and_share_the_work,
    an_operation_with_a_deadline_exposes_its_slice_to_no_local_peer,
    without_single_copy_the_ring_serves,
    a_receive_that_is_cancelled_just_after_its_match_aborts_the_send,
}

fn count<const N: usize>(core: &Core, counters: [Counter; N]) -> [u64; N] {
    counters.map(|counter| core.counters().get(counter))
}

fn registrations(core: &Core) -> [u64; 2] {
    count(core, [Counter::RegistrationMisses, Counter::RegistrationHits])
}

fn filled(mut buffer: Buffer, seed: u64) -> Buffer {
    let bytes = pattern(seed, buffer.len());
    buffer.copy_from_slice(&bytes);
    buffer
}

fn send_back<B: crate::Payload>(core: &mut Core, tag: u64, buffer: B) -> Result<B> {
    let send = core.isend(Rank(1), Tag(tag), buffer);
    Ok(core.wait(send).into_result()?.1)
}

fn every_kind_of_memory_reaches_every_other(over: Over) {
    const KINDS: u64 = 7;
    let lens: &[usize] =
        if over == Over::Shm { &[40_001, LARGE, (3 << 20) + 5] } else { &[40_001] };
    over.job(2, move |core| {
        let from = Rank(0);
        for (&len, tag) in lens.iter().flat_map(|len| (0..KINDS * KINDS).map(move |tag| (len, tag)))
        {
            let (bytes, engine) = (pattern(tag, len), core.alloc(len)?);
            if is_first(core) {
                match tag / KINDS {
                    0 => core.send(Rank(1), Tag(tag), &bytes)?,
                    1 => core.send(Rank(1), Tag(tag), &filled(engine, tag))?,
                    2 => drop(send_back(core, tag, Buffer::from(bytes))?),
                    3 => drop(send_back(core, tag, filled(engine, tag))?),
                    4 => assert!(
                        send_back(core, tag, Buffer::adopt(bytes))?.into_owner::<Vec<u8>>().is_ok()
                    ),
                    5 => {
                        let whole = SharedBuffer::from(Arc::<[u8]>::from(
                            [&[9; 3], &bytes[..], &[9]].concat(),
                        ));
                        send_back(core, tag, whole.slice(3..3 + len).unwrap())?;
                    }
                    _ => drop(send_back(
                        core,
                        tag,
                        vec![bytes[..9].to_vec().into(), bytes[9..].to_vec().into()],
                    )?),
                }
                continue;
            }
            let into = |core: &mut Core, buffer: Buffer| {
                let receive = core.irecv(from, Tag(tag), buffer);
                core.wait(receive)
            };
            let got = match tag % KINDS {
                0 => expect(core, from, tag, tag, len).map(|()| bytes.clone())?,
                1 => core
                    .with_timeout(Duration::from_secs(600), |core| {
                        expect(core, from, tag, tag, len)
                    })
                    .map(|()| bytes.clone())?,
                2 => core.recv_alloc(from, Tag(tag))?.1.into_vec(),
                3 => into(core, engine).into_result()?.1.into_vec(),
                4 => {
                    let longer = into(core, vec![7; len + 9].into()).into_result()?.1;
                    assert_eq!(longer[len..], [7; 9]);
                    longer[..len].into()
                }
                5 => {
                    let mut shorter = engine;
                    let truncated = core.recv(from, Tag(tag), &mut shorter[..len - 9]);
                    assert!(
                        matches!(truncated, Err(Error::Truncated { .. }))
                            && shorter[len - 9..] == [0; 9]
                    );
                    [&shorter[..len - 9], &bytes[len - 9..]].concat()
                }
                _ => {
                    let (mut front, mut back) = (vec![0; 9], vec![0; len - 9]);
                    core.recv_vectored(from, Tag(tag), &mut [&mut front, &mut back])?;
                    [front, back].concat()
                }
            };
            assert!(got == bytes, "{len} bytes of kind {} into kind {}", tag / KINDS, tag % KINDS);
        }
        Ok(())
    });
}

/// Rounds with buffers of both kinds, and a moment at which to give up in each.
fn races(
    over: Over,
    core: &mut Core,
    mut round: impl FnMut(&mut Core, u64, Buffer, Duration) -> Result<Buffer>,
) -> Result<()> {
    let (rounds, len, longest) =
        if over == Over::Shm { (400, 2 << 20, 300) } else { (40, 100_000, 3000) };
    let mut buffers = [core.alloc(len)?, Buffer::zeroed(len)?];
    let mut random = fastrand::Rng::with_seed(1);
    for tag in 0..rounds {
        let place = &mut buffers[(tag >> core.rank().0) as usize % 2];
        place.fill(if is_first(core) { 1 } else { 0 });
        meet(core)?;
        *place =
            round(core, tag, std::mem::take(place), Duration::from_micros(random.u64(..longest)))?;
    }
    Ok(())
}

fn poll_for(core: &mut Core, time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        core.poll();
    }
}

fn a_cancelled_send_never_delivers_what_was_written_afterwards(over: Over) {
    over.job(2, move |core| {
        races(over, core, |core, tag, buffer, moment| {
            if is_first(core) {
                let send = core.isend(Rank(1), Tag(tag), buffer);
                // Every other time, the receiver is left to copy alone.
                match tag % 8 < 4 {
                    true => poll_for(core, moment),
                    false => std::thread::sleep(moment),
                }
                let mut ended = core.cancel(send);
                ended.buffer.fill(2);
                core.send(Rank(1), Tag(1 << 20), &[ended.result.is_ok().into()])?;
                return Ok(ended.buffer);
            }
            let (receive, mut verdict) = (core.irecv(Rank(0), Tag(tag), buffer), [0]);
            core.recv(Rank(0), Tag(1 << 20), &mut verdict)?;
            let ended = if verdict == [1] { core.wait(receive) } else { core.cancel(receive) };
            assert_eq!(ended.result.is_ok(), verdict == [1]);
            assert!(ended.result.is_err() || ended.buffer.iter().all(|&byte| byte == 1));
            Ok(ended.buffer)
        })
    });
}

fn a_cancelled_receive_gets_no_byte_once_its_buffer_is_back(over: Over) {
    over.job(2, move |core| {
        races(over, core, |core, tag, buffer, moment| {
            if is_first(core) {
                let send = core.isend(Rank(1), Tag(tag), buffer);
                meet(core)?;
                let buffer = core.cancel(send).buffer;
                return meet(core).map(|()| buffer);
            }
            let receive = core.irecv(Rank(0), Tag(tag), buffer);
            poll_for(core, moment);
            let mut buffer = core.cancel(receive).buffer;
            buffer.rchunks_mut(4096).for_each(|page| page.fill(2));
            meet(core).and_then(|()| meet(core))?;
            assert!(!buffer.is_empty() && buffer.iter().all(|&byte| byte == 2));
            Ok(buffer)
        })
    });
}

/// Rank 1 checks that message `i` is `pattern(i, len)` for some length, until one is empty.
fn to_a_checker(
    over: Over,
    config: Config,
    sender: impl Fn(&mut Core) -> Result<()> + Send + Sync + 'static,
) {
    let program = move |core: &mut Core, _: &Mischief| {
        if is_first(core) {
            return sender(core).and_then(|()| core.send(Rank(1), Tag(0), &[]));
        }
        loop {
            let (status, bytes) = core.recv_alloc(Rank(0), Tags::Any)?;
            assert!(*bytes == pattern(status.tag.0, status.len), "message {} differs", status.tag);
            if bytes.is_empty() {
                return Ok(());
            }
        }
    };
    over.try_job(config.cores(2).rc_queue_pairs(0), program).unwrap();
}

fn long_sends_are_read_where_they_lie(over: Over) {
    to_a_checker(over, Config::default(), |core| {
        core.send(Rank(1), Tag(1), &pattern(1, LARGE))?;
        send_back(core, 2, filled(Buffer::zeroed(LARGE)?, 2))?;
        assert_eq!(count(core, [Counter::BytesGathered]), [2 * LARGE as u64]);
        Ok(())
    });
}

fn a_thousand_sends_from_one_buffer_register_it_once(over: Over) {
    const LEN: usize = 32 << 10;
    to_a_checker(over, Config::default(), |core| {
        let mut buffer = Buffer::zeroed(LEN)?;
        for tag in 0..1000 {
            buffer = send_back(core, tag, filled(buffer, tag))?;
        }
        assert_eq!(registrations(core), [1, 999]);
        assert_eq!(count(core, [Counter::BytesGathered]), [1000 * LEN as u64]);
        Ok(())
    });
}

/// Anonymous pages, which stay mapped so that nothing else gets their address.
struct Pages(usize);

impl Pages {
    const LEN: usize = 64 << 10;

    /// Replaces the pages there by new ones, or takes any address for 0.
    fn at(address: usize) -> Pages {
        let flags = libc::MAP_PRIVATE
            | libc::MAP_ANONYMOUS
            | if address == 0 { 0 } else { libc::MAP_FIXED };
        // SAFETY: a fixed address is one that the test has mapped, and nothing refers to it.
        let start = unsafe {
            libc::mmap(address as _, Pages::LEN, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        assert_ne!(start, libc::MAP_FAILED);
        Pages(start as usize)
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pages are mapped, and only one value at a time stands for them.
        unsafe { std::slice::from_raw_parts_mut(self.0 as _, Pages::LEN) }
    }
}

fn a_new_buffer_at_an_old_address_sends_its_own_bytes(over: Over) {
    to_a_checker(over, Config::default(), |core| {
        let address = Pages::at(0).0;
        for tag in 0..30 {
            let buffer = filled(Buffer::adopt(Pages::at(address)), tag);
            assert_eq!(send_back(core, tag, buffer)?.as_ptr().addr(), address);
            // The allocator and the engine's heap use addresses again too, with new pages.
            let engine = filled(core.alloc(Pages::LEN)?, tag);
            send_back(core, tag, engine)?;
            send_back(core, tag, Buffer::from(pattern(tag, 150_000)))?.into_vec();
        }
        assert_eq!(registrations(core), [90, 30]);
        assert!(count(core, [Counter::PinnedBytes])[0] < 1 << 20);
        Ok(())
    });
}

fn one_registration_serves_many_peers_and_every_slice(over: Over) {
    let job = over.try_job(Config::default().cores(3).rc_queue_pairs(0), |core, _| {
        let bytes = pattern(1, LARGE);
        if !is_first(core) {
            assert!(*core.recv_alloc(Rank(0), Tag(0))?.1 == bytes);
            assert!(*core.recv_alloc(Rank(0), Tag(0))?.1 == bytes[5000..90_000]);
            return Ok(());
        }
        let shared = SharedBuffer::from(bytes);
        let sends = [1, 2].map(|to| core.isend(Rank(to), Tag(0), shared.clone()));
        sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))?;
        send_back(core, 0, shared.slice(5000..90_000).unwrap())?;
        core.send(Rank(2), Tag(0), &shared[5000..90_000])?;
        assert_eq!(registrations(core), [1, 3]);
        Ok(())
    });
    job.unwrap();
}

fn the_limit_holds_and_what_does_not_fit_is_copied(over: Over) {
    use Counter::*;
    const LEN: usize = 64 << 10;
    to_a_checker(over, Config::default().registration_limit(3 * LEN), |core| {
        let mut buffers = [(); 5].map(|()| Some(filled(Buffer::adopt(Pages::at(0)), 0)));
        buffers[0].as_mut().unwrap().set_pinning(Pinning::Persistent);
        buffers[4].as_mut().unwrap().set_pinning(Pinning::Bypass);
        let mut send = |core: &mut Core, order: &[usize]| {
            for &at in order {
                buffers[at] = send_back(core, 0, buffers[at].take().unwrap()).ok();
            }
            count(core, [RegistrationMisses, RegistrationEvictions, PinnedBytes])
        };
        assert_eq!(send(core, &[4, 4]), [2, 0, 0]);
        assert_eq!(send(core, &[0, 1, 2, 1, 3]), [6, 1, 3 * LEN as u64]);
        assert_eq!(send(core, &[0, 1, 3]), [6, 1, 3 * LEN as u64]);
        send_back(core, 1, Buffer::from(pattern(1, 3 * LEN)))?;
        assert_eq!(count(core, [RegistrationFailures, RegistrationEvictions]), [1, 1]);
        Ok(())
    });
}

fn foreign_memory_is_registered_until_it_is_invalidated(over: Over) {
    to_a_checker(over, Config::default(), |core| {
        let address = Pages::at(0).0;
        for tag in 0..10 {
            let mut pages = Pages::at(address);
            let bytes = pages.as_mut();
            // SAFETY: the pages are replaced only after they have been invalidated.
            unsafe { core.register_memory(bytes, Pinning::Cached) };
            bytes[9..50_009].copy_from_slice(&pattern(tag, 50_000));
            core.send(Rank(1), Tag(tag), &bytes[9..50_009])?;
            core.invalidate_memory(&bytes[100..101]);
            core.send(Rank(1), Tag(tag), &bytes[9..50_009])?;
            assert_eq!(count(core, [Counter::PinnedBytes]), [0]);
        }
        assert_eq!(registrations(core), [10, 10]);
        Ok(())
    });
}

fn only_a_long_borrowed_slice_is_registered_and_only_for_its_send(over: Over) {
    to_a_checker(over, Config::default(), |core| {
        for (tag, len, registered) in [(0, LARGE, 0), (1, 1 << 20, 1 << 20)] {
            core.send(Rank(1), Tag(tag), &pattern(tag, len))?;
            assert_eq!(
                count(core, [Counter::BytesGathered, Counter::PinnedBytes]),
                [registered, 0]
            );
        }
        Ok(())
    });
}

fn local_peers_copy_once_and_share_the_work(over: Over) {
    over.job(2, |core| {
        let mut buffer = filled(core.alloc(8 << 20)?, 1);
        // The two share the work as soon as both happen to be running.
        let mut is_shared = [0];
        while is_shared == [0] {
            match is_first(core) {
                true => core.send(Rank(1), Tag(0), &buffer)?,
                false => drop(core.recv(Rank(0), Tag(0), &mut buffer)?),
            }
            is_shared = count(core, [Counter::BytesPushed]);
            core.broadcast(&mut is_shared, Rank(0))?;
        }
        if is_first(core) {
            let send = core.isend(Rank(1), Tag(1), Buffer::from(pattern(2, LARGE)));
            std::thread::sleep(A_WHILE);
            return core.wait(send).result.map(drop);
        }
        let [before] = count(core, [Counter::SingleCopies]);
        expect(core, Rank(0), 1, 2, LARGE)?;
        assert_eq!(
            count(core, [Counter::SingleCopies, Counter::SingleCopyFallbacks]),
            [before + 1, 0]
        );
        Ok(())
    });
}

fn an_operation_with_a_deadline_exposes_its_slice_to_no_local_peer(over: Over) {
    over.job(2, |core| {
        let mut bytes = vec![1; 8 << 20];
        for _ in 0..30 {
            match is_first(core) {
                true => core.send(Rank(1), Tag(0), &bytes)?,
                false => drop(core.with_timeout(Duration::from_secs(600), |core| {
                    core.recv(Rank(0), Tag(0), &mut bytes)
                })?),
            }
        }
        assert_eq!(
            count(core, [Counter::BytesPushed, Counter::SingleCopies]),
            [0, 30 * u64::from(core.rank().0)]
        );
        Ok(())
    });
}

fn without_single_copy_the_ring_serves(over: Over) {
    let program = |core: &mut Core, _: &Mischief| {
        match is_first(core) {
            true => core.send(Rank(1), Tag(0), &pattern(0, LARGE))?,
            false => expect(core, Rank(0), 0, 0, LARGE)?,
        }
        assert_eq!(count(core, [Counter::SingleCopies]), [0]);
        Ok(())
    };
    over.try_job(Config::default().cores(2).single_copy(false), program).unwrap();
}

fn a_receive_that_is_cancelled_just_after_its_match_aborts_the_send(over: Over) {
    over.job(2, |core| {
        let long = || Buffer::zeroed(32 << 20);
        if is_first(core) {
            let first = core.isend(Rank(1), Tag(0), long()?);
            assert_eq!(core.send(Rank(1), Tag(1), &long()?), Err(Error::Aborted { rank: Rank(1) }));
            return core.wait(first).result.map(drop);
        }
        core.probe(Rank(0), Tag(1))?;
        let [first, second] =
            [(0, long()?), (1, long()?)].map(|(tag, room)| core.irecv(Rank(0), Tag(tag), room));
        drop(second);
        core.wait(first).result.map(drop)
    });
}
