//! Registered memory for bytes that RDMA cannot move where they lie: those to be reduced or
//! scattered, and those that are too few to be worth a registration.

use super::Rdma;
use crate::memory::registration::Lease;
use crate::sys::mapping::Mapping;
use crate::wire::transfer::RdmaAddress;

const BLOCK: usize = 8 << 10;
const LEN: usize = BLOCK * u128::BITS as usize;

pub(super) struct Staging {
    /// It is mapped and registered on first use, and stays so.
    memory: Option<Mapping>,
    lease: Option<Lease>,
    /// A bit for each block.
    used: u128,
    node: Option<u32>,
}

impl Staging {
    pub fn new(node: Option<u32>) -> Staging {
        Staging { memory: None, lease: None, used: 0, node }
    }
}

/// Adjacent blocks of the staging area, until they are [given back](Rdma::unstage).
#[must_use]
pub(crate) struct Staged {
    blocks: u128,
    /// What the device knows the first by.
    pub address: RdmaAddress,
}

impl Staged {
    fn offset(&self, at: usize) -> usize {
        self.blocks.trailing_zeros() as usize * BLOCK + at
    }
}

impl Rdma<'_> {
    /// Room for `len` bytes, which are at least one. `None` if there is none now.
    pub fn stage(&mut self, len: usize) -> Option<Staged> {
        let Staging { memory, lease, used, node } = &mut self.state.staging;
        let run =
            u128::MAX.checked_shr(u128::BITS.checked_sub(len.div_ceil(BLOCK).try_into().ok()?)?)?;
        let blocks = (0..=run.leading_zeros()).map(|at| run << at).find(|run| run & *used == 0)?;
        if memory.is_none() {
            *memory = Mapping::private(LEN, *node).ok();
        }
        let start = memory.as_ref()?.address(0, LEN).expose_provenance();
        if lease.is_none() {
            *lease = self.cache.acquire_mapping(memory.as_ref()?);
        }
        let first = RdmaAddress { address: start as u64, key: lease.as_ref()?.key };
        *used |= blocks;
        Some(Staged { blocks, address: first.plus(blocks.trailing_zeros() as usize * BLOCK) })
    }

    /// Some of its bytes, on which the device has no operation.
    pub fn staged(&mut self, staged: &Staged, at: usize, len: usize) -> &mut [u8] {
        let memory = self.state.staging.memory.as_mut();
        memory.map_or(&mut [], |memory| memory.bytes_mut(staged.offset(at), len))
    }

    /// The device has no operation on it.
    pub fn unstage(&mut self, staged: Staged) {
        self.state.staging.used &= !staged.blocks;
    }
}
