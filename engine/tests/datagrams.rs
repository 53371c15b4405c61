//! The raw endpoint, in the same way on every fabric.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use spinwire::datagram::{
    Address, Buffers, Completion, Destination, Endpoint, Fault, MAX_INJECT, Options, Work,
};
use spinwire::{Buffer, Config, Counter, Pinning};

/// Runs `work` in one of the namespaces of `scripts/veth`.
fn on_host<T: Send>(host: &str, work: impl FnOnce() -> T + Send) -> T {
    let enter = || {
        let folder = std::env::var("VETH_NAMESPACES").expect("run this within scripts/veth");
        let namespace = File::open(format!("{folder}/{host}")).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

/// One end of a pair, with the other in its table.
struct End(Endpoint, Destination);

fn pair(fabric: &str, options: Options) -> [End; 2] {
    let config = Config::default().fabric(fabric);
    let options =
        if fabric == "udp" { options.bind("127.0.0.1:0".parse().unwrap()) } else { options };
    let at = |host, work: &mut (dyn FnMut() + Send)| {
        if fabric == "xdp" { on_host(host, work) } else { work() }
    };
    let mut ends = Vec::new();
    for host in ["a", "b"] {
        at(host, &mut || ends.push(Endpoint::open(&config, options.clone()).unwrap()));
    }
    let addresses: Vec<Address> =
        ends.iter().map(|end| format!(" {}\n", end.address()).parse().unwrap()).collect();
    let mut pair = [("b", 0), ("a", 1)].map(|(host, other)| {
        let (mut end, mut to) = (ends.pop().unwrap(), None);
        at(host, &mut || to = Some(end.insert(&addresses[other]).unwrap()));
        assert_eq!((end.insert(&addresses[other]).ok(), end.fabric().name()), (to, fabric));
        End(end, to.unwrap())
    });
    // The first datagrams on XDP go through the kernel.
    while fabric == "xdp" && pair.iter().any(|end| end.count(Counter::XdpSent) == 0) {
        pair.swap(0, 1);
        let [sender, receiver] = &mut pair;
        receiver.0.receive(receiver.plain(0), 0).unwrap();
        sender.0.inject(sender.1, &sender.plain(0), 0).unwrap();
        receiver.next();
    }
    pair
}

impl End {
    fn plain(&self, len: usize) -> Buffer {
        Buffer::zeroed(self.0.prefix() + len).unwrap()
    }

    /// Room for a payload: ordinary, the endpoint's own, or a list of eight with an empty one.
    fn room(&mut self, form: usize, len: usize) -> Buffers {
        match form {
            0 => self.plain(len).into(),
            1 => self.0.alloc(self.0.prefix() + len).unwrap().into(),
            _ => {
                let rest = [0, len / 7, len / 7, len / 7, len / 7, len / 7, len - 6 * (len / 7)];
                Vec::from_iter(
                    [self.plain(len / 7)]
                        .into_iter()
                        .chain(rest.map(|len| Buffer::zeroed(len).unwrap())),
                )
                .into()
            }
        }
    }

    fn next(&mut self) -> Completion {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < Duration::from_secs(30), "nothing completes");
            if let Some(done) = self.0.poll() {
                return done;
            }
        }
    }

    fn count(&self, counter: Counter) -> u64 {
        self.0.counters().get(counter)
    }
}

fn flat(buffers: &Buffers) -> Vec<u8> {
    buffers.iter().flat_map(|buffer| buffer.iter().copied()).collect()
}

