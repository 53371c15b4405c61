//! The command on AF_XDP, between namespaces that each test makes. These need root.

mod support;

use serde_json::Value;
use support::{Ended, alone, counter, finish, shell};

/// `job HOST:FABRIC...` runs `$BENCH` with a process for each, and `program HOST` prints its id.
const TOOLS: &str = r#"
set -eu
job() {
    local pids=()
    for each; do
        SPINWIRE_RANK=${#pids[@]} SPINWIRE_SIZE=$# SPINWIRE_ROOT=10.1.0.1:${PORT:-7000} SPINWIRE_KEY=k \
            ip netns exec ${each%:*} ${AS:-} $S bench $BENCH --fabric ${each#*:} --format json &
        pids+=($!)
    done
    for pid in ${pids[@]}; do wait $pid; done
}
program() { ip -n $1 link show eth0 | grep -o 'prog/xdp id [0-9]*' || true; }
BENCH='latency --size 1:256KiB --iters 100 --validate'
"#;

fn run(options: &str, script: &str) -> Ended {
    let _alone = alone();
    let mut command = shell(&format!("$VETH {options} -- \"$SCRIPT\""));
    command.env("VETH", concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/veth"));
    finish(command.env("SCRIPT", format!("{TOOLS}{script}")).spawn().unwrap())
}

#[track_caller]
fn report(options: &str, script: &str) -> (Value, String) {
    let ended = run(options, script);
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    (serde_json::from_str(&ended.stdout).unwrap(), ended.stderr)
}

/// The shares of the datagrams sent and received that went past the kernel.
fn shares(report: &Value) -> [f64; 2] {
    ["sent", "received"].map(|way| {
        counter(report, &format!("xdp_{way}")) / counter(report, &format!("datagrams_{way}"))
    })
}

#[test]
#[ignore = "needs root"]
fn it_talks_to_itself_and_to_udp_in_native_and_generic_mode() {
    // A veth has no native mode for such long frames.
    for (mtu, mode) in [(1500, "native, copy mode"), (9000, "generic, copy mode")] {
        for (second, fabric, least) in [("xdp", "xdp", 0.9), ("udp", "udp,xdp", 0.4)] {
            let (report, log) = report(
                &format!("--mtu {mtu}"),
                &format!(
                    "job a:xdp b:{second} >/dev/null; BENCH=${{BENCH/256KiB/4KiB}}; SPINWIRE_LOG=info job a:xdp b:{second}"
                ),
            );
            assert!(report["fabric"] == fabric && log.contains(mode), "{report} {log}");
            assert!(shares(&report).iter().all(|&share| share > least), "{report}");
            assert!(counter(&report, "rejected") == 0.0, "{report}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_raw_endpoint_is_benchmarked() {
    let script = "BENCH='datagram --size 1:1k --iters 500 --validate'; job a:xdp b:xdp";
    let (report, _) = report("", script);
    assert!(
        report["fabric"] == "xdp" && shares(&report).iter().all(|&share| share > 0.8),
        "{report}"
    );
}

#[test]
#[ignore = "needs root"]
fn it_is_not_used_unless_it_is_named() {
    let (report, _) = report("", "job a:^shm b:^verbs");
    assert!(report["fabric"] == "udp" && shares(&report) == [0.0; 2]);
}

#[test]
#[ignore = "needs root"]
fn processes_share_an_interface_and_what_lands_on_another_queue_arrives() {
    let script = "BENCH='alltoall --size 8:64KiB --iters 30 --validate'; job a:xdp a:xdp a:xdp b:xdp b:xdp b:xdp";
    let (report, log) = report("--queues 2", script);
    let [sent, received] = shares(&report);
    assert!(received > 0.02 && sent > 0.02, "{}", report["counters"]);
    assert_eq!(log.matches("every queue of eth0 is taken").count(), 2, "{log}");
}

#[test]
#[ignore = "needs root"]
fn other_traffic_goes_on_and_the_program_ends_with_its_last_process() {
    let script = r#"
        start() {
            for rank in 0 1; do
                SPINWIRE_RANK=$rank SPINWIRE_SIZE=2 SPINWIRE_ROOT=10.1.0.1:$1 SPINWIRE_KEY=k SPINWIRE_IDLE=yield \
                    ip netns exec ${hosts[rank]} $S bench latency --size 8 --duration 100s --fabric xdp &
                started+=($!)
            done
        }
        hosts=(a b) started=()
        start 7001
        until [[ $(program a) && $(program b) ]]; do sleep 0.05; done
        first=$(program a)
        ip netns exec a busybox ping -c 3 -i 0.2 10.1.0.2 >&2
        # This job joins over TCP, and runs on the kernel's UDP.
        job a:udp b:udp
        SPINWIRE_LOG=info start 7002 2>/run/log
        until [[ $(grep -c AF_XDP /run/log) == 2 ]]; do sleep 0.05; done
        kill -9 ${started[@]:0:2}; sleep 0.5
        [[ $(program a) == "$first" ]]
        kill -9 ${started[@]:2}
        while [[ $(program a)$(program b) ]]; do sleep 0.05; done
    "#;
    assert_eq!(report("--queues 2", script).0["fabric"], "udp");
}

#[test]
#[ignore = "needs root"]
fn it_follows_a_route_through_a_gateway_and_a_neighbour_that_changes_its_address() {
    let script = r#"
        ip -n b addr flush dev eth0; ip -n b addr add 10.2.0.2/24 dev eth0; ip -n b addr add 10.1.0.9/32 dev lo
        ip -n a route add 10.2.0.0/24 via 10.1.0.9; ip -n b route add 10.1.0.0/24 dev eth0
        (sleep 1; ip -n b link set eth0 address 02:00:00:00:00:07; ip -n a neigh flush all) &
        BENCH='latency --size 8 --duration 4s --validate'; job a:xdp b:udp
    "#;
    assert!(shares(&report("", script).0)[0] > 0.4);
}

#[test]
#[ignore = "needs root"]
fn missing_privileges_are_named_by_the_error_and_by_doctor() {
    let without = "AS='setpriv --bounding-set -bpf,-sys_admin,-net_raw'";
    let lacks = "this process lacks CAP_NET_RAW, CAP_BPF";
    let ended = run("", &format!("{without} job a:xdp b:udp"));
    assert!(ended.stderr.contains(&format!("cannot use xdp on eth0: {lacks}")), "{}", ended.stderr);
    let doctor = "SPINWIRE_FABRIC=xdp ip netns exec a ${AS:-} $S doctor --format json";
    let problems = report("", &format!("{without}; {doctor}")).0["problems"].to_string();
    assert!(problems.contains(lacks) && problems.contains("setcap"), "{problems}");
    assert_eq!(report("", doctor).0["fabrics"][3]["usable"], true);
}

#[test]
#[ignore = "needs root"]
fn datagrams_on_another_queue_draw_one_warning_with_the_command_that_mends_it() {
    // The kernel's UDP picks a queue by a hash, which is 0 for one port in 64.
    let script = "BENCH='latency --size 8 --iters 3000'
        for first in 7400 7500 7600; do SPINWIRE_PORTS=$first-$((first + 99)) job a:xdp b:udp >/dev/null; done";
    let warnings = |queues| {
        let ended = run(&format!("--queues {queues}"), script);
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
        Vec::from_iter(
            ended.stderr.lines().filter(|line| line.contains("ethtool")).map(String::from),
        )
    };
    let many = warnings(64);
    assert!((1..=3).contains(&many.len()) && warnings(1).is_empty(), "{many:?}");
    let rules = "for q in $(seq 0 63); do ethtool -N eth0 flow-type udp4 dst-port $((7";
    assert!(many.iter().all(|line| line.contains(rules)), "{many:?}");
}

#[test]
#[ignore = "needs root"]
fn in_copy_mode_bulk_goes_through_the_kernel() {
    let (report, _) =
        report("", "BENCH='bandwidth --size 1MiB --iters 2 --validate'; job a:xdp b:xdp");
    assert!(report["validated"] == true && shares(&report)[0] < 0.5, "{}", report["counters"]);
}
