//! The CPU quota that control groups set this process.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// In thousandths of a CPU. `None` if there is none, or none that is known.
pub(crate) fn cpu_quota() -> Option<u64> {
    super::stdio::reserve();
    tightest(&read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

/// The tightest quota of the process's cgroups and those above them, in either version. A container
/// may have its own group at the top of the mount, whatever the path says.
fn tightest(memberships: &str, mount: &Path) -> Option<u64> {
    let quota_of = |group: &Path| {
        let read = |name| read_to_string(group.join(name)).ok();
        let text = read("cpu.max")
            .or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        numbers.next()??.checked_mul(1000)?.checked_div(numbers.next()??)
    };
    let group = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        // Version 2 names no controller. In version 1, `cpu` leads to wherever that is mounted.
        let folder = controllers.split(',').find(|name| matches!(*name, "" | "cpu"))?;
        Some(mount.join(folder).join(path.trim_start_matches('/')))
    };
    let quotas = |group: PathBuf| {
        Vec::from_iter(group.ancestors().take_while(|g| g.starts_with(mount)).filter_map(quota_of))
    };
    memberships.lines().filter_map(group).flat_map(quotas).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_quota_is_found_in_either_version_of_cgroups() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/cpu.max", "150000 100000\n"),
            ("job/step/cpu.max", "max 100000\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/box/cpu.cfs_quota_us", "50000\n"),
            ("cpu/box/cpu.cfs_period_us", "100000\n"),
        ] {
            std::fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.path().join(file), text).unwrap();
        }
        assert_eq!(tightest("0::/job/step\n", mount.path()), Some(1500));
        assert_eq!(tightest("5:memory:/job\n4:cpu,cpuacct:/box\n", mount.path()), Some(500));
        assert_eq!(tightest("4:cpu,cpuacct:/\n0::/\n", mount.path()), None);
    }
}
