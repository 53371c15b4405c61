//! `libspinwire_mpi`, under Open MPI and MPICH.

use std::sync::LazyLock;

use crate::support::Ended;
use crate::{assert_has, attempt, succeed};

const MPIS: [&str; 2] = ["openmpi", "mpich"];
const PRELOAD: &str = "env LD_PRELOAD=$PWD/lib/libspinwire_mpi.so";

/// Runs what follows an MPI's launcher, in a folder with what has been built for that MPI. It has a
/// network namespace of its own, since launchers listen on every interface.
fn launch(mpi: &str, job: &str) -> Ended {
    static BUILT: LazyLock<()> = LazyLock::new(|| {
        succeed(
            r#"from=$ROOT/engine/capi
            for mpi in openmpi mpich; do
              mkdir "$KEPT/$mpi"; cd "$KEPT/$mpi"
              "$ROOT/scripts/install" --prefix . --from "$BUILT" --mpicc mpicc.$mpi
              mpicc.$mpi -std=c11 $STRICT -fsyntax-only -Iinclude "$from"/mpi/*.c
              mpicc.$mpi -std=c11 $STRICT -c "$from/tests/mpi/program.c"
              mpicc.$mpi program.o -lm -o program
              mpicc.$mpi program.o -lm -Llib -Wl,-rpath,"$PWD/lib" -lspinwire_mpi -o linked
              mpicc.$mpi -std=c11 $STRICT -O1 "$from/tests/mpi/collectives.c" -o collectives
              for mock in liar gpu_aware; do
                mpicc.$mpi $STRICT -shared -fPIC "$from/tests/mpi/$mock.c" -o $mock.so
              done
              for binding in HEADER MODULE F08; do
                mpif90.$mpi -w -DBINDING_$binding "$from/tests/mpi/program.F90" -o $binding
              done
            done"#,
        );
    });
    *BUILT;
    let launcher = match mpi {
        "mpich" => "mpiexec.hydra",
        _ => "mpirun.openmpi --allow-run-as-root --oversubscribe",
    };
    attempt(&format!(
        r#"cd "$KEPT/{mpi}"; export SPINWIRE_MPI_SUMMARY=true
        # This host may have a GPU.
        export SPINWIRE_MPI_HOST_BUFFERS=true
        unshare --map-root-user --net bash -c 'ip link set lo up; timeout 60 {launcher} {job}'"#
    ))
}

/// The program says what the layer should have taken.
#[track_caller]
fn assert_takes_what_it_should(ended: &Ended) {
    assert!(ended.status == Some(0) && ended.stdout.contains("took"), "{}", ended.stderr);
    assert_has(&ended.stderr, &ended.stdout.lines().collect::<Vec<_>>());
}

#[test]
#[ignore = "needs MPI"]
fn types_layouts_communicators_and_threads_give_what_mpi_gives() {
    for mpi in MPIS {
        for start in [
            format!("-n 4 {PRELOAD} ./program"),
            // Ranks that differ in a setting still do the same.
            "-n 1 env SPINWIRE_MPI_CHECK=true ./linked all : -n 3 ./linked".into(),
        ] {
            assert_takes_what_it_should(&launch(mpi, &format!("{start} all")));
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn every_collective_in_every_form_gives_what_mpi_gives() {
    let lossy = "SPINWIRE_FABRIC=udp SPINWIRE_FAULTS=loss=2%";
    // MPICH's own collectives crawl with more ranks than CPUs.
    for (mpi, ranks, settings, scene) in [
        ("openmpi", 4, "", "single"),
        ("openmpi", 3, lossy, "threads"),
        ("mpich", 2, "", "threads"),
    ] {
        let ended = launch(mpi, &format!("-n {ranks} {PRELOAD} {settings} ./collectives {scene}"));
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
        // All but the barriers and allreduces, of which it makes other numbers.
        let all_taken = format!("took {0} of {0} calls", 8 * ranks);
        let expected = 24 + usize::from(scene == "single");
        assert_eq!(ended.stderr.matches(&all_taken).count(), expected, "{}", ended.stderr);
        assert_has(&ended.stderr, &["% of the run"]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn ranks_whose_counts_are_far_apart_get_an_error_and_do_not_wait() {
    let long = ["alltoall 1 40000", "alltoall 35000 40000"].map(String::from);
    let short = ["reduce", "gather", "scatter", "allgather", "alltoall"]
        .map(|call| format!("{call} 1 10000"));
    for call in short.iter().chain(&long) {
        let ended = launch("mpich", &format!("-n 2 {PRELOAD} ./program far-apart {call}"));
        assert!(ended.status != Some(0) && ended.stderr.contains("disagree"), "{}", ended.stderr);
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_long_alltoall_is_left_to_mpi_on_shared_memory_alone() {
    for mpi in MPIS {
        for (fabric, said) in
            [("shm", "MPI kept 2 since it is as fast at their size"), ("udp", "took 4 of 4 calls")]
        {
            let settings = format!("SPINWIRE_MPI_SUMMARY=true SPINWIRE_FABRIC={fabric}");
            let ended = launch(mpi, &format!("-n 2 {PRELOAD} {settings} ./program long-alltoalls"));
            assert_eq!(ended.status, Some(0), "{}", ended.stderr);
            assert_has(&ended.stderr, &[said]);
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn every_constructors_communicator_is_taken_and_no_sessions() {
    for mpi in MPIS {
        assert_takes_what_it_should(&launch(mpi, &format!("-n 4 {PRELOAD} ./program lineage")));
    }
}

#[test]
#[ignore = "needs MPI"]
fn if_one_rank_may_have_gpu_buffers_only_barriers_are_taken() {
    for mpi in MPIS {
        let gpu = format!("{PRELOAD}:$PWD/gpu_aware.so SPINWIRE_MPI_HOST_BUFFERS=");
        let ended =
            launch(mpi, &format!("-n 1 {PRELOAD} ./program gpu : -n 1 {gpu} ./program gpu"));
        assert_takes_what_it_should(&ended);
        let said = "rank 1: MPI keeps all but barriers: MPIX_Query_cuda_support shows";
        assert_has(&ended.stderr, &[said]);
        let ended = launch(mpi, &format!("-n 2 {gpu}true ./program traffic"));
        assert_takes_what_it_should(&ended);
    }
}

#[test]
#[ignore = "needs MPI"]
fn calls_that_would_go_over_udp_are_left_to_mpi_unless_that_is_asked_for() {
    for mpi in MPIS {
        let with = |setting: &str| {
            let remote =
                format!("{PRELOAD} SPINWIRE_FABRIC=^shm,verbs {setting} ./program two-hosts");
            launch(mpi, &format!("-n 2 {PRELOAD} ./program two-hosts : -n 1 {remote}"))
        };
        let ended = with("");
        assert_takes_what_it_should(&ended);
        assert_eq!(ended.stderr.matches("MPI keeps collectives between hosts").count(), 1);
        for setting in ["SPINWIRE_MPI_ANY_FABRIC=true", "SPINWIRE_FABRIC=udp"] {
            let taken = ["MPI_Allreduce: took 5 of 5", "MPI_Barrier: took 3 of 163"];
            assert_has(&with(setting).stderr, &taken);
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn pending_messages_of_mpis_go_on_also_over_udp_with_loss() {
    let lossy = "SPINWIRE_FABRIC=udp SPINWIRE_FAULTS=loss=5%,duplicate=1%,reorder=5%";
    for mpi in MPIS {
        for (ranks, settings, scene) in [
            (2, "", "traffic"),
            (2, "SPINWIRE_IDLE=sleep", "traffic"),
            (3, lossy, "traffic"),
            (4, lossy, "all"),
        ] {
            let ended = launch(mpi, &format!("-n {ranks} {PRELOAD} {settings} ./program {scene}"));
            assert_takes_what_it_should(&ended);
            assert_eq!(ended.stderr.contains("injecting"), settings == lossy);
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn what_stops_one_rank_leaves_every_call_to_mpi_and_is_said_once() {
    for mpi in MPIS {
        for (odd, reason) in [
            ("SPINWIRE_IDLE=nap", "\"nap\" is not a policy"),
            ("SPINWIRE_DEVICE=nonesuch0", "names nothing that is here"),
            ("SPINWIRE_FABRIC=udp SPINWIRE_FAULTS=loss=100%", "rank"),
        ] {
            let start = format!("{PRELOAD} SPINWIRE_PEER_TIMEOUT=300ms");
            let job =
                format!("-n 1 {start} ./program multiple : -n 1 {start} {odd} ./program multiple");
            let ended = launch(mpi, &job);
            assert_eq!(ended.status, Some(0), "{}", ended.stderr);
            let said: Vec<_> =
                ended.stderr.lines().filter(|line| line.contains("MPI keeps all")).collect();
            assert!(said.len() == 1 && said[0].contains(reason), "{}", ended.stderr);
            assert_has(
                &ended.stderr,
                &["MPI_Barrier: took 0 of 4 calls", "kept 4 since spinwire had not"],
            );
        }
        let job = format!("-n 2 {PRELOAD} SPINWIRE_MPI_SERIALIZED=true ./program multiple");
        assert_takes_what_it_should(&launch(mpi, &job));
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_without_the_layer_ends_the_job_with_the_reason() {
    for mpi in MPIS {
        let job = format!(
            "-n 1 {PRELOAD} SPINWIRE_JOIN_TIMEOUT=300ms ./program all : -n 1 ./program all"
        );
        let ended = launch(mpi, &job);
        assert!(![Some(0), Some(124)].contains(&ended.status));
        assert_has(&ended.stderr, &["not every rank has started libspinwire_mpi"]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_result_that_differs_from_mpis_or_a_mismatch_reaches_the_error_handler() {
    for mpi in MPIS {
        let lied_to = |check| {
            launch(
                mpi,
                &format!("-n 2 {PRELOAD}:$PWD/liar.so SPINWIRE_MPI_CHECK={check} ./program errors"),
            )
        };
        assert_eq!(lied_to(false).stdout.matches("failed: 0 0 0").count(), 2);
        let ended = lied_to(true);
        assert_eq!(ended.stdout.matches("failed: 1 1 1").count(), 2);
        let found = ["number 0 of 1 differs", "is 1, and MPI's 1.0000000000000002", "byte 5 of 8"];
        assert_has(&ended.stderr, &found);

        let ended = launch(mpi, &format!("-n 2 {PRELOAD} ./program mismatch"));
        assert_eq!(ended.stdout.matches("failed: 1 1 1").count(), 2);
        assert_has(&ended.stderr, &["rank 1 called allreduce(2 i32, BitXor)"]);
        let ended = launch(mpi, &format!("-n 2 {PRELOAD} ./program own-root"));
        assert!(ended.status != Some(0) && ended.stderr.contains("disagree"), "{}", ended.stderr);
        let ended = launch(mpi, &format!("-n 2 {PRELOAD} ./program bad-root"));
        assert_eq!(ended.stdout.matches("failed: 1\n").count(), 2, "{}", ended.stderr);
    }
}

#[test]
#[ignore = "needs MPI"]
fn neither_a_reduction_nor_its_check_trips_the_programs_traps() {
    for mpi in MPIS {
        let job = format!("-n 2 {PRELOAD} SPINWIRE_MPI_CHECK=true ./program traps");
        assert_takes_what_it_should(&launch(mpi, &job));
    }
}

#[test]
#[ignore = "needs MPI"]
fn every_fortran_binding_is_taken() {
    for (mpi, binding) in
        MPIS.into_iter().flat_map(|mpi| ["HEADER", "MODULE", "F08"].map(|it| (mpi, it)))
    {
        let ended = launch(mpi, &format!("-n 2 {PRELOAD} ./{binding}"));
        assert_eq!((ended.status, &*ended.stdout), (Some(0), "3 1\n"), "{}", ended.stderr);
        assert_eq!(ended.stderr.matches("took 2 of 2 calls").count(), 3, "{mpi} {binding}");
    }
}
