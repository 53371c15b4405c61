//! Keeping the library's descriptors off 0, 1 and 2.
//!
//! If a program's standard output is closed, the next descriptor takes its number, and whatever the
//! program prints goes into that socket or shared memory. Moving a new descriptor up would leave a
//! moment for this, and cannot be done for those of libibverbs or PMIx. So the numbers are filled
//! beforehand.

use std::os::fd::AsRawFd;

use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;

use super::limits::allow_more_descriptors;

/// Fills each of 0, 1 and 2 that is closed, for good, and sees to it that higher numbers are free.
/// Call it before anything that opens a descriptor, since a program may close them at any time.
///
/// The placeholder acts as a closed descriptor does: reading and writing fail with `EBADF`, and
/// `exec` closes it. If none can be opened, there is no free number for the caller either.
pub(crate) fn reserve() {
    let placeholder = |path| open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    loop {
        match placeholder("/dev/null").or_else(|_| placeholder("/")) {
            Ok(file) if file.as_raw_fd() <= libc::STDERR_FILENO => std::mem::forget(file),
            Ok(file) => return allow_more_descriptors(Some(file.as_raw_fd())),
            Err(Errno::MFILE) => return allow_more_descriptors(None),
            Err(_) => return,
        }
    }
}
