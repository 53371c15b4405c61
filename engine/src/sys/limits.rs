//! Resource limits. A soft one is raised when it is in the way, and never lowered.

use std::io;
use std::os::fd::RawFd;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The inode number that the kernel gives the initial user namespace.
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;
/// A library may open several descriptors in one call, and a peer may pass several at once.
const SPARE_DESCRIPTORS: u64 = 64;

/// A sandbox may refuse to tell, which rustix takes for impossible. There then seems to be no limit.
fn getrlimit(resource: Resource) -> Rlimit {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a live `rlimit`, and rustix numbers resources as the kernel does.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    let finite = |value| (value != libc::RLIM_INFINITY).then_some(value);
    Rlimit { current: finite(limit.rlim_cur), maximum: finite(limit.rlim_max) }
}

/// Raises the soft limit to `wanted`, or as near as the hard one allows. `None` is no limit.
fn raise(resource: Resource, wanted: Option<u64>) {
    let Rlimit { current, maximum } = getrlimit(resource);
    let raised = wanted.into_iter().chain(maximum).min();
    if current.is_some_and(|current| raised.is_none_or(|raised| raised > current))
        && let Err(error) = setrlimit(resource, Rlimit { current: raised, maximum })
    {
        tracing::debug!("cannot raise the soft limit {resource:?}: {error}");
    }
}

/// The kernel lifts the limit only for a capability in the initial user namespace.
fn may_lock_any_amount() -> bool {
    let is_initial = match rustix::fs::stat("/proc/self/ns/user") {
        Ok(namespace) => namespace.st_ino == INITIAL_USER_NAMESPACE,
        // A kernel may have been built without user namespaces.
        Err(error) => error == Errno::NOENT && rustix::fs::stat("/proc/self/ns").is_ok(),
    };
    is_initial
        && capabilities(None).is_ok_and(|set| set.effective.contains(CapabilitySet::IPC_LOCK))
}

fn if_it_applies(lock_limit: Option<u64>) -> Option<usize> {
    lock_limit.filter(|_| !may_lock_any_amount())?.try_into().ok()
}

/// The limit on locked memory. `None` if there is none, or it does not apply to this process.
pub(crate) fn lock_limit() -> Option<usize> {
    if_it_applies(getrlimit(Resource::Memlock).current)
}

/// What [`lock_limit`] is after [`allow_locking`].
pub(crate) fn hard_lock_limit() -> Option<usize> {
    if_it_applies(getrlimit(Resource::Memlock).maximum)
}

/// Comes before a device is given memory. Registrations grow with the program's buffers, and the
/// kernel also counts what other libraries lock, so no amount short of the hard limit is known to do.
pub(crate) fn allow_locking() {
    if lock_limit().is_some() {
        raise(Resource::Memlock, None);
    }
}

/// Keeps half of the descriptor numbers free, as far as the hard limit allows. `lowest_free` is
/// `None` if there is none.
///
/// A process with few descriptors keeps its limit, which protects those that use `select`.
pub(crate) fn allow_more_descriptors(lowest_free: Option<RawFd>) {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return };
    // SAFETY: it only asks for a descriptor's flags, and fails if there is no such descriptor.
    let is_open = |number: u64| unsafe { libc::fcntl(number as RawFd, libc::F_GETFD) } >= 0;
    let used = lowest_free.map_or(limit, |number| number as u64);
    // The lowest free number may be a lone gap.
    if used + SPARE_DESCRIPTORS > limit || used >= limit / 2 || is_open(limit / 2) {
        raise(Resource::Nofile, Some(2 * limit.max(SPARE_DESCRIPTORS)));
    }
}

/// Shared memory counts as a file, and making one longer than `ulimit -f` raises a fatal signal.
pub(crate) fn check_file_len(len: usize) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len as u64 > limit => Err(io::Error::other(format!(
            "{len} bytes of shared memory are more than `ulimit -f` allows"
        ))),
        _ => Ok(()),
    }
}
