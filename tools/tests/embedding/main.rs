//! What is installed, used as a new user would: from empty folders outside the checkout.

#[path = "../support/mod.rs"]
mod support;

mod c;
mod mpi;
mod packages;
mod pages;
mod provider;
mod python;
mod slurm;

use std::path::Path;
use std::sync::LazyLock;

use support::{Ended, SPINWIRE};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// It outlasts the tests, so that a guest can run what they have built.
const KEPT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/embedding");

/// Runs lines of bash in an empty folder, until one fails. `$PREFIX` is an installation, `$ROOT`
/// the checkout, and `$STRICT` the flags that C must pass.
fn attempt(script: &str) -> Ended {
    static INSTALLED: LazyLock<()> = LazyLock::new(|| {
        let ended = in_empty_folder(
            r#"rm -rf "$KEPT"; "$ROOT/scripts/install" --prefix="$PREFIX" --from "$BUILT" --no-mpi"#,
        );
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    });
    *INSTALLED;
    in_empty_folder(script)
}

fn in_empty_folder(script: &str) -> Ended {
    let (folder, _alone) = (tempfile::tempdir().unwrap(), support::alone());
    let script = format!(
        r#"set -euo pipefail; export PREFIX=$KEPT/prefix
        export PATH=$PREFIX/bin:$PATH PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig
        {script}"#
    );
    // Some build the engine, in the time that other tests leave them.
    let mut shell = support::shell_within("15m", &script);
    shell.current_dir(&folder).envs([("ROOT", ROOT), ("KEPT", KEPT)]);
    shell.env("BUILT", Path::new(SPINWIRE).parent().unwrap()).env_remove("LD_LIBRARY_PATH");
    shell.env("STRICT", "-g -O2 -Wall -Wextra -Wpedantic -Wconversion -Werror");
    support::finish(shell.spawn().unwrap())
}

/// Like [`attempt`], for lines that must all succeed.
#[track_caller]
fn succeed(script: &str) -> Ended {
    let ended = attempt(script);
    assert_eq!(ended.status, Some(0), "{}{}", ended.stdout, ended.stderr);
    ended
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}
