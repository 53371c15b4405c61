//! The calling thread's CPU mask.

use std::io;
use std::marker::PhantomData;

use core_affinity::CoreId;
use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs that this thread may run on. If the kernel does not say, they are taken to be all, and
/// [`can_pin`] is false.
pub(crate) fn allowed() -> io::Result<Vec<u32>> {
    if let Some(cpus) = core_affinity::get_core_ids() {
        return Ok(cpus.into_iter().map(|cpu| cpu.id as u32).collect());
    }
    super::stdio::reserve();
    Ok((0..std::thread::available_parallelism()?.get() as u32).collect())
}

/// Sandboxes may refuse either call.
pub(crate) fn can_pin() -> bool {
    // No thread may have an empty mask, so this changes nothing.
    sched_getaffinity(None).is_ok() && sched_setaffinity(None, &CpuSet::new()) == Err(Errno::INVAL)
}

/// Keeps this thread on one CPU, and gives it its old mask back when dropped.
pub(crate) struct Pinned {
    before: CpuSet,
    this_thread: PhantomData<*const ()>,
}

impl Pinned {
    /// `cpu` comes from [`allowed`], and so lies in the mask that the process inherited.
    pub fn to(cpu: u32) -> io::Result<Pinned> {
        let before = sched_getaffinity(None)?;
        if !core_affinity::set_for_current(CoreId { id: cpu as usize }) {
            return Err(io::Error::last_os_error());
        }
        Ok(Pinned { before, this_thread: PhantomData })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Err(error) = sched_setaffinity(None, &self.before) {
            tracing::warn!("cannot unpin this thread: {error}");
        }
    }
}

/// Lets this thread run on any of `cpus`, which come from [`allowed`].
pub(crate) fn allow_cpus(cpus: &[u32]) -> io::Result<()> {
    // Without this call, `cpus` is a guess.
    sched_getaffinity(None)?;
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu as usize));
    Ok(sched_setaffinity(None, &set)?)
}