fn every_form_of_send_reaches_every_form_of_receive(fabric: &str, has_prefix: bool) {
    let [mut sender, mut receiver] = pair(fabric, Options::default().prefix(has_prefix));
    let (prefix, most) = (sender.0.prefix(), sender.0.max_payload_to(sender.1).unwrap());
    assert_eq!(prefix > 0, has_prefix && fabric != "udp");
    // Within an InfiniBand subnet, datagrams have no GRH.
    let is_roce = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().any(|device| {
        let layer = std::fs::read(device.unwrap().path().join("ports/1/link_layer"));
        layer.is_ok_and(|layer| layer.starts_with(b"Ethernet"))
    });
    let mut random = fastrand::Rng::with_seed(1);
    for (len, forms) in [0, 1, MAX_INJECT, MAX_INJECT + 1, most]
        .into_iter()
        .flat_map(|len| (0..24).map(move |forms| (len, forms)))
    {
        let (sends, receives, room) =
            (forms % 4, forms / 4 % 3, if forms < 12 { most } else { len / 2 });
        let (inbox, mut outbox) = (receiver.room(receives, room), sender.room(sends % 3, len));
        outbox.iter_mut().for_each(|buffer| random.fill(buffer));
        let payload = flat(&outbox)[prefix..].to_vec();
        receiver.0.receive(inbox, forms as u64).unwrap();
        if sends == 3 && len <= MAX_INJECT {
            sender.0.inject(sender.1, &outbox[0], 0).unwrap();
        } else {
            sender.0.send(sender.1, outbox, len, 99).unwrap();
            let sent = sender.next();
            assert_eq!(
                (sent.context, sent.is_receive, sent.result, sent.len),
                (99, false, Ok(()), len)
            );
            assert!(flat(&sent.buffers)[prefix..] == payload);
        }
        let got = receiver.next();
        let result = if len <= room { Ok(()) } else { Err(Fault::Truncated) };
        assert_eq!(
            (got.context, got.result, got.len, got.peer),
            (forms as u64, result, len, Some(receiver.1))
        );
        let bytes = flat(&got.buffers);
        assert!(
            bytes.len() == prefix + room
                && bytes[prefix..][..len.min(room)] == payload[..len.min(room)],
            "{len}, {forms}"
        );
        // The IP header, and on XDP the length in UDP's.
        match prefix {
            40 if is_roce => assert_eq!((bytes[20], bytes[29]), (0x45, 17)),
            42 => {
                assert_eq!((bytes[14], &bytes[38..40]), (0x45, &(8 + len as u16).to_be_bytes()[..]))
            }
            _ => {}
        }
    }
    assert!(sender.0.poll().is_none() && receiver.0.poll().is_none());
}

fn each_refusal_is_distinct_and_hands_the_buffers_back(fabric: &str) {
    let [mut end, other] = pair(fabric, Options::default().prefix(true));
    let (to, most, prefix) = (end.1, end.0.max_payload_to(end.1).unwrap(), end.0.prefix());
    let mut refusal = |to, lens: &[usize], len| {
        let buffers = Vec::from_iter(lens.iter().map(|&len| Buffer::from(vec![7; len])));
        let refused = end.0.send(to, buffers, len, 0).unwrap_err();
        assert!(refused.buffers.iter().map(|buffer| buffer.len()).eq(lens.iter().copied()));
        refused.fault
    };
    assert!(
        matches!(refusal(to, &[20_000], most + 1), Fault::Oversized { most: told, .. } if told == most)
    );
    assert!(matches!(refusal(to, &[50], usize::MAX), Fault::Oversized { .. }));
    assert_eq!(refusal(to, &[50; 9], 1), Fault::TooManyParts);
    assert_eq!(refusal(to, &[prefix + 5], 6), Fault::TooShort);
    assert_eq!(refusal(other.1, &[50], 1), Fault::ForeignDestination);
    assert!(prefix == 0 || refusal(to, &[prefix - 1, 50], 1) == Fault::TooShort);
    assert!(matches!(
        end.0.inject(to, &end.plain(MAX_INJECT + 1), 0),
        Err(Fault::Oversized { most: MAX_INJECT, .. })
    ));
    let nine = Vec::from_iter((0..9).map(|_| end.plain(1)));
    assert_eq!(end.0.receive(nine, 0).unwrap_err().buffers.len(), 9);

    for room in (1..=256).rev() {
        assert_eq!((end.0.send_room(), end.0.receive_room()), (room, room));
        end.0.send(to, end.plain(300), 300, room as u64).unwrap();
        end.0.receive(end.plain(1), 0).unwrap();
    }
    let refused = [end.0.send(to, end.plain(3), 3, 0), end.0.receive(end.plain(3), 0)]
        .map(Result::unwrap_err);
    assert!(
        refused
            .iter()
            .all(|refused| refused.fault == Fault::Full && refused.buffers[0].len() == prefix + 3)
    );
    assert_eq!(end.0.inject(to, &end.plain(1), 0), Err(Fault::Full));
    (1..=256).rev().for_each(|context| assert_eq!(end.next().context, context));
    assert_eq!((end.0.send_room(), end.0.receive_room()), (256, 0));
}

