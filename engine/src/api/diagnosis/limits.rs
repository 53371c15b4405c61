//! The limits that the system sets this process.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

/// `None` stands for no limit, or none that is known.
#[derive(Debug, Default, Serialize)]
pub(super) struct Limits {
    pub locked_bytes: Option<usize>,
    pub open_files: Option<u64>,
    /// In CPUs.
    pub cpu_quota: Option<f64>,
    pub udp_buffer_bytes: Option<usize>,
    pub free_huge_pages: Option<usize>,
    /// Why local peers cannot copy from each other through the kernel.
    pub single_copy_obstacle: Option<String>,
}

impl Limits {
    pub fn of_this_process() -> Limits {
        let number = |path| read_to_string(path).ok()?.trim().parse().ok();
        Limits {
            locked_bytes: crate::sys::lock_limit(),
            open_files: getrlimit(Resource::Nofile).current,
            cpu_quota: cpu_quota(
                &read_to_string("/proc/self/cgroup").unwrap_or_default(),
                Path::new("/sys/fs/cgroup"),
            ),
            udp_buffer_bytes: number("/proc/sys/net/core/rmem_max"),
            single_copy_obstacle: crate::sys::remote::obstacle(),
            free_huge_pages: number("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"),
        }
    }
}

/// The tightest quota of the process's cgroups and those above them, in either version.
fn cpu_quota(memberships: &str, mount: &Path) -> Option<f64> {
    let quota_of = |group: &Path| {
        let read = |name| read_to_string(group.join(name)).ok();
        let text = read("cpu.max")
            .or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
        let mut numbers =
            text.split_whitespace().map(|word| word.parse::<u32>().ok().map(f64::from));
        Some(numbers.next()?? / numbers.next()??)
    };
    let group = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_cpu = controllers.is_empty() || controllers.split(',').any(|name| name == "cpu");
        is_cpu.then(|| mount.join(controllers).join(path.trim_start_matches('/')))
    };
    let quotas = |group: std::path::PathBuf| {
        Vec::from_iter(group.ancestors().take_while(|g| g.starts_with(mount)).filter_map(quota_of))
    };
    memberships.lines().filter_map(group).flat_map(quotas).min_by(f64::total_cmp)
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
            ("cpu,cpuacct/cpu.cfs_quota_us", "-1\n"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("cpu,cpuacct/box/cpu.cfs_quota_us", "50000\n"),
            ("cpu,cpuacct/box/cpu.cfs_period_us", "100000\n"),
        ] {
            std::fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.path().join(file), text).unwrap();
        }
        assert_eq!(cpu_quota("0::/job/step\n", mount.path()), Some(1.5));
        assert_eq!(cpu_quota("5:memory:/job\n4:cpu,cpuacct:/box\n", mount.path()), Some(0.5));
        assert_eq!(cpu_quota("4:cpu,cpuacct:/\n0::/\n", mount.path()), None);
    }
}
