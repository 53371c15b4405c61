//! Equal blocks in one mapping, each the body of a datagram with room for a header before it.
//!
//! A link owns a [`Block`] until its datagram is acknowledged. A driver that sends straight from
//! the block holds a [`BlockRef`] for each transmission, and the block is free only when all have
//! ended: a retransmission may still sit in the device's queue when the acknowledgement arrives.
//!
//! For a zero-copy send, a block ends in a [`ZeroCopyPart`]: bytes that stay in the program's memory.

use std::io;
use std::ptr::NonNull;

use crate::sys::mapping::Mapping;
use crate::wire::datagram::HEADER;

/// Huge pages take up memory at once, and most of a larger pool is never used.
const MOST_ON_HUGE_PAGES: usize = 8 << 20;

/// Ownership of a block. It is not `Clone`, so a block cannot be freed twice.
#[must_use]
pub(crate) struct Block(u32);

/// A driver's counted reference to a block, which it may read until it releases this.
#[must_use]
pub(crate) struct BlockRef(u32);

#[derive(Clone, Copy, Default)]
struct Usage {
    len: u32,
    /// The owner, if there is one, and the drivers' references.
    holders: u32,
    block_refs: u32,
}

/// Bytes of the program's that a block ends in.
pub(crate) struct ZeroCopyPart {
    bytes: NonNull<[u8]>,
    /// An RDMA device's name for their registration.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code))]
    pub key: u32,
    /// What [`Pool::copy_in`] finds it by.
    send: u32,
}

// SAFETY: it stands for a `&[u8]`.
unsafe impl Send for ZeroCopyPart {}

impl ZeroCopyPart {
    /// # Safety
    ///
    /// The bytes must stay as they are until [`Pool::copy_in`] has returned true for `send`, or the
    /// pool is used no more.
    pub unsafe fn new(bytes: &[u8], key: u32, send: u32) -> ZeroCopyPart {
        ZeroCopyPart { bytes: bytes.into(), key, send }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: a zero-copy part exists only until it is copied in, and its maker vouches for
        // that time.
        unsafe { self.bytes.as_ref() }
    }
}

pub(crate) struct Pool {
    memory: Mapping,
    block_size: usize,
    stride: usize,
    usage: Box<[Usage]>,
    /// By block, up to the last that has had a zero-copy part.
    zero_copy_parts: Vec<Option<ZeroCopyPart>>,
    /// A stack, so that the block used next is the one most likely to be cached.
    free: Vec<u32>,
    /// So many of those count as taken. They are for the copies that sealed datagrams leave from.
    kept: usize,
}

impl Pool {
    pub fn new(blocks: usize, block_size: usize, node: Option<u32>) -> io::Result<Pool> {
        let len = blocks * Pool::stride(block_size);
        let map = if len <= MOST_ON_HUGE_PAGES { Mapping::private } else { Mapping::lazy };
        Ok(Pool::within(map(len, node)?, block_size))
    }

    /// Divides a mapping into blocks. Those at its front are used first.
    pub fn within(memory: Mapping, block_size: usize) -> Pool {
        let blocks = memory.len() / Pool::stride(block_size);
        Pool {
            memory,
            stride: Pool::stride(block_size),
            block_size,
            usage: vec![Usage::default(); blocks].into(),
            zero_copy_parts: Vec::with_capacity(blocks),
            free: (0..blocks as u32).rev().collect(),
            kept: 0,
        }
    }

    /// The bytes that each block takes. Being no power of two, it spreads them over the caches' sets.
    pub fn stride(block_size: usize) -> usize {
        (HEADER + block_size).next_multiple_of(64)
    }

    #[cfg(feature = "verbs")]
    pub fn memory(&self) -> &Mapping {
        &self.memory
    }

    pub fn capacity(&self) -> usize {
        self.usage.len()
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.free.len().saturating_sub(self.kept)
    }

    pub fn in_use(&self) -> usize {
        self.capacity() - self.free.len()
    }

    /// Keeps links from holding every block, since none of them could then seal a datagram.
    pub fn keep_some(&mut self) {
        self.kept = self.capacity().div_ceil(8);
    }

    /// The last quarter goes only to links that hold none, so that peers which have stopped
    /// answering do not starve the others.
    #[inline(always)]
    pub fn can_give(&self, blocks: usize, holds_none: bool) -> bool {
        self.free.len() >= self.kept + blocks + if holds_none { 0 } else { self.capacity() / 4 }
    }

    /// An empty block.
    #[inline]
    pub fn take(&mut self) -> Option<Block> {
        let index = self.free.pop()?;
        self.usage[index as usize] = Usage { len: 0, holders: 1, block_refs: 0 };
        Some(Block(index))
    }

    /// A block of `len` bytes, with the places for its header and its body.
    #[inline(always)]
    pub fn take_with_header(
        &mut self,
        len: usize,
    ) -> Option<(Block, &mut [u8; HEADER], &mut [u8])> {
        assert!(len <= self.block_size);
        let index = self.free.pop()?;
        self.usage[index as usize] = Usage { len: len as u32, holders: 1, ..Usage::default() };
        let bytes = self.memory.bytes_mut(index as usize * self.stride, HEADER + len);
        bytes.split_first_chunk_mut().map(|(header, body)| (Block(index), header, body))
    }