fn more_defers_the_doorbell_and_only_what_asks_is_reported(fabric: &str) {
    let [mut sender, mut receiver] = pair(fabric, Options::default().completions(false));
    for context in 0..10 {
        receiver.0.receive(receiver.plain(500), Work::new(context).more(context < 9)).unwrap();
    }
    let before = sender.count(Counter::Doorbells);
    for context in 0..10 {
        assert_eq!(sender.count(Counter::Doorbells), before);
        let work = Work::new(context).more(context < 9);
        let work = if context == 4 { work.completion(true) } else { work };
        sender.0.send(sender.1, Buffer::from(vec![context as u8; 500]), 500, work).unwrap();
    }
    assert!((1..=2).contains(&(sender.count(Counter::Doorbells) - before)));
    let mut got = Vec::from_iter((0..10).map(|_| receiver.next()).map(|got| got.buffers[0][499]));
    got.sort_unstable();
    assert_eq!((got, sender.next().context), (Vec::from_iter(0..10), 4));
    while sender.0.send_room() < 256 {
        assert!(sender.0.poll().is_none());
    }
}

fn suite(fabric: &str) {
    every_form_of_send_reaches_every_form_of_receive(fabric, false);
    every_form_of_send_reaches_every_form_of_receive(fabric, true);
    each_refusal_is_distinct_and_hands_the_buffers_back(fabric);
    more_defers_the_doorbell_and_only_what_asks_is_reported(fabric);
}

#[test]
fn on_udp() {
    suite("udp");
    let [mut end, _] = pair("udp", Options::default());
    for text in ["", "node1:7", "10.0.0.1", "verbs:f", "verbs:é0"] {
        assert!(text.parse::<Address>().unwrap_err().to_string().contains("is neither"), "{text}");
    }
    assert!(
        end.0.insert(&"verbs:00".parse().unwrap()).unwrap_err().to_string().contains("on verbs")
    );
    let shm = Endpoint::open(&Config::default().fabric("shm"), Options::default());
    assert!(shm.unwrap_err().to_string().contains("must allow verbs, udp or xdp"));
}

#[test]
#[ignore = "needs verbs"]
fn on_verbs() {
    suite("verbs");
}

#[test]
#[ignore = "needs verbs"]
fn on_verbs_only_the_same_cached_buffer_keeps_its_registration() {
    let [mut sender, mut receiver] = pair("verbs", Options::default());
    let mut receive = |inbox: Buffer| {
        receiver.0.receive(inbox, 0).unwrap();
        sender.0.inject(sender.1, b"hello", 0).unwrap();
        let inbox = receiver.next().buffers.into_one().unwrap();
        assert_eq!(inbox[..5], *b"hello");
        (
            inbox,
            [Counter::RegistrationMisses, Counter::RegistrationHits].map(|it| receiver.count(it)),
        )
    };
    let (inbox, _) = receive(Buffer::zeroed(500).unwrap());
    let (inbox, counts) = receive(inbox);
    assert_eq!(counts, [1, 1]);
    // To the cache this is new memory at the same address.
    let (mut inbox, counts) = receive(inbox.into_vec().into());
    assert_eq!(counts, [2, 1]);
    inbox.set_pinning(Pinning::Bypass);
    let (inbox, _) = receive(inbox);
    assert_eq!(receive(inbox).1, [3, 2]);
}

#[test]
#[ignore = "needs own veth"]
fn on_xdp() {
    suite("xdp");
}

