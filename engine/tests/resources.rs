//! A core on a small stack, and in a process that is short of address space.
//!
//! Either would kill the process, so each test runs in a child of its own.

use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinwire::datagram::{Endpoint, Options};
use spinwire::rpc::{Bytes, Call, Listener, Procedure};
use spinwire::{Buffer, Config, Core, Error, Op, Rank, Result, Source, Tag, lowlevel};

const CHILD: &str = "RESOURCES_TEST_CHILD";
const ECHO: Procedure = Procedure::new(1, 1, 0);

fn in_a_child(test: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return test();
    }
    let mut child = Command::new("timeout");
    child.arg("120").arg(std::env::current_exe().unwrap());
    child.args([
        "--exact",
        "--include-ignored",
        "--nocapture",
        std::thread::current().name().unwrap(),
    ]);
    // Each further arena would come with 64 MiB that the limit has been charged for already.
    let output = child.env(CHILD, "1").env("MALLOC_ARENA_MAX", "1").output().unwrap();
    let [said, complained] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && said.contains("1 passed"),
        "{}: {said}{complained}",
        output.status
    );
}

/// Runs `body` with so many bytes of address space beyond what the process has.
fn with_room<T>(bytes: u64, body: impl FnOnce() -> T) -> T {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    let (before, used) = (getrlimit(Resource::As), pages * rustix::param::page_size() as u64);
    setrlimit(Resource::As, Rlimit { current: Some(used + bytes), ..before }).unwrap();
    let value = body();
    setrlimit(Resource::As, before).unwrap();
    value
}

fn pair(fabric: &str) -> Result<[Core; 2]> {
    let mut seats = spinwire::join(Config::default().cores(2).pin(false).fabric(fabric))?;
    let (second, first) = (seats.remove(1).open()?, seats.remove(0).open()?);
    Ok([first, second])
}

/// Messages, collectives and calls of each kind, a service, and closing.
fn everything(fabric: &str) -> Result<()> {
    let [mut first, mut second] = pair(fabric)?;
    second.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
    for len in [8, 1 << 20] {
        let receive = second.irecv_alloc(Rank(0), Tag(0));
        first.send(Rank(1), Tag(0), &vec![1; len])?;
        second.wait(receive).result?;
        let mut sum =
            second.world().allreduce(Op::Sum).start(&mut second, vec![1_u8; len], vec![0; len]);
        first.allreduce(&mut vec![1_u8; len], Op::Sum)?;
        sum.wait(&mut second)?;
        let peer = first.peer(Rank(1))?;
        let call = first.start_call(peer, ECHO, vec![1; len].into());
        while !call.has_ended(&first) {
            _ = (first.poll(), second.poll());
        }
        call.wait(&mut first).result?;
    }
    let (config, listener) =
        (Config::default().fabric(fabric).pin(false), Listener::bind("localhost:0", "")?);
    second.serve(&listener)?;
    lowlevel::open(config.clone())?.connect(listener.address(), "")?;
    if fabric != "shm" {
        Endpoint::open(&config, Options::default())?;
    }
    first.close().and(second.close())
}

fn on_a_small_stack(fabric: &'static str) {
    // A quarter of 64 KiB is left to the program, besides what this test takes.
    let thread = std::thread::Builder::new().stack_size(48 << 10).spawn(move || everything(fabric));
    thread.unwrap().join().unwrap().unwrap();
}

