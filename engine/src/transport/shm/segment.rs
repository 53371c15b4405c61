//! How a ring and a doorbell lie in shared memory.
//!
//! ```text
//! 0          8       128      136            256      264            1024
//! | consumed | taken | parked | close_reason | staged | staging area | ring | cells
//! ```
//!
//! `consumed` has a pair of lines to itself, since CPUs fetch lines in pairs. The writer reads
//! `parked` after every batch, so its line holds only words that rarely change.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::cells::{self, CELL};
use super::ring::{LINE, Shared};
use super::slot::{SLOTS, Slot};
use crate::sys::cache::prefetch_to_write;
use crate::sys::mapping::Mapping;
use crate::sys::remote::Proof;
use crate::wire::CloseReason;
use crate::wire::transfer::SlotHandle;

const TAKEN: usize = 8;
const PARKED: usize = 128;
const CLOSE_REASON: usize = 136;
const STAGED: usize = 256;
const STAGING_AREA: usize = 264;
const RING: usize = 1024;
pub(crate) const STAGING_LEN: usize = RING - STAGING_AREA;

/// The smallest ring holds several of the longest frames.
pub(super) const MIN_RING: usize = 64 << 10;

pub(super) struct Segment {
    mapping: Mapping,
    lines: usize,
}

/// Where the cells start behind a ring of so many bytes, and where they end.
fn cells_behind(ring_bytes: usize) -> Range<usize> {
    let start = (RING + ring_bytes).next_multiple_of(rustix::param::page_size());
    start..start + cells::count_for(ring_bytes) * CELL
}

impl Segment {
    /// A long ring would meet a page fault every 64 messages for its whole first lap. Short ones
    /// may be many, and little used.
    fn with_cells(mut mapping: Mapping, ring_bytes: usize) -> (Segment, Mapping) {
        let cells = mapping.split_off(cells_behind(ring_bytes).start);
        if ring_bytes >= 512 << 10 {
            mapping.populate();
        }
        (Segment { mapping, lines: ring_bytes / LINE }, cells)
    }

    /// A segment and its cells, and the file that has both.
    pub fn create(
        mut ring_bytes: usize,
        node: Option<u32>,
    ) -> io::Result<((Segment, Mapping), OwnedFd)> {
        while ring_bytes > MIN_RING
            && crate::sys::check_file_len(cells_behind(ring_bytes).end).is_err()
        {
            ring_bytes /= 2;
        }
        let (mapping, file) = Mapping::shareable(cells_behind(ring_bytes).end, node)?;
        Ok((Segment::with_cells(mapping, ring_bytes), file))
    }

    pub fn attach(file: &OwnedFd) -> io::Result<(Segment, Mapping)> {
        let mapping = Mapping::shared(file)?;
        let mut sizes = (MIN_RING.ilog2()..u32::BITS).map(|log| 1 << log);
        match sizes.find(|&ring_bytes| cells_behind(ring_bytes).end == mapping.len()) {
            Some(ring_bytes) => Ok(Segment::with_cells(mapping, ring_bytes)),
            None => Err(io::Error::other("its ring has an impossible size")),
        }
    }

    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        self.mapping.bytes(RING + offset, len)
    }

    #[inline]
    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        self.mapping.bytes_mut(RING + offset, len)
    }

    #[inline(always)]
    pub fn staging(&self, offset: usize, len: usize) -> &[u8] {
        assert!(offset + len <= STAGING_LEN);
        self.mapping.bytes(STAGING_AREA + offset, len)
    }

    #[inline(always)]
    pub fn staging_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= STAGING_LEN);
        self.mapping.bytes_mut(STAGING_AREA + offset, len)
    }

    /// Copies the front of the staging area to this offset in the ring.
    #[inline(always)]
    pub fn unstage(&mut self, len: usize, offset: usize) {
        self.mapping.copy_within(STAGING_AREA, RING + offset, len);
    }

    /// The [`Staged`](super::staging::Staged) messages, and those of them that the reader has taken.
    #[inline(always)]
    pub fn staged(&self) -> &AtomicU64 {
        self.mapping.word(STAGED)
    }

    pub fn taken(&self) -> &AtomicU64 {
        self.mapping.word(TAKEN)
    }

    /// Zero while the reader polls the ring, and otherwise the bits to set in its doorbell.
    #[inline]
    pub fn parked(&self) -> &AtomicU64 {
        self.mapping.word(PARKED)
    }

    pub fn set_close_reason(&self, close_reason: CloseReason) {
        self.mapping.word(CLOSE_REASON).store(close_reason as u64, Ordering::Release);
    }

    pub fn close_reason(&self) -> Option<CloseReason> {
        let word = self.mapping.word(CLOSE_REASON).load(Ordering::Acquire);
        [CloseReason::Closed, CloseReason::Failed]
            .into_iter()
            .find(|&close_reason| close_reason as u64 == word)
    }
}

