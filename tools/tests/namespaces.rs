//! Jobs across network namespaces, which stand in for hosts without RDMA. Each test makes its own
//! inside a fresh user namespace, so it touches nothing else and leaves nothing behind.

#[path = "support/roles.rs"]
mod roles;
mod support;

use serde_json::Value;
use support::{Ended, alone, column, counter, finish, shell};

/// `host NAME...` makes hosts. `wire A B NAME MTU ADDRESS_A ADDRESS_B` joins two. `job HOST...`
/// runs `$BENCH` with a process on each, and `counter HOST NAME` reads one of the kernel's.
/// `serve HOST ADDRESS` starts a service, and sets `$AT` to where it listens.
const TOOLS: &str = r#"
set -eu
export SPINWIRE_JOIN_TIMEOUT=10s
mount -t tmpfs none /run
host() { for name; do ip netns add $name; ip -n $name link set lo up; done; }
wire() {
    ip link add $3 netns $1 mtu $4 type veth peer name $3 netns $2 mtu $4
    ip -n $1 addr add $5 dev $3 $([[ $5 != *:* ]] || echo nodad); ip -n $1 link set $3 up
    ip -n $2 addr add $6 dev $3 $([[ $6 != *:* ]] || echo nodad); ip -n $2 link set $3 up
    for name in $1 $2; do until ip -n $name link show $3 | grep -q 'state UP'; do sleep 0.02; done; done
}
job() {
    local pids=()
    for name; do
        SPINWIRE_RANK=${#pids[@]} SPINWIRE_SIZE=$# SPINWIRE_ROOT=$ROOT SPINWIRE_KEY=k \
            ip netns exec $name $S bench $BENCH --validate --format json &
        pids+=($!)
    done
    for pid in ${pids[@]}; do wait $pid; done
}
counter() { ip netns exec $1 nstat -asz $2 | awk 'NR == 2 { print $2 }'; }
serve() { AT=$(grep -m1 -oP '^at \K.*' < <(ROLE=service AT=$2 ip netns exec $1 $T)); }
ROOT=10.1.0.1:7000 BENCH='latency --size 1:64KiB --iters 20'
"#;
const PAIR: &str = "host a b; wire a b eth0 1500 10.1.0.1/24 10.1.0.2/24";

fn run(script: &str) -> Ended {
    let _alone = alone();
    let mut command = shell(
        "unshare --map-root-user --net --mount --pid --fork --kill-child bash -c \"$SCRIPT\"",
    );
    finish(
        command.env("SCRIPT", format!("{}{TOOLS}{script}", roles::definition())).spawn().unwrap(),
    )
}

#[track_caller]
fn report(script: &str) -> Value {
    let ended = run(script);
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    serde_json::from_str(&ended.stdout).unwrap()
}

#[test]
#[ignore = "needs namespaces"]
fn two_hosts_talk_over_udp_with_no_settings_and_no_fragments() {
    let report = report(&format!("{PAIR}; job a b; [ $(counter a IpFragCreates) = 0 ]"));
    assert!(report["fabric"] == "udp" && report["validated"] == true);
}

#[test]
#[ignore = "needs namespaces"]
fn collectives_use_shared_memory_within_hosts_and_udp_between() {
    for test in ["barrier", "allreduce", "reduce", "broadcast", "reduce-scatter", "alltoall"] {
        let bench = format!("export SPINWIRE_CORES=3; BENCH='{test} --size 8:512KiB --iters 2'");
        assert_eq!(report(&format!("{PAIR}; {bench}; job a b"))["fabric"], "shm,udp");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn hosts_with_only_ipv6_talk_too() {
    let script = "host a b; wire a b eth0 1280 fd00::1/64 fd00::2/64; ROOT=[fd00::1]:7000; job a b
        [ $(counter a Ip6FragCreates) = 0 ]";
    assert_eq!(report(script)["fabric"], "udp");
}

#[test]
#[ignore = "needs namespaces"]
fn four_ranks_use_shared_memory_within_a_host_and_udp_between() {
    for (hosts, paired) in [("a a b b", "udp"), ("a b a b", "shm")] {
        let report = report(&format!("{PAIR}; job {hosts}"));
        let expected = serde_json::json!({"shm": 2, "udp": 4});
        assert_eq!((&report["fabric"], &report["pairs_by_fabric"]), (&paired.into(), &expected));
    }
}

#[test]
#[ignore = "needs namespaces"]
fn every_size_up_to_4_mib_arrives_with_5_percent_dropped() {
    let report = report(&format!(
        "{PAIR}; for name in a b; do ip netns exec $name nft 'add table inet t
            add chain inet t c {{ type filter hook input priority 0; }}
            add rule inet t c meta l4proto udp numgen random mod 100 < 5 drop'; done
         BENCH='latency --size 1:4MiB --iters 10'; job a b"
    ));
    assert!(
        column(&report, "size").last() == Some(&(4 << 20))
            && counter(&report, "retransmits") > 100.0
    );
}

#[test]
#[ignore = "needs namespaces"]
fn the_interface_that_reaches_the_peer_is_found_among_ones_that_do_not() {
    // Both have a bridge with one address, and come first on a subnet that only looks shared.
    let report = report(
        "host a b x y; wire a x dead 1500 10.0.0.1/24 10.0.0.8/24; wire b y dead 1500 10.0.0.2/24 10.0.0.9/24
         for name in a b; do
             ip -n $name link add docker0 up type bridge; ip -n $name addr add 172.17.0.1/16 dev docker0
             ip -n $name link add box up master docker0 type veth peer name inside; ip -n $name link set inside up
         done
         wire a b eth0 1500 10.1.0.1/24 10.1.0.2/24; job a b",
    );
    assert_eq!(report["fabric"], "udp");
}

#[test]
#[ignore = "needs namespaces"]
fn neither_a_one_way_link_nor_many_shared_addresses_hide_the_good_link() {
    for filtered in ["a", "b"] {
        let report = report(&format!(
            "host a b; wire a b half 1500 10.0.0.1/24 10.0.0.2/24
             for n in {{1..40}}; do for name in a b; do ip -n $name addr add 10.96.0.$n/32 dev half; done; done
             wire a b eth0 1500 10.1.0.1/24 10.1.0.2/24
             ip netns exec {filtered} nft 'add table inet t; add chain inet t c {{ type filter hook input priority 0; }}
                 add rule inet t c iifname half meta l4proto udp drop'
             job a b"
        ));
        assert_eq!(report["fabric"], "udp");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_route_that_narrows_in_mid_run_loses_nothing() {
    for encrypt in [false, true] {
        let ended = run(&format!(
            "host a r b; wire a r e1 9000 10.1.0.1/24 10.1.0.9/24; wire r b e2 9000 10.3.0.9/24 10.3.0.1/24
             ip -n a route add default via 10.1.0.9; ip -n b route add default via 10.3.0.9
             ip netns exec r sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
             {{ until (($(ip netns exec r cat /sys/class/net/e1/statistics/rx_bytes) > 5000000)); do sleep 0.01; done
               ip -n r route replace 10.1.0.0/24 dev e1 mtu lock 1500; ip -n r route replace 10.3.0.0/24 dev e2 mtu lock 1500; }} &
             BENCH='latency --size 1MiB --duration 1s'; SPINWIRE_ENCRYPT={encrypt} SPINWIRE_LOG=info job a b"
        ));
        let has_narrowed = ended.stderr.contains("has stopped carrying long datagrams");
        assert!(ended.status == Some(0) && has_narrowed, "{}", ended.stderr);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_full_send_buffer_is_no_loss() {
    // Runs a command whose UDP sockets get the send buffer of most hosts. This one's may be larger.
    const WITH_SMALL_BUFFER: &str = "
import ctypes, os, socket, stat, subprocess, sys, time
child = subprocess.Popen(sys.argv[1:])
process, PIDFD_GETFD = os.pidfd_open(child.pid), 438
while child.poll() is None:
    for copy in [ctypes.CDLL(None).syscall(PIDFD_GETFD, process, fd, 0) for fd in range(64)]:
        if copy >= 0 and stat.S_ISSOCK(os.fstat(copy).st_mode):
            with socket.socket(fileno=copy) as own:
                if own.type == socket.SOCK_DGRAM and own.family != socket.AF_UNIX:
                    own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 212992)
        elif copy >= 0:
            os.close(copy)
    time.sleep(0.02)
sys.exit(child.returncode)";
    let report = report(&format!(
        "host a b; wire a b eth0 9000 10.1.0.1/24 10.1.0.2/24
         ip netns exec a tc qdisc add dev eth0 root tbf rate 1gbit burst 128k limit 64m
         echo '{WITH_SMALL_BUFFER}' >/run/small.py; S=\"python3 /run/small.py $S\"
         BENCH='bandwidth --size 1MiB --iters 1'; job a b"
    ));
    let [full, retransmits, probes] =
        ["send_queue_full", "retransmits", "probes"].map(|name| counter(&report, name));
    assert!(full > 0.0 && retransmits <= probes, "{report}");
}

#[test]
#[ignore = "needs namespaces"]
fn a_narrow_hop_that_reports_nothing_is_measured() {
    let ended = run("host a r s b; wire a r e1 9000 10.1.0.1/24 10.1.0.9/24
         wire r s e2 1400 10.2.0.1/24 10.2.0.2/24; wire s b e3 9000 10.3.0.9/24 10.3.0.1/24
         ip -n a route add default via 10.1.0.9; ip -n b route add default via 10.3.0.9
         ip -n r route add default via 10.2.0.2; ip -n s route add default via 10.2.0.1
         for name in r s; do
             ip netns exec $name sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
             ip netns exec $name nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }
                 add rule ip t c ip protocol icmp drop'
         done
         ip -n a route change default via 10.1.0.9 advmss 1300; ip -n b route change default via 10.3.0.9 advmss 1300
         BENCH='latency --size 64KiB --duration 2s'; SPINWIRE_LOG=debug job a b; [ $(counter r IpFragCreates) = 0 ]");
    let sizes = ended
        .stderr
        .split("carries datagrams of ")
        .skip(1)
        .map(|rest| rest.split(' ').next()?.parse::<u32>().ok());
    assert_eq!((ended.status, sizes.max().flatten()), (Some(0), Some(1372)), "{}", ended.stderr);
}

#[test]
#[ignore = "needs namespaces"]
fn a_firewall_is_reported_with_the_addresses_that_were_tried() {
    let ended = run(&format!(
        "{PAIR}; for name in a b; do ip netns exec $name nft 'add table inet t
            add chain inet t c {{ type filter hook input priority 0; }}; add rule inet t c meta l4proto udp drop'; done
         SPINWIRE_PEER_TIMEOUT=300ms job a b"
    ));
    let expected =
        ["was never reached", "UDP from 10.1.0.1 to 10.1.0.2:", "is a firewall in the way?"];
    assert!(expected.iter().all(|text| ended.stderr.contains(text)), "{}", ended.stderr);
}

#[test]
#[ignore = "needs namespaces"]
fn srun_and_torchrun_variables_are_enough_even_if_the_first_port_is_taken() {
    let srun = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=10.1.0.[1-2] SLURM_PROCID";
    let torchrun = "MASTER_ADDR=10.1.0.1 MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 RANK";
    for variables in [srun, torchrun] {
        let report = report(&format!(
            "{PAIR}; export HOME=/run
             SPINWIRE_RANK=0 SPINWIRE_SIZE=2 SPINWIRE_ROOT=10.1.0.1:29501 SPINWIRE_KEY=other ip netns exec a $S bench rate &
             until ip netns exec a ss -Hlnt | grep -q 29501; do sleep 0.02; done
             {variables}=1 ip netns exec b $S bench $BENCH &
             {variables}=0 ip netns exec a $S bench $BENCH --format json
             wait $!; [ $(stat -c %a /run/.config/spinwire/key) = 600 ]"
        ));
        assert!(report["fabric"] == "udp" && report["ranks"] == 2);
    }
}

#[track_caller]
fn output(script: &str) -> String {
    let ended = run(script);
    assert_eq!(ended.status, Some(0), "{}{}", ended.stdout, ended.stderr);
    ended.stdout
}

/// Linux reports changes of links once a second, and the first wire uses up that report. An IPv6
/// address is tentative for about as long.
#[test]
#[ignore = "needs namespaces"]
fn a_job_starts_on_an_interface_that_has_only_just_come_up() {
    for (a, b, root) in
        [("10.1.0.1/24", "10.1.0.2/24", "10.1.0.1"), ("fd00::1/64", "fd00::2/64", "[fd00::1]")]
    {
        let report = report(&format!(
            "host a b x y; wire x y first 1500 10.0.0.1/24 10.0.0.2/24
             ip -n a link add eth0 type veth peer name eth0 netns b
             ip -n a addr add {a} dev eth0; ip -n a link set eth0 up
             ip -n b addr add {b} dev eth0; ip -n b link set eth0 up
             ROOT={root}:7000; job a b"
        ));
        assert_eq!(report["fabric"], "udp");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_service_takes_clients_on_interfaces_that_appear_later_in_either_family() {
    roles::play();
    // The second opens UDP on loopback alone, for its job, before it serves.
    for start in ["", "T=\"$S run -n 2 -- env SPINWIRE_KEY=k $T\" SPINWIRE_FABRIC=udp"] {
        let stdout = output(&format!(
            "host a b c; export SPINWIRE_KEY=k
             {start} serve a 0.0.0.0:0; port=${{AT##*:}}
             wire a b eth0 1500 10.1.0.1/24 10.1.0.2/24; ip netns exec b $S ping 10.1.0.1:$port
             wire a c eth1 1500 fd00::1/64 fd00::2/64; ip netns exec c $S ping [fd00::1]:$port"
        ));
        assert_eq!(stdout.matches("answers on udp").count(), 2, "{stdout}");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_range_of_ports_takes_a_service_and_a_job_through_a_firewall() {
    roles::play();
    let stdout = output(&format!(
        "{PAIR}; export SPINWIRE_KEY=k SPINWIRE_PORTS=7400-7403
         for name in a b; do ip netns exec $name nft 'add table inet t
             add chain inet t c {{ type filter hook input priority 0; }}
             add rule inet t c udp dport != 7400-7403 drop
             add rule inet t c tcp flags syn / syn,ack tcp dport != 7400-7403 drop'; done
         serve a 10.1.0.1:0; ip netns exec b $S ping $AT
         export SLURM_JOB_ID=9 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=10.1.0.[1-2]
         SLURM_PROCID=1 ip netns exec b $S bench $BENCH &
         SLURM_PROCID=0 ip netns exec a $S bench $BENCH; wait $!; unset SLURM_STEP_NODELIST
         ROLE=endpoints ip netns exec b $T
         SPINWIRE_PORTS=7400 ROLE=endpoints ip netns exec b $T 2>&1 || true"
    ));
    let expected = [
        "answers on udp",
        "latency on udp",
        "at 10.1.0.2:740",
        "every port is taken in SPINWIRE_PORTS=7400-7400",
    ];
    assert!(expected.iter().all(|text| stdout.contains(text)), "{stdout}");
}

#[test]
#[ignore = "needs namespaces"]
fn loopback_works_with_either_family_alone_whatever_localhost_resolves_to() {
    roles::play();
    for (missing, left) in [("127.0.0.1/8", "[::1]"), ("::1/128", "127.0.0.1")] {
        let stdout = output(&format!(
            "host a; ip -n a addr del {missing} dev lo; export SPINWIRE_FABRIC=udp
             echo '{} localhost' >/run/hosts; mount --bind /run/hosts /etc/hosts
             ip netns exec a $S bench $BENCH
             ROOT=localhost:7000; job a a
             serve a localhost:0; ip netns exec a $S ping $AT; ip netns exec a $S ping {left}:${{AT##*:}}
             ip netns exec a $S ping localhost:1 2>&1 || true
             ROLE=endpoints ip netns exec a $T; AT={left}:0 ROLE=endpoints ip netns exec a $T",
            missing.split('/').next().unwrap()
        ));
        let count = |text: &str| stdout.matches(text).count();
        let counts =
            ["latency on udp", "answers on udp", "nothing listens", &format!("at {left}:")]
                .map(count);
        assert_eq!(counts, [1, 2, 1, 2], "{stdout}");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_service_at_localhost_answers_in_both_families() {
    roles::play();
    let stdout = output(
        "host a; serve a localhost:0
         for ip in 127.0.0.1 [::1] ip6-localhost; do ip netns exec a $S ping $ip:${AT##*:}; done",
    );
    assert_eq!(stdout.matches("answers on shm").count(), 3, "{stdout}");
}

#[test]
#[ignore = "needs namespaces"]
fn hosts_with_only_link_local_addresses_talk_by_scoped_ones() {
    roles::play();
    let stdout = output(
        "host a b; export SPINWIRE_KEY=k
         for name in a b; do ip netns exec $name sh -c 'echo 1 >/proc/sys/net/ipv6/conf/default/addr_gen_mode'; done
         wire a b enP1s0 1500 fe80::1/64 fe80::2/64
         ROLE=endpoints ip netns exec b $T; AT=[fe80::2%enP1s0]:0 ROLE=endpoints ip netns exec b $T
         serve a [fe80::1%enP1s0]:0; ip netns exec b $S ping $AT
         ROOT=[fe80::1%enP1s0]:7000; job a b",
    );
    let counts =
        ["at [fe80::2", "answers on udp", "\"validated\""].map(|it| stdout.matches(it).count());
    assert_eq!(counts, [2, 1, 1], "{stdout}");
}

#[test]
#[ignore = "needs namespaces"]
fn under_srun_task_0_may_be_on_any_host() {
    let tasks = |command| {
        format!(
            "{PAIR}; export SPINWIRE_KEY=k SLURM_JOB_ID=9 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=10.1.0.[1-2]
             task() {{ SLURMD_NODENAME=10.1.0.$2 SLURM_LOCALID=$3 SLURM_PROCID=$4 ip netns exec $1 $S {command}; }}
             task a 1 0 1 & task a 1 1 2 & task b 2 1 3 & task b 2 0 0; wait"
        )
    };
    assert_eq!(report(&tasks("bench $BENCH --format json"))["ranks"], 4);
    let pairs = report(&tasks("bench pairs --iters 20 --size 4k --format json"));
    assert_eq!(pairs["pairs"].as_array().unwrap().len(), 1, "{pairs}");
}

#[test]
#[ignore = "needs namespaces"]
fn under_torchrun_hosts_may_differ_in_their_restarts_and_their_name_for_the_first() {
    let report = report(&format!(
        "{PAIR}; export SPINWIRE_KEY=k MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1
         RANK=1 MASTER_ADDR=10.1.0.1 TORCHELASTIC_RESTART_COUNT=1 ip netns exec b $S bench $BENCH &
         RANK=0 MASTER_ADDR=localhost TORCHELASTIC_RESTART_COUNT=0 ip netns exec a $S bench $BENCH --format json"
    ));
    assert_eq!(report["ranks"], 2);
}

/// Both ranks are process 1, and neither has a number for the other.
#[test]
#[ignore = "needs namespaces"]
fn across_pid_namespaces_only_engine_buffers_take_one_copy() {
    for (buffers, is_direct) in [("heap", false), ("engine", true)] {
        let bench =
            format!("$S bench latency --size 1M --iters 200 --buffers {buffers} --validate");
        let report = report(&format!("$S run -n 2 -- unshare --pid --fork {bench} --format json"));
        assert_eq!(report["fabric"], "shm");
        assert_eq!(counter(&report, "single_copies") > 0.0, is_direct, "{report}");
        assert!(is_direct || counter(&report, "single_copy_fallbacks") >= 400.0, "{report}");
    }
}

/// Four hosts on a bridge, whose names would be markup. `drop HOST RULE` has one drop what comes in
/// by UDP, and `all ARGUMENT...` runs the command on each and exits as the first does.
const CLUSTER: &str = r#"
host switch a b c d; ip -n switch link add hub up type bridge; number=1
for name in a b c d; do
    ip link add eth0 netns $name type veth peer name to-$name netns switch
    ip -n switch link set to-$name up master hub; ip -n $name addr add 10.1.0.$((number++))/24 dev eth0; ip -n $name link set eth0 up
    until ip -n $name link show eth0 | grep -q 'state UP'; do sleep 0.02; done
done
drop() {
    ip netns exec $1 nft "add table inet t; add chain inet t c { type filter hook input priority 0; }
        add rule inet t c meta l4proto udp $2 drop"
}
all() {
    local rank=4
    for name in d c b a; do
        rank=$((rank - 1)); SPINWIRE_RANK=$rank SPINWIRE_SIZE=4 SPINWIRE_ROOT=$ROOT SPINWIRE_KEY=k ip netns exec $name \
            unshare --uts sh -c "python3 -c 'import socket; socket.sethostname(\"<b>$name\")'; [ $name != d ] || export ${ON_D:-X=1}; exec \"\$@\"" - $S "$@" &
    done
    wait $!
}
"#;

/// The status, the bad hosts with their faults, and the number of good pairs.
fn accept(faults: &str) -> (Option<i32>, Vec<String>, usize) {
    let ended =
        run(&format!("{CLUSTER}{faults}\nall bench pairs --iters 200 --size 4k --format json"));
    let report: Value = serde_json::from_str(&ended.stdout).expect(&ended.stderr);
    let named = |host: &Value| {
        format!("{} {}", host["host"].as_str().unwrap(), host["fault"].as_str().unwrap())
    };
    let good =
        report["pairs"].as_array().unwrap().iter().filter(|pair| pair["problems"][0].is_null());
    assert_eq!(report["fabric"], "udp");
    (
        ended.status,
        report["bad_hosts"].as_array().unwrap().iter().map(named).collect(),
        good.count(),
    )
}

#[test]
#[ignore = "needs namespaces"]
fn pairs_names_the_host_that_drops_some_and_the_one_that_drops_only_full_size_datagrams() {
    assert_eq!(accept(""), (Some(0), vec![], 6));
    let faults = "drop b 'numgen random mod 100 < 5'; drop d 'meta length 1490-1500'";
    assert_eq!(accept(faults), (Some(1), vec!["<b>b loss".into(), "<b>d full_size".into()], 1));
}

#[test]
#[ignore = "needs namespaces"]
fn pairs_goes_on_past_a_dead_host_even_the_first_and_past_ones_that_are_set_up_wrong() {
    let dead = "drop a ''; export SPINWIRE_PEER_TIMEOUT=700ms";
    assert_eq!(accept(dead), (Some(1), vec!["<b>a dead".into()], 3));
    assert_eq!(accept("ON_D=SPINWIRE_DEVICE=eth9"), (Some(1), vec!["<b>d unusable".into()], 3));
    let narrow = "ip -n c link set eth0 mtu 1400";
    assert_eq!(accept(narrow), (Some(1), vec!["<b>c full_size".into()], 3));
}

#[test]
#[ignore = "needs namespaces"]
fn pairs_keeps_to_a_threshold_and_its_page_keeps_host_names_as_text() {
    let ended = run(&format!(
        "{CLUSTER}all bench pairs --iters 20 --max-latency 1ns --html /run/page || cat /run/page"
    ));
    let (table, page) = ended.stdout.split_once("<!doctype").unwrap();
    assert!(
        table.contains("and should be at most 1 ns") && table.contains("Failed: 0 of 6"),
        "{table}"
    );
    assert!(page.contains("2: &#60;b&#62;c") && !page.contains("<b>"), "{page}");
}

#[test]
#[ignore = "needs namespaces"]
fn doctor_in_a_job_lists_the_host_that_differs_and_needs_no_fabric() {
    let ended = run(&format!("{CLUSTER}ip -n c link set eth0 mtu 1400; drop b ''; all doctor"));
    let expected =
        "of the job's 4\n  interface MTU: 1500, but\n    1400 on <b>c (rank 2, 10.1.0.3)\n";
    assert!(
        ended.stdout.ends_with(expected) && ended.stdout.matches("Fabrics").count() == 1,
        "{}{}",
        ended.stdout,
        ended.stderr
    );
}
