//! The command, unchanged, under MPI's launchers.

#[path = "support/roles.rs"]
mod roles;
mod support;

use support::{Ended, run};

const LAUNCHERS: [&str; 3] = [
    "mpiexec.hydra",
    "mpiexec.hydra -pmi-port",
    "mpirun.openmpi --allow-run-as-root --oversubscribe",
];

/// In a network namespace of its own, since launchers listen on every interface. `PMI_PORT` has
/// the host's name, which must lead to loopback there.
fn launch(line: &str) -> Ended {
    run(&format!(
        "unshare --map-root-user --net --mount --uts bash -c 'hostname localhost; ip link set lo up; eval \"$0\"' '{line}'"
    ))
}

#[test]
#[ignore = "needs MPI"]
fn a_benchmark_joins_the_job_that_started_it() {
    for (launcher, ranks) in
        LAUNCHERS.into_iter().flat_map(|launcher| [(launcher, 2), (launcher, 6)])
    {
        let ended = launch(&format!(
            "{launcher} -n {ranks} $S bench latency --validate --iters 20 --size 1:64k"
        ));
        let title = format!("latency on shm, {ranks} ranks, validated");
        assert!(
            ended.status == Some(0) && ended.stdout.starts_with(&title),
            "{launcher}: {}",
            ended.stderr
        );
        assert_eq!(ended.stdout.matches("latency on").count(), 1);
    }
}

#[test]
#[ignore = "needs MPI"]
fn processes_on_two_hosts_find_process_0_by_the_addresses_that_it_posts() {
    let hosts = "mount -t tmpfs none /run; ip netns add b; ip link add e0 type veth peer name e0 netns b
        ip addr add 10.1.0.1/24 dev e0; ip link set e0 up; ip -n b addr add 10.1.0.2/24 dev e0; ip -n b link set e0 up
        until ip link show e0 | grep -q state.UP && ip -n b link show e0 | grep -q state.UP; do sleep 0.02; done";
    let bench = "$S bench latency --size 8 --iters 20 --validate";
    let ended =
        launch(&format!("{hosts}; mpiexec.hydra -n 1 {bench} : -n 1 ip netns exec b {bench}"));
    assert!(ended.stdout.starts_with("latency on udp, 2 ranks"), "{}", ended.stderr);
}

#[test]
#[ignore = "needs MPI; slow"]
fn a_rank_that_never_arrives_is_reported() {
    for launcher in LAUNCHERS {
        for (job, missing) in [
            ("-n 2 $S bench latency : -n 1 sleep 6", 2),
            ("-n 1 sleep 6 : -n 1 $S bench latency", 0),
        ] {
            let ended = launch(&format!("SPINWIRE_JOIN_TIMEOUT=3s {launcher} {job}"));
            let expected = match launcher.contains("hydra") {
                true => "a process did not arrive within 3s at PMI's barrier".into(),
                false => format!("process {missing} did not arrive within 3s"),
            };
            assert!(
                ended.status != Some(0) && ended.stderr.contains(&expected),
                "{launcher}: {}",
                ended.stderr
            );
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_launcher_that_a_rank_starts_makes_a_new_job_and_a_plain_child_is_told_what_it_has_inherited() {
    roles::play();
    let [hydra, hydra_by_port, open_mpi] = LAUNCHERS;
    for (outer, inner, expected) in [
        ("$S run -n 2 --", "mpiexec.hydra -n 3", "3 ranks"),
        ("$S run -n 1 --", &format!("{open_mpi} -n 3"), "3 ranks"),
        (&format!("{hydra} -n 2"), "mpiexec.hydra -n 2", "2 ranks"),
        (&format!("{hydra} -n 2"), &format!("{hydra_by_port} -n 3"), "3 ranks"),
        (&format!("{hydra} -n 2"), "", "PMI_FD: is inherited from a parent"),
        (&format!("{hydra} -n 2"), "exec {PMI_FD}>&-;", "PMI_FD: is inherited from a parent"),
        (&format!("{hydra} -n 1 $S run -n 2 --"), "", "SPINWIRE_RANK: is inherited from a parent"),
        (&format!("{hydra_by_port} -n 2"), "", "PMI_PORT: is inherited from a parent"),
        (&format!("{open_mpi} -n 2"), "", "PMIX_NAMESPACE: is inherited from a parent"),
    ] {
        let child = format!("{inner} $S bench barrier --iters 5");
        let ended =
            launch(&format!("{}ROLE=parent CHILD=\"{child}\" {outer} $T", roles::definition()));
        assert!(
            ended.stdout.contains(expected),
            "{outer}, {inner}: {}{}",
            ended.stdout,
            ended.stderr
        );
    }
}
