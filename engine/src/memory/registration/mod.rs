//! Registrations with an RDMA device, which are slow to make and few to have.

mod cache;
mod pool;

#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;

use crate::config::Config;
use crate::counters::Counters;
use crate::error::{During, Result};
use crate::names::Rights;
use crate::sys;
pub(crate) use cache::{Cache, Lease, Policy};
pub(crate) use pool::Member;

/// A registration, which ends when this is dropped.
pub(crate) trait Pin: Send {
    /// What this core's device knows it by, and what a peer's does.
    fn keys(&self) -> [u32; 2];

    /// Whether the device may write to it. The kernel refuses that for a mapped file, even one that the
    /// program may write.
    fn is_writable(&self) -> bool {
        true
    }
}

pub(crate) trait Registrar: Send {
    /// Lets the device use these addresses, and gives connected peers `rights` to exactly those.
    fn register(&self, bytes: Range<usize>, rights: Rights) -> io::Result<Box<dyn Pin>>;
}

/// A cache as the settings ask for it.
pub(crate) fn cache_for(
    config: &Config,
    registrar: Box<dyn Registrar>,
    counters: &Counters,
) -> Result<Cache> {
    // The other half of the limit on locked memory is left to the queues.
    let share = sys::lock_limit().map_or(usize::MAX, |limit| limit / 2 / config.cores as usize);
    let limit = config.registration_limit.0.unwrap_or(share.min(1 << 30));
    let limit = limit.min(sys::lock_limit().unwrap_or(limit));
    let join = |name: &str| {
        let (path, budget) = (Member::path(name), config.registration_budget.0.unwrap_or(0));
        Member::join(&path, budget).during(format_args!("join the pool {name:?} at {path}"))
    };
    let pool = Some(config.registration_pool.trim())
        .filter(|name| !name.is_empty())
        .map(join)
        .transpose()?;
    Ok(Cache::new(
        registrar,
        Policy { limit, keeps_idle: config.registration_cache },
        pool,
        counters,
    ))
}
