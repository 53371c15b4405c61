//! The command on a real verbs device. `scripts/test` runs these in Soft-RoCE guests: the
//! `one_guest` tests in one, and the `two_guests` tests in each of two at once.

mod support;

use support::{column, counter, report, run};

mod one_guest {
    use super::*;

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn a_ping_pong_sends_at_most_1_1_datagrams_a_message() {
        // A guest that its host keeps waiting sends probes and acknowledgements too.
        let is_lean = |_| {
            let report = report("$S bench latency --fabric verbs --size 8 --iters 5000");
            let ratio = counter(&report, "datagrams_sent") / counter(&report, "messages_sent");
            println!("datagrams a message: {ratio:.3}");
            report["fabric"] == "verbs" && (0.99..=1.1).contains(&ratio)
        };
        assert!((0..3).any(is_lean));
    }

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn a_batch_scope_rings_at_most_one_doorbell_in_8_messages() {
        let report = report("$S bench rate --fabric verbs --iters 250 --batch --validate");
        let ratio = counter(&report, "messages_sent") / counter(&report, "doorbells");
        println!("messages a doorbell: {ratio:.1}");
        assert!(report["fabric"] == "verbs" && (8.0..=65.0).contains(&ratio), "{report}");
    }

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn two_cores_of_one_process_have_their_own_queue_pairs() {
        let bench = "$S bench latency --fabric verbs --size 1:256KiB --iters 5 --validate";
        let ended = run(&format!("SPINWIRE_LOG=info $S run -n 1 --cores 2 -- {bench}"));
        assert!(
            ended.status == Some(0) && ended.stdout.starts_with("latency on verbs"),
            "{}",
            ended.stderr
        );
        let numbers: Vec<_> =
            ended.stderr.split("queue pair ").skip(1).map(|rest| rest.split(' ').next()).collect();
        assert!(numbers.len() == 2 && numbers[0] != numbers[1], "{}", ended.stderr);
    }

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn a_kernel_that_does_not_copy_on_fork_gets_only_engine_buffers_registered() {
        let line = |buffers| {
            format!(
                "$S bench bandwidth --fabric verbs --size 128k --iters 1 --warmup 0 --validate \
                 --buffers {buffers}"
            )
        };
        let registers = |report: serde_json::Value| counter(&report, "registration_misses") > 0.0;
        assert!(registers(report(&line("heap"))));
        let old_kernel = support::with_fork_status("-DFORK_STATUS=0");
        for (buffers, expected) in [("heap", false), ("engine", true)] {
            let line = format!("cd $SCRATCH; {old_kernel} {}", line(buffers));
            assert_eq!(registers(report(&line)), expected, "{buffers}");
        }
    }

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn the_raw_endpoint_is_benchmarked() {
        assert_eq!(
            report("$S bench datagram --size 0:1k --iters 10 --validate")["fabric"],
            "verbs"
        );
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn neighbours_prefer_shared_memory() {
        assert_eq!(report("$S bench latency --size 8 --iters 5")["fabric"], "shm");
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn a_device_is_chosen_by_any_of_its_names_or_ruled_out_with_a_reason() {
        let bench = "$S bench latency --fabric verbs --size 8 --iters 5";
        for name in ["rxe0", "RXE0:1", "mlx5_0, eth0", "^mlx5_0"] {
            assert_eq!(report(&format!("SPINWIRE_DEVICE='{name}' {bench}"))["fabric"], "verbs");
        }
        for (setting, cause) in [
            ("DEVICE=rxe0:2", "names nothing that is here (did you mean rxe0:1?)"),
            ("DEVICE=^rxe0", "rxe0:1 is left out by SPINWIRE_DEVICE"),
            ("GID=10.9.9.9", "rxe0:1 has no GID that fits SPINWIRE_GID"),
            ("PARTITION_KEY=0x8001", "rxe0:1 is not in the partition"),
        ] {
            let stderr = run(&format!("SPINWIRE_{setting} {bench}")).stderr;
            assert!(stderr.contains(cause), "{stderr}");
        }
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn steering_settings_and_injected_faults_work_on_verbs() {
        let settings = "SPINWIRE_GID=10.99.0.1 SPINWIRE_PARTITION_KEY=0x7fff SPINWIRE_SERVICE_LEVEL=3 \
                        SPINWIRE_TRAFFIC_CLASS=104 SPINWIRE_MTU=1k SPINWIRE_FAULTS=loss=5%,reorder=5%";
        let report = report(&format!(
            "{settings} $S bench latency --fabric verbs --size 64k --iters 10 --validate"
        ));
        assert!(
            counter(&report, "datagrams_sent") > 20.0 * 64.0
                && counter(&report, "retransmits") > 0.0
        );
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn a_port_that_is_down_is_passed_over_and_explained() {
        let dead =
            "ip link add dead type veth peer name end && rdma link add aaa0 type rxe netdev dead";
        assert_eq!(run(dead).status, Some(0));
        let (doctor, bench) =
            (report("$S doctor"), report("$S bench latency --fabric ^shm --size 8 --iters 5"));
        assert_eq!(run("rdma link delete aaa0 && ip link delete dead").status, Some(0));
        assert_eq!(
            (&doctor["cores"][0]["device"], &bench["fabric"]),
            (&"rxe0".into(), &"verbs".into())
        );
        assert_eq!(doctor["problems"][0]["problem"], "aaa0:1 is down", "{doctor}");
        assert!(doctor["ports"].to_string().contains("10.99.0.1 (RoCE v2 IPv4)"), "{doctor}");
    }

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn a_device_that_is_removed_is_named_as_the_cause() {
        let ended = run("ip link add doomed type veth peer name end && ip addr add 10.98.0.1/24 dev doomed &&
            ip link set end up && ip link set doomed up && rdma link add zzz0 type rxe netdev doomed
            SPINWIRE_PEER_TIMEOUT=2s $S bench latency --device zzz0 --fabric verbs --size 8 --duration 200s &
            until (($(cat /sys/class/infiniband/zzz0/ports/1/hw_counters/sent_pkts) > 200)); do sleep 0.1; done
            ip link delete doomed & wait %1; status=$?; wait; exit $status");
        let is_named = ended.stderr.contains("this host's device has failed or gone");
        assert!(
            ended.status == Some(1) && is_named && ended.stderr.lines().count() < 20,
            "{}",
            ended.stderr
        );
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn falling_back_to_udp_is_announced_with_its_reason() {
        let script = "fabrics=(^shm udp); exec $S bench latency --size 8 --iters 5 --fabric ${fabrics[SPINWIRE_RANK]}";
        let ended = run(&format!("$S run -n 2 -- bash -c '{script}'"));
        let warning = "rank 0 uses UDP to rank 1, although this host has an active RDMA port: on rank 1, SPINWIRE_FABRIC leaves it out";
        assert!(
            ended.stdout.starts_with("latency on udp") && ended.stderr.contains(warning),
            "{}",
            ended.stderr
        );
        assert_eq!(ended.stderr.lines().count(), 1);
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn pools_take_huge_pages_where_there_are_any() {
        let pages = "/sys/kernel/mm/hugepages/hugepages-2048kB";
        let ended = run(&format!(
            "echo 32 >{pages}/nr_hugepages; $S bench latency --fabric verbs --size 64k --duration 3s --validate >&2 &
             while kill -0 $! 2>/dev/null; do cat {pages}/free_hugepages; sleep 0.3; done
             wait $! && cat {pages}/free_hugepages && echo 0 >{pages}/nr_hugepages"
        ));
        let free: Vec<u32> = ended.stdout.lines().map(|line| line.parse().unwrap()).collect();
        assert!(
            ended.status == Some(0) && free.iter().min() < Some(&32) && free.last() == Some(&32),
            "{free:?}"
        );
    }

    #[test]
    #[ignore = "needs Soft-RoCE; slow"]
    fn an_unprivileged_user_sends_64_mib_within_8_mib_of_locked_memory() {
        // The copy is for a checkout that only its owner may enter.
        let user = "mount -t tmpfs none /mnt; cp $S /mnt; cd /; chmod 666 /dev/infiniband/*; ulimit -l 8192; \
                    SPINWIRE_REGISTRATION_LIMIT=1G SPINWIRE_REGISTRATION_SUMMARY=yes \
                    setpriv --reuid 65534 --regid 65534 --clear-groups env";
        // The shorter one is within the limit, but not beside the queues, so the kernel refuses it.
        // Rank 0 tries to register its two buffers, and then again for each of its two sends. The second of
        // those tries RDMA first, if the connection that the first has asked for is there by then.
        for (size, rc, counts) in [("64 MiB", 32, 4..=5), ("7 MiB", 32, 4..=5), ("7 MiB", 0, 4..=4)]
        {
            let ended = run(&format!(
                "{user} SPINWIRE_RC_QUEUE_PAIRS={rc} /mnt/spinwire bench latency --fabric verbs --size '{size}' --buffers engine --iters 1 --warmup 0 --validate"
            ));
            assert!(ended.status == Some(0) && ended.stdout.contains(size), "{}", ended.stderr);
            let all_failed = |tries| {
                ended.stderr.contains(&format!(
                    "rank 0: registrations: hits 0, misses {tries}, failures {tries}, evictions 0, bytes pinned 0"
                ))
            };
            assert!(counts.into_iter().any(all_failed), "{}", ended.stderr);
        }
    }

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn the_usual_hard_memlock_limit_is_enough_and_a_lower_one_is_explained() {
        let limited = |kib| {
            format!(
                "ulimit -l {kib}; ulimit -Sl 64; setpriv --bounding-set -ipc_lock $S run -n 1 --cores 4 -- \
                 $S bench latency --fabric verbs --size 64KiB --iters 5 --validate"
            )
        };
        assert_eq!(report(&limited(8192))["ranks"], 4);
        let stderr = run(&limited(64)).stderr;
        assert!(
            stderr.contains("`ulimit -l` is 64 KiB and this process needs at least"),
            "{stderr}"
        );
    }
}

mod two_guests {
    use super::*;

    const JOB: &str = "SPINWIRE_RANK=$((HOST - 1)) SPINWIRE_SIZE=2 SPINWIRE_KEY=test";

    fn is_first_guest() -> bool {
        std::env::var("HOST").unwrap() == "1"
    }

    #[test]
    #[ignore = "needs two guests; slow"]
    fn a_cluster_is_accepted_on_verbs_without_being_told_to() {
        let job = |port, line| {
            run(&format!(
                "{JOB} SPINWIRE_ROOT=10.99.0.1:{port} SPINWIRE_PEER_TIMEOUT=10s $S {line}"
            ))
        };
        let doctor = job(7010, "doctor");
        let pairs = job(7011, "bench pairs --iters 3 --size 4k --max-loss 100%");
        assert_eq!((doctor.status, pairs.status), (Some(0), Some(0)), "{}", pairs.stderr);
        let alike = ["Gb/sec", "of the job's 2\n  none"];
        let measured =
            ["pairs on verbs, 2 hosts", " 1024 ", "Measured on rxe0:1.", "Passed: 1 of 1"];
        for (text, parts) in [(doctor.stdout, &alike[..]), (pairs.stdout, &measured)] {
            assert!(parts.iter().all(|part| text.contains(part) == is_first_guest()), "{text}");
        }
    }

    #[test]
    #[ignore = "needs two guests"]
    fn every_size_is_validated_under_2_percent_loss() {
        for (port, bench, sizes, is_long) in [
            (7001, "latency --size 1:256KiB --iters 15", 19, false),
            (7002, "bandwidth --size 1:16KiB --iters 1", 15, false),
            (7012, "bandwidth --size 72KiB --iters 1 --warmup 1", 1, true),
            (7004, "allreduce --size 8:512KiB --iters 5", 17, true),
            (7006, "rate --size 8 --iters 200", 1, false),
            (7007, "barrier --iters 400", 1, false),
            (7008, "rpc --size 8:256KiB --iters 5", 16, true),
            (7013, "put --size 1:256KiB --iters 4", 19, true),
            (7014, "get --size 1:256KiB --iters 4", 19, true),
            (7015, "atomic --iters 200", 1, false),
        ] {
            let line = format!(
                "tc qdisc replace dev eth0 root netem loss 2% && \
                 {JOB} SPINWIRE_ROOT=10.99.0.1:{port} $S bench {bench} --validate"
            );
            if is_first_guest() {
                let report = report(&line);
                println!("{bench}: {}", report["counters"]);
                assert!(report["fabric"] == "verbs" && report["validated"] == true);
                assert_eq!(column(&report, "size").len(), sizes);
                assert!(counter(&report, if is_long { "rdma_bytes" } else { "retransmits" }) > 0.0);
            } else {
                let ended = run(&line);
                assert_eq!(
                    (ended.status, ended.stdout.as_str()),
                    (Some(0), ""),
                    "{}",
                    ended.stderr
                );
            }
        }
    }

    #[test]
    #[ignore = "needs two guests; slow"]
    fn a_port_that_goes_down_and_up_costs_no_message() {
        let sent = "$(</sys/class/net/eth0/statistics/tx_packets)";
        let flap = format!(
            "before={sent}; until (({sent} > before + 300)); do sleep 0.1; done
             ip link set eth0 down; sleep 1; ip link set eth0 up"
        );
        let ended = run(&format!(
            "{JOB} SPINWIRE_ROOT=10.99.0.1:7005 $S bench latency --size 4k --duration 5s --validate &
             {}; wait $!",
            if is_first_guest() { ":" } else { &flap }
        ));
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
        assert!(is_first_guest() || ended.stderr.contains("port error"), "{}", ended.stderr);
    }

    #[test]
    #[ignore = "needs two guests"]
    fn collectives_move_to_udp_while_roce_is_cut_and_then_come_back() {
        let logged =
            |text| format!("until grep -q '{text}' $log || ! kill -0 $!; do sleep 0.1; done");
        let sent = "$(</sys/class/net/eth0/statistics/tx_packets)";
        let cut = format!(
            "before={sent}; until (({sent} > before + 300)); do sleep 0.1; done
             tc qdisc add dev eth0 clsact
             tc filter add dev eth0 ingress protocol ip u32 match ip dport 4791 0xffff action drop
             {}; sleep 1; tc qdisc del dev eth0 clsact",
            logged("moves to a spare")
        );
        let ended = run(&format!(
            "log=$SCRATCH/cut.$HOST; SPINWIRE_LOG=info {JOB} SPINWIRE_ROOT=10.99.0.1:7016 \
             $S bench allreduce --size 256KiB --duration 8s --validate 2>$log &
             {}; wait $!; status=$?; cat $log >&2; exit $status",
            if is_first_guest() { ":" } else { &cut }
        ));
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
        let last_move = ended.stderr.lines().rfind(|line| line.contains("the link"));
        assert!(ended.stderr.contains("moves to a spare (UDP from"), "{}", ended.stderr);
        assert!(
            last_move.unwrap().contains("back on a better path (from rxe0:1"),
            "{}",
            ended.stderr
        );
    }

    #[test]
    #[ignore = "needs two guests"]
    fn killing_a_peer_is_reported_with_its_host_and_both_ends() {
        let bench = format!(
            "{JOB} SPINWIRE_ROOT=10.99.0.1:7003 SPINWIRE_PEER_TIMEOUT=3s $S bench latency --size 8 --duration 200s"
        );
        if is_first_guest() {
            let ended = run(&bench);
            let expected = "spinwire: rank 1 on host2 is lost: no answer for 3s (from rxe0:1, \
                            GID 10.99.0.1, MTU 1024 to rxe0:1, GID 10.99.0.2, MTU 1024; no other path answers either)\n";
            assert_eq!((ended.status, ended.stderr.as_str()), (Some(1), expected));
        } else {
            let sent = "$(</sys/class/net/eth0/statistics/tx_packets)";
            let ended = run(&format!(
                "before={sent}; {bench} & until (({sent} > before + 500)); do sleep 0.1; done; kill -9 $!; wait $!"
            ));
            assert_eq!(ended.status, Some(137));
        }
    }
}
