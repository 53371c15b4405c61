//! Clients whose service restarts, is sharded or is one of many, and services whose clients die.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::SeqCst};
use std::thread::JoinHandle;

use super::bulk::serve_bulk;
use super::calls::{COUNT, ECHO, WORK, ask, echo, failure};
use super::services::bind;
use super::*;
use crate::monitor::{self, Monitor};
use crate::rpc::{Bytes, Call, Client, Failure, Invocation, Listener, Procedure, Shard};

over! { [shm, loopback]:
    a_client_reconnects_and_repeats_only_what_never_ran,
    threads_share_a_connection_to_each_shard,
    a_thousand_clients_leave_nothing_behind,
}
over! { [loopback]: a_restart_is_noticed_without_the_peer_time_out }
over! { [shm]:
    a_client_gives_up_in_time_and_at_once_with_a_wrong_key,
    a_monitor_names_a_stalled_call_and_counts_bytes,
    connecting_outlasts_the_call_that_began_it,
    a_client_closes_a_connection_that_said_draining,
}

const HOLD: Procedure = Procedure::new(7, 1, 3);
const BUSY: Procedure = Procedure::new(7, 1, 4);
const SHUNNED: Procedure = Procedure::new(7, 1, 5);

const CLOSE: u8 = 1;
const CRASH: u8 = 2;

/// The peer time-out outlasts every test.
fn config(over: Over) -> Config {
    let config = Config::default().fabric(over.fabric().name()).idle("sleep").pin(false);
    config.peer_timeout(Duration::from_secs(600))
}

fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct Service {
    order: Arc<AtomicU8>,
    /// The calls to `HOLD`, which are never answered.
    held: Arc<AtomicU32>,
    counters: crate::Counters,
    waker: std::task::Waker,
    thread: JoinHandle<()>,
}

impl Service {
    /// `COUNT` answers with `name`. `BUSY` refuses every other call.
    fn start(config: Config, listener: Arc<Listener>, shard: Option<Shard>, name: u8) -> Service {
        let (order, held, (ready, started)) =
            (Arc::new(AtomicU8::new(0)), Arc::new(AtomicU32::new(0)), channel());
        let (told, count) = (order.clone(), held.clone());
        let serve = move || -> Result<()> {
            let (mut core, mut kept, mut is_busy) = (Core::open(config)?, Vec::new(), false);
            core.register(ECHO, echo)?;
            core.register(COUNT, move |_: Bytes, call: Call| call.reply(&[name]))?;
            core.register(HOLD, move |_: Bytes, call: Call| {
                kept.push(call.defer().0);
                count.fetch_add(1, SeqCst);
            })?;
            core.register(BUSY, move |request: Bytes, call: Call| {
                is_busy = !is_busy;
                if is_busy { call.refuse(Failure::Overloaded) } else { call.reply(&request) }
            })?;
            core.register(SHUNNED, |_: Bytes, call: Call| call.refuse(Failure::Draining))?;
            match shard {
                Some(shard) => core.serve_shard(&listener, shard)?,
                None => core.serve(&listener)?,
            }
            ready.send((core.waker(), core.counters().clone())).unwrap();
            while told.load(SeqCst) == 0 {
                core.update_levels();
                core.idle()?;
            }
            (told.load(SeqCst) == CRASH).then(|| core.crash());
            Ok(())
        };
        let thread = std::thread::spawn(|| serve().unwrap());
        let (waker, counters) = started.recv().unwrap();
        Service { order, held, counters, waker, thread }
    }

    fn end(self, order: u8) {
        self.order.store(order, SeqCst);
        self.waker.wake_by_ref();
        self.thread.join().unwrap();
    }
}

fn a_restart_is_noticed_without_the_peer_time_out(over: Over) {
    let port =
        std::net::UdpSocket::bind("[::]:0").or_else(|_| std::net::UdpSocket::bind("0.0.0.0:0"));
    let port = port.unwrap().local_addr().unwrap().port();
    for (encrypt, takes_the_port) in [("auto", false), ("auto", true), ("false", true)] {
        let (listener, config) = (bind("127.0.0.1:0"), config(over).encrypt(encrypt));
        let start = |listener| Service::start(config.clone().ports(port..=port), listener, None, 0);
        let (old, mut core) =
            (start(listener.clone()), Core::open(config.clone().progress_thread(false)).unwrap());
        let peer = core.connect(listener.address(), "key").unwrap();
        let waiting = core.start_call(peer, HOLD, Buffer::default());
        ask(&mut core, peer, ECHO, &[]).unwrap();
        old.end(CRASH);
        let new = takes_the_port.then(|| start(listener));
        let ended = core.with_timeout(Duration::from_secs(30), |core| waiting.wait(core).result);
        assert!(
            ended.as_ref().unwrap_err().to_string().contains("has ended or restarted"),
            "{ended:?}"
        );
        assert_eq!(failure(ended), (Failure::Disconnected, true));
        new.into_iter().for_each(|new| new.end(CLOSE));
    }
}

