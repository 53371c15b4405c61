//! The Python package: its own tests, and its wheel.

use crate::{assert_has, succeed};

fn pytest(environment: &str, arguments: &str) {
    let ended = succeed(&format!(
        r#"export PYTHONPATH=$PWD PYTHONDONTWRITEBYTECODE=1
        (cd "$ROOT"; source scripts/testing; stage_python "$BUILT" "$PYTHONPATH")
        "$TEST_CACHE/{environment}/bin/python" -m pytest -q -p no:cacheprovider "$ROOT"/engine/python/tests/{arguments}"#
    ));
    assert_has(&ended.stdout, &[" passed"]);
}

#[test]
#[ignore = "needs Python"]
fn the_package_passes_its_tests() {
    pytest("python", "test_{groups,services}.py");
}

#[test]
#[ignore = "needs torch, namespaces; slow"]
fn the_backend_for_torch_passes_its_tests() {
    pytest("torch", "test_torch.py");
}

#[test]
#[ignore = "needs Python, namespaces; slow"]
fn the_wheel_works_without_the_systems_libraries() {
    let ended = succeed(
        r#"python3 -m venv own; source own/bin/activate
        pip install -q maturin patchelf
        (cd "$ROOT"; source scripts/setup; prepare_build
         maturin build --release -m engine/python/Cargo.toml -o "$VIRTUAL_ENV" >&2)
        pip install -q numpy own/spinwire-*-abi3-*.whl
        sed -n '/^```python/,/^```$/{/^```/!p}' "$ROOT/README.md" >example.py
        unshare --map-root-user --mount bash -ec '
          for name in $(ldconfig -p | grep -oE "/.*/lib(ibverbs|hwloc).*"); do mount --bind /dev/null "$name"; done
          spinwire run -n 2 -- python example.py
          spinwire bench latency --size 8 --iters 100'"#,
    );
    assert_has(&ended.stdout, &["rank 1 has [3. 3. 3. 3.]", "latency on shm"]);
}

#[test]
#[ignore = "needs Python"]
fn the_examples_in_the_manual_run() {
    let ended = succeed(
        r#"(here=$PWD; cd "$ROOT"; source scripts/testing; stage_python "$BUILT" "$here")
        awk '/^```/ { file = /python/ ? "example" ++count ".py" : ""; next } file { print >file }' \
          "$ROOT/README.md" "$ROOT/docs/python.md"
        for number in 1 2 3; do spinwire run -n 2 -- "$TEST_CACHE/python/bin/python" example$number.py; done"#,
    );
    assert_has(&ended.stdout, &["rank 1 has [3. 3. 3. 3.]", "rank 0 heard from 1", "HELLO"]);
}