#[test]
#[ignore = "needs own veth"]
fn on_xdp_frames_pass_without_a_copy_and_outlive_their_endpoint() {
    let [mut sender, mut receiver] = pair("xdp", Options::default().prefix(true));
    let (mut outbox, mut inbox, mut moves) = (sender.room(1, 1000), receiver.room(1, 1000), 0);
    let kept = Vec::from_iter((0..600).map(|_| receiver.room(1, 9)));
    for round in 0..2000 {
        outbox[0].fill(round as u8);
        let before = inbox[0].as_ptr();
        receiver.0.receive(inbox, 0).unwrap();
        sender.0.send(sender.1, outbox, 1000, 0).unwrap();
        (outbox, inbox) = (sender.next().buffers, receiver.next().buffers);
        assert_eq!(inbox[0][42..], [round as u8; 1000]);
        moves += usize::from(inbox[0].as_ptr() != before && *inbox[0] == *outbox[0]);
    }
    drop((sender, receiver));
    assert!(moves > 1900 && kept.iter().all(|buffers| flat(buffers) == [0; 51]), "{moves}");
}

#[test]
#[ignore = "needs own veth"]
fn on_xdp_a_python_socket_is_answered_while_ping_and_tcp_go_on() {
    const CLIENT: &str = "
import os, socket, subprocess
udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
udp.settimeout(20)
udp.connect(('10.1.0.5', 7000))
for size in range(1473):
    payload = os.urandom(size)
    udp.send(payload)
    assert udp.recv(2000) == payload[::-1]
    if size == 700:
        subprocess.run(['busybox', 'ping', '-c', '1', '10.1.0.1'], check=True)
        socket.create_connection(('10.1.0.1', 7000), 20).sendall(b'tcp')
";
    on_host("a", || {
        // A second address, which no route would choose to send from.
        assert!(
            Command::new("ip")
                .args("addr add 10.1.0.5/24 dev eth0".split(' '))
                .status()
                .unwrap()
                .success()
        );
        let options = Options::default().bind("10.1.0.5:7000".parse().unwrap());
        let mut endpoint = Endpoint::open(&Config::default().fabric("xdp"), options).unwrap();
        let tcp = std::net::TcpListener::bind("10.1.0.1:7000").unwrap();
        for _ in 0..2 {
            let inbox = endpoint.alloc(1472).unwrap();
            endpoint.receive(inbox, 0).unwrap();
        }
        let mut python = on_host("b", || {
            Command::new("python3").args(["-c", CLIENT]).stdout(Stdio::null()).spawn().unwrap()
        });
        while python.try_wait().unwrap().is_none() {
            let Some(Completion { is_receive, from, len, mut buffers, .. }) = endpoint.poll()
            else {
                continue;
            };
            if is_receive {
                buffers[0][..len].reverse();
                let to = endpoint.insert(&from.unwrap().into()).unwrap();
                endpoint.send(to, buffers, len, 0).unwrap();
            } else {
                endpoint.receive(buffers, 0).unwrap();
            }
        }
        assert!(python.wait().unwrap().success());
        assert_eq!(std::io::read_to_string(tcp.accept().unwrap().0).unwrap(), "tcp");
        let counts = [Counter::XdpReceived, Counter::XdpSent]
            .map(|counter| endpoint.counters().get(counter));
        assert!(counts[0] == 1473 && counts[1] > 700, "{counts:?}");
    });
}

/// Its name puts it last, since the link takes a while to come back.
#[test]
#[ignore = "needs own veth"]
fn then_on_xdp_sends_end_when_their_interface_goes_down() {
    let mut ends = pair("xdp", Options::default());
    let sender =
        ends.iter_mut().find(|end| end.0.address().to_string().starts_with("10.1.0.2")).unwrap();
    let set = |state| {
        on_host("b", || Command::new("ip").args(["link", "set", "eth0", state]).status().unwrap())
    };
    assert!(set("down").success());
    let ended = [(); 3].map(|()| {
        let frame = sender.room(1, 1000);
        sender.0.send(sender.1, frame, 1000, 0).unwrap();
        sender.next()
    });
    assert!(set("up").success());
    assert!(
        ended.iter().all(|done| done.result.is_err() && done.buffers[0].len() == 1000),
        "{ended:?}"
    );
}
