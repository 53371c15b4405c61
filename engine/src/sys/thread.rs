//! Background threads that stay out of the program's way, and the end of the program's own.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

/// Starts a thread that may run on any of `cpus` and to which no signal is delivered.
pub(crate) fn spawn_quiet(
    name: &str,
    cpus: Arc<[u32]>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut all = MaybeUninit::<libc::sigset_t>::uninit();
    let mut before = MaybeUninit::<libc::sigset_t>::uninit();
    // A thread inherits its signal mask, so blocking here leaves no moment when it is open.
    // SAFETY: both pointers are to live sets, and `all` is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.into()).spawn(move || {
        if let Err(error) = super::cpu::allow_cpus(&cpus) {
            tracing::debug!("a background thread keeps its parent's CPUs: {error}");
        }
        work();
    });
    // SAFETY: the call above filled `before`; with these arguments it cannot fail.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread
}

/// A thread of this process.
#[derive(Clone, Copy)]
pub(crate) struct Thread(rustix::thread::Pid);

impl Thread {
    pub fn current() -> Thread {
        Thread(rustix::thread::gettid())
    }

    /// The kernel is asked, since a thread still runs code after its locals have been dropped.
    pub fn has_ended(self) -> bool {
        rustix::thread::sched_getaffinity(Some(self.0)).err() == Some(rustix::io::Errno::SRCH)
    }
}
