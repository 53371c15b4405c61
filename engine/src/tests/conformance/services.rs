//! Services and clients that are in no job together.

use std::io::Read;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::mpsc::Receiver;
use std::thread::JoinHandle;

use super::calls::{ECHO, ask, echo, failure};
use super::*;
use crate::rpc::{Bytes, Call, Failure, Listener, PeerEvent, Procedure};

over! { [shm, loopback, slow_verbs]:
    clients_are_spread_over_cores_and_their_coming_and_going_is_reported,
    a_crash_fails_the_call_and_the_next_connection_works,
    a_service_answers_what_has_arrived_before_it_closes,
    neither_end_is_shown_the_others_memory,
}

const HOLD: Procedure = Procedure::new(7, 1, 1);
const WHO: Procedure = Procedure::new(7, 1, 2);

const DRAIN: u8 = 1;
const CRASH: u8 = 2;

pub(super) fn open(over: Over) -> Core {
    let config = Config::default().fabric(over.fabric().name()).idle("sleep").pin(false);
    Core::open(config.peer_timeout(Duration::from_secs(3))).unwrap()
}

struct Service {
    order: Arc<AtomicU8>,
    waker: std::task::Waker,
    events: Receiver<PeerEvent>,
    thread: JoinHandle<()>,
}

impl Service {
    /// One core. It answers `HOLD` only when it drains.
    fn start(over: Over, listener: &Arc<Listener>, name: u8) -> Service {
        let (order, (report, events), (ready, wakers)) =
            (Arc::new(AtomicU8::new(0)), channel(), channel());
        let (told, listener) = (order.clone(), listener.clone());
        let thread = std::thread::spawn(move || {
            let (mut core, (hold, held)) = (open(over), channel());
            core.register(ECHO, echo).unwrap();
            core.register(WHO, move |_: Bytes, call: Call| call.reply(&[name])).unwrap();
            core.register(HOLD, move |_: Bytes, call: Call| hold.send(call.defer().0).unwrap())
                .unwrap();
            core.on_peer(move |event, _| _ = report.send(event));
            core.serve(&listener).unwrap();
            drop(listener);
            ready.send(core.waker()).unwrap();
            while told.load(SeqCst) == 0 {
                core.idle().unwrap();
            }
            if told.load(SeqCst) == CRASH {
                return core.crash();
            }
            core.drain();
            let held: Vec<_> = held.try_iter().collect();
            assert_eq!(core.is_drained(), held.is_empty());
            while !held.is_empty() && core.counters().get(Counter::CallsRefused) == 0 {
                core.idle().unwrap();
            }
            held.into_iter()
                .for_each(|call| core.with_context(|context| context.reply(call, &[name; LARGE])));
            core.close().unwrap();
        });
        Service { order, waker: wakers.recv().unwrap(), events, thread }
    }

    fn tell(&self, order: u8) {
        self.order.store(order, SeqCst);
        self.waker.wake_by_ref();
    }

    fn end(self, order: u8) {
        self.tell(order);
        self.thread.join().unwrap();
    }

    fn event(&self) -> PeerEvent {
        self.events.recv_timeout(Duration::from_secs(60)).unwrap()
    }
}

pub(super) fn bind(address: &str) -> Arc<Listener> {
    Arc::new(Listener::bind(address, "key").unwrap())
}

fn clients_are_spread_over_cores_and_their_coming_and_going_is_reported(over: Over) {
    let listener = bind("127.0.0.1:0");
    let services = [0, 1].map(|name| Service::start(over, &listener, name));
    let (mut first, mut second) = (open(over), open(over));
    let connect = |core: &mut Core| {
        let peer = core.connect(listener.address(), "key").unwrap();
        assert_eq!(core.fabric_of(peer), Some(over.fabric()));
        assert!(ask(core, peer, ECHO, &pattern(1, LARGE)).unwrap() == pattern(1, LARGE));
        (peer, ask(core, peer, WHO, &[]).unwrap()[0])
    };
    let peers = [connect(&mut first), connect(&mut first), connect(&mut second)];
    assert_eq!(peers.map(|(_, name)| name), [0, 1, 0]);
    assert_eq!(failure(ask(&mut second, peers[0].0, ECHO, &[])), (Failure::Disconnected, false));

    // One disconnects, one crashes and one closes.
    first.disconnect(peers[0].0);
    assert_eq!(failure(ask(&mut first, peers[0].0, ECHO, &[])), (Failure::Disconnected, false));
    assert_eq!(ask(&mut first, peers[1].0, WHO, &[]), Ok(vec![1]));
    let mut events: Vec<_> = (0..3).map(|_| services[0].event()).collect();
    second.crash();
    first.close().unwrap();
    events.extend([services[0].event(), services[1].event(), services[1].event()]);
    let mut joined = Vec::new();
    let lost = events.into_iter().filter_map(|event| match event {
        PeerEvent::Joined { peer } => {
            joined.push(peer);
            None
        }
        PeerEvent::Left { peer, is_lost, .. } => {
            Some((joined.iter().position(|&known| known == peer), is_lost))
        }
    });
    assert_eq!(lost.collect::<Vec<_>>(), [(Some(0), false), (Some(1), true), (Some(2), false)]);
    services.into_iter().for_each(|service| service.end(DRAIN));
}

