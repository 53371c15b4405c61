//! What the protocols share: a peer's link, the queues of operations, and the release of handles.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::*;
use crate::rpc::{Bytes, Call, Procedure};
use crate::{Op, Request};

over! { [shm, storm, udp, verbs]:
    a_call_and_a_message_end_beside_an_endless_stream_of_broadcasts,
    a_group_that_a_handler_drops_is_released,
    a_batch_scope_delivers_all_in_order_when_it_ends,
}
// Each would outlast the job's deadline if an operation's time grew with its queue.
over! { [shm, udp]:
    a_hundred_thousand_started_collectives_end,
    long_queues_of_requests_are_cancelled_in_any_order,
}
over! { [storm, verbs]: a_started_send_is_posted_at_once_and_a_batch_scopes_are_packed }
over! { [udp]: a_batch_scope_finds_the_acknowledgements_that_open_its_window }

const PROCEDURE: Procedure = Procedure::new(1, 1, 0);

fn a_call_and_a_message_end_beside_an_endless_stream_of_broadcasts(over: Over) {
    over.job(2, |core| {
        core.register(PROCEDURE, |_: Bytes, call: Call| call.reply(b""))?;
        let (world, peer) = (core.world(), core.peer(other(core))?);
        meet(core)?;
        let mut broadcast = |_| world.broadcast(Rank(0)).start_in_place(core, vec![0_u8; LARGE]);
        let mut stream: VecDeque<_> = (0..8).map(&mut broadcast).collect();
        let (message, call) = match is_first(core) {
            true => (
                core.isend(Rank(1), Tag(0), Buffer::from(pattern(1, LARGE))),
                Some(core.start_call(peer, PROCEDURE, pattern(2, LARGE).into())),
            ),
            false => (core.irecv_alloc(Rank(0), Tag(0)), None),
        };
        // The root says in the stream when that is to end.
        loop {
            let mut oldest = stream.pop_front().unwrap();
            let bytes = oldest.wait(core)?;
            if bytes[0] == 1 {
                break;
            }
            // Handlers run only here.
            core.poll();
            let has_ended = call.as_ref().is_some_and(|call| call.has_ended(core));
            let bytes = vec![u8::from(has_ended && core.test(&message)); LARGE];
            stream.push_back(world.broadcast(Rank(0)).start_in_place(core, bytes));
        }
        stream.iter_mut().try_for_each(|left| left.wait(core).map(drop))?;
        assert!(*core.wait(message).into_result()?.1 == *pattern(1, LARGE));
        call.map_or(Ok(()), |call| call.wait(core).result)
    });
}

fn a_group_that_a_handler_drops_is_released(over: Over) {
    for is_by_unregistering in [false, true] {
        over.job(2, move |core| {
            let group = core.world().split(core, 0, 0)?;
            if is_first(core) {
                meet(core)?;
                let peer = core.peer(Rank(1))?;
                core.call(peer, PROCEDURE, b"", &mut Vec::new())?;
                meet(core)?;
                assert_eq!(group.shrink(core)?.members(), [Rank(0)]);
                return meet(core);
            }
            let mut held = Some(group);
            core.register(PROCEDURE, move |_: Bytes, call: Call| {
                held.take_if(|_| !is_by_unregistering);
                call.reply(b"")
            })?;
            meet(core)?;
            while core.counters().get(Counter::CallsServed) == 0 {
                core.poll();
            }
            meet(core)?;
            if is_by_unregistering {
                core.unregister(PROCEDURE);
            }
            meet(core)
        });
    }
}

fn a_hundred_thousand_started_collectives_end(over: Over) {
    over.job(2, |core| {
        let world = core.world();
        if !is_first(core) {
            std::thread::sleep(A_WHILE);
        }
        let start = |n| world.allreduce(Op::Sum).start_in_place(core, vec![n]);
        let sums: Vec<_> = (0..100_000_u64).map(start).collect();
        for (n, mut sum) in (0..).zip(sums) {
            assert_eq!(sum.wait(core)?, [2 * n]);
        }
        Ok(())
    });
}

fn long_queues_of_requests_are_cancelled_in_any_order(over: Over) {
    over.job(2, |core| {
        // The other rank takes no message, and sends none that matches.
        let start = |n: u64| match n % 4 {
            0 => core.irecv_alloc(Source::Any, Tag(1)),
            1 => core.irecv_alloc(other(core), Tag(1 << 32 | n)),
            _ => core.isend(other(core), Tag(2), Buffer::from(vec![0; 64])),
        };
        let mut requests: Vec<Request> = (0..400_000).map(start).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut requests);
        let outcomes = requests.into_iter().map(|request| core.cancel(request).result);
        assert!(outcomes.filter(|result| *result == Err(Error::Cancelled)).count() > 300_000);
        core.barrier()
    });
}

fn a_batch_scope_delivers_all_in_order_when_it_ends(over: Over) {
    over.job(2, |core| {
        let lens = || (0..300).map(|n| (n, [0, 8, 300, EAGER][n as usize % 4]));
        if !is_first(core) {
            lens().try_for_each(|(n, len)| expect(core, Rank(0), 0, n, len))?;
            return meet(core);
        }
        core.batch(|core| {
            lens().try_for_each(|(n, len)| {
                core.batch(|core| core.send(Rank(1), Tag(0), &pattern(n, len)))
            })?;
            // A wait within the scope holds nothing back.
            meet(core)
        })
    });
}

fn a_started_send_is_posted_at_once_and_a_batch_scopes_are_packed(over: Over) {
    over.job(2, |core| {
        (0..10).try_for_each(|_| meet(core))?;
        if !is_first(core) {
            return (0..16).try_for_each(|_| expect(core, Rank(0), 0, 1, 8));
        }
        core.flush()?;
        let sent = |core: &Core| core.counters().get(Counter::DatagramsSent);
        let send = |core: &mut Core| drop(core.isend(Rank(1), Tag(0), Buffer::from(pattern(1, 8))));
        for _ in 0..4 {
            let before = sent(core);
            send(core);
            assert!(sent(core) > before);
        }
        core.flush()?;
        let before = sent(core);
        core.batch(|core| (0..12).for_each(|_| send(core)));
        assert!((1..12).contains(&(sent(core) - before)));
        Ok(())
    });
}

fn a_batch_scope_finds_the_acknowledgements_that_open_its_window(over: Over) {
    // If an acknowledgement is lost, the window rightly stays shut. The messages must still arrive.
    let (received, has_loss) = (Arc::new(AtomicU64::new(0)), over == Over::FaultyXdp);
    over.job(2, move |core| {
        meet(core)?;
        core.flush()?;
        let first_sends = |core: &Core| {
            let count = |counter| core.counters().get(counter);
            count(Counter::DatagramsSent) - count(Counter::Retransmits) - count(Counter::AcksSent)
        };
        // It does not poll, and sends more than a first window.
        for count in 1..=40 {
            if is_first(core) {
                let before = first_sends(core);
                core.batch(|core| core.send(Rank(1), Tag(0), &pattern(1, 900)))?;
                assert!(has_loss || first_sends(core) > before, "message {count} is held back");
                while received.load(SeqCst) < count {
                    std::thread::yield_now();
                }
            } else {
                expect(core, Rank(0), 0, 1, 900)?;
                received.store(count, SeqCst);
            }
        }
        Ok(())
    });
}
