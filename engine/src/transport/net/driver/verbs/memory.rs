//! The registered memory of one core, sized to fit the limit on locked memory.

use std::ops::Range;
use std::sync::Arc;

use crate::memory::Pool;
use crate::memory::registration::{Pin, Registrar};
use crate::names::Rights;
use crate::sys::lock_limit;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{Domain, Registration};
use crate::transport::net::driver::{MAX_HEADER, OpenParameters, connected};

/// Every UD receive begins with room for a global route header, whether there is one or not.
pub(super) const GRH: usize = 40;
/// Places the datagram, which follows the GRH, on a cache line.
const LEAD: usize = 64;
/// A power of two, so that the numbers of sends may wrap.
pub(super) const SEND_SLOTS: usize = 256;
/// The receive ring holds two full windows, if the limit allows. The pool has as many blocks.
const MAX_DEPTH: usize = 512;
/// Holds the longest eager message at the smallest MTU.
const MIN_DEPTH: usize = 64;
/// A generous guess at what the provider locks for the queues themselves.
const QUEUES: usize = 256 << 10;

pub(super) struct Memory {
    // Registrations come first, so that they end before their mappings do.
    pub slots_registration: Registration,
    pub pool_registration: Registration,
    /// A header for each send slot, and then the receive ring.
    pub slots: Mapping,
    pub pool: Pool,
    pub depth: usize,
    pub mtu: usize,
}

impl Memory {
    pub fn new(
        domain: &Arc<Domain>,
        mtu: usize,
        parameters: &OpenParameters<'_>,
    ) -> std::io::Result<Memory> {
        let &OpenParameters { cores, node, rc_queue_pairs, .. } = parameters;
        let share =
            |limit: usize| (limit / cores).saturating_sub(connected::locked_bytes(rc_queue_pairs));
        let depth = depth_within(lock_limit().map(share), mtu);
        let slots = Mapping::private(SEND_SLOTS * MAX_HEADER + depth * (LEAD + mtu), node)?;
        let pool = Pool::new(depth, mtu, node)?;
        let slots_registration = Registration::new(domain, &slots)?;
        let pool_registration = Registration::new(domain, pool.memory())?;
        Ok(Memory { slots_registration, pool_registration, slots, pool, depth, mtu })
    }

    /// Where the header of the send with this number is.
    #[inline]
    pub fn header_offset(number: u32) -> usize {
        number as usize % SEND_SLOTS * MAX_HEADER
    }

    /// Where a receive slot's datagram starts. Its GRH lies just before.
    #[inline]
    pub fn datagram_offset(&self, slot: u32) -> usize {
        SEND_SLOTS * MAX_HEADER + slot as usize * (LEAD + self.mtu) + LEAD
    }
}

impl Registrar for Arc<Domain> {
    fn register(&self, bytes: Range<usize>, rights: Rights) -> std::io::Result<Box<dyn Pin>> {
        Ok(Box::new(Registration::of(self, bytes, rights)?))
    }
}

impl Pin for Registration {
    fn keys(&self) -> [u32; 2] {
        [self.key, self.remote_key]
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }
}

fn locked_bytes(depth: usize, mtu: usize) -> usize {
    QUEUES + SEND_SLOTS * MAX_HEADER + depth * (LEAD + mtu + Pool::stride(mtu))
}

fn depth_within(limit: Option<usize>, mtu: usize) -> usize {
    let mut depth = MAX_DEPTH;
    while depth > MIN_DEPTH && limit.is_some_and(|limit| locked_bytes(depth, mtu) > limit) {
        depth /= 2;
    }
    depth
}

/// The least that a core must lock, and what it locks when it may.
pub(crate) fn locked_bytes_for(mtu: usize) -> [usize; 2] {
    [MIN_DEPTH, MAX_DEPTH].map(|depth| locked_bytes(depth, mtu))
}

/// Says what failed and, if the limit on locked memory may be why, how to get enough.
pub(super) fn explain(action: &str, error: &std::io::Error, mtu: usize, cores: usize) -> String {
    let may_be_limit = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    match lock_limit().filter(|_| may_be_limit) {
        Some(limit) => format!(
            "cannot {action}: {error}; `ulimit -l` is {} KiB and this process needs at least {} \
             KiB; raise it (memlock in /etc/security/limits.conf), or set SPINWIRE_FABRIC=^verbs",
            limit >> 10,
            (cores * locked_bytes(MIN_DEPTH, mtu)) >> 10,
        ),
        None => format!("cannot {action}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_ten_cores_fit_the_usual_limit_of_8_mib() {
        assert_eq!(depth_within(Some(8 << 20), 4096), MAX_DEPTH);
        for cores in 1..=10 {
            let depth = depth_within(Some((8 << 20) / cores), 4096);
            assert!(cores * locked_bytes(depth, 4096) <= 8 << 20, "{cores} cores");
        }
    }
}
