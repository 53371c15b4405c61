//! The calling thread's CPU mask.

use std::io;
use std::marker::PhantomData;

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs that this thread may run on.
pub(crate) fn allowed() -> io::Result<Vec<u32>> {
    let cpus = core_affinity::get_core_ids().ok_or_else(io::Error::last_os_error)?;
    Ok(cpus.into_iter().map(|cpu| cpu.id as u32).collect())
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
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu as usize));
    Ok(sched_setaffinity(None, &set)?)
}