fn a_client_reconnects_and_repeats_only_what_never_ran(over: Over) {
    let address = bind("127.0.0.1:0").address().to_owned();
    let start = |name| Service::start(config(over), bind(&address), None, name);
    let client = Client::new(config(over), &address, "key").unwrap();
    let early = client.call(COUNT, Vec::new());
    let first = start(1);
    assert_eq!(*early.wait().into_result().unwrap(), [1]);
    assert!(
        *client.call(BUSY, pattern(1, LARGE)).wait().into_result().unwrap() == pattern(1, LARGE)
    );

    let once = client.call(HOLD, Vec::new());
    let again = client.invoke(Invocation::new(HOLD, Vec::new()).idempotent());
    eventually(|| first.held.load(SeqCst) == 2);
    first.end(CRASH);
    assert_eq!(failure(once.wait().result), (Failure::Disconnected, true));
    let meanwhile = client.call(COUNT, Vec::new());
    let second = start(2);
    assert_eq!(*meanwhile.wait().into_result().unwrap(), [2]);
    eventually(|| {
        second.held.load(SeqCst) == 1 && second.counters.get(Counter::UnansweredCalls) == 1
    });
    drop(again);
    eventually(|| second.counters.get(Counter::UnansweredCalls) == 0);
    drop(client);
    eventually(|| second.counters.get(Counter::Peers) == 0);
    assert_eq!((second.held.load(SeqCst), second.counters.get(Counter::PeersLost)), (1, 0));
    second.end(CLOSE);
}

fn a_client_gives_up_in_time_and_at_once_with_a_wrong_key(over: Over) {
    let (listener, nobody) = (bind("127.0.0.1:0"), bind("127.0.0.1:0").address().to_owned());
    let client = |address: &str, key| Client::new(config(over), address, key).unwrap();
    let why = |client: Client| {
        let answer = client.call(HOLD, vec![1]).wait();
        assert_eq!(*answer.buffer, [1]);
        answer.result.unwrap_err().to_string()
    };
    assert!(why(client(&nobody, "key").retry_time(A_WHILE)).ends_with("nothing listens there"));
    // No core serves yet.
    assert!(
        why(client(listener.address(), "key").timeout(A_WHILE))
            .ends_with("never ran: the deadline passed")
    );
    let service = Service::start(config(over), listener.clone(), None, 0);
    assert!(
        why(client(listener.address(), "other").retry_time(Duration::MAX)).contains("another key")
    );
    assert!(
        why(client(listener.address(), "key").timeout(5 * A_WHILE))
            .ends_with("the deadline passed")
    );
    assert!(
        Client::new(config(over), "node1", "key").unwrap_err().to_string().contains("HOST:PORT")
    );
    service.end(CLOSE);
}

fn threads_share_a_connection_to_each_shard(over: Over) {
    let (listener, shard) = (bind("127.0.0.1:0"), |index| Shard { index, count: 3 });
    let start =
        |index| Service::start(config(over), listener.clone(), Some(shard(index)), index as u8);
    let (client, last) = (Client::new(config(over), listener.address(), "key").unwrap(), start(2));
    let mut core = Core::open(config(over)).unwrap();
    for unfit in [shard(2), shard(3), Shard { index: 0, count: 2 }] {
        assert!(core.serve_shard(&listener, unfit).unwrap_err().to_string().contains("shard"));
    }
    assert!(core.serve(&listener).is_err());
    let caller = |first: u64| {
        let client = client.clone();
        std::thread::spawn(move || {
            for number in first..first + 50 {
                let answer =
                    client.invoke(Invocation::new(COUNT, Vec::new()).shard_by(number)).wait();
                assert_eq!(*answer.into_result().unwrap(), [(number % 3) as u8]);
            }
        })
    };
    let (callers, services) = ([0, 1, 2, u64::MAX - 50].map(caller), [start(0), start(1), last]);
    callers.into_iter().for_each(|caller| caller.join().unwrap());
    services.iter().for_each(|service| eventually(|| service.counters.get(Counter::Peers) == 1));
    assert_eq!(core.connect_shard(listener.address(), "key", 7).unwrap().1, shard(1));
    assert_eq!(Shard::hash(b"abc"), 0xeacf_018f_bf16_78ba);
    drop((core, client));
    services.into_iter().for_each(|service| service.end(CLOSE));
}

