//! Forming a job over TCP on loopback or by an allgather, with a thread standing in for each
//! process.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Barrier, Mutex};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};
use spinwire::{Config, Error, Op, Rank, Result, Source, Tag};

/// A port that is bound, so that nothing else takes it, and that the root can still listen on.
struct Root {
    address: String,
    _held: OwnedFd,
}

impl Root {
    fn new() -> Root {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = SocketAddrV4::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
        Root { address: address.to_string(), _held: socket }
    }

    fn config(&self, process: u32, processes: u32) -> Config {
        Config::default().rank(process).size(processes).root(&self.address).key("secret").pin(false)
    }

    fn call(&self) -> TcpStream {
        let attempt = |_| {
            TcpStream::connect(&self.address).inspect_err(|_| sleep(Duration::from_millis(10))).ok()
        };
        (0..3000).find_map(attempt).expect("the root never listened")
    }
}

/// Each rank greets the next, and returns who greeted it.
fn start(config: Config) -> JoinHandle<Result<Vec<u32>>> {
    spawn(|| {
        spinwire::run(config, |core| {
            core.send(Rank((core.rank().0 + 1) % core.size()), Tag(0), &[])?;
            Ok(core.recv(Source::Any, Tag(0), &mut [])?.rank.0)
        })
    })
}

fn failure(process: JoinHandle<Result<Vec<u32>>>) -> String {
    process.join().unwrap().unwrap_err().to_string()
}

#[test]
fn ranks_follow_the_order_of_processes_whichever_starts_first() {
    let root = Root::new();
    let later = [start(root.config(2, 3).cores(2)), start(root.config(1, 3))];
    sleep(Duration::from_millis(50));
    assert_eq!(start(root.config(0, 3).cores(2)).join().unwrap(), Ok(vec![4, 0]));
    assert_eq!(later.map(|process| process.join().unwrap()), [Ok(vec![2, 3]), Ok(vec![1])]);
}

#[test]
fn strangers_and_mistaken_processes_neither_join_nor_stall_the_job() {
    let root = Root::new();
    let first = start(root.config(0, 3));
    let (_silent, mut noisy) = (root.call(), root.call());
    noisy.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(failure(start(root.config(1, 3).key("wrong"))).contains("SPINWIRE_KEY differs"));
    assert!(failure(start(root.config(1, 2))).contains("SPINWIRE_SIZE is 2 in process 1, but 3"));
    let mut twins = vec![start(root.config(1, 3)), start(root.config(1, 3))];
    while !twins.iter().any(JoinHandle::is_finished) {
        sleep(Duration::from_millis(1));
    }
    let refused = twins.remove(usize::from(!twins[0].is_finished()));
    assert!(failure(refused).contains("another process already has SPINWIRE_RANK=1"));
    let heard =
        [first, twins.remove(0), start(root.config(2, 3))].map(|p| p.join().unwrap().unwrap());
    assert_eq!(heard, [[2], [0], [1]]);
}

#[test]
fn a_time_out_tells_everyone_who_is_missing() {
    let root = Root::new();
    let member = start(root.config(2, 4));
    for process in [start(root.config(0, 4).join_timeout(Duration::from_secs(2))), member] {
        let message = failure(process);
        assert!(message.ends_with("processes 1, 3 did not arrive within 2s"), "{message}");
    }
    let message = failure(start(root.config(1, 4).join_timeout(Duration::from_millis(20))));
    assert!(message.contains("process 0 did not answer within 20ms"), "{message}");
}

#[test]
fn a_root_beyond_loopback_needs_a_key() {
    // The check comes before any socket is made.
    let error = spinwire::join(Config::default().rank(0).size(2).root("0.0.0.0:1")).unwrap_err();
    assert!(matches!(error, Error::Setting { name: "SPINWIRE_KEY", .. }), "{error}");
}

#[test]
fn one_process_failing_to_open_a_fabric_fails_all_with_its_reason() {
    let root = Root::new();
    let broken = start(root.config(1, 2).fabric("verbs").device("lo"));
    for process in [start(root.config(0, 2).fabric("shm")), broken] {
        let message = failure(process);
        assert!(
            message.starts_with("rank 1 on ") && message.contains("cannot use verbs"),
            "{message}"
        );
    }
}

#[test]
fn a_panic_on_one_core_ends_the_others_and_reaches_the_caller() {
    let (tell, told) = std::sync::mpsc::channel();
    let ended = spawn(move || {
        spinwire::run(Config::default().cores(2).pin(false), |core| {
            if core.rank() == Rank(1) {
                core.recv(Rank(0), Tag(0), &mut [])?;
                panic!("on purpose");
            }
            core.send(Rank(1), Tag(0), &[])?;
            core.recv(Source::Any, Tag(0), &mut [])
                .inspect_err(|error| tell.send(error.clone()).unwrap())
        })
    });
    assert_eq!(ended.join().unwrap_err().downcast_ref(), Some(&"on purpose"));
    assert!(matches!(told.recv(), Ok(Error::PeerLost { rank: Rank(1), .. })));
}

/// Joins each process by an allgather between threads, after which its rank sums the ranks.
fn carried(processes: Vec<(u32, Config)>) -> Vec<Result<u32>> {
    let count = processes.len();
    let (table, barrier) = (Mutex::new(vec![Vec::new(); count]), Barrier::new(count));
    let take_part = |place: usize, process, config: Config| {
        let seats = spinwire::join_by(config.pin(false), process, count as u32, |own, all| {
            table.lock().unwrap()[place] = own.to_vec();
            barrier.wait();
            all.copy_from_slice(&table.lock().unwrap().concat());
            barrier.wait();
            Ok(())
        });
        let mut core = seats?.remove(0).open()?;
        let mut sum = [core.rank().0];
        core.allreduce(&mut sum, Op::Sum).map(|()| sum[0])
    };
    std::thread::scope(|scope| {
        let start =
            |(place, (process, config))| scope.spawn(move || take_part(place, process, config));
        let threads: Vec<_> = processes.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn the_programs_own_allgather_forms_a_job() {
    for fabric in ["shm", "udp"] {
        let processes = (0..4).map(|process| (process, Config::default().fabric(fabric)));
        assert_eq!(carried(processes.collect()), [Ok(6), Ok(6), Ok(6), Ok(6)]);
    }
}

#[test]
fn one_process_that_cannot_join_leaves_nobody_waiting_in_the_allgather() {
    let plain = Config::default;
    for (odd, expected) in [
        ((1, plain().idle("nap")), "SPINWIRE_IDLE: \"nap\" is not a policy"),
        ((1, plain().device("nonesuch0")), "SPINWIRE_DEVICE"),
        ((1, plain().key("other")), "the processes differ in SPINWIRE_KEY"),
        ((7, plain()), "the exchange has process 7 of 3 in place 1 of 3"),
    ] {
        for outcome in carried(vec![(0, plain()), odd, (2, plain())]) {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}

#[test]
fn an_allgather_that_fails_or_does_nothing_is_named() {
    let join = |outcome: fn() -> std::io::Result<()>| {
        spinwire::join_by(Config::default(), 0, 2, |_, _| outcome()).unwrap_err().to_string()
    };
    assert!(join(|| Err(std::io::Error::other("no route"))).ends_with("failed: no route"));
    assert!(join(|| Ok(())).ends_with("process 0: it does not speak spinwire's protocol"));
}