    /// A block with a copy of `body`, and of its zero-copy part, and then `more` bytes. Those are
    /// returned together, after the place for a header.
    pub fn take_copy(
        &mut self,
        body: &Block,
        more: usize,
    ) -> Option<(Block, &mut [u8; HEADER], &mut [u8])> {
        let (own, len) = (self.len(body), self.total_len(body));
        let (copy, ..) = self.take_with_header(len + more)?;
        let [from, to] = [body, &copy].map(|block| block.0 as usize * self.stride + HEADER);
        let (source, target) = (self.memory.address(from, own), self.memory.address(to, len));
        let rest = self.zero_copy_bytes(body);
        // SAFETY: both lie in the mapping, and nothing else has the new block. A zero-copy part is
        // outside the pool.
        unsafe {
            target.copy_from_nonoverlapping(source, own);
            target.add(own).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
        }
        let bytes = self.memory.bytes_mut(to - HEADER, HEADER + len + more);
        bytes.split_first_chunk_mut().map(|(header, body)| (copy, header, body))
    }

    /// The datagram in a block from [`Pool::take_with_header`].
    #[inline(always)]
    pub fn with_header(&self, block: &Block) -> &[u8] {
        self.memory.bytes(block.0 as usize * self.stride, HEADER + self.len(block))
    }

    #[inline]
    pub fn len(&self, block: &Block) -> usize {
        self.usage[block.0 as usize].len as usize
    }

    #[inline]
    pub fn total_len(&self, block: &Block) -> usize {
        self.len(block) + self.zero_copy_bytes(block).len()
    }

    /// Makes a block that is held by no driver `len` bytes longer, and returns those to be written.
    #[inline(always)]
    pub fn extend(&mut self, block: &Block, len: usize) -> &mut [u8] {
        let usage = &mut self.usage[block.0 as usize];
        let used = usage.len as usize;
        assert!(usage.holders == 1 && used + len <= self.block_size);
        usage.len += len as u32;
        self.memory.bytes_mut(block.0 as usize * self.stride + HEADER + used, len)
    }

    #[inline]
    pub fn bytes(&self, block: &Block) -> &[u8] {
        self.contents(block.0)
    }

    #[inline(always)]
    pub fn release(&mut self, block: Block) {
        self.let_go(block.0);
    }

    #[inline]
    pub fn add_ref(&mut self, block: &Block) -> BlockRef {
        self.usage[block.0 as usize].holders += 1;
        self.usage[block.0 as usize].block_refs += 1;
        BlockRef(block.0)
    }

    pub fn lent_bytes(&self, block_ref: &BlockRef) -> &[u8] {
        self.contents(block_ref.0)
    }

    #[inline]
    pub fn release_ref(&mut self, block_ref: BlockRef) {
        self.usage[block_ref.0 as usize].block_refs -= 1;
        self.let_go(block_ref.0);
    }

    /// Ends a block that has room for these bytes, and takes no more.
    pub fn attach(&mut self, block: &Block, zero_copy: ZeroCopyPart) {
        assert!(self.len(block) + zero_copy.bytes.len() <= self.block_size);
        let len = self.zero_copy_parts.len().max(block.0 as usize + 1);
        self.zero_copy_parts.resize_with(len, || None);
        self.zero_copy_parts[block.0 as usize] = Some(zero_copy);
    }

    #[inline]
    pub fn zero_copy(&self, block: &Block) -> Option<&ZeroCopyPart> {
        self.zero_copy_parts.get(block.0 as usize)?.as_ref()
    }

    #[inline]
    pub fn zero_copy_bytes_of(&self, block_ref: &BlockRef) -> &[u8] {
        self.zero_copy_bytes(&Block(block_ref.0))
    }

    /// Empty if there is no zero-copy part.
    #[inline]
    pub fn zero_copy_bytes(&self, block: &Block) -> &[u8] {
        self.zero_copy(block).map_or(&[], ZeroCopyPart::bytes)
    }

    /// Copies the zero-copy parts of a send into their blocks. False if the device may still read
    /// some, which are then left unless `force` is set.
    pub fn copy_in(&mut self, send: u32, force: bool) -> bool {
        let mut is_free = true;
        for (index, (place, usage)) in
            self.zero_copy_parts.iter_mut().zip(&mut self.usage).enumerate()
        {
            let Some(zero_copy) = place.as_ref().filter(|zero_copy| zero_copy.send == send) else {
                continue;
            };
            if usage.block_refs > 0 && !force {
                is_free = false;
                continue;
            }
            let (at, bytes) =
                (index * self.stride + HEADER + usage.len as usize, zero_copy.bytes());
            self.memory.bytes_mut(at, bytes.len()).copy_from_slice(bytes);
            usage.len += bytes.len() as u32;
            *place = None;
        }
        is_free
    }

    #[inline]
    fn contents(&self, index: u32) -> &[u8] {
        let len = self.usage[index as usize].len as usize;
        self.memory.bytes(index as usize * self.stride + HEADER, len)
    }

    #[inline]
    fn let_go(&mut self, index: u32) {
        let usage = &mut self.usage[index as usize];
        usage.holders -= 1;
        if usage.holders == 0 {
            self.free.push(index);
            self.zero_copy_parts.get_mut(index as usize).and_then(Option::take);
        }
    }
}
