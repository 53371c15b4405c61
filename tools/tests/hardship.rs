//! The command on a machine that lacks something, with a user who has had enough, and with other
//! users about.

mod support;

use std::net::TcpListener;
use std::process::Child;

use spinwire::rpc::Listener;
use spinwire::{Config, Core};
use support::{Ended, finish, report, run, run_in_empty_folder, start};

const BENCH: &str = "bench latency --size 8:64k --iters 5 --validate";

#[track_caller]
fn assert_works(ended: Ended) {
    assert!(ended.status == Some(0) && ended.stdout.contains("64 KiB"), "{}", ended.stderr);
}

#[test]
fn one_cpu_and_no_locked_memory_are_enough() {
    let one = "taskset -c $(taskset -cp $$ | grep -o '[0-9]*$')";
    for fabric in ["shm", "udp"] {
        assert_works(run(&format!("ulimit -l 64; {one} $S {BENCH} --fabric {fabric}")));
    }
}

#[test]
fn closed_standard_streams_harm_neither_the_launcher_nor_a_rank() {
    let closed = "<&- >&- 2>&-";
    for line in [
        format!("$S {BENCH} --html page {closed}"),
        format!("$S run -n 2 -- sh -c 'exec $S {BENCH} --html page {closed}'"),
    ] {
        let ended = run_in_empty_folder(&format!("{line} && grep -q '64 KiB' page"));
        assert_eq!(ended.status, Some(0), "{line}: {}", ended.stderr);
    }
}

