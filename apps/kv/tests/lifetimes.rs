//! Clients and services that come, go and are killed.

mod support;

use std::fs::{read_dir, read_to_string};
use std::time::Duration;

use rustix::process::Signal;
use spinwire::rpc::{Failure, Procedure};
use spinwire::{Buffer, Config, Core, Error};
use support::{KEY, Process, eventually};

fn a_killed_service_fails_its_call_and_can_be_reached_again(fabric: &str) {
    let (service, address) = Process::service(fabric, "127.0.0.1:0", "1");
    let config = Config::default().fabric(fabric).idle("sleep").pin(false);
    let mut core = Core::open(config.peer_timeout(Duration::from_secs(3))).unwrap();
    let old = core.connect(&address, KEY).unwrap();
    assert_eq!(core.fabric_of(old).unwrap().to_string(), fabric);

    service.signal(Signal::STOP);
    let state = |task: std::io::Result<std::fs::DirEntry>| {
        read_to_string(task.unwrap().path().join("stat"))
    };
    eventually(|| {
        read_dir(service.proc("task")).unwrap().all(|task| state(task).unwrap().contains(") T "))
    });
    let call = core.start_call(old, Procedure::PING, Buffer::default());
    drop(service);
    let _service = Process::service(fabric, &address, "1");

    let new = core.connect(&address, KEY).unwrap();
    let ping = |core: &mut Core, peer| core.call(peer, Procedure::PING, &[], &mut Vec::new());
    let fate = |result| match result {
        Err(Error::Call { failure, may_have_run, .. }) => (failure, may_have_run),
        other => panic!("{other:?}"),
    };
    core.with_timeout(Duration::from_secs(60), |core| {
        assert_eq!(fate(call.wait(core).result), (Failure::Disconnected, true));
        assert_eq!(fate(ping(core, old)), (Failure::Disconnected, false));
        assert_eq!(ping(core, new), Ok(()));
    });
}

/// Descriptors, and KiB that are resident.
fn usage(process: &Process) -> (usize, usize) {
    let status = read_to_string(process.proc("status")).unwrap();
    let resident = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
    (read_dir(process.proc("fd")).unwrap().count(), resident.parse().unwrap())
}

/// Every other client is killed, at any stage of a call. On a network those are known only by their
/// silence, so clients come in waves, which keeps the number that are held at once the same.
/// `CAMPAIGN=full` runs them all, and otherwise it is a tenth.
fn clients_leave_nothing_behind(fabric: &str, mut clients: usize) {
    const WAVE: usize = 100;
    if !std::env::var("CAMPAIGN").is_ok_and(|size| size == "full") {
        clients /= 10;
    }
    let mut command = support::command(fabric, &["serve", "127.0.0.1:0", "--cores", "2", "-v"]);
    let mut service = Process::of(command.env("SPINWIRE_PEER_TIMEOUT", "1s"));
    let (address, value) = (service.address(), "v".repeat(20_000));
    let client = |number: usize| {
        let mut shell = Process::start(fabric, &["shell", &address]);
        assert_eq!(shell.ask(&format!("put {} {value}", number % 7)), "ok");
        match number % 4 {
            0 => shell.tell(&format!("put {} {value}", number % 7)),
            2 => shell.tell(&format!("get {}", number % 7)),
            _ => assert!(shell.succeeds()),
        }
    };
    let wave = |service: &mut Process| {
        std::thread::scope(|scope| {
            (0..3).for_each(|first| {
                drop(scope.spawn(move || (first..WAVE).step_by(3).for_each(client)))
            });
        });
        let events: Vec<_> = (0..2 * WAVE).map(|_| service.line()).collect();
        let count = |what| events.iter().filter(|event| event.contains(what)).count();
        assert_eq!(
            ["has connected", "is lost", "was closed"].map(count),
            [WAVE, WAVE / 2, WAVE / 2]
        );
    };
    (0..5).for_each(|_| wave(&mut service));
    let before = usage(&service);
    (0..clients / WAVE).for_each(|_| wave(&mut service));
    eventually(|| usage(&service).0 <= before.0);
    let after = usage(&service);
    println!(
        "{fabric}: descriptors and KiB went from {before:?} to {after:?} with {clients} clients"
    );
    assert!(after.1 < before.1 + 2048, "from {before:?} to {after:?}");
}

#[test]
fn on_shm() {
    a_killed_service_fails_its_call_and_can_be_reached_again("shm");
    clients_leave_nothing_behind("shm", 5000);
}

#[test]
fn on_udp() {
    a_killed_service_fails_its_call_and_can_be_reached_again("udp");
    clients_leave_nothing_behind("udp", 2000);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn on_verbs() {
    a_killed_service_fails_its_call_and_can_be_reached_again("verbs");
}

/// The first guest kills and restarts its service when it sees that the second is at work.
#[test]
#[ignore = "needs two guests; slow"]
fn across_two_guests() {
    const ADDRESS: &str = "10.99.0.1:7100";
    let once = |arguments: &[&str]| Process::start("verbs", arguments).succeeds();
    if std::env::var("HOST").unwrap() == "1" {
        for key in ["first", "second"] {
            let _service = Process::service("verbs", ADDRESS, "1");
            let mut shell = Process::start("verbs", &["shell", ADDRESS]);
            eventually(|| shell.ask(&format!("get {key}")) != "no such key");
            std::thread::sleep(Duration::from_secs(2));
        }
    } else {
        eventually(|| once(&["put", ADDRESS, "up", "1"]));
        let mut shell = Process::start("verbs", &["shell", ADDRESS]);
        assert_eq!(shell.ask("put first 1"), "ok");
        eventually(|| shell.ask("get first") != "\"1\"");
        eventually(|| once(&["put", ADDRESS, "second", &"v".repeat(50_000)]));
    }
}

#[test]
fn a_stopped_client_holds_the_memory_for_calls_only_for_the_peer_time_out() {
    let mut command = support::command("shm", &["serve", "127.0.0.1:0"]);
    let mut service = Process::of(command.env("SPINWIRE_CALL_MEMORY", "1M"));
    let (address, put) = (service.address(), format!("put k {}", "v".repeat(900_000)));
    let mut stopped = Process::start("shm", &["shell", &address]);
    assert_eq!(stopped.ask(&put), "ok");
    // The request waits in its ring until its caller can no longer take the reply.
    service.signal(Signal::STOP);
    stopped.tell("get k");
    std::thread::sleep(Duration::from_millis(500));
    stopped.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(100));
    service.signal(Signal::CONT);
    let ask = |line: &str| Process::start("shm", &["shell", &address]).ask(line);
    assert_eq!(ask("put short 1"), "ok");
    eventually(|| ask(&put) == "ok");
}
