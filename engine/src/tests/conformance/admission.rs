//! Calls wait for room, and callers share it.

use std::cell::RefCell;
use std::rc::Rc;

use super::calls::{COUNT, ECHO, WORK, ask, echo, failure, no_chore, pair};
use super::*;
use crate::rpc::{Bytes, Call, Deferred, Failure, Pending};

over! { [shm, storm, loopback, slow_verbs]:
    long_calls_beyond_the_memory_wait_for_it,
    a_call_that_has_run_gets_its_reply_out,
}
over! { [shm, storm]:
    callers_take_turns_for_memory,
    requests_that_are_kept_for_good_end_the_wait_of_others,
    beyond_the_limit_only_those_with_open_calls_are_refused,
}
over! { [shm]: a_caller_that_takes_no_replies_holds_up_only_itself }

fn start_many(core: &mut Core, to: Rank, count: usize, request: &[u8]) -> Result<Vec<Pending>> {
    let peer = core.peer(to)?;
    Ok((0..count).map(|_| core.start_call(peer, WORK, request.to_vec().into())).collect())
}

/// The calls that `WORK` has deferred, each with the first byte of its request.
type Kept = Rc<RefCell<Vec<(u8, Deferred)>>>;

fn keep_calls(core: &mut Core) -> Result<Kept> {
    let kept = Kept::default();
    let own = kept.clone();
    core.register(ECHO, echo)?;
    let keep =
        move |request: Bytes, call: Call| own.borrow_mut().push((request[0], call.defer().0));
    core.register(WORK, keep).map(|()| kept)
}

fn long_calls_beyond_the_memory_wait_for_it(over: Over) {
    let program = |core: &mut Core, _: &Mischief| {
        core.register(WORK, echo)?;
        core.barrier()?;
        if !is_first(core) {
            let request = pattern(core.rank().0.into(), LARGE);
            for call in start_many(core, Rank(0), 4, &request)? {
                assert!(*call.wait(core).into_result()? == request);
            }
        }
        core.barrier()
    };
    over.try_job(Config::default().cores(4).call_memory(LARGE), program).unwrap();
}

fn a_call_that_has_run_gets_its_reply_out(over: Over) {
    let server = |core: &mut Core| {
        let mut held = Vec::new();
        let handler = move |_: Bytes, call: Call| {
            let (deferred, mut context) = call.defer();
            held.push(deferred);
            if held.len() == 10 {
                held.drain(..).for_each(|call| context.reply(call, &[1; LARGE]));
            }
        };
        core.register(WORK, handler).and_then(|()| no_chore())
    };
    pair((over, Config::default().call_memory(3 * LARGE)), server, |core, peer| {
        let calls = start_many(core, Rank(1), 20, &[])?;
        ask(core, peer, ECHO, &[1])?;
        calls.into_iter().try_for_each(|call| {
            call.wait(core).into_result().map(|it| assert_eq!(it.len(), LARGE))
        })
    });
}

fn callers_take_turns_for_memory(over: Over) {
    let program = move |core: &mut Core, _: &Mischief| {
        let kept = keep_calls(core)?;
        core.barrier()?;
        let rank = core.rank().0 as u8;
        // The greedy one comes first, and has all the memory.
        let mut calls =
            if rank == 1 { start_many(core, Rank(0), 20, &[1; LARGE])? } else { Vec::new() };
        while rank == 0 && kept.borrow().len() < 2 {
            core.idle()?;
        }
        core.barrier()?;
        if rank == 2 {
            calls = start_many(core, Rank(0), 2, &[2; LARGE])?;
            let peer = core.peer(Rank(0))?;
            ask(core, peer, ECHO, b"passes")?;
        }
        core.barrier()?;
        let mut order = Vec::new();
        while rank == 0 && order.len() < 22 {
            core.idle()?;
            assert!(kept.borrow().len() <= 2);
            let next =
                Some(kept.borrow_mut()).filter(|kept| !kept.is_empty()).map(|mut it| it.remove(0));
            if let Some((caller, call)) = next {
                core.with_context(|context| context.reply(call, &[]));
                order.push(caller);
            }
        }
        // Where datagrams are lost, a call that has its turn may be overtaken while its bytes are repaired.
        assert!(rank != 0 || over == Over::Storm || !order[7..].contains(&2), "{order:?}");
        calls.into_iter().try_for_each(|call| call.wait(core).result)?;
        core.barrier()
    };
    over.try_job(Config::default().cores(3).call_memory(2 * LARGE), program).unwrap();
}

