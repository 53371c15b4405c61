//! `spinwire bench` on shared memory.

mod support;

use support::{column, counter, report, run};

#[test]
fn the_json_has_every_field_that_scripts_rely_on() {
    for (test, messages) in [("latency", 2.0), ("rate", 64.0), ("bandwidth", 64.0)] {
        let report =
            report(&format!("$S bench {test} --size 0:16KiB --iters 20 --warmup 0 --validate"));
        assert_eq!((&report["schema"], &report["test"]), (&1.into(), &test.into()));
        assert_eq!((&report["fabric"], &report["ranks"]), (&"shm".into(), &2.into()));
        assert_eq!(report["validated"], true);
        assert_eq!(column(&report, "size")[..4], [0, 1, 2, 4]);
        assert_eq!(column(&report, "iters"), [20; 16]);
        for row in report["results"].as_array().unwrap() {
            let value = |field: &str| row[field].as_f64().unwrap();
            assert!(["p50_ns", "p99_ns", "p999_ns", "max_ns"].map(value).is_sorted());
            let timed = if test == "latency" { 1.0 } else { messages };
            assert!((value("msgs_per_s") * value("mean_ns") / 1e9 / timed - 1.0).abs() < 1e-6);
            assert!((value("mb_per_s") - value("msgs_per_s") * value("size") / 1e6).abs() < 1e-3);
        }
        assert!(counter(&report, "messages_sent") >= 16.0 * 20.0 * messages);
        assert_eq!(
            ["datagrams_sent", "doorbells", "retransmits"].map(|name| counter(&report, name)),
            [0.0; 3]
        );
    }
}

#[test]
fn every_collective_is_validated_in_every_form() {
    let tests = "barrier broadcast reduce allreduce gather gatherv scatter scatterv allgather allgatherv \
                 alltoall alltoallv reduce-scatter reduce-scatterv scan exclusive-scan";
    let ways =
        ["--ranks 2", "--ranks 3 --form prepared", "--ranks 5 --form non-blocking --fabric udp"];
    for (test, way) in tests.split_whitespace().flat_map(|test| ways.map(|way| (test, way))) {
        let report = report(&format!("$S bench {test} {way} --size 0:256KiB --iters 2 --validate"));
        assert_eq!((&report["test"], &report["validated"]), (&test.into(), &true.into()));
        assert_eq!(report["fabric"], if way.contains("udp") { "udp" } else { "shm" });
        let sizes = column(&report, "size");
        match test {
            "barrier" => assert_eq!(sizes, [0]),
            _ if test.contains("reduce") || test.contains("scan") => {
                assert_eq!(sizes[..3], [0, 8, 16])
            }
            _ => assert_eq!((sizes.len(), sizes[1]), (20, 1)),
        }
        assert_eq!(column(&report, "iters"), vec![2; sizes.len()]);
        assert!(counter(&report, "collectives") > 0.0);
    }
    assert_eq!(report("$S bench Reduce_Scatter --size 8 --duration 5ms")["test"], "reduce-scatter");
}

#[test]
fn calls_are_validated_in_a_closed_and_an_open_loop() {
    for way in ["", "--rate 20k", "--ranks 5 --fabric udp", "--rate 1e9 --fabric udp"] {
        let report = report(&format!("$S bench rpc {way} --size 0:256KiB --iters 5 --validate"));
        assert_eq!(report["fabric"], if way.contains("udp") { "udp" } else { "shm" });
        assert_eq!(column(&report, "iters"), [5; 20]);
        assert!(counter(&report, "calls_served") >= 100.0);
    }
    assert_eq!(run("$S bench bandwidth --rate 5").status, Some(2));
    assert_eq!(run("$S bench rpc --rate 0").status, Some(2));
}

#[test]
fn an_open_loop_counts_the_time_that_a_call_was_overdue() {
    // All are due at once, so the last has waited for the whole run, and the mean for a good part.
    let late = report("$S bench rpc --rate 10000M --iters 5000");
    let value = |field: &str| late["results"][0][field].as_f64().unwrap();
    assert!(value("mean_ns") > 20.0 * 1e9 / value("msgs_per_s"), "{late}");
    let paced = report("$S bench rpc --rate 1_000/s --iters 30");
    assert!(paced["rate"] == 1000.0 && paced["results"][0]["msgs_per_s"].as_f64() <= Some(1000.1));
}

