//! No layer of the engine imports from one above it.

use std::path::{Path, PathBuf};

/// From the bottom up. Modules of one layer may use each other.
const LAYERS: &[&[&str]] = &[
    &["config", "counters", "error", "names", "sys", "time", "wire"],
    &["memory", "reduction", "topology"],
    &["transport"],
    &["transfer"],
    &["protocol"],
    &["progress"],
    &["bootstrap"],
    &["api"],
];

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|modules| modules.contains(&module))
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries
        .filter(|path| path.file_stem().unwrap() != "tests")
        .flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] })
        .collect()
}

/// The lines of the file at `path`, within `src`, that reach above their layer. A name that `lib.rs`
/// re-exports counts as the top layer's, and so does a way to it through `super`.
fn upward(path: &Path, source: &str) -> Vec<String> {
    let module = path.with_extension("");
    let parts: Vec<_> = module.iter().map(|part| part.to_str().unwrap()).collect();
    let own = layer(parts[0]).unwrap_or_else(|| panic!("{} is in no layer", parts[0]));
    let root = "super::".repeat(parts.len() - usize::from(module.ends_with("mod")));
    let is_above = |rest: &str| {
        let name = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
        layer(name).unwrap_or(LAYERS.len() - 1) > own
    };
    source
        .lines()
        .take_while(|line| *line != "mod tests {")
        .filter(|line| !line.trim_start().starts_with("//"))
        .filter(|line| ["crate::", &root].iter().any(|root| line.split(root).skip(1).any(is_above)))
        .map(|line| format!("{}: {}", path.display(), line.trim()))
        .collect()
}

#[test]
fn no_layer_imports_from_one_above_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files: Vec<_> =
        sources(&src).into_iter().filter(|path| !path.ends_with("lib.rs")).collect();
    assert!(files.len() > 100);
    let check = |path: &PathBuf| {
        upward(path.strip_prefix(&src).unwrap(), &std::fs::read_to_string(path).unwrap())
    };
    assert_eq!(files.iter().flat_map(check).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_way_up_is_noticed() {
    let noticed = |line| upward(Path::new("transfer/send.rs"), line).len();
    for line in [
        "use crate::protocol::rpc;",
        "use crate::{api, wire};",
        "let core: crate::Core;",
        "use super::super::progress;",
    ] {
        assert_eq!(noticed(line), 1, "{line}");
    }
    assert_eq!(noticed("use crate::transport::Peers;\nuse super::credit;"), 0);
}
