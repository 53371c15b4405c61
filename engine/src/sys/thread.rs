//! Background threads that stay out of the program's way, and the end of the program's own.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

/// Whatever `RUST_MIN_STACK` says. A log subscriber runs on it too.
const STACK: usize = 2 << 20;

/// Starts a thread that may run on any of `cpus`, to which no signal is delivered, and which has the
/// default floating-point mode.
pub(crate) fn spawn_quiet(
    name: &str,
    cpus: Arc<[u32]>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    super::mapping::check_room(STACK)?;
    let mut all = MaybeUninit::<libc::sigset_t>::uninit();
    let mut before = MaybeUninit::<libc::sigset_t>::uninit();
    // A thread inherits its signal mask, so blocking here leaves no moment when it is open.
    // SAFETY: both pointers are to live sets, and `all` is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().stack_size(STACK).name(name.into()).spawn(move || {
        if let Err(error) = super::cpu::allow_cpus(&cpus) {
            tracing::debug!("a background thread keeps its parent's CPUs: {error}");
        }
        super::float::in_default_mode(work);
    });
    // SAFETY: the call above filled `before`; with these arguments it cannot fail.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(explain_failed_start)
}

/// Lets this thread run as soon as it wakes, ahead of one that computes on its CPU. From Linux 6.6
/// on that takes a shorter time slice, which can be asked for from 6.12 on. Its share stays the same.
pub(crate) fn ask_for_short_slices() {
    // SAFETY: it is a C struct of integers, for which zero is valid.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes) as u32;
    // SAFETY: both calls are about this thread, and are given a live struct of that size.
    unsafe {
        if libc::syscall(libc::SYS_sched_getattr, 0, &mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
        }
    }
}

/// Says what to do about a thread that could not be started.
pub(crate) fn explain_failed_start(error: io::Error) -> io::Error {
    // The C library turns to `clone` only if `clone3` seems not to exist.
    match error.raw_os_error() {
        Some(libc::EAGAIN) => io::Error::other(format!(
            "{error}; raise `ulimit -u`, `ulimit -v` or the cgroup's pids.max"
        )),
        Some(libc::ENOSYS) => super::sandbox::blame("clone", error),
        _ => super::sandbox::blame("clone3 or clone", error),
    }
}

/// How often this thread has left its CPU.
#[derive(Clone, Copy)]
pub(crate) struct Switches {
    /// It blocked, or was stopped.
    pub voluntary: u64,
    /// It could have gone on, and another thread ran. That includes a yield which found one.
    pub involuntary: u64,
}

impl Switches {
    /// `None` if a sandbox refuses to tell.
    pub fn so_far() -> Option<Switches> {
        // SAFETY: it is a C struct of integers, for which zero is valid.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is to a live `rusage`.
        let status = unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) };
        (status == 0).then_some(Switches {
            voluntary: usage.ru_nvcsw as u64,
            involuntary: usage.ru_nivcsw as u64,
        })
    }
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
        let gone = Some(rustix::io::Errno::SRCH);
        match rustix::thread::sched_getaffinity(Some(self.0)).err() {
            None => false,
            // A sandbox may refuse that call, and allow this one.
            error => {
                error == gone || rustix::process::getpriority_process(Some(self.0)).err() == gone
            }
        }
    }
}
