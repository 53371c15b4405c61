//! Requests, buffers and cores that are dropped, forgotten or unwound while they are in use.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::calls::{ECHO, ask};
use super::*;
use crate::protocol::MAX_REQUESTS;
use crate::rpc::{Bytes, Call};

over! { [shm, loopback, plain_xdp, verbs]:
    dropped_and_forgotten_requests_disturb_no_other_message,
    a_panic_in_flight_is_a_loss_to_the_other_cores,
}
// A forgotten core keeps its queue, and later tests' datagrams would all land there.
over! { [shm, loopback, lone_xdp, verbs]:
    a_core_that_is_forgotten_is_lost_once_its_thread_has_ended,
}
over! { [shm, loopback]: a_receive_that_a_handler_drops_takes_no_message }
over! { [shm]: requests_beyond_the_limit_are_refused_and_none_in_silence }

fn dropped_and_forgotten_requests_disturb_no_other_message(over: Over) {
    over.job(2, |core| {
        let peer = other(core);
        for (round, len) in (0..).zip([100, LARGE, 100, LARGE]) {
            let mut buffer = core.alloc(len)?;
            buffer.copy_from_slice(&pattern(round, len));
            let sends = [
                core.isend(peer, Tag(0), buffer),
                core.isend(peer, Tag(1), Buffer::from(pattern(round, len))),
            ];
            std::mem::forget(core.irecv(peer, Tag(1), Buffer::zeroed(len)?));
            if round < 2 {
                drop(sends)
            } else {
                std::mem::forget(sends)
            }
            // Memory that had been freed too early would be handed out again here.
            core.alloc(len)?.fill(0);
            expect(core, peer, 0, round, len)?;
        }
        core.flush().and_then(|()| meet(core))
    });
}

fn a_core_that_is_forgotten_is_lost_once_its_thread_has_ended(over: Over) {
    let job = over.with_seats(Config::default().cores(2).pin(false), |mut seats, _| {
        let (seat, mut core) = (seats.remove(1), seats.remove(0).open()?);
        let forgetful = std::thread::spawn(|| {
            let mut core = seat.open()?;
            meet(&mut core).map(|()| std::mem::forget(core))
        });
        meet(&mut core)?;
        forgetful.join().unwrap()?;
        let error = core.recv(Rank(1), Tag(0), &mut []).unwrap_err();
        assert!(matches!(error, Error::PeerLost { rank: Rank(1), .. }), "{error}");
        Ok(())
    });
    job.unwrap();
}

fn a_panic_in_flight_is_a_loss_to_the_other_cores(over: Over) {
    let job = over.with_seats(Config::default().cores(3), |seats, _| {
        let told = Mutex::new(0);
        let program = |core: &mut Core| {
            core.barrier()?;
            if core.rank() == Rank(1) {
                let _send = core.isend(Rank(0), Tag(0), Buffer::zeroed(LARGE)?);
                (0..3).step_by(2).try_for_each(|rank| core.probe(Rank(rank), Tag(1)).map(drop))?;
                panic!("on purpose");
            }
            let error = core.send(Rank(1), Tag(1), &vec![0; LARGE]).unwrap_err();
            *told.lock().unwrap() +=
                u32::from(matches!(error, Error::PeerLost { rank: Rank(1), .. }));
            Ok::<_, Error>(())
        };
        let panic = catch_unwind(AssertUnwindSafe(|| run_seats(seats, program))).unwrap_err();
        assert_eq!((panic.downcast_ref(), *told.lock().unwrap()), (Some(&"on purpose"), 2));
        Ok(())
    });
    job.unwrap();
}

fn requests_beyond_the_limit_are_refused_and_none_in_silence(over: Over) {
    over.job(2, |core| {
        if is_first(core) {
            let empty = || Buffer::from(Vec::new());
            let receives: Vec<_> =
                (0..MAX_REQUESTS).map(|_| core.irecv(Rank(1), Tag(1), empty())).collect();
            let refused = [
                core.irecv(Rank(1), Tag(1), Buffer::zeroed(LARGE)?),
                core.isend(Rank(1), Tag(1), Buffer::zeroed(LARGE)?),
            ];
            for request in refused {
                let ended = core.wait(request);
                assert_eq!(ended.result, Err(Error::TooManyRequests { limit: MAX_REQUESTS }));
                assert_eq!(ended.buffer.len(), LARGE);
            }
            drop(core.isend(Rank(1), Tag(1), Buffer::zeroed(LARGE)?));
            assert!(matches!(core.flush(), Err(Error::Undelivered { rank: Rank(1), .. })));
            drop(receives);
        }
        meet(core)
    });
}

fn a_receive_that_a_handler_drops_takes_no_message(over: Over) {
    over.job(2, |core| {
        if is_first(core) {
            let peer = core.peer(Rank(1))?;
            meet(core).and_then(|()| ask(core, peer, ECHO, &[]))?;
            return core.send(Rank(1), Tag(1), &pattern(1, 10));
        }
        let mut receive = Some(core.irecv_alloc(Rank(0), Tag(1)));
        core.register(ECHO, move |_: Bytes, call: Call| {
            receive.take();
            call.reply(&[]);
        })?;
        meet(core)?;
        while core.try_probe(Rank(0), Tag(1))?.is_none() {}
        expect(core, Rank(0), 1, 1, 10)
    });
}
