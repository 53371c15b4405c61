//! `spinwire top`, on benchmarks that run and on ones that cannot go on.

mod support;

use serde_json::Value;
use support::{Ended, run};

/// Runs `then` once both ranks of a benchmark have traffic. `$job` is its launcher, and `$rank1`
/// that process.
fn beside(bench: &str, then: &str) -> Ended {
    run(&format!(
        r#"{bench} --duration 100s >/dev/null 2>&1 & job=$!; trap 'kill $job; wait $job' EXIT
        look() {{ $S top $job --format prometheus 2>/dev/null; }}
        until [ $(look | grep -Ec '^spinwire_(messages_received|calls_made|calls_served)_total.* [0-9]{{3}}') = 2 ]; do sleep 0.05; done
        rank1=$(look | grep -oP 'peers{{pid="\K[0-9]+(?=",rank="1")')
        {then}"#
    ))
}

fn cores(ended: &Ended) -> Vec<Value> {
    let report: Value = serde_json::from_str(&ended.stdout).expect(&ended.stderr);
    let mut cores = report["cores"].as_array().unwrap().clone();
    cores.sort_by_key(|core| core["rank"].as_u64());
    cores
}

const ONCE: &str = "$S top $job --once --interval 200ms";

#[test]
fn busy_cores_show_their_rates_round_trips_and_pools() {
    let bench = "SPINWIRE_FAULTS=loss=2% $S bench latency --size 8 --fabric udp";
    let cores = cores(&beside(bench, &format!("{ONCE} --format json")));
    for core in &cores {
        let above_zero = |group: &str, name: &str| core[group][name].as_f64() > Some(0.0);
        assert!(
            core["state"] == "busy" && core["size"] == 2 && core["counters"]["peers"] == 1,
            "{core}"
        );
        assert!(
            ["messages_sent", "retransmits"].iter().all(|name| above_zero("per_second", name)),
            "{core}"
        );
        assert!(
            ["round_trip_ns", "pool_blocks"].iter().all(|name| above_zero("counters", name)),
            "{core}"
        );
    }
    assert_eq!(cores.len(), 2);
}

#[test]
fn a_stalled_core_says_whom_it_waits_for_and_in_what() {
    for (bench, wait) in [
        ("$S bench latency --size 8", "from rank 1"),
        ("SPINWIRE_IDLE=sleep $S bench rpc", "a reply from rank 1"),
        ("$S bench allreduce --size 16", "rank 1 in collective"),
    ] {
        let cores =
            cores(&beside(bench, &format!("kill -STOP $rank1; sleep 0.1; {ONCE} --format json")));
        assert!(cores[0]["waits_for"].as_str().unwrap().contains(wait), "{}", cores[0]);
        assert!(
            cores[0]["state"] == "stalled"
                && cores[0]["awaited_rank"] == 1
                && cores[1]["state"] == "silent"
        );
    }
    let table = beside("$S bench barrier", &format!("kill -STOP $rank1; sleep 0.1; {ONCE}")).stdout;
    assert!(
        ["s or more for\n  rank 1 in collective", "does not answer", "cache hits"]
            .iter()
            .all(|it| table.contains(it)),
        "{table}"
    );
}

#[test]
fn it_goes_on_until_the_cores_or_its_reader_have_gone() {
    let live = "$S top $rank1 --interval 50ms --format json";
    let ended = beside(
        "$S bench rpc",
        &format!("{live} | head -n 2; (sleep 0.3; kill $job) & {live} >/dev/null; echo $?"),
    );
    assert_eq!((ended.stdout.lines().count(), ended.stdout.lines().last()), (3, Some("0")));
    assert!(ended.stderr.starts_with("spinwire: every core has closed\n"), "{}", ended.stderr);
}

#[test]
fn a_process_without_cores_or_of_another_user_is_refused() {
    for (line, reason) in
        [("$S top $$", "has no spinwire core open"), ("$S top 2147483647", "there is no process")]
    {
        let ended = run(&format!("{line} --once; exit $?"));
        assert!(ended.status == Some(1) && ended.stderr.contains(reason), "{}", ended.stderr);
    }
    // Root plays the other user. Anyone else is one already, to init.
    let other = "if [ $(id -u) = 0 ]; then setpriv --reuid 65534 /proc/self/fd/3 top $rank1 --once 3<$S; else $S top 1 --once; fi";
    let ended = beside("$S bench rpc", other);
    assert!(
        ended.stdout.is_empty() && ended.stderr.contains("top is for the same user"),
        "{}",
        ended.stderr
    );
}
