//! Calls between the ranks of a job: rank 0 calls, and rank 1 serves.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::*;
use crate::handoff;
use crate::protocol::MAX_REQUESTS;
use crate::rpc::{Bytes, Call, CallId, Deferred, Failure, Handler, Head, PeerId, Procedure};

over! { [shm, storm, udp, verbs]:
    requests_and_replies_of_any_length_come_through,
    replies_find_their_callers_in_any_order,
    what_is_not_served_is_refused_with_its_reason,
    a_call_that_is_given_up_runs_at_most_once,
    a_long_call_that_is_said_not_to_have_run_has_not,
    a_handler_sees_the_head_of_a_long_request_and_may_refuse_or_abort_it,
    one_way_calls_arrive_in_order_and_a_failure_shows_at_flush,
    a_handler_makes_calls_and_two_cores_call_each_other,
    a_worker_answers_through_hand_off,
    a_long_request_lands_in_adopted_memory_and_is_answered_from_there,
    a_handler_refuses_cancels_and_drops_calls,
}
over! { [shm]: one_call_too_many_is_refused_and_the_others_go_on }

pub(super) const ECHO: Procedure = Procedure::new(7, 1, 0);
pub(super) const WORK: Procedure = Procedure::new(7, 1, 1);
pub(super) const COUNT: Procedure = Procedure::new(7, 1, 2);

pub(super) fn echo(request: Bytes, call: Call) {
    call.reply(&request);
}

/// Why a call failed, and whether it may have run.
#[track_caller]
pub(super) fn failure<T: std::fmt::Debug>(result: Result<T>) -> (Failure, bool) {
    match result {
        Err(Error::Call { failure, may_have_run, .. }) => (failure, may_have_run),
        other => panic!("{other:?}"),
    }
}

pub(super) fn ask(
    core: &mut Core,
    peer: PeerId,
    procedure: Procedure,
    request: &[u8],
) -> Result<Vec<u8>> {
    let mut reply = vec![9; 3];
    core.call(peer, procedure, request, &mut reply).map(|()| reply)
}

pub(super) type Chore = Box<dyn FnMut(&mut Core)>;

/// The server echoes, sets up what it likes, and does its chore until the client is done.
pub(super) fn pair(
    (over, config): (Over, Config),
    server: impl Fn(&mut Core) -> Result<Chore> + Send + Sync + 'static,
    client: impl Fn(&mut Core, PeerId) -> Result<()> + Send + Sync + 'static,
) {
    let program = move |core: &mut Core, _: &Mischief| {
        core.register(ECHO, echo)?;
        if is_first(core) {
            let peer = core.peer(Rank(1))?;
            return client(core, peer).and_then(|()| core.send(Rank(1), Tag(0), &[]));
        }
        let (mut chore, end) = (server(core)?, core.irecv_alloc(Rank(0), Tag(0)));
        while !core.test(&end) {
            chore(core);
            core.idle()?;
        }
        Ok(())
    };
    over.try_job(config.cores(2), program).unwrap();
}

pub(super) fn plain(over: Over) -> (Over, Config) {
    (over, Config::default())
}

pub(super) fn no_chore() -> Result<Chore> {
    Ok(Box::new(|_| {}))
}

fn requests_and_replies_of_any_length_come_through(over: Over) {
    let server = |core: &mut Core| {
        let inflate = |request: Bytes, call: Call| call.reply_buffer(request.repeat(100).into());
        core.register(WORK, inflate).and_then(|()| no_chore())
    };
    pair(plain(over), server, |core, peer| {
        for len in [0, 1, 8, 255, 256, 257, EAGER - 1, EAGER, EAGER + 1, LARGE] {
            let request = pattern(len as u64, len);
            assert!(ask(core, peer, ECHO, &request)? == request, "{len} bytes");
            assert!(
                ask(core, peer, WORK, &request[..len / 100])? == request[..len / 100].repeat(100)
            );
        }
        assert_eq!(ask(core, peer, Procedure::PING, &[1])?, []);
        Ok(())
    });
}

fn replies_find_their_callers_in_any_order(over: Over) {
    let server = |core: &mut Core| {
        let mut held: Vec<(Deferred, Buffer)> = Vec::new();
        core.register(WORK, move |request: Bytes, call: Call| {
            let (deferred, mut context) = call.defer();
            held.push((deferred, request.into_buffer()));
            if held.len() == 20 {
                held.drain(..)
                    .rev()
                    .for_each(|(deferred, request)| context.reply_buffer(deferred, request));
            }
        })?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        let request = |n| pattern(n, if n % 50 == 0 { 30_000 } else { 100 });
        // More than the window.
        let mut calls: Vec<_> =
            (0..400).map(|n| (n, core.start_call(peer, WORK, request(n).into()))).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut calls);
        for (n, call) in calls {
            assert!(*call.wait(core).into_result()? == request(n));
        }
        Ok(())
    });
}

