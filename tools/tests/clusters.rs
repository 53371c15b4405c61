//! The command, unchanged, under MPI's launchers.

mod support;

use support::{Ended, run};

const LAUNCHERS: [&str; 2] =
    ["mpiexec.hydra", "mpirun.openmpi --allow-run-as-root --oversubscribe"];

/// In a network namespace of its own, since launchers listen on every interface.
fn launch(line: &str) -> Ended {
    run(&format!("unshare --map-root-user --net bash -c 'ip link set lo up; eval \"$0\"' '{line}'"))
}

#[test]
#[ignore = "needs mpiexec.hydra and mpirun.openmpi"]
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
#[ignore = "needs mpiexec.hydra and mpirun.openmpi"]
fn a_rank_that_never_arrives_is_named() {
    for launcher in LAUNCHERS {
        for (job, missing) in [
            ("-n 2 $S bench latency : -n 1 sleep 6", 2),
            ("-n 1 sleep 6 : -n 1 $S bench latency", 0),
        ] {
            let ended = launch(&format!("SPINWIRE_JOIN_TIMEOUT=3s {launcher} {job}"));
            let expected = format!("process {missing} did not arrive within 3s");
            assert!(
                ended.status != Some(0) && ended.stderr.contains(&expected),
                "{launcher}: {}",
                ended.stderr
            );
        }
    }
}
