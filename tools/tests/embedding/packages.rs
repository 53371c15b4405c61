//! Cargo's packages, and `scripts/install`.

use crate::{assert_has, attempt, pages, succeed};

/// Keeps these builds short. They share one folder, are not optimised, have the checkout's versions
/// of other crates, and leave out the features whose build scripts are slow.
const QUICK: &str = r#"
export CARGO_TARGET_DIR=$KEPT-target CARGO_PROFILE_RELEASE_{OPT_LEVEL=0,LTO=off,CODEGEN_UNITS=16}
cargo() {
  case $1 in
  add | install) command cargo "$@" --no-default-features ;;
  new) command cargo "$@"; cp "$ROOT/Cargo.lock" "$2"; ln -s "$CARGO_TARGET_DIR" "$2/target" ;;
  *) command cargo "$@" ;;
  esac
}
mkdir -p "$CARGO_TARGET_DIR"
"#;

#[test]
#[ignore = "needs C tools, spare CPU time"]
fn the_guide_can_be_followed_from_a_git_url() {
    // A fixed place and date spare cargo a second copy of the same files.
    let ended = succeed(&format!(
        r#"{QUICK}
        export CARGO_INSTALL_ROOT=$PWD/own PATH=$PWD/own/bin:$PATH REPOSITORY=file://$KEPT/repository
        export GIT_{{AUTHOR,COMMITTER}}_{{NAME=test,EMAIL=test@localhost,DATE=2000-01-01T00:00Z}}
        git init -q "$KEPT/repository"
        git -C "$KEPT/repository" --work-tree "$ROOT" add -A
        git -C "$KEPT/repository" commit -q --no-gpg-sign -m all
        {}
        command -v spinwire"#,
        pages::as_script("guide.md")
    ));
    assert_has(
        &ended.stdout,
        &[
            "latency on shm",
            "rank 0 heard [3.0, 3.0] from 3",
            "the mean is 10.0584 degrees",
            "pi is about 3.14159265",
            "HELLO",
            "own/bin/spinwire",
        ],
    );
}

#[test]
#[ignore = "needs C tools, spare CPU time"]
fn the_packages_hold_all_that_they_need() {
    let ended = succeed(&format!(
        r#"{QUICK}
        rm -rf "$CARGO_TARGET_DIR/package"
        (cd "$ROOT"; cargo package --locked --allow-dirty --no-verify --package=spinwire{{,-bench,-capi,-cli}})
        for package in "$CARGO_TARGET_DIR"/package/*.crate; do tar xf "$package"; done
        for folder in spinwire*; do mv "$folder" "${{folder%-*}}"; done
        ls spinwire{{,-bench,-capi,-cli}}/{{LICENSE-MIT,README.md}} spinwire-capi/{{include/spinwire.h,mpi/layer.h}}
        mkdir .cargo
        echo 'patch.crates-io = {{ spinwire.path = "spinwire", spinwire-bench.path = "spinwire-bench" }}' >.cargo/config.toml

        (cd spinwire-cli; cargo update --workspace; cargo install --locked --path . --root ../own)
        own/bin/spinwire bench barrier --iters 10
        (cd spinwire-capi; cargo build --release --no-default-features)
        cargo new user; cd user
        cargo add spinwire --path ../spinwire
        cp ../spinwire/examples/ring.rs src/main.rs
        cargo run --release"#
    ));
    assert_has(&ended.stdout, &["barrier on shm", "rank 0 got 5 bytes from rank 0"]);
}

#[test]
#[ignore = "needs C tools"]
fn an_installation_has_pages_and_completions_and_can_be_staged_and_moved() {
    let ended = succeed(
        r#"DESTDIR=stage "$ROOT/scripts/install" --prefix /opt/spinwire/ --from "$BUILT" --no-mpi
        mv stage/opt/spinwire moved
        PKG_CONFIG_PATH=$PWD/moved/lib/pkgconfig
        cc moved/share/spinwire/examples/ring.c $(pkg-config --cflags --libs spinwire); ldd a.out; ./a.out
        MANWIDTH=200 man --warnings -M moved/share/man spinwire spinwire-bench
        source moved/share/bash-completion/completions/spinwire
        COMP_WORDS=(spinwire bench --val) COMP_CWORD=2; _spinwire spinwire --val bench; echo "word $COMPREPLY"
        ls moved/share/{zsh/site-functions/_spinwire,fish/vendor_completions.d/spinwire.fish,doc/spinwire/docs/guide.md}"#,
    );
    let parts = ["/moved/lib/", "rank 0 heard", "SPINWIRE_CONFIG", "--iters", "word --validate"];
    assert_has(&ended.stdout, &parts);
    assert!(!ended.stderr.contains("troff"), "{}", ended.stderr);
}

#[test]
#[ignore = "needs C tools"]
fn a_wrong_call_of_the_installer_is_named() {
    for (arguments, status, reason) in [
        ("", 2, "--prefix is needed"),
        ("--prefix", 2, "--prefix needs a value"),
        ("--prefx here", 2, "there is no option --prefx"),
        ("--prefix here --mpicc nonesuch", 2, "there is no program nonesuch"),
        ("--prefix /dev/null/here", 1, "cannot write to /dev/null/here"),
        ("--prefix here --from .", 1, "has no spinwire"),
        (r#"--prefix here --from "$BUILT" --mpicc cc"#, 1, "cannot build that"),
    ] {
        let ended = attempt(&format!(r#""$ROOT/scripts/install" {arguments}"#));
        assert_eq!(ended.status, Some(status), "{}", ended.stderr);
        assert_has(&ended.stderr, &[reason]);
    }
}
