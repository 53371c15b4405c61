//! The service as a user runs it.

mod support;

use std::io::Write;
use std::process::{Output, Stdio};

use rustix::process::Signal;
use support::{Process, command};

fn client(fabric: &str, arguments: &[&str], input: &[u8]) -> Output {
    let mut child = command(fabric, arguments).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

fn values_of_any_length_come_back_through_any_core(fabric: &str, longest: usize) {
    let (_service, address) = Process::service(fabric, "127.0.0.1:0", "3");
    let mut first = Process::start(fabric, &["shell", &address]);
    assert_eq!(first.ask("get none"), "no such key");
    let mut random = fastrand::Rng::with_seed(1);
    for len in [0, 1, 8189, 8193, 100_000, longest] {
        let (key, mut value) = (len.to_string(), vec![0; len]);
        random.fill(&mut value);
        assert!(client(fabric, &["put", &address, &key], &value).status.success());
        let got = client(fabric, &["get", &address, &key], &[]);
        assert!(got.status.success() && got.stdout == value, "{len} bytes");
        assert_eq!(first.ask(&format!("delete {key}")), "ok");
        let gone = client(fabric, &["get", &address, &key], &[]);
        assert_eq!(gone.status.code(), Some(1));
        assert_eq!(gone.stderr, format!("spinwire-kv: there is no key \"{key}\"\n").as_bytes());
    }
}

#[test]
fn on_shm() {
    values_of_any_length_come_back_through_any_core("shm", 40 << 20);
}

#[test]
fn on_udp() {
    values_of_any_length_come_back_through_any_core("udp", 10 << 20);
}

#[test]
#[ignore = "needs Soft-RoCE; slow"]
fn on_verbs() {
    values_of_any_length_come_back_through_any_core("verbs", 1 << 20);
}

#[test]
fn a_client_calls_each_keys_own_shard_and_a_signal_drains_them() {
    let (mut service, address) = Process::service("shm", "127.0.0.1:0", "3");
    let mut shell = Process::start("shm", &["shell", &address]);
    (0..90).for_each(|key| assert_eq!(shell.ask(&format!("put {key} v {key}")), "ok"));
    (0..90)
        .for_each(|key| assert_eq!(shell.ask(&format!(" GET  {key}\r")), format!("\"v {key}\"")));
    assert!(shell.ask("got 1").starts_with("error: type"));
    assert!(shell.ask(&format!("get {}", "k".repeat(256))).contains("at most 255 bytes"));
    service.signal(Signal::TERM);
    let number = |line: &str, at| line.split(' ').nth(at).unwrap().parse::<u32>().unwrap();
    let shards = [(); 3].map(|()| service.line()).map(|line| (number(&line, 2), number(&line, 5)));
    assert!(shards.iter().all(|&(calls, keys)| keys > 10 && calls == 2 * keys), "{shards:?}");
    assert_eq!(shards.iter().map(|(_, keys)| keys).sum::<u32>(), 90);
    assert!(service.succeeds() && shell.succeeds());
}

#[test]
#[ignore = "needs namespaces"]
fn another_host_reaches_cores_that_talk_to_each_other_on_loopback() {
    let script = "set -e; mount -t tmpfs none /run; ip link set lo up; ip netns add far
        ip link add near type veth peer name far netns far
        ip addr add 10.1.0.1/24 dev near; ip link set near up
        ip -n far addr add 10.1.0.2/24 dev far; ip -n far link set far up
        until ip link show near | grep -q 'state UP'; do sleep 0.02; done
        $KV serve 0.0.0.0:7000 --cores 2 >&2 &
        for try in $(seq 50); do ip netns exec far $KV put 10.1.0.1:7000 k v && break; sleep 0.1; done
        ip netns exec far $KV get 10.1.0.1:7000 k";
    let output = std::process::Command::new("timeout")
        .args(
            "-s KILL 120 unshare --map-root-user --net --mount --pid --fork --kill-child bash -c"
                .split(' '),
        )
        .arg(script)
        .envs([
            ("KV", env!("CARGO_BIN_EXE_spinwire-kv")),
            ("SPINWIRE_KEY", "k"),
            ("SPINWIRE_FABRIC", "udp"),
        ])
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"v", "{}", String::from_utf8_lossy(&output.stderr));
}