fn what_is_not_served_is_refused_with_its_reason(over: Over) {
    let server = |core: &mut Core| {
        core.register(WORK, |request: Bytes, call: Call| match request[0] {
            0 => std::panic::resume_unwind(Box::new(())),
            1 => {}
            2 => drop(call.defer()),
            3 => {
                let _deferred = call.defer();
                std::panic::resume_unwind(Box::new(()))
            }
            _ => call.fail(Failure::Code(u64::MAX)),
        })?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        for len in [1, LARGE / 10] {
            for (procedure, expected) in [
                (Procedure::new(8, 1, 0), Failure::UnknownClass),
                (Procedure::new(7, 2, 0), Failure::UnknownVersion),
                (Procedure::new(7, 1, 9), Failure::UnknownMethod),
            ] {
                let answer = core.start_call(peer, procedure, vec![5; len].into()).wait(core);
                assert_eq!((failure(answer.result), answer.buffer.len()), ((expected, false), len));
            }
            use Failure::*;
            for (byte, expected) in
                (0..).zip([Panicked, Unanswered, Unanswered, Panicked, Code(u64::MAX)])
            {
                assert_eq!(failure(ask(core, peer, WORK, &vec![byte; len])), (expected, true));
            }
        }
        assert_eq!(ask(core, peer, ECHO, b"still there")?, b"still there");
        Ok(())
    });
}

fn a_call_that_is_given_up_runs_at_most_once(over: Over) {
    let server = |core: &mut Core| {
        let held = Rc::new(RefCell::new(Vec::new()));
        let holder = held.clone();
        core.register(WORK, move |_: Bytes, call: Call| holder.borrow_mut().push(call.defer().0))?;
        core.register(COUNT, move |_: Bytes, mut call: Call| {
            let (context, held) = (call.context(), held.take());
            let counts =
                [held.len(), held.iter().filter(|deferred| context.is_wanted(deferred)).count()];
            held.into_iter().for_each(|deferred| context.reply(deferred, b"late"));
            call.reply(&counts.map(|count| count as u8));
        })?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        ask(core, peer, ECHO, &[])?;
        let late = core.with_timeout(A_WHILE, |core| ask(core, peer, WORK, &[]));
        assert_eq!(failure(late), (Failure::TimedOut, true));
        // A started call keeps its deadline.
        let timed =
            core.with_timeout(A_WHILE, |core| core.start_call(peer, WORK, Buffer::default()));
        assert_eq!(failure(timed.wait(core).result), (Failure::TimedOut, true));
        // Once the window is free again, two beyond it are never sent.
        while core.counters().get(Counter::LateReplies) < 2 {
            core.idle()?;
        }
        let mut calls: Vec<_> =
            (0..130).map(|_| core.start_call(peer, WORK, Buffer::default())).collect();
        let unsent = calls.split_off(128).into_iter().map(|call| failure(call.cancel(core).result));
        assert_eq!(unsent.collect::<Vec<_>>(), [(Failure::Cancelled, false); 2]);
        assert_eq!(failure(calls.remove(0).cancel(core).result), (Failure::Cancelled, true));
        calls.truncate(1);
        let counts = ask(core, peer, COUNT, &[])?;
        assert!((3..=130).contains(&counts[0]) && counts[1] == 1, "{counts:?}");
        assert_eq!(*calls.remove(0).wait(core).into_result()?, *b"late");
        assert_eq!(core.counters().get(Counter::LateReplies), 129);
        Ok(())
    });
}

fn a_long_call_that_is_said_not_to_have_run_has_not(over: Over) {
    let server = |core: &mut Core| {
        let mut run = Vec::new();
        let note = move |request: Bytes, call: Call| {
            run.extend(request.first());
            call.reply(&run);
        };
        core.register(WORK, note).and_then(|()| no_chore())
    };
    pair(plain(over), server, |core, peer| {
        let mut unrun = Vec::new();
        for polls in 0..40 {
            let call = core.start_call(peer, WORK, Buffer::from(vec![polls; LARGE]));
            (0..u32::from(polls).pow(2)).for_each(|_| _ = core.poll());
            let result = call.cancel(core).result;
            unrun.extend(
                matches!(result, Err(Error::Call { may_have_run: false, .. })).then_some(polls),
            );
        }
        let run = ask(core, peer, WORK, &[])?;
        assert!(!unrun.iter().any(|polls| run.contains(polls)), "{unrun:?} {run:?}");
        Ok(())
    });
}