#[test]
fn an_open_loop_counts_every_call_that_fell_due() {
    // No host makes so many calls in that time, so most are overdue when it ends.
    let report = report("$S bench rpc --rate 1000M --duration 5us");
    assert_eq!(column(&report, "iters"), [5000]);
}

#[test]
fn every_way_to_run_a_pair_delivers_the_right_bytes() {
    for fabric in ["shm", "udp"] {
        for way in [
            "latency --touch",
            "latency --rate 50k",
            "latency --bulk 1M --touch",
            "latency --bulk 8",
            "bandwidth --window 3 --touch",
            "bibandwidth --window 5 --batch",
            "bibandwidth --window 2 --touch",
            "overlap --ranks 5",
            "incast --window 2 --ranks 3",
            "rpc --touch --repeat 2",
            "alltoall --touch --form prepared",
        ] {
            let report = report(&format!(
                "$S bench {way} --fabric {fabric} --size 8,100,200KiB --iters 6 --validate"
            ));
            assert_eq!(
                (column(&report, "size"), column(&report, "iters")),
                (vec![8, 100, 200 << 10], vec![6; 3])
            );
            assert_eq!(report["touched"], way.contains("--touch"));
            let row = &report["results"][2];
            assert!(
                ["min_ns", "mean_ns", "max_ns"].map(|name| row[name].as_f64().unwrap()).is_sorted(),
                "{row}"
            );
            assert_eq!(
                row["overlap"].as_f64().is_some_and(|it| (0.0..=1.0).contains(&it)),
                way.contains("overlap")
            );
            assert_eq!(row["bulk_mb_per_s"].as_f64() > Some(0.0), way.contains("--bulk"));
        }
    }
    let both = report("$S bench bibandwidth --window 5 --size 8 --iters 6");
    let value = |field: &str| both["results"][0][field].as_f64().unwrap();
    assert!((value("msgs_per_s") * value("mean_ns") / 1e9 - 10.0).abs() < 1e-6, "{both}");
}

#[test]
fn an_option_that_does_not_apply_draws_one_warning() {
    for (line, option) in [
        ("latency --size 8 --form prepared", "--form"),
        ("latency --size 8 --window 4", "--window"),
        ("allreduce --size 8 --buffers engine", "--buffers"),
        ("barrier --size 4KiB", "--size"),
        ("handoff --touch", "--touch"),
    ] {
        let ended = run(&format!("$S bench {line} --iters 3"));
        assert_eq!((ended.status, ended.stderr.lines().count()), (Some(0), 1), "{}", ended.stderr);
        assert!(
            ended.stderr.contains(&format!("warning: {option} does not apply")),
            "{}",
            ended.stderr
        );
    }
}

#[test]
fn raw_datagrams_are_validated_and_one_that_cannot_fit_is_explained() {
    let report =
        report("$S bench datagram --ranks 5 --fabric udp --size 0:8k --iters 20 --validate");
    assert_eq!((&report["fabric"], column(&report, "iters")), (&"udp".into(), vec![20; 15]));
    assert!(run("$S bench datagram --fabric udp --size 1M").stderr.contains("bytes that fit"));
    assert_eq!(run("$S bench datagram --fabric xdp").status, Some(2));
}

#[test]
fn a_limit_on_the_size_of_files_is_kept_to_or_named() {
    let bench = "$S bench latency --size 1M --iters 3 --buffers engine --validate";
    let ended = run(&format!("ulimit -f 100; {bench}"));
    assert!(
        ended.status == Some(0) && ended.stderr.contains("using ordinary memory"),
        "{}",
        ended.stderr
    );
    assert!(run(&format!("ulimit -f 10; {bench}")).stderr.contains("more than `ulimit -f` allows"));
}

#[test]
fn hand_off_needs_both_cores_in_one_process() {
    for line in ["$S bench handoff --ranks 3", "$S run -n 2 --cores 2 -- $S bench handoff"] {
        let report = report(&format!("{line} --iters 50 --validate"));
        assert_eq!((column(&report, "size"), column(&report, "iters")), (vec![8], vec![50]));
    }
    let ended = run("$S run -n 2 -- $S bench handoff");
    assert!(ended.stderr.contains("ranks 0 and 1 are not in one process"), "{}", ended.stderr);
}