fn requests_that_are_kept_for_good_end_the_wait_of_others(over: Over) {
    let config = Config::default().call_memory(LARGE).peer_timeout(Duration::from_secs(1));
    let server = |core: &mut Core| keep_calls(core).and_then(|_| no_chore());
    pair((over, config), server, |core, peer| {
        let mut calls = start_many(core, Rank(1), 2, &[1; LARGE])?;
        let refused = calls.remove(1).wait(core).result;
        assert!(refused.as_ref().unwrap_err().to_string().contains("raise SPINWIRE_CALL_MEMORY"));
        assert_eq!(failure(refused), (Failure::Overloaded, false));
        drop(calls);
        ask(core, peer, ECHO, &[0; LARGE]).map(drop)
    });
}

fn beyond_the_limit_only_those_with_open_calls_are_refused(over: Over) {
    let program = |core: &mut Core, _: &Mischief| {
        let kept = keep_calls(core)?;
        core.barrier()?;
        let mut calls = Vec::new();
        if core.rank() == Rank(1) {
            calls = start_many(core, Rank(0), 100, &[1])?;
            let refused = calls.pop().unwrap().wait(core).result;
            assert!(
                refused.as_ref().unwrap_err().to_string().contains("raise SPINWIRE_CALL_MEMORY")
            );
            assert_eq!(failure(refused), (Failure::Overloaded, false));
        }
        core.barrier()?;
        if core.rank() == Rank(2) {
            let peer = core.peer(Rank(0))?;
            assert_eq!(ask(core, peer, ECHO, b"modest")?, b"modest");
        }
        core.barrier()?;
        assert!(!is_first(core) || (10..=17).contains(&kept.borrow().len()));
        core.barrier().map(|()| drop(calls))
    };
    over.try_job(Config::default().cores(3).call_memory(64 << 10), program).unwrap();
}

fn a_caller_that_takes_no_replies_holds_up_only_itself(over: Over) {
    const REPLY: usize = 4 << 20;
    let config = Config::default().cores(3).call_memory(4 * REPLY).progress_thread(false);
    let (done, is_done) = (Arc::new(std::sync::Barrier::new(2)), Tag(0));
    let program = move |core: &mut Core, _: &Mischief| {
        core.register(WORK, |_: Bytes, call: Call| call.reply_buffer(vec![1; REPLY].into()))?;
        core.register(COUNT, echo)?;
        core.barrier()?;
        if is_first(core) {
            core.recv(Rank(2), is_done, &mut [])?;
            // Two of the greedy one's fill half of the memory.
            assert!(core.counters().get(Counter::CallsServed) <= 2 + 1 + 5);
            core.send(Rank(2), is_done, &[])?;
        } else if core.rank() == Rank(1) {
            let peer = core.peer(Rank(0))?;
            ask(core, peer, COUNT, &[])?;
            let calls = start_many(core, Rank(0), 20, &[])?;
            (0..2).for_each(|_| _ = done.wait());
            calls.into_iter().try_for_each(|call| call.wait(core).result)?;
        } else {
            let peer = core.peer(Rank(0))?;
            core.ping(Rank(0))?;
            done.wait();
            (0..5).try_for_each(|_| {
                ask(core, peer, WORK, &[]).map(|it| assert_eq!(it.len(), REPLY))
            })?;
            core.send(Rank(0), is_done, &[])?;
            core.recv(Rank(0), is_done, &mut [])?;
            done.wait();
        }
        core.barrier()
    };
    over.try_job(config, program).unwrap();
}
