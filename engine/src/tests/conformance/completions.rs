//! Waiting for messages, collectives and calls together.

use super::*;
use crate::rpc::{Bytes, Call, Procedure};
use crate::{Op, Waitable};

over! { [shm, storm, udp, verbs]:
    every_kind_of_request_gives_its_token_once,
    a_token_goes_with_its_request,
    failures_give_tokens_too,
    a_list_of_mixed_kinds_serves_calls_while_it_waits,
}
over! { [shm]:
    a_token_goes_with_a_request_that_a_handler_drops,
    a_wait_for_a_token_that_cannot_come_fails,
}

const ECHO: Procedure = Procedure::new(1, 1, 0);

fn serve_echo(core: &mut Core) -> Result<()> {
    core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))
}

fn every_kind_of_request_gives_its_token_once(over: Over) {
    over.job(2, |core| {
        serve_echo(core)?;
        let peer = core.peer(other(core))?;
        let mut sum =
            core.world().allreduce(Op::Sum).prepare(core, vec![1_u8; LARGE], vec![0; LARGE]);
        for len in [8, LARGE] {
            let receive = core.irecv_alloc(other(core), Tag(0));
            let send = core.isend(other(core), Tag(0), Buffer::from(pattern(1, len)));
            let call = core.start_call(peer, ECHO, pattern(2, len).into());
            sum.start(core)?;
            let all: [&dyn Waitable; 4] = [&receive, &send, &call, &sum];
            (0..).zip(all).try_for_each(|(token, started)| core.set_token(started, token))?;
            let mut tokens = [(); 4].map(|()| core.next_token().unwrap());
            tokens.sort_unstable();
            assert_eq!((tokens, core.try_next_token()), ([0, 1, 2, 3], None));
            // Each has ended, so none of these has any time to wait.
            core.with_timeout(Duration::ZERO, |core| {
                assert!(*core.wait(receive).into_result()?.1 == pattern(1, len));
                assert!(*call.wait(core).into_result()? == pattern(2, len));
                assert!(sum.wait(core)?.iter().all(|&sum| sum == 2));
                core.wait(send).result
            })?;
            let mut done = core.world().barrier().start(core);
            core.set_token(&done, 4)?;
            assert_eq!(core.next_token()?, 4);
            done.wait(core)?;
        }
        Ok(())
    });
}

fn a_token_goes_with_its_request(over: Over) {
    over.job(2, |core| {
        serve_echo(core)?;
        let (own, peer) = (core.rank(), core.peer(other(core))?);
        let [waited, cancelled, dropped, kept, early] =
            [0, 1, 2, 3, 4].map(|tag| core.irecv_alloc(own, Tag(tag)));
        let send = core.isend(other(core), Tag(9), Buffer::zeroed(LARGE)?);
        let calls = [(); 2].map(|()| core.start_call(peer, ECHO, Buffer::default()));
        let [mut awaited, detached] = [(); 2].map(|()| core.world().barrier().start(core));
        let all: [&dyn Waitable; 10] = [
            &waited, &cancelled, &dropped, &kept, &early, &send, &calls[0], &calls[1], &awaited,
            &detached,
        ];
        (0..).zip(all).try_for_each(|(token, started)| core.set_token(started, token))?;
        core.set_token(&kept, 33)?;
        [4, 0, 3].into_iter().try_for_each(|tag| core.send(own, Tag(tag), b""))?;
        core.wait(waited).result?;
        assert_eq!(core.cancel(cancelled).result, Err(Error::Cancelled));
        let [given_up, abandoned] = calls;
        drop((dropped, send, detached, abandoned, given_up.cancel(core)));
        awaited.wait(core)?;
        core.recv_alloc(other(core), Tag(9))?;
        core.flush()?;
        assert_eq!([(); 3].map(|()| core.try_next_token()), [Some(4), Some(33), None]);
        assert!(matches!(core.set_token(&awaited, 0), Err(Error::InvalidArgument { .. })));
        core.barrier()
    });
}

fn a_token_goes_with_a_request_that_a_handler_drops(over: Over) {
    over.job(2, |core| {
        if !is_first(core) {
            let peer = core.peer(Rank(0))?;
            return core.call(peer, ECHO, &[], &mut Vec::new());
        }
        let receive = core.irecv_alloc(Rank(0), Tag(0));
        core.set_token(&receive, 1)?;
        core.send(Rank(0), Tag(0), b"")?;
        let held = std::rc::Rc::new(std::cell::RefCell::new(Some(receive)));
        let shared = held.clone();
        core.register(ECHO, move |_: Bytes, call: Call| {
            shared.take();
            call.reply(&[])
        })?;
        while held.borrow().is_some() {
            core.poll();
        }
        assert_eq!(core.try_next_token(), None);
        Ok(())
    });
}

fn failures_give_tokens_too(over: Over) {
    over.job(2, |core| {
        meet(core)?;
        if !is_first(core) {
            return meet(core);
        }
        let receive = core.irecv_alloc(Rank(1), Tag(0));
        let send = core.isend(Rank(1), Tag(0), Buffer::zeroed(LARGE)?);
        let misaddressed = core.isend(Rank(2), Tag(0), Buffer::default());
        let peer = core.peer(Rank(1))?;
        let call = core.start_call(peer, ECHO, Buffer::default());
        let mut barrier = core.world().barrier().start(core);
        let all: [&dyn Waitable; 5] = [&receive, &send, &misaddressed, &call, &barrier];
        all.into_iter().try_for_each(|started| core.set_token(started, 1))?;
        meet(core)?;
        assert_eq!([(); 5].map(|()| core.next_token()), [const { Ok(1) }; 5]);
        assert!(
            [receive, send, misaddressed].map(|it| core.wait(it).result).iter().all(Result::is_err)
        );
        assert!(call.wait(core).result.is_err() && barrier.wait(core).is_err());
        Ok(())
    });
}

fn a_wait_for_a_token_that_cannot_come_fails(over: Over) {
    over.job(1, |core| {
        assert!(matches!(core.next_token(), Err(Error::InvalidArgument { .. })));
        let receive = core.irecv_alloc(Source::Any, Tags::Any);
        core.set_token(&receive, 1)?;
        assert_eq!(core.next_token(), Err(Error::NoSender));
        assert_eq!(
            core.with_timeout(Duration::from_millis(1), Core::next_token),
            Err(Error::TimedOut)
        );
        let mut stranger = Core::open(Config::default().pin(false))?;
        assert!(matches!(stranger.set_token(&receive, 2), Err(Error::InvalidArgument { .. })));
        core.send(core.rank(), Tag(0), b"")?;
        assert_eq!(core.next_token(), Ok(1));
        Ok(())
    });
}

fn a_list_of_mixed_kinds_serves_calls_while_it_waits(over: Over) {
    over.job(2, |core| {
        serve_echo(core)?;
        let (never, peer) = (core.irecv_alloc(other(core), Tag(1)), core.peer(other(core))?);
        let call = core.start_call(peer, ECHO, pattern(0, 8).into());
        assert_eq!(core.wait_any_of([Some(&never as &dyn Waitable), None, Some(&call)])?, 2);
        let done = core.world().barrier().start(core);
        while !done.test(core) {}
        drop(never);
        call.wait(core).result
    });
}