struct Picky {
    room: Option<Buffer>,
    address: *const u8,
    doomed: Rc<Cell<Option<CallId>>>,
}

impl Handler for Picky {
    fn admit(&mut self, head: &Head<'_>) -> Result<Buffer, Failure> {
        assert_eq!((head.bytes.len(), head.len), (256, LARGE));
        self.doomed.set((head.bytes[0] == 2).then_some(head.call));
        match head.bytes[0] {
            0 => self.room.take().ok_or(Failure::Overloaded),
            1 => Err(Failure::Code(4)),
            _ => Ok(Buffer::default()),
        }
    }

    fn handle(&mut self, request: Bytes<'_>, call: Call<'_>) {
        call.reply(&[u8::from(request.into_buffer().as_ptr() == self.address)]);
    }
}

fn a_handler_sees_the_head_of_a_long_request_and_may_refuse_or_abort_it(over: Over) {
    let server = |core: &mut Core| {
        let (room, doomed) = (Buffer::zeroed(LARGE)?, Rc::new(Cell::new(None)));
        core.register(
            WORK,
            Picky { address: room.as_ptr(), room: Some(room), doomed: doomed.clone() },
        )?;
        core.register(COUNT, |_: Bytes, call: Call| call.reply(&vec![0; 2 << 20]))?;
        let abort = move |core: &mut Core| {
            doomed
                .take()
                .into_iter()
                .for_each(|call| core.with_context(|context| context.abort(call)));
        };
        Ok(Box::new(abort) as Chore)
    };
    pair((over, Config::default().call_memory(1 << 20)), server, |core, peer| {
        assert_eq!(ask(core, peer, WORK, &[0; LARGE])?, [1]);
        for (byte, expected) in (0..).zip([Failure::Overloaded, Failure::Code(4), Failure::Aborted])
        {
            let (why, may_have_run) = failure(ask(core, peer, WORK, &[byte; LARGE]));
            assert_eq!((why, may_have_run), (expected, false));
        }
        assert_eq!(failure(ask(core, peer, ECHO, &vec![0; 2 << 20])), (Failure::TooLarge, false));
        assert_eq!(failure(ask(core, peer, COUNT, &[])), (Failure::TooLarge, true));
        ask(core, peer, ECHO, &[0; LARGE]).map(drop)
    });
}

fn one_way_calls_arrive_in_order_and_a_failure_shows_at_flush(over: Over) {
    let server = |core: &mut Core| {
        let count = Rc::new(Cell::new(0_u32));
        let counter = count.clone();
        core.register(WORK, move |request: Bytes, call: Call| {
            assert!(
                call.is_one_way() && *request == counter.replace(counter.get() + 1).to_le_bytes()
            );
        })?;
        core.register(COUNT, move |_: Bytes, call: Call| call.reply(&count.get().to_le_bytes()))?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        (0..2000_u32).try_for_each(|n| core.notify(peer, WORK, &n.to_le_bytes()))?;
        core.notify(peer, ECHO, &[0; LARGE])?;
        core.flush()?;
        assert_eq!(ask(core, peer, COUNT, &[])?, 2000_u32.to_le_bytes());
        core.notify(peer, Procedure::new(0, 0, 0), &[])?;
        assert_eq!(failure(core.flush()), (Failure::UnknownClass, false));
        core.flush()
    });
}

fn a_handler_makes_calls_and_two_cores_call_each_other(over: Over) {
    let server = |core: &mut Core| {
        core.register(WORK, |request: Bytes, call: Call| {
            let (peer, (deferred, mut context)) = (call.peer(), call.defer());
            let (procedure, timeout) =
                if request.is_empty() { (WORK, A_WHILE) } else { (ECHO, Duration::MAX) };
            context.call(
                peer,
                procedure,
                request.into_buffer(),
                Some(timeout),
                |result, context| match result {
                    Ok(reply) => context.reply(deferred, &reply.repeat(2)),
                    failed => {
                        assert_eq!(failure(failed), (Failure::TimedOut, true));
                        context.fail(deferred, Failure::Code(8));
                    }
                },
            );
        })?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        let mut held = Vec::new();
        core.register(WORK, move |_: Bytes, call: Call| held.push(call.defer().0))?;
        assert_eq!(ask(core, peer, WORK, b"ab")?, b"abab");
        assert_eq!(failure(ask(core, peer, WORK, &[])), (Failure::Code(8), true));
        Ok(())
    });
}

