//! Keeping a device's memory with the parent when a process forks.
//!
//! On a kernel that does not copy pinned pages at a fork, the parent's next write moves it to new
//! pages, while the device keeps the old. `ibv_fork_init` prevents that by keeping registered pages,
//! and the provider's queues, out of children. A child would miss any of the program's own data on
//! such pages, so then only engine buffers are registered.

use std::io;
use std::sync::OnceLock;

use ibverbs_sys as ffi;

use super::{checked, library};

/// Whether the kernel copies pinned pages, or why forks cannot be made safe.
static COPIES_ON_FORK: OnceLock<Result<bool, String>> = OnceLock::new();

/// Must succeed before a device is opened.
pub(super) fn protect() -> io::Result<()> {
    let protect = || {
        if kernel_copies_on_fork() {
            return Ok(true);
        }
        // SAFETY: it takes no arguments, and may be called at any time and more than once.
        checked(unsafe { library::ibv_fork_init() }).map(|()| false).map_err(|error| {
            format!(
                "ibv_fork_init has failed, and this kernel needs it: {error}; if another library \
                 uses RDMA first, set RDMAV_FORK_SAFE=1"
            )
        })
    };
    COPIES_ON_FORK.get_or_init(protect).clone().map(drop).map_err(io::Error::other)
}

/// `None` until a device has been found.
pub(crate) fn copies_on_fork() -> Option<bool> {
    COPIES_ON_FORK.get().map(|answer| *answer == Ok(true))
}

/// libibverbs asks the kernel, and so knows of backports. Before rdma-core 35 it lacks the function.
fn kernel_copies_on_fork() -> bool {
    type Query = unsafe extern "C" fn() -> ffi::ibv_fork_status;
    // SAFETY: it is null, or the function with that signature.
    let query: Option<Query> =
        unsafe { std::mem::transmute(library::find(c"ibv_is_fork_initialized")) };
    match query {
        // SAFETY: it takes no arguments, and libibverbs stays loaded.
        Some(query) => (unsafe { query() }) == ffi::IBV_FORK_UNNEEDED,
        None => crate::sys::pins_survive_forks(),
    }
}
