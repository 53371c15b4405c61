//! When handlers run, and what they are told.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::calls::{COUNT, ECHO, WORK, ask, echo, failure, no_chore, pair, plain};
use super::*;
use crate::Op;
use crate::rpc::{Bytes, Call, Failure, Method};

over! { [shm, storm, loopback, slow_verbs]:
    handlers_run_in_every_blocking_wait,
    a_handler_is_told_the_deadline_and_expired_calls_never_start,
}
over! { [shm, loopback]:
    waits_that_end_on_the_fast_path_serve_a_third_rank,
    handlers_that_are_held_off_run_afterwards,
}
over! { [shm]: typed_calls_refuse_other_types }

fn handlers_run_in_every_blocking_wait(over: Over) {
    type Step = fn(&mut Core) -> Result<()>;
    let send: Step = |core| core.send(other(core), Tag(0), &[0; LARGE]);
    let receive: Step = |core| core.recv(other(core), Tag(0), &mut vec![0; LARGE]).map(drop);
    let allreduce: Step = |core| core.allreduce(&mut [1_u8; 30_000], Op::Sum);
    let split: Step = |core| core.world().dup(core).map(drop);
    let window: Step = |core| core.world().alloc_window::<u8>(core, 1)?.fence(core);
    let steps: [(Step, Step); 10] = [
        (Core::barrier, Core::barrier),
        (allreduce, allreduce),
        (split, split),
        (window, window),
        (receive, send),
        (send, receive),
        (|core| core.recv_alloc(Rank(1), Tag(0)).map(drop), send),
        (
            |core| {
                core.probe(Rank(1), Tag(0)).and_then(|_| core.recv_alloc(Rank(1), Tag(0))).map(drop)
            },
            send,
        ),
        (|core| core.world().barrier().start(core).wait(core).map(drop), Core::barrier),
        (
            |core| {
                let (world, mut inbox) = (core.world(), vec![0_u8; LARGE]);
                core.scope(|scope| scope.irecv(&world, 1, Tag(0), &mut inbox[..]).map(drop))
            },
            send,
        ),
    ];
    over.job(2, move |core| {
        core.register(ECHO, echo)?;
        let peer = core.peer(other(core))?;
        for (waiting, afterwards) in steps {
            if is_first(core) {
                waiting(core)?;
            } else {
                assert_eq!(ask(core, peer, ECHO, b"short")?, b"short");
                ask(core, peer, ECHO, &[0; 20_000]).and_then(|_| afterwards(core))?;
            }
        }
        Ok(())
    });
}

fn waits_that_end_on_the_fast_path_serve_a_third_rank(over: Over) {
    let is_done = AtomicBool::new(false);
    over.job(3, move |core| {
        core.register(ECHO, echo)?;
        core.barrier()?;
        if core.rank() == Rank(2) {
            let peer = core.peer(Rank(0))?;
            (0..20).try_for_each(|_| ask(core, peer, ECHO, &[]).map(drop))?;
            is_done.store(true, SeqCst);
        } else if is_first(core) {
            // Each receive finds its message there, and so never waits.
            while !is_done.load(SeqCst) {
                core.send(Rank(0), Tag(0), &[])?;
                core.recv(Rank(0), Tag(0), &mut [])?;
            }
        }
        core.barrier()
    });
}

fn handlers_that_are_held_off_run_afterwards(over: Over) {
    over.job(2, |core| {
        core.register(ECHO, echo)?;
        let peer = core.peer(other(core))?;
        if is_first(core) {
            core.without_handlers(|core| {
                core.without_handlers(|core| core.send(Rank(1), Tag(1), &[]))?;
                core.recv(Rank(1), Tag(0), &mut [])?;
                core.poll();
                core.idle().map(|()| assert_eq!(core.counters().get(Counter::CallsServed), 0))
            })?;
        } else {
            core.recv(Rank(0), Tag(1), &mut [])?;
            let call = core.start_call(peer, ECHO, vec![1].into());
            core.send(Rank(0), Tag(0), &[])?;
            assert_eq!(*call.wait(core).into_result()?, [1]);
        }
        core.barrier()
    });
}

fn a_handler_is_told_the_deadline_and_expired_calls_never_start(over: Over) {
    const MINUTE: Duration = Duration::from_secs(60);
    let server = |core: &mut Core| {
        core.register(COUNT, |request: Bytes, call: Call| {
            let left = call.deadline().map(|at| at.duration_since(Instant::now()));
            assert!(left.is_none_or(|left| MINUTE / 2 < left && left <= MINUTE), "{left:?}");
            std::thread::sleep(Duration::from_millis(request[0].into()) * 2);
            call.reply(&[left.is_some().into()]);
        })?;
        core.register(WORK, echo)?;
        let counters = core.counters().clone();
        core.register(ECHO, move |_: Bytes, call: Call| {
            call.reply(&[counters.get(Counter::CallsServed) as u8])
        })?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        for len in [1, LARGE] {
            assert_eq!(ask(core, peer, COUNT, &vec![0; len])?, [0]);
            assert_eq!(
                core.with_timeout(MINUTE, |core| ask(core, peer, COUNT, &vec![0; len]))?,
                [1]
            );
        }
        // These lie unread while a slow handler runs, ahead of the word that they are given up.
        let slow = core.start_call(peer, COUNT, vec![250].into());
        let start = |core: &mut Core, len| core.start_call(peer, WORK, vec![0; len].into());
        let late = core.with_timeout(A_WHILE, |core| [1, LARGE].map(|len| start(core, len)));
        slow.wait(core).result?;
        late.into_iter()
            .for_each(|call| assert_eq!(failure(call.wait(core).result).0, Failure::TimedOut));
        ask(core, peer, ECHO, &[]).map(|served| assert_eq!(served, [6]))
    });
}

fn typed_calls_refuse_other_types(over: Over) {
    const REPEAT: Method<(String, usize), Vec<String>> = Method::new(WORK);
    let server = |core: &mut Core| {
        core.register_typed(REPEAT, |(text, count), _| {
            (count > 0).then(|| vec![text; count]).ok_or(Failure::Code(3))
        })?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        for count in [1, 10_000, 2] {
            assert_eq!(core.call_typed(peer, REPEAT, &("é".into(), count))?, vec!["é"; count]);
        }
        assert_eq!(
            failure(core.call_typed(peer, REPEAT, &("".into(), 0))),
            (Failure::Code(3), true)
        );
        let longer = Method::<(String, usize, u8), ()>::new(WORK);
        assert_eq!(
            failure(core.call_typed(peer, longer, &("".into(), 1, 0))),
            (Failure::Malformed, false)
        );
        let other_reply = Method::<(String, usize), u8>::new(WORK);
        assert_eq!(
            failure(core.call_typed(peer, other_reply, &("a".into(), 1))),
            (Failure::Malformed, true)
        );
        Ok(())
    });
}