fn a_worker_answers_through_hand_off(over: Over) {
    let server = |core: &mut Core| {
        let (mut jobs, mut inbox) = handoff::ring::<(Deferred, u8)>(4)?;
        let (mut outbox, mut results) = handoff::ring(4)?;
        results.set_waker(&core.waker());
        std::thread::spawn(move || {
            while let Some((deferred, byte)) = inbox.recv() {
                std::thread::sleep(Duration::from_millis(byte.into()));
                (byte != 3).then(|| outbox.send((deferred, byte + 1)));
            }
        });
        core.register(WORK, move |request: Bytes, call: Call| {
            jobs.try_send((call.defer().0, request[0])).unwrap()
        })?;
        Ok(Box::new(move |core: &mut Core| {
            while let Ok((deferred, byte)) = results.try_recv() {
                core.with_context(|context| context.reply(deferred, &[byte]));
            }
        }) as Chore)
    };
    let idle = if over == Over::Storm { "yield" } else { "sleep" };
    let config = Config::default().idle(idle).peer_timeout(Duration::from_secs(100_000));
    pair((over, config), server, |core, peer| {
        for byte in [0, 1, 20, 0] {
            assert_eq!(ask(core, peer, WORK, &[byte])?, [byte + 1]);
        }
        assert_eq!(failure(ask(core, peer, WORK, &[3])), (Failure::Unanswered, true));
        Ok(())
    });
}

fn a_handler_refuses_cancels_and_drops_calls(over: Over) {
    let server = |core: &mut Core| {
        let mut held = Vec::new();
        let handler = move |request: Bytes, call: Call| match request[..] {
            [0] => call.refuse(Failure::Overloaded),
            [1] => call.fail(Failure::Disconnected),
            [2] => held.push(call.defer().0),
            _ => {
                let (own, mut context) = call.defer();
                let wanted = held.iter().filter(|call| context.is_wanted(call)).count();
                context.reply(own, &[wanted as u8]);
            }
        };
        core.register(WORK, handler).and_then(|()| no_chore())
    };
    pair(plain(over), server, |core, peer| {
        assert_eq!(failure(ask(core, peer, WORK, &[0])), (Failure::Overloaded, false));
        assert_eq!(failure(ask(core, peer, WORK, &[1])), (Failure::Unanswered, true));
        let (pending, (tell, told)) = (core.start_call(peer, WORK, vec![2].into()), channel());
        let then = move |reply, _: &mut crate::rpc::Context| tell.send(failure(reply)).unwrap();
        let started =
            core.with_context(|context| context.call(peer, WORK, vec![2].into(), None, then));
        assert_eq!(ask(core, peer, WORK, &[3])?, [2]);
        core.with_context(|context| (drop(pending), context.cancel(started)));
        core.poll();
        assert_eq!(told.try_recv(), Ok((Failure::Cancelled, true)));
        while ask(core, peer, WORK, &[3])? != [0] {}
        Ok(())
    });
}

fn a_long_request_lands_in_adopted_memory_and_is_answered_from_there(over: Over) {
    struct Adopter;
    impl Handler for Adopter {
        fn admit(&mut self, _: &Head<'_>) -> Result<Buffer, Failure> {
            Ok(Buffer::adopt(vec![0; LARGE].into_boxed_slice()))
        }

        fn handle(&mut self, request: Bytes<'_>, call: Call<'_>) {
            let (len, (call, mut context)) = (request.len(), call.defer());
            let room = request.into_buffer().into_owner::<Box<[u8]>>().unwrap();
            context.reply_shared(call, crate::SharedBuffer::adopt(room).slice(..len).unwrap());
        }
    }
    let server = |core: &mut Core| core.register(WORK, Adopter).and_then(|()| no_chore());
    pair(plain(over), server, |core, peer| {
        assert!(ask(core, peer, WORK, &pattern(1, LARGE - 1))? == pattern(1, LARGE - 1));
        assert_eq!(failure(ask(core, peer, WORK, &[0; LARGE + 1])), (Failure::TooLarge, false));
        Ok(())
    });
}

fn one_call_too_many_is_refused_and_the_others_go_on(over: Over) {
    let client = |core: &mut Core, peer| {
        let start = |_| core.start_call(peer, ECHO, Buffer::default());
        let calls = Vec::from_iter((0..MAX_REQUESTS).map(start));
        let refusal = Err(Error::TooManyRequests { limit: MAX_REQUESTS });
        // A blocking call could take the fast path, which needs no entry in the table.
        let one_more = core.start_call(peer, ECHO, Buffer::default());
        assert_eq!(one_more.wait(core).result, refusal);
        calls.into_iter().try_for_each(|call| call.wait(core).into_result().map(drop))?;
        assert_eq!(ask(core, peer, ECHO, b"more")?, b"more");
        Ok(())
    };
    pair(plain(over), |_| no_chore(), client);
}