#[test]
fn the_table_has_a_line_for_each_size() {
    let ended = run("$S bench Latency --size 512:2k --duration 5ms");
    let lines: Vec<_> = ended.stdout.lines().map(str::trim).collect();
    assert_eq!((ended.status, ended.stderr.as_str()), (Some(0), ""));
    assert_eq!(lines[0], "latency on shm, 2 ranks; times are for half a round trip");
    assert!(lines[2].starts_with("512 B") && lines[4].starts_with("2 KiB"));
}

#[test]
fn inside_a_job_it_is_one_of_the_ranks() {
    for (job, ranks) in [("-n 1 --cores 2", 2), ("-n 3 --cores 3", 9)] {
        let report = report(&format!(
            "$S run {job} -- $S bench rate --iters 20 --validate --buffers engine"
        ));
        assert_eq!(report["ranks"], ranks);
    }
}

#[test]
fn ranks_that_share_one_cpu_take_turns() {
    let first_cpu = "$(grep -oP 'Cpus_allowed_list:\\s*\\K[0-9]+' /proc/self/status)";
    let line = format!(
        "taskset -c {first_cpu} $S bench latency --ranks 8 --size 8 --iters 5000 --validate"
    );
    assert_eq!(column(&report(&line), "iters"), [5000]);
}

#[test]
fn injected_faults_are_announced_once_and_survived() {
    let faults = "SPINWIRE_FAULTS=loss=5%,duplicate=5%,reorder=10%,seed=7";
    let bench = "$S bench bandwidth --fabric udp --size 1:64KiB --iters 3 --validate --format json";
    let ended = run(&format!("{faults} $S run -n 1 --cores 2 -- {bench}"));
    assert_eq!(
        (ended.status, ended.stderr.matches("SPINWIRE_FAULTS is set").count()),
        (Some(0), 1)
    );
    let report = serde_json::from_str(&ended.stdout).unwrap();
    for name in ["faults_injected", "retransmits", "duplicates", "out_of_order"] {
        assert!(counter(&report, name) > 0.0, "{report}");
    }
}

#[test]
fn ranks_with_no_fabric_in_common_say_what_each_offers() {
    let ended = run(
        "$S run -n 2 -- bash -c 'fabrics=(shm udp); exec $S bench latency --fabric ${fabrics[SPINWIRE_RANK]}'",
    );
    let offers =
        ["rank 0 offers shm", "rank 1 offers udp", "on rank 1, SPINWIRE_FABRIC leaves it out"];
    assert!(
        ended.status == Some(1) && offers.iter().all(|text| ended.stderr.contains(text)),
        "{}",
        ended.stderr
    );
}

#[test]
fn ranks_with_different_arguments_say_so() {
    let ended = run("$S run -n 2 -- sh -c '$S bench latency --size 1$SPINWIRE_RANK'");
    assert!(
        ended.status == Some(1) && ended.stderr.contains("differ in their test, --size"),
        "{}",
        ended.stderr
    );
}

#[test]
fn a_wrong_call_or_setting_has_status_2_and_is_reported_once() {
    for (line, cause) in [
        ("$S bench speed", "latency, rate, bandwidth"),
        ("$S bench latency --size 4x", "is not a whole size"),
        ("$S bench latency --duration 5", "with a unit"),
        ("$S bench latency --iters 5 --duration 5s", "cannot be used with"),
        ("$S bench latency --ranks 1", "needs at least 2"),
        ("$S bench latency --fabric tcp", "--fabric: \"tcp\" is not a fabric; choose from shm"),
        ("SPINWIRE_DEVICE=l0 $S bench latency", "names nothing that is here (did you mean lo?)"),
        ("SPINWIRE_PEER_TIMEOUT=soon $S bench latency", "SPINWIRE_PEER_TIMEOUT: \"soon\""),
        ("SPINWIRE_RANK=0 SPINWIRE_SIZE=1 $S bench latency", "needs at least 2 ranks"),
    ] {
        let ended = run(line);
        assert!(
            ended.status == Some(2) && ended.stderr.matches(cause).count() == 1,
            "{line}: {}",
            ended.stderr
        );
    }
}

#[test]
#[ignore = "needs strace, two CPUs"]
fn strace_shows_no_system_call_for_a_message() {
    // A core that has waited long offers its CPU, and how often depends on what else is running.
    let ended = run("strace -f -c $S bench latency --size 8 --iters 500000");
    let total = ended.stderr.lines().last().unwrap().split_whitespace().nth(3).unwrap();
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    assert!(total.parse::<u32>().unwrap() < 20_000, "for 2,100,000 messages:\n{}", ended.stderr);
}