impl Shared for Segment {
    type Word = AtomicU64;

    fn lines(&self) -> usize {
        self.lines
    }

    #[inline]
    fn first_word(&self, line: usize) -> &AtomicU64 {
        self.mapping.word(RING + line * LINE)
    }

    #[inline]
    fn consumed(&self) -> &AtomicU64 {
        self.mapping.word(0)
    }

    #[inline]
    fn claim(&self, lines: Range<usize>) {
        let start = self.mapping.address(RING + lines.start * LINE, lines.len() * LINE);
        (0..lines.len()).for_each(|line| prefetch_to_write(start.wrapping_add(line * LINE)));
    }
}

/// What a core shows all its local peers: one line, and then a line for each slot. In the first
/// word, writers tell the core of records in parked rings.
#[derive(Clone)]
pub(crate) struct Doorbell(Arc<Mapping>);

/// Whether the core or its progress thread sleeps now, and whether the core ever does.
const IS_ASLEEP: usize = 8;
const MAY_SLEEP: usize = 16;
/// The address of its token, and the token's two words.
const PROOF: [usize; 3] = [24, 32, 40];
const DOORBELL_LEN: usize = LINE * (1 + SLOTS as usize);

impl Doorbell {
    pub fn create(may_sleep: bool, proof: Proof) -> io::Result<(Doorbell, OwnedFd)> {
        let (mapping, file) = Mapping::shareable(DOORBELL_LEN, None)?;
        mapping.word(MAY_SLEEP).store(may_sleep.into(), Ordering::Release);
        for (offset, word) in PROOF.into_iter().zip([proof.address, proof.value[0], proof.value[1]])
        {
            mapping.word(offset).store(word, Ordering::Release);
        }
        Ok((Doorbell(mapping.into()), file))
    }

    pub fn attach(file: &OwnedFd) -> io::Result<Doorbell> {
        let mapping = Mapping::shared(file)?;
        if mapping.len() < DOORBELL_LEN {
            return Err(io::Error::other("its doorbell has an impossible size"));
        }
        Ok(Doorbell(mapping.into()))
    }

    pub fn proof(&self) -> Proof {
        let [address, value @ ..] = PROOF.map(|offset| self.0.word(offset).load(Ordering::Acquire));
        Proof { address, value }
    }

    pub fn slot(&self, handle: SlotHandle) -> Slot<'_> {
        let line = LINE * (1 + handle.slot() as usize);
        Slot::new([0, 8, 16].map(|offset| self.0.word(line + offset)), handle)
    }

    pub fn may_sleep(&self) -> bool {
        self.0.word(MAY_SLEEP).load(Ordering::Acquire) != 0
    }

    #[inline]
    pub fn is_asleep(&self) -> &AtomicU64 {
        self.0.word(IS_ASLEEP)
    }

    pub fn ring(&self, bits: u64) {
        self.0.word(0).fetch_or(bits, Ordering::Release);
    }

    #[inline]
    pub fn is_rung(&self) -> bool {
        self.0.word(0).load(Ordering::Relaxed) != 0
    }

    /// The bits that were set since this last ran.
    #[inline]
    pub fn take(&self) -> u64 {
        if self.is_rung() { self.0.word(0).swap(0, Ordering::Acquire) } else { 0 }
    }
}