/// Each core has 20 connections. Every other one dies with long requests, replies and bulk under way.
fn a_thousand_clients_leave_nothing_behind(over: Over) {
    let (listener, config) =
        (bind("127.0.0.1:0"), config(over).peer_timeout(Duration::from_secs(4)));
    let mut service = Core::open(config.clone().call_memory(4 * LARGE)).unwrap();
    let (stored, present) = (serve_bulk(&mut service).unwrap(), Rc::new(Cell::new([0; 2])));
    let counts = present.clone();
    service.on_peer(move |event, _| {
        let has_left = matches!(event, crate::rpc::PeerEvent::Left { .. });
        counts.update(|[joined, left]| [joined + u32::from(!has_left), left + u32::from(has_left)]);
    });
    service.register(ECHO, echo).and_then(|()| service.serve(&listener)).unwrap();
    let (address, waker) = (listener.address().to_owned(), service.waker());
    let (is_done, has_ended) = channel();
    let clients = std::thread::spawn(move || {
        for round in 0..50 {
            let mut core = Core::open(config.clone()).unwrap();
            let peers = [(); 20].map(|()| core.connect(&address, "key").unwrap());
            let start = |(at, peer)| {
                let call = match at % 3 {
                    0 => Invocation::new(ECHO, vec![1; LARGE]),
                    1 => Invocation::new(WORK, Vec::new()).readable(vec![1; LARGE]),
                    _ => Invocation::new(WORK, Vec::new()).writable(vec![1; LARGE]),
                };
                core.invoke(peer, call)
            };
            let mut calls = Vec::from_iter(peers.into_iter().enumerate().map(start)).into_iter();
            let awaited = if round % 2 == 0 { 20 } else { round % 5 };
            calls.by_ref().take(awaited).for_each(|call| call.wait(&mut core).result.unwrap());
            (round % 2 == 1).then(|| core.crash());
        }
        is_done.send(()).map(|()| waker.wake()).unwrap();
    });
    let mut is_over = false;
    let mut serve = |core: &mut Core| loop {
        is_over |= has_ended.try_recv().is_ok();
        if is_over && present.get() == [1000; 2] {
            return core.flush();
        }
        core.idle()?;
    };
    service.with_timeout(Duration::from_secs(100), &mut serve).unwrap();
    clients.join().unwrap();
    service.poll();
    service.update_levels();
    use Counter::*;
    let levels = [Peers, OpenCalls, UnansweredCalls, UnacknowledgedDatagrams, PoolBlocksUsed];
    assert_eq!(levels.map(|level| service.counters().get(level)), [0; 5]);
    // No callback of a part is left, and all the memory for calls is free.
    assert_eq!((Rc::strong_count(&stored), service.counters().get(PeersLost)), (2, 500));
    let client = Client::new(self::config(over), listener.address(), "key")
        .unwrap()
        .retry_time(Duration::ZERO);
    let whole = crate::asynchronous::AsyncCore::new(service)
        .block_on(client.call(ECHO, vec![1; 4 * LARGE]));
    assert_eq!(whole.into_result().unwrap().len(), 4 * LARGE);
}

fn a_monitor_names_a_stalled_call_and_counts_bytes(over: Over) {
    let listener = bind("127.0.0.1:0");
    let (service, mut core) = (
        Service::start(config(over), listener.clone(), None, 0),
        Core::open(config(over)).unwrap(),
    );
    let peer = core.connect(listener.address(), "key").unwrap();
    ask(&mut core, peer, COUNT, &[0; LARGE]).unwrap();
    let _call = core.start_call(peer, HOLD, Buffer::default());
    let (monitor, title) = (
        Monitor::of_process(std::process::id()).unwrap(),
        format!("the service at {}", listener.address()),
    );
    let own =
        |it: &monitor::Snapshot| it.oldest_call.as_ref().is_some_and(|call| call.peer == title);
    let look = || monitor.look().into_iter().find(own).unwrap();
    look();
    std::thread::sleep(A_WHILE);
    let seen = look();
    assert_eq!(
        seen.waits_for(),
        Some(format!("a reply from {title}, to class 7, version 1, method 3"))
    );
    assert!(seen.oldest_call.as_ref().unwrap().age >= A_WHILE);
    let sent = seen.get("bytes_sent").unwrap();
    assert!(
        (LARGE..LARGE + 2000).contains(&(sent as usize)) && seen.get("bytes_received") < Some(1000)
    );
    eventually(|| service.counters.get(Counter::BytesReceived) == sent);
    let labels = format!(r#"peer="{title}",class="7",version="1",method="3"}} "#);
    assert!(monitor::prometheus(&[seen]).contains(&labels));
    drop(core);
    service.end(CLOSE);
}

fn connecting_outlasts_the_call_that_began_it(over: Over) {
    let listener = bind("127.0.0.1:0");
    let client = Client::new(config(over), listener.address(), "key").unwrap().timeout(A_WHILE);
    assert_eq!(failure(client.call(ECHO, Vec::new()).wait().result), (Failure::TimedOut, false));
    let service = Service::start(config(over), listener, None, 0);
    eventually(|| service.counters.get(Counter::Peers) == 1);
    service.end(CLOSE);
}

fn a_client_closes_a_connection_that_said_draining(over: Over) {
    let listener = bind("127.0.0.1:0");
    let service = Service::start(config(over), listener.clone(), None, 0);
    let client =
        Client::new(config(over), listener.address(), "key").unwrap().retry_time(Duration::ZERO);
    for _ in 0..3 {
        assert_eq!(
            failure(client.call(SHUNNED, Vec::new()).wait().result),
            (Failure::Draining, false)
        );
    }
    eventually(|| {
        client.call(ECHO, Vec::new()).wait().result.is_ok()
            && service.counters.get(Counter::Peers) == 1
    });
    service.end(CLOSE);
}
