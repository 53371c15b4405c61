//! The limits that the system sets this process.

use std::fs::read_to_string;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::sys::float::in_default_mode;

/// `None` stands for no limit, or none that is known. Soft limits are raised as needed, so these are
/// the hard ones.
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
            locked_bytes: crate::sys::limits::hard_lock_limit(),
            open_files: getrlimit(Resource::Nofile).maximum,
            cpu_quota: crate::sys::cgroup::cpu_quota()
                .map(|thousandths| in_default_mode(|| thousandths as f64 / 1e3)),
            udp_buffer_bytes: number("/proc/sys/net/core/rmem_max"),
            single_copy_obstacle: crate::sys::remote::obstacle(),
            free_huge_pages: number("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"),
        }
    }
}
