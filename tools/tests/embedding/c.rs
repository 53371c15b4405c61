//! The C library, and its examples.

use crate::{assert_has, pages, succeed};

const VALGRIND: &str = "valgrind -q --fair-sched=yes --leak-check=full --error-exitcode=9";

#[test]
#[ignore = "needs C tools"]
fn the_tests_in_c_pass_also_with_loss_and_under_valgrind() {
    let ended = succeed(&format!(
        r#"cc -std=c11 $STRICT "$ROOT"/engine/capi/tests/api/*.c $(pkg-config --cflags --libs spinwire) -o "$KEPT/api"
        # Here no other program has claimed a CPU.
        apart() {{ unshare --map-root-user --net sh -ec 'ip link set lo up; exec "$@"' sh "$@"; }}
        apart "$KEPT/api"
        SPINWIRE_FABRIC=udp SPINWIRE_FAULTS=loss=2% apart "$KEPT/api"
        apart {VALGRIND} "$KEPT/api""#
    ));
    assert_eq!(ended.stdout.matches("tests have passed").count(), 3);
}

#[test]
#[ignore = "needs C tools"]
fn the_static_library_needs_no_shared_one_and_allocates_nothing() {
    let ended = succeed(
        r#"cc -std=c11 $STRICT "$ROOT"/engine/capi/tests/{api/harness,allocations}.c \
            $(pkg-config --cflags --libs spinwire-static)
        ./a.out; ldd a.out"#,
    );
    assert!(ended.stdout.starts_with("1 tests have passed") && !ended.stdout.contains("spinwire"));
}

#[test]
#[ignore = "needs C tools"]
fn the_header_declares_exactly_what_the_library_exports() {
    let ended = succeed(
        r#"nm -D --defined-only "$PREFIX/lib/libspinwire.so" | cut -d' ' -f3 | sort >exported
        grep -v '^ *//' "$PREFIX/include/spinwire.h" | grep -o 'spinwire_[a-z_]*(' | tr -d '(' | sort >declared
        diff exported declared; cat declared"#,
    );
    assert_has(&ended.stdout, &["spinwire_open\n"]);
}

#[test]
#[ignore = "needs C tools"]
fn the_page_on_c_can_be_followed_and_its_programs_are_clean() {
    let ended = succeed(&format!(
        r#"{}
        cc -std=c99 $STRICT -fsyntax-only $(pkg-config --cflags spinwire) ring.c
        c++ -std=c++17 $STRICT -fsyntax-only $(pkg-config --cflags spinwire) primes.cpp
        spinwire run -n 2 -- {VALGRIND} ./ring

        sed -i s/spinwire::spinwire/spinwire::static/ CMakeLists.txt; cmake --build build
        {VALGRIND} build/primes serve 127.0.0.1:0 >address & service=$!
        trap 'kill $service 2>/dev/null || true' EXIT
        until grep -q serving address; do kill -0 $service; sleep 0.1; done
        build/primes ask "$(cut -d' ' -f3 address)" 30 999999999 $(seq 100 250)
        kill $service; wait $service"#,
        pages::as_script("c.md")
    ));
    assert_has(
        &ended.stdout,
        &[
            "rank 0 heard hello from rank 2; 15 bytes in all",
            "primes below 1000000: 78498",
            "rank 1 heard hello from rank 0; 10 bytes in all",
            "primes below 30: 10\nprimes below 999999999: the call failed, and may have run",
            "primes below 250: 53",
        ],
    );
}

#[test]
#[ignore = "needs C tools, QEMU"]
fn every_kind_of_memory_works_from_c_on_verbs() {
    let ended = succeed(
        r#"cc "$ROOT"/engine/capi/tests/api/*.c $(pkg-config --cflags --libs spinwire) -o "$KEPT/api-on-verbs"
        cd "$KEPT"; "$ROOT/scripts/softroce" -- 'SPINWIRE_FABRIC=verbs ./api-on-verbs memory'"#,
    );
    assert_has(&ended.stdout, &["1 tests have passed"]);
}
