//! The registered memory of one core, sized to fit the limit on locked memory.

use std::ops::Range;
use std::sync::Arc;

use crate::memory::Pool;
use crate::memory::registration::{Pin, Registrar};
use crate::names::Rights;
use crate::sys::lock_limit;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{Domain, Registration};
use crate::transport::net::driver::{MAX_HEADER, OpenParameters, Role, connected};

/// Every UD receive begins with room for a global route header, whether there is one or not.
pub(super) const GRH: usize = 40;
/// Places the datagram, which follows the GRH, on a cache line.
const LEAD: usize = 64;
/// A power of two, so that the numbers of sends may wrap.
pub(super) const SEND_SLOTS: usize = 256;
/// The pool, and the receive ring of a core with few peers, hold so much if the limit allows. That keeps
/// 400 Gb/s busy over a round trip of 30 µs.
const WINDOW_BYTES: usize = 2 << 20;
/// The ring of a core with more peers has so many slots for each, up to the two limits that follow.
const SLOTS_PER_PEER: usize = 128;
const MAX_DEPTH: usize = 4096;
const MAX_RING_BYTES: usize = 8 << 20;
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
        let &OpenParameters { cores, node, rc_queue_pairs, role, .. } = parameters;
        let share =
            |limit: usize| (limit / cores).saturating_sub(connected::locked_bytes(rc_queue_pairs));
        let deepest = usize::try_from(domain.device.limits()?.max_qp_wr).unwrap_or(0);
        let depth = depth_within(lock_limit().map(share), mtu, role, deepest)?;
        let slots = Mapping::for_device(SEND_SLOTS * MAX_HEADER + depth * (LEAD + mtu), node)?;
        let pool =
            Pool::within(Mapping::for_device(blocks(depth, mtu) * Pool::stride(mtu), node)?, mtu);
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

fn usual_depth(mtu: usize) -> usize {
    (WINDOW_BYTES / mtu).min(MAX_DEPTH)
}

fn blocks(depth: usize, mtu: usize) -> usize {
    depth.min(usual_depth(mtu))
}

fn locked_bytes(depth: usize, mtu: usize) -> usize {
    QUEUES + SEND_SLOTS * MAX_HEADER + depth * (LEAD + mtu) + blocks(depth, mtu) * Pool::stride(mtu)
}

/// The slots of the receive ring, within a core's share of the `limit` and what the device allows.
fn depth_within(
    limit: Option<usize>,
    mtu: usize,
    role: Role,
    deepest: usize,
) -> std::io::Result<usize> {
    // A spare is left out where it would take memory that another core needs for its own port.
    let spare = locked_bytes(MIN_DEPTH, 4096);
    let has_room_for_spare = limit.is_none_or(|limit| limit >= 2 * spare);
    let (peers, limit) = match role {
        Role::Spare if has_room_for_spare => return Ok(MIN_DEPTH),
        Role::Spare => return Err(std::io::Error::from_raw_os_error(libc::ENOMEM)),
        Role::Main { peers, has_spare_port: true } if has_room_for_spare => {
            (peers, limit.map(|limit| limit - spare))
        }
        Role::Main { peers, .. } => (peers, limit),
    };
    let wanted = (peers * SLOTS_PER_PEER).next_power_of_two().min(MAX_RING_BYTES / mtu);
    let mut depth = wanted.clamp(usual_depth(mtu), MAX_DEPTH);
    let is_too_deep = |depth| {
        // Beyond the usual depth, half of the limit is left for the program's own memory.
        let share = if depth > usual_depth(mtu) { 2 } else { 1 };
        depth > deepest || limit.is_some_and(|limit| locked_bytes(depth, mtu) > limit / share)
    };
    while depth > MIN_DEPTH && is_too_deep(depth) {
        depth /= 2;
    }
    Ok(depth)
}

/// The least that a core must lock, and what one with few peers locks when it may.
pub(crate) fn locked_bytes_for(mtu: usize) -> [usize; 2] {
    [MIN_DEPTH, usual_depth(mtu.max(1))].map(|depth| locked_bytes(depth, mtu.max(1)))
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
    fn up_to_ten_cores_fit_the_usual_limit_of_8_mib_with_their_spares() {
        for cores in 1..=10 {
            let depth = |role| depth_within(Some((8 << 20) / cores), 4096, role, usize::MAX);
            let depths =
                [depth(Role::Main { peers: 1000, has_spare_port: true }), depth(Role::Spare)];
            assert_eq!(depths[1].is_ok(), cores <= 5);
            let bytes: usize =
                depths.into_iter().flatten().map(|depth| locked_bytes(depth, 4096)).sum();
            assert!(cores * bytes <= 8 << 20, "{cores} cores");
        }
    }

    #[test]
    fn the_ring_grows_with_the_job_as_far_as_the_device_allows() {
        let depth = |(peers, mtu, deepest)| {
            depth_within(None, mtu, Role::Main { peers, has_spare_port: false }, deepest).unwrap()
        };
        let cases = [
            (1, 4096, 8192),
            (1, 1024, 8192),
            (8, 4096, 8192),
            (999, 4096, 8192),
            (999, 1024, 600),
        ];
        assert_eq!(cases.map(depth), [512, 2048, 1024, 2048, 512]);
    }
}
