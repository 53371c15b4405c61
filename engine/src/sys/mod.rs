//! Thin safe wrappers over the kernel and C libraries.

pub(crate) mod alarm;
#[allow(unsafe_code)]
pub(crate) mod bpf;
#[allow(unsafe_code)]
pub(crate) mod cache;
pub(crate) mod cgroup;
#[allow(unsafe_code)]
pub(crate) mod clock;
pub(crate) mod cpu;
#[allow(unsafe_code)]
pub(crate) mod float;
pub(crate) mod interfaces;
#[allow(unsafe_code)]
pub(crate) mod limits;
#[allow(unsafe_code)]
pub(crate) mod locks;
#[allow(unsafe_code)]
pub(crate) mod mapping;
pub(crate) mod netlink;
pub(crate) mod peer_user;
#[allow(unsafe_code)]
pub(crate) mod remote;
#[allow(unsafe_code)]
pub(crate) mod sandbox;
pub(crate) mod stdio;
pub(crate) mod sync;
#[allow(unsafe_code)]
pub(crate) mod thread;
#[allow(unsafe_code)]
pub(crate) mod udp;
#[allow(unsafe_code)]
pub(crate) mod unix;
#[cfg(feature = "verbs")]
#[allow(unsafe_code)]
pub(crate) mod verbs;
pub(crate) mod wakeup;
#[allow(unsafe_code)]
pub(crate) mod words;
#[allow(unsafe_code)]
pub(crate) mod xsk;

use std::io::Read;
use std::path::PathBuf;

pub(crate) use limits::{check_file_len, lock_limit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{During, Result};

/// Unpredictable bytes. The kernel serves up to 256 in one piece.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    if let Err(error) =
        rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
    {
        stdio::reserve();
        std::fs::File::open("/dev/urandom")
            .and_then(|mut device| device.read_exact(&mut bytes))
            .map_err(|_| sandbox::blame("getrandom", error.into()))
            .during("get random bytes")?;
    }
    Ok(bytes)
}

/// 128 unpredictable bits as text, for a name or a secret.
pub(crate) fn token() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(random()?)))
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The same for processes that share a kernel, and so share CPUs.
pub(crate) fn machine_id() -> String {
    stdio::reserve();
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .map_or_else(|_| host_name(), |id| id.trim().to_owned())
}

/// The same for processes that share a network namespace.
pub(crate) fn network_stack() -> String {
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |stat| stat.st_ino);
    format!("{}/{namespace}", machine_id())
}

/// The same for processes that can pass memory to each other: abstract Unix sockets reach one
/// network namespace, and only one user's are trusted.
pub(crate) fn shm_domain() -> String {
    format!("{}/{}", network_stack(), rustix::process::geteuid().as_raw())
}

/// The RDMA ports that the kernel calls active, whether or not libibverbs can use them.
pub(crate) fn active_rdma_ports() -> Vec<String> {
    stdio::reserve();
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut active = Vec::new();
    for device in entries("/sys/class/infiniband".into()) {
        for port in entries(device.path().join("ports")) {
            if std::fs::read_to_string(port.path().join("state"))
                .is_ok_and(|state| state.contains("ACTIVE"))
            {
                active.push(format!(
                    "{}:{}",
                    device.file_name().display(),
                    port.file_name().display()
                ));
            }
        }
    }
    active
}

/// Whether pinned private pages stay with the parent after a fork, as they do since Linux 5.12.
/// Before, a device or a local peer could be left using the child's.
pub(crate) fn pins_survive_forks() -> bool {
    static ANSWER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let numbers =
            release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
        numbers.take(2).ge([5_u32, 12])
    });
    *ANSWER
}

/// Whether the program's own memory may be registered with a device. libibverbs knows better than
/// the kernel's version does.
pub(crate) fn registrations_survive_forks() -> bool {
    #[cfg(feature = "verbs")]
    if let Some(answer) = verbs::copies_on_fork() {
        return answer;
    }
    pins_survive_forks()
}
