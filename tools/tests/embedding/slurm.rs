//! The job that validates a cluster, with a stand-in for `srun`.

use crate::{assert_has, succeed};

/// Starts what follows its options on two hosts.
const SRUN: &str = r#"#!/bin/bash
while [[ $1 == -* || $1 == [0-9] ]]; do shift; done
export SLURM_STEP_ID=$((RANDOM % 1000)) SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST='10.1.0.[1-2]'
SLURM_PROCID=1 ip netns exec b "$@" &
SLURM_PROCID=0 "$@" && wait $!
"#;

#[test]
#[ignore = "needs MPI; slow"]
fn the_job_for_slurm_passes_between_two_hosts_and_fails_without_its_fabric() {
    let ended = succeed(&format!(
        r#"mkdir bin; cat >bin/srun <<'END'
{SRUN}END
        chmod +x bin/srun; ln -s "$(command -v mpicc.openmpi)" bin/mpicc; PATH=$PWD/bin:$PATH
        export SLURM_JOB_NUM_NODES=2 RUNS=1 MPIRUN='mpirun.openmpi --allow-run-as-root --oversubscribe -n 2'
        unshare --map-root-user --net --mount bash -ec 'mount -t tmpfs none /run; ip netns add b
            ip link add e0 type veth peer name e0 netns b; ip link set lo up; ip -n b link set lo up
            ip addr add 10.1.0.1/24 dev e0; ip link set e0 up; ip -n b addr add 10.1.0.2/24 dev e0; ip -n b link set e0 up
            until ip link show e0 | grep -q state.UP && ip -n b link show e0 | grep -q state.UP; do sleep 0.02; done
            SLURM_JOB_ID=1 FABRIC=udp bash "$PREFIX/share/spinwire/validate.sbatch" || {{ tail */*.txt; exit 1; }}
            SLURM_JOB_ID=2 bash "$PREFIX/share/spinwire/validate.sbatch" || echo "status $?"'"#
    ));
    let (passed, failed) = ended.stdout.split_once("allreduce, 8 bytes, in ns").unwrap();
    assert_has(passed, &["Passed: 1 of 1", "passed  loss", "latency, 8 bytes, in ns"]);
    assert_has(failed, &["FAILED  pairs", "it cannot use verbs", "status 1"]);
}
