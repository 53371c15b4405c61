//! The libfabric provider: through libfabric's API, and under MPI.

use std::sync::LazyLock;

use crate::support::Ended;
use crate::{assert_has, succeed};

const LOSSY: &str = "SPINWIRE_FABRIC=udp SPINWIRE_FAULTS=loss=2%";
const SCENES: &str = "offers\naddresses\ntagged\ninjects\nprobes\nmulti_receive\nlevels\nformats\nrma\natomics\nthreads\n";

/// Runs lines in a folder that has the provider's tests, and an MPI program with an installation for it.
fn with_programs(script: &str) -> Ended {
    static BUILT: LazyLock<()> = LazyLock::new(|| {
        succeed(
            r#"mkdir "$KEPT/ofi"; cd "$KEPT/ofi"
            "$ROOT/scripts/install" --prefix . --from "$BUILT" --mpicc mpicc.openmpi
            cc -g -O2 -Wall -Wextra -Werror "$ROOT/engine/ofi/tests/provider.c" -lfabric -pthread -o provider
            mpicc.openmpi $STRICT "$ROOT/engine/ofi/tests/ring.c" -o ring"#,
        );
    });
    *BUILT;
    succeed(&format!(
        r#"cd "$KEPT/ofi"; export OMPI_ALLOW_RUN_AS_ROOT{{,_CONFIRM}}=1 SPINWIRE_MPI_HOST_BUFFERS=true
        # Launchers listen on every interface.
        apart() {{ unshare --map-root-user --net bash -c 'ip link set lo up; timeout 60 env "$@"' - "$@"; }}
        {script}"#
    ))
}

fn assert_passes_with(libraries: &str, major: u8) {
    let ended = with_programs(&format!(
        r#"export FI_PROVIDER_PATH=$PWD/lib/libfabric LD_LIBRARY_PATH={libraries}
        apart ./provider
        apart {LOSSY} SPINWIRE_PEER_TIMEOUT=2s ./provider"#
    ));
    assert_eq!(ended.stdout, format!("death\n{SCENES}libfabric {major}\n").repeat(2));
}

#[test]
#[ignore = "needs MPI"]
fn every_capability_works_with_libfabric_1() {
    assert_passes_with("", 1);
}

#[test]
#[ignore = "needs MPI, libfabric 2"]
fn every_capability_works_with_libfabric_2() {
    assert_passes_with("$TEST_CACHE/libfabric2/lib", 2);
}

#[test]
#[ignore = "needs MPI"]
fn an_mpi_program_runs_on_it_and_is_told_so() {
    for settings in ["", LOSSY] {
        let ended = with_programs(&format!(
            "apart {settings} bin/spinwire mpi -- mpirun.openmpi --oversubscribe -n 3 ./ring 20"
        ));
        assert_eq!(ended.stdout, "20 rounds among 3 ranks\n");
        let said = "the provider was used by 3 processes, and the layer was used by 3 processes";
        assert_has(&ended.stderr, &[said]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn an_mpi_that_has_not_named_it_does_not_use_it() {
    let ended = with_programs(
        "apart FI_PROVIDER_PATH=$PWD/lib/libfabric FI_SPINWIRE_ANNOUNCE=1 OMPI_MCA_mtl=ofi \
           mpirun.openmpi --oversubscribe -n 2 ./ring 1",
    );
    assert!(
        ended.stdout.contains("1 rounds") && !ended.stderr.contains("in use"),
        "{}",
        ended.stderr
    );
}

#[test]
#[ignore = "needs MPI, the model NIC"]
fn an_mpi_program_finishes_while_a_port_dies() {
    let ended = with_programs(
        r#"apart MODEL_NIC_CARDS='dies=2000;' SPINWIRE_FABRIC=verbs "$ROOT/scripts/model-nic" \
           bin/spinwire mpi --no-layer -- mpirun.openmpi --oversubscribe -n 2 ./ring 300"#,
    );
    assert_eq!(ended.stdout, "300 rounds among 2 ranks\n");
    assert_has(&ended.stderr, &["does not answer", "model1:1"]);
}

#[test]
#[ignore = "needs MPI, QEMU; slow"]
fn an_mpi_program_runs_between_two_guests() {
    let ended = with_programs(
        r#""$ROOT/scripts/softroce" --hosts 2 --mtu 1500 -- "$ROOT/engine/ofi/tests/two-guests""#,
    );
    assert_has(&ended.stdout, &["10 rounds among 2 ranks"]);
    assert_has(&[ended.stdout, ended.stderr].concat(), &["the provider was used by 2 processes"]);
}

#[test]
#[ignore = "needs MPI, conda, root; slow"]
fn other_projects_tests_pass() {
    let mut suites = std::process::Command::new(format!("{}/scripts/mpi-suites", crate::ROOT));
    with_programs("");
    assert!(suites.arg(format!("{}/ofi", crate::KEPT)).status().unwrap().success());
}
