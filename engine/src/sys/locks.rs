//! POSIX locks on single bytes of a file, which rustix has only for whole files.
//!
//! They belong to the process. The kernel ends them with it, and gives them to no child.

use std::os::fd::{AsRawFd, OwnedFd};

/// The kind of lock that the kernel answers with, or `None` if it refuses.
fn request(
    file: &OwnedFd,
    command: libc::c_int,
    byte: usize,
    kind: libc::c_int,
) -> Option<libc::c_int> {
    // SAFETY: it is a C struct of integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence) = (kind as _, libc::SEEK_SET as _);
    (lock.l_start, lock.l_len) = (byte as _, 1);
    // SAFETY: the descriptor is open, and the system call uses only the struct.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    (status == 0).then_some(lock.l_type.into())
}

/// False if another process has it.
pub(crate) fn try_lock(file: &OwnedFd, byte: usize) -> bool {
    request(file, libc::F_SETLK, byte, libc::F_WRLCK).is_some()
}

/// A lock that other processes may have too, for which the right to read the file is enough.
pub(crate) fn lock_shared(file: &OwnedFd, byte: usize) {
    request(file, libc::F_SETLK, byte, libc::F_RDLCK);
}

pub(crate) fn is_locked_by_another(file: &OwnedFd, byte: usize) -> bool {
    request(file, libc::F_GETLK, byte, libc::F_WRLCK).is_some_and(|kind| kind != libc::F_UNLCK)
}

pub(crate) fn unlock(file: &OwnedFd, byte: usize) {
    request(file, libc::F_SETLK, byte, libc::F_UNLCK);
}
