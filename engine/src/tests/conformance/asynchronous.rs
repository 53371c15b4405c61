//! Futures, and async handlers.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{join, join_all, select};
use futures_util::{FutureExt, StreamExt};

use super::calls::{COUNT, ECHO, WORK, failure};
use super::services::{bind, open};
use super::*;
use crate::Op;
use crate::asynchronous::{AsyncCore, Incoming};
use crate::rpc::{Failure, Invocation, Method, PeerId};

over! { [shm, storm, loopback, slow_verbs]:
    tasks_share_a_core_for_messages_and_collectives,
    dropped_futures_lose_no_message_and_keep_the_ranks_in_step,
    async_handlers_await_bulk_and_other_calls,
    full_windows_of_bulk_calls_in_both_directions_end,
}
over! { [shm, loopback]:
    a_receive_that_nobody_is_left_for_ends,
    connecting_blocks_no_task_and_can_be_dropped,
}
over! { [shm]:
    two_futures_wait_for_one_request,
    a_task_is_not_started_after_its_deadline,
    tasks_wait_for_the_memory_for_replies,
    an_unfinished_handler_does_not_keep_the_core_open,
}

fn async_job(
    over: Over,
    program: impl AsyncFn(&AsyncCore, Rank) -> Result<()> + Send + Sync + 'static,
) {
    let config = Config::default().cores(2).pin(false).idle(if over == Over::Storm {
        "yield"
    } else {
        "sleep"
    });
    let job = over.with_seats(config, move |seats, _| {
        let run = |seat: Seat| {
            let core = AsyncCore::new(seat.open()?);
            core.block_on(program(&core, core.with(|core| other(core))))?;
            core.into_core().unwrap().close()
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(seats.into_iter().map(|seat| scope.spawn(|| run(seat))));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
    job.unwrap();
}

fn tasks_share_a_core_for_messages_and_collectives(over: Over) {
    async_job(over, async |core, peer| {
        let exchange = async |(tag, len): (u64, usize)| {
            let send = core.send(peer, Tag(tag), Buffer::from(pattern(tag, len)));
            let (sent, received) =
                join(send, core.recv_into(peer, Tag(tag), Buffer::zeroed(len)?)).await;
            sent.result.and(received.result).map(|_| assert!(*received.buffer == pattern(tag, len)))
        };
        let exchanges = join_all((0..).zip([0, 8, EAGER + 1, LARGE].repeat(3)).map(exchange));
        let (exchanged, sum) = join(exchanges, core.allreduce(vec![peer.0, 2], Op::Sum)).await;
        exchanged.into_iter().collect::<Result<()>>()?;
        assert_eq!((sum?, core.broadcast(vec![peer.0], Rank(0)).await?), (vec![1, 4], vec![1]));
        core.barrier().await
    });
}

fn dropped_futures_lose_no_message_and_keep_the_ranks_in_step(over: Over) {
    async_job(over, async |core, peer| {
        let lens = [1, LARGE, 2, EAGER + 1, LARGE].repeat(2);
        for (seed, &len) in (0..).zip(&lens) {
            core.send(peer, Tag(0), Buffer::from(pattern(seed, len))).now_or_never();
        }
        core.barrier().now_or_never();
        for (seed, &len) in (0..).zip(&lens) {
            let message = loop {
                let mut receive = pin!(core.recv(peer, Tag(0)));
                if let Some(received) = (&mut receive).now_or_never() {
                    break received?.1;
                }
                core.with(Core::poll);
                std::thread::yield_now();
            };
            assert!(*message == pattern(seed, len));
        }
        core.allreduce(vec![1], Op::Sum).await.map(|sum| assert_eq!(sum, [2]))
    });
}

fn async_handlers_await_bulk_and_other_calls(over: Over) {
    const LENGTH: Method<String, usize> = Method::new(COUNT);
    async_job(over, async |core, rank| {
        core.register_typed(LENGTH, async |text, _| Ok(text.len()))?;
        core.register(ECHO, async |request: Buffer, call: &mut Incoming| match request[0] {
            0 => std::panic::resume_unwind(Box::new(())),
            1 => Err(call.refuse(Failure::Code(1))),
            2 => {
                call.write(0, Buffer::from(vec![2; LARGE])).now_or_never();
                call.write(0, Buffer::from(vec![3])).await.map(drop)
            }
            _ => call.read(1, Buffer::zeroed(LARGE).unwrap()).await.map(drop),
        })?;
        core.register(WORK, async |_, call: &mut Incoming| {
            let text = call.read(1, Buffer::zeroed(LARGE - 1).unwrap()).await?;
            let length = call
                .core()
                .call_typed(call.peer(), LENGTH, &String::from_utf8_lossy(&text).into())
                .await;
            Ok(length.unwrap().to_string().into_bytes())
        })?;
        core.barrier().await?;
        let peer = core.with(|core| core.peer(rank))?;
        let text = || vec![b'a'; LARGE];
        let calls = join_all(
            (0..3).map(|_| core.invoke(peer, Invocation::new(WORK, Vec::new()).readable(text()))),
        );
        calls.await.into_iter().for_each(|it| assert_eq!(*it.into_result().unwrap(), *b"299999"));
        assert_eq!(failure(core.call(peer, ECHO, vec![0]).await), (Failure::Panicked, true));
        assert_eq!(failure(core.call(peer, ECHO, vec![1]).await), (Failure::Code(1), false));
        assert_eq!(failure(core.call(peer, COUNT, vec![9]).await), (Failure::Malformed, false));
        let answer = core.invoke(peer, Invocation::new(ECHO, vec![2]).writable(text())).await;
        assert!(
            answer.result.is_ok() && answer.bulk[0] == 3 && answer.bulk[1..] == vec![2; LARGE - 1]
        );
        let answer = core.invoke(peer, Invocation::new(ECHO, vec![3]).readable(text())).await;
        assert_eq!(failure(answer.result), (Failure::OutOfBounds, true));
        core.invoke(peer, Invocation::new(WORK, Vec::new()).readable(text())).now_or_never();
        core.barrier().await?;
        core.drain().await;
        core.barrier().await
    });
}

fn a_receive_that_nobody_is_left_for_ends(over: Over) {
    async_job(over, async |core, peer| {
        let mut receive = pin!(core.recv(Source::Any, Tag(0)));
        assert!((&mut receive).now_or_never().is_none());
        core.barrier().await?;
        if peer == Rank(0) {
            assert_eq!(receive.await.unwrap_err(), Error::NoSender);
        }
        Ok(())
    });
}

/// One thread has both ends, and the service begins to serve only after the client has asked.
fn connecting_blocks_no_task_and_can_be_dropped(over: Over) {
    let (listener, core, mut service) =
        (bind("127.0.0.1:0"), AsyncCore::new(open(over)), open(over));
    core.connect(listener.address(), "key").now_or_never();
    let peer = core.block_on(async {
        let mut connect = pin!(core.connect(listener.address(), "key"));
        select(&mut connect, pin!(core.sleep_until(Instant::now() + A_WHILE))).await;
        service.serve(&listener)?;
        connect.await
    });
    assert_eq!(core.with(|core| core.fabric_of(peer.unwrap())), Some(over.fabric()));
    service.update_levels();
    assert_eq!(service.counters().get(Counter::Peers), 1);
}

fn full_windows_of_bulk_calls_in_both_directions_end(over: Over) {
    async_job(over, async |core, rank| {
        core.register(WORK, async |_, call: &mut Incoming| {
            let first = call.read(0, Buffer::zeroed(1).unwrap()).await?;
            call.read(0, Buffer::zeroed(EAGER + 1).unwrap()).await.map(|_| first)
        })?;
        core.barrier().await?;
        let peer = core.with(|core| core.peer(rank))?;
        let call = |byte| Invocation::new(WORK, Vec::new()).readable(vec![byte; EAGER + 1]);
        let answers = join_all((0..200).map(|byte| core.invoke(peer, call(byte)))).await;
        for (answer, byte) in answers.into_iter().zip(0..) {
            assert_eq!(*answer.into_result()?, [byte]);
        }
        core.barrier().await
    });
}

fn two_futures_wait_for_one_request(over: Over) {
    async_job(over, async |core, peer| {
        let (receive, (done, ended)) = (
            Rc::new(core.with(|core| core.irecv_alloc(peer, Tag(0)))),
            futures_channel::mpsc::unbounded(),
        );
        for _ in 0..2 {
            let (own, receive, done) = (core.clone(), receive.clone(), done.clone());
            core.spawn(async move { done.unbounded_send(own.ended(&*receive).await).unwrap() });
        }
        core.sleep_until(Instant::now() + A_WHILE).await;
        core.barrier().await?;
        core.send(peer, Tag(0), Buffer::default()).await.result?;
        assert_eq!(ended.take(2).collect::<Vec<_>>().await, [Ok(()), Ok(())]);
        Ok(())
    });
}

/// A service, and a client that is connected to it. Neither is driven until the test does so.
fn service_and_client(over: Over, config: Config) -> (AsyncCore, Core, PeerId) {
    let config = config.fabric(over.fabric().name()).pin(false);
    let (listener, mut service, client) =
        (bind("127.0.0.1:0"), Core::open(config.clone()).unwrap(), Core::open(config).unwrap());
    service.serve(&listener).unwrap();
    let (service, client) = (AsyncCore::new(service), AsyncCore::new(client));
    let peer = drive_both(&service, &client, client.connect(listener.address(), "key")).unwrap();
    (service, client.into_core().unwrap(), peer)
}

fn drive_both<T>(service: &AsyncCore, client: &AsyncCore, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Some(value) = (&mut future).now_or_never() {
            return value;
        }
        service.block_on(service.sleep_until(Instant::now() + Duration::from_millis(1)));
        client.with(Core::poll);
    }
}

fn drive_a_while(service: &AsyncCore) {
    service.block_on(service.sleep_until(Instant::now() + A_WHILE));
}

fn a_task_is_not_started_after_its_deadline(over: Over) {
    let (service, mut client, peer) = service_and_client(over, Config::default());
    let started = Rc::new(Cell::new(0));
    let count = started.clone();
    let handler = async move |request: Buffer, _: &mut Incoming| {
        count.set(count.get() + request.len());
        std::thread::sleep(request.len() as u32 * 20 * A_WHILE);
        Ok(())
    };
    service.register(WORK, handler).unwrap();
    let _first = client.start_call(peer, WORK, Buffer::default());
    drive_a_while(&service);
    let call = || Invocation::new(WORK, vec![0]).timeout(10 * A_WHILE);
    let _calls = Vec::from_iter((0..3).map(|_| client.invoke(peer, call())));
    client.poll();
    drive_a_while(&service);
    assert!(started.get() <= 1, "{} were started", started.get());
}

fn tasks_wait_for_the_memory_for_replies(over: Over) {
    let (service, mut client, peer) =
        service_and_client(over, Config::default().call_memory(2 * LARGE).progress_thread(false));
    let started = Rc::new(Cell::new(0));
    let count = started.clone();
    let handler = async move |_, _: &mut Incoming| {
        count.set(count.get() + 1);
        Ok(vec![1; LARGE])
    };
    service.register(WORK, handler).unwrap();
    let calls = Vec::from_iter((0..20).map(|_| client.start_call(peer, WORK, Buffer::default())));
    client.poll();
    drive_a_while(&service);
    assert!(started.get() <= 2, "{} were started", started.get());
    let client = AsyncCore::new(client);
    for call in calls {
        drive_both(&service, &client, client.ended(&call)).unwrap();
    }
    assert_eq!(started.get(), 20);
}

fn an_unfinished_handler_does_not_keep_the_core_open(over: Over) {
    let (service, mut client, peer) = service_and_client(over, Config::default());
    service.register(WORK, async |_, _| std::future::pending::<Result<(), _>>().await).unwrap();
    let call = client.start_call(peer, WORK, Buffer::default());
    client.poll();
    drive_a_while(&service);
    let shared = service.with(|core| core.counters().clone());
    assert_eq!(shared.get(Counter::CallsServed), 1);
    drop(service);
    let ended = client.with_timeout(Duration::from_secs(30), |client| call.wait(client).result);
    assert!(matches!(failure(ended).0, Failure::Unanswered | Failure::Disconnected));
}
