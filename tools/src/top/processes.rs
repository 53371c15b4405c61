//! The processes that `top` looks at.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use spinwire::monitor::Monitor;

use crate::Failure;

/// Its name and its parent.
fn read(process: u32) -> Option<(String, u32)> {
    let stat =
        String::from_utf8_lossy(&std::fs::read(format!("/proc/{process}/stat")).ok()?).into_owned();
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    Some((name.into(), rest.split_whitespace().nth(1)?.parse().ok()?))
}

pub fn name(process: u32) -> String {
    read(process).map(|(name, _)| name).unwrap_or_default()
}

/// The cores of `root` and of all that it has started, or else of all this user's processes.
pub fn monitor(root: Option<u32>) -> Result<Monitor, Failure> {
    let mut monitor = match root {
        Some(root) if read(root).is_none() => {
            return Err(Failure::Failed(format!("there is no process {root}")));
        }
        Some(root) => Monitor::of_process(root).map_err(|error| {
            Failure::Failed(format!(
                "{error}; top is for the same user, and for programs without setuid or capabilities"
            ))
        })?,
        None => Monitor::default(),
    };
    let (user, mut children) =
        (rustix::process::geteuid().as_raw(), BTreeMap::<u32, Vec<(u32, bool)>>::new());
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(process) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        let is_own = entry.metadata().is_ok_and(|found| found.uid() == user);
        children
            .entry(read(process).map_or(0, |(_, parent)| parent))
            .or_default()
            .push((process, is_own));
    }
    let mut parents = vec![root.unwrap_or(0)];
    while let Some(parent) = parents.pop() {
        for (process, is_own) in children.remove(&parent).unwrap_or_default() {
            // It may have ended meanwhile.
            let _ = (is_own || root.is_some()).then(|| monitor.add(process));
            parents.push(process);
        }
    }
    Ok(monitor)
}