#[test]
fn with_few_descriptors_it_works_or_names_the_limit_at_once() {
    for (fabric, limit) in ["shm", "udp"].into_iter().flat_map(|it| (4..30).map(move |n| (it, n))) {
        let limited = format!("ulimit -n {limit}; exec $S {BENCH} --fabric {fabric}");
        // Either of the two may be the one that lacks them.
        let script = format!("((SPINWIRE_RANK == {})) && {limited}", limit % 2);
        let ended = run(&format!("timeout 30 $S run -n 2 -- bash -c '{script}'"));
        let is_named = ended.status == Some(1) && ended.stderr.contains("ulimit -n");
        assert!(ended.status == Some(0) || is_named && limit < 29, "{limit}: {}", ended.stderr);
    }
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised_without_the_launcher() {
    for limit in [4, 10, 24] {
        let rank = format!("ulimit -Sn {limit}; exec $S bench alltoall --size 64k --iters 2");
        assert_works(run(&format!("timeout 60 $S run -n 2 --cores 6 -- bash -c '{rank}'")));
    }
}

#[test]
#[ignore = "needs root"]
fn a_capability_in_a_user_namespace_does_not_lift_the_limit_on_locked_memory() {
    let limit = |wrapper: &str| {
        let report = report(&format!("prlimit --memlock=4096:65536 {wrapper} $S doctor"));
        report["limits"]["locked_bytes"].as_u64()
    };
    assert_eq!(limit("unshare --map-root-user"), Some(65536));
    assert_eq!(limit("setpriv --bounding-set -ipc_lock"), Some(65536));
}

#[test]
#[ignore = "needs root"]
fn a_job_runs_without_proc_and_sys() {
    let hide = "mount -t tmpfs none /proc; mount -t tmpfs none /sys";
    for fabric in ["shm", "udp"] {
        let job = format!("$S run -n 2 -- $S {BENCH} --fabric {fabric}");
        assert_works(run(&format!("unshare --mount bash -ec '{hide}; {job}'")));
    }
}

#[test]
#[ignore = "needs root"]
fn nobody_can_run_it_without_dev_shm_or_any_writable_folder() {
    let bare = "mount -t tmpfs -o mode=755 none /mnt; cp $S /mnt; cd /; mount -t tmpfs -o ro none /tmp; \
                mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; ulimit -l 64; \
                setpriv --reuid 65534 --regid 65534 --clear-groups /mnt/spinwire";
    for fabric in ["shm", "udp"] {
        assert_works(run(&format!("unshare --mount bash -ec '{bare} {BENCH} --fabric {fabric}'")));
    }
}

/// The line would take a quarter of an hour if nothing ended it.
#[track_caller]
fn assert_ends_quietly(line: &str, status: i32) {
    let ended = run_in_empty_folder(line);
    assert_eq!((ended.status, &*ended.stdout, &*ended.stderr), (Some(status), "", ""), "{line}");
}

#[test]
fn a_benchmark_ends_quietly_when_its_reader_goes_or_at_ctrl_c() {
    for test in ["latency --size 8", "allreduce --size 8 --ranks 3 --fabric udp", "handoff"] {
        let bench = format!("$S bench {test} --duration 1000s");
        assert_ends_quietly(&format!("set -o pipefail; {bench} | sleep 0.2"), 0);
        let status = if test == "handoff" { 130 } else { 1 };
        assert_ends_quietly(
            &format!("timeout --foreground --preserve-status -s INT 0.5 {bench}"),
            status,
        );
    }
}

#[test]
fn a_benchmark_that_fails_has_no_status_0_although_its_reader_goes() {
    for bench in ["latency --size 8GiB", "allreduce --size 8GiB --ranks 3", "datagram --size 1M"] {
        // The reader goes at the error's first byte, while the job is still ending.
        let line = format!("ulimit -v 2000000; set -o pipefail; $S bench {bench} 2>&1 | head -c 1");
        for _ in 0..5 {
            let ended = run(&line);
            assert_eq!((ended.status, &*ended.stdout), (Some(1), "s"), "{line}");
        }
    }
    assert_works(run(&format!("set -o pipefail; $S {BENCH} | grep -m 1 '64 KiB'")));
}

#[test]
fn a_launcher_that_is_killed_at_any_moment_leaves_no_process_and_no_file() {
    let rounds = if std::env::var("CAMPAIGN").is_ok_and(|size| size == "full") { 100 } else { 20 };
    // `cat` ends only when every process that holds its pipe has.
    let ended = run_in_empty_folder(&format!(
        "RANDOM=1; for _ in $(seq {rounds}); do
            moment=0.0$((RANDOM % 6))$((1 + RANDOM % 9))
            TMPDIR=$PWD timeout --foreground -s KILL $moment \
                $S bench allreduce --ranks 3 --size 64k --duration 1000s 3>&1 >/dev/null 2>&1 | cat
            [[ ${{PIPESTATUS[0]}} =~ 124|137 ]] || echo it ended by itself
        done; ls -A; ls /dev/shm | grep spinwire | grep -v ^spinwire-pool-"
    ));
    assert_eq!((ended.status, ended.stdout.as_str()), (Some(1), ""));
}

/// Runs lines of bash in a network namespace, where `$OTHER` is the command as another user.
fn with_another_user(script: &str) -> Ended {
    run(&format!(
        "unshare --net --mount bash -c 'ip link set lo up; exec 3<$S; eval \"$0\"' '
        OTHER=\"setpriv --reuid 65533 --regid 65533 --clear-groups /proc/self/fd/3\"; {script}'"
    ))
}

#[test]
#[ignore = "needs root"]
fn another_user_joins_a_job_only_with_a_key() {
    for root in ["127.0.0.1:7000", "[::1]:7000", "localhost:7000"] {
        let job =
            format!("export SPINWIRE_SIZE=2 SPINWIRE_ROOT={root}; SPINWIRE_RANK=0 $S {BENCH} &");
        let other = format!("SPINWIRE_RANK=1 $OTHER {BENCH}");
        let ended =
            with_another_user(&format!("{job} {other}; SPINWIRE_RANK=1 $S {BENCH}; wait $!"));
        assert!(ended.stderr.contains("it belongs to another user"), "{}", ended.stderr);
        assert_works(ended);
        assert_works(with_another_user(&format!("export SPINWIRE_KEY=k; {job} {other}; wait $!")));
    }
}

/// A TCP relay to `to` for one connection, and its address. Its listener is this user's, so that a
/// caller finds nothing wrong, but it calls on as another user.
fn relay_as_another_user(to: &str) -> (Child, String) {
    let script = r#"
import os, select, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
print("127.0.0.1:%d" % listener.getsockname()[1], flush=True)
near = listener.accept()[0]
host, port = sys.argv[1].split(":")
os.setuid(65533)
far = socket.socket()
while far.connect_ex((host, int(port))): select.select([], [], [], 0.01)
while True:
    ready = select.select([near, far], [], [])[0][0]
    data = ready.recv(65536)
    if not data: break
    (far if ready is near else near).sendall(data)
"#;
    let (relay, _, mut lines) = start(&format!("python3 -c '{script}' {to}"), 1);
    (relay, lines.remove(0))
}

#[test]
#[ignore = "needs root"]
fn a_service_without_a_key_refuses_another_user_who_makes_no_check_itself() {
    for key in ["", "key"] {
        let listener = Listener::bind("127.0.0.1:0", key).unwrap();
        let mut core = Core::open(Config::default().pin(false)).unwrap();
        core.serve(&listener).unwrap();
        let ping = |address: &str| run(&format!("SPINWIRE_KEY={key} $S ping {address} -c 1"));
        assert_eq!(ping(listener.address()).status, Some(0));
        let (relay, address) = relay_as_another_user(listener.address());
        let ended = ping(&address);
        finish(relay);
        assert_eq!(ended.status, Some(key.is_empty().into()), "{}", ended.stderr);
        assert_eq!(ended.stderr.contains("it needs a key"), key.is_empty(), "{}", ended.stderr);
    }
}

#[test]
#[ignore = "needs root"]
fn a_root_without_a_key_refuses_another_user_who_makes_no_check_itself() {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let (relay, address) = relay_as_another_user(&root);
    let rank = |rank, root| {
        format!("SPINWIRE_SIZE=2 SPINWIRE_RANK={rank} SPINWIRE_ROOT={root} $S {BENCH}")
    };
    let ended =
        run(&format!("{} & {}; {}; wait $!", rank(0, &root), rank(1, &address), rank(1, &root)));
    finish(relay);
    let said = "refused a caller at the job's root: it belongs to another user";
    assert!(ended.stderr.contains(said), "{}", ended.stderr);
    assert_works(ended);
}

#[test]
#[ignore = "needs root"]
fn a_client_without_a_key_trusts_only_a_service_that_is_known_to_be_its_users() {
    let listener = Listener::bind("127.0.0.1:0", "").unwrap();
    let mut core = Core::open(Config::default().pin(false)).unwrap();
    core.serve(&listener).unwrap();
    for (user, said) in [
        ("setpriv --reuid 65533", "it belongs to another user"),
        // Without a mapping, every user looks the same.
        ("setpriv --reuid 65533 unshare --user", "its user is unknown"),
    ] {
        let ended = run(&format!("{user} /proc/self/fd/3 ping {} 3<$S", listener.address()));
        assert!(ended.status == Some(1) && ended.stderr.contains(said), "{}", ended.stderr);
    }
}
