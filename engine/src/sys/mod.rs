//! Thin safe wrappers over the kernel and C libraries.

pub(crate) mod cpu;
#[allow(unsafe_code)]
pub(crate) mod mapping;
pub(crate) mod sync;
#[allow(unsafe_code)]
pub(crate) mod thread;
#[allow(unsafe_code)]
pub(crate) mod unix;
#[cfg(feature = "verbs")]
#[allow(unsafe_code)]
pub(crate) mod verbs;

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{During, Result};

/// Unpredictable bytes. The kernel serves up to 256 in one piece.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .during("get random bytes")?;
    Ok(bytes)
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The same for processes that share a kernel, and so share CPUs.
pub(crate) fn machine_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .map_or_else(|_| host_name(), |id| id.trim().to_owned())
}

/// The same for processes that can pass memory to each other: abstract Unix sockets reach one
/// network namespace, and only one user's are trusted.
pub(crate) fn neighbourhood() -> String {
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |stat| stat.st_ino);
    format!("{}/{namespace}/{}", machine_id(), rustix::process::geteuid().as_raw())
}
