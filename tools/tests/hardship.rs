//! The command on a machine that lacks something, and with a user who has had enough.

mod support;

use support::{Ended, run, run_in_empty_folder};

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
        done; ls -A; ls /dev/shm | grep spinwire"
    ));
    assert_eq!((ended.status, ended.stdout.as_str()), (Some(1), ""));
}