fn a_crash_fails_the_call_and_the_next_connection_works(over: Over) {
    let (listener, mut core) = (bind("127.0.0.1:0"), open(over));
    let (address, service) = (listener.address().to_owned(), Service::start(over, &listener, 0));
    let old = core.connect(&address, "key").unwrap();
    let call = core.start_call(old, HOLD, Buffer::default());
    ask(&mut core, old, ECHO, &[]).unwrap();
    service.end(CRASH);
    drop(listener);

    let listener = bind(&address);
    let service = Service::start(over, &listener, 1);
    let error = call.wait(&mut core).result.unwrap_err();
    assert!(error.to_string().starts_with(&format!(
        "the call failed, and may have run: the service at {address} is lost"
    )));
    let new = core.connect(&address, "key").unwrap();
    assert_eq!(failure(ask(&mut core, old, WHO, &[])), (Failure::Disconnected, false));
    assert_eq!(ask(&mut core, new, WHO, &[]), Ok(vec![1]));
    service.end(DRAIN);
}

fn a_service_answers_what_has_arrived_before_it_closes(over: Over) {
    let (listener, mut core) = (bind("127.0.0.1:0"), open(over));
    let service = Service::start(over, &listener, 5);
    let peer = core.connect(listener.address(), "key").unwrap();
    let held = core.start_call(peer, HOLD, Buffer::default());
    ask(&mut core, peer, ECHO, &[]).unwrap();
    service.tell(DRAIN);
    let refused = std::iter::repeat_with(|| ask(&mut core, peer, ECHO, &[])).find(Result::is_err);
    assert_eq!(refused.map(failure), Some((Failure::Draining, false)));
    let error = core.connect(listener.address(), "key").unwrap_err();
    assert!(error.to_string().ends_with("it is draining or has closed"), "{error}");
    assert!(*held.wait(&mut core).into_result().unwrap() == [5; LARGE]);
    service.end(DRAIN);
}

#[test]
fn a_connection_that_cannot_be_made_says_why() {
    let listener = bind("127.0.0.1:0");
    let (address, service) =
        (listener.address().to_owned(), Service::start(Over::Shm, &listener, 0));
    let why = |over, address: &str, key| open(over).connect(address, key).unwrap_err().to_string();
    assert_eq!(
        why(Over::Shm, &address, "other"),
        format!("cannot connect to {address}: it has another key, or is no service")
    );
    assert!(
        why(Over::Udp, &address, "key")
            .contains("no fabric in common (shm: here, SPINWIRE_FABRIC leaves")
    );
    assert!(why(Over::Shm, "node1", "key").contains("is not HOST:PORT"));
    assert!(Listener::bind("0.0.0.0:0", "").unwrap_err().to_string().contains("needs a key"));
    assert!(Listener::bind(&address, "key").unwrap_err().to_string().contains("in use"));
    service.end(DRAIN);
    drop(listener);
    assert!(why(Over::Shm, &address, "key").ends_with("nothing listens there"));
}

#[test]
fn silent_strangers_are_pushed_out_and_keep_no_client_away() {
    let listener = bind("127.0.0.1:0");
    let service = Service::start(Over::Shm, &listener, 0);
    let call = |_| std::net::TcpStream::connect(listener.address()).unwrap();
    let mut strangers: Vec<_> = (0..300).map(call).collect();
    open(Over::Shm).connect(listener.address(), "key").unwrap();
    // The first has been hung up on already, and the last is after a few seconds.
    for (at, seconds) in [(0, 3), (299, 60)] {
        strangers[at].set_read_timeout(Some(Duration::from_secs(seconds))).unwrap();
        assert!(strangers[at].read_to_end(&mut Vec::new()).is_ok());
    }
    service.end(DRAIN);
}

fn neither_end_is_shown_the_others_memory(over: Over) {
    let listener = bind("127.0.0.1:0");
    let (service, mut core) = (Service::start(over, &listener, 0), open(over));
    let peer = core.connect(listener.address(), "key").unwrap();
    assert!(ask(&mut core, peer, ECHO, &pattern(1, LARGE)).unwrap() == pattern(1, LARGE));
    assert_eq!(core.counters().get(Counter::SingleCopies), 0);
    drop(core);
    service.end(DRAIN);
}
