//! POSIX locks on single bytes of a file, which rustix has only for whole files.

use std::os::fd::{AsRawFd, OwnedFd};

fn set(file: &OwnedFd, byte: usize, kind: libc::c_int) -> bool {
    // SAFETY: it is a C struct of integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence) = (kind as _, libc::SEEK_SET as _);
    (lock.l_start, lock.l_len) = (byte as _, 1);
    // SAFETY: the descriptor is open, and the system call only reads the struct.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const lock) == 0 }
}

/// False if another process has it.
pub(crate) fn try_lock(file: &OwnedFd, byte: usize) -> bool {
    set(file, byte, libc::F_WRLCK)
}

pub(crate) fn unlock(file: &OwnedFd, byte: usize) {
    set(file, byte, libc::F_UNLCK);
}