#[test]
fn a_core_works_on_a_small_stack() {
    in_a_child(|| ["shm", "udp"].into_iter().for_each(on_a_small_stack));
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs verbs"]
fn a_core_works_on_a_small_stack_with_verbs() {
    in_a_child(|| on_a_small_stack("verbs"));
}

#[test]
fn opening_cores_without_memory_is_an_error_that_names_the_limit() {
    in_a_child(|| {
        for fabric in ["shm", "udp"] {
            let open = |step: u64| with_room(step * step * 40_000, || pair(fabric).map(drop));
            let errors = Vec::from_iter((2..120).map_while(|step| open(step).err()));
            assert!((10..118).contains(&errors.len()), "{errors:?}");
            errors
                .iter()
                .for_each(|error| assert!(error.to_string().contains("ulimit -v"), "{error}"));
        }
    });
}

/// Starts far more than there is memory for, without looking at any result.
fn flood<T>(mut start: impl FnMut(u64) -> T) -> Vec<T> {
    const MANY: u64 = 400_000;
    let mut started = Vec::with_capacity(MANY as usize);
    with_room(6 << 20, || started.extend((0..MANY).map(&mut start)));
    started
}

#[test]
fn requests_beyond_the_memory_fail_and_the_core_goes_on() {
    in_a_child(|| {
        let [mut core, mut other] = pair("shm").unwrap();
        core.ping(Rank(1)).unwrap();
        let receives = flood(|tag| core.irecv(Rank(1), Tag(tag), Buffer::default()));
        let ends =
            Vec::from_iter(receives.into_iter().map(|it| core.cancel(it).result.unwrap_err()));
        assert!(matches!(
            (&ends[0], ends.last()),
            (Error::Cancelled, Some(Error::OutOfMemory { .. }))
        ));

        let peer = core.peer(Rank(1)).unwrap();
        let mut calls = flood(|_| core.start_call(peer, ECHO, Buffer::default()));
        assert!(matches!(
            calls.pop().unwrap().wait(&mut core).result,
            Err(Error::OutOfMemory { .. })
        ));
        drop(calls);

        let own = flood(|_| core.send(Rank(0), Tag(0), &[0; 4000]).is_ok());
        assert!(own[0] && !own[own.len() - 1]);

        other.send(Rank(0), Tag(1), b"still").unwrap();
        assert_eq!(&*core.recv_alloc(Rank(1), Tag(1)).unwrap().1, b"still");
    });
}

#[test]
fn sends_that_were_refused_and_dropped_are_reported() {
    in_a_child(|| {
        let [mut core, other] = pair("shm").unwrap();
        core.ping(Rank(1)).unwrap();
        let sends = flood(|_| core.isend(Rank(1), Tag(0), Buffer::default()));
        sends.into_iter().rev().for_each(drop);
        drop(other);
        assert!(core.flush().unwrap_err().to_string().contains("ulimit -v"));
    });
}

#[test]
fn collectives_beyond_the_memory_fail() {
    in_a_child(|| {
        let [mut core, _other] = pair("shm").unwrap();
        core.ping(Rank(1)).unwrap();
        let mut barriers = flood(|_| core.world().barrier().start(&mut core));
        assert!(matches!(barriers.pop().unwrap().wait(&mut core), Err(Error::OutOfMemory { .. })));
    });
}

#[test]
fn a_receiver_without_memory_for_its_unexpected_queue_says_so() {
    in_a_child(|| {
        let config = Config::default().cores(5).pin(false).fabric("shm");
        let mut cores = Vec::from_iter(
            spinwire::join(config).unwrap().into_iter().map(|seat| seat.open().unwrap()),
        );
        let mut receiver = cores.remove(0);
        cores.iter_mut().for_each(|core| _ = core.ping(Rank(0)).unwrap());
        let mut sends = Vec::with_capacity(4 * 30_000);
        let error = with_room(1 << 20, || {
            let never = receiver.irecv(Source::Any, Tag(1), Buffer::default());
            for core in &mut cores {
                sends.extend((0..30_000).map(|_| core.isend(Rank(0), Tag(0), Buffer::default())));
            }
            receiver.with_timeout(Duration::from_secs(60), |receiver| receiver.wait(never).result)
        });
        assert!(error.unwrap_err().to_string().contains("no memory for its messages"));
        std::mem::forget((cores, sends));
    });
}
