//! Equal blocks in one mapping, each the body of a datagram.
//!
//! A link owns a [`Block`] until its datagram is acknowledged. A fabric that sends straight from
//! the block holds a [`Loan`] for each transmission, and the block is free only when all have
//! ended: a retransmission may still sit in the device's queue when the acknowledgement arrives.

use std::io;

use crate::sys::mapping::Mapping;

/// Ownership of a block. It is not `Clone`, so a block cannot be freed twice.
#[must_use]
pub(crate) struct Block(u32);

/// A fabric's right to read a block later.
#[must_use]
pub(crate) struct Loan(u32);

#[derive(Clone, Copy, Default)]
struct Usage {
    len: u32,
    /// The owner, if there is one, and the loans.
    holders: u32,
}

pub(crate) struct Pool {
    memory: Mapping,
    block_size: usize,
    usage: Box<[Usage]>,
    /// A stack, so that the block used next is the one most likely to be cached.
    free: Vec<u32>,
}

impl Pool {
    pub fn new(blocks: usize, block_size: usize, node: Option<u32>) -> io::Result<Pool> {
        Ok(Pool {
            memory: Mapping::private(blocks * block_size, node)?,
            block_size,
            usage: vec![Usage::default(); blocks].into(),
            free: (0..blocks as u32).rev().collect(),
        })
    }

    #[cfg(feature = "verbs")]
    pub fn memory(&self) -> &Mapping {
        &self.memory
    }

    pub fn capacity(&self) -> usize {
        self.usage.len()
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// An empty block.
    pub fn take(&mut self) -> Option<Block> {
        let index = self.free.pop()?;
        self.usage[index as usize] = Usage { len: 0, holders: 1 };
        Some(Block(index))
    }

    pub fn len(&self, block: &Block) -> usize {
        self.usage[block.0 as usize].len as usize
    }

    /// Makes a block that is not on loan `len` bytes longer, and returns those to be written.
    pub fn extend(&mut self, block: &Block, len: usize) -> &mut [u8] {
        let usage = &mut self.usage[block.0 as usize];
        let used = usage.len as usize;
        assert!(usage.holders == 1 && used + len <= self.block_size);
        usage.len += len as u32;
        self.memory.bytes_mut(block.0 as usize * self.block_size + used, len)
    }

    pub fn bytes(&self, block: &Block) -> &[u8] {
        self.contents(block.0)
    }

    pub fn release(&mut self, block: Block) {
        self.let_go(block.0);
    }

    pub fn lend(&mut self, block: &Block) -> Loan {
        self.usage[block.0 as usize].holders += 1;
        Loan(block.0)
    }

    pub fn lent_bytes(&self, loan: &Loan) -> &[u8] {
        self.contents(loan.0)
    }

    pub fn end_loan(&mut self, loan: Loan) {
        self.let_go(loan.0);
    }

    fn contents(&self, index: u32) -> &[u8] {
        let len = self.usage[index as usize].len as usize;
        self.memory.bytes(index as usize * self.block_size, len)
    }

    fn let_go(&mut self, index: u32) {
        let usage = &mut self.usage[index as usize];
        usage.holders -= 1;
        if usage.holders == 0 {
            self.free.push(index);
        }
    }
}
